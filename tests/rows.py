"""Rows of uneven length, and the reference: a plain Keras model on each row alone."""

import functools

import keras
import numpy as np
from keras import ops

import keras_seqlayers as ksl
from tests.helpers import array, padded, randomise

LENGTHS = (5, 2, 7, 3, 6)


def draw(width, lengths=LENGTHS, seed=0):
    rng = np.random.default_rng([seed, width])
    return [rng.normal(size=(length, width)).astype("float32") for length in lengths]


def draw_ids(count, lengths=LENGTHS, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(count, size=length) for length in lengths]


def pad(rows, value=0, total=8, left=False):
    mask = np.arange(total) < np.array([[len(row)] for row in rows])
    return padded(np.concatenate(rows)[None], mask[:, ::-1] if left else mask, value)


def bare(values):
    return values if len(values) > 1 else values[0]


def each_alone(model, *columns):
    """The list of the results that each row gives as a batch of its own."""
    rows = ([ops.array(np.asarray(x)[None]) for x in row] for row in zip(*columns, strict=True))
    return [keras.tree.map_structure(lambda y: array(y)[0], model(bare(row))) for row in rows]


def build(body, *inputs, cls=ksl.Model):
    """Our model, and `each_alone` for the plain one."""
    inputs = list(inputs) or [keras.Input((None, 3))]
    outputs = body(*inputs)
    model, plain = randomise(cls(bare(inputs), outputs)), keras.Model(bare(inputs), outputs)
    return model, functools.partial(each_alone, plain)


def mse(outputs, targets):
    return np.mean((np.concatenate(outputs) - np.concatenate(targets)) ** 2)


def scores(model, *data, **options):
    return model.evaluate(*data, verbose=0, **options)
