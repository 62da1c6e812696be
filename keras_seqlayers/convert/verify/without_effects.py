"""Cuts a graph down to what TensorFlow may run, and keeps its loops, conds and order intact.

A node whose value is not needed, or cannot be had without an effect, becomes a token: a constant
that waits for what the node waited for. So it still orders its followers, and places them in their
loop or branch. Where a token would be used as a value there is a trap: a placeholder that is never
fed, which is harmless in a branch that is not taken, and an error in one that is.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import (
    Graph,
    Node,
    Ref,
    const_node,
    identity_node,
    placeholder_node,
)
from keras_seqlayers.convert.graph.pure_ops import PURE_OPS, READ_OPS
from keras_seqlayers.convert.graph.tensors import numpy_dtype
from keras_seqlayers.convert.graph.tracing import IF_OPS, is_loop_merge, is_write

_FLOW_OPS = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
TRAP = "that the model leaves out"  # ends the name of a trap, and so shows in TensorFlow's error


def without_effects(graph: Graph, roots: list[Ref], trusted: Collection[str]) -> Graph:
    """The part of a graph that computes `roots`. Only `trusted` nodes may be or write variables."""
    cutter = _Cutter(graph, roots, trusted)
    for ref in roots:
        if cause := cutter.missing.get(ref.node):
            raise GraphImportError(
                f"To compute the outputs, TensorFlow needs {cause.name!r} ({cause.op}). The model "
                "has no value for it, and it is not among the ops known to be safe to run."
            )
    return cutter.result


class _Cutter:
    def __init__(self, graph: Graph, roots: list[Ref], trusted: Collection[str]) -> None:
        self.graph, self.trusted = graph, trusted
        effects = [Ref(graph.effects)] if graph.effects else []
        nodes = graph.upstream([*graph.inputs, *roots, *effects], controls=True)
        self.missing = self._missing(nodes)
        writers = [Ref(node.name) for node in nodes if self._writes_state(node)]
        self.real = self._needed([*graph.inputs, *roots, *writers], effects)
        self.result = Graph({}, graph.inputs, effects=graph.effects)
        for node in nodes:
            new = self._real(node) if node.name in self.real else self._token(node)
            self.result.nodes[node.name] = new
        self.result.outputs = [self._value(ref) for ref in roots]

    def _writes_state(self, node: Node) -> bool:
        return any(is_write(n) and n.name in self.trusted for n in (node, *node.inner_nodes()))

    def _can_run(self, node: Node) -> bool:
        if node.op in ("Placeholder", "PlaceholderV2"):
            return Ref(node.name) in self.graph.inputs or node.name in self.trusted
        if node.op == "Const":
            return node.attrs["value"] is not None
        return node.op in PURE_OPS or node.op in READ_OPS or node.name in self.trusted

    def _missing(self, nodes: list[Node]) -> dict[str, Node]:
        """For each node whose value cannot be had, the node that is the cause."""
        consumers = Graph({node.name: node for node in nodes}).consumers()
        found = {node.name: node for node in nodes if not self._can_run(node)}
        pending = list(found)
        for name in pending:
            for node in consumers[name]:
                lacks = [ref.node in found for ref in node.inputs]
                if node.op == "Merge" and not is_loop_merge(self.graph, node):
                    lacks = [all(lacks)]
                if node.name not in found and any(lacks[:1] if node.op in IF_OPS else lacks):
                    found[node.name] = found[name]
                    pending.append(node.name)
        return found

    def _needed(self, values: Iterable[Ref], others: Iterable[Ref]) -> set[str]:
        """The nodes that `values` come from, and the predicates that let any of these run."""
        pending = [(ref.node, True) for ref in values] + [(ref.node, False) for ref in others]
        seen = set()
        while pending:
            name, is_value = pending.pop()
            is_value = is_value and name not in self.missing
            if (name, is_value) in seen:
                continue
            seen.add((name, is_value))
            node = self.graph.nodes[name]
            if is_value or node.op not in ("Merge", "Exit"):
                pending += [(ref.node, is_value) for ref in node.inputs]
                pending += [(control, False) for control in node.controls]
                pending += [(node.inputs[1].node, True)] if node.op == "Switch" else []
        return {name for name, is_value in seen if is_value}

    def _real(self, node: Node) -> Node:
        functions = {
            key: _Cutter(value, value.outputs, self.trusted).result
            for key, value in node.attrs.items()
            if isinstance(value, Graph)
        }
        inputs = [self._value(ref, is_argument=node.op in IF_OPS) for ref in node.inputs]
        return replace(node, inputs=inputs, attrs=node.attrs | functions)

    def _value(self, ref: Ref, is_argument: bool = False) -> Ref:
        if ref.node in self.real:
            return ref
        dtype = self.graph.dtype(ref)
        new = placeholder_node(f"{self.missing[ref.node].name}, {TRAP}", dtype, None)
        if is_argument and dtype == "resource":  # for the branch that is not taken
            attrs = {"dtype": "bool", "shape": None, "shared_name": "never_set"}
            new = Node(f"{ref.node}:unused", "VarHandleOp", [], attrs, [dtype])
        elif is_argument and dtype != "variant":
            blank = b"" if dtype == "string" else 0
            new = const_node(f"{ref.node}:unused", np.array(blank, numpy_dtype(dtype)))
        return self.result.add(replace(new, controls=[self._pivot(ref)]))

    def _token(self, node: Node) -> Node:
        if node.op in _FLOW_OPS:
            data = node.inputs[: 1 if node.op == "Switch" else None]
            inputs = [*map(self._flag, data), *map(self._predicate, node.inputs[len(data) :])]
            dtypes = ["bool", "int32"] if node.op == "Merge" else ["bool"] * len(node.dtypes)
            return replace(node, inputs=inputs, attrs=node.attrs | {"T": "bool"}, dtypes=dtypes)
        new = const_node(node.name, np.array(False))
        if is_write(node):  # those that the ledger lists are no longer writes
            new = placeholder_node(f"{node.name}, an update {TRAP} and does not list", "bool", ())
            new.controls = [*map(self._pivot, node.inputs), *node.controls]
            return identity_node(node.name, self.result.add(new), "bool")
        return replace(new, controls=[*map(self._pivot, node.inputs), *node.controls])

    def _predicate(self, ref: Ref) -> Ref:
        """A cond's switches take it by way of different nodes, and must all go the same way."""
        source = self.graph.origin(ref)
        return source if ref.node not in self.real and source.node in self.real else ref

    def _flag(self, ref: Ref) -> Ref:
        """A truth value that is there exactly when `ref` is."""
        is_index = self.graph.nodes[ref.node].op == "Merge" and ref.port
        if ref.node not in self.real and not is_index:
            return ref if self.graph.nodes[ref.node].op in _FLOW_OPS else Ref(ref.node)
        token = const_node(f"{ref}:token", np.array(False))
        return self.result.add(replace(token, controls=[self._pivot(ref)]))

    def _pivot(self, ref: Ref) -> str:
        """A node that runs exactly when `ref` has a value."""
        if self.graph.nodes[ref.node].op != "Switch":
            return ref.node
        dtype = self.graph.dtype(ref) if ref.node in self.real else "bool"
        return self.result.add(identity_node(f"{ref}:pivot", ref, dtype)).node
