"""The inputs of a trial."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from keras import backend, ops

from keras_seqlayers.padding.custom import trial
from keras_seqlayers.padding.plan.steps import Spec
from keras_seqlayers.padding.plan.timelines import BATCH, Axis, Layout, RowAxis, StepRows, Timeline
from keras_seqlayers.types import Tensor

# An axis's size in each of two runs, which shows whose it is. One that does not vary is no one's.
Signature = tuple[int, int]

_ROWS = (3, 2)  # fewer the second time, which no number of steps is
_LENGTHS = ((11, 18), (13, 22), (17, 26), (19, 32))
_ROUND_LENGTHS = (64, 96)
_SHORT_LENGTHS = (2, 4)  # for a small table of positions
_UNKNOWN_SIZE = 7


@dataclass
class Samples:
    """Arguments for a custom call. The first size of each signature is the unpadded one.

    Attributes:
        roles: For each axis of each argument, whose size it has.
        is_fixed: Whether these are the only lengths that the layer takes.
        ids: The arguments that hold ids, even if they are floats.
    """

    roles: dict[Spec, tuple[Axis, ...]]
    signatures: dict[Any, Signature]
    is_fixed: bool = False
    ids: set[Spec] = field(default_factory=set)

    def role_of(self, signature: Signature) -> Axis:
        """The first axis of the inputs that has this signature."""
        found = (role for role, sizes in self.signatures.items() if sizes == signature)
        return next(found, None) if signature[0] != signature[1] else None

    def lined_up(self) -> list[list[Timeline]]:
        """The timelines that have one length here, since the layer failed where they differed."""
        groups: dict[Any, list[Timeline]] = {}
        for role, sizes in self.signatures.items():
            if isinstance(role, Timeline) and not self.is_fixed:
                groups.setdefault((role.grid, role.depth, sizes), []).append(role)
        return [group for group in groups.values() if len(group) > 1]

    def unpadded(self, run: int, avoid: float | None) -> dict[Spec, np.ndarray]:
        return {spec: self._draw(spec, run, avoid) for spec in self.roles}

    def _draw(self, spec: Spec, run: int, avoid: float | None) -> np.ndarray:
        roles, rng = self.roles[spec], np.random.default_rng([*self.roles].index(spec))
        shape = [
            self.signatures[_key(role)][run] if role else _UNKNOWN_SIZE if size is None else size
            for size, role in zip(spec.shape, roles, strict=True)
        ]
        if spec in self.ids or not backend.is_float_dtype(spec.dtype):
            return np.full(shape, 0 if avoid == 1 else 1).astype(spec.dtype)
        values = rng.normal(size=shape)
        # Two rows hardly change over time, and mirror each other. So whatever a layer makes of
        # them, zeros win a maximum over time in one of the two.
        rows = next((axis for axis, role in enumerate(roles) if isinstance(role, RowAxis)), None)
        if rows is not None and shape[rows] > 2:
            level = rng.uniform(
                0.5, 1.5, [1 if role else n for n, role in zip(shape, roles, strict=True)]
            )
            steady = np.moveaxis(level + 0.02 * values, rows, 0)
            np.moveaxis(values, rows, 0)[:2] = steady[0], -steady[0]
        return values

    def mask(self, timeline: Timeline) -> np.ndarray:
        """The real steps among the padded ones: there is padding before, between and after."""
        real, total = self.signatures[timeline]
        places = np.random.default_rng(total).permutation(total - 2)[:real] + 1
        return np.isin(np.arange(total), places)

    def padded(
        self, avoid: float | None, junk: float | None, seed: int = 0
    ) -> dict[Spec, np.ndarray]:
        """The first run's arguments, spread out. Padding is `junk`, or random if that is None."""
        padded, rng = {}, np.random.default_rng([seed, 1])
        for spec, values in self.unpadded(0, avoid).items():
            for axis, role in enumerate(self.roles[spec]):
                if isinstance(role, Timeline):
                    filler = partial(_junk, rng, dtype=spec.dtype) if junk is None else junk
                    values = trial.spread(
                        values.astype("float64"), self.mask(role.home), axis, filler
                    )
                elif role and self.has_stand_ins:
                    values = np.concatenate([values, values.take([0], axis)], axis)
            padded[spec] = values
        return padded

    @property
    def has_stand_ins(self) -> bool:
        is_merged = any(
            isinstance(role, StepRows) for roles in self.roles.values() for role in roles
        )
        return is_merged and self.signatures[BATCH] == _ROWS

    @property
    def rows(self) -> np.ndarray:
        """The real rows of the padded run."""
        count = self.signatures[BATCH][0]
        return np.arange(count + self.has_stand_ins) < count


def _junk(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return rng.uniform(-3, 3, shape) if backend.is_float_dtype(dtype) else rng.integers(0, 2, shape)


def _key(role: Axis) -> Any:
    return role.home if isinstance(role, Timeline) else BATCH


def as_tensors(arrays: Mapping[Spec, np.ndarray]) -> dict[Spec, Tensor]:
    return {
        spec: ops.cast(array, spec.dtype) if spec.constant is None else spec.constant
        for spec, array in arrays.items()
    }


def candidates(layouts: Mapping[Spec, Layout]) -> Iterator[Samples]:
    """Ever more cautious sizes, for a layer that may need equal, round or fixed ones."""
    padded = {spec: layout for spec, layout in layouts.items() if layout.is_padded}
    given_rows = next(s.shape[layout.batch_axis or 0] for s, layout in padded.items())
    given = {
        t.home: s.shape[a] for s, layout in padded.items() for a, t in layout.timelines.items()
    }
    first = next(iter(given), None)

    def roles(spec: Spec, shares_time: bool) -> tuple[Axis, ...]:
        if layouts[spec].is_padded or spec.constant is not None:
            return layouts[spec].axes
        follows = [
            first if shares_time and first and size in (None, given[first]) else None
            for size in spec.shape
        ]
        has_rows = spec.shape[:1] in [(None,), (given_rows,)]
        return (BATCH if has_rows else None, *follows[1:])[: spec.rank]

    def by_depth(lengths: tuple[Signature, ...]) -> dict[Any, Signature]:
        return {timeline: lengths[min(timeline.depth, len(lengths) - 1)] for timeline in given}

    distinct = {t: _LENGTHS[index % len(_LENGTHS)] for index, t in enumerate(given)}
    options = [
        (distinct, False),
        (by_depth(_LENGTHS), True),
        (by_depth((_ROUND_LENGTHS, (16, 32))), True),
        (by_depth((_SHORT_LENGTHS,)), True),
    ]
    for rows in [_ROWS, *([(given_rows, given_rows)] if given_rows else [])]:
        for lengths, shares_time in options if given else options[:1]:
            yield Samples(
                {spec: roles(spec, shares_time) for spec in layouts}, {BATCH: rows, **lengths}
            )
    if given and all(given.values()):
        fixed: dict[Any, Any] = {timeline: (size, size) for timeline, size in given.items()}
        for rows in [_ROWS, *([(given_rows, given_rows)] if given_rows else [])]:
            yield Samples(
                {spec: roles(spec, True) for spec in layouts}, {BATCH: rows, **fixed}, True
            )
