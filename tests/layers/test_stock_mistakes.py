"""Inputs on which stock Keras gives a wrong result or an error, each with the right value."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from keras_seqlayers import TimeDistributedFF as TD
from tests.helpers import (
    array,
    assert_padding_is_ignored,
    close,
    column,
    dtype_of,
    mask_list,
    masked,
    model_of,
    no_lost_masks,
    normal,
)

pytestmark = no_lost_masks

RECURRENT = {
    "block": lambda **options: ksl.BlockLSTM(2, **options),
    "stock": lambda **options: layers.LSTM(2, return_sequences=True, **options),
}
both_lstms = pytest.mark.parametrize("lstm", RECURRENT.values(), ids=RECURRENT)


def test_masked_steps_add_nothing_to_the_loss():
    model = model_of(layers.Masking(), TD(layers.Identity()), shape=(None, 1))
    model.compile(loss="mse")
    assert model.test_on_batch(column(1, 2, 0, 0), column(1, 2, 12, 12)) == 0


def test_stacked_bidirectional_lstms():
    stack = [ksl.Bidirectional(lstm()) for lstm in reversed(RECURRENT.values())]
    model = model_of(layers.Masking(), *stack)
    x = normal(1, 3, 2)
    close(model(np.pad(x, [(0, 0), (0, 2), (0, 0)]))[:, :3], model(x))


@pytest.mark.parametrize(
    "rnn", [lambda: ksl.BlockLSTM(2), lambda: ksl.MaskZero(RECURRENT["stock"](), 9)]
)
def test_mask_is_honoured_beside_an_initial_state(rnn):
    layer, state = ksl.LastTimeStep(rnn()), [normal(1, 2), normal(1, 2, seed=1)]
    last = layer(masked(column(1, 2, 0), [[1, 1, 0]]), initial_state=state)
    close(last, layer(column(1, 2), initial_state=state))


def test_second_prediction_may_have_another_length():
    model = model_of(TD(layers.Dense(1)))
    for steps in (3, 4, 5):
        assert model.predict(normal(2, steps, 2), verbose=0).shape == (2, steps, 1)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="Keras's route is from TF and JAX")
def test_export_keeps_the_length_open(tmp_path):
    import tensorflow as tf

    model = model_of(TD(layers.Dense(1)))
    model.predict(normal(2, 3, 2), verbose=0)
    model.export(tmp_path / "export", verbose=False)
    exported, x = tf.saved_model.load(tmp_path / "export"), normal(2, 5, 2)
    close(exported.serve(x).numpy(), model(x))


@both_lstms
def test_characters_in_words(lstm):
    embedding, reader = layers.Embedding(9, 2, mask_zero=True), lstm(go_backwards=True)
    words = TD(ksl.LastTimeStep(reader))(
        TD(embedding)(np.array([[[1, 2, 0], [0, 0, 0], [3, 0, 0]]]))
    )
    for word, ids in ((0, [1, 2]), (2, [3])):
        close(words[:, word], reader(ops.take(embedding.embeddings, np.array([ids]), 0))[:, -1])
    close(words[0, 1], [0, 0])
    assert mask_list(words) == [[1, 0, 1]]


def test_characters_read_by_a_plain_stock_lstm():
    embedding, reader = layers.Embedding(9, 2, mask_zero=True), layers.LSTM(3)
    words = TD(reader)(TD(embedding)(np.array([[[1, 2, 0], [0, 0, 0]]])))
    close(words[:, 0], reader(ops.take(embedding.embeddings, np.array([[1, 2]]), 0)))
    assert mask_list(words) == [[1, 0]]


def test_several_inputs_and_outputs():
    a, b = keras.Input((2,)), keras.Input((2,))
    inner = keras.Model([a, b], {"sum": a + b, "both": ops.concatenate([a, b], 1)})
    x, y = normal(2, 3, 2), normal(2, 3, 2, seed=1)
    outputs = TD(inner)([x, y])
    close(outputs["sum"], x + y)
    close(outputs["both"], np.concatenate([x, y], 2))


def test_layer_without_compute_output_shape():
    class Twice(layers.Layer):
        def call(self, x):
            return ops.concatenate([x, x], -1)

    model, x = model_of(TD(Twice())), normal(2, 3, 2)
    assert model.output_shape == (None, None, 4)
    close(model(x), np.concatenate([x, x], -1))


def test_ids_of_rank_two():
    embedding, ids = layers.Embedding(9, 2), np.array([[1, 2, 3]])
    close(TD(embedding)(ids), embedding(ids))


def test_batch_normalization_counts_every_step():
    outputs = TD(layers.BatchNormalization())(column(1, 5, 9), training=True)
    close(outputs, column(-1.2247, 0, 1.2247), atol=1e-3)


def test_batch_normalization_behind_a_convolution():
    norm = layers.BatchNormalization(momentum=0)
    inner = keras.Sequential([layers.Conv2D(1, 1, kernel_initializer="ones"), norm])
    video = np.ones((1, 4, 2, 2, 1), "float32") * np.reshape([3, 4, 5, 0], (1, 4, 1, 1, 1))
    TD(inner)(masked(video.astype("float32"), [[1, 1, 1, 0]]), training=True)
    close(norm.moving_mean, [4])
    close(norm.moving_variance, [2 / 3])


@pytest.mark.parametrize("wrapper", [TD, ksl.MaskZero])
def test_masked_batch_normalization_with_one_channel(wrapper):
    layer = wrapper(layers.BatchNormalization())
    outputs = layer(masked(column(1, 5, 9, 70), [[1, 1, 1, 0]]), training=True)
    close(outputs, column(-1.2247, 0, 1.2247, 0), atol=1e-3)


def test_video_gets_one_mask_value_a_frame():
    video = np.zeros((1, 3, 2, 2, 1), "float32")
    video[0, 0], video[0, 2, 1, 1] = 1, 1
    assert mask_list(ksl.MaskZero()(video)) == [[1, 0, 1]]


def test_activity_loss_is_as_without_the_wrapper():
    dense, x = layers.Dense(3, activity_regularizer="l2"), normal(2, 3, 2)
    dense(x)
    expected = array(dense.losses[0])
    layer = TD(dense)
    layer(x)
    close(sum(layer.losses), expected)


def test_quantized_dense():
    model, x = model_of(TD(layers.Dense(3))), normal(2, 3, 2)
    expected = model(x)
    model.quantize("int8")
    assert model.layers[-1].layer.kernel.dtype == "int8"
    close(model(x), expected, atol=0.03)


@pytest.mark.usefixtures("mixed_float16")
def test_inner_layer_keeps_its_own_dtype():
    dense, x = layers.Dense(3, dtype="float32"), normal(2, 3, 2)
    model = model_of(TD(dense))
    assert dtype_of(model.output) == dtype_of(model(x)) == "float32"
    close(model(x), dense(x), atol=1e-6)


@pytest.mark.usefixtures("mixed_float16")
def test_mask_value_is_compared_before_rounding():
    sequential = keras.Sequential([ksl.MaskZero(mask_value=-999.1)])
    sequential.build((None, None, 1))
    for layer in (ksl.MaskZero(mask_value=-999.1), sequential):
        assert mask_list(layer(column(1, -999, -999.1))) == [[1, 1, 0]]


def test_mask_value_nan():
    outputs = ksl.MaskZero(mask_value=np.nan)(column(1, np.nan, 0))
    assert mask_list(outputs) == [[1, 0, 1]]
    close(outputs, column(1, 0, 0))


@both_lstms
def test_nan_under_the_mask_stays_out_of_the_weights(lstm):
    class NanIsPadding(layers.Identity):
        def compute_mask(self, inputs, mask=None):
            return ops.equal(inputs, inputs)[..., 0]

    model = model_of(NanIsPadding(), ksl.LastTimeStep(lstm()), shape=(None, 1))
    assert_padding_is_ignored(model, column(1), np.array([[True, False]]))


def test_last_step_under_any_mask():
    mask = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]], bool)
    close(ksl.LastTimeStep()(column(1, 2, 3, 4).repeat(4, 0), mask=mask), [[2], [4], [3], [0]])


@both_lstms
def test_empty_row_keeps_its_initial_state(lstm):
    state = [np.full((1, 2), 0.5, "float32"), np.full((1, 2), 0.25, "float32")]
    _, h, c = ksl.MaskZero(lstm(return_state=True))(column(0, 0), initial_state=state)
    close(h, state[0])
    close(c, state[1])


@both_lstms
def test_stateful_prediction_in_chunks(lstm):
    layer, x = ksl.MaskZero(lstm(stateful=True)), normal(1, 4, 2)
    model = model_of(layer, batch_size=1)
    chunks = [model.predict(chunk, verbose=0) for chunk in (x[:, :2], x[:, 2:])]
    layer.reset_state()
    close(np.concatenate(chunks, 1), model.predict(x, verbose=0))
