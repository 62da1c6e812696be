"""Restores the weights that `transform_graph`'s `quantize_weights` stored in eight bits."""

import numpy as np
import tensorflow as tf

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import Graph, Node, const_node
from keras_seqlayers.convert.graph.tensors import evaluate


def dequantise_weights(graph: Graph) -> None:
    for name, node in graph.nodes.items():
        if node.op != "Dequantize" or node.attrs["axis"] != -1:
            continue
        operands = [graph.producer(ref) for ref in node.inputs]
        values = [operand.attrs["value"] for operand in operands if operand.op == "Const"]
        # One repeated value may declare any size, and is left to the limits.
        if len(values) == 3 and all(v is not None and v.flags.c_contiguous for v in values):
            graph.nodes[name] = const_node(name, _dequantised(node, *values))


def _dequantised(node: Node, levels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    options = {key: node.attrs[key] for key in ("mode", "narrow_range", "dtype")}
    try:
        return evaluate(
            lambda: tf.raw_ops.Dequantize(
                input=tf.bitcast(levels, node.attrs["T"]), min_range=low, max_range=high, **options
            )
        )
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise GraphImportError(f"{node.name!r} cannot be dequantised: {error}") from None
