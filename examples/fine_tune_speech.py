"""Fine-tunes an imported speech model on a new voice, with the CTC loss.

The model is laid out as DeepSpeech's export, which takes one row of 16 steps. Imported, it trains
on batches of whole utterances. The new voice is a semitone higher than the one that it knows.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # these two silence TensorFlow's start-up notes
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import numpy as np
from speech import deepspeech, tones

import keras_seqlayers as ksl

PITCH, BLANK = 2 ** (1 / 12), -1
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
network = deepspeech.import_network(deepspeech.TONE_MODEL)
features = deepspeech.Features(deepspeech.TONE_MODEL)


def utterances(count):
    """The network's inputs, and labels that are padded with -1."""
    texts = [tones.random_text(rng) for _ in range(count)]
    windows, lengths = features([tones.speak(text, rng, PITCH) for text in texts])
    labels = np.full((count, windows.shape[1]), -1, "int32")
    for row, text in zip(labels, texts, strict=True):
        row[: len(text)] = [tones.ALPHABET.index(character) for character in text]
    return [windows, lengths, *deepspeech.zero_states(network, count)], labels


# The output carries the mask of the lengths, so the decoder and the loss see real frames only.
reader = ksl.Model(network.inputs, ksl.CTCDecode(BLANK)(network.output))
tests, truths = utterances(100)


def share_right():
    return np.mean((reader.predict_on_batch(tests) == truths).all(axis=1))


before = share_right()
network.compile(keras.optimizers.Adam(0.002, global_clipnorm=5), ksl.losses.CTC(BLANK))
network.fit(*utterances(320), batch_size=16, epochs=10, verbose=0)
after = share_right()
print(f"Utterances without a mistake: {before:.0%} before, and {after:.0%} after")
if not before < 0.5 < 0.85 < after:
    raise SystemExit("The model did not learn the new voice.")
