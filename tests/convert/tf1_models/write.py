"""Freezes models that TensorFlow 1.15's own helpers build, with what it computes for them.

Run it with TensorFlow 1.15.5: `python tests/convert/tf1_models/write.py`.
"""

import gzip
from pathlib import Path

import numpy as np
import tensorflow as tf

rnn = tf.contrib.rnn
random = np.random.RandomState(0)

# Steps and lengths: an empty row among short ones, one step of one row, and many rows.
BATCHES = [(5, [3, 0, 2]), (1, [1]), (4, [4, 1, 2, 3, 2] * 7)]


def swap(x):
    return tf.transpose(x, [1, 0, 2])


def both_ways(x, lengths):
    """The outputs and the final `h` of two fused cells, side by side."""
    cells = rnn.LSTMBlockFusedCell(3), rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(3))
    results = [cell(swap(x), dtype=tf.float32, sequence_length=lengths) for cell in cells]
    outputs, states = zip(*results)  # noqa: B905 (Python 3.7 has no `strict`)
    return swap(tf.concat(outputs, -1)), tf.concat([state.h for state in states], -1)


def other_cells(x, lengths):
    cells = [rnn.LSTMCell(5, True, num_proj=3, cell_clip=0.7), rnn.GRUCell(3), rnn.GRUBlockCell(2)]
    return tf.nn.dynamic_rnn(rnn.MultiRNNCell(cells), x, lengths, dtype=tf.float32)


def wrapped_cells():
    keep = tf.placeholder_with_default(1.0, [])
    first = rnn.DropoutWrapper(rnn.LSTMBlockCell(4), output_keep_prob=keep)
    return rnn.MultiRNNCell([first, rnn.ResidualWrapper(rnn.LSTMBlockCell(4))])


def wrapped(x, lengths):
    return tf.nn.dynamic_rnn(wrapped_cells(), x, lengths, dtype=tf.float32)


def unrolled(x, lengths):
    steps = tf.unstack(tf.pad(x, [[0, 0], [0, 2], [0, 0]])[:, :3], 3, axis=1)
    y, state = tf.nn.static_rnn(wrapped_cells(), steps, sequence_length=lengths, dtype=tf.float32)
    return tf.stack(y, 1), state


def plain_cells(x, lengths):
    cells = (
        rnn.BasicLSTMCell(4, state_is_tuple=False),
        rnn.LSTMCell(3, True, 0.7, state_is_tuple=False),
    )
    stack = rnn.MultiRNNCell(cells, state_is_tuple=False)
    y, state = tf.nn.dynamic_rnn(stack, x, lengths, dtype=tf.float32)
    steps = tf.unstack(tf.pad(y, [[0, 0], [0, 2], [0, 0]])[:, :3], 3, axis=1)
    cells = (tf.contrib.cudnn_rnn.CudnnCompatibleLSTMCell(2) for _ in range(2))
    return tf.stack(tf.nn.static_bidirectional_rnn(*cells, steps, dtype=tf.float32)[0], 1), state


def keras_lstms(x, lengths):
    layers, options = tf.keras.layers, {"recurrent_activation": "sigmoid"}
    y = layers.Bidirectional(layers.LSTM(2, return_sequences=True, **options))(x)
    last = layers.LSTM(3, implementation=2, use_bias=False, **options)
    return last(y, mask=tf.sequence_mask(lengths, tf.shape(x)[1])), layers.LSTM(2)(x)


def ocr(x, lengths):
    x = tf.layers.conv2d(tf.transpose(x, [0, 2, 1])[..., None], 3, 3, padding="same")
    x = tf.nn.relu(tf.layers.batch_normalization(x))
    x = tf.layers.max_pooling2d(x, 2, [2, 1], "same")
    x = tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [tf.shape(x)[0], -1, 6])
    cells = ([rnn.LSTMBlockCell(3)] for _ in range(2))
    y = rnn.stack_bidirectional_dynamic_rnn(*cells, x, sequence_length=lengths, dtype=tf.float32)[0]
    return swap(tf.layers.dense(y, 5))


def speech(x, lengths):
    rows = tf.shape(x)[0]
    windows = tf.nn.conv1d(x, np.eye(12, dtype="float32").reshape(3, 4, 12), 1, "SAME")
    x = tf.minimum(tf.layers.dense(tf.reshape(swap(windows), [-1, 12]), 5, tf.nn.relu), 2.0)
    cell = rnn.LSTMBlockFusedCell(5, forget_bias=0)
    y, _ = cell(tf.reshape(x, [-1, rows, 5]), dtype=tf.float32, sequence_length=lengths)
    return tf.nn.softmax(tf.reshape(tf.layers.dense(tf.reshape(y, [-1, 5]), 3), [-1, rows, 3]))


def tagger(x, lengths):
    y, _ = both_ways(x, lengths)
    transitions = tf.get_variable("transitions", [4, 4])
    return tf.contrib.crf.crf_decode(tf.layers.dense(y, 4), transitions, lengths)[0]


def attention(x, lengths):
    y, _ = both_ways(x, lengths)
    gate = tf.layers.dense(y, 6, tf.sigmoid)
    y = tf.contrib.layers.layer_norm(
        gate * tf.layers.dense(y, 6) + (1 - gate) * y, begin_norm_axis=2
    )
    scores = tf.tensordot(tf.tanh(y), tf.get_variable("query", [6]), 1)
    scores -= 1e9 * (1 - tf.sequence_mask(lengths, tf.shape(y)[1], tf.float32))
    return tf.reduce_sum(y * tf.nn.softmax(scores)[..., None], 1)


def write(model, folder):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, None, 4], "x")
        lengths = tf.placeholder(tf.int32, [None], "lengths")
        results = tf.nest.flatten(model(x, lengths))
        outputs = [tf.identity(y, f"output_{index}") for index, y in enumerate(results)]
        for variable in tf.global_variables():
            value = random.normal(0, 0.6, variable.shape.as_list())
            variable.load(np.abs(value) if "variance" in variable.name else value, session)
        names = [y.op.name for y in outputs]
        frozen = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), names)
        arrays = {"outputs": names}
        for batch, (steps, counts) in enumerate(BATCHES):
            feed = {x: np.float32(random.randn(len(counts), steps, 4)), lengths: np.int32(counts)}
            values = {**feed, **session.run({y: y for y in outputs}, feed)}
            arrays.update({f"{t.op.name}/{batch}": value for t, value in values.items()})
    (folder / f"{model.__name__}.pb.gz").write_bytes(gzip.compress(frozen.SerializeToString()))
    np.savez_compressed(folder / f"{model.__name__}.npz", **arrays)


if __name__ == "__main__":
    cells = other_cells, wrapped, unrolled
    for each in (*cells, ocr, speech, tagger, attention, plain_cells, keras_lstms):
        write(each, Path(__file__).parent)
