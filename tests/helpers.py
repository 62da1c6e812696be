"""Tensors, padded batches, small models and comparisons, for any test."""

import contextlib

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlayers as ksl
from keras_seqlayers.padding.masks import mask_of, with_mask
from keras_seqlayers.padding.masks.formats import reformat_shape

FORMATS = ["channels_last", "channels_first", "time_major"]
ORDERS = {"channels_last": (0, 1, 2), "channels_first": (0, 2, 1), "time_major": (1, 0, 2)}

# Options for `compile`. Torch has no graphs, and its compiler has a test of its own.
EAGER = {"run_eagerly": True, "jit_compile": False}
COMPILED = {
    "tensorflow": [{"jit_compile": False}, {"jit_compile": True}],
    "jax": [{"jit_compile": True}],
    "torch": [{"jit_compile": False}],
}[keras.backend.backend()]
# For a reference that runs once. JAX compiles each eager op, which takes longer than one program.
QUICKEST = COMPILED[0] if keras.backend.backend() == "jax" else EAGER

# Keras warns when it drops a mask.
no_lost_masks = pytest.mark.filterwarnings("error:.*does not support masking")

both_lstms = pytest.mark.parametrize("lstm", [ksl.BlockLSTM, keras.layers.LSTM])

# Three real steps a row, padded on the right, on the left and with holes, and an empty row.
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 0, 1]], bool)
ROWS = MASK.any(axis=1)
MASK_WITHOUT_HOLES = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0] * 5, [0, 1, 1, 1, 0]], bool)


def once(*cases):
    """Parameters that add nothing on a second backend, beside others that run on each."""
    return [pytest.param(case, marks=pytest.mark.one_backend) for case in cases]


def array(tensor):
    return ops.convert_to_numpy(tensor)


def close(actual, expected, atol=1e-5, rtol=1e-5):
    actual, expected = (array(value).astype("float32") for value in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=rtol, equal_nan=False)


def about(actual, expected, rtol=2e-4):
    """For figures that are summed over batches, in another order than the reference's."""
    close(actual, expected, 2e-5, rtol)


def about_each(actual, expected):
    for pair in zip(actual, expected, strict=True):
        about(*pair)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def column(*values):
    """One sequence of one feature."""
    return np.array(values, "float32").reshape(1, -1, 1)


def masked(values, mask):
    return with_mask(ops.convert_to_tensor(values), ops.convert_to_tensor(np.asarray(mask, bool)))


def mask_list(tensor):
    mask = mask_of(tensor)
    return None if mask is None else array(mask).astype(int).tolist()


def in_format(values, data_format):
    """Swap between channels-last and `data_format`, in either direction."""
    values = array(values)
    return values.transpose(*ORDERS[data_format], *range(3, values.ndim))


def mask_in_format(mask, data_format):
    return mask.T if data_format == "time_major" else mask


def padded(values, mask, fill):
    """The steps of `values`, in order, at the true entries of `mask`."""
    result = np.full(mask.shape + values.shape[2:], fill, values.dtype)
    result[mask] = values.reshape(-1, *values.shape[2:])
    return result


def padded_like(results, mask, fill=0):
    """What the rows give without padding, as the padded batch must give it."""
    results = array(results)
    if results.ndim > 2:
        return padded(results, mask, fill)
    return padded(results[:, None], mask.any(axis=1, keepdims=True), fill)[:, 0]


def model_of(*layers, shape=(None, 2), **input_options):
    x = inputs = keras.Input(shape, **input_options)
    for layer in layers:
        x = layer(x)
    return keras.Model(inputs, x)


def randomise(model, seed=0):
    """As after training, no bias is zero."""
    rng = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(0.5 * rng.normal(size=weight.shape))
    return model


@contextlib.contextmanager
def without_initializers():
    """For layers whose weights are assigned next. JAX compiles an initializer for each shape."""
    with pytest.MonkeyPatch.context() as patch:
        for cls in keras.initializers.VarianceScaling, keras.initializers.Orthogonal:
            patch.setattr(cls, "__call__", lambda _, shape, dtype=None: np.zeros(shape, dtype))
        yield


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras", safe_mode=True)


def dtype_of(tensor):
    return keras.backend.standardize_dtype(tensor.dtype)


def input_for(x, data_format="channels_last"):
    """The symbolic input for `x`, which is channels-last, with batch and time unknown."""
    shape = reformat_shape((None, None, *x.shape[2:]), "channels_last", data_format)
    return keras.Input(batch_shape=shape, dtype=x.dtype.name)


def compile_for_steps(model, data_format="channels_last", weighted=False, **options):
    """Compile with SGD, and a squared error over the features, wherever the format has them."""
    axis = 1 if data_format == "channels_first" else -1

    class SquaredError(keras.Loss):
        def call(self, y_true, y_pred):
            return ops.mean(ops.square(y_pred - y_true), axis)

    reduction = "mean_with_sample_weight" if weighted else "sum_over_batch_size"
    model.compile(keras.optimizers.SGD(0.5), SquaredError(reduction=reduction), **options)


def training_step(model, x, y, sample_weight=None):
    """The loss and the weights that one step gives. The model keeps its own weights."""
    before = model.get_weights()
    model.reset_metrics()
    loss = model.train_on_batch(x, y, sample_weight)
    after = model.get_weights()
    model.set_weights(before)
    return loss, after


def assert_same_step(step, expected, atol=2e-5):
    close(step[0], expected[0], atol)
    for weight, expected_weight in zip(step[1], expected[1], strict=True):
        close(weight, expected_weight, atol)


def assert_padding_is_ignored(
    model, x, mask=MASK, fill=np.nan, data_format="channels_last", runs=({},), atol=5e-5
):
    """Outputs, loss and a step's weights on `x` padded as `mask` says equal those on `x` itself.

    `x` and `mask` are channels-last, whatever the model's format. Each of `runs` holds options
    for `compile`.
    """
    keeps_time, rows = len(model.output_shape) > 2, mask.any(axis=1)

    def run(x, y=None, row_weights=None):
        outputs = model.predict_on_batch(in_format(x, data_format))
        y = normal(*outputs.shape, seed=1) if y is None else y
        # Once time is gone an empty row has no mask, so it gets a sample weight of zero.
        weights = None if keeps_time else row_weights.astype("float32")
        return outputs, y, training_step(model, in_format(x, data_format), y, weights)

    def pad_output(values, fill):
        if keeps_time:
            return in_format(padded(in_format(values, data_format), mask, fill), data_format)
        return padded_like(values, mask, fill)

    compile_for_steps(model, data_format, not keeps_time, **runs[0])
    expected, y, expected_step = run(x, row_weights=rows[rows])
    assert any(map(np.any, map(np.subtract, expected_step[1], model.get_weights())))

    for options in runs:
        if options is not runs[0]:
            compile_for_steps(model, data_format, not keeps_time, **options)
        outputs, _, step = run(padded(x, mask, fill), pad_output(y, 12), rows)
        if keeps_time:
            close(outputs, pad_output(expected, 0), atol)
        else:
            close(outputs[rows], expected, atol)
        assert_same_step(step, expected_step, atol)
