"""Each rewrite in `prepare/` is broken on purpose, and the check must fail.

The fault stays in place while the check runs, so a check that shared the pass would miss it.
"""

import ast
import inspect

import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import GraphImportError, import_tf_graph, verify_import
from keras_seqlayers.convert.graph.nodes import Ref
from keras_seqlayers.convert.prepare import pipeline
from tests.convert.files.helpers import (
    TF1,
    features,
    network,
    nodes,
    normal,
    save_checkpoint,
    save_cudnn_checkpoint,
    session,
    v1,
    variable,
)

pytestmark = pytest.mark.one_backend

# These look at the graph, or mark what trains, and change no value.
NO_REWRITES = {
    *("batch_norm.find_momenta", "effects.find_effects", "outputs.guess_outputs"),
    *("variables.frozen_scalars", "variables.mark_frozen_variables", "boundary.as_shape"),
    *("boundary.find_tensors", "boundary.has_default"),
    *(
        "boundary.list_cuts",
        "cudnn.list_stacks",
        "unused_constants.find_unused",
        "ranks.find_scalars",
    ),
    *("settings.inference_values", "unportable.refuse_unportable"),
}
BREAKS = {}


def breaks(name, model):
    """Registers what to do to the graph after the named pass, and a model that needs the pass."""
    return lambda fault: BREAKS.setdefault(name, (model, fault))[1]


def written(build, v2=False, **options):
    def model(folder):
        with session(v2) as opened:
            tf.identity(build(features()), "y")
            saved = variable("unused", 1)
            opened.run(v1.global_variables_initializer())
            v1.train.Saver(v1.global_variables() or [saved]).save(opened, str(folder / "model"))
        return folder, {"outputs": ["y"], **options}

    return model


def stored(name, **options):
    return lambda _: (TF1 / name, options)


def flag():
    return v1.placeholder_with_default(True, [], "flag")


def scale(node, factor):
    node.attrs["value"] = node.attrs["value"] * factor


@breaks("functions.inline_calls", written(lambda x: tf.function(lambda a, b: a - b)(x, x * x)))
def swap_the_arguments(graph):
    for node in nodes(graph, "Sub"):
        node.inputs.sort(reverse=True)


@breaks(
    "functions.lower_flag_conds", written(lambda x: tf.cond(flag(), lambda: x, lambda: -x), True)
)
def swap_the_branches(graph):
    for node in graph.nodes.values():
        is_gated = [graph.nodes[ref.node].op == "Switch" for ref in node.inputs]
        pairs = zip(node.inputs, is_gated, strict=True)
        node.inputs = [Ref(ref.node, 1 - ref.port) if gated else ref for ref, gated in pairs]


def quantised(x):
    return x * tf.quantization.dequantize(
        tf.constant(np.array([3, 200]), tf.quint8), -1.0, 2.0, name="w"
    )


@breaks("quantised.dequantise_weights", written(quantised))
@breaks("variables.freeze_unwritten", written(lambda x: x * variable("w", 2, resource=True)))
@breaks(
    "boundary.set_constants",
    written(lambda x: x * v1.placeholder(tf.float32, [], "w"), constants={"w": 2}),
)
@breaks("boundary.cut_at_feeds", written(lambda x: x * v1.placeholder_with_default(2.0, [], "w")))
def misread_a_value(graph):
    scale(graph.nodes["w"], 1.01)


def halves(x):
    return tf.subtract(*tf.split(x, 2, axis=2, name="halves"))


@breaks("boundary.cut", written(halves, inputs=["halves:0", "halves:1"]))
def swap_the_cuts(graph):
    nodes(graph, "Sub")[0].inputs.reverse()


@breaks("controls.drop_checks", written(lambda x: v1.Print(x * 2, [x], name="checked")))
def hand_on_the_wrong_tensor(graph):
    graph.nodes["checked"].inputs = [Ref("x")]


def constant_branches(x):
    return x * tf.cond(tf.shape(x)[1] > 100, lambda: 2.0, lambda: 3.0)


@breaks("controls.drop_controls", written(constant_branches))
def misplace_the_constants(graph):
    first, second = (node for node in nodes(graph, "Const") if node.controls)
    first.controls, second.controls = second.controls, first.controls


@breaks("dropout.mark_dropout", written(lambda x: tf.nn.dropout(x * 3, 0.25)))
def drop_out_the_wrong_tensor(graph):
    nodes(graph, "Dropout")[0].inputs = [Ref("x")]


@breaks("conds.resolve_conds", written(lambda x: tf.cond(flag(), lambda: x * 2, lambda: x * 1)))
def keep_the_other_side(graph):
    graph.nodes["cond/Merge"].inputs = [Ref("x")]


@breaks("statistics.use_moving_statistics", stored("always_training", outputs=["net/y"]))
def swap_the_statistics(graph):
    norm = graph.nodes["net/fused/FusedBatchNormV3"]
    norm.inputs[3:] = norm.inputs[:2:-1]


@breaks("batch_norm.mark_batch_norms", stored("training", constants={"is_training": False}))
def mistake_epsilon(graph):
    nodes(graph, "BatchNormalization")[-1].attrs["epsilon"] *= 10


def streaming(x):
    state = [variable(name, 3, 3, trainable=False) for name in ("c", "hh")]
    y, *last = network(x, [tf.convert_to_tensor(part) for part in state])
    with tf.control_dependencies([v.assign(new) for v, new in zip(state, last, strict=True)]):
        return tf.identity(y)


@breaks("variables.expose_state", written(streaming))
def swap_the_new_states(graph):
    graph.outputs[1:] = graph.outputs[:0:-1]


@breaks("partitions.join_partitions", stored("partitioned_v1"))
def join_in_the_wrong_order(graph):
    graph.nodes["mod"].attrs["value"] = graph.nodes["mod"].attrs["value"][::-1].copy()


def cudnn_checkpoint(folder):
    parts = [[normal(*shape, seed=k) for k in range(8)] for shape in [(2, 2), (2,)]]
    save_cudnn_checkpoint(folder, [parts])
    return folder, {"outputs": ["y"]}


@breaks("cudnn.restore_canonical", cudnn_checkpoint)
def swap_two_gates(graph):
    (convert,) = nodes(graph, "CudnnRNNCanonicalToParams")
    convert.inputs[3:5] = convert.inputs[4:2:-1]


def decoded(x):
    lengths = tf.fill(tf.shape(x)[:1], tf.shape(x)[1])
    return tf.sparse.to_dense(
        tf.nn.ctc_greedy_decoder(tf.transpose(x, [1, 0, 2]), lengths)[0][0], -1
    )


@breaks("decoders.mark_greedy_decoders", written(decoded))
def mistake_the_blank(graph):
    nodes(graph, "GreedyLabels")[0].attrs["blank_index"] = 0


def shapeless(_):
    return tf.transpose(v1.placeholder(tf.float32, name="z"), [1, 0])


@breaks("ranks.infer_ranks", written(shapeless))
def fit_the_graph_to_a_wrong_rank(graph):
    graph.nodes["z"].attrs["shape"] = (None,) * 3
    graph.nodes["transpose/perm"].attrs["value"] = np.int32([1, 0, 2])


def test_every_pass_is_broken_here():
    calls = (
        n.func for n in ast.walk(ast.parse(inspect.getsource(pipeline))) if type(n) is ast.Call
    )
    names = {ast.unparse(call) for call in calls}
    modules = {name for name, value in vars(pipeline).items() if inspect.ismodule(value)}
    passes = {name for name in names if name.partition(".")[0] in modules - {"refusals"}}
    assert passes - NO_REWRITES == {*BREAKS, "effects.list_left_out"}


def check(source, options):
    model = import_tf_graph(source, **options)
    verify_import(model, source, **options)
    return model


@pytest.mark.parametrize("name", BREAKS)
def test_check_fails(monkeypatch, tmp_path, name):
    model, fault = BREAKS[name]
    source, options = model(tmp_path)
    check(source, options)
    module, function = name.split(".")
    rewrite = getattr(getattr(pipeline, module), function)

    def broken(graph, *arguments):
        result = rewrite(graph, *arguments)
        # Some passes run again, or on a function's body, and a swap must not be undone.
        if not graph.path and not hasattr(graph, "is_broken"):
            graph.is_broken = True
            fault(graph)
        return result

    monkeypatch.setattr(getattr(pipeline, module), function, broken)
    broken_model = import_tf_graph(source, **options)
    with pytest.raises(GraphImportError, match=r"differs from TensorFlow|TensorFlow itself fails"):
        verify_import(broken_model, source, **options)


@pytest.mark.parametrize("resource", [False, True])
def test_update_that_runs_at_inference_must_be_listed(monkeypatch, tmp_path, resource):
    """The update lies outside the cond, so TensorFlow runs it whichever branch is taken."""
    with session() as opened:
        x, mean = features(), variable("mean", 2, trainable=False, resource=resource)
        update = mean.assign(mean * 0.9 + tf.reduce_mean(x, [0, 1]) * 0.1)
        never = variable("never", 2, trainable=False, resource=True)

        def training():
            with tf.control_dependencies([update, never.assign_add([1.0, 1.0])]):
                return x - tf.reduce_mean(x, [0, 1])

        is_training = v1.placeholder_with_default(False, [])
        tf.identity(tf.cond(is_training, training, lambda: x - mean), "y")
        opened.run(v1.global_variables_initializer())
        source, before = save_checkpoint(opened, tmp_path), opened.run(mean)
        opened.run("y:0", {x: np.ones((1, 1, 2))})
        assert not np.array_equal(opened.run(mean), before)
    changes = check(source, {"outputs": ["y"]}).import_report.changes
    assert [(change.kind, change.nodes) for change in changes] == [("update", ("mean",))]
    monkeypatch.setattr(pipeline.effects, "list_left_out", lambda *_: None)
    with pytest.raises(GraphImportError, match="an update that the model leaves out and does not"):
        check(source, {"outputs": ["y"]})
