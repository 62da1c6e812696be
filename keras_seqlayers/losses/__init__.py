"""Losses that take each row's steps from the mask."""

from keras_seqlayers.losses.crf import CRF
from keras_seqlayers.losses.ctc import CTC

__all__ = ["CRF", "CTC"]
