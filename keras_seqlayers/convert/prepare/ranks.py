"""Finds the rank of a placeholder that declares none, where the graph leaves no choice."""

from collections.abc import Sequence
from itertools import islice

from keras_seqlayers.convert.graph.nodes import Graph, Node
from keras_seqlayers.convert.graph.shapes import shapes_agree

_RANKS = range(1, 6)
_MOST_INPUTS = 8  # each rank that is tried takes a pass over the graph


def find_scalars(graph: Graph) -> None:
    """Settles what it can of the placeholders that the file may or may not mean as scalars."""
    inputs = [graph.nodes[ref.node] for ref in graph.inputs]
    vague = [node for node in inputs if node.name in graph.maybe_scalars]
    pending = [node for node in vague if node.attrs["shape"] is None]
    # The file is taken at its word until one of them turns out to be no scalar.
    is_believable = len(vague) < len(inputs) and not any(node.attrs["shape"] for node in vague)
    if pending and not (is_believable and _all_fit_as_scalars(graph, pending)):
        _settle_all(graph, pending, (0, *_RANKS))


def infer_ranks(graph: Graph) -> None:
    inputs = [graph.nodes[ref.node] for ref in graph.inputs]
    _settle_all(graph, [node for node in inputs if node.attrs["shape"] is None], _RANKS)


def _all_fit_as_scalars(graph: Graph, placeholders: list[Node]) -> bool:
    for node in placeholders:
        node.attrs["shape"] = ()
    fit = shapes_agree(graph)
    for node in placeholders:
        node.attrs["shape"] = () if fit else None
    return fit


def _settle_all(graph: Graph, placeholders: list[Node], ranks: Sequence[int]) -> None:
    pending = placeholders[:_MOST_INPUTS]
    # One input's rank may settle another's.
    while settled := [node.name for node in pending if _settle(graph, node, ranks)]:
        pending = [node for node in pending if node.name not in settled]


def _settle(graph: Graph, placeholder: Node, ranks: Sequence[int]) -> bool:
    def fits(rank: int) -> bool:
        placeholder.attrs["shape"] = (None,) * rank
        return shapes_agree(graph)

    found = list(islice(filter(fits, ranks), 2))
    placeholder.attrs["shape"] = (None,) * found[0] if len(found) == 1 else None
    return len(found) == 1
