"""Says in today's ops what TensorFlow wrote up to 1.1. Every node keeps its name."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, const_node

_LAST_VAGUE_PRODUCER = 21  # TensorFlow 1.1
_ARRAY_OPS = {
    f"TensorArray{action}{version}": f"TensorArray{action}V3"
    for action in ("", "Close", "Concat", "Gather", "Read", "Scatter", "Size", "Split", "Write")
    for version in ("", "V2")
}
_CARRIERS = ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")


def upgrade(graph: Graph, producer: int) -> None:
    """Rewrites a graph as it was read. `producer` is the version that the file records."""
    if producer <= _LAST_VAGUE_PRODUCER:
        _reopen_placeholders(graph)
    arrays = [node for node in graph.nodes.values() if node.op in ("TensorArray", "TensorArrayV2")]
    for node in list(graph.nodes.values()):
        node.op = _ARRAY_OPS.get(node.op, node.op)
        if rewrite := _REWRITES.get(node.op):
            rewrite(graph, node)
    consumers = graph.consumers() if arrays else {}
    for array in arrays:
        array.dtypes, array.shapes = ["resource", "float32"], []
        _start_flow(graph, array, _retype_handle(array, consumers))


def _reopen_placeholders(graph: Graph) -> None:
    """A shape with any unknown size used to be written as that of a scalar.

    Freezing resets the producer to 0, so a far later graph can look as old. One placeholder with
    an unknown size shows that it is not.
    """
    placeholders = [node for node in graph.nodes.values() if node.op == "Placeholder"]
    if any(None in (node.attrs["shape"] or ()) for node in placeholders):
        return
    for node in placeholders:
        if node.attrs["shape"] == ():
            node.attrs["shape"] = node.shapes[0] if node.shapes else None
            graph.maybe_scalars += [] if node.shapes else [node.name]


def _retype_handle(array: Node, consumers: dict[str, list[Node]]) -> list[Node]:
    """Makes a resource of what was a pair of strings, and returns the ops that use the array."""
    users, carriers, pending = [], {array.name}, [array.name]
    while pending:
        for node in consumers.get(pending.pop(), ()):
            if node.op not in _CARRIERS:
                users.append(node)
            elif node.name not in carriers and node.attrs["T"] == "string":
                node.attrs["T"], node.shapes = "resource", []
                node.dtypes = ["resource" if dtype == "string" else dtype for dtype in node.dtypes]
                carriers.add(node.name)
                pending.append(node.name)
    return [node for node in users if node.op in _ARRAY_OPS.values()]


def _start_flow(graph: Graph, array: Node, users: list[Node]) -> None:
    """The flow that orders an array's ops began at a constant. Today the array itself gives it."""
    pending, seen = [node for node in users if len(node.inputs) > 1], set()
    while pending:
        node = pending.pop()
        if node.name in seen:
            continue
        seen.add(node.name)
        ports = (
            range(len(node.inputs)) if node.op == "Merge" else [0 if node.op in _CARRIERS else -1]
        )
        for port in ports:
            source = graph.nodes[node.inputs[port].node]
            if source.op == "Const":
                node.inputs[port] = Ref(array.name, 1)
            elif source.op in _CARRIERS:
                pending.append(source)


def _pack(graph: Graph, node: Node) -> None:
    handle, flow = node.inputs
    size = _add(graph, node, "TensorArraySizeV3", [handle, flow])
    node.op, node.inputs = "TensorArrayGatherV3", [handle, _range(graph, node, size), flow]


def _unpack(graph: Graph, node: Node) -> None:
    handle, value, flow = node.inputs
    shape = _add(graph, node, "Shape", [value], T=node.attrs["T"], out_type="int32")
    types = dict.fromkeys(["Tparams", "Tindices"], "int32")
    size = _add(graph, node, "Gather", [shape, _integers(graph, node, 0)], **types)
    node.op, node.inputs = "TensorArrayScatterV3", [handle, _range(graph, node, size), value, flow]


def _reverse(graph: Graph, node: Node) -> None:
    """It had a flag for each axis."""
    flags = graph.producer(node.inputs[1], ("Identity", "Enter"))
    if flags.op == "Const":
        node.inputs[1] = _integers(graph, node, np.flatnonzero(flags.attrs["value"]))
        node.op, node.attrs["Tidx"] = "ReverseV2", "int32"


def _top_k(graph: Graph, node: Node) -> None:
    node.inputs.append(_integers(graph, node, node.attrs.pop("k")))
    node.op = "TopKV2"
    node.attrs |= dict.fromkeys(["Tk", "index_type"], "int32")


def _square_blocks(graph: Graph, node: Node) -> None:
    """The two ends of a dilated convolution had one block size for both axes."""
    node.inputs.insert(1, _integers(graph, node, [node.attrs.pop("block_size")] * 2))
    if node.op == "BatchToSpace":
        node.attrs["Tcrops"] = node.attrs.pop("Tidx")
    node.op, node.attrs["Tblock_shape"] = f"{node.op}ND", "int32"


_REWRITES: dict[str, Callable[[Graph, Node], None]] = {
    "TensorArrayPack": _pack,
    "TensorArrayUnpack": _unpack,
    "Reverse": _reverse,
    "TopK": _top_k,
    "SpaceToBatch": _square_blocks,
    "BatchToSpace": _square_blocks,
}


def _add(graph: Graph, owner: Node, op: str, inputs: list[Ref], **attrs: str) -> Ref:
    return graph.add(Node(f"{owner.name}/{op}", op, inputs, attrs, ["int32"], list(owner.controls)))


def _range(graph: Graph, owner: Node, size: Ref) -> Ref:
    start, step = _integers(graph, owner, 0), _integers(graph, owner, 1)
    return _add(graph, owner, "Range", [start, size, step], Tidx="int32")


def _integers(graph: Graph, owner: Node, value: ArrayLike) -> Ref:
    node = const_node(f"{owner.name}/Const", np.asarray(value).astype("int32"))
    node.controls = [owner.inputs[0].node]  # which puts it into the same loop
    return graph.add(node)
