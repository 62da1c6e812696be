"""The values of a graph's tensors that are fixed, for the passes that run before lowering."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import (
    ADD_OPS,
    CARRIERS,
    FLAG_OPS,
    SELECT_OPS,
    arguments,
    is_loop_merge,
)
from keras_seqlayers.convert.lowering.ops import OPS
from keras_seqlayers.convert.symbolic.constants import constant, stored_array

_LARGEST_CONSTANT = 2**16
# The ops of flags, rates, sizes and ids. None makes a large tensor of small ones.
_EVALUATED = {
    *(*ADD_OPS, "Sub", "Mul", "RealDiv", "Reciprocal", "Sqrt", "Pow", "FloorDiv", "FloorMod"),
    *("Maximum", "Minimum", "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
    *("LogicalAnd", "LogicalOr", "LogicalNot", *SELECT_OPS),
    *("Cast", "Squeeze", "Pack", "StridedSlice"),
}


class Constants:
    """Works out scalars and vectors that do not depend on the model's inputs.

    Each node goes through the table of ops, so its value is the one that the model would compute.
    `given` supplies values. With `branch`, every cond takes that side: 0 if false, 1 if true.
    """

    def __init__(
        self, graph: Graph, given: Mapping[Ref, Any] | None = None, branch: int | None = None
    ) -> None:
        self.graph, self.branch = graph, branch
        self.known = {ref: np.asarray(value) for ref, value in (given or {}).items()}
        self.unknown: set[Ref] = set()
        self.outermost = True

    def value(self, ref: Ref) -> np.ndarray | None:
        stack = [ref]
        while stack:
            if stack[-1] in self.known or stack[-1] in self.unknown:
                stack.pop()
                continue
            node = self.graph.nodes[stack[-1].node]
            operands = self._operands(node)
            if pending := [r for r in operands if r not in self.known and r not in self.unknown]:
                stack.extend(pending)
            elif (value := self._compute(node, operands)) is None:
                self.unknown.add(stack.pop())
            else:
                self.known[stack.pop()] = value
        return self.known.get(ref)

    def computes(self, ref: Ref) -> bool:
        """Whether a value would be known if its operands were."""
        return bool(self._operands(self.graph.nodes[ref.node]))

    def scalar(self, ref: Ref) -> float | None:
        value = self.value(ref)
        return None if value is None or value.ndim else float(value)

    def scopes(self) -> Iterator["Constants"]:
        """The constants of this graph, then those of each function within it."""
        yield self
        for node in list(self.graph.nodes.values()):
            for function, outer in arguments(node):
                values = {inner: self.value(ref) for inner, ref in outer.items()}
                given = {ref: value for ref, value in values.items() if value is not None}
                within = Constants(function, given)
                within.outermost = False
                yield from within.scopes()

    def _operands(self, node: Node) -> list[Ref]:
        if node.op in CARRIERS:
            return node.inputs[:1]
        if node.op == "Merge" and self.branch is not None and not is_loop_merge(self.graph, node):
            return node.inputs[self.branch :][:1]
        return node.inputs if node.op in _EVALUATED else []

    def _compute(self, node: Node, operands: list[Ref]) -> np.ndarray | None:
        if node.op == "Const":
            value = node.attrs["value"]
            usable = value is not None and value.dtype != object and value.ndim < 2
            return value if usable and value.size <= _LARGEST_CONSTANT else None
        if not operands or any(ref in self.unknown for ref in operands):
            return None
        if node.op not in _EVALUATED:
            return self.known[operands[0]]
        try:
            values = [constant(self.known[ref], self.graph.dtype(ref)) for ref in operands]
            (result,) = OPS[node.op](node, values, node.name)
            return stored_array(result) if result.rank < 2 else None
        except ValueError:  # operands that TensorFlow would refuse as well
            return None


def is_flag(constants: Constants, ref: Ref) -> bool:
    """Whether a predicate is a constant, or a placeholder that should be given one."""
    if constants.scalar(ref) is not None:
        return True
    source = constants.graph.producer(ref, FLAG_OPS)
    # Arguments of functions are placeholders too, but their values come from the caller.
    return source.op == "Placeholder" and not source.attrs["shape"] and constants.outermost
