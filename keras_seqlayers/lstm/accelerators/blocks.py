"""The recurrence for XLA on a CPU, a block of steps at a time.

A block is long enough for its products with the input to run at full speed, and short enough to
waste little on padding. The loops cover only the steps from the batch's first real one to its
last, and write into buffers that XLA updates in place.

Every slice starts at a loop's own counter. TensorFlow takes any other start for a constant, and
would compile again for each new mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops, tree

from keras_seqlayers.lstm import equations
from keras_seqlayers.lstm.equations import Cell, Gates, State, dropped, select
from keras_seqlayers.types import Tensor


class Saved(NamedTuple):
    """What the backward pass needs from each step. The rest is cheaper to compute again."""

    before: State
    i: Tensor
    f: Tensor
    o: Tensor
    ci: Tensor

    @classmethod
    def filled_by(cls, make: Callable[[], Any]) -> "Saved":
        return cls(State(make(), make()), make(), make(), make(), make())


def preferred_length(batch: Any) -> Any:
    """The steps in a block: 8, or as many as make between 256 and 8,192 rows."""
    larger, smaller = (max, min) if isinstance(batch, int) else (ops.maximum, ops.minimum)
    return larger(smaller(larger(8, 256 // batch), 8192 // batch), 1)


def even_length(steps: Any, most: Any) -> Any:
    """A length of at most `most` that divides `steps` as evenly as it can."""
    count = -(-steps // most)
    return -(-steps // count)


def forward(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, traced: bool
) -> tuple[Tensor, State, Saved | tuple[()]]:
    """The outputs, the final state and, if `traced`, the trace."""
    steps, length, (begin, end) = ops.shape(x)[0], _block_length(x), _real_range(x, real)
    # Here the weights have to be transposed first, which only a long run repays.
    long_run = (x.shape[0] or 0) * (x.shape[1] or 0) >= 1024
    recur = _step_product(cell.recurrent_kernel, x.shape[1], may_turn=long_run)

    def run_block(first: Tensor, *carry: Any) -> Any:
        start = 0 if _is_one_block(x) else ops.minimum(first, steps - length)
        stop = ops.minimum(first + length, end)
        # What padding holds is discarded, but must not leave NaN in the trace.
        projected = ops.matmul(_real_block(x, real if traced else None, start, length), cell.kernel)

        def advance(t: Tensor, hs: Tensor, state: State, trace: Any) -> Any:
            z = _read(projected, t - start) + cell.bias + recur(dropped(cell, state.h))
            gates, is_real = equations.step(cell, z, state.c), _read(real, t)
            if traced:
                trace = _write(trace, t, Saved(state, gates.i, gates.f, gates.o, gates.ci))
            state = State(select(is_real, gates.h, state.h), select(is_real, gates.cs, state.c))
            return t + 1, _write(hs, t, state.h), state, trace

        return ops.while_loop(lambda t, *_: t < stop, advance, (first, *carry))

    zeros = ops.zeros((steps, *ops.shape(state.h)), x.dtype)
    carry = begin, zeros, state, Saved.filled_by(lambda: zeros) if traced else ()
    _, hs, state, trace = _for_blocks(x, lambda first, *_: first < end, run_block, carry)
    return select(real, hs), state, trace


def backward(
    cell: Cell, x: Tensor, real: Tensor | None, trace: Saved, dy: Tensor, final: State
) -> tuple[list[Tensor], Tensor, State]:
    """The gradients of the weights, of `x` and of the initial state."""
    length, (begin, end) = _block_length(x), _real_range(x, real)
    recur = _step_product(ops.transpose(cell.recurrent_kernel), x.shape[1], may_turn=True)

    def run_block(stop: Tensor, weights: list[Tensor], dx: Tensor, later: State) -> Any:
        start = 0 if _is_one_block(x) else ops.maximum(stop - length, 0)

        def retreat(after: Tensor, dzs: Tensor, later: State) -> Any:
            t = after - 1
            step, is_real = _read(trace, t), _read(real, t)
            total = State(select(is_real, later.h + _read(dy, t)), select(is_real, later.c))
            dz, dc = equations.step_gradient(cell, _gates(cell, step), step.before.c, total)
            dh = dropped(cell, recur(dz))
            earlier = State(select(is_real, dh, later.h), select(is_real, dc, later.c))
            return t, _write(dzs, t - start, dz), earlier

        dz = ops.zeros((length, ops.shape(x)[1], cell.bias.shape[0]), x.dtype)
        first, dz, later = ops.while_loop(
            lambda after, *_: after > ops.maximum(start, begin), retreat, (stop, dz, later)
        )
        steps = tree.map_structure(lambda sequence: _block(sequence, start, length), trace)
        inputs = _real_block(x, real, start, length)
        more = equations.weight_gradients(cell, inputs, steps.before, _gates(cell, steps).cs, dz)
        # Added, since the earliest block may reach into the one after it.
        part = _block(dx, start, length) + ops.matmul(dz, ops.transpose(cell.kernel))
        dx = ops.slice_update(dx, (start, 0, 0), part)
        return first, tree.map_structure(ops.add, weights, more), dx, later

    carry = end, [ops.zeros_like(weight) for weight in cell.weights], ops.zeros_like(x), final
    return _for_blocks(x, lambda stop, *_: stop > begin, run_block, carry)[1:]


def _block_length(x: Tensor) -> Any:
    return even_length(ops.shape(x)[0], preferred_length(ops.shape(x)[1]))


def _is_one_block(x: Tensor) -> bool:
    return None not in tuple(x.shape) and x.shape[0] <= preferred_length(x.shape[1])


def _for_blocks(x: Tensor, more: Callable[..., Any], run: Callable[..., Any], carry: Any) -> Any:
    return run(*carry) if _is_one_block(x) else ops.while_loop(more, run, carry)


def _real_range(x: Tensor, real: Tensor | None) -> tuple[Any, Any]:
    """The first step at which some row is real and the one after the last; all, if none is."""
    steps = ops.shape(x)[0]
    if real is None:
        return 0, steps
    used = ops.cast(ops.any(real, axis=(1, 2)), "int32")
    margins = ops.argmax(ops.stack([used, ops.flip(used, 0)]), axis=1)
    return margins[0], steps - margins[1]


def _step_product(weights: Tensor, batch: int | None, may_turn: bool) -> Callable[..., Tensor]:
    """Multiplies one step's rows by `weights`."""
    units, batch = min(weights.shape), batch or 32
    if not may_turn or batch * units**2 < 2**19 or batch > units // 4:
        return lambda rows: ops.matmul(rows, weights)
    # XLA repacks the right operand at every step, so weights that dwarf the rows are better on
    # the left. The two negations keep it from turning the product back.
    turned = ops.transpose(weights)
    return lambda rows: ops.transpose(-ops.matmul(turned, -ops.transpose(rows)))


def _gates(cell: Cell, trace: Saved) -> Gates:
    cs = equations.cell_state(cell, trace.i, trace.f, trace.ci, trace.before.c)
    return Gates(trace.i, cs, trace.f, trace.o, trace.ci, cell.form.activation(cs), None)


def _block(sequence: Tensor, start: Tensor, length: Any) -> Tensor:
    return ops.slice(sequence, (start, 0, 0), (length, *ops.shape(sequence)[1:]))


def _real_block(x: Tensor, real: Tensor | None, start: Tensor, length: Any) -> Tensor:
    return select(None if real is None else _block(real, start, length), _block(x, start, length))


def _read(sequences: Any, t: Tensor) -> Any:
    if sequences is None:
        return None
    return tree.map_structure(lambda sequence: _block(sequence, t, 1)[0], sequences)


def _write(sequences: Any, t: Tensor, values: Any) -> Any:
    return tree.map_structure(
        lambda sequence, value: ops.slice_update(sequence, (t, 0, 0), value[None]),
        sequences,
        values,
    )
