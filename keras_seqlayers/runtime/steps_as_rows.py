"""The two reshapes of an imported `TimeDistributed` whose layer deals in masks."""

from typing import Any

import keras
from keras import ops

from keras_seqlayers.packing import merge_leading
from keras_seqlayers.saved_format import VersionedLayer, register
from keras_seqlayers.types import Tensor


@register
class StepsAsRows(VersionedLayer):
    """Merges the batch and time axes, or parts them again as they are in `like`."""

    is_import = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})

    def call(self, inputs: Tensor, like: Tensor = None) -> Tensor:
        if like is None:
            return merge_leading(inputs)
        return ops.reshape(inputs, (*ops.shape(like)[:2], *ops.shape(inputs)[1:]))

    def compute_output_spec(self, inputs: Tensor, like: Tensor = None) -> keras.KerasTensor:
        shape = (None, *inputs.shape[2:]) if like is None else (*like.shape[:2], *inputs.shape[1:])
        return keras.KerasTensor(shape, inputs.dtype)
