"""The data and the models that are timed."""

from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
from keras import layers

import keras_seqlayers as ksl

LAYERS = {
    "BlockLSTM": partial(ksl.BlockLSTM, forget_bias=0),
    "BlockLSTM, peepholes": partial(ksl.BlockLSTM, forget_bias=0, use_peephole=True),
    "stock LSTM": layers.LSTM,
}


@dataclass
class Batch:
    x: np.ndarray
    real: np.ndarray
    weights: list[np.ndarray]  # kernel, recurrent kernel, bias


def make_batch(rows, steps, features, units):
    """Padded on the right, with lengths that run evenly from 25% to 100%."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.linspace(steps, steps / 4, rows).round().clip(1))
    real = np.arange(steps) < lengths[:, None]
    sizes = [(features, 4 * units), (units, 4 * units), (4 * units,)]
    weights = [rng.standard_normal(size, "float32") * 0.5 * units**-0.5 for size in sizes]
    return Batch(
        rng.standard_normal((rows, steps, features), "float32") * real[..., None], real, weights
    )


def compiled(*stages, shape, dtype="float32"):
    model = keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), *stages])
    model.compile("sgd", "mse")
    return model


def tagger(name, batch):
    """`Masking` and one recurrent layer with the batch's weights, which gives every step."""
    layer = LAYERS[name](len(batch.weights[1]), return_sequences=True)
    model = compiled(layers.Masking(), layer, shape=(None, batch.x.shape[2]))
    layer.set_weights(batch.weights + layer.get_weights()[3:])
    return model


def classifier(name, features, units):
    layer = LAYERS[name](units, return_sequences=False)
    return compiled(layers.Masking(), layer, layers.Dense(1), shape=(None, features))


def word_encoder(name, features, units):
    """Each word from its characters. Keras has no layer that merges words into the batch."""
    words = ksl.TimeDistributedFF(LAYERS[name](units, return_sequences=False))
    embedding = layers.Embedding(50, features, mask_zero=True)
    return compiled(embedding, words, layers.Dense(1), shape=(None, None), dtype="int32")


def front_end(units):
    return [
        *(layers.Conv1D(units, 5, 2, "same"), layers.BatchNormalization(), layers.ReLU()),
        *(layers.Conv1D(units, 3, 1, "same", activation="relu"), layers.MaxPooling1D(2)),
        layers.Conv1D(units, 3, 1, "same"),
    ]


def _reordered(weight, order):
    blocks = dict(zip("ifco", np.split(weight, 4, axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in order], axis=-1)


def onnx_node(batch):
    """The least that ONNX needs for a batch-major LSTM, written by hand."""
    from onnx import TensorProto, helper, numpy_helper

    kernel, recurrent, bias = (_reordered(weight, "iofc") for weight in batch.weights[:3])
    constants = {
        "w": kernel.T[None],
        "r": recurrent.T[None],
        "b": np.concatenate([bias, 0 * bias])[None],
        "lengths": batch.real.sum(1).astype("int32"),
        "direction_axis": np.array([1]),
    }
    nodes = [
        helper.make_node("Transpose", ["x"], ["xt"], perm=[1, 0, 2]),
        helper.make_node(
            "LSTM", ["xt", "w", "r", "b", "lengths"], ["h"], hidden_size=len(recurrent)
        ),
        helper.make_node("Squeeze", ["h", "direction_axis"], ["yt"]),
        helper.make_node("Transpose", ["yt"], ["y"], perm=[1, 0, 2]),
    ]
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    return helper.make_model_gen_version(
        helper.make_graph(nodes, "lstm", x, y, initializers),
        opset_imports=[helper.make_opsetid("", 17)],
    )
