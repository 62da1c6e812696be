"""Slices and gathers."""

import numpy as np

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.lowering.ops.table import axis_in, dims, integers, one_of, op, require
from keras_seqlayers.convert.symbolic import build, measured, sizes
from keras_seqlayers.convert.symbolic.build import apply, make
from keras_seqlayers.convert.symbolic.constants import constant, scalar
from keras_seqlayers.convert.symbolic.patterns import (
    as_vector,
    is_longest_length,
    range_size,
    uncast,
)
from keras_seqlayers.convert.symbolic.shapes import with_size
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value


def _columns(indices: Value) -> list[Value]:
    """The elements along the last axis. Those that the graph packed are the ones it packed."""
    last, count = indices.rank - 1, indices.shape[-1]
    if not isinstance(count, int):
        raise RefusedError("the number of axes that it indexes is unknown")
    if indices.op == "concatenate" and indices["axis"] == last:
        return [column for part in indices.args for column in _columns(part)]
    if count == 1:
        return [build.drop_axes(indices, [last])]
    return [build.take(indices, index, last) for index in range(count)]


def _bound(column: Value) -> Dim:
    return dims(column, "slice bound")[0]


def _stepped(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int) -> Value:
    require(step != 0, "its stride is 0")
    if step < 0:  # index i of x is index -1 - i of its reversal
        start, stop = (None if index is None else -1 - index for index in (start, stop))
        x, step = build.flip(x, axis), -step
    # Graphs write "to the end" as the largest integer, which not every backend can hold.
    endless = isinstance(stop, int) and stop >= np.iinfo("int32").max
    return build.cut(x, axis, start or 0, None if endless else stop, step)


def _leading(x: Value, axis: int, count: Value) -> Value:
    """`x[:count]` along an axis, where `count` may be the longest row's length."""
    if not is_longest_length(count):
        return _stepped(x, axis, 0, _bound(count), 1)
    return build.take(x, build.arange(measured.size_from(count)), axis)


@op("StridedSlice")
def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Value:
    entries = list(zip(_columns(begin), _columns(end), integers(strides, "stride"), strict=True))
    axis = 0
    for position, (start, stop, step) in enumerate(entries):
        bit = 1 << position
        if ellipsis_mask & bit:
            later = range(position + 1, len(entries))
            axis = x.rank - sum(not new_axis_mask >> index & 1 for index in later)
        elif new_axis_mask & bit:
            x, axis = build.expand(x, axis), axis + 1
        elif shrink_axis_mask & bit:
            x = build.take(x, uncast(start), axis_in(axis, x.rank))
        elif not end_mask & bit and step == 1 and (begin_mask & bit or scalar(start) == 0):
            x, axis = _leading(x, axis_in(axis, x.rank), stop), axis + 1
        else:
            first = None if begin_mask & bit else _bound(start)
            last = None if end_mask & bit else _bound(stop)
            x, axis = _stepped(x, axis_in(axis, x.rank), first, last, step), axis + 1
    return x


@op("Slice")
def slice_of(x: Value, begin: Value, size: Value) -> Value:
    for axis, start, width in zip(range(x.rank), _columns(begin), _columns(size), strict=True):
        if scalar(start) == 0 and is_longest_length(width):
            x = _leading(x, axis, width)
        elif (count := _bound(width)) == -1:
            x = build.cut(x, axis, _bound(start), None)
        elif (first := scalar(start)) is None:
            x = build.take(x, apply("add", build.arange(count), build.cast(start, "int32")), axis)
        else:
            x = build.reshape(
                build.cut(x, axis, first, first + count), with_size(x.shape, axis, count)
            )
    return x


@op("Gather", "GatherV2", ignores=["validate_indices"])
def gather(x: Value, indices: Value, axis: Value | None = None, *, batch_dims: int = 0) -> Value:
    along = axis_in(axis or 0, x.rank)
    batch_dims += indices.rank if batch_dims < 0 else 0
    if not batch_dims:
        return build.take(x, indices, along)
    picked = _pick(build.move_axis(x, along, batch_dims), indices, batch_dims)
    between = range(indices.rank, indices.rank + along - batch_dims)
    order = [*range(batch_dims), *between, *range(batch_dims, indices.rank)]
    return build.transpose(picked, [*order, *range(len(order), picked.rank)])


def _pick(x: Value, indices: Value, batch_dims: int) -> Value:
    rows = sizes.product(x.shape[:batch_dims])
    flat = [build.reshape(value, [rows, *value.shape[batch_dims:]]) for value in (x, indices)]
    picked = make("pick", *flat)
    return build.reshape(picked, [*x.shape[:batch_dims], *picked.shape[1:]])


@op("GatherNd")
def gather_nd(x: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    one_of("bad_indices_policy", bad_indices_policy, "", "DEFAULT", "ERROR")
    if sizes.least(indices.shape[-1], filled=True) == x.rank:  # any more would be an error
        indices = build.cut(indices, indices.rank - 1, 0, x.rank)
    columns = _columns(indices)
    if len(columns) == indices.rank == 2:
        for axis in 0, 1:
            rows = range_size(columns[axis])
            both_inputs = all(sizes.is_symbol(size) for size in (rows or 0, x.shape[axis]))
            if rows == x.shape[axis] or both_inputs:  # where they differ after all, `pick` raises
                return make("pick", build.move_axis(x, axis, 0), as_vector(columns[1 - axis]))
    flat, count = columns[0], len(columns)
    for column, size in zip(columns[1:], x.shape[1:count], strict=True):
        width = constant(size, flat.dtype)
        is_inside = apply("equal", apply("mod", column, width), column)
        # An index outside its own axis must not land in the next row.
        flat = apply("where", is_inside, apply("add", apply("multiply", flat, width), column), -1)
    return build.take(build.reshape(x, [sizes.product(x.shape[:count]), *x.shape[count:]]), flat, 0)


@op("Roll")
def roll(x: Value, shifts: Value, axes: Value) -> Value:
    shifts = build.reshape(shifts, [sizes.product(shifts.shape)])
    for shift, axis in zip(_columns(shifts), integers(axes, "list of axes"), strict=True):
        along = axis_in(axis, x.rank)
        places = apply("subtract", build.cast(build.arange(x.shape[along]), shift.dtype), shift)
        x = build.take(x, apply("mod", places, constant(x.shape[along], shift.dtype)), along)
    return x


@op("TopKV2", ignores=["sorted"])
def top_k(x: Value, k: Value, *, index_type: str = "int32") -> list[Value]:
    last = x.rank - 1
    if x.is_float:  # a sort may tell -0 from 0, which tie here
        keys = apply("where", apply("equal", x, 0), 0, apply("negative", x))
    else:  # the lowest integer has no negative
        keys = apply("subtract", -1, x if x.dtype == "int64" else build.cast(x, "int32"))
    order = make("argsort", keys, axis=last)
    (count,) = dims(k, "k")
    indices = build.sized(build.cut(order, last, 0, count), last, count)
    return [_pick(x, indices, last), build.cast(indices, index_type)]
