"""LSTM steps in plain ops. `test_tf1_models.py` has those that TensorFlow 1.15 itself wrote."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import import_tf_graph
from tests.convert import recurrent_graphs as rnn
from tests.convert.files import helpers
from tests.convert.oracle import (
    Written,
    assert_all_weights_train,
    kinds,
    normal,
    reloaded,
    v1,
    variable,
)
from tests.convert.recurrent_graphs import swap

# As many features as units, so that no size tells the input from the state.
X, LENGTHS = normal(3, 4, 3), np.int32([3, 0, 2])
MASK = np.array([[1, 1, 1, 0], [0, 0, 0, 0], [0, 1, 0, 1]], bool)


def plain_cell(
    *,
    gate=tf.sigmoid,
    squash=tf.tanh,
    offsets=(0, 0, 0.5, 0),
    bounds=(-0.4, 0.4),
    peepholes="ifo",
    late_peephole=True,
    project=False,
    coupled=False,
):
    """TensorFlow's `LSTMCell` by default."""
    kernel, bias = variable("cell/kernel", 6, 12), variable("cell/bias", 12)
    vectors = {name: variable(f"cell/w_{name}", 3) for name in peepholes}
    projection = variable("cell/projection", 3, 3)

    def looking(z, name, c):
        return gate(z + vectors[name] * c if name in vectors else z)

    def cell(x, state):
        before, h = state
        parts = tf.split(tf.nn.bias_add(tf.concat([x, h], 1) @ kernel, bias), 4, 1)
        i, g, f, o = (z + n if n else z for z, n in zip(parts, offsets, strict=True))
        i = looking(i, "i", before)
        c = (1 - i if coupled else looking(f, "f", before)) * before + i * tf.tanh(g)
        c = tf.clip_by_value(c, *bounds)
        h = looking(o, "o", c if late_peephole else before) * squash(c)
        h = h @ projection if project else h
        return h, (c, h)

    return cell


def two_kernel_cell(layout):
    """Keras 2's two implementations, and a cell with its own weights for each gate."""
    shapes = {"kernel": (3, 12), "recurrent": (3, 12), "bias": (12,)}
    w, r, b = (variable(f"cell/{name}", *shape) for name, shape in shapes.items())
    apart = [
        [variable(f"{gate}/{name}", *shape[:-1], 3) for name, shape in shapes.items()]
        for gate in "ifco"
    ]

    def cell(x, state):
        c, h = state
        if layout == "fused":  # the state comes first
            i, f, g, o = tf.split(h @ r + x @ w, 4, 1)
        else:
            cut = zip(*(tf.split(each, 4, -1) for each in (w, r, b)), strict=True)
            gates = apart if layout == "apart" else cut
            i, f, g, o = (x @ u + k + (h * tf.ones_like(h)) @ v for u, v, k in gates)
        c = tf.tanh(g) * tf.sigmoid(i) + c * tf.sigmoid(f)
        h = tf.tanh(c) * tf.sigmoid(o)
        return h, (c, h)

    return cell


def joined(inner):
    def cell(x, state):
        y, state = inner(x, tf.split(state, 2, 1))
        return y, tf.concat(state, 1)

    return cell


def looped(cell, x, state, lengths=None):
    y, state = rnn.dynamic_rnn(cell, swap(x), state, lengths)
    return swap(y), state


def unrolled(cell, x, state, lengths=None):
    ys, state = rnn.static_rnn(cell, tf.unstack(x, axis=1), state, lengths)
    return tf.stack(ys, 1), state


def zeros(x):
    return rnn.zero_state(tf.shape(x)[0], 3)


both_forms = pytest.mark.parametrize("run", [looped, unrolled])


@both_forms
def test_cell_with_peepholes_a_clip_and_lengths(run):
    graph = Written(lambda x, n: run(plain_cell(), x, zeros(x), n), X, LENGTHS, dynamic=1)
    model = graph.check()
    assert kinds(model) == ["BlockLSTM"]
    (lstm,) = model.import_report.lstms
    assert (lstm.forget_bias, lstm.cell_clip, lstm.use_peephole) == (0.5, pytest.approx(0.4), True)


@pytest.mark.one_backend
@both_forms
@pytest.mark.parametrize("layout", ["fused", "cut", "apart"])
def test_separate_kernels_go_into_one_layer_that_trains(run, layout):
    def function(x, c, h):
        return run(two_kernel_cell(layout), x, (c, h))

    arrays = X, normal(3, 3), normal(3, 3, seed=1)
    model = Written(function, *arrays, dynamic=1, v2=True).check()
    assert kinds(model) == ["BlockLSTM"]
    assert_all_weights_train(model, *arrays)


@pytest.mark.one_backend
@both_forms
def test_state_in_one_matrix(run):
    def function(x, state):
        return run(joined(plain_cell()), x, state)

    model = Written(function, X, normal(3, 6), dynamic=1).check()
    assert kinds(model) == ["GraphOps", "BlockLSTM", "GraphOps"]


def masked(cell, x, mask, state, *, repeats, last):
    """Keras's loop, whose output at a skipped step is the one before, or zero."""
    steps, flags = swap(x), tf.transpose(mask)[..., None]

    def body(t, writes, last, old):
        y, new = cell(steps[t], old)
        real = tf.tile(flags[t], [1, 3])
        y = tf.where(real, y, last if repeats else tf.zeros_like(y))
        new = tuple(tf.where(real, *pair) for pair in zip(new, old, strict=True))
        return t + 1, writes.write(t, y), y if repeats else last, new

    start = (0, tf.TensorArray(x.dtype, tf.shape(x)[1]), last, tuple(state))
    _, writes, last, state = tf.while_loop(lambda t, *_: t < tf.shape(x)[1], body, start)
    return swap(writes.stack()), last, state


@pytest.mark.parametrize("repeats", [False, True])
def test_mask_with_holes(repeats):
    def function(x, mask):
        state = x[:, 0], x[:, -1]
        return masked(plain_cell(), x, mask, state, repeats=repeats, last=x[:, 0] * 2)

    graph = Written(function, X, MASK, v2=True)
    model = graph.check((X[:2, :1], MASK[:2, :1]), model=reloaded(graph.imported()))
    assert [kind for kind in kinds(model) if kind != "GraphOps"] == ["BlockLSTM"]


@pytest.mark.one_backend
def test_loop_whose_real_rows_see_the_idle_ones_is_scanned():
    def function(x, lengths):
        inner = plain_cell()

        def centred(step, state):
            y, state = inner(step, state)
            return y - tf.reduce_mean(y, 0, keepdims=True), state

        return looped(centred, x, zeros(x), lengths)

    assert "GraphLoop" in kinds(Written(function, X, LENGTHS).check())


@pytest.mark.one_backend
@both_forms
@pytest.mark.parametrize(
    "change",
    [
        {"gate": lambda z: tf.clip_by_value(0.2 * z + 0.5, 0, 1)},
        {"squash": tf.nn.relu},
        {"offsets": (1, 0, 0, 0)},
        {"bounds": (-0.2, 0.4)},
        {"peepholes": "if"},
        {"late_peephole": False},
        {"project": True},
        {"coupled": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_equations_are_left_alone(run, change):
    model = Written(lambda x: run(plain_cell(**change), x, zeros(x)), X, dynamic=1).check()
    assert not model.import_report.lstms


@pytest.mark.one_backend
@both_forms
def test_one_row_of_state_for_all_rows_is_left_alone(run):
    def function(x):
        cell, state = two_kernel_cell("fused"), (variable("c", 1, 3), variable("h", 1, 3))
        return (
            cell(x[:, 0], state)
            if run is unrolled
            else tf.map_fn(lambda step: cell(step, state)[0], swap(x))
        )

    assert not Written(function, X, dynamic=1).check().import_report.lstms


@pytest.mark.one_backend
def test_unrolled_steps_whose_weights_have_another_use_are_left_alone():
    def function(x):
        y, _ = unrolled(plain_cell(), x, zeros(x))
        return y * v1.get_default_graph().get_tensor_by_name("cell/w_i/read:0")

    assert kinds(Written(function, X, dynamic=1).check()) == ["GraphOps"]


@pytest.mark.one_backend
def test_a_weight_that_the_checkpoint_freezes_stays_frozen(tmp_path):
    with helpers.session() as opened:
        kernel, bias = helpers.variable("kernel", 5, 12), helpers.variable("b", 12, trainable=False)
        tf.identity(helpers.block_lstm(helpers.features(), kernel, bias)[0], "y")
        opened.run(v1.global_variables_initializer())
        model = import_tf_graph(helpers.save_checkpoint(opened, tmp_path), outputs=["y"])
    assert [weight.shape for weight in reloaded(model).trainable_weights] == [(5, 12)]


@pytest.mark.one_backend
@both_forms
def test_variational_dropout_keeps_its_mask_for_all_steps(run):
    def function(x):
        inner, noise = plain_cell(), tf.random.uniform([1, 3])

        def cell(step, state):
            y, state = inner(step, state)
            return y / 0.5 * tf.floor(0.5 + noise), state

        return run(cell, x, zeros(x))[0]

    model = Written(function, X, dynamic=1).imported()
    dropped = [keras.ops.convert_to_numpy(model(X, training=True)) == 0 for _ in range(4)]
    assert np.any(dropped)
    assert all((each == each[:1, :1]).all() for each in dropped)
