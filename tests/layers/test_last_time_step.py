import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from keras_seqlayers import LastTimeStep, MaskZero
from tests.helpers import (
    FORMATS,
    MASK,
    ROWS,
    array,
    assert_padding_is_ignored,
    both_lstms,
    close,
    column,
    dtype_of,
    in_format,
    mask_in_format,
    mask_list,
    masked,
    model_of,
    no_lost_masks,
    normal,
    padded,
    padded_like,
    reloaded,
)

pytestmark = no_lost_masks

X = normal(3, 3, 2)


@pytest.mark.parametrize("data_format", FORMATS)
def test_the_case_that_deeplearning4j_tests(data_format):
    x, mask = normal(3, 6, 2), np.arange(6) < np.array([[3], [4], [5]])
    layer, formatted = LastTimeStep(data_format=data_format), in_format(x, data_format)
    close(layer(formatted, mask=mask_in_format(mask, data_format)), x[[0, 1, 2], [2, 3, 4]])
    close(layer(formatted), x[:, 5])


def test_last_step_under_any_mask():
    mask = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]], bool)
    close(ksl.LastTimeStep()(column(1, 2, 3, 4).repeat(4, 0), mask=mask), [[2], [4], [3], [0]])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "int32"), ((), "bool"), ((2,), "uint8"), ((2, 3), "float16")]
)
def test_any_rank_and_dtype(shape, dtype):
    x = np.abs(3 * normal(3, 3, *shape)).astype(dtype)
    outputs = LastTimeStep()(masked(padded(x, MASK, 7), MASK))
    assert dtype_of(outputs) == dtype
    close(outputs, padded(x[:, -1:], ROWS[:, None], 0)[:, 0], 0)
    assert mask_list(outputs) is None


def test_no_steps_and_no_mask_give_zeros():
    close(LastTimeStep()(normal(2, 0, 3)), np.zeros((2, 3)))


def test_further_axes_of_a_nested_mask_go_on():
    mask = np.array([[[1, 1], [1, 0], [0, 0]]], bool)
    outputs = LastTimeStep()(masked(np.arange(6.0, dtype="float32").reshape(1, 3, 2, 1), mask))
    close(outputs[0, 0], [2])
    assert mask_list(outputs) == [[1, 0]]


SEQUENCE_LAYERS = {
    "BlockLSTM": lambda: ksl.BlockLSTM(2),
    "LSTM": lambda: layers.LSTM(2, return_sequences=True),
    "backward GRU": lambda: layers.GRU(2, return_sequences=True, go_backwards=True),
    "Bidirectional": lambda: layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True)),
    "model": lambda: keras.Sequential([layers.GRU(2, return_sequences=True), layers.Dense(2)]),
}


@pytest.mark.parametrize("make", SEQUENCE_LAYERS.values(), ids=SEQUENCE_LAYERS)
def test_with_mask_zero_in_any_order(make, tmp_path):
    layer, x = make(), keras.Input((None, 2))
    outputs = [
        LastTimeStep(MaskZero(layer, np.nan))(x),
        MaskZero(LastTimeStep(layer), np.nan)(x),
        LastTimeStep(layer)(MaskZero(None, np.nan)(x)),
        LastTimeStep()(MaskZero(layer, np.nan)(x)),
    ]
    model, expected = (
        reloaded(keras.Model(x, outputs), tmp_path),
        padded_like(layer(X)[:, -1], MASK),
    )
    for output in model.predict_on_batch(padded(X, MASK, np.nan)):
        close(output, expected)


@pytest.mark.parametrize("nest", [(LastTimeStep, MaskZero), (MaskZero, LastTimeStep)])
@both_lstms
def test_states_pass_through_both_wrappers(nest, lstm):
    layer = lstm(2, return_sequences=True, return_state=True)
    inputs = [keras.Input((None, 2)), keras.Input((2,)), keras.Input((2,))]
    model = keras.Model(inputs, nest[0](nest[1](layer))(inputs[0], initial_state=inputs[1:]))
    states = [normal(4, 2), normal(4, 2, seed=1)]
    last, h, c = model.predict_on_batch([padded(X, MASK, 0), *states])
    expected = layer(X, initial_state=[ops.convert_to_tensor(state[ROWS]) for state in states])
    close(last, padded_like(expected[1], MASK))
    close(h[ROWS], expected[1])
    close(c[ROWS], expected[2])


@pytest.mark.parametrize(
    "rnn", [lambda: ksl.BlockLSTM(2), lambda: MaskZero(layers.LSTM(2, return_sequences=True), 9)]
)
def test_mask_is_honoured_beside_an_initial_state(rnn):
    layer, state = LastTimeStep(rnn()), [normal(1, 2), normal(1, 2, seed=1)]
    last = layer(masked(column(1, 2, 0), [[1, 1, 0]]), initial_state=state)
    close(last, layer(column(1, 2), initial_state=state))


@both_lstms
def test_nan_under_the_mask_stays_out_of_the_weights(lstm):
    class NanIsPadding(layers.Identity):
        def compute_mask(self, inputs, mask=None):
            return ops.equal(inputs, inputs)[..., 0]

    model = model_of(NanIsPadding(), LastTimeStep(lstm(2, return_sequences=True)), shape=(None, 1))
    assert_padding_is_ignored(model, column(1), np.array([[True, False]]))


def test_every_gate_is_reduced_and_lengths_count_as_a_mask():
    lstm = ksl.BlockLSTM(2, return_gates=True)
    last, gates = LastTimeStep(lstm)(X, sequence_length=[3, 1, 0]), lstm(X)
    assert last.keys() == gates.keys()
    for name, gate in gates.items():
        close(last[name], [array(gate)[0, 2], array(gate)[1, 0], np.zeros(2)])


def test_cross_entropy_is_finite_on_an_empty_row():
    head = ksl.TimeDistributedFF(layers.Dense(3, "softmax"))
    outputs = model_of(MaskZero(), LastTimeStep(head))(padded(X, MASK, 0))
    close(outputs, padded_like(head(X)[:, -1], MASK))
    assert np.isfinite(array(keras.losses.categorical_crossentropy(np.eye(4, 3), outputs))).all()


@pytest.mark.parametrize("data_format", FORMATS)
def test_the_format_is_found_through_any_nesting(data_format):
    lstm = ksl.Bidirectional(ksl.BlockLSTM(2, data_format=data_format))
    inner = MaskZero(keras.Sequential([layers.Dropout(0.5), lstm]))
    assert LastTimeStep(inner).data_format == data_format
    other = FORMATS[FORMATS.index(data_format) - 1]
    with pytest.raises(ValueError, match=f"`data_format`.*{data_format}.*Received.*{other}"):
        LastTimeStep(inner, data_format=other)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: LastTimeStep(layers.LSTM(1)), "return_sequences=True"),
        (lambda: LastTimeStep(MaskZero(LastTimeStep())), "removes the time axis"),
        (lambda: LastTimeStep(layers.Lambda(lambda x: x[:, 0]))(X), r"shapes \[\(3, 2\)\]"),
        (
            lambda: LastTimeStep(layers.Lambda(lambda x: x[:, 1:]))(masked(column(1, 2), [[1, 0]])),
            "must keep the length",
        ),
    ],
)
def test_a_layer_that_gives_no_usable_sequence_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
