import numpy as np
import pytest
import tensorflow as tf

from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written, assert_equal, bare, integers, kinds, normal, reloaded
from tests.convert.recurrent_graphs import swap

STEPS, ROWS = 5, 6
X, LENGTHS = normal(STEPS, ROWS, 4), np.int32([4, 1, 2, 2, 5, 3])


def lstm(x, *args):
    return rnn.fused(x, rnn.lstm_weights("lstm", 4, 3), *args)


def assert_batches_equal_tensorflow(graph, model=None):
    imported = graph.imported()
    report = imported.import_report
    arrays = [a.transpose(x.permutation) for a, x in zip(graph.arrays, report.inputs, strict=True)]
    expected = [
        a.transpose(y.permutation) for a, y in zip(graph.expected(), report.outputs, strict=True)
    ]
    assert_equal((model or imported).predict(bare(arrays), batch_size=2, verbose=0), expected)
    return report


def test_time_major_becomes_batch_first():
    graph = Written(lambda x: lstm(x)[0], X)
    report = assert_batches_equal_tensorflow(graph)
    assert kinds(graph.imported()) == ["BlockLSTM"]
    assert report.rows_independent
    assert str(report).splitlines()[:2] == [
        "Inputs:",
        "  in0:0  float32 (None, None, 4), the file's axes (1, 0, 2): now batch-first",
    ]


def test_each_tensor_has_a_batch_axis_of_its_own():
    def function(x, lengths, state, gain):
        y, state = lstm(x, lengths, tuple(tf.unstack(state, 2)))
        return tf.transpose(y * gain[..., None], [0, 2, 1]), tf.stack(state)

    report = assert_batches_equal_tensorflow(
        Written(function, X, LENGTHS, normal(2, ROWS, 3), normal(STEPS, ROWS))
    )
    assert [x.permutation[0] for x in report.inputs + report.outputs] == [1, 0, 1, 1, 2, 1]
    assert report.rows_independent


def test_rows_are_followed_through_merged_axes():
    def function(x):
        flat = tf.nn.softmax(tf.reshape(swap(lstm(x)[0]), [-1, 3]))
        return flat, tf.reshape(tf.reshape(x, [-1, 2])[:, ::-1], tf.shape(x))

    assert assert_batches_equal_tensorflow(Written(function, X)).rows_independent


def test_time_major_scan():
    graph = Written(lambda x: rnn.dynamic_rnn(rnn.gru_cell("gru", 4, 4), x, x[0]), X)
    assert assert_batches_equal_tensorflow(graph).inputs[0].transposed


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: rnn.block_lstm(x, rnn.lstm_weights("lstm", 4, 3), steps=tf.reduce_max(n))[6],
        lambda x, n: lstm(x - tf.reduce_mean(x, 1, keepdims=True), n)[0],
        lambda x, n: lstm(x, n)[0] / tf.cast(tf.shape(x)[1], x.dtype),
        lambda x, n: lstm(x, n)[0] + tf.cast(tf.range(tf.shape(n)[0]), x.dtype)[:, None],
        lambda x, n: lstm(x, n)[0] / tf.reduce_sum(tf.ones_like(n, x.dtype)),
        lambda x, n: tf.nn.softmax(lstm(x, n)[1][0], 0),
    ],
    ids=["longest row", "mean", "count", "position", "sum of ones", "softmax"],
)
def test_rows_that_affect_each_other_are_predicted_together(function):
    report = assert_batches_equal_tensorflow(Written(function, X, LENGTHS))
    assert report.rows_first
    assert not report.rows_independent


@pytest.mark.parametrize("copies_first", [True, False])
def test_a_table_that_is_tiled_for_each_row_must_line_up_with_the_rows(copies_first):
    def function(x):
        table = tf.expand_dims(normal(STEPS, 4), int(not copies_first))
        rows = tf.shape(x)[0]
        tiled = tf.tile(table, [rows, 1, 1] if copies_first else [1, rows, 1])
        return tf.reshape(x, [-1, 4]) + tf.reshape(tiled, [-1, 4])

    graph = Written(function, normal(ROWS, STEPS, 4), dynamic=1)
    assert assert_batches_equal_tensorflow(graph).rows_independent == copies_first


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.reshape(lstm(x)[0], [-1, 3]),
        lambda x: tf.concat(lstm(x)[1], 0),
        lambda x: tf.reduce_mean(lstm(x)[0]),
    ],
    ids=["time-major rows merged", "rows joined", "scalar"],
)
def test_without_a_batch_axis_predict_is_whole_and_fit_raises(function):
    graph = Written(function, X)
    model = reloaded(graph.imported())
    assert not assert_batches_equal_tensorflow(graph, model).rows_first
    model.compile("sgd", "mse")
    for method in model.fit, model.evaluate:
        with pytest.raises(ValueError, match="along axis 0"):
            method(X.transpose(1, 0, 2), np.zeros((ROWS, 3)), batch_size=2, verbose=0)


def test_the_graphs_own_layout_is_not_cut_along_time():
    graph = Written(lambda x: lstm(x)[0], X)
    assert_equal(graph.imported(batch_first=False).predict(X, 2, verbose=0), graph.expected())


@pytest.mark.parametrize("rows", [1, ROWS])
def test_fixed_batch_size(rows):
    def function(x):
        y, _ = lstm(tf.reshape(tf.tanh(tf.reshape(x, [-1, 4])), x.shape))
        return y + normal(rows, 3)

    report = assert_batches_equal_tensorflow(Written(function, X[:, :rows], dynamic=0))
    assert report.outputs[0].shape == (None if rows == 1 else rows, STEPS, 3)


def test_words_of_characters_are_rows_of_their_sentences():
    def function(characters, counts):
        rows, words, width, _ = tf.unstack(tf.shape(characters))
        flat = swap(tf.reshape(characters, [-1, width, 4]))
        return tf.reshape(lstm(flat, tf.reshape(counts, [rows * words]))[1][1], [-1, words, 3])

    graph = Written(function, normal(ROWS, 2, 3, 4), integers(4, ROWS, 2), dynamic=[3, 2])
    assert assert_batches_equal_tensorflow(graph).rows_independent


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.concat(tf.split(tf.nn.softmax(tf.concat(tf.split(x, 2, 2), 0)), 2, 0), 2),
        lambda x: tf.map_fn(lambda row: tf.cumsum(row), x),
        lambda x: tf.concat([x[1:], x[:1]], 0),
    ],
    ids=["attention heads", "map over rows", "rows rotated"],
)
def test_rows_that_cannot_be_followed_are_predicted_together_and_still_fit(function):
    graph = Written(lambda x: swap(lstm(swap(function(x)))[0]), X)
    report = assert_batches_equal_tensorflow(graph)
    assert (report.rows_first, report.rows_independent) == (True, False)


def test_time_is_not_taken_for_rows_that_cannot_be_followed():
    graph = Written(lambda x: lstm(tf.map_fn(tf.tanh, x))[0], X)
    report = assert_batches_equal_tensorflow(graph)
    assert [tensor.permutation for tensor in report.inputs + report.outputs] == [(1, 0, 2)] * 2
