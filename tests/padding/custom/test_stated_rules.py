"""Custom layers that state their own rule, against each row alone."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import about, about_each
from tests.rows import build, draw, pad


class Widen(keras.Layer):
    def call(self, x):
        return ops.stack([x, x + 1], axis=-1)

    def padding_rule(self, site):
        return ksl.padding_rules.each_step(site)


class LessTheNext(keras.Layer):
    def call(self, x):
        return x - ops.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)])

    def padding_rule(self, site):
        return ksl.padding_rules.real_steps_first(site, return_sequences=True)


class Mean(keras.Layer):
    def call(self, x, mask=None):
        real = ops.ones_like(x[..., 0]) if mask is None else ops.cast(mask, x.dtype)
        return ops.sum(x, axis=1) / ops.sum(real, axis=1, keepdims=True)

    def padding_rule(self, site):
        return ksl.padding_rules.real_steps_first(site, return_sequences=False)


@pytest.mark.parametrize("cls", [Widen, LessTheNext, Mean])
def test_a_stated_rule_serves_without_a_trial(cls, monkeypatch):
    monkeypatch.setattr("keras_seqlayers.padding.planner.plan_custom", None)
    model, alone = build(lambda x: cls()(layers.Dense(2)(ksl.MaskZero()(x))))
    x = draw(3)
    about_each(model.predict(x, verbose=0), alone(x))
    holes = np.insert(pad(x, left=True), 7, 0, axis=1)
    for found, real, wanted in zip(
        model.predict_on_batch(holes), holes.any(-1), alone(x), strict=True
    ):
        about(found if cls is Mean else found[real], wanted)


@pytest.mark.one_backend
def test_a_subclass_with_another_call_does_not_inherit_the_rule():
    class Shifted(Widen):
        def call(self, x):
            return x + ops.cast(ops.shape(x)[1], x.dtype)

    with pytest.raises(ksl.PaddingError):
        build(Shifted())[0].predict(draw(3), verbose=0)


@pytest.mark.one_backend
def test_check_padding_finds_a_wrong_rule():
    class Flip(Widen):
        padding_rule = Widen.padding_rule

        def call(self, x):
            return ops.flip(x, 1)

    model = ksl.Sequential([keras.Input((None, 3)), ksl.MaskZero(), Flip()])
    with pytest.raises(ksl.PaddingError, match="correct the layer's `padding_rule`"):
        ksl.check_padding(model, draw(3)[0][None])
