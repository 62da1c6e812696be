"""The shape and dtype of each kernel's result."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value

Shape = Sequence[Dim]
Spec = tuple[Shape, str]


def with_size(shape: Shape, axis: int, size: Dim) -> tuple[Dim, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast_shapes(shapes: Iterable[Shape]) -> list[Dim]:
    shapes = list(shapes)
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return [functools.reduce(sizes.broadcast, column) for column in columns]


def same_shape(first: Shape, second: Shape) -> list[Dim]:
    if len(first) != len(second):
        raise RefusedError(f"shapes {sizes.known(first)} and {sizes.known(second)} do not match")
    return list(map(sizes.same, first, second))


def unchanged(x: Value, *_: Value, **__: Any) -> Spec:
    return x.shape, x.dtype


def elementwise(*args: Value) -> Spec:
    return broadcast_shapes(arg.shape for arg in args), args[-1].dtype


def predicate(*args: Value) -> Spec:
    return broadcast_shapes(arg.shape for arg in args), "bool"


def cast(x: Value, dtype: str) -> Spec:
    return x.shape, dtype


def select(_: Value, x: Value, y: Value) -> Spec:
    return same_shape(x.shape, y.shape), x.dtype


def reduction(x: Value, axis: tuple[int, ...], keepdims: bool) -> Spec:
    return [1 if index in axis else size for index, size in enumerate(x.shape)], x.dtype


def position(x: Value, axis: int, keepdims: bool) -> Spec:
    return with_size(x.shape, axis, 1), "int32"


def order(x: Value, axis: int) -> Spec:
    return x.shape, "int32"


def labels(scores: Value, _: Value, **__: Any) -> Spec:
    return scores.shape[:2], "int32"


def arange(size: Dim) -> Spec:
    return [size], "int32"


def reshape(x: Value, newshape: Shape) -> Spec:
    sizes.same(sizes.product(x.shape), sizes.product(newshape))
    return newshape, x.dtype


def broadcast_to(x: Value, shape: Shape) -> Spec:
    same_shape(broadcast_shapes([x.shape, shape]), shape)
    return shape, x.dtype


def transpose(x: Value, axes: tuple[int, ...]) -> Spec:
    if sorted(axes) != list(range(x.rank)):
        raise RefusedError(f"{axes} is not an order of {x.rank} axes")
    return [x.shape[axis] for axis in axes], x.dtype


def tile(x: Value, repeats: Shape) -> Spec:
    return [size * count for size, count in zip(x.shape, repeats, strict=True)], x.dtype


def pad(x: Value, pad_width: Sequence[Shape], **_: Any) -> Spec:
    return [size + sum(pair) for size, pair in zip(x.shape, pad_width, strict=True)], x.dtype


def concatenate(*parts: Value, axis: int) -> Spec:
    shapes: list[Shape] = [with_size(part.shape, axis, 0) for part in parts]
    common = functools.reduce(same_shape, shapes)
    return with_size(common, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype


def sliced(x: Value, axis: int, start: Dim, stop: Dim | None, step: int) -> Spec:
    # An empty input may give a wrong size here, but `x[1:]` then has the plain size `n - 1`.
    size = x.shape[axis]
    first = sizes.maximum(_from_start(start, size), 0, filled=True)
    last = size if stop is None else sizes.minimum(_from_start(stop, size), size, filled=True)
    count = (sizes.maximum(last - first, 0, filled=True) + step - 1) // step
    return with_size(x.shape, axis, count), x.dtype


def _from_start(index: Dim, size: Dim) -> Dim:
    return index if sizes.least(index, filled=True) >= 0 else index + size * sizes.less(index, 0)


def take(x: Value, indices: Value, axis: int) -> Spec:
    return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype


def pick(x: Value, indices: Value) -> Spec:
    return (sizes.same(x.shape[0], indices.shape[0]), *indices.shape[1:], *x.shape[2:]), x.dtype


def matmul(x: Value, y: Value) -> Spec:
    sizes.same(x.shape[-1], y.shape[-2])
    return (*broadcast_shapes([x.shape[:-2], y.shape[:-2]]), x.shape[-2], y.shape[-1]), x.dtype


def einsum(*operands: Value, equation: str) -> Spec:
    left, result = equation.split("->")
    found: dict[str, Dim] = {}
    for letters, operand in zip(left.split(","), operands, strict=True):
        for letter, size in zip(letters, operand.shape, strict=True):
            found[letter] = sizes.same(found.get(letter, size), size)
    return [found[letter] for letter in result], operands[0].dtype


def _slide(x: Value, window: Shape, strides: Shape, padding: str) -> list[Dim]:
    spans = window if padding == "valid" else [1] * len(window)
    steps = zip(x.shape[1:-1], spans, strides, strict=True)
    return [x.shape[0], *((size - span + stride) // stride for size, span, stride in steps)]


def _convolve(x: Value, kernel: Value, strides: Shape, padding: str, rates: Shape) -> list[Dim]:
    window = [(size - 1) * rate + 1 for size, rate in zip(kernel.shape[:-2], rates, strict=True)]
    return _slide(x, window, strides, padding)


def conv(
    x: Value, kernel: Value, strides: Shape, padding: str, dilation_rate: Shape, **_: Any
) -> Spec:
    return [*_convolve(x, kernel, strides, padding, dilation_rate), kernel.shape[-1]], x.dtype


def depthwise(x: Value, kernel: Value, **params: Any) -> Spec:
    shape, dtype = conv(x, kernel, **params)
    return [*shape[:-1], kernel.shape[-2] * kernel.shape[-1]], dtype


def pool(x: Value, pool_size: Shape, strides: Shape, padding: str, **_: Any) -> Spec:
    return [*_slide(x, pool_size, strides, padding), x.shape[-1]], x.dtype
