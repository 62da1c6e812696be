"""The numbers that a value can hold, going by how it is computed."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.axes import named
from keras_seqlayers.convert.symbolic.recurrence import scan_source
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import copied
from keras_seqlayers.convert.symbolic.values import Value

# What a size counts as until the model is called. Two of them can be multiplied in 32 bits.
UNKNOWN_SIZE = 2**15


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def holds(self, other: "Interval") -> bool:
        return self.low <= other.low and other.high <= self.high

    def clipped(self, magnitude: float) -> "Interval":
        return Interval(max(self.low, -magnitude), min(self.high, magnitude))


def around(numbers: Iterable[float]) -> Interval:
    listed = list(numbers)
    return Interval() if any(map(math.isnan, listed)) else Interval(min(listed), max(listed))


def join(intervals: Iterable[Interval]) -> Interval:
    return around(end for interval in intervals for end in interval)


def of_dtype(dtype: str) -> Interval:
    if "int" in dtype:
        return Interval(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    return Interval(0, 1) if dtype == "bool" else Interval()


def largest(size: Dim) -> int:
    return size if isinstance(size, int) else UNKNOWN_SIZE


def interval(value: Value, known: Mapping[Value, Interval]) -> Interval:
    """The interval of `value`, given those of all that comes before it."""
    whole = of_dtype(value.dtype)
    found = _computed(value, known) if value.dtype not in ("bool", "") else whole
    return found if whole.holds(found) else whole


def _computed(value: Value, known: Mapping[Value, Interval]) -> Interval:
    if source := scan_source(value):
        return known[source]
    if value.op == "constant" and value.data.size:
        if value.data.dtype == object:
            return around(map(largest, [0, *value.data.flat]))
        return around([float(value.data.min()), float(value.data.max())])
    if parts := copied(value):
        fill = [around([value.params.get("constant_values", 0)])] * (value.op == "pad")
        return join([*(known[part] for part in parts), *fill])
    if value.op in ("arange", "counter"):
        return Interval(0, largest(value.params.get("size", UNKNOWN_SIZE)))
    if value.op in ("argmax", "argmin", "argsort", "sum", "cumsum"):
        count = largest(sizes.product(value.args[0].shape[axis] for axis in named(value)))
        each = known[value.args[0]] if "sum" in value.op else Interval(1, 1)
        return _product(each, Interval(0, count))
    return _arithmetic(value, *(known[arg] for arg in value.args))


def _arithmetic(value: Value, *operands: Interval) -> Interval:
    match value.op, operands:
        case "cast" | "max" | "min" | "mean", [x]:
            return x if value.is_float else _whole(x)
        case "floor" | "ceil" | "round", [x]:
            return _whole(x)
        case "sign" | "sigmoid" | "tanh" | "softmax" | "softsign" | "sin" | "cos" | "erf", _:
            return Interval(-1, 1)
        case "abs" | "relu", [x]:
            return Interval(0, x.magnitude)
        case "sqrt", [x]:
            return Interval(0, math.sqrt(x.magnitude))
        case "negative", [x]:
            return Interval(-x.high, -x.low)
        case "square", [x]:
            return _product(x, x)
        case "add", [x, y]:
            return around([x.low + y.low, x.high + y.high])
        case "subtract", [x, y]:
            return around([x.low - y.high, x.high - y.low])
        case "multiply", [x, y]:
            return _product(x, y)
        case "divide" | "rounded_divide" | "floor_divide", [x, y] if y.low > 0 or y.high < 0:
            return _whole(_product(x, Interval(1 / y.high, 1 / y.low)))
        case "floor_divide", [x, _]:
            return Interval().clipped(x.magnitude)
        case "mod", [_, y]:
            return around([0, *y])
        case "maximum", [x, y]:
            return Interval(*map(max, x, y))
        case "minimum", [x, y]:
            return Interval(*map(min, x, y))
    return Interval()


def _product(x: Interval, y: Interval) -> Interval:
    return around(a * b if a and b else 0 for a in x for b in y)


def _whole(x: Interval) -> Interval:
    return Interval(float(np.floor(x.low)), float(np.ceil(x.high)))
