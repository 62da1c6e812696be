"""What cuDNN's documentation says its LSTM computes, in ops that TensorFlow can run on a CPU.

The import's translation is not used: this goes from the parameters as cuDNN would get them.
"""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, identity_node
from keras_seqlayers.convert.graph.tracing import CANONICAL_OPS, CARRIERS
from keras_seqlayers.convert.readers.protos import decode_graph


def stand_in(scope: Graph, node: Node) -> dict[Ref, Ref]:
    """Adds nodes that compute a cuDNN op's three results, and says which are which."""
    x, h, c, params, *lengths = node.inputs
    maker = scope.producer(params, (*CARRIERS, "ReadVariableOp"))
    parts = maker.inputs[3:] if maker.op in CANONICAL_OPS else [params]
    given = [x, h, c, *lengths, *parts]
    with tf.Graph().as_default() as written:
        fed = [tf.compat.v1.placeholder(scope.dtype(ref)) for ref in given]
        count = 3 + len(lengths)
        results = _stack(node.attrs, fed[count:], *fed[:count])
    # Waiting for the input puts the constants in the op's loop or branch.
    pivot = scope.add(identity_node(f"{node.name}:pivot", x, scope.dtype(x), node.controls))
    outer = {Ref(tensor.op.name): ref for tensor, ref in zip(fed, given, strict=True)}

    def placed(ref: Ref) -> Ref:
        return outer.get(ref, Ref(f"{node.name}:{ref.node}", ref.port))

    for inner in decode_graph(written.as_graph_def()).nodes.values():
        if Ref(inner.name) not in outer:
            name, inputs = placed(Ref(inner.name)).node, list(map(placed, inner.inputs))
            scope.add(replace(inner, name=name, inputs=inputs, controls=[pivot.node]))
    return {
        Ref(node.name, port): placed(Ref(y.op.name, y.value_index))
        for port, y in enumerate(results)
    }


def _stack(
    attrs: dict[str, Any], parts: list[Any], x: Any, h: Any, c: Any, lengths: Any = None
) -> list[Any]:
    is_time_major = attrs.get("time_major", True)
    if not is_time_major:
        x, h, c = (tf.transpose(tensor, [1, 0, 2]) for tensor in (x, h, c))
    if lengths is None:
        lengths = tf.fill(tf.shape(x)[1:2], tf.shape(x)[0])
    if len(parts) == 1:  # the buffer of one LSTM
        units = tf.shape(h)[2]
        sizes = [units * tf.shape(x)[2]] * 4 + [units * units] * 4 + [units] * 8
        parts = tf.split(parts[0], sizes, num=16)
    matrices, biases = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    directions = 2 if attrs["direction"] == "bidirectional" else 1
    final_h, final_c = [], []
    for first in range(0, len(biases) // 8, directions):
        outputs = []
        for index in range(first, first + directions):
            own = slice(8 * index, 8 * index + 8)
            steps = x if index == first else tf.reverse_sequence(x, lengths, 0, 1)
            y, last_h, last_c = _lstm(
                steps, h[index], c[index], lengths, matrices[own], biases[own]
            )
            outputs.append(y if index == first else tf.reverse_sequence(y, lengths, 0, 1))
            final_h.append(last_h)
            final_c.append(last_c)
        x = tf.concat(outputs, 2)
    results = [x, tf.stack(final_h), tf.stack(final_c)]
    return results if is_time_major else [tf.transpose(y, [1, 0, 2]) for y in results]


def _lstm(
    x: Any, h: Any, c: Any, lengths: Any, matrices: list[Any], biases: list[Any]
) -> tuple[Any, Any, Any]:
    """The outputs, which are zero past each row's length, and the state at that length."""
    units, steps = tf.shape(h)[1], tf.shape(x)[0]
    gates = [
        tf.concat([tf.reshape(matrices[part], [units, -1]) for part in (gate, gate + 4)], 1)
        for gate in range(4)
    ]
    bias = [
        tf.reshape(biases[gate], [-1]) + tf.reshape(biases[gate + 4], [-1]) for gate in range(4)
    ]
    no_peepholes = dict.fromkeys(["wci", "wcf", "wco"], tf.zeros([units], x.dtype))
    _, cs, *_, hs = tf.raw_ops.BlockLSTMV2(
        seq_len_max=tf.cast(steps, tf.int64),
        x=x,
        cs_prev=c,
        h_prev=h,
        w=tf.transpose(tf.concat(gates, 0), [1, 0]),
        b=tf.concat(bias, 0),
        **no_peepholes,
    )
    ends = tf.stack([lengths, tf.range(tf.shape(x)[1])], 1)
    last_h, last_c = (tf.gather_nd(tf.concat([s[None], y], 0), ends) for s, y in ((h, hs), (c, cs)))
    is_real = tf.range(steps)[:, None] < lengths
    return tf.where(is_real[..., None], hs, tf.zeros_like(hs)), last_h, last_c
