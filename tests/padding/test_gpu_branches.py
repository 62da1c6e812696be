"""Keras's recurrent layers inside ours, with their GPU code forced on and a stand-in for cuDNN."""

import importlib

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.layers.helpers import MASK, array, close, model_of, normal, padded

BACKEND = keras.backend.backend()
X = normal(3, 3, 2)
PADDED = padded(X, MASK, np.nan)

pytestmark = pytest.mark.skipif(BACKEND == "torch", reason="its kernel runs on a CPU as it is")


def cudnn_rnn(input, input_h, input_c, params, rnn_mode, sequence_lengths, time_major, **_):
    """One batch-major layer, by the equations in cuDNN's manual."""
    import tensorflow as tf

    assert not time_major
    gates, features, units = 4 if rnn_mode == "lstm" else 3, input.shape[-1], input_h.shape[-1]
    w, r, bw, br = tf.split(params, [gates * units * n for n in (features, units, 1, 1)])
    w, r = (tf.reshape(weight, (gates * units, -1)) for weight in (w, r))
    h, c, outputs = input_h[:, 0], input_c[:, 0] if gates == 4 else input_h[:, 0], []
    for t, x in enumerate(tf.unstack(input, axis=1)):
        a, b = (
            tf.split(tf.matmul(v, weight, transpose_b=True) + bias, gates, 1)
            for v, weight, bias in ((x, w, bw), (h, r, br))
        )
        first, second = (tf.sigmoid(a[i] + b[i]) for i in (0, 1))
        if rnn_mode == "lstm":
            new_c = second * c + first * tf.tanh(a[2] + b[2])
            new_h = tf.sigmoid(a[3] + b[3]) * tf.tanh(new_c)
        else:
            new_c = new_h = (1 - second) * tf.tanh(a[2] + first * b[2]) + second * h
        real = (t < sequence_lengths)[:, None]
        h, c = tf.where(real, new_h, h), tf.where(real, new_c, c)
        outputs.append(tf.where(real, h, 0.0))
    return tf.stack(outputs, 1), h[:, None], c[:, None], None, None


def jax_lstm(x, h, c, weights, lengths, **options):
    from jax.experimental import rnn

    sizes = [options[key] for key in ("input_size", "hidden_size", "num_layers", "bidirectional")]
    return rnn.lstm_ref(x, h, c, *rnn.unpack_lstm_weights(weights, *sizes), lengths, **options)


@pytest.fixture
def force_gpu(monkeypatch):
    """Call it to switch over. It returns the list of the kernel's calls."""
    calls = []
    module, name, kernel = {
        "tensorflow": ("tensorflow.raw_ops", "CudnnRNNV3", cudnn_rnn),
        "jax": ("jax.experimental.rnn", "lstm", jax_lstm),
    }[BACKEND]

    def counted(*args, **kwargs):
        calls.append(name)
        return kernel(*args, **kwargs)

    def force():
        keras_rnn = importlib.import_module(f"keras.src.backend.{BACKEND}.rnn")
        monkeypatch.setattr(keras_rnn, "_is_gpu_available", lambda: True)
        monkeypatch.setattr(f"{module}.{name}", counted)
        return calls

    return force


def in_a_graph(layer, x, mask=None):
    """When eager, TensorFlow answers cuDNN's refusal of a mask by running the CPU's code."""
    x, mask = ops.array(x), None if mask is None else ops.array(mask)
    if BACKEND == "jax":
        return layer(x, mask=mask)
    import tensorflow as tf

    return tf.function(lambda x, mask: layer(x, mask=mask), autograph=False)(x, mask)


def options(**more):
    return {"bias_initializer": "random_normal", "return_sequences": True, **more}


LAYERS = {
    "both": lambda kind: ksl.Bidirectional(kind(2, **options(return_state=True))),
    "stock_both": lambda kind: ksl.MaskZero(layers.Bidirectional(kind(2, **options())), None),
    "backwards": lambda kind: ksl.MaskZero(kind(2, **options(go_backwards=True)), None),
    "last": lambda kind: ksl.LastTimeStep(kind(2, **options())),
    "summary": lambda kind: ksl.MaskZero(kind(2, **options(return_sequences=False)), None),
}


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize("name", LAYERS)
def test_the_results_are_those_of_a_cpu(name, kind, force_gpu):
    layer = LAYERS[name](kind)
    layer(X)

    def results():
        return keras.tree.flatten([in_a_graph(layer, X), in_a_graph(layer, PADDED, MASK)])

    expected, calls = results(), force_gpu()
    for result, on_a_cpu in zip(results(), expected, strict=True):
        close(result, on_a_cpu)
    assert calls or (BACKEND, kind) == ("jax", layers.GRU)


def test_the_stand_in_shows_the_faults_of_stock_keras(force_gpu):
    layer = layers.LSTM(2, **options(go_backwards=True))
    expected = array(layer(X))
    force_gpu()
    if BACKEND == "jax":
        close(layer(X), expected[:, ::-1])
    else:
        with pytest.raises(Exception, match="right-padded"):
            in_a_graph(layer, PADDED, MASK)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="XLA has no kernel for TensorFlow's cuDNN op")
def test_a_model_that_holds_one_is_not_compiled(force_gpu):
    force_gpu()
    model = model_of(LAYERS["both"](layers.LSTM))
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile(jit_compile=True)
    assert not model.jit_compile
