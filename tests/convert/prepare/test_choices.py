"""What the importer chooses when it is given no options, and what it asks for instead."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import GraphImportError, import_tf_graph, verify_import
from tests.convert.files.helpers import (
    X,
    assert_close,
    features,
    freeze,
    network,
    normal,
    save_checkpoint,
    session,
    started_network,
    v1,
    variable,
)
from tests.convert.oracle import reloaded
from tests.convert.prepare.training_graphs import by_squares, masked
from tests.convert.recurrent_graphs import crf_decode

pytestmark = pytest.mark.one_backend


def checked(source, **options):
    model = import_tf_graph(source, **options)
    verify_import(model, source, **options)
    return model


def changes(model, kind):
    found = (change for change in model.import_report.changes if change.kind == kind)
    return {node: change.description for change in found for node in change.nodes}


def dropout(x, is_training):
    return tf.cond(is_training, lambda: tf.nn.dropout(x, 0.5), lambda: x)


def rate(x, is_training):
    return tf.nn.dropout(x, 0.3 * tf.cast(is_training, tf.float32))


def noise(x, is_training):
    return tf.cond(is_training, lambda: x + tf.random.normal(tf.shape(x)), lambda: x)


def normalised(x, is_training, moving=(0.3, 1.7)):
    kept = [v1.get_variable(f"moving_{i}", initializer=[n, n]) for i, n in enumerate(moving)]
    pair = tf.cond(is_training, lambda: [*tf.nn.moments(x, [0, 1])], lambda: [v + 0 for v in kept])
    return tf.nn.batch_normalization(x, *pair, None, None, 1e-3)


def fused(x, is_training):
    def norm(*statistics):
        training = {"is_training": not statistics}
        return v1.nn.fused_batch_norm(x[None], [1.0, 2], [0.0, 1], *statistics, **training)[0][0]

    return tf.cond(is_training, norm, lambda: norm([0.3, 0.1], [1.7, 0.4]))


@pytest.mark.parametrize("at_inference", [False, True])
@pytest.mark.parametrize(
    ("layer", "has_default", "v2"),
    [
        *((layer, False, False) for layer in (dropout, rate, noise, normalised, fused)),
        *((normalised, True, False), (fused, True, True), (dropout, False, True)),
    ],
)
def test_a_flag_gets_the_value_that_turns_training_off(
    tmp_path, layer, at_inference, has_default, v2
):
    with session(v2) as opened:
        flag = v1.placeholder(tf.bool, (), "is_training")  # which may be a lie
        if has_default:
            flag = v1.placeholder_with_default(not at_inference, (), "flag")
        x = layer(features(), tf.logical_not(flag) if at_inference else flag)
        y = tf.identity(x * variable("w", 2), "y")
        opened.run(v1.global_variables_initializer())
        expected, source = (
            opened.run(y, {"x:0": X, flag: at_inference}),
            save_checkpoint(opened, tmp_path),
        )
    model = checked(source)
    assert_close(model.predict_on_batch(X), expected)
    assert changes(model, "setting")[flag.name].startswith(f"Fixed at {at_inference}")


def test_keep_probabilities_and_rates_are_told_apart():
    with session() as opened:
        first, second = (v1.placeholder(tf.float32, name=name) for name in ("rate", "keep"))
        several = v1.placeholder(tf.float32, [2], "several")
        x = tf.nn.dropout(tf.nn.dropout(features(), 1 - first), second)
        tf.identity(tf.nn.dropout(x, several[1]), "y")
        model = checked(opened.graph_def)
    assert_close(model.predict_on_batch(X), X)
    values = {node: text.split(",")[0] for node, text in changes(model, "setting").items()}
    assert values == {
        "rate:0": "Fixed at 1.0",
        "keep:0": "Fixed at 0.0",
        "several:0": "Fixed at [0. 0.]",
    }


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, flag: tf.cond(flag, lambda: x + 1, lambda: x),
        lambda x, flag: dropout(fused(x, tf.logical_not(flag)), flag),
        lambda x, flag: tf.cond(flag, lambda: tf.random.normal(tf.shape(x)), lambda: x),
        lambda x, flag: tf.cond(flag, lambda: x / tf.nn.moments(x, [0])[1], lambda: x),
    ],
    ids=["no sign", "signs on both sides", "a sample", "no statistics to use instead"],
)
def test_a_flag_that_is_not_proved_is_asked_for(tmp_path, layer):
    with session() as opened:
        tf.identity(
            layer(features(), v1.placeholder(tf.bool, (), "is_training")) * variable("w", 2), "y"
        )
        opened.run(v1.global_variables_initializer())
        with pytest.raises(GraphImportError, match=r"constants=\{'is_training:0': \.\.\.\}"):
            import_tf_graph(save_checkpoint(opened, tmp_path), outputs=["y"])


@pytest.mark.parametrize(
    "training",
    [
        lambda x, keep: x * tf.floor(keep + tf.random.uniform(tf.shape(x))),
        lambda x, keep: keep * tf.nn.dropout(x, 1 - keep),
    ],
    ids=["unscaled mask", "zoneout"],
)
def test_keep_probability_that_scales_the_branch_for_inference_is_asked_for(training):
    with session() as opened:
        x, keep = features(), v1.placeholder(tf.float32, (), "keep")
        flag = v1.placeholder(tf.bool, ())
        tf.identity(tf.cond(flag, lambda: training(x, keep), lambda: x * keep), "y")
        graph_def = opened.graph_def
    with pytest.raises(GraphImportError, match=r"constants=\{'keep:0': \.\.\.\}"):
        import_tf_graph(graph_def, outputs=["y"])
    model = checked(graph_def, outputs=["y"], constants={"keep": 0.75})
    assert_close(model.predict_on_batch(X), X * 0.75)


def test_keep_probability_that_a_flag_makes_moot_needs_no_value():
    with session() as opened:
        x, keep = features(), v1.placeholder(tf.float32, (), "keep")
        flag = v1.placeholder(tf.bool, (), "flag")
        tf.identity(tf.cond(flag, lambda: tf.nn.dropout(x, 1 - keep), lambda: x), "y")
        graph_def = opened.graph_def
    model = checked(graph_def, outputs=["y"])
    assert changes(model, "setting").keys() == {"flag:0", "keep:0"}
    assert_close(model.predict_on_batch(X), X)


@pytest.mark.parametrize("has_third_mode", [False, True])
def test_an_integer_is_a_flag_only_if_it_has_one_mode_for_inference(has_third_mode):
    with session() as opened:
        mode = v1.placeholder(tf.int32, (), "mode")
        y = dropout(features(), tf.equal(mode, 0))
        if has_third_mode:
            y = tf.cond(tf.equal(mode, 2), lambda: tf.nn.softmax(y), lambda: y)
        tf.identity(y, "y")
        graph_def = opened.graph_def
    if has_third_mode:
        with pytest.raises(GraphImportError, match=r"constants=\{'mode:0': \.\.\.\}"):
            import_tf_graph(graph_def, outputs=["y"])
    else:
        assert_close(checked(graph_def, outputs=["y"]).predict_on_batch(X), X)


def optional_layer(x, is_used, drop):
    deeper = x + drop(x) @ normal(2, 2)
    return tf.cond(is_used, lambda: deeper, lambda: x)


def warmed_up(x, step, drop):
    share = tf.cast(step, tf.float32) / 10
    return drop(x, share) * (1 + share)


@pytest.mark.parametrize(
    ("default", "layer", "has_flag"),
    [
        (1, lambda x, depth, drop: optional_layer(x, depth > 0, drop), False),
        (0, lambda x, task, drop: optional_layer(x, tf.equal(task, 0), drop), False),
        (1, warmed_up, False),
        (True, optional_layer, True),
    ],
    ids=["a depth", "a task", "a step", "an option beside the flag"],
)
def test_default_that_is_no_training_flag_is_kept(default, layer, has_flag):
    def drop(x, rate=0.5):
        return dropout(x, v1.placeholder(tf.bool, ())) if has_flag else tf.nn.dropout(x, rate)

    with session() as opened:
        x, option = features(), v1.placeholder_with_default(default, ())
        tf.identity(layer(x, option, drop), "y")
        graph_def = opened.graph_def
        expected = opened.run(layer(x, option, lambda x, *_: x), {x: X})
    assert_close(checked(graph_def, outputs=["y"]).predict_on_batch(X), expected)


@pytest.mark.parametrize(
    ("moments", "default", "selects"),
    [
        (masked, True, False),
        (by_squares, True, False),
        (tf.nn.moments, 1, False),
        (tf.nn.moments, True, True),
    ],
)
def test_frozen_normalisation_that_trains_by_default_is_turned_off(moments, default, selects):
    with session() as opened:
        x, flag = features(), v1.placeholder_with_default(default, ())
        is_on, own = tf.cast(flag, tf.bool), list(moments(x, [0, 1]))
        kept = [tf.constant([0.3, 0.1]), tf.constant([1.7, 0.4])]
        if selects:
            pair = [tf.where(is_on, *sides) for sides in zip(own, kept, strict=True)]
        else:
            pair = tf.cond(is_on, lambda: own, lambda: kept)
        y = tf.identity(tf.nn.batch_normalization(x, *pair, None, None, 1e-3), "y")
        graph_def, expected = opened.graph_def, opened.run(y, {x: X, flag: 0})
    assert_close(checked(graph_def, outputs=["y"]).predict_on_batch(X), expected)


@pytest.mark.parametrize("has_default", [False, True])
def test_statistics_that_were_never_updated_overrule_no_default(tmp_path, has_default):
    with session() as opened:
        flag = v1.placeholder_with_default(True, ()) if has_default else v1.placeholder(bool, ())
        y = tf.identity(normalised(features(), flag, moving=(0.0, 1.0)), "y")
        opened.run(v1.global_variables_initializer())
        expected = opened.run(y, {"x:0": X, flag: has_default})
        model = checked(save_checkpoint(opened, tmp_path), outputs=["y"])
    assert_close(model.predict_on_batch(X), expected)
    assert has_default or "never updated" in changes(model, "setting")[flag.name]


def test_text_at_both_ends_is_cut():
    with session() as opened:
        ids = tf.strings.to_hash_bucket_fast(v1.placeholder(tf.string, [None, None], "words"), 7)
        tags = tf.argmax(network(tf.gather(variable("table", 7, 2), ids))[0], 2)
        tf.gather(["a", "b", "c"], tags, name="names")
        opened.run(v1.global_variables_initializer())
        expected, source = opened.run(tags, {ids: [[1, 6, 3]]}), freeze(opened, "names")
    model = checked(source)
    assert_close(model.predict_on_batch(np.array([[1, 6, 3]])), expected)
    assert changes(model, "cut").keys() == {ids.name, tags.name}
    for options in {"inputs": ["words"]}, {"outputs": ["names"]}:
        with pytest.raises(GraphImportError, match="not portable"):
            import_tf_graph(source, **options)


@pytest.mark.parametrize("is_last", [True, False])
def test_boolean_mask_is_left_out_unless_a_layer_follows(is_last):
    with session() as opened:
        scores, _, _ = network(features())
        mask = tf.sequence_mask(v1.placeholder(tf.int32, [None]), tf.shape(scores)[1])
        chosen = tf.boolean_mask(scores, mask)
        tf.argmax(chosen if is_last else chosen @ variable("w", 3, 2), 1, name="y")
        opened.run(v1.global_variables_initializer())
        expected, source = opened.run(scores, {"x:0": X}), freeze(opened, "y")
    if is_last:
        assert_close(checked(source).predict_on_batch(X), expected)
    else:
        with pytest.raises(GraphImportError, match="selects by a mask"):
            import_tf_graph(source)


@pytest.mark.parametrize("has_crf", [False, True])
def test_outputs_are_found_past_assertions_and_metrics(tmp_path, has_crf):
    with session() as opened:
        logits = tf.matmul(network(features())[0], variable("w", 3, 4), name="logits")
        labels, lengths = v1.placeholder(tf.int32, [None, None]), v1.placeholder(tf.int32, [None])
        tags = (
            crf_decode(logits, variable("moves", 4, 4), lengths)
            if has_crf
            else tf.argmax(logits, 2)
        )
        v1.metrics.mean_iou(labels, tags, 4), v1.metrics.accuracy(labels, tags)
        v1.train.AdamOptimizer().minimize(v1.losses.sparse_softmax_cross_entropy(labels, logits))
        opened.run(v1.global_variables_initializer())
        model = checked(save_checkpoint(opened, tmp_path))
    names = [tensor.name for tensor in model.import_report.outputs]
    assert names == list(changes(model, "outputs")) == [tags.name] * has_crf + [logits.name]


def test_loose_constants_are_saved_with_the_model():
    loose = {
        "alphabet": np.array([" \x1b[2Jé", "keras_seqlayers>BlockLSTM", "1", "a\0"], object),
        "packed": np.array([b"\xff\0"], object),
        "class_name": np.array([16000], "int32"),
        "crf/transitions": normal(3, 3),
    }
    with session() as opened:
        started_network(opened)
        for name, value in loose.items():
            tf.constant(value.tolist(), name=name)
        model = checked(freeze(opened, "y", *loose))
    assert "\x1b" not in str(model.import_report)
    constants = reloaded(model).constants
    assert {k: (v.dtype, v.tolist()) for k, v in constants.items()} == {
        k: (v.dtype, v.tolist()) for k, v in loose.items()
    }


def test_transitions_that_only_the_loss_uses_are_kept(tmp_path):
    with session() as opened:
        started_network(opened)
        transitions, other = variable("transitions", 3, 3), variable("other", 3, 3)
        y = opened.graph.get_tensor_by_name("y:0")
        cost = tf.reduce_sum(y[..., None] + transitions) + tf.reduce_sum(y @ other)
        v1.train.AdamOptimizer().minimize(cost)
        opened.run(v1.global_variables_initializer())
        expected, model = (
            opened.run(transitions),
            checked(save_checkpoint(opened, tmp_path), outputs=["y"]),
        )
    assert list(model.constants) == ["transitions"]
    assert_close(model.constants["transitions"], expected)


def test_a_model_with_no_constants_is_a_plain_one():
    with session() as opened:
        started_network(opened)
        assert type(import_tf_graph(freeze(opened, "y"))).__name__ == "Functional"


@pytest.mark.parametrize("graph", ["graph.pb", "bare.pb", "graph.meta"])
@pytest.mark.parametrize("weights", ["", "model-3", "model-3.index"])
def test_weights_that_are_kept_elsewhere(tmp_path, graph, weights):
    with session() as opened:
        expected = started_network(opened)
        (tmp_path / "bare.pb").write_bytes(opened.graph_def.SerializeToString())
        prefix = save_checkpoint(opened, tmp_path / "run")
        (tmp_path / "graph.pb").write_bytes(opened.graph_def.SerializeToString())
    shutil.move(f"{prefix}.meta", tmp_path / "graph.meta")
    with pytest.raises(GraphImportError, match="pass their path as `checkpoint`"):
        import_tf_graph(tmp_path / graph)
    model = checked(tmp_path / graph, checkpoint=tmp_path / "run" / weights)
    assert_close(model.predict_on_batch(X), expected)
