"""TensorFlow 1's while loops, rewritten as TensorFlow 2's `While` nodes.

A loop variable runs Enter -> Merge -> Switch -> body -> NextIteration -> Merge, and leaves through
Switch -> Exit. All of a loop's Switch nodes share one LoopCond.
"""

from collections import defaultdict
from dataclasses import replace

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, identity_node, placeholder_node


def functionalize(graph: Graph) -> Graph:
    """A graph with a `While` node, named after the loop, in place of each well-formed loop."""
    graph = replace(graph, nodes=dict(graph.nodes))
    exits: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes.values():
        if condition := _condition_of(graph, node):
            exits[condition].append(node)
    while exits:
        _extract(graph, next(iter(exits)), exits)
    return graph


def _condition_of(graph: Graph, node: Node) -> str | None:
    """The LoopCond of the loop that an Exit leaves."""
    if node.op != "Exit" or node.inputs[0].port != 0:
        return None
    switch = graph.nodes[node.inputs[0].node]
    is_loops = switch.op == "Switch" and graph.nodes[switch.inputs[1].node].op == "LoopCond"
    return (
        switch.inputs[1].node if is_loops and _is_variable(graph, switch.inputs[0].node) else None
    )


def _is_variable(graph: Graph, name: str) -> bool:
    node = graph.nodes[name]
    sources = sorted(graph.nodes[ref.node].op for ref in node.inputs)
    return node.op == "Merge" and sources == ["Enter", "NextIteration"]


def _extract(graph: Graph, condition: str, exits: dict[str, list[Node]]) -> None:
    leaving = exits.pop(condition)
    merges = [graph.nodes[node.inputs[0].node].inputs[0].node for node in leaving]
    inside, variables = _collect(graph, [condition, *merges], exits)
    # Within the body a variable is the same before and after its Switch.
    switched = {
        node.name: node.inputs[0]
        for node in inside.values()
        if node.op == "Switch" and node.inputs[1].node == condition
    }
    for name, source in switched.items():
        inside[name] = Node(name, "IdentityN", [source, source], {}, inside[name].dtypes)
    arguments = [Ref(name) for name in variables]
    body = Graph(inside, arguments, [update for _, update in variables.values()])
    cond = Graph(inside, arguments, graph.nodes[condition].inputs)
    enters = [enter for enter, _ in variables.values()]
    loop = Node(
        condition.removesuffix("/LoopCond") if "/" in condition else "while",
        "While",
        [enter.inputs[0] for enter in enters],
        {"cond": cond, "body": body},
        [enter.dtypes[0] for enter in enters],
        [control for enter in enters for control in enter.controls],
    )
    graph.add(loop)
    ports = {name: port for port, name in enumerate(variables)}
    for node, merge in zip(leaving, merges, strict=True):
        graph.nodes[node.name] = identity_node(
            node.name, Ref(loop.name, ports[merge]), node.dtypes[0]
        )


def _collect(
    graph: Graph, roots: list[str], exits: dict[str, list[Node]]
) -> tuple[dict[str, Node], dict[str, tuple[Node, Ref]]]:
    """The loop's nodes, and for each of its variables the Enter node and the next value."""
    inside: dict[str, Node] = {}
    variables: dict[str, tuple[Node, Ref]] = {}
    pending = list(roots)
    while pending:
        name = pending.pop()
        if name in inside:
            continue
        if (inner := _condition_of(graph, graph.nodes[name])) in exits:
            _extract(graph, inner, exits)
        node = graph.nodes[name]
        if node.op == "Enter":
            variables[name] = node, Ref(name)
        elif _is_variable(graph, name):
            enter, back = sorted((graph.nodes[ref.node] for ref in node.inputs), key=lambda n: n.op)
            variables[name] = enter, back.inputs[0]
            pending.append(back.inputs[0].node)
        else:
            inside[name] = node
            pending += [ref.node for ref in node.inputs] + node.controls
            continue
        inside[name] = placeholder_node(name, node.dtypes[0], None)
    return inside, variables
