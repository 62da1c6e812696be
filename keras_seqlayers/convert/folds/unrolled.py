"""Chains of LSTM cells that share their weights, as one LSTM each."""

from collections import defaultdict

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.constants import scalar
from keras_seqlayers.convert.symbolic.patterns import as_guard
from keras_seqlayers.convert.symbolic.recurrence import (
    CS,
    FINAL_C,
    FINAL_H,
    LSTM,
    H,
    is_zero,
    lstm_result,
)
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, users_of, walk


def roll_up(outputs: list[Value]) -> list[Value]:
    order = walk(outputs)
    cells = [value for value in order if value.op == "lstm_cell" and not value.scopes]
    if not cells:
        return outputs
    links = {cell: link for cell in cells if (link := _link(cell))}
    tangled, users = _feed_themselves(order, links), users_of(outputs)
    chains: dict[Value, list[Value]] = {}  # by their last cells
    for cell in cells:
        previous = links[cell][0] if cell in links and _kernel(cell) not in tangled else ABSENT
        chains[cell] = chains.pop(previous, [])
        chains[cell].append(cell)
    replacements: dict[Value, Value] = {}
    for chain in chains.values():
        lengths = _lengths(chain, links, users)
        for part in [[cell] for cell in chain] if lengths is None else [chain]:
            replacements |= _as_lstm(part, lengths or ABSENT, users)
    return build.rewrite(outputs, _restack, replacements)


def _kernel(cell: Value) -> Value:
    return LSTM.of(cell).weights[0]


def _link(value: Value) -> tuple[Value, bool] | None:
    """The like cell whose state this one starts from, and whether ended rows skip that cell."""
    cell = LSTM.of(value)
    guards = as_guard(cell.h), as_guard(cell.c)
    h, c = (
        guard.fresh if guard else state
        for guard, state in zip(guards, (cell.h, cell.c), strict=True)
    )
    if not (found := lstm_result(h, "lstm_cell")) or bool(guards[0]) != bool(guards[1]):
        return None
    before = found[0]
    alike = (before.weights, before.options) == (cell.weights, cell.options)
    return (
        (h.args[0], bool(guards[0]))
        if alike and (h, c) == (before.result(H), before.result(CS))
        else None
    )


def _feed_themselves(order: list[Value], links: dict[Value, tuple[Value, bool]]) -> set[Value]:
    """The kernels whose cells' outputs reach their cells' inputs, as in a decoder."""
    behind: dict[Value, frozenset[Value]] = {}
    needs: dict[Value, set[Value]] = defaultdict(set)
    for value in order:
        behind[value] = frozenset().union(*(behind[arg] for arg in value.args))
        if value.op == "lstm_cell":
            kernel = _kernel(value)
            needs[kernel] |= behind[value.args[0]] if value in links else behind[value]
            behind[value] |= {kernel}
    return {kernel for kernel in list(needs) if kernel in walk(needs[kernel], needs.__getitem__)}


def _lengths(
    chain: list[Value], links: dict[Value, tuple[Value, bool]], users: dict[Value, list[Value]]
) -> Value | None:
    """The lengths at which rows leave the chain, ABSENT if none do, or None if it is no LSTM."""
    if not any(links[cell][1] for cell in chain[1:]):
        return ABSENT
    found = set()
    for step, value in enumerate(chain):
        cell = LSTM.of(value)
        for result in users[value]:
            state = {H: cell.h, CS: cell.c}.get(result["index"])
            for guard in map(as_guard, users[result]):
                if not guard or guard.fresh != result or scalar(guard.step) != step:
                    return None
                if not (is_zero(guard.held) or guard.held == state):
                    return None
                found.add(guard.lengths)
        if step and not all(
            (guard := as_guard(now))
            and (guard.held == then or (is_zero(guard.held) and is_zero(then)))
            for now, then in zip(value.args[1:3], chain[step - 1].args[1:3], strict=True)
        ):
            return None
    return found.pop() if len(found) == 1 else None


def _as_lstm(
    chain: list[Value], lengths: Value, users: dict[Value, list[Value]]
) -> dict[Value, Value]:
    """A replacement for each use of the chain's results."""
    steps = [LSTM.of(cell).x for cell in chain]
    lstm = LSTM.of(chain[0]).but(x=build.stack(steps, 1), lengths=lengths)
    replacements = {}
    for step, cell in enumerate(chain):
        for result in users[cell]:
            index = result["index"]
            replacements[result] = build.take(lstm.result(index), step, 1)
            final = {H: FINAL_H, CS: FINAL_C}.get(index) if cell is chain[-1] else None
            for user in users[result] if lengths is not ABSENT else ():
                guard = as_guard(user)
                if guard and is_zero(guard.held):
                    replacements[user] = result
                elif final:
                    replacements[user] = lstm.result(final)
    return replacements


def _restack(value: Value) -> Value | None:
    """The tensor itself, if `value` joins all of its slices again."""
    if value.op != "concatenate":
        return None
    axis, parts = value["axis"], value.args
    expanded = parts[0].op == "reshape" and parts[0].shape[axis] == 1
    slices = [
        build.drop_axes(part, [axis]) if expanded and part.shape[axis] == 1 else part
        for part in parts
    ]
    if slices[0].op != "take":
        return None
    source, along = slices[0].args[0], slices[0]["axis"]
    if source.shape[along] != len(parts):
        return None
    if any(part != build.take(source, index, along) for index, part in enumerate(slices)):
        return None
    return build.reshape(build.move_axis(source, along, axis), value.shape)
