"""Models of the layers through `model.export`, run in the real runtimes at other sizes."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlayers as ksl
from tests.lstm.reference import assert_close, normal
from tests.runtimes import ROUTES, onnx

BACKEND = keras.backend.backend()
SIZES = [(3, 5), (2, 9), (1, 1), (4, 2)]


def randomised(model, scale=0.6):
    rng = np.random.default_rng(0)
    model.set_weights([scale * normal(rng, *weight.shape) for weight in model.weights])
    return model


def classifier():
    x = keras.Input((None, 3), name="in0")
    y = ksl.MaskZero(ksl.TimeDistributedFF(keras.layers.Dense(4)), mask_value=np.nan)(x)
    y = ksl.Bidirectional(ksl.BlockLSTM(3, use_peephole=True, cell_clip=0.7))(y)
    return keras.Model([x], ksl.LastTimeStep(ksl.BlockLSTM(2))(y))


def features(rng, batch, steps):
    return [np.where(rng.random((batch, steps, 1)) < 0.3, np.nan, normal(rng, batch, steps, 3))]


def nested_tagger():
    ids = keras.Input((None, None), dtype="int32", name="in0")
    characters = ksl.TimeDistributedFF(keras.layers.Embedding(3, 2, mask_zero=True))(ids)
    words = ksl.TimeDistributedFF(ksl.LastTimeStep(ksl.BlockLSTM(3)))(characters)
    return keras.Model([ids], ksl.BlockLSTM(2)(words))


def words(rng, batch, steps):
    return [rng.integers(0, 3, (batch, steps, batch + 1), "int32")]


def gates_from_lengths():
    x, lengths = keras.Input((3, None), name="in0"), keras.Input((), dtype="int32", name="in1")
    layer = ksl.BlockLSTM(2, return_gates=True, go_backwards=True, data_format="channels_first")
    return keras.Model([x, lengths], layer(x, sequence_length=lengths)["f"])


def features_and_lengths(rng, batch, steps):
    lengths = rng.integers(0, steps + 1, batch, "int32")
    real = np.arange(steps) < lengths[:, None, None]
    return [np.where(real, normal(rng, batch, 3, steps), np.inf), lengths]


def per_step():
    x = keras.Input((None, 3), name="in0")
    return keras.Model([x], ksl.TimeDistributedFF(keras.layers.Dense(1))(x))


def converted():
    """Left padding and holes are moved aside for the strides, and the stock layers get masks."""
    layers = keras.layers
    x = keras.Input((None, 3), name="in0")
    y = layers.Conv1D(2, 3, 2, "same")(layers.Masking(-9.0)(x))
    y = layers.MaxPooling1D(2, 1, "same")(layers.GroupNormalization(1)(y))
    y = layers.Bidirectional(layers.LSTM(2, return_sequences=True), "sum")(y) + y
    y = layers.MultiHeadAttention(1, 2)(y, layers.Dense(2)(y))
    return ksl.from_keras(keras.Model([x], ops.mean(y, axis=1) + y[:, -1]))


MODELS = [
    (converted, lambda *size: [np.nan_to_num(features(*size)[0], nan=-9)]),
    (classifier, features),
    (nested_tagger, words),
    (gates_from_lengths, features_and_lengths),
    (per_step, lambda rng, *size: [normal(rng, *size, 3)]),
]


@pytest.mark.parametrize("export", ROUTES.get(BACKEND, []))
@pytest.mark.parametrize(("make_model", "make_inputs"), MODELS)
def test_batch_and_time_stay_unknown(make_model, make_inputs, export, tmp_path):
    model, rng = randomised(make_model()), np.random.default_rng(0)
    batches = [make_inputs(rng, *size) for size in SIZES]
    model.predict_on_batch(batches[0])  # a trace with the accelerator must not be the one exported
    run = export(model, tmp_path)
    for arrays in batches:
        assert_close(run(*arrays), model.predict_on_batch(arrays), 1e-4)


@pytest.mark.skipif(BACKEND != "torch", reason="only Torch exports by tracing one call")
@pytest.mark.parametrize(("make_model", "make_inputs"), MODELS)
def test_onnx_from_torch_never_freezes_a_size(make_model, make_inputs, tmp_path):
    model, rng = randomised(make_model()), np.random.default_rng(0)
    model(make_inputs(rng, *SIZES[0]))
    if make_model is per_step:
        run = onnx(model, tmp_path)
        for arrays in (make_inputs(rng, *size) for size in SIZES):
            assert_close(run(*arrays), model(arrays), 1e-4)
    else:
        with pytest.raises(ValueError, match="would freeze"):
            onnx(model, tmp_path)
