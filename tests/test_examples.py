"""Each example checks its own result, and exits with an error if that is wrong."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import keras
import pytest

FOLDER = Path(__file__).parents[1] / "examples"
# One backend each, since all on all three would take a quarter of an hour. The rest run on Torch.
BACKENDS = {"fine_tune": "tensorflow", "streaming": "jax", "transcribe": "jax"}
EXAMPLES = [
    path
    for path in sorted(FOLDER.glob("*.py"))
    if path.stem != "quick_start" and BACKENDS.get(path.stem, "torch") == keras.backend.backend()
]

pytestmark = pytest.mark.slow


@pytest.mark.one_backend
def test_the_quick_start_succeeds_as_a_program(tmp_path):
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    command = [sys.executable, FOLDER / "quick_start.py"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_succeeds(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [str(example)])
    with mock.patch.dict(os.environ):  # the examples add to it
        runpy.run_path(str(example), run_name="__main__")
