"""What the uses of a value say about it: that it is an index or a length, and so is small."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from keras_seqlayers.convert.symbolic.constants import uniform
from keras_seqlayers.convert.symbolic.intervals import UNKNOWN_SIZE, Interval, largest
from keras_seqlayers.convert.symbolic.traits import copied
from keras_seqlayers.convert.symbolic.values import Value, walk

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_KEEP_MAGNITUDE = ("cast", "abs", "negative", "floor", "ceil", "round")
_KEEP_LARGEST = ("relu", "max", "maximum")


class Limit(NamedTuple):
    magnitude: float = math.inf
    # A length is often capped at the number of steps. So is a time span at a table's last row,
    # but that says nothing of how large it was.
    is_length: bool = False
    # TensorFlow fails on a larger value. Otherwise that would merely be no id and no length.
    is_enforced: bool = False


def find_limits(order: list[Value], known: Mapping[Value, Interval]) -> dict[Value, Limit]:
    """How large each value can be that picks rows or steps, or that such a value is made from."""
    positions = _positions(order)
    limits: dict[Value, Limit] = {}
    covered: dict[tuple[Value, int], np.ndarray] = {}
    for value in reversed(order):
        found = [*_as_index(value, positions)]
        found += _passed_back(value, limits[value], known) if value in limits else ()
        if value in limits and value.op in ("slice", "take") and _completes(value, covered):
            found.append((value.args[0], limits[value]._replace(is_enforced=False)))  # unrolled
        for arg, limit in found:
            old = limits.get(arg, Limit())
            firmest = min(old, limit, key=lambda each: (not each.is_enforced, each.magnitude))
            limits[arg] = firmest._replace(is_length=old.is_length or limit.is_length)
    return limits


def _positions(order: list[Value]) -> set[Value]:
    """The values that number the steps or the classes."""
    found: set[Value] = set()
    for value in order:
        parts = value.args if value.op == "cast" else copied(value)
        varying = [part for part in parts if uniform(part) is None]
        counts_up = (
            value.op == "constant"
            and value.data.size > 1
            and np.array_equal(value.data.ravel(), np.arange(value.data.size))
        )
        if value.op in ("arange", "counter") or counts_up or (varying and found >= set(varying)):
            found.add(value)
    return found


def _as_index(value: Value, positions: set[Value]) -> Iterator[tuple[Value, Limit]]:
    if value.op in ("take", "pick", "reverse_sequence"):
        size = value.args[0].shape[value.params.get("axis", 1)]
        is_length = value.op != "take" or not isinstance(size, int)
        yield value.args[1], Limit(largest(size), is_length, is_enforced=True)
    elif value.op == "lstm":
        yield value.args[3], Limit(UNKNOWN_SIZE, True)
    elif value.op in _COMPARISONS:  # a sequence mask, or a one-hot code
        for arg, other in value.args, value.args[::-1]:
            if other in positions:
                count = max(map(largest, other.shape), default=UNKNOWN_SIZE)
                yield arg, Limit(count, value.op not in ("equal", "not_equal"))


def _passed_back(
    value: Value, limit: Limit, known: Mapping[Value, Interval]
) -> Iterator[tuple[Value, Limit]]:
    def at_most(magnitude: float) -> Limit:
        # One that leaves room for 64 bits must not displace a smaller limit from another use.
        return Limit(magnitude, limit.is_length, limit.is_enforced and magnitude < 2**31)

    presumed = limit._replace(is_enforced=False)
    match value.op, value.args:
        case "slice" | "take" | "pick", (x, *_):
            # Steps are alike, but a column of ids may have one of times beside it.
            if not isinstance(x.shape[value.params.get("axis", 1)], int):
                yield x, presumed
        case "minimum" | "where" | "select", args if limit.is_length:
            yield from ((arg, presumed) for arg in args[-2:])
        case "where" | "select", (mask, *choices):
            yield from ((x, presumed) for x in choices if _is_only_masked(x, mask))
        case "sum" | "cumsum", (x,) if not x.is_float:
            yield x, presumed
        case op, args if op in _KEEP_LARGEST or truncates(value):
            yield from ((arg, presumed) for arg in args)
        case "add", args if all(arg.op not in ("negative", "constant") for arg in args):
            yield from ((arg, presumed) for arg in args)
        case "add" | "subtract", args:
            for arg, other in args, args[::-1]:
                yield arg, at_most(limit.magnitude + known[other].magnitude)
        case "multiply", args:
            for arg, other in args, args[::-1]:
                if other.op == "constant" and (factor := _least_factor(other)):
                    yield arg, at_most(limit.magnitude / factor)
                elif known[other].magnitude <= 1 and _is_only_masked(arg, other):
                    yield arg, presumed
        case "divide" | "rounded_divide" | "floor_divide", (x, y):
            yield x, at_most((limit.magnitude + 1) * known[y].magnitude)
        case op, args:
            yield from ((arg, limit) for arg in (args if op in _KEEP_MAGNITUDE else copied(value)))


def _is_only_masked(x: Value, mask: Value) -> bool:
    """As against capped, by a mask that is made from `x` and may put aside its large values."""
    return not x.is_float and x not in walk([mask])


def _completes(piece: Value, covered: dict[tuple[Value, int], np.ndarray]) -> bool:
    """Notes a piece of an axis of fixed size, and says if those noted now make up all of it."""
    whole, axis = piece.args[0], piece["axis"]
    if not isinstance(size := whole.shape[axis], int) or size > UNKNOWN_SIZE:
        return False
    marks = covered.setdefault((whole, axis), np.zeros(size, bool))
    if piece.op == "slice":
        bounds = piece["start"], piece["stop"], piece["step"]
        if all(isinstance(bound, int | None) for bound in bounds):
            marks[slice(*bounds)] = True
    elif isinstance(index := uniform(piece.args[1]), int):
        marks[index : index + 1 or None] = True
    return bool(marks.all())


def _least_factor(constant: Value) -> float:
    if constant.data.dtype == object:
        return 1
    return np.abs(constant.data.astype(float)).min(initial=math.inf)


def truncates(value: Value) -> bool:
    """Whether `value` keeps only the low bits of an integer."""
    is_narrow = value.op == "cast" and "int" in value.dtype and value.dtype != "int64"
    return is_narrow and not value.args[0].is_float


def tests_for_zero(value: Value) -> bool:
    """Whether `value` tells only how its operand compares with 0."""
    if value.op in _COMPARISONS:
        return 0 in map(uniform, value.args)
    return value.op == "sign" or (value.op == "cast" and value.dtype == "bool")


def used_only(
    order: list[Value],
    users: Mapping[Value, list[Value]],
    by: Callable[[Value], bool],
    through: tuple[str, ...],
) -> set[Value]:
    """The values whose every use is `by` such an op, perhaps after copies and these other ops."""
    found: set[Value] = set()
    for value in reversed(order):
        if all(
            by(user) or (user in found and (user.op in through or value in copied(user)))
            for user in users[value]
        ):
            found.add(value)
    return found
