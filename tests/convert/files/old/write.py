"""Writes models with the ops and placeholders of old TensorFlow, and what it computes for them.

Run it with TensorFlow 0.12.1 on Python 3.6: `python tests/convert/files/old/write.py`.
"""

import gzip
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import graph_util
from tensorflow.python.ops import gen_data_flow_ops, gen_nn_ops

cells = tf.nn.rnn_cell
random = np.random.RandomState(0)


def dynamic_rnn(x, lengths):
    keep, training = tf.placeholder(tf.float32, [], "keep"), tf.placeholder(tf.bool, [], "training")
    cell = cells.MultiRNNCell([cells.BasicLSTMCell(3), cells.GRUCell(2)])
    y, _ = tf.nn.dynamic_rnn(cell, tf.nn.dropout(x, keep), lengths, dtype=tf.float32)
    return tf.cond(training, lambda: y + 1, lambda: y), {keep: 1.0, training: False}


def bidirectional(x, lengths):
    both = cells.LSTMCell(3, use_peepholes=True), tf.contrib.rnn.LSTMBlockCell(3)
    y, _ = tf.nn.bidirectional_dynamic_rnn(*both, x, tf.to_int64(lengths), dtype=tf.float32)
    return tf.concat(2, y), {}


def first_arrays(x, _):
    """The first TensorArray ops, which the `dynamic_rnn` of earlier releases used."""
    ops, steps = gen_data_flow_ops, tf.shape(x)[1]
    source, target = (ops._tensor_array(steps, tf.float32) for _ in range(2))
    empty = tf.constant(0.0)  # one for both, as tools that merge equal constants leave it
    filled = ops._tensor_array_unpack(source, tf.transpose(x, [1, 0, 2]), empty)

    def step(time, state, flow):
        state = tf.tanh(state + ops._tensor_array_read(source, time, filled, tf.float32))
        flow = ops._tensor_array_write(target, time, state, flow)
        state.set_shape([None, 4]), flow.set_shape([])
        return time + 1, state, flow

    *_, flow = tf.while_loop(lambda time, *_: time < steps, step, [0, x[:, 0], empty])
    return tf.transpose(ops._tensor_array_pack(target, flow, tf.float32), [1, 0, 2]), {}


def other_ops(x, _):
    y = tf.sub(tf.mul(tf.reverse(x, [False, True, True]), x), tf.neg(tf.div(x, 2.0)))
    y = tf.nn.atrous_conv2d(tf.pack([y, x], 3), tf.get_variable("filter", [2, 2, 2, 1]), 2, "SAME")
    return gen_nn_ops._top_k(tf.unpack(y, 1, 3)[0], 2)[0], {}


def write(model, folder):
    graph = tf.Graph()
    graph.graph_def_versions.producer = 6  # with which the ops that 0.12 retired still run
    with graph.as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, None, 4], "x")
        lengths = tf.placeholder(tf.int32, [None], "lengths")
        y, scalars = model(x, lengths)
        y = tf.identity(y, "y")
        for variable in tf.global_variables():
            session.run(variable.assign(random.normal(0, 0.6, variable.get_shape().as_list())))
        frozen = graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
        arrays = {"x": np.float32(random.randn(3, 5, 4)), "lengths": np.int32([3, 5, 1])}
        arrays["y"] = session.run(y, {x: arrays["x"], lengths: arrays["lengths"], **scalars})
    (folder / f"{model.__name__}.pb.gz").write_bytes(gzip.compress(frozen.SerializeToString()))
    np.savez_compressed(str(folder / f"{model.__name__}.npz"), **arrays)


if __name__ == "__main__":
    for each in dynamic_rnn, bidirectional, first_arrays, other_ops:
        write(each, Path(__file__).parent)
