"""What the accelerators may leave undone, and what they leave to the portable code."""

import traceback
from typing import NamedTuple

NO_SECOND_ORDER = (
    "BlockLSTM's accelerator has no gradient of a gradient. Call "
    "`keras_seqlayers.use_accelerators(False)` first: the portable code has one."
)

_EXPORTERS = (
    "jax2onnx",
    "keras.src.export",
    "tensorflow.lite",
    "tensorflow.python.saved_model",
    "tf2onnx",
)


class Needs(NamedTuple):
    """What the caller will ask of a result."""

    gradients: bool = True  # only a hint: without it they take longer
    final_c: bool = True  # without it, the final state's `c` may be None


def exporting() -> bool:
    """Whether an exporter is tracing the model. None of them says so, but each is on the stack."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(_EXPORTERS) for module in modules)
