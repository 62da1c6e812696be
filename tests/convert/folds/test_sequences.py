import numpy as np
import pytest
import tensorflow as tf

from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written, integers, kinds, normal, reloaded, variable
from tests.convert.recurrent_graphs import swap

X, LENGTHS = normal(3, 5, 4), np.int32([4, 0, 2])


def weights(scope="lstm", features=4):
    return rnn.lstm_weights(scope, features, 3)


def both_ways(x, lengths, states=(None, None)):
    ahead = rnn.fused(x, weights("rnn/fw"), lengths, states[0], use_peephole=True, cell_clip=0.5)
    back = rnn.backwards(lambda y: rnn.fused(y, weights("rnn/bw"), lengths, states[1]), x, lengths)
    return ahead, back


def test_tagger_reads_as_its_author_thought_of_it():
    def function(ids, lengths):
        x = swap(tf.gather(variable("words", 9, 4), ids))
        (ahead, _), (back, _) = both_ways(x, lengths)
        return tf.nn.softmax(rnn.dense("head", swap(tf.concat([ahead, back], -1)), 2))

    graph = Written(function, integers(9, 3, 5), LENGTHS)
    model = graph.check(model=reloaded(graph.imported()))
    assert kinds(model) == ["Embedding", "Bidirectional", "Dense"]
    assert {"words", "rnn", "head"} < {layer.name for layer in model.layers}


def test_reshapes_around_a_head_cancel_though_the_batch_met_the_lengths():
    def function(x, lengths):
        y, _ = rnn.fused(swap(x), weights(), lengths)
        flat = rnn.dense("head", tf.reshape(y, [-1, 3]), 2)
        return swap(tf.reshape(flat, [-1, tf.shape(x)[0], 2]))

    assert kinds(Written(function, X, LENGTHS).check()) == ["BlockLSTM", "Dense"]


@pytest.mark.parametrize("with_lengths", [False, True])
def test_initial_and_final_states(with_lengths):
    def function(x, lengths, c, h):
        y, state = rnn.fused(swap(x), weights(), lengths if with_lengths else None, (c, h))
        return swap(y), state

    arrays = X, LENGTHS, normal(3, 3), normal(3, 3, seed=1)
    assert kinds(Written(function, *arrays, dynamic=[2, 1, 1, 1]).check()) == ["BlockLSTM"]


@pytest.mark.parametrize("with_lengths", [False, True])
def test_classifier_on_both_final_states(with_lengths):
    def function(x, lengths):
        (_, first), (_, second) = both_ways(swap(x), lengths if with_lengths else None)
        return tf.concat([first[1], second[1]], 1)

    assert kinds(Written(function, X, LENGTHS).check()) == ["Bidirectional"]


def test_directions_that_are_used_apart_and_one_of_which_has_a_state():
    def function(x, lengths, c):
        (ahead, first), (back, second) = both_ways(swap(x), lengths, (None, (c, c)))
        return swap(ahead - back), first, second

    assert "Bidirectional" in kinds(
        Written(function, X, LENGTHS, normal(3, 3), dynamic=[2, 1, 1]).check()
    )


def test_backward_direction_alone_or_started_from_the_forward_one():
    def function(x, lengths):
        _, state = rnn.fused(swap(x), weights("fw"), lengths)
        return rnn.backwards(
            lambda y: rnn.fused(y, weights("bw"), lengths, state), swap(x), lengths
        )

    model = Written(function, X, LENGTHS).check()
    assert [lstm.go_backwards for lstm in model.import_report.lstms] == [False, True]


def raw(x, lengths):
    return rnn.block_lstm(swap(x), weights(), steps=tf.reduce_max(lengths))[6]


def mask(lengths, x):
    return tf.transpose(tf.sequence_mask(lengths, tf.shape(x)[1], x.dtype))[..., None]


def state_at(history, lengths):
    return tf.gather_nd(history, tf.stack([lengths, tf.range(tf.shape(lengths)[0])], 1))


@pytest.mark.parametrize(
    "function",
    [
        raw,
        lambda x, n: raw(x, n) * mask(n + 1, x),
        lambda x, n: raw(x, n) * (1 - mask(n, x)),
        lambda x, n: raw(x, n) * swap(mask(n, x)),
        lambda x, n: [(y := raw(x, n)) * mask(n, x), y],
        lambda x, n: raw(x, n)[-1],
        lambda x, n: state_at(tf.concat([tf.ones_like(raw(x, n)[:1]), raw(x, n)], 0), n),
        lambda x, n: state_at(raw(x, n), n),
        lambda x, n: rnn.backwards(lambda y: rnn.fused(y, weights(), n), swap(x)),
        lambda x, n: rnn.backwards(lambda y: rnn.fused(y, weights()), swap(x), n),
        lambda x, n: rnn.fused(tf.reverse_sequence(swap(x), n, 0, 1), weights(), n),
    ],
    ids=[
        *("unmasked", "other lengths", "inverted mask", "transposed mask", "masked and not"),
        *("last step", "other initial state", "no initial state", "flipped with padding"),
        *("reversed without lengths", "not reversed again"),
    ],
)
def test_lookalikes_keep_their_own_meaning(function):
    model = Written(function, normal(4, 4, 4), np.int32([3, 0, 2, 1])).check()
    assert kinds(model).count("BlockLSTM") == 1
