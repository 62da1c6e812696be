import json
import os
import shlex
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_seqlayers
from keras_seqlayers import cli
from tests.convert.files.helpers import ADDER, TF1, assert_close, features, session, tf1_case, v1


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder. Returns its status, output and error output."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        return cli.main(list(map(str, words))), *capsys.readouterr()

    return run


def launch(*words):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    return subprocess.run(
        [sys.executable, "-m", "keras_seqlayers", *map(str, words)],
        capture_output=True,
        text=True,
        env=environment,
        cwd=ADDER.parents[2],
    )


@pytest.mark.slow
def test_convert_prints_only_its_own_lines(tmp_path):
    done = launch("convert", TF1 / "partitioned_v1", tmp_path / "out.keras")
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stderr.splitlines()] == [
        "Reading",
        "Building",
        "Checking",
    ]
    assert "Largest difference from TensorFlow:\n  y:0  0.0e+00\n" in done.stdout
    arrays, expected = tf1_case("partitioned_v1")
    assert_close(
        keras.saving.load_model(tmp_path / "out.keras").predict_on_batch(arrays[0]), expected
    )
    assert [path.name for path in tmp_path.iterdir()] == ["out.keras"]


@pytest.mark.one_backend
class TestCommand:
    @pytest.mark.parametrize(
        ("words", "status", "text"),
        [
            (["--version"], 0, keras_seqlayers.__version__),
            (["--help"], 0, "inspect"),
            (["convert", "--help"], 0, "--overwrite"),
            ([], 2, "required"),
            (["inspect", "m", "--constants", "flag"], 2, "NAME=VALUE"),
            (["inspect", "m", "--inputs", "x=wide"], 2, "not a shape"),
        ],
    )
    def test_usage(self, capsys, words, status, text):
        with pytest.raises(SystemExit) as caught:
            cli.main(words)
        assert caught.value.code == status
        assert text in "".join(capsys.readouterr())

    def test_inspect(self, run):
        status, out, _ = run("inspect", ADDER)
        assert status == 0
        assert "Format: frozen graph\nInputs:\n  columns:0  int32 (None, None)\n" in out
        assert "probabilities:0  float32 (None, None, 10)" in out
        assert "BlockLSTM, units=16, forget_bias=1.0, cell_clip=3.0, use_peephole=False" in out

    @pytest.mark.parametrize(
        ("name", "lstms"), [("training", [3]), ("estimator", [3]), ("wrapped_cell", [2, 3])]
    )
    def test_the_line_that_inspect_prints_works(self, run, tmp_path, name, lstms):
        shutil.copytree(TF1 / name, tmp_path / "-it's $(a) model")
        found = json.loads(run("inspect", "--json", "--", "-it's $(a) model")[1])
        assert [lstm["units"] for lstm in found["lstms"]] == lstms
        assert found["problems"] == found["unsupported"] == []
        assert found["notes"] == []  # none needs an option
        assert run(*shlex.split(found["command"])[1:])[0] == 0
        arrays, expected = tf1_case(name)
        (path,) = tmp_path.glob("*.keras")
        results = keras.saving.load_model(path).predict_on_batch(
            arrays if arrays[1:] else arrays[0]
        )
        assert_close(keras.tree.flatten(results)[0], expected)

    @pytest.mark.parametrize("words", [["inspect"], ["convert", "out.keras"]])
    def test_changes_are_printed(self, run, words):
        out = run(words[0], TF1 / "always_training", *words[1:], "--outputs", "net/y")[1]
        changes = out.partition("Changes from the file:\n")[2]
        assert "Normalises by the moving averages" in changes
        assert "Leaves out an update of this variable" in changes
        assert "net/inline/moving_mean" in changes

    def test_inspect_lists_what_is_unsupported_and_escapes_names(self, run, tmp_path):
        with session() as opened:
            tf.math.lgamma(tf.math.digamma(features()))
            graph_def = opened.graph_def
        graph_def.node[-1].name = "\x1b[2J"
        (tmp_path / "m.pb").write_bytes(graph_def.SerializeToString())
        status, out, _ = run("inspect", "m.pb")
        assert status == 0
        assert "Digamma" in out.partition("Unsupported:")[2]
        assert "as --inputs a:0 b:0" in out
        assert "\\x1b[2J" in out
        assert "\x1b" not in out
        assert "Convert with" not in out

    def test_inspect_describes_a_graph_that_has_no_weights(self, run):
        shutil.copy(TF1 / "training" / "model-7.meta", "m.meta")
        found = json.loads(run("inspect", "m.meta", "--json")[1])
        whole = json.loads(run("inspect", TF1 / "training", "--json")[1])
        assert [found[key] for key in ("inputs", "outputs", "lstms")] == [
            whole[key] for key in ("inputs", "outputs", "lstms")
        ]
        assert "--checkpoint PATH" in found["command"]
        assert run("convert", "m.meta", "m.keras", "--checkpoint", TF1 / "training")[0] == 0

    def test_inspect_shows_constants_as_text(self, run, tmp_path):
        with session() as opened:
            tf.tanh(features()), tf.constant(["é\x1b[2J"], name="alphabet")
            (tmp_path / "m.pb").write_bytes(opened.graph_def.SerializeToString())
        assert "Constants:\n  alphabet  ['é\\x1b[2J']\n" in run("inspect", "m.pb")[1]
        assert json.loads(run("inspect", "m.pb", "--json")[1])["constants"] == {
            "alphabet": ["é\x1b[2J"]
        }

    def test_values_that_only_the_user_knows(self, run, tmp_path):
        with session() as opened:
            x, scale = v1.placeholder(tf.float32, name="x"), v1.placeholder(tf.float32, [], "scale")
            tf.multiply(x, scale, "y")
            (tmp_path / "m.pb").write_bytes(opened.graph_def.SerializeToString())
        assert "--constants scale:0=VALUE" in run("inspect", "m.pb")[1]
        status, _, err = run("convert", "m.pb", "m.keras", "--constants", "scale=.5")
        assert status == 1
        assert (
            "Try: keras-seqlayers convert m.pb m.keras --constants scale=0.5 --inputs x:0=SHAPE"
            in err
        )
        assert (
            run("convert", "m.pb", "m.keras", "--constants", "scale=.5", "--inputs", "x=None,2")[0]
            == 0
        )
        assert_close(
            keras.saving.load_model("m.keras").predict_on_batch(np.ones((3, 2))),
            np.full((3, 2), 0.5),
        )

    @pytest.mark.parametrize(
        ("words", "cause"),
        [
            (["inspect", "absent.pb"], "absent.pb: There is no such file"),
            (["convert", "absent.pb", "out.keras"], "absent.pb: There is no such file"),
            (["convert", ADDER, "out.h5"], "ends in .keras"),
            (["convert", ADDER, "absent/out.keras"], "does not exist"),
            (["convert", ADDER, "out.keras", "--outputs", "new_hh"], "Did you mean 'new_h'"),
            (["convert", ADDER, "out.keras", "--data", "absent.npz"], "absent.npz"),
            (["convert", ADDER, "out.keras", "--data", ADDER], "Not an .npz file"),
            (["convert", ADDER, "out.keras", "--tolerance", "nan"], "`tolerance` must be"),
            (["convert", ADDER, "out.keras", "--checkpoint", TF1 / "training"], "no variables"),
            (["convert", ADDER, "out.keras", "--checkpoint", "absent"], "no checkpoint at absent"),
        ],
    )
    def test_user_errors(self, run, tmp_path, words, cause):
        status, _, err = run(*words)
        assert status == 1
        assert cause in err
        assert not list(tmp_path.iterdir())

    def test_own_data_is_used_and_never_unpickled(self, run):
        np.savez("good.npz", columns=[[1, 2]], lengths=[2])
        np.savez("bad.npz", columns=[[1, 200]], lengths=[2])
        np.savez("objects.npz", columns=np.array([{}]), lengths=[2])
        assert "fails on the given data" in run("convert", ADDER, "m.keras", "--data", "bad.npz")[2]
        assert "Not an .npz file" in run("convert", ADDER, "m.keras", "--data", "objects.npz")[2]
        assert run("convert", ADDER, "m.keras", "--data", "good.npz")[0] == 0

    def test_mismatch_writes_nothing(self, run, tmp_path, monkeypatch):
        convert = cli.convert_graph

        def faulty(*graph, **options):
            model, report = convert(*graph, **options)
            model.weights[0].assign(model.weights[0] + 1)
            return model, report

        monkeypatch.setattr(cli, "convert_graph", faulty)
        status, _, err = run("convert", ADDER, "out.keras")
        assert (status, list(tmp_path.iterdir())) == (1, [])
        assert "differs from TensorFlow" in err

    def test_existing_file_survives_unless_fully_replaced(self, run, tmp_path, monkeypatch):
        target, words = tmp_path / "out.keras", ["convert", ADDER, "out.keras", "--no-verify"]
        target.write_text("precious")
        assert "--overwrite" in run(*words)[2]

        def fill_the_disk(model, path):
            path.write_text("half")
            raise OSError(28, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(keras.Model, "save", fill_the_disk)
            assert "No space left" in run(*words, "--overwrite")[2]
        assert (list(tmp_path.iterdir()), target.read_text()) == ([target], "precious")
        assert run(*words, "--overwrite")[0] == 0
        assert keras.saving.load_model(target).count_params() > 0
