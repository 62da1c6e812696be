"""A layer of ours in a nested model, which was made before its input had a mask."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlayers as ksl
from tests.helpers import MASK, ROWS, array, close, normal, padded
from tests.padding.unwrapped.stages import REFUSED, RIGHT, dense, gated

X = normal(3, 3, 2)


def with_nested_reader(between, wrap=lambda model: model):
    steps, x = keras.Input((None, 2)), keras.Input((None, 2))
    last = ksl.LastTimeStep(name="reader")(between(steps))
    inner = keras.Sequential([keras.Input((None, 2)), keras.Model(steps, last)])
    return keras.Model(x, wrap(inner)(ksl.MaskZero(mask_value=np.nan)(x)))


@pytest.mark.parametrize("name", ["Conv1D", "GRU"])
def test_padding_that_gets_in_within_a_nested_model_is_refused(name):
    x, between = padded(X, MASK, np.nan), REFUSED[name]
    with pytest.raises(ksl.PaddingError, match=r"'reader'.*Wrap the nested model"):
        with_nested_reader(between).predict_on_batch(x)
    safe = with_nested_reader(between, lambda model: ksl.MaskZero(model, None))
    close(array(safe(x))[ROWS], safe(X))


KEPT = {
    "dense": lambda h: layers.Dropout(0.5)(dense()(h)),
    "merged": lambda h: layers.Add()([h, ksl.BlockLSTM(2)(dense()(h))]),
    "residual": RIGHT["residual"],
    "gated": gated,
    "masked_again": lambda h: ksl.MaskZero()(h + 1),
    "attention": lambda h: layers.Add()([h, layers.MultiHeadAttention(1, 2)(h, h)]),
    "taken_back": lambda h: gated(ksl.MaskZero()(h)),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_nested_model_takes_the_mask_that_it_is_handed(name):
    model = with_nested_reader(KEPT[name])
    close(model.predict_on_batch(padded(X, MASK, np.nan))[ROWS], model(X))
