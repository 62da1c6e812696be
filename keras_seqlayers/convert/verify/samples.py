"""Plausible inputs for a graph: ids within their table, lengths within their sequence."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, shape_fits
from keras_seqlayers.convert.graph.shapes import infer_shapes
from keras_seqlayers.convert.graph.tensors import numpy_dtype
from keras_seqlayers.convert.graph.tracing import CARRIERS, downstream
from keras_seqlayers.convert.lowering.constants import Constants

# The ops through which ids stay ids.
_MOVES = (
    *(*CARRIERS, "Cast", "Reshape", "Transpose", "ExpandDims", "Squeeze", "Slice", "StridedSlice"),
    *("Unpack", "Split", "ConcatV2", "Pack", "ReverseV2", "Pad", "Tile", "Select", "SelectV2"),
    *("TensorArrayScatterV3", "TensorArrayReadV3"),
)
_TAKES_LENGTHS = (
    *("BlockLSTM", "BlockLSTMV2", "ReverseSequence", "Range", "GatherNd", "GatherV2"),
    *("Less", "LessEqual", "Greater", "GreaterEqual", "While", "StatelessWhile"),
    *("CudnnRNNV3", "GreedyLabels"),
)
_SMALL_INTEGERS = 4
_LARGEST_SIZE = 512


@dataclass
class _InputRange:
    shape: tuple[int | None, ...]
    dtype: str
    vocabulary: int | None  # for ids
    is_length: bool


def guess_inputs(
    graph: Graph, sizes: Sequence[int], time_major: Sequence[bool]
) -> Iterator[list[np.ndarray]]:
    """Ever less likely inputs, for the caller to try until TensorFlow accepts one.

    A graph does not say which unknown sizes must agree. `sizes` gives one for each axis in
    batch-first order, and `time_major` says for each input whether that order is known to differ.
    """
    graph = _with_enough_audio(graph, frames=sizes[1])
    consumers = graph.consumers()
    inputs = [_describe(graph, consumers, ref) for ref in graph.inputs]
    layouts = [tuple(time_major), tuple(len(spec.shape) > 2 for spec in inputs)]
    layouts.append(tuple(len(spec.shape) > 2 or bool(spec.vocabulary) for spec in inputs))
    fixed = [spec.shape[int(swap)] for spec, swap in zip(inputs, time_major, strict=True)]
    batch = next(filter(None, fixed), sizes[0])
    by_axis = [(batch, *(size * scale for size in sizes[1:])) for scale in (1, 4)]
    by_axis += [tuple(sizes), (sizes[1],), (1, 16 * sizes[1], sizes[-1])]
    # A graph may fix a size that its placeholders leave open: in a weight, a state or a reshape.
    named = _sizes_in(graph)
    built_in = [(batch, t, width) for width in _widths_in(graph) for t in (sizes[1], width)]
    built_in += [(b, t, sizes[-1]) for t in (sizes[1], *named) for b in (batch, *named)]
    attempts = itertools.chain(
        itertools.product([0], by_axis + built_in, layouts, (False, True)),
        itertools.product([*range(1, 9), 0.5, 0.75, 0.875, 1.0], by_axis, layouts, (False, True)),
    )
    rng, seen = np.random.default_rng(0), set()
    for shorter, axes, layout, is_positive in attempts:
        shapes = [_fill(spec.shape, axes, swap) for spec, swap in zip(inputs, layout, strict=True)]
        steps = [
            _shortened(_steps(len(spec.shape), inputs, shapes, layout), shorter) * spec.is_length
            for spec in inputs
        ]
        if (key := (*shapes, *steps, is_positive)) not in seen:
            seen.add(key)
            cases = zip(inputs, shapes, steps, strict=True)
            yield [_draw(rng, *case, is_positive) for case in cases]


def length_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs that count steps."""
    consumers = graph.consumers()
    return [i for i, ref in enumerate(graph.inputs) if _describe(graph, consumers, ref).is_length]


def given_inputs(graph: Graph, data: Mapping[str, Any] | Sequence[Any]) -> list[np.ndarray]:
    """The user's arrays, by tensor name or in order, checked and in the inputs' dtypes."""
    labels = [graph.label(ref) for ref in graph.inputs]
    if not isinstance(data, Mapping):
        listed = [data] if isinstance(data, np.ndarray) else data
        data = {f"arr_{index}": array for index, array in enumerate(listed)}
    arrays = []
    for index, (ref, label) in enumerate(zip(graph.inputs, labels, strict=True)):
        names = (label, label.removesuffix(":0"), str(ref), f"arr_{index}")
        keys = [key for key in names if key in data]
        if not keys:
            raise GraphImportError(
                f"The data needs an array for each of {labels}. It has {list(data)}."
            )
        array, shape = np.asarray(data[keys[0]]), graph.nodes[ref.node].attrs["shape"]
        dtype = numpy_dtype(graph.dtype(ref))
        fits = array.size and shape_fits(array.shape, shape)
        if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise GraphImportError(
                f"{label!r} takes {dtype} of shape {shape}. The data has {array.dtype} of shape "
                f"{array.shape}."
            )
        arrays.append(array.astype(dtype))
    return arrays


def _with_enough_audio(graph: Graph, frames: int) -> Graph:
    """With a size for each axis of samples. A few would fill no window, and so prove nothing."""
    spectrograms = [node for node in graph.nodes.values() if node.op == "AudioSpectrogram"]
    spans = (node.attrs["window_size"] + frames * node.attrs["stride"] for node in spectrograms)
    if not (count := max(spans, default=0)):
        return graph
    shapes = [list(graph.nodes[ref.node].attrs["shape"]) for ref in graph.inputs]

    def lengths(*long: tuple[int, int]) -> list[Any]:
        """How many samples each spectrogram gets, if these axes are long and the others are 1."""
        tried = graph.with_input_shapes(
            tuple(count if (i, a) in long else size or 1 for a, size in enumerate(shape))
            for i, shape in enumerate(shapes)
        )
        found = infer_shapes(tried, [node.inputs[0] for node in spectrograms])
        return [shape and shape[0] for shape in found]

    unknown = [(i, a) for i, shape in enumerate(shapes) for a, n in enumerate(shape) if n is None]
    # An input may be flattened, and then its last axis is enough.
    audio = {i: a for i, a in unknown if lengths((i, a)) != lengths()}
    for index, axis in audio.items():
        shapes[index][axis] = count - 1
    return graph.with_input_shapes(map(tuple, shapes))


def _sizes_in(graph: Graph) -> list[int]:
    """Numbers in the graph that could be the size of a batch or a sequence, the likeliest first."""
    constants = (node for node in graph.nodes.values() if node.op == "Const")
    found = []
    for node in constants:
        value = node.attrs["value"]
        if value.dtype.kind == "i" and value.size <= 5:
            found += value.ravel()[:2].tolist()
        elif value.ndim > 1 and not any(value.strides):  # a zero state
            found.append(len(value))
    return sorted({n for n in found if 1 < n <= _LARGEST_SIZE}, key=lambda n: (n < 5, n))[:8]


def _widths_in(graph: Graph) -> list[int]:
    """The numbers of features that the first weights take, as a dense layer's or an LSTM's."""
    constants = (node for node in graph.upstream(graph.outputs) if node.op == "Const")
    shapes = (node.attrs["value"].shape for node in constants if node.attrs["value"].ndim > 1)
    widths = (n for *_, rows, columns in shapes for n in (rows, rows - columns // 4) if n > 0)
    return list(dict.fromkeys(widths))[:8]


def _describe(graph: Graph, consumers: Mapping[str, list[Node]], ref: Ref) -> _InputRange:
    shape, dtype = graph.nodes[ref.node].attrs["shape"], graph.dtype(ref)
    others = {node.op for node in graph.nodes.values()}.difference(_MOVES)
    moved = downstream(consumers, [ref.node], stop=others)
    limits = (_table_size(graph, node, moved) for name in moved for node in consumers[name])
    vocabulary = min(filter(None, limits), default=None)
    whole = {
        name: [node for node in nodes if "int" in "".join(node.dtypes) and node.op != "Shape"]
        for name, nodes in consumers.items()
    }
    counted = downstream(whole, [ref.node], stop=("ShapeN", "Size", "ArgMax", "Sum"))
    integers = [name for name in counted if "int" in graph.nodes[name].dtypes[0]]
    bounds = any(node.op in _TAKES_LENGTHS for name in integers for node in consumers[name])
    return _InputRange(shape, dtype, vocabulary, bounds and not vocabulary)


def _table_size(graph: Graph, node: Node, ids: set[str]) -> int | None:
    if node.op == "OneHot" and node.inputs[0].node in ids:
        return int(Constants(graph).scalar(node.inputs[1]) or 0)
    if node.op in ("Gather", "GatherV2") and node.inputs[1].node in ids:
        table = graph.producer(node.inputs[0], CARRIERS)
        if table.op == "Const" and table.attrs["value"].ndim:
            return len(table.attrs["value"])
        if "float" in node.dtypes[0] and not any(
            n.op == "Placeholder" for n in graph.upstream(node.inputs[:1])
        ):
            return 2  # a table that the graph computes, of unknown size
    return None


def _fill(shape: tuple[int | None, ...], sizes: Sequence[int], swap: bool) -> tuple[int, ...]:
    defaults = [sizes[min(axis, len(sizes) - 1)] for axis in range(len(shape))]
    if swap:
        defaults[:2] = defaults[1::-1]
    return tuple(
        default if size is None else size for size, default in zip(shape, defaults, strict=True)
    )


def _steps(
    rank: int, inputs: list[_InputRange], shapes: list[tuple[int, ...]], layout: Sequence[bool]
) -> int:
    """What lengths of that rank count: the next axis of an input of higher rank."""
    candidates = []
    for spec, shape, swap in zip(inputs, shapes, layout, strict=True):
        if len(shape) > rank and not spec.is_length:
            axis = 0 if swap and rank == 1 else rank
            holds_features = axis == len(shape) - 1 and "float" in spec.dtype
            candidates.append(
                (spec.shape[axis] is None, not holds_features, len(shape), shape[axis])
            )
    return max(candidates)[-1] if candidates else _SMALL_INTEGERS


def _shortened(steps: int, by: float) -> int:
    """Convolution and pooling take steps off: a number of them, or a fraction."""
    return max(1, steps - by if isinstance(by, int) else round(steps * (1 - by)))


def _draw(
    rng: np.random.Generator,
    spec: _InputRange,
    shape: tuple[int, ...],
    steps: int,
    is_positive: bool,
) -> np.ndarray:
    values: np.ndarray
    if spec.is_length:
        values = rng.integers(min(steps, 2), steps + 1, shape)
        values.flat[:1] = steps  # graphs often size a mask by the longest row
    elif spec.vocabulary:
        size = min(spec.vocabulary, np.iinfo(spec.dtype).max if "int" in spec.dtype else 2**11)
        values = rng.integers(min(size - 1, 1), size, shape) * _real_steps(rng, shape, is_positive)
    elif "float" in spec.dtype:
        values = rng.uniform(0.1, 1, shape) if is_positive else rng.normal(size=shape)
    else:
        values = rng.integers(1, _SMALL_INTEGERS, shape) * _real_steps(rng, shape, is_positive)
    return values.astype(numpy_dtype(spec.dtype))


def _real_steps(rng: np.random.Generator, shape: tuple[int, ...], unpadded: bool) -> np.ndarray:
    """Rows padded with zeros on the right, the first one not at all."""
    if unpadded or len(shape) < 2 or not shape[-1]:
        return np.ones(shape, bool)
    lengths = rng.integers(1, shape[-1] + 1, (*shape[:-1], 1))
    lengths.flat[:1] = shape[-1]
    return np.arange(shape[-1]) < lengths
