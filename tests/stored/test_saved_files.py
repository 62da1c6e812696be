import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import pytest

from keras_seqlayers.saved_format import FORMAT_VERSION
from tests.stored import models

HERE = Path(__file__).parent
CURRENT = HERE / f"format_{FORMAT_VERSION}"
BACKENDS = ["tensorflow", "jax", "torch"]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_files_of_every_format_give_their_outputs(version):
    models.check(HERE / f"format_{version}")


def test_an_old_model_that_lets_padding_in_says_so_and_can_be_saved_again(tmp_path):
    model = keras.saving.load_model(HERE / "format_1" / "lets_padding_in.keras")
    model.save(tmp_path / "lets_padding_in.keras")
    shutil.copy(HERE / "format_1" / "lets_padding_in.npz", tmp_path)
    with pytest.warns(UserWarning, match="only its results on data without padding are right"):
        models.check(tmp_path)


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
