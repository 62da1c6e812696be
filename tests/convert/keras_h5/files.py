"""Files that old releases of Keras wrote, and ways to change them."""

import contextlib
import json
from pathlib import Path

import h5py
import keras
import numpy as np

RELEASES = {path.stem: np.load(path) for path in sorted(Path(__file__).parent.glob("*/*.npz"))}
CASES = [(name, key[:-5]) for name, arrays in RELEASES.items() for key in arrays if "/file" in key]


def unpacked(folder, release, model):
    """The file's path, its inputs and the outputs that its own Keras gave."""
    arrays, path = RELEASES[release], folder / "model.h5"
    path.write_bytes(arrays[f"{model}/file"].tobytes())
    inputs, outputs = (
        [arrays[key] for key in arrays if key.startswith(f"{model}/{side}")]
        for side in ("in", "out")
    )
    return path, inputs if len(inputs) > 1 else inputs[0], outputs


@contextlib.contextmanager
def editing(path):
    """The open file, and the list of its layers' configs, which is written back."""
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        own = config["config"]
        yield file, own if isinstance(own, list) else own["layers"]
        file.attrs["model_config"] = json.dumps(config)


def write(path, layers, weights, version="2.2.4", backend="tensorflow"):
    """A Sequential model of `(class, config)` layers, with a list of arrays by layer name."""
    with h5py.File(path, "w") as file:
        specs = [{"class_name": kind, "config": config} for kind, config in layers]
        config = json.dumps({"class_name": "Sequential", "config": specs})
        file.attrs.update(model_config=config, keras_version=version, backend=backend)
        group = file.create_group("model_weights")
        group.attrs["layer_names"] = list(weights)
        for name, arrays in weights.items():
            own = group.create_group(name)
            own.attrs["weight_names"] = [f"weight_{index}" for index in range(len(arrays))]
            for index, array in enumerate(arrays):
                own[f"weight_{index}"] = array
    return path


def assert_predicts(model, inputs, outputs):
    found = keras.tree.flatten(model.predict(inputs, verbose=0))
    for got, wanted in zip(found, outputs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5, strict=True)
