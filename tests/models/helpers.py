"""Rows of uneven length, and the reference: a plain Keras model on each row alone."""

import keras
import numpy as np
from keras import ops

import keras_seqlayers as ksl

LENGTHS = (5, 2, 7, 3, 6)


def draw(width, lengths=LENGTHS, seed=0):
    rng = np.random.default_rng([seed, width])
    return [rng.normal(size=(length, width)).astype("float32") for length in lengths]


def draw_ids(count, lengths=LENGTHS, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(count, size=length) for length in lengths]


def pad(rows, value=0, total=8, left=False):
    batch = np.full((len(rows), total, *rows[0].shape[1:]), value, rows[0].dtype)
    for place, row in zip(batch, rows, strict=True):
        place[total - len(row) if left else 0 :][: len(row)] = row
    return batch


def close(got, want, rtol=2e-4):
    np.testing.assert_allclose(got, want, rtol=rtol, atol=2e-5, equal_nan=False)
    assert np.shape(got) == np.shape(want)


def close_rows(got, want):
    for pair in zip(got, want, strict=True):
        close(*pair)


def randomise(model, seed=0):
    """As after training, no bias is zero."""
    rng = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(0.5 * rng.normal(size=weight.shape))
    return model


def build(body, *inputs, cls=ksl.Model):
    """Our model, and a function that gives the list of each row's own results."""
    inputs = list(inputs) or [keras.Input((None, 3))]

    def bare(values):
        return values if len(values) > 1 else values[0]

    outputs = body(*inputs)
    model, plain = randomise(cls(bare(inputs), outputs)), keras.Model(bare(inputs), outputs)

    def alone(*columns):
        rows = ([ops.array(np.asarray(x)[None]) for x in row] for row in zip(*columns, strict=True))
        results = (plain(bare(row)) for row in rows)
        return [keras.tree.map_structure(lambda y: ops.convert_to_numpy(y)[0], y) for y in results]

    return model, alone


def mse(outputs, targets):
    return np.mean((np.concatenate(outputs) - np.concatenate(targets)) ** 2)


def scores(model, *data, **options):
    return model.evaluate(*data, verbose=0, **options)
