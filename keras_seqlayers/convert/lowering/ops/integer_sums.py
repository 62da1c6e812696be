"""Sums and products of integers, which `keras.ops` widens or computes in floats."""

import functools
from collections.abc import Callable, Sequence

from keras_seqlayers.convert.lowering.ops.division import truncate_divide, truncate_mod
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.build import apply
from keras_seqlayers.convert.symbolic.constants import constant
from keras_seqlayers.convert.symbolic.values import Value

_NARROW = ("int8", "uint8", "int16")


def wrapping(accumulate: Callable[[Value], Value], x: Value) -> Value:
    """`accumulate(x)`, which wraps around in the dtype of `x` as it does in TensorFlow."""
    return build.cast(accumulate(_widened(x)), x.dtype)


def _widened(x: Value) -> Value:
    return build.cast(x, "int32") if x.dtype in _NARROW else x


def mean(x: Value, axes: Sequence[int], keep: bool) -> Value:
    """The truncated mean. TensorFlow sums in 64 bits, so the whole sum is never formed here."""
    wide = _widened(x)
    count = constant(sizes.maximum(sizes.product(x.shape[a] for a in set(axes)), 1), wide.dtype)
    shares, rest = (
        build.reduce("sum", part(wide, count), axes, keep)
        for part in (truncate_divide, truncate_mod)
    )
    floored = apply("add", shares, apply("floor_divide", rest, count))
    has_fraction = apply("not_equal", apply("mod", rest, count), 0)
    rounds_up = apply("logical_and", apply("less", floored, 0), has_fraction)
    return build.cast(apply("add", floored, build.cast(rounds_up, wide.dtype)), x.dtype)


def matmul(x: Value, y: Value) -> Value:
    sizes.same(x.shape[-1], y.shape[-2])
    terms = apply("multiply", build.expand(x, x.rank), build.expand(y, y.rank - 2))
    return wrapping(lambda terms: build.reduce("sum", terms, [terms.rank - 2]), terms)


def einsum(operands: Sequence[Value], subscripts: Sequence[str], result: str) -> Value:
    letters = list(dict.fromkeys(result + "".join(subscripts)))
    factors = (_spread(x, own, letters) for x, own in zip(operands, subscripts, strict=True))
    terms = functools.reduce(functools.partial(apply, "multiply"), factors)
    summed = range(len(result), len(letters))
    return wrapping(lambda terms: build.reduce("sum", terms, summed), terms)


def _spread(x: Value, subscript: str, letters: list[str]) -> Value:
    """`x` with one axis for each of the letters, of size 1 for those that it lacks."""
    own = [letter for letter in letters if letter in subscript]
    x = build.transpose(x, sorted(range(x.rank), key=lambda axis: letters.index(subscript[axis])))
    for axis, letter in enumerate(own):
        for _ in range(subscript.count(letter) - 1):  # a repeated letter takes the diagonal
            size = x.shape[axis]
            flat = build.reshape(x, [*x.shape[:axis], size * size, *x.shape[axis + 2 :]])
            x = build.take(flat, apply("multiply", build.arange(size), constant(size + 1)), axis)
    return build.reshape(x, [x.shape[own.index(c)] if c in own else 1 for c in letters])
