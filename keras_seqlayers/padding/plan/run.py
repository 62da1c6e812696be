"""One call of a wrapper: the masks of its timelines, and moving steps between them."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import reduce
from typing import Any

from keras import ops

from keras_seqlayers.packing import packed_positions, real_first, take_steps
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.timelines import Layout, StepRows, Timeline
from keras_seqlayers.types import Tensor

_in_plan = ContextVar("in_plan", default=False)


@contextlib.contextmanager
def in_plan() -> Iterator[None]:
    """Marks calls whose tensors carry no Keras mask by design."""
    token = _in_plan.set(True)
    try:
        yield
    finally:
        _in_plan.reset(token)


def is_in_plan() -> bool:
    return _in_plan.get()


class Run:
    """Tensors in a run carry no Keras mask, and hold finite numbers at padding unless `suspect`."""

    def __init__(self) -> None:
        self.masks: dict[Timeline | StepRows, Tensor] = {}
        self.suspect: dict[int, Tensor] = {}  # may hold NaN at padding
        self.borrowed: dict[int, Tensor] = {}  # the caller's, with a Keras mask
        self.sequences_seen: list[Timeline] = []  # those that masks and padding values have made
        self._zeroed: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self._orders: dict[Timeline, Tensor] = {}
        self._exists: dict[Timeline, Tensor] = {}
        self._count: Callable[[], Any] | None = None

    def mask(self, timeline: Timeline | StepRows) -> Tensor:
        if timeline not in self.masks and isinstance(timeline, Timeline) and timeline.recipe:
            self.masks[timeline] = timeline.recipe(*map(self.mask, timeline.parts))
        return self.masks[timeline]

    def lengths(self, timeline: Timeline) -> Tensor:
        """(batch, 1)."""
        return ops.sum(ops.cast(self.mask(timeline.home), "int32"), axis=-1, keepdims=True)

    def real(self, layout: Layout, *, rows: bool = False) -> Tensor | None:
        """Which entries are real, in a shape that broadcasts. Only `rows` leaves stand-ins out."""
        placed = [
            masks.place(self.mask(timeline), layout.mask_axes(axis), layout.rank)
            for axis, timeline in layout.timelines.items()
        ]
        if rows and isinstance(batch := layout.batch, StepRows):
            placed.append(masks.place(self.mask(batch), [layout.batch_axis or 0], layout.rank))
        return masks.combine(*placed)

    def counted(self, tensor: Tensor, layout: Layout) -> Tensor | None:
        """The entries that statistics count. After pooling, that leaves out the empty rows."""
        if layout.is_padded or layout.rank != 2 or (rows := self.rows()) is None:
            return self.real(layout, rows=True)
        count = ops.shape(tensor)[0]  # a reshape may have made several of each row
        sources = ops.arange(count, dtype="int32") * ops.shape(rows)[0] // count
        return ops.take(rows, sources)[:, None]

    def keras_mask(self, layout: Layout) -> Tensor | None:
        if layout.mask_span is None:
            return None
        mask = masks.combine(*map(self.mask, layout.timelines.values()))
        return mask if layout.mask_span[0] == layout.batch_axis else ops.swapaxes(mask, 0, 1)

    def fill(self, tensor: Tensor, layout: Layout, value: float = 0) -> Tensor:
        """`tensor` with `value` at its padded steps."""
        if not layout.timelines or (value == 0 and self.is_zeroed(tensor, layout)):
            return tensor
        filled = masks.fill(tensor, self.real(layout), value)
        return filled if value else self.note_zeroed(filled, layout)

    def note_zeroed(self, tensor: Tensor, layout: Layout) -> Tensor:
        self._zeroed[id(tensor)] = weakref.ref(tensor), layout.axes
        return tensor

    def is_zeroed(self, tensor: Tensor, layout: Layout) -> bool:
        reference, axes = self._zeroed.get(id(tensor), (lambda: None, ()))
        return reference() is tensor and axes == layout.axes

    def move(self, tensor: Tensor, source: Layout, target: Layout) -> Tensor:
        """`tensor` with its steps where the timelines of `target` have them."""
        given, batch_axis = tensor, source.batch_axis or 0
        for axis, old in source.timelines.items():
            new = target.timelines.get(axis, old)
            if (
                old is not new
                and old.home is new.home
                and masks.is_plainly_packed(self.mask(old.home), tensor)
            ):
                continue
            for indices in self._route(old, new):
                tensor = take_steps(tensor, indices, batch_axis, axis)
        if id(given) in self.suspect:
            self.suspect[id(tensor)] = tensor
        return tensor

    def _route(self, old: Timeline, new: Timeline) -> Iterator[Tensor]:
        """The indices to take, one after the other, to get from one timeline to another."""
        if old is new:
            return
        if old.grid is new.grid:  # the places agree
            if old.is_packed:
                yield packed_positions(self.mask(old.home))
            if new.is_packed:
                yield self._order(new.home)
            return
        # The first real steps agree, then the second, and so on. The padded sizes need not.
        # A row's last step is repeated, which is also how a row of one step is broadcast.
        if not old.is_packed:
            yield self._order(old)
        steps = ops.arange(ops.shape(self.mask(new))[1], dtype="int32")
        last = ops.maximum(self.lengths(old) - 1, 0)
        yield ops.minimum(steps if new.is_packed else packed_positions(self.mask(new)), last)

    def _order(self, timeline: Timeline) -> Tensor:
        if timeline not in self._orders:
            self._orders[timeline] = real_first(self.mask(timeline))
        return self._orders[timeline]

    def resize(
        self, new: Timeline, old: Timeline, lengths: Tensor, size: Any, scale: tuple[int, int]
    ) -> None:
        """Defines a timeline of `size` places, whose rows start about where they did in `old`.

        Args:
            scale: How many new steps there are for how many old ones.
        """
        counts = ops.cumsum(ops.cast(self.mask(old.home), "int32"), axis=1)
        before = ops.sum(ops.cast(counts == 0, "int32"), axis=1, keepdims=True)
        exists = self._exists[new.home] = self._row_exists(old.home)
        lengths = ops.where(exists, ops.maximum(lengths, 0), 0)
        last_start = ops.convert_to_tensor(size, "int32") - lengths
        start = ops.minimum(before * scale[0] // scale[1], last_start)
        steps = ops.arange(size, dtype="int32") - start
        self.masks[new.home] = ops.logical_and(steps >= 0, steps < lengths)

    def _row_exists(self, timeline: Timeline) -> Tensor:
        """A row of nothing but padding stays empty. One that a slice has emptied may grow again."""
        if timeline in self._exists:
            return self._exists[timeline]
        if timeline.recipe and len(timeline.parts) == 1:
            return self._row_exists(timeline.parts[0])
        return self.lengths(timeline) > 0

    def note_sequences(self, count: Callable[[], Any]) -> None:
        """Says how many sequences are not empty. The first layer to know is the one that counts."""
        self._count = self._count or count

    def note_mask(self, mask: Tensor) -> None:
        self.note_sequences(lambda: ops.sum(ops.cast(masks.any_except(mask, [0]), "int32")))

    def sequences(self) -> Any:
        if self._count:
            return self._count()
        return None if (rows := self.rows()) is None else ops.sum(ops.cast(rows, "int32"))

    def rows(self) -> Tensor | None:
        """Which rows have a real step in any sequence so far, once all its padding is masked."""
        seen = self.sequences_seen
        last = [t for t in seen if not any(t is not u and t in u.sources for u in seen)]
        return reduce(ops.logical_or, (ops.any(self.mask(t), 1) for t in last)) if last else None
