import keras
import pytest


@pytest.fixture(autouse=True)
def _quick_to_compile():
    """These tests run many small programs once each, which JAX would spend its time optimising."""
    if keras.backend.backend() != "jax":
        yield
        return
    from jax import config

    before = config.read(option := "jax_disable_most_optimizations")
    config.update(option, True)
    yield
    config.update(option, before)
