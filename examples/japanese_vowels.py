"""Tell nine speakers apart by utterances of 7 to 29 steps, and plot the LSTM's gates.

The data is Japanese Vowels, by M. Kudo, J. Toyama and M. Shimbo: "Multidimensional Curve
Classification Using Passing-Through Regions", Pattern Recognition Letters 20 (1999), 1103-1111.
It comes from the UCI Machine Learning Repository and ships inside the `aeon` package.

Needs the `examples` extra. Writes gates.png to the working directory.
"""

from importlib.metadata import distribution

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_seqlayers as ksl

FEATURES, SPEAKERS = 12, 9
UNITS, EPOCHS, BATCH = 64, 30, 30
GATES = {"i": "input gate", "f": "forget gate", "o": "output gate", "h": "output"}


def load(split):
    """The utterances, as a list of (steps, features) arrays, and their speakers."""
    name = f"aeon/datasets/data/JapaneseVowels/JapaneseVowels_{split}.ts"
    lines = distribution("aeon").locate_file(name).read_text().partition("@data")[2].split()
    x, y = [], []
    for line in lines:
        *features, speaker = line.split(":")
        x.append(np.array([feature.split(",") for feature in features], "float32").T)
        y.append(int(speaker) - 1)
    return x, np.array(y)


def train(lstm, x, y):
    model = ksl.Sequential(
        [
            keras.Input((None, FEATURES)),
            keras.layers.GaussianNoise(0.7),  # 270 utterances are few
            lstm,
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(SPEAKERS, activation="softmax"),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(0.02, EPOCHS * len(x) // BATCH)
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(x, np.eye(SPEAKERS)[y], batch_size=BATCH, epochs=EPOCHS, verbose=0)
    return model


def plot_gates(trained, utterance):
    """Each gate of each unit over one utterance."""
    probe = ksl.BlockLSTM(UNITS, return_gates=True)
    probe.build((None, *utterance.shape))
    probe.set_weights(trained.get_weights())
    gates = probe(utterance[None])

    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(GATES)), GATES.items(), strict=True):
        values = keras.ops.convert_to_numpy(gates[name])[0].T
        low, colours = (-1, "RdBu_r") if name == "h" else (0, "viridis")
        figure.colorbar(axes.imshow(values, colours, aspect="auto", vmin=low, vmax=1))
        axes.set(title=f"{name}: {title}", xlabel="step", ylabel="unit")
    figure.savefig("gates.png")


keras.utils.set_random_seed(0)
(x_train, y_train), (x_test, y_test) = load("TRAIN"), load("TEST")
steps = np.concatenate(x_train)
x_train, x_test = ([(row - steps.mean(0)) / steps.std(0) for row in x] for x in (x_train, x_test))

lstms = {
    "BlockLSTM": ksl.BlockLSTM(UNITS),
    "stock LSTM": keras.layers.LSTM(UNITS, return_sequences=True),
}
accuracy = {}
for name, lstm in lstms.items():
    guesses = train(lstm, x_train, y_train).predict(x_test, verbose=0).argmax(-1)
    accuracy[name] = np.mean(guesses == y_test)
    print(f"{name}: {accuracy[name]:.1%} of {len(y_test)} test utterances")

plot_gates(lstms["BlockLSTM"], x_test[0])
print("Wrote gates.png")
if accuracy["BlockLSTM"] < 0.95:
    raise SystemExit("BlockLSTM fell short of 95%.")
