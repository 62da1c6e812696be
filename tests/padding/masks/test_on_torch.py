"""The accelerators for masks equal the portable code, on tensors large enough to use them."""

import keras
import numpy as np
import pytest

import keras_seqlayers as ksl
from keras_seqlayers.padding import masks
from tests.helpers import FORMATS, close, in_format, mask_in_format, normal

if keras.backend.backend() != "torch":
    pytest.skip("Torch's accelerators", allow_module_level=True)

import torch

from keras_seqlayers.padding.masks import on_torch

REAL = torch.tensor(normal(8, 64, 1) > 0)


def awkward(dtype, seed=0):
    x = torch.tensor(normal(64, 8, 70, seed=seed)).to(dtype).transpose(0, 1)
    x[:, ::3, 0], x[:, 1::7, 1] = np.nan, -np.inf
    assert on_torch.serves(x)
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_values_and_two_derivatives_are_those_of_a_selection(dtype):
    def results(select):
        x, upstream = (awkward(dtype, seed).requires_grad_() for seed in (0, 1))
        y = select(x)
        (gradient,) = torch.autograd.grad(y, x, upstream, create_graph=True)
        return y, gradient, torch.autograd.grad(gradient, upstream, x.detach())

    expected = results(lambda x: torch.where(REAL, x, 0))
    torch.testing.assert_close(
        results(lambda x: masks.fill(x, REAL)), expected, rtol=0, atol=0, equal_nan=True
    )


def test_it_steps_aside_under_a_transform():
    x = awkward(torch.float32)
    mapped = torch.func.vmap(lambda each: masks.fill(each, REAL))(x[None])
    torch.testing.assert_close(mapped[0], torch.where(REAL, x, 0), equal_nan=True)


@pytest.mark.parametrize("value", [0, -999.1, np.inf])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_padding_is_found_by_its_value(value, axes):
    x = torch.where(REAL, awkward(torch.float16), value)
    x[0, :2], x[0, 0, 5] = value, np.nan
    expected = (x.numpy() != np.float16(value)).any(axis=2).transpose(axes)
    np.testing.assert_array_equal(masks.steps_other_than(value, x, axes), expected)


@pytest.mark.parametrize("side", ["right", "left"])
def test_steps_stay_where_they_are_only_if_that_is_the_front(side):
    x, real = normal(2, 64, 256), np.arange(64) < np.array([[40], [64]])
    real = real if side == "right" else real[:, ::-1].copy()
    convolution = keras.layers.Conv1D(256, 2, 2)
    outputs = ksl.MaskZero(convolution, None)(x, mask=real)
    assert on_torch.serves(torch.tensor(x))
    close(outputs[0][masks.mask_of(outputs)[0]], convolution(x[:1, real[0]])[0])


@pytest.mark.parametrize("share", [0, 0.6])
@pytest.mark.parametrize("data_format", FORMATS)
def test_dense_on_the_real_rows_alone_equals_the_portable_code(data_format, share):
    real = np.random.default_rng(0).random((8, 64)) < share
    values = in_format(np.where(real[..., None], normal(8, 64, 70), np.nan), data_format)
    dense = keras.layers.Dense(3, "softmax", bias_initializer="ones", activity_regularizer="l2")
    layer, results = ksl.TimeDistributedFF(dense, data_format=data_format), []
    for enabled in False, True:
        ksl.use_accelerators(enabled)
        x = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        y = layer(x, mask=mask_in_format(real, data_format))
        loss = y.square().sum() + sum(layer.losses)
        results.append([y, loss, *torch.autograd.grad(loss, [x, dense.kernel.value])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
