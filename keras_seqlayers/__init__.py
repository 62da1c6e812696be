"""Padding-safe sequence layers for Keras 3, and an importer for old LSTM models."""

from keras_seqlayers import launch  # noqa: F401  (before Keras is imported)

# isort: split

from keras_seqlayers import activations, losses, metrics, padding_rules
from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.formats import import_model
from keras_seqlayers.convert.importer import import_tf_graph
from keras_seqlayers.convert.verify.check import verify_import
from keras_seqlayers.export import exporting
from keras_seqlayers.layers.bidirectional import Bidirectional
from keras_seqlayers.layers.block_lstm import BlockLSTM
from keras_seqlayers.layers.block_lstm_cell import BlockLSTMCell
from keras_seqlayers.layers.crf import CRF
from keras_seqlayers.layers.ctc_decode import CTCDecode
from keras_seqlayers.layers.last_time_step import LastTimeStep
from keras_seqlayers.layers.mask_zero import MaskZero
from keras_seqlayers.layers.repeat_over_time import RepeatOverTime
from keras_seqlayers.layers.time_distributed import TimeDistributedFF
from keras_seqlayers.lstm import use_accelerators
from keras_seqlayers.models import saved_names  # noqa: F401
from keras_seqlayers.models.check import check_padding
from keras_seqlayers.models.conversion import from_keras
from keras_seqlayers.models.model import Model
from keras_seqlayers.models.sequential import Sequential
from keras_seqlayers.padding.errors import PaddingError
from keras_seqlayers.padding.masks.real_steps import mask_of

__all__ = [
    "CRF",
    "Bidirectional",
    "BlockLSTM",
    "BlockLSTMCell",
    "CTCDecode",
    "GraphImportError",
    "LastTimeStep",
    "MaskZero",
    "Model",
    "PaddingError",
    "RepeatOverTime",
    "Sequential",
    "TimeDistributedFF",
    "activations",
    "check_padding",
    "exporting",
    "from_keras",
    "import_model",
    "import_tf_graph",
    "losses",
    "mask_of",
    "metrics",
    "padding_rules",
    "use_accelerators",
    "verify_import",
]
__version__ = "0.1.0"
