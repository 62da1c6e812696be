import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlayers as ksl
from keras_seqlayers import MaskZero
from tests.helpers import (
    FORMATS,
    MASK,
    array,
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


def test_mask_value_nan():
    outputs = ksl.MaskZero(mask_value=np.nan)(column(1, np.nan, 0))
    assert mask_list(outputs) == [[1, 0, 1]]
    close(outputs, column(1, 0, 0))


@pytest.mark.usefixtures("mixed_float16")
def test_mask_value_is_compared_before_rounding():
    sequential = keras.Sequential([ksl.MaskZero(mask_value=-999.1)])
    sequential.build((None, None, 1))
    for layer in (ksl.MaskZero(mask_value=-999.1), sequential):
        assert mask_list(layer(column(1, -999, -999.1))) == [[1, 1, 0]]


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


def test_a_masked_sequence_keeps_its_real_zeros(tmp_path):
    convolution = layers.Conv1D(2, 3, padding="same", bias_initializer="ones")
    model = keras.Sequential(
        [keras.Input((None, 1)), MaskZero(), layers.ReLU(), MaskZero(convolution)]
    )
    x = np.float32([[[1], [-1], [2], [0]]])
    for each in model, reloaded(model, tmp_path):
        close(each(x)[:, :3], convolution(np.maximum(x[:, :3], 0)))
    assert (
        array(ksl.mask_of(MaskZero(mask_value=0)(model.layers[1](model.layers[0](x))))).sum() == 2
    )


def test_the_case_that_deeplearning4j_tests():
    options = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    lstm = layers.LSTM(
        1, None, None, bias_initializer="ones", unit_forget_bias=False, return_sequences=True,
        **options,
    )  # fmt: skip
    x = np.array([[[0, 0], [3, 0], [5, 2]], [[0, 0], [0, 0], [2, 2]]], "float32")
    close(MaskZero(lstm)(x)[..., 0], [[0, 1, 2], [0, 0, 1]])


def test_deeplearning4j_s_case_with_identity_activations():
    options = {"activation": None, "recurrent_activation": None, "forget_bias": 0}
    lstm = ksl.BlockLSTM(1, **options)
    lstm.set_tf_weights(np.zeros((3, 4)), np.ones(4))
    x = np.array([[[0, 0], [3, 0], [5, 2]], [[0, 0], [0, 0], [2, 2]]], "float32")
    close(MaskZero(lstm)(x)[..., 0], np.array([[0, 1, 2], [0, 0, 1]]))


def test_ids_are_masked_before_an_embedding_sees_them():
    embedding = layers.Embedding(4, 2)
    model = model_of(MaskZero(embedding, -1), shape=(None,), dtype="int32")
    outputs = model(np.array([[0, -1, 3]]))
    assert mask_list(outputs) == [[1, 0, 1]]
    close(outputs[0], array(embedding.embeddings)[[0, 0, 3]] * [[1], [0], [1]])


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
