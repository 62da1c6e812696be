"""Writes a TensorFlow graph, imports it, and compares the model with what TensorFlow computes."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_seqlayers as ksl

v1 = tf.compat.v1


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def integers(high, *shape, low=0):
    return np.random.default_rng(shape).integers(low, high, shape).astype("int32")


def variable(name, *shape):
    """What freezing leaves of a variable."""
    value = tf.constant(normal(*shape, seed=sum(name.encode())) * 0.5, name=name)
    with tf.name_scope(f"{value.op.name}/"):
        return tf.identity(value, name="read")


class Written:
    """The graph that `function` builds on placeholders like `arrays`.

    The first `dynamic` axes of each placeholder are unknown; a list gives a number for each.
    With `v2`, loops and conds are TensorFlow 2's functional ones.
    """

    def __init__(self, function, *arrays, dynamic=2, v2=False):
        self.arrays, self.graph = arrays, tf.Graph()
        counts = dynamic if isinstance(dynamic, list) else [dynamic] * len(arrays)
        (v1.enable_control_flow_v2 if v2 else v1.disable_control_flow_v2)()
        try:
            with self.graph.as_default():
                self.inputs = [
                    v1.placeholder(a.dtype, [None] * min(n, a.ndim) + list(a.shape[n:]), f"in{i}")
                    for i, (a, n) in enumerate(zip(arrays, counts, strict=True))
                ]
                self.outputs = tf.nest.flatten(function(*self.inputs))
        finally:
            v1.enable_control_flow_v2()

    def expected(self, *arrays):
        config = v1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
        with v1.Session(graph=self.graph, config=config) as session:
            return session.run(
                self.outputs, dict(zip(self.inputs, arrays or self.arrays, strict=True))
            )

    def imported(self, **options):
        names = {"inputs": [x.name for x in self.inputs], "outputs": [y.name for y in self.outputs]}
        return ksl.import_tf_graph(self.graph.as_graph_def(), **names | options)

    def check(self, *others, model=None):
        """Imports the graph in its own layout, and compares on its arrays and on `others`."""
        model = model or self.imported(batch_first=False)
        run = compiled(model)
        for arrays in (self.arrays, *others):
            assert_equal(run(arrays), self.expected(*arrays))
        return model


def compiled(model):
    """Runs the model compiled, and on TensorFlow with its unknown sizes left unknown."""
    if keras.backend.backend() != "tensorflow":
        return lambda arrays: model.predict_on_batch(bare(arrays))
    signature = [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]
    function = tf.function(lambda *x: model(bare(x)), input_signature=signature, autograph=False)
    return lambda arrays: function(*arrays)


def bare(arrays):
    return arrays[0] if len(arrays) == 1 else list(arrays)


def assert_equal(actual, expected):
    for got, want in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        got, want = keras.ops.convert_to_numpy(got), np.asarray(want)
        assert (got.shape, got.dtype.kind) == (want.shape, want.dtype.kind)
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)


def reloaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        return keras.saving.load_model(Path(folder, "model.keras"), safe_mode=True)


def kinds(model):
    """The class names of the layers after the inputs."""
    return [type(layer).__name__ for layer in model.layers if type(layer).__name__ != "InputLayer"]


def assert_all_weights_train(model, *arrays):
    """A few steps towards zero outputs lower the loss and move every trainable weight."""
    before = [weight.numpy().copy() for weight in model.trainable_weights]
    targets = keras.tree.map_structure(np.zeros_like, model.predict_on_batch(bare(arrays)))
    model.compile(keras.optimizers.SGD(0.05), ["mse"] * len(model.outputs))
    losses = [np.ravel(model.train_on_batch(bare(arrays), targets))[0] for _ in range(3)]
    assert losses[-1] < losses[0]
    assert before
    for old, weight in zip(before, model.trainable_weights, strict=True):
        assert np.abs(weight.numpy() - old).max() > 0, weight.path
