"""Finds the rank of a placeholder that declares none, where the graph leaves no choice."""

from itertools import islice

from keras_seqlayers.convert.graph.nodes import Graph, Node
from keras_seqlayers.convert.graph.shapes import shapes_agree

_RANKS = range(1, 6)
_MOST_INPUTS = 8  # each rank that is tried takes a pass over the graph


def infer_ranks(graph: Graph) -> None:
    inputs = [graph.nodes[ref.node] for ref in graph.inputs]
    pending = [node for node in inputs if node.attrs["shape"] is None][:_MOST_INPUTS]
    # One input's rank may settle another's.
    while settled := [node.name for node in pending if _settle(graph, node)]:
        pending = [node for node in pending if node.name not in settled]


def _settle(graph: Graph, placeholder: Node) -> bool:
    def fits(rank: int) -> bool:
        placeholder.attrs["shape"] = (None,) * rank
        return shapes_agree(graph)

    ranks = list(islice(filter(fits, _RANKS), 2))
    placeholder.attrs["shape"] = (None,) * ranks[0] if len(ranks) == 1 else None
    return len(ranks) == 1
