"""Folding a sequence's time axis into its batch axis, and back."""

from typing import Any

import keras
from keras import ops

from keras_seqlayers.layers.masks import align, mask_shape
from keras_seqlayers.layers.time_axis import Shape, Tensor, mask_format, reformat, reformat_shape
from keras_seqlayers.lstm import export


def fold(sequence: Tensor, data_format: str) -> Tensor:
    """One row for each step of each sequence."""
    sequence = reformat(sequence, data_format, mask_format(data_format))
    first, second, *step = ops.shape(sequence)
    rows = first * second
    if keras.backend.backend() == "tensorflow" and ops.is_tensor(rows):
        # This hides the product from tf2onnx, which would wrongly merge a fold with an unfold.
        rows = ops.abs(rows)
    return ops.reshape(sequence, (rows, *step))


def unfold(rows: Tensor, grid: Any, data_format: str) -> Tensor:
    """The inverse of `fold`. `grid` holds the batch and time sizes, in a mask's order."""
    sequence = ops.reshape(rows, (*grid, *ops.shape(rows)[1:]))
    if len(sequence.shape) == 2:
        return sequence  # no features to put first
    return reformat(sequence, mask_format(data_format), data_format)


def fold_shape(shape: Shape, data_format: str) -> Shape:
    """The folded shape, with the number of rows left open."""
    return (None, *reformat_shape(tuple(shape), data_format, "channels_last")[2:])


def unfold_shape(shape: Shape, like: Shape, data_format: str) -> Shape:
    """The shape of rows unfolded into the batch and time sizes of a sequence of shape `like`."""
    shape = (*mask_shape(like, data_format), *shape[1:])
    if len(shape) == 2:
        return shape
    return reformat_shape(shape, mask_format(data_format), data_format)


class StandIn:
    """Puts a copy of a real row in place of each padded one.

    Zeros would not do. A layer such as a logarithm is infinite there, and the zero gradient of a
    masked step times infinity is NaN. At a real row it is as finite as it would be anyway.
    """

    def __init__(self, real: Tensor) -> None:
        self.real = real
        self.any_real = ops.any(real)
        # These indices are safe on an empty batch, where there is no row to take.
        first = ops.argmax(ops.pad(ops.cast(real, "int32"), [[0, 1]]), axis=0)
        self.index = ops.arange(ops.shape(real)[0], dtype="int32")[:1] + ops.cast(first, "int32")

    def __call__(self, rows: Tensor) -> Tensor:
        dtype = keras.backend.standardize_dtype(rows.dtype)
        row = ops.stop_gradient(ops.take(rows, self.index, axis=0))
        harmless = dtype == "bool" or keras.backend.is_float_dtype(dtype)
        row = export.where(self.any_real, row, (ops.ones if harmless else ops.zeros)((), dtype))
        return export.where(align(self.real, rows), rows, row)
