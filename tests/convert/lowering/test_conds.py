import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_seqlayers as ksl
from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written, assert_equal, integers, normal, reloaded, variable

X = normal(3, 5, 4)
both_versions = pytest.mark.parametrize("v2", [False, True], ids=["Switch", "If"])


def decode(scores, lengths):
    return rnn.crf_decode(scores, variable("transitions", 4, 4), lengths)


@both_versions
def test_crf_decodes_at_every_length(v2):
    graph = Written(decode, X, np.int32([5, 1, 3]), v2=v2)
    model = graph.imported()
    assert model.import_report.rows_independent
    others = [(X[:, :1], np.int32([1, 1, 0])), (X[:, :2], np.int32([2, 0, 1]))]
    graph.check(*others, model=reloaded(model))


def test_crf_scores_a_path_at_every_length():
    def function(scores, tags):
        def one():
            places = tf.concat([tf.range(tf.shape(tags)[0])[:, None], tags], 1)
            return tf.gather_nd(tf.squeeze(scores, [1]), places)

        def many():
            return tf.reduce_sum(tf.gather(scores, tags, batch_dims=2), 1)

        return tf.cond(tf.equal(tf.shape(scores)[1], 1), one, many)

    tags = integers(4, 3, 5)
    Written(function, X, tags).check((X[:, :1], tags[:, :1]))


@pytest.mark.parametrize("steps", [1, 3])
def test_a_known_length_leaves_one_branch(steps):
    graph = Written(decode, X[:, :steps], np.int32([steps, 1, 1]))
    model = graph.check(model=graph.imported(inputs={"in0": (None, steps, 4), "in1": (None,)}))
    assert not any("cond" in getattr(layer, "op_names", ()) for layer in model.layers)


@both_versions
def test_branch_that_cannot_run_at_the_other_sizes(v2):
    def function(x):
        def padded():
            return tf.concat([x, tf.zeros([tf.shape(x)[0], 4 - tf.shape(x)[1], 4])], 1)

        fitted = tf.cond(tf.shape(x)[1] < 4, padded, lambda: x[:, :4] * x[:, 3:4])
        return fitted, tf.cond(tf.shape(x)[1] > 2, lambda: 1.0, lambda: 2.0) * x

    Written(function, X, v2=v2).check((X[:, :2],))


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="XLA serves TensorFlow and JAX")
def test_xla_predicts_and_trains_at_lengths_that_take_either_branch():
    def function(x):
        def padded():
            return tf.concat([y, tf.zeros([tf.shape(x)[0], 4 - tf.shape(x)[1], 4])], 1)

        y = x @ variable("w", 4, 4)
        return tf.cond(tf.shape(x)[1] < 4, padded, lambda: tf.tanh(y[:, :4]) * y[:, 3:4])

    graph = Written(function, X)
    model, plain = graph.imported(), graph.imported()
    model.compile("sgd", "mse", jit_compile=True)
    plain.compile("sgd", "mse", run_eagerly=True, jit_compile=False)
    batches = [X[:, :steps] for steps in (5, 3, 2, 4)]
    for x in batches:
        assert_equal(model.predict_on_batch(x), graph.expected(x))
    for x in batches:
        assert_equal(model.train_on_batch(x, X[:, :4]), plain.train_on_batch(x, X[:, :4]))
    assert_equal(model.get_weights(), plain.get_weights())


def test_lstm_in_a_branch():
    def function(x):
        weights = rnn.lstm_weights("lstm", 4, 4)
        return tf.cond(tf.shape(x)[0] > 1, lambda: rnn.fused(x, weights)[0], lambda: x)

    Written(function, X).check((X[:1],))


@pytest.mark.one_backend
@both_versions
def test_cond_on_data_is_refused_with_a_cut(v2):
    def function(x):
        y = tf.exp(x)
        return tf.tanh(tf.cond(tf.reduce_sum(y) > 0, lambda: y + 1, lambda: y - 1, name="choice"))

    pattern = r"'choice.*depends on the data.*outputs=\[.*'Exp:0'.*inputs=\['choice"
    with pytest.raises(ksl.GraphImportError, match=pattern):
        Written(function, X, v2=v2).imported()


@pytest.mark.one_backend
def test_call_that_takes_the_second_result_of_another():
    def function(x):
        second = tf.function(lambda y: (y + 1, y * 2))(x)[1]
        return tf.function(tf.tanh)(second)

    Written(function, normal(2, 3), v2=True).check()


@pytest.mark.one_backend
@pytest.mark.parametrize("v2", [False, True])
def test_a_constant_condition_has_the_value_that_tensorflow_gives_it(v2):
    """NumPy's 0.5 // 0.1 is 4."""

    def function(x):
        return tf.cond(tf.constant(0.5) // 0.1 > 4.5, lambda: x + 1, lambda: x - 1)

    Written(function, normal(3, 2), v2=v2).check()
