"""`import_model`: tells a file's format by its content, and hands it to that importer."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import h5py

from keras_seqlayers.convert.dl4j.importer import import_zip
from keras_seqlayers.convert.errors import GraphImportError, naming
from keras_seqlayers.convert.importer import import_tf_graph
from keras_seqlayers.convert.keras_h5.importer import import_h5
from keras_seqlayers.convert.layered import reading
from keras_seqlayers.models.model import Model


def import_model(
    path: str | os.PathLike,
    *,
    custom_objects: Mapping[str, Any] | None = None,
    architecture: str | os.PathLike | None = None,
    **options: Any,
) -> Model:
    """Returns a `Model` that computes what a file of an older framework does, on any backend.

    It reads the `.h5` files of Keras 1 and 2, the zips of Deeplearning4j, and all that
    `import_tf_graph` does, whatever the file's name. Nothing in the file is executed.
    `model.import_report` describes the result, and lists what was left out.

    Args:
        path: The file, or the folder or prefix of a TensorFlow model.
        custom_objects: For a Keras file, what stands in for a `Lambda`, an unknown layer or an
            unknown activation. A key is the name of a layer, a class or a function in the file.
            A value is a Keras 3 layer, its class, or a function of tensors.
        architecture: For a Keras file of weights alone, the JSON of `model.to_json()`. By default
            it is the file of the same name that ends in `.json`.
        **options: For a TensorFlow file, those of `import_tf_graph`.

    Returns:
        A `Model` that is not compiled, with an `import_report`.

    Raises:
        GraphImportError: If the file cannot be read, or the model would not equal its source.

    Example:
        >>> import_model("examples/adder/model.pb").import_report.format
        'TensorFlow'
    """
    of_keras = {"custom_objects": custom_objects, "architecture": architecture}
    with naming(path):
        format = format_of(path)
        for owner, given in ("Keras", of_keras), ("TensorFlow", options):
            if format != owner and (names := [key for key in given if given[key] is not None]):
                raise GraphImportError(
                    f"Leave out `{names[0]}`, which does not apply to a {format} file."
                )
        if format == "Keras":
            return import_h5(Path(path), custom_objects or {}, architecture)
        return (
            import_tf_graph(path, **options) if format == "TensorFlow" else import_zip(Path(path))
        )


def format_of(source: Any) -> Literal["Keras", "Deeplearning4j", "TensorFlow"]:
    """TensorFlow's files have no mark, so they are all the rest."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return "TensorFlow"
    with reading("The file"), open(source, "rb") as file:
        start = file.read(4)
        if start == b"\x89HDF" or h5py.is_hdf5(source):
            return "Keras"
        if start != b"PK\x03\x04":
            return "TensorFlow"
        if {"config.json", "metadata.json"} <= set(zipfile.ZipFile(file).namelist()):
            raise GraphImportError(
                "This is a `.keras` file already. Open it with `keras.saving.load_model`."
            )
        return "Deeplearning4j"
