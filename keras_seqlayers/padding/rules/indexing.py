"""Indices and slices, which count from each row's own ends."""

from typing import Any

from keras import ops

from keras_seqlayers.padding import masks
from keras_seqlayers.padding.meeting import packed
from keras_seqlayers.padding.run import take_steps
from keras_seqlayers.padding.steps import Call, Needs, Site, Step, rule
from keras_seqlayers.padding.timelines import Grid, Layout, Timeline
from keras_seqlayers.types import Tensor

_ALL = slice(None)


@rule(ops="GetItem")
def get_item(site: Site) -> Step:
    key = site.args[1] if len(site.args) > 1 else site.kwargs["key"]
    return _index(site, list(key) if isinstance(key, tuple | list) else [key])


@rule(ops="Take")
def take(site: Site) -> Step:
    index = site.args[1] if len(site.args) > 1 else site.kwargs["indices"]
    if not isinstance(index, int) or site.op.axis is None:
        return site.planner.opaque(site)
    return _index(site, [*[_ALL] * site.axes(site.op.axis)[0], index])


def _index(site: Site, key: list[Any]) -> Step:
    if len(site.specs) > 1 or not all(
        item is None or item is ... or isinstance(item, int | slice) for item in key
    ):
        return site.planner.opaque(site)
    key = key if ... in key else [*key, ...]
    rest = site.x.rank - sum(item is not None and item is not ... for item in key)
    key[key.index(...) : key.index(...) + 1] = [_ALL] * rest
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


def _single(item: int | slice) -> int | None:
    """The index, if an item picks one step."""
    if isinstance(item, int):
        return item
    start = item.start or 0
    return start if item.step in (None, 1) and item.stop == (start + 1 or None) else None


def _sliced(site: Site, timeline: Timeline, item: slice) -> Timeline:
    if item == slice(None, None, -1):
        return timeline.flipped.packed
    if (item.step or 1) < 0 or (item.start or 0) < 0 < (item.stop or 0):
        raise site.refusal(f"the slice {item} may hold more steps of a row than of the batch")
    return Timeline(grid=Grid()).packed


def _cut(call: Call, x: Tensor, layout: Layout, axis: int, item: Any, new: Any) -> Tensor:
    old, batch_axis = layout.timelines[axis], layout.batch_axis or 0
    lengths = call.run.lengths(old)
    if (index := _single(item)) is not None:
        sources = lengths + index if index < 0 else ops.zeros_like(lengths) + index
    else:
        size = ops.shape(call.run.mask(old)[:, slice(item.start, item.stop, abs(item.step or 1))])[
            1
        ]
        steps, stride = ops.arange(size, dtype="int32"), item.step or 1
        if stride < 0:
            sources = lengths - 1 - steps
        else:
            start, stop = _bound(item.start or 0, lengths), _bound(item.stop, lengths)
            sources = start + steps * stride
            call.run.resize(new, old, (stop - start + stride - 1) // stride, size, (1, stride))
    exists = ops.logical_and(sources >= 0, sources < lengths)
    taken = take_steps(x, ops.where(exists, sources, 0), batch_axis, axis)
    return masks.fill(taken, masks.place(exists, [batch_axis, axis], layout.rank))


def _bound(index: int | None, lengths: Tensor) -> Tensor:
    if index is None:
        return lengths
    return ops.maximum(lengths + index, 0) if index < 0 else ops.minimum(lengths, index)
