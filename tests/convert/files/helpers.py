"""Small TensorFlow 1 style graphs, saved in each format, and what TensorFlow makes of them."""

import contextlib
import struct
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.util.memmapped_file_system_pb2 import MemmappedFileSystemDirectory

from keras_seqlayers.convert.importer import convert_graph

v1 = tf.compat.v1
TF1 = Path(__file__).parent / "tf1"
ADDER = Path(__file__).parents[3] / "examples" / "adder" / "model.pb"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


X = normal(3, 5, 2)


@contextlib.contextmanager
def session(control_flow_v2=False):
    """A fresh default graph and its session."""
    if not control_flow_v2:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as opened:
            yield opened
    finally:
        v1.enable_control_flow_v2()


def features(name="x"):
    return v1.placeholder(tf.float32, [None, None, 2], name)


def variable(name, *shape, resource=False, **options):
    value = v1.random_normal_initializer(stddev=0.5, seed=len(name))
    return v1.get_variable(name, shape, initializer=value, use_resource=resource, **options)


def block_lstm(x, kernel, bias, state=None):
    """The outputs of one BlockLSTM over batch-first `x`, and its last c and h."""
    units, x = bias.shape[0] // 4, tf.transpose(x, [1, 0, 2])
    c, h = state or [tf.zeros([tf.shape(x)[1], units])] * 2
    no_peephole = dict.fromkeys(["wci", "wcf", "wco"], tf.zeros([units]))
    _, cs, *_, hs = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.shape(x, tf.int64)[0],
        x=x,
        cs_prev=c,
        h_prev=h,
        w=kernel,
        b=bias,
        **no_peephole,
    )
    return tf.transpose(hs, [1, 0, 2]), cs[-1], hs[-1]


def network(x, state=None, **options):
    kernel, bias = variable("lstm/kernel", 5, 12, **options), variable("lstm/bias", 12, **options)
    return block_lstm(x, tf.convert_to_tensor(kernel), tf.convert_to_tensor(bias), state)


def started_network(opened, **options):
    """Builds "x" to "y", initialises it, and returns TensorFlow's "y" for X."""
    y = tf.identity(network(features(), **options)[0], "y")
    opened.run(v1.global_variables_initializer())
    return opened.run(y, {"x:0": X})


def freeze(opened, *outputs, keep=None):
    return v1.graph_util.convert_variables_to_constants(
        opened, opened.graph_def, list(outputs), variable_names_blacklist=keep
    )


def frozen_network():
    with session() as opened:
        expected = started_network(opened)
        return freeze(opened, "y"), expected


def save_checkpoint(opened, folder, step=3, **options):
    """Returns the checkpoint's prefix."""
    folder.mkdir(exist_ok=True)
    return Path(v1.train.Saver(**options).save(opened, str(folder / "model"), step))


def save_cudnn_checkpoint(folder, parameters, resource=False):
    """A stack of LSTMs from "x" to "y", given the eight matrices and biases of each.

    As with `CudnnLSTM`, the saver converts the stored tensors for a variable that only a GPU reads.
    """
    units, count = len(parameters[0][1][0]), len(parameters)
    stored = {
        f"lstm_{i}/{side}": lstm[side] for side in (0, 1) for i, lstm in enumerate(parameters)
    }
    stored = {f"{key}/{k}": part.T for key, parts in stored.items() for k, part in enumerate(parts)}
    names = {"tensor_names": list(stored), "shape_and_slices": [""] * len(stored)}
    tf.raw_ops.SaveV2(prefix=str(folder / "model"), tensors=list(stored.values()), **names)
    with session():
        x, opaque = features(), v1.Variable([0.0], shape=[None], use_resource=resource)
        state = dict.fromkeys(["input_h", "input_c"], tf.zeros([count, tf.shape(x)[1], units]))
        tf.identity(tf.raw_ops.CudnnRNN(input=x, params=opaque, **state)[0], "y")
        prefix = v1.placeholder_with_default("model", [])
        read = tf.raw_ops.RestoreV2(prefix=prefix, dtypes=[tf.float32] * len(stored), **names)
        parts = list(map(tf.transpose, read))
        sizes = {"num_layers": count, "num_units": units, "input_size": 2}
        params = tf.raw_ops.CudnnRNNCanonicalToParams(
            **sizes, weights=parts[: 8 * count], biases=parts[8 * count :]
        )
        saver = v1.train.SaverDef(restore_op_name=tf.group(opaque.assign(params)).name)
        v1.train.export_meta_graph(str(folder / "model.meta"), saver_def=saver)


def memmapped(graph_def, with_lengths):
    body, directory = bytearray(), MemmappedFileSystemDirectory()

    def region(name, data, alignment):
        body.extend(bytes(-len(body) % alignment))
        name, length = f"memmapped_package://{name}", len(data) * with_lengths
        directory.element.add(name=name, offset=len(body), length=length)
        body.extend(data)
        return name.encode()

    for node in graph_def.node:
        if node.name in ("lstm/kernel", "lstm/bias"):
            tensor = node.attr["value"].tensor
            node.op = "ImmutableConst"
            node.attr["shape"].shape.CopyFrom(tensor.tensor_shape)
            node.attr["memory_region_name"].s = region(node.name[5:], tensor.tensor_content, 64)
            del node.attr["value"]
    region(".", graph_def.SerializeToString(), 1)
    return body + directory.SerializeToString() + struct.pack("<Q", len(body))


class Nested(tf.Module):
    def __init__(self):
        self.weights = [tf.Variable(normal(*shape), name="w") for shape in [(5, 12), (12,)]]
        self.table = tf.Variable(normal(7, 2), name="w", trainable=False)

    @tf.function
    def encode(self, x):
        return block_lstm(x, *self.weights)

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32, name="ids")])
    def serve(self, ids):
        tf.debugging.assert_non_negative(ids)
        x = tf.gather(self.table, ids)
        return {"sequence": self.encode(x)[0], "state": self.encode(x * 2)[2]}


def predict(graph, *arrays):
    """A loaded graph's outputs, as the Keras model computes them."""
    model, _ = convert_graph(graph, batch_first=False)
    results = model(list(arrays) if len(arrays) > 1 else arrays[0])
    return keras.tree.map_structure(keras.ops.convert_to_numpy, results)


def assert_close(found, expected):
    for got, wanted in zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, atol=1e-5, rtol=1e-5)


def nodes(graph, op):
    return [node for scope in graph.scopes() for node in scope.nodes.values() if node.op == op]


def ends(graph):
    return [[graph.label(ref) for ref in refs] for refs in (graph.inputs, graph.outputs)]


def trainable(graph):
    return {n.name: n.trainable for n in graph.nodes.values() if n.trainable is not None}


def tf1_case(name):
    """The inputs and the output that TensorFlow 1.15 gave for one of its stored models."""
    with np.load(TF1 / name / "io.npz") as arrays:
        return [arrays[key] for key in sorted(arrays) if key != "y"], arrays["y"]
