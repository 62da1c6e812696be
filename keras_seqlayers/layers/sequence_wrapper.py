"""A wrapper that hands whole sequences to its layer, or works alone."""

from typing import Any

import keras
from keras import tree
from keras.layers import Layer

from keras_seqlayers.layers.container import symbolic_like
from keras_seqlayers.layers.inner_call import Padding
from keras_seqlayers.layers.inner_layer import output_format
from keras_seqlayers.layers.masks import (
    attach_mask,
    check_mask,
    fill_masked,
    mask_of,
    masks_for,
    with_mask,
)
from keras_seqlayers.layers.padding_scope import count_sequences, run_layer
from keras_seqlayers.layers.time_axis import Shape, Tensor
from keras_seqlayers.layers.wrapper import Wrapper, output_masks, resolve_format


class SequenceWrapper(Wrapper):
    """The base of `MaskZero` and `LastTimeStep`."""

    def __init__(self, layer: Layer | None, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(layer, resolve_format(layer, data_format), **kwargs)
        self.return_state = getattr(layer, "return_state", False)
        self.output_format = output_format(layer) or self.data_format

    def build(self, input_shape: Shape) -> None:
        if isinstance(input_shape, dict) or any(map(tree.is_nested, input_shape)):
            raise ValueError(
                f"`inputs` of {type(self).__name__} must be one tensor. "
                f"Received: tensors of shapes {input_shape}"
            )
        self.check_rank(input_shape)
        if self.layer is not None:
            self.build_layer(tuple(input_shape))

    def incoming_mask(self, inputs: Tensor, mask: Tensor | None) -> Tensor | None:
        """The mask that was passed, else the one that `inputs` carries."""
        self.check_rank(inputs.shape)
        if mask is None and not isinstance(inputs, keras.KerasTensor):
            mask = mask_of(inputs)  # Keras leaves it out beside other tensor arguments
        check_mask(mask, inputs.shape, self.data_format, nested=True)
        return masks_for(inputs, mask)[0]

    def sequence_spec(self, inputs: Tensor, mask: Tensor, kwargs: dict[str, Any]) -> Any:
        """The symbolic outputs of the wrapped layer, or the inputs if there is none."""
        self.check_rank(inputs.shape)
        check_mask(mask, inputs.shape, self.data_format, nested=True)
        if self.layer is None:
            self._check_no_arguments(kwargs)
            return symbolic_like(inputs)
        return symbolic_like(self.layer_spec(*symbolic_like((inputs, kwargs))))

    def run_masked(
        self, inputs: Tensor, mask: Tensor | None, kwargs: dict[str, Any]
    ) -> tuple[Any, list[Tensor | None]]:
        """The wrapped layer's outputs for the zeroed inputs, and the mask of each flat output."""
        if self.layer is None:
            self._check_no_arguments(kwargs)
            return inputs, [mask]
        if not self.layer.built:
            self.sequence_spec(inputs, None, kwargs)
        if mask is None:
            cleaned = with_mask(inputs, None)
        else:
            cleaned = attach_mask(fill_masked(inputs, mask, self.data_format), mask)
        # In self-attention the sequence comes a second time, as `value`.
        kwargs = {key: cleaned if value is inputs else value for key, value in kwargs.items()}
        batch_size = count_sequences(inputs, mask, self.data_format)
        padding = Padding(self.data_format, batch_size, latest_mask=mask)
        outputs = run_layer(self.layer, cleaned, kwargs, padding)
        return outputs, output_masks(self.layer, outputs, mask, self.output_format)

    def _check_no_arguments(self, kwargs: dict[str, Any]) -> None:
        if unexpected := sorted(kwargs.keys() - {"training"}):
            raise ValueError(
                f"{type(self).__name__} passes further arguments to its `layer`, but has none. "
                f"Received: {unexpected}"
            )
