"""Each family of rules, against the plain model on each row alone."""

import importlib
import inspect
import pkgutil

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from keras_seqlayers.padding.masks import mask_of
from keras_seqlayers.padding.plan import stock
from keras_seqlayers.padding.plan.steps import LAYER_RULES, OP_RULES
from tests.helpers import array, close, model_of, normal, without_initializers


def mask_from(*rows):
    return np.array([[step == "x" for step in row] for row in rows])


# Padding on the right, on the left and in holes, and an empty row.
MASK = mask_from("xxxxx....", "...xxxxxx", ".x.xx.x.x", ".........")
EVEN_ROWS = mask_from("xxxx.....", "...xxxxxx", ".x.xx...x", ".........")
SEQUENCE, CHANNELS_FIRST = (None, 4), (4, None)
IMAGE, IMAGE_CHANNELS_FIRST, VIDEO = (3, None, 2), (2, 3, None), (None, 3, 3, 2)
FIRST = {"data_format": "channels_first"}
NOT_ON_3_15 = pytest.mark.skipif(
    keras.version().startswith("3.15."), reason="its op swaps two arguments, in any model"
)
no_negative_steps = pytest.mark.skipif(
    keras.backend.backend() == "torch", reason="Torch cannot slice backwards"
)


def case(name, *stages, shape=SEQUENCE, mask=MASK, marks=()):
    """Each stage is a function of a tensor, or a layer's class and arguments from `make`."""
    return pytest.param(stages, shape, mask, id=name, marks=marks)


def make(cls, *args, **kwargs):
    return lambda x: cls(*args, **kwargs)(x)


def plain_model(stages, shape):
    with without_initializers():
        model = model_of(*stages, shape=shape)
    for seed, weight in enumerate(model.trainable_weights):
        weight.assign(0.5 * normal(*weight.shape, seed=seed) if weight.shape else 0.7)
    return model


def wrapped_call(model, x, mask, **kwargs):
    """With NaN under the mask."""
    axis = model.input_shape.index(None, 1)
    x = np.moveaxis(x.copy(), axis, 1)
    x[~mask] = np.nan
    wrapper = ksl.MaskZero(model, None, time_axis=axis)
    return wrapper(np.moveaxis(x, 1, axis), mask=ops.convert_to_tensor(mask), **kwargs)


def as_one_program(function):
    """JAX compiles each eager op by itself, which takes far longer."""
    if keras.backend.backend() != "jax":
        return function
    options = {"xla_backend_optimization_level": 0}
    return importlib.import_module("jax").jit(function, compiler_options=options)


def assert_rows_are_as_if_alone(stages, shape, mask):
    model = plain_model(stages, shape)
    x = normal(len(mask), *(size or mask.shape[1] for size in shape))
    rows = np.flatnonzero(mask.any(axis=1)).tolist()

    @as_one_program
    def run():
        outputs = wrapped_call(model, x, mask)
        alone = [model(x[row].compress(mask[row], shape.index(None))[None]) for row in rows]
        return outputs, mask_of(outputs), alone

    outputs, output_mask, alone = run()
    assert np.isfinite(array(outputs)).all()
    for row, expected in zip(rows, alone, strict=True):
        actual = array(outputs)[row]
        if None in model.output_shape[1:]:
            axis, real = model.output_shape[1:].index(None), array(output_mask)[row]
            assert not actual.compress(~real, axis).round(20).any()
            actual = actual.compress(real, axis)
        np.testing.assert_allclose(actual, array(expected)[0], 1e-5, 5e-5, strict=True)


def conv(x):
    """After this, real steps lie at the front."""
    return layers.Conv1D(4, 3, padding="same")(x)


def dense(x):
    return layers.Dense(4)(x)


def turned(x):
    return ops.transpose(x, (0, 2, 1))


def halved(x):
    return layers.Conv1D(4, 3, strides=2, padding="same")(x)


WINDOWS = [
    case("valid", make(layers.Conv1D, 2, 3)),
    case("valid strided", make(layers.Conv1D, 2, 2, strides=3)),
    case("same, even kernel", make(layers.Conv1D, 2, 4, padding="same")),
    case("same strided", make(layers.Conv1D, 2, 5, strides=3, padding="same")),
    case("stride over kernel", make(layers.Conv1D, 2, 1, strides=2, padding="same")),
    case("same dilated", make(layers.Conv1D, 2, 2, dilation_rate=3, padding="same")),
    case("causal dilated", make(layers.Conv1D, 2, 2, dilation_rate=2, padding="causal")),
    case("causal strided", make(layers.Conv1D, 2, 3, strides=2, padding="causal")),
    case("depthwise", make(layers.DepthwiseConv1D, 3, 2, "same")),
    case("separable", make(layers.SeparableConv1D, 2, 3, 2, "same")),
    case("channels first", make(layers.Conv1D, 2, 3, 2, "same", **FIRST), shape=CHANNELS_FIRST),
    case("image", make(layers.Conv2D, 2, (2, 3), (1, 2), "same"), shape=IMAGE),
    case("video", make(layers.Conv3D, 2, 3, 2, "same"), shape=VIDEO),
    case("max valid", make(layers.MaxPooling1D, 2)),
    case("max same", make(layers.MaxPooling1D, 4, 3, "same")),
    case("average same", make(layers.AveragePooling1D, 4, 1, "same")),
    case("average same strided", make(layers.AveragePooling1D, 3, 2, "same")),
    case("average image", make(layers.AveragePooling2D, 2, 2, "same"), shape=IMAGE),
    case("max image", make(layers.MaxPooling2D, 3, 2, "same", **FIRST), shape=IMAGE_CHANNELS_FIRST),
    case("transposed valid", make(layers.Conv1DTranspose, 2, 3)),
    case("transposed same", make(layers.Conv1DTranspose, 2, 4, padding="same")),
    case("transposed strided", make(layers.Conv1DTranspose, 2, 3, 2, "same")),
    case("transposed with gaps", make(layers.Conv1DTranspose, 2, 2, 3)),
    case("transposed, longer", make(layers.Conv1DTranspose, 2, 3, 2, "same", output_padding=1)),
    case("transposed image", make(layers.Conv2DTranspose, 2, 3, 2), shape=IMAGE),
    case("zero padding", dense, make(layers.ZeroPadding1D, (1, 2))),
    case("zero padding image", make(layers.ZeroPadding2D, ((1, 0), (0, 2))), shape=IMAGE),
    case("cropping", make(layers.Cropping1D, (1, 2))),
    case("cropping video", make(layers.Cropping3D, ((0, 2), (1, 0), (0, 0))), shape=VIDEO),
    case("upsampling", make(layers.UpSampling1D, 2), conv),
    case("bilinear", make(layers.UpSampling2D, 2, interpolation="bilinear"), shape=IMAGE),
    case("conv op", lambda x: ops.conv(x, normal(3, 4, 2), 2, "same")),
    case("depthwise op", lambda x: ops.depthwise_conv(x, normal(2, 4, 1), dilation_rate=2)),
    case(
        "transposed op",
        lambda x: ops.conv_transpose(x, normal(3, 2, 4), 2, "same"),
        marks=NOT_ON_3_15,
    ),
    case("max op", lambda x: ops.max_pool(x, 2, 2, "same")),
    case("average op", lambda x: ops.average_pool(x, 3, 2, "same"), shape=IMAGE),
]
SHAPES = [
    case("steps split", conv, make(layers.Reshape, (-1, 2))),
    case("steps merged", make(layers.Reshape, (-1, 8)), mask=EVEN_ROWS),
    case("steps regrouped", make(layers.Reshape, (-1, 6)), shape=(None, 9), mask=EVEN_ROWS),
    case("columns", make(layers.Permute, (2, 1, 3)), make(layers.Reshape, (-1, 6)), shape=IMAGE),
    case("heads", make(layers.Reshape, (-1, 2, 2)), lambda x: ops.moveaxis(x, 1, 2)),
    case("flip", conv, lambda x: ops.flip(x, 1), conv),
    case("repeat", lambda x: ops.repeat(x, 2, axis=1)),
    case("pad", lambda x: ops.pad(x, ((0, 0), (1, 2), (1, 0)), constant_values=3)),
    case("pad reflect", lambda x: ops.pad(x, ((0, 0), (1, 2), (0, 0)), "reflect")),
    case("pad symmetric", lambda x: ops.pad(x, ((0, 0), (2, 3), (1, 0)), "symmetric")),
    case("stack", lambda x: ops.stack([x, conv(x)], 1)),
    case("split", lambda x: ops.multiply(*ops.split(x, 2, axis=-1))),
    case("joined in time", lambda x: layers.Concatenate(1)([x, halved(x), x]), conv),
    case("summary joined", lambda x: ops.concatenate([x, ops.max(x, 1, keepdims=True)], 1), conv),
]
INDICES = [
    case("sort", lambda x: ops.sort(x, axis=1)),
    case("median", lambda x: ops.median(x, axis=1)),
    case("median_of_all", lambda x: x - ops.median(x, axis=(1, 2), keepdims=True)),
    case("diff", lambda x: ops.diff(x, 2, axis=1)),
    case("roll", lambda x: ops.roll(x, (-7, 1), axis=(1, 2))),
    case("first", lambda x: x[:, 0]),
    case("second last", lambda x: x[:, -2, 1:]),
    case("take", lambda x: ops.take(x, -1, axis=1)),
    case("last, time last", lambda x: x[..., -1], shape=CHANNELS_FIRST),
    case("last kept", lambda x: x - x[:, -1:]),
    case("middle", lambda x: x[:, 1:-1]),
    case("tail", lambda x: x[:, -3:]),
    case("head", lambda x: x[:, None, :7]),
    case("emptied, then padded", lambda x: layers.ZeroPadding1D(1)(x[:, 5:])),
    case("every other", lambda x: x[:, 1::2]),
    case("differences", lambda x: x[:, 1:] - x[:, :-1]),
    case("reversed", lambda x: x + x[:, ::-1], marks=no_negative_steps),
    case("backwards by two", lambda x: x[:, -2::-2], marks=no_negative_steps),
    case("backwards to a step", lambda x: x[:, 7:1:-1], marks=no_negative_steps),
    case("backwards at the end", lambda x: x[:, :-7:-1], marks=no_negative_steps),
]
BRANCHES = [
    case("residual", lambda x: x + conv(x)),
    case("gate", lambda x: layers.Multiply()([conv(x), ops.sigmoid(x)])),
    case("quotient", lambda x: conv(x) / ops.sqrt(ops.abs(x))),
    case("where", lambda x: ops.where(x > 0, conv(x), 2.0)),
    case("with its mirror", lambda x: x * ops.flip(x, 1)),
    case("two strides", lambda x: halved(x) + layers.MaxPooling1D(2, padding="same")(x)),
    case("down and up", lambda x: x + layers.UpSampling1D(2)(halved(x)), mask=EVEN_ROWS),
    case(
        "padded and cropped", lambda x: layers.concatenate([x, layers.ZeroPadding1D(1)(x)[:, 2:]])
    ),
    case("one step broadcast", lambda x: layers.MaxPooling1D(6, padding="same")(x) * halved(x)),
    case("row added", lambda x: layers.Add()([x, layers.GlobalMaxPooling1D()(x)])),
]
REDUCTIONS = [
    *(
        case(name, dense, lambda x, name=name: getattr(ops, name)(x, axis=1))
        for name in ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "logsumexp")
    ),
    case("average", lambda x: ops.average(x, axis=1)),
    case("count", lambda x: ops.count_nonzero(ops.relu(dense(x)), axis=(1, 2))),
    case("all", lambda x: ops.all(ops.abs(x) > 0.2, axis=1)),
    case("time and features", lambda x: x - ops.mean(x, (1, 2), keepdims=True)),
    case("moments", lambda x: ops.add(*ops.moments(x, [1]))),
    case("global average", make(layers.GlobalAveragePooling2D), shape=IMAGE),
    case("global max", make(layers.GlobalMaxPooling1D, **FIRST), shape=CHANNELS_FIRST),
    case("running sum", dense, lambda x: ops.cumsum(x, axis=1)),
    case("running product", dense, lambda x: ops.cumprod(x, axis=1)),
    case("softmax", make(layers.Softmax, 1)),
    case("softmax of two axes", make(layers.Softmax, (1, 2))),
    case("log softmax", lambda x: ops.log_softmax(x, axis=1)),
    case("softmax activation", make(layers.Activation, "softmax"), shape=CHANNELS_FIRST),
    case("softmax of a convolution", make(layers.Conv1D, 2, 2, activation="softmax")),
    case("unit length", dense, make(layers.UnitNormalization, 1)),
    case("groups", make(layers.GroupNormalization, 2)),
    case("groups first", make(layers.GroupNormalization, 2, axis=1), shape=IMAGE_CHANNELS_FIRST),
]


def two_heads(x):
    return layers.Reshape((-1, 2, 2))(dense(x))


def attention_by_hand(x):
    scores = ops.einsum("bqhf,bkhf->bhqk", two_heads(x), two_heads(halved(x)))
    return ops.einsum("bhqk,bkhf->bqhf", ops.softmax(scores), two_heads(halved(x)))


def attends(cls, *args, memory=lambda x: x, **options):
    if cls in (layers.Attention, layers.AdditiveAttention):
        return lambda x: cls(*args)([x, memory(x)], **options)
    return lambda x: cls(*args)(x, memory(x), **options)


PRODUCTS = [
    case("gram", dense, lambda x: turned(x) @ x),
    case("matmul attention", lambda x: ops.softmax(x @ turned(conv(x))) @ x),
    case("einsum attention", attention_by_hand),
    case("last step as query", lambda x: x + layers.Attention()([x[:, -1:], x])),
    case("one tensor twice", lambda x: ops.einsum("bqf,bkf,bqg->bkg", x, x, conv(x))),
    case("dot", lambda x: layers.Dot(1, normalize=True)([dense(x), conv(x)])),
    case("einsum dense", make(layers.EinsumDense, "abc,cd->abd", (None, 3), bias_axes="d")),
    case("heads", attends(layers.MultiHeadAttention, 2, 2)),
    case("causal", attends(layers.MultiHeadAttention, 2, 2, use_causal_mask=True)),
    case("cross", attends(layers.MultiHeadAttention, 2, 2, memory=halved)),
    case("causal cross", attends(layers.Attention, memory=halved, use_causal_mask=True)),
    case("grouped", attends(layers.GroupQueryAttention, 2, 2, 1, use_causal_mask=True)),
    case("additive", attends(layers.AdditiveAttention, memory=conv)),
    case("one query", lambda x: layers.Attention()([x[:, -1:], x])[:, 0]),
    case("one key", lambda x: layers.MultiHeadAttention(1, 2)(x, x[:, :1])),
    case("op", lambda x: ops.dot_product_attention(*map(two_heads, (x, halved(x), halved(x))))),
    case("causal op", two_heads, lambda x: ops.dot_product_attention(x, x, x, is_causal=True)),
]
FAMILIES = {
    "windows": WINDOWS,
    "shapes": SHAPES,
    "indices": INDICES,
    "branches": BRANCHES,
    "reductions": REDUCTIONS,
    "products": PRODUCTS,
}


@pytest.mark.parametrize(
    ("stages", "shape", "mask"),
    [each._replace(id=f"{name}: {each.id}") for name, cases in FAMILIES.items() for each in cases],
)
def test_each_row_gets_its_unpadded_result(stages, shape, mask):
    assert_rows_are_as_if_alone(stages, shape, mask)


@pytest.mark.parametrize(("shape", "axis"), [(SEQUENCE, -1), (IMAGE_CHANNELS_FIRST, 1)])
def test_batch_normalization_trains_on_real_steps(shape, axis):
    padded, alone = (plain_model([make(layers.BatchNormalization, axis)], shape) for _ in range(2))
    x, time = normal(4, *(size or 9 for size in shape)), shape.index(None)

    def real_steps(batch):
        rows = [row.compress(real, time) for row, real in zip(array(batch), MASK, strict=True)]
        return np.concatenate(rows, time)[None]

    outputs = wrapped_call(padded, x, MASK, training=True)
    close(real_steps(outputs), alone(real_steps(x), training=True))
    for weight, expected in zip(padded.weights, alone.weights, strict=True):
        close(weight, expected)


@pytest.mark.parametrize(
    ("stage", "shape", "reason"),
    [
        (make(layers.AdaptiveAveragePooling1D, 2), SEQUENCE, "depends on the padded length"),
        (make(layers.Resizing, 2, 2), IMAGE, "depends on the padded length"),
        (make(layers.MixUp), IMAGE, "mixes the rows"),
        (make(layers.UpSampling2D, 2, interpolation="bicubic"), IMAGE, "past a row's end"),
        (make(layers.Reshape, (-1, 2)), IMAGE, "interleaves steps"),
        (make(layers.Conv1D, 2, 1, activation="softmax", **FIRST), CHANNELS_FIRST, "activation"),
        (lambda x: x[:, -3:2], SEQUENCE, "a short row may keep more steps"),
        (lambda x: x[:1, :], SEQUENCE, "picks rows"),
        (lambda x: ops.flip(x, 0), SEQUENCE, "reverses the rows"),
        (lambda x: ops.mean(x, axis=0), SEQUENCE, "combines the rows"),
        (lambda x: ops.argmax(x), SEQUENCE, "would count padded steps"),
        (lambda x: ops.concatenate([x, x], 0), SEQUENCE, "joins padded batches"),
        (lambda x: ops.roll(x, 1), SEQUENCE, "combines the rows"),
        (lambda x: x + ops.swapaxes(x, 0, 1), SEQUENCE, "with a different axis"),
    ],
)
def test_refusals_give_the_reason(stage, shape, reason):
    model, x = plain_model([stage], shape), normal(4, *(size or 9 for size in shape))
    with pytest.raises(ksl.PaddingError, match=reason):
        wrapped_call(model, x, MASK)


def layer_names():
    classes = (item for item in vars(layers).values() if inspect.isclass(item))
    return {cls.__name__ for cls in classes if issubclass(cls, keras.Layer)}


def op_names():
    package = importlib.import_module("keras.src.ops")
    names = (each.name for each in pkgutil.iter_modules(package.__path__))
    modules = [importlib.import_module(f"keras.src.ops.{n}") for n in names if "test" not in n]
    modules.append(importlib.import_module("keras.src.activations.activations"))
    classes = (item for module in modules for item in vars(module).values())
    return {c.__name__ for c in classes if inspect.isclass(c) and issubclass(c, keras.Operation)}


# What the oldest supported Keras lacks.
NEWER = {"FloatPower", "Mosaic", "TernaryDense"} if keras.version().startswith("3.15.") else set()


def test_every_stock_layer_is_classified():
    assert layer_names() - set(LAYER_RULES) - stock.HOLD_CUSTOM_CODE == set()


def test_every_rule_names_something_in_keras():
    assert set(LAYER_RULES) - layer_names() - NEWER == set()
    assert set(OP_RULES) - op_names() - NEWER == set()
