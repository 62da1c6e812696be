"""Chains of LSTM cells that share their weights, as one LSTM each."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.cells import find_cells
from keras_seqlayers.convert.symbolic.constants import scalar
from keras_seqlayers.convert.symbolic.joined_states import take_apart
from keras_seqlayers.convert.symbolic.patterns import as_latch
from keras_seqlayers.convert.symbolic.recurrence import (
    CS,
    FINAL_C,
    FINAL_H,
    LSTM,
    H,
    is_zero,
    lstm_result,
    zero_padding,
)
from keras_seqlayers.convert.symbolic.traits import is_pointwise, is_row_by_row
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, users_of, walk

_LSTMS = ("lstm", "lstm_cell")
_MOST_OPS = 8  # between one cell and the next


def use_cells(outputs: list[Value]) -> list[Value]:
    """Makes cells of spelled-out steps, if they roll up and nothing else needs their weights.

    Before: sigmoid(o) * tanh(sigmoid(f) * c + sigmoid(i) * tanh(g)), with i, g, f, o = split(...)
    After:  cell(x, h, c)
    """
    if not (cells := find_cells(value for value in walk(outputs) if not value.scopes)):
        return outputs
    tried = _with_cells(outputs, cells)
    # Any other use of a weight would keep it from its layer.
    shared = set(walk(tried, lambda value: value.args[: 4 if value.op in _LSTMS else None]))
    unfit = {_kernel(chain[0]) for chain, lengths in _chains(tried) if lengths is None}
    for weights in {LSTM.of(result.args[0]).weights for result in cells.values()}:
        if any(value.op == "weight" and value in shared for value in walk(weights)):
            unfit.add(weights[0])
    kept = {old: new for old, new in cells.items() if _kernel(new.args[0]) not in unfit}
    if len(kept) == len(cells):
        return tried
    return _with_cells(outputs, kept) if kept else outputs


def _with_cells(outputs: list[Value], cells: dict[Value, Value]) -> list[Value]:
    # A sum has the broadcast of the input's and the state's rows, and a cell has just the input's.
    rows = {old.shape[0]: new.shape[0] for old, new in cells.items()}

    def rule(value: Value) -> Value | None:
        if value.op == "reshape":
            shape = (n if isinstance(n, int) else rows.get(n, n) for n in value.shape)
            return build.reshape(value.args[0], shape)
        return take_apart(value)

    return build.rewrite(outputs, rule, cells)


def roll_up(outputs: list[Value]) -> list[Value]:
    """Makes one LSTM of each chain of cells.

    Before: stack(cell(x[0], state), cell(x[1], the first cell's state), ...)
    After:  lstm(x, state)
    """
    if not (chains := list(_chains(outputs))):
        return outputs
    users = users_of(outputs)
    replacements: dict[Value, Value] = {}
    for chain, lengths in chains:
        for part in [[cell] for cell in chain] if lengths is None else [chain]:
            replacements |= _as_lstm(part, lengths or ABSENT, users)
    return build.rewrite(outputs, _restack, replacements)


def _chains(outputs: list[Value]) -> Iterator[tuple[list[Value], Value | None]]:
    """Each chain of cells and its lengths, which are None if it has to run step by step."""
    order = walk(outputs)
    cells = [value for value in order if value.op == "lstm_cell" and not value.scopes]
    if not cells:
        return
    links = {cell: link for cell in cells if (link := _link(cell))}
    tangled, users = _feed_themselves(order, links), users_of(outputs)
    chains: dict[Value, list[Value]] = {}  # by their last cells
    for cell in cells:
        chains[cell] = chains.pop(links[cell][0] if cell in links else ABSENT, [])
        chains[cell].append(cell)
    for chain in chains.values():
        yield chain, None if _kernel(chain[0]) in tangled else _lengths(chain, links, users)


def _kernel(cell: Value) -> Value:
    return LSTM.of(cell).weights[0]


def _link(value: Value) -> tuple[Value, bool] | None:
    """The like cell whose state this one starts from, and whether ended rows skip that cell."""
    cell = LSTM.of(value)
    latches = as_latch(cell.h), as_latch(cell.c)
    h, c = (
        latch.fresh if latch else state
        for latch, state in zip(latches, (cell.h, cell.c), strict=True)
    )
    if not (found := lstm_result(h, "lstm_cell")) or bool(latches[0]) != bool(latches[1]):
        return None
    before = found[0]
    alike = (before.weights, before.options) == (cell.weights, cell.options)
    is_state = found[1] == H and c == h.altered(index=CS)
    return (h.args[0], bool(latches[0])) if alike and is_state else None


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
    latch = as_latch(LSTM.of(chain[1]).h)
    if not latch:
        return None
    for step, value in enumerate(chain):
        if not _is_seen_only_while_real(value, step, latch.lengths, users):
            return None
        if step and not all(map(_holds, value.args[1:3], chain[step - 1].args[1:3])):
            return None
    return latch.lengths


def _holds(value: Value, state: Value) -> bool:
    """Whether `value` is a latch that leaves ended rows with this state."""
    latch = as_latch(value)
    return latch is not None and (latch.held == state or (is_zero(latch.held) and is_zero(state)))


def _is_seen_only_while_real(
    cell: Value, step: int, lengths: Value, users: dict[Value, list[Value]]
) -> bool:
    """Whether every way from a cell's results keeps rows apart, until a latch drops ended ones."""
    pending, seen = [cell], {cell}
    for value in pending:
        for user in users[value]:
            latch = as_latch(user)
            if latch and latch.fresh == value != latch.held:
                if (scalar(latch.step), latch.lengths) != (step, lengths):
                    return False
            elif not _keeps_rows(user, value):
                return False
            elif user not in seen:
                seen.add(user)
                pending.append(user)
    return True


def _keeps_rows(user: Value, arg: Value) -> bool:
    if user.op in ("lstm_cell", "matmul"):
        return arg not in user.args[1:]
    return user.rank == 2 and (user.op == "item" or is_row_by_row(user))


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
                latch = as_latch(user)
                if latch and is_zero(latch.held):
                    replacements[user] = result
                elif final and _holds(user, cell.args[1 if index == H else 2]):
                    replacements[user] = lstm.result(final)
    return replacements


def _restack(value: Value) -> Value | None:
    """Ops on a whole sequence, if `value` joins the same ops on each of its steps."""
    if value.op != "concatenate":
        return None
    axis, parts = value["axis"], value.args
    expanded = parts[0].op == "reshape" and parts[0].shape[axis] == 1
    steps = [
        build.drop_axes(part, [axis]) if expanded and part.shape[axis] == 1 else part
        for part in parts
    ]
    if not (whole := _as_sequence(steps, _MOST_OPS)):
        return None
    return build.reshape(build.move_axis(whole, 0, axis), value.shape)


def _as_sequence(steps: Sequence[Value], budget: int) -> Value | None:
    """The time-major tensor whose rows these are, if it can be had without joining them."""
    first = steps[0]
    if not budget or any((step.op, step.shape) != (first.op, first.shape) for step in steps):
        return None
    if first.op in ("take", "slice") or (first.op == "reshape" and first.args[0].op == "slice"):
        backwards = None if (whole := _cut_into(steps)) else _cut_into(steps[::-1])
        return build.flip(backwards, 0) if backwards else whole
    if latches := [latch for latch in map(as_latch, steps) if latch and is_zero(latch.held)]:
        wanted = [(index, latches[0].lengths) for index in range(len(steps))]
        alike = [(scalar(latch.step), latch.lengths) for latch in latches] == wanted
        fresh = alike and _as_sequence([latch.fresh for latch in latches], budget - 1)
        fits = fresh and fresh.shape[1:] == first.shape
        return zero_padding(fresh, latches[0].lengths) if fresh and fits else None
    if not (is_pointwise(first) or first.op in ("matmul", "concatenate")) or any(
        ({**step.params, "name": ""}, len(step.args))
        != ({**first.params, "name": ""}, len(first.args))
        for step in steps
    ):
        return None
    args = []
    for column in zip(*(step.args for step in steps), strict=True):
        if len(set(column)) == 1 and first.op != "concatenate":
            args.append(column[0])
        elif column[0].rank == first.rank and (whole := _as_sequence(column, budget - 1)):
            args.append(whole)
        else:
            return None
    if max(arg.rank for arg in args) <= first.rank:
        return None
    return build.batched(first, *args)


def _cut_into(steps: Sequence[Value]) -> Value | None:
    """The time-major tensor that `unstack` or `split` has cut into these steps, in this order."""
    cuts = [step.args[0] if step.op == "reshape" else step for step in steps]
    if cuts[0].op not in ("take", "slice"):
        return None
    source, axis, count = cuts[0].args[0], cuts[0]["axis"], len(steps)
    if cuts[0].op == "take":
        wanted = (build.take(source, index, axis) for index in range(count))
        is_whole = source.shape[axis] == count and all(map(operator.eq, cuts, wanted))
        return build.move_axis(source, axis, 0) if is_whole else None
    if not (width := sizes.quotient(source.shape[axis], count)):
        return None
    wanted = (build.cut(source, axis, index * width, (index + 1) * width) for index in range(count))
    if not all(map(operator.eq, cuts, wanted)):
        return None
    apart = build.reshape(source, (*source.shape[:axis], count, width, *source.shape[axis + 1 :]))
    return build.reshape(build.move_axis(apart, axis, 0), (count, *steps[0].shape))
