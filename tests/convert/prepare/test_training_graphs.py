"""Conds on flags, asserts, dropout and batch normalisation."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import GraphImportError, import_tf_graph, verify_import
from keras_seqlayers.convert.prepare.load import load_graph
from tests.convert.files.helpers import (
    TF1,
    X,
    assert_close,
    features,
    nodes,
    normal,
    predict,
    save_checkpoint,
    session,
    tf1_case,
    trainable,
    v1,
    variable,
)

pytestmark = pytest.mark.one_backend
both_forms = pytest.mark.parametrize("v2", [False, True], ids=["tf1", "tf2"])


def ops(graph):
    return {node.op for scope in graph.scopes() for node in scope.nodes.values()}


def checked(source, **options):
    """The prepared graph, once its model has passed the check against the file."""
    verify_import(import_tf_graph(source, **options), source, **options)
    return load_graph(source, **options)


def three_times(step, x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, step(y)), (0, x))[1]


@both_forms
@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(("flag", "mode"), [(False, 0), (True, 0), (True, 2)])
def test_nested_conds_keep_the_live_branch(tmp_path, v2, in_loop, flag, mode):
    with session(v2) as opened:
        w = variable("w", 2, resource=True)
        outer = v1.placeholder(tf.bool, [], "flag")
        inner = tf.equal(v1.placeholder_with_default(mode, []), 2)

        def step(x):
            def nested():
                return tf.cond(inner, lambda: x * w, lambda: x - 1)

            y, shift = tf.cond(outer, lambda: (nested(), 2.0), lambda: (tf.tanh(x), 5.0))
            return y + shift

        y = tf.identity(three_times(step, features()) if in_loop else step(features()), "y")
        opened.run(w.initializer)
        expected = opened.run(y, {"x:0": X, outer: flag})
        graph = checked(save_checkpoint(opened, tmp_path), outputs=["y"], constants={"flag": flag})
    assert not ops(graph) & {"If", "StatelessIf", "ReadVariableOp"}
    assert all(graph.producer(node.inputs[1]).op == "LoopCond" for node in nodes(graph, "Switch"))
    assert ("Tanh" in ops(graph)) != flag
    assert_close(predict(graph, X), expected)


def test_output_in_a_dead_branch_is_refused():
    with session() as opened:
        x = features()
        tf.cond(v1.placeholder_with_default(False, []), lambda: tf.exp(x), lambda: x)
        with pytest.raises(GraphImportError, match="branch that the constants turn off"):
            load_graph(opened.graph_def, outputs=["cond/Exp"])


@both_forms
@pytest.mark.parametrize("where", ["top", "loop", "cond"])
def test_asserts_and_prints_are_dropped(v2, where):
    def step(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 99.0), tf.print(x)]):
            return tf.debugging.check_numerics(v1.Print(x, [x]) + tf.constant(1.0), "bad")

    with session(v2) as opened:
        x = features()
        wrap = {
            "top": step,
            "loop": lambda x: three_times(step, x),
            "cond": lambda x: tf.cond(tf.shape(x)[1] > 1, lambda: step(x), lambda: x),
        }
        tf.identity(wrap[where](x), "y")
        graph = checked(opened.graph_def, outputs=["y"])
    assert not ops(graph) & {"Assert", "Print", "PrintV2", "CheckNumerics", "All"}
    assert where != "top" or not any(node.controls for node in graph.nodes.values())
    assert_close(predict(graph, X), X + (3 if where == "loop" else 1))


def noise(x):
    return tf.random.uniform(tf.shape(x))


DROPOUTS = {
    "current": lambda x: tf.nn.dropout(x, 0.25),
    "stateless": lambda x: tf.nn.experimental.stateless_dropout(x, 0.25, [1, 2]),
    "1.14 to 2.1": lambda x: x * (1 / (1 - tf.constant(0.25))) * tf.cast(noise(x) >= 0.25, x.dtype),
    "up to 1.13": lambda x: v1.div(x, 0.75) * tf.floor(0.75 + noise(x)),
    "mask first": lambda x: tf.cast(noise(x) < 0.75, x.dtype) * x / 0.75,
    "scaled mask": lambda x: x * (tf.floor(noise(x) + 0.75) / 0.75),
    "select": lambda x: tf.where(noise(x) < 0.75, x / 0.75, tf.zeros_like(x)),
}


@pytest.mark.parametrize("form", DROPOUTS)
def test_forms_of_dropout(form):
    with session() as opened:
        tf.identity(DROPOUTS[form](features() * 2), "y")
        graph = checked(opened.graph_def)
    assert [node.attrs for node in nodes(graph, "Dropout")] == [{"rate": 0.25, "noise_shape": None}]
    assert_close(predict(graph, X), X * 2)


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda x: x * tf.floor(0.75 + noise(x)),
        lambda x: x / 0.5 * tf.floor(0.75 + noise(x)),
        lambda x: x / 0.75 * tf.floor(0.75 + 2 * noise(x)),
        lambda x: x / 0.75 * tf.floor(0.75 + tf.random.normal(tf.shape(x))),
        lambda x: tf.where(noise(x) < 0.75, x / 0.75, 1.0),
        lambda x: x[..., :1] / 0.75 * tf.floor(0.75 + noise(x)),
    ],
)
def test_other_randomness_is_refused(lookalike):
    with session() as opened:
        tf.identity(lookalike(features()), "y")
        with pytest.raises(GraphImportError, match=r"Random.*draws random numbers.*`constants`"):
            import_tf_graph(opened.graph_def)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (lambda x: [tf.shape(x)[0], 1, 2], (None, 1, None)),
        (lambda x: [2], (1, 1, None)),
        (lambda x: [tf.shape(x)[0], tf.shape(x)[1], 1], (None, None, 1)),
    ],
)
def test_noise_shape(shape, expected):
    with session() as opened:
        x = features()
        tf.identity(tf.nn.dropout(x, 0.5, shape(x)), "y")
        (dropout,) = nodes(load_graph(opened.graph_def), "Dropout")
    assert dropout.attrs["noise_shape"] == expected


@both_forms
@pytest.mark.parametrize("constants", [{}, {"flag": False}, {"flag": True}])
def test_dropout_behind_a_flag_keeps_its_rate_and_needs_no_value(v2, constants):
    with session(v2) as opened:
        x, flag = features(), v1.placeholder(tf.bool, [], "flag")
        tf.identity(tf.cond(flag, lambda: tf.nn.dropout(x, 0.5), lambda: tf.identity(x)), "y")
        model = import_tf_graph(opened.graph_def, constants=constants)
        verify_import(model, opened.graph_def, constants=constants)
    assert [layer.rate for layer in model.layers if isinstance(layer, keras.layers.Dropout)] == [
        0.5
    ]
    assert_close(model.predict_on_batch(X), X)


@both_forms
def test_rate_that_a_cond_picks_and_dropout_in_a_loop(v2):
    with session(v2) as opened:
        rate = tf.cond(v1.placeholder(tf.bool, [], "flag"), lambda: 0.5, lambda: 0.0)
        tf.identity(three_times(lambda x: tf.nn.dropout(x, rate), features()), "y")
        graph = checked(opened.graph_def, outputs=["y"], constants={"flag": True})
    assert [node.attrs["rate"] for node in nodes(graph, "Dropout")] == [0.5]
    assert_close(predict(graph, X), X)


@pytest.mark.parametrize("in_loop", [False, True])
def test_other_uses_of_a_mask_import_only_when_it_keeps_everything(in_loop):
    with session() as opened:
        keep = v1.placeholder(tf.float32, [], "keep")

        def zoneout(x):
            mask = tf.floor(keep + noise(x))
            return mask * tf.tanh(x) + (1 - mask) * x

        y = tf.identity(three_times(zoneout, features()) if in_loop else zoneout(features()), "y")
        graph_def, expected = opened.graph_def, opened.run(y, {"x:0": X, keep: 1})
    graph = checked(graph_def, outputs=["y"], constants={"keep": 1})
    assert_close(predict(graph, X), expected)
    with pytest.raises(GraphImportError, match="Random"):
        import_tf_graph(graph_def, outputs=["y"], constants={"keep": 0.5})


def test_noise_that_is_also_used_as_a_value_is_refused():
    with session() as opened:
        x = features()
        drawn = noise(x)
        tf.identity(x + tf.floor(1 + drawn) + drawn, "y")
        with pytest.raises(GraphImportError, match="Random"):
            import_tf_graph(opened.graph_def)


def test_keep_probabilities_in_one_vector():
    with session() as opened:
        keep = v1.placeholder(tf.float32, [2], "keep")
        tf.identity(tf.nn.dropout(tf.nn.dropout(features(), 1 - keep[0]), 1 - keep[1]), "y")
        graph = checked(opened.graph_def, constants={"keep": [0.75, 0.5]})
    assert [node.attrs["rate"] for node in nodes(graph, "Dropout")] == [0.25, 0.5]


@both_forms
@pytest.mark.parametrize("in_loop", [False, True])
def test_keep_probability_that_is_also_a_factor_is_refused_with_a_value_that_works(v2, in_loop):
    with session(v2) as opened:
        keep = v1.placeholder(tf.float32, [], "keep")

        def zoneout(x):
            return keep * tf.nn.dropout(tf.tanh(x) - x, 1 - keep) + x

        y = tf.identity(three_times(zoneout, features()) if in_loop else zoneout(features()), "y")
        graph_def, expected = opened.graph_def, opened.run(y, {"x:0": X, keep: 1})
    with pytest.raises(GraphImportError, match="'keep:0' sets the rate of a dropout") as caught:
        load_graph(graph_def, outputs=["y"], constants={"keep": 0.8})
    assert_close(predict(checked(graph_def, outputs=["y"], **caught.value.options), X), expected)


@both_forms
@pytest.mark.parametrize("in_loop", [False, True])
def test_keep_probability_that_is_also_a_flag_predicts_like_one(v2, in_loop):
    with session(v2) as opened:
        keep = v1.placeholder_with_default(0.75, [], "keep")

        def step(x):
            return tf.cond(keep < 1, lambda: x + 1, lambda: x * 2) + tf.nn.dropout(x, 1 - keep)

        y = tf.identity(three_times(step, features()) if in_loop else step(features()), "y")
        graph, expected = (
            checked(opened.graph_def, outputs=["y"]),
            opened.run(y, {"x:0": X, keep: 1}),
        )
    assert [node.attrs["rate"] for node in nodes(graph, "Dropout")] == [0.25]
    assert_close(predict(graph, X), expected)


def test_averages_updated_behind_a_flag_prove_its_value(tmp_path):
    with session() as opened:
        x, flag, mean = features(), v1.placeholder(tf.bool, [], "flag"), variable("mean", 2)

        def update():
            with tf.control_dependencies([mean.assign(tf.reduce_mean(x, [0, 1]))]):
                return tf.identity(mean)

        y = tf.identity(x - tf.cond(flag, update, lambda: tf.identity(mean)), "y")
        opened.run(mean.initializer)
        prefix, expected = save_checkpoint(opened, tmp_path), opened.run(y, {x: X, flag: False})
    assert_close(predict(load_graph(prefix, outputs=["y"]), X), expected)


def test_frozen_batch_norm_whose_flag_is_on_by_default():
    with session() as opened:
        x, flag = features(), v1.placeholder_with_default(True, [], "flag")
        weights = [np.abs(normal(2, seed=seed)) for seed in range(4)]
        y = tf.cond(
            flag,
            lambda: v1.nn.fused_batch_norm(x[:, None], *weights[:2])[0],
            lambda: v1.nn.fused_batch_norm(x[:, None], *weights, is_training=False)[0],
        )
        graph = load_graph(opened.graph_def)
        expected = opened.run(y, {x: X, flag: False})
    assert_close(predict(graph, X), expected)


def test_dropout_wrapper():
    graph = load_graph(TF1 / "wrapped_cell", constants={"keep": 0.75})
    arrays, expected = tf1_case("wrapped_cell")
    assert [node.attrs["rate"] for node in nodes(graph, "Dropout")] == [0.25] * 4
    assert_close(predict(graph, *arrays), expected)


@pytest.mark.parametrize("is_training", [False, True])
def test_training_checkpoint(is_training):
    model = import_tf_graph(TF1 / "training", constants={"is_training": is_training})
    arrays, expected = tf1_case("training")
    assert_close(model.predict_on_batch(arrays), expected)
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    assert [layer.momentum for layer in norms] == [0.9, 0.8]
    assert not any(
        layer.moving_mean.trainable or layer.moving_variance.trainable for layer in norms
    )
    assert [layer.rate for layer in model.layers if isinstance(layer, keras.layers.Dropout)] == [
        0.25
    ]


def test_batch_norm_built_for_training_predicts_with_its_moving_statistics():
    graph = checked(TF1 / "always_training", outputs=["net/y"])
    arrays, expected = tf1_case("always_training")
    assert [node.attrs["momentum"] for node in nodes(graph, "BatchNormalization")] == [
        0.9,
        0.7,
        0.8,
    ]
    assert len(graph.inputs) == len(graph.outputs) == 1
    assert_close(predict(graph, *arrays), expected)


@pytest.mark.parametrize("has_scale", [False, True])
@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2,), -1), ((1, 5, 1), -2), ((1,), None), ((5, 2), None)]
)
def test_written_out_batch_norm(has_scale, has_offset, shape, axis):
    def vector(seed):
        values = np.abs(normal(*shape, seed=seed))
        return tf.reshape(values.ravel(), shape)

    with session() as opened:
        x = v1.placeholder(tf.float32, [None, 5, 2], "x")
        offset, scale = vector(2) if has_offset else None, vector(3) if has_scale else None
        y = tf.nn.batch_normalization(x, vector(0), vector(1), offset, scale, 0.125)
        graph, expected = load_graph(opened.graph_def), opened.run(y, {x: X})
    assert [node.attrs["axis"] for node in nodes(graph, "BatchNormalization")] == [axis] * bool(
        axis
    )
    assert_close(predict(graph, X), expected)


def test_layer_normalisation_is_left_alone():
    with session() as opened:
        x = features()
        y = tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), None, None, 0.1)
        graph, expected = load_graph(opened.graph_def), opened.run(y, {x: X})
    assert not nodes(graph, "BatchNormalization")
    assert_close(predict(graph, X), expected)


class Normalised(tf.Module):
    """Batch norm as tf.keras 2 traces it for training: the fused op does the averaging."""

    def __init__(self):
        self.gamma, self.beta = tf.Variable(normal(2)), tf.Variable(normal(2, seed=1))
        self.moving = [tf.Variable([0.5, 2.0 + n], trainable=False) for n in range(2)]

    def normalise(self, x, training):
        y, *averages = v1.nn.fused_batch_norm(
            x,
            self.gamma,
            self.beta,
            *self.moving,
            is_training=training,
            exponential_avg_factor=0.25,
        )
        for moving, average in zip(self.moving, averages, strict=True) if training else ():
            moving.assign(average)
        return y

    @tf.function(input_signature=[tf.TensorSpec([None, None, 1, 2])])
    def train(self, x):
        return self.normalise(x, True)


def test_tf2_batch_norm_traced_for_training(tmp_path):
    module, x = Normalised(), X[:, :, None]
    tf.saved_model.save(module, str(tmp_path), module.train)
    graph = checked(tmp_path)
    assert [node.attrs["momentum"] for node in nodes(graph, "BatchNormalization")] == [0.75]
    assert sorted(trainable(graph).values()) == [False, False, True, True]
    assert_close(predict(graph, x), module.normalise(x, False).numpy())


def test_cond_within_a_loop_that_has_a_gradient():
    with session() as opened:
        x, flag = features(), v1.placeholder(tf.bool, [], "flag")

        def step(h):
            return tf.cond(flag, lambda: tf.nn.dropout(tf.sin(h), 0.5), lambda: tf.tanh(h))

        y = tf.identity(three_times(step, x), "y")
        tf.gradients(y, x)
        graph_def, expected = opened.graph_def, opened.run(y, {x: X, flag: 0})
    assert_close(predict(checked(graph_def, outputs=["y"]), X), expected)


def test_keep_probability_may_be_a_root_or_a_power():
    with session() as opened:
        keep = v1.placeholder(tf.float32, [], "keep")
        tf.identity(tf.nn.dropout(tf.nn.dropout(features(), 1 - tf.sqrt(keep)), 1 - keep**2), "y")
        graph_def = opened.graph_def
    graph = checked(graph_def, constants={"keep": 0.25})
    assert [node.attrs["rate"] for node in nodes(graph, "Dropout")] == [0.5, 0.9375]
    assert_close(predict(graph, X), X)


def test_step_count_that_schedules_a_rate_keeps_its_value(tmp_path):
    with session() as opened:
        x, step = features(), v1.get_variable("step", initializer=5.0, trainable=False)
        warmed_up = tf.cond(step > 2, lambda: tf.tanh(x), lambda: x)
        tf.identity(tf.nn.dropout(warmed_up, step / 20), "y")
        opened.run(step.initializer)
        source = save_checkpoint(opened, tmp_path)
    assert_close(predict(checked(source, outputs=["y"]), X), np.tanh(X))
