"""Finds what is not portable: strings, lookups, decoders and `boolean_mask`."""

from keras_seqlayers.convert.errors import GraphImportError, OptionsNeededError
from keras_seqlayers.convert.graph.cuts import Cut, inputs_for, search
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import (
    DECODER_OPS,
    RECURRENT_OPS,
    SELECT_OPS,
    downstream,
)

_FOREIGN_OPS = (
    *("PyFunc", "PyFuncStateless", "EagerPyFunc"),
    *DECODER_OPS,
)
_VIEWS = ("Identity", "Squeeze", "Reshape", "Cast")
_LAYER_OPS = ("MatMul", "Conv2D", *RECURRENT_OPS)


class CutNeededError(OptionsNeededError):
    """Its `options` are the `inputs` and the `outputs` of the portable part.

    Attributes:
        new_ends: Those of the outputs that the graph did not have.
        keeps_weights: Whether that part has every layer that the outputs need.
    """

    new_ends: list[str]
    keeps_weights: bool


def refuse_unportable(graph: Graph) -> None:
    nodes, consumers = graph.nodes.values(), graph.consumers()
    causes = [node for node in nodes if _handles_text(graph, node) or node.op in _FOREIGN_OPS]
    selections = [node for node in nodes if _selects_by_mask(graph, node)]
    if not (causes or selections):
        return
    last_steps = [node.name for node in causes if node.op in DECODER_OPS]
    foreign = {node.name for node in causes}
    foreign |= downstream(consumers, [*last_steps, *(node.name for node in selections)])
    foreign |= {node.name for node in nodes if _finishes(graph, node, foreign)}

    def is_foreign(ref: Ref) -> bool:
        return ref.node in foreign

    outputs = _portable_outputs(graph, foreign)
    cut = Cut.at(graph, inputs_for(graph, outputs, is_foreign), outputs)
    problem = _problem(graph, (causes or selections)[0])
    if not all(cut):
        raise GraphImportError(problem)
    error = CutNeededError(
        f"{problem} The model has to leave that part to your own code.",
        f"To import the rest, pass {cut}.",
        cut._asdict(),
    )
    kept = {node.name for node in graph.upstream(outputs, stop=is_foreign)}
    error.new_ends = [graph.label(ref) for ref in outputs if ref not in graph.outputs]
    error.keeps_weights = not any(n.op in _LAYER_OPS and n.name not in kept for n in nodes)
    raise error


def _problem(graph: Graph, cause: Node) -> str:
    example = f"{cause.name!r} ({cause.op})"
    if _handles_text(graph, cause):
        return (
            f"Strings and lookup tables, such as {example}, are not portable: only TensorFlow can "
            "run them."
        )
    if cause.op in _FOREIGN_OPS:
        return f"{example} is not portable: only TensorFlow can run it."
    return f"{example} is not portable: it selects by a mask, so its shape depends on the data."


def _selects_by_mask(graph: Graph, node: Node) -> bool:
    is_gather = node.op in ("Gather", "GatherV2", "GatherNd")
    return is_gather and graph.producer(node.inputs[1], _VIEWS).op == "Where"


def _handles_text(graph: Graph, node: Node) -> bool:
    dtypes = [*node.dtypes, *map(graph.dtype, node.inputs)]
    return "string" in dtypes or "LookupTable" in node.op or "HashTable" in node.op


def _finishes(graph: Graph, node: Node, foreign: set[str]) -> bool:
    """Whether a node pads what was parsed, or is a lookup's `id if id != default else bucket`."""
    if node.op in ("SparseToDense", "RaggedTensorToTensor"):
        return any(graph.origin(ref).node in foreign for ref in node.inputs)
    if node.op not in SELECT_OPS or (found := node.inputs[1]).node not in foreign:
        return False
    test = graph.nodes[node.inputs[0].node]
    return test.op == "NotEqual" and found in test.inputs


def _portable_outputs(graph: Graph, foreign: set[str]) -> list[Ref]:
    """Each output or, for one that is text, the numbers that it is made from."""
    consumers = graph.consumers()
    recurrent = [node.name for node in graph.nodes.values() if node.op in RECURRENT_OPS]
    weights = [node.name for node in graph.nodes.values() if node.trainable]
    computed = downstream(consumers, recurrent or weights, stop=("Shape",))

    def onward(ref: Ref) -> list[Ref] | None:
        node = graph.nodes[ref.node]
        if _selects_by_mask(graph, node) and node.inputs[0].node not in foreign:
            return [_scores(graph, node.inputs[0])]
        if node.name in foreign:
            return node.inputs
        is_result = ref in graph.outputs or (node.name in computed and node.op != "Const")
        return None if is_result else []

    found = search(graph.outputs, onward)
    sources = [graph.origin(ref, ("Identity", "Cast")) for ref in found if ref in graph.outputs]
    return [
        r
        for r in found
        if r in graph.outputs or graph.origin(r, ("Identity", "Cast")) not in sources
    ]


def _scores(graph: Graph, selected: Ref) -> Ref:
    """What `boolean_mask` selects from, before it is flattened and before its best is picked."""
    flat = graph.nodes[selected.node]
    whole = flat.inputs[0] if flat.op == "Reshape" else selected
    best = graph.producer(whole, ("Identity", "Cast"))
    return best.inputs[0] if best.op == "ArgMax" else whole
