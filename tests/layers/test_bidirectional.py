import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_seqlayers import Bidirectional, BlockLSTM, MaskZero
from tests.helpers import (
    MASK,
    ROWS,
    array,
    assert_padding_is_ignored,
    close,
    mask_list,
    masked,
    model_of,
    no_lost_masks,
    normal,
    padded,
    reloaded,
)

# Keras 3.16's own Bidirectional warns that it drops the mask.
pytestmark = [no_lost_masks, pytest.mark.filterwarnings("ignore:Layer 'stock'")]

X = normal(3, 3, 2)
MERGES = {
    "concat": lambda forward, backward: [np.concatenate([forward, backward], -1)],
    "sum": lambda forward, backward: [forward + backward],
    "mul": lambda forward, backward: [forward * backward],
    "ave": lambda forward, backward: [(forward + backward) / 2],
    None: lambda forward, backward: [forward, backward],
}


def by_hand(layer, merge_mode, states):
    """The two directions on the unpadded rows: their merged outputs, then their states."""
    forward, backward = (
        [array(y) for y in part(X, initial_state=[state[ROWS] for state in its_states])]
        for part, its_states in (
            (layer.forward_layer, states[:2]),
            (layer.backward_layer, states[2:]),
        )
    )
    in_order = backward[0][:, ::-1] if layer.return_sequences else backward[0]
    return MERGES[merge_mode](forward[0], in_order), forward[1:] + backward[1:]


@pytest.mark.parametrize("merge_mode", MERGES)
@pytest.mark.parametrize("return_sequences", [True, False])
@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_merge_modes_with_masks_and_states(stock, return_sequences, merge_mode):
    lstm = BlockLSTM(2, return_sequences=return_sequences, return_state=True)
    if stock:
        layer = layers.Bidirectional(lstm, merge_mode, name="stock")
    else:
        layer = Bidirectional(lstm, merge_mode)
    states = [normal(4, 2, seed=seed) for seed in range(4)]
    outputs = layer(padded(X, MASK, np.nan), mask=MASK, initial_state=states)
    merged, final = by_hand(layer, merge_mode, states)
    for output, expected in zip(outputs, merged + final, strict=True):
        if expected.ndim == 3:
            close(output, padded(expected, MASK, 0))
        else:
            close(array(output)[ROWS], expected)
        if not stock:
            assert mask_list(output) == (MASK.tolist() if expected.ndim == 3 else None)
    symbolic = layer(keras.Input((5, 2), batch_size=4))
    assert [y.shape for y in symbolic] == [tuple(y.shape) for y in outputs]


def test_keras_own_trains_and_saves_around_a_block_lstm(tmp_path):
    layer = layers.Bidirectional(BlockLSTM(2, use_peephole=True))
    model = reloaded(model_of(MaskZero(layer, np.nan)), tmp_path)
    close(model(X), layer(X))
    assert_padding_is_ignored(model, X)


@pytest.mark.parametrize("rnn", [layers.LSTM, layers.GRU])
def test_it_equals_keras_own_around_stock_layers(rnn, tmp_path):
    stock = model_of(layers.Bidirectional(rnn(2, return_sequences=True)))
    ours = model_of(MaskZero(None, np.nan), Bidirectional(rnn(2, return_sequences=True)))
    ours.set_weights(stock.get_weights())
    outputs = reloaded(ours, tmp_path).predict_on_batch(padded(X, MASK, np.nan))
    close(outputs, padded(stock.predict_on_batch(X), MASK, 0))


def test_stacked_bidirectional_lstms():
    stack = [Bidirectional(lstm(2, return_sequences=True)) for lstm in (layers.LSTM, BlockLSTM)]
    model = model_of(layers.Masking(), *stack)
    x = normal(1, 3, 2)
    close(model(np.pad(x, [(0, 0), (0, 2), (0, 0)]))[:, :3], model(x))


def test_a_built_layer_keeps_its_weights_and_the_backward_one_may_differ(tmp_path):
    forward, backward = BlockLSTM(2), BlockLSTM(3, go_backwards=True)
    expected = np.concatenate([array(forward(X)), array(backward(X))[:, ::-1]], -1)
    close(
        reloaded(model_of(Bidirectional(forward, backward_layer=backward)), tmp_path)(X), expected
    )
    layer = Bidirectional(forward)
    close(layer(X)[..., :2], expected[..., :2])
    assert (array(layer.backward_layer.kernel) != array(forward.kernel)).all()


def test_lengths_combine_with_an_attached_mask_and_gates_are_merged():
    layer = Bidirectional(BlockLSTM(2, return_gates=True))
    gates = layer(masked(X[:1], [[0, 1, 1]]), sequence_length=ops.convert_to_tensor([2]))
    for name, expected in layer(X[:1, 1:2]).items():
        assert mask_list(gates[name]) == [[0, 1, 0]]
        close(gates[name], np.pad(array(expected), [(0, 0), (1, 1), (0, 0)]))


def with_backward(merge_mode="concat", units=2, **options):
    return Bidirectional(BlockLSTM(2), merge_mode, BlockLSTM(units, go_backwards=True, **options))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Bidirectional(layers.Dense(1)), "`layer` must be a recurrent layer"),
        (lambda: Bidirectional(BlockLSTM(2), "max"), "`merge_mode` must be one of.*'max'"),
        (lambda: Bidirectional(BlockLSTM(2), "sum", BlockLSTM(2)), "differ in `go_backwards`"),
        (lambda: with_backward(return_state=True), "return_state=False.*return_state=True"),
        (lambda: with_backward(data_format="time_major"), "channels_last.*time_major"),
        (lambda: with_backward("sum", units=1)(X), r"one shape.*\(3, 3, 2\) and \(3, 3, 1\)"),
        (lambda: with_backward()(X, initial_state=[X[0]] * 3), "`initial_state` must list"),
        (
            lambda: Bidirectional(layers.GRU(1))(X, sequence_length=2),
            "`sequence_length` works only",
        ),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        attempt()


def test_a_built_layer_stays_shared_with_the_model_after_reloading(tmp_path):
    x, lstm = normal(2, 3, 2), BlockLSTM(2)
    lstm.build(x.shape)
    model = keras.Sequential([keras.Input((None, 2)), lstm, Bidirectional(lstm)])
    loaded = reloaded(model, tmp_path)
    assert loaded.layers[0] is loaded.layers[1].forward_layer
    close(loaded(x), model(x))
