"""Making values. Constants are evaluated and steps that change nothing are dropped on the way."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.axes import named
from keras_seqlayers.convert.symbolic.constants import constant, evaluate
from keras_seqlayers.convert.symbolic.shapes import with_size
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import (
    TRAITS,
    is_along_axis,
    is_pointwise,
    is_row_by_row,
)
from keras_seqlayers.convert.symbolic.values import Value, give_name, walk


def make(op: str, *args: Value, **params: Any) -> Value:
    infer = TRAITS[op].shape
    assert infer, f"{op} is told its shape"
    shape, dtype = infer(*args, **params)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise RefusedError(f"its result would have the shape {sizes.known(shape)}")
    return evaluate(_shorten(Value(op, args, shape, dtype, params)))


def _shorten(value: Value) -> Value:
    x = value.args[0] if value.args else value
    unchanged = (x.shape, x.dtype) == (value.shape, value.dtype)
    match value.op:
        case "reshape" if x.op == "reshape":
            return reshape(x.args[0], value.shape)
        case "reshape" if _only_renames(x, value):
            return x
        case "transpose" if x.op == "transpose":
            return transpose(x.args[0], [x["axes"][axis] for axis in value["axes"]])
        case "transpose" if value["axes"] == tuple(range(x.rank)):
            return x
        case "reshape" | "cast" | "broadcast_to" | "tile" | "pad" | "concatenate" if unchanged:
            return x
        case "slice" if unchanged and value["start"] == 0:
            return x
        case "flip" | "reverse_sequence" if (
            x.op == value.op and value.altered([x.args[0], *value.args[1:]]) == x
        ):
            return x.args[0]
    return _before_squeeze(value) or value


def unsqueezed(x: Value) -> Value:
    return x.args[0] if x.op == "squeeze" else x


def _before_squeeze(value: Value) -> Value | None:
    """The op and then the squeeze, if the op needs only the known axes at the end."""
    squeezed = [arg for arg in value.args if arg.op == "squeeze"]
    if not squeezed or any(arg.shape != value.shape for arg in squeezed):
        return None
    if is_along_axis(value) and is_row_by_row(value) and len(value.args) == 1:
        needed = 1
    elif is_pointwise(value):
        needed = max((arg.rank for arg in value.args if arg not in squeezed), default=0)
    else:
        return None
    if None in sizes.known(value.shape[value.rank - needed :]):
        return None
    return squeezed[0].altered([rebuild(value, list(map(unsqueezed, value.args)))])


def _only_renames(x: Value, reshaped: Value) -> bool:
    """Whether a reshape restates one size as that which it had before a mask was folded away."""
    changed = [(old, new) for old, new in zip(x.shape, reshaped.shape, strict=False) if old != new]
    if x.rank != reshaped.rank or len(changed) != 1:
        return False
    atom = sizes.as_atom(changed[0][1])
    return atom is not None and atom.kind == "broadcast" and changed[0][0] in atom.operands


def apply(op: str, *args: Value | float) -> Value:
    """An elementwise op. A plain number takes the dtype of the last value."""
    dtype = [arg.dtype for arg in args if isinstance(arg, Value)][-1]
    return make(op, *(arg if isinstance(arg, Value) else constant(arg, dtype) for arg in args))


def cast(x: Value, dtype: str) -> Value:
    return make("cast", x, dtype=dtype)


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    return make("reshape", x, newshape=tuple(shape))


def transpose(x: Value, axes: Iterable[int]) -> Value:
    return make("transpose", x, axes=tuple(axes))


def moved(rank: int, source: int, target: int) -> tuple[int, ...]:
    """The transposition that moves one axis and keeps the others in order."""
    axes = [axis for axis in range(rank) if axis != source]
    return (*axes[:target], source, *axes[target:])


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axes.index(axis) for axis in range(len(axes)))


def move_axis(x: Value, source: int, target: int) -> Value:
    return transpose(x, moved(x.rank, source, target))


def swap(x: Value) -> Value:
    """From time-major to batch-major, or back."""
    return move_axis(x, 1, 0)


def expand(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def drop_axes(x: Value, axes: Sequence[int]) -> Value:
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def sized(x: Value, axis: int, size: Dim) -> Value:
    """`x`, whose axis must have this size, with that fact in its shape."""
    return reshape(x, with_size(x.shape, axis % x.rank, sizes.same(x.shape[axis], size)))


def broadcast_to(x: Value, shape: Iterable[Dim]) -> Value:
    # A branch of a cond may ask for a size that is negative whenever the other branch is taken.
    clamped = (d if isinstance(d, int) else sizes.maximum(d, 0, filled=True) for d in shape)
    return make("broadcast_to", x, shape=tuple(clamped))


def full(shape: Iterable[Dim], number: float, dtype: str) -> Value:
    return broadcast_to(constant(number, dtype), shape)


def arange(size: Dim) -> Value:
    return make("arange", size=sizes.maximum(size, 0, filled=True))


def concatenate(parts: Iterable[Value], axis: int) -> Value:
    return make("concatenate", *parts, axis=axis)


def stack(parts: Iterable[Value], axis: int) -> Value:
    return concatenate([expand(part, axis) for part in parts], axis)


def cut(x: Value, axis: int, start: Dim, stop: Dim | None, step: int = 1) -> Value:
    """`x[start:stop:step]` along an axis, for a positive step."""
    return make("slice", x, axis=axis, start=start, stop=stop, step=step)


def take(x: Value, indices: Value | Dim, axis: int) -> Value:
    indices = indices if isinstance(indices, Value) else constant(indices)
    size = x.shape[axis]
    checkable = indices.op == "constant" and indices.data.dtype != object and isinstance(size, int)
    if checkable and ((indices.data < -size) | (indices.data >= size)).any():
        raise RefusedError(f"an index is out of range for an axis of size {size}")
    return make("take", x, indices, axis=axis)


def flip(x: Value, axis: int) -> Value:
    return make("flip", x, axis=axis)


def pad(x: Value, widths: Iterable[Iterable[Dim]], **params: Any) -> Value:
    pad_width = tuple(tuple(pair) for pair in widths)
    if any(isinstance(width, int) and width < 0 for pair in pad_width for width in pair):
        raise RefusedError("a padding is negative")
    return make("pad", x, pad_width=pad_width, **params)


def reduce(op: str, x: Value, axes: Iterable[int], keep: bool = False) -> Value:
    axis = tuple(sorted(set(axes)))
    reduced = make(op, x, axis=axis, keepdims=True) if axis else x
    return reduced if keep else drop_axes(reduced, axis)


def rebuild(value: Value, args: Sequence[Value]) -> Value:
    """The same op on other arguments."""
    if all(new is old for new, old in zip(args, value.args, strict=True)):
        return value
    if not TRAITS[value.op].shape:
        return value.altered(args)
    return give_name(make(value.op, *args, **value.params), value.name)


def axis_parameter(value: Value, axes: Iterable[int]) -> dict[str, Any]:
    """The parameter that makes an op like `value` work along these axes."""
    along = tuple(sorted(axes))
    return {"axis": along if isinstance(value["axis"], tuple) else along[0]}


def batched(value: Value, *args: Value) -> Value:
    """An op that has a span, on arguments of which some have further axes in front."""
    added, params = max(arg.rank for arg in args) - value.rank, dict(value.params)
    if is_along_axis(value):
        params |= axis_parameter(value, (axis + added for axis in named(value)))
    if params.pop("same_each_step", False):
        params["noise_shape"] = (1,) * added + (params["noise_shape"] or (None,) * value.rank)
    elif params.get("noise_shape") is not None:
        params["noise_shape"] = (None,) * added + params["noise_shape"]
    return give_name(make(value.op, *args, **params), value.name)


def rewrite(
    roots: Sequence[Value],
    rule: Callable[[Value], Value | None] = lambda value: None,
    replace: Mapping[Value, Value] | None = None,
    scope: str | None = None,
) -> list[Value]:
    """`roots`, rebuilt from the leaves up.

    Args:
        rule: Given each value once its arguments are rebuilt, returns a better one or None.
        replace: Replacements, which are written in terms of the old values and rebuilt in turn.
        scope: If given, values outside this scope are left alone.
    """
    replace = replace or {}

    def children(value: Value) -> Sequence[Value]:
        if value in replace:
            return [replace[value]]
        return value.args if scope is None or scope in value.scopes else ()

    done: dict[Value, Value] = {}
    for old in walk(roots, children):
        if old in replace:
            new = done[replace[old]]
        elif scope is None or scope in old.scopes:
            new = rebuild(old, [done[arg] for arg in old.args])
            new = rule(new) or new
        else:
            new = old
        done[old] = give_name(new, old.name)
    return [done[root] for root in roots]
