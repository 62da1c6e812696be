import gc
import importlib
import os

import keras
import pytest

import keras_seqlayers
from keras_seqlayers.convert.errors import ImportFaultError
from tests import cudnn


def pytest_configure():
    """JAX reads its flags once. TensorFlow reads the same variable, and aborts on JAX's own."""
    if keras.backend.backend() == "jax" and (flags := os.environ.get("JAX_ONLY_XLA_FLAGS")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XLA_FLAGS", flags)
            keras.ops.ones(2) + 1


@pytest.fixture(autouse=True, scope="session")
def _faults_fail():
    """A fault is a `GraphImportError`, so a test that expects a refusal would pass on one."""

    def fail(self, message):
        pytest.fail(message)  # which no `except Exception` catches

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImportFaultError, "__init__", fail)
        yield


@pytest.fixture(autouse=True, scope="session")
def _fewer_collections():
    """Tracing makes millions of lasting objects, which the collector would keep visiting."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 50)
    yield
    gc.freeze()  # or the process spends many seconds on them as it ends


@pytest.fixture(autouse=True)
def _quick_to_compile(request):
    """Most tests run small programs once each, which JAX would spend its time optimising."""
    if keras.backend.backend() == "jax":
        from jax import config

        is_about_numerics = {"lstm", "ops"} & set(request.path.parts[-2:-1])
        config.update("jax_disable_most_optimizations", not is_about_numerics)


@pytest.fixture
def faults_allowed(monkeypatch):
    """For tests that feed malformed graphs, or plant a fault."""
    monkeypatch.delattr(ImportFaultError, "__init__")


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(params=[True, False], ids=["accelerated", "portable"])
def accelerated(request):
    keras_seqlayers.use_accelerators(request.param)
    yield request.param
    keras_seqlayers.use_accelerators(True)


@pytest.fixture
def force_gpu(monkeypatch):
    """Call it to turn Keras's GPU code on. It returns a list with the dtype of each kernel call."""
    calls, backend = [], keras.backend.backend()
    module, name, kernel = {
        "tensorflow": ("tensorflow.raw_ops", "CudnnRNNV3", cudnn.cudnn_rnn),
        "jax": ("jax.experimental.rnn", "lstm", cudnn.jax_lstm),
    }[backend]

    def counted(*args, **kwargs):
        calls.append((args[0] if args else kwargs["input"]).dtype)
        return kernel(*args, **kwargs)

    def force():
        keras_rnn = importlib.import_module(f"keras.src.backend.{backend}.rnn")
        monkeypatch.setattr(keras_rnn, "_is_gpu_available", lambda: True)
        monkeypatch.setattr(f"{module}.{name}", counted)
        if backend == "jax":
            monkeypatch.setattr("keras_seqlayers.lstm.accelerators.on_jax.CUDNN_PLATFORM", "cpu")
        return calls

    return force
