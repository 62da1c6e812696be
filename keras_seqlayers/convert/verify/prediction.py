"""Runs an imported model as its user will."""

import re

import keras
import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.report import ImportReport
from keras_seqlayers.convert.verify.precision import full_precision

Arrays = list[np.ndarray]


def predict(model: keras.Model, report: ImportReport, arrays: Arrays) -> Arrays:
    """Takes arrays in the graph's layout, and returns to that layout."""
    fed = [a.transpose(t.permutation) for a, t in zip(arrays, report.inputs, strict=True)]
    # Two batches, so that it shows if the model lets `predict` part rows that affect each other.
    batch_size = next(filter(None, (t.shape[0] for t in report.inputs)), (len(fed[0]) + 1) // 2)
    try:
        with full_precision():
            results = model.predict(fed if len(fed) > 1 else fed[0], batch_size, verbose=0)
    except Exception as error:  # each backend has its own kinds
        text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received by")[0]
        problem = " ".join(text.split())[:500]
        raise GraphImportError(
            f"The model fails on inputs that TensorFlow accepts: {problem}"
        ) from error
    return [
        np.transpose(result, np.argsort(t.permutation)) if t.transposed else np.asarray(result)
        for result, t in zip(keras.tree.flatten(results), report.outputs, strict=True)
    ]
