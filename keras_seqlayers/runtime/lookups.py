"""Lookups that, like TensorFlow's, take no id outside their table. Keras's count back from -1."""

import math

import keras
import numpy as np
from keras import ops

from keras_seqlayers import faults, internals
from keras_seqlayers.export import where
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Tensor


def checked_ids(ids: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """The ids with zero in place of any that is not below `size`, and which of them are."""
    inside = ops.logical_and(ops.greater_equal(ids, 0), ops.less(ids, size))
    rows = ops.any(ops.logical_not(inside), axis=tuple(range(1, len(ids.shape))))
    size = size if isinstance(size, int) else "its size"
    message = f"has an id that is not in its table, whose ids are at least 0 and below {size}."
    ids = faults.raise_if_possible(rows, [message], ids)
    return ops.where(inside, ids, ops.zeros_like(ids)), inside


def spoiled(values: Tensor, inside: Tensor, axis: int) -> Tensor:
    """What was looked up, with NaN for the other ids, or for integers the lowest value."""
    dtype = keras.backend.standardize_dtype(values.dtype)
    if dtype == "bool":
        return values
    for _ in range(len(values.shape) - len(inside.shape) - axis):
        inside = ops.expand_dims(inside, -1)
    lowest = math.nan if "float" in dtype else np.iinfo("int32" if dtype == "int64" else dtype).min
    return where(inside, values, ops.full((), lowest, dtype))


@register
class Embedding(keras.layers.Embedding):
    """The `Embedding` of an imported model."""

    computes_as_its_base = True  # for the padding rules

    @internals.keeping_weights
    def call(self, inputs: Tensor) -> Tensor:
        ids = inputs if "int" in str(inputs.dtype) else ops.cast(inputs, "int32")
        ids, inside = checked_ids(ids, self.input_dim)
        return spoiled(super().call(ids), inside, 0)
