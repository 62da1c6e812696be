"""Lists what running the outputs would do besides computing them, which the model leaves out."""

from collections.abc import Iterable

from keras_seqlayers.convert.graph.ledger import Carry, Ledger, Skip
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import CARRIERS, CHECKS, arguments, is_write


def find_effects(graph: Graph) -> list[tuple[Graph, Node]]:
    """The nodes with an effect that the outputs wait for, each with the scope that holds it."""
    waited_for = graph.upstream(graph.outputs, controls=True)
    inner = (scope for node in waited_for for f in node.functions() for scope in f.scopes())
    nodes = [(graph, node) for node in waited_for]
    nodes += [(scope, node) for scope in inner for node in scope.nodes.values()]
    return [
        (scope, node)
        for scope, node in nodes
        if is_write(node) or node.op in CHECKS or (not node.dtypes and node.op != "NoOp")
        if not node.functions()
    ]


def list_left_out(graph: Graph, effects: Iterable[tuple[Graph, Node]], ledger: Ledger) -> None:
    """Call it once the branches that are off are gone, and the state is known."""
    callers = {
        (id(function), inner.node): (scope, outer)
        for scope in graph.scopes()
        for node in scope.nodes.values()
        for function, given in arguments(node)
        for inner, outer in given.items()
    }

    def variable(scope: Graph, ref: Ref) -> str:
        """Within a loop or a cond it is an argument, whose name says nothing."""
        name = scope.origin(ref, CARRIERS).node
        return variable(*callers[id(scope), name]) if (id(scope), name) in callers else name

    carried = {write for edit in ledger.edits if isinstance(edit, Carry) for write in edit.writes}
    for scope, node in effects:
        address = scope.in_file(Ref(node.name))
        if node.name not in scope.nodes or address in carried:
            continue
        if is_write(node):
            ledger.note(
                "update",
                "Leaves out an update of this variable, which the graph makes at every run",
                [variable(scope, node.inputs[0])],
                Skip(address),
            )
        else:
            ledger.note("effect", "Leaves out assertions, prints and other effects", [node.name])
