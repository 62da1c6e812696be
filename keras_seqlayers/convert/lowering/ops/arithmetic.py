"""Elementwise ops, reductions and products."""

import functools
import string
from collections.abc import Callable

from keras_seqlayers.convert.lowering.ops import integer_sums
from keras_seqlayers.convert.lowering.ops.division import to_last_bit
from keras_seqlayers.convert.lowering.ops.table import (
    DTYPES,
    axis_in,
    integers,
    one_of,
    op,
    require,
)
from keras_seqlayers.convert.symbolic import build, measured, sizes
from keras_seqlayers.convert.symbolic.build import apply, make
from keras_seqlayers.convert.symbolic.constants import constant
from keras_seqlayers.convert.symbolic.values import Value

_NAMED_ALIKE = (
    *("Abs", "Sign", "Square", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Expm1", "Log", "Log1p"),
    *("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Erf", "Sigmoid"),
    *("Relu", "Elu", "Selu", "Softplus", "Softsign", "IsNan", "IsInf", "IsFinite"),
    *("Add", "Maximum", "Minimum", "Less", "Greater"),
)
_ELEMENTWISE = {
    **{name: name.lower() for name in _NAMED_ALIKE},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "Neg": "negative",
    "Inv": "reciprocal",
    "AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "RealDiv": "divide",
    "DivNoNan": "divide_no_nan",
    "FloorMod": "mod",
    "Pow": "power",
    "LessEqual": "less_equal",
    "GreaterEqual": "greater_equal",
    "LogicalNot": "logical_not",
    "LogicalAnd": "logical_and",
    "LogicalOr": "logical_or",
    "SelectV2": "where",
}
_FLOAT_ONLY = ("divide", "reciprocal", "divide_no_nan")
_ERFC_SERIES = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)
_NEUTRAL = {"sum": 0, "prod": 1, "max": -float("inf"), "min": float("inf")}


def _elementwise(kernel: str, /, *operands: Value) -> Value:
    require(kernel not in _FLOAT_ONLY or operands[0].is_float, "it divides integers")
    return make(kernel, *measured.meet(operands))


for _name, _kernel in _ELEMENTWISE.items():
    op(_name)(functools.partial(_elementwise, _kernel))
# Shapes that do not broadcast are always an error here, never the scalar that `==` would give.
for _name, _kernel in ("Equal", "equal"), ("NotEqual", "not_equal"):
    op(_name, ignores=["incompatible_shape_error"])(functools.partial(_elementwise, _kernel))


@op("Cast")
def cast(x: Value, *, DstT: str, Truncate: bool = False) -> Value:
    one_of("Truncate", Truncate, False)
    one_of("DstT", DstT, *DTYPES)
    return build.cast(to_last_bit(x) if "int" in DstT else x, DstT)


@op("StopGradient", "PreventGradient", ignores=["message"])
def stop_gradient(x: Value) -> Value:
    return make("stop_gradient", x) if x.is_float and x.op != "constant" else x


@op("Relu6")
def relu6(x: Value) -> Value:
    """On JAX, Keras's `relu6` makes floats of integers, which then no longer wrap around."""
    return _elementwise("relu6", x) if x.is_float else apply("minimum", apply("relu", x), 6)


@op("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return make("leaky_relu", x, negative_slope=alpha)


@op("Erfc")
def erfc(x: Value) -> Value:
    """`1 - erf(x)` has no digits left in the tail, where Numerical Recipes' fit takes over."""
    wide = build.cast(x, "float32") if x.dtype == "float16" else x
    far = apply("maximum", wide, 0.5)
    t = apply("divide", 2, apply("add", far, 2))
    series = constant(_ERFC_SERIES[-1], wide.dtype)
    for coefficient in reversed(_ERFC_SERIES[:-1]):
        series = apply("add", apply("multiply", series, t), coefficient)
    tail = apply("multiply", t, apply("exp", apply("subtract", series, apply("square", far))))
    near = apply("subtract", 1, apply("erf", wide))
    return build.cast(apply("where", apply("greater", wide, 1), tail, near), x.dtype)


@op("AddN")
def add_n(*terms: Value) -> Value:
    return functools.reduce(functools.partial(apply, "add"), terms)


@op("SquaredDifference")
def squared_difference(x: Value, y: Value) -> Value:
    return apply("square", apply("subtract", x, y))


@op("ClipByValue")
def clip_by_value(x: Value, low: Value, high: Value) -> Value:
    return apply("maximum", apply("minimum", x, high), low)


@op("MulNoNan")
def multiply_no_nan(x: Value, y: Value) -> Value:
    return apply("multiply", apply("where", apply("equal", y, 0), 0, x), y)


@op("Xlogy")
def xlogy(x: Value, y: Value) -> Value:
    return apply("multiply", x, apply("log", apply("where", apply("equal", x, 0), 1, y)))


@op("Xdivy")
def xdivy(x: Value, y: Value) -> Value:
    return apply("divide", x, apply("where", apply("equal", x, 0), 1, y))


@op("Select")
def select(condition: Value, x: Value, y: Value) -> Value:
    if condition.rank == 1 < x.rank:
        return make("select", condition, x, y)
    return make("where", *measured.meet((condition, x, y), broadcasts=False))


def _reduction(kernel: str, /, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    along = [axis_in(axis, x.rank) for axis in integers(axes, "list of axes")]
    if kernel == "sum":
        x = functools.reduce(measured.count, along, x)
    if kernel == "mean" and not x.is_float:
        return integer_sums.mean(x, along, keep_dims)
    for axis in along if kernel in _NEUTRAL and (x.is_float or kernel == "sum") else ():
        x = measured.restore(x, axis, _NEUTRAL[kernel])
    reduce = functools.partial(build.reduce, kernel, axes=along, keep=keep_dims)
    return integer_sums.wrapping(reduce, x) if kernel in ("sum", "prod") else reduce(x)


def _position(kernel: str, /, x: Value, axis: Value, *, output_type: str) -> Value:
    along = axis_in(axis, x.rank)
    found = make(kernel, x, axis=along, keepdims=True)
    return build.cast(build.drop_axes(found, [along]), output_type)


def _running(
    kernel: str, start: int, /, x: Value, axis: Value, *, exclusive: bool, reverse: bool
) -> Value:
    along = axis_in(axis, x.rank)
    turn: Callable[[Value], Value] = (lambda y: build.flip(y, along)) if reverse else (lambda y: y)
    result = integer_sums.wrapping(lambda x: make(kernel, x, axis=along), turn(x))
    if exclusive:
        widths = [(int(index == along), 0) for index in range(x.rank)]
        result = build.cut(build.pad(result, widths, constant_values=start), along, 0, -1)
    return turn(result)


for _name in ("Sum", "Mean", "Prod", "Max", "Min", "All", "Any"):
    op(_name)(functools.partial(_reduction, _name.lower()))
for _name in ("ArgMax", "ArgMin"):
    op(_name)(functools.partial(_position, _name.lower()))
op("Cumsum")(functools.partial(_running, "cumsum", 0))
op("Cumprod")(functools.partial(_running, "cumprod", 1))


@op("EuclideanNorm")
def euclidean_norm(x: Value, axes: Value, *, keep_dims: bool) -> Value:
    require(x.is_float, "it takes the norm of integers")
    return apply("sqrt", _reduction("sum", apply("square", x), axes, keep_dims=keep_dims))


@op("L2Loss")
def l2_loss(x: Value) -> Value:
    return apply("multiply", build.reduce("sum", apply("square", x), range(x.rank)), 0.5)


def _product(x: Value, y: Value, turn_x: bool, turn_y: bool) -> Value:
    require(min(x.rank, y.rank) >= 2, "its inputs are not matrices")
    x = build.move_axis(x, x.rank - 1, x.rank - 2) if turn_x else x
    y = build.move_axis(y, y.rank - 1, y.rank - 2) if turn_y else y
    x, y = measured.match(x, x.rank - 1, y.shape[-2]), measured.match(y, y.rank - 2, x.shape[-1])
    if not x.is_float:
        return integer_sums.matmul(x, y)
    return make("matmul", build.sized(x, -1, y.shape[-2]) if y.rank == 2 else x, y)


@op("MatMul")
def matmul(x: Value, y: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    return _product(x, y, transpose_a, transpose_b)


@op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(x: Value, y: Value, *, adj_x: bool, adj_y: bool, Tout: str | None = None) -> Value:
    require(x.dtype == y.dtype == (Tout or x.dtype), "it mixes dtypes")
    return _product(x, y, adj_x, adj_y)


@op("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    left, result = equation.replace(" ", "").split("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms, widest = [], ""
    for term, operand in zip(left.split(","), operands, strict=True):
        letters = spare[len(spare) - (operand.rank - len(term.replace("...", ""))) :]
        terms.append(term.replace("...", letters))
        widest = max(widest, letters, key=len)
    result = result.replace("...", widest)
    require("".join([*terms, result]).isalpha(), f"its equation {equation!r} is not understood")
    if not operands[0].is_float:
        return integer_sums.einsum(operands, terms, result)
    if len(terms) == 2 and len(terms[1]) == 2 <= len(terms[0]):
        leading, inner, outer = terms[0][:-1], terms[0][-1], terms[1][1]
        distinct = len({*leading, inner, outer}) == len(leading) + 2
        if distinct and terms[1][0] == inner and list(result) == [*leading, outer]:
            return _product(operands[0], operands[1], False, False)
    return make("einsum", *operands, equation=f"{','.join(terms)}->{result}")


@op("MatrixBandPart")
def band_part(x: Value, lower: Value, upper: Value) -> Value:
    rows, columns = (build.cast(build.arange(size), lower.dtype) for size in x.shape[-2:])
    below = apply("subtract", build.expand(rows, 1), columns)
    kept = constant(True, "bool")
    for distance, limit in (below, lower), (apply("negative", below), upper):
        inside = apply("logical_or", apply("less", limit, 0), apply("less_equal", distance, limit))
        kept = apply("logical_and", kept, inside)
    return apply("where", kept, x, 0)


def _main_diagonal(k: Value | None) -> None:
    require(k is None or set(integers(k, "k")) == {0}, "its diagonal is not the main one")


@op("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", ignores=["align"])
def diagonal_matrix(diagonal: Value, k: Value | None = None, *rest: Value) -> Value:
    _main_diagonal(k)
    *shape, fill = rest or [constant(0, diagonal.dtype)]
    require(all(integers(size, "size") == [-1] for size in shape), "it pads the matrix")
    places = build.arange(diagonal.shape[-1])
    on_diagonal = apply("equal", build.expand(places, 1), places)
    return apply("where", on_diagonal, build.expand(diagonal, diagonal.rank), fill)


@op("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3", ignores=["align"])
def diagonal_part(x: Value, k: Value | None = None, _: Value | None = None) -> Value:
    _main_diagonal(k)
    *leading, rows, columns = x.shape
    places = apply("multiply", build.arange(sizes.minimum(rows, columns)), constant(columns + 1))
    return build.take(build.reshape(x, [*leading, rows * columns]), places, x.rank - 2)
