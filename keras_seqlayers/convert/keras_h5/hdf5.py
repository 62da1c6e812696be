"""Reads names and arrays from an HDF5 file, and nothing from outside it."""

import itertools
from typing import Any, NamedTuple

import h5py
import numpy as np

from keras_seqlayers.convert.errors import GraphImportError

_BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
_MOST_COMPRESSION = 1100  # more than gzip can reach


class Stored(NamedTuple):
    """A weight, with its name in the file."""

    name: str
    array: np.ndarray


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def read_weights(file: h5py.File) -> dict[str, list[Stored]]:
    """By the name of the layer, in the file's order."""
    group = _member(file, "model_weights") if "model_weights" in list(file) else file
    if not {"layer_names", "layer_names0"} & set(group.attrs):
        raise GraphImportError(
            "This HDF5 file holds no model or weights of Keras 1 or 2. If Keras 3 wrote it, use "
            "`model.load_weights`."
        )
    weights, left = {}, file.id.get_filesize()
    for layer in _names(group, "layer_names"):
        own = _member(group, layer)
        datasets = [(name, _member(own, name)) for name in _names(own, "weight_names")]
        left -= sum(dataset.id.get_storage_size() for _, dataset in datasets)
        weights[layer] = [Stored(name, _array(dataset, left >= 0)) for name, dataset in datasets]
    return weights


def _names(group: h5py.Group, key: str) -> list[str]:
    """A long list is stored in numbered parts."""
    parts = itertools.takewhile(group.attrs.__contains__, (f"{key}{i}" for i in itertools.count()))
    keys = [key] if key in group.attrs else parts
    return [text(name) for each in keys for name in group.attrs[each]]


def _member(group: Any, path: str) -> Any:
    for name in filter(None, path.split("/")):
        if not isinstance(link := group.get(name, getlink=True), h5py.HardLink):
            state = "is missing" if link is None else "is a link, which could lead to another file"
            raise GraphImportError(
                f"{path!r} {state}. Get a whole copy, or save the model again with `model.save`."
            )
        group = group[name]
    return group


def _array(dataset: h5py.Dataset, fits_file: bool) -> np.ndarray:
    options = dataset.id.get_create_plist()
    filters = {options.get_filter(index)[0] for index in range(options.get_nfilters())}
    if dataset.external or dataset.is_virtual or filters - _BUILT_IN_FILTERS:
        raise GraphImportError(
            f"The weight {dataset.name!r} needs another file or a plug-in, and neither is opened. "
            "Save the model again with `model.save`."
        )
    is_written = dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED
    room = dataset.id.get_storage_size() * (_MOST_COMPRESSION if filters else 1)
    is_whole = fits_file and dataset.nbytes <= room and (is_written or not dataset.size)
    if not is_whole or dataset.dtype.kind not in "fiub":
        raise GraphImportError(
            f"The file does not hold the numbers that {dataset.name!r} declares, {dataset.shape} "
            "of them. It is damaged, so get a whole copy."
        )
    return np.asarray(dataset[()])
