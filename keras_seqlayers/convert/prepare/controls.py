"""Drops asserts, prints and other effects, and with them every control edge that only orders."""

from keras_seqlayers.convert.graph.contexts import Context, after, context_of, deepest
from keras_seqlayers.convert.graph.nodes import Graph, Ref, identity_node
from keras_seqlayers.convert.graph.tracing import CHECKS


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
        places: dict[str, Context] = {}
        for node in scope.in_order():
            by_data = deepest(
                [context_of(scope, places, r) for r in node.inputs if r.node in places]
            )
            control = max(node.controls, key=lambda name: places[name].depth, default=None)
            place = deepest([by_data, places[control]] if control else [by_data])
            node.controls = [_pivot(scope, control, place.gate)] if place is not by_data else []
            places[node.name] = after(scope, node, place)
        scope.effects = None
        scope.prune()


def _pivot(graph: Graph, control: str | None, gate: Ref) -> str:
    """A node that runs exactly when `gate` has a value."""
    if graph.nodes[gate.node].op != "Switch":
        return gate.node
    if control and graph.nodes[control].op == "Identity" and graph.nodes[control].inputs == [gate]:
        return control
    return graph.add(identity_node(f"{gate.node}/pivot", gate, graph.dtype(gate))).node
