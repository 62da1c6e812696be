"""What is known of a tensor before anything runs: which axes have padding, and whose."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TypeAlias

from keras import ops

from keras_seqlayers.padding.masks import combine
from keras_seqlayers.types import Tensor


class RowAxis:
    """The axis of the rows, all of which are real."""


class StepRows(RowAxis):
    """The axis of rows that were steps before time was merged. Their mask has this one axis."""


class Grid:
    """A way to place steps. Sequences on one grid line up position by position."""

    @cached_property
    def mirror(self) -> "Grid":
        mirror = Grid()
        mirror.mirror = self
        return mirror


BATCH = RowAxis()
GIVEN = Grid()  # the positions that the caller's data has


@dataclass(eq=False)
class Timeline:
    """The steps of one sequence. At run time it has a mask, of shape (batch, time).

    Attributes:
        depth: How many timelines it is nested in, as characters are in words. Its mask has their
            axes too, between the batch and its own.
        parts: The timelines that it comes from.
        recipe: Makes its mask from theirs. Without one, a rule defines the mask as it runs.
        unpacked: If this one has each row's real steps at the front: the one that has them in
            their places.
        is_from_lengths: Whether an LSTM's `sequence_length` has made it.
        is_unsearched: Whether it stands for a sequence with no mask, in custom code that holds a
            layer which will look for its padding.
    """

    depth: int = 0
    grid: Grid = GIVEN
    parts: tuple["Timeline", ...] = ()
    recipe: Callable[..., Tensor] | None = field(default=None, repr=False)
    unpacked: "Timeline | None" = None
    is_from_lengths: bool = False
    is_unsearched: bool = False

    @property
    def home(self) -> "Timeline":
        return self.unpacked or self

    @property
    def is_packed(self) -> bool:
        return self.unpacked is not None

    @cached_property
    def packed(self) -> "Timeline":
        if self.is_packed:
            return self
        return Timeline(self.depth, self.grid, parts=(self,), recipe=_packed, unpacked=self)

    @cached_property
    def flipped(self) -> "Timeline":
        """The steps of `home`, last to first."""
        if self.unpacked:
            return self.unpacked.flipped
        flipped = Timeline(self.depth, self.grid.mirror, (self,), lambda mask: ops.flip(mask, -1))
        flipped.flipped = self
        return flipped

    def narrowed(self) -> "Timeline":
        """The same places, of which a rule will mask more."""
        return Timeline(self.depth, self.grid, (self.home,))

    @cached_property
    def has_recipe(self) -> bool:
        """Whether its mask can be made without running a layer."""
        return self.recipe is not None and all(part.has_recipe for part in self.parts)

    @cached_property
    def sources(self) -> frozenset["Timeline"]:
        """It and all that it comes from."""
        return frozenset([self]).union(*(part.sources for part in self.parts))


def _lengths(mask: Tensor) -> Tensor:
    return ops.sum(ops.cast(mask, "int32"), axis=-1, keepdims=True)


def _packed(mask: Tensor) -> Tensor:
    return ops.arange(ops.shape(mask)[-1], dtype="int32") < _lengths(mask)


def intersection(timelines: Iterable[Timeline]) -> Timeline:
    """The steps that are real in all of these, which share a grid."""
    homes = list(dict.fromkeys(timeline.home for timeline in timelines))
    # One that was narrowed from another already leaves out what that one does.
    parts = tuple(t for t in homes if not any(t is not u and _is_within(u, t) for u in homes))
    return parts[0] if len(parts) == 1 else Timeline(parts[0].depth, parts[0].grid, parts, combine)


def longest(timelines: Iterable[Timeline]) -> Timeline:
    """For each row, the steps of the one that has most. The others have as many, or just one."""
    homes = tuple(dict.fromkeys(timeline.home for timeline in timelines))
    return Timeline(grid=Grid(), parts=homes, recipe=lambda *masks: reduce(_longer, masks))


def _longer(first: Tensor, second: Tensor) -> Tensor:
    sizes = [ops.shape(mask)[1] for mask in (first, second)]
    are_known = all(type(size) is int for size in sizes)
    steps = ops.arange(max(sizes) if are_known else ops.maximum(*sizes), dtype="int32")
    first, second = (
        ops.logical_and(steps < size, ops.take(mask, ops.minimum(steps, size - 1), axis=1))
        for mask, size in zip((first, second), sizes, strict=True)
    )
    return ops.where(_lengths(second) > _lengths(first), second, first)


def _is_within(timeline: Timeline, other: Timeline) -> bool:
    return timeline.recipe is combine and other in timeline.parts


Axis: TypeAlias = RowAxis | Timeline | None


@dataclass(frozen=True)
class Layout:
    """What each axis of a tensor is. One that no padding reaches has None for all of them.

    Attributes:
        is_softmax: Whether it holds probabilities, which must not all be zero at a masked step.
        mixed_by: For a sequence that has no mask: a layer that has mixed its steps.
    """

    axes: tuple[Axis, ...]
    is_softmax: bool = False
    mixed_by: str | None = None

    def __post_init__(self) -> None:
        is_padded = any(isinstance(axis, Timeline | StepRows) for axis in self.axes)
        object.__setattr__(self, "axes", tuple(axis if is_padded else None for axis in self.axes))

    @classmethod
    def plain(cls, rank: int) -> "Layout":
        return cls((None,) * rank)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @cached_property
    def is_padded(self) -> bool:
        return any(self.axes)

    @cached_property
    def batch_axis(self) -> int | None:
        return next((i for i, axis in enumerate(self.axes) if isinstance(axis, RowAxis)), None)

    @property
    def batch(self) -> RowAxis:
        return next((axis for axis in self.axes if isinstance(axis, RowAxis)), BATCH)

    @cached_property
    def timelines(self) -> dict[int, Timeline]:
        """By axis."""
        return {i: axis for i, axis in enumerate(self.axes) if isinstance(axis, Timeline)}

    @property
    def is_nested(self) -> bool:
        return any(timeline.depth for timeline in self.timelines.values())

    def mask_axes(self, axis: int) -> list[int]:
        """The axes that the mask of the timeline on this axis spans, in that mask's order."""
        by_depth = {timeline.depth: i for i, timeline in self.timelines.items()}
        outer = [by_depth[depth] for depth in range(self.timelines[axis].depth)]
        return [self.batch_axis or 0, *outer, axis]

    @cached_property
    def mask_span(self) -> list[int] | None:
        """The axes that the tensor's Keras mask spans, or None if no such mask can describe it."""
        by_depth = sorted(self.timelines, key=lambda axis: self.timelines[axis].depth)
        depths = [self.timelines[axis].depth for axis in by_depth]
        if not depths or depths != list(range(len(depths))) or self.batch_axis is None:
            return None
        return [*sorted([self.batch_axis, by_depth[0]]), *by_depth[1:]]

    def at(self, changes: dict[int, Axis]) -> "Layout":
        return replace(self, axes=tuple(changes.get(i, axis) for i, axis in enumerate(self.axes)))

    def select(self, sources: Sequence[int | None]) -> "Layout":
        """The layout of a result whose axes come from these, or are new."""
        return Layout(tuple(None if source is None else self.axes[source] for source in sources))

    @cached_property
    def home(self) -> "Layout":
        return self.at({axis: timeline.home for axis, timeline in self.timelines.items()})

    def rows_only(self, rank: int) -> "Layout":
        """The layout of a result that has the rows first, and no time."""
        return Layout((self.batch, *[None] * (rank - 1))[:rank])
