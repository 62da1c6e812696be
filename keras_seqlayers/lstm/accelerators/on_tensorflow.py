"""TensorFlow: the blocked recurrence under XLA, inside a graph that need not be.

XLA compiles anew for every shape. So a sequence of unknown length is given to it in segments of
one size, and a batch of unknown size is rounded up to one of a few. Until that size has
proved worth compiling, the portable loops run instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf
from keras import ops

from keras_seqlayers import export
from keras_seqlayers.lstm import portable
from keras_seqlayers.lstm.accelerators import blocks, compile_cost, steady_rows
from keras_seqlayers.lstm.arguments import Arguments
from keras_seqlayers.lstm.equations import Cell, State, select, widened
from keras_seqlayers.lstm.wanted import NO_SECOND_ORDER, Wanted
from keras_seqlayers.types import Tensor

# The blocks in a segment, by whether the length is known. Segments of padding need no trace.
_KNOWN_BLOCKS, _UNKNOWN_BLOCKS = 16, 4
_BATCH_SIZES = [1, 2, 3, *(size << shift for shift in range(29) for size in (4, 5, 6, 7))]


def serves(x: Tensor) -> bool:
    # On a GPU, Keras compiles the whole model, and a loop whose length depends on data would
    # wait for the host at every step.
    on_cpu = not tf.config.get_visible_devices("GPU") and not tf.config.get_visible_devices("TPU")
    return on_cpu and not tf.executing_eagerly()


def is_transforming(arguments: Any) -> bool:
    """`tf.vectorized_map` cannot convert the table that counts calls."""
    return export.is_called_from("tensorflow.python.ops.parallel_for")


def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, wanted: Wanted
) -> tuple[Tensor, State]:
    arguments = Arguments(*widened(cell, x), real, state)

    @tf.custom_gradient
    def recurrence(*tensors: Tensor) -> tuple[tuple[Tensor, ...], Callable[..., Any]]:
        # Out of the tape's sight, or it would prepare XLA's functions for differentiation.
        given = arguments.unpack([tf.stop_gradient(t) for t in tensors])
        is_compiled = tf.__internal__.get_enclosing_xla_context() is not None
        is_worth_compiling = is_compiled or steady_rows() is not None
        passes = _compiled_passes(*given) if is_worth_compiling else _Tiers(*given)
        y, final, traces = passes.forward(traced=wanted.gradients)

        def gradient(*upstream: Tensor) -> tuple[Tensor, ...]:
            dy, dh, dc = (tf.stop_gradient(tf.convert_to_tensor(u)) for u in upstream)
            kept = traces or passes.forward(traced=True)[2]
            gradients = arguments.pack_gradients(*passes.backward(kept, dy, State(dh, dc)))
            return _final(gradients, depending_on=[*tensors, *upstream])

        return (y, *final), gradient

    y, h, c = recurrence(*arguments.tensors)
    return y, State(h, c)


def _final(gradients: tuple[Tensor, ...], depending_on: list[Tensor]) -> tuple[Tensor, ...]:
    """The same gradients, which raise when differentiated instead of passing for constants."""

    def refuse(*_: Tensor) -> None:
        raise NotImplementedError(NO_SECOND_ORDER)

    present = [gradient for gradient in gradients if gradient is not None]
    guarded = iter(tf.custom_gradient(lambda *_: (present, refuse))(*depending_on))
    return tuple(None if gradient is None else next(guarded) for gradient in gradients)


_forward = tf.function(blocks.forward, jit_compile=True, autograph=False)
_backward = tf.function(blocks.backward, jit_compile=True, autograph=False)


def _compiled_passes(
    cell: Cell, x: Tensor, real: Tensor | None, state: State
) -> "_Whole | _Segments":
    steps, batch, _ = x.shape
    is_short = steps and batch and steps <= _KNOWN_BLOCKS * blocks.preferred_length(batch)
    return (_Whole if is_short else _Segments)(cell, x, real, state)


class _Tiers:
    """The two passes, compiled or not."""

    def __init__(self, cell: Cell, x: Tensor, real: Tensor | None, state: State) -> None:
        self.cell, self.x, self.state = cell, x, state
        self.warm = _compiled_passes(cell, x, real, state)
        self.cold = _Loops(cell, x, real, state)
        weights = cell.kernel.shape.num_elements() + cell.recurrent_kernel.shape.num_elements()
        (steps, batch, _), is_fixed = ops.shape(x), x.shape.is_fully_defined()
        self.is_worth_compiling = compile_cost.is_worth_compiling(
            batch, self.warm.rows, steps, weights, is_fixed
        )

    def forward(self, traced: bool) -> tuple[Tensor, State, Any]:
        def warm() -> Any:
            y, final, kept = self.warm.forward(traced)
            return y, final, (kept, self.cold.blank()) if traced else ()

        def cold() -> Any:
            y, final, kept = self.cold.forward()
            return y, final, (self.warm.blank(), kept) if traced else ()

        y, final, kept = tf.cond(self.is_worth_compiling, warm, cold)
        y = tf.ensure_shape(y, (*self.x.shape[:2], self.state.h.shape[1]))
        return y, _shaped(final, self.state), kept

    def backward(self, kept: Any, dy: Tensor, final: State) -> tuple[list[Tensor], Tensor, State]:
        gradients = tf.cond(
            self.is_worth_compiling,
            lambda: self.warm.backward(kept[0], dy, final),
            lambda: self.cold.backward(kept[1], dy, final),
        )
        return _shaped(gradients, (self.cell.weights, self.x, self.state))


class _Loops:
    """The same two passes by the portable code, which needs no compiling."""

    def __init__(self, cell: Cell, x: Tensor, real: Tensor | None, state: State) -> None:
        self.cell, self.x, self.real, self.state = cell, x, real, state

    def blank(self) -> Any:
        return State(*(part[None][:0] for part in self.state))

    def forward(self) -> tuple[Tensor, State, Any]:
        x = portable.cleared(self.x, self.real)
        states = portable.forward(self.cell, x, self.real, self.state)
        return select(self.real, states.h[1:]), State(states.h[-1], states.c[-1]), states

    def backward(
        self, states: State, dy: Tensor, final: State
    ) -> tuple[list[Tensor], Tensor, State]:
        direct = State(select(self.real, dy), tf.zeros_like(dy))
        upstream = State(*map(_of_every_state, direct, final))
        x = portable.cleared(self.x, self.real)
        return portable.backward(self.cell, x, self.real, self.state, states, upstream)


def _of_every_state(of_outputs: Tensor, of_last: Tensor) -> Tensor:
    """The gradients that reach the initial state and the one after each step."""
    gradients = tf.pad(of_outputs, [(1, 0), (0, 0), (0, 0)])
    return tf.concat([gradients[:-1], gradients[-1:] + of_last], axis=0)


class _Whole:
    """One call's arguments, of a known size that XLA takes at once."""

    def __init__(self, cell: Cell, x: Tensor, real: Tensor | None, state: State) -> None:
        self.cell, self.x, self.real, self.state, self.rows = cell, x, real, state, x.shape[1]

    def forward(self, traced: bool) -> tuple[Tensor, State, Any]:
        return _forward(self.cell, self.x, self.real, self.state, traced)

    def backward(self, trace: Any, dy: Tensor, final: State) -> tuple[list[Tensor], Tensor, State]:
        shaped = partial(tf.ensure_shape, shape=(self.x.shape[0], *self.state.h.shape))
        trace, dy = tf.nest.map_structure(shaped, (trace, dy))
        return _backward(self.cell, self.x, self.real, trace, dy, _shaped(final, self.state))

    def blank(self) -> blocks.Saved:
        return blocks.Saved.filled_by(partial(tf.zeros, (0, 0, 0), self.x.dtype))


class _Segments:
    """One call's arguments, and the loops that hand them to XLA a padded segment at a time."""

    def __init__(self, cell: Cell, x: Tensor, real: Tensor | None, state: State) -> None:
        self.steps, self.batch, _ = ops.shape(x)
        self.units = cell.recurrent_kernel.shape[0]
        self.rows = self.batch if isinstance(self.batch, int) else _rounded_up(self.batch)
        block = blocks.preferred_length(self.rows)
        self.length = (
            blocks.even_length(self.steps, _KNOWN_BLOCKS * block)
            if isinstance(self.steps, int)
            else _UNKNOWN_BLOCKS * block
        )
        real = tf.ones((self.steps, self.batch, 1), tf.bool) if real is None else real
        if cell.recurrent_keep is not None:
            cell = cell._replace(recurrent_keep=self._pad(cell.recurrent_keep))
        # At least one segment runs, even with no steps, which gives the results their shape.
        self.count = tf.maximum(1, (self.steps + self.length - 1) // self.length)
        self.cell, self.x, self.real = cell, self._cut(x), self._cut(real)
        self.initial = State(*map(self._pad, state))
        used = tf.cast(tf.reduce_any(self.real, (1, 2, 3)), tf.int32)
        self.last = tf.reduce_max(used * tf.range(self.count))

    def forward(self, traced: bool) -> tuple[Tensor, State, Any]:
        def body(index: Tensor, state: State, arrays: Any) -> Any:
            y, state, trace = _forward(self.cell, self.x[index], self.real[index], state, traced)
            arrays = tf.nest.map_structure(lambda a, t: a.write(index, t), arrays, (y, trace))
            return index + 1, _shaped(state, self.initial), arrays

        start = (0, self.initial, (self._array(self.units), self.blank() if traced else ()))
        _, state, (y, traces) = tf.while_loop(lambda index, *_: index <= self.last, body, start)
        return self._join(y), State(*(part[: self.batch] for part in state)), traces

    def backward(self, traces: Any, dy: Tensor, final: State) -> tuple[list[Tensor], Tensor, State]:
        def body(index: Tensor, later: State, dx: tf.TensorArray, weights: list[Tensor]) -> Any:
            trace = tf.nest.map_structure(lambda array: array.read(index), traces)
            x, real, upstream = self.x[index], self.real[index], dy[index]
            more, segment, later = _backward(self.cell, x, real, trace, upstream, later)
            weights = tf.nest.map_structure(tf.add, weights, _shaped(more, weights))
            return index - 1, _shaped(later, self.initial), dx.write(index, segment), weights

        dy, zeros = self._cut(dy), [tf.zeros_like(weight) for weight in self.cell.weights]
        start = (self.last, State(*map(self._pad, final)), self._array(self.x.shape[3]), zeros)
        _, state, dx, weights = tf.while_loop(lambda index, *_: index >= 0, body, start)
        return weights, self._join(dx), State(*(part[: self.batch] for part in state))

    def blank(self) -> blocks.Saved:
        return blocks.Saved.filled_by(partial(self._array, self.units))

    def _pad(self, state: Tensor) -> Tensor:
        padded = tf.pad(state, [(0, self.rows - self.batch), (0, 0)])
        return tf.reshape(padded, (self.rows, self.units))

    def _cut(self, sequence: Tensor) -> Tensor:
        extra = [(0, self.count * self.length - self.steps), (0, self.rows - self.batch), (0, 0)]
        width = ops.shape(sequence)[2]
        return tf.reshape(tf.pad(sequence, extra), (self.count, self.length, self.rows, width))

    def _array(self, width: int) -> tf.TensorArray:
        shape = [size if isinstance(size, int) else None for size in (self.length, self.rows)]
        return tf.TensorArray(self.x.dtype, self.count, element_shape=(*shape, width))

    def _join(self, segments: tf.TensorArray) -> Tensor:
        width = segments.element_shape[2]
        joined = tf.reshape(segments.stack(), (self.count * self.length, self.rows, width))
        return tf.slice(joined, (0, 0, 0), (self.steps, self.batch, width))


def _shaped(results: Any, like: Any) -> Any:
    """A compiled function may answer from an earlier trace that knew fewer sizes."""
    return tf.nest.map_structure(lambda x, y: tf.ensure_shape(x, y.shape), results, like)


def _rounded_up(batch: Tensor) -> Tensor:
    """A short last batch shares the program of the others."""
    steady = steady_rows()
    sizes = tf.constant(
        [steady, *(n for n in _BATCH_SIZES if n > steady)] if steady else _BATCH_SIZES
    )
    return tf.reduce_min(tf.where(sizes >= batch, sizes, tf.int32.max))
