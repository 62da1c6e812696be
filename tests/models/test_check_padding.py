"""`check_padding` names the first layer whose result changes with padding, and only then."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import array, close, model_of, normal, randomise

pytestmark = pytest.mark.one_backend

X = normal(2, 4, 2)
IDS = np.array([[1, 2, 3, 1], [4, 2, 1, 1]], "int32")


def dense(**options):
    return layers.Dense(2, bias_initializer="ones", **options)


def gru(**options):
    return layers.GRU(2, bias_initializer="ones", **options)


def convolution(**options):
    return layers.Conv1D(2, 3, padding="same", **options)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [layers.Masking(), dense(), convolution(name="culprit"), dense()]

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def harmless_change_first():
    x = keras.Input((None, 2))
    h = layers.Masking()(x)
    scores = layers.GlobalMaxPooling1D()(dense()(h) ** 0 - h**2) * 0
    return keras.Model(x, scores + gru(name="culprit")(ops.tanh(h)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: model_of(dense(), gru(name="culprit"), dense()),
        lambda: model_of(layers.Masking(-1), dense(), convolution(name="culprit"), gru()),
        lambda: model_of(keras.Sequential([dense(), layers.AveragePooling1D(2, name="culprit")])),
        lambda: model_of(layers.Masking(), dense(), convolution(name="culprit"), shape=(4, 2)),
        lambda: model_of(layers.Flatten(), dense(name="culprit"), shape=(4, 2)),
        lambda: ksl.from_keras(model_of(dense(), gru(name="culprit"), dense()), None),
        harmless_change_first,
        Subclassed,
    ],
)
def test_the_first_layer_to_change_is_named(make):
    with pytest.raises(ksl.PaddingError, match="'culprit'"):
        ksl.check_padding(make(), X)


def channels_first():
    layer = ksl.BlockLSTM(2, data_format="channels_first", go_backwards=True)
    return model_of(ksl.MaskZero(layer, np.nan), shape=(4, None))


def time_major():
    return model_of(ksl.MaskZero(ksl.BlockLSTM(2, data_format="time_major")))


@pytest.mark.parametrize(
    "make",
    [
        lambda: model_of(layers.Masking(-1), dense(), gru()),
        lambda: model_of(layers.Masking(), gru(), shape=(4, 2)),
        lambda: model_of(ksl.MaskZero(keras.Sequential([dense(), convolution(strides=2)]))),
        lambda: ksl.from_keras(model_of(layers.Masking(), dense(), convolution(), shape=(4, 2))),
        lambda: keras.Sequential([ksl.MaskZero(Subclassed())]),
        channels_first,
        time_major,
    ],
)
def test_a_safe_model_passes(make):
    ksl.check_padding(make(), X)


def test_each_input_gets_its_own_value_and_only_sequences_are_padded():
    shapes = {"z_ids": (None,), "steps": (None, 2), "a_context": (2,)}
    ids, steps, context = (keras.Input(shape, name=name) for name, shape in shapes.items())
    parts = gru()(layers.Embedding(5, 2, mask_zero=True)(ids)), gru()(layers.Masking(7)(steps))
    model = keras.Model([ids, steps, context], layers.add([*parts, context]))
    x = [IDS, X, X[:, 0]]
    ksl.check_padding(model, dict(zip(shapes, x, strict=True)))
    ksl.check_padding(model, x, mask_value=[0, 7, None], time_axis=[1, 1, None])
    with pytest.raises(ksl.PaddingError):
        ksl.check_padding(model, x, mask_value=0)


def test_only_the_stated_sides_are_tried():
    model = model_of(dense(), layers.Conv1D(2, 2, padding="causal"))
    ksl.check_padding(model, X, sides=["right"])
    for side, words in ("left", "on the left"), ("middle", "in the middle"):
        with pytest.raises(ksl.PaddingError, match=words):
            ksl.check_padding(model, X, sides=[side])


def test_state_is_left_as_it_was():
    layer = ksl.BlockLSTM(2, stateful=True)
    model = model_of(ksl.MaskZero(), layer, batch_size=2)
    model(X)
    before = array(layer.states[1]).copy()
    ksl.check_padding(model, X)
    close(layer.states[1], before, 0)


@pytest.mark.parametrize(
    ("last", "metric", "changed"),
    [
        (lambda: dense(), "binary_accuracy", None),
        (lambda: dense(), keras.metrics.RootMeanSquaredError(name="root"), "'root'"),
        (lambda: layers.Conv1D(2, 1), "binary_accuracy", "'binary_accuracy'|'loss'"),
        (lambda: dense(activity_regularizer="l1"), "binary_accuracy", "'loss'"),
    ],
)
def test_targets_bring_in_the_loss_and_metrics(last, metric, changed):
    model, y = model_of(layers.Masking(), last()), (normal(2, 4, 2, seed=1) > 0).astype("float32")
    model.compile(loss="mse", metrics=[metric])
    ksl.check_padding(model, X)
    if changed is None:
        return ksl.check_padding(model, X, y)
    with pytest.raises(ksl.PaddingError, match=changed):
        ksl.check_padding(model, X, y)


def test_targets_go_by_the_outputs_names():
    x = keras.Input((None, 2))
    h = layers.Masking()(x)
    model = keras.Model(x, [dense(name="tags", activation="softmax")(h), gru(name="mood")(h)])
    model.compile(loss={"tags": "sparse_categorical_crossentropy", "mood": "mse"})
    ksl.check_padding(model, X, {"mood": X[:, 0], "tags": IDS % 2})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: model_of(dense()), {"y": X}, "compile the model first"),
        (lambda: model_of(dense()), {"sides": ["up"]}, "`sides` must list"),
        (lambda: model_of(dense()), {"time_axis": [1, 1]}, "one for each of the 1 inputs"),
        (lambda: model_of(lambda x: ops.log(x)), {}, "random or not finite"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        ksl.check_padding(model(), X, **options)


@pytest.mark.parametrize("length", [None, 4])
def test_a_mask_that_a_nested_model_takes_back_raises_no_alarm(length):
    x = keras.Input((length, 2))
    stages = [ksl.MaskZero(), keras.Model(x, ksl.BlockLSTM(2)(x + dense()(x)))]
    ksl.check_padding(model_of(*stages, shape=(length, 2)), X)
    with pytest.raises(ksl.PaddingError, match="result of 'culprit'"):
        ksl.check_padding(model_of(*stages, convolution(name="culprit"), shape=(length, 2)), X)


def test_lists_of_numbers_are_arrays():
    model = model_of(dense(), gru(name="culprit"))
    model.compile(loss="mse")
    with pytest.raises(ksl.PaddingError, match="'culprit'"):
        ksl.check_padding(model, X.tolist(), X[:, 0].tolist())
    with pytest.raises(ValueError, match="each of the model's 1 inputs"):
        ksl.check_padding(model, [X, X])


def test_a_converted_model_is_not_sent_back_to_from_keras():
    stock = model_of(layers.Embedding(5, 3), layers.LSTM(2), shape=(None,), dtype="int32")
    safe = ksl.from_keras(randomise(stock), mask_value=None)
    with pytest.raises(ksl.PaddingError, match="MaskZero") as raised:
        ksl.check_padding(safe, np.array([[1, 2, 3]]))
    assert "from_keras" not in str(raised.value)
