"""The rules for Keras's layers and ops, by family."""

from typing import Any

from keras_seqlayers.padding.plan.steps import LAYER_RULES
from keras_seqlayers.padding.rules import (
    attention,
    indexing,
    merging,
    normalisation,
    ordering,
    products,
    recurrent,
    reductions,
    reshapes,
    shapes,
    sources,
    stepwise,
    stock,
    windows,
)

__all__ = [
    "attention",
    "indexing",
    "merging",
    "normalisation",
    "ordering",
    "products",
    "recurrent",
    "reductions",
    "reshapes",
    "shapes",
    "sources",
    "stepwise",
    "stock",
    "windows",
]

# These have work to do even where nothing is masked.
_RECURRENT = (recurrent.recurrent, recurrent.both_directions)
ALWAYS = (*_RECURRENT, normalisation.batch)
# What comes out of these is still a softmax.
KEEP_VALUES = {
    *("Identity", "Cast", "Copy", "StopGradient", "Reshape", "Permute", "Transpose", "Swapaxes"),
    *("Moveaxis", "Squeeze", "ExpandDims", "GetItem", "Flip", "Dropout", "ActivityRegularization"),
    *("Cropping1D", "UpSampling1D"),
}


def mixes_steps(op: Any, name: str) -> bool:
    """Whether a stock layer lets later steps reach earlier ones, given a sequence with no mask."""
    found = LAYER_RULES.get(name)
    if found in (windows.convolution, windows.pooling):
        return max(getattr(op, "kernel_size", None) or op.pool_size) > 1
    return found in (*_RECURRENT, attention.attention, normalisation.groups)
