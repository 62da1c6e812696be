"""The recurrence in `keras.ops`: the definition that every accelerator is tested against.

The loops carry only states. Whatever else is needed, be it the seven outputs or the weights'
gradients, comes from applying the equations once to the whole sequence of states.
"""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_seqlayers import export
from keras_seqlayers.loops import scan_states
from keras_seqlayers.lstm import equations
from keras_seqlayers.lstm.arguments import Arguments
from keras_seqlayers.lstm.equations import (
    Cell,
    Gates,
    State,
    dropped,
    next_gates,
    product,
    project,
    select,
)
from keras_seqlayers.types import Tensor


def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, own_gradient: bool = True
) -> tuple[Tensor, State]:
    """The `h` of each step and the final state, for time-major `x` and a (time, batch, 1) mask.

    Without `own_gradient` the backend differentiates the loop: slower, but under any transform.
    """
    states = (_states if own_gradient else forward)(cell, cleared(x, real), real, state)
    return select(real, states.h[1:]), State(states.h[-1], states.c[-1])


def run_with_gates(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, own_gradient: bool = True
) -> tuple[Gates, State]:
    """As `run`, with all seven outputs of each step."""
    x = cleared(x, real)
    states = (_states if own_gradient else forward)(cell, x, real, state)
    gates = next_gates(cell, project(cell, x), State(states.h[:-1], states.c[:-1]))
    return Gates(*(select(real, gate) for gate in gates)), State(states.h[-1], states.c[-1])


def cleared(x: Tensor, real: Tensor | None) -> Tensor:
    return x if real is None else export.where(real, x, 0)


def _states(cell: Cell, x: Tensor, real: Tensor | None, state: State) -> State:
    """`forward`, with `backward` for its gradient."""
    arguments = Arguments(cell, x, real, state)
    return _with_gradient(arguments, arguments.tensors)


def _with_gradient(
    arguments: Arguments, tensors: Sequence[Tensor], known: State | None = None
) -> State:
    """Compute the states, unless they are `known`, and give them the hand-written gradient."""

    @ops.custom_gradient
    def recurrence(*tensors: Tensor) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]]]:
        states = known or forward(*arguments.unpack(tensors))

        def gradient(*received: Tensor, upstream: Tensor = None) -> tuple[Tensor, ...]:
            if upstream is None:
                inputs, visited, upstream = tensors, states, received[0]
            else:
                # Torch, which hands the arguments back. It has not recorded how `states` came
                # about, and a gradient of this gradient would silently miss that part.
                inputs, visited = received, _with_gradient(arguments, received, states)
            upstream = State(*ops.unstack(ops.convert_to_tensor(upstream)))
            gradients = backward(*arguments.unpack(inputs), visited, upstream)
            return arguments.pack_gradients(*gradients)

        return ops.stack(states), gradient  # Torch allows one output

    return State(*ops.unstack(recurrence(*tensors)))


def stepper(cell: Cell, x: Tensor, real: Tensor | None) -> tuple[Callable[..., State], Any]:
    """The function that takes a state one step on, and the sequences that it reads."""

    def advance(state: State, step: tuple[Tensor, Tensor | None]) -> State:
        projected, real = step
        gates = next_gates(cell, projected, state)
        return State(select(real, gates.h, state.h), select(real, gates.cs, state.c))

    return advance, (project(cell, x), real)


def forward(cell: Cell, x: Tensor, real: Tensor | None, initial: State) -> State:
    """The initial state and the one after each step, for an `x` that is zero at padding."""
    advance, steps = stepper(cell, x, real)
    return scan_states(advance, initial, steps)


def backward(
    cell: Cell, x: Tensor, real: Tensor | None, _: State, states: State, upstream: State
) -> tuple[list[Tensor], Tensor, State]:
    """The gradients of the weights, `x` and the initial state, from those of all `states`."""
    before = State(states.h[:-1], states.c[:-1])
    gates = next_gates(cell, project(cell, x), before)
    transposed = ops.transpose(cell.recurrent_kernel)

    def retreat(later: State, step: tuple[Gates, Tensor, Tensor | None, State]) -> State:
        gates, c, real, direct = step
        dz, dc = equations.step_gradient(cell, gates, c, later)
        dh = dropped(cell, product(cell, dz, transposed))
        return State(select(real, dh, later.h) + direct.h, select(real, dc, later.c) + direct.c)

    steps = (gates, before.c, real, State(upstream.h[:-1], upstream.c[:-1]))
    total = scan_states(retreat, State(upstream.h[-1], upstream.c[-1]), steps, reverse=True)
    dz, _ = equations.step_gradient(cell, gates, before.c, State(total.h[1:], total.c[1:]))
    dz = select(real, dz)
    dx = product(cell, dz, ops.transpose(cell.kernel))
    weights = equations.weight_gradients(cell, x, before, gates.cs, dz)
    return weights, dx, State(total.h[0], total.c[0])
