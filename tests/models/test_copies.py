"""Clones, saved files and nested models stay exact."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlayers as ksl
from tests.helpers import about, about_each, once, randomise, reloaded
from tests.rows import draw, draw_ids, pad, scores

X = draw(3)


def stack():
    return [
        keras.Input((None, 3)),
        layers.Masking(),
        layers.Conv1D(2, 2, 2, "same"),
        layers.GlobalMaxPooling1D(),
    ]


def branches():
    x = keras.Input((None, 3))
    h = layers.LSTM(2, return_sequences=True)(layers.Masking()(x))
    h = layers.LSTM(2, return_sequences=True)(h + layers.Dense(2)(h)) + layers.Dense(2)(x)
    return ksl.from_keras(keras.Model(x, layers.GlobalMaxPooling1D()(h)))


MODELS = {
    "sequential": lambda: ksl.Sequential(stack()),
    "converted": lambda: ksl.from_keras(keras.Sequential(stack())),
    "branches": branches,
    "nested": lambda: ksl.Sequential([keras.Input((None, 3)), ksl.Sequential(stack()[1:])]),
}


@pytest.mark.parametrize(
    "name",
    ["sequential", *once(*list(MODELS)[1:])],
)
def test_a_clone_and_a_saved_file_are_exact_and_still_compiled(name, tmp_path):
    model, y = randomise(MODELS[name]()), draw(2, [5])[0]
    model.compile("sgd", "mse", metrics=["mae"])
    want = np.concatenate([model.predict_on_batch(row[None]) for row in X])
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for copy in clone, reloaded(model, tmp_path):
        assert isinstance(copy, ksl.Model)
        assert type(copy) is type(model)
        about(copy.predict_on_batch(pad(X, left=True)), want)
        about(scores(copy, X, y), [np.mean((want - y) ** 2), np.abs(want - y).mean()])


@pytest.mark.one_backend
def test_constants_survive_a_clone_and_a_file(tmp_path):
    x = keras.Input((None, 3))
    model = ksl.Model(x, layers.Dense(2)(x), constants={"alphabet": np.array(["a", "é"])})
    for copy in (
        keras.models.clone_model(model),
        reloaded(model, tmp_path),
        ksl.from_keras(model, None),
    ):
        assert copy.constants["alphabet"].tolist() == ["a", "é"]
    assert not ksl.Model(x, model(x)).constants


@pytest.mark.one_backend
def test_sequential_has_kerass_interface(tmp_path, capsys):
    model, ids = ksl.Sequential(name="tagger"), draw_ids(5)
    for layer in layers.Embedding(5, 3), layers.Conv1D(2, 3, padding="same"), layers.Dense(7):
        model.add(layer)
    assert (model.built, model.pop().units) == (False, 7)
    got = model.predict(ids, verbose=0)  # which builds it
    assert (model.input_shape, model.output_shape, len(model.layers)) == (
        (None, None),
        (None, None, 2),
        2,
    )
    plain = keras.Sequential(model.layers)
    about_each(got, [plain.predict_on_batch(row[None])[0] for row in ids])
    model.add(layers.GlobalMaxPooling1D(name="pool"))
    about(model.predict(ids, verbose=0), [row.max(0) for row in got])
    model.summary()
    assert "pool" in capsys.readouterr().out
    model.save_weights(path := tmp_path / "own.weights.h5")
    plain.load_weights(path)
    assert reloaded(model, tmp_path).name == "tagger"


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["sequential", "branches"])
def test_a_legacy_file_which_would_load_as_a_plain_model_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"\.keras"):
        MODELS[name]().save(tmp_path / "model.h5")


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="traced by TensorFlow")
def test_an_export_is_exact(tmp_path):
    import tensorflow as tf

    model = randomise(ksl.Sequential([*stack()[:-1], ksl.BlockLSTM(2, return_sequences=False)]))
    model.export(tmp_path / "model", verbose=False)
    exported = tf.saved_model.load(tmp_path / "model")
    about(exported.serve(pad(X, left=True)), model.predict(X, verbose=0))
