"""The static shapes of tensors, as the file records them or as TensorFlow infers them."""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from keras_seqlayers.convert.graph.encode import Encoded
from keras_seqlayers.convert.graph.nodes import (
    Graph,
    Node,
    Ref,
    Shape,
    identity_node,
    placeholder_node,
)
from keras_seqlayers.convert.graph.pure_ops import PURE_OPS, SHAPE_ONLY_OPS
from keras_seqlayers.convert.graph.tracing import CUDNN_OPS

_ALLOWED = PURE_OPS | SHAPE_ONLY_OPS | set(CUDNN_OPS)
_DECLARING_OPS = ("Placeholder", "PlaceholderWithDefault", "Variable", "VariableV2", "VarHandleOp")


def recorded_shape(graph: Graph, ref: Ref) -> Shape:
    """What a node says about its own output."""
    node = graph.nodes[ref.node]
    shape = node.shapes[ref.port] if node.shapes and node.op != "VarHandleOp" else None
    if shape is not None:
        return shape
    if node.op.startswith("QueueDequeue") and node.inputs:
        shape = _listed_shape(graph.producer(node.inputs[0]), "shapes", ref.port)
        is_batch = "Many" in node.op or "UpTo" in node.op
        return (None, *shape) if is_batch and shape is not None else shape
    if node.op == "ReadVariableOp":
        node = graph.producer(node.inputs[0])
    if node.op == "Const":
        return getattr(node.attrs["value"], "shape", None)
    if node.op in _DECLARING_OPS:
        return node.attrs["shape"]
    return _listed_shape(node, "output_shapes", ref.port)


def _listed_shape(node: Node, attribute: str, port: int) -> Shape:
    listed = node.attrs.get(attribute)
    shape = listed[port] if isinstance(listed, list) and port < len(listed) else None
    return shape if isinstance(shape, tuple) else None


def infer_shapes(graph: Graph, refs: Sequence[Ref]) -> list[Shape]:
    """One shape for each tensor; `None` where not even its rank can be found."""
    if not refs:
        return []
    safe, stand_ins = _safe_part(graph, refs)
    encoded = Encoded(safe, _ALLOWED)
    try:
        loaded = encoded.load()
    except (ValueError, tf.errors.OpError):
        return [recorded_shape(graph, ref) for ref in refs]
    found = [loaded.get_tensor_by_name(encoded.tensor(stand_ins.get(r, r))).shape for r in refs]
    return [
        recorded_shape(graph, ref) if shape.rank is None else tuple(shape)
        for ref, shape in zip(refs, found, strict=True)
    ]


def shapes_agree(graph: Graph) -> bool:
    """Whether TensorFlow finds no contradiction between the inputs' shapes and the ops."""
    try:
        Encoded(_safe_part(graph, graph.outputs)[0], _ALLOWED).load()
    except (ValueError, tf.errors.OpError):
        return False
    return True


def _safe_part(graph: Graph, refs: Sequence[Ref]) -> tuple[Graph, dict[Ref, Ref]]:
    """What leads to `refs`, with stand-ins for ops that shape inference might otherwise run."""
    safe, stand_ins = Graph(), {}
    upstream = graph.upstream(refs)
    safe.nodes = {node.name: _shape_twin(graph, node) for node in upstream}
    for node in upstream:
        if not _is_safe(safe.nodes[node.name]):
            for port, dtype in enumerate(node.dtypes):
                ref, dtype = Ref(node.name, port), "float32" if dtype == "unknown" else dtype
                stand_ins[ref] = safe.add(placeholder_node("x", dtype, recorded_shape(graph, ref)))
    safe.outputs = list(refs)
    safe.rewire(stand_ins)
    safe.prune()
    return safe, stand_ins


def _shape_twin(graph: Graph, node: Node) -> Node:
    """A harmless node whose outputs have the same shapes."""
    if node.op == "Exit" and node.shapes:
        return placeholder_node(node.name, node.dtypes[0], node.shapes[0])
    # TensorFlow gives up on the variables of a loop. They keep the shape that they enter with.
    if node.op == "Enter":
        return identity_node(node.name, node.inputs[0], node.dtypes[0])
    if node.op == "Merge":
        first = [ref for ref in node.inputs if graph.nodes[ref.node].op != "NextIteration"]
        return replace(node, inputs=first, attrs=node.attrs | {"N": len(first)}, controls=[])
    if node.op in ("LookupTableFind", "LookupTableFindV2"):
        attrs = {"SrcT": graph.dtype(node.inputs[1]), "DstT": node.dtypes[0]}
        return Node(node.name, "Cast", node.inputs[1:2], attrs, node.dtypes)
    if node.op in ("LookupTableSize", "LookupTableSizeV2"):
        return placeholder_node(node.name, "int64", ())
    if node.op == "ResourceGather" and graph.dtype(node.inputs[0]) == "resource":
        variable = graph.nodes[node.inputs[0].node]
        if variable.op == "VarHandleOp":
            attrs = {"Tparams": node.dtypes[0], "Tindices": node.attrs["Tindices"]}
            return Node(node.name, "Gather", node.inputs, attrs, node.dtypes)
    if node.op == "VarHandleOp":
        return placeholder_node(node.name, node.attrs["dtype"], node.attrs["shape"])
    return replace(_without_dropout(node), controls=[])


def _without_dropout(node: Node) -> Node:
    if node.op == "Dropout":
        return identity_node(node.name, node.inputs[0], node.dtypes[0], node.controls)
    functions = {
        key: replace(f, nodes={name: _without_dropout(inner) for name, inner in f.nodes.items()})
        for key, f in node.attrs.items()
        if isinstance(f, Graph)
    }
    return replace(node, attrs=node.attrs | functions) if functions else node


def _is_safe(node: Node) -> bool:
    if node.op == "Const":
        return node.attrs["value"] is not None and not node.dtypes[0].startswith("q")
    return all(n.op in _ALLOWED for n in (node, *node.inner_nodes()))
