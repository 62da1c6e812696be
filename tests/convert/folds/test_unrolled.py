import numpy as np
import pytest
import tensorflow as tf

from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written, kinds, normal, variable

X, LENGTHS = normal(3, 4, 3), np.int32([3, 0, 2])


def cell(scope="cell"):
    return rnn.block_cell(rnn.lstm_weights(scope, 3, 3), use_peephole=True)


def zeros(x):
    return rnn.zero_state(tf.shape(x)[0], 3)


def calls(model):
    return [
        len(entry["inbound_nodes"])
        for entry in model.get_config()["layers"]
        if entry["class_name"] == "BlockLSTM"
    ]


@pytest.mark.parametrize("with_lengths", [False, True])
def test_chain_becomes_one_layer(with_lengths):
    def function(x, lengths):
        ys, state = rnn.static_rnn(
            cell(), tf.unstack(x, axis=1), zeros(x), lengths if with_lengths else None
        )
        return tf.stack(ys, 1), state

    model = Written(function, X, LENGTHS, dynamic=1).check((X, np.int32([4, 4, 4])))
    assert kinds(model) == ["BlockLSTM"]


def test_stacked_chains():
    def function(x):
        cells = rnn.stacked(cell("first"), cell("second"))
        ys, state = rnn.static_rnn(cells, tf.unstack(x, axis=1), (zeros(x), zeros(x)))
        return ys[1], ys[-1], state

    assert calls(Written(function, X, dynamic=1).check()) == [1, 1]


def test_stacked_chains_with_lengths_and_ops_between_them():
    def function(x, lengths):
        first, second, kernel = cell("first"), cell("second"), variable("kernel", 3, 3)

        def residual(step, state):
            y, state = second(tf.tanh(step @ kernel), state)
            return y + step, state

        cells, steps = rnn.stacked(first, residual), tf.unstack(x, axis=1)
        ys, state = rnn.static_rnn(cells, steps, (zeros(x), zeros(x)), lengths)
        return tf.stack(ys, 1), state

    model = Written(function, X, LENGTHS, dynamic=1).check()
    assert kinds(model) == ["BlockLSTM", "Dense", "BlockLSTM", "GraphOps"]
    assert calls(model) == [1, 1]


def test_chain_whose_ended_rows_are_seen_keeps_their_values():
    def function(x, lengths):
        inner = cell()

        def centred(step, state):
            y, state = inner(step, state)
            return y - tf.reduce_mean(y, 0), state

        return rnn.static_rnn(centred, tf.unstack(x, axis=1), zeros(x), lengths)

    Written(function, X, LENGTHS, dynamic=1).check()


def test_chain_of_another_cell_is_one_layer():
    def function(x):
        return rnn.static_rnn(rnn.gru_cell("gru", 3, 3), tf.unstack(x, axis=1), x[:, 0])[1]

    assert kinds(Written(function, X, dynamic=1).check()) == ["GraphOps"]


def test_decoder_that_feeds_itself_calls_one_layer_at_each_step():
    def function(x):
        step, y, state = cell(), x[:, 0], zeros(x)
        for _ in range(3):
            y, state = step(tf.tanh(y), state)
        return y

    assert calls(Written(function, X, dynamic=1).check()) == [3]


def test_chain_that_forks_or_swaps_its_state():
    def function(x):
        step = cell()
        _, state = step(x[:, 0], zeros(x))
        return step(x[:, 1], state), step(x[:, 2], state), step(x[:, 3], state[::-1])

    assert len(Written(function, X, dynamic=1).check().trainable_weights) == 4
