"""The closed table of everything that a saved program can run.

A kernel takes tensors by position and plain parameters by keyword. Names and parameters are part
of the saved format.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlayers import export
from keras_seqlayers.loops import scan_in_blocks, scan_states
from keras_seqlayers.runtime import lookups
from keras_seqlayers.runtime.dimensions import OPERATORS
from keras_seqlayers.types import Tensor

Kernel = Callable[..., Any]

UNARY = (
    *("abs", "negative", "sign", "square", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log"),
    *("log1p", "floor", "ceil", "round", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh"),
    *("cosh", "tanh", "arcsinh", "arccosh", "arctanh", "erf", "sigmoid", "relu", "relu6", "elu"),
    *("selu", "softplus", "softsign", "leaky_relu", "stop_gradient", "copy"),
)
BINARY = (
    *("add", "subtract", "multiply", "divide", "divide_no_nan", "floor_divide", "mod", "power"),
    *("maximum", "minimum", "arctan2", "rounded_divide"),
)
PREDICATES = (
    *("isnan", "isinf", "isfinite", "logical_not", "logical_and", "logical_or", "equal"),
    *("not_equal", "less", "less_equal", "greater", "greater_equal"),
)
REDUCTIONS = ("sum", "mean", "prod", "max", "min", "all", "any")
_OTHER_KERAS_OPS = (
    *("matmul", "transpose", "broadcast_to", "tile", "flip", "pad"),
    *("log_softmax", "cumsum", "cumprod", "argsort", "conv"),
    *("depthwise_conv", "max_pool", "average_pool"),
)

_WRITTEN_BELOW = ("max", "min", "rounded_divide")

KERNELS: dict[str, Kernel] = {
    name: getattr(ops, name)
    for name in UNARY + BINARY + PREDICATES + REDUCTIONS + _OTHER_KERAS_OPS
    if name not in _WRITTEN_BELOW
}


def kernel(function: Kernel) -> Kernel:
    """Enters a function in the table, under its name without the underscore."""
    name = function.__name__.removeprefix("_")
    if name in KERNELS:
        raise ValueError(f"There is already a kernel called {name!r}.")
    KERNELS[name] = function
    return function


kernel(export.where)


def available(dtype: str) -> str:
    """`dtype`, or its 32-bit form where the backend or its device has no 64-bit one."""
    if dtype == "float64" and keras.backend.backend() == "torch" and ops.zeros(()).is_mps:
        return "float32"
    return keras.backend.result_type(dtype) if keras.backend.backend() == "jax" else dtype


@kernel
def _constant(*, values: list[Any], shape: list[int], dtype: str) -> Tensor:
    if all(isinstance(value, int | float) for value in values):
        return ops.reshape(ops.convert_to_tensor(values, available(dtype)), shape)
    sizes = ops.stack([ops.convert_to_tensor(value, "int32") for value in values])
    return ops.reshape(_cast(sizes, dtype=dtype), shape)


@kernel
def _cast(x: Tensor, *, dtype: str) -> Tensor:
    return ops.cast(x, available(dtype))


@kernel
def _rounded_divide(x: Tensor, y: Tensor) -> Tensor:
    """The quotient to its last bit, for one that is then rounded to a whole number."""
    # Compilers multiply by a constant's reciprocal instead, so the divisor is made to depend on x.
    return ops.divide(x, ops.where(ops.isnan(x), x, y))


@kernel
def _beside(x: Tensor, _: Tensor) -> Tensor:
    """`x`, in a layer that takes the other tensor for its mask."""
    return x


@kernel
def _arange(*, size: Any) -> Tensor:
    return ops.arange(size, dtype="int32")


@kernel
def _concatenate(*parts: Tensor, axis: int) -> Tensor:
    return ops.concatenate(parts, axis)


@kernel
def _reshape(x: Tensor, *, newshape: list[Any]) -> Tensor:
    if _tensorflow_exports():
        # tf2onnx rewrites sizes that it can follow as "the input's own", and then wrongly merges
        # this reshape with one before it. It cannot follow `abs`.
        newshape = [ops.abs(size) if ops.is_tensor(size) else size for size in newshape]
    return ops.reshape(x, newshape)


@kernel
def _squeeze(x: Tensor, *, is_output: bool) -> Tensor:
    """Drops the axes that turn out to be 1. Only a model's output may change its rank like that."""
    if export.target():  # a signature has one rank
        return x
    if is_output:
        return ops.squeeze(x)
    if 1 in tuple(x.shape):
        raise ValueError(
            "The graph has a `Squeeze` with no axes, which would also remove the batch or the time "
            "axis of this tensor, since that has the size 1. Pass at least two rows and steps, or "
            "import the graph with `outputs=` before that node. Received: a tensor of shape "
            f"{tuple(x.shape)}"
        )
    # A TensorFlow graph learns its sizes only as it runs, and then this reshape fails.
    return ops.reshape(x, [OPERATORS["equal"](size, 1) + size for size in ops.shape(x)])


@kernel
def _softmax(x: Tensor, *, axis: int) -> Tensor:
    # Keras warns of an axis of size 1, which any sequence of one step has.
    return ops.exp(ops.log_softmax(x, axis)) if x.shape[axis] == 1 else ops.softmax(x, axis)


def _extreme(reduce: Kernel, lowest: bool, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    if 0 not in tuple(x.shape):
        return reduce(x, axis, keepdims)
    # Keras refuses an empty tensor, even an empty batch. TensorFlow starts from the far end.
    dtype = keras.backend.standardize_dtype(x.dtype)
    ends = (-np.inf, np.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    start = ops.convert_to_tensor(ends[0] if lowest else ends[1], dtype)
    return ops.broadcast_to(start, ops.shape(ops.sum(x, axis, keepdims)))


@kernel
def _max(x: Tensor, *, axis: Any, keepdims: bool) -> Tensor:
    return _extreme(ops.max, True, x, axis, keepdims)


@kernel
def _min(x: Tensor, *, axis: Any, keepdims: bool) -> Tensor:
    return _extreme(ops.min, False, x, axis, keepdims)


def _position(find: Kernel, extreme: Kernel, x: Tensor, axis: int, keepdims: bool) -> Tensor:
    """Keras holds -0 to be less than 0, with ops that LiteRT lacks. For TensorFlow they tie."""
    if _tensorflow_exports():
        # Not otherwise: XLA may compute `x` twice and round differently, and nothing would match.
        matches = ops.equal(x, extreme(x, axis=axis, keepdims=True))
        return ops.argmax(ops.cast(matches, "int32"), axis, keepdims)
    return find(ops.where(ops.equal(x, 0), ops.zeros_like(x), x), axis, keepdims)


@kernel
def _argmax(x: Tensor, *, axis: int, keepdims: bool) -> Tensor:
    return _position(ops.argmax, _max, x, axis, keepdims)


@kernel
def _argmin(x: Tensor, *, axis: int, keepdims: bool) -> Tensor:
    return _position(ops.argmin, _min, x, axis, keepdims)


@kernel
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, *operands)


@kernel
def _slice(x: Tensor, *, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


@kernel
def _select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Whole rows of `x` or of `y`."""
    return export.where(ops.reshape(condition, [-1] + [1] * (len(x.shape) - 1)), x, y)


@kernel
def _take(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """One index may count from the end, as in a slice. Several are a gather's, and may not."""
    if not len(indices.shape) or x.shape[axis] == 0:
        return ops.take(x, indices, axis)
    indices, inside = lookups.checked_ids(indices, ops.shape(x)[axis])
    return lookups.spoiled(ops.take(x, indices, axis), inside, axis % len(x.shape))


@kernel
def _pick(x: Tensor, indices: Tensor) -> Tensor:
    """`x[row, indices[row]]` for every row. With no steps at all, the index 0 gives zeros."""
    width = ops.shape(x)[1]
    size = max(width, 1) if isinstance(width, int) else ops.maximum(_scalar(width), 1)
    indices, inside = lookups.checked_ids(indices, size)
    return lookups.spoiled(_nearest_in_row(x, indices), inside, 0)


def _nearest_in_row(x: Tensor, indices: Tensor) -> Tensor:
    # With a spare column there is always something to read, which an export from JAX must prove.
    x = _with_spare(x, 1)
    rows, width, *rest = ops.shape(x)
    starts = ops.arange(rows, dtype="int32") * width
    starts = ops.reshape(starts, [rows] + [1] * (len(indices.shape) - 1))
    # The clip keeps a bad index from reading another row.
    within = ops.maximum(ops.minimum(ops.cast(indices, "int32"), _scalar(width - 1)), 0)
    within = ops.reshape(within, [rows, *ops.shape(indices)[1:]])
    return ops.take(ops.reshape(x, [rows * width, *rest]), starts + within, axis=0)


@kernel
def _reverse_sequence(x: Tensor, lengths: Tensor) -> Tensor:
    """Each row of a batch-major `x` with its first `lengths[row]` steps reversed."""
    steps = ops.arange(ops.shape(x)[1], dtype="int32")[None]
    lengths = ops.cast(lengths, "int32")[:, None]
    return _nearest_in_row(x, ops.where(steps < lengths, lengths - 1 - steps, steps))


@kernel
def _cond(*, blocks: list[Kernel], condition: Any) -> Tensor:
    otherwise, then = blocks
    if isinstance(condition, int):
        return (then if condition else otherwise)()[0]
    holds, branches = ops.not_equal(condition, 0), [lambda: otherwise()[0], lambda: then()[0]]
    if export.target():  # ONNX and LiteRT have no switch
        return ops.cond(holds, *reversed(branches))
    # TensorFlow's XLA compiles both branches of a cond, though one may not fit the sizes at hand.
    # Of a switch on those sizes it compiles only the branch that is taken.
    return ops.switch(ops.cast(holds, "int32"), branches)


@kernel
def _scan(
    *operands: Tensor, blocks: list[Kernel], length: Any, states: int, outputs: list[Any]
) -> list[Tensor]:
    """Runs `body(step number, *states, *elements) -> (*states, *outputs)` along the sequences.

    The operands are the initial states and then the sequences. The results are the final states
    and then the stacked outputs, whose shapes and dtypes for one step are given.
    """
    (body,) = blocks

    def advance(previous: list[Tensor], step: list[Tensor]) -> list[Tensor]:
        results = body(step[0], *previous[:states], *step[1:])
        # Each keeps the dtype and the known sizes that it came with, as a traced loop requires.
        pairs = zip(results, previous, strict=True)
        return [ops.reshape(ops.cast(new, old.dtype), ops.shape(old)) for new, old in pairs]

    blanks = [ops.zeros(tuple(shape), available(dtype)) for shape, dtype in outputs]
    sequences = [_arange(size=length), *operands[states:]]
    initial = [*operands[:states], *blanks]
    if _tensorflow_exports():
        return _scan_for_export(advance, initial, sequences, states)
    # JAX exports only a scan that is sure to take a step, so a symbolic length gets a spare one.
    spare = not isinstance(length, int) and not ops.is_tensor(length)
    sequences = [_with_spare(sequence, 0) for sequence in sequences] if spare else sequences
    history = scan_states(advance, initial, sequences)
    history = [stack[:-1] for stack in history] if spare else history
    return [stack[-1] for stack in history[:states]] + [stack[1:] for stack in history[states:]]


def _scan_for_export(
    advance: Kernel, initial: list[Tensor], sequences: list[Tensor], states: int
) -> list[Tensor]:
    # An empty batch leaves a state such as a sum to compute, so no buffer may be empty.
    spares = [[int(not size) for size in blank.shape] for blank in initial[states:]]

    def keep(state: list[Tensor]) -> list[Tensor]:
        pairs = zip(state[states:], spares, strict=True)
        return [ops.pad(x, [(0, n) for n in spare]) if any(spare) else x for x, spare in pairs]

    final, stacks = scan_in_blocks(advance, initial, sequences, keep)
    cuts = [[slice(-1 if n else None) for n in (0, *spare)] for spare in spares]
    return final[:states] + [stack[tuple(cut)] for stack, cut in zip(stacks, cuts, strict=True)]


def _tensorflow_exports() -> bool:
    """Whether the ops may be bound for ONNX or LiteRT."""
    return keras.backend.backend() == "tensorflow" and export.target() is not None


def _scalar(size: Any) -> Tensor:
    return ops.convert_to_tensor(size, "int32")


def _with_spare(x: Tensor, axis: int) -> Tensor:
    """`x` with one more element, a zero, at the end of an axis."""
    return ops.pad(x, [(0, int(index == axis)) for index in range(len(x.shape))])
