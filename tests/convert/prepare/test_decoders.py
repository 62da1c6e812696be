"""TensorFlow's greedy CTC decoder becomes a `CTCDecode` layer."""

import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import GraphImportError, verify_import
from tests.convert.oracle import Written, assert_equal, kinds, normal, reloaded
from tests.convert.recurrent_graphs import fused, lstm_weights, swap

X, LENGTHS = normal(3, 9, 2), np.int32([9, 0, 6])


def reader(fill=-1, then=tf.identity, **options):
    def function(x, lengths):
        scores, _ = fused(swap(x) * 4, lstm_weights("lstm", 2, 3), lengths)
        (labels,), _ = tf.nn.ctc_greedy_decoder(scores, lengths, **options)
        return then(tf.sparse.to_dense(tf.cast(labels, tf.int32), fill))

    return function


def widened(graph, fill, *arrays):
    (labels,) = graph.expected(*arrays)
    assert (labels != fill).any()
    return np.pad(labels, [(0, 0), (0, X.shape[1] - labels.shape[1])], constant_values=fill)


@pytest.mark.parametrize(
    ("fill", "options"), [(-1, {}), (7, {"merge_repeated": False, "blank_index": 0})]
)
def test_labels_equal_the_op_s(fill, options):
    graph = Written(reader(fill, **options), X, LENGTHS)
    model = graph.imported()
    assert "CTCDecode" in kinds(model)
    assert [change.kind for change in model.import_report.changes] == ["decoder"]
    assert_equal(reloaded(model).predict([X, LENGTHS], 2, verbose=0), widened(graph, fill))


@pytest.mark.one_backend
def test_a_file_for_one_row_of_five_steps_decodes_any():
    graph, shapes = (
        Written(reader(), X[:1, :5], LENGTHS[:1] - 4, dynamic=0),
        {"in0": (None, None, 2), "in1": None},
    )
    model = graph.imported(inputs=shapes)
    assert_equal(model.predict_on_batch([X, LENGTHS]), widened(Written(reader(), X, LENGTHS), -1))
    verify_import(model, graph.graph.as_graph_def(), inputs=shapes, outputs=[graph.outputs[0].name])


@pytest.mark.one_backend
def test_an_op_that_would_see_the_other_width_is_refused():
    with pytest.raises(GraphImportError, match=r"CTCGreedyDecoder.*not portable"):
        Written(reader(then=lambda labels: labels[:, -1]), X, LENGTHS).imported()


@pytest.mark.one_backend
def test_a_width_that_the_file_states_is_kept():
    def function(x, lengths):
        (labels,), _ = tf.nn.ctc_greedy_decoder(swap(x), lengths)
        shape = tf.cast([tf.shape(x)[0], 12], tf.int64)
        return tf.sparse.to_dense(tf.SparseTensor(labels.indices, labels.values, shape), -1)

    Written(function, X, LENGTHS).check()
