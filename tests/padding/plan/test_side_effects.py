"""A wrapper changes how the layers inside it are called, and must leave no trace of that."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import MASK, close, column, mask_list, masked, model_of, normal, padded, reloaded

X = normal(3, 3, 2)


class Interrupting(layers.Layer):
    """Runs `action` in the middle of a wrapper's call, once."""

    action = None

    def call(self, x):
        action, self.action = self.action, None
        if action:
            action()
        return x

    def compute_output_shape(self, shape):
        return shape


def guarded_stack():
    interrupting, pool = Interrupting(), layers.GlobalMaxPooling1D(activity_regularizer="l1")
    layer = ksl.MaskZero(keras.Sequential([interrupting, pool]))
    layer(column(-1, 0))
    return layer, interrupting, pool


def in_another_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


@pytest.mark.parametrize(
    "inner",
    [
        lambda: None,
        layers.Identity,
        lambda: layers.Dropout(0.5),
        lambda: layers.Lambda(lambda x: x),
        lambda: model_of(layers.Identity()),
    ],
)
@pytest.mark.parametrize("wrapper", [ksl.MaskZero, ksl.LastTimeStep, ksl.TimeDistributedFF])
def test_no_mask_is_left_on_the_callers_tensor(wrapper, inner):
    layer, x = inner(), ops.convert_to_tensor(padded(X, MASK, 0))
    if wrapper is ksl.TimeDistributedFF:
        layer, x = layer or layers.Masking(), ops.expand_dims(x, 2)
    for mask in None, MASK:
        wrapper(layer)(x, mask=mask)
        assert mask_list(x) is None


def test_layers_are_as_they_were_after_an_error():
    layer, interrupting, pool = guarded_stack()
    before = {key: value for key, value in vars(pool).items() if "loss" not in key}
    interrupting.action = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        layer(column(-1, 0))
    assert {key: value for key, value in vars(pool).items() if "loss" not in key} == before
    close(pool(column(-1, 0)), [[0]])
    close(layer(column(-1, 0)), [[-1]])


def test_another_thread_sees_the_plain_layer_meanwhile():
    layer, interrupting, pool = guarded_stack()
    expected_config, seen = pool.get_config(), []

    def use_it():
        return pool(column(-2, 3)), sum(pool.losses), pool.get_config()

    interrupting.action = lambda: seen.extend(in_another_thread(use_it))
    close(layer(column(-1, 0)), [[-1]])
    close(seen[0], [[3]])
    close(seen[1], 0.03)
    assert seen[2] == expected_config


def test_threads_may_leave_in_the_order_they_came():
    layer, interrupting, _ = guarded_stack()
    entered, left, futures = threading.Event(), threading.Event(), []
    with ThreadPoolExecutor(1) as executor:

        def start_second():
            interrupting.action = lambda: (entered.set(), left.wait(60))
            futures.append(executor.submit(layer, column(0, -2)))
            assert entered.wait(60)

        interrupting.action = start_second
        close(layer(column(-1, 0)), [[-1]])
        left.set()
        close(futures[0].result(), [[-2]])


def test_quantized_layers_follow_their_rules_and_are_saved(tmp_path):
    inner = keras.Sequential(
        [
            layers.Embedding(9, 4, mask_zero=True),
            layers.EinsumDense("btf,fg->btg", (None, 4)),
            layers.GlobalAveragePooling1D(),
        ]
    )
    model = model_of(ksl.MaskZero(inner, -1), shape=(None,), dtype="int32")
    expected = model(np.array([[3, 5]]))
    model.quantize("int8")
    assert [layer.quantization_mode for layer in inner.layers[:2]] == ["int8"] * 2
    close(reloaded(model, tmp_path)(np.array([[3, -1, 0, 5]])), expected, 2e-3)


def test_a_layer_shared_with_the_outside_is_guarded_only_inside():
    norm = layers.BatchNormalization(momentum=0)
    ksl.TimeDistributedFF(norm)(masked(column(1, 3, 8), [[1, 1, 0]]), training=True)
    close(norm.moving_mean, [2])
    norm(column(1, 3, 8)[0], training=True)
    close(norm.moving_mean, [4])


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="Torch's compiler")
def test_under_torch_compile():
    import torch

    norm = layers.BatchNormalization(momentum=0)
    layer = ksl.TimeDistributedFF(norm)
    layer.build((None, None, 1))
    torch.compile(layer, backend="eager")(masked(column(1, 3, 8), [[1, 1, 0]]), training=True)
    close(norm.moving_mean, [2])
