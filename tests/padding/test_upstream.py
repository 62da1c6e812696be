"""With no wrapper, a layer of ours takes a lost mask back, or refuses."""

import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import (
    COMPILED,
    EAGER,
    MASK,
    ROWS,
    array,
    assert_padding_is_ignored,
    close,
    normal,
    padded,
    reloaded,
)

X = normal(3, 3, 2)


def dense(*args):
    return layers.Dense(2, *args, bias_initializer="ones")


def around(between):
    x = keras.Input((None, 2))
    h = ksl.TimeDistributedFF(dense())(ksl.MaskZero(mask_value=np.nan)(x))
    return keras.Model(x, ksl.BlockLSTM(2, return_sequences=False, name="reader")(between(h)))


def gated(h):
    gate = dense("sigmoid")(h)
    return gate * ksl.BlockLSTM(2)(h) + (1 - gate) * h


def nested(h):
    inner = keras.Input((None, 2))
    return keras.Model(inner, inner + dense()(inner))(h)


RIGHT = {
    "residual": lambda h: h + ksl.BlockLSTM(2)(h),
    "gated": gated,
    "concatenated": lambda h: ops.concatenate([h, ops.tanh(h)], -1),
    "stock_recurrent": lambda h: layers.GRU(2, return_sequences=True)(h),
    "stock_per_step": lambda h: layers.TimeDistributed(dense())(h),
    "pointwise": lambda h: layers.Conv1D(2, 1, bias_initializer="ones")(h),
    "stepwise_lambda": lambda h: layers.Lambda(lambda x: x + 1, lambda shape: shape)(h),
    "nested": nested,
}
REFUSED = {
    "Conv1D": lambda h: layers.Conv1D(2, 3, padding="same")(h),
    "MaxPooling1D": lambda h: layers.MaxPooling1D(2)(h),
    "Mean": lambda h: h - ops.mean(h, axis=1, keepdims=True),
    "GRU": lambda h: layers.GRU(2, return_sequences=True)(h + 1),
    "BatchNormalization": lambda h: layers.BatchNormalization()(h + 1),
}


@pytest.mark.parametrize("name", RIGHT)
def test_the_mask_is_taken_back(name):
    # Eager code is the quicker on TensorFlow. In a graph, Keras's `TimeDistributed` is wrong there.
    is_eager = keras.backend.backend() == "tensorflow" and name != "gated"
    assert_padding_is_ignored(around(RIGHT[name]), X, runs=[EAGER] if is_eager else COMPILED[:1])


def test_the_way_back_to_the_mask_is_saved(tmp_path):
    model = around(gated)
    close(array(reloaded(model, tmp_path)(padded(X, MASK, np.nan)))[ROWS], model(X))


@pytest.mark.parametrize("name", REFUSED)
def test_what_lets_padding_in_is_named_and_a_wrapper_cures_it(name):
    model, x = around(REFUSED[name]), padded(X, MASK, np.nan)
    with pytest.raises(ksl.PaddingError, match=rf"'reader'.*\({name}\).*MaskZero"):
        model.predict_on_batch(x)
    for safe in ksl.MaskZero(model, None), ksl.from_keras(model):
        close(array(safe(x))[ROWS], safe(X))


def test_a_user_can_say_where_a_mask_ends():
    convolution = layers.Conv1D(2, 3, padding="same")
    model = around(lambda h: convolution(ksl.MaskZero(mask_value=None, keep_mask=False)(h)))
    steps = padded(array(model.layers[2](X)), MASK, 0)
    close(model(padded(X, MASK, np.nan)), model.get_layer("reader")(convolution(steps)))


@pytest.mark.parametrize("masked", [False, True])
def test_a_format_that_contradicts_the_input_is_refused(masked):
    x = keras.Input((2, None))
    x = ksl.MaskZero(data_format="channels_first")(x) if masked else x
    with pytest.raises(ksl.PaddingError, match=r"'last'.*channels_last.*axes \(0, 2\)"):
        ksl.LastTimeStep(name="last")(ksl.BlockLSTM(3, data_format="channels_first")(x))


def with_nested_reader(between, wrap=lambda model: model):
    steps, x = keras.Input((None, 2)), keras.Input((None, 2))
    last = ksl.LastTimeStep(name="reader")(between(steps))
    inner = keras.Sequential([keras.Input((None, 2)), keras.Model(steps, last)])
    return keras.Model(x, wrap(inner)(ksl.MaskZero(mask_value=np.nan)(x)))


@pytest.mark.parametrize("name", ["Conv1D", "GRU"])
def test_padding_that_gets_in_within_a_nested_model_is_refused(name):
    x, between = padded(X, MASK, np.nan), REFUSED[name]
    with pytest.raises(ksl.PaddingError, match=r"'reader'.*Wrap the nested model"):
        with_nested_reader(between).predict_on_batch(x)
    safe = with_nested_reader(between, lambda model: ksl.MaskZero(model, None))
    close(array(safe(x))[ROWS], safe(X))


KEPT = {
    "dense": lambda h: layers.Dropout(0.5)(dense()(h)),
    "merged": lambda h: layers.Add()([h, ksl.BlockLSTM(2)(dense()(h))]),
    "residual": RIGHT["residual"],
    "gated": gated,
    "masked_again": lambda h: ksl.MaskZero()(h + 1),
    "attention": lambda h: layers.Add()([h, layers.MultiHeadAttention(1, 2)(h, h)]),
    "taken_back": lambda h: gated(ksl.MaskZero()(h)),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_nested_model_takes_the_mask_that_it_is_handed(name):
    model = with_nested_reader(KEPT[name])
    close(model.predict_on_batch(padded(X, MASK, np.nan))[ROWS], model(X))


@pytest.mark.one_backend
def test_a_refusal_is_not_saved_but_worded_again(tmp_path):
    stack = [ksl.MaskZero(), layers.Conv1D(2, 3, name="mixer"), ksl.BlockLSTM(2)]
    keras.Sequential([keras.Input((None, 2)), *stack]).save(tmp_path / "stack.keras")
    x = keras.Input((None, 2))
    keras.Model(x, stack[2](stack[1](stack[0](x)))).save(tmp_path / "graph.keras")
    for path in tmp_path.iterdir():
        assert "padding, and" not in zipfile.Path(path, "config.json").read_text()
        with pytest.raises(ksl.PaddingError, match="'mixer'"):
            keras.saving.load_model(path)(np.ones((1, 4, 2), "float32"))
