"""Metrics that count real steps only."""

from keras_seqlayers.metrics.entity_f1 import EntityF1
from keras_seqlayers.metrics.error_rate import ErrorRate
from keras_seqlayers.metrics.masked import Masked

__all__ = ["EntityF1", "ErrorRate", "Masked"]
