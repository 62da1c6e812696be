"""What has to be done differently while an exporter traces the model."""

import math
import traceback
from typing import Any

import keras
from keras import ops

_EXPORTERS = (
    "jax2onnx",
    "keras.src.export",
    "tensorflow.lite",
    "tensorflow.python.saved_model",
    "tf2onnx",
)


def exporting() -> bool:
    """Whether an exporter is tracing the model. None of them says so, but each is on the stack."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(_EXPORTERS) for module in modules)


def where(keep: Any, value: Any, otherwise: Any) -> Any:
    """`ops.where`, in a form that discards NaN and infinity in ONNX too."""
    is_tensorflow = keras.backend.backend() == "tensorflow"
    if not (is_tensorflow and keras.backend.is_float_dtype(value.dtype) and exporting()):
        return ops.where(keep, value, otherwise)
    # tf2onnx turns a selection into two products, unless its condition is a test for NaN.
    marker = ops.where(keep, 0.0, math.nan)
    return ops.where(ops.not_equal(marker, marker), otherwise, value)


def refuse_tracing() -> None:
    """Raises if Torch is recording one call, as if it stood for calls of every size."""
    if keras.backend.backend() != "torch":
        return
    import torch

    if torch.jit.is_tracing():
        raise ValueError(
            "TorchScript tracing, which Keras uses to export ONNX with unknown sizes from Torch, "
            "would freeze the sequence length. Save the model as `.keras` and export it with "
            "KERAS_BACKEND=tensorflow, or pass an `input_signature` with no unknown size."
        )
