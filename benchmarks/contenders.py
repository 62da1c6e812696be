"""The LSTMs that are timed, each as a function of one batch-major batch."""

from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
from keras import ops

import keras_seqlayers as ksl

BACKEND = keras.backend.backend()
CLIP = 3.0


@dataclass
class Batch:
    x: np.ndarray
    mask: np.ndarray | None
    dy: np.ndarray  # the gradient that reaches the output: zero at padding
    weights: list[np.ndarray]  # kernel, recurrent kernel, bias, peephole

    @property
    def real(self):
        return np.ones(self.x.shape[:2], bool) if self.mask is None else self.mask


def make_batch(shape, padding, real_steps=None):
    """`padding` is "unmasked", "full" (a mask that is all true) or "ragged" (25% to 100%)."""
    batch, steps, features, units = shape
    rng, longest = np.random.default_rng(0), real_steps or steps
    shortest = longest // 4 if padding == "ragged" else longest
    lengths = rng.permutation(np.linspace(longest, shortest, batch).round())
    mask = np.arange(steps) < lengths[:, None]

    def normal(*size, scale=1.0):
        return rng.standard_normal(size, "float32") * scale

    sizes = [(features, 4 * units), (units, 4 * units), (4 * units,), (3, units)]
    return Batch(
        x=normal(batch, steps, features) * mask[..., None],
        mask=None if padding == "unmasked" else mask,
        dy=normal(batch, steps, units) * mask[..., None],
        weights=[normal(*size, scale=0.5 * units**-0.5) for size in sizes],
    )


def block_lstm(batch, training, peephole=False):
    options = {"use_peephole": True, "cell_clip": CLIP} if peephole else {}
    layer = ksl.BlockLSTM(batch.dy.shape[-1], forget_bias=0, **options)
    return layer_step(layer, batch, training, batch.weights[: 3 + peephole])


def stock_lstm(batch, training):
    layer = keras.layers.LSTM(batch.dy.shape[-1], return_sequences=True)
    return layer_step(layer, batch, training, batch.weights[:3])


def layer_step(layer, batch, training, weights=None):
    """A layer, compiled as `fit` and `predict` do by default on a CPU.

    The step returns the output and, in training, the gradients of the input and the weights.
    """
    layer.build(batch.x.shape)
    if weights is not None:
        layer.set_weights(weights)

    def call(x, mask):
        return layer(x, training=training, **({} if mask is None else {"mask": mask}))

    if BACKEND == "jax":
        return _jax_step(layer, call, batch, training)
    make = _torch_step if BACKEND == "torch" else _tensorflow_step
    return make(call, [weight.value for weight in layer.trainable_weights], batch, training)


def _tensors(batch):
    arrays = (batch.x, batch.mask, batch.dy)
    return [None if array is None else ops.convert_to_tensor(array) for array in arrays]


def _jax_step(layer, call, batch, training):
    import jax

    def pure(x, weights, mask):
        with keras.StatelessScope(list(zip(layer.trainable_weights, weights, strict=True))):
            return call(x, mask)

    @jax.jit
    def step(weights, x, mask, dy):
        if not training:
            return [pure(x, weights, mask)]
        y, pull_back = jax.vjp(partial(pure, mask=mask), x, weights)
        return [y, *pull_back(dy)]

    arguments = [[weight.value for weight in layer.trainable_weights], *_tensors(batch)]
    return lambda: jax.block_until_ready(step(*arguments))


def _tensorflow_step(call, weights, batch, training):
    import tensorflow as tf

    @tf.function(autograph=False)
    def step(x, mask, dy):
        if not training:
            return [call(x, mask)]
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = call(x, mask)
        return [y, *tape.gradient(y, [x, weights], dy)]

    return partial(step, *_tensors(batch))


def _torch_step(call, weights, batch, training):
    import torch

    x, mask, dy = _tensors(batch)
    x = x.clone().requires_grad_(training)

    def step():
        with torch.set_grad_enabled(training):
            y = call(x, mask)
        return [y, *torch.autograd.grad(y, [x, *weights], dy)] if training else [y]

    return step


def _reordered(weight, order):
    blocks = dict(zip("ifco", np.split(weight, 4, axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in order], axis=-1)


def tensorflow_op(batch, training, peephole=False):
    """The op runs every row to the longest length. Its padded outputs are left unmasked."""
    import tensorflow as tf

    kernel, recurrent, bias, (wci, wcf, wco) = batch.weights
    w, b = (_reordered(weight, "icfo") for weight in (np.vstack([kernel, recurrent]), bias))
    arrays = {"w": w, "b": b, "wci": wci, "wcf": wcf, "wco": wco}
    weights = {name: tf.Variable(array) for name, array in arrays.items()}

    def call(x, mask):
        zeros = tf.zeros((tf.shape(x)[0], len(wci)))
        h = tf.raw_ops.BlockLSTM(
            seq_len_max=int(batch.real.sum(1).max()),
            x=tf.transpose(x, (1, 0, 2)),
            cs_prev=zeros,
            h_prev=zeros,
            **weights,
            forget_bias=0.0,
            cell_clip=CLIP if peephole else -1.0,
            use_peephole=peephole,
        )[6]
        return tf.transpose(h, (1, 0, 2))

    return _tensorflow_step(call, list(weights.values()), batch, training)


def torch_lstm(batch, training):
    """On the padded batch with no mask, which on a CPU is faster than a packed sequence."""
    import torch

    kernel, recurrent, bias, _ = batch.weights
    module = torch.nn.LSTM(len(kernel), len(recurrent), batch_first=True)
    for parameter, value in zip(
        module.parameters(), (kernel.T, recurrent.T, bias, 0 * bias), strict=True
    ):
        parameter.data.copy_(torch.tensor(value))
    return _torch_step(lambda x, _: module(x)[0], list(module.parameters()), batch, training)


def onnx_runtime(batch, training):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    kernel, recurrent, bias = (_reordered(weight, "iofc") for weight in batch.weights[:3])
    constants = {
        "w": kernel.T[None],
        "r": recurrent.T[None],
        "b": np.concatenate([bias, 0 * bias])[None],
        "lengths": batch.real.sum(1).astype("int32"),
        "direction_axis": np.array([1]),
    }
    nodes = [
        helper.make_node("Transpose", ["x"], ["xt"], perm=[1, 0, 2]),
        helper.make_node(
            "LSTM", ["xt", "w", "r", "b", "lengths"], ["h"], hidden_size=len(recurrent)
        ),
        helper.make_node("Squeeze", ["h", "direction_axis"], ["yt"]),
        helper.make_node("Transpose", ["yt"], ["y"], perm=[1, 0, 2]),
    ]
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "lstm", x, y, initializers),
        opset_imports=[helper.make_opsetid("", 17)],
    )
    options = onnxruntime.SessionOptions()
    # Its threads would otherwise go on spinning during the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, {"x": batch.x})


def matrix_product(batch, training):
    """The floor: one product with the FLOPs of a full batch, three times as many in training."""
    weights = np.vstack(batch.weights[:2])
    rows = np.ones((batch.real.size * (3 if training else 1), len(weights)), "float32")
    product = partial(ops.matmul, ops.convert_to_tensor(rows), ops.convert_to_tensor(weights))
    return (lambda: product().block_until_ready()) if BACKEND == "jax" else product


def lstm_contenders(training):
    contenders = {
        "BlockLSTM": block_lstm,
        "BlockLSTM, peepholes": partial(block_lstm, peephole=True),
        "stock LSTM": stock_lstm,
    }
    if BACKEND == "tensorflow":
        contenders["op"] = tensorflow_op
        contenders["op, peepholes"] = partial(tensorflow_op, peephole=True)
    if BACKEND == "torch":
        contenders["torch.nn.LSTM"] = torch_lstm
    if not training:
        contenders["ONNX Runtime"] = onnx_runtime
    return contenders
