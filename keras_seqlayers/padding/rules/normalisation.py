"""Normalisation by the statistics of real entries."""

from collections.abc import Sequence
from typing import Any

from keras import backend, ops

from keras_seqlayers.padding.plan.steps import Call, Needs, Site, Step, rule, unchanged
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.padding.rules.reductions import moments
from keras_seqlayers.types import Tensor


@rule(layers="BatchNormalization")
def batch(site: Site) -> Step:
    layer, layout = site.op, Layout(site.x.layout.axes)
    layout = layout.home if layer.axis % layout.rank in layout.timelines else layout

    def run(call: Call) -> Tensor:
        if not (call.training and layer.trainable):
            return call()
        real = call.run.counted(call.x, layout)
        if real is None or "mask" in site.kwargs:
            return call()
        if layer.renorm:
            return call.with_masks(mask=ops.any(ops.broadcast_to(real, ops.shape(call.x)), axis=-1))
        return _train(layer, call.x, real)

    # Keras's own masked statistics fail with one channel, or with channels that are not last.
    is_served = layer.axis % layout.rank == layout.rank - 1 == 2 and site.x.shape[-1] != 1
    needs = Needs.KERAS_MASK if is_served else Needs.WRAPPER
    return Step([layout], run, {site.x: layout}, needs=needs if layout.is_padded else Needs.NOTHING)


def _train(layer: Any, inputs: Tensor, real: Tensor) -> Tensor:
    """A batch of nothing but padding leaves the moving averages alone."""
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


def _total(layer: Any, values: Tensor) -> Tensor:
    """The sum for each channel, up to a factor that all such sums share."""
    rank = len(values.shape)
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    if layer.synchronized:
        return ops.moments(values, axes, keepdims=True, synchronized=True)[0]
    return ops.sum(values, axes, keepdims=True)


@rule(layers="LayerNormalization RMSNormalization")
def within_rows(site: Site) -> Step:
    layer, axes = site.op, sorted(site.axes(site.op.axis))
    if site.x.layout.batch_axis in axes:
        raise site.refusal("it combines the rows of a padded batch with one another")
    if not any(axis in site.x.layout.timelines for axis in axes):
        return unchanged(site)
    layout = Layout(site.x.layout.home.axes)  # each position has weights of its own
    is_rms = not hasattr(layer, "center")
    weights = (layer.scale, None) if is_rms else (layer.gamma, layer.beta)

    def run(call: Call) -> Tensor:
        mean, variance = moments(call.x, call.run.real(layout), axes)
        x = ops.cast(call.x, mean.dtype)
        x = x if is_rms or layer.rms_scaling else x - mean
        x = x * ops.rsqrt(variance + (ops.square(mean) if is_rms else 0) + layer.epsilon)
        return _affine(layer, x, axes, *weights)

    return Step([layout], run, {site.x: layout})


@rule(layers="GroupNormalization")
def groups(site: Site) -> Step:
    layer, layout = site.op, Layout(site.x.layout.axes)
    channels = layer.axis % layout.rank
    if layout.batch_axis != 0 or layout.axes[channels]:
        raise site.refusal(
            "its channel axis is the time axis or the batch axis", "Check its `axis`."
        )
    if not layout.timelines:
        return unchanged(site)

    def run(call: Call) -> Tensor:
        shape = list(ops.shape(call.x))
        split = shape.copy()
        split[channels : channels + 1] = layer.groups, shape[channels] // layer.groups
        x, real = ops.reshape(call.x, split), ops.expand_dims(call.run.real(layout), channels)
        mean, variance = moments(x, real, [a for a in range(1, len(split)) if a != channels])
        x = (ops.cast(x, mean.dtype) - mean) * ops.rsqrt(variance + layer.epsilon)
        return _affine(layer, ops.reshape(x, shape), [channels], layer.gamma, layer.beta)

    return Step([layout], run)


def _affine(layer: Any, x: Tensor, axes: Sequence[int], scale: Any, offset: Any) -> Tensor:
    def placed(weight: Any) -> Tensor:
        sizes = dict(zip(axes, weight.shape, strict=True))
        shape = [sizes.get(axis, 1) for axis in range(len(x.shape))]
        return ops.reshape(ops.cast(weight, x.dtype), shape)

    x = x if scale is None else x * placed(scale)
    return ops.cast(x if offset is None else x + placed(offset), layer.compute_dtype)
