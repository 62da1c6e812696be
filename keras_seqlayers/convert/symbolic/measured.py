"""Tensors whose width is read from data, such as a sequence mask as wide as the largest length.

No backend can compile such a shape. But these tensors are functions of the position along that
axis, so where one meets an axis of an ordinary size, it can be computed at just those positions.
"""

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.axes import named
from keras_seqlayers.convert.symbolic.build import apply
from keras_seqlayers.convert.symbolic.constants import constant, scalar
from keras_seqlayers.convert.symbolic.patterns import (
    as_comparison,
    range_size,
    trace,
    uncast,
    unit_reshape,
    without_floor,
)
from keras_seqlayers.convert.symbolic.shapes import with_size
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import is_along_axis, is_pointwise, is_row_by_row
from keras_seqlayers.convert.symbolic.values import Value, walk


def size_from(count: Value) -> Dim:
    """The size that a scalar tensor gives, the same whether or not the graph keeps it above 0."""
    count = uncast(count)
    if count.op == "maximum" and 0 in map(scalar, count.args):
        count = without_floor(count)
    return sizes.measured(apply("maximum", build.cast(uncast(count), "int32"), 0))


def width_of(dim: Dim) -> Value:
    """The scalar tensor that holds a measured size."""
    atom = sizes.as_atom(dim)
    if atom is None or atom.kind != "measured":
        raise RefusedError("it computes with a size that depends on the data")
    return atom.operands[0]


def sample(value: Value, axis: int, positions: Value) -> Value:
    """The elements of `value` at these positions of its measured axis."""
    shape = with_size(value.shape, axis, positions.shape[0])
    if value.op == "arange":
        return positions
    if is_pointwise(value):
        args = [_sample_operand(arg, axis + arg.rank - value.rank, positions) for arg in value.args]
        return build.make(value.op, *args, **value.params)
    x = value.args[0]
    if value.op == "broadcast_to":
        return build.broadcast_to(_sample_operand(x, axis + x.rank - value.rank, positions), shape)
    if _is_prefix(value) and value["axis"] == axis:
        last = constant(x.shape[axis] - 1)
        return build.take(x, apply("maximum", apply("minimum", positions, last), 0), axis)
    if value.op == "matmul" and axis < value.rank - 1 and is_row_by_row(value):
        return build.make("matmul", sample(x, axis, positions), value.args[1])
    if is_along_axis(value) and axis not in named(value):
        return build.make(
            value.op, *(sample(y, axis, positions) for y in value.args), **value.params
        )
    if value.op == "transpose":
        return build.transpose(sample(x, value["axes"][axis], positions), value["axes"])
    if value.op == "reshape" and (places := unit_reshape(value)):
        source = next(source for source, target in places.items() if target == axis)
        return build.reshape(sample(x, source, positions), shape)
    # A cut is narrower than its measured size if that exceeds the sequence, so its end is unknown.
    if value.op == "flip" and value["axis"] == axis and _uncut_size(x, axis) is None:
        last = apply("subtract", width_of(value.shape[axis]), 1)
        return sample(x, axis, apply("subtract", last, positions))
    raise RefusedError(f"the size of {value.name!r} depends on the data")


def _is_prefix(value: Value) -> bool:
    """Whether `value` is a sequence cut to a measured size."""
    is_cut = value.op == "take" and value.args[1].op == "arange"
    return is_cut and sizes.is_measured(value.shape[value["axis"]])


def _uncut_size(x: Value, axis: int) -> Dim | None:
    """The length of the sequence that was cut to give this axis, if one was."""
    cuts = filter(_is_prefix, walk([x])) if sizes.is_measured(x.shape[axis]) else ()
    alike = (cut for cut in cuts if cut.shape[cut["axis"]] == x.shape[axis])
    return next((cut.args[0].shape[cut["axis"]] for cut in alike), None)


def restore(x: Value, axis: int, fill: float) -> Value:
    """`x`, if it comes from a sequence cut along this axis, filled up to that one's length."""
    if (size := _uncut_size(x, axis)) is None:
        return x
    return build.move_axis(extend(build.move_axis(x, axis, 0), size, fill), 0, axis)


def _sample_operand(x: Value, axis: int, positions: Value) -> Value:
    return sample(x, axis, positions) if axis >= 0 and sizes.is_measured(x.shape[axis]) else x


def meet(operands: tuple[Value, ...], broadcasts: bool = True) -> list[Value]:
    """The operands of an elementwise op, with measured axes given the size of those they meet."""
    met = list(operands)
    for index, x in enumerate(operands):
        for axis in range(-x.rank, 0):
            others = (y.shape[axis] for y in operands if y.rank >= -axis)
            size = next((n for n in others if n != 1 and not sizes.is_measured(n)), None)
            if size is not None and sizes.is_measured(x.shape[axis]):
                positions = build.arange(size)
                if broadcasts:  # TensorFlow repeats a mask whose width happens to be 1
                    single = apply("equal", width_of(x.shape[axis]), 1)
                    positions = apply("where", single, 0, positions)
                met[index] = sample(met[index], axis + x.rank, positions)
    return met


def extend(x: Value, size: Dim, fill: float = 0) -> Value:
    """`x`, whose first axis is measured, with `fill` after it up to `size`."""
    positions = build.arange(size)
    rows = sample(x, 0, positions)
    present = apply("less", positions, width_of(x.shape[0]))
    return apply("where", build.reshape(present, [size] + [1] * (x.rank - 1)), rows, fill)


def fit(x: Value, shape: list[Dim]) -> Value:
    """`x`, with a measured axis given the only size at which it can be reshaped to `shape`."""
    axes = [axis for axis, size in enumerate(x.shape) if sizes.is_measured(size)]
    if len(axes) != 1 or -1 in shape or any(map(sizes.is_measured, shape)):
        return x
    size = sizes.product(shape) // sizes.product(with_size(x.shape, axes[0], 1))
    return match(x, axes[0], size)


def match(x: Value, axis: int, size: Dim) -> Value:
    """`x` for an op that requires this size of an axis, which may be measured."""
    is_needed = sizes.is_measured(x.shape[axis]) and not sizes.is_measured(size)
    return sample(x, axis, build.arange(size)) if is_needed else x


def count(x: Value, axis: int) -> Value:
    """The sum of a sequence mask along its measured axis, which is kept. Else `x` itself."""
    mask, places = trace(x, x.rank)
    comparison, width = as_comparison(mask), x.shape[axis]
    if not (comparison and comparison.holds and sizes.is_measured(width)):
        return x
    steps, lengths, _ = comparison
    if range_size(steps) != width or width in lengths.shape or lengths.is_float:
        return x
    if axis not in (place for source, place in places.items() if mask.shape[source] == width):
        return x
    # The mask's first step has the shape of the sum. The count takes the place of its truth values.
    first = sample(x, axis, constant([0]))
    truth, _ = trace(first, first.rank)
    total = apply(
        "minimum", apply("maximum", lengths, 0), build.cast(width_of(width), lengths.dtype)
    )
    return build.rewrite([first], replace={truth: build.broadcast_to(total, truth.shape)})[0]
