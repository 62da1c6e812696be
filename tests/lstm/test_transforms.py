"""Each backend's own transforms, against finite differences and one row at a time."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlayers as ksl
from tests.lstm.reference import assert_close, compiled, gradients, normal

BACKEND = keras.backend.backend()
X, DIRECTION = (normal(np.random.default_rng(seed), 3, 4, 2) for seed in (0, 1))
MASK = np.array([[1, 1, 0, 1], [0, 1, 1, 1], [1, 1, 0, 0]], bool)

pytestmark = pytest.mark.usefixtures("accelerated")


def only_on(backend):
    return pytest.mark.skipif(backend != BACKEND, reason="that backend's transform")


@pytest.fixture(params=[False, True], ids=["plain", "peephole"])
def function(request):
    """Of the input and the mask."""
    layer = ksl.BlockLSTM(3, use_peephole=request.param, peephole_initializer="ones")
    layer.build(X.shape)
    return lambda x, mask=MASK: layer(x, mask=ops.convert_to_tensor(mask))


def slope(function, step=1e-2):
    ahead, behind = (function(ops.array(X + sign * step * DIRECTION)) for sign in (1, -1))
    return (ahead - behind) / (2 * step)


def test_rows_can_be_mapped(function):
    def row(pair):
        return function(pair[0][None], pair[1][None])[0]

    if BACKEND == "torch":
        import torch

        mapped = torch.vmap(row)
    else:
        mapped = compiled(lambda pair: ops.vectorized_map(row, pair))
    assert_close(mapped((ops.array(X), ops.array(MASK))), function(X))


def test_a_gradient_penalty_is_right_or_names_the_switch(function, accelerated):
    def penalty(x):
        (gradient,) = gradients(lambda x: ops.sum(function(x)), [x], differentiable=True)
        return ops.sum(gradient**2)

    try:
        (gradient,) = compiled(lambda x: gradients(penalty, [x]))(ops.array(X))
    except NotImplementedError as error:
        is_named = "use_accelerators(False)" in str(error)
        assert is_named and accelerated and BACKEND != "jax"  # noqa: PT018
    else:
        assert_close(ops.sum(gradient * ops.array(DIRECTION)), slope(compiled(penalty)), 5e-3)


@only_on("jax")
def test_forward_mode(function, accelerated):
    import jax

    mapped = jax.vmap(lambda x, mask: function(x[None], mask[None])[0])
    ways = [function, lambda x: mapped(x, MASK), *[jax.jit(function)] * (not accelerated)]
    expected = slope(jax.jit(function))
    for way in ways:
        tangent = jax.jit(lambda x, way=way: jax.jvp(way, (x,), (DIRECTION,))[1])(X)
        assert_close(tangent, expected, 1e-3)


@only_on("torch")
def test_gradients_for_each_row_by_torch_func(function):
    import torch

    each = torch.vmap(torch.func.grad(lambda x, mask: function(x[None], mask[None]).sum()))
    expected = gradients(lambda x: function(x).sum(), [X])
    assert_close(each(ops.array(X), ops.array(MASK)), expected)


@only_on("torch")
def test_autocast(function):
    import torch

    def results():
        return function(ops.array(X)), gradients(lambda x: function(x).sum(), [X])

    with torch.autocast("cpu", torch.bfloat16):
        narrow = results()
    assert_close(narrow, results(), 3e-2)
