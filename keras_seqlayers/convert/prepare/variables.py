"""Variables become constants or, if running the model changes them, inputs and outputs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.ledger import Carry, Ledger
from keras_seqlayers.convert.graph.nodes import (
    Graph,
    Node,
    Ref,
    const_node,
    identity_node,
    placeholder_node,
)
from keras_seqlayers.convert.graph.op_defs import op_def
from keras_seqlayers.convert.graph.tracing import (
    CARRIERS,
    IF_OPS,
    RECURRENT_OPS,
    VARIABLE_OPS,
    WHILE_OPS,
    arguments,
    downstream,
)
from keras_seqlayers.convert.readers.variables import StoredVariables

_READ_OPS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_HARMLESS_OPS = (
    *(*_READ_OPS, *CARRIERS, *WHILE_OPS, *IF_OPS, "Merge", "Exit", "NextIteration"),
    *("VarIsInitializedOp", "IsVariableInitialized", "DisableCopyOnRead"),
)
# The op that gives a variable's new value from its old one and the operand.
_ASSIGNMENTS = {
    **dict.fromkeys(["Assign", "AssignVariableOp"], "Identity"),
    **dict.fromkeys(["AssignAdd", "AssignAddVariableOp"], "AddV2"),
    **dict.fromkeys(["AssignSub", "AssignSubVariableOp"], "Sub"),
}
_ALIASES = (*CARRIERS, "Assign", "AssignAdd", "AssignSub")


def mark_frozen_variables(graph: Graph) -> None:
    """Freezing leaves a trace: the op that read the variable, as an Identity of the same name."""
    for node in graph.nodes.values():
        if node.op == "Identity" and (const := graph.nodes[node.inputs[0].node]).op == "Const":
            role = node.name.rpartition("/")[2]
            if node.name == f"{const.name}/read" or role.startswith("ReadVariableOp"):
                const.trainable = "float" in const.dtypes[0]


def freeze_unwritten(graph: Graph, stored: StoredVariables) -> None:
    """Gives their values to the variables that the outputs read and that cannot be state."""
    live = graph.upstream(graph.outputs, controls=True)
    changing = _writes(graph, live).keys() | _side_updates(graph, stored).keys()
    read = graph.upstream(graph.outputs)
    _freeze(graph, stored, [node for node in read if node.name not in changing])


def frozen_scalars(graph: Graph) -> list[Ref]:
    """The variables that hold one number, as a keep probability may."""
    nodes = (node for node in graph.nodes.values() if node.trainable is not None)
    return [Ref(node.name) for node in nodes if np.ndim(node.attrs["value"]) == 0]


def expose_state(graph: Graph, stored: StoredVariables, ledger: Ledger) -> None:
    """Makes each variable that a run reads and changes an input, and its new value an output."""
    writes = _side_updates(graph, stored) | _writes(
        graph, graph.upstream(graph.outputs, controls=True)
    )
    every_write = [Ref(write.name) for found in writes.values() for write in found]
    state: dict[str, Ref] = {}
    while pending := [
        node
        for node in graph.upstream([*graph.outputs, *state.values()])
        if node.name in writes and node.name not in state
    ]:
        for variable in pending:
            # A gradient may read the variable too, but it never runs.
            live = graph.upstream([*graph.outputs, *every_write], controls=True)
            state[variable.name] = _thread(graph, variable, writes[variable.name], live)
    read = graph.upstream([*graph.outputs, *state.values()])
    given = {graph.origin(ref) for ref in graph.outputs}
    for name in [name for name in graph.nodes if name in state]:
        attrs = graph.nodes[name].attrs
        graph.nodes[name] = placeholder_node(name, attrs["dtype"], attrs["shape"])
        graph.inputs.append(Ref(name))
        if is_new := (value := graph.origin(state[name])) not in given:
            graph.outputs.append(value)
        addresses = tuple(graph.in_file(Ref(write.name)) for write in writes[name])
        ledger.note(
            "state",
            "Takes this variable as an input, and gives its new value as an output",
            [name],
            Carry(graph.in_file(Ref(name)), addresses, is_new),
        )
    _freeze(graph, stored, read)


def _freeze(graph: Graph, stored: StoredVariables, nodes: list[Node]) -> None:
    for node in nodes:
        if graph.nodes[node.name].op in VARIABLE_OPS:
            graph.nodes[node.name] = stored.as_const(node)
    _handles_to_values(graph)


def _writes(graph: Graph, nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """By variable, those of `nodes` that may change it, in their bodies or themselves."""
    variables = {Ref(name): name for name, node in graph.nodes.items() if node.op in VARIABLE_OPS}
    found = defaultdict(list)
    for node in nodes if variables else ():
        for name in dict.fromkeys(_written_by(graph, node, variables)):
            found[name].append(node)
    return found


def _written_by(graph: Graph, node: Node, variables: Mapping[Ref, str]) -> Iterator[str]:
    for function, outer in arguments(node):
        sources = {inner: graph.origin(ref, _ALIASES) for inner, ref in outer.items()}
        within = {inner: variables[ref] for inner, ref in sources.items() if ref in variables}
        for inner_node in function.nodes.values() if within else ():
            yield from _written_by(function, inner_node, within)
    if node.op in _HARMLESS_OPS:
        return
    declared = op_def(node.op).input_arg if op_def(node.op) else ()
    by_reference = {index for index, argument in enumerate(declared) if argument.is_ref}
    for index, ref in enumerate(node.inputs):
        is_variable = index in by_reference or graph.dtype(ref) == "resource"
        if is_variable and (source := graph.origin(ref, _ALIASES)) in variables:
            yield variables[source]


def _side_updates(graph: Graph, stored: StoredVariables) -> dict[str, list[Node]]:
    """State that a separate op updates, with a value that left the variable for a recurrence."""
    assignments = [n for n in graph.nodes.values() if _ASSIGNMENTS.get(n.op) == "Identity"]
    consumers = graph.consumers()
    recurrent = downstream(
        consumers, (n.name for n in graph.nodes.values() if n.op in RECURRENT_OPS)
    )
    found = {}
    for name, writes in _writes(graph, (n for n in assignments if n.name in recurrent)).items():
        if len(writes) == 1 and not stored.is_trainable(graph.nodes[name]):
            after = downstream(consumers, [name])
            if any(
                n.op in RECURRENT_OPS and n.name in after
                for n in graph.upstream(writes[0].inputs[1:])
            ):
                found[name] = writes
    return found


def _thread(graph: Graph, variable: Node, writes: list[Node], live: list[Node]) -> Ref:
    """Passes values from each write to the `live` reads that follow it. Returns the last value."""
    followers = graph.consumers()
    for node in graph.nodes.values():
        for name in node.controls:
            followers[name].append(node)
    handle, dtype = Ref(variable.name), variable.attrs["dtype"]
    uses = [
        (node, index, ref)
        for node in live
        for index, ref in enumerate(node.inputs)
        if graph.origin(ref, CARRIERS) == handle and (index or node.op not in _ASSIGNMENTS)
    ]
    value, later = handle, None
    for write in writes:
        is_plain = (
            write.op in _ASSIGNMENTS
            and graph.origin(write.inputs[0], _ALIASES[:1] + _ALIASES[3:]) == handle
        )
        if not is_plain or (later is not None and write.name not in later):
            raise _unclear(variable, write, "changes it other than by one assignment after another")
        later = downstream(followers, [write.name])
        operands = (
            write.inputs[1:] if _ASSIGNMENTS[write.op] == "Identity" else [value, write.inputs[1]]
        )
        new = Node(f"{write.name}/value", _ASSIGNMENTS[write.op], operands, {"T": dtype}, [dtype])
        value = graph.add(new)
        for node, index, ref in uses:
            if node.name in later and node is not write and ref.node not in later:
                is_handle = variable.op == "VarHandleOp" and graph.origin(ref) == handle
                if ref != handle and not is_handle:
                    raise _unclear(variable, node, "may see its old value or its new one")
                node.inputs[index] = value
        graph.nodes[write.name] = identity_node(write.name, value, dtype, write.controls)
    return value


def _unclear(variable: Node, node: Node, problem: str) -> GraphImportError:
    return GraphImportError(
        f"Variable {variable.name!r} holds state, and {node.name!r} ({node.op}) {problem}. "
        "Name the tensor that reads it in `inputs` to feed the state yourself. If only training "
        "needs it, as a moving average or a counter, save a graph built for inference."
    )


def _handles_to_values(graph: Graph) -> None:
    """Wherever a value now flows in place of a handle, makes the ops and dtypes say so."""
    for node in graph.in_order():
        given = [graph.dtype(ref) for ref in node.inputs]
        if not given or node.op in _ASSIGNMENTS:
            continue
        if node.op in _READ_OPS and given[0] != "resource":
            _read_value(graph, node, given[0])
        elif (
            node.op in (*CARRIERS, "Merge", "Exit", "NextIteration")
            and node.dtypes[0] == "resource"
        ):
            node.attrs["T"] = given[0]
            node.dtypes = [given[0] if dtype == "resource" else dtype for dtype in node.dtypes]
            node.shapes = []
        elif node.op in WHILE_OPS + IF_OPS:
            passed = given if node.op in WHILE_OPS else given[1:]
            for function in node.functions():
                for ref, dtype in zip(function.inputs, passed, strict=True):
                    if function.dtype(ref) != dtype:
                        function.nodes[ref.node] = placeholder_node(ref.node, dtype, None)
                _handles_to_values(function)
            if node.op in IF_OPS:
                node.attrs["Tin"] = passed
            elif node.dtypes != passed:
                shapes = zip(node.attrs["output_shapes"], node.dtypes, passed, strict=False)
                node.attrs["output_shapes"] = [s if old == new else None for s, old, new in shapes]
                node.attrs["T"], node.dtypes, node.shapes = passed, list(passed), []


def _read_value(graph: Graph, node: Node, dtype: str) -> None:
    attrs = node.attrs
    if node.op == "ReadVariableOp":
        node.op, node.attrs = "Identity", {"T": dtype}
    elif node.op == "VariableShape":
        node.op, node.attrs = "Shape", {"T": dtype, "out_type": attrs["out_type"]}
    else:
        node.attrs = {"Tparams": dtype, "Tindices": attrs["Tindices"]}
        node.op = "GatherV2" if node.op == "ResourceGather" else "GatherNd"
        if node.op == "GatherV2":
            axis = const_node(f"{node.name}/axis", np.array(attrs["batch_dims"], "int32"))
            # A constant must be tied to the loop that it is used in.
            axis.controls = [*node.controls, *(ref.node for ref in node.inputs)]
            node.inputs.append(graph.add(axis))
            node.attrs |= {"Taxis": "int32", "batch_dims": attrs["batch_dims"]}
