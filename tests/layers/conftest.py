import keras
import pytest


@pytest.fixture
def set_policy():
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def mixed_float16(set_policy):
    set_policy("mixed_float16")
