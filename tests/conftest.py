import keras
import pytest

import keras_seqlayers


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(params=[True, False], ids=["accelerated", "portable"])
def accelerated(request):
    keras_seqlayers.use_accelerators(request.param)
    yield request.param
    keras_seqlayers.use_accelerators(True)
