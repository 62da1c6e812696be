"""What the layers that wrap another layer have in common."""

import warnings
from typing import Any

import keras
from keras import ops, tree
from keras.layers import Layer

from keras_seqlayers.layers.container import Container, serialize_inner
from keras_seqlayers.layers.inner_call import Padding, carried_masks
from keras_seqlayers.layers.inner_layer import (
    builds_from_shape,
    check_layer,
    entry_mask,
    has_softmax,
    input_format,
)
from keras_seqlayers.layers.masks import fill_masked, fits, mask_of
from keras_seqlayers.layers.padding_scope import layers_to_guard, padding_scope, run_layer
from keras_seqlayers.layers.time_axis import AXES, Shape, Tensor, check_data_format

_OWN_ARGUMENTS = ("inputs", "mask", "training", "layer_options")


class Wrapper(Container):
    """A layer that runs `layer` on a sequence."""

    def __init__(self, layer: Layer | None, data_format: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer: Any = layer
        self.data_format = check_data_format(data_format)
        if layer is not None and not self.trainable:
            layer.trainable = False
        self.note_outputs([True])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras refuses `**kwargs` that mix tensors and other values, so the others travel apart.
        options = {
            key: kwargs.pop(key)
            for key, value in list(kwargs.items())
            if key not in _OWN_ARGUMENTS and not _holds_tensors(value)
        }
        if options:
            kwargs["layer_options"] = options
        return super().__call__(*args, **kwargs)

    def input_mask(self, inputs: Tensor) -> Tensor | None:
        """The padding that this layer finds in `inputs` by their values."""
        return entry_mask(self.layer, inputs)

    def note_outputs(self, masked: list[bool]) -> None:
        """Remember which flat outputs have a mask, for Keras does not show `compute_mask` them."""
        # Not state, so it goes past the backends' tracking.
        self.__dict__["_masked_outputs"] = tuple(masked)

    def for_masked_outputs(self, mask: Tensor | None) -> Any:
        masks = [mask if masked else None for masked in self._masked_outputs]
        return masks if len(masks) > 1 else masks[0]

    def check_rank(self, shape: Shape) -> None:
        rank = max(AXES[self.data_format]) + 1
        if len(shape) < rank:
            raise ValueError(
                f"`inputs` of {type(self).__name__} must have at least {rank} axes with "
                f"data_format={self.data_format!r}. Received: inputs.shape={tuple(shape)}"
            )

    def build_layer(self, input_shape: Any) -> None:
        """Build the wrapped layer if a shape is all that it needs. Else its first call does."""
        if not self.layer.built and builds_from_shape(self.layer):
            # In a scope, since a Sequential model calls its layers here, and they would warn.
            guarded = layers_to_guard(self.layer, masked=False)
            with padding_scope(guarded, Padding()):
                self.layer.build(input_shape)

    def layer_spec(self, inputs: Any, kwargs: dict[str, Any]) -> Any:
        """The wrapped layer's symbolic outputs. This builds it."""
        if not self.layer.built:
            return run_layer(self.layer, inputs, kwargs, Padding())
        if "training" not in self.layer.call_signature_parameters:
            kwargs = {key: value for key, value in kwargs.items() if key != "training"}
        return self.layer.compute_output_spec(inputs, **kwargs)

    def blank(self, output: Tensor, mask: Tensor, data_format: str) -> Tensor:
        """A new tensor that is zero at masked steps.

        After a softmax it is next to zero instead. Keras's cross-entropies divide probabilities
        by their sum before they apply the mask, so exact zeros would make the loss NaN.
        """
        dtype = keras.backend.standardize_dtype(output.dtype)
        value = 0.0
        if keras.backend.is_float_dtype(dtype) and has_softmax(self.layer):
            value = 2.0**-14 if dtype == "float16" else 2.0**-100
        return fill_masked(output, mask, data_format, value)

    def get_config(self) -> dict[str, Any]:
        layer = serialize_inner(self.layer)
        return {**super().get_config(), "layer": layer, "data_format": self.data_format}

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        saved = config["layer"]
        # A model connects its layers as it loads, and they warn of masks that this wrapper keeps.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not support masking")
            layer = keras.saving.deserialize_keras_object(saved)
            if isinstance(layer, keras.Sequential) and not layer.built and "build_config" in saved:
                layer.build_from_config(saved["build_config"])
        return {**config, "layer": layer}


def resolve_format(layer: Layer | None, data_format: str | None) -> str:
    """The stated format, else the wrapped layer's, else the default."""
    inner = None if layer is None else input_format(check_layer("layer", layer))
    if data_format is None:
        return inner or "channels_last"
    if inner not in (None, check_data_format(data_format)):
        raise ValueError(
            f"`data_format` must be None or the wrapped layer's, {inner!r}. "
            f"Received: data_format={data_format!r}"
        )
    return data_format


def layer_arguments(
    tensors: dict[str, Any], options: dict[str, Any] | None, training: bool | None
) -> dict[str, Any]:
    """The keyword arguments for the wrapped layer."""
    return {**tensors, **(options or {}), **({} if training is None else {"training": training})}


def output_masks(
    layer: Layer, outputs: Any, input_mask: Tensor | None, data_format: str
) -> list[Tensor | None]:
    """For each flattened output, the mask that it carries if that fits, else the input's."""
    flat = tree.flatten(outputs)
    carried = [None] * len(flat)
    if input_mask is not None:
        carried = carried_masks(layer, outputs, input_mask, data_format)
    masks = []
    for output, own, fallback in zip(flat, map(mask_of, flat), carried, strict=True):
        # A layer that pools over time may echo its mask, as (batch, time) on (batch, features).
        usable = (
            own is not None
            and (len(own.shape) < len(output.shape) or isinstance(layer, Wrapper))
            and fits(own, output, data_format)
        )
        masks.append(ops.cast(own, "bool") if usable else fallback)
    return masks


def _holds_tensors(value: Any) -> bool:
    return any(hasattr(item, "shape") for item in tree.flatten(value))
