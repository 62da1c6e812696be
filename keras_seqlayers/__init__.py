"""Padding-safe sequence layers for Keras 3, and an importer for TensorFlow BlockLSTM graphs."""

__version__ = "0.1.0"
