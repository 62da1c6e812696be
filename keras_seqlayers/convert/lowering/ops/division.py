"""Quotients and remainders, and the ops that round a quotient."""

import functools

from keras_seqlayers.convert.lowering.ops.table import op
from keras_seqlayers.convert.symbolic import measured
from keras_seqlayers.convert.symbolic.build import apply, make, rebuild
from keras_seqlayers.convert.symbolic.values import Value, give_name


def to_last_bit(x: Value) -> Value:
    """`x` for an op that rounds it. A quotient's last bit may decide that, also after a shift."""
    if x.op in ("add", "subtract") and any(arg.op in ("constant", "weight") for arg in x.args):
        return rebuild(x, list(map(to_last_bit, x.args)))
    return give_name(make("rounded_divide", *x.args), x.name) if x.op == "divide" else x


def _rounding(kernel: str, /, x: Value) -> Value:
    return apply(kernel, to_last_bit(x)) if x.is_float else x


for _name, _kernel in {"Floor": "floor", "Ceil": "ceil", "Round": "round", "Rint": "round"}.items():
    op(_name)(functools.partial(_rounding, _kernel))


@op("FloorDiv")
def floor_divide(x: Value, y: Value) -> Value:
    """TensorFlow floors the rounded quotient: 0.5 // 0.1 is 5, where NumPy and Python give 4."""
    operands = measured.meet((x, y))
    if x.is_float:
        return apply("floor", make("rounded_divide", *operands))
    return make("floor_divide", *operands)


@op("TruncateDiv")
def truncate_divide(x: Value, y: Value) -> Value:
    if x.is_float:
        quotient = make("rounded_divide", x, y)
        below_zero = apply("less", quotient, 0)
        return apply("where", below_zero, apply("ceil", quotient), apply("floor", quotient))
    floored = make("floor_divide", x, y)
    return apply("where", _floor_is_lower(x, y), apply("add", floored, 1), floored)


@op("Div")
def divide(x: Value, y: Value) -> Value:
    return apply("divide", x, y) if x.is_float else truncate_divide(x, y)


@op("Mod", "TruncateMod")
def truncate_mod(x: Value, y: Value) -> Value:
    if x.is_float:
        return apply("multiply", apply("sign", x), apply("mod", apply("abs", x), apply("abs", y)))
    floored = make("mod", x, y)
    return apply("where", _floor_is_lower(x, y), apply("subtract", floored, y), floored)


def _floor_is_lower(x: Value, y: Value) -> Value:
    """Whether `x / y` is negative and not whole. It needs no `abs`, which the lowest int lacks."""
    signs_differ = apply("not_equal", apply("less", x, 0), apply("less", y, 0))
    return apply("logical_and", signs_differ, apply("not_equal", make("mod", x, y), 0))
