import json
import os
import re
import shutil
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_seqlayers as ksl
from keras_seqlayers.saved_format import FORMAT_VERSION
from tests.stored import models

HERE = Path(__file__).parent
CURRENT = HERE / f"format_{FORMAT_VERSION}"
BACKENDS = ["tensorflow", "jax", "torch"]
WARNING = "only its results on data without padding are right"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_files_of_every_format_give_their_outputs(version):
    models.check(HERE / f"format_{version}")


def saved_again(name, folder):
    """The config of a file of format 1 that has been loaded and saved."""
    keras.saving.load_model(HERE / "format_1" / f"{name}.keras").save(folder / f"{name}.keras")
    shutil.copy(HERE / "format_1" / f"{name}.npz", folder)
    return zipfile.Path(folder / f"{name}.keras", "config.json").read_text()


@pytest.mark.filterwarnings(f"error:.*{WARNING}")
def test_nothing_is_left_of_format_1_in_a_model_that_keeps_padding_out(tmp_path):
    config = saved_again("tagger", tmp_path)
    assert set(re.findall(r'"format_version": (\d+)', config)) == {str(FORMAT_VERSION)}
    assert "lets_padding_in" not in config
    models.check(tmp_path)


def test_only_the_old_layers_that_let_padding_in_are_marked_and_they_go_on_warning(tmp_path):
    layers = json.loads(saved_again("lets_padding_in", tmp_path))["config"]["layers"]
    marked = {layer["name"] for layer in layers if layer["config"].get("lets_padding_in")}
    assert marked == {"block_lstm_1", "last_time_step"}
    with pytest.warns(UserWarning, match=WARNING):
        models.check(tmp_path)


def test_an_old_wrapper_runs_a_layer_that_is_now_refused(tmp_path):
    pooling, x = keras.layers.AdaptiveAveragePooling1D(2), keras.Input((4, 1))
    wrapper = ksl.MaskZero(pooling, mask_value=0)
    with pytest.raises(ksl.PaddingError):
        wrapper(x)
    with pytest.warns(UserWarning, match=WARNING):
        y = of_format_1(wrapper)(x)
    keras.Model(x, y).save(tmp_path / "pooling.keras")
    with pytest.warns(UserWarning, match=WARNING):
        model = keras.saving.load_model(tmp_path / "pooling.keras")
    got = model.predict_on_batch(np.float32([[[1], [3], [5], [9]]]))
    np.testing.assert_allclose(got, [[[2], [7]]])


def of_format_1(layer):
    return type(layer).from_config(layer.get_config() | {"format_version": 1})


def test_an_old_layer_in_a_nested_model_warns_as_it_runs_and_again_once_saved(tmp_path):
    stages = [keras.Input((None, 2)), keras.layers.Conv1D(2, 3), of_format_1(ksl.BlockLSTM(2))]
    nested = keras.Sequential(stages)
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.Masking(), nested])
    x = np.ones((1, 4, 2), "float32")
    with pytest.warns(UserWarning, match=WARNING):
        got = model.predict_on_batch(x)
    np.testing.assert_allclose(got, nested.predict_on_batch(x), atol=1e-6)
    model.save(tmp_path / "nested.keras")
    with pytest.warns(UserWarning, match=WARNING):
        keras.saving.load_model(tmp_path / "nested.keras").predict_on_batch(x)


@pytest.mark.filterwarnings(f"error:.*{WARNING}")
def test_an_old_layer_does_not_warn_where_a_wrapper_protects_it():
    stages = [keras.layers.Masking(), keras.layers.Conv1D(2, 3), of_format_1(ksl.BlockLSTM(2))]
    wrapped = ksl.MaskZero(keras.Sequential([keras.Input((None, 2)), *stages]))
    ksl.check_padding(keras.Sequential([wrapped]), np.ones((1, 4, 2), "float32"))


def test_from_keras_keeps_padding_out_of_an_old_model():
    old = keras.saving.load_model(HERE / "format_1" / "lets_padding_in.keras")
    part = keras.Model(old.input, old.get_layer("block_lstm_1").output)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{WARNING}")
        safe = ksl.from_keras(part)
    x = np.random.default_rng(0).normal(size=(2, 5, 2)).astype("float32")
    want = part.predict_on_batch(x)
    got = safe.predict_on_batch(np.pad(x, [(0, 0), (0, 3), (0, 0)]))
    np.testing.assert_allclose(got[:, : want.shape[1]], want, atol=1e-5)


@pytest.mark.one_backend
def test_the_files_cover_every_saved_class():
    configs = "".join(
        zipfile.Path(path, "config.json").read_text() for path in HERE.glob("*/*.keras")
    )
    ours = [
        name for name in keras.saving.get_custom_objects() if name.startswith("keras_seqlayers>")
    ]
    assert len(ours) >= 5
    assert [name for name in ours if json.dumps(name) not in configs] == []


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "name", [make.__name__ for make in models.MODELS if make is not models.imported_embedding]
)
def test_a_newer_format_is_refused(name, tmp_path):
    old, new = (f'"format_version": {FORMAT_VERSION + step}'.encode() for step in (0, 1))
    with (
        zipfile.ZipFile(CURRENT / f"{name}.keras") as source,
        zipfile.ZipFile(tmp_path / "newer.keras", "w") as newer,
    ):
        for member in source.namelist():
            newer.writestr(member, source.read(member).replace(old, new))
    with pytest.raises((ValueError, TypeError), match="Upgrade keras-seqlayers"):
        keras.saving.load_model(tmp_path / "newer.keras")


@pytest.mark.one_backend
@pytest.mark.slow
def test_each_backend_loads_the_others_files_without_tensorflow(tmp_path):
    def run(backend, *arguments):
        command = [sys.executable, "-m", models.__name__, *arguments]
        environment = os.environ | {"KERAS_BACKEND": backend}
        subprocess.run(command, env=environment, cwd=HERE.parents[1], check=True)

    for backend in BACKENDS:
        (tmp_path / backend).mkdir()
        run(backend, "write", tmp_path / backend)
    for backend in BACKENDS:
        run(backend, "check", *(tmp_path / other for other in BACKENDS if other != backend))
