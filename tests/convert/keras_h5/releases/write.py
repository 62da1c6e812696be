"""Has an old Keras write models and run them, into one `.npz` file for that release.

    python write.py keras       # Keras 1.2.2, 2.0.8, 2.2.4 or 2.3.1, on TensorFlow 1.15
    python write.py tf.keras    # TensorFlow 1.15's own
    python write.py tf_keras    # the last Keras 2

The inputs have padding on either side, holes and an empty row.
"""

import importlib
import sys
import tempfile
from pathlib import Path

import numpy as np

keras = importlib.import_module(sys.argv[1].replace("tf.", "tensorflow."))
L, Model, Sequential = keras.layers, keras.models.Model, keras.models.Sequential
VERSION = keras.__version__
NUMBER = tuple(int(part) for part in VERSION.split("-")[0].split("."))
random = np.random.RandomState(0)
REAL = np.array(
    [[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0], [0] * 6]
)


def ids():
    return L.Input((None,), dtype="int32")


def stacked():
    return Sequential(
        [
            L.Masking(input_shape=(6, 3)),
            L.LSTM(3, return_sequences=True),
            L.GRU(2, return_sequences=True, go_backwards=True),
            L.SimpleRNN(2, return_sequences=True),
            L.TimeDistributed(L.Dense(2, activation="hard_sigmoid")),
        ]
    )


def both_ways():
    x = ids()
    words = L.Embedding(5, 3, mask_zero=True)(x)
    y = L.Bidirectional(L.LSTM(2, return_sequences=True, activation="relu"))(words)
    y = L.Bidirectional(L.GRU(2, return_sequences=True), merge_mode="sum")(y)
    return Model(x, [y, L.Bidirectional(L.SimpleRNN(2), merge_mode="mul")(y)])


def shared_and_nested():
    inner = Sequential([L.Dense(3, input_shape=(3,)), L.BatchNormalization(), L.PReLU()])
    inner.add(L.Dense(3, trainable=False))
    inner.add(L.Dense(2))
    step = L.Input((None, 3))
    encoder = Model(step, inner(L.LSTM(3)(L.Masking()(step))))
    a, b = L.Input((None, 3)), L.Input((None, 3))
    return Model([a, b], [encoder(a), encoder(b)])


def frozen_inside():
    """The file has the frozen weights last, and all have shapes that others have too."""
    layers = [L.Bidirectional(L.LSTM(2, return_sequences=True)) for _ in range(2)]
    layers += [L.TimeDistributed(L.Dense(4)) for _ in range(2)]
    x = y = L.Input((6, 4))
    for layer in layers:
        y = layer(y)
    layers[0].trainable = layers[2].trainable = False
    front = Sequential([L.Dense(4, input_shape=(6, 4))])
    return Sequential([front, Model(x, y)])


def keras_1_layers():
    left = Sequential([L.Convolution1D(2, 3, border_mode="same", input_shape=(6, 3))])
    left.add(L.MaxPooling1D(2))
    left.add(L.LSTM(2, consume_less="gpu", W_regularizer=keras.regularizers.l2(0.1)))
    right = Sequential([L.Reshape((6, 3, 1), input_shape=(6, 3)), L.Convolution2D(2, 2, 3)])
    for layer in L.Reshape((5, 2)), L.TimeDistributedDense(2), L.GRU(2, consume_less="gpu"):
        right.add(layer)
    ends = [L.Dropout(0.2), L.Dense(2, W_constraint=keras.constraints.maxnorm(2)), L.LeakyReLU(0.1)]
    return Sequential([L.Merge([left, right], mode="concat"), *ends])


def states():
    a, b = L.Input((None, 3)), L.Input((None, 3))
    _, h, c = L.LSTM(2, return_state=True, recurrent_dropout=0.2)(a)
    masked = L.Masking()(b)
    outputs = L.LSTM(2, return_sequences=True, return_state=True)(masked, initial_state=[h, c])
    return Model([a, b], [*outputs, L.GRU(2)(masked, initial_state=h)])


def ordinary_layers():
    x = L.Input((6, 3))
    y = L.Conv1D(3, 2, padding="causal", dilation_rate=2, activation="selu")(x)
    y = L.Add()([y, L.Multiply()([x, L.ThresholdedReLU(0.2)(y)])])
    y = L.Cropping1D(3)(L.UpSampling1D()(L.ZeroPadding1D()(L.SpatialDropout1D(0.1)(y))))
    y = L.Permute((2, 1))(L.AveragePooling1D(3, 2, "same")(L.ELU(0.5)(y)))
    y = L.LSTM(2, use_bias=False, return_sequences=True)(L.Dot(2, normalize=True)([y, y]))
    repeated = L.RepeatVector(2)(L.GlobalMaxPooling1D()(y))
    return Model(x, L.Flatten()(L.Concatenate(axis=1)([y, repeated])))


def merged_masks():
    a, b = ids(), L.Input((None, 3))
    words, features = L.Embedding(5, 3, mask_zero=True)(a), L.Masking()(b)
    joined = L.Concatenate()([L.Multiply()([words, features]), b])
    return Model([a, b], L.LSTM(2, return_sequences=True)(joined))


def characters():
    x = L.Input((6, 4), dtype="int32")
    letters = L.TimeDistributed(L.Embedding(5, 2, mask_zero=True))(x)
    words = L.TimeDistributed(L.Bidirectional(L.LSTM(2)))(letters)
    return Model(x, L.LSTM(2, return_sequences=True)(words))


def later_layers():
    x = L.Input((6, 3))
    y = L.GRU(2, reset_after=True, return_sequences=True)(L.Masking()(x))
    outputs = L.Bidirectional(L.LSTM(2, return_sequences=True, return_state=True))(y)
    cell = L.RNN(L.LSTMCell(2), return_sequences=True)(L.ReLU(1.0)(y))
    return Model(x, [L.GlobalAveragePooling1D()(L.Masking(9.0)(cell)), *outputs])


def dropped_masks():
    x = L.Input((6, 3))
    y = L.LayerNormalization()(L.LSTM(3, return_sequences=True)(L.Masking()(x)))
    zeroed = L.LSTM(3, return_sequences=True, zero_output_for_mask=True)(y)
    both = L.Bidirectional(L.LSTM(1), backward_layer=L.GRU(2, go_backwards=True))(zeroed)
    return Model(x, [L.LSTM(2)(L.Conv1D(2, 3)(y)), L.Attention()([y, zeroed]), both])


def cudnn():
    """Its outputs are those of the layers into which Keras itself converts these weights."""

    def make(lstm, gru):
        x = L.Input((None, 3))
        return Model(x, gru(4)(L.Bidirectional(lstm(2, return_sequences=True))(x)))

    def plain(cls, **fixed):
        return lambda *args, **kwargs: cls(*args, recurrent_activation="sigmoid", **fixed, **kwargs)

    return make(L.CuDNNLSTM, L.CuDNNGRU), make(plain(L.LSTM), plain(L.GRU, reset_after=True))


def draw(tensor, index):
    shape = [size or 6 for size in keras.backend.int_shape(tensor)[1:]]
    real = np.roll(REAL, index, axis=0)
    real = real.reshape(real.shape + (1,) * (len(shape) - 1))
    if "int" in str(tensor.dtype):
        return np.int32(random.randint(len(shape) == 1, 5, (5, *shape)) * real)
    return np.float32(random.randn(5, *shape) * real)


def written(make):
    made = make()
    model, runner = made if isinstance(made, tuple) else (made, made)
    weights = [random.normal(0, 0.8, weight.shape) for weight in model.get_weights()]
    is_variance = [np.all(weight == 1) for weight in model.get_weights()]
    model.set_weights([abs(w) if flag else w for w, flag in zip(weights, is_variance)])  # noqa: B905
    path = Path(tempfile.mkdtemp(), "model.h5")
    model.save(str(path))
    runner.load_weights(str(path))
    inputs = [draw(x, index) for index, x in enumerate(runner.inputs)]
    outputs = runner.predict(inputs)
    arrays = {"file": np.frombuffer(path.read_bytes(), "uint8")}
    for side, values in (
        ("in", inputs),
        ("out", outputs if isinstance(outputs, list) else [outputs]),
    ):
        arrays.update({f"{side}{index}": value for index, value in enumerate(values)})
    return {f"{make.__name__}/{key}": value for key, value in arrays.items()}


if __name__ == "__main__":
    models = [stacked, both_ways, shared_and_nested, frozen_inside]
    models += [keras_1_layers] if NUMBER < (2,) else [states, ordinary_layers, merged_masks]
    models += [characters, later_layers] * (NUMBER >= (2, 2))
    models += [dropped_masks] if sys.argv[1] != "keras" else []
    if VERSION == "2.2.4":
        import tensorflow as tf

        options = tf.GraphOptions(place_pruned_graph=True)  # so that a CPU can save cuDNN's layers
        keras.backend.set_session(tf.Session(config=tf.ConfigProto(graph_options=options)))
        models += [cudnn]
    if VERSION == "2.0.8":
        keras.backend.set_learning_phase(0)  # which it fails to pass on to a nested model
    arrays = {key: value for make in models for key, value in written(make).items()}
    np.savez_compressed(Path(__file__).with_name(f"{VERSION}.npz"), **arrays)
