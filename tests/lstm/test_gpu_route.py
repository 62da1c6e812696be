"""The way to cuDNN, on a CPU: with Torch's own kernel, and with a stand-in on the others."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlayers as ksl
from keras_seqlayers import lstm
from keras_seqlayers.lstm import portable
from keras_seqlayers.lstm.accelerators import fused
from tests import cudnn
from tests.lstm.reference import assert_close, compiled, normal
from tests.lstm.test_accelerators import make_arrays, results_and_gradients, tensors

BACKEND = keras.backend.backend()


@pytest.fixture
def on_a_gpu(request):
    """`lstm.run` as a GPU has it, and the list of the kernel's calls."""
    if BACKEND != "torch":
        return lstm.run, request.getfixturevalue("force_gpu")()
    from keras_seqlayers.lstm.accelerators import on_torch

    calls = []

    def kernel(cell, x, state):
        calls.append(x.dtype)
        return on_torch._fused(cell, x, state)

    return lambda *arguments: fused.run(kernel, *arguments), calls


@pytest.mark.parametrize("masked", [True, False])
def test_outputs_and_gradients_equal_the_portable_code(masked, on_a_gpu):
    (run, calls), rng = on_a_gpu, np.random.default_rng(0)
    fast = compiled(results_and_gradients(lambda *a: run(*a, lstm.Wanted()), False, masked))
    slow = compiled(results_and_gradients(portable.run, False, masked))
    for pattern in ("full", "right", "left", "holes", "empty")[: None if masked else 1]:
        arrays = tensors(make_arrays(rng, 5, 6, pattern, False))
        assert_close(fast(*arrays), slow(*arrays), 1e-4)
    assert calls


def test_half_precision_stays_narrow_and_finite(on_a_gpu):
    run, calls = on_a_gpu
    real, _, _, (x, h, c, *weights) = tensors(
        make_arrays(np.random.default_rng(0), 5, 6, "holes", False)
    )
    state, narrow = lstm.State(h, c), [ops.cast(each, "float16") for each in (x, *weights[:2])]
    y, final = run(lstm.Cell(*narrow[1:], weights[2]), narrow[0], real, state, lstm.Wanted())
    expected = portable.run(lstm.Cell(*weights), x, real, state)
    assert_close([ops.cast(y, "float32"), final], expected, 1e-2)
    assert final.c.dtype == c.dtype
    assert calls == ([] if BACKEND == "jax" else [narrow[0].dtype])  # JAX's kernel is float32 only


@pytest.mark.skipif(BACKEND == "torch", reason="it goes by the tensor's device")
@pytest.mark.parametrize("options", [{}, {"use_peephole": True}, {"cell_clip": 1}])
def test_only_a_plain_layer_takes_it_and_trains(options, force_gpu):
    calls = force_gpu()
    layer = ksl.Bidirectional(ksl.BlockLSTM(2, return_sequences=False, **options))
    model = keras.Sequential([keras.Input((3, 2)), ksl.MaskZero(), layer])
    model.compile("sgd", "mse")
    x = normal(np.random.default_rng(0), 2, 3, 2) * np.float32([[[0], [1], [1]]])
    assert model.train_on_batch(x, np.ones((2, 4))) > model.test_on_batch(x, np.ones((2, 4)))
    assert bool(calls) is not bool(options)
    assert layer.forward_layer.supports_jit is bool(options or BACKEND == "jax")


@pytest.mark.skipif(BACKEND != "tensorflow", reason="its cuDNN op is neither XLA's nor portable")
def test_it_steps_aside_for_xla_and_for_exports(force_gpu):
    import tensorflow as tf

    layer, x = ksl.BlockLSTM(2), ops.ones((1, 3, 2))
    expected, calls = layer(x), force_gpu()
    assert_close(tf.function(layer, jit_compile=True, autograph=False)(x), expected)
    with ksl.exporting():
        assert_close(compiled(layer)(x), expected)
    assert not calls


@pytest.mark.skipif(BACKEND != "torch", reason="Torch's kernel")
def test_the_weights_lie_in_one_buffer_in_cudnns_order():
    import torch

    from keras_seqlayers.lstm.accelerators.on_torch import _in_one_buffer

    weights = [torch.rand(3, 8).T, torch.rand(2, 8).T, torch.rand(8), torch.zeros(8)]
    views = _in_one_buffer(weights)
    torch.testing.assert_close(views, weights)
    assert [(view.data_ptr() - views[0].data_ptr()) // 4 for view in views] == [0, 24, 40, 48]
    assert all(view.is_contiguous() for view in views)


@pytest.mark.skipif(BACKEND != "jax", reason="about JAX's primitive")
def test_what_the_primitive_has_no_rule_for_runs_by_the_equations(force_gpu, monkeypatch):
    import jax

    layer, x = (
        ksl.BlockLSTM(2, return_sequences=False),
        normal(np.random.default_rng(0), 2, 2, 3, 2),
    )
    want, jacobian = np.stack([layer(each) for each in x]), jax.jacrev(layer)(ops.array(x[0]))
    calls = force_gpu()
    assert_close(jax.vmap(jax.jit(lambda x: layer(x)))(x), want, 1e-5)
    assert_close(jax.jacrev(lambda x: layer(x))(ops.array(x[0])), jacobian, 1e-5)
    # A call that is placed on the CPU of a machine with a GPU.
    monkeypatch.setattr("keras_seqlayers.lstm.accelerators.on_jax.CUDNN_PLATFORM", "cuda")
    monkeypatch.setitem(cudnn.LOWERS, "on_a_cpu", False)
    assert_close(jax.jit(lambda x: layer(x))(x[1]), want[1], 1e-5)
    assert calls


@pytest.mark.skipif(BACKEND != "tensorflow", reason="about TensorFlow's op")
@pytest.mark.parametrize("masked", [False, True])
def test_a_batch_with_no_steps_does_not_reach_the_kernel(masked, force_gpu, monkeypatch):
    import tensorflow as tf

    def kernel(x, state, weights):
        with tf.control_dependencies([tf.debugging.assert_positive(tf.shape(x)[1])]):
            return tf.identity(x), [part + 1 for part in state]

    force_gpu()
    monkeypatch.setattr("keras_seqlayers.internals.cudnn_lstm", kernel)
    layer, state = ksl.BlockLSTM(2, return_state=True), [ops.ones((3, 2))] * 2
    layer.build((None, None, 2 - masked))

    @tf.function(input_signature=[tf.TensorSpec((3, None, 2 - masked))])
    def run(x):
        return layer(x, initial_state=state, mask=x[..., 0] > 0 if masked else None)

    y, *final = run(np.zeros((3, 0, 2 - masked), "float32"))
    assert y.shape == (3, 0, 2)
    assert_close(final, state, 0)
