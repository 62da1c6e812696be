"""The states and the reversed outputs of recurrent layers in a wrapper."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from keras_seqlayers import MaskZero
from tests.helpers import (
    MASK,
    array,
    close,
    column,
    mask_list,
    no_lost_masks,
    normal,
    padded,
    reloaded,
)

pytestmark = no_lost_masks

X = normal(3, 3, 2)
RECURRENT = {
    "BlockLSTM": (lambda **options: ksl.BlockLSTM(2, **options), 2),
    "LSTM": (lambda **options: layers.LSTM(2, **options), 2),
    "GRU": (lambda **options: layers.GRU(2, **options), 1),
    "Bidirectional": (lambda **options: layers.Bidirectional(layers.GRU(2, **options)), 2),
}


@pytest.mark.parametrize(("make", "count"), RECURRENT.values(), ids=RECURRENT)
def test_states_go_in_and_come_out(make, count, tmp_path):
    layer = make(return_sequences=True, return_state=True)
    inputs = [keras.Input((None, 2))] + [keras.Input((2,)) for _ in range(count)]
    model = keras.Model(inputs, MaskZero(layer)(inputs[0], initial_state=inputs[1:]))
    states, rows = [normal(4, 2, seed=seed) for seed in range(count)], MASK.any(1)
    outputs = reloaded(model, tmp_path)([padded(X, MASK, 0), *states])
    assert [mask_list(y) for y in outputs] == [MASK.tolist()] + [None] * count

    expected = layer(X, initial_state=[ops.convert_to_tensor(state[rows]) for state in states])
    close(outputs[0], padded(array(expected[0]), MASK, 0))
    for final, expected_final, initial in zip(outputs[1:], expected[1:], states, strict=True):
        close(array(final)[rows], expected_final)
        close(array(final)[~rows], initial[~rows])


@pytest.mark.parametrize(("make", "count"), RECURRENT.values(), ids=RECURRENT)
def test_final_output_of_an_empty_row_is_its_initial_state(make, count):
    states = [np.full((1, 2), 0.5, "float32") for _ in range(count)]
    outputs = MaskZero(make(return_sequences=False))(column(0, 0), initial_state=states)
    close(outputs, np.full(outputs.shape, 0.5))
    assert mask_list(outputs) is None


@pytest.mark.parametrize("name", ["BlockLSTM", "GRU"])
def test_the_mask_is_reversed_with_the_output(name):
    layer = RECURRENT[name][0](return_sequences=True, go_backwards=True)
    outputs = MaskZero(layer)(padded(X, MASK, 0))
    assert mask_list(outputs) == MASK[:, ::-1].tolist()
    close(outputs, padded(array(layer(X)), MASK[:, ::-1], 0))


def test_video_through_a_recurrent_convolution():
    layer, video = layers.ConvLSTM1D(2, 2, return_sequences=True), normal(3, 3, 3, 1)
    close(MaskZero(layer)(padded(video, MASK, 0)), padded(array(layer(video)), MASK, 0))
