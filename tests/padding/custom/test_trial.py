"""Code that no rule describes is tried on a few rows, and then protected or refused."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import MASK, ROWS, array, close, model_of, normal, padded

X = normal(3, 3, 2)


def function(body):
    return layers.Lambda(body, name="code")


class MaskedMean(layers.Layer):
    def call(self, x, mask=None):
        weights = ops.ones_like(x[..., :1]) if mask is None else ops.cast(mask, x.dtype)[..., None]
        return ops.divide_no_nan(ops.sum(x * weights, 1), ops.sum(weights, 1))


class IgnoresItsMask(layers.Layer):
    def call(self, x, mask=None):
        return ops.mean(x, 1)


class Block(keras.Model):
    def __init__(self):
        super().__init__()
        self.stages = [layers.Conv1D(2, 3, 2, "same", bias_initializer="ones"), layers.Dense(2)]
        self.pool = layers.GlobalAveragePooling1D()

    def call(self, x):
        x = self.stages[0](x + 1)
        return self.pool(x + self.stages[1](x))


class ChargesForSteps(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(ops.exp(x)))
        return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: function(lambda x: ops.log(ops.abs(x))),
        lambda: function(lambda x: ops.sum(x, 1)),
        lambda: function(lambda x: ops.cumsum(x, 1)),
        lambda: function(lambda x: x[:, 0]),
        MaskedMean,
        Block,
    ],
)
def test_what_passes_its_trial_is_right(make):
    stock = model_of(layers.Dense(2, bias_initializer="ones"), make())
    expected = array(stock(X))
    outputs = array(ksl.MaskZero(stock, np.nan)(padded(X, MASK, np.nan)))
    close(outputs[MASK].reshape(expected.shape) if expected.ndim > 2 else outputs[ROWS], expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: function(lambda x: ops.mean(x, 1)),
        lambda: function(lambda x: ops.max(x, 1)),
        lambda: function(lambda x: x[:, -1]),
        lambda: function(lambda x: ops.softmax(x, 1)),
        lambda: IgnoresItsMask(name="code"),
        lambda: ChargesForSteps(name="code"),
    ],
)
def test_what_fails_its_trial_is_refused(make):
    with pytest.raises(ksl.PaddingError, match=r"'code'.*`mask` argument"):
        model_of(ksl.MaskZero(make()))


def test_a_trial_leaves_weights_and_random_numbers_alone():
    class Counter(layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight((), "zeros", trainable=False)
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x):
            self.calls.assign_add(1)
            return x + 0 * keras.random.normal((), seed=self.seeds)

        def compute_output_shape(self, shape):
            return shape

    counter = Counter()
    model_of(ksl.MaskZero(counter))(X)
    assert [array(variable).tolist() for variable in counter.variables] == [1, [0, 1]]


@pytest.mark.parametrize(
    ("stages", "blank"),
    [
        (lambda: [layers.Dense(2, "softmax")], 2.0**-100),
        (lambda: [function(lambda x: ops.softmax(x))], 2.0**-100),
        (lambda: [layers.Softmax(), layers.Dense(2)], 0),
    ],
)
def test_only_an_output_that_is_a_softmax_is_filled(stages, blank):
    outputs = ksl.MaskZero(keras.Sequential(stages()))(padded(X, MASK, 0))
    assert (array(outputs)[~MASK] == blank).all()
