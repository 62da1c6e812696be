"""A layer that finds padding by its value."""

import math
from numbers import Integral, Real
from typing import Any

import keras
import numpy as np
from keras import ops, tree
from keras.layers import Layer

from keras_seqlayers.layers.inner_layer import (
    ends_time,
    restarts_time,
    reverses_time,
    sequence_outputs,
)
from keras_seqlayers.layers.masks import attach_mask, combine, mask_of, masks_for, with_mask
from keras_seqlayers.layers.saved_format import register
from keras_seqlayers.layers.sequence_wrapper import SequenceWrapper
from keras_seqlayers.layers.time_axis import AXES, Tensor, mask_format
from keras_seqlayers.layers.wrapper import layer_arguments


@register
class MaskZero(SequenceWrapper):
    """Masks the steps whose values all equal `mask_value`, and runs `layer` with that mask.

    The mask is combined with an incoming one, and masked steps become zeros. Outputs that are
    still sequences carry the mask on, whether or not `layer` would pass it.

    Args:
        layer: Any layer or model that takes a sequence, or None to return the masked input.
        mask_value: The padding value, compared in the input's own dtype. NaN matches NaN.
        data_format: `"channels_last"`, `"channels_first"` or `"time_major"`. By default the
            wrapped layer's, else `"channels_last"`.

    Call arguments:
        inputs: A sequence of any rank: ids, feature vectors or video frames.
        mask: (batch, time), or (time, batch) for `"time_major"`. It may have further axes.
        training: Passed to `layer`, as are `initial_state` and any other keyword arguments.

    Example:
        >>> x = np.array([[[-1.0], [-3.0], [0.0]]])
        >>> float(MaskZero(keras.layers.GlobalMaxPooling1D())(x)[0, 0])
        -1.0
    """

    mask_value: float
    go_backwards: bool
    restarts_time: bool

    def __init__(
        self,
        layer: Layer | None = None,
        mask_value: float = 0.0,
        *,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, data_format, **kwargs)
        if not isinstance(mask_value, Real):
            raise ValueError(f"`mask_value` must be a number. Received: mask_value={mask_value!r}")
        self.mask_value = int(mask_value) if isinstance(mask_value, Integral) else float(mask_value)
        self.return_sequences = not ends_time(layer)
        self.go_backwards = reverses_time(layer)
        self.restarts_time = restarts_time(layer)
        self.note_outputs([self.return_sequences])

    def input_mask(self, inputs: Tensor) -> Tensor:
        differs = _differs(inputs, self.mask_value)
        axes = [axis for axis in range(len(inputs.shape)) if axis not in AXES[self.data_format]]
        return ops.any(differs, axis=axes) if axes else differs

    def call(
        self,
        inputs: Tensor,
        mask: Tensor = None,
        training: bool | None = None,
        layer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        mask = combine(self.incoming_mask(inputs, mask), self.input_mask(inputs))
        kwargs = layer_arguments(kwargs, layer_options, training)
        outputs, masks = self.run_masked(inputs, mask, kwargs)
        self.note_outputs([mask is not None for mask in masks])
        return tree.pack_sequence_as(outputs, list(map(self._finish, tree.flatten(outputs), masks)))

    def _finish(self, output: Tensor | None, mask: Tensor | None) -> Tensor | None:
        if mask is not None:
            return attach_mask(self.blank(output, mask, self.output_format), mask)
        return output if mask_of(output) is None else with_mask(output, None)

    def compute_output_spec(
        self,
        inputs: Tensor,
        mask: Tensor = None,
        training: bool | None = None,
        layer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        outputs = self.sequence_spec(inputs, mask, layer_arguments(kwargs, layer_options, training))
        self.note_outputs(sequence_outputs(self.layer, outputs))
        return outputs

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> Any:
        if not any(self._masked_outputs):
            return None
        mask = combine(masks_for(inputs, mask)[0], self.input_mask(inputs))
        if self.go_backwards:
            mask = ops.flip(mask, AXES[mask_format(self.data_format)][1])
        return self.for_masked_outputs(mask)

    def get_config(self) -> dict[str, Any]:
        # JSON has no NaN or infinity.
        value = self.mask_value if math.isfinite(self.mask_value) else str(self.mask_value)
        return {**super().get_config(), "mask_value": value}

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        value = config["mask_value"]
        value = float(value) if isinstance(value, str) else value
        return {**super().arguments_from_config(config), "mask_value": value}


def _differs(inputs: Tensor, value: float) -> Tensor:
    dtype = keras.backend.standardize_dtype(inputs.dtype)
    if keras.backend.is_float_dtype(dtype):
        if math.isnan(value):
            return ops.equal(inputs, inputs)
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= value <= high or value != int(value):
            return ops.ones_like(inputs, dtype="bool")  # a cast turns -1 into 255, or 0.5 into 0
    return ops.not_equal(inputs, ops.convert_to_tensor(np.array(value, dtype), dtype))
