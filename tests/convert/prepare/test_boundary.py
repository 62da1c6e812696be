"""`inputs`, `outputs` and `constants`, and what happens without them."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from keras_seqlayers import GraphImportError, import_tf_graph, verify_import
from keras_seqlayers.convert.prepare.load import load_graph
from tests.convert.files.helpers import (
    X,
    assert_close,
    ends,
    features,
    freeze,
    frozen_network,
    network,
    normal,
    predict,
    save_checkpoint,
    session,
    v1,
    variable,
)

pytestmark = pytest.mark.one_backend


def shapes(graph):
    return [graph.nodes[ref.node].attrs["shape"] for ref in graph.inputs]


def test_any_port_can_be_an_input_and_the_order_is_kept():
    with session() as opened:
        first, second = tf.split(features(), 2, axis=2, name="halves")
        tf.subtract(first, second, "y")
        graph = load_graph(opened.graph_def, inputs=["halves:1", "halves"])
    assert ends(graph) == [["halves:1", "halves:0"], ["y:0"]]
    assert shapes(graph) == [(None, None, 1)] * 2
    assert_close(predict(graph, X[..., :1], X[..., 1:]), X[..., 1:] - X[..., :1])


def test_cut_behind_an_op_that_tensorflow_lacks():
    graph_def, expected = frozen_network()
    graph_def.node[0].op = "Dropout"  # a custom op, which must not pass for the composite one
    assert_close(predict(load_graph(graph_def, inputs={"x": (None, None, 2)}), X), expected)
    assert load_graph(graph_def, inputs=["lstm/bias"], outputs=["y"]).nodes["x"].op != "Dropout"


def test_unknown_rank_asks_for_a_shape():
    with session() as opened:
        tf.negative(v1.placeholder(tf.float32, name="x"))
        with pytest.raises(GraphImportError, match="rank of 'x:0' is unknown"):
            load_graph(opened.graph_def)
        assert shapes(load_graph(opened.graph_def, inputs={"x": [None, 2]})) == [(None, 2)]


def test_unknown_rank_is_found_where_only_one_fits():
    with session() as opened:
        x, lengths = v1.placeholder(tf.float32, name="x"), v1.placeholder(tf.int32, name="lengths")
        y = tf.reverse_sequence(network(x)[0], lengths, 1, 0, "y")
        opened.run(v1.global_variables_initializer())
        graph_def, expected = freeze(opened, "y"), opened.run(y, {x: X, lengths: [5, 2, 3]})
    model = import_tf_graph(graph_def)
    assert_close(model.predict_on_batch([X, np.array([5, 2, 3])]), expected)
    assert verify_import(model, graph_def)["y:0"] < 1e-5


def test_cut_behind_a_loop_has_its_shape():
    with session() as opened:
        _, state = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * y), (0, features()))
        tf.tanh(state, "y")
        assert shapes(load_graph(opened.graph_def, inputs=[state.name])) == [(None, None, 2)]


@pytest.mark.parametrize("pipeline", ["iterator", "queue"])
def test_input_pipelines_are_cut(pipeline):
    with session() as opened:
        if pipeline == "iterator":
            data = v1.data.Dataset.from_tensor_slices((X, X[:, 0, 0])).map(lambda *row: row)
            x, _ = v1.data.make_one_shot_iterator(data.batch(2)).get_next()
        else:
            x, _ = tf.queue.FIFOQueue(9, ["float32"] * 2, [(5, 2), ()]).dequeue_up_to(2)
        tf.tanh(x, "y")
        graph = load_graph(opened.graph_def)
    assert (ends(graph), shapes(graph)) == ([[x.name], ["y:0"]], [(None, 5, 2)])


def test_defaults_hold_unless_the_placeholder_is_named():
    with session() as opened:
        scale = v1.placeholder_with_default(2.0, [], "scale")
        shift = v1.placeholder_with_default(tf.ones([1, 1, 2]), [None, 1, 2], "shift")
        tf.identity(features() * scale + shift, "y")
        graph_def = opened.graph_def
    assert_close(predict(load_graph(graph_def), X), X * 2 + 1)
    graph = load_graph(graph_def, inputs=["x", "shift"], constants={"scale": 3})
    assert_close(predict(graph, X, X[:, :1]), X * 3 + X[:, :1])


@pytest.mark.parametrize("shape", [(), None])
def test_scalars_without_a_value_are_named_with_what_to_pass(shape):
    with session() as opened:
        keep, rate = (v1.placeholder(tf.float32, shape, name) for name in "ab")
        x = tf.nn.dropout(tf.nn.dropout(features(), 1 - keep), rate)
        x = tf.cond(v1.placeholder(tf.bool, shape, "c"), lambda: x + 1, lambda: x)
        tf.identity(x * v1.placeholder(tf.float32, (), "d"), "y")
        with pytest.raises(GraphImportError) as caught:
            load_graph(opened.graph_def, outputs=["y"])
    assert "constants={'c:0': ..., 'd:0': ...}" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["Block_LSTM:6"]}, "Did you mean 'BlockLSTM'"),
        ({"constants": {"kernel": 0}}, "Did you mean 'lstm/kernel'"),
        ({"outputs": ["BlockLSTM:7"]}, "has 7 outputs"),
        ({"outputs": ["y:first"]}, "not in the graph"),
        ({"outputs": []}, "empty"),
        ({"outputs": [0]}, "tensor names"),
        ({"inputs": ["x", "x:0"]}, "twice"),
        ({"inputs": ["x"], "constants": {"x": X}}, "twice"),
        ({"inputs": ["lstm/bias"]}, "also need 'x:0'"),
        ({"inputs": {"x": "wide"}}, "sizes or None"),
        ({"constants": {"lstm/bias": "text"}}, "which is float32"),
        ({"constants": {"lstm/bias": [1, 2]}}, r"shape \(12,\)"),
        ({"constants": {"transpose/perm": [0.5, 1, 2]}}, "which is int32"),
        ({"constants": ["x"]}, "maps names to values"),
        ({"tags": ["serve"]}, "Only a SavedModel"),
        ({"signature": "serving_default"}, "no signature"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(GraphImportError, match=message):
        load_graph(frozen_network()[0], **options)


def test_graph_whose_data_was_frozen_too_suggests_it_as_the_input():
    with session() as opened:
        tf.identity(network(variable("data", 3, 5, 2))[0], "y")
        opened.run(v1.global_variables_initializer())
        with pytest.raises(GraphImportError, match=r"inputs=\['data:0'\]"):
            load_graph(freeze(opened, "y"))


def test_side_branches_and_metadata_of_a_frozen_graph_are_no_outputs():
    with session() as opened:
        y, c, _ = network(features())
        tf.identity(y, "y"), tf.identity(c, "c"), tf.constant(["abc"], name="alphabet")
        tf.square(v1.placeholder(tf.float32, [512], "samples"), "spectrum")
        opened.run(v1.global_variables_initializer())
        graph = load_graph(freeze(opened, "y", "c", "alphabet", "spectrum"))
    assert ends(graph) == [["x:0"], ["y:0", "c:0"]]


LOSSES = {
    "softmax": lambda labels, logits: v1.losses.softmax_cross_entropy(labels, logits),
    "sigmoid": lambda labels, logits: tf.nn.sigmoid_cross_entropy_with_logits(labels, logits),
    "squares": lambda labels, logits: tf.square(labels - logits),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("has_prediction", [False, True])
def test_outputs_of_a_training_graph_need_no_labels(tmp_path, loss, has_prediction):
    with session() as opened:
        logits = tf.nn.bias_add(network(features())[2] @ variable("w", 3, 2), variable("b", 2))
        output = tf.argmax(logits, 1) if has_prediction else logits
        labels = v1.placeholder(tf.float32, [None, 2])
        cost = tf.reduce_mean(LOSSES[loss](labels, logits)) + tf.nn.l2_loss(
            v1.global_variables()[0]
        )
        v1.summary.histogram("logits", logits), v1.summary.scalar("cost", cost)
        v1.train.AdamOptimizer().minimize(cost, v1.train.get_or_create_global_step())
        opened.run(v1.global_variables_initializer())
        graph = load_graph(save_checkpoint(opened, tmp_path))
        expected = opened.run(output, {"x:0": X})
    assert ends(graph) == [["x:0"], [output.name]]
    assert_close(predict(graph, X), expected)


def head(x):
    return tf.nn.bias_add(tf.tensordot(network(x)[0], variable("w", 3, 2), 1), variable("b", 2))


def accuracy(labels, logits):
    tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, -1, tf.int32), labels), tf.float32))
    return v1.losses.sparse_softmax_cross_entropy(labels, logits)


def scoped_loss(labels, logits):
    with tf.name_scope("loss"):
        flat = tf.reshape(logits, [-1, 2]) * 2
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(labels, [-1]), flat)


def normalised_score(labels, logits):
    """As in a CRF: a cond on the number of steps, and a normaliser that needs no labels."""
    first = logits[:, 0]
    total = tf.cond(tf.shape(logits)[1] > 1, lambda: tf.reduce_sum(logits, 1), lambda: first)
    return tf.reduce_sum(total, 1) - tf.cast(labels[:, 0], tf.float32)


@pytest.mark.parametrize("loss", [accuracy, scoped_loss, normalised_score])
def test_outputs_stop_before_a_loss_or_a_metric(tmp_path, loss):
    with session() as opened:
        logits = head(features())
        cost = loss(v1.placeholder(tf.int32, [None, None]), logits)
        v1.train.GradientDescentOptimizer(0.1).minimize(cost)
        opened.run(v1.global_variables_initializer())
        assert ends(load_graph(save_checkpoint(opened, tmp_path))) == [["x:0"], [logits.name]]


def test_one_tower_stands_for_all(tmp_path):
    with session() as opened:
        towers = []
        for index in range(2):
            with tf.name_scope(f"tower_{index}"), v1.variable_scope("net", reuse=index > 0):
                towers.append(head(features()))
        opened.run(v1.global_variables_initializer())
        prefix = save_checkpoint(opened, tmp_path)
        expected = opened.run(towers[0], {"tower_0/net/x:0": X})
        meta = v1.train.export_meta_graph()
    for node in meta.graph_def.node:
        node.device = f"/job:worker/device:GPU:{int('tower_1' in node.name)}"
    prefix.with_suffix(".meta").write_bytes(meta.SerializeToString())
    assert_close(predict(load_graph(prefix), X), expected)


def test_loop_variables_that_tensorflow_2_leaves_dangling_are_no_outputs():
    @tf.function(input_signature=[tf.TensorSpec([None, 2])])
    def square_twice(x):
        return tf.while_loop(lambda i, *_: i < 2, lambda i, y, z: (i + 1, y * y, y), (0, x, x))[1]

    frozen = convert_variables_to_constants_v2(square_twice.get_concrete_function())
    assert_close(predict(load_graph(frozen.graph.as_graph_def()), X[0]), X[0] ** 4)


def test_beam_search_is_left_out():
    with session() as opened:
        logits = tf.transpose(network(features())[0], [1, 0, 2])
        (best,), _ = tf.nn.ctc_beam_search_decoder(logits, v1.placeholder(tf.int32, [None]))
        tf.cast(tf.sparse.to_dense(best), tf.int32, "text")
        opened.run(v1.global_variables_initializer())
        graph_def = freeze(opened, "text")
    assert ends(load_graph(graph_def)) == [["x:0"], [logits.name]]
    with pytest.raises(
        GraphImportError, match=rf"CTCBeamSearchDecoder.*outputs=\['{logits.name}'\]"
    ):
        load_graph(graph_def, outputs=["text"])


def test_features_of_any_length_are_cut_once_padded():
    with session() as opened:
        spec = {"ids": tf.io.VarLenFeature(tf.int64)}
        ids = tf.sparse.to_dense(
            tf.io.parse_example(v1.placeholder(tf.string, [None]), spec)["ids"]
        )
        tf.gather(normal(7, 2), ids, name="y")
        graph = load_graph(opened.graph_def, outputs=["y"])
    assert (ends(graph)[0], shapes(graph)) == ([ids.name], [(None, None)])


def test_parsed_examples_are_cut_with_their_shape():
    with session() as opened:
        spec = {"x": tf.io.FixedLenFeature([5, 2], tf.float32)}
        x = tf.io.parse_example(v1.placeholder(tf.string, [None]), spec)["x"]
        tf.identity(x * normal(2), "y")
        graph = load_graph(opened.graph_def)
    assert (ends(graph), shapes(graph)) == ([[x.name], ["y:0"]], [(None, 5, 2)])
    np.testing.assert_allclose(predict(graph, X), X * normal(2))


@pytest.mark.parametrize(("v2", "is_training"), [(False, False), (False, True), (True, False)])
def test_flag_chooses_between_an_iterator_and_a_placeholder(v2, is_training):
    with session(v2) as opened:
        x, flag = features(), v1.placeholder(tf.bool, (), "is_training")
        batches = v1.data.make_one_shot_iterator(v1.data.Dataset.from_tensors(X))
        y = tf.tanh(tf.cond(flag, batches.get_next, lambda: x), "y")
        expected, source = opened.run(y, {x: X, flag: is_training}), opened.graph_def
    options = {"outputs": ["y"], "constants": {"is_training": is_training}}
    model = import_tf_graph(source, **options)
    assert_close(model.predict_on_batch(X), expected)
    verify_import(model, source, **options)
