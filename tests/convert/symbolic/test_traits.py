import pytest

from keras_seqlayers.convert.lowering.ops.table import op
from keras_seqlayers.convert.symbolic.traits import TRAITS, Traits, register
from keras_seqlayers.runtime.kernels import KERNELS, kernel

pytestmark = pytest.mark.one_backend


def softmax(x):
    return x


def test_every_kernel_has_its_traits():
    assert KERNELS.keys() <= TRAITS.keys()


@pytest.mark.parametrize(
    "enter",
    [
        lambda: op("Softmax")(softmax),
        lambda: kernel(softmax),
        lambda: register("softmax", Traits()),
    ],
    ids=["op", "kernel", "rule"],
)
def test_registering_twice_raises(enter):
    with pytest.raises(ValueError, match="already"):
        enter()
