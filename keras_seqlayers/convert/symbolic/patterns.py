"""Recognising what a value means, however the graph arranged its axes."""

from typing import NamedTuple

import numpy as np

from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.constants import scalar
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value, walk

_WIDE_INTEGERS = ("int32", "int64")
_KEEP_SIGN = ("cast", "reshape", "sign", "sum", "max", "add", "floor_divide", "minimum", "maximum")


def keeps_numbers(cast: Value) -> bool:
    """Whether a cast leaves lengths, indices and masks as they are."""
    source = cast.args[0].dtype
    return source == "bool" or (source in _WIDE_INTEGERS and cast.dtype in _WIDE_INTEGERS)


def uncast(value: Value) -> Value:
    """Lengths or indices, without the casts between integer types around them."""
    while value.op == "cast" and {value.dtype, value.args[0].dtype} <= set(_WIDE_INTEGERS):
        value = value.args[0]
    return value


def unit_reshape(value: Value) -> dict[int, int] | None:
    """For a reshape that only adds or drops axes of size 1: where each other axis goes."""
    before, after = (
        [(a, n) for a, n in enumerate(v.shape) if n != 1] for v in (value.args[0], value)
    )
    if [size for _, size in before] != [size for _, size in after]:
        return None
    return {source: target for (source, _), (target, _) in zip(before, after, strict=True)}


def restates_size(value: Value) -> bool:
    """Whether `value` is a reshape that can only give one axis's size another name."""
    if value.op != "reshape" or value.rank != value.args[0].rank:
        return False
    return sum(old != new for old, new in zip(value.args[0].shape, value.shape, strict=True)) == 1


def unsized(value: Value) -> Value:
    """`value` as it was before one of its sizes was restated."""
    return value.args[0] if restates_size(value) else value


def trace(value: Value, rank: int) -> tuple[Value, dict[int, int]]:
    """The source that `value` only casts, transposes or repeats, and where its axes end up.

    The places are those in a result of this rank that `value` is broadcast into. An axis of size 1
    may be left out.
    """
    places = {axis: axis + rank - value.rank for axis in range(value.rank)}
    while (steps := _steps(value)) is not None:
        places = {source: places[target] for source, target in steps.items() if target in places}
        value = value.args[0]
    return value, places


def _steps(value: Value) -> dict[int, int] | None:
    match value.op:
        case "cast" if keeps_numbers(value) or is_mask(value.args[0]):
            return {axis: axis for axis in range(value.rank)}
        case "transpose":
            return {source: target for target, source in enumerate(value["axes"])}
        case "reshape":
            return unit_reshape(value)
        case "broadcast_to":
            source = value.args[0]
            added = value.rank - source.rank
            return {axis: axis + added for axis, size in enumerate(source.shape) if size != 1}
    return None


def is_mask(value: Value) -> bool:
    """Whether `value` holds only zeros and ones, having been truth values."""
    while value.op in ("cast", "transpose", "reshape", "broadcast_to"):
        value = value.args[0]
    return value.dtype == "bool"


def as_vector(value: Value) -> Value:
    """Lengths that lie along one axis, in a form that is the same however they were arranged."""
    source, _ = trace(value, value.rank)
    size = sizes.product(value.shape)
    if size not in (*value.shape, 1) or sizes.product(source.shape) not in (1, size):
        return build.reshape(value, [size])
    flat = build.reshape(source, [sizes.product(source.shape)])
    return build.broadcast_to(flat, [size])


def _lies_along(operand: Value, parent: Value, places: dict[int, int], place: int) -> bool:
    """Whether an operand of a traced `parent` extends along just this axis of the result."""
    offset = parent.rank - operand.rank
    extended = [places.get(axis + offset) for axis, size in enumerate(operand.shape) if size != 1]
    return extended in ([], [place])


def range_size(value: Value) -> Dim | None:
    """`n`, if `value` holds 0, 1, ... n - 1 along its only axis that is not of size 1."""
    vector = as_vector(value)
    size = vector.shape[0]
    counts = vector.op == "constant" and np.array_equal(vector.data, np.arange(vector.data.size))
    return size if vector.op == "arange" or counts else None


class Comparison(NamedTuple):
    """`(smaller < larger) == holds`."""

    smaller: Value
    larger: Value
    holds: bool


def as_comparison(value: Value) -> Comparison | None:
    if value.op == "logical_not" and (inner := as_comparison(value.args[0])):
        return inner._replace(holds=not inner.holds)
    if value.op in ("less", "greater_equal"):
        return Comparison(value.args[0], value.args[1], value.op == "less")
    if value.op in ("greater", "less_equal"):
        return Comparison(value.args[1], value.args[0], value.op == "greater")
    return None


def _lengths_along(
    operand: Value, parent: Value, places: dict[int, int], axis: int
) -> Value | None:
    fits = operand.dtype in _WIDE_INTEGERS and _lies_along(operand, parent, places, axis)
    return as_vector(operand) if fits else None


def mask_lengths(
    mask: Value, rank: int, batch_axis: int, time_axis: int, steps: Dim
) -> Value | None:
    """The lengths, if `mask` is 1 for just each row's first steps in a result of this rank."""
    source, places = trace(mask, rank)
    comparison = as_comparison(source)
    if not comparison or not comparison.holds or range_size(comparison.smaller) != steps:
        return None
    if not _lies_along(comparison.smaller, source, places, time_axis):
        return None
    return _lengths_along(comparison.larger, source, places, batch_axis)


class Latch(NamedTuple):
    """Rows for which `step < lengths` take `fresh`, and the others `held`."""

    step: Value
    lengths: Value
    fresh: Value
    held: Value


def as_latch(value: Value) -> Latch | None:
    if value.op not in ("select", "where"):
        return None
    condition, x, y = value.args
    source, places = trace(condition, 1 if value.op == "select" else value.rank)
    comparison = as_comparison(source)
    if not comparison or comparison.smaller.rank:
        return None
    lengths = _lengths_along(comparison.larger, source, places, 0)
    if not lengths:
        return None
    fresh, held = (x, y) if comparison.holds else (y, x)
    return Latch(uncast(comparison.smaller), lengths, fresh, held)


def reduced_lengths(value: Value, op: str = "max") -> Value | None:
    """The vector whose largest (or smallest) element a scalar is."""
    source, _ = trace(value, 0)
    if value.rank or source.op != op or source.args[0].rank != 1:
        return None
    return as_vector(source.args[0])


def is_longest_length(value: Value) -> bool:
    """Whether a scalar is the largest of some lengths that cannot be negative."""

    def is_count(x: Value) -> bool:
        if x.op == "constant":
            return x.data.dtype != object and bool((x.data >= 0).all())
        return x.dtype == "bool" or x.op == "abs" or (x.op == "input" and not x.is_float)

    def sources(x: Value) -> tuple[Value, ...]:
        return x.args if x.op in _KEEP_SIGN else ()

    terms = walk([value], sources) if reduced_lengths(value) else []
    return bool(terms) and all(sources(x) or is_count(x) for x in terms)


def without_floor(value: Value) -> Value:
    """`x`, if `value` is the larger of `x` and a constant."""
    value = uncast(value)
    others = [arg for arg in value.args if scalar(arg) is None]
    return others[0] if value.op == "maximum" and len(others) == 1 else value
