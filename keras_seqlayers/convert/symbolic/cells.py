"""Recognises one step of an LSTM that a graph spells out in plain ops.

    i, f, g, o = sums of products, a bias, peepholes and a forget bias
    c = clip(sigmoid(f) * previous_c + sigmoid(i) * tanh(g))
    h = sigmoid(o) * tanh(c)

The terms may be in any order, and the gates may be cut from one product or from the weights.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, NamedTuple

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.constants import REARRANGE, scalar, uniform
from keras_seqlayers.convert.symbolic.patterns import as_latch, unsized
from keras_seqlayers.convert.symbolic.recurrence import CS, LSTM, H
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, give_name

_MOST_TERMS = 16  # ops in a gate's sum, so that the search takes linear time
_MOST_VIEWS = 3  # between a weight and its use


class _Columns(NamedTuple):
    """One gate's part of the last axis of `source`."""

    source: Value
    start: int


@dataclass
class _Sum:
    """What a gate's activation is applied to."""

    products: dict[Value, _Columns] = field(default_factory=dict)  # by what is multiplied
    bias: _Columns | None = None
    peephole: Value | None = None
    offset: float = 0.0


@dataclass
class _CellStep:
    h: Value
    c: Value
    previous_c: Value
    kernels: dict[Value, Value]  # by what is multiplied
    vectors: list[Value]  # the bias and the peepholes
    options: dict[str, Any]


def find_cells(values: Iterable[Value]) -> dict[Value, Value]:
    """For the `h` and the `c` of each step among `values`, that result of an `lstm_cell`."""
    steps = [step for value in values if (step := _as_step(value))]
    states = {(step.h, step.c) for step in steps}

    def is_state(h: Value, c: Value) -> bool:
        h, c = _fresh(h), _fresh(c)
        return (h, c) in states or h.op == c.op == "state"

    # Either product could be the recurrent one. A first step cannot tell, but the later ones can.
    recurrent = {
        kernel
        for step in steps
        for factor, kernel in step.kernels.items()
        if is_state(factor, step.previous_c)
    }
    found: dict[Value, Value] = {}
    for step in steps:
        if cell := _as_cell(step, recurrent):
            found |= {step.h: cell.result(H), step.c: cell.result(CS)}
    return found


def _fresh(state: Value) -> Value:
    latch = as_latch(state)
    return unsized(latch.fresh if latch else state)


def _operands(value: Value, op: str) -> Iterable[tuple[Value, ...]]:
    """Those of a commutative op, in either order."""
    return permutations(value.args) if value.op == op else ()


def _gated(value: Value) -> Iterator[tuple[Value, Value]]:
    """`(z, y)` for each way to read `value` as `sigmoid(z) * y`."""
    pairs = _operands(value, "multiply")
    return ((gate.args[0], other) for gate, other in pairs if gate.op == "sigmoid")


def _without_ones(value: Value) -> Value:
    """At inference, Keras multiplies by ones in place of each of its dropout masks."""
    pairs = _operands(value, "multiply")
    return next((x for x, ones in pairs if x.shape == value.shape and uniform(ones) == 1), value)


def _unclipped(c: Value) -> tuple[Value, float | None]:
    for first, second, sign in ("maximum", "minimum", 1), ("minimum", "maximum", -1):
        for inner, outer_bound in _operands(c, first):
            for value, bound in _operands(inner, second):
                limit = scalar(bound)
                if isinstance(limit, float) and limit * sign > 0 and scalar(outer_bound) == -limit:
                    return value, abs(limit)
    return c, None


def _as_step(h: Value) -> _CellStep | None:
    if h.rank != 2 or not isinstance(units := h.shape[1], int) or not units:
        return None
    for o, squashed in _gated(h):
        if squashed.op != "tanh":
            continue
        c = squashed.args[0]
        total, clip = _unclipped(c)
        readings = (
            (previous, {"i": i, "f": f, "c": g.args[0], "o": o})
            for kept, added in _operands(total, "add")
            for f, previous in _gated(kept)
            for i, g in _gated(added)
            if g.op == "tanh"
        )
        for previous, gates in readings:
            seen = {"i": previous, "f": previous, "c": ABSENT, "o": c}
            sums = {k: each for k, z in gates.items() if (each := _as_sum(z, units, seen[k]))}
            if len(sums) == 4 and (step := _joined(sums, units, h, c, previous, clip)):
                return step
    return None


def _is_stored(value: Value, views: int = _MOST_VIEWS) -> bool:
    if value.op == "weight" or not views:
        return value.op == "weight"
    return value.op in (*REARRANGE, "cast") and all(_is_stored(v, views - 1) for v in value.args)


def _uncut(value: Value, start: int) -> _Columns:
    """The columns from `start` on, in what `value` was cut from."""
    while value.op == "slice" and (value["axis"], value["step"]) == (value.rank - 1, 1):
        if not isinstance(value["start"], int) or value["start"] < 0:
            break
        value, start = value.args[0], start + value["start"]
    return _Columns(value, start)


def _as_sum(z: Value, units: int, c: Value) -> _Sum | None:
    """The terms of a gate, whose peephole may look at `c`."""
    if z.rank != 2 or z.shape[1] != units:
        return None
    found, pending = _Sum(), [_uncut(z, 0)]
    for count, (term, start) in enumerate(pending):
        if count == _MOST_TERMS:
            return None
        if term.op == "add":
            for arg in term.args:
                if isinstance(number := scalar(arg), float):
                    found.offset += number
                elif arg.shape[-1:] == term.shape[-1:]:
                    pending.append(_uncut(arg, start))
                else:
                    return None
        elif term.op == "matmul" and term.rank == 2 and _is_stored(term.args[1]):
            if (factor := _without_ones(term.args[0])) in found.products:
                return None
            found.products[factor] = _uncut(term.args[1], start)
        elif term.shape[:-1] in ((), (1,)) and _is_stored(term) and not found.bias:
            found.bias = _Columns(build.reshape(term, term.shape[-1:]), start)
        else:
            vectors = [vector for vector, other in _operands(term, "multiply") if other == c]
            if found.peephole or not vectors or not _is_stored(vectors[0]):
                return None
            if vectors[0].shape != (units,):
                return None
            found.peephole = vectors[0]
    return found if found.products else None


def _joined(
    sums: dict[str, _Sum], units: int, h: Value, c: Value, previous_c: Value, clip: float | None
) -> _CellStep | None:
    """The step, if its gates differ only as an LSTM's do."""
    factors = sums["i"].products.keys()
    starts = {gate: min(w.start for w in each.products.values()) for gate, each in sums.items()}
    order = "".join(sorted(starts, key=starts.__getitem__))
    biases = [part for gate in order if (part := sums[gate].bias)]
    peepholes = [vector for gate in "ifo" if (vector := sums[gate].peephole)]
    if (
        any(each.products.keys() != factors for each in sums.values())
        or any(sums[gate].offset for gate in "ico")
        or len(biases) not in (0, 4)
        or len(peepholes) not in (0, 3)
    ):
        return None
    kernels = {x: _side_by_side([sums[gate].products[x] for gate in order], units) for x in factors}
    bias = _side_by_side(biases, units) if biases else build.full([4 * units], 0, h.dtype)
    options = {
        "forget_bias": sums["f"].offset,
        "cell_clip": clip,
        "gate_order": order,
        "go_backwards": False,
    }
    return _CellStep(h, c, previous_c, kernels, [bias, *peepholes], options)


def _side_by_side(gates: Sequence[_Columns], units: int) -> Value:
    source = gates[0].source
    axis = source.rank - 1
    if list(gates) == [(source, index * units) for index in range(4)]:
        return build.cut(source, axis, 0, 4 * units)
    return build.concatenate([build.cut(v, axis, at, at + units) for v, at in gates], axis)


def _as_cell(step: _CellStep, recurrent: set[Value]) -> LSTM | None:
    units, c = step.h.shape[1], step.previous_c
    *others, last = sorted(
        step.kernels, key=lambda x: (step.kernels[x] in recurrent, x.shape[1] == units)
    )
    joined = unsized(last)
    is_joined = not others and joined.op == "concatenate" and joined["axis"] == 1
    *inputs, h = joined.args if is_joined else (*others, last)
    if not inputs or c.rank != 2 or (h.shape[1], c.shape[1]) != (units, units):
        return None
    # A single row may be meant for all, which the layer does not do.
    if len({value.shape[0] == 1 for value in (*inputs, h, c)}) > 1:
        return None
    kernels = [step.kernels[x] for x in (*others, last)]
    kernel = give_name(build.concatenate(kernels, 0), _source(kernels[0]).name)
    x = build.sized(build.concatenate(inputs, 1), 1, kernel.shape[0] - units)
    return LSTM(x, h, c, ABSENT, (kernel, *step.vectors), step.options, step.h.name)


def _source(stored: Value) -> Value:
    while stored.args:
        stored = stored.args[0]
    return stored
