import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import (
    COMPILED,
    MASK,
    array,
    assert_same_step,
    close,
    compile_for_steps,
    dtype_of,
    model_of,
    no_lost_masks,
    normal,
    padded,
    training_step,
)
from tests.lstm.reference import compiled, numpy_lstm

pytestmark = no_lost_masks

OPTIONS = {"use_peephole": True, "cell_clip": 0.6, "forget_bias": 0.5}


def randomised(layer):
    layer.set_weights([normal(*w.shape, seed=i) for i, w in enumerate(layer.weights)])
    return layer


def test_steps_equal_tensorflows_op():
    weights = {"w": normal(5, 12), "b": normal(12)}
    weights |= {name: normal(3, seed=i) for i, name in enumerate(("wci", "wcf", "wco"))}
    cell = ksl.BlockLSTMCell(3, **OPTIONS)
    cell.set_tf_weights(**weights)
    states, (h, c) = None, np.zeros((2, 4, 3), "float32")
    for x in normal(3, 4, 2):
        _, c, *_, h = tf.raw_ops.LSTMBlockCell(x=x, cs_prev=c, h_prev=h, **weights, **OPTIONS)
        y, states = cell(x, states)
        close(ops.stack([y, *states]), np.stack([h, h, c]))


@pytest.mark.one_backend
def test_without_its_options_it_is_keras_own_cell():
    x, stock = normal(2, 4, 2), layers.RNN([layers.LSTMCell(3), layers.LSTMCell(2)])
    ours = layers.RNN([ksl.BlockLSTMCell(units, forget_bias=0) for units in (3, 2)])
    expected, _ = stock(x), ours(x)
    ours.set_weights(stock.get_weights())
    close(ours(x), expected)


@pytest.mark.one_backend
def test_in_our_wrappers_it_trains_as_block_lstm_does():
    def model_with(layer):
        both = ksl.LastTimeStep(ksl.Bidirectional(layer))
        model = randomised(model_of(ksl.MaskZero(both, np.nan)))
        compile_for_steps(model, **COMPILED[-1])
        return model

    loop = layers.RNN(ksl.BlockLSTMCell(3, **OPTIONS), return_sequences=True)
    x, y = padded(normal(3, 3, 2), MASK, np.nan), normal(4, 6)
    step, expected = (
        training_step(model_with(layer), x, y) for layer in (loop, ksl.BlockLSTM(3, **OPTIONS))
    )
    assert_same_step(step, expected)


@pytest.mark.one_backend
def test_a_decoder_in_a_functional_model():
    cell, x, state = ksl.BlockLSTMCell(2, **OPTIONS), keras.Input((2,)), keras.Input((2,))
    y, states = cell(x, [state, -state])
    model = randomised(keras.Model([x, state], cell(y, states)[0]))
    x, state = normal(2, 3, 2)
    close(model.predict_on_batch([x, state]), cell(*cell(x, [state, -state]))[0])


@pytest.mark.one_backend
@pytest.mark.parametrize("kind", ["dropout", "recurrent_dropout"])
def test_dropout_holds_for_a_sequence_and_no_longer(kind):
    x, cell = np.tile(normal(1, 4, 1), (40, 1, 1)), ksl.BlockLSTMCell(1, seed=1, **{kind: 0.5})
    loop = layers.RNN(cell, return_sequences=True)
    loop.build(x.shape)
    randomised(cell)

    def expected(factor):
        weights = cell.get_weights()
        weights[kind == "recurrent_dropout"] *= factor
        return numpy_lstm(x, np.ones((40, 4)), *np.zeros((2, 40, 1)), *weights)[0]["h"]

    first, second = (array(loop(x, training=True)) for _ in range(2))
    kept = np.isclose(first, expected(2), atol=1e-5).all(axis=(1, 2), keepdims=True)
    assert 5 < kept.sum() < 35
    close(first, np.where(kept, expected(2), expected(0)))
    assert not np.allclose(first, second)
    close(loop(x), expected(1))
    steps = [array(cell(x[:, 0], [x[:, 0]] * 2, training=True)[0]) for _ in range(2)]
    assert not np.allclose(*steps)


def test_dropout_trains_compiled_in_a_stack():
    cells = [ksl.BlockLSTMCell(2, dropout=0.5, recurrent_dropout=0.5) for _ in range(2)]
    model = model_of(ksl.MaskZero(layers.RNN(cells), np.nan))
    compile_for_steps(model, **COMPILED[-1])
    x, y = padded(normal(3, 3, 2), MASK, np.nan), normal(4, 2)
    first, second = (training_step(model, x, y)[0] for _ in range(2))
    assert np.isfinite([first, second]).all()
    assert first != second


def test_mixed_precision_stays_close():
    x, loops = normal(2, 9, 2), []
    for dtype in "float32", "mixed_float16":
        loops.append(layers.RNN(ksl.BlockLSTMCell(3, dtype=dtype, **OPTIONS), dtype=dtype))
        loops[-1].build(x.shape)
    exact, half = (compiled(randomised(loop))(x) for loop in loops)
    assert dtype_of(half) == "float16"
    close(half, exact, 5e-3)


@pytest.mark.one_backend
def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"`return_sequences`\. Give it to the `keras.layers.RNN`"):
        ksl.BlockLSTMCell(2, return_sequences=True)
    with pytest.raises(ValueError, match=r"`inputs` must be one step.*\(2, 5, 3\)"):
        ksl.BlockLSTMCell(2)(normal(2, 5, 3))
    for x in normal(2, 3), keras.Input((3,)):
        with pytest.raises(ValueError, match=r"`states` must be \[h, c\]"):
            ksl.BlockLSTMCell(2)(x, states=[normal(2, 2)])
