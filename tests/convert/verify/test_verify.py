"""The check against TensorFlow passes right models, fails wrong ones, and says where."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from keras_seqlayers import GraphImportError, import_tf_graph, verify_import
from keras_seqlayers.convert import importer
from keras_seqlayers.convert.graph.op_defs import op_def
from keras_seqlayers.convert.graph.pure_ops import PURE_OPS, READ_OPS
from keras_seqlayers.convert.graph.tracing import CANONICAL_OPS, CHECKS, CUDNN_OPS
from keras_seqlayers.convert.importer import supported_ops
from keras_seqlayers.convert.prepare.load import load_graph
from keras_seqlayers.convert.verify import comparison, diagnosis, prediction, samples
from keras_seqlayers.convert.verify.closeness import difference
from tests.convert.files.helpers import (
    ADDER,
    TF1,
    X,
    block_lstm,
    features,
    normal,
    save_checkpoint,
    session,
    v1,
    variable,
)

one_backend = pytest.mark.one_backend


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (ADDER, {}),
        (TF1 / "training", {"constants": {"is_training": False}}),
        (TF1 / "wrapped_cell", {"constants": {"keep": 0.5}}),
    ],
    ids=["frozen", "checkpoint", "loop"],
)
def test_imports_match(source, options):
    model = import_tf_graph(source, **options)
    errors = verify_import(model, source, **options)
    assert list(errors) == [tensor.name for tensor in model.import_report.outputs]
    assert max(errors.values()) < 1e-4


def test_reloaded_model_passes_until_a_weight_changes(tmp_path):
    import_tf_graph(ADDER).save(tmp_path / "adder.keras")
    model = keras.saving.load_model(tmp_path / "adder.keras")
    verify_import(model, ADDER)
    model.weights[0].assign(model.weights[0] * 1.01)
    with pytest.raises(GraphImportError, match=r"model\.pb: The model differs.*has changed"):
        verify_import(model, ADDER)


@one_backend
@pytest.mark.parametrize("position", [0, 3, 7])
def test_first_node_that_differs_is_named(monkeypatch, position):
    with session() as opened:
        x = side = features()
        for index in range(8):
            x = x + tf.sigmoid(x, f"step_{index}") - tf.tanh(side)  # a fault stays in the sum
        tf.identity(x, "y")
        graph_def = opened.graph_def
    convert = diagnosis.convert_graph

    def faulty(graph, **options):
        graph = graph.copy()
        graph.nodes[f"step_{position}"].op = "Tanh"
        return convert(graph, **options)

    monkeypatch.setattr(diagnosis, "convert_graph", faulty)
    with pytest.raises(
        GraphImportError, match=f"fault of.*first node that differs is 'step_{position}:0'"
    ):
        verify_import(faulty(load_graph(graph_def))[0], graph_def)


@one_backend
@pytest.mark.parametrize(
    ("found", "wanted", "is_close"),
    [
        ([1.00005, 100.005], [1.0, 100.0], True),
        ([1.001], [1.0], False),
        ([2e-5, 1e-5], [1e-5, 2e-5], False),
        ([-1e9, 0.51], [-1e9, 0.5], False),
        ([-np.inf, 1.0], [-np.inf, 1.0], True),
        ([0.0, 1.0], [-np.inf, 1.0], False),
        ([np.nan], [1.0], False),
        ([100_001], [100_000], False),
        ([[1.0], [1.0]], [1.0, 1.0], False),
    ],
)
def test_what_counts_as_close(found, wanted, is_close):
    assert difference(np.array(found), np.array(wanted), 1e-4)[1] == is_close


@one_backend
@pytest.mark.parametrize("batch_first", [True, False])
def test_time_major_gates_past_the_last_step(batch_first):
    with session() as opened:
        x, state = features(), v1.placeholder(tf.float32, [None, 3], "state")
        steps, peephole = (
            tf.shape(x, tf.int64)[0] - 2,
            dict.fromkeys(["wci", "wcf", "wco"], normal(3)),
        )
        tf.raw_ops.BlockLSTM(
            seq_len_max=steps,
            x=x,
            cs_prev=state,
            h_prev=state,
            w=normal(5, 12),
            b=normal(12),
            **peephole,
        )
        graph_def = opened.graph_def
    options = {"outputs": [f"BlockLSTM:{port}" for port in range(7)], "batch_first": batch_first}
    assert len(verify_import(import_tf_graph(graph_def, **options), graph_def, **options)) == 7


@one_backend
def test_generated_ids_and_lengths_are_valid_and_varied():
    ids, lengths = next(samples.guess_inputs(load_graph(ADDER), (6, 12), [False, False]))
    assert (ids.shape, ids.min(), lengths.max()) == ((6, 12), 0, 12)
    assert 80 < ids.max() < 100
    assert 0 < lengths.min() < 12


@one_backend
def test_lengths_follow_a_convolution_and_a_logarithm_gets_positive_values():
    with session() as opened:
        x, lengths = tf.math.log(features()), v1.placeholder(tf.int32, [None], "lengths")
        x = tf.nn.conv1d(x, normal(4, 2, 2), 1, "VALID")
        tf.reverse_sequence(x, lengths, 1, 0, "y")
        graph_def = opened.graph_def
    assert verify_import(import_tf_graph(graph_def), graph_def)["y:0"] < 1e-4


@one_backend
def test_generated_batch_has_the_size_that_the_state_was_given():
    with session() as opened:
        zeros = tf.zeros([v1.placeholder(tf.int32, [], "batch_size"), 3])
        tf.identity(block_lstm(features(), normal(5, 12), normal(12), [zeros, zeros])[0], "y")
        graph_def = opened.graph_def
    options = {"constants": {"batch_size": 20}}
    assert verify_import(import_tf_graph(graph_def, **options), graph_def, **options)["y:0"] < 1e-5


@one_backend
def test_given_data():
    model, ids = import_tf_graph(ADDER), np.array([[99, 1, 45]])
    by_name = verify_import(model, ADDER, data={"lengths:0": [3], "columns": ids})
    assert by_name == verify_import(model, ADDER, data=[ids, [3]])
    for data, message in [
        ({"columns": ids}, "an array for each"),
        ([X, [3]], r"takes int32 of shape \(None, None\)"),
        ([ids + 1, [3]], r"fails on the given data.*not in \[0, 100\)"),
    ]:
        with pytest.raises(GraphImportError, match=message):
            verify_import(model, ADDER, data=data)
    with pytest.raises(GraphImportError, match="arguments that it was imported with"):
        verify_import(model, ADDER, outputs=["new_c"])


@one_backend
def test_every_op_that_imports_can_be_checked_and_none_has_effects():
    replaced = {*CHECKS, *CUDNN_OPS, *CANONICAL_OPS}
    assert {op for op in supported_ops() if op_def(op)} - replaced <= PURE_OPS
    # These hold state only for the length of one run; bodies are vetted op by op.
    stateful = {op for op in PURE_OPS if op_def(op).is_stateful}
    assert {op for op in stateful if not op.startswith("TensorArray")} == {"If", "While"}
    assert all(not arg.is_ref for op in READ_OPS for arg in op_def(op).input_arg)


@one_backend
@pytest.mark.parametrize("takes_ids", [False, True])
def test_model_that_tensorflow_cannot_reproduce_is_not_called_a_fault(takes_ids):
    with session() as opened:
        ids = v1.placeholder(tf.int32, [None, None], "ids")
        x = tf.gather(normal(9, 2), ids) if takes_ids else features()
        for _ in range(40):
            x = 3.9 * tf.sin(x @ normal(2, 2) * 2)
        tf.identity(x, "y")
        graph_def = opened.graph_def
    cause = "weights" if takes_ids else "inputs"
    with pytest.raises(GraphImportError, match=f"no sign of a fault.*last bit of the {cause}"):
        verify_import(import_tf_graph(graph_def, outputs=["y"]), graph_def, outputs=["y"])


@one_backend
def test_rounding_of_a_large_bias_is_not_called_a_fault(monkeypatch):
    def rounded_otherwise(*arguments):  # by half a last bit of 30.1, times 1000
        return [y + 1e-3 for y in prediction.predict(*arguments)]

    for module in comparison, diagnosis:
        monkeypatch.setattr(module, "predict", rounded_otherwise)
    with session() as opened:
        tf.identity((features() * 1e-3 + [30.1, 30.2] - [30.1, 30.2]) * 1000, "y")
        graph_def = opened.graph_def
    with pytest.raises(GraphImportError, match=r"no sign of a fault.*last bit of the weights"):
        verify_import(import_tf_graph(graph_def, outputs=["y"]), graph_def, outputs=["y"])


@one_backend
def test_output_that_waits_for_a_cond_with_no_value(tmp_path):
    with session() as opened:
        x, flag = features(), v1.placeholder_with_default(True, [])
        seen = variable("seen", 2, trainable=False)
        update = tf.cond(flag, lambda: tf.group(seen.assign(x[0, 0])), tf.no_op)
        with tf.control_dependencies([update]):
            tf.identity(tf.cond(flag, lambda: x * 2, lambda: x), "y")
        opened.run(seen.initializer)
        source = save_checkpoint(opened, tmp_path)
    model = import_tf_graph(source, outputs=["y"])
    assert verify_import(model, source, outputs=["y"]) == {"y:0": 0}


@one_backend
def test_model_that_lets_predict_part_rows_that_belong_together_fails(monkeypatch):
    with session() as opened:
        x = features()
        tf.subtract(x, tf.reduce_mean(x, 0), "y")
        graph_def = opened.graph_def
    verify_import(import_tf_graph(graph_def), graph_def)
    find_rows = importer.find_rows
    monkeypatch.setattr(
        importer, "find_rows", lambda *ends: dataclasses.replace(find_rows(*ends), independent=True)
    )
    with pytest.raises(GraphImportError, match="differs from TensorFlow"):
        verify_import(import_tf_graph(graph_def), graph_def)


def multiplies_in_tf32():
    if keras.backend.backend() == "jax":
        import jax

        return jax.config.jax_default_matmul_precision != "highest"
    if keras.backend.backend() == "torch":
        import torch

        return torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32
    return tf.config.experimental.tensor_float_32_execution_enabled()


def test_tf32_is_off_just_while_the_model_is_checked(monkeypatch):
    model, seen = import_tf_graph(ADDER), []
    predict = keras.Model.predict

    def spy(*args, **kwargs):
        seen.append(multiplies_in_tf32())
        return predict(*args, **kwargs)

    monkeypatch.setattr(keras.Model, "predict", spy)
    verify_import(model, ADDER, data=[[[1, 2]], [2]])
    assert (seen, multiplies_in_tf32()) == ([False], True)


@one_backend
def test_lookups_in_a_function_that_tensorflow_2_froze_are_checked():
    table = tf.Variable(normal(9, 2))

    @tf.function
    def look_up(ids):
        return tf.gather(table, ids) + tf.gather_nd(table, ids[:, None])

    @tf.function(input_signature=[tf.TensorSpec([None, None, 2])])
    def run(x):
        h = tf.zeros_like(x[:, 0])
        for step in tf.range(tf.shape(x)[1]):
            h = tf.tanh(h + look_up(tf.argmax(x[:, step], 1)))
        return h

    frozen = convert_variables_to_constants_v2(
        run.get_concrete_function(), lower_control_flow=False
    )
    source, outputs = frozen.graph.as_graph_def(), [frozen.outputs[0].name]
    model = import_tf_graph(source, outputs=outputs)
    np.testing.assert_allclose(model.predict_on_batch(X), run(X), atol=1e-5)
    verify_import(model, source, outputs=outputs)
