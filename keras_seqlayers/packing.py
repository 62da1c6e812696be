"""Moves each row's real steps to the front and back again. Nothing here waits for the device."""

import keras
from keras import ops

from keras_seqlayers.types import Tensor


def packed_positions(mask: Tensor) -> Tensor:
    """For each step of a (batch, time) mask, where it goes. Padding goes behind the real steps."""
    counts = ops.cast(mask, "int32")
    so_far, steps = ops.cumsum(counts, axis=1), ops.arange(ops.shape(mask)[1], dtype="int32")
    lengths = ops.sum(counts, axis=1, keepdims=True)
    return counts * (so_far - 1) + (1 - counts) * (lengths + steps - so_far)


def real_first(mask: Tensor) -> Tensor:
    """Its inverse: the positions of each row's real steps, and then of the others."""
    # In floats, which every runtime can sort. They are exact up to 2**24 steps.
    return ops.cast(ops.argsort(ops.cast(packed_positions(mask), "float32"), axis=1), "int32")


def take_steps(tensor: Tensor, indices: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """For each row, the steps at its own `indices`, which are (batch, steps) and in range."""
    rank = len(tensor.shape)
    order = [batch_axis, time_axis, *(a for a in range(rank) if a not in (batch_axis, time_axis))]
    is_turned = order != sorted(order)
    tensor = ops.transpose(tensor, order) if is_turned else tensor
    batch, steps = ops.shape(tensor)[:2]
    starts = ops.arange(batch, dtype="int32")[:, None] * ops.convert_to_tensor(steps, "int32")
    taken = ops.take(merge_leading(tensor), starts + ops.cast(indices, "int32"), axis=0)
    return ops.transpose(taken, [order.index(axis) for axis in range(rank)]) if is_turned else taken


def row_counts(flags: Tensor) -> Tensor:
    """How many of each row's (batch, time) flags are set."""
    return ops.sum(ops.cast(flags, "int32"), axis=1)


def ids_to_front(ids: Tensor, keep: Tensor) -> Tensor:
    """Of (batch, time) ids, those to keep, in order, and then -1."""
    return take_steps(ops.where(keep, ids, -1), real_first(keep), 0, 1)


def merge_leading(tensor: Tensor) -> Tensor:
    """`tensor` with its first two axes as one."""
    first, second, *rest = ops.shape(tensor)
    rows = first * second
    if keras.backend.backend() == "tensorflow" and ops.is_tensor(rows):
        # This hides the product from tf2onnx, which would wrongly merge this reshape with the next.
        rows = ops.abs(rows)
    return ops.reshape(tensor, (rows, *rest))


class Packing:
    """The same for the recurrence's time-major sequences, which have a (time, batch, 1) mask."""

    def __init__(self, real: Tensor) -> None:
        mask = ops.transpose(ops.squeeze(real, 2))
        self._batch, self.lengths = ops.shape(mask)[0], row_counts(mask)
        self._targets, self._sources = (
            ops.transpose(packed_positions(mask)),
            ops.transpose(real_first(mask)),
        )

    def to_front(self, sequence: Tensor) -> Tensor:
        return self.take(sequence, self._sources)

    def to_places(self, sequence: Tensor, padding_from: Tensor = None) -> Tensor:
        """If given, `padding_from` is the one step of `sequence` that all padding is to have."""
        if padding_from is None:
            return self.take(sequence, self._targets)
        return self.take(
            sequence, ops.where(self._targets < self.lengths, self._targets, padding_from)
        )

    def take(self, sequence: Tensor, steps: Tensor) -> Tensor:
        """For each row, the entries at its own `steps`, whose last axis is the batch."""
        rows = steps * self._batch + ops.arange(self._batch, dtype="int32")
        return ops.take(ops.reshape(sequence, (-1, sequence.shape[-1])), rows, axis=0)
