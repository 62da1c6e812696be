"""Imports a TensorFlow 1 BlockLSTM model, runs it, checks it, saves it and loads it again.

The model adds numbers of any length. adder/train.py trained it in TensorFlow 1.15.5.
"""

import logging
import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # these two silence TensorFlow's start-up notes
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import numpy as np

import keras_seqlayers as ksl

logging.disable(logging.WARNING)  # TensorFlow takes calls at a few sizes for needless retracing

GRAPH = Path(__file__).parent / "adder" / "model.pb"
PAIRS = [(7, 5), (999_999, 1), (31_415_926_535_897_932, 27_182_818_284_590_452)]


def add(model, pairs):
    """Each step is one column of digits, the units first. Short rows are padded."""
    lengths = np.array([len(str(max(pair))) + 1 for pair in pairs])
    places = [10**step for step in range(lengths.max())]
    columns = np.array([[10 * (a // p % 10) + b // p % 10 for p in places] for a, b in pairs])
    digits = model.predict([columns, lengths], verbose=0).argmax(-1)
    return [int("".join(map(str, row[:n][::-1]))) for row, n in zip(digits, lengths, strict=True)]


model = ksl.import_tf_graph(GRAPH, outputs=["probabilities"])
print(f"Imported {GRAPH.name} into Keras, on the {keras.backend.backend()} backend:")
for layer in model.layers:
    print(f"  {layer.name:16} {type(layer).__name__}")

print("\nIt adds:")
sums = add(model, PAIRS)
for (a, b), total in zip(PAIRS, sums, strict=True):
    print(f"  {a:,} + {b:,} = {total:,}")
assert sums == [a + b for a, b in PAIRS]

errors = ksl.verify_import(model, GRAPH, outputs=["probabilities"])
print(f"\nLargest difference from TensorFlow: {max(errors.values()):.1e}")

with tempfile.TemporaryDirectory(dir=".") as folder:
    path = Path(folder, "adder.keras")
    model.save(path)
    reloaded = keras.saving.load_model(path, safe_mode=True)
assert add(reloaded, PAIRS) == sums
print(f"Saved as {path.name} and loaded again: the sums are the same.")
