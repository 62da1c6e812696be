"""The closed table of TensorFlow ops that can be imported, grouped by family."""

from keras_seqlayers.convert.lowering.ops import (
    arithmetic,
    arrays,
    audio,
    cudnn,
    decoders,
    division,
    indexing,
    lists,
    networks,
    recurrent,
)
from keras_seqlayers.convert.lowering.ops.table import OPS

__all__ = [
    "OPS",
    "arithmetic",
    "arrays",
    "audio",
    "cudnn",
    "decoders",
    "division",
    "indexing",
    "lists",
    "networks",
    "recurrent",
]
