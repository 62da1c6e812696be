"""Drops asserts, prints and other effects, and with them every control edge that only orders."""

from dataclasses import dataclass

from keras_seqlayers.convert.graph import Graph, Node, Ref, identity_node
from keras_seqlayers.convert.prepare.tracing import is_loop_merge

CHECKS = ("CheckNumerics", "CheckNumericsV2", "DebugIdentity", "DebugIdentityV2", "Print")


def drop_checks(graph: Graph) -> None:
    """Ops that hand on their first input after checking or printing it become Identity."""
    for scope in graph.scopes():
        for name, node in scope.nodes.items():
            if node.op in CHECKS:
                value, dtype = node.inputs[0], node.dtypes[0]
                scope.nodes[name] = identity_node(name, value, dtype, node.controls)


def drop_controls(graph: Graph) -> None:
    """Keeps a control edge only where nothing else places its node within a cond or a loop."""
    for scope in graph.scopes():
        places: dict[str, _Place] = {}
        for node in scope.in_order():
            by_data = _deepest(
                [_place_of(scope, places, r) for r in node.inputs if r.node in places]
            )
            control = max(node.controls, key=lambda name: places[name].depth, default=None)
            place = _deepest([by_data, places[control]] if control else [by_data])
            node.controls = [_pivot(scope, control, place.gate)] if place is not by_data else []
            places[node.name] = _after(scope, node, place)
        scope.effects = None
        scope.prune()


def outermost(graph: Graph) -> set[str]:
    """The nodes whose outputs lie in no TensorFlow 1 loop or cond."""
    places: dict[str, _Place] = {}
    for node in graph.in_order():
        refs = [ref for ref in (*node.inputs, *map(Ref, node.controls)) if ref.node in places]
        places[node.name] = _after(
            graph, node, _deepest([_place_of(graph, places, ref) for ref in refs])
        )
    return {n for n, place in places.items() if not place.depth and graph.nodes[n].op != "Switch"}


@dataclass(frozen=True, eq=False)
class _Place:
    """The Enter, Merge and Switch tensors, the gates, that a value lies behind."""

    gate: Ref = Ref("")  # noqa: RUF009
    outer: "_Place | None" = None
    depth: int = 0

    def behind(self, gate: Ref) -> "_Place":
        return _Place(gate, self, self.depth + 1)

    def leave(self, gates: int) -> "_Place":
        return self.outer.leave(gates - 1) if gates and self.outer else self


def _deepest(places: list[_Place]) -> _Place:
    return max(places, key=lambda place: place.depth, default=_Place())


def _place_of(graph: Graph, places: dict[str, _Place], ref: Ref) -> _Place:
    place = places[ref.node]
    return place.behind(ref) if graph.nodes[ref.node].op == "Switch" else place


def _after(graph: Graph, node: Node, place: _Place) -> _Place:
    if node.op == "Enter" or is_loop_merge(graph, node):
        return place.behind(Ref(node.name))
    return place.leave({"Merge": 1, "Exit": 3}.get(node.op, 0))


def _pivot(graph: Graph, control: str | None, gate: Ref) -> str:
    """A node that runs exactly when `gate` has a value."""
    if graph.nodes[gate.node].op != "Switch":
        return gate.node
    if control and graph.nodes[control].op == "Identity" and graph.nodes[control].inputs == [gate]:
        return control
    return graph.add(identity_node(f"{gate.node}/pivot", gate, graph.dtype(gate))).node
