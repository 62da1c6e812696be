"""The stages of importing a `.h5` file, in order."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_seqlayers.convert.errors import GraphImportError, OptionsNeededError
from keras_seqlayers.convert.keras_h5.configs import Upgrade
from keras_seqlayers.convert.keras_h5.entries import Entry
from keras_seqlayers.convert.keras_h5.flow import Flow
from keras_seqlayers.convert.keras_h5.graph import GraphBuilder, input_entries, output_names
from keras_seqlayers.convert.keras_h5.hdf5 import Stored, read_weights, text
from keras_seqlayers.convert.keras_h5.weights import Weights
from keras_seqlayers.convert.keras_h5.writer import Writer
from keras_seqlayers.convert.layered import finished_model, reading
from keras_seqlayers.models.model import Model
from keras_seqlayers.padding.masks import keeping_masks


def import_h5(
    path: Path, custom_objects: Mapping[str, Any], architecture: str | os.PathLike | None
) -> Model:
    with reading("The file"):
        with h5py.File(path, "r", locking=False) as file:
            stored = read_weights(file)
            keys = "model_config", "training_config", "keras_version", "backend"
            stated = {key: text(file.attrs[key]) for key in keys if key in file.attrs}
        if architecture is None and "model_config" not in stated:
            architecture = path.with_suffix(".json")
        config = _read_json(Path(architecture)) if architecture else _parsed(stated["model_config"])
        upgrade = Upgrade(_writer(config, stated, stored), custom_objects)
        model, weights = Entry.of(config), Weights(stored)
        if not model.is_model:
            raise GraphImportError(
                f"The model is of the class {model.kind!r}, whose code is not in the file. Write "
                "it for Keras 3, and call its `load_weights`."
            )
        with keeping_masks():
            inputs = [_input(entry, model, upgrade) for entry in input_entries(model)]
            graph = GraphBuilder(upgrade, weights, model.makes_masks or bool(custom_objects))
            flows = graph.call(model, [Flow(x) for _, x in inputs])
            graph.finish(model)
            outputs = zip(output_names(model, len(flows)), map(Flow.as_output, flows), strict=True)
            if architecture:
                upgrade.record("architecture", "Takes the layers from", Path(architecture).name)
            for loss in _losses(json.loads(stated.get("training_config", "{}")).get("loss")):
                upgrade.record("training", "Is not compiled. The file's loss is", loss)
            return finished_model(str(upgrade.writer), inputs, list(outputs), upgrade.changes)


def _parsed(content: str | bytes) -> Any:
    """Some releases wrap tuples, shapes and arrays in a dict."""

    def unwrapped(found: dict[str, Any]) -> Any:
        if found.get("class_name") in ("__tuple__", "TensorShape"):
            return found["items"]
        return found["value"] if found.get("type") == "ndarray" else found

    return json.loads(content, object_hook=unwrapped)


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise OptionsNeededError(
            f"The file holds weights alone, and needs the JSON of `model.to_json()` as {path}.",
            "Put it there, or pass its path as `architecture`.",
            {"architecture": ...},
        )
    with reading(str(path)):
        config = _parsed(path.read_bytes())
    # Many scripts passed the text of `to_json` to `json.dump`.
    return _parsed(config) if isinstance(config, str) else config


def _writer(
    config: dict[str, Any], stated: dict[str, str], stored: dict[str, list[Stored]]
) -> Writer:
    """Keras 1 states no backend, and only TensorFlow ends the names of weights in `:0`."""
    names = [each.name for group in stored.values() for each in group]
    is_theano = names and not any(name.endswith(":0") for name in names)
    backend = stated.get("backend") or ("theano" if is_theano else "tensorflow")
    return Writer(config.get("keras_version") or stated.get("keras_version", "1.0"), backend)


def _input(entry: Entry, model: Entry, upgrade: Upgrade) -> tuple[str, keras.KerasTensor]:
    config = entry.config
    shape = config.get("batch_input_shape")
    if shape is None and isinstance(model.config, dict):
        shape = model.config.get("build_input_shape")
    if shape is None or config.get("ragged") or config.get("sparse"):
        raise entry.refusal(
            "does not give the shape of a dense input",
            "Start the model with an `Input` in the Keras that wrote the file, and save it again.",
        )
    name = entry.name if entry.kind == "InputLayer" else f"{entry.name}_input"
    dtype = config.get("input_dtype") or config.get("dtype")
    dtype = dtype if isinstance(dtype, str) else None
    return name, keras.Input(batch_shape=shape, dtype=dtype, name=upgrade.free_name(name))


def _losses(given: Any) -> list[str]:
    if isinstance(given, dict):
        return [given["class_name"]] if "class_name" in given else _losses(list(given.values()))
    if isinstance(given, list):
        return [name for each in given for name in _losses(each)]
    return [] if given is None else [str(given)]
