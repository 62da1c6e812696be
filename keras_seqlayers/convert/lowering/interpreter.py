"""Runs a graph on symbolic inputs, and notes every node that it cannot run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_seqlayers.convert.errors import Problem, RefusedError, reporting_faults
from keras_seqlayers.convert.graph import cuts
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.lowering import conds
from keras_seqlayers.convert.lowering.conds import Branch
from keras_seqlayers.convert.lowering.frames import functionalize
from keras_seqlayers.convert.lowering.loops import lower_loop
from keras_seqlayers.convert.lowering.ops import OPS
from keras_seqlayers.convert.lowering.ops.table import DTYPES, require
from keras_seqlayers.convert.lowering.precision import Precision
from keras_seqlayers.convert.report import Change
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.constants import constant, weight
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value, give_name, walk

LOOPS, CONDS = ("While", "StatelessWhile"), ("If", "StatelessIf")
STRUCTURAL_OPS = frozenset(
    ("Const", "Placeholder", "Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
).union(LOOPS, CONDS)
_CONTROL_ATTRS = {
    *("T", "Tin", "Tout", "Tcond", "cond", "body", "then_branch", "else_branch", "output_shapes"),
    "parallel_iterations",
}

_MOST_ADVICE = 10  # finding a cut takes a pass over the graph
_DEAD = "dead"  # in a branch that is never taken
_FAILED = "failed"  # behind a node that was refused
_RANDOM = (
    "it draws random numbers, and is not an ordinary dropout. If a flag or a rate turns it off, "
    "give that value in `constants`"
)


class Demand(NamedTuple):
    """Two sizes that a node needs to be equal, whichever branches run."""

    node: str
    left: Dim
    right: Dim
    is_strict: bool  # a broadcast would also take a size of 1


class Lowered(NamedTuple):
    inputs: list[Value]
    outputs: list[Value]
    problems: list[Problem]
    changes: list[Change]
    demands: list[Demand]
    narrow_inputs: list[int]  # the places of those whose 64-bit values must fit in 32


@dataclass
class _Frame:
    """The state of one run of a graph or a function."""

    graph: Graph
    prefix: str
    results: dict[str, Any] = field(default_factory=dict)  # a list, _DEAD or _FAILED
    branches: dict[Ref, frozenset[Branch]] = field(default_factory=lambda: defaultdict(frozenset))
    used: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    def get(self, ref: Ref) -> Any:
        results = self.results.get(ref.node, _FAILED)
        return results[ref.port] if isinstance(results, list) else results


def lower(graph: Graph) -> Lowered:
    """The graph's inputs and outputs as values. They mean nothing if there are problems."""
    interpreter = _Interpreter()
    inputs = [interpreter.input(graph, ref) for ref in graph.inputs]
    outputs = interpreter.run(graph, inputs, graph.outputs, "")
    for ref, output in zip(graph.outputs, outputs, strict=True):
        if output is not _FAILED and not isinstance(output, Value):
            why = (
                "lies in a branch that is never taken"
                if output is _DEAD
                else "is not a tensor of a fixed shape"
            )
            interpreter.note(ref.node, graph.nodes[ref.node].op, f"its output {why}")
        elif isinstance(output, Value) and output.scopes:
            interpreter.note(ref.node, graph.nodes[ref.node].op, "its output lies inside a cond")
    interpreter.check_portable([y for y in outputs if isinstance(y, Value)], graph)
    precision = None if interpreter.problems else interpreter.check_precision(outputs, graph)
    changes, narrow = (precision.changes(), precision.narrow_inputs()) if precision else ([], [])
    demands = {demand[1:]: demand for demand in reversed(interpreter.demands)}.values()
    problems = list(interpreter.problems.values())
    return Lowered(
        inputs,
        outputs,
        problems,
        changes,
        list(demands)[::-1],
        [i for i, x in enumerate(inputs) if x in narrow],
    )


class _Interpreter:
    def __init__(self) -> None:
        self.problems: dict[str, Problem] = {}
        self.demands: list[Demand] = []
        self.depth = 0
        self.tensors: dict[Ref, Any] = {}  # those of the graph itself, not of its functions

    def note(self, name: str, op: str, reason: str) -> None:
        self.problems.setdefault(name, Problem(name, op, reason))

    def advice(self, graph: Graph, node: Node) -> str:
        return cuts.advice_around(graph, node) if len(self.problems) < _MOST_ADVICE else ""

    def input(self, graph: Graph, ref: Ref) -> Any:
        name, attrs = graph.label(ref), graph.nodes[ref.node].attrs
        if attrs["dtype"] not in DTYPES or attrs["shape"] is None:
            unknown = (
                "its rank is unknown" if attrs["dtype"] in DTYPES else f"it holds {attrs['dtype']}"
            )
            self.note(ref.node, "Placeholder", f"{unknown}; give a later tensor in `inputs=`")
            return _FAILED
        shape = [
            sizes.symbol(name, axis) if n is None else n for axis, n in enumerate(attrs["shape"])
        ]
        return give_name(
            Value("input", (), shape, attrs["dtype"], {"name": name}), name.removesuffix(":0")
        )

    def check_portable(self, outputs: list[Value], graph: Graph) -> None:
        for value in walk(outputs):
            if reason := _why_not_portable(value):
                node = graph.nodes.get(value.name)
                advice = self.advice(graph, node) if node else ""
                self.note(value.name, node.op if node else value.op, reason + advice)

    def check_precision(self, outputs: list[Value], graph: Graph) -> Precision:
        """Notes what needs 64 bits."""
        cuttable = {
            ref: x
            for ref, x in self.tensors.items()
            if isinstance(x, Value) and x.rank and not x.scopes
        }
        found = Precision(outputs, set(cuttable.values()))
        behind = {ref: x for ref, x in cuttable.items() if x in found.cuts}
        lost = [ref for ref in graph.outputs if self.tensors[ref] in found.lost]
        advice = cuts.advice_behind(graph, behind, lost) if found.faults else ""
        for value, reason in found.faults.items():
            node = graph.nodes.get(value.name)
            self.note(value.name, node.op if node else value.op, reason + advice)
        return found

    def run(
        self, graph: Graph, inputs: Sequence[Any], outputs: Sequence[Ref], prefix: str
    ) -> list[Any]:
        frame = _Frame(functionalize(graph), prefix)
        frame.results = {ref.node: [x] for ref, x in zip(graph.inputs, inputs, strict=True)}
        nodes = frame.graph.upstream(outputs, controls=True)
        for ref in [*outputs, *(ref for node in nodes for ref in node.inputs)]:
            frame.used[ref.node].add(ref.port)
        self.depth += 1
        for node in nodes:
            if node.name not in frame.results:
                with reporting_faults(f"translating {prefix + node.name!r} ({node.op})"):
                    frame.results[node.name] = self.attempt(frame, node)
        self.depth -= 1
        if not self.depth:
            refs = (Ref(name, port) for name, ports in frame.used.items() for port in ports)
            self.tensors = {ref: frame.get(ref) for ref in refs if ref.node in graph.nodes}
        return [frame.get(ref) for ref in outputs]

    def attempt(self, frame: _Frame, node: Node) -> Any:
        name, inputs = frame.prefix + node.name, [frame.get(ref) for ref in node.inputs]
        dead = [x is _DEAD for x in inputs]
        if (all(dead) if node.op == "Merge" else any(dead)) or any(
            frame.results.get(control) is _DEAD for control in node.controls
        ):
            return _DEAD
        try:
            _check(node)
            if any(x is _FAILED for x in inputs):
                return self.check_functions(node, name)
            earlier = len(self.demands)
            with sizes.requirements() as required:
                results = self.translate(frame, node, inputs, name)
            self.demands += [Demand(name, *each) for each in required]
            if frame.branches[Ref(node.name)] or node.op in (*CONDS, "Merge"):
                del self.demands[earlier:]
            require(
                max(frame.used[node.name], default=-1) < len(results),
                f"its outputs from number {len(results)} on cannot be imported",
            )
        except RefusedError as error:
            is_first = all(x is not _FAILED for x in inputs)
            advice = self.advice(frame.graph, node) if is_first and self.depth == 1 else ""
            self.note(name, node.op, f"{error}{advice}")
            return _FAILED
        return [give_name(x, name) if isinstance(x, Value) else x for x in results]

    def check_functions(self, node: Node, name: str) -> str:
        for function in node.functions():
            self.run(
                function, [_FAILED] * len(function.inputs), function.outputs, _prefix(node, name)
            )
        return _FAILED

    def translate(self, frame: _Frame, node: Node, inputs: list[Any], name: str) -> list[Any]:
        def call(function: Graph, arguments: Sequence[Any], outputs: Sequence[Ref]) -> list[Any]:
            results = self.run(function, arguments, outputs, _prefix(node, name, frame.prefix))
            has_failed = any(isinstance(result, str) for result in results)
            require(not has_failed, "it holds nodes that cannot be imported")
            return results

        sources = [*node.inputs, *map(Ref, node.controls)]
        around = frozenset().union(*(frame.branches[ref] for ref in sources))
        if node.op == "Merge":
            return self.merge(frame, node, inputs)
        if around:
            frame.branches.update(
                (Ref(node.name, port), around) for port in range(len(node.dtypes) or 1)
            )
        if node.op == "Switch":
            sides = [Branch(inputs[1], taken_if) for taken_if in (False, True)]
            frame.branches.update(
                (Ref(node.name, port), around | {side}) for port, side in enumerate(sides)
            )
            return [_DEAD if side.is_dead else side.enter(inputs[0]) for side in sides]
        if node.op == "Const":
            require(node.attrs["value"] is not None, f"its dtype {node.dtypes[0]} is not supported")
            return [_stored(node, name)]
        if node.op in LOOPS:
            return lower_loop(node, inputs, frame.used[node.name], name, call)
        if node.op in CONDS:
            return _lower_if(node, inputs, frame.used[node.name], call)
        require(node.op != "Placeholder", "it is not among the inputs")
        require(node.op in OPS, "it is part of a loop that is cut open or malformed")
        return OPS[node.op](node, inputs, name)

    def merge(self, frame: _Frame, node: Node, inputs: list[Any]) -> list[Any]:
        live = [
            (frame.branches[ref], x)
            for ref, x in zip(node.inputs, inputs, strict=True)
            if x is not _DEAD
        ]
        if len(live) == 1:
            frame.branches[Ref(node.name)] = live[0][0]
            return [live[0][1]]
        require(len(live) == 2, "it joins more than two branches")
        (first, x), (second, y) = live
        sides = [side for side in first if Branch(side.predicate, not side.taken_if) in second]
        require(len(sides) == 1, "it does not join the two branches of a cond")
        frame.branches[Ref(node.name)] = first & second
        return [conds.join(sides[0].predicate, *((y, x) if sides[0].taken_if else (x, y)))]


def _why_not_portable(value: Value) -> str | None:
    holds_sizes = value.op == "constant" and value.data.dtype == object
    dims = [*value.shape, *(value.data.flat if holds_sizes else ())]
    inherited = any(sizes.is_measured(size) for arg in value.args for size in arg.shape)
    if any(map(sizes.is_measured, dims)) and not inherited:
        return "its shape depends on the data, which no backend can compile"
    return None


def _prefix(node: Node, name: str, outer: str = "") -> str:
    """A function's nodes are named after its caller. A TensorFlow 1 loop's have full names."""
    return f"{name}/" if "T" in node.attrs or "Tin" in node.attrs else outer


def _check(node: Node) -> None:
    if node.op in OPS:
        OPS[node.op].check(node)
    require(not node.is_random, _RANDOM)
    require(node.op in OPS or node.op in STRUCTURAL_OPS, "this op is not supported")
    if node.op in LOOPS + CONDS and (unknown := sorted(node.attrs.keys() - _CONTROL_ATTRS)):
        raise RefusedError(f"its attribute {unknown[0]!r} is not understood")


def _stored(node: Node, name: str) -> Value:
    array, dtype = node.attrs["value"], node.dtypes[0]
    require(dtype in DTYPES, f"it holds {dtype}")
    if "float" in dtype and (array.ndim or node.trainable):
        return weight(name, array, node.trainable)
    return constant(array, dtype)


def _lower_if(node: Node, inputs: list[Any], used: set[int], call: Any) -> list[Any]:
    predicate, *arguments = inputs
    require(
        predicate.dtype == "bool" and not predicate.rank, "its condition is not one truth value"
    )
    ports, results = sorted(used), []
    for taken_if, attr in (False, "else_branch"), (True, "then_branch"):
        side, function = Branch(predicate, taken_if), node.attrs[attr]
        if not side.is_dead:
            outputs = [function.outputs[port] for port in ports]
            results.append(call(function, [side.enter(x) for x in arguments], outputs))
    joined = {
        port: conds.join(predicate, otherwise, then)
        for port, otherwise, then in zip(ports, results[0], results[-1], strict=True)
    }
    return [joined.get(port) for port in range(len(node.dtypes))]
