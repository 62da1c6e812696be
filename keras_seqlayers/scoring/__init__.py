"""Losses and metrics of Keras, over the real steps of a batch."""
