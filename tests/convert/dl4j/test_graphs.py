"""Vertices, the order of a graph's weights, and stored normalisers."""

import struct

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

from keras_seqlayers.convert.dl4j.importer import import_zip
from tests.convert.dl4j import reference as dl

X = dl.weights(3, 2, 5)
MERGE = dl.Piece(dl.typed("graph.MergeVertex"), lambda *xs: np.concatenate(xs, 1))
LAST = dl.Piece(dl.typed("graph.rnn.LastTimeStepVertex"), lambda x: x[:, :, -1])


def check(model, inputs, expected):
    inputs = [dl.swapped(x) for x in inputs]
    outputs = keras.tree.flatten(model(inputs if len(inputs) > 1 else inputs[0]))
    for output, wanted in zip(outputs, expected, strict=True):
        assert_allclose(ops.convert_to_numpy(output), dl.swapped(wanted), atol=1e-5, rtol=1e-5)


def reloaded(model, path):
    model.save(path.with_suffix(".keras"))
    return keras.saving.load_model(path.with_suffix(".keras"))


def test_an_encoder_and_a_decoder(path):
    duplicate = dl.typed("graph.rnn.DuplicateToTimeSeriesVertex", inputName="target")
    vertices = {
        "encoder": (dl.lstm(2, 3), "source"),
        "thought": (LAST, "encoder"),
        "repeated": (dl.Piece(duplicate, lambda x: np.stack([x] * 7, 2)), "thought"),
        "merged": (MERGE, "target", "repeated"),
        "rows": (dl.to_rows(), "merged"),
        "mixed": (dl.dense(7, 2), "rows"),
        "steps": (dl.to_steps(3), "mixed"),
        "out/put": (dl.rnn_output(2, 4), "steps"),
    }
    inputs, outputs = {"source": X, "target": dl.weights(3, 4, 7)}, ["out/put", "thought"]
    config = dl.graph_config(list(inputs), vertices, outputs)
    model = import_zip(dl.write(path, config, [piece for piece, *_ in vertices.values()]))
    assert [end.transposed for end in model.import_report.outputs] == [True, False]
    expected = [dl.run_graph(vertices, inputs, name) for name in outputs]
    check(reloaded(model, path), inputs.values(), expected)


@pytest.mark.parametrize(
    ("operation", "run"),
    [
        ("Add", np.add),
        ("Subtract", np.subtract),
        ("Product", np.multiply),
        ("Max", np.maximum),
        ("Average", lambda a, b: (a + b) / 2),
    ],
)
def test_element_wise_vertices(operation, run, path):
    layer, vertex = dl.lstm(2, 2), dl.Piece(dl.typed("graph.ElementWiseVertex", op=operation), run)
    config = dl.graph_config(["x"], {"a": (layer, "x"), "y": (vertex, "x", "a")}, ["y"])
    check(import_zip(dl.write(path, config, [layer])), [X], [run(X, layer.run(X))])


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("fillers", "order", "is_stored"), [(0, "acb", False), (13, "cab", False), (0, "abc", True)]
)
def test_the_order_of_the_weights(fillers, order, is_stored, path):
    """Breadth first. In a Java set of 16 buckets, vertex 16 comes before vertex 1."""
    vertices = {"a": (dl.dense(2, 2), "x"), "b": (dl.dense(2, 2), "a")}
    vertices |= {f"filler{index}": (dl.dropout(), "b") for index in range(fillers)}
    vertices |= {"c": (dl.dense(2, 2), "x"), "y": (MERGE, "b", "c")}
    config = dl.graph_config(["x"], vertices, ["y"])
    if is_stored:
        config["topologicalOrderStr"] = ["x", *order, "y"]
    else:
        config = dl.in_old_style(config)
        for index in range(fillers):
            layer = config["vertices"][f"filler{index}"]["LayerVertex"]["layerConf"]["layer"]
            layer["dropout"] = layer.pop("DropoutLayer")
    model = import_zip(dl.write(path, config, [vertices[name][0] for name in order]))
    check(model, [X[:, :, 0]], [dl.run_graph(vertices, {"x": X[:, :, 0]}, "y")])


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("kind", ["STANDARDIZE", "MIN_MAX", "MULTI_STANDARDIZE", "MULTI_MIN_MAX"])
def test_a_stored_normaliser_is_applied(kind, has_labels, imported, path):
    layer, is_range = dl.time_distributed(dl.dense(2, 3)), kind.endswith("MIN_MAX")
    features, labels = np.array([[1, -2], [3, 0.5]]), np.array([[1, 2, 3], [4, 8, 5]])
    data = dl.text("NORMALIZER") + struct.pack(">i", 1) + dl.text(kind) + bytes([has_labels])
    data += struct.pack(">2i", 1, 1 if has_labels else -1) if "MULTI" in kind else b""
    data += struct.pack(">2d", -1, 3) if is_range else b""
    data += b"".join(map(dl.array_bytes, [*features, *(labels if has_labels else [])]))
    model = imported([layer], entries={"normalizer.bin": data})

    first, second = features[:, :, None]
    y = layer.run((X - first) / (second - first) * 4 - 1 if is_range else (X - first) / second)
    if has_labels:
        first, second = labels[:, :, None]
        y = (y + 1) / 4 * (second - first) + first if is_range else y * second + first
    check(reloaded(model, path), [X], [y])
    assert ("revertLabels" in str(model.import_report)) == has_labels
