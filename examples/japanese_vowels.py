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

LONGEST, FEATURES, SPEAKERS = 29, 12, 9
UNITS, EPOCHS, BATCH = 64, 30, 30
GATES = {"i": "input gate", "f": "forget gate", "o": "output gate", "h": "output"}


def load(split):
    """The utterances, padded with NaN, and their speakers."""
    name = f"aeon/datasets/data/JapaneseVowels/JapaneseVowels_{split}.ts"
    lines = distribution("aeon").locate_file(name).read_text().partition("@data")[2].split()
    x, y = np.full((len(lines), LONGEST, FEATURES), np.nan, "float32"), []
    for row, line in zip(x, lines, strict=True):
        *features, speaker = line.split(":")
        steps = np.array([feature.split(",") for feature in features], "float32").T
        row[: len(steps)] = steps
        y.append(int(speaker) - 1)
    return x, np.array(y)


def train(lstm, x, y):
    model = keras.Sequential(
        [
            keras.Input((None, FEATURES)),
            keras.layers.GaussianNoise(0.7),  # 270 utterances are few. NaN stays NaN.
            ksl.MaskZero(lstm, mask_value=np.nan),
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
    """Each gate of each unit over one utterance. The padding stays blank."""
    probe = ksl.BlockLSTM(UNITS, return_gates=True)
    probe.build(utterance.shape)
    probe.set_weights(trained.get_weights())
    gates = ksl.MaskZero(probe, mask_value=np.nan)(utterance)
    padding = np.isnan(utterance[0, :, 0])

    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(GATES)), GATES.items(), strict=True):
        values = np.where(padding, np.nan, keras.ops.convert_to_numpy(gates[name])[0].T)
        low, colours = (-1, "RdBu_r") if name == "h" else (0, "viridis")
        figure.colorbar(axes.imshow(values, colours, aspect="auto", vmin=low, vmax=1))
        axes.set(title=f"{name}: {title}", xlabel="step", ylabel="unit")
    figure.savefig("gates.png")


keras.utils.set_random_seed(0)
(x_train, y_train), (x_test, y_test) = load("TRAIN"), load("TEST")
mean, deviation = np.nanmean(x_train, (0, 1)), np.nanstd(x_train, (0, 1))
x_train, x_test = (x_train - mean) / deviation, (x_test - mean) / deviation

lstms = {
    "BlockLSTM": ksl.BlockLSTM(UNITS),
    "stock LSTM": keras.layers.LSTM(UNITS, return_sequences=True),
}
accuracy = {}
for name, lstm in lstms.items():
    guesses = train(lstm, x_train, y_train).predict_on_batch(x_test).argmax(-1)
    accuracy[name] = np.mean(guesses == y_test)
    print(f"{name}: {accuracy[name]:.1%} of {len(y_test)} test utterances")

plot_gates(lstms["BlockLSTM"], x_test[:1])
print("Wrote gates.png")
if accuracy["BlockLSTM"] < 0.95:
    raise SystemExit("BlockLSTM fell short of 95%.")
