"""Streams an imported model over a long input in chunks, and shows that this equals one pass.

The model adds numbers. Its carry lives in the LSTM's state, which goes from chunk to chunk.
"""

import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # these two silence TensorFlow's start-up notes
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import numpy as np

import keras_seqlayers as ksl

DIGITS, CHUNK = 2000, 64

# The state has a default of zeros in the graph. Naming it makes it an input.
model = ksl.import_tf_graph(
    Path(__file__).parent / "adder" / "model.pb",
    inputs=["columns", "lengths", "state_c", "state_h"],
    outputs=["probabilities", "new_c", "new_h"],
)


def run(columns, size):
    """Every chunk has one size, so the model compiles once. `lengths` marks the last's padding."""
    state, results = [np.zeros((1, 16), "float32")] * 2, []
    for start in range(0, len(columns), size):
        chunk = columns[start : start + size]
        padded = np.pad(chunk, (0, size - len(chunk)))[None]
        probabilities, *state = model.predict_on_batch([padded, np.array([len(chunk)]), *state])
        results.append(probabilities[0, : len(chunk)])
    return np.concatenate(results)


def number(digits):
    return int("".join(map(str, digits[::-1])))


a, b = np.random.default_rng(0).integers(10, size=(2, DIGITS))
columns = np.append(10 * a + b, 0)  # one more column, for the last carry
streamed, whole = run(columns, CHUNK), run(columns, len(columns))

difference = np.abs(streamed - whole).max()
print(f"{len(columns):,} steps in chunks of {CHUNK} differ from one pass by {difference:.1e}.")
assert difference < 1e-5
assert number(streamed.argmax(-1)) == number(a) + number(b)
print(f"The sum of the two {DIGITS:,}-digit numbers is right.")
