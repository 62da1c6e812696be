"""Ops that depend on the order of a row's steps, or put them in another."""

from keras import ops

from keras_seqlayers.packing import take_steps
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.alignment import packed
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step, rule, unchanged
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.padding.rules.reductions import extreme
from keras_seqlayers.padding.rules.windows import resizing
from keras_seqlayers.types import Tensor


def _time_among(site: Site, axes: list[int]) -> list[int]:
    if site.x.layout.batch_axis in axes:
        raise site.refusal("it combines the rows of a padded batch with one another")
    return [axis for axis in axes if axis in site.x.layout.timelines]


def _padding_last(call: Call, layout: Layout) -> Tensor:
    """The input, with what sorts behind every real entry at its padding."""
    is_float = "float" in call.site.x.dtype
    highest = float("inf") if is_float else extreme(call.x.dtype, is_lowest=False)
    return masks.fill(call.x, call.run.real(layout), highest)


@rule(ops="Sort")
def sort(site: Site) -> Step:
    if not (time := _time_among(site, site.axes(site.op.axis))):
        return unchanged(site)
    layout = packed(site, Layout(site.x.layout.axes), time)

    def run(call: Call) -> Tensor:
        return call.run.fill(call(_padding_last(call, layout)), layout)

    return Step([layout], run, {site.x: layout}, Fill.ANYTHING)


@rule(ops="Median")
def median(site: Site) -> Step:
    axes, rank, keep = site.axes(site.op.axis), site.x.rank, site.op.keepdims
    kept = [axis for axis in range(rank) if axis not in axes]
    result = site.x.layout.select([a if a in kept else None for a in range(rank)] if keep else kept)
    if not (time := _time_among(site, axes)):
        return Step([result], needs=Needs.NOTHING)
    layout = packed(site, site.x.layout, time)

    def run(call: Call) -> Tensor:
        shape = ops.shape(call.x)

        def in_a_line(x: Tensor) -> Tensor:
            return ops.reshape(ops.transpose(x, kept + axes), [*(shape[a] for a in kept), -1])

        values = ops.cast(in_a_line(_padding_last(call, layout)), site.outputs[0].dtype)
        real = in_a_line(ops.broadcast_to(call.run.real(layout), shape))
        count = ops.sum(ops.cast(real, "int32"), axis=-1, keepdims=True)
        middle = ops.concatenate([ops.maximum(count - 1, 0) // 2, count // 2], axis=-1)
        pair = ops.take_along_axis(ops.sort(values, axis=-1), middle, axis=-1)
        found = ops.mean(masks.fill(pair, count > 0), axis=-1)
        return (
            ops.reshape(found, [1 if a in axes else n for a, n in enumerate(shape)])
            if keep
            else found
        )

    return Step([result], run, {site.x: layout}, Fill.ANYTHING)


@rule(ops="Diff")
def diff(site: Site) -> Step:
    if not (time := _time_among(site, site.axes(site.op.axis))):
        return unchanged(site)
    return resizing(site, time[0], fill=Fill.FINITE)


@rule(ops="Roll")
def roll(site: Site) -> Step:
    axes = site.axes(site.op.axis)
    if not (time := _time_among(site, axes)):
        return unchanged(site)
    shift = site.op.shift
    shifts = list(shift) if isinstance(shift, list | tuple) else [shift] * len(axes)
    layout = packed(site, Layout(site.x.layout.axes), time)

    def run(call: Call) -> Tensor:
        x = call.x
        for axis, by in zip(axes * (len(shifts) // len(axes)), shifts, strict=True):
            if axis not in time:
                x = ops.roll(x, by, axis)
                continue
            lengths = ops.maximum(call.run.lengths(layout.timelines[axis]), 1)
            sources = ops.mod(ops.arange(ops.shape(x)[axis], dtype="int32") - by, lengths)
            x = take_steps(x, sources, layout.batch_axis or 0, axis)
        return x

    return Step([layout], run, {site.x: layout})
