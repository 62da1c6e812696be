"""Recognises means and variances by their structure, and what they are taken of."""

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import (
    ADD_OPS,
    CARRIERS,
    DIVIDE_OPS,
    FUSED_NORM_OPS,
    SELECT_OPS,
    from_data,
)
from keras_seqlayers.convert.lowering.constants import Constants
from keras_seqlayers.convert.prepare.averages import VIEWS

_REDUCTIONS = ("Mean", "Sum")
_REARRANGEMENTS = (*VIEWS, "Transpose", "StridedSlice")
# What lies between a tensor and the reduction that measures its centre or its spread.
_DEVIATIONS = (*_REARRANGEMENTS, "Sub", "SquaredDifference", "Square", "Pow", "Abs", "Mul")
_ARITHMETIC = (
    *(*_DEVIATIONS, *ADD_OPS, *DIVIDE_OPS, *SELECT_OPS, "Merge", "BiasAdd", "DivNoNan"),
    *("Sqrt", "Rsqrt", "Reciprocal", "Inv", "Neg", "Maximum", "Minimum", "Tile", "BroadcastTo"),
    *("Relu", "ClipByValue"),  # which keep a variance from going below zero
)
_JOINS = ("AddN", "Pack", "Concat", "ConcatV2")  # as of the statistics of several towers
_MOST_OPS = 12  # from a statistic to where it meets its subject again


class Moments:
    """A statistic is arithmetic on reductions. Its subjects are the tensors that they reduce."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.data, self.constants = graph, from_data(graph), Constants(graph)
        self.needed = {node.name: node for node in graph.upstream(graph.outputs)}
        self.consumers = Graph(self.needed).consumers()

    def subjects(self, statistic: Ref) -> set[Ref]:
        """Empty if the tensor is no statistic."""
        return {
            ref for node in self._reductions(statistic) for ref in self._sources(node.inputs[0])
        }

    def normalises(self, statistic: Ref) -> bool:
        """Whether the outputs need arithmetic that combines a statistic with its own subject."""
        if statistic.node not in self.needed or not (subjects := self.subjects(statistic)):
            return False
        if self._is_fused(self.graph.nodes[statistic.node]):
            return True
        reached = frontier = {statistic.node}
        for _ in range(_MOST_OPS):
            nodes = [n for name in frontier for n in self.consumers[name] if n.op in _ARITHMETIC]
            others = (ref for n in nodes for ref in self._operands(n) if ref.node not in reached)
            if any(self._sources(ref) & subjects for ref in others):
                return True
            frontier = {node.name for node in nodes} - reached
            reached = reached | frontier
        return False

    def pools_rows(self, ref: Ref) -> bool:
        """Whether the inputs reach a tensor only by reductions over axis 0, of whatever kind."""
        pending = [ref.node]
        for name in pending:
            node = self.graph.nodes[name]
            if node.op == "Placeholder":
                return False
            if "keep_dims" not in node.attrs or 0 not in self._axes(node):
                pending += {ref.node for ref in self._operands(node)}.difference(pending)
        return True

    def keeps_rows(self, statistic: Ref) -> bool:
        """Whether a statistic is taken over known axes, and over axis 0 at no stage."""
        reductions = self._reductions(statistic)
        are_known = all(not self._is_fused(node) and self._axes(node) for node in reductions)
        return are_known and not self.pools_rows(statistic)

    def of_batches(self) -> list[Ref]:
        """The statistics over axis 0 by which the outputs are normalised."""
        nodes = (node for node in self.needed.values() if node.name in self.data)
        found = (
            Ref(node.name, int(self._is_fused(node)))
            for node in nodes
            if self._is_fused(node) or (node.op in _REDUCTIONS and 0 in self._axes(node))
        )
        return list(filter(self.normalises, found))

    def summarised(self, value: Ref, towers: bool = True) -> set[Ref]:
        """The subjects that a value is a summary of. Empty if it needs more, as a gradient."""
        found: set[Ref] = set()
        pending = [value.node]
        for name in pending:
            node, is_needed = self.graph.nodes[name], name in self.needed
            if node.op in _REDUCTIONS or self._is_fused(node):
                found |= self._sources(node.inputs[0])
                if is_needed or self._is_fused(node):
                    continue
            elif node.op in _JOINS and towers and not is_needed:
                # Each apart, since the other towers compute what these outputs do not need.
                parts = [self.summarised(ref, towers=False) for ref in self._operands(node)]
                if not any(parts):
                    return set()
                found.update(*parts)
                continue
            elif node.op not in _ARITHMETIC:
                if is_needed:
                    continue
                return set()
            pending += {ref.node for ref in self._operands(node)}.difference(pending)
        return found

    def before_virtual_batches(self, ref: Ref) -> Ref:
        """The statistics of each virtual batch, if `ref` is their mean. Otherwise `ref`.

        The rows are reshaped to (rows of a virtual batch, -1, ...) and reduced over axis 0.
        """
        node = self.graph.nodes[ref.node]
        if node.op != "Mean" or self._axes(node) != [1] or node.name in self.needed:
            return ref
        inner = self.graph.origin(node.inputs[0], (*CARRIERS, "Cast"))
        reductions = self._reductions(inner)
        return inner if reductions and all(map(self._is_per_virtual_batch, reductions)) else ref

    def _is_per_virtual_batch(self, node: Node) -> bool:
        if self._is_fused(node) or not node.attrs["keep_dims"] or 0 not in self._axes(node):
            return False
        sources = (self.graph.nodes[r.node] for r in self._sources(node.inputs[0], "Reshape"))
        shapes = (self.constants.value(rows.inputs[1]) for rows in sources if rows.op == "Reshape")
        return any(sizes is not None and list(sizes.flat[1:2]) == [-1] for sizes in shapes)

    def _reductions(self, statistic: Ref) -> list[Node]:
        if self._is_fused(node := self.graph.nodes[statistic.node]):
            return [node] if statistic.port in (1, 2) else []
        found, pending = [], [statistic.node]
        for name in pending:
            node = self.graph.nodes[name]
            if node.op in _REDUCTIONS:
                found.append(node)
            elif node.op in _ARITHMETIC:
                pending += {ref.node for ref in self._operands(node)}.difference(pending)
            else:
                return []
        return found

    def _sources(self, ref: Ref, stop: str = "") -> set[Ref]:
        """What a deviation is computed from: a tensor and, it may be, its mean and its mask."""
        found, pending = set(), [ref]
        for ref in pending:
            node = self.graph.nodes[ref.node]
            if node.op in _DEVIATIONS and node.op != stop:
                pending += set(self._operands(node)).difference(pending)
            else:
                found.add(ref)
        return found

    def _operands(self, node: Node) -> list[Ref]:
        inputs = node.inputs[:1] if node.op in _REARRANGEMENTS else node.inputs
        return [ref for ref in inputs if ref.node in self.data]

    def _axes(self, reduction: Node) -> list[int]:
        axes = self.constants.value(reduction.inputs[1])
        return [] if axes is None else axes.ravel().tolist()

    def _is_fused(self, node: Node) -> bool:
        return node.op in FUSED_NORM_OPS and node.attrs["is_training"]
