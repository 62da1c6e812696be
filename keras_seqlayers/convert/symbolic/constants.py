"""Values that the importer can compute itself: small constants, and shape arithmetic."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.sizes import Dim, Size
from keras_seqlayers.convert.symbolic.values import Value, walk

MAX_EVALUATED_ELEMENTS = 4096


def constant(data: Any, dtype: str = "int32") -> Value:
    """A constant of numbers, or of sizes if any of its elements is one."""
    array = np.asarray(data)
    if array.dtype != object or not any(isinstance(element, Size) for element in array.flat):
        array = array.astype(dtype, copy=False)
    return Value("constant", (), array.shape, dtype, data=array)


def weight(name: str, array: np.ndarray, trainable: bool | None) -> Value:
    """A stored array. None leaves it to the array's role whether it trains."""
    params = {"name": name, "trainable": trainable}
    value = Value("weight", (), array.shape, array.dtype.name, params, array)
    value.name = name
    return value


def scalar(value: Value) -> Any:
    """The number or size that a one-element constant holds, else None."""
    return value.data.item() if value.op == "constant" and value.data.size == 1 else None


def uniform(value: Value) -> Any:
    """The number that every element of `value` always is, else None."""
    while value.op in ("broadcast_to", "reshape", "transpose", "tile", "gate"):
        value = value.args[0]
    fixed = value.op == "constant" or (value.op == "weight" and not value["trainable"])
    if not fixed or not value.data.size:
        return None
    first = value.data.item(0)
    return first if value.data.item(-1) == first and np.all(value.data == first) else None


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: np.frompyfunc(function, len(arrays), 1)(*arrays)


def _reduce(function: Callable[..., Any]) -> Callable[..., Any]:
    def along(x: np.ndarray, axis: tuple[int, ...], keepdims: bool) -> np.ndarray:
        reduce = np.frompyfunc(function, 2, 1).reduce
        return functools.reduce(lambda y, index: reduce(y, index, keepdims=True), axis, x)

    return along


# These only move elements, so they serve for any dtype.
REARRANGE: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, newshape: x.reshape(newshape),
    "transpose": np.transpose,
    "flip": np.flip,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "slice": lambda x, axis, start, stop, step: x[
        (slice(None),) * axis + (np.s_[start:stop:step],)
    ],
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **REARRANGE,
    **{
        name: getattr(np, name)
        for name in (
            *("add", "subtract", "multiply", "divide", "floor_divide", "mod", "negative", "abs"),
            *("sign", "maximum", "minimum", "floor", "ceil", "sqrt", "square", "power", "equal"),
            *("not_equal", "less", "less_equal", "greater", "greater_equal", "logical_not"),
            *("logical_and", "logical_or", "where", "sum", "prod", "max", "min", "all", "any"),
            *("take", "cumsum", "cumprod", "broadcast_to"),
        )
    },
    "rounded_divide": np.divide,
    "reciprocal": np.reciprocal,
    "cast": lambda x, dtype: x,
    "tile": lambda x, repeats: np.tile(x, repeats),
    "arange": lambda size: np.arange(size),
}
# Truth values are the sizes 0 and 1.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{name: _ON_NUMBERS[name] for name in (*REARRANGE, "take", "broadcast_to", "tile")},
    **{
        name: _ON_NUMBERS[name]
        for name in ("add", "subtract", "multiply", "negative", "sum", "prod")
    },
    "floor_divide": _each(operator.floordiv),
    "mod": _each(operator.mod),
    "maximum": _each(sizes.maximum),
    "minimum": _each(sizes.minimum),
    "equal": _each(sizes.equal),
    "not_equal": _each(lambda a, b: 1 - sizes.equal(a, b)),
    "less": _each(sizes.less),
    "less_equal": _each(lambda a, b: 1 - sizes.less(b, a)),
    "greater": _each(lambda a, b: sizes.less(b, a)),
    "greater_equal": _each(lambda a, b: 1 - sizes.less(a, b)),
    "logical_not": _each(lambda a: 1 - a),
    "logical_and": _each(operator.mul),
    "logical_or": _each(lambda a, b: a + b - a * b),
    "where": _each(lambda condition, a, b: b + condition * (a - b)),
    "max": _reduce(sizes.maximum),
    "min": _reduce(sizes.minimum),
    "all": _reduce(operator.mul),
    "cast": lambda x, dtype: _each(lambda a: 1 - sizes.equal(a, 0))(x) if dtype == "bool" else x,
}


def evaluate(value: Value) -> Value:
    """`value` as a constant if it is a small one, else as it is."""
    if not all(arg.op == "constant" for arg in value.args) or _has_size(value.params.values()):
        return value
    count = sizes.product(value.shape)
    if _has_size(value.shape) or not isinstance(count, int) or count > MAX_EVALUATED_ELEMENTS:
        return value
    arrays = [arg.data for arg in value.args]
    if any(array.dtype == object for array in arrays):
        function = None if value.is_float else _ON_SIZES.get(value.op)
        if value.op == "take" and arrays[1].dtype == object:
            return value
        arrays = [array if value.op == "take" else _as_sizes(array) for array in arrays]
    else:
        # A filled float tensor is best kept as the one number that it is made from.
        spreads = value.is_float and value.op in ("broadcast_to", "tile")
        function = None if spreads else _ON_NUMBERS.get(value.op)
    if function is None:
        return value
    with np.errstate(all="ignore"):
        return constant(function(*arrays, **value.params), value.dtype)


@np.errstate(all="ignore")
def stored_array(value: Value) -> np.ndarray | None:
    """The elements of a value of any size that is computed from weights and constants alone."""
    arrays: dict[Value, np.ndarray] = {}
    for each in walk([value]):
        if each.op in ("weight", "constant") and each.data.dtype != object:
            arrays[each] = each.data
        elif each.op in _ON_NUMBERS and not _has_size(each.params.values()):
            array = _ON_NUMBERS[each.op](*(arrays[arg] for arg in each.args), **each.params)
            arrays[each] = np.asarray(array, each.dtype)
        else:
            return None
    return arrays[value]


def _as_sizes(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == object else array.astype(np.int64).astype(object)


def _has_size(items: Iterable[Any]) -> bool:
    return bool(sizes_in(items))


def sizes_in(items: Iterable[Any]) -> list[Dim]:
    """The unknown sizes among some parameters, at any depth."""
    found: list[Dim] = []
    for element in items:
        if isinstance(element, tuple):
            found += sizes_in(element)
        elif isinstance(element, Size):
            found.append(element)
    return found
