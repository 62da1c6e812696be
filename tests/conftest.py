import keras
import pytest

import keras_seqlayers
from keras_seqlayers.convert.errors import ImportFaultError


@pytest.fixture(autouse=True, scope="session")
def _faults_fail():
    """A fault is a `GraphImportError`, so a test that expects a refusal would pass on one."""

    def fail(self, message):
        pytest.fail(message)  # which no `except Exception` catches

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImportFaultError, "__init__", fail)
        yield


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
