"""Moves each row's real steps to the front, for kernels that take lengths or no mask at all."""

from keras import ops

from keras_seqlayers.types import Tensor


class Packing:
    """For time-major sequences with a (time, batch, 1) mask. Nothing waits for the device.

    Padding goes behind the real steps, so each move undoes the other.
    """

    def __init__(self, real: Tensor) -> None:
        counts = ops.cast(ops.squeeze(real, 2), "int32")
        steps, self._batch = ops.shape(counts)
        self.lengths = ops.sum(counts, axis=0)
        so_far, places = ops.cumsum(counts, axis=0), ops.arange(steps, dtype="int32")[:, None]
        self._targets = counts * (so_far - 1) + (1 - counts) * (self.lengths + places - so_far)
        # In floats, which every runtime can sort. They are exact up to 2**24 steps.
        order = ops.argsort(ops.cast(ops.transpose(self._targets), "float32"), axis=1)
        self._sources = ops.cast(ops.transpose(order), "int32")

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
