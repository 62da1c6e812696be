"""Imports a graph that DeepSpeech exported, and makes the inputs that it expects."""

import itertools
import struct
from pathlib import Path

import numpy as np

import keras_seqlayers as ksl

TONE_MODEL = Path(__file__).parent / "output_graph.pb"
CONTEXT, COEFFICIENTS = 9, 26  # each step also sees 9 frames on either side


def import_network(path):
    """From windows, lengths and two states to (batch, time, characters + 1), the blank last.

    The file takes one row of 16 steps, and each None sets a size free.
    """
    return ksl.import_tf_graph(
        path,
        inputs={
            "input_node": (None, None, 2 * CONTEXT + 1, COEFFICIENTS),
            "input_lengths": (None,),
            "previous_state_c": None,
            "previous_state_h": None,
        },
        outputs=["logits"],  # probabilities, despite the name
    )


class Features:
    """The graph's own branch from samples to MFCCs, which in the file takes a single window."""

    def __init__(self, path):
        self.model = ksl.import_tf_graph(path, inputs={"input_samples": (None,)}, outputs=["mfccs"])
        self.rate = self._setting("sample_rate")
        self.window = self.rate * self._setting("feature_win_len") // 1000
        self.stride = self.rate * self._setting("feature_win_step") // 1000

    def _setting(self, name):
        """Release 0.5 keeps these as the attributes of one node."""
        constants = self.model.import_report.constants
        for key in f"metadata_{name}", f"model_metadata/{name}":
            if key in constants:
                return constants[key].item()
        raise ksl.GraphImportError(f"The graph does not say what its {name} is.")

    def __call__(self, recordings):
        """The padded windows of some arrays of samples, and how many each has."""
        # With one length for all, the model compiles once.
        longest = max(self.window, *map(len, recordings))
        mfccs = []
        for samples in recordings:
            frames = self.model.predict_on_batch(np.pad(samples, (0, longest - len(samples))))
            mfccs.append(frames[: max(0, (len(samples) - self.window) // self.stride + 1)])
        return in_context(mfccs)


def in_context(mfccs):
    """A batch of (time, 19, 26) windows with zeros beyond each row's ends, and the lengths."""
    lengths = np.array([len(row) for row in mfccs], "int32")
    steps = max(1, lengths.max())
    padded = np.stack([np.pad(x, [(CONTEXT, CONTEXT + steps - len(x)), (0, 0)]) for x in mfccs])
    return padded[:, np.arange(steps)[:, None] + np.arange(2 * CONTEXT + 1)], lengths


def zero_states(network, rows):
    return [np.zeros((rows, state.shape[1]), "float32") for state in network.inputs[2:]]


def read_alphabet(network):
    """Each label's bytes, by its number. The file has a count, then each number, size and label."""
    packed = network.constants["metadata_alphabet"].item()
    packed = packed.encode() if isinstance(packed, str) else packed
    labels, position = {}, 2
    for _ in range(*struct.unpack_from("<H", packed)):
        number, size = struct.unpack_from("<HH", packed, position)
        labels[number] = packed[position + 4 : position + 4 + size]
        position += 4 + size
    return [labels[number] for number in range(len(labels))]


def decode(probabilities, alphabet):
    """The likeliest label of each step, without repeats and blanks."""
    labels = [label for label, _ in itertools.groupby(probabilities.argmax(-1))]
    # In some models a label is one byte of a character.
    return b"".join(alphabet[n] for n in labels if n != len(alphabet)).decode(errors="replace")
