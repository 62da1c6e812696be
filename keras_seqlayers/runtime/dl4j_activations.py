"""Deeplearning4j's activations that Keras has no name for."""

from keras import ops

from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Tensor

LEAK = 0.01


@register
def slightly_leaky_relu(x: Tensor) -> Tensor:
    """Keras's `leaky_relu` has a slope of 0.2."""
    return ops.leaky_relu(x, LEAK)


@register
def cube(x: Tensor) -> Tensor:
    return x * x * x


@register
def rectified_tanh(x: Tensor) -> Tensor:
    return ops.relu(ops.tanh(x))
