"""The file's own nodes, with the ledger's edits made. No pass of the import is used here."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from keras_seqlayers.convert.graph.contexts import outermost
from keras_seqlayers.convert.graph.ledger import (
    Carry,
    Draw,
    Edit,
    Give,
    Ledger,
    Normalise,
    Restore,
    Scale,
    Skip,
    Substitute,
    Widen,
)
from keras_seqlayers.convert.graph.nodes import (
    Graph,
    Node,
    Ref,
    const_node,
    identity_node,
    placeholder_node,
)
from keras_seqlayers.convert.graph.tensors import numpy_dtype
from keras_seqlayers.convert.graph.tracing import CALL_OPS, CARRIERS, CHECKS, VARIABLE_OPS
from keras_seqlayers.convert.verify.cudnn import stand_in

_UNSET_PORTS = (0, 2, 3, 4, 5)  # of a BlockLSTM, past `seq_len_max`
_HANDLE_READS = {  # and the op that does the same with a value
    "ReadVariableOp": "Identity",
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
}


class FileGraph:
    """Each node is named by its address. Variables belong to the one session that runs them.

    Attributes:
        graph: Its inputs are the placeholders to feed.
        variables: For each variable that TensorFlow holds, the nodes that set and read it.
        values: What to set a variable to, unless it is one of the model's inputs.
        writes: The only writes that may run: those that carry the model's state.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._moved: dict[Ref, Ref] = {}
        self.graph = self._flattened(ledger.file)
        self._scopes = {name: scope for scope in self.graph.scopes() for name in scope.nodes}
        self._outermost = outermost(self.graph)
        self.writes: list[Ref] = []
        self.values = dict(ledger.variables)
        for edit in ledger.edits:
            self._make(edit)
        self.graph.inputs = [
            self._input(ref) for ref in ledger.inputs if not self._is_variable(ref)
        ]
        self.variables: dict[Ref, tuple[Ref, Ref, Ref]] = {}
        for ref in dict.fromkeys([*self.values, *filter(self._is_variable, ledger.inputs)]):
            self._hold(ref, is_input=ref in ledger.inputs)
        for node in list(self.graph.nodes.values()):
            if node.op in ("BlockLSTM", "BlockLSTMV2"):
                self._zero_unset_gates(node)
        moved = {ref: self.find(ref) for ref in self._moved}
        for scope in self.graph.scopes():
            scope.rewire(moved)
            _read_frozen_handles(scope)
        # Last, since it has to see where the parameters come from once all else is in place.
        for edit in ledger.edits:
            if isinstance(edit, Substitute):
                scope = self._scopes[edit.tensor.node]
                results = stand_in(scope, scope.nodes[edit.tensor.node])
                self._moved |= {old: new for old, new in results.items() if old not in moved}
                scope.rewire(results)

    def find(self, address: Ref) -> Ref:
        """The tensor that stands for one of the file's, once the edits are made."""
        while address in self._moved:
            address = self._moved[address]
        return address

    def _flattened(self, scope: Graph) -> Graph:
        """A scope with each call replaced by its body, so that any tensor can be fed or fetched."""
        inputs, outputs = (list(map(scope.in_file, refs)) for refs in (scope.inputs, scope.outputs))
        flat = Graph({}, inputs, outputs)
        flat.effects = scope.effects and scope.path + scope.effects
        self._add_nodes(flat, scope, [])
        return flat

    def _add_nodes(self, flat: Graph, scope: Graph, waits_for: list[str]) -> None:
        for node in scope.nodes.values():
            name, inputs = scope.path + node.name, list(map(scope.in_file, node.inputs))
            controls = [scope.path + control for control in node.controls]
            controls += [] if inputs else waits_for
            if node.op in CALL_OPS:
                body = node.attrs["f"]
                # The first argument puts the body's constants in the caller's loop or branch.
                first = [body.in_file(argument).node for argument in body.inputs[:1]]
                self._add_nodes(flat, body, controls + first)
                for argument, ref in zip(body.inputs, inputs, strict=True):
                    inner = body.path + argument.node
                    flat.nodes[inner] = identity_node(inner, ref, body.dtype(argument), controls)
                inputs = list(map(body.in_file, body.outputs))
                controls = [*controls, *([body.path + body.effects] if body.effects else [])]
            if node.op in (*CALL_OPS, "IdentityN", *CHECKS):
                whole = flat.nodes[name] = Node(name, "NoOp", controls=list(controls))
                for port, (ref, dtype) in enumerate(zip(inputs, node.dtypes, strict=False)):
                    output = flat.add(identity_node(f"{name}:{port}", ref, dtype, controls))
                    self._moved[Ref(name, port)] = output
                    whole.controls.append(output.node)
                continue
            attrs = {
                key: self._flattened(value) if isinstance(value, Graph) else value
                for key, value in node.attrs.items()
            }
            flat.nodes[name] = replace(
                node, name=name, inputs=inputs, controls=controls, attrs=attrs
            )

    def _make(self, edit: Edit) -> None:
        scope = self._scopes[edit[0].node]
        node = scope.nodes[edit[0].node]

        def constant(value: np.ndarray, after: Iterable[str] = (node.name,)) -> Ref:
            # The control edge puts a constant in the loop or the branch of what it stands for.
            return scope.add(replace(const_node(f"{node.name}:value", value), controls=list(after)))

        match edit:
            case Give(tensor, value) if node.op in VARIABLE_OPS:
                self.values[tensor] = value
            case Give(tensor, value):
                is_outside = scope is self.graph and node.name in self._outermost
                self._moved[tensor] = constant(value, node.controls if is_outside else [node.name])
            case Draw(tensor, number):
                dtype, shape = node.dtypes[0], node.inputs[0]
                inputs = [shape, constant(np.array(number, numpy_dtype(dtype)))]
                attrs = {"T": dtype, "index_type": scope.dtype(shape)}
                self._moved[tensor] = scope.add(Node(node.name, "Fill", inputs, attrs, [dtype]))
            case Scale(tensor, factor):
                dtype, whole = node.dtypes[0], scope.add(replace(node))
                inputs = [whole, constant(np.array(factor, numpy_dtype(dtype)))]
                self._moved[tensor] = scope.add(
                    Node(node.name, "Mul", inputs, {"T": dtype}, [dtype])
                )
            case Normalise(_, mean, variance):
                before = scope.add(replace(node, inputs=list(node.inputs))).node
                node.inputs[3:] = [constant(value, [before]) for value in (mean, variance)]
                node.attrs["is_training"] = False
            case Skip():
                variable = node.inputs[0]
                scope.nodes[node.name] = identity_node(
                    node.name, variable, scope.dtype(variable), node.controls
                )
            case Widen(_, decoder):
                scores, dtype = scope.nodes[decoder.node].inputs[0], node.attrs["Tindices"]
                attrs = {"T": scope.dtype(scores), "out_type": dtype}
                sizes = scope.add(Node(node.name, "Shape", [scores], attrs, [dtype]))
                inputs = [sizes, constant(np.array([1, 0], "int32"), [sizes.node])]
                attrs = {"Tparams": dtype, "Tindices": "int32"}
                node.inputs[1] = scope.add(Node(node.name, "Gather", inputs, attrs, [dtype]))
            case Restore(_, tensor):
                scope.nodes[node.name] = identity_node(node.name, tensor, scope.dtype(tensor))
            case Carry(_, writes, _):
                self.writes += writes
                for write in (self._scopes[ref.node].nodes[ref.node] for ref in writes):
                    if write.dtypes:  # reading lost which carriers hand on a reference
                        write.inputs[0] = self.graph.origin(write.inputs[0], CARRIERS)

    def _is_variable(self, ref: Ref) -> bool:
        return self.graph.nodes[ref.node].op in VARIABLE_OPS

    def _input(self, ref: Ref) -> Ref:
        dtype = self.graph.dtype(self.find(ref))
        fed = self._moved[ref] = self.graph.add(placeholder_node(f"{ref}:fed", dtype, None))
        return fed

    def _hold(self, ref: Ref, is_input: bool) -> None:
        """Makes a variable a constant or, if it is a handle or may change, a private one."""
        graph, name = self.graph, ref.node
        dtype, is_handle = graph.nodes[name].attrs["dtype"], graph.dtype(ref) == "resource"
        if not (is_handle or is_input):
            graph.nodes[name] = const_node(name, self.values[ref])
            return
        fed = graph.add(placeholder_node(f"{name}:fed", dtype, None))
        attrs = {"dtype": dtype, "T": dtype, "shape": None, "validate_shape": False}
        ops = ["VariableV2", "Assign", "Identity"]
        if is_handle:
            ops = ["VarHandleOp", "AssignVariableOp", "ReadVariableOp"]
        private = attrs | {"shared_name": f"variable_{len(self.variables)}"}
        graph.nodes[name] = Node(name, ops[0], [], private, graph.nodes[name].dtypes)
        write = Node(f"{name}:set", ops[1], [ref, fed], attrs, [] if is_handle else [dtype])
        read = Node(f"{name}:read", ops[2], [ref], attrs, [dtype])
        self.variables[ref] = fed, graph.add(write), graph.add(read)

    def _zero_unset_gates(self, lstm: Node) -> None:
        """The op leaves its gates uninitialised past `seq_len_max`. Imported models give zeros."""

        def add(op: str, inputs: list[Ref], dtype: str, **attrs: str) -> Ref:
            return self.graph.add(Node(f"{lstm.name}:{op}", op, inputs, attrs, [dtype]))

        raw, dtype = self.graph.add(replace(lstm)).node, lstm.dtypes[0]
        axis = replace(const_node(f"{raw}:axis", np.array(0, "int32")), controls=[raw])
        zeros = add("ZerosLike", [Ref(raw, 6)], dtype, T=dtype)
        whole = add("Cast", [zeros], "int64", SrcT=dtype, DstT="int64")
        ones = add("OnesLike", [whole], "int64", T="int64")
        steps = add("Cumsum", [ones, self.graph.add(axis)], "int64", T="int64")
        is_set = add("LessEqual", [steps, lstm.inputs[0]], "bool", T="int64")
        for port in _UNSET_PORTS:
            cleared = add("Select", [is_set, Ref(raw, port), zeros], dtype, T=dtype)
            self._moved.setdefault(Ref(lstm.name, port), cleared)


def _read_frozen_handles(scope: Graph) -> None:
    """Some freezing tools swap a variable for its value, and leave the op that read it."""
    for node in list(scope.nodes.values()):
        if node.op not in _HANDLE_READS or (dtype := scope.dtype(node.inputs[0])) == "resource":
            continue
        node.op = _HANDLE_READS[node.op]
        node.attrs |= {"T": dtype, "Tparams": dtype, "Taxis": "int32"}  # each op takes its own
        if node.op == "GatherV2":
            axis = const_node(f"{node.name}:axis", np.array(node.attrs["batch_dims"], "int32"))
            # An Identity, since a control edge from a Switch would not say which branch is meant.
            pivot = identity_node(f"{node.name}:pivot", node.inputs[1], node.attrs["Tindices"])
            node.inputs.append(scope.add(replace(axis, controls=[scope.add(pivot).node])))
