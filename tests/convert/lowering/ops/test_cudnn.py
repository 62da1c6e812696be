"""cuDNN's ops have no CPU kernel, so the right values come from its equations in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import keras_seqlayers as ksl
from keras_seqlayers.convert.inspection import inspect_model
from keras_seqlayers.convert.lowering.ops import cudnn
from tests.convert.files.helpers import save_cudnn_checkpoint
from tests.convert.oracle import (
    Written,
    assert_all_weights_train,
    assert_equal,
    kinds,
    normal,
    variable,
)

pytestmark = pytest.mark.one_backend

X, LENGTHS, UNITS = normal(5, 3, 2), np.int32([5, 1, 3]), 4


def canonical(layers, directions):
    """For each LSTM, its eight matrices and its eight biases."""
    widths = [2] * directions + [UNITS * directions] * directions * (layers - 1)
    return [
        (
            [normal(UNITS, n, seed=8 * i + k) for k, n in enumerate([width] * 4 + [UNITS] * 4)],
            [normal(UNITS, seed=8 * i + k) for k in range(8)],
        )
        for i, width in enumerate(widths)
    ]


def by_the_equations(parameters, directions, x, h, c, lengths):
    h, c = h.copy(), c.copy()
    for first in range(0, len(parameters), directions):
        y = np.zeros((*x.shape[:2], directions, UNITS), "float32")
        for row, side in np.ndindex(len(lengths), directions):
            (w, b), at = parameters[first + side], (first + side, row)
            for t in range(lengths[row])[:: -1 if side else 1]:
                z = [w[k] @ x[t, row] + w[k + 4] @ h[at] + b[k] + b[k + 4] for k in range(4)]
                i, f, _, o = 1 / (1 + np.exp(-np.array(z)))
                c[at] = f * c[at] + i * np.tanh(z[2])
                y[t, row, side] = h[at] = o * np.tanh(c[at])
        x = y.reshape(*x.shape[:2], -1)
    return [x, h, c]


def converted(parameters, layers, **options):
    weights, biases = ([part for lstm in parameters for part in lstm[side]] for side in (0, 1))
    sizes = {"num_layers": layers, "num_units": UNITS, "input_size": 2}
    return tf.raw_ops.CudnnRNNCanonicalToParams(**sizes, weights=weights, biases=biases, **options)


def checked(graph, expected):
    model = graph.imported(batch_first=False)
    assert_equal(model.predict_on_batch(list(graph.arrays)), expected)
    names = {"inputs": [x.name for x in graph.inputs], "outputs": [y.name for y in graph.outputs]}
    ksl.verify_import(model, graph.graph.as_graph_def(), batch_first=False, **names)
    return model


@pytest.mark.parametrize(
    ("op", "layers", "directions"), [("CudnnRNN", 2, 1), ("CudnnRNNV2", 1, 2), ("CudnnRNNV3", 2, 2)]
)
def test_stack_with_states(op, layers, directions):
    parameters, direction = canonical(layers, directions), ["uni", "bi"][directions - 1]
    h, c = (normal(len(parameters), 3, UNITS, seed=seed) for seed in (1, 2))
    given = [LENGTHS] if op == "CudnnRNNV3" else []

    def function(x, h, c, *lengths):
        options = {"direction": f"{direction}directional"}
        options["params"] = converted(parameters, layers, **options)
        options |= {"sequence_lengths": lengths[0]} if lengths else {}
        return getattr(tf.raw_ops, op)(input=x, input_h=h, input_c=c, dropout=0.5, **options)[:3]

    graph = Written(function, X, h, c, *given, dynamic=[1, 0, 0, 0][: 3 + len(given)])
    lengths = LENGTHS if given else [5] * 3
    model = checked(graph, by_the_equations(parameters, directions, X, h, c, lengths))
    assert len(model.import_report.lstms) == len(parameters)
    assert kinds(model).count("Dropout") == layers - 1
    assert {"cudnn", "dropout"} <= {change.kind for change in model.import_report.changes}


def test_batch_major_lstm_whose_parameters_the_graph_joins_as_keras_does():
    ((matrices, biases),) = parameters = canonical(1, 1)
    h, c = (normal(1, 3, UNITS, seed=seed) for seed in (1, 2))

    def function(x, h, c, lengths):
        kernels = (np.concatenate(part).T for part in (matrices[:4], matrices[4:]))
        parts = [tf.transpose(gate) for kernel in kernels for gate in tf.split(kernel, 4, 1)]
        params = tf.concat([tf.reshape(part, [-1]) for part in (*parts, *biases)], 0)
        state = {"input_h": h, "input_c": c, "sequence_lengths": lengths}
        return tf.raw_ops.CudnnRNNV3(input=x, params=params, time_major=False, **state)[:3]

    arrays = [*(array.swapaxes(0, 1) for array in (X, h, c)), LENGTHS]
    expected = [y.swapaxes(0, 1) for y in by_the_equations(parameters, 1, X, h, c, LENGTHS)]
    model = checked(Written(function, *arrays, dynamic=[2, 1, 1, 1]), expected)
    assert_all_weights_train(model, *arrays)


@pytest.mark.parametrize("resource", [False, True])
def test_checkpoint_gives_its_canonical_tensors(tmp_path, resource):
    parameters, state = canonical(2, 1), np.zeros((2, 3, UNITS), "float32")
    save_cudnn_checkpoint(tmp_path, parameters, resource)
    model = ksl.import_tf_graph(tmp_path, batch_first=False)
    assert_equal(model(X), by_the_equations(parameters, 1, X, state, state, [5] * 3)[0])
    assert len(model.trainable_weights) == 6
    ksl.verify_import(model, tmp_path, batch_first=False)
    assert [lstm["units"] for lstm in inspect_model(str(tmp_path), {}).lstms] == [UNITS] * 2


def test_check_sees_a_wrong_translation(tmp_path, monkeypatch):
    save_cudnn_checkpoint(tmp_path, canonical(1, 1))
    monkeypatch.setitem(cudnn._OPTIONS, "gate_order", "icfo")
    with pytest.raises(ksl.GraphImportError, match="differs from TensorFlow"):
        ksl.verify_import(ksl.import_tf_graph(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("options", "count", "reason"),
    [
        ({"rnn_mode": "gru"}, 1, "rnn_mode is 'gru'"),
        ({"input_mode": "skip_input"}, 1, "input_mode is 'skip_input'"),
        ({"num_proj": 2}, 1, "projects its output"),
        ({"direction": "bidirectional"}, 2, "layout only cuDNN knows"),
        ({"time_major": False}, 3, "order of its initial states"),
    ],
)
def test_refusals(options, count, reason):
    def function(x, lengths):
        state = dict.fromkeys(["input_h", "input_c"], tf.ones([count, 3, UNITS]))
        params = variable("params", 128 * count)
        return tf.raw_ops.CudnnRNNV3(
            input=x, params=params, sequence_lengths=lengths, **state, **options
        )[0]

    with pytest.raises(ksl.GraphImportError, match=reason):
        Written(function, X, LENGTHS).imported()
