"""Each kind of file gives the graph that TensorFlow would run."""

import json
import os
import shlex
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

from keras_seqlayers import GraphImportError, cli, import_tf_graph
from keras_seqlayers.convert.prepare.load import load_graph
from tests.convert.files.helpers import (
    TF1,
    Nested,
    X,
    assert_close,
    block_lstm,
    ends,
    features,
    frozen_network,
    memmapped,
    network,
    nodes,
    predict,
    save_checkpoint,
    session,
    started_network,
    tf1_case,
    trainable,
    v1,
    variable,
)

pytestmark = pytest.mark.one_backend


FROZEN_FORMS = {
    "binary.pb": lambda graph: graph.SerializeToString(),
    "text.pbtxt": lambda graph: str(graph).encode(),
    "really_text.pb": lambda graph: f"# a comment\n\n{graph}".encode(),
    "really_binary.pbtxt": lambda graph: graph.SerializeToString(),
    "notepad.pbtxt": lambda graph: str(graph).replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.pbtxt": lambda graph: str(graph).replace("\n", "\r\n").encode("utf-16"),
    "ansi.pbtxt": lambda graph: f"# modèle\r\n{graph}".encode("cp1252"),
    "mapped.pbmm": lambda graph: memmapped(graph, with_lengths=True),
    "old_mapped.pbmm": lambda graph: memmapped(graph, with_lengths=False),
}


@pytest.mark.parametrize("name", FROZEN_FORMS)
def test_frozen_graph(tmp_path, name):
    graph_def, expected = frozen_network()
    (tmp_path / name).write_bytes(FROZEN_FORMS[name](graph_def))
    graph = load_graph(tmp_path / name)
    assert ends(graph) == [["x:0"], ["y:0"]]
    assert trainable(graph) == {"lstm/kernel": True, "lstm/bias": True}
    assert_close(predict(graph, X), expected)


def test_graph_def_is_left_unchanged():
    graph_def, _ = frozen_network()
    before = graph_def.SerializeToString(deterministic=True)
    load_graph(graph_def)
    assert graph_def.SerializeToString(deterministic=True) == before


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("listed", [[], [1], [0, 1], [1, 0, 1, 1]])
def test_constants_that_store_fewer_values_than_their_shape(dtype, listed):
    with session() as opened:
        constant = v1.constant(np.array(listed or [0], dtype).tolist(), dtype, [2, 2], "c")
        tf.identity_n([constant, features()], "both")
        graph_def, expected = opened.graph_def, opened.run(constant)
    if not listed:
        graph_def.node[0].attr["value"].tensor.CopyFrom(tf.make_tensor_proto([], dtype))
        graph_def.node[0].attr["value"].tensor.tensor_shape.CopyFrom(constant.shape.as_proto())
    value = load_graph(graph_def, outputs=["both:0", "both:1"]).nodes["c"].attrs["value"]
    np.testing.assert_array_equal(value, expected, strict=True)


@pytest.mark.parametrize(
    "given",
    ["", "checkpoint", "model-3", "model-3.meta", "model-3.index", "model-3.data-00000-of-00001"],
)
def test_every_way_to_name_a_checkpoint(tmp_path, given):
    with session() as opened:
        expected = started_network(opened)
        save_checkpoint(opened, tmp_path)
    assert_close(predict(load_graph(tmp_path / given), X), expected)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("parts", [None, 2])
def test_kinds_of_checkpoint_and_variable(tmp_path, version, resource, parts):
    with session() as opened:
        partitioner = parts and v1.fixed_size_partitioner(parts)
        expected = started_network(opened, resource=resource, partitioner=partitioner)
        prefix = save_checkpoint(opened, tmp_path, write_version=version)
    graph = load_graph(prefix)
    assert trainable(graph) == {"lstm/kernel": True, "lstm/bias": True}
    assert_close(predict(graph, X), expected)


def test_partitioned_embeddings_become_one_table_each():
    graph = load_graph(TF1 / "partitioned_v1")
    arrays, expected = tf1_case("partitioned_v1")
    assert trainable(graph) == {"mod": True, "div": True}
    assert [graph.producer(node.inputs[1]).name for node in nodes(graph, "GatherV2")] == ["ids"] * 2
    assert_close(predict(graph, *arrays), expected)


@pytest.mark.parametrize(
    "recorded", ["/home/someone/run/model-3", r"C:\\Users\\someone\\run\\model-3", "../run/model-3"]
)
def test_moved_folder_uses_its_own_latest_checkpoint(tmp_path, recorded):
    with session() as opened:
        expected = started_network(opened)
        save_checkpoint(opened, tmp_path / "run")
        opened.run([v.assign(v * 0) for v in v1.global_variables()])
        save_checkpoint(opened, tmp_path / "run", step=4)
    moved = shutil.move(tmp_path / "run", tmp_path / "copy [1]")
    (moved / "checkpoint").write_text(f'model_checkpoint_path: "{recorded}"\r\n', "utf-8-sig")
    assert_close(predict(load_graph(moved), X), expected)


@pytest.fixture(scope="module")
def two_checkpoints(tmp_path_factory):
    """A folder with `model-3` and `best/model-3`, and what TensorFlow computes with each."""
    folder, expected = tmp_path_factory.mktemp("two"), {}
    with session() as opened:
        started_network(opened)
        saver = v1.train.Saver(max_to_keep=None)
        for name in ("model-3", "best/model-3"):
            opened.run([v.assign(v * 2) for v in v1.global_variables()])
            saver.save(opened, str(folder / name), write_state=False)
            expected[name] = opened.run("y:0", {"x:0": X})
    return folder, expected


def copy_with_state(original, folder, recorded):
    shutil.copytree(original, folder)
    state = CheckpointState(model_checkpoint_path=recorded.format(folder))
    (folder / "checkpoint").write_text(str(state))
    return folder


@pytest.mark.parametrize(
    ("name", "recorded", "meant"),
    [
        ("run", "best/model-3", "best/model-3"),
        ("run", r".\best\model-3", "best/model-3"),
        ("run", "{}/best/model-3", "best/model-3"),
        ("run", "/home/someone/run/best/model-3", "best/model-3"),
        ("run", r"C:\runs\run\best\model-3", "best/model-3"),
        ("run", "runs/run/best/model-3", "best/model-3"),
        ("renamed", "runs/run/model-3", "model-3"),
        ("renamed", "/run/model-3", "model-3"),
        ("best", "{}/model-3", "model-3"),
        ("best", "/run/best/model-3", "model-3"),
    ],
)
def test_the_checkpoint_that_is_named_is_loaded(two_checkpoints, tmp_path, name, recorded, meant):
    original, expected = two_checkpoints
    folder = copy_with_state(original, tmp_path / name, recorded)
    assert_close(predict(load_graph(folder), X), expected[meant])


def test_a_name_that_fits_two_checkpoints_is_refused(two_checkpoints, tmp_path):
    original, expected = two_checkpoints
    folder = copy_with_state(original, tmp_path / "renamed", "/run/best/model-3")
    with pytest.raises(GraphImportError, match="may be 'model-3' or 'best/model-3'"):
        load_graph(folder)
    for name, y in expected.items():
        assert_close(predict(load_graph(folder / name), X), y)


@pytest.mark.parametrize("recorded", [r"best\model-3", r"D:\Users\2019\run\best\model-3"])
def test_a_windows_path_that_was_pasted_by_hand(two_checkpoints, tmp_path, recorded):
    original, expected = two_checkpoints
    folder = shutil.copytree(original, tmp_path / "run")
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{recorded}"\r\n')
    assert_close(predict(load_graph(folder), X), expected["best/model-3"])


def test_a_listed_checkpoint_does_not_stand_in_for_a_missing_folder(two_checkpoints, tmp_path):
    folder = shutil.copytree(two_checkpoints[0], tmp_path / "run")
    shutil.rmtree(folder / "best")
    listed = {"all_model_checkpoint_paths": ["model-3"]}
    state = CheckpointState(model_checkpoint_path="best/model-3", **listed)
    (folder / "checkpoint").write_text(str(state))
    with pytest.raises(GraphImportError, match="no checkpoint 'best/model-3'"):
        load_graph(folder)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_checkpoint_that_was_saved_under_no_name(tmp_path, monkeypatch, is_absolute):
    monkeypatch.chdir(tmp_path)
    with session() as opened:
        expected = started_network(opened)
        v1.train.Saver().save(opened, f"{tmp_path}/run/" if is_absolute else "run/")
    assert_close(predict(load_graph("run"), X), expected)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    for given in "", ".meta", ".index":
        assert_close(predict(load_graph(moved / given), X), expected)
        model = import_tf_graph(moved / ".meta", checkpoint=moved / given)
        assert_close(model.predict_on_batch(X), expected)


@pytest.mark.parametrize("recorded", ["best/model-3", "{}/best/model-3", "/home/run/best/model-3"])
def test_no_other_checkpoint_stands_in_for_a_missing_one(two_checkpoints, tmp_path, recorded):
    folder = copy_with_state(two_checkpoints[0], tmp_path / "run", recorded)
    for path in folder.glob("best/*"):
        path.unlink()
    with pytest.raises(GraphImportError, match="no checkpoint 'best/model-3'"):
        load_graph(folder)


@pytest.mark.parametrize("recorded", ["../run/model-3", "{}/run/model-3"])
def test_a_checkpoint_file_never_leads_out_of_its_folder(two_checkpoints, tmp_path, recorded):
    shutil.copytree(two_checkpoints[0], tmp_path / "run")
    (tmp_path / "other").mkdir()
    state = CheckpointState(model_checkpoint_path=recorded.format(tmp_path))
    (tmp_path / "other" / "checkpoint").write_text(str(state))
    with pytest.raises(GraphImportError, match="no checkpoint 'model-3'"):
        load_graph(tmp_path / "other")


def test_graph_written_once_serves_later_checkpoints(tmp_path):
    with session() as opened:
        expected = started_network(opened)
        saver = v1.train.Saver()
        saver.export_meta_graph(str(tmp_path / "model.meta"))
        saver.save(opened, str(tmp_path / "model"), 9, write_meta_graph=False)
    for given in ("", "model.meta", "model-9"):
        assert_close(predict(load_graph(tmp_path / given), X), expected)


@pytest.mark.parametrize("given", ["", "model-3", "graph.pbtxt"])
def test_checkpoint_with_a_bare_graph_and_no_meta_file(tmp_path, given):
    with session() as opened:
        expected = started_network(opened, partitioner=v1.fixed_size_partitioner(2))
        v1.train.Saver().save(opened, str(tmp_path / "model"), 3, write_meta_graph=False)
        tf.io.write_graph(opened.graph, str(tmp_path), "graph.pbtxt")
    assert_close(predict(load_graph(tmp_path / given), X), expected)


@pytest.mark.parametrize(
    "name", ["two words", "run[1]", "a*b?", "back\\slash", "modèle 模型", os.fsdecode(b"mod\xe8le")]
)
@pytest.mark.parametrize("version", [1, 2])
def test_awkward_names_in_a_read_only_folder(tmp_path, name, version):
    with session() as opened:
        expected = started_network(opened)
        save_checkpoint(opened, tmp_path / "run", write_version=version, sharded=True)
    folder = (tmp_path / "run").rename(tmp_path / name)
    for path in list(folder.glob("model*")):
        path.rename(folder / path.name.replace("model", name)).chmod(0o444)
    before = sorted(folder.iterdir())
    folder.chmod(0o555)
    assert_close(predict(load_graph(folder / f"{name}-3"), X), expected)
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize("mode", ["MIN_FIRST", "MIN_COMBINED"])
def test_quantised_weights_are_restored_and_train(mode):
    def stored(name, *shape):
        levels = np.random.default_rng(0).integers(256, size=shape)
        value = tf.quantization.dequantize(tf.constant(levels, tf.quint8), -0.7, 0.9, mode, name)
        return tf.identity(value, f"{name}/read")

    with session() as opened:
        y = tf.identity(block_lstm(features(), stored("kernel", 5, 12), stored("bias", 12))[0], "y")
        graph, expected = load_graph(opened.graph_def, outputs=["y"]), opened.run(y, {"x:0": X})
    assert trainable(graph) == {"kernel": True, "bias": True}
    assert_close(predict(graph, X), expected)


@pytest.mark.parametrize("resource", [False, True])
def test_averaged_weights_replace_the_last_ones_only_on_request(tmp_path, resource):
    with session() as opened:
        last = started_network(opened, resource=resource)
        weights, average = v1.trainable_variables(), tf.train.ExponentialMovingAverage(0.5)
        average.apply(weights)
        opened.run([average.average(w).assign(w * 2) for w in weights])
        prefix = save_checkpoint(opened, tmp_path)
        v1.train.Saver(average.variables_to_restore()).restore(opened, str(prefix))
        averaged = opened.run("y:0", {"x:0": X})
    assert_close(predict(load_graph(prefix), X), last)
    reader, suffix = tf.train.load_checkpoint(str(prefix)), "/ExponentialMovingAverage"
    names = [name for name in reader.get_variable_to_shape_map() if name.endswith(suffix)]
    graph = load_graph(
        prefix, constants={name.removesuffix(suffix): reader.get_tensor(name) for name in names}
    )
    assert trainable(graph) == {"lstm/kernel": True, "lstm/bias": True}
    assert_close(predict(graph, X), averaged)


def test_saver_that_renames_variables(tmp_path):
    with session() as opened:
        first, second = variable("first", 2), variable("second", 2, trainable=False)
        y = tf.identity(features() * first + second, "y")
        opened.run(v1.global_variables_initializer())
        expected = opened.run(y, {"x:0": X})
        save_checkpoint(opened, tmp_path, var_list={"second": first, "first": second})
    graph = load_graph(tmp_path)
    assert trainable(graph) == {"first": True, "second": False}
    assert_close(predict(graph, X), expected)


def test_meta_graph_without_a_saver(tmp_path):
    with session() as opened:
        expected = started_network(opened, partitioner=v1.fixed_size_partitioner(2))
        v1.train.export_meta_graph(str(tmp_path / "model.meta"))
        v1.train.Saver().save(opened, str(tmp_path / "model"), write_meta_graph=False)
    assert_close(predict(load_graph(tmp_path / "model.meta"), X), expected)


@pytest.fixture(scope="module")
def tf1_saved_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "1700000000"
    with session() as opened:
        x = features()
        y, c, h = network(x)
        opened.run(v1.global_variables_initializer())
        signature = v1.saved_model.predict_signature_def
        builder = v1.saved_model.Builder(str(folder))
        signatures = {
            "serving_default": signature({"frames": x}, {"sequence": y}),
            "state": signature({"frames": x}, {"out_10": h, "out_2": c}),
        }
        builder.add_meta_graph_and_variables(
            opened, ["serve"], signatures, strip_default_attrs=True
        )
        builder.add_meta_graph(["eval", "gpu"], {"only": signature({"frames": x}, {"last": h})})
        builder.save()
        return folder, dict(zip("ych", opened.run([y, c, h], {x: X}), strict=True))


@pytest.mark.parametrize(
    ("given", "options", "wanted"),
    [
        ("", {}, "y"),
        ("..", {}, "y"),
        ("saved_model.pb", {}, "y"),
        ("", {"signature": "state"}, "ch"),
        ("", {"signature": "state", "inputs": ["frames"], "outputs": ["out_10"]}, "h"),
        ("", {"tags": ["gpu", "eval"]}, "h"),
        ("", {"tags": "eval,gpu"}, "h"),
    ],
)
def test_tf1_saved_model(tf1_saved_model, given, options, wanted):
    folder, values = tf1_saved_model
    assert_close(predict(load_graph(folder / given, **options), X), [values[key] for key in wanted])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tags": ["train"]}, "'eval', 'gpu'"), ({"signature": "x"}, "'state'")],
)
def test_wrong_tags_or_signature_list_the_right_ones(tf1_saved_model, options, message):
    with pytest.raises(GraphImportError, match=message):
        load_graph(tf1_saved_model[0], **options)


@pytest.fixture(scope="module")
def hub_module(tmp_path_factory):
    """As TF-Hub writes one: a graph without tags, one for training, and "default" for each key."""
    folder = tmp_path_factory.mktemp("hub") / "module"
    with session() as opened:
        expected = started_network(opened)
        x, y = map(opened.graph.get_tensor_by_name, ["x:0", "y:0"])
        noisy, plain = (
            {"default": v1.saved_model.predict_signature_def({"default": x}, {"default": output})}
            for output in (y + 1, y)
        )
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(opened, ["train"], noisy)
        builder.add_meta_graph([], plain | {"another": noisy["default"]})
        builder.save()
    (folder / "tfhub_module.pb").write_bytes(b"\x08\x03")
    return folder, expected


@pytest.mark.parametrize(
    ("given", "tags"), [("", None), ("", []), ("", ""), ("", [""]), ("tfhub_module.pb", None)]
)
def test_hub_module_gives_its_untagged_graph(hub_module, given, tags):
    folder, expected = hub_module
    assert_close(predict(load_graph(folder / given, tags=tags), X), expected)


@pytest.mark.parametrize("options", [[], ["--tags", ""]])
def test_the_suggested_line_converts_a_hub_module(hub_module, options, tmp_path, capsys):
    folder, expected = hub_module
    assert cli.main(["inspect", str(folder), "--json", *options]) == 0
    words = shlex.split(json.loads(capsys.readouterr().out)["command"])[1:]
    words[2] = str(tmp_path / "module.keras")
    assert cli.main(words) == 0
    assert_close(keras.saving.load_model(words[2]).predict_on_batch(X), expected)


def test_tf2_saved_model_with_nested_functions_and_variables_of_one_name(tmp_path):
    module, ids = Nested(), np.array([[1, 6, 0], [2, 2, 5]], "int32")
    tf.saved_model.save(module, str(tmp_path), module.serve)
    graph = load_graph(tmp_path)
    assert ends(graph)[1] == ["sequence", "state"]
    assert [node.name for node in nodes(graph, "BlockLSTM")][:1] == ["BlockLSTM"]
    by_tensor = load_graph(tmp_path, outputs=["StatefulPartitionedCall:1"])
    assert ends(by_tensor) == [["ids"], ["state"]]
    shapes = {graph.nodes[n].attrs["value"].shape: flag for n, flag in trainable(graph).items()}
    assert shapes == {(5, 12): True, (12,): True, (7, 2): False}
    assert_close(predict(graph, ids), tf.nest.map_structure(np.asarray, module.serve(ids)))


def test_several_signatures_and_no_default(tmp_path):
    module, ids = Nested(), np.array([[1, 6, 0]], "int32")
    tf.saved_model.save(module, str(tmp_path), {"first": module.serve, "second": module.serve})
    for outputs in (None, ["state"]):
        with pytest.raises(GraphImportError, match=r"\['first', 'second'\].*signature='first'"):
            load_graph(tmp_path, outputs=outputs)
    graph = load_graph(tmp_path, outputs=["state"], signature="second")
    assert_close(predict(graph, ids), module.serve(ids)["state"].numpy())


def test_estimator_export_is_cut_behind_its_parser():
    arrays, logits = tf1_case("estimator")
    assert_close(predict(load_graph(TF1 / "estimator"), *arrays), [logits, logits.argmax(-1)])
