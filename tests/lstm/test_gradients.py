import re

import numpy as np
import pytest
from keras import ops

from keras_seqlayers.activations import legacy_hard_sigmoid
from keras_seqlayers.lstm.slopes import SLOPES
from tests.lstm.reference import (
    GATES,
    assert_close,
    call_with_weights,
    compiled,
    eager,
    finite_differences,
    gradients,
    normal,
    numpy_lstm,
    random_layer,
)

MASK = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [1, 1, 0, 0], [0, 0, 0, 0]], bool)
CLIP = 0.7
H = ("h",)


def problem(outputs, *, masked, peephole):
    """A scalar function of the input, state and weights: through the layer, and in float64."""
    rng = np.random.default_rng(0)
    clip, gates = CLIP if peephole else None, outputs != H
    layer = random_layer(
        rng, (4, 4, 2), use_peephole=peephole, cell_clip=clip, return_gates=gates, return_state=True
    )
    arrays = [normal(rng, 4, 4, 2), normal(rng, 4, 3), normal(rng, 4, 3), *layer.get_weights()]
    mask = MASK if masked else np.ones_like(MASK)
    factors = [normal(rng, 4, 4, 3) for _ in outputs] + [normal(rng, 4, 3) for _ in "hc"]

    def through_layer(x, h, c, *weights):
        y, h, c = call_with_weights(
            layer, weights, x, initial_state=[h, c], mask=mask if masked else None
        )
        values = [y[name] for name in outputs] if gates else [y]
        return sum(map(ops.sum, map(ops.multiply, [*values, h, c], factors)))

    def in_float64(x, h, c, *weights):
        y, h, c = numpy_lstm(x, mask, h, c, *weights, clip=clip or np.inf)
        assert not clip or 0 < np.sum(abs(y["cs"]) == clip) < 3 * mask.sum()
        return sum(map(np.vdot, [*(y[name] for name in outputs), h, c], factors))

    return through_layer, in_float64, arrays


@pytest.mark.parametrize(
    ("outputs", "masked", "peephole", "accelerated", "mode"),
    [
        (H, False, False, True, compiled),
        (H, True, False, True, compiled),
        (H, True, True, True, compiled),
        (H, False, True, True, eager),
        (H, True, True, False, compiled),
        (GATES, False, False, False, eager),
        (GATES, True, True, False, compiled),
    ],
    indirect=["accelerated"],
)
def test_gradients_are_true_derivatives(outputs, masked, peephole, accelerated, mode):
    through_layer, in_float64, arrays = problem(outputs, masked=masked, peephole=peephole)
    actual = mode(lambda *tensors: gradients(through_layer, tensors))(*arrays)
    assert_close(actual, finite_differences(in_float64, arrays), 2e-5)


@pytest.mark.parametrize(
    ("outputs", "peephole", "accelerated", "mode"),
    [
        (H, False, True, eager),
        (H, True, True, compiled),
        (H, True, False, eager),
        (GATES, True, False, compiled),
    ],
    indirect=["accelerated"],
)
def test_a_gradient_of_a_gradient_is_right_or_raises(outputs, peephole, accelerated, mode):
    through_layer, in_float64, arrays = problem(outputs, masked=True, peephole=peephole)
    direction = normal(np.random.default_rng(1), *arrays[0].shape)

    def slope(*tensors):
        first = gradients(through_layer, tensors, differentiable=True)
        return ops.sum(ops.multiply(first[0], direction))

    def slope_in_float64(x, *rest, step=1e-4):
        above, below = (
            in_float64(x + sign * step * direction.astype("float64"), *rest) for sign in (1, -1)
        )
        return (above - below) / (2 * step)

    try:
        actual = mode(lambda *tensors: gradients(slope, tensors))(*arrays)
    except (NotImplementedError, ValueError) as error:
        if not accelerated or not re.search("use_accelerators|Reverse-mode", str(error)):
            raise
    else:
        assert_close(actual, finite_differences(slope_in_float64, arrays, 1e-4), 1e-4)


@pytest.mark.parametrize("function", SLOPES, ids=lambda function: function.__name__)
@pytest.mark.one_backend
def test_each_slope_is_the_derivative_of_its_activation(function):
    x = np.linspace(-7.1, 7.1, 30, dtype="float32")
    (expected,) = gradients(lambda x: ops.sum(function(x)), [x])
    assert_close(SLOPES[function](function(x)), expected, 1e-5)


@pytest.mark.parametrize(
    ("names", "functions"),
    [
        (("relu", legacy_hard_sigmoid), (lambda z: z.clip(0), lambda z: (z / 5 + 0.5).clip(0, 1))),
        (("silu", "softsign"), (lambda z: z / (1 + np.exp(-z)), lambda z: z / (1 + abs(z)))),
    ],
    ids=["with slopes", "without"],
)
def test_other_activations_have_true_outputs_and_gradients(names, functions, accelerated):
    rng = np.random.default_rng(0)
    options = {"activation": names[0], "recurrent_activation": names[1], "use_peephole": True}
    layer = random_layer(rng, (4, 4, 2), **options)
    arrays, factors = [normal(rng, 4, 4, 2), *layer.get_weights()], normal(rng, 4, 4, 3)

    def through_layer(x, *weights):
        return ops.sum(ops.multiply(call_with_weights(layer, weights, x, mask=MASK), factors))

    def in_float64(x, *weights):
        start = np.zeros((4, 3))
        y = numpy_lstm(x, MASK, start, start, *weights, functions=functions)[0]
        return np.vdot(y["h"], factors)

    step = compiled(lambda *tensors: (through_layer(*tensors), gradients(through_layer, tensors)))
    for _ in range(2):  # TensorFlow compiles for the second call
        value, slopes = step(*arrays)
        assert_close(value, in_float64(*arrays), 2e-5)
        assert_close(slopes, finite_differences(in_float64, arrays), 5e-5)
