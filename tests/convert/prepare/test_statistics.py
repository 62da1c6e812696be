"""Training graphs predict as TensorFlow's own inference graph does, or are refused."""

import os

import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import GraphImportError, import_tf_graph, verify_import
from tests.convert.files.helpers import (
    X,
    assert_close,
    features,
    normal,
    save_checkpoint,
    session,
    v1,
)
from tests.convert.prepare.training_graphs import NORMS, UPDATES, WIDTH, Design

pytestmark = pytest.mark.one_backend
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 30))
ROWS = normal(40, 5, WIDTH) * 2 + 1  # more than `predict` takes at once


def imported(design, folder):
    """The model, once it has equalled the inference graph and passed the check."""
    with session(design.v2) as opened:
        x, _, right, updates, constants, training = design.build()
        opened.run(v1.global_variables_initializer())
        for step in range(5 * design.was_trained):
            opened.run(updates, {x: normal(6, 5, WIDTH, seed=step) * 2 + 1, **training})
        source, expected = save_checkpoint(opened, folder), opened.run(right, {x: ROWS})
    options = {"outputs": ["y"], "constants": constants}
    model = import_tf_graph(source, **options)
    tolerance = 3e-2 if any(norm == "float16" for norm, _ in design.norms) else 1e-4
    np.testing.assert_allclose(model.predict(ROWS, verbose=0), expected, tolerance, tolerance)
    verify_import(model, source, data=[ROWS[:4]], tolerance=tolerance, **options)
    return model


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_drawn_training_graph(tmp_path, seed):
    design = Design.draw(seed)
    try:
        imported(design, tmp_path)
    except GraphImportError as error:
        is_refusal = "normalisation in training mode" in str(error) or "rate of a dropout" in str(
            error
        )
        if not (is_refusal and design.may_be_refused):
            raise


def always_training(norm, update="subtract", was_trained=True):
    return Design(
        [(norm, update)], "current", "none", True, False, was_trained, False, False, False
    )


@pytest.mark.parametrize("was_trained", [False, True])
@pytest.mark.parametrize("norm", [name for name in NORMS if name != "other moments"])
def test_averages_are_used_just_if_they_were_updated(tmp_path, norm, was_trained):
    report = imported(always_training(norm, was_trained=was_trained), tmp_path).import_report
    kind = "moving statistics" if was_trained else "batch statistics"
    assert [change.kind for change in report.changes] == ["dropout", kind]
    assert was_trained or not report.rows_independent


@pytest.mark.parametrize("update", [name for name in UPDATES if name not in ("clipped", "two")])
def test_spellings_of_an_average_give_a_layer_that_keeps_its_momentum(tmp_path, update):
    model = imported(always_training("moments", update), tmp_path)
    momenta = [layer.momentum for layer in model.layers if hasattr(layer, "momentum")]
    assert momenta == [0.99 if update == "scheduled" else 0.75]


@pytest.mark.parametrize(
    ("norm", "update", "cause"),
    [
        ("other moments", "subtract", "keeps track of the same tensor"),
        ("moments", "clipped", "keeps track of the same tensor"),
        ("fused", "two", "several averages"),
    ],
)
def test_average_that_cannot_be_proved_is_refused(tmp_path, norm, update, cause):
    with pytest.raises(GraphImportError, match=f"{cause}.*Build the graph for inference"):
        imported(always_training(norm, update), tmp_path)


def centred(initializer, averaged=(0, 1)):
    x = features()
    moments = tf.nn.moments(x, [0, 1])
    tf.identity(tf.nn.batch_normalization(x, *moments, None, None, 0.1), "y")
    kept = [v1.get_variable(f"kept_{index}", [2], initializer=initializer) for index in averaged]
    return kept, [
        UPDATES["blend"](v, moments[index]) for v, index in zip(kept, averaged, strict=True)
    ]


def test_average_of_only_the_mean_is_refused(tmp_path):
    with session() as opened:
        _, updates = centred(v1.zeros_initializer(), averaged=[0])
        opened.run(v1.global_variables_initializer())
        opened.run(updates, {"x:0": X})
        with pytest.raises(GraphImportError, match="only some of its statistics"):
            import_tf_graph(save_checkpoint(opened, tmp_path), outputs=["y"])


@pytest.mark.parametrize("is_saved", [False, True])
def test_average_that_is_as_it_started_or_was_not_saved_is_not_used(tmp_path, is_saved):
    with session() as opened:
        _, updates = centred(v1.constant_initializer([0.5, 2.0]))
        other = v1.get_variable("other", [1])
        opened.run(v1.global_variables_initializer())
        opened.run([] if is_saved else updates, {"x:0": X})
        source = save_checkpoint(opened, tmp_path, var_list=None if is_saved else [other])
        expected = opened.run("y:0", {"x:0": X})
    assert_close(import_tf_graph(source, outputs=["y"]).predict_on_batch(X), expected)


def test_average_that_starts_from_random_numbers_needs_the_users_word(tmp_path):
    with session() as opened:
        kept, _ = centred(v1.random_uniform_initializer(0.5, 1))
        opened.run(v1.global_variables_initializer())
        source, (mean, variance) = save_checkpoint(opened, tmp_path), opened.run(kept)
    with pytest.raises(GraphImportError, match=r"random numbers.*`constants`"):
        import_tf_graph(source, outputs=["y"])
    model = import_tf_graph(source, outputs=["y"], constants={"kept_0": mean, "kept_1": variance})
    assert_close(model.predict_on_batch(X), (X - mean) / np.sqrt(variance + 0.1))


def test_averages_that_only_watch_a_layer_normalisation_or_a_gradient_change_nothing(tmp_path):
    with session() as opened:
        x, gamma = features(), v1.get_variable("gamma", [2])
        rows = tf.nn.moments(x, [2], keepdims=True)
        h = tf.nn.batch_normalization(x, *rows, None, None, 0.1) @ normal(2, 2)
        h = tf.nn.batch_normalization(h, *tf.nn.moments(h, [0, 1]), None, gamma, 0.1)
        y = tf.identity(tf.tanh(h), "y")
        watched = [tf.reduce_mean(rows[0], [0, 1]), tf.gradients(y, gamma)[0]]
        average = tf.train.ExponentialMovingAverage(0.5).apply(watched)
        opened.run(v1.global_variables_initializer())
        opened.run(average, {x: X})
        source, expected = save_checkpoint(opened, tmp_path), opened.run(y, {x: X})
    model = import_tf_graph(source, outputs=["y"])
    assert_close(model.predict_on_batch(X), expected)
    assert model.import_report.changes == ()


@pytest.mark.parametrize("axes", [[1], [2], [-1], [1, 2]])
def test_average_of_each_rows_own_statistics_does_not_replace_them(tmp_path, axes):
    """With a fixed number of rows, such an average has the shape that a batch's would have."""
    with session() as opened:
        x = v1.placeholder(tf.float32, X.shape)
        statistics = tf.nn.moments(x, axes, keepdims=True)
        tf.identity(tf.nn.batch_normalization(x, *statistics, None, None, 0.1), "y")
        average = tf.train.ExponentialMovingAverage(0.5).apply(list(statistics))
        opened.run(v1.global_variables_initializer())
        opened.run(average, {x: X})
        source = save_checkpoint(opened, tmp_path)
    with pytest.raises(GraphImportError, match="a value for each row"):
        import_tf_graph(source, outputs=["y"])


@pytest.mark.parametrize(
    ("order", "axes"),
    [((1, 0, 2), [1]), ((2, 0, 1), [1, 2]), ((0, 1, 2), [-3, -2])],
    ids=["time-major, for each step", "channels first", "counted from the end"],
)
def test_average_over_rows_that_are_not_named_as_axis_0_is_used(tmp_path, order, axes):
    with session() as opened:
        x = v1.placeholder(tf.float32, (None, *X.shape[1:]), "x")
        moved = tf.transpose(x, order)
        own = tf.nn.moments(moved, axes, keepdims=True)
        kept = [v1.Variable(tf.ones(statistic.shape), False) for statistic in own]
        y, right = (
            tf.transpose(
                tf.nn.batch_normalization(moved, *pair, None, None, 0.1), np.argsort(order)
            )
            for pair in (own, kept)
        )
        opened.run(v1.global_variables_initializer())
        opened.run(list(map(UPDATES["blend"], kept, own)), {x: X * 2 + 1})
        source, expected = save_checkpoint(opened, tmp_path), opened.run(right, {x: X})
    assert_close(import_tf_graph(source, outputs=[y.name]).predict_on_batch(X), expected)


INDIRECT_UPDATES = {
    "summed towers": lambda v, own, other: v.assign(v * 0.5 + tf.add_n([own, other]) * 0.25),
    "stacked towers": lambda v, own, other: v.assign(
        v * 0.5 + tf.reduce_mean(tf.stack([own, other]), 0) * 0.5
    ),
    "slice": lambda v, own, _: v[0].assign(v[0] * 0.5 + own * 0.5),
    "scatter": lambda v, own, _: v1.scatter_sub(v, 0, (v[0] - own) * 0.5),
}


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("update", INDIRECT_UPDATES)
def test_average_over_towers_or_in_a_slice_is_refused(tmp_path, update, resource):
    with session() as opened:
        x = features()
        own, other = tf.nn.moments(x, [0, 1]), tf.nn.moments(tf.tanh(x), [0, 1])
        tf.identity(tf.nn.batch_normalization(x, *own, None, None, 0.1), "y")
        kept = [v1.Variable(tf.zeros([3, 2]), False, use_resource=resource) for _ in own]
        updates = list(map(INDIRECT_UPDATES[update], kept, own, other))
        opened.run(v1.global_variables_initializer())
        opened.run(updates, {x: X})
        with pytest.raises(GraphImportError, match="keeps track of the same tensor"):
            import_tf_graph(save_checkpoint(opened, tmp_path), outputs=["y"])


def test_step_of_an_average_is_not_guessed_to_be_an_output(tmp_path):
    with session() as opened:
        _, updates = centred(v1.zeros_initializer())
        y = opened.graph.get_tensor_by_name("y:0")
        logits = tf.matmul(y, v1.get_variable("kernel", [2, 3]), name="logits")
        tf.nn.sparse_softmax_cross_entropy_with_logits(v1.placeholder(tf.int32, [3, 5]), logits)
        opened.run(v1.global_variables_initializer())
        opened.run(updates, {"x:0": X})
        report = import_tf_graph(save_checkpoint(opened, tmp_path)).import_report
    assert [tensor.name for tensor in report.outputs] == ["logits:0"]


def standardised(moments, update=UPDATES["blend"], start=(0.0, 1.0)):
    """Builds "x" to "y". Returns what inference computes, and the updates."""
    x = features()
    own = moments(x)
    kept = [v1.Variable(tf.ones([2]) * number, False, use_resource=False) for number in start]
    tf.identity(tf.nn.batch_normalization(x, *own, None, None, 0.1), "y")
    return tf.nn.batch_normalization(x, *kept, None, None, 0.1), list(map(update, kept, own))


def plain_moments(x):
    return tf.nn.moments(x, [0, 1])


def trained(opened, updates, folder):
    opened.run(v1.global_variables_initializer())
    for seed in range(3):
        opened.run(updates, {"x:0": normal(4, 5, 2, seed=seed) * 2 + 1})
    return save_checkpoint(opened, folder)


def by_way_of_a_copy(average, value):
    copy = v1.Variable(tf.zeros([2]), False, use_resource=True)
    with tf.control_dependencies([copy.assign(value)]):
        return UPDATES["subtract"](average, copy.read_value())


@pytest.mark.parametrize(
    ("moments", "update"),
    [
        (lambda x: tf.nn.moments(tf.boolean_mask(x, x[..., 0] > -1), [0]), UPDATES["blend"]),
        (lambda x: (plain_moments(x)[0], tf.nn.relu(plain_moments(x)[1])), UPDATES["blend"]),
        (plain_moments, by_way_of_a_copy),
    ],
    ids=["of the real steps", "clipped variance", "by way of a copy"],
)
def test_less_direct_averages_are_used(tmp_path, moments, update):
    with session() as opened:
        right, updates = standardised(moments, update)
        source, expected = trained(opened, updates, tmp_path), opened.run(right, {"x:0": X})
    model = import_tf_graph(source, outputs=["y"])
    assert_close(model.predict_on_batch(X), expected)
    verify_import(model, tmp_path, outputs=["y"])


@pytest.mark.parametrize(
    ("moments", "update"),
    [
        (lambda x: (tf.reduce_min(x, [0, 1]), tf.reduce_max(x, [0, 1])), UPDATES["blend"]),
        (plain_moments, lambda v, value: v1.assign_add(v1.assign(v, v * 0.5), value * 0.5)),
    ],
    ids=["a range", "in two writes"],
)
def test_average_of_an_unknown_kind_is_not_passed_over(tmp_path, moments, update):
    with session() as opened:
        _, updates = standardised(moments, update)
        with pytest.raises(GraphImportError, match="normalisation in training mode"):
            import_tf_graph(trained(opened, updates, tmp_path), outputs=["y"])


def test_average_that_only_watches_an_activation_changes_nothing(tmp_path):
    with session() as opened:
        y = tf.tanh(tf.reduce_mean(features(), 1), "y")
        update = UPDATES["blend"](v1.Variable(tf.zeros([4, 2]), False), y)
        model = import_tf_graph(trained(opened, update, tmp_path), outputs=["y"])
    assert_close(model.predict_on_batch(X), np.tanh(X.mean(1)))


def test_average_that_is_still_at_a_computed_start_is_not_used(tmp_path):
    with session() as opened:
        standardised(plain_moments, start=(0.25, 0.5))
        source, expected = trained(opened, [], tmp_path), opened.run("y:0", {"x:0": X})
    model = import_tf_graph(source, outputs=["y"])
    assert_close(model.predict_on_batch(X), expected)


def test_average_that_inference_updates_with_a_momentum_of_one_is_no_state(tmp_path):
    with session() as opened:
        x, flag = features(), v1.placeholder_with_default(True, [])
        kept = [v1.Variable([number] * 2, False) for number in (0.0, 1.0)]
        pair = tf.cond(flag, lambda: list(plain_moments(x)), lambda: list(map(tf.identity, kept)))
        share = 1 - tf.cond(flag, lambda: 0.75, lambda: 1.0)
        updates = [v.assign_sub((v - new) * share) for v, new in zip(kept, pair, strict=True)]
        with tf.control_dependencies(updates):
            y = tf.identity(tf.nn.batch_normalization(x, *pair, None, None, 0.1), "y")
        source, expected = trained(opened, y, tmp_path), opened.run(y, {x: X, flag: False})
    model = import_tf_graph(source, outputs=["y"])
    assert_close(model.predict_on_batch(X), expected)
    assert [change.kind for change in model.import_report.changes] == ["setting", "update"]
