"""`Graph` to GraphDef, for asking TensorFlow about shapes and values."""

import re
from collections.abc import Set
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, placeholder_node
from keras_seqlayers.convert.graph.op_defs import argument_dtypes, op_def

_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b", "type": "type"}
_LARGEST_EMBEDDED = 4096  # values; a larger constant is fed, so that it is not copied many times


class Encoded:
    """A graph in TensorFlow's terms. Ops outside `allowed` are refused."""

    def __init__(self, graph: Graph, allowed: Set[str]) -> None:
        self.allowed = allowed
        self.graph_def = GraphDef()
        self.graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
        self.feeds: dict[str, np.ndarray] = {}
        self._originals: dict[str, str] = {}
        self._names = self._plain_names(graph)
        for node in graph.nodes.values():
            if _is_fed(node):
                value = self.feeds[self.tensor(Ref(node.name))] = node.attrs["value"]
                node = placeholder_node(node.name, node.dtypes[0], value.shape)
            inputs = [self.tensor(ref) for ref in node.inputs]
            self._node(node, inputs, self._names, self.graph_def.node.add())

    def tensor(self, ref: Ref) -> str:
        return f"{self._names[ref.node]}:{ref.port}"

    def node(self, ref: Ref) -> str:
        return self._names[ref.node]

    def load(self) -> Any:
        """A `tf.Graph` of its own."""
        with tf.Graph().as_default() as loaded:
            tf.graph_util.import_graph_def(self.graph_def, name="")
        return loaded

    def explain(self, error: Exception) -> str:
        """TensorFlow's complaint in one line, with the nodes under their own names."""
        # A session's own error wraps the op's in a Python stack trace.
        cause = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
        text = " ".join(getattr(cause, "message", str(cause)).split())
        text = re.sub(r"\[\[\{*node (\w+)\}*\]\]", r"(in \1)", text)
        names = self._originals
        return re.sub(r"\bn\d+\b", lambda found: names.get(found[0], found[0]), text)[:400]

    def _plain_names(self, graph: Graph) -> dict[str, str]:
        """Names that TensorFlow accepts, whatever the file and the passes called the nodes."""
        names = {name: f"n{index}" for index, name in enumerate(graph.nodes, len(self._originals))}
        self._originals |= {plain: name for name, plain in names.items()}
        return names

    def _node(self, node: Node, inputs: list[str], names: dict[str, str], proto: Any) -> None:
        if node.op not in self.allowed:
            raise GraphImportError(
                f"{node.name!r} is a {node.op}, which is not among the ops known to be safe to run."
            )
        proto.name, proto.op = names[node.name], node.op
        proto.input.extend([*inputs, *(f"^{names[name]}" for name in node.controls)])
        for declared in op_def(node.op).attr:
            if declared.name in node.attrs:
                self._attr(declared.type, node.attrs[declared.name], proto.attr[declared.name])

    def _attr(self, kind: str, value: Any, proto: Any) -> None:
        if kind.startswith("list("):
            kind = kind.removeprefix("list(").removesuffix(")")
            proto.list.SetInParent()
            getattr(proto.list, _FIELDS.get(kind, kind)).extend(_item(kind, v) for v in value)
        elif kind == "func":
            proto.func.name = self._function(value)
        elif kind in _FIELDS:
            setattr(proto, _FIELDS[kind], _item(kind, value))
        else:
            getattr(proto, kind).CopyFrom(_item(kind, value))

    def _function(self, graph: Graph) -> str:
        function, names = self.graph_def.library.function.add(), self._plain_names(graph)
        function.signature.name = f"function_{len(self.graph_def.library.function)}"
        arguments = {ref.node for ref in graph.inputs}

        def tensor(ref: Ref) -> str:
            if ref.node in arguments:
                return names[ref.node]
            node = graph.nodes[ref.node]
            outputs = argument_dtypes(op_def(node.op).output_arg, node.attrs)
            ports = [f"{name}:{i}" for name, dtypes in outputs.items() for i in range(len(dtypes))]
            return f"{names[ref.node]}:{ports[ref.port]}"

        for node in graph.in_order():
            if node.name not in arguments:
                self._node(node, list(map(tensor, node.inputs)), names, function.node_def.add())
        for ref in graph.inputs:
            function.signature.input_arg.add(name=tensor(ref), type=_item("type", graph.dtype(ref)))
        for index, ref in enumerate(graph.outputs):
            name = f"output_{index}"
            function.signature.output_arg.add(name=name, type=_item("type", graph.dtype(ref)))
            function.ret[name] = tensor(ref)
        if graph.effects:
            function.signature.control_output.append("effects")
            function.control_ret["effects"] = names[graph.effects]
        function.signature.is_stateful = any(op_def(n.op).is_stateful for n in graph.nodes.values())
        return function.signature.name


def _is_fed(node: Node) -> bool:
    if node.op != "Const" or node.controls:  # a fed tensor would lie outside its loop
        return False
    return np.size(node.attrs["value"]) > _LARGEST_EMBEDDED or node.dtypes[0].startswith("q")


def _item(kind: str, value: Any) -> Any:
    match kind:
        case "string":
            return value.encode()
        case "type":
            return tf.as_dtype(value).as_datatype_enum
        case "shape":
            return tf.TensorShape(value).as_proto()
        case "tensor":
            return tf.make_tensor_proto(value, tf.string if value.dtype == object else None)
    return value
