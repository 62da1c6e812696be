"""Keras's recurrent layers inside ours, with their GPU code forced on and a stand-in for cuDNN."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import MASK, array, close, model_of, normal, padded

BACKEND = keras.backend.backend()
X = normal(3, 3, 2)
PADDED = padded(X, MASK, np.nan)

pytestmark = pytest.mark.skipif(BACKEND == "torch", reason="its kernel runs on a CPU as it is")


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
