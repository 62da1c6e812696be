"""What is left out, what is refused, and files that no release at hand could write."""

import itertools
import json
import subprocess
import sys

import h5py
import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlayers as ksl
from keras_seqlayers import cli
from tests.convert.keras_h5.files import assert_predicts, editing, unpacked, write
from tests.helpers import normal

pytestmark = pytest.mark.one_backend

INPUT = {"batch_input_shape": [None, None, 3]}


@pytest.fixture
def stacked(tmp_path):
    return unpacked(tmp_path, "2.2.4", "stacked")


def refused(path, message, **options):
    with pytest.raises(ksl.GraphImportError, match=message):
        ksl.import_model(path, **options)


def test_what_only_affects_training_is_listed_or_kept(stacked, tmp_path):
    path, inputs, outputs = stacked
    with editing(path) as (file, layers):
        layers[1]["config"] |= {
            "kernel_constraint": {"class_name": "Clip", "module": "os", "config": {}},
            "bias_regularizer": {"class_name": "L1L2", "config": {"l1": 0, "l2": 0.5}},
        }
        file.attrs["training_config"] = json.dumps({"loss": "focal"})
    model = ksl.import_model(path.rename(tmp_path / "any.name"))
    assert_predicts(model, inputs, outputs)
    report, lstm = str(model.import_report), model.get_layer(model.import_report.lstms[0].name)
    assert all(words in report for words in ("constraint 'Clip'", "focal", "was not compared"))
    assert lstm.bias_regularizer.l2 == 0.5


class Scale(keras.Layer):
    def __init__(self, offset, **kwargs):
        super().__init__(**kwargs)
        self.offset = offset

    def build(self, shape):
        self.factor = self.add_weight(shape=shape[-1:])

    def call(self, x, mask=None):
        return ops.sum(x * self.factor * ops.cast(mask, x.dtype)[..., None], 1) + self.offset


def test_code_is_refused_by_name_and_can_be_stood_in_for(tmp_path):
    layers = [
        ("Lambda", INPUT | {"name": "shift", "function": ["not code", None, None]}),
        ("Masking", {"name": "masking", "mask_value": 1.0}),
        ("Scale", {"name": "scale", "offset": 5}),
        ("Activation", {"name": "last", "activation": "cube"}),
    ]
    path = write(tmp_path / "model.h5", layers, {"scale": [normal(3)]})
    given = {}
    for message, key, value in [
        (r"'shift' \(Lambda\) holds code.*custom_objects", "shift", lambda x: x + 1),
        (r"'scale' \(Scale\) is not known", "Scale", Scale),
        ("unknown activation 'cube'", "cube", lambda x: x**3),
    ]:
        refused(path, message, custom_objects=given)
        given[key] = value
    x = np.pad(normal(2, 2, 3), [(0, 0), (1, 0), (0, 0)])
    expected = ((x[:, 1:] + 1).sum(1) * normal(3) + 5) ** 3
    assert_predicts(ksl.import_model(path, custom_objects=given), x, [expected])


@pytest.mark.parametrize("stand_in", [lambda x: 2 * x, keras.layers.Rescaling(2.0)])
def test_a_lambda_ends_the_mask(stand_in, tmp_path):
    layers = [("Masking", INPUT | {"name": "masking"}), ("Lambda", {"name": "twice"})]
    path = write(tmp_path / "a.h5", [*layers, ("GlobalAveragePooling1D", {"name": "mean"})], {})
    x = np.pad(normal(2, 2, 3), [(0, 0), (1, 0), (0, 0)])
    assert_predicts(ksl.import_model(path, custom_objects={"twice": stand_in}), x, [2 * x.mean(1)])


def test_a_lambda_with_a_mask_function_needs_one_again(tmp_path):
    layers = [("Masking", INPUT | {"name": "masking"}), ("Lambda", {"name": "f", "mask": ["code"]})]
    path = write(tmp_path / "a.h5", [*layers, ("GlobalAveragePooling1D", {"name": "mean"})], {})
    refused(path, "has a `mask` function", custom_objects={"f": ops.abs})
    stand_in = keras.layers.Lambda(ops.abs, mask=lambda _, mask: mask)
    x, model = normal(2, 2, 3), ksl.import_model(path, custom_objects={"f": stand_in})
    assert_predicts(model, np.pad(x, [(0, 0), (1, 0), (0, 0)]), [abs(x).mean(1)])


def test_normalisation_uses_its_weights(tmp_path):
    layers = [("Normalization", INPUT | {"name": "norm", "axis": [-1], "mean": None})]
    x, weights = normal(2, 2, 3), {"norm": [normal(3), np.full(3, 4.0), np.int64(0)]}
    model = ksl.import_model(write(tmp_path / "a.h5", layers, weights, "2.15.0"))
    assert_predicts(model, x, [(x - normal(3)) / 2])


@pytest.mark.parametrize("kind", ["LayerNormalization", "Attention", "Custom>Activation"])
def test_a_namesake_of_a_stock_layer_is_not_taken_for_it(kind, tmp_path):
    path = write(tmp_path / "a.h5", [(kind, INPUT | {"name": "own"})], {}, "2.4.0")
    refused(path, "is not known")
    stand_in, x = {kind.removeprefix("Custom>"): ops.abs}, normal(2, 2, 3)
    assert_predicts(ksl.import_model(path, custom_objects=stand_in), x, [abs(x)])


def test_a_class_of_keras_as_a_stand_in_gets_the_old_hard_sigmoid(tmp_path):
    layers = [("Gate", INPUT | {"name": "gate", "activation": "hard_sigmoid"})]
    stand_in, x = {"Gate": keras.layers.Activation}, normal(2, 2, 3)
    model = ksl.import_model(write(tmp_path / "a.h5", layers, {}), custom_objects=stand_in)
    assert_predicts(model, x, [np.clip(0.2 * x + 0.5, 0, 1)])


def test_ops_between_layers_take_stand_ins_and_a_branch_for_a_loss_is_left_out(tmp_path):
    path, (ids, x), _ = unpacked(tmp_path, "2.22.0", "merged_masks")
    with editing(path) as (_, layers):
        product = next(layer for layer in layers if layer["class_name"] == "Multiply")
        (first, second), name = product["inbound_nodes"][0], product["name"]
        layers.append({"class_name": "AddLoss", "name": "extra", "config": {}})
        layers[-1]["inbound_nodes"] = [[first]]
    expected = ksl.import_model(path)
    assert "no output needs: extra" in str(expected.import_report)
    with editing(path) as (_, layers):
        product = next(layer for layer in layers if layer["name"] == name)
        product |= {"class_name": "TFOpLambda", "inbound_nodes": [[*first[:3], {"y": second[:3]}]]}
    refused(path, r"arguments \['y'\].*custom_objects")
    model = ksl.import_model(path, custom_objects={name: lambda pair: pair[0] * pair[1]})
    whole = [ids + (ids == 0), x + (x == 0)]
    assert_predicts(model, whole, [expected.predict(whole, verbose=0)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time_major": True}, "time_major=True"),
        ({"stateful": True, "batch_input_shape": [5, 6, 3]}, "lstm"),
        ({"peepholes": 1}, "peepholes=1"),
        ({"units": 10**6}, "declares more weights than the file holds"),
        ({"units": 2}, r"needs a kernel of shape \(3, 8\)"),
        ({"use_bias": False}, "has 2 weights, and the file has 3"),
    ],
)
def test_a_config_that_does_not_fit_names_its_layer(change, message, stacked):
    with editing(stacked[0]) as (_, layers):
        layers[1]["config"] |= change
    refused(stacked[0], message)


@pytest.mark.parametrize("release", ["1.2.2", "2.2.4"])
def test_weights_alone_take_their_json(release, tmp_path):
    whole, inputs, outputs = unpacked(tmp_path, release, "stacked")
    path, beside = tmp_path / "alone.hdf5", tmp_path / "alone.json"
    with h5py.File(whole) as source, h5py.File(path, "w") as target:
        target.attrs.update(source["model_weights"].attrs)
        for name in source["model_weights"]:
            source.copy(f"model_weights/{name}", target)
        config = json.loads(source.attrs["model_config"]) | {"keras_version": release}
    refused(path, "weights alone.*alone.json")
    # A model that is built again has other names.
    beside.write_text(json.dumps(config).replace("lstm_", "lstm_1"), "utf-8-sig")
    assert_predicts(ksl.import_model(path), inputs, outputs)
    elsewhere = beside.rename(tmp_path / "layers.json")
    assert_predicts(ksl.import_model(path, architecture=elsewhere), inputs, outputs)


@pytest.mark.parametrize("kind", ["link", "soft link", "storage", "virtual", "unwritten", "text"])
def test_a_weight_must_lie_in_the_file(kind, stacked, tmp_path):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["values"] = np.zeros((3, 12), "float32")
    with editing(stacked[0]) as (file, layers):
        group = file["model_weights"][layers[1]["config"]["name"]]
        name = group.attrs["weight_names"][0]
        del group[name]
        if kind.endswith("link"):
            file["outside"] = h5py.ExternalLink(other, "values")
            group[name] = (
                h5py.SoftLink("/outside") if "soft" in kind else h5py.ExternalLink(other, "values")
            )
        elif kind == "storage":
            group.create_dataset(name, (3, 12), "float32", external=[(other, 0, 144)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((3, 12), "float32")
            layout[:] = h5py.VirtualSource(other, "values", (3, 12))
            group.create_virtual_dataset(name, layout)
        elif kind == "text":
            group[name] = "text"
        else:
            group.create_dataset(name, (10**6, 10**6), "float32", chunks=(9, 9), compression="gzip")
    refused(stacked[0], "another file|does not hold the numbers")


def test_cut_and_foreign_files(stacked, tmp_path):
    path, content = stacked[0], stacked[0].read_bytes()
    for size in 6, 500, len(content) // 2, len(content) - 9:
        path.write_bytes(content[:size])
        refused(path, "truncated or damaged")
    h5py.File(path, "w").close()
    refused(path, "holds no model")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    for name in "new.keras", "new.h5":
        model.save(tmp_path / name)
        refused(tmp_path / name, "keras.saving.load_model")
    refused(tmp_path / "new.h5", "Leave out `outputs`", outputs=["y"])


def test_theano_convolved(tmp_path):
    options = {"name": "conv", "filters": 1, "kernel_size": [2], "strides": [1], "padding": "valid"}
    kernel, x = normal(2, 3, 1), normal(1, 5, 3)
    layers, weights = [("Conv1D", INPUT | options)], {"conv": [kernel, np.zeros(1)]}
    model = ksl.import_model(write(tmp_path / "a.h5", layers, weights, "2.0.8", "theano"))
    expected = sum(np.convolve(x[0, :, i], kernel[:, i, 0], "valid") for i in range(3))
    assert_predicts(model, x, [expected[None, :, None]])


def test_the_crf_of_keras_contrib(tmp_path):
    options = {"name": "crf", "units": 3, "learn_mode": "join", "test_mode": "viterbi"}
    options |= {"use_bias": True, "use_boundary": True, "activation": "linear"}
    arrays = [normal(*shape, seed=i) for i, shape in enumerate([(3, 3), (3, 3), (3,), (3,), (3,)])]
    kernel, chain, bias, left, right = arrays

    def lowest_energy(row, right):
        def energy(path):
            own = (row @ kernel + bias)[range(len(row)), path].sum()
            return own + chain[path[:-1], path[1:]].sum() + left[path[0]] + right[path[-1]]

        return list(min(itertools.product(range(3), repeat=len(row)), key=energy))

    x = normal(8, 4, 3)
    layers = [("Masking", INPUT | {"name": "masking"}), ("CRF", options)]
    model = ksl.import_model(write(tmp_path / "a.h5", layers, {"crf": arrays}))
    tags = [[0, *lowest_energy(row, 0 * right), 0] for row in x]
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)])
    assert_predicts(model, padded, [np.eye(3, dtype="float32")[tags]])
    tagger = ksl.Model(model.inputs[0], model.get_layer("crf").output)
    tagger.compile("sgd", ksl.losses.CRF())
    assert tagger.train_on_batch(padded, np.array(tags)) > 0
    padded[2, 2] = 0
    with pytest.raises(ValueError, match="Row 2 has a"):
        model(padded)

    path = write(tmp_path / "b.h5", [("CRF", INPUT | options)], {"crf": arrays})
    refused(path, "has no mask.*custom_objects")
    model = ksl.import_model(path, custom_objects={"CRF": ksl.CRF})
    assert_predicts(model, x, [np.eye(3, dtype="float32")[[lowest_energy(r, right) for r in x]]])


def test_the_command_inspects_converts_and_compares(stacked, tmp_path, capsys):
    path, x, (y,) = stacked
    data, target = tmp_path / "saved.npz", tmp_path / "out.keras"
    convert = ["convert", str(path), str(target), "--data", str(data)]
    for arrays, message in (
        ({}, "named 'time_distributed_1' or 'out0'"),
        ({"out0": y + 0.01}, "differs"),
    ):
        np.savez(data, in0=x, **arrays)
        assert cli.main(convert) == 1
        assert message in capsys.readouterr().err
    assert not target.exists()
    np.savez(data, in0=x, out0=y)
    assert cli.main(convert) == 0
    assert "Largest difference from the saved outputs" in capsys.readouterr().out
    loaded = keras.saving.load_model(target)
    assert max(ksl.verify_import(loaded, path, data=np.load(data)).values()) < 1e-5
    assert cli.main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["format"] == "Keras 2.2.4 on TensorFlow"


@pytest.mark.slow
def test_the_package_is_the_command_too(stacked):
    command = [sys.executable, "-m", "keras_seqlayers", "inspect", stacked[0]]
    assert "BlockLSTM, units=3" in subprocess.check_output(command, text=True)
