"""The derivatives of activations, in terms of their outputs, which is what a step keeps."""

from collections.abc import Callable
from typing import TypeAlias

from keras import activations, ops

from keras_seqlayers.activations import legacy_hard_sigmoid
from keras_seqlayers.types import Tensor

Function: TypeAlias = Callable[[Tensor], Tensor]

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _between(y: Tensor, low: float, high: float) -> Tensor:
    return ops.cast(ops.logical_and(y > low, y < high), y.dtype)


SLOPES: dict[Function, Function] = {
    activations.tanh: lambda y: 1 - y * y,
    activations.sigmoid: lambda y: y * (1 - y),
    activations.linear: ops.ones_like,
    activations.relu: lambda y: ops.cast(y > 0, y.dtype),
    activations.relu6: lambda y: _between(y, 0, 6),
    activations.leaky_relu: lambda y: 0.2 + 0.8 * ops.cast(y > 0, y.dtype),
    activations.elu: lambda y: ops.minimum(y, 0) + 1,
    activations.selu: lambda y: ops.where(y > 0, _SELU_SCALE, y + _SELU_SCALE * _SELU_ALPHA),
    activations.softplus: lambda y: 1 - ops.exp(-y),
    activations.softsign: lambda y: (1 - ops.abs(y)) ** 2,
    activations.hard_tanh: lambda y: _between(y, -1, 1),
    activations.hard_sigmoid: lambda y: _between(y, 0, 1) / 6,
    legacy_hard_sigmoid: lambda y: 0.2 * _between(y, 0, 1),
}
