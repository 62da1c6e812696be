"""Compares a model with outputs that its own framework saved."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import shape_fits
from keras_seqlayers.convert.report import ImportReport, TensorReport
from keras_seqlayers.convert.verify.closeness import check_tolerance, difference
from keras_seqlayers.padding.custom.sandbox import leaving_no_trace


def compare_saved(
    model: keras.Model, report: ImportReport, data: Any, tolerance: float
) -> dict[str, float]:
    """The largest difference in each output. Raises if one is too large."""
    check_tolerance(tolerance)
    if not isinstance(data, Mapping):
        raise GraphImportError(
            "`data` must hold the inputs and the saved outputs by name, as what `np.load` returns "
            f"for an `.npz` file does. Received: a {type(data).__name__}"
        )
    inputs, wanted = _arrays(data, report.inputs, "in"), _arrays(data, report.outputs, "out")
    given = inputs if len(inputs) > 1 else inputs[0]
    with leaving_no_trace(model):  # in a stateful model
        outputs = keras.tree.flatten(model.predict(given, report.inputs[0].shape[0], verbose=0))
    found = {
        tensor.name: difference(y, saved, tolerance)
        for tensor, y, saved in zip(report.outputs, outputs, wanted, strict=True)
    }
    if not all(is_close for _, is_close in found.values()):
        listed = ", ".join(f"{error:.3g} in {name!r}" for name, (error, _) in found.items())
        raise GraphImportError(
            f"The model differs from the saved outputs, by up to {listed}. If they are this "
            "file's own outputs for these inputs, please report it."
        )
    return {name: error for name, (error, _) in found.items()}


def _arrays(data: Any, tensors: Sequence[TensorReport], prefix: str) -> list[np.ndarray]:
    arrays = []
    for index, tensor in enumerate(tensors):
        keys = tensor.name, f"{prefix}{index}"
        found = (np.asarray(data[k]) for k in keys if k in data)
        if (array := next(found, None)) is None or not shape_fits(
            array.shape, (None, *tensor.shape[1:])
        ):
            raise GraphImportError(
                f"The data must hold the inputs and the saved outputs, with an array of shape "
                f"{tensor.shape} named {keys[0]!r} or {keys[1]!r}. Received: "
                + ("none" if array is None else f"shape {array.shape}")
            )
        arrays.append(array)
    return arrays
