"""A loop around LSTM cells, as ops on whole sequences and no loop."""

from keras_seqlayers.convert.lowering.masked import StepMask, find_mask
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.axes import named
from keras_seqlayers.convert.symbolic.cells import find_cells
from keras_seqlayers.convert.symbolic.joined_states import cut_like, parts_of, take_apart
from keras_seqlayers.convert.symbolic.patterns import as_latch, unsized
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
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import (
    is_along_axis,
    is_pointwise,
    is_random,
    is_row_by_row,
)
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, give_name, within

_Lifted = tuple[dict[Value, Value], list[Value]]  # the final states, and the time-major outputs


def lift_loop(
    loop: Loop, length: Dim, updates: dict[Value, Value], outputs: list[Value]
) -> tuple[list[Value], list[Value]] | None:
    """The final states and the time-major outputs, if the loop carries only cells' states."""
    body = within(loop.scope, [*updates.values(), *outputs])
    cells = find_cells(body)
    if not cells and not any(value.op == "lstm_cell" for value in body):
        return None
    pieces = {state: _pieces(loop, state, new) for state, new in updates.items()}
    joined = {state: build.concatenate(own, 1) for state, own in pieces.items() if len(own) > 1}
    rule = take_apart if joined else lambda value: None
    values = build.rewrite([*updates.values(), *outputs], rule, cells | joined, loop.scope)
    carried: dict[Value, Value] = {}
    for own, new in zip(pieces.values(), values, strict=False):
        carried |= zip(own, cut_like(new, own) if len(own) > 1 else [new], strict=True)
    # A state that no step reads only keeps the last step's value.
    read = set(body) if sizes.least(length, filled=True) else updates.keys()
    last = {s: carried.pop(s) for s in updates if s not in read and s not in joined}
    outputs = values[len(updates) :]
    if not (lifted := _lift_latched(loop, length, carried, [*outputs, *last.values()])):
        return None
    finals, stacks = lifted
    finals |= zip(last, (build.take(y, -1, 0) for y in stacks[len(outputs) :]), strict=True)
    for state, whole in joined.items():
        finals[state] = build.concatenate([finals[piece] for piece in whole.args], 1)
    return [finals[state] for state in updates], stacks[: len(outputs)]


def _pieces(loop: Loop, state: Value, update: Value) -> list[Value]:
    """A state for each of the matrices that this one holds side by side."""
    latch = as_latch(update)
    parts = parts_of(latch.fresh if latch else update)
    if len(parts) == 1 or state.shape[1:] != update.shape[1:]:
        return [state]
    initials = enumerate(cut_like(state.args[0], parts))
    return [loop.state(state["index"], first).altered(part=part) for part, first in initials]


def _lift_latched(
    loop: Loop, length: Dim, updates: dict[Value, Value], outputs: list[Value]
) -> _Lifted | None:
    """Lifts the real steps, and puts back what the loop gives for rows that idle."""
    if mask := find_mask(updates, outputs):
        return _lift_masked(loop, length, updates, outputs, mask)
    lengths, updates, outputs = _without_latches(loop, updates, outputs)
    if not (lifted := _lift_cells(loop, length, updates, outputs, lengths)):
        return None
    pairs = zip(outputs, lifted[1], strict=True)
    return lifted[0], [_zero_padding(output, stack, lengths) for output, stack in pairs]


def _lift_masked(
    loop: Loop, length: Dim, updates: dict[Value, Value], outputs: list[Value], mask: StepMask
) -> _Lifted | None:
    fresh = {state: new.args[1] for state, new in updates.items()}
    steps = [output.args[1] for output in outputs]
    read = set(within(loop.scope, [*fresh.values(), *steps]))
    own = {state: new for state, new in fresh.items() if state in read}
    # The other states must repeat one of the cells' own, as Keras's last output does.
    by_update = {new: state for state, new in own.items()}
    if not all(new in by_update for new in fresh.values()):
        return None
    if not (lifted := _lift_cells(loop, length, own, steps, mask.lengths, mask)):
        return None
    finals, has_run = lifted[0], build.expand(build.apply("greater", mask.lengths, 0), 1)
    for state in fresh.keys() - own.keys():
        finals[state] = build.apply("where", has_run, finals[by_update[fresh[state]]], *state.args)
    pairs = zip(outputs, lifted[1], strict=True)
    return finals, [build.swap(mask.fill(build.swap(y), output.args[2])) for output, y in pairs]


def _lift_cells(
    loop: Loop,
    length: Dim,
    updates: dict[Value, Value],
    outputs: list[Value],
    lengths: Value,
    mask: StepMask | None = None,
) -> _Lifted | None:
    updates = {state: _undropped(new) for state, new in updates.items()}
    results = [lstm_result(new, "lstm_cell") for new in updates.values()]
    if not results or None in results:
        return None
    lifted: dict[Value, Value] = {}
    finals: dict[Value, Value] = {}
    for value in within(loop.scope, [*updates.values(), *outputs]):
        if value.op == "lstm_cell":
            cell = LSTM.of(value)
            h, c = unsized(cell.h), unsized(cell.c)
            loops_back = (updates.get(h), updates.get(c)) == (cell.result(H), cell.result(CS))
            if not loops_back or cell.x not in lifted or any(w.scopes for w in cell.weights):
                return None
            first_h, first_c = (build.sized(state.args[0], 1, cell.units) for state in (h, c))
            x = build.swap(lifted[cell.x])
            lstm = cell.but(x=mask.pack(x) if mask else x, h=first_h, c=first_c, lengths=lengths)
            for index in range(H + 1):
                y = lstm.result(index)
                lifted[cell.result(index)] = build.swap(mask.unpack(y) if mask else y)
            finals |= {h: lstm.result(FINAL_H), c: lstm.result(FINAL_C)}
        elif lengths is not ABSENT and finals and is_along_axis(value) and 0 in named(value):
            return None  # real rows would see the idle ones, for which an LSTM computes nothing
        elif value not in lifted and (sequence := _lift(loop, length, value, lifted)):
            lifted[value] = give_name(sequence, value.name)
    if not (updates.keys() <= finals.keys() and all(output in lifted for output in outputs)):
        return None
    return finals, [lifted[output] for output in outputs]


def _undropped(state: Value) -> Value:
    """A cell's next state, without a dropout that is switched off and that no layer could hold."""
    return state.args[0] if is_random(state) and state["rate"] == 0 else state


def _without_latches(
    loop: Loop, updates: dict[Value, Value], outputs: list[Value]
) -> tuple[Value, dict[Value, Value], list[Value]]:
    """The lengths and the real steps' values, if past one set of lengths all rows idle."""
    latches = [latch for latch in map(as_latch, [*updates.values(), *outputs]) if latch]
    if len(latches) == len(updates) + len(outputs) > 0:
        lengths, held = latches[0].lengths, [latch.held for latch in latches]
        if (
            all((latch.step, latch.lengths) == (loop.counter, lengths) for latch in latches)
            and loop.scope not in lengths.scopes
            and held[: len(updates)] == list(updates)
            and all(map(is_zero, held[len(updates) :]))
        ):
            fresh = [latch.fresh for latch in latches]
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
