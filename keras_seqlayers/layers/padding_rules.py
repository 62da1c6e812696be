"""How each kind of layer runs inside a wrapper, so that it ignores padding and keeps the mask."""

from collections.abc import Callable
from typing import Any

from keras import backend, layers, ops, tree
from keras.layers import Layer

from keras_seqlayers.layers.batch_statistics import normalize_real
from keras_seqlayers.layers.inner_call import Call, carried_masks, spread, with_missing_masks
from keras_seqlayers.layers.inner_layer import (
    ATTENTION,
    GLOBAL_AVERAGE,
    GLOBAL_MAX,
    GLOBAL_POOLING,
    STOCK_RECURRENT,
    is_custom,
)
from keras_seqlayers.layers.masks import (
    align,
    attach_mask,
    combine,
    fill_masked,
    mask_of,
    reduce_mask,
    sizes_agree,
    with_mask,
)
from keras_seqlayers.layers.time_axis import AXES, Tensor


def _other(call: Call) -> Any:
    """A layer that would drop the mask, or one that takes a mask."""
    if call.inputs is None:
        return call.as_usual()
    inputs, masks = call.inputs, call.masks
    if call.mask is not None and not tree.is_nested(inputs):
        inputs = with_missing_masks(inputs, [call.mask])
    elif call.mask is None and _takes_row_mask(call):
        masks = spread(call.padding.real_rows, inputs)
    outputs = call.with_own_masks(call.run(inputs, masks))
    if call.mask is None:
        return outputs
    carried = carried_masks(call.layer, outputs, call.mask, call.padding.data_format)
    return with_missing_masks(outputs, carried)


def _takes_row_mask(call: Call) -> bool:
    # With more axes, or with ids, a layer would read the mask as one over its own steps.
    return (
        call.padding.real_rows is not None
        and is_custom(call.layer)
        and ops.is_tensor(call.inputs)
        and len(call.inputs.shape) == 2
        and backend.is_float_dtype(call.inputs.dtype)
    )


def _mask_maker(call: Call) -> Tensor:
    """`Embedding` and `Masking`, which would drop or replace an incoming mask."""
    outputs = call.run(call.inputs)
    return with_mask(outputs, combine(call.mask, call.own_mask(call.inputs, None)))


def _recurrent(call: Call) -> Any:
    """Stock recurrent layers, which multiply by padding and repeat outputs across it."""
    if call.mask is None:
        return call.as_usual()
    steps, first_output = reduce_mask(call.mask), _output_before_any_step(call)
    # On JAX a mask is not broadcast against states that have spatial axes.
    passed = align(steps, call.inputs) if isinstance(call.layer, _CONV_RECURRENT) else steps
    outputs = call.run(attach_mask(fill_masked(call.inputs, call.mask), steps), passed)
    masks = carried_masks(call.layer, outputs, steps, "channels_last")
    flat = [
        output if mask is None else attach_mask(fill_masked(output, mask), mask)
        for output, mask in zip(tree.flatten(outputs), masks, strict=True)
    ]
    if first_output is not None and sizes_agree(first_output.shape, flat[0].shape):
        started = align(ops.any(steps, axis=1), flat[0])
        flat[0] = ops.where(started, flat[0], ops.cast(first_output, flat[0].dtype))
    return tree.pack_sequence_as(outputs, flat)


def _output_before_any_step(call: Call) -> Tensor | None:
    """The final output of an empty row: the initial `h`, which only JAX returns by itself."""
    if not isinstance(call.layer, layers.RNN) or call.layer.return_sequences:
        return None
    given = call.args[1] if len(call.args) > 1 else call.kwargs.get("initial_state")
    h = tree.flatten(call.layer.states if given is None else given)[0]
    return None if h is None else ops.copy(h)  # Torch is about to overwrite a state in place


def _attention(call: Call) -> Any:
    """Multi-head attention, which has a mask argument for each of its tensors."""
    value = call.args[1] if len(call.args) > 1 else call.kwargs["value"]
    value_mask = call.mask if value is call.inputs else call.dropped_mask(value)
    for name, mask in (("query_mask", call.mask), ("value_mask", value_mask)):
        if call.kwargs.get(name) is None:
            call.kwargs[name] = mask
    return with_missing_masks(call.run(call.inputs), [call.mask])


def _softmax(call: Call) -> Tensor:
    """`Softmax`, which would broadcast a sequence's mask against the last axes."""
    # Attention's scores have more axes, or come with a mask that is meant for the last ones.
    scores = len(call.inputs.shape) > 3 or len(call.args) > 1 or call.kwargs.get("mask") is not None
    if call.mask is None or (scores and mask_of(call.inputs) is None):
        return call.as_usual()
    real = align(call.mask, call.inputs, call.padding.data_format)
    return with_mask(call.run(call.inputs, real), call.mask)


def _merging(call: Call) -> Tensor:
    """`Add`, `Concatenate` and the like, which need a mask on every input, and features last."""
    data_format = call.padding.data_format
    all_masked = all(mask is not None for mask in tree.flatten(mask_of(call.inputs)))
    if call.mask is None or (all_masked and data_format != "channels_first"):
        return call.as_usual()
    outputs = call.run([with_mask(x, None) for x in call.inputs])
    mask_axes = (*AXES[data_format], *range(2, len(call.mask.shape)))
    if (
        isinstance(call.layer, layers.Concatenate)
        and call.layer.axis % len(outputs.shape) in mask_axes
    ):
        return call.with_own_masks(outputs)
    return with_mask(outputs, combine(*call.masks))


def _batch_normalization(call: Call) -> Tensor:
    layer, inputs, real = call.layer, call.inputs, None
    if call.mask is not None:
        features_first = layer.axis % len(inputs.shape) == 1
        real = align(call.mask, inputs, "channels_first" if features_first else "channels_last")
    if call.padding.real_rows is not None:
        real = combine(real, align(spread(call.padding.real_rows, inputs), inputs))
    if real is None or not (call.kwargs.get("training") and layer.trainable):
        return with_mask(call.run(inputs), call.mask)
    return with_mask(normalize_real(layer, call.run, inputs, real), call.mask)


def _convolution(call: Call) -> Any:
    if call.mask is None or len(call.mask.shape) != 2:
        return _other(call)
    outputs = call.run(fill_masked(call.inputs, call.mask, call.data_format))
    return with_mask(outputs, _window_mask(call, outputs, call.layer.kernel_size[0]))


def _transposed_convolution(call: Call) -> Any:
    """An output step is real if it lies in the stretch that a real input step writes to."""
    if call.mask is None or len(call.mask.shape) != 2:
        return _other(call)
    layer, stride = call.layer, call.layer.strides[0]
    outputs = call.run(fill_masked(call.inputs, call.mask, call.data_format))
    width = (layer.kernel_size[0] - 1) * layer.dilation_rate[0] + 1
    overhang = max(width - stride, 0) if layer.padding == "valid" else 0
    steps = ops.arange(ops.shape(outputs)[AXES[call.data_format][1]], dtype="int32")
    sources = (steps[:, None] - ops.arange(overhang + 1, dtype="int32")) // stride
    sources = ops.clip(sources, 0, ops.shape(call.mask)[1] - 1)
    return with_mask(outputs, ops.any(ops.take(call.mask, sources, axis=1), axis=-1))


def _pooling(call: Call) -> Any:
    if call.mask is None:
        return call.run(call.inputs)
    outputs = _pool_real(call)
    if len(call.mask.shape) != 2 or isinstance(call.layer, GLOBAL_POOLING):
        return outputs
    return with_mask(outputs, _window_mask(call, outputs, call.layer.pool_size[0]))


def _pool_real(call: Call) -> Tensor:
    """The maximum or mean of the real entries in each window, and zero if it has none."""
    ones = fill_masked(ops.ones_like(call.inputs), call.mask, call.data_format)
    share = call.run(ones)
    fill = float("-inf") if isinstance(call.layer, _MAX_POOLING) else 0
    pooled = call.run(fill_masked(call.inputs, call.mask, call.data_format, fill))
    return fill_masked(pooled, share > 0) / fill_masked(share, share > 0, value=1)


def _window_mask(call: Call, outputs: Tensor, width: int) -> Tensor:
    """The output steps that the sequence without its padding would give."""
    layer = call.layer
    steps = ops.shape(outputs)[AXES[call.data_format][1]]
    starts = ops.arange(steps, dtype="int32") * layer.strides[0]
    if layer.padding != "valid":
        return ops.take(call.mask, starts, axis=1)
    dilation = getattr(layer, "dilation_rate", (1,))[0]
    return combine(*(ops.take(call.mask, starts + tap * dilation, axis=1) for tap in range(width)))


def _resampling(call: Call) -> Tensor:
    """Layers that repeat, crop or add steps, and do the same to the mask."""
    outputs = call.run(call.inputs)
    if call.mask is None or len(call.mask.shape) != 2:
        return outputs
    # Steps that ZeroPadding1D adds are real, so it is the padding that is tracked.
    padded = ops.cast(ops.logical_not(call.mask), call.inputs.dtype)
    padded = call.run(align(padded, call.inputs, call.data_format))
    features = 1 if call.data_format == "channels_first" else 2
    return with_mask(outputs, ops.squeeze(padded, features) < 0.5)


def _permutation(call: Call) -> Any:
    """Swapping time and features changes the data format, but not the mask."""
    if call.mask is None or len(call.inputs.shape) != 3 or len(call.mask.shape) != 2:
        return _other(call)
    return with_mask(call.run(call.inputs), call.mask)


_CONV_RECURRENT = (layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
_MAX_POOLING = (*GLOBAL_MAX, layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
_AVERAGE_POOLING = (
    *GLOBAL_AVERAGE,
    layers.AveragePooling1D,
    layers.AveragePooling2D,
    layers.AveragePooling3D,
)
_CONVOLUTIONS = (
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
    layers.SeparableConv1D,
    layers.SeparableConv2D,
)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_MERGING = (
    layers.Add,
    layers.Subtract,
    layers.Multiply,
    layers.Average,
    layers.Maximum,
    layers.Minimum,
    layers.Concatenate,
)
_RULES = (
    (STOCK_RECURRENT, _recurrent),
    ((layers.BatchNormalization,), _batch_normalization),
    ((layers.Embedding, layers.Masking), _mask_maker),
    (ATTENTION, _attention),
    ((layers.Softmax,), _softmax),
    (_MERGING, _merging),
    (_CONVOLUTIONS, _convolution),
    (_TRANSPOSED, _transposed_convolution),
    (_MAX_POOLING + _AVERAGE_POOLING, _pooling),
    ((layers.UpSampling1D, layers.Cropping1D, layers.ZeroPadding1D), _resampling),
    ((layers.Permute,), _permutation),
)


def rule_for(layer: Layer, supports_masking: bool) -> Callable[[Call], Any] | None:
    """The rule for `layer`, or None if it is right as it is."""
    for classes, rule in _RULES:
        if isinstance(layer, classes):
            return rule
    takes_mask = "mask" in layer.call_signature_parameters
    return _other if takes_mask or not supports_masking else None
