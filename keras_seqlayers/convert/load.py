"""From a file to a graph that only predicts."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_seqlayers.convert.graph import Graph, Ref, const_node, placeholder_node


def load_graph(
    source: Any,
    *,
    inputs: Any = None,
    outputs: Any = None,
    constants: Any = None,
    tags: Any = None,
    signature: str | None = None,
) -> Graph:
    """Reads a frozen graph and prunes it to its outputs."""
    import tensorflow as tf
    from google.protobuf import text_format

    from keras_seqlayers.convert.readers.protos import decode_graph

    proto = source
    if not isinstance(source, tf.compat.v1.GraphDef):
        proto, path = tf.compat.v1.GraphDef(), Path(source)
        if path.suffix == ".pbtxt":
            text_format.Parse(path.read_text(), proto)
        else:
            proto.ParseFromString(path.read_bytes())
    graph = decode_graph(proto)

    def find(name: str) -> Ref:
        node, _, port = name.partition(":")
        return Ref(node, int(port or 0))

    used = graph.consumers()
    sinks = [Ref(n.name) for n in graph.nodes.values() if n.dtypes and not used[n.name]]
    graph.outputs = [find(name) for name in outputs] if outputs else sinks
    for ref in map(find, inputs or []):
        if graph.nodes[ref.node].op == "Placeholder":
            graph.inputs.append(ref)
            continue
        with tf.Graph().as_default():
            (tensor,) = tf.import_graph_def(proto, return_elements=[str(ref)])
        cut = graph.add(placeholder_node(ref.node, graph.dtype(ref), tuple(tensor.shape)))
        graph.labels[cut] = str(ref)
        graph.rewire({ref: cut})
        graph.inputs.append(cut)
    for name, value in (constants or {}).items():
        ref = find(name)
        graph.nodes[ref.node] = const_node(ref.node, np.array(value, graph.dtype(ref)))
    for node in graph.nodes.values():
        if node.op == "PlaceholderWithDefault":
            node.op, node.attrs = "Identity", {"T": node.dtypes[0]}
        if node.op == "Identity" and node.name == f"{node.inputs[0].node}/read":
            graph.nodes[node.inputs[0].node].trainable = True
        node.controls = [c for c in node.controls if graph.nodes[c].op in ("Identity", "Merge")]
    graph.prune()
    if not inputs:
        graph.inputs = [Ref(n.name) for n in graph.nodes.values() if n.op == "Placeholder"]
    return graph
