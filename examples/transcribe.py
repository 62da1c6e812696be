"""Turns WAV files into text with a DeepSpeech graph, whole utterances at a time and in batches.

With no arguments it writes some recordings of tones, and checks what a small model makes of them.
It takes the likeliest character of each step, and uses no language model.
"""

import argparse
import os
import struct
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # these two silence TensorFlow's start-up notes
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import numpy as np
from scipy import signal
from scipy.io import wavfile
from speech import deepspeech, tones

import keras_seqlayers as ksl

BATCH = 8
LONGEST_HEADER = 1024  # bytes


def read_wav(path, wanted_rate):
    """One channel of samples between -1 and 1, at the model's rate."""
    try:
        rate, data = wavfile.read(path)
    except (OSError, ValueError, struct.error, UnboundLocalError) as error:  # the last: no samples
        sys.exit(f"{path} is not a WAV file of integer or floating-point samples: {error}")
    if not data.size and Path(path).stat().st_size > LONGEST_HEADER:
        sys.exit(f"{path} is an unfinished recording: its header says that it has no samples.")
    if data.dtype.kind in "iu":
        half = 2.0 ** (8 * data.itemsize - 1)
        data = data / half - (data.dtype.kind == "u")
    mono = data.mean(axis=1) if data.ndim == 2 else data
    return signal.resample_poly(mono, wanted_rate, rate).astype("float32")


def alphabet_of(network, file):
    if file:
        lines = file.read_bytes().splitlines()
        alphabet = [line.replace(rb"\#", b"#") for line in lines if not line.startswith(b"#")]
    elif "metadata_alphabet" in network.import_report.constants:
        alphabet = deepspeech.read_alphabet(network)
    else:
        sys.exit("This graph holds no alphabet. Pass its alphabet.txt with --alphabet.")
    if len(alphabet) != (labels := network.output.shape[-1] - 1):
        sys.exit(f"The model has {labels} labels, and the alphabet has {len(alphabet)}.")
    return alphabet


def transcribe(graph, paths, alphabet_file=None):
    network, features = deepspeech.import_network(graph), deepspeech.Features(graph)
    alphabet = alphabet_of(network, alphabet_file)
    for start in range(0, len(paths), BATCH):
        batch = paths[start : start + BATCH]
        windows, lengths = features([read_wav(path, features.rate) for path in batch])
        states = deepspeech.zero_states(network, len(batch))
        probabilities = network.predict_on_batch([windows, lengths, *states])
        for row, length in zip(probabilities, lengths, strict=True):
            yield deepspeech.decode(row[:length], alphabet)


def demonstrate():
    rng = np.random.default_rng(0)
    texts = ["hello world", "the quick brown fox jumps over the lazy dog", "it's all tones"]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.wav") for number in range(len(texts))]
        for path, text, rate in zip(paths, texts, [16000, 44100, 48000], strict=True):
            wavfile.write(path, rate, np.int16(tones.speak(text, rng, rate=rate) * 32767))
        heard = list(transcribe(deepspeech.TONE_MODEL, paths))
    print(*heard, sep="\n")
    if heard != texts:
        sys.exit(f"That is wrong. The recordings say {texts}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", type=Path, help="an output_graph.pb or .pbmm")
    parser.add_argument("wavs", nargs="*", type=Path, metavar="wav")
    parser.add_argument("--alphabet", type=Path, help="alphabet.txt, for a graph that holds none")
    args = parser.parse_args()
    if not args.graph:
        return demonstrate()
    if not args.wavs:
        parser.error("name a graph and then at least one WAV file")
    try:
        texts = transcribe(args.graph, args.wavs, args.alphabet)
        for path, text in zip(args.wavs, texts, strict=True):
            print(f"{path}: {text}")
    except ksl.GraphImportError as error:
        sys.exit(f"{error}\nThis program takes the streaming export of DeepSpeech 0.5 or later.")
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
