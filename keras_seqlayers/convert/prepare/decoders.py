"""Makes one node of a greedy CTC decoder and the op that turns its labels into a matrix."""

from keras_seqlayers.convert.graph.ledger import Ledger, Widen
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import downstream

_COPIES = ("Identity", "Cast")
_WIDER = "Gives a column for every step, where the file gives as many as the longest label has"


def mark_greedy_decoders(graph: Graph, ledger: Ledger) -> None:
    """The matrix may get another width, so it has to go straight to the outputs."""
    if not (matrices := [node for node in graph.nodes.values() if node.op == "SparseToDense"]):
        return
    consumers = graph.consumers()
    for node in matrices:
        indices, shape, values, fill = node.inputs
        decoder = graph.producer(indices, _COPIES)
        sources = [graph.origin(ref, _COPIES) for ref in (indices, values)]
        if decoder.op != "CTCGreedyDecoder" or sources != [Ref(decoder.name, p) for p in (0, 1)]:
            continue
        if all(
            graph.nodes[n].op in _COPIES for n in downstream(consumers, [node.name]) - {node.name}
        ):
            inputs = [*decoder.inputs, fill, shape]
            if graph.origin(shape, _COPIES) == Ref(decoder.name, 2):
                edit = Widen(*map(graph.in_file, (Ref(node.name), Ref(decoder.name))))
                ledger.note("decoder", _WIDER, [node.name], edit)
                inputs.pop()
            attrs = {key: decoder.attrs[key] for key in ("merge_repeated", "blank_index")}
            graph.nodes[node.name] = Node(node.name, "GreedyLabels", inputs, attrs, node.dtypes)
    graph.prune()
