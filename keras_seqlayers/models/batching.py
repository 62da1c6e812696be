"""Which rows share a batch, and the sizes that batches are padded to."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from keras_seqlayers.models.columns import Column

_POOL = 64  # batches whose rows are sorted together
_JITTER = 0.05  # of a length, so that a row meets other rows in each epoch
_SHORTEST = 8
_PROGRAMS = 2  # for full batches. Each takes seconds to compile, and an LSTM skips padding anyway.
_MORE_PADDING = 0.3


def exact_size(column: Column, axis: int, longest: int) -> int:
    return longest


@dataclass(frozen=True)
class FewSizes:
    """Rounds lengths up, so that few programs are compiled.

    Attributes:
        per_doubling: How many sizes there are between one power of two and the next.
        is_free: Whether any size will do. If not, it is at most the longest row's length, and a
            multiple of whatever all lengths are multiples of.
        kept: If given, the sizes to choose from on the first time axis, where one is large enough.
    """

    per_doubling: int
    is_free: bool
    kept: tuple[int, ...] = ()

    def fewer(self, column: Column, batches: list[np.ndarray]) -> "FewSizes":
        """Merges the sizes that these batches need into a few, while that adds little padding."""
        if not self.is_free:
            return self
        lengths, full = column.shapes[:, column.time_axes[0]], max(map(len, batches))
        counts = Counter(
            self._rounded(lengths[rows].max()) for rows in batches if len(rows) == full
        )
        allowance = sum(size * count for size, count in counts.items()) * _MORE_PADDING
        while len(counts) > _PROGRAMS:
            cost, size, larger = min(
                (counts[a] * (b - a), a, b) for a, b in pairwise(sorted(counts))
            )
            if (allowance := allowance - cost) < 0:
                break
            counts[larger] += counts.pop(size)
        return replace(self, kept=tuple(sorted(counts)))

    def __call__(self, column: Column, axis: int, longest: int) -> int:
        if self.is_free:
            kept = self.kept if axis == column.time_axes[0] else ()
            return next((size for size in kept if size >= longest), self._rounded(longest))
        unit, most = _unit_and_most(column, axis)
        return min(self._rounded(longest // unit) * unit, most)

    def _rounded(self, length: int) -> int:
        length = max(int(length), _SHORTEST * 2 // self.per_doubling)
        unit = 2 ** (length - 1).bit_length() // 2 // self.per_doubling
        return -(-length // unit) * unit


def _unit_and_most(column: Column, axis: int) -> tuple[int, int]:
    lengths = column.distinct_lengths[axis]
    return math.gcd(*lengths) or 1, max(*lengths, 1)


def in_order(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def by_length(lengths: np.ndarray, size: int) -> list[np.ndarray]:
    """Batches from the shortest rows to the longest."""
    return in_order(np.argsort(lengths, kind="stable"), size)


def shuffled_by_length(
    lengths: np.ndarray, size: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Batches of rows of like length, in random order.

    A short batch gets the longest rows. It so has one shape in every epoch, and the size that those
    rows need is often not compiled for a full batch too.
    """
    order = np.lexsort((rng.random(len(lengths)), lengths))
    full, rest = np.split(order, [len(order) - len(order) % size])
    keys = lengths * rng.uniform(1 - _JITTER, 1 + _JITTER, len(lengths))
    pools = in_order(rng.permutation(full), _POOL * size)
    batches = [each for pool in pools for each in in_order(pool[np.argsort(keys[pool])], size)]
    return shuffled([*batches, rest] if len(rest) else batches, rng)


def of_one_shape(shapes: np.ndarray, rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Batches that need no padding, since their rows agree in every size."""
    kinds = np.unique(shapes[rows], axis=0, return_inverse=True)[1].ravel()
    return [each for kind in np.unique(kinds) for each in in_order(rows[kinds == kind], size)]


def runs_of_one_shape(shapes: np.ndarray, size: int) -> list[np.ndarray]:
    """The same, with the rows in their order."""
    starts = np.flatnonzero((shapes[1:] != shapes[:-1]).any(axis=1)) + 1
    return [
        each for run in np.split(np.arange(len(shapes)), starts) for each in in_order(run, size)
    ]


def shuffled(batches: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    return [batches[index] for index in rng.permutation(len(batches))]


def joined(
    batches: list[np.ndarray], lengths: np.ndarray, count: int, most_steps: int
) -> list[np.ndarray]:
    """Makes one batch of each `count` sorted ones, where that has at most this many steps."""
    result: list[np.ndarray] = []
    for start in range(0, len(batches), count):
        rows = np.concatenate(batches[start : start + count])
        fits = len(rows) * lengths[rows].max() <= most_steps
        result += [rows] if fits else batches[start : start + count]
    return result
