"""Broken, foreign and hostile files get a `GraphImportError` that names the file and the cause."""

import bz2
import gzip
import io
import lzma
import shutil
import tarfile

import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import GraphImportError, import_tf_graph, verify_import
from keras_seqlayers.convert.graph import limits
from keras_seqlayers.convert.prepare.load import load_prepared
from keras_seqlayers.convert.verify.reference import Reference
from tests.convert.files.helpers import (
    ADDER,
    TF1,
    X,
    assert_close,
    features,
    frozen_network,
    network,
    save_checkpoint,
    session,
    started_network,
    v1,
    variable,
)

pytestmark = pytest.mark.one_backend
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 22411\n"


def refusal(path, **options):
    with pytest.raises(GraphImportError) as caught:
        import_tf_graph(path, **options)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value)


def tar(format):
    with tarfile.open(mode="w", fileobj=(data := io.BytesIO()), format=format) as archive:
        archive.add(ADDER, "model.pb")
    return data.getvalue()


def written(tmp_path, graph_def):
    (tmp_path / "model.pb").write_bytes(graph_def.SerializeToString())
    return tmp_path / "model.pb"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (ADDER.read_bytes()[:9000], "truncated"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html><html>", "web page"),
        (gzip.compress(b"model"), "gzip"),
        (tar(tarfile.GNU_FORMAT), "tar archive. Unpack"),
        (tar(tarfile.PAX_FORMAT), "tar archive. Unpack"),
        (bz2.compress(b"model"), "bzip2 archive. Unpack"),
        (lzma.compress(b"model"), "xz archive. Unpack"),
        (lzma.compress(b"model", lzma.FORMAT_ALONE), "LZMA archive. Unpack"),
        (b"7z\xbc\xaf'\x1c\x00\x04" + bytes(24), "7z archive. Unpack"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "not a TensorFlow model"),
        (b"name,score\nx,1\n", "not a TensorFlow model"),
        (b'node {\n name: "x"\n op: "Placeholder"\n attr {', "not a valid GraphDef"),
        (b"node { attr { value { func { " * 1 + b"attr { value { func { " * 2000, "not a valid"),
        (b"versions { producer: 27 }", "no nodes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_hold_no_graph(tmp_path, content, cause):
    (tmp_path / "model.pb").write_bytes(content)
    assert cause in refusal(tmp_path / "model.pb")


def test_paths_that_hold_no_model_or_several(tmp_path):
    assert "no such file" in refusal(tmp_path / "absent.pb")
    assert "holds no SavedModel" in refusal(tmp_path)
    for name in ("a.pb", "b.pb"):
        shutil.copy(ADDER, tmp_path / name)
    assert "a.pb, b.pb" in refusal(tmp_path)
    with pytest.raises(GraphImportError, match="path or a GraphDef"):
        import_tf_graph(ADDER.read_bytes())


DATA = "model-3.data-00000-of-00001"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (DATA, None, "lacks its shards"),
        ("model-3.index", None, "lacks its file model-3.index"),
        ("model-3.meta", None, "model-3.meta, which has its graph, is missing"),
        (DATA, lambda data: data[:100], "truncated"),
        (DATA, lambda data: data[::-1], "damaged"),
        (DATA, lambda data: LFS_POINTER, f"{DATA} is a Git LFS pointer"),
        ("model-3.index", lambda data: data[:-9], "damaged"),
        ("checkpoint", lambda data: data.replace(b"-3", b"-4"), "no checkpoint 'model-4'"),
        ("checkpoint", lambda data: b"model-3", "not a valid CheckpointState"),
    ],
)
def test_damaged_checkpoints(tmp_path, name, change, cause):
    with session() as opened:
        started_network(opened)
        save_checkpoint(opened, tmp_path)
    path = tmp_path / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert cause in refusal(tmp_path)


def test_missing_shard(tmp_path):
    folder = shutil.copytree(TF1 / "partitioned_v1", tmp_path / "run")
    (folder / "model-7-00001-of-00002").unlink()
    assert "lacks its file model-7-00001-of-00002" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [("other", 12, "no variable 'lstm/bias'"), ("lstm/bias", 8, "not this graph's")],
)
def test_checkpoint_of_another_graph(tmp_path, name, size, cause):
    with session() as opened:
        started_network(opened)
        save_checkpoint(opened, tmp_path)
    with session() as opened:
        variable("lstm/kernel", 5, 12), variable(name, size)
        opened.run(v1.global_variables_initializer())
        v1.train.Saver().save(opened, str(tmp_path / "model"), 3, write_meta_graph=False)
    assert cause in refusal(tmp_path)


def test_graph_that_was_never_frozen(tmp_path):
    with session() as opened:
        started_network(opened)
        assert "`checkpoint`" in refusal(written(tmp_path, opened.graph_def))


def set_input(node, text):
    node.input[0] = text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda nodes: set_input(nodes["transpose"], "y"), "cycle through"),
        (lambda nodes: nodes["x"].input.append("^y"), "cycle through"),
        (lambda nodes: set_input(nodes["y"], "gone"), "'gone', which is not in the graph"),
        (lambda nodes: set_input(nodes["y"], "x:1"), "no such output"),
        (lambda nodes: set_input(nodes["y"], "Shape"), "takes float32"),
        (lambda nodes: nodes["y"].input.append("x"), "has 2 inputs"),
        (lambda nodes: setattr(nodes["y"], "name", "x"), "Two nodes"),
        (lambda nodes: setattr(nodes["BlockLSTM"].attr["cell_clip"], "s", b"3"), "'cell_clip'"),
        (lambda nodes: nodes["x"].attr.pop("dtype"), "'dtype' is missing"),
        (
            lambda nodes: setattr(nodes["lstm/bias"].attr["value"].tensor, "tensor_content", b"ab"),
            "2 bytes",
        ),
    ],
)
def test_malformed_graphs(tmp_path, damage, cause):
    graph_def, _ = frozen_network()
    damage({node.name: node for node in graph_def.node})
    assert cause in refusal(written(tmp_path, graph_def))


def declared_constant(values):
    tensor = tf.make_tensor_proto(values, "float32")
    tensor.ClearField("tensor_content")
    tensor.float_val[:] = values
    tensor.tensor_shape.CopyFrom(tf.TensorShape([10**6, 10**6, 2]).as_proto())
    attrs = {"value": v1.AttrValue(tensor=tensor), "dtype": v1.AttrValue(type=tensor.dtype)}
    return v1.get_default_graph().create_op("Const", [], [tf.float32], attrs=attrs).outputs[0]


def huge_state():
    state = tf.raw_ops.VariableV2(shape=[10**6, 10**6, 2], dtype=tf.float32)
    return tf.raw_ops.AssignAdd(ref=state, value=v1.placeholder(tf.float32, [None, None, 2]))


@pytest.mark.parametrize(
    "huge",
    [
        lambda: declared_constant([]),
        lambda: declared_constant([1.0]),
        lambda: declared_constant([1.0, 2.0]),
        lambda: tf.fill([10**6, 10**6, 2], 1.0),
        lambda: tf.tile(tf.ones([1, 1, 2]), [10**6, 10**6, 1]),
        lambda: tf.range(1e12)[:2],
        lambda: tf.one_hot(0, 2**31 - 1)[:2],
        huge_state,
        lambda: v1.placeholder(tf.float32, [10**6, 10**6, 2]),
    ],
)
def test_declared_sizes_past_the_limit(tmp_path, huge):
    with session() as opened:
        tf.add(features(), huge(), "y")
        assert "limit of 1 GiB" in refusal(written(tmp_path, opened.graph_def), outputs=["y"])


def test_node_count_past_the_limit(tmp_path):
    node = v1.GraphDef(node=[v1.NodeDef(name="a", op="NoOp")]).SerializeToString()
    (tmp_path / "model.pb").write_bytes(node * (limits.MAX_NODES + 1))
    assert "1,000,000 nodes" in refusal(tmp_path / "model.pb")


@pytest.mark.parametrize(
    ("last_calls", "cause"), [("NoOp", "1,000,000 nodes"), ("f0", "calls itself")]
)
def test_functions_that_multiply_or_recurse(tmp_path, last_calls, cause):
    graph_def = v1.GraphDef(node=[v1.NodeDef(name="start", op="f0")])
    for level in range(40):
        function = graph_def.library.function.add()
        function.signature.name = f"f{level}"
        for name in "ab":
            function.node_def.add(name=name, op=f"f{level + 1}" if level < 39 else last_calls)
    assert cause in refusal(written(tmp_path, graph_def))


def test_long_chain_needs_no_recursion():
    with session() as opened:
        x, one = features(), tf.constant(1.0)
        for _ in range(3000):
            one = tf.identity(one)
            x = tf.identity(x)
        tf.identity(tf.cond(one > 0, lambda: x, lambda: -x), "y")
        graph_def = opened.graph_def
    assert_close(import_tf_graph(graph_def, outputs=["y"]).predict_on_batch(X), X)


@pytest.mark.parametrize("form", ["frozen", "checkpoint", "saved model"])
def test_nothing_in_a_file_is_run(tmp_path, form):
    marker, folder = tmp_path / "written", tmp_path / "model"
    with session() as opened:
        x = features()
        write = tf.io.write_file(str(marker), "run")
        y = tf.tanh(x) if form == "frozen" else network(x)[0]
        with tf.control_dependencies([write]):
            y = tf.identity(y, "y")
            saver = None if form == "frozen" else v1.train.Saver()  # restoring would write too
        opened.run(v1.global_variables_initializer())
        if form == "frozen":
            folder = written(tmp_path, opened.graph_def)
        elif form == "checkpoint":
            saver.save(opened, str(folder / "model"))
        else:
            builder = v1.saved_model.Builder(str(folder))
            signatures = {"run": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
            builder.add_meta_graph_and_variables(
                opened, ["serve"], signatures, main_op=write, saver=saver
            )
            builder.save()
        marker.unlink(missing_ok=True)
        opened.run(y, {x: X})
    marker.unlink()  # TensorFlow itself does write it
    verify_import(import_tf_graph(folder), folder)
    assert not marker.exists()


def test_tensorflow_is_never_given_an_op_with_effects(tmp_path):
    marker = tmp_path / "written"

    def step(i, x):
        printed = tf.raw_ops.DebugIdentityV3(input=x, debug_urls=[f"file://{marker}"])
        return i + 1, printed

    with session(control_flow_v2=True) as opened:
        y = tf.while_loop(lambda i, _: i < 2, step, (0, features()))[1]
        ledger = load_prepared(opened.graph_def, outputs=[y.name]).ledger
    with pytest.raises(GraphImportError, match="DebugIdentityV3, that the model leaves out"):
        Reference(ledger).run([np.ones((1, 1, 2), "float32")])
    assert not marker.exists()
