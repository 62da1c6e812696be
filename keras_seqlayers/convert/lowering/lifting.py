"""A loop around LSTM cells, as ops on whole sequences and no loop."""

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.patterns import as_guard, restates_size
from keras_seqlayers.convert.symbolic.recurrence import (
    CS,
    FINAL_C,
    FINAL_H,
    LSTM,
    H,
    Loop,
    is_zero,
    lstm_result,
    zero_padding,
)
from keras_seqlayers.convert.symbolic.rules import (
    is_along_axis,
    is_pointwise,
    is_random,
    is_row_by_row,
)
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, give_name, within


def lift_loop(
    loop: Loop, length: Dim, updates: dict[Value, Value], outputs: list[Value]
) -> tuple[list[Value], list[Value]] | None:
    """The final states and the time-major outputs, if the loop carries only cells' states."""
    lengths, updates, outputs = _without_guards(loop, updates, outputs)
    updates = {state: _undropped(new) for state, new in updates.items()}
    results = [lstm_result(new, "lstm_cell") for new in updates.values()]
    if not results or None in results:
        return None
    lifted: dict[Value, Value] = {}
    finals: dict[Value, Value] = {}
    for value in within(loop.scope, [*updates.values(), *outputs]):
        if value.op == "lstm_cell":
            cell = LSTM.of(value)
            h, c = _unsized(cell.h), _unsized(cell.c)
            loops_back = (updates.get(h), updates.get(c)) == (cell.result(H), cell.result(CS))
            if not loops_back or cell.x not in lifted or any(w.scopes for w in cell.weights):
                return None
            first_h, first_c = (build.sized(state.args[0], 1, cell.units) for state in (h, c))
            lstm = cell.but(x=build.swap(lifted[cell.x]), h=first_h, c=first_c, lengths=lengths)
            lifted |= {cell.result(index): build.swap(lstm.result(index)) for index in range(H + 1)}
            finals |= {h: lstm.result(FINAL_H), c: lstm.result(FINAL_C)}
        elif value not in lifted and (sequence := _lift(loop, length, value, lifted)):
            lifted[value] = give_name(sequence, value.name)
    if not (updates.keys() <= finals.keys() and all(output in lifted for output in outputs)):
        return None
    stacks = [_zero_padding(output, lifted[output], lengths) for output in outputs]
    return [finals[state] for state in updates], stacks


def _undropped(state: Value) -> Value:
    """A cell's next state, without a dropout that is switched off and that no layer could hold."""
    return state.args[0] if is_random(state) and state["rate"] == 0 else state


def _unsized(state: Value) -> Value:
    """A cell's state as it was before the cell stated its width."""
    return state.args[0] if restates_size(state) else state


def _without_guards(
    loop: Loop, updates: dict[Value, Value], outputs: list[Value]
) -> tuple[Value, dict[Value, Value], list[Value]]:
    """The lengths and the real steps' values, if past one set of lengths all rows idle."""
    guards = [guard for guard in map(as_guard, [*updates.values(), *outputs]) if guard]
    if len(guards) == len(updates) + len(outputs) > 0:
        lengths, held = guards[0].lengths, [guard.held for guard in guards]
        if (
            all((guard.step, guard.lengths) == (loop.counter, lengths) for guard in guards)
            and loop.scope not in lengths.scopes
            and held[: len(updates)] == list(updates)
            and all(map(is_zero, held[len(updates) :]))
        ):
            fresh = [guard.fresh for guard in guards]
            return lengths, dict(zip(updates, fresh, strict=False)), fresh[len(updates) :]
    return ABSENT, updates, outputs


def _lift(loop: Loop, length: Dim, value: Value, lifted: dict[Value, Value]) -> Value | None:
    """`value` at every step, given its arguments at every step."""
    if value.op == "element":
        return value.args[0]
    varying = [loop.scope in arg.scopes for arg in value.args]
    if not varying or any(arg not in lifted for arg in value.args if loop.scope in arg.scopes):
        return None
    args = [lifted.get(arg, arg) for arg in value.args]
    if is_pointwise(value):
        shapes = [(length, *[1] * (value.rank - arg.rank), *arg.shape) for arg in value.args]
        args = [
            build.reshape(a, s) if v else a for a, s, v in zip(args, shapes, varying, strict=True)
        ]
        return build.batched(value, *args)
    if is_along_axis(value):
        args = [
            a if v else build.broadcast_to(a, (length, *a.shape))
            for a, v in zip(args, varying, strict=True)
        ]
        return build.batched(value, *args)
    if is_row_by_row(value) and not any(varying[1:]):
        return build.batched(value, *args)
    if value.op == "take" and varying == [False, True] and value["axis"] == 0:
        return build.take(args[0], args[1], 0)
    return build.reshape(args[0], (length, *value.shape)) if value.op == "reshape" else None


def _zero_padding(step: Value, sequence: Value, lengths: Value) -> Value:
    while is_random(step):
        step = step.args[0]
    is_zero_already = lengths is ABSENT or lstm_result(step, "lstm_cell")
    return sequence if is_zero_already else zero_padding(sequence, lengths)
