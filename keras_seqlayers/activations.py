"""Activations that old models have and Keras 3 lacks."""

from keras import ops

from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Tensor

__all__ = ["legacy_hard_sigmoid"]


@register
def legacy_hard_sigmoid(x: Tensor) -> Tensor:
    """The hard sigmoid of Keras 1, Keras 2 and Deeplearning4j: `clip(0.2 * x + 0.5, 0, 1)`.

    That of Keras 3 has a slope of 1/6.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor of the same shape, from 0 to 1.

    Example:
        >>> round(float(activations.legacy_hard_sigmoid(np.array(1.0))), 3)
        0.7
    """
    return ops.clip(0.2 * x + 0.5, 0, 1)
