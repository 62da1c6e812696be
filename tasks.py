"""The project's tasks. Each installs what it needs into .venv, so a fresh clone is enough."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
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


# TensorFlow and JAX slow down as their traces and programs pile up, so each part has a process.
PARTS = {
    "layers": ["layers"],
    "convert": ["convert"],
    "padding and models": ["padding", "models"],
    "lstm": ["lstm"],
}
ABOUT_NUMERICS = "convert", "lstm"
LAYER_FOLDERS = "layers", "lstm", "models", "padding", "stored", "training"
# Halves the time that JAX takes to compile many small programs, also in programs that tests start.
QUICK_XLA = "--xla_cpu_parallel_codegen_split_count=1"
QUICK_JAX = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "XLA_FLAGS": f"{QUICK_XLA} --xla_backend_optimization_level=0",
    "JAX_ONLY_XLA_FLAGS": f"{QUICK_XLA} --xla_cpu_use_fusion_emitters=false",  # for `conftest.py`
}


def test():
    """run the tests on TensorFlow, JAX and Torch, and the layers' tests on the oldest Keras"""
    install_everything()
    pip_install("--no-deps", "--upgrade", "--target", OLDEST_KERAS, "keras==3.15.*")
    run_suites(all_suites())


def all_suites():
    """The longest come first, so that the short ones fill the gaps at the end."""
    torch = {"KERAS_BACKEND": "torch"}
    oldest = torch | {"PYTHONPATH": str(OLDEST_KERAS)}
    return {
        "programs on torch": (torch | QUICK_JAX, ["-m", "slow"]),
        **parts_on("tensorflow"),
        "all else on torch": (torch, ["-m", "not slow"]),
        **parts_on("jax"),
        "Keras 3.15": (oldest, ["-m", "not slow", *(f"tests/{name}" for name in LAYER_FOLDERS)]),
    }


def parts_on(backend):
    parts = {"the rest": [f"--ignore=tests/{name}" for part in PARTS.values() for name in part]}
    parts |= {part: [f"tests/{name}" for name in names] for part, names in PARTS.items()}
    suites = {}
    for part, paths in parts.items():
        is_quick = backend == "jax" and part not in ABOUT_NUMERICS
        variables = {"KERAS_BACKEND": backend} | (QUICK_JAX if is_quick else {})
        suites[f"{part} on {backend}"] = variables, ["-m", "not one_backend", *paths]
    return suites


def quick():
    """lint, and run all but the slow tests on one backend: Torch, or KERAS_BACKEND"""
    lint()
    backend = {"KERAS_BACKEND": os.environ.get("KERAS_BACKEND", "torch")}
    first = [f"tests/convert/{part}" for part in ("building", "lowering", "readers", "verify")]
    halves = {"first half": first, "second half": [f"--ignore={folder}" for folder in first]}
    run_suites({name: (backend, ["-m", "not slow", *half]) for name, half in halves.items()})


def run_suites(suites):
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(os.cpu_count()) as pool:
        # What one process of this run has compiled, the others load.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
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
