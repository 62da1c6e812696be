"""Padding-safe sequence layers for Keras 3, and an importer for TensorFlow BlockLSTM graphs."""

from keras_seqlayers.layers.block_lstm import BlockLSTM

__all__ = ["BlockLSTM"]
__version__ = "0.1.0"
