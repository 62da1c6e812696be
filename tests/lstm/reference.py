"""Oracles for the recurrence: TensorFlow's ops, NumPy in float64, and each backend's gradients."""

import keras
import numpy as np
from keras import ops

from keras_seqlayers import BlockLSTM

GATES = ("i", "cs", "f", "o", "ci", "co", "h")


def numpy(structure):
    return keras.tree.map_structure(ops.convert_to_numpy, structure)


def assert_close(actual, expected, tolerance=1e-5):
    pairs = zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True)
    for got, want in numpy(list(pairs)):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=False)


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def random_layer(rng, input_shape, units=3, **options):
    layer = BlockLSTM(units, **options)
    layer.build(input_shape)
    layer.set_weights([normal(rng, *weight.shape) * 0.6 for weight in layer.weights])
    return layer


STANDARD = np.tanh, lambda z: 1 / (1 + np.exp(-z))


def numpy_lstm(
    x, mask, h, c, kernel, recurrent, bias, peephole=(0, 0, 0), *, clip=np.inf, functions=STANDARD
):
    """The seven batch-major outputs and the final state, one row and step at a time."""
    outputs = {name: np.zeros((*mask.shape, h.shape[1])) for name in GATES}
    h, c = h.astype("float64"), c.astype("float64")
    activation, gate = functions
    for row, t in zip(*np.nonzero(mask), strict=True):
        z_i, z_f, z_c, z_o = np.split(x[row, t] @ kernel + h[row] @ recurrent + bias, 4)
        i, f = gate(z_i + peephole[0] * c[row]), gate(z_f + 1 + peephole[1] * c[row])
        c[row] = np.clip(i * activation(z_c) + f * c[row], -clip, clip)
        o = gate(z_o + peephole[2] * c[row])
        h[row] = o * activation(c[row])
        values = (i, c[row], f, o, activation(z_c), activation(c[row]), h[row])
        for name, value in zip(GATES, values, strict=True):
            outputs[name][row, t] = value
    return outputs, h, c


def finite_differences(function, arrays, step=1e-6):
    arrays = [np.array(array, "float64") for array in arrays]
    slopes = [np.zeros_like(array) for array in arrays]
    for array, slope in zip(arrays, slopes, strict=True):
        for index in np.ndindex(array.shape):
            array[index] += step
            above = function(*arrays)
            array[index] -= 2 * step
            slope[index] = (above - function(*arrays)) / (2 * step)
            array[index] += step
    return slopes


def gradients(function, tensors, *, differentiable=False):
    """The gradients of a scalar function, by the backend's own differentiation."""
    tensors = [ops.convert_to_tensor(tensor) for tensor in tensors]
    if keras.backend.backend() == "jax":
        import jax

        return jax.grad(lambda values: function(*values))(tensors)
    if keras.backend.backend() == "torch":
        import torch

        tensors = [t if t.requires_grad else t.clone().requires_grad_() for t in tensors]
        return torch.autograd.grad(
            function(*tensors), tensors, create_graph=differentiable, materialize_grads=True
        )
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(tensors)
        value = function(*tensors)
    return tape.gradient(value, tensors, unconnected_gradients="zero")


def eager(function):
    return function


def compiled(function):
    """`function` as `fit` would run it: a graph on TensorFlow and JAX, eager on Torch."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.jit(function)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.function(function, autograph=False)
    return function


def call_with_weights(layer, weights, *args, **kwargs):
    """Call the layer as a function of its weights, so that they can be differentiated."""
    fixed = [variable.value for variable in layer.non_trainable_variables]
    return layer.stateless_call(weights, fixed, *args, **kwargs)[0]
