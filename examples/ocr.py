"""Read lines of digits from images of varying width: convolutions, two directions, and CTC.

The lines are drawn here, in the fonts that come with Matplotlib, at random sizes and spacings and
with noise. Nothing tells the model where in an image a digit lies.

Needs the `examples` extra. Writes ocr.png to the working directory.
"""

import itertools
import string
from pathlib import Path

import keras
import matplotlib
import numpy as np
from keras import layers
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

import keras_seqlayers as ksl

FONTS = ["DejaVuSans", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSerif", "STIXGeneralBol"]
HEIGHT, MOST_DIGITS = 16, 6
LINES, BATCH = 12_800, 32
BLANK = 10  # so that a digit is its own class
rng = np.random.default_rng(0)


def draw_digits(name, size):
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"{name}.ttf"), size)
    glyphs = []
    for digit in string.digits:
        image = Image.new("L", (round(font.getlength(digit)), HEIGHT))
        ImageDraw.Draw(image).text((0, HEIGHT / 2), digit, 255, font, anchor="lm")
        glyphs.append(np.asarray(image) / 255)
    return glyphs


STYLES = list(itertools.starmap(draw_digits, itertools.product(FONTS, range(12, 17))))


def draw_lines(count):
    """A list of images, each of its own width, and a list of their digits."""
    images, labels = [], []
    for _ in range(count):
        glyphs = STYLES[rng.integers(len(STYLES))]
        digits = rng.integers(10, size=rng.integers(1, MOST_DIGITS + 1))
        line = np.hstack([np.pad(glyphs[d], [(0, 0), rng.integers(0, 4, 2)]) for d in digits])
        line = np.roll(line, rng.integers(-1, 2), axis=0) + rng.normal(0, 0.1, line.shape)
        images.append(line[..., None])
        labels.append(digits)
    return images, labels


def make_model():
    return ksl.Sequential(
        [
            keras.Input((HEIGHT, None, 1)),
            layers.Conv2D(16, 3, strides=2, padding="same"),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Conv2D(32, 3, strides=2, padding="same"),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Permute((2, 1, 3)),
            layers.Reshape((-1, HEIGHT // 4 * 32)),  # one frame for every four columns
            ksl.Bidirectional(ksl.BlockLSTM(32)),
            layers.Dense(BLANK + 1),
        ]
    )


def text(ids):
    return "".join(str(digit) for digit in ids if digit >= 0)


def plot(images, guesses, truths):
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(4, 3).flat
    for axes, image, guess, truth in zip(panels, images, guesses, truths, strict=False):
        axes.imshow(image[..., 0], "gray_r", vmin=-0.2, vmax=1)
        axes.set(xticks=[], yticks=[])
        is_right = guess == truth
        axes.set_title(guess if is_right else f"{guess}, for {truth}", c="k" if is_right else "r")
    figure.savefig("ocr.png")


keras.utils.set_random_seed(0)
model = make_model()
rate = keras.optimizers.schedules.CosineDecay(0.01, LINES // BATCH)
model.compile(keras.optimizers.Adam(rate, global_clipnorm=5), ksl.losses.CTC(BLANK))
model.fit(*draw_lines(LINES), batch_size=BATCH, verbose=0)

reader = ksl.Model(model.inputs[0], ksl.CTCDecode(BLANK)(model.outputs[0]))
images, labels = draw_lines(500)
guesses, truths = (
    [text(row) for row in ids] for ids in (reader.predict(images, verbose=0), labels)
)
accuracy = np.mean(np.equal(guesses, truths))
print(f"{accuracy:.1%} of {len(images)} new lines are read without a mistake")

alone = text(reader.predict_on_batch(images[0][None])[0])
print(f"The first reads {guesses[0]} in its batch, and {alone} by itself")

plot(images, guesses, truths)
print("Wrote ocr.png")
if accuracy < 0.95 or alone != guesses[0]:
    raise SystemExit("The reader fell short of 95%, or padding changed its result.")
