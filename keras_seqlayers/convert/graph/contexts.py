"""Within which TensorFlow 1 loops and conds a tensor lies. Shared by the passes."""

from dataclasses import dataclass

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import is_loop_merge


@dataclass(frozen=True, eq=False)
class Context:
    """The Enter, Merge and Switch tensors, the gates, that a value lies behind."""

    gate: Ref = Ref("")  # noqa: RUF009
    outer: "Context | None" = None
    depth: int = 0

    def behind(self, gate: Ref) -> "Context":
        return Context(gate, self, self.depth + 1)

    def leave(self, gates: int) -> "Context":
        return self.outer.leave(gates - 1) if gates and self.outer else self


def deepest(places: list[Context]) -> Context:
    return max(places, key=lambda place: place.depth, default=Context())


def context_of(graph: Graph, places: dict[str, Context], ref: Ref) -> Context:
    place = places[ref.node]
    return place.behind(ref) if graph.nodes[ref.node].op == "Switch" else place


def after(graph: Graph, node: Node, place: Context) -> Context:
    if node.op == "Enter" or is_loop_merge(graph, node):
        return place.behind(Ref(node.name))
    return place.leave({"Merge": 1, "Exit": 3}.get(node.op, 0))


def outermost(graph: Graph) -> set[str]:
    """The nodes whose outputs lie in no TensorFlow 1 loop or cond."""
    places: dict[str, Context] = {}
    for node in graph.in_order():
        refs = [ref for ref in (*node.inputs, *map(Ref, node.controls)) if ref.node in places]
        places[node.name] = after(
            graph, node, deepest([context_of(graph, places, ref) for ref in refs])
        )
    return {n for n, place in places.items() if not place.depth and graph.nodes[n].op != "Switch"}
