"""Indices and slices, which count from each row's own ends."""

from typing import Any

from keras import ops

from keras_seqlayers.packing import take_steps
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.alignment import packed
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import Call, Needs, Site, Step, rule
from keras_seqlayers.padding.plan.timelines import Grid, Layout, Timeline
from keras_seqlayers.types import Tensor

_ALL, _REVERSED = slice(None), slice(None, None, -1)


@rule(ops="GetItem")
def get_item(site: Site) -> Step:
    key = site.args[1] if len(site.args) > 1 else site.kwargs["key"]
    return _index(site, list(key) if isinstance(key, tuple | list) else [key])


@rule(ops="Take")
def take(site: Site) -> Step:
    index = site.args[1] if len(site.args) > 1 else site.kwargs["indices"]
    if not isinstance(index, int) or site.op.axis is None:
        return site.planner.by_trial(site)
    return _index(site, [*[_ALL] * site.axes(site.op.axis)[0], index])


def _index(site: Site, key: list[Any]) -> Step:
    if len(site.specs) > 1 or not all(
        item is None or item is ... or isinstance(item, int | slice) for item in key
    ):
        return site.planner.by_trial(site)
    key = _spelled_out(key, site.x.rank)
    counter = iter(range(site.x.rank))
    axes = [None if item is None else next(counter) for item in key]
    items = {axis: item for axis, item in zip(axes, key, strict=True) if axis is not None}
    cuts = {axis: item for axis, item in items.items() if site.x.layout.axes[axis] and item != _ALL}
    sources = [axis for axis, item in zip(axes, key, strict=True) if not isinstance(item, int)]
    if not cuts:
        return Step([site.x.layout.select(sources)], needs=Needs.NOTHING)
    if site.x.layout.batch_axis in cuts:
        raise site.refusal("it picks rows of a padded batch")
    layout = packed(site, site.x.layout, list(cuts))
    # A slice of one step has no time left, and broadcasts as any axis of size 1 does.
    new: dict[int, Any] = {
        axis: None if _single(item) is not None else _sliced(site, layout.timelines[axis], item)
        for axis, item in cuts.items()
    }
    rest_key = tuple(
        (0 if isinstance(item, int) else _ALL) if axis in cuts else item
        for axis, item in zip(axes, key, strict=True)
    )

    def run(call: Call) -> Tensor:
        x = call.x
        for axis, item in cuts.items():
            x = _cut(call, x, layout, axis, item, new[axis])
        return x[rest_key]

    return Step([layout.at(new).select(sources)], run, {site.x: layout})


def _spelled_out(key: list[Any], rank: int) -> list[Any]:
    """`key` with an item for each axis, and no ellipsis."""
    place = key.index(...) if ... in key else len(key)
    named = sum(item is not None and item is not ... for item in key)
    return [*key[:place], *[_ALL] * (rank - named), *key[place + 1 :]]


def _single(item: int | slice) -> int | None:
    """The index, if an item picks one step."""
    if isinstance(item, int):
        return item
    start = item.start or 0
    return start if item.step in (None, 1) and item.stop == (start + 1 or None) else None


def _forwards(item: slice) -> slice:
    """A slice that runs backwards, as one of the reversed sequence. Any other stays."""
    if (item.step or 1) > 0:
        return item
    start, stop = (None if index is None else -1 - index for index in (item.start, item.stop))
    return slice(start, stop, -item.step)


def _sliced(site: Site, timeline: Timeline, item: slice) -> Timeline:
    if item == _REVERSED:
        return timeline.flipped.packed
    forwards = _forwards(item)
    if (forwards.start or 0) < 0 < (forwards.stop or 0):
        raise site.refusal(
            f"the slice {item} counts its start from the end and its stop from the start, so a "
            "short row may keep more steps than the padded batch does"
        )
    return Timeline(grid=Grid()).packed


def _slice_sources(run: Run, old: Timeline, new: Timeline, item: slice) -> Tensor:
    """The step of `old` that each step of `new` comes from. Defines the mask of `new`."""
    forwards, lengths = _forwards(item), run.lengths(old)
    size, stride = ops.shape(run.mask(old)[:, forwards])[1], forwards.step or 1
    start, stop = _bound(forwards.start or 0, lengths), _bound(forwards.stop, lengths)
    if item != _REVERSED:  # whose mask is the mirror image
        run.resize(new, old, (stop - start + stride - 1) // stride, size, (1, stride))
    sources = start + ops.arange(size, dtype="int32") * stride
    return sources if forwards is item else lengths - 1 - sources


def _cut(call: Call, x: Tensor, layout: Layout, axis: int, item: Any, new: Any) -> Tensor:
    old, batch_axis = layout.timelines[axis], layout.batch_axis or 0
    lengths = call.run.lengths(old)
    if (index := _single(item)) is None:
        sources = _slice_sources(call.run, old, new, item)
    else:
        sources = index + (lengths if index < 0 else ops.zeros_like(lengths))
    exists = ops.logical_and(sources >= 0, sources < lengths)
    taken = take_steps(x, ops.where(exists, sources, 0), batch_axis, axis)
    return masks.fill(taken, masks.place(exists, [batch_axis, axis], layout.rank))


def _bound(index: int | None, lengths: Tensor) -> Tensor:
    if index is None:
        return lengths
    return ops.maximum(lengths + index, 0) if index < 0 else ops.minimum(lengths, index)
