"""Data and checks that the layer tests share."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlayers.layers.masks import mask_of, with_mask

FORMATS = ["channels_last", "channels_first", "time_major"]
ORDERS = {"channels_last": (0, 1, 2), "channels_first": (0, 2, 1), "time_major": (1, 0, 2)}

# Keras warns when it drops a mask.
no_lost_masks = pytest.mark.filterwarnings("error:.*does not support masking")

# Three real steps a row, padded on the right, on the left and with holes, and an empty row.
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 0, 1]], bool)
MASK_WITHOUT_HOLES = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0] * 5, [0, 1, 1, 1, 0]], bool)


def array(tensor):
    return ops.convert_to_numpy(tensor)


def close(actual, expected, atol=1e-5):
    actual, expected = (array(ops.cast(value, "float32")) for value in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=1e-5, equal_nan=False)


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


def model_of(*layers, shape=(None, 2), **input_options):
    x = inputs = keras.Input(shape, **input_options)
    for layer in layers:
        x = layer(x)
    return keras.Model(inputs, x)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras", safe_mode=True)


def dtype_of(tensor):
    return keras.backend.standardize_dtype(tensor.dtype)


def training_step(model, x, y, sample_weight=None, **compile_options):
    """The loss and the weights that one step of SGD gives. The model keeps its own weights."""
    before = model.get_weights()
    # A row of padding has no mask once time is gone, so there it has a sample weight of zero.
    reduction = "sum_over_batch_size" if sample_weight is None else "mean_with_sample_weight"
    loss = keras.losses.MeanSquaredError(reduction=reduction)
    model.compile(keras.optimizers.SGD(0.5), loss, **compile_options)
    loss = model.train_on_batch(x, y, sample_weight)
    after = model.get_weights()
    model.set_weights(before)
    return loss, after


def assert_padding_is_ignored(model, x, mask=MASK, fill=np.nan, runs=({},), atol=2e-5):
    """Outputs, loss and a step's weights on `x` padded as `mask` says equal those on `x` itself.

    Each of `runs` holds options for `compile`.
    """
    rows = mask.any(axis=1)
    x_padded = padded(x, mask, fill)
    expected = model.predict_on_batch(x)
    y = normal(*expected.shape, seed=1)
    expected_loss, expected_weights = training_step(model, x, y)
    assert any(map(np.any, map(np.subtract, expected_weights, model.get_weights())))

    for options in runs:
        model.compile(**options)
        outputs = model.predict_on_batch(x_padded)
        if expected.ndim > 2:
            close(outputs, padded(expected, mask, 0), atol)
            loss, weights = training_step(model, x_padded, padded(y, mask, 12), **options)
        else:
            close(outputs[rows], expected, atol)
            y_padded = padded(y[:, None], rows[:, None], 12)[:, 0]
            loss, weights = training_step(model, x_padded, y_padded, 1.0 * rows, **options)
        close(loss, expected_loss, atol)
        for weight, expected_weight in zip(weights, expected_weights, strict=True):
            close(weight, expected_weight, atol)
