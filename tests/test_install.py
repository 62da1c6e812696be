"""Installs the package as users do, in new environments. These tests need a package index."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.one_backend, pytest.mark.slow]

ROOT = Path(__file__).parents[1]
# Python compiles the modules that it imports, which are few of those that pip would.
INSTALL = "pip", "install", "--quiet", "--no-compile"
README_CODE = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"))


@pytest.fixture
def run(tmp_path):
    """Runs a program of a new virtual environment, outside the checkout."""
    venv.create(tmp_path / "venv", with_pip=True)
    unwanted = "KERAS_BACKEND", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "JAX_", "XLA_"
    environment = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
    environment["KERAS_HOME"] = str(tmp_path)

    def run(program, *arguments, **variables):
        path = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin") / program
        subprocess.run([path, *arguments], cwd=tmp_path, env=environment | variables, check=True)

    yield run
    shutil.rmtree(tmp_path / "venv")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it stands, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT,
        folder,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"),
        dirs_exist_ok=True,
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run(git + arguments, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, repository], check=True)
    (path,) = folder.glob("*.whl")
    return path


def test_the_command_and_the_readme_run(run, wheel, repository, tmp_path):
    shutil.copy(ROOT / "examples" / "adder" / "model.pb", tmp_path)
    for index, source in enumerate([wheel, f"git+{repository.as_uri()}"]):
        run(*INSTALL, source)
        run("keras-seqlayers", "convert", "model.pb", f"{index}.keras")
        run("python", "-c", "\n".join(README_CODE))
        run("pip", "uninstall", "--quiet", "--yes", "keras-seqlayers")
        assert (tmp_path / f"{index}.keras").exists()


def test_the_wheel_ships_its_types(wheel):
    assert zipfile.Path(wheel, "keras_seqlayers/py.typed").exists()


def test_serving_needs_no_tensorflow(run, wheel):
    run(*INSTALL, "keras", "jax")
    run(*INSTALL, "--no-deps", wheel)
    run("python", "-c", "from importlib.util import find_spec; assert not find_spec('tensorflow')")
    stored = ROOT / "tests" / "stored"
    run("python", stored / "models.py", "check", stored / "format_1", KERAS_BACKEND="jax")
