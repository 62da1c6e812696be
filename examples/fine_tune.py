"""Imports a TensorFlow 1 model, swaps its head, fine-tunes it and exports it as a SavedModel.

The model was trained to give the digits of a sum. Its new task is to say which columns carry.
"""

import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # these two silence TensorFlow's start-up notes
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import numpy as np
import tensorflow as tf

import keras_seqlayers as ksl

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)


def problems(rows, steps):
    """Columns of digits and lengths, whether each column carries, and which columns are real."""
    a, b = rng.integers(10, size=(2, rows, steps), dtype="int32")
    carries, carry = np.zeros((rows, steps, 1), "float32"), 0
    for step in range(steps):
        carries[:, step, 0] = carry = (a[:, step] + b[:, step] + carry) // 10
    lengths = rng.integers(1, steps + 1, rows, dtype="int32")
    return [10 * a + b, lengths], carries, np.arange(steps) < lengths[:, None]


imported = ksl.import_tf_graph(
    Path(__file__).parent / "adder" / "model.pb", outputs=["probabilities"]
)
imported.get_layer("embedding_table").trainable = False
features = imported.get_layer("head").input
model = ksl.Model(imported.inputs, keras.layers.Dense(1, "sigmoid", name="carries")(features))

# The features carry the mask of the lengths, so the loss counts real columns only.
x, y, _ = problems(2048, 12)
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
model.fit(x, y, batch_size=64, epochs=3, verbose=2)

x, y, real = problems(200, 30)
predicted = model.predict_on_batch(x)
accuracy = np.mean(predicted.round()[real] == y[real])
print(f"Accuracy on new, longer sums: {accuracy:.1%}")
assert accuracy > 0.99

model.save("carries.keras")
if keras.backend.backend() == "torch":
    # SavedModels come from the other two backends, and the .keras file loads on any.
    export = (
        "import keras, keras_seqlayers;"
        "keras.saving.load_model('carries.keras', compile=False).export('carries', verbose=False)"
    )
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    subprocess.run([sys.executable, "-c", export], env=environment, check=True)
else:
    model.export("carries", verbose=False)

exported = tf.saved_model.load("carries")
difference = np.abs(exported.serve(x) - predicted).max()
print(f"Wrote carries.keras, and a SavedModel in carries/ that differs by {difference:.1e}.")
assert difference < 1e-4
