import ast
import re

import keras
import pytest
import tensorflow as tf

import keras_seqlayers as ksl
from keras_seqlayers.convert.graph.pure_ops import PURE_OPS
from keras_seqlayers.convert.graph.tracing import CANONICAL_OPS, CUDNN_OPS
from keras_seqlayers.convert.importer import supported_ops
from keras_seqlayers.convert.lowering.ops import OPS
from tests.convert.lowering.ops.cases import CASES, IMAGE, X
from tests.convert.oracle import Written, assert_equal, bare, compiled, normal, variable

# Those that the reader makes out of idioms, and one that computes nothing.
TESTED_IN_GRAPHS = {"Dropout", "BatchNormalization", "GreedyLabels", "NoOp"}
TESTED_IN_GRAPHS |= {*CUDNN_OPS, *CANONICAL_OPS}  # these have no CPU kernel
REMOVED_BY_THE_READER = {"CheckNumerics", "PlaceholderWithDefault"}


@pytest.mark.one_backend
def test_every_op_can_be_checked_against_tensorflow():
    assert supported_ops() - PURE_OPS <= TESTED_IN_GRAPHS | REMOVED_BY_THE_READER


@pytest.mark.one_backend
def test_every_op_has_a_case():
    assert OPS.keys() - TESTED_IN_GRAPHS == CASES.keys()


@pytest.mark.parametrize(
    ("name", "function", "arrays"),
    [pytest.param(name, *case, id=name) for name, cases in CASES.items() for case in cases],
)
def test_op_equals_tensorflow(name, function, arrays):
    def with_shapes(*inputs):
        # The zeros are built from the importer's idea of each shape.
        outputs = tf.nest.flatten(function(*inputs))
        return [*outputs, *(tf.fill(tf.raw_ops.Shape(input=y), 0) for y in outputs)]

    graph = Written(with_shapes, *arrays)
    assert name in {op.type for op in graph.graph.get_operations()}
    model = graph.imported(batch_first=False)
    if keras.backend.backend() == "tensorflow":
        actual = compiled(model)(arrays)
    else:  # two batches, wherever the importer holds that to be safe
        actual = model.predict(bare(arrays), batch_size=2, verbose=0)
    assert_equal(actual, graph.expected())


def test_an_empty_batch_gives_empty_results():
    def function(x):
        return tf.reduce_max(x, 1), tf.argmin(x, 2), tf.nn.softmax(x[:, ::-1] @ variable("w", 6, 2))

    graph = Written(function, X[:0])
    assert_equal(graph.imported()(X[:0]), graph.expected())


def test_squeeze_with_no_axes_drops_an_unknown_size_of_one():
    def function(x):
        scores = tf.nn.softmax(tf.squeeze(x[:, :1]) + variable("bias", 6))
        return scores, tf.squeeze(x[..., :1]) > 0, tf.reshape(tf.squeeze(x[:, :1]), [-1, 2, 3])

    graph = Written(function, X)
    graph.check([X[:1]], [X[:, :1]], [X[:1, :1]])
    assert_equal(graph.imported().predict(X, len(X) - 1, verbose=0), graph.expected())


def test_squeeze_with_no_axes_raises_where_later_ops_would_see_another_rank():
    graph = Written(lambda x: tf.reduce_sum(tf.squeeze(x), 0), X)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"Squeeze|Reshape"):
        compiled(graph.check())([X[:1]])


def refusal(graph_def, output):
    with pytest.raises(ksl.GraphImportError) as error:
        ksl.import_tf_graph(graph_def, outputs=[output.name])
    return str(error.value)


@pytest.mark.one_backend
def test_the_cut_after_an_unsupported_node_works_as_it_is_printed():
    def function(x, other):
        return tf.einsum("...i,ij->...j", tf.math.digamma(x * x + 1), tf.ones((4, 2))) + other

    graph = Written(function, normal(3, 5, 4), normal(3, 5, 2))
    source, outputs = graph.graph.as_graph_def(), [graph.outputs[0].name]
    inputs = ast.literal_eval(re.search(r"inputs=(\[.*?\])", refusal(source, graph.outputs[0]))[1])
    assert inputs == ["Digamma:0", "in1:0"]
    model = ksl.import_tf_graph(source, inputs=inputs, outputs=outputs)
    assert model.input_shape == [(None, None, 4), (None, None, 2)]
    ksl.verify_import(model, source, inputs=inputs, outputs=outputs)


@pytest.mark.one_backend
def test_all_unsupported_nodes_are_listed_at_once():
    def function(x):
        first = tf.math.lgamma(x, name="first")
        return tf.math.digamma(first + 1, name="second") + tf.sort(x) * tf.raw_ops.Erfinv(
            x=x, name="third"
        )

    graph = Written(function, X)
    message = refusal(graph.graph.as_graph_def(), graph.outputs[0])
    for node in ("'first' (Lgamma)", "'second' (Digamma)", "'third' (Erfinv)"):
        assert node in message


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("novel", b"x", "attribute 'novel'"),
        ("data_format", b"NCHW_VECT_C", "data_format"),
        ("padding", b"FULL", "padding"),
    ],
)
def test_unknown_attributes_and_values_are_refused(attribute, value, reason):
    graph = Written(lambda x: tf.nn.conv2d(x, variable("w", 2, 2, 4, 2), 1, "SAME"), IMAGE)
    graph_def = graph.graph.as_graph_def()
    graph_def.node[-1].attr[attribute].s = value
    assert reason in refusal(graph_def, graph.outputs[0])


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: tf.reshape(x, [tf.cast(x[0, 0, 0], tf.int32), -1]), "depends on the data"),
        (lambda x: x[:, : tf.argmax(x[0, 0], output_type=tf.int32)], "depends on the data"),
        (lambda x: tf.range(tf.argmax(x[0, 0])), "depends on the data"),
        (lambda x: tf.reduce_sum(x, tf.argmax(x[0, 0])), "not a constant"),
        (lambda x: tf.cast(x, tf.complex64), "complex64"),
        (lambda x: tf.cast(x, tf.int64) * 116049371 % 97, "64 bits"),
        (lambda x: tf.cast(x, tf.int64) + 2**40, "64 bits"),
        (lambda x: tf.nn.max_pool2d(x[..., None], [1, 1, 1, 1], [2, 1, 1, 1], "SAME"), "batch"),
    ],
)
def test_what_cannot_equal_tensorflow_is_refused(function, reason):
    graph = Written(function, X)
    assert reason in refusal(graph.graph.as_graph_def(), graph.outputs[0])


def test_channels_first_equals_channels_last():
    def function(x, layout):
        x = tf.transpose(x, [0, 3, 1, 2]) if layout == "NCHW" else x
        x = tf.nn.conv2d(x, variable("w", 2, 3, 4, 2), [2, 1], "SAME", layout)
        x = tf.nn.max_pool2d(x, [1, 2], [1, 2], "VALID", layout)
        return tf.transpose(x, [0, 2, 3, 1]) if layout == "NCHW" else x

    model = Written(lambda x: function(x, "NCHW"), IMAGE).imported()
    Written(lambda x: function(x, "NHWC"), IMAGE).check(model=model)
