"""A training step of `BatchNormalization` that counts only the real entries."""

from collections.abc import Callable

from keras import backend, layers, ops

from keras_seqlayers.layers.time_axis import Tensor


def normalize_real(
    layer: layers.BatchNormalization,
    run: Callable[[Tensor, Tensor], Tensor],
    inputs: Tensor,
    real: Tensor,
) -> Tensor:
    """Normalise `inputs` by the entries where `real`, which broadcasts against them, is true.

    Keras's own masked statistics fail with one channel, or channels that are not last, and decay
    the moving averages on a batch of padding. So they serve, as `run(inputs, mask)`, only for
    renormalisation and for subclasses with a `call` of their own.
    """
    if layer.renorm or type(layer).call is not layers.BatchNormalization.call:
        return run(inputs, ops.any(real, axis=-1))

    dtype = backend.result_type(inputs.dtype, "float32")
    inputs = ops.cast(inputs, dtype)
    count = _total(layer, ops.where(real, ops.ones_like(inputs), 0))
    divisor = ops.where(count > 0, count, 1)
    mean = _total(layer, ops.where(real, inputs, 0)) / divisor
    variance = _total(layer, ops.square(ops.where(real, inputs - mean, 0))) / divisor

    mean, variance, count = (ops.reshape(value, (-1,)) for value in (mean, variance, count))
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        before = ops.cast(moving, dtype)
        after = before * layer.momentum + ops.stop_gradient(value) * (1 - layer.momentum)
        moving.assign(ops.where(count > 0, after, before))

    beta = ops.cast(layer.beta, dtype) if layer.center else None
    gamma = ops.cast(layer.gamma, dtype) if layer.scale else None
    outputs = ops.batch_normalization(
        inputs, mean, variance, layer.axis, beta, gamma, layer.epsilon
    )
    return ops.cast(outputs, layer.compute_dtype)


def _total(layer: layers.BatchNormalization, values: Tensor) -> Tensor:
    """The sum for each channel, up to a factor that all such sums share."""
    rank = len(values.shape)
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    if layer.synchronized:
        return ops.moments(values, axes, keepdims=True, synchronized=True)[0]
    return ops.sum(values, axes, keepdims=True)
