"""State that a graph keeps in variables becomes inputs and outputs."""

import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import GraphImportError, import_tf_graph, verify_import
from keras_seqlayers.convert.prepare.load import load_graph
from tests.convert.files.helpers import (
    X,
    assert_close,
    ends,
    features,
    freeze,
    network,
    predict,
    save_checkpoint,
    session,
    v1,
    variable,
)

pytestmark = pytest.mark.one_backend


def streaming(resource, attached):
    """Returns the output, the op that updates the state, and the state."""
    state = [variable(name, 3, 3, resource=resource, trainable=False) for name in ("c", "hh")]
    y, *last = network(features(), [tf.convert_to_tensor(part) for part in state])
    update = tf.group(*(part.assign(value) for part, value in zip(state, last, strict=True)))
    with tf.control_dependencies([update] if attached else []):
        return tf.identity(y, "y"), update, state


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("attached", [False, True], ids=["separate update", "output updates"])
def test_two_chunks_equal_two_runs(tmp_path, resource, attached):
    with session() as opened:
        y, update, variables = streaming(resource, attached)
        opened.run(v1.global_variables_initializer())
        graph = load_graph(save_checkpoint(opened, tmp_path), outputs=["y"])
        errors = verify_import(import_tf_graph(tmp_path, outputs=["y"]), tmp_path, outputs=["y"])
        assert len(errors) == 3
        state = opened.run(variables)
        runs = [(opened.run([y, update], {"x:0": x})[0], opened.run(variables)) for x in (X, -X)]
    assert ends(graph)[0] == ["x:0", "c:0", "hh:0"]
    for chunk, expected in zip((X, -X), runs, strict=True):
        found, *state = predict(graph, chunk, *state)
        assert_close([found, state], expected)


def test_frozen_graph_that_kept_its_state_variables():
    with session() as opened:
        streaming(resource=False, attached=True)
        opened.run(v1.global_variables_initializer())
        graph_def = freeze(opened, "y", keep=["c", "hh"])
    inputs, outputs = ends(load_graph(graph_def))
    assert (inputs, len(outputs)) == (["x:0", "c:0", "hh:0"], 3)
    # The same names, given back, must add nothing.
    assert ends(load_graph(graph_def, inputs=inputs, outputs=outputs)) == [inputs, outputs]
    by_hand = load_graph(graph_def, inputs=["x", "c/read", "hh/read"], outputs=["y"])
    assert ends(by_hand) == [["x:0", "c/read:0", "hh/read:0"], ["y:0"]]


class Total(tf.Module):
    def __init__(self):
        self.total = tf.Variable(np.ones((3, 2), "float32"), trainable=False)
        self.calls = tf.Variable(0)

    @tf.function(input_signature=[tf.TensorSpec([3, 2])])
    def add(self, x):
        before = self.total * 1
        self.total.assign_add(x)
        self.calls.assign_add(1)
        between = self.total * 1
        self.total.assign(self.total * 2)
        return {"a": before, "b": between}


def test_reads_see_the_writes_before_them_and_counters_are_dropped(tmp_path):
    module, x = Total(), X[:, 0]
    tf.saved_model.save(module, str(tmp_path), module.add)
    found = predict(load_graph(tmp_path), x, module.total.numpy())
    results = module.add(x)
    assert_close(found, [results["a"].numpy(), results["b"].numpy(), module.total.numpy()])
    model = import_tf_graph(tmp_path)
    verify_import(model, tmp_path)
    assert [(change.kind, len(change.nodes)) for change in model.import_report.changes] == [
        ("state", 1),
        ("update", 1),
        ("size", 2),
    ]


def in_loop(state, x):
    def step(i):
        with tf.control_dependencies([state.assign_add(x[i, 0])]):
            return i + 1

    return tf.while_loop(lambda i: i < 2, step, [0])


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        in_loop,
        lambda state, x: state.scatter_update(tf.IndexedSlices(x[0, 0, :1], [0])),
        lambda state, x: tf.cond(
            tf.shape(x)[0] > 1, lambda: state.assign(x[0, 0]) * 1, lambda: x[0, 0]
        ),
    ],
)
def test_other_writes_are_refused_rather_than_dropped(tmp_path, write, v2):
    with session(v2) as opened:
        state, x = variable("state", 2, resource=True, trainable=False), features()
        with tf.control_dependencies(tf.nest.flatten(write(state, x))):
            tf.identity(x + state, "y")
        opened.run(state.initializer)
        with pytest.raises(GraphImportError, match=r"'state' holds state.*built for inference"):
            load_graph(save_checkpoint(opened, tmp_path), outputs=["y"])


def test_moving_average_of_an_activation_is_no_state(tmp_path):
    with session() as opened:
        y, average = network(features())[0], variable("average", 3, trainable=False)
        average.assign(average * 0.9 + tf.reduce_mean(y, [0, 1]) * 0.1)
        tf.identity(y - average, "y")
        opened.run(v1.global_variables_initializer())
        graph = load_graph(save_checkpoint(opened, tmp_path), outputs=["y"])
    assert ends(graph) == [["x:0"], ["y:0"]]


def test_gradient_that_reads_the_state_does_not_matter(tmp_path):
    with session() as opened:
        kernel, u = variable("kernel", 2, 2), variable("u", 1, 2, trainable=False)
        x, new = features(), tf.nn.l2_normalize(u @ kernel)  # a step of spectral normalisation
        with tf.control_dependencies([u.assign(new)]):
            y = tf.identity(x * new, "y")
        v1.train.GradientDescentOptimizer(0.1).minimize(y)
        opened.run(v1.global_variables_initializer())
        model = import_tf_graph(save_checkpoint(opened, tmp_path), outputs=["y"])
        graph, start = load_graph(tmp_path, outputs=["y"]), opened.run(u)
        assert_close(predict(graph, X, start), [opened.run(y, {"x:0": X}), opened.run(u)])
    verify_import(model, tmp_path, outputs=["y"])


def test_update_within_a_cond_is_listed_under_its_variable(tmp_path):
    with session(control_flow_v2=True) as opened:
        total, x = variable("total", 2, resource=True, trainable=False), features()
        update = tf.cond(tf.shape(x)[0] > 1, lambda: total.assign_add(x[0, 0]), lambda: x[0, 0])
        with tf.control_dependencies([update]):
            tf.tanh(x, "y")
        opened.run(total.initializer)
        model = import_tf_graph(save_checkpoint(opened, tmp_path), outputs=["y"])
    assert [(c.kind, c.nodes) for c in model.import_report.changes] == [("update", ("total",))]
