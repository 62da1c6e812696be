"""The project's tasks. Each installs what it needs into .venv, so a fresh clone is enough."""

import argparse
import os
import re
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts" if os.name == "nt" else "bin") / "python"
OLDEST_KERAS = VENV / "oldest-keras"
SECONDS_BETWEEN_REPORTS = 30


def python(*arguments):
    if status := subprocess.call([PYTHON, *arguments], cwd=ROOT):
        sys.exit(status)


def pip_install(*arguments):
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    print("Installing", *arguments, flush=True)
    python(
        "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--use-pep517", *arguments
    )


def install_everything():
    pip_install("--editable", ".[jax,torch,tests,examples,dev]")


def quickstart():
    """import a TensorFlow 1 model, run it, check it and save it"""
    backend = os.environ.get("KERAS_BACKEND", "tensorflow")
    pip_install("--editable", "." if backend == "tensorflow" else f".[{backend}]")
    python("examples/quick_start.py")


# Each has a process of its own, since one slows down as its traces and compiled programs pile up.
FOLDERS = ["convert", "layers", "padding", "lstm", "models"]
PARTS = {"the rest": [f"--ignore=tests/{folder}" for folder in FOLDERS]}
PARTS |= {folder: [f"tests/{folder}"] for folder in FOLDERS}
# Halves the time that JAX takes to compile many small programs. `conftest.py` hands it over.
QUICK_JAX = {
    "JAX_ONLY_XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1"
}


def test():
    """run the tests on TensorFlow, JAX and Torch, and the layers' tests on the oldest Keras"""
    install_everything()
    pip_install("--no-deps", "--upgrade", "--target", OLDEST_KERAS, "keras==3.15.*")
    oldest = {"KERAS_BACKEND": "torch", "PYTHONPATH": str(OLDEST_KERAS)}
    per_backend = ["-m", "not one_backend"]
    suites = {"any backend": ({"KERAS_BACKEND": "torch"}, ["-m", "one_backend"])}
    for part, arguments in PARTS.items():
        for backend in "tensorflow", "jax", "torch":
            is_about_numerics = part in ("convert", "lstm")
            variables = {"KERAS_BACKEND": backend} | ({} if is_about_numerics else QUICK_JAX)
            suites[f"{part} on {backend}"] = variables, [*per_backend, *arguments]
    folders = [
        f"tests/{part}" for part in ("layers", "lstm", "models", "padding", "stored", "training")
    ]
    suites["Keras 3.15"] = oldest, [*per_backend, *folders]
    run_suites(suites)


def quick():
    """lint, and run all but the slow tests on one backend: Torch, or KERAS_BACKEND"""
    lint()
    backend = {"KERAS_BACKEND": os.environ.get("KERAS_BACKEND", "torch")}
    first = [f"tests/convert/{part}" for part in ("building", "lowering", "readers", "verify")]
    halves = {"first half": first, "second half": [f"--ignore={folder}" for folder in first]}
    run_suites({name: (backend, ["-m", "not slow", *half]) for name, half in halves.items()})


def run_suites(suites):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = dict(zip(suites, pool.map(run_suite, suites.items()), strict=True))
    if failed := [name for name in suites if not passed[name]]:
        sys.exit(f"Failed: {', '.join(failed)}")


def run_suite(suite):
    name, (variables, arguments) = suite
    print(f"Testing: {name}", flush=True)
    # Suites run side by side, where Torch's idle threads would spin against each other.
    environment = os.environ | variables | {"OMP_NUM_THREADS": "1"}
    command = [PYTHON, "-m", "pytest", "--quiet", "--disable-warnings", "--durations=5", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        while process.returncode is None:
            try:
                output, errors = process.communicate(timeout=SECONDS_BETWEEN_REPORTS)
            except subprocess.TimeoutExpired as so_far:
                marks = re.findall(rb"^[.sFEx]+", so_far.output or b"", re.MULTILINE)
                print(f"  {name}: {sum(map(len, marks))} tests done", flush=True)
    report = output + errors if process.returncode else output
    print(f"\n== {name}\n{report.decode(errors='replace')}", flush=True)
    return process.returncode == 0


def lint():
    """run ruff and mypy"""
    install_everything()
    python("-m", "ruff", "check", ".")
    python("-m", "ruff", "format", "--check", ".")
    python("-m", "mypy")


def benchmark():
    """time this package beside Keras and PyTorch, and print the tables"""
    install_everything()
    python("benchmarks/run.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="TASK")
    for task in (quickstart, quick, test, lint, benchmark):
        commands.add_parser(task.__name__, help=task.__doc__).set_defaults(task=task)
    parser.parse_args().task()
