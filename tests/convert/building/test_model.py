import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers.convert.importer import convert_graph, supported_ops
from keras_seqlayers.convert.prepare.load import load_graph
from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written, assert_equal, kinds, normal, reloaded, variable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = normal(3, 5, 4)


def test_outputs_that_are_inputs_constants_weights_or_repeated():
    def function(x, unused):
        y, kernel = tf.tanh(x), variable("kernel", 4, 4)
        return x, y, y, tf.constant([1, 2]), kernel, x[:, 0] @ kernel

    graph = Written(function, X, X)
    graph.check(model=reloaded(graph.imported()))


def test_names_that_keras_would_refuse_or_confuse():
    def function(x):
        for scope in ("a.b/c", "a_b/c", "a/b.c", "in0"):
            x = rnn.dense(scope, x, 4) * variable(f"{scope}/x.y")
        return x

    graph = Written(function, X)
    assert kinds(graph.check(model=reloaded(graph.imported()))).count("Dense") == 4


@pytest.mark.one_backend
def test_a_long_chain_of_ops_is_one_layer():
    def function(x):
        for _ in range(1500):
            x = tf.sin(x)
        return x

    graph = Written(function, X)
    model = reloaded(graph.imported())
    assert kinds(model) == ["GraphOps"]
    assert_equal(model(X), graph.expected())


@pytest.mark.one_backend
def test_a_chain_of_more_layers_than_python_can_recurse_through():
    def function(x):
        first = x = x[:, 0]
        shared = variable("shared", 4, 4)
        cell = rnn.block_cell(rnn.lstm_weights("cell", 4, 4))
        for index in range(520):
            kernel = variable(f"kernel_{index}", 4, 4) if index % 400 else shared
            x = tf.sin((x if index % 400 else cell(x, (x, x))[0]) @ kernel) * 0.1 + first
        return x

    graph = Written(function, X)
    imported = graph.imported()
    model = reloaded(imported)
    assert len(model.trainable_weights) == 518 + 1 + 2
    assert_equal(model.get_weights(), imported.get_weights())
    assert_equal(model(X), graph.expected())


def test_a_frozen_layer_keeps_its_weights_apart_from_its_constants_when_saved():
    def function(x):
        return x * tf.constant(normal(20, 4))[:5] + variable("shift", 20, 4)[:5]

    graph = Written(function, X)
    model = graph.imported()
    model.trainable = False
    model = graph.check(model=reloaded(model))
    assert not model.trainable_weights
    model.trainable = True
    assert [weight.name for weight in model.trainable_weights] == ["shift"]


@pytest.mark.one_backend
def test_the_graph_is_left_as_it_was():
    written = Written(lambda x: tf.scan(tf.add, x), X)
    graph = load_graph(written.graph.as_graph_def(), outputs=[written.outputs[0].name])
    before = repr(graph)
    convert_graph(graph)
    assert repr(graph) == before
    assert {node.op for node in graph.nodes.values()} <= supported_ops()


def test_the_graphs_dtypes_hold_under_a_global_policy():
    graph = Written(
        lambda x: tf.sin(rnn.dense("head", rnn.fused(x, rnn.lstm_weights("lstm", 4, 3))[0], 2)), X
    )
    keras.config.set_dtype_policy("mixed_float16")
    try:
        graph.check()
    finally:
        keras.config.set_dtype_policy("float32")


def test_half_precision_graph():
    def function(x):
        weights = {k: tf.cast(v, tf.float16) for k, v in rnn.lstm_weights("lstm", 4, 3).items()}
        state = (tf.zeros([tf.shape(x)[1], 3], tf.float16),) * 2
        return rnn.block_lstm(x, weights, state)[6] * 2

    graph = Written(function, X.astype("float16"))
    actual = graph.imported(batch_first=False).predict_on_batch(graph.arrays[0])
    assert actual.dtype == "float16"
    np.testing.assert_allclose(actual, graph.expected()[0], atol=5e-3)
