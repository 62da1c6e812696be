"""Replaces function calls by their bodies, and TensorFlow 2 conds on flags by Switch and Merge."""

import re
from dataclasses import replace

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, identity_node
from keras_seqlayers.convert.graph.tracing import CALL_OPS, IF_OPS, WHILE_OPS
from keras_seqlayers.convert.lowering.constants import Constants, is_flag

_UNNAMED_CALL = re.compile(r"(Stateful)?PartitionedCall(_\d+)?/$")  # adds nothing to a name


def inline_calls(graph: Graph) -> None:
    """Leaves no call and no IdentityN, in the graph or in the loops and conds within it."""
    moved: dict[Ref, Ref] = {}
    for node in graph.nodes.values():  # first, while each call still has all its outputs
        _check_functions(graph, node)
    for node in list(graph.nodes.values()):
        for function in node.functions():
            inline_calls(function)
        if node.op in CALL_OPS:
            moved |= _forward(graph, node, *_copy_body(graph, node))
        elif node.op == "IdentityN":
            moved |= _forward(graph, node, node.inputs, node.controls)
    graph.labels |= {new: graph.label(old) for old, new in moved.items()}
    graph.rewire(moved)


def lower_flag_conds(graph: Graph) -> None:
    """Gives each `If` on a flag its TensorFlow 1 form, so that later passes know one form."""
    while True:
        found = [
            (constants.graph, node)
            for constants in Constants(graph).scopes()
            for node in constants.graph.nodes.values()
            if node.op in IF_OPS
            and constants.graph.dtype(node.inputs[0]) == "bool"
            and is_flag(constants, node.inputs[0])
        ]
        if not found:
            return
        for scope, node in found:
            _lower(scope, node)
        inline_calls(graph)


def _check_functions(graph: Graph, node: Node) -> None:
    given = node.inputs if node.op in CALL_OPS + WHILE_OPS else node.inputs[1:]
    for function in node.functions():
        is_condition = node.op in WHILE_OPS and function is node.attrs["cond"]
        takes = [function.dtype(ref) for ref in function.inputs]
        gives = [function.dtype(ref) for ref in function.outputs]
        fits = len(takes) == len(given) and all(
            dtype in (graph.dtype(ref), "resource") for dtype, ref in zip(takes, given, strict=True)
        )
        if not fits or len(gives) != (1 if is_condition else len(node.dtypes)):
            raise GraphImportError(f"{node.name!r} does not fit the function that it calls.")


def _copy_body(graph: Graph, call: Node) -> tuple[list[Ref], list[str]]:
    """Adds a call's body to the graph. Returns its results, and what else must run."""
    body = call.attrs["f"]
    arguments = {inner.node: outer for inner, outer in zip(body.inputs, call.inputs, strict=True)}
    scope = _UNNAMED_CALL.sub("", f"{call.name}/")
    copies = {name: replace(node, name=scope + name) for name, node in body.nodes.items()}
    for name, outer in arguments.items():
        copies[name] = identity_node(copies[name].name, outer, body.dtype(Ref(name)))
    names = {name: graph.add(copy).node for name, copy in copies.items()}
    for name, node in body.nodes.items():
        graph.addresses[names[name]] = body.in_file(Ref(name))
        if name not in arguments:
            copies[name].inputs = [Ref(names[ref.node], ref.port) for ref in node.inputs]
        waits_for = [] if node.inputs else call.controls
        copies[name].controls = [*(names[control] for control in node.controls), *waits_for]
    results = [Ref(names[ref.node], ref.port) for ref in body.outputs]
    return results, [*call.controls, *([names[body.effects]] if body.effects else [])]


def _forward(graph: Graph, node: Node, values: list[Ref], controls: list[str]) -> dict[Ref, Ref]:
    """Replaces a node by an Identity for each output. The first keeps the name."""
    identities = [
        identity_node(f"{node.name}_{port}" if port else node.name, value, dtype, controls)
        for port, (value, dtype) in enumerate(zip(values, node.dtypes, strict=True))
    ]
    for port, identity in enumerate(identities):
        identity.shapes = node.shapes[port : port + 1]
    graph.nodes[node.name] = identities[0] if values else Node(node.name, "NoOp", controls=controls)
    moved = {Ref(node.name, port): graph.add(identities[port]) for port in range(1, len(values))}
    graph.addresses |= {new.node: graph.in_file(old) for old, new in moved.items()}
    return moved


def _lower(graph: Graph, node: Node) -> None:
    flag = node.inputs[0]
    switches = [_switch(graph, node.name, ref, flag) for ref in node.inputs]
    sides = []
    for port, branch in enumerate(["else_branch", "then_branch"]):
        taken, *given = (Ref(switch, port) for switch in switches)
        pivot = graph.add(identity_node(f"{node.name}/pivot", taken, "bool"))
        attrs, controls = {"f": node.attrs[branch]}, [*node.controls, pivot.node]
        call = Node(f"{node.name}/{branch}", CALL_OPS[0], given, attrs, node.dtypes, controls)
        name = graph.add(call).node
        # A last, extra result carries the branch's effects, even if it has no other.
        done = graph.add(identity_node(f"{name}/done", pivot, "bool", [name]))
        sides.append([*(Ref(name, index) for index in range(len(node.dtypes))), done])
    merges = [
        graph.add(Node(f"{node.name}/Merge", "Merge", refs, {"T": dtype, "N": 2}, [dtype, "int32"]))
        for dtype, *refs in zip([*node.dtypes, "bool"], *sides, strict=True)
    ]
    node.op, node.attrs, node.inputs, node.controls = (
        "IdentityN",
        {},
        merges[:-1],
        [merges[-1].node],
    )


def _switch(graph: Graph, scope: str, ref: Ref, flag: Ref) -> str:
    dtype = graph.dtype(ref)
    return graph.add(Node(f"{scope}/Switch", "Switch", [ref, flag], {"T": dtype}, [dtype] * 2)).node
