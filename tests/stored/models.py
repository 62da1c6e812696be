"""Writes or checks `.keras` files that cover every saved class, each beside its inputs and outputs.

Usage: python -m tests.stored.models write FOLDER
       python -m tests.stored.models check FOLDER...

Each `format_*` folder was written by the release that introduced that format, on the oldest Keras
that it supports, and never changes. `format_1/lets_padding_in.keras` holds what format 2 refuses:
a convolution between two of our layers, a wrapped sort over time, and formats that disagree.
"""

import os
import sys
from pathlib import Path

if sys.argv[1:2] == ["check"] and os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules["tensorflow"] = None  # so that importing it fails

import keras
import numpy as np

import keras_seqlayers as ksl
from keras_seqlayers.activations import legacy_hard_sigmoid
from keras_seqlayers.runtime.dl4j_activations import cube, rectified_tanh, slightly_leaky_relu
from keras_seqlayers.runtime.padded_steps import PaddedSteps
from keras_seqlayers.runtime.steps_as_rows import StepsAsRows
from keras_seqlayers.runtime.unbroken_steps import UnbrokenSteps


def randomised(model, rng):
    model.set_weights([rng.normal(0, 0.6, weight.shape) for weight in model.weights])
    return model


def tagger(rng):
    ids = keras.Input((None, None), dtype="int32")
    characters = ksl.TimeDistributedFF(keras.layers.Embedding(3, 2, mask_zero=True))(ids)
    words = ksl.TimeDistributedFF(ksl.LastTimeStep(ksl.BlockLSTM(2)))(characters)
    both = ksl.Bidirectional(ksl.BlockLSTM(2, use_peephole=True, cell_clip=0.4), "sum")(words)
    return randomised(keras.Model([ids], both), rng), [rng.integers(0, 3, (3, 4, 2), "int32")]


def gates(rng):
    x, lengths = keras.Input((2, None)), keras.Input((), dtype="int32")
    options = {"forget_bias": 0.5, "go_backwards": True, "data_format": "channels_first"}
    masked = ksl.MaskZero(mask_value=np.nan, data_format="channels_first")(x)
    layer = ksl.BlockLSTM(3, return_gates=True, return_state=True, **options)
    model = keras.Model([x, lengths], keras.tree.flatten(layer(masked, sequence_length=lengths)))
    values = np.where(rng.random((3, 1, 5)) < 0.3, np.nan, rng.normal(size=(3, 2, 5)))
    return randomised(model, rng), [values.astype("float32"), np.int32([5, 0, 3])]


def imported_loops(rng):
    """An LSTM, a cell that only a scan can run, and a CRF."""
    import tensorflow as tf

    from tests.convert import recurrent_graphs as rnn
    from tests.convert.oracle import Written, variable

    def function(x, lengths):
        y, _ = rnn.fused(rnn.swap(x), rnn.lstm_weights("lstm", 2, 4), lengths)
        state = tf.zeros([tf.shape(x)[0], 3])
        scores = rnn.swap(rnn.dynamic_rnn(rnn.gru_cell("gru", 4, 3), y, state, lengths)[0])
        return scores, rnn.crf_decode(scores, variable("transitions", 3, 3), lengths)

    arrays = [rng.normal(size=(3, 5, 2)).astype("float32"), np.int32([5, 1, 3])]
    return Written(function, *arrays).imported(), arrays


def imported_whole_batch(rng):
    """A graph whose rows affect each other."""
    import tensorflow as tf

    from tests.convert.oracle import Written, variable

    arrays = [rng.normal(size=(3, 2)).astype("float32")]
    graph = Written(lambda x: (x - tf.reduce_mean(x, 0)) * variable("scale", 2), *arrays)
    return graph.imported(), arrays


def imported_constants(rng):
    """A graph with an alphabet beside it."""
    import tensorflow as tf

    from tests.convert.oracle import Written, variable

    def function(x):
        tf.constant(["a", "é"], name="alphabet")
        return x * variable("scale", 2)

    arrays = [rng.normal(size=(3, 2)).astype("float32")]
    return Written(function, *arrays, dynamic=1).imported(), arrays


def imported_embedding(rng):
    import tensorflow as tf

    from tests.convert.oracle import Written, variable

    arrays = [rng.integers(0, 4, (3, 5), "int64")]
    return Written(lambda ids: tf.gather(variable("table", 4, 2), ids), *arrays).imported(), arrays


def converted_with_a_value(rng):
    layers = keras.layers
    stages = [keras.Input((None, 2)), layers.Conv1D(2, 2), layers.LSTM(2)]
    values = np.where(rng.random((3, 6, 1)) < 0.7, rng.normal(size=(3, 6, 2)), -1)
    model = ksl.from_keras(randomised(keras.Sequential(stages), rng), mask_value=-1)
    return model, [values.astype("float32")]


def converted(rng):
    """A stock model with a nested one, through `from_keras`."""
    ids, layers = keras.Input((None,), dtype="int32"), keras.layers
    front = keras.Sequential(
        [layers.Embedding(3, 2, mask_zero=True), layers.Conv1D(2, 3, 2, "same")]
    )
    h = front(ids)
    model = keras.Model([ids], layers.LSTM(2)(h + layers.Dense(2)(h)))
    return ksl.from_keras(randomised(model, rng)), [rng.integers(0, 3, (3, 6), "int32")]


def residual_images(rng):
    """Time on another axis, a mask that is taken back after a sum, and one that is ended."""
    x, layers = keras.Input((2, None, 1)), keras.layers
    front = keras.Sequential([layers.Permute((2, 1, 3)), layers.Reshape((-1, 2))])
    h = ksl.MaskZero(front, time_axis=2)(x)
    y = ksl.MaskZero(mask_value=None, keep_mask=False)(h + ksl.BlockLSTM(2)(h))
    values = rng.normal(size=(3, 2, 5, 1)) * (rng.random((3, 1, 5, 1)) < 0.7)
    return randomised(keras.Model([x], ksl.LastTimeStep()(y)), rng), [values.astype("float32")]


def transcriber(rng):
    """A cell in Keras's loop and a decoder, compiled with our loss and our metric."""
    x, layers = keras.Input((None, 2)), keras.layers
    cell = ksl.BlockLSTMCell(3, use_peephole=True, cell_clip=0.6, forget_bias=0.5)
    scores = ksl.MaskZero(layers.RNN(cell, return_sequences=True))(x)
    voiced = layers.Dense(1, "sigmoid")(scores)
    model = keras.Model([x], [scores, voiced, ksl.CTCDecode(-1)(scores)])
    metrics = [None, ksl.metrics.Masked(keras.metrics.AUC()), None]
    model.compile("sgd", [ksl.losses.CTC(-1), "mse", None], metrics=metrics)
    values = rng.normal(size=(3, 6, 2)) * (rng.random((3, 6, 1)) < 0.7)
    return randomised(model, rng), [values.astype("float32")]


def tagger_with_crf(rng):
    """With static features, other activations, and the loss and the metrics of tags."""
    x, static, names = keras.Input((None, 2)), keras.Input((2,)), ["O", "B-a", "I-a"]
    steps = ksl.MaskZero()(x)
    lstm = ksl.BlockLSTM(3, activation="relu", recurrent_activation=legacy_hard_sigmoid)
    scores = lstm(steps + ksl.RepeatOverTime()([static, steps]))
    model = ksl.Model([x, static], [ksl.CRF(tags=names)(scores), scores])
    metrics = [[ksl.metrics.EntityF1(names), ksl.metrics.ErrorRate()], None]
    model.compile("sgd", [ksl.losses.CRF(), None], metrics=metrics)
    model.optimizer.build(model.trainable_variables)
    values = rng.normal(size=(3, 6, 2)) * (rng.random((3, 6, 1)) < 0.7)
    return randomised(model, rng), [values.astype("float32"), rng.random((3, 2), "float32")]


def parts_of_imports(rng):
    """What models from Keras 1 and 2 and from Deeplearning4j hold."""
    x = y = keras.Input((None, 2))
    mask = keras.ops.any(keras.ops.not_equal(x, 0), axis=-1)
    for function in slightly_leaky_relu, cube, rectified_tanh:
        y = y + keras.layers.Activation(function)(x)
    y = StepsAsRows()(StepsAsRows()(UnbrokenSteps()([y, mask])), like=x)
    model = ksl.Model([x], PaddedSteps("previous")([y, mask]), is_import=True)
    return model, [np.pad(rng.normal(size=(3, 3, 2)), [(0, 0), (1, 2), (0, 0)]).astype("float32")]


MODELS = [
    *(tagger_with_crf, parts_of_imports),
    *(tagger, gates, imported_loops, imported_whole_batch, converted, residual_images),
    *(imported_constants, imported_embedding, converted_with_a_value, transcriber),
]


def predict(model, inputs):
    return keras.tree.flatten(
        model.predict_on_batch(
            keras.tree.pack_sequence_as(
                model.declared_inputs if isinstance(model, ksl.Model) else model.input, inputs
            )
        )
    )


def write(folder):
    for make in MODELS:
        model, inputs = make(np.random.default_rng(0))
        model.save(folder / f"{make.__name__}.keras")
        np.savez(folder / f"{make.__name__}.npz", *inputs, *predict(model, inputs))


def check(folder):
    paths = sorted(folder.glob("*.keras"))
    assert paths
    for path in paths:
        model = keras.saving.load_model(path, safe_mode=True)
        arrays, count = list(np.load(path.with_suffix(".npz")).values()), len(model.inputs)
        for got, want in zip(predict(model, arrays[:count]), arrays[count:], strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, atol=1e-5, equal_nan=False)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        {"write": write, "check": check}[sys.argv[1]](Path(name))
