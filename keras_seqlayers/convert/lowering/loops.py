"""While loops that count over time, as scans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.lowering.lifting import lift_loop
from keras_seqlayers.convert.lowering.ops.lists import LoopList, TensorList
from keras_seqlayers.convert.lowering.ops.table import require
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.build import apply
from keras_seqlayers.convert.symbolic.constants import constant, scalar
from keras_seqlayers.convert.symbolic.measured import width_of
from keras_seqlayers.convert.symbolic.patterns import (
    as_comparison,
    as_latch,
    reduced_lengths,
    uncast,
    without_floor,
)
from keras_seqlayers.convert.symbolic.recurrence import Loop, dropout_factors, is_zero
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import is_random
from keras_seqlayers.convert.symbolic.values import Value, within

# Lowers some outputs of a function, given its inputs.
Call = Callable[[Graph, Sequence[Any], Sequence[Ref]], list[Any]]

_LINEAR = ("counter", "cast", "add", "subtract", "negative")


@dataclass
class _Variables:
    """A loop's variables by port, as its body sees them. Those in neither dict are invariant."""

    seen: list[Any]
    counters: dict[int, tuple[Dim, int]] = field(default_factory=dict)  # start and step
    changing: list[int] = field(default_factory=list)


def lower_loop(node: Node, inputs: list[Any], used: set[int], scope: str, call: Call) -> list[Any]:
    """The results of a `While` node. Those that are not `used` may be None."""
    loop, cond, body = Loop(scope), node.attrs["cond"], node.attrs["body"]
    variables = _classify(loop, body, inputs, _needed(cond, body, used))
    (condition,) = call(cond, variables.seen, cond.outputs)
    fixed, measured = _limits(condition, variables)
    steps = call(body, variables.seen, [body.outputs[port] for port in variables.changing])

    updates, writes = {}, {}
    for port, step in zip(variables.changing, steps, strict=True):
        if isinstance(step, Value):
            updates[variables.seen[port]] = step
        else:
            require(
                isinstance(step, LoopList) and step.pending,
                "it returns a tensor list that it never writes to",
            )
            writes[port] = step.pending
    outputs = [element for _, element in writes.values()]
    if measured:
        ends = _ends(loop, [*updates.values(), *outputs], [inputs[port] for port in writes])
        # Next to a size that limits it, an unrelated one would only hide the loop's length.
        known = [limit for limit in fixed if not isinstance(limit, int)]
        fixed += [end for end in ends if all(isinstance(end - limit, int) for limit in known)]
    length = _length(fixed)
    kept = {
        port: loop.state(port, _blank(e))
        for port, (i, e) in writes.items()
        if _overwrites(inputs[port], i)
    }
    for port, state in kept.items():
        updates[state] = writes.pop(port)[1]

    finals, stacks = _scan(
        loop, length, measured, updates, [element for _, element in writes.values()]
    )
    results = [
        finals.get(seen, given) if isinstance(seen, Value) else given
        for seen, given in zip(variables.seen, inputs, strict=True)
    ]
    for port, state in kept.items():
        results[port] = TensorList(1, (build.expand(finals[state], 0),))
    for (port, (index, _)), rows in zip(writes.items(), stacks, strict=True):
        results[port] = _append(inputs[port], _progression(loop, index), rows, bool(measured))
    for port, (start, step) in variables.counters.items():
        count = apply("multiply", _steps_run(length, measured), step)
        results[port] = build.cast(apply("add", count, constant(start)), inputs[port].dtype)
    return results


def _needed(cond: Graph, body: Graph, used: set[int]) -> set[int]:
    """The variables that the condition and the used results depend on."""

    def arguments(graph: Graph, refs: list[Ref]) -> set[int]:
        reached = {node.name for node in graph.upstream(refs, controls=True)}
        return {port for port, ref in enumerate(graph.inputs) if ref.node in reached}

    needed: set[int] = set()
    found = used | arguments(cond, cond.outputs)
    while found:
        needed |= found
        found = arguments(body, [body.outputs[port] for port in found]) - needed
    return needed


def _source(graph: Graph, ref: Ref) -> Ref:
    while (node := graph.nodes[ref.node]).op in ("Identity", "IdentityN"):
        ref = node.inputs[ref.port]
    return ref


def _classify(loop: Loop, body: Graph, inputs: list[Any], needed: set[int]) -> _Variables:
    variables = _Variables(list(inputs))
    sources = [_source(body, ref) for ref in body.outputs]
    invariant = {
        ref: x for ref, source, x in zip(body.inputs, sources, inputs, strict=True) if ref == source
    }
    for port in sorted(needed):
        initial, argument = inputs[port], body.inputs[port]
        if argument in invariant:
            continue
        if isinstance(initial, TensorList):
            variables.seen[port] = LoopList(initial.size)
        elif (
            not initial.is_float
            and not initial.rank
            and scalar(initial) is not None
            and (step := _increment(body, argument, sources[port], invariant))
        ):
            start = scalar(initial)
            variables.counters[port] = start, step
            count = loop.counter if step == 1 else apply("multiply", loop.counter, step)
            count = count if start == 0 else apply("add", count, constant(start))
            variables.seen[port] = build.cast(count, initial.dtype)
            continue
        else:
            variables.seen[port] = loop.state(port, initial)
        variables.changing.append(port)
    return variables


def _increment(body: Graph, argument: Ref, result: Ref, invariant: dict[Ref, Any]) -> int | None:
    """The constant that each step adds to a variable, if that is all that happens to it."""
    node = body.nodes[result.node]
    operands = [_source(body, ref) for ref in node.inputs]
    if node.op in ("Add", "AddV2") and operands[1] == argument:
        operands.reverse()
    if node.op not in ("Add", "AddV2", "Sub") or operands[0] != argument:
        return None
    other = body.nodes[operands[1].node]
    amount = constant(other.attrs["value"]) if other.op == "Const" else invariant.get(operands[1])
    step = scalar(amount) if amount and not amount.rank else None
    return step * (-1 if node.op == "Sub" else 1) if isinstance(step, int) else None


def _limits(condition: Value, variables: _Variables) -> tuple[list[Dim], list[Value]]:
    """Bounds on the number of steps: those that shapes give, and those that the data gives."""
    counters = {uncast(variables.seen[port]): rule for port, rule in variables.counters.items()}
    bounds, pending = [], [condition]
    while pending:
        term = pending.pop()
        if term.op == "logical_and":
            pending += term.args
        elif scalar(term) != 1:
            bounds += _terms_of_minimum(_bound(term, counters))
    bounds = [width_of(n) if (n := scalar(b)) and sizes.is_measured(n) else b for b in bounds]
    fixed = [scalar(bound) for bound in bounds if bound.op == "constant"]
    return fixed, [bound for bound in bounds if bound.op != "constant"]


def _bound(term: Value, counters: dict[Value, tuple[Dim, int]]) -> Value:
    smaller, larger, holds = as_comparison(term) or (term, term, True)
    for counter, limit, rising in (smaller, larger, holds), (larger, smaller, not holds):
        counter, limit = uncast(counter), uncast(limit)
        start, step = counters.get(counter, (0, 0))
        if step and (step > 0) == rising and not limit.rank and not limit.scopes >= counter.scopes:
            limit = build.cast(limit, "int32")
            distance = limit if start == 0 else apply("subtract", limit, constant(start))
            distance = distance if rising else apply("negative", distance)
            if abs(step) == 1 and holds:
                return distance
            last = apply("floor_divide", apply("subtract", distance, int(holds)), abs(step))
            return apply("add", last, 1)
    raise RefusedError("its condition is not a counter that runs to a fixed limit")


def _terms_of_minimum(bound: Value) -> list[Value]:
    if uncast(bound).op != "minimum":
        return [bound]
    return [term for arg in uncast(bound).args for term in _terms_of_minimum(arg)]


def _first_read(loop: Loop, value: Value) -> int | None:
    """The row at which `value` starts, if each step reads the next row of a sequence."""
    if value.op != "take" or loop.scope in value.args[0].scopes:
        return None
    index, first = uncast(value.args[1]), 0
    if index.op == "add" and not index.rank:
        index, first = index.args[0], scalar(index.args[1])
    return first if index == loop.counter and isinstance(first, int) and first >= 0 else None


def _ends(loop: Loop, results: list[Value], written: list[TensorList]) -> list[Dim]:
    """The lengths of the loop's sequences. TensorFlow fails on a step past any of them."""
    reads = ((value, _first_read(loop, value)) for value in within(loop.scope, results))
    ends = [read.args[0].shape[read["axis"]] - first for read, first in reads if first is not None]
    return ends + [items.size for items in written if items.size is not None and items.size != 1]


def _length(fixed: list[Dim]) -> Dim:
    """How many steps the scan takes. The data may stop it sooner."""
    fixed = [size for size in fixed if not sizes.is_measured(size)]
    require(fixed, "its number of steps is not limited by any tensor's shape")
    length = fixed[0]
    for size in fixed[1:]:
        length = sizes.minimum(length, size)
    return sizes.maximum(length, 0, filled=True)


def _steps_run(length: Dim, measured: list[Value]) -> Value:
    count = constant(length)
    for bound in measured:
        count = apply("minimum", count, apply("maximum", build.cast(bound, "int32"), 0))
    return count


def _overwrites(items: TensorList, index: Value) -> bool:
    """Keras's recurrent layers keep their last output by writing each one to a list of one."""
    return items.size == 1 and scalar(index) == 0


def _blank(element: Value) -> Value:
    return build.full(element.shape, 0, element.dtype)


def _scan(
    loop: Loop,
    length: Dim,
    measured: list[Value],
    updates: dict[Value, Value],
    outputs: list[Value],
) -> tuple[dict[Value, Value], list[Value]]:
    def read_as_sequence(value: Value) -> Value | None:
        if (first := _first_read(loop, value)) is None:
            return None
        rows = build.cut(build.move_axis(value.args[0], value["axis"], 0), 0, first, first + length)
        return loop.element(build.reshape(rows, (length, *value.shape)))

    def draw_outside(value: Value) -> Value | None:
        if not is_random(value):
            return None
        return apply("multiply", value.args[0], loop.element(dropout_factors(value, [length])))

    def rewritten(rule: Callable[[Value], Value | None]) -> tuple[dict[Value, Value], list[Value]]:
        values = build.rewrite([*updates.values(), *outputs], rule, scope=loop.scope)
        return dict(zip(updates, values, strict=False)), values[len(updates) :]

    if not all(_changes_nothing(loop, bound, updates, outputs) for bound in measured):
        running = apply("less", loop.counter, _steps_run(length, measured))
        updates = {state: apply("where", running, new, state) for state, new in updates.items()}
        outputs = [apply("where", running, output, 0) for output in outputs]
    updates, outputs = rewritten(read_as_sequence)
    results = lift_loop(loop, length, updates, outputs)
    finals, stacks = results or loop.scan(length, *rewritten(draw_outside))
    return dict(zip(updates, finals, strict=True)), stacks


def _changes_nothing(
    loop: Loop, bound: Value, updates: dict[Value, Value], outputs: list[Value]
) -> bool:
    """Whether `bound` is the longest row's length, and rows that have ended idle anyway."""
    lengths = reduced_lengths(without_floor(bound))

    def held(value: Value) -> Value | None:
        latch = as_latch(value)
        return (
            latch.held if latch and (latch.step, latch.lengths) == (loop.counter, lengths) else None
        )

    return all(held(new) == state for state, new in updates.items()) and all(
        zeros and is_zero(zeros) for zeros in map(held, outputs)
    )


def _progression(loop: Loop, index: Value) -> tuple[Dim, Dim] | None:
    """The first value of an index and what each step adds to it, if that is always the same."""
    for value in within(loop.scope, [index]):
        is_scaled = value.op == "multiply" and not all(arg.scopes for arg in value.args)
        if value.dtype not in ("int32", "int64") or not (is_scaled or value.op in _LINEAR):
            return None
    first, second = (
        scalar(build.rewrite([index], replace={loop.counter: constant(step)})[0]) for step in (0, 1)
    )
    return None if first is None else (first, second - first)


def _append(
    items: TensorList, rule: tuple[Dim, Dim] | None, rows: Value, may_stop: bool
) -> TensorList:
    """The list after a loop has written these rows, one for each step, by a `_progression`."""
    require(items.size is not None or not may_stop, "the length of its list depends on the data")
    if rule == (items.filled + rows.shape[0] - 1, -1):
        return items.extended(build.flip(rows, 0))
    gap = rule[0] - items.filled if rule and rule[1] == 1 else None
    fits = isinstance(gap, int) and (gap == 0 or (gap > 0 and items.size is not None))
    require(fits, "it does not fill its list in order")
    return items.extended(build.pad(rows, [(gap or 0, 0), *[(0, 0)] * (rows.rank - 1)]))
