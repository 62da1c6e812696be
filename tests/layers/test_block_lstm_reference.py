"""BlockLSTM against TensorFlow's ops, published numbers and stock Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_seqlayers import BlockLSTM
from tests.lstm.reference import GATES, assert_close, compiled, normal


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 3), st.integers(1, 4), st.integers(1, 4)),
    version=st.sampled_from([1, 2]),
    peephole=st.booleans(),
    forget_bias=st.sampled_from([0.0, 1.0, -0.5]),
    clip=st.sampled_from([-1.0, 0.0, 0.4, 3.0]),
    skipped=st.integers(0, 2),
)
def test_seven_outputs_equal_the_op(sizes, version, peephole, forget_bias, clip, skipped):
    steps, batch, features, units = sizes
    rng, length = np.random.default_rng(sizes), max(steps - skipped, 0)
    x, (h, c) = normal(rng, steps, batch, features), 2 * normal(rng, 2, batch, units)
    weights = {"w": normal(rng, features + units, 4 * units), "b": normal(rng, 4 * units)}
    weights |= {name: normal(rng, units) for name in ("wci", "wcf", "wco")}
    options = {"use_peephole": peephole, "cell_clip": clip}
    arguments = {"seq_len_max": length, "x": x, "cs_prev": c, "h_prev": h, **weights, **options}
    if version == 1:
        outputs, order = tf.raw_ops.BlockLSTM(**arguments, forget_bias=forget_bias), "icfo"
    else:
        outputs, order, forget_bias = tf.raw_ops.BlockLSTMV2(**arguments), "ifco", 0.0
    # Past `seq_len_max`, five of the op's outputs are uninitialised.
    ran = np.arange(steps)[:, None, None] < length
    expected = {name: np.where(ran, y, 0) for name, y in zip(GATES, outputs, strict=True)}

    for gates in (True, False):
        layer = BlockLSTM(
            units, forget_bias=forget_bias, return_gates=gates, data_format="time_major", **options
        )
        layer.set_tf_weights(**weights, gate_order=order)
        actual = layer(x, initial_state=[h, c], sequence_length=length)
        assert_close(actual, expected if gates else expected["h"])


@pytest.mark.parametrize(
    ("options", "order", "cs", "h"),
    [
        ({"cell_clip": 3}, "icfo", [3.0, 1.615237, 1.714934], [0.595727, 0.301793, 0.692747]),
        ({"cell_clip": -1}, "icfo", [3.251215, 1.758148, 1.840942], [0.596895, 0.307986, 0.703732]),
        (
            {"cell_clip": 3, "use_peephole": True},
            "icfo",
            [3.0, 2.623104, 2.925093],
            [0.308492, 0.117700, 0.428987],
        ),
        (
            {"forget_bias": 0},
            "ifco",
            [2.417169, 0.813918, 0.959211],
            [0.589241, 0.218654, 0.540164],
        ),
    ],
)
def test_golden_cases(options, order, cs, h):
    w, b = [[0.1, 0.2, 0.3, 0.4], [-0.5, 0.6, -0.7, 0.8]], [0.1, -0.2, 0.3, -0.4]
    x, state = np.float32([[[1], [-2], [3]]]), [np.float32([[0.5]]), np.float32([[4]])]
    layers = [BlockLSTM(1, return_gates=gates, **options) for gates in (True, False)]
    for layer in layers:
        layer.set_tf_weights(w, b, [0.3], [0.9], [-0.4], gate_order=order)
    gates, fast = layers[0](x, initial_state=state), compiled(layers[1])(x, initial_state=state)
    assert_close([gates["cs"], gates["h"], fast], list(np.reshape([cs, h, h], (3, 1, 3, 1))))


def test_the_step_that_deeplearning4j_tests():
    w = np.reshape(
        [
            [-0.61977, -0.5708851, -0.38089648, -0.07994056],
            [-0.31706482, 0.21500933, -0.35454142, -0.3239095],
            [-0.3177906, 0.39918554, -0.3115911, 0.540841],
            [0.38552666, 0.34270835, -0.63456273, -0.13917702],
            [-0.2985368, 0.343238, -0.3178353, 0.017154932],
            [-0.060259163, 0.28841054, -0.6257687, 0.65097713],
            [0.24375653, -0.22315514, 0.2033832, 0.24894875],
            [-0.2062299, -0.2242794, -0.3809483, -0.023048997],
            [-0.036284804, -0.46398938, -0.33979666, 0.67012596],
            [-0.42168984, 0.34208286, -0.0456419, 0.39803517],
        ],
        (5, 8),
    )
    expected = {
        "i": [0.27817473, 0.53092605],
        "cs": [-0.18100877, 0.19417824],
        "f": [0.73464274, 0.83901811],
        "o": [0.22481689, 0.52692068],
        "ci": [-0.65070170, 0.36573499],
        "co": [-0.17905743, 0.19177397],
        "h": [-0.04025514, 0.10104967],
    }
    layer = BlockLSTM(2, return_gates=True)
    layer.set_tf_weights(w, np.zeros(8))
    gates = layer(np.float32([[[0.7787856, 0.80119777, 0.72437465]]]))
    assert_close(gates, {name: np.float32([[values]]) for name, values in expected.items()})


@pytest.mark.parametrize("go_backwards", [False, True])
def test_takes_the_weights_of_a_stock_lstm(go_backwards):
    x = normal(np.random.default_rng(0), 2, 5, 3)
    options = {"go_backwards": go_backwards, "return_sequences": True, "return_state": True}
    stock, layer = keras.layers.LSTM(4, **options), BlockLSTM(4, forget_bias=0, **options)
    expected = stock(x)
    layer.build(x.shape)
    layer.set_weights(stock.get_weights())
    assert_close(layer(x), expected)
