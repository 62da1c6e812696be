"""Graphs that TensorFlow 0.12 itself built, froze and ran. `files/old/write.py` shows how."""

import gzip

import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import GraphImportError, import_tf_graph, verify_import
from keras_seqlayers.convert.prepare.load import load_graph
from tests.convert.files.helpers import TF1, X, assert_close, freeze, network, predict, session, v1

pytestmark = pytest.mark.one_backend

OLD = TF1.with_name("old")
SHAPES = {"x": (None, None, 4), "lengths": (None,)}


def old_graph(name):
    return v1.GraphDef.FromString(gzip.decompress((OLD / f"{name}.pb.gz").read_bytes()))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dynamic_rnn", {"inputs": SHAPES, "constants": {"keep": 1.0, "training": False}}),
        ("bidirectional", {}),
        ("first_arrays", {"inputs": {"x": SHAPES["x"]}}),
        ("other_ops", {"inputs": {"x": (None, 5, 4)}}),
    ],
)
def test_old_graph_predicts_as_it_did(name, options):
    graph_def, arrays = old_graph(name), np.load(OLD / f"{name}.npz")
    model = import_tf_graph(graph_def, **options)
    inputs = [arrays[tensor.name.removesuffix(":0")] for tensor in model.import_report.inputs]
    assert_close(model.predict_on_batch(inputs), arrays["y"])
    verify_import(model, graph_def, **options)


def test_only_true_scalars_are_asked_for_as_scalars():
    with pytest.raises(GraphImportError, match="scalar placeholder") as caught:
        load_graph(old_graph("dynamic_rnn"))
    assert caught.value.options == {"constants": {"training:0": ...}}
    with pytest.raises(GraphImportError, match="rank of 'lengths:0' is unknown"):
        load_graph(old_graph("dynamic_rnn"), constants={"training": False})


def frozen_with_scalars(shape):
    """`steps` can only be a scalar, while `scale` could have any rank."""
    with session() as opened:
        x, scale = v1.placeholder(tf.float32, shape, "x"), v1.placeholder(tf.float32, (), "scale")
        y = tf.identity(network(x)[0][:, : v1.placeholder(tf.int32, (), "steps")] * scale, "y")
        opened.run(v1.global_variables_initializer())
        graph_def = freeze(opened, "y")
        graph_def.ClearField("versions")  # as the freezing of TensorFlow 1 does
        return graph_def, opened.run(y, {x: X, scale: 2, "steps:0": 3})


@pytest.mark.parametrize("shape", [X.shape, (None, None, 2), None])
def test_scalars_of_a_later_frozen_graph_stay_scalars(shape):
    with pytest.raises(GraphImportError, match="scalar placeholder") as caught:
        load_graph(frozen_with_scalars(shape)[0])
    assert caught.value.options == {"constants": {"scale:0": ..., "steps:0": ...}}


def test_old_lengths_that_also_fit_as_a_scalar_are_asked_for_both_ways():
    with session() as opened:
        x, lengths = v1.placeholder(tf.float32, X.shape, "x"), v1.placeholder(tf.float32, (), "n")
        tf.divide(tf.reduce_sum(x, [1, 2]), lengths, "y")
        graph_def = opened.graph_def
        graph_def.ClearField("versions")
    with pytest.raises(GraphImportError, match="its shape in `inputs`"):
        load_graph(graph_def)
    graph, counts = load_graph(graph_def, inputs={"x": None, "n": (None,)}), X[:, 0, 0] + 9
    assert_close(predict(graph, X, counts), X.sum((1, 2)) / counts)


def test_an_old_placeholder_is_a_scalar_where_nothing_else_fits():
    graph_def, expected = frozen_with_scalars(None)
    next(node for node in graph_def.node if node.name == "x").attr["shape"].shape.Clear()
    with pytest.raises(GraphImportError, match="scalar placeholder") as caught:
        load_graph(graph_def)
    assert caught.value.options == {"constants": {"steps:0": ...}}
    assert_close(predict(load_graph(graph_def, constants={"steps": 3, "scale": 2}), X), expected)
