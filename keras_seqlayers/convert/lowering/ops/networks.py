"""Convolution, pooling, normalisation and the other ops of `tf.nn`."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from keras_seqlayers.convert.lowering.ops.table import axis_in, dims, integers, one_of, op, require
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.build import apply, make
from keras_seqlayers.convert.symbolic.constants import constant
from keras_seqlayers.convert.symbolic.shapes import with_size
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value

_FORMATS = ("NHWC", "NCHW", "NDHWC", "NCDHW")


def _channel_axis(data_format: str, rank: int) -> int:
    one_of("data_format", data_format, *_FORMATS)
    return 1 if data_format.startswith("NC") else rank - 1


@op("BiasAdd", "BiasAddV1")
def bias_add(x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    axis = _channel_axis(data_format, x.rank)
    total = apply("add", build.move_axis(x, axis, x.rank - 1), bias)
    return build.move_axis(total, x.rank - 1, axis)


@op("Softmax")
def softmax(x: Value) -> Value:
    return make("softmax", x, axis=x.rank - 1)


@op("LogSoftmax")
def log_softmax(x: Value) -> Value:
    return make("log_softmax", x, axis=x.rank - 1)


@op("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Value, labels: Value) -> Value:
    """Only the first output: the other is the gradient."""
    total = build.reduce("sum", apply("multiply", labels, log_softmax(logits)), [1])
    return apply("negative", total)


@op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(logits: Value, labels: Value) -> Value:
    """Likewise."""
    return apply("negative", make("pick", log_softmax(logits), labels))


def _spatial(name: str, values: Sequence[int], channel_axis: int) -> tuple[int, ...]:
    values = list(values)
    others = [values.pop(channel_axis), values.pop(0)]
    require(others == [1, 1], f"its {name} for the batch or the channels is not 1")
    require(min(values) >= 1, f"its {name} is not positive")
    return tuple(values)


def _windowed(
    x: Value,
    data_format: str,
    padding: str,
    explicit: Sequence[int],
    fill: float,
    run: Callable[[Value, str, int], Value],
) -> Value:
    """`run(channels-last x, Keras's padding, the graph's channel axis)`, in the graph's layout."""
    one_of("padding", padding, "SAME", "VALID", "EXPLICIT")
    axis = _channel_axis(data_format, x.rank)
    if padding == "EXPLICIT":
        x = build.pad(x, zip(explicit[::2], explicit[1::2], strict=True), constant_values=fill)
    result = run(
        build.move_axis(x, axis, x.rank - 1), "same" if padding == "SAME" else "valid", axis
    )
    return build.move_axis(result, x.rank - 1, axis)


def _slide(
    kernel: str, x: Value, *filters: Value, window: Sequence[object], **params: object
) -> Value:
    """A windowed op, without the axis that TensorFlow adds to run a 1D one as a 2D one."""
    result = make(kernel, x, *filters, data_format="channels_last", **params)
    added = [axis for axis, span in enumerate(window) if span == x.shape[axis + 1] == 1]
    if len(window) != 2 or not added:
        return result
    kept = 1 - added[0]
    params = {key: (v[kept],) if isinstance(v, tuple) else v for key, v in params.items()}
    inputs = [build.drop_axes(x, [added[0] + 1]), *(build.drop_axes(f, added[:1]) for f in filters)]
    return build.reshape(make(kernel, *inputs, data_format="channels_last", **params), result.shape)


def _convolution(
    kernel: str,
    /,
    x: Value,
    filters: Value,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: Sequence[int] = (),
) -> Value:
    def run(x: Value, padding: str, axis: int) -> Value:
        steps, rates = _spatial("stride", strides, axis), _spatial("dilation", dilations, axis)
        require(max(steps) == 1 or max(rates) == 1, "it has both strides and dilations")
        if not isinstance(x.shape[-1], int):
            x = build.sized(x, -1, filters.shape[-2])
        require(x.shape[-1] % filters.shape[-2] == 0, "its filters do not fit its input's channels")
        options = {"strides": steps, "padding": padding, "dilation_rate": rates}
        return _slide(kernel, x, filters, window=filters.shape[:-2], **options)

    return _windowed(x, data_format, padding, explicit_paddings, 0, run)


def _pooling(
    kernel: str,
    /,
    x: Value,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    explicit_paddings: Sequence[int] = (),
) -> Value:
    def run(x: Value, padding: str, axis: int) -> Value:
        window, steps = _spatial("window", ksize, axis), _spatial("stride", strides, axis)
        pool = functools.partial(_slide, kernel, window=window, pool_size=window, strides=steps)
        if (kernel, padding) != ("average_pool", "same"):
            return pool(x, padding=padding)
        # TensorFlow averages over the real elements alone, which not every backend does.
        widths = [(0, 0), *map(_same_padding, x.shape[1:-1], window, steps), (0, 0)]
        ones = build.full((1, *x.shape[1:-1], 1), 1, x.dtype)
        return apply("divide", *(pool(build.pad(y, widths), padding="valid") for y in (x, ones)))

    require(x.is_float, "it pools integers")
    return _windowed(x, data_format, padding, explicit_paddings, -np.inf, run)


def _same_padding(size: Dim, window: int, stride: int) -> tuple[Dim, Dim]:
    total = (size - 1) // stride * stride + window - size
    total = total if window >= stride else sizes.maximum(total, 0)
    return total // 2, total - total // 2


op("Conv2D", "Conv3D")(functools.partial(_convolution, "conv"))
op("DepthwiseConv2dNative")(functools.partial(_convolution, "depthwise_conv"))
op("MaxPool", "MaxPool3D")(functools.partial(_pooling, "max_pool"))
op("AvgPool", "AvgPool3D")(functools.partial(_pooling, "average_pool"))


@op("MaxPoolV2")
def max_pool_v2(x: Value, ksize: Value, strides: Value, *, padding: str, data_format: str) -> Value:
    window, steps = integers(ksize, "window"), integers(strides, "stride")
    return _pooling(
        "max_pool", x, ksize=window, strides=steps, padding=padding, data_format=data_format
    )


@op("ExtractImagePatches")
def patches(
    x: Value, *, ksizes: list[int], strides: list[int], rates: list[int], padding: str
) -> Value:
    one_of("padding", padding, "SAME", "VALID")
    options = {"window": ksizes, "stride": strides, "rate": rates}
    per_axis = zip(*(_spatial(name, values, 3) for name, values in options.items()), strict=True)
    # The first axis of the image becomes two, so its second is then axis 3.
    for axis, (window, stride, rate) in zip((1, 3), per_axis, strict=True):
        span = (window - 1) * rate + 1
        if padding == "SAME":
            x = build.pad(x, _only(x.rank, axis, _same_padding(x.shape[axis], span, stride)))
        starts = apply("multiply", build.arange((x.shape[axis] - span) // stride + 1), stride)
        offsets = constant(np.arange(0, span, rate))
        x = build.take(x, apply("add", build.expand(starts, 1), offsets), axis)
    x = build.move_axis(x, 2, 3)
    return build.reshape(x, [*x.shape[:3], sizes.product(x.shape[3:])])


@op("Conv2DBackpropInput")
def transposed_convolution(
    shape: Value,
    filters: Value,
    x: Value,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: Sequence[int] = (),
) -> Value:
    """A convolution with the filters reversed, over the input spread out by its strides."""
    one_of("padding", padding, "SAME", "VALID")
    one_of("data_format", data_format, "NHWC")
    one_of("dilations", list(dilations), [1] * 4)
    _, *wanted, channels = dims(shape, "shape")
    require(channels == filters.shape[2], "it is grouped")
    for axis, size, stride in zip((1, 2), wanted, _spatial("stride", strides, 3), strict=True):
        (window,), count = integers(constant(filters.shape[axis - 1]), "window"), x.shape[axis]
        cropped = _same_padding(size, window, stride)[0] if padding == "SAME" else 0
        x = build.pad(build.expand(x, axis + 1), _only(5, axis + 1, (0, stride - 1)))
        x = build.reshape(x, [*x.shape[:axis], count * stride, *x.shape[axis + 2 :]])
        x = build.cut(build.pad(x, _only(4, axis, (window - 1, window))), axis, cropped, None)
        full = size + window - 1
        x = build.reshape(build.cut(x, axis, 0, full), with_size(x.shape, axis, full))
    turned = build.transpose(build.flip(build.flip(filters, 0), 1), [0, 1, 3, 2])
    options = {"strides": (1, 1), "padding": "valid", "dilation_rate": (1, 1)}
    return _slide("conv", x, turned, window=turned.shape[:2], **options)


def _only(rank: int, axis: int, pair: tuple[Dim, Dim]) -> list[tuple[Dim, Dim]]:
    """The widths that pad just one axis."""
    return [pair if index == axis else (0, 0) for index in range(rank)]


@op("BatchNormalization")
def batch_normalization(
    x: Value, *weights: Value, axis: int, epsilon: float, momentum: float
) -> Value:
    """gamma, beta, the moving mean and the moving variance."""
    along, last = axis_in(axis, x.rank), x.rank - 1
    # Half precision is normalised in the weights' single precision.
    wide = build.move_axis(build.cast(x, weights[0].dtype), along, last)
    wide = build.sized(wide, last, weights[0].shape[0])
    result = make("batch_norm", wide, *weights, epsilon=epsilon, momentum=momentum)
    return build.cast(build.move_axis(result, last, along), x.dtype)


@op("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def fused_batch_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *moving: Value,
    epsilon: float,
    data_format: str,
    is_training: bool,
    exponential_avg_factor: float = 1.0,
) -> list[Value]:
    """The result and the next moving statistics. The other outputs serve the gradient."""
    axis = _channel_axis(data_format, x.rank)
    normalise = functools.partial(
        batch_normalization, x, gamma, beta, axis=axis, epsilon=epsilon, momentum=0.99
    )
    if not is_training:
        return [normalise(*moving), *moving]
    mean, variance, unbiased = _moments(build.cast(x, gamma.dtype), axis)

    def averaged(old: Value, new: Value) -> Value:
        kept = apply("multiply", old, 1 - exponential_avg_factor)
        return apply("add", kept, apply("multiply", new, exponential_avg_factor))

    fresh = [mean, unbiased]
    updated = fresh if exponential_avg_factor == 1 else map(averaged, moving, fresh)
    return [normalise(mean, variance), *updated]


def _moments(x: Value, channel_axis: int) -> tuple[Value, Value, Value]:
    """Each channel's mean and variance, and the variance with Bessel's correction."""
    others = [axis for axis in range(x.rank) if axis != channel_axis]
    mean = build.reduce("mean", x, others, keep=True)
    variance = build.reduce("mean", apply("square", apply("subtract", x, mean)), others)
    count = sizes.product(x.shape[axis] for axis in others)
    counts = (build.cast(constant(n), x.dtype) for n in (count, sizes.maximum(count - 1, 1)))
    unbiased = apply("multiply", variance, apply("divide", *counts))
    return build.drop_axes(mean, others), variance, unbiased


@op("Dropout")
def dropout(
    x: Value,
    *,
    rate: float,
    noise_shape: Sequence[int | None] | None,
    same_each_step: bool = False,
    name: str,
) -> Value:
    shape = None if noise_shape is None else (1,) * (x.rank - len(noise_shape)) + tuple(noise_shape)
    return make(
        "dropout", x, rate=float(rate), noise_shape=shape, same_each_step=same_each_step, name=name
    )


@op("LRN")
def local_response(x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Value:
    channels = build.arange(x.shape[-1])
    distance = apply("abs", apply("subtract", build.expand(channels, 1), channels))
    near = apply("less_equal", distance, depth_radius)
    total = make("einsum", apply("square", x), build.cast(near, x.dtype), equation="abcd,de->abce")
    scale = apply("add", apply("multiply", total, alpha), bias)
    return apply("divide", x, apply("power", scale, beta))


def _resize(
    bilinear: bool, /, x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    require(size.op == "constant", "its size depends on the data, not on shapes alone")
    x = build.cast(x, "float32") if bilinear else x
    for axis, new in enumerate(size.data.tolist(), 1):
        spans = (x.shape[axis] - align_corners, sizes.maximum(new - align_corners, 1))
        scale = make("rounded_divide", *(build.cast(constant(span), "float32") for span in spans))
        places = apply("add", build.cast(build.arange(new), "float32"), 0.5 * half_pixel_centers)
        places = apply("multiply", places, scale)
        if bilinear:
            x = _interpolate(x, apply("subtract", places, 0.5 * half_pixel_centers), axis)
        else:
            x = _nearest(x, places, axis, rounds=align_corners)
    return x


def _nearest(x: Value, places: Value, axis: int, rounds: bool) -> Value:
    # Adding a half would be fused with the product before it, and skip that one's rounding.
    halves = build.cast(apply("multiply", places, 2), "int32")
    indices = apply("floor_divide", apply("add", halves, int(rounds)), 2)
    return build.take(x, apply("minimum", indices, constant(x.shape[axis] - 1)), axis)


def _interpolate(x: Value, places: Value, axis: int) -> Value:
    last = build.cast(constant(x.shape[axis] - 1), "float32")
    places = apply("minimum", apply("maximum", places, 0), last)
    low, high = (
        build.take(x, build.cast(apply(f, places), "int32"), axis) for f in ("floor", "ceil")
    )
    fraction = apply("subtract", places, apply("floor", places))
    fraction = build.reshape(fraction, [*places.shape] + [1] * (3 - axis))
    return apply("add", low, apply("multiply", apply("subtract", high, low), fraction))


op("ResizeBilinear")(functools.partial(_resize, True))
op("ResizeNearestNeighbor")(functools.partial(_resize, False))
