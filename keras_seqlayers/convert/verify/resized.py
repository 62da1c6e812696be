"""TensorFlow's results at sizes that the file does not take: row by row, and chunk by chunk."""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_seqlayers.convert.free_sizes import Axis, PartialRuns, Sizing
from keras_seqlayers.convert.verify.prediction import Arrays
from keras_seqlayers.convert.verify.reference import Reference

Expected = Sequence[np.ndarray | None]  # None where the file cannot tell


class PartialReference:
    """Runs the file at its own sizes only, as often as it takes."""

    def __init__(self, reference: Reference, sizing: Sizing) -> None:
        self.reference, self.rows, self.steps = reference, sizing.rows, sizing.steps

    def run(self, arrays: Arrays) -> Expected:
        rows = self.rows
        if not rows or (count := _size(rows, arrays)) == rows.size:
            return self._run_steps(arrays)
        groups = (
            np.arange(start, start + rows.size) % count for start in range(0, count, rows.size)
        )
        parts = [self._run_steps(_taken(rows, arrays, group)) for group in groups]
        return [_joined(rows, index, parts, count) for index in range(len(parts[0]))]

    def _run_steps(self, arrays: Arrays) -> Expected:
        steps = self.steps
        if not steps or (count := _size(steps, arrays)) == steps.size:
            return self.reference.run(arrays)
        if not steps.is_causal or (count > steps.size and not steps.state):
            return [None] * self.reference.output_count
        parts: list[Arrays] = []
        for start in range(0, count, steps.size):
            chunk = _taken(steps, arrays, np.arange(start, start + steps.size) % count)
            for index in steps.lengths:
                chunk[index] = np.clip(arrays[index] - start, 0, steps.size)
            for given, result in steps.state if parts else ():
                chunk[given] = parts[-1][result]
            parts.append(self.reference.run(chunk))
        is_final = steps.ends_at_lengths or not count % steps.size
        results: list[np.ndarray | None] = [last if is_final else None for last in parts[-1]]
        for index in steps.outputs:
            results[index] = _joined(steps, index, parts, count)
        return results


def other_sizes(sizing: Sizing, arrays: Arrays, lengths: list[int]) -> Iterator[Arrays]:
    """Inputs like `arrays` at a size that the file does not take, and the same with full rows."""
    rng = np.random.default_rng(0)
    if rows := sizing.rows:
        arrays = _repeated(rng, rows, arrays, rows.size + 2, lengths)
    if steps := sizing.steps:
        count = 2 * steps.size + steps.ends_at_lengths * (steps.size // 2)
        count = steps.size // 2 + 1 if steps.is_causal and not steps.state else count
        arrays = _repeated(rng, steps, arrays, count, lengths)
        for index in steps.lengths:
            arrays[index] = np.full_like(arrays[index], count * arrays[index].max() // steps.size)
    if rows or steps:
        shorter = list(arrays)
        for index in lengths:
            longest = arrays[index].max()
            shorter[index] = rng.integers(min(longest, 2), longest + 1, arrays[index].shape)
            shorter[index] = shorter[index].astype(arrays[index].dtype)
        yield from (shorter, arrays)


def _repeated(
    rng: np.random.Generator, free: PartialRuns, arrays: Arrays, count: int, lengths: list[int]
) -> Arrays:
    """With `count` along the free axes. The values are shuffled, so that no two parts are alike."""
    arrays = _taken(free, arrays, np.arange(count) % free.size)
    return [
        array if index in lengths else rng.permutation(array.ravel()).reshape(array.shape)
        for index, array in enumerate(arrays)
    ]


def _size(free: PartialRuns, arrays: Arrays) -> int:
    return next(arrays[index].shape[where.axis] for index, where in free.inputs.items())


def _taken(free: PartialRuns, arrays: Arrays, positions: np.ndarray) -> Arrays:
    return [
        array.take(positions, free.inputs[index].axis, mode="wrap")
        if index in free.inputs
        else array
        for index, array in enumerate(arrays)
    ]


def _joined(
    free: PartialRuns, index: int, parts: Sequence[Expected], count: int
) -> np.ndarray | None:
    """One output of all the runs, cut to `count` rows or steps."""
    where, arrays = free.outputs[index], [part[index] for part in parts]
    opened = [_opened(array, where, free.size) for array in arrays if array is not None]
    if not opened:
        return None
    whole = np.concatenate(opened, where.axis + 1).take(range(count), where.axis + 1)
    return whole.reshape(*whole.shape[: where.axis], -1, *whole.shape[where.axis + 3 :])


def _opened(array: np.ndarray, where: Axis, size: int) -> np.ndarray:
    three = (1, size, -1) if where.inner is None else (-1, size, where.inner)
    return array.reshape(*array.shape[: where.axis], *three, *array.shape[where.axis + 1 :])
