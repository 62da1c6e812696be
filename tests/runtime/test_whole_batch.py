"""No `predict` cuts a batch that must stay whole, whichever model the imported layers are in."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written, assert_equal, normal, reloaded
from tests.runtimes import ROUTES

BACKEND = keras.backend.backend()
X = normal(70, 4)
REMEDY = "batches of 32 along axis 0.*batch_size=70"


def centred(x):
    hidden = rnn.dense("before", tf.sin(x), 4)
    return rnn.dense("after", hidden - tf.reduce_mean(hidden, 0), 2)


@pytest.fixture(scope="module")
def graph():
    return Written(centred, X, dynamic=1)


def with_new_head(model, layer="after"):
    return keras.Model(model.inputs[0], keras.layers.Identity()(model.get_layer(layer).output))


def in_functional(model):
    x = keras.Input((4,))
    return keras.Model(x, model(x))


class Subclassed(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


def assert_guarded(model, x, expected):
    """Refused before and after the model is compiled for a batch, and each remedy works."""
    for _ in range(2):
        with pytest.raises(ValueError, match=REMEDY):
            model.predict(x, verbose=0)
        assert_equal(model.predict_on_batch(x), expected)
    assert_equal(model.predict(x, batch_size=70, verbose=0), expected)


@pytest.mark.parametrize(
    "derive",
    [
        with_new_head,
        in_functional,
        lambda model: keras.Sequential([model]),
        Subclassed,
        lambda model: reloaded(with_new_head(model)),
        lambda model: with_new_head(reloaded(model)),
    ],
    ids=["new head", "nested", "sequential", "subclassed", "saved", "from a saved one"],
)
def test_a_derived_model_keeps_the_guard(graph, derive):
    assert_guarded(derive(graph.imported()), X, graph.expected())


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_the_guard_holds_whatever_ran_before(graph, steps_per_execution):
    model = with_new_head(graph.imported())
    for _ in range(2):
        model.compile(keras.optimizers.SGD(0.0), "mse", steps_per_execution=steps_per_execution)
        model.fit(X, X[:, :2], validation_split=0.5, verbose=0)
        for rows in 32, 6, 70:
            assert_equal(model.predict(X[:rows], rows, verbose=0), graph.expected(X[:rows]))
        with pytest.raises(ValueError, match=REMEDY):
            model.predict(X, verbose=0)


def test_a_refusal_leaves_the_callers_callbacks_as_they_were(graph):
    model = with_new_head(graph.imported())
    callbacks = keras.callbacks.CallbackList(model=model)
    with pytest.raises(ValueError, match=REMEDY):
        model.predict(X, callbacks=callbacks)
    assert_equal(model.predict(X, 70, callbacks=callbacks), graph.expected())


def test_whole_batches_are_not_refused(graph):
    model, parts = with_new_head(graph.imported()), np.split(X, 2)
    expected = np.concatenate([graph.expected(part)[0] for part in parts])
    assert_equal(model.predict(((part,) for part in parts), steps=2, verbose=0), expected)
    assert_equal(model.predict(X[:32], verbose=0), graph.expected(X[:32]))


def test_the_layers_before_the_coupling_are_not_guarded(graph):
    model = with_new_head(graph.imported(), "before")
    expected = Written(lambda x: rnn.dense("before", tf.sin(x), 4), X, dynamic=1).expected()
    assert_equal(model.predict(X, verbose=0), expected)


def test_a_model_that_only_calls_a_guarded_one_from_a_callback_is_not_guarded(graph):
    imported, other = graph.imported(), keras.Sequential([keras.layers.Identity()])
    callback = keras.callbacks.LambdaCallback(on_predict_batch_begin=lambda _, logs: imported(X))
    assert_equal(other.predict(X, callbacks=[callback], verbose=0), X)


def lstm(x):
    return rnn.fused(x, rnn.lstm_weights("lstm", 4, 3))[0]


@pytest.mark.parametrize(
    "function",
    [
        lstm,
        lambda x: rnn.dynamic_rnn(rnn.gru_cell("gru", 4, 4), x, x[0])[0],
        lambda x: rnn.dense("head", lstm(rnn.swap(x)), 2),
        lambda x: x + tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None, None],
        lambda x: tf.concat([x[1:], x[:1]], 0),
    ],
    ids=["time-major LSTM", "time-major loop", "time-major output", "position", "rows rotated"],
)
def test_each_reason_for_a_whole_batch_is_guarded(function):
    graph = Written(function, normal(70, 2, 4))
    model = graph.imported(batch_first=False)
    assert_guarded(keras.Model(model.input, model.output), *graph.arrays, graph.expected())


def test_a_fixed_batch_size_may_be_cut_to_that_size():
    graph = Written(centred, X[:35], dynamic=0)
    expected = np.concatenate([graph.expected(part)[0] for part in np.split(X, 2)])
    for model in graph.imported(), reloaded(with_new_head(graph.imported())):
        assert_equal(model.predict(X, 35, verbose=0), expected)


def test_a_graph_for_one_row_never_mixes_several():
    graph = Written(lambda x: x / tf.reduce_max(tf.abs(x)), X[:1], dynamic=0)
    expected = np.concatenate([graph.expected(row[None])[0] for row in X[:5]])
    for model in graph.imported(), reloaded(graph.imported()):
        with pytest.raises(ValueError, match="written for batches of 1,"):
            model.predict_on_batch(X[:5])
        assert_equal(model.predict(X[:5], verbose=0), expected)
        assert_equal(model.predict(X, 2, verbose=0, steps=2), expected[:4])


def test_a_fixed_batch_size_takes_no_other_number_of_rows():
    graph = Written(lambda x: x - tf.reduce_sum(x, 0) / 35, X[:35], dynamic=0)
    model = graph.imported()
    for rows, batch_size in (20, None), (70, None), (50, 35):
        with pytest.raises(ValueError, match=r"written for batches of 35,.*batch_size=35"):
            model.predict(X[:rows], batch_size, verbose=0)
    assert_equal(model.predict(X[:35], verbose=0), graph.expected())


@pytest.mark.parametrize("size", [1, 35])
def test_a_derived_model_takes_no_other_number_of_rows_and_keeps_its_weights(size):
    graph = Written(lambda x: rnn.dense("after", x / tf.reduce_max(x), 2), X[:size], dynamic=0)
    model, x, y = reloaded(with_new_head(graph.imported())), X[:20], X[:20, :2]
    model.compile(keras.optimizers.SGD(0.0, momentum=0.5), "mse", metrics=["mae"])
    for run in (
        lambda: model(x),
        lambda: model.predict(x, verbose=0),
        lambda: model.predict(X, 20, verbose=0),
        lambda: model.evaluate(x, y, verbose=0),
        lambda: model.fit(x, y, verbose=0),
    ):
        with pytest.raises(ValueError, match=f"written for batches of {size},"):
            run()
    model.fit(X, X[:, :2], size, verbose=0)
    assert_equal(model.predict(X[:size], size, verbose=0), graph.expected())
    # By now TensorFlow may have a graph for any number of rows, which fails in its own words.
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        model.predict_on_batch(x)


def test_predict_takes_a_tensorflow_tensor_on_any_backend(graph):
    assert_equal(graph.imported().predict(tf.constant(X), verbose=0), graph.expected())


@pytest.mark.parametrize("export", ROUTES.get(BACKEND, []))
def test_a_guarded_model_exports(graph, export, tmp_path):
    model = with_new_head(graph.imported())
    assert_guarded(model, X, graph.expected())
    assert_equal(export(model, tmp_path)(X), graph.expected())


def test_predict_runs_its_callbacks_around_the_one_batch(graph, capsys):
    events = []
    callback = keras.callbacks.LambdaCallback(
        on_predict_begin=lambda _: events.append("begin"),
        on_predict_batch_begin=lambda batch, logs: events.append(batch),
        on_predict_batch_end=lambda _, logs: events.append(np.shape(logs["outputs"])),
        on_predict_end=lambda _: events.append("end"),
    )
    model = graph.imported()
    assert_equal(model.predict(X, callbacks=[callback]), graph.expected())
    assert model.stop_predicting is False
    assert events == ["begin", 0, (70, 2), "end"]
    assert "1/1" in capsys.readouterr().out


def test_predict_takes_the_rows_that_steps_asks_for(graph):
    model = graph.imported()
    assert_equal(model.predict(X, 10, 0, steps=4), graph.expected(X[:40]))
    assert_equal(model.predict(X, verbose=0, steps=4), graph.expected())
    with pytest.raises(ValueError, match="along axis 0"):
        Written(lstm, normal(9, 2, 4)).imported(batch_first=False).predict(normal(9, 2, 4), 2, 0, 2)
