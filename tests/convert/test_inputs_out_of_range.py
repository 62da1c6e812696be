"""What TensorFlow would refuse or compute in 64 bits is never a wrong number here."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_seqlayers as ksl
from tests.convert.oracle import Written, assert_equal, normal, reloaded, variable

ERRORS = (ValueError, tf.errors.InvalidArgumentError)


@pytest.mark.parametrize("steps", [3, 13])
def test_another_length_than_the_files_is_an_error(steps):
    model = Written(
        lambda x: tf.reduce_sum(x, 1) / 6 + x[:, 5], normal(2, 6, 3), dynamic=1
    ).imported()
    derived = keras.Model(model.inputs, keras.layers.Dense(2)(model.output))
    for each in model, derived:
        with pytest.raises(ValueError, match="6"):
            each.predict(normal(2, steps, 3), verbose=0)
    assert derived.get_weights()


LOOKUPS = {
    "embedding": lambda ids: tf.gather(variable("table", 10, 2), ids),
    "gather": lambda ids: tf.gather(2 * variable("table", 10, 2, 2), ids),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_id_outside_the_table_is_an_error_or_under_xla_nan(name):
    graph = Written(LOOKUPS[name], np.int64([[0, 9]]))
    model = reloaded(graph.check())
    for wrong in -1, 10:
        ids = np.int64([[0, 9], [3, wrong]])
        with pytest.raises(ValueError, match="Row 1 has an id"):
            model(ids)
        if keras.backend.backend() == "jax":
            is_nan = np.isnan(model.predict(ids, verbose=0)).reshape(4, -1)
            assert is_nan.all(axis=1).tolist() == is_nan.any(axis=1).tolist() == [0, 0, 0, 1]
        else:
            with pytest.raises(ERRORS, match="Row 1 has an id"):
                model.predict(ids, verbose=0)
    for run in model, model.predict, model.predict_on_batch:
        with pytest.raises(ValueError, match="cannot hold 4294967299"):
            run(np.int64([[2**32 + 3]]))


PICKS = {
    "batched gather": lambda x, at: tf.gather(x, at, batch_dims=1),
    "gather_nd": lambda x, at: tf.gather_nd(x, tf.stack([tf.range(tf.shape(x)[0]), at], 1)),
    "pairs": lambda x, at: tf.gather_nd(x, tf.stack([tf.zeros_like(at), at], 1)),
    "labels": lambda x, at: tf.nn.sparse_softmax_cross_entropy_with_logits(at, x),
}


@pytest.mark.parametrize("name", PICKS)
def test_an_index_outside_its_row_is_an_error_or_under_xla_nan(name):
    x = normal(2, 4)
    model = Written(PICKS[name], x, np.int32([0, 3]), dynamic=1).check()
    for wrong in -1, 4:
        inputs = [x, np.int32([3, wrong])]
        with pytest.raises(ValueError, match="Row 1 has an id"):
            model(inputs)
        if keras.backend.backend() == "jax":
            assert np.isnan(model.predict_on_batch(inputs)).tolist() == [False, True]


@pytest.mark.one_backend
def test_float64_times_are_not_subtracted_in_single_precision():
    times = np.float64([[1.7e9 + 30, 1.7e9]])
    with pytest.raises(ksl.GraphImportError, match="64 bits"):
        Written(lambda t: t @ np.float64([[1], [-1]]), times, dynamic=1).imported()
    graph = Written(lambda t: t @ np.float64([[0.1], [-0.1]]), times - 1.7e9, dynamic=1)
    with pytest.raises(ValueError, match="cannot hold"):
        graph.check().predict(times, verbose=0)


@pytest.mark.one_backend
def test_a_complex_constant_is_an_unsupported_node_with_a_cut():
    def function(x):
        hidden = tf.tanh(x @ variable("w", 3, 3), name="hidden")
        return tf.abs(tf.cast(hidden, "complex64") * tf.constant(1 + 2j, "complex64", name="turn"))

    graph = Written(function, normal(2, 3), dynamic=1)
    with pytest.raises(
        ksl.GraphImportError, match=r"(?s)outputs=\['hidden.*'turn' \(Const\).*complex64"
    ):
        graph.imported()
    hidden = graph.imported(outputs=["hidden"]).predict_on_batch(graph.arrays[0])
    assert_equal(np.abs(hidden) * 5**0.5, graph.expected()[0])


RATES = {
    "unset": lambda: tf.compat.v1.Variable(0.0, False, name="keep"),
    "listed": lambda: tf.unstack(tf.compat.v1.Variable([0.8, 0.7], False), name="keep")[1],
    "default": lambda: tf.compat.v1.placeholder_with_default(tf.compat.v1.Variable(0.8, False), []),
}


@pytest.mark.one_backend
@pytest.mark.parametrize("name", RATES)
def test_a_keep_probability_in_a_variable_is_off_or_is_named_in_a_line_that_works(name, tmp_path):
    x = normal(4, 2, 3)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        keep, scale = RATES[name](), tf.compat.v1.Variable(0.5, name="scale")

        def step(h, x):
            return scale * (h + x) / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))

        steps = tf.compat.v1.placeholder("float32", (None, None, 3))
        tf.identity(tf.scan(step, steps, tf.zeros_like(steps[0])), "y")
        session.run(tf.compat.v1.global_variables_initializer())
        prefix = tf.compat.v1.train.Saver().save(session, str(tmp_path / "model"))
    options = {"outputs": ["y"], "batch_first": False}
    if name != "default":
        with pytest.raises(ksl.GraphImportError, match=r"constants=\{'keep:[01]': 1.0\}") as raised:
            ksl.import_tf_graph(prefix, **options)
        options |= raised.value.options
    want = [sum(0.5 ** (t - s + 1) * x[s] for s in range(t + 1)) for t in range(4)]
    assert_equal(ksl.import_tf_graph(prefix, **options).predict_on_batch(x), np.stack(want))
