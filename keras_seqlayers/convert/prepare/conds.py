"""Keeps the live side of each cond whose predicate is a constant."""

from collections.abc import Mapping

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, const_node, identity_node
from keras_seqlayers.convert.graph.tracing import is_loop_merge
from keras_seqlayers.convert.lowering.constants import Constants


def resolve_conds(graph: Graph, given: Mapping[Ref, np.ndarray]) -> None:
    """Predicates see the values that are `given` in place of the graph's own."""
    for constants in Constants(graph, given).scopes():
        _resolve(constants.graph, Constants(constants.graph, constants.known))


def _resolve(graph: Graph, constants: Constants) -> None:
    """Follows TensorFlow's executor: a node with a dead input is dead, but for two ops.

    Those are a Merge, and the ControlTrigger by which a loop waits for what its gradient keeps.
    """
    dead: set[str] = set()
    dead_ports: set[Ref] = set()
    moved: dict[Ref, Ref] = {}

    def is_dead(ref: Ref) -> bool:
        return ref.node in dead or ref in dead_ports

    for node in graph.in_order():
        live = [ref for ref in node.inputs if not is_dead(ref)]
        merges_cond = node.op == "Merge" and not is_loop_merge(graph, node)
        starved = not live if merges_cond else len(live) < len(node.inputs)
        if starved or (
            node.op not in ("Merge", "ControlTrigger") and dead.intersection(node.controls)
        ):
            dead.add(node.name)
        elif merges_cond and len(live) == 1:
            index = const_node(f"{node.name}/index", np.array(node.inputs.index(live[0]), "int32"))
            index.controls = [node.name]
            moved[Ref(node.name, 1)] = graph.add(index)
            node.controls = [name for name in node.controls if name not in dead]
            _pass_on(graph, node, moved.get(live[0], live[0]))
        else:
            node.inputs = [moved.get(ref, ref) for ref in live]
            if node.op == "Switch" and (flag := constants.scalar(node.inputs[1])) is not None:
                moved[Ref(node.name, int(bool(flag)))] = Ref(node.name)
                dead_ports.add(Ref(node.name, int(not flag)))
                _pass_on(graph, node, node.inputs[0])
    for ref in filter(is_dead, graph.outputs):
        raise GraphImportError(
            f"{graph.label(ref)!r} lies in a branch that the constants turn off."
        )
    graph.labels |= {moved[ref]: graph.label(ref) for ref in graph.outputs if ref in moved}
    graph.outputs = [moved.get(ref, ref) for ref in graph.outputs]
    graph.nodes = {name: node for name, node in graph.nodes.items() if name not in dead}
    for node in graph.nodes.values():
        if any(ref.node in dead for ref in node.inputs):
            raise GraphImportError(f"The loop at {node.name!r} never gets to its next step.")
        node.controls = [name for name in node.controls if name not in dead]
    if graph.effects in dead:
        graph.effects = None


def _pass_on(graph: Graph, node: Node, value: Ref) -> None:
    graph.nodes[node.name] = identity_node(node.name, value, node.dtypes[0], node.controls)
