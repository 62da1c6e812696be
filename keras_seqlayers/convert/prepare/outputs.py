"""Guesses the outputs of a graph that has no signature."""

import re

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph import Graph, Node, Ref
from keras_seqlayers.convert.prepare.tracing import (
    LSTM_OPS,
    RECURRENT_OPS,
    VARIABLE_OPS,
    downstream,
)

_WEIGHTED_OPS = ("MatMul", "BatchMatMul", "Conv", "Einsum", *RECURRENT_OPS)
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_TRAINING_OPS = re.compile(
    r"Assign|Apply|Summary|CrossEntropy|Loss$|^(Assert|Save|Stack|PrintV2|Write)|^(Resource)?Scatter"
    r"(?!Nd$)"
)
# The scope that TensorFlow gives to gradients. A name is good enough for a guess.
_GRADIENTS = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")


def guess_outputs(graph: Graph) -> list[Ref]:
    """The last tensors that the data reaches, leaving out whatever needs labels or gradients."""
    search = _Search(graph)
    ends = search.ends_of_frozen() if search.is_frozen else search.predictions()
    if not ends:
        raise GraphImportError("No tensor looks like an output. Name them with `outputs`.")
    return list(dict.fromkeys(Ref(node.name, 6 if node.op in LSTM_OPS else 0) for node in ends))


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.consumers = graph, graph.consumers()
        nodes = graph.nodes.values()
        training = [
            n.name for n in nodes if _GRADIENTS.search(n.name) or _TRAINING_OPS.search(n.op)
        ]
        self.forward = graph.nodes.keys() - downstream(self.consumers, training)
        self.is_frozen = any(node.trainable for node in nodes) or not any(
            node.op in VARIABLE_OPS for node in nodes
        )
        self.data = [n.name for n in nodes if n.op == "Placeholder" and n.attrs["shape"] != ()]

    def ends_of_frozen(self) -> list[Node]:
        """Freezing keeps only what was asked for, so every loose end is meant."""
        ends = self._ends()
        return [node for node in ends if not self.consumers[node.name]] or ends

    def predictions(self) -> list[Node]:
        """Of a whole graph's loose ends, those behind the most weights, or given a name."""
        weighted = [
            Ref(n) for n in self.forward if self.graph.nodes[n].op.startswith(_WEIGHTED_OPS)
        ]
        features = {node.name for node in self.graph.upstream(weighted)}
        self.forward -= downstream(self.consumers, set(self.data) - features if weighted else ())
        ends = [n for n in self._ends() if n.op not in ("Exit", "Switch") or self.consumers[n.name]]
        weights = {node.name: self._weights(node) for node in ends[:256]}
        deepest = [n for n in ends[:256] if not any(weights[n.name] < w for w in weights.values())]
        loose = [node for node in deepest if not self.consumers[node.name]]
        named = [node for node in ends if node.op == "Identity" and not self.consumers[node.name]]
        if any(node in named for node in loose):
            return named
        return (loose or [self._before_loss(node) for node in deepest]) + named

    def _ends(self) -> list[Node]:
        """The last forward nodes with values from a recurrence or, if there is none, the data."""
        nodes = [node for node in self.graph.nodes.values() if node.name in self.forward]
        starts = [node.name for node in nodes if node.op in RECURRENT_OPS] or self.data
        self.reached = downstream(self.consumers, starts, _SHAPE_OPS) & self.forward
        if self.graph.inputs:  # what lies before a cut is left dangling, and is no output
            self.reached &= downstream(self.consumers, (ref.node for ref in self.graph.inputs))
        return [
            node
            for node in nodes
            if node.name in self.reached and node.dtypes and node.op != "Placeholder"
            if not any(consumer.name in self.reached for consumer in self.consumers[node.name])
        ]

    def _weights(self, node: Node) -> set[str]:
        return {n.name for n in self.graph.upstream([Ref(node.name)]) if n.op in VARIABLE_OPS}

    def _before_loss(self, node: Node) -> Node:
        """Steps back out of the loss's own scope, where it reshapes or rescales the logits."""
        names = [consumer.name for consumer in self.consumers[node.name]]
        scopes = {*names, *(name.rpartition("/")[0] for name in names)} - {""}
        last_ops = ("Identity", "BiasAdd", "Merge", *_WEIGHTED_OPS)
        while node.name.rpartition("/")[0] in scopes and not node.op.startswith(last_ops):
            earlier = [ref.node for ref in node.inputs if ref.node in self.reached]
            if not earlier:
                break
            node = self.graph.nodes[earlier[0]]
        return node
