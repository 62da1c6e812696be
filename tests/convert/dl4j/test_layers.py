"""Each layer equals Deeplearning4j's forward pass, also after it is saved and loaded."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

from keras_seqlayers.convert.dl4j.importer import import_zip
from tests.convert.dl4j import reference as dl

NWC = {"rnnDataFormat": "NWC"}
X = dl.weights(3, 2, 6) * 2
IDS = np.array([[0, 4, 2, 0], [1, 1, 3, 0], [4, 0, 0, 2]])


def padded(value=0.0, real=((0, 6), (0, 3), (2, 5))):
    x = np.full_like(X, value)
    for row, (start, end) in enumerate(real):
        x[row, :, start:end] = X[row, :, start:end]
    return x


def both(make, mode="CONCAT"):
    return dl.bidirectional(make(), make(), mode)


def small():
    return dl.lstm(2, 3)


def check(model, x, expected, tmp_path=None):
    assert_allclose(ops.convert_to_numpy(model(x)), expected, atol=1e-5, rtol=1e-5)
    if tmp_path:
        model.save(tmp_path / "model.keras")
        check(keras.saving.load_model(tmp_path / "model.keras", safe_mode=True), x, expected)


STACKS = {
    "lstm": [small(), dl.dropout(), dl.rnn_output(3, 4)],
    "graves": [dl.lstm(2, 3, "GravesLSTM", "SoftSign", "HardSigmoid")],
    "leaky": [dl.lstm(2, 3, activation="LReLU")],
    "graves_bidirectional": [dl.graves_bidirectional(2, 3)],
    "simple": [both(lambda: dl.simple_rnn(2, 3))],
    **{mode: [both(small, mode)] for mode in ("ADD", "MUL", "AVERAGE")},
    "last_outside": [dl.last_time_step(both(small)), dl.dense(6, 2, "Softmax", "OutputLayer")],
    "last_inside": [
        both(lambda: dl.last_time_step(small())),
        dl.activation("Softmax", "LossLayer"),
    ],
    "distributed": [
        dl.time_distributed(dl.dense(2, 3, has_bias=False), timeAxis=2),
        dl.time_distributed(dl.activation("Softmax")),
        dl.activation("Cube"),
        dl.activation("Softmax", "RnnLossLayer"),
    ],
    "preprocessors": [dl.to_rows(), dl.dense(2, 4), dl.to_steps(3), dl.lstm(4, 2)],
    "one_step": [dl.pooling("MAX"), dl.dense(2, 3), dl.to_steps(3), dl.rnn_output(3, 2)],
    "convolutions": [
        dl.convolution(2, 3, 2, "Same", dilation=3),
        dl.convolution(3, 4, 3, "Causal", dilation=2),
        dl.convolution(4, 3, 2, "Strict", padding=2),
        dl.convolution(3, 2, 4, "Truncate", stride=2, padding=1),
    ],
    "strides": [dl.convolution(2, 3, 3, "Same", 2), dl.convolution(3, 2, 3, "Causal", 2)],
    "kernel_orders": [
        dl.convolution(2, 2, 3, "Same", cnn2dDataFormat="NCHW", kernelOrder=order)
        for order in ("out,in,width", "width,in,out")
    ],
    **{kind: [dl.pooling(kind), dl.dense(2, 3)] for kind in ("AVG", "SUM", "PNORM")},
    "kept_axis": [dl.pooling("AVG", collapse=False), dl.rnn_output(2, 3)],
}


@pytest.mark.parametrize("name", STACKS)
def test_a_network_equals_the_reference(name, imported, tmp_path):
    model = imported(STACKS[name])
    check(model, dl.swapped(X), dl.swapped(dl.run_stack(STACKS[name], X)), tmp_path)
    assert model.import_report.inputs[0].permutation == (0, 2, 1)


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in dl.ACTIVATIONS), ("LReLU", {"alpha": 0.3}), ("ELU", {"alpha": 0.5})],
)
def test_activations(name, options, imported, tmp_path):
    layer, x = dl.dense(6, 5, name, options=options), X[:, 0] * 3
    check(imported([layer]), x, layer.run(x), tmp_path if options else None)


MASKED = {
    "ends_there": [dl.mask_zero(small()), dl.lstm(3, 2), dl.rnn_output(2, 2), dl.pooling("AVG")],
    "last_outside": [dl.last_time_step(dl.mask_zero(small()))],
    "last_inside": [dl.mask_zero(dl.last_time_step(both(small)))],
    "last_after": [dl.mask_zero(small()), dl.last_time_step(dl.lstm(3, 2))],
    "graves": [dl.mask_zero(dl.graves_bidirectional(2, 3))],
    "in_each_direction": [both(lambda: dl.mask_zero(dl.last_time_step(small())))],
    "simple": [dl.mask_zero(both(lambda: dl.simple_rnn(2, 3, rnnDataFormat="NCW")))],
}


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_reaches_only_the_wrapped_layer(name, imported, tmp_path):
    expected = dl.swapped(dl.run_stack(MASKED[name], padded()))
    check(imported(MASKED[name]), dl.swapped(padded()), expected, tmp_path)


@pytest.mark.parametrize(("inner", "gap"), [(small(), 2), (dl.simple_rnn(2, 3), 0)])
def test_a_row_with_a_gap_is_never_silently_different(inner, gap, imported):
    layer, x = dl.mask_zero(inner, -1.0), padded(-1.0, [(0, 6), (0, 4), (0, 0)])
    model = imported([layer])
    assert_allclose(model.predict_on_batch(dl.swapped(x)), dl.swapped(layer.run(x)), atol=1e-5)
    x[1, :, gap] = -1
    with pytest.raises(ValueError, match="Row 1 has a real step after a gap"):
        model(dl.swapped(x))
    if keras.backend.backend() == "jax":
        is_nan = np.isnan(model.predict_on_batch(dl.swapped(x)))
        assert is_nan[1].all()
        assert not is_nan[[0, 2]].any()


def test_channels_last_layers_are_not_transposed(imported):
    pieces = [
        dl.mask_zero(dl.lstm(2, 3, **NWC)),
        dl.convolution(3, 2, 2, "Same", **NWC),
        dl.time_distributed(dl.dense(2, 3), **NWC),
        both(lambda: dl.lstm(3, 2, **NWC)),
        dl.rnn_output(4, 2, **NWC),
    ]
    pieces, x = [dl.channels_last(piece) for piece in pieces], dl.swapped(padded())
    model = imported(pieces)
    check(model, x, dl.run_stack(pieces, x))
    report = model.import_report
    assert not any(end.transposed for end in report.inputs + report.outputs)


def test_embeddings(imported, tmp_path):
    pieces = [dl.embedding_sequence(5, 2), small()]
    check(imported(pieces), IDS, dl.swapped(dl.run_stack(pieces, IDS)), tmp_path)
    pieces = [dl.to_rows(), dl.embedding(5, 2), dl.to_steps(3), small()]
    expected = dl.swapped(dl.run_stack(pieces, IDS[:, None]))
    check(imported(pieces), IDS[:, :, None], expected, tmp_path)
    check(imported(pieces[1:2]), IDS[:, 1:2], pieces[1].run(IDS[:, 1:2]))


def test_an_output_of_rows_keeps_its_time_axis(imported):
    pieces = [small(), dl.to_rows(), dl.dense(3, 2, "Softmax", "OutputLayer")]
    model = imported(pieces)
    check(model, dl.swapped(X), dl.swapped(dl.as_steps(dl.run_stack(pieces, X), 3)))
    assert "a row for each step" in str(model.import_report)


@pytest.mark.parametrize("version", ["0.6", "0.8"])
def test_old_versions(version, path):
    pieces = [dl.lstm(2, 3, "GravesLSTM"), dl.graves_bidirectional(3, 2), dl.to_rows()]
    pieces += [dl.dense(2, 3, "HardTanH"), dl.to_steps(3), dl.rnn_output(3, 2)]
    config = dl.in_old_style(dl.stack_config(pieces))
    for conf in config["confs"] if version == "0.6" else ():
        [fields] = conf["layer"].values()
        [name] = fields.pop("activationFn")
        fields.pop("gateActivationFn", None)
        fields["activationFunction"] = name.lower()
    model = import_zip(dl.write(path, config, pieces, mode="JAVACPP", kind="DOUBLE"))
    check(model, dl.swapped(X), dl.swapped(dl.run_stack(pieces, X)))
    assert "were float64" in str(model.import_report)


def test_it_trains_and_frozen_layers_stay(imported):
    first = dl.frozen(dl.mask_zero(both(small)))
    loss = {"lossFn": {"@class": "LossMCXENT"}}
    model = imported(
        [first, dl.dropout(), dl.lstm(6, 2, "GravesLSTM"), dl.rnn_output(2, 3, **loss)]
    )
    left_out = [change.nodes for change in model.import_report.changes if change.kind == "training"]
    assert left_out == [("layer1",), ("layer3",)]
    before = model.get_weights()
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(dl.swapped(padded()), np.ones((3, 6), "int32"), verbose=0)
    after = model.get_weights()
    assert all(np.isfinite(weight).all() for weight in after)
    assert [not np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [
        *[False] * 6,
        *[True] * 6,
    ]


@pytest.mark.parametrize(
    "pieces", [MASKED["ends_there"], STACKS["graves_bidirectional"], STACKS["strides"]]
)
def test_each_row_of_a_list_gets_its_own_result(pieces, imported):
    rows = [padded()[1], X[0, :, :4]]
    outputs = imported(pieces).predict([row.T for row in rows], verbose=0)
    for row, output in zip(rows, outputs, strict=True):
        assert_allclose(output, dl.run_stack(pieces, row[None])[0].T, atol=1e-5)
