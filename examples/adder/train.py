"""Trains model.pb, which adds two numbers of any length, one column of digits at a time.

Needs Python 3.7, tensorflow==1.15.5 and protobuf<3.21. Usage: python train.py [FOLDER]

Inputs:  columns (batch, time): 10 * a + b for the digits a and b, the units first.
         lengths (batch,): how many columns each row has.
         state_c, state_h (batch, 16): where the LSTM starts. Zeros by default.
Outputs: probabilities (batch, time, 10) of each digit of the sum; new_c and new_h.
"""

import os
import sys

import numpy as np
import tensorflow as tf
from tensorflow.contrib import rnn

UNITS = 16


def problems(rng, rows, steps):
    a, b = rng.randint(10, size=(2, rows, steps))
    # Columns that add up to 9 pass a carry along, so long runs of them need the most practice.
    b = np.where(rng.rand(rows, steps) < rng.rand(rows, 1), 9 - a, b)
    digits, carry = np.zeros_like(a), 0
    for step in range(steps):
        carry, digits[:, step] = divmod(a[:, step] + b[:, step] + carry, 10)
    return 10 * a + b, rng.randint(1, steps + 1, size=rows), digits


def build():
    columns = tf.placeholder(tf.int32, [None, None], "columns")
    lengths = tf.placeholder(tf.int32, [None], "lengths")
    zeros = tf.zeros([tf.shape(columns)[0], UNITS])
    c, h = (tf.placeholder_with_default(zeros, [None, UNITS], "state_" + part) for part in "ch")
    with tf.variable_scope("embedding"):
        x = tf.nn.embedding_lookup(tf.get_variable("table", [100, 12]), columns)
    y, state = rnn.LSTMBlockFusedCell(UNITS, cell_clip=3.0, name="lstm")(
        tf.transpose(x, [1, 0, 2]), rnn.LSTMStateTuple(c, h), sequence_length=lengths
    )
    logits = tf.layers.dense(tf.transpose(y, [1, 0, 2]), 10, name="head")
    tf.nn.softmax(logits, name="probabilities")
    tf.identity(state.c, "new_c")
    tf.identity(state.h, "new_h")
    return columns, lengths, logits


def main(folder):
    rng = np.random.RandomState(0)
    tf.set_random_seed(0)
    columns, lengths, logits = build()
    digits = tf.placeholder(tf.int32, [None, None])
    real = tf.sequence_mask(lengths, tf.shape(columns)[1], tf.float32)
    loss = tf.losses.sparse_softmax_cross_entropy(digits, logits, real)
    train = tf.train.AdamOptimizer(0.01).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for step in range(1, 3001):
            feed = dict(zip([columns, lengths, digits], problems(rng, 64, 40)))  # noqa: B905
            _, value = session.run([train, loss], feed)
            if step % 500 == 0:
                print(f"step {step}: loss {value:.5f}")
        frozen = tf.graph_util.convert_variables_to_constants(
            session, session.graph_def, ["probabilities", "new_c", "new_h"]
        )
    tf.io.write_graph(frozen, folder, "model.pb", as_text=False)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else os.path.dirname(os.path.abspath(__file__)))
