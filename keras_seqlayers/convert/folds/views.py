"""Moves transposes, reshapes and reversals downstream, where they meet and cancel.

Graphs wrap a time-major op in transposes, a dense layer in reshapes and a backward LSTM in
reversals. Once those are gone, what is left is what a Keras user would have written.
"""

from typing import Any

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.axes import named
from keras_seqlayers.convert.symbolic.traits import is_along_axis, is_pointwise, is_row_by_row
from keras_seqlayers.convert.symbolic.values import Value, give_name

_MOST_VIEWS = 4  # in a row; more would only make a long chain take quadratic time


def sink_views(value: Value, budget: int = _MOST_VIEWS) -> Value | None:
    """`view(op(x))`, if `value` is an `op(view(x))` that equals it."""
    if not budget or not value.args:
        return None

    def inner(*args: Value, **params: Any) -> Value:
        result = give_name(build.make(value.op, *args, **value.params | params), value.name)
        return sink_views(result, budget - 1) or result

    if value.op == "take":
        return _past_take(value, inner)
    if is_along_axis(value) and (result := _transpose_past_axes(value, inner)):
        return result
    return _past_rowwise(value, inner)


def _past_take(value: Value, inner: Any) -> Value | None:
    x, indices = value.args
    if x.op == "transpose" and not indices.rank:
        gone = x["axes"][value["axis"]]
        axes = [axis - (axis > gone) for axis in x["axes"] if axis != gone]
        return build.transpose(inner(x.args[0], indices, axis=gone), axes)
    if value["axis"] == 0 and indices.op == "transpose":
        axes = [*indices["axes"], *range(indices.rank, value.rank)]
        return build.transpose(inner(x, indices.args[0]), axes)
    if value["axis"] == 0 and indices.op == "reshape" and indices.args[0].rank:
        return build.reshape(inner(x, indices.args[0]), value.shape)
    return None


def _transpose_past_axes(value: Value, inner: Any) -> Value | None:
    first = value.args[0]
    if not all(arg.op == "transpose" and arg["axes"] == first["axes"] for arg in value.args):
        return None
    along = build.axis_parameter(value, (first["axes"][axis] for axis in named(value)))
    return build.transpose(inner(*(arg.args[0] for arg in value.args), **along), first["axes"])


def _keeps_last_axis(view: Value) -> bool:
    match view.op:
        case "transpose":
            return view["axes"][-1] == view.rank - 1
        case "reshape":
            return view.args[0].rank > 1 and view.shape[-1:] == view.args[0].shape[-1:]
        case "flip":
            return view["axis"] < view.rank - 1
    return view.op == "reverse_sequence" and view.rank > 2


def _same_view(first: Value, other: Value) -> bool:
    if first.op == other.op == "reshape":
        shapes = [(view.shape[:-1], view.args[0].shape[:-1]) for view in (first, other)]
        return shapes[0] == shapes[1] and _keeps_last_axis(other)
    return (first.op, first.params, first.args[1:]) == (other.op, other.params, other.args[1:])


def _past_rowwise(value: Value, inner: Any) -> Value | None:
    if not is_row_by_row(value):
        return None
    moved = value.args[:1] if value.op == "matmul" else [arg for arg in value.args if arg.rank > 1]
    if not moved or not all(_same_view(moved[0], arg) for arg in moved):
        return None
    view = moved[0]
    pointwise = is_pointwise(value)
    only_scalars = all(arg in moved or not arg.rank for arg in value.args)
    if not (_keeps_last_axis(view) or (view.op == "transpose" and pointwise and only_scalars)):
        return None
    if any(arg.shape[:-1] != value.shape[:-1] for arg in moved) and view.op != "transpose":
        return None
    params = build.axis_parameter(value, [view.args[0].rank - 1]) if is_along_axis(value) else {}
    if noise_shape := value.params.get("noise_shape"):
        if view.op != "transpose":
            return None
        params["noise_shape"] = tuple(noise_shape[axis] for axis in build.inverse(view["axes"]))
    args = [arg.args[0] if arg in moved else arg for arg in value.args]
    if value.op == "matmul":
        args[1] = value.args[1]
    result = inner(*args, **params)
    if view.op == "reshape":
        return build.reshape(result, value.shape)
    return build.make(view.op, result, *view.args[1:], **view.params)
