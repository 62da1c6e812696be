import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from keras_seqlayers import MaskZero
from tests.helpers import (
    COMPILED,
    FORMATS,
    MASK,
    MASK_WITHOUT_HOLES,
    array,
    assert_padding_is_ignored,
    close,
    column,
    dtype_of,
    in_format,
    mask_in_format,
    mask_list,
    masked,
    model_of,
    no_lost_masks,
    normal,
    padded,
    padded_like,
    reloaded,
)

pytestmark = no_lost_masks

X = normal(3, 3, 2)


@pytest.mark.parametrize(
    ("values", "dtype", "mask_value", "expected"),
    [
        ([0, -0.0, 1e-30], "float32", 0, [0, 0, 1]),
        ([np.inf, -np.inf, np.nan], "float32", -np.inf, [1, 0, 1]),
        ([0.1, 0.1001, 0], "float16", 0.1, [0, 1, 1]),
        ([2**24, 2**24 + 1, 0], "int32", 2**24 + 1, [1, 0, 1]),
        ([0, 1, 255], "uint8", -1, [1, 1, 1]),
        ([0, 1, 2], "int32", 0.5, [1, 1, 1]),
        ([0, 1, 2], "int32", np.nan, [1, 1, 1]),
        ([True, False, True], "bool", 0, [1, 0, 1]),
    ],
)
def test_values_are_compared_in_their_own_dtype(values, dtype, mask_value, expected):
    x = np.array([values], dtype)
    outputs = MaskZero.from_config(MaskZero(mask_value=mask_value).get_config())(x)
    assert mask_list(outputs) == [expected]
    assert dtype_of(outputs) == dtype
    np.testing.assert_array_equal(array(outputs), np.where(expected, x, 0))


@pytest.mark.parametrize("data_format", FORMATS)
def test_a_step_is_masked_only_if_all_of_it_matches(data_format):
    video = padded(normal(3, 3, 2, 3), MASK, -1)
    video[..., 0] = -1
    outputs = MaskZero(mask_value=-1, data_format=data_format)(in_format(video, data_format))
    assert mask_list(outputs) == mask_in_format(MASK, data_format).tolist()
    close(in_format(outputs, data_format), video * MASK[..., None, None])


def test_the_mask_is_combined_with_an_incoming_one_and_reaches_the_layer():
    class Recorder(layers.Layer):
        def call(self, x, mask=None):
            self.seen = array(x).tolist(), array(mask).tolist()
            return x + 1

        def compute_output_shape(self, shape):
            return shape

    layer, x = MaskZero(Recorder(), -1), masked(column(-1, 2, 3), [[1, 1, 0]])
    outputs = layer(x)
    assert layer.layer.seen == ([[[0], [2], [0]]], [[False, True, False]])
    close(outputs, column(0, 3, 0))
    assert mask_list(outputs) == [[0, 1, 0]]
    assert mask_list(x) == [[1, 1, 0]]


def test_the_case_that_deeplearning4j_tests():
    options = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    lstm = layers.LSTM(
        1, None, None, bias_initializer="ones", unit_forget_bias=False, return_sequences=True,
        **options,
    )  # fmt: skip
    x = np.array([[[0, 0], [3, 0], [5, 2]], [[0, 0], [0, 0], [2, 2]]], "float32")
    close(MaskZero(lstm)(x)[..., 0], [[0, 1, 2], [0, 0, 1]])


def test_ids_are_masked_before_an_embedding_sees_them():
    embedding = layers.Embedding(4, 2)
    model = model_of(MaskZero(embedding, -1), shape=(None,), dtype="int32")
    outputs = model(np.array([[0, -1, 3]]))
    assert mask_list(outputs) == [[1, 0, 1]]
    close(outputs[0], array(embedding.embeddings)[[0, 0, 3]] * [[1], [0], [1]])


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


def test_video_through_a_recurrent_convolution():
    layer, video = layers.ConvLSTM1D(2, 2, return_sequences=True), normal(3, 3, 3, 1)
    close(MaskZero(layer)(padded(video, MASK, 0)), padded(array(layer(video)), MASK, 0))


def test_self_attention_by_keyword():
    attention, x = layers.MultiHeadAttention(2, 2), ops.convert_to_tensor(padded(X, MASK, np.nan))
    outputs = MaskZero(attention, np.nan)(x, value=x)
    close(outputs, padded(array(attention(X, X)), MASK, 0))


RECURRENT = {
    "BlockLSTM": (lambda **options: ksl.BlockLSTM(2, **options), 2),
    "LSTM": (lambda **options: layers.LSTM(2, **options), 2),
    "GRU": (lambda **options: layers.GRU(2, **options), 1),
    "Bidirectional": (lambda **options: layers.Bidirectional(layers.GRU(2, **options)), 2),
}


@pytest.mark.parametrize(("make", "count"), RECURRENT.values(), ids=RECURRENT)
def test_states_go_in_and_come_out(make, count, tmp_path):
    layer = make(return_sequences=True, return_state=True)
    inputs = [keras.Input((None, 2))] + [keras.Input((2,)) for _ in range(count)]
    model = keras.Model(inputs, MaskZero(layer)(inputs[0], initial_state=inputs[1:]))
    states, rows = [normal(4, 2, seed=seed) for seed in range(count)], MASK.any(1)
    outputs = reloaded(model, tmp_path)([padded(X, MASK, 0), *states])
    assert [mask_list(y) for y in outputs] == [MASK.tolist()] + [None] * count

    expected = layer(X, initial_state=[ops.convert_to_tensor(state[rows]) for state in states])
    close(outputs[0], padded(array(expected[0]), MASK, 0))
    for final, expected_final, initial in zip(outputs[1:], expected[1:], states, strict=True):
        close(array(final)[rows], expected_final)
        close(array(final)[~rows], initial[~rows])


@pytest.mark.parametrize(("make", "count"), RECURRENT.values(), ids=RECURRENT)
def test_final_output_of_an_empty_row_is_its_initial_state(make, count):
    states = [np.full((1, 2), 0.5, "float32") for _ in range(count)]
    outputs = MaskZero(make(return_sequences=False))(column(0, 0), initial_state=states)
    close(outputs, np.full(outputs.shape, 0.5))
    assert mask_list(outputs) is None


@pytest.mark.parametrize("name", ["BlockLSTM", "GRU"])
def test_the_mask_is_reversed_with_the_output(name):
    layer = RECURRENT[name][0](return_sequences=True, go_backwards=True)
    outputs = MaskZero(layer)(padded(X, MASK, 0))
    assert mask_list(outputs) == MASK[:, ::-1].tolist()
    close(outputs, padded(array(layer(X)), MASK[:, ::-1], 0))


def test_no_mask_is_echoed_onto_a_pooled_output_of_the_masks_shape():
    layer = MaskZero(sequential(layers.GlobalAveragePooling1D(), layers.Dense(3)))
    assert mask_list(layer(column(1, 2, 0))) is None


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: MaskZero(0.0), "`layer` must be a `keras.layers.Layer`.*0.0"),
        (lambda: MaskZero(mask_value="0"), "`mask_value` must be a number.*'0'"),
        (
            lambda: MaskZero(layers.GRU(1), data_format="time_major"),
            "'channels_last'.*'time_major'",
        ),
        (lambda: MaskZero(mask_value=[0, 1, 2])([X, X]), "one for each of the 2 inputs"),
        (lambda: MaskZero()(X, initial_state=[X]), "has none.*initial_state"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        attempt()


def test_deeplearning4j_s_case_with_identity_activations():
    options = {"activation": None, "recurrent_activation": None, "forget_bias": 0}
    lstm = ksl.BlockLSTM(1, **options)
    lstm.set_tf_weights(np.zeros((3, 4)), np.ones(4))
    x = np.array([[[0, 0], [3, 0], [5, 2]], [[0, 0], [0, 0], [2, 2]]], "float32")
    close(ksl.MaskZero(lstm)(x)[..., 0], np.array([[0, 1, 2], [0, 0, 1]]))
