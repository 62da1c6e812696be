"""Ops that make tensors, read their shapes and rearrange them."""

import functools
import itertools
from typing import Any

import numpy as np

from keras_seqlayers.convert.lowering.ops.table import axis_in, dims, integers, one_of, op, require
from keras_seqlayers.convert.symbolic import build, measured, sizes
from keras_seqlayers.convert.symbolic.build import apply, make
from keras_seqlayers.convert.symbolic.constants import constant, scalar
from keras_seqlayers.convert.symbolic.patterns import as_vector
from keras_seqlayers.convert.symbolic.shapes import broadcast_shapes, with_size
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value


@op(
    "Identity",
    "Snapshot",
    "CheckNumerics",
    "PlaceholderWithDefault",
    ignores=["message", "dtype", "shape"],
)
def identity(x: Any) -> Any:
    return x


@op("IdentityN")
def identities(*inputs: Any) -> list[Any]:
    return list(inputs)


@op("NoOp")
def no_op() -> list[Any]:
    return []


@op("EnsureShape")
def ensure_shape(x: Value, *, shape: tuple[int | None, ...] | None) -> Value:
    require(shape is None or len(shape) == x.rank, f"its input is not of rank {len(shape or ())}")
    for axis, size in enumerate(shape or ()):
        x = x if size is None else build.sized(x, axis, size)
    return x


@op("Shape")
def shape_of(x: Value, *, out_type: str) -> Value:
    return constant(np.array(x.shape, object), out_type)


@op("ShapeN")
def shapes_of(*inputs: Value, out_type: str) -> list[Value]:
    return [shape_of(x, out_type=out_type) for x in inputs]


@op("Size")
def size_of(x: Value, *, out_type: str) -> Value:
    return constant(sizes.product(x.shape), out_type)


@op("Rank")
def rank_of(x: Value) -> Value:
    return constant(x.rank)


@op("Fill")
def fill(shape: Value, value: Value) -> Value:
    return build.broadcast_to(value, dims(shape, "shape"))


@op("BroadcastTo")
def broadcast_to(x: Value, shape: Value) -> Value:
    return fill(shape, x)


@op("BroadcastArgs")
def broadcast_args(first: Value, second: Value) -> Value:
    shape = broadcast_shapes(dims(each, "shape") for each in (first, second))
    return constant(np.array(shape, object), first.dtype)


@op("ZerosLike")
def zeros_like(x: Value) -> Value:
    return build.full(x.shape, 0, x.dtype)


@op("OnesLike")
def ones_like(x: Value) -> Value:
    return build.full(x.shape, 1, x.dtype)


@op("Range")
def range_of(start: Value, limit: Value, delta: Value) -> Value:
    first, last, step = map(scalar, (start, limit, delta))
    require(isinstance(step, int | float) and step, "its step is not a constant")
    count: Dim
    if start.is_float:
        if (first, step) == (0, 1) and limit.op == "cast" and not limit.args[0].is_float:
            return build.cast(range_of(constant(0), limit.args[0], constant(1)), limit.dtype)
        require(None not in (first, last), "its bounds are not constants")
        count = int(np.ceil((limit.data - start.data) / delta.data))
    elif None in (first, last):
        require((first, step) == (0, 1), "its length depends on the data")
        count = measured.size_from(limit)
    else:
        count = ((last - first) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)
    numbers = build.cast(build.arange(count), start.dtype)
    numbers = numbers if step == 1 else apply("multiply", numbers, delta)
    return numbers if first == 0 else apply("add", numbers, start)


@op("LinSpace")
def evenly_spaced(start: Value, stop: Value, count: Value) -> Value:
    (size,) = dims(count, "count")
    gaps = build.cast(constant(sizes.maximum(size - 1, 1)), start.dtype)
    step = apply("divide", apply("subtract", stop, start), gaps)
    return apply("add", apply("multiply", build.cast(build.arange(size), start.dtype), step), start)


@op("OneHot")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    dtype = "int64" if indices.dtype == "int64" else "int32"
    classes = build.cast(build.arange(*dims(depth, "depth")), dtype)
    ids = build.expand(build.cast(indices, dtype), indices.rank)
    encoded = apply("where", apply("equal", ids, classes), on, off)
    return build.move_axis(encoded, indices.rank, axis_in(axis, encoded.rank))


@op("Reshape")
def reshape(x: Value, shape: Value) -> Value:
    wanted = dims(shape, "shape")
    x = measured.fit(x, wanted)
    if -1 in wanted:
        axis = wanted.index(-1)
        # If a batch of one row was in fact broadcast, the reshape raises when it runs.
        total = sizes.unbroadcast(sizes.product(x.shape), wanted)
        wanted[axis] = total // sizes.product(with_size(wanted, axis, 1))
    return build.reshape(x, wanted)


@op("ExpandDims")
def expand_dims(x: Value, axis: Value) -> Value:
    return build.expand(x, axis_in(axis, x.rank + 1))


@op("Squeeze")
def squeeze(x: Value, *, squeeze_dims: list[int]) -> Value:
    if not squeeze_dims:
        # TensorFlow also drops an unknown axis that turns out to be 1, such as a batch of one row.
        x = build.reshape(x, [size for size in x.shape if size != 1])
        return make("squeeze", x, is_output=False) if None in sizes.known(x.shape) else x
    axes = [axis_in(axis, x.rank) for axis in squeeze_dims]
    for axis in axes:
        if sizes.same(x.shape[axis], 1) != x.shape[axis] and x.scopes:
            # In a cond's branch this must trace at sizes for which the branch is not taken.
            x = build.cut(x, axis, 0, 1)
    return build.drop_axes(x, axes)


@op("Transpose")
def transpose(x: Value, order: Value) -> Value:
    return build.transpose(x, [axis_in(axis, x.rank) for axis in integers(order, "order")])


@op("ConcatV2")
def concatenate(*inputs: Value) -> Value:
    parts, along = list(inputs[:-1]), axis_in(inputs[-1], inputs[0].rank)
    for axis in set(range(parts[0].rank)) - {along}:
        size = functools.reduce(sizes.same, (part.shape[axis] for part in parts))
        parts = [measured.match(part, axis, size) for part in parts]
    return build.concatenate(parts, along)


@op("Concat")
def concatenate_v1(axis: Value, *parts: Value) -> Value:
    return concatenate(*parts, axis)


@op("Pack")
def pack(*parts: Value, axis: int) -> Value:
    return build.stack(parts, axis_in(axis, parts[0].rank + 1))


@op("Unpack")
def unpack(x: Value, *, num: int, axis: int) -> list[Value]:
    along = axis_in(axis, x.rank)
    x = build.sized(x, along, num)
    return [build.take(x, index, along) for index in range(num)]


def _pieces(x: Value, axis: int, widths: list[Dim]) -> list[Value]:
    sizes.same(sum(widths), x.shape[axis])
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    pieces = (build.cut(x, axis, start, stop) for start, stop in edges)
    return [
        build.reshape(p, with_size(x.shape, axis, n)) for p, n in zip(pieces, widths, strict=True)
    ]


@op("Split")
def split(axis: Value, x: Value, *, num_split: int) -> list[Value]:
    along = axis_in(axis, x.rank)
    width = x.shape[along] // num_split
    return _pieces(build.sized(x, along, width * num_split), along, [width] * num_split)


@op("SplitV", ignores=["num_split"])
def split_unevenly(x: Value, sizes_: Value, axis: Value) -> list[Value]:
    along, widths = axis_in(axis, x.rank), dims(sizes_, "list of sizes")
    rest = x.shape[along] - (sum(widths) + 1)
    return _pieces(x, along, [rest if width == -1 else width for width in widths])


@op("Tile")
def tile(x: Value, multiples: Value) -> Value:
    repeats = dims(multiples, "list of multiples")
    pairs = list(zip(x.shape, repeats, strict=True))
    if all(1 in pair for pair in pairs):
        return build.broadcast_to(x, [size * count for size, count in pairs])
    return make("tile", x, repeats=tuple(repeats))


def pairs_of(paddings: Value) -> list[tuple[Dim, Dim]]:
    widths = dims(paddings, "padding")
    return list(zip(widths[::2], widths[1::2], strict=True))


@op("Pad", "PadV2")
def pad(x: Value, paddings: Value, value: Value | None = None) -> Value:
    number = 0 if value is None else scalar(value)
    require(isinstance(number, int | float), "the value that it pads with is not a constant")
    return build.pad(
        x, pairs_of(paddings), constant_values=number if x.dtype != "bool" else bool(number)
    )


@op("MirrorPad")
def mirror_pad(x: Value, paddings: Value, *, mode: str) -> Value:
    one_of("mode", mode, "REFLECT", "SYMMETRIC")
    skip = int(mode == "REFLECT")
    for axis, (before, after) in enumerate(pairs_of(paddings)):
        head = [build.flip(build.cut(x, axis, skip, skip + before), axis)] if before != 0 else []
        tail = [build.cut(build.flip(x, axis), axis, skip, skip + after)] if after != 0 else []
        shape = with_size(x.shape, axis, x.shape[axis] + before + after)
        x = build.reshape(build.concatenate([*head, x, *tail], axis), shape)
    return x


@op("ReverseV2")
def reverse(x: Value, axes: Value) -> Value:
    for axis in integers(axes, "list of axes"):
        x = build.flip(x, axis_in(axis, x.rank))
    return x


@op("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    front = [axis_in(batch_dim, x.rank), axis_in(seq_dim, x.rank)]
    order = front + [axis for axis in range(x.rank) if axis not in front]
    turned = make("reverse_sequence", build.transpose(x, order), as_vector(lengths))
    return build.transpose(turned, build.inverse(order))


@op("ListDiff")
def list_difference(x: Value, y: Value, *, out_idx: str) -> list[Value]:
    numbers, removed = np.array(integers(x, "list")), integers(y, "list")
    (kept,) = np.nonzero(~np.isin(numbers, removed))
    return [constant(numbers[kept], x.dtype), constant(kept, out_idx)]


@op("InvertPermutation")
def invert_permutation(x: Value) -> Value:
    return constant(build.inverse(integers(x, "permutation")), x.dtype)


@op("SpaceToBatchND")
def space_to_batch(x: Value, block_shape: Value, paddings: Value) -> Value:
    blocks = integers(block_shape, "block shape")
    count = len(blocks)
    rest = x.shape[1 + count :]
    x = build.pad(x, [(0, 0), *pairs_of(paddings), *[(0, 0)] * len(rest)])
    outer = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    x = build.reshape(x, [x.shape[0], *itertools.chain(*zip(outer, blocks, strict=True)), *rest])
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank)]
    return build.reshape(
        build.transpose(x, order), [x.shape[0] * sizes.product(blocks), *outer, *rest]
    )


@op("BatchToSpaceND")
def batch_to_space(x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = integers(block_shape, "block shape")
    count, batch = len(blocks), x.shape[0] // sizes.product(blocks)
    spatial = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
    rest = x.shape[1 + count :]
    x = build.reshape(x, [*blocks, batch, *x.shape[1:]])
    pairs = ((count + 1 + axis, axis) for axis in range(count))
    x = build.transpose(x, [count, *itertools.chain(*pairs), *range(2 * count + 1, x.rank)])
    x = build.reshape(x, [batch, *spatial, *rest])
    for axis, (before, after) in enumerate(pairs_of(crops), 1):
        size = x.shape[axis]
        x = _pieces(x, axis, [before, size - before - after, after])[1]
    return x


@op("SpaceToDepth")
def space_to_depth(x: Value, *, block_size: int, data_format: str) -> Value:
    one_of("data_format", data_format, "NHWC")
    rows, height, width, depth = x.shape
    height, width = height // block_size, width // block_size
    blocks = build.reshape(x, [rows, height, block_size, width, block_size * depth])
    return build.reshape(
        build.move_axis(blocks, 2, 3), [rows, height, width, depth * block_size**2]
    )


@op("DepthToSpace")
def depth_to_space(x: Value, *, block_size: int, data_format: str) -> Value:
    one_of("data_format", data_format, "NHWC")
    rows, height, width, depth = x.shape
    blocks = build.reshape(x, [rows, height, width, block_size, depth // block_size])
    shape = [rows, height * block_size, width * block_size, depth // block_size**2]
    return build.reshape(build.move_axis(blocks, 3, 2), shape)
