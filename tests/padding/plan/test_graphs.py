"""Wrapped models that branch, or make new steps, and so lose or misplace a mask in stock Keras."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import close, mask_list, model_of, normal, padded

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

X = normal(2, 3, 2)
SIDES = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 0]], bool)


def mean(steps):
    return layers.GlobalAveragePooling1D()(steps)


def gated(x):
    return x * layers.GlobalAveragePooling1D(keepdims=True)(x) + 1


def with_first_token(x):
    token = ops.ones_like(x[:, :1])
    return layers.Concatenate(axis=1)([token, x + 1])


def attention_pooling(x):
    weights = layers.Softmax(axis=1)(layers.Dense(1)(ops.tanh(x)))
    return ops.sum(weights * x, axis=1)


def transposed(kernel_size, **options):
    convolution = layers.Conv1DTranspose(2, kernel_size, bias_initializer="ones", **options)
    return lambda x: mean(convolution(x + 1))


SUMMARIES = {
    "concatenate": lambda x: mean(layers.Concatenate()([x, x + 1])),
    "concatenate_in_time": lambda x: mean(with_first_token(x)),
    "after_a_summary": lambda x: mean(mean(x)[:, None] + x + 1),
    "gate": lambda x: mean(gated(x)),
    "multiply": lambda x: mean(layers.Multiply()([x + 1, mean(x)[:, None]])),
    "attention": lambda x: mean(layers.Attention()([x + 1, x * 2])),
    "cross_attention": lambda x: mean(layers.MultiHeadAttention(1, 2)(x, x * 2)),
    "attention_pooling": attention_pooling,
    "transposed_same": transposed(3, strides=2, padding="same"),
    "transposed_valid": transposed(3, strides=2),
}


@pytest.mark.parametrize("summary", SUMMARIES.values(), ids=SUMMARIES)
def test_every_branch_gets_the_mask(summary):
    model = model_of(ksl.MaskZero(model_of(summary), np.nan))
    expected = model(X)
    close(model(padded(X, SIDES, np.nan)), expected)
    # After two lengths TensorFlow's graph no longer knows the length.
    for mask in SIDES, np.pad(SIDES, [(0, 0), (0, 1)]):
        close(model.predict_on_batch(padded(X, mask, np.nan)), expected)


def test_one_masked_input_masks_a_merge():
    characters, hints = keras.Input((None, 2)), keras.Input((None, 2))
    word = keras.Model([characters, hints], mean(layers.Add()([characters, hints])))
    words = padded(X, SIDES, 7)[None]
    outputs = ksl.TimeDistributedFF(word)([words, words], mask=[SIDES[None], None])
    close(outputs[0], 2 * X.mean(axis=1))


@pytest.mark.parametrize("merge", [layers.Multiply, lambda: layers.Concatenate(axis=1)])
def test_merging_with_channels_first(merge):
    x, options = keras.Input((2, None)), {"data_format": "channels_first"}
    merged = merge()([x, layers.Conv1D(2, 1, bias_initializer="ones", **options)(x)])
    layer = ksl.MaskZero(keras.Model(x, layers.GlobalAveragePooling1D(**options)(merged)))
    close(layer(padded(X, SIDES, 0).transpose(0, 2, 1)), layer(X.transpose(0, 2, 1)))


def repeated(steps):
    return [layers.GlobalAveragePooling1D(), layers.RepeatVector(steps), layers.Identity()]


@pytest.mark.parametrize("steps", [2, 5])  # 5 is also the padded length
@pytest.mark.parametrize(
    "decoder",
    [
        lambda steps: keras.Sequential(repeated(steps)),
        lambda steps: model_of(*repeated(steps)),
        lambda steps: ksl.MaskZero(keras.Sequential(repeated(steps))),
        lambda steps: keras.Sequential(
            [*repeated(steps), layers.Flatten(), layers.Reshape((steps, 2))]
        ),
    ],
    ids=["sequential", "functional", "wrapped", "reshaped"],
)
def test_steps_that_a_decoder_makes_are_all_real(decoder, steps):
    x, expected = padded(X, SIDES, 0), X.mean(axis=1)
    outputs = model_of(ksl.MaskZero(decoder(steps)))(x)
    close(outputs, np.repeat(expected[:, None], steps, axis=1))
    assert mask_list(outputs) is None
    close(model_of(ksl.MaskZero(), ksl.LastTimeStep(decoder(steps)))(x), expected)


def test_last_step_of_a_model_that_also_returns_a_summary():
    x = keras.Input((None, 2))
    steps = layers.Identity()(x)
    last, average = ksl.LastTimeStep(keras.Model(x, [steps, mean(steps)]))(
        padded(X, SIDES, 7), mask=SIDES
    )
    close(last, X[:, -1])
    close(average, X.mean(axis=1))
