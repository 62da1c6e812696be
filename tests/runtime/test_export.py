"""Imported models through `model.export`, run in the real runtimes at several sizes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written, assert_equal, integers, normal, v1, variable
from tests.convert.recurrent_graphs import swap
from tests.runtimes import ROUTES, saved_model

BACKEND = keras.backend.backend()
LENGTHS = [(5, [5, 0, 3]), (9, [2, 7]), (1, [1]), (2, [2, 1, 1, 0])]


def tagger(ids, lengths):
    x = swap(tf.gather(variable("words", 9, 4), ids))
    forward, backward = (rnn.lstm_weights(scope, 4, 3) for scope in ("fw", "bw"))
    ahead, _ = rnn.fused(x, forward, lengths, use_peephole=True)
    back, _ = rnn.backwards(lambda y: rnn.fused(y, backward, lengths), x, lengths)
    return tf.nn.softmax(rnn.dense("head", swap(tf.concat([ahead, back], -1)), 2))


def scanned_cell(x, lengths):
    state = tf.zeros([tf.shape(x)[0], 3])
    y, state = rnn.dynamic_rnn(rnn.gru_cell("gru", 4, 3), swap(x), state, lengths)
    return swap(y) + state[:, None]


def crf(scores, lengths):
    return rnn.crf_decode(scores, variable("transitions", 4, 4), lengths)


def traps_for_onnx(x, _):
    """Two reshapes that meet once dropout is off, and a selection that discards NaN."""
    rows, steps, _ = tf.unstack(tf.shape(x))
    y = tf.reshape(tf.reshape(x, [-1, 4]) @ variable("w", 4, 4), [rows, steps, 2, 2])
    y = tf.nn.dropout(y, rate=v1.placeholder_with_default(0.0, []))
    return tf.reshape(y, [rows, steps, 4]) + tf.where(x > 0, tf.sqrt(x), x)


def quotients(x, _):
    """Ops whose divisor is hidden from compilers."""
    resized = tf.raw_ops.ResizeNearestNeighbor(images=x[..., None], size=[3, 4])
    return x // 0.3 + tf.reduce_sum(resized[..., 0], 1, keepdims=True)


def batches(function):
    for steps, lengths in LENGTHS:
        shape = len(lengths), steps
        yield integers(9, *shape) if function is tagger else normal(*shape, 4), np.int32(lengths)


def called(graph):
    """Keras exports a model to ONNX only after a first call."""
    model = graph.imported()
    model(list(graph.arrays))
    return model


@pytest.mark.parametrize("export", ROUTES.get(BACKEND, []))
@pytest.mark.parametrize("function", [tagger, scanned_cell, crf, traps_for_onnx, quotients])
def test_export_keeps_batch_and_time_unknown(function, export, tmp_path):
    graph = Written(function, *next(batches(function)))
    run = export(called(graph), tmp_path)
    for arrays in batches(function):
        assert_equal(run(*arrays), graph.expected(*arrays))


@pytest.mark.parametrize("export", ROUTES.get(BACKEND, []))
def test_a_loop_runs_in_blocks_and_on_an_empty_batch(export, tmp_path):
    def counted(x, _):
        def step(state, row):
            return state[0] + 1, state[1] / 2 + row * state[0], row > state[1]

        zeros = tf.zeros([tf.shape(x)[0], 4])
        _, sums, rises = tf.scan(step, swap(x), (0.0, zeros, zeros > 0))
        return swap(sums + tf.cast(rises, tf.float32))

    graph = Written(counted, *next(batches(counted)))
    run = export(called(graph), tmp_path)
    for rows in (2, 0) if BACKEND == "tensorflow" and export is saved_model else (2,):
        arrays = normal(rows, 18, 4), np.full(rows, 18, "int32")
        assert_equal(run(*arrays), graph.expected(*arrays))


@pytest.mark.skipif(BACKEND != "torch", reason="only Torch exports by tracing one call")
@pytest.mark.parametrize(
    "function",
    [scanned_cell, crf, lambda x, _: tf.cond(tf.shape(x)[1] > 2, lambda: x, lambda: -x)],
)
def test_tracing_refuses_to_freeze_a_length(function, tmp_path):
    model = called(Written(function, *next(batches(function))))
    with pytest.raises(ValueError, match="would freeze"):
        model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
