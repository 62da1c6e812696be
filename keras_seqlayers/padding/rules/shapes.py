"""Layers and ops that rearrange axes."""

from typing import Any

import numpy as np
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.packing import take_steps
from keras_seqlayers.padding.plan.alignment import align
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step, rule, unchanged
from keras_seqlayers.padding.plan.timelines import Grid, Layout, Timeline
from keras_seqlayers.padding.rules.windows import repeated, resizing
from keras_seqlayers.types import Tensor


@rule(layers="Permute", ops="Transpose Swapaxes Moveaxis")
def transpose(site: Site) -> Step:
    op = site.op
    probe = np.zeros([0, *range(2, site.x.rank + 1)])  # its sizes name its axes
    match type(op).__name__:
        case "Swapaxes":
            moved = probe.swapaxes(op.axis1, op.axis2)
        case "Moveaxis":
            moved = np.moveaxis(probe, op.source, op.destination)
        case "Transpose":
            moved = probe.transpose(op.axes)
        case _:
            moved = probe.transpose(0, *op.dims)
    return unchanged(site, site.x.layout.select([probe.shape.index(n) for n in moved.shape]))


@rule(ops="ExpandDims")
def expand_dims(site: Site) -> Step:
    rank, old = site.ranks[0], iter(range(site.x.rank))
    new = site.axes(site.op.axis, rank)
    sources = [None if axis in new else next(old) for axis in range(rank)]
    return unchanged(site, site.x.layout.select(sources))


@rule(ops="Squeeze")
def squeeze(site: Site) -> Step:
    ones = [axis for axis, size in enumerate(site.x.shape) if size == 1]
    gone = ones if site.op.axis is None else site.axes(site.op.axis)
    if any(site.x.layout.axes[axis] for axis in gone):
        raise site.refusal(
            "it removes the axis of the batch or of time", "Index that axis instead."
        )
    return unchanged(site, site.x.layout.select([a for a in range(site.x.rank) if a not in gone]))


@rule(layers="RepeatVector")
def repeat_vector(site: Site) -> Step:
    return unchanged(site, site.x.layout.select([0, None, 1]))


@rule(ops="Repeat")
def repeat(site: Site) -> Step:
    if site.op.axis is None or not isinstance(site.op.repeats, int):
        return site.planner.by_trial(site)
    (axis,), layout = site.axes(site.op.axis), site.x.layout
    if axis in layout.timelines and not layout.is_nested:
        return Step([repeated(layout, axis, site.op.repeats)])
    return site.planner.by_trial(site) if layout.axes[axis] else unchanged(site)


@rule(ops="Flip")
def flip(site: Site) -> Step:
    layout, axes = site.x.layout.home, site.axes(site.op.axis)
    flipped: dict[int, Any] = {a: t.flipped for a, t in layout.timelines.items() if a in axes}
    if layout.batch_axis in axes or (flipped and layout.is_nested):
        raise site.refusal("it reverses the rows, or a nested sequence")
    if not flipped:
        return unchanged(site)
    return Step([Layout(layout.at(flipped).axes)], takes={site.x: layout}, needs=Needs.NOTHING)


@rule(ops="Pad")
def pad(site: Site) -> Step:
    layout, widths = site.x.layout, np.broadcast_to(site.op.pad_width, (site.x.rank, 2))
    axes = [axis for axis in range(layout.rank) if layout.axes[axis] and widths[axis].any()]
    value = site.args[1] if len(site.args) > 1 else site.kwargs.get("constant_values")
    if not axes:
        return unchanged(site)
    if len(axes) > 1 or axes[0] not in layout.timelines:
        raise site.refusal("it adds rows to a padded batch, or steps along two axes")
    if site.op.mode != "constant":
        return _mirrored(site, axes[0], widths)
    if not isinstance(value or 0, int | float):
        raise site.refusal(
            "it pads with a tensor, and only a fixed number can be added at the ends of each row"
        )

    def run(call: Call, layout: Layout) -> Tensor:
        return call(call.run.fill(call.x, layout, value or 0))

    return resizing(site, axes[0], run, fill=Fill.FINITE)


def _mirrored(site: Site, axis: int, widths: np.ndarray) -> Step:
    """Each row is mirrored at its own ends. Only "symmetric" repeats the steps there."""
    before, after = widths[axis].tolist()
    others = [(0, 0) if a == axis else tuple(pair) for a, pair in enumerate(widths.tolist())]
    repeats = int(site.op.mode == "symmetric")

    def run(call: Call, layout: Layout) -> Tensor:
        lengths = call.run.lengths(layout.timelines[axis])
        steps = ops.arange(ops.shape(call.x)[axis] + before + after, dtype="int32") - before
        period = ops.maximum(2 * (lengths - 1 + repeats), 1)
        phase = ops.mod(steps, period)
        sources = ops.minimum(phase, period - repeats - phase)
        if internals.REPEATS_EDGES and repeats:
            sources = ops.maximum(ops.minimum(steps, lengths - 1), 0)
        x = take_steps(call.x, sources, layout.batch_axis or 0, axis)
        return ops.pad(x, others, site.op.mode) if np.any(others) else x

    return resizing(site, axis, run, fill=Fill.FINITE)


@rule(ops="Split Unstack")
def split(site: Site) -> Step:
    (axis,), layout = site.axes(site.op.axis), site.x.layout
    if layout.axes[axis]:
        return site.planner.by_trial(site)
    sources = [a for a in range(layout.rank) if a != axis or site.ranks[0] == layout.rank]
    return Step([layout.select(sources)] * len(site.ranks), needs=Needs.NOTHING)


@rule(ops="Stack")
def stack(site: Site) -> Step:
    (axis,), rank = site.axes(site.op.axis, site.ranks[0]), site.ranks[0]
    alignment = align(site, [(spec, [a for a in range(rank) if a != axis]) for spec in site.specs])
    return Step([alignment.layout(range(rank))], takes=alignment.takes, needs=alignment.needs)


@rule(layers="Concatenate", ops="Concatenate")
def concatenate(site: Site) -> Step:
    parts, rank = tree.flatten(site.args[0]), site.x.rank
    (axis,) = site.axes(site.op.axis)
    for given in (part.layout for part in parts):
        if given.batch_axis == axis or (given.is_nested and given.axes[axis]):
            raise site.refusal("it joins padded batches, or nested sequences")
    labels = [[(index, a) if a == axis else a for a in range(rank)] for index in range(len(parts))]
    alignment = align(site, list(zip(parts, labels, strict=True)))
    if not any(part.layout.axes[axis] for part in parts):
        return Step([alignment.layout(range(rank))], takes=alignment.takes, needs=alignment.needs)
    # Along time, the masks are joined too. What lies between the parts' real steps is a hole.
    joined = Timeline(grid=Grid())
    layout = Layout(tuple(joined if a == axis else alignment.axes[a] for a in range(rank)))
    takes = {
        part: taken.at({axis: part.layout.home.axes[axis]})
        for part, taken in alignment.takes.items()
    }

    def run(call: Call) -> Tensor:
        def mask_of(part: Any) -> Tensor:
            if timeline := part.layout.timelines.get(axis):
                return call.run.mask(timeline.home)
            shape = ops.shape(call.values[part])
            return ops.ones((shape[layout.batch_axis], shape[axis]), "bool")

        call.run.masks[joined] = ops.concatenate(list(map(mask_of, parts)), axis=1)
        return call()

    return Step([layout], run, takes)
