"""Stock layers and stacks of them, handed to a wrapper as they are, in `predict` and `fit`."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from keras_seqlayers import MaskZero
from tests.helpers import (
    COMPILED,
    MASK,
    MASK_WITHOUT_HOLES,
    array,
    assert_padding_is_ignored,
    close,
    column,
    mask_list,
    model_of,
    no_lost_masks,
    normal,
    padded,
    padded_like,
)

pytestmark = no_lost_masks

X = normal(3, 3, 2)


def sequential(*stack):
    return keras.Sequential(stack)


def attention_pooling():
    x = keras.Input((None, 2))
    weights = layers.Softmax(axis=1)(layers.Dense(1)(x))
    return keras.Model(x, ops.sum(weights * x, axis=1))


def transformer_block():
    x = keras.Input((None, 2))
    y = x + layers.MultiHeadAttention(5, 2)(x, x)
    y = y + layers.MultiHeadAttention(1, 2)(y, y)
    return keras.Model(x, layers.GlobalAveragePooling1D()(y))


ANY_PADDING = {
    "LSTM": lambda: layers.LSTM(2, return_sequences=True),
    "GRU, final": lambda: layers.GRU(2),
    "Bidirectional": lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True)),
    "Bidirectional, final": lambda: layers.Bidirectional(layers.SimpleRNN(2)),
    "stacked": lambda: sequential(layers.GRU(2, return_sequences=True), layers.LSTM(2)),
    "stock TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
    "mean": layers.GlobalAveragePooling1D,
    "maximum": layers.GlobalMaxPooling1D,
    "maximum, kept axis": lambda: sequential(
        layers.GlobalMaxPooling1D(keepdims=True), layers.Flatten()
    ),
    "softmax": layers.Softmax,
    "attention pooling": attention_pooling,
    "transformer": transformer_block,
    "transposed": lambda: sequential(
        layers.Permute((2, 1)),
        ksl.BlockLSTM(2, data_format="channels_first"),
        layers.Permute((2, 1)),
    ),
}


# A window over a hole sees a zero where the unpadded sequence has its next step.
END_PADDING = {
    "same": lambda: sequential(
        *(layers.Conv1D(2, 3, 1, "same", bias_initializer="ones") for _ in "ab")
    ),
    "causal": lambda: layers.Conv1D(2, 2, padding="causal", dilation_rate=2),
    "valid": lambda: sequential(layers.Conv1D(2, 2), layers.GlobalAveragePooling1D()),
    "windows": lambda: sequential(layers.MaxPooling1D(2, 1), layers.GlobalAveragePooling1D()),
    "mean windows": lambda: layers.AveragePooling1D(3, 1, "same"),
    "upsampled": lambda: sequential(layers.UpSampling1D(2), layers.GRU(2)),
}


@pytest.mark.parametrize("name", [*ANY_PADDING, *END_PADDING])
def test_stock_layers_give_the_unpadded_result(name):
    layer = (ANY_PADDING | END_PADDING)[name]()
    mask = MASK if name in ANY_PADDING else MASK_WITHOUT_HOLES
    # Stock TimeDistributed needs a known length.
    model = model_of(MaskZero(layer, np.nan), shape=(5 if "Time" in name else None, 2))
    close(model.predict_on_batch(padded(X, mask, np.nan)), padded_like(layer(X), mask))


def test_strided_windows_shorten_the_mask():
    layer = sequential(layers.Conv1D(2, 2, strides=2), layers.Dense(2, bias_initializer="ones"))
    x = np.pad(normal(1, 5, 2), [(0, 0), (0, 3), (0, 0)])
    outputs = MaskZero(layer)(x)
    assert mask_list(outputs) == [[1, 1, 0, 0]]
    close(outputs[:, :2], layer(x[:, :5]))


def test_a_deep_model_trains_as_unpadded():
    stack = sequential(
        layers.Conv1D(2, 2, padding="same", activity_regularizer="l2"),
        layers.BatchNormalization(),
        layers.GRU(2, return_sequences=True),
        layers.GlobalMaxPooling1D(),
    )
    model = model_of(MaskZero(stack, np.nan))
    assert_padding_is_ignored(model, X, MASK_WITHOUT_HOLES, runs=COMPILED)


def test_self_attention_by_keyword():
    attention, x = layers.MultiHeadAttention(2, 2), ops.convert_to_tensor(padded(X, MASK, np.nan))
    outputs = MaskZero(attention, np.nan)(x, value=x)
    close(outputs, padded(array(attention(X, X)), MASK, 0))


def test_no_mask_is_echoed_onto_a_pooled_output_of_the_masks_shape():
    layer = MaskZero(sequential(layers.GlobalAveragePooling1D(), layers.Dense(3)))
    assert mask_list(layer(column(1, 2, 0))) is None
