"""A converted model on padded data is the stock model on unpadded data."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import (
    COMPILED,
    MASK,
    QUICKEST,
    ROWS,
    array,
    assert_same_step,
    close,
    compile_for_steps,
    no_lost_masks,
    normal,
    once,
    padded,
    randomise,
    reloaded,
    training_step,
)

IDS = np.array([[1, 2, 3], [4, 2, 1], [3, 3, 4]], "int32")
X = normal(3, 3, 2)


def masked_stack(*stages, **options):
    return randomise(
        keras.Sequential([keras.Input((None, 2), **options), layers.Masking(), *stages])
    )


def tagger():
    ids, flags = (
        keras.Input((None,), dtype="int32", name="ids"),
        keras.Input((None, 2), name="flags"),
    )
    h = layers.concatenate([layers.Embedding(5, 2, mask_zero=True)(ids), flags])
    h = layers.Conv1D(3, 3, padding="same")(h)
    h = h + layers.Bidirectional(layers.LSTM(3, return_sequences=True), "sum")(h)
    tags = layers.TimeDistributed(layers.Dense(2), name="tags")(h)
    return keras.Model({"ids": ids, "flags": flags}, tags, name="tagger"), {"ids": IDS, "flags": X}


def seq2seq():
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    embedding = layers.Embedding(5, 2, mask_zero=True)
    memory, *state = layers.LSTM(3, return_sequences=True, return_state=True)(embedding(source))
    query = layers.LSTM(3, return_sequences=True)(embedding(target), initial_state=state)
    context = layers.Attention()([query, memory])
    return keras.Model([source, target], layers.Dense(2)(query * context)), [IDS, IDS[::-1]]


def siamese():
    stages = layers.Masking(), layers.LSTM(2, return_sequences=True, go_backwards=True)
    encoder = keras.Sequential([*stages, layers.GlobalMaxPooling1D()])
    left, right = keras.Input((None, 2)), keras.Input((None, 2))
    return keras.Model([left, right], ops.abs(encoder(left) - encoder(right))), [X, X[::-1] + 1]


def stock_only():
    stages = layers.LSTM(2, "relu", return_sequences=True), layers.Conv1D(2, 2, 2, "same")
    return masked_stack(*stages, layers.Bidirectional(layers.GRU(2))), X


@pytest.mark.parametrize("make", [tagger, seq2seq, *once(siamese, stock_only)])
def test_the_copy_on_padded_data_is_the_model_on_unpadded_data(make, tmp_path):
    model, x = make()
    randomise(model)
    expected = model.predict_on_batch(x)
    y, keeps_time = normal(*expected.shape), expected.ndim == 3
    compile_for_steps(model, **QUICKEST)
    expected_step = training_step(model, x, y)

    copy = ksl.from_keras(model)
    assert copy.name == model.name
    assert [layer.name for layer in copy.layers] == [layer.name for layer in model.layers]
    assert not set(map(id, copy.weights)) & set(map(id, model.weights))
    mask = MASK[ROWS]
    x = keras.tree.map_structure(lambda values: padded(values, mask, 0), x)
    if keeps_time:
        expected, y = padded(expected, mask, 0), padded(y, mask, 9)
    loaded = reloaded(copy, tmp_path)
    assert type(loaded) is type(copy)
    close(copy(x), expected)
    compile_for_steps(loaded, **COMPILED[-1])
    assert_same_step(training_step(loaded, x, y), expected_step)


@no_lost_masks
def test_the_copy_loads_without_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="does not support masking"):
        model = masked_stack(layers.Conv1D(2, 2))
    reloaded(ksl.from_keras(model), tmp_path)(X)


def per_step(*stages):
    return layers.TimeDistributed(keras.Sequential(stages))


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: layers.LSTM(2, dropout=0.5, unit_forget_bias=False, unroll=True), ksl.BlockLSTM),
        (lambda: layers.LSTM(2, activity_regularizer="l1", bias_regularizer="l2"), ksl.BlockLSTM),
        (lambda: layers.LSTM(2, recurrent_activation="hard_sigmoid"), ksl.BlockLSTM),
        (lambda: layers.LSTM(2, activation="gelu"), layers.LSTM),
        (lambda: layers.LSTM(2, use_bias=False), layers.LSTM),
        (lambda: layers.LSTM(2, recurrent_dropout=0.5), layers.LSTM),
        (lambda: layers.Bidirectional(layers.SimpleRNN(2)), ksl.Bidirectional),
        (
            lambda: layers.Bidirectional(
                layers.LSTM(2), backward_layer=layers.GRU(3, go_backwards=True)
            ),
            ksl.Bidirectional,
        ),
        (lambda: per_step(layers.Dense(2)), ksl.TimeDistributedFF),
        (lambda: per_step(layers.BatchNormalization()), layers.TimeDistributed),
        (
            lambda: layers.TimeDistributed(layers.Dense(2, activity_regularizer="l1")),
            layers.TimeDistributed,
        ),
        (lambda: layers.Masking(-1), ksl.MaskZero),
        (lambda: ksl.LastTimeStep(layers.LSTM(2, return_sequences=True)), ksl.LastTimeStep),
    ],
)
def test_ours_take_the_place_only_of_what_computes_the_same(make, kind):
    model = randomise(keras.Sequential([keras.Input((3, 2)), make()]))
    copy = ksl.from_keras(model, None)
    assert type(copy.layers[0]) is kind
    close(copy(X), model(X))
    close(sum(copy.losses), sum(model.losses))
    for weight, expected in zip(copy.get_weights(), model.get_weights(), strict=True):
        close(weight, expected)


def test_what_is_frozen_stays_frozen():
    both = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
    model = masked_stack(both, per_step(layers.Dense(2), layers.Dense(2)), layers.Dense(2))
    both.backward_layer.trainable = model.layers[2].layer.layers[0].trainable = False
    model.layers[3].bias.trainable = False
    flags = [weight.trainable for weight in ksl.from_keras(model).weights]
    assert flags == [weight.trainable for weight in model.weights]


def test_state_and_adapted_statistics_carry_over():
    scale = layers.Normalization()
    scale.adapt(3 * X + 1)
    model = masked_stack(scale, layers.LSTM(2, stateful=True), batch_size=3)
    model(X)
    copy = ksl.from_keras(model)
    for _ in range(2):
        close(copy(X), model(X))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="strings")
def test_a_vocabulary_carries_over():
    text, vectorizer = ops.array(["a b c", "c"], "string"), layers.TextVectorization()
    vectorizer.adapt(text)
    stages = vectorizer, layers.Embedding(9, 2, mask_zero=True), layers.GlobalMaxPooling1D()
    model = keras.Sequential([keras.Input((), dtype="string"), *stages])
    close(ksl.from_keras(model)(text)[1:], model(text[1:]))


def test_custom_code_need_not_be_registered():
    class Gain(layers.Layer):
        def __init__(self, start, **kwargs):
            super().__init__(**kwargs)
            self.start, self.dense = start, layers.Dense(2)

        def call(self, x):
            return self.dense(x) * self.start

    stages = Gain(3), layers.Lambda(lambda x: ops.tanh(x)), layers.Dense(2, lambda x: ops.sin(x))
    model = masked_stack(*stages, layers.GlobalAveragePooling1D())
    close(ksl.from_keras(model)(padded(X, MASK, 0))[ROWS.nonzero()[0][-1]], model(X)[-1])


def test_outputs_keep_their_names_and_an_optional_input_may_be_missing():
    class Shift(layers.Layer):
        def call(self, x, by=None):
            return x if by is None else x + by

    x, by = keras.Input((None, 2)), keras.Input((2,), optional=True)
    h = layers.Masking()(x)
    pooled = Shift(name="pooled")(layers.GlobalMaxPooling1D()(h), by)
    copy = ksl.from_keras(keras.Model([x, by], [pooled, layers.Dense(1, name="steps")(h)]))
    assert copy.output_names == ["pooled", "steps"]
    close(array(copy([ops.array(padded(X, MASK, 0)), None])[0])[ROWS], X.max(axis=1))


def test_a_mask_may_come_from_outside_and_goes_on():
    stock = randomise(
        keras.Sequential([keras.Input((None, 2)), layers.Conv1D(2, 3, padding="same")])
    )
    copy, x = ksl.from_keras(stock, None), keras.Input((None, 2))
    expected = array(stock(X))
    close(copy(padded(X, MASK, np.nan), mask=MASK), padded(expected, MASK, 0))
    outer = keras.Model(x, ksl.LastTimeStep()(2 * copy(ksl.MaskZero(mask_value=9)(x))))
    close(array(outer(padded(X, MASK, 9)))[ROWS], 2 * expected[:, -1])


class Tied(layers.Layer):
    def __init__(self, other, **kwargs):
        super().__init__(**kwargs)
        self.other = other

    def call(self, x):
        return self.other(x)

    def get_config(self):
        return {**super().get_config(), "other": keras.saving.serialize_keras_object(self.other)}

    @classmethod
    def from_config(cls, config):
        return cls(**config | {"other": keras.saving.deserialize_keras_object(config["other"])})


class Unsaveable(Tied):
    def get_config(self):
        return {}


class OwnStep(keras.Sequential):
    def train_step(self, *args):
        return super().train_step(*args)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Dense(2), "must be a Sequential or Functional model.*MaskZero"),
        (lambda: OwnStep([keras.Input((2,)), layers.Dense(2)]), "training step of its own"),
        (lambda: keras.Sequential([layers.Dense(2)]), "must be built"),
        (
            lambda: masked_stack(dense := layers.Dense(2), Tied(dense)),
            "would train them separately",
        ),
        (
            lambda: masked_stack(layers.AdaptiveMaxPooling1D(2, name="pool")),
            "Padding would reach 'pool'",
        ),
    ],
)
def test_what_cannot_be_converted_is_named(make, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        ksl.from_keras(model)


def test_training_the_copy_leaves_the_model_usable():
    stock = keras.Sequential([keras.Input((None, 2), batch_size=1), layers.Masking()])
    stock.add(layers.GRU(2, stateful=True))
    before = [ops.convert_to_numpy(ops.copy(variable)) for variable in stock.variables]
    safe = ksl.from_keras(stock)
    safe.compile("sgd", "mse")
    safe.train_on_batch(np.ones((1, 2, 2), "float32"), np.ones((1, 2), "float32"))
    for variable, value in zip(stock.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


def test_a_layer_with_no_config_is_copied():
    stock = randomise(masked_stack(Unsaveable(layers.Dense(2))))
    copy = ksl.from_keras(stock)
    close(copy(X), stock(X))
    assert not set(map(id, copy.weights)) & set(map(id, stock.weights))
