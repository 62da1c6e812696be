"""The layers that have no state."""

from typing import Any

import numpy as np
from keras import layers, ops

from keras_seqlayers.convert.dl4j.activations import activation_of
from keras_seqlayers.convert.dl4j.building import Builder, loaded, unsupported
from keras_seqlayers.convert.dl4j.configuration import Part
from keras_seqlayers.convert.dl4j.forms import ArrangedTensor, Arrangement, require, sequence_form
from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.layers.time_distributed import TimeDistributedFF

_MATRICES = (Arrangement.VECTOR, Arrangement.ROWS)
_FEATURES = (*_MATRICES, Arrangement.NCW, Arrangement.NWC)


def dense(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    forms = [sequence_form(part)] if part.kind == "RnnOutputLayer" else _FEATURES
    x = require(value, *forms)
    return ArrangedTensor(_dense_layer(builder, part, x, builder.named())(x), value.form)


def _dense_layer(builder: Builder, part: Part, x: Any, name: str) -> layers.Dense:
    n_in, units = part.sizes
    has_bias = bool(part.get("hasBias", True))
    weights = [builder.take(n_in, units), *([builder.take(units)] if has_bias else [])]
    layer = layers.Dense(units, activation_of(part, has_rows=True), has_bias, name=name)
    return loaded(layer, part, x, weights)


def activation(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    is_by_step = part.kind == "RnnLossLayer"
    x = require(value, *([sequence_form(part)] if is_by_step else _FEATURES))
    function = activation_of(part, has_rows=is_by_step or value.form in _MATRICES)
    return ArrangedTensor(_activated(x, function, builder.named()), value.form)


def _activated(x: Any, function: Any, name: str) -> Any:
    is_layer = isinstance(function, layers.Layer)
    return (function if is_layer else layers.Activation(function, name=name))(x)


def dropout(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    return value


def time_distributed(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    x, inner = require(value, sequence_form(part)), part.inner()
    if inner.kind == "DropoutLayer":
        return value
    if inner.kind == "ActivationLayer":
        return value._replace(
            tensor=activation(builder, inner, ArrangedTensor(x, Arrangement.ROWS)).tensor
        )
    if inner.kind != "DenseLayer":
        raise unsupported(f"TimeDistributed around {inner.kind}")
    layer = _dense_layer(builder, inner, x, builder.named("step"))
    return ArrangedTensor(TimeDistributedFF(layer, name=builder.named())(x), value.form)


def embedding(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    is_sequence = part.kind == "EmbeddingSequenceLayer"
    ids = require(value, *((Arrangement.IDS, Arrangement.NCW) if is_sequence else _MATRICES))
    if value.form is not Arrangement.IDS:
        ids = ops.squeeze(ids, -1)
    table = builder.take(*part.sizes)
    if part.get("hasBias", not is_sequence):
        table += builder.take(part.sizes[1])
        builder.note("weights", "The bias was added to each row of the embedding")
    y = loaded(layers.Embedding(*part.sizes, name=builder.named()), part, ids, [table])(ids)
    if (function := activation_of(part, has_rows=not is_sequence)) != "linear":
        y = _activated(y, function, builder.named("activation"))
    return ArrangedTensor(y, sequence_form(part) if is_sequence else value.form)


def convolution(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    x = require(value, sequence_form(part))
    width, stride = int(part.fields["kernelSize"][0]), int(part.fields["stride"][0])
    dilation, margin = int(part.get("dilation", [1])[0]), int(part.get("padding", [0])[0])
    mode = part.get("convolutionMode", "Truncate")
    padding = {"Strict": "valid", "Truncate": "valid", "Same": "same", "Causal": "causal"}[mode]
    if stride > 1 and dilation > 1:
        raise unsupported("a convolution with both a stride and a dilation")
    if mode == "Same" and stride > width:
        raise unsupported("a convolution in the mode Same whose stride exceeds its width")
    if padding == "valid" and margin:
        x = layers.ZeroPadding1D(margin, "channels_last", name=builder.named("padding"))(x)
    filters = part.sizes[1]
    bias = [builder.take(filters)] if part.get("hasBias", True) else []
    kernel = _convolution_kernel(builder, part, width)
    layer = layers.Conv1D(
        filters,
        width,
        strides=stride,
        padding=padding,
        data_format="channels_last",
        dilation_rate=dilation,
        activation=activation_of(part),
        use_bias=bool(bias),
        name=builder.named(),
    )
    return ArrangedTensor(loaded(layer, part, x, [kernel, *bias])(x), value.form)


def _convolution_kernel(builder: Builder, part: Part, width: int) -> np.ndarray:
    """(width, in, out). Its order changed after 1.0.0-beta7, and no field changed with it."""
    n_in, filters = part.sizes
    is_before_beta7 = "cnn2dDataFormat" not in part.fields
    order = part.get("kernelOrder", "out,in,width" if is_before_beta7 else None)
    if order == "out,in,width":
        return builder.take(filters, n_in, width, order="C").T
    if order == "width,in,out":
        return builder.take(width, n_in, filters, order="C")
    raise RefusedError(
        "1.0.0-beta7 and later versions read its kernel in different orders, and the file does "
        "not tell which of them wrote it. In a copy of the zip, add a field to this layer in "
        'configuration.json: `"kernelOrder": "out,in,width"` for beta7, or '
        '`"kernelOrder": "width,in,out"` for M1 to M2.1.'
    )


def global_pooling(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    keeps_axis = not part.get("collapseDimensions", True)
    axes, kind = part.get("poolingDimensions", [2]), part.get("poolingType", "MAX")
    if axes != [2] and (axes != [1] or keeps_axis):
        raise unsupported(f"pooling over the axes {axes}")
    x = require(value, sequence_form(part))
    if kind in ("MAX", "AVG"):
        pooling = layers.GlobalMaxPooling1D if kind == "MAX" else layers.GlobalAveragePooling1D
        y = pooling("channels_last", keepdims=keeps_axis, name=builder.named())(x)
    elif kind == "SUM":
        y = ops.sum(x, axis=1, keepdims=keeps_axis)
    elif kind == "PNORM":
        power = int(part.fields["pnorm"])
        y = ops.power(ops.sum(ops.power(ops.abs(x), power), 1, keeps_axis), 1 / power)
    else:
        raise unsupported(f"the pooling type {kind}")
    return ArrangedTensor(y, Arrangement.NCW if keeps_axis else Arrangement.VECTOR)
