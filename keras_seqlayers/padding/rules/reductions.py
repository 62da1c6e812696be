"""Reductions, global pooling and softmax, over real entries only."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from keras import backend, layers, ops

from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.alignment import align, aligned, packed, require_axes
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Spec, Step, rule, unchanged
from keras_seqlayers.padding.plan.stock import stock_class
from keras_seqlayers.padding.plan.timelines import Layout, Timeline
from keras_seqlayers.types import Tensor


def extreme(dtype: Any, is_lowest: bool) -> Any:
    """The number that loses to all others. It is finite, so that an empty row gives no NaN."""
    dtype = backend.standardize_dtype(dtype)
    if dtype == "bool":
        return not is_lowest
    if not backend.is_float_dtype(dtype):
        return np.iinfo(dtype).min if is_lowest else np.iinfo(dtype).max
    return float(ml_dtypes.finfo(dtype).max) * (-1 if is_lowest else 1)


def moments(x: Tensor, real: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the real entries, in at least float32, with their axes kept."""
    x = ops.cast(x, backend.result_type(x.dtype, "float32"))
    mean = _mean(x, real, axes)
    return mean, _mean(ops.square(x - mean), real, axes)


def _mean(x: Tensor, real: Tensor, axes: Sequence[int]) -> Tensor:
    x = ops.cast(x, backend.result_type(x.dtype, "float32"))
    count = ops.sum(ops.cast(real, x.dtype), axes, keepdims=True)
    for axis in axes:
        if real.shape[axis] == 1:  # the mask is the same all along it
            count = count * ops.cast(ops.shape(x)[axis], x.dtype)
    return ops.sum(masks.fill(x, real), axes, keepdims=True) / ops.maximum(count, 1)


def _deviation(x: Tensor, real: Tensor, axes: Sequence[int]) -> Tensor:
    is_empty = ops.logical_not(ops.any(real, axes, keepdims=True))
    return ops.sqrt(moments(x, real, axes)[1] + ops.cast(is_empty, "float32"))


_AVERAGES: dict[str, Callable[..., Any]] = {
    "Mean": _mean,
    "Var": lambda *arguments: moments(*arguments)[1],
    "Std": _deviation,
    "Moments": moments,
}
_LOWEST = ("Max", "Amax", "Argmax", "Logsumexp")
_HIGHEST = ("Min", "Amin", "Argmin")


@rule(ops="Sum Prod Any All CountNonzero " + " ".join([*_AVERAGES, *_LOWEST, *_HIGHEST]))
def reduction(site: Site) -> Step:
    kind, op = type(site.op).__name__, site.op
    axes = site.axes(op.axes if kind == "Moments" else op.axis)
    if kind.startswith("Arg") and (len(axes) > 1 or site.x.layout.batch_axis in axes):
        raise site.refusal("the index that it returns would count padded steps")
    return _reduce(site, kind, axes, getattr(op, "keepdims", False))


@rule(ops="Average")
def average(site: Site) -> Step:
    if len(site.args) > 1 or site.kwargs.get("weights") is not None:
        return site.planner.by_trial(site)
    return _reduce(site, "Mean", site.axes(site.op.axis), keep=False)


@rule(
    layers="""GlobalAveragePooling1D GlobalAveragePooling2D GlobalAveragePooling3D
    GlobalMaxPooling1D GlobalMaxPooling2D GlobalMaxPooling3D"""
)
def global_pooling(site: Site) -> Step:
    first = 2 if site.op.data_format == "channels_first" else 1
    axes = list(range(first, first + site.x.rank - 2))
    require_axes(site, site.x, 0, axes)
    kind = "Max" if "Max" in stock_class(site.op).__name__ else "Mean"
    step = _reduce(site, kind, axes, site.op.keepdims)
    if "mask" in site.op.call_signature_parameters and step.needs is Needs.WRAPPER:
        step.needs = Needs.KERAS_MASK
    return step


def _reduce(site: Site, kind: str, axes: list[int], keep: bool) -> Step:
    layout, count = site.x.layout, 2 if kind == "Moments" else 1
    sources = [
        None if axis in axes else axis for axis in range(layout.rank) if keep or axis not in axes
    ]
    if not any(layout.axes[axis] for axis in axes):
        fill = Fill.ONES if kind == "Std" else Fill.FINITE
        return Step([layout.select(sources)] * count, fill=fill, needs=Needs.NOTHING)
    layout = packed(site, layout, axes) if kind.startswith("Arg") else layout
    left = remaining(site, layout, axes)
    result = left.select(sources)

    def run(call: Call) -> Any:
        define_remaining(call.run, layout, left, axes)
        real = call.run.real(layout, rows=layout.batch_axis in axes)
        dtype = site.outputs[0].dtype
        if kind in _AVERAGES:
            found = _AVERAGES[kind](call.x, real, axes)
            parts = [ops.cast(y, dtype) for y in (found if count == 2 else [found])]
            parts = parts if keep else [ops.squeeze(y, axes) for y in parts]
            return tuple(parts) if count == 2 else parts[0]
        if kind not in _LOWEST + _HIGHEST:
            return call(masks.fill(call.x, real, 1 if kind in ("Prod", "All") else 0))
        x = ops.cast(call.x, getattr(site.op, "compute_dtype", call.x.dtype))
        reduced = call(masks.fill(x, real, extreme(x.dtype, kind in _LOWEST)))
        return masks.fill(reduced, ops.any(real, axes, keepdims=keep))

    return Step(
        [result] * count, run, {site.x: layout}, Fill.ANYTHING if kind == "Sum" else Fill.FINITE
    )


def remaining(site: Site, layout: Layout, axes: Sequence[int]) -> Layout:
    """`layout` with the timelines that are left when these axes go. A nested one moves outwards."""
    kept = {axis: t for axis, t in layout.timelines.items() if axis not in axes}
    if kept and layout.batch_axis in axes:
        raise site.refusal("it combines the rows of a padded batch, step by step")
    changes: dict[int, Any] = {}
    for axis, timeline in kept.items():
        if gone := sum(outer in axes for outer in layout.mask_axes(axis)):
            changes[axis] = Timeline(timeline.depth - gone)
    return layout.at(changes)


def define_remaining(run: Run, layout: Layout, left: Layout, axes: Sequence[int]) -> None:
    """An element of a nested timeline is real if it was in any of the steps that are gone."""
    for axis, timeline in left.timelines.items():
        if timeline is not layout.axes[axis]:
            spanned = [outer for outer in layout.mask_axes(axis) if outer not in axes]
            run.masks[timeline] = masks.any_except(run.real(layout), spanned)


@rule(layers="Softmax", ops="Softmax LogSoftmax")
def softmax(site: Site) -> Step:
    return softmax_over(site, site.axes(site.op.axis))


def softmax_over(site: Site, axes: list[int]) -> Step:
    allowed = site.kwargs.get("mask")
    alignment = align(site, list(aligned(site.specs, site.x.rank).items()))
    layout = alignment.layout(range(site.x.rank))
    if not any(layout.axes[axis] for axis in axes):
        step = unchanged(site, layout)
        # With a sequence's Keras mask, the layer would broadcast it against the last axes.
        step.takes, step.run = alignment.takes, Call.with_masks if allowed else step.run
        if stock_class(site.op) is layers.Softmax and layout.timelines and not allowed:
            step.needs = Needs.WRAPPER
        return step

    def run(call: Call) -> Tensor:
        real = call.run.real(layout, rows=layout.batch_axis in axes)
        if isinstance(allowed, Spec):
            both = ops.logical_and(real, ops.cast(call.values[allowed], "bool"))
            return call.with_masks(mask=both)
        x = ops.cast(call.x, getattr(site.op, "compute_dtype", call.x.dtype))
        # Half the lowest number, since subtracting the largest entry must not overflow.
        scores = masks.fill(x, real, math.ldexp(extreme(x.dtype, is_lowest=True), -1))
        return masks.fill(call(scores), real)

    return Step([layout], run, alignment.takes)


@rule(layers="UnitNormalization", ops="Normalize")
def unit_length(site: Site) -> Step:
    layout, axes = site.x.layout, site.axes(site.op.axis)
    if layout.batch_axis in axes:
        return site.planner.by_trial(site)
    if not any(axis in layout.timelines for axis in axes):
        return unchanged(site, fill=Fill.ONES)
    return Step([Layout(layout.axes)], fill=Fill.ZEROS)
