import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import (
    Written,
    assert_all_weights_train,
    integers,
    kinds,
    normal,
    reloaded,
    variable,
)
from tests.convert.recurrent_graphs import swap

X = normal(3, 5, 4)


def shapes(weights):
    return sorted(tuple(weight.shape) for weight in weights)


def test_unmarked_arrays_train_only_where_they_are_used_as_weights():
    def function(x):
        x = (x - tf.constant(normal(4))) * tf.constant(normal(20, 4))[: tf.shape(x)[1]]
        return tf.tensordot(x, tf.constant(normal(4, 2)), 1) + tf.constant(normal(2))

    model = Written(function, X).check()
    assert shapes(model.trainable_weights) == [(2,), (4, 2)]
    assert shapes(model.non_trainable_weights) == [(20, 4)]


def test_an_unmarked_kernel_in_a_loop_trains_beside_marked_variables():
    def function(x):
        kernel = tf.constant(normal(4, 4))
        return rnn.dense("head", tf.scan(lambda h, step: tf.tanh(h @ kernel + step), x), 2)

    assert shapes(Written(function, X).imported().trainable_weights) == [(2,), (4, 2), (4, 4)]


def test_variables_train_wherever_they_are_used():
    def function(x):
        start = tf.tile(variable("start", 1, 3), [tf.shape(x)[0], 1])
        y, _ = rnn.fused(
            swap(x * variable("gain")), rnn.lstm_weights("lstm", 4, 3), state=(start, start)
        )
        return swap(y)

    model = Written(function, X).check()
    assert shapes(model.trainable_weights) == [(), (1, 3), (3, 12), (4, 12), (12,)]
    assert_all_weights_train(model, X)


def test_layers_that_the_graph_shares_are_shared():
    def function(first, second):
        weights, kernel = rnn.lstm_weights("lstm", 4, 3), variable("kernel", 3, 2)
        sequence, _ = rnn.fused(swap(first), weights)
        _, (_, h) = rnn.fused(swap(second), weights)
        return tf.tensordot(swap(sequence), kernel, 1), h @ kernel

    graph = Written(function, X, normal(3, 2, 4))
    assert kinds(graph.check(model=reloaded(graph.imported()))) == ["BlockLSTM", "Dense"]


def test_tied_embedding_is_one_weight():
    def function(ids):
        table = variable("table", 9, 4)
        y, _ = rnn.fused(swap(tf.gather(table, ids)), rnn.lstm_weights("lstm", 4, 4))
        return tf.einsum("tbf,vf->btv", y, table)

    ids = integers(9, 3, 5)
    graph = Written(function, ids)
    model = graph.check(model=reloaded(graph.imported()))
    assert shapes(model.weights).count((9, 4)) == 1
    assert_all_weights_train(model, ids)


def test_one_cell_in_both_directions_is_one_layer():
    def function(x, lengths):
        weights = rnn.lstm_weights("lstm", 4, 3)
        back, _ = rnn.backwards(lambda y: rnn.fused(y, weights, lengths), swap(x), lengths)
        return swap(rnn.fused(swap(x), weights, lengths)[0] + back)

    assert kinds(Written(function, X, np.int32([4, 0, 2])).check()).count("BlockLSTM") == 1


def test_lstms_that_share_weights_but_not_options_still_share_them():
    def function(x, lengths):
        weights = rnn.lstm_weights("lstm", 4, 3)
        return [rnn.fused(swap(x), weights, lengths, forget_bias=bias) for bias in (0.0, 1.0)]

    assert shapes(Written(function, X, np.int32([4, 0, 2])).check().weights) == [(7, 12), (12,)]


def test_computed_lstm_weights_run_backwards_too():
    def function(x, lengths):
        weights = rnn.lstm_weights("lstm", 4, 3)
        weights["w"] = tf.nn.l2_normalize(weights["w"], 0)
        return rnn.backwards(lambda y: rnn.fused(y, weights, lengths), swap(x), lengths)

    Written(function, X, np.int32([4, 0, 2])).check()


def test_filled_vectors_do_not_keep_an_lstm_from_being_a_layer():
    def function(x):
        filled = {"b": tf.zeros([12])} | dict.fromkeys(("wci", "wcf", "wco"), tf.ones([3]))
        return rnn.fused(x, rnn.lstm_weights("lstm", 4, 3) | filled, use_peephole=True)[0]

    assert "BlockLSTM" in kinds(Written(function, X).check())


def test_bias_and_activation_stay_apart_when_the_bare_product_is_used_too():
    def function(x):
        product = x[:, 0] @ variable("kernel", 4, 2)
        return product, tf.nn.relu(product + variable("bias", 2))

    Written(function, X).check()


@pytest.mark.one_backend
def test_convolution_stack_is_native():
    def function(x):
        x = tf.nn.conv1d(x, variable("conv/kernel", 3, 4, 2), 1, "SAME")
        x = tf.nn.max_pool1d(tf.nn.relu(x + variable("conv/bias", 2)), 2, 2, "VALID")
        return rnn.dense("head", x, 3)

    assert kinds(Written(function, X).check()) == ["Conv1D", "MaxPooling1D", "Dense"]


def test_a_user_can_freeze_a_layer_swap_the_head_and_fit():
    def function(x, lengths):
        y, _ = rnn.fused(swap(x), rnn.lstm_weights("lstm", 4, 3), lengths)
        return rnn.dense("head", swap(y), 2)

    inputs = [X, np.int32([4, 1, 2])]
    model = Written(function, *inputs).imported()
    lstm = model.get_layer("lstm")
    lstm.trainable, before = False, lstm.get_weights()
    tuned = keras.Model(model.inputs, keras.layers.Dense(5)(model.get_layer("head").input))
    tuned.compile(keras.optimizers.SGD(0.5), "mse")
    losses = tuned.fit(inputs, np.ones((3, 5, 5)), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    np.testing.assert_array_equal(lstm.get_weights()[0], before[0])
