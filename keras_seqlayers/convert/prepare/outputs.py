"""Guesses the outputs of a graph that has no signature. Names are good enough for a guess."""

import re

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.contexts import outermost
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import (
    CARRIERS,
    DECODER_OPS,
    IF_OPS,
    LSTM_OPS,
    RECURRENT_OPS,
    SHAPE_OPS,
    VARIABLE_OPS,
    downstream,
    is_loop_merge,
    is_write,
)

_WEIGHTED_OPS = ("MatMul", "BatchMatMul", "Conv", "Einsum", *RECURRENT_OPS)
_LOSS_OPS = re.compile(r"CrossEntropy|^CTCLoss")
_TRAINING_OPS = re.compile(
    r"Assign|Apply|Summary|CrossEntropy|Loss|^(Assert|Save|Stack|PrintV2|Write)|^(Resource)?Scatter"
    r"(?!Nd$)"
)
# With these a loss or a metric starts, before it meets the labels.
_SCORING_OPS = ("ArgMax", "TopKV2", "Round", "Greater", "GreaterEqual", "Log", "Minimum")
_AROUND_ASSERTS = ("Switch", "Identity", "Merge", "Assert")
_VIEWS = ("Cast", "Reshape", "Squeeze", "ExpandDims", "Identity", "Switch")
_GRADIENTS = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_MOST_ENDS = 256


def guess_outputs(graph: Graph, is_frozen: bool) -> list[Ref]:
    """The last tensors that the data reaches, leaving out whatever needs labels or gradients."""
    search = _OutputSearch(graph)
    ends = search.ends_of_frozen() if is_frozen else search.predictions()
    if not ends:
        raise GraphImportError("No tensor looks like an output. Name them with `outputs`.")
    return list(dict.fromkeys(Ref(node.name, port) for node in ends for port in _ports(node)))


def _ports(node: Node) -> list[int]:
    return [6] if node.op in LSTM_OPS else [0, 1] if node.op == "TopKV2" else [0]


def _asserts(node: Node) -> bool:
    is_check = node.op in IF_OPS and set(node.dtypes) <= {"bool"}
    return any(each.op == "Assert" for each in (node.inner_nodes() if is_check else [node]))


class _OutputSearch:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.consumers, self.outermost = graph, graph.consumers(), outermost(graph)
        nodes = graph.nodes.values()
        training = [
            n.name
            for n in nodes
            if _GRADIENTS.search(n.name) or _TRAINING_OPS.search(n.op) or n.op in DECODER_OPS
        ]
        self.forward = graph.nodes.keys() - downstream(self.consumers, training)
        self.forward -= self._assertions()
        # A loop that takes the logarithm of a sum adds up a CRF's paths, for its loss.
        logs = (node for node in nodes if node.op == "Log" and node.name not in self.outermost)
        self.normalisers = {n.name for n in logs if graph.producer(n.inputs[0]).op == "Sum"}
        fed = (node for node in nodes if node.op == "Placeholder")
        self.data = {n.name for n in fed if n.attrs["shape"] != () or n.dtypes == ["string"]}

    def _assertions(self) -> set[str]:
        """The nodes that work out whether an assertion holds, and the cond around it."""
        graph, consumers = self.graph, self.consumers
        asserts = [node for node in graph.nodes.values() if _asserts(node)]
        pending = [graph.origin(node.inputs[0], CARRIERS).node for node in asserts]
        others = {node.op for node in graph.nodes.values()}.difference(_AROUND_ASSERTS)
        found = downstream(consumers, [*pending, *(node.name for node in asserts)], others)
        for name in pending:
            for node in map(graph.producer, graph.nodes[name].inputs):
                is_test = node.dtypes == ["bool"] or node.op in ("Max", "Min")
                is_spent = all(user.name in found for user in consumers[node.name])
                if is_test and is_spent and node.name not in found:
                    found.add(node.name)
                    pending.append(node.name)
        return found

    def ends_of_frozen(self) -> list[Node]:
        """Freezing keeps only what was asked for, so every unused result is meant."""
        ends = self._ends()
        unused = [node for node in ends if not self.consumers[node.name]]
        # Except that TensorFlow 2 keeps every variable of a loop, its counter included.
        exits = [node for node in self.graph.nodes.values() if node.op == "Exit"]
        if any("float" not in n.dtypes[0] and not self.consumers[n.name] for n in exits):
            unused = [node for node in unused if node.op != "Exit"]
        return unused or ends

    def predictions(self) -> list[Node]:
        """Of a whole graph's unused results, those behind the most weights, or with a name."""
        nodes = self.graph.nodes
        weighted = [Ref(n) for n in self.forward if nodes[n].op.startswith(_WEIGHTED_OPS)]
        labels = self.data - {n.name for n in self.graph.upstream(weighted)} if weighted else set()
        losses = downstream(
            self.consumers,
            labels | self.normalisers | {n for n in nodes if _LOSS_OPS.search(nodes[n].op)},
        )
        self.forward -= losses
        ends = [n for n in self._ends() if n.op != "Exit" or self.consumers[n.name]][:_MOST_ENDS]
        ends = [node for node in ends if not self._only_updates(node)] or ends
        weights = {node.name: self._sources(node)[0] for node in ends}
        deepest = [n for n in ends if not any(weights[n.name] < w for w in weights.values())]
        unused = [node for node in deepest if not self.consumers[node.name]]
        named = [node for node in ends if node.op == "Identity" and not self.consumers[node.name]]
        if any(node in named for node in unused):
            return self._one_replica(named)
        # Tags that go on into a metric are not unused, but nothing else gives them.
        measured = (self._before_views(node) for node in deepest if node not in unused)
        decoded = [node for node in measured if self._is_decoded(node)]
        deepest = [node for node in deepest if self._before_views(node) not in decoded] or deepest
        if not unused:
            scopes = {name[:i] for name in losses for i, c in enumerate(name) if c == "/"}
            scored = [self._before_loss(node, scopes) for node in deepest]
            earlier = self.graph.upstream(ref for node in scored for ref in node.inputs)
            hidden = {node.name for node in earlier}
            unused = [node for node in scored if node.name not in hidden]
        return self._one_replica(decoded + unused + named)

    def _ends(self) -> list[Node]:
        """The last forward nodes with values from a recurrence or, if there is none, the data."""
        wanted = self.forward
        if self.graph.inputs:  # what lies before a cut is left dangling, and is no output
            wanted = wanted & downstream(self.consumers, (ref.node for ref in self.graph.inputs))
        nodes = [node for node in self.graph.nodes.values() if node.name in wanted]
        starts = {node.name for node in nodes if node.op in RECURRENT_OPS} or self.data
        self.reached = downstream(self.consumers, starts, SHAPE_OPS) & wanted
        return [
            node
            for node in nodes
            if node.name in self.reached and node.name in self.outermost
            if node.dtypes and node.op != "Placeholder"
            if not any(consumer.name in self.reached for consumer in self.consumers[node.name])
        ]

    def _before_views(self, node: Node) -> Node:
        """What a metric casts and flattens, perhaps within conds on its rank."""
        node = self.graph.producer(Ref(node.name), _VIEWS)
        if node.op != "Merge" or is_loop_merge(self.graph, node):
            return node
        first, *others = (self._before_views(self.graph.nodes[ref.node]) for ref in node.inputs)
        return first if all(other is first for other in others) else node

    def _is_decoded(self, node: Node) -> bool:
        """Whether a node gives ids that a loop has chosen, as a CRF's does."""
        earlier = self.graph.upstream([Ref(node.name)]) if "int" in node.dtypes[0] else []
        within = [n for outer in earlier for n in outer.inner_nodes()]
        within += [n for n in earlier if n.name not in self.outermost]
        return any(n.op == "ArgMax" for n in within)

    def _only_updates(self, node: Node) -> bool:
        """Whether a value only goes into variables, as the step of a moving average does."""
        return bool(users := self.consumers[node.name]) and all(map(is_write, users))

    def _sources(self, node: Node) -> tuple[set[str], set[str]]:
        """The variables and the data that a node is computed from."""
        earlier = self.graph.upstream([Ref(node.name)])
        data = (n.name for n in earlier if n.name in self.data and n.attrs["shape"])
        return {n.name for n in earlier if n.op in VARIABLE_OPS}, set(data)

    def _one_replica(self, ends: list[Node]) -> list[Node]:
        """Towers, and the copies made for validation, apply the same weights to other data."""
        sources = [self._sources(node) for node in ends]
        return [
            node
            for index, (node, (weights, data)) in enumerate(zip(ends, sources, strict=True))
            if not any(w == weights and data and data.isdisjoint(d) for w, d in sources[:index])
        ]

    def _before_loss(self, end: Node, loss_scopes: set[str]) -> Node:
        """The last tensor on the way from the last layer to `end` that is still the model's."""
        path, node = {end.name: end}, end
        while not (node.op.startswith(_WEIGHTED_OPS) and node.name in self.outermost):
            earlier = [r.node for r in node.inputs if r.node in self.reached and r.node not in path]
            if not earlier:
                break
            node = path[earlier[0]] = self.graph.nodes[earlier[0]]
        layer, *later = reversed(path.values())
        found = layer
        for node in later:
            scope = node.name.rpartition("/")[0]
            in_loss = scope in loss_scopes and not layer.name.startswith(f"{scope}/")
            feeds_crf = any(map(self._starts_crf, self.consumers[found.name]))
            if in_loss or feeds_crf or node.op in _SCORING_OPS:
                break
            found = node if node.name in self.outermost else found
        return found

    def _starts_crf(self, node: Node) -> bool:
        """A CRF's loss opens with a cond on the number of steps, or else cuts off the first."""
        if node.op == "Slice":
            return not self.normalisers.isdisjoint(downstream(self.consumers, [node.name]))
        return node.op == "Switch" and any(
            earlier.op == "Shape" for earlier in self.graph.upstream(node.inputs[1:])
        )
