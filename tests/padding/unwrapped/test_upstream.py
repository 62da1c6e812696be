"""With no wrapper, a layer of ours takes a lost mask back, or refuses."""

import zipfile

import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlayers as ksl
from tests.helpers import (
    COMPILED,
    EAGER,
    MASK,
    ROWS,
    array,
    assert_padding_is_ignored,
    close,
    normal,
    padded,
    reloaded,
)
from tests.padding.unwrapped.stages import REFUSED, RIGHT, dense, gated

X = normal(3, 3, 2)


def around(between):
    x = keras.Input((None, 2))
    h = ksl.TimeDistributedFF(dense())(ksl.MaskZero(mask_value=np.nan)(x))
    return keras.Model(x, ksl.BlockLSTM(2, return_sequences=False, name="reader")(between(h)))


@pytest.mark.parametrize("name", RIGHT)
def test_the_mask_is_taken_back(name):
    # Eager code is the quicker on TensorFlow. In a graph, Keras's `TimeDistributed` is wrong there.
    is_eager = keras.backend.backend() == "tensorflow" and name != "gated"
    assert_padding_is_ignored(around(RIGHT[name]), X, runs=[EAGER] if is_eager else COMPILED[:1])


def test_the_way_back_to_the_mask_is_saved(tmp_path):
    model = around(gated)
    close(array(reloaded(model, tmp_path)(padded(X, MASK, np.nan)))[ROWS], model(X))


@pytest.mark.parametrize("name", REFUSED)
def test_what_lets_padding_in_is_named_and_a_wrapper_cures_it(name):
    model, x = around(REFUSED[name]), padded(X, MASK, np.nan)
    with pytest.raises(ksl.PaddingError, match=rf"'reader'.*\({name}\).*MaskZero"):
        model.predict_on_batch(x)
    for safe in ksl.MaskZero(model, None), ksl.from_keras(model):
        close(array(safe(x))[ROWS], safe(X))


def test_a_user_can_say_where_a_mask_ends():
    convolution = layers.Conv1D(2, 3, padding="same")
    model = around(lambda h: convolution(ksl.MaskZero(mask_value=None, keep_mask=False)(h)))
    steps = padded(array(model.layers[2](X)), MASK, 0)
    close(model(padded(X, MASK, np.nan)), model.get_layer("reader")(convolution(steps)))


@pytest.mark.parametrize("masked", [False, True])
def test_a_format_that_contradicts_the_input_is_refused(masked):
    x = keras.Input((2, None))
    x = ksl.MaskZero(data_format="channels_first")(x) if masked else x
    with pytest.raises(ksl.PaddingError, match=r"'last'.*channels_last.*axes \(0, 2\)"):
        ksl.LastTimeStep(name="last")(ksl.BlockLSTM(3, data_format="channels_first")(x))


@pytest.mark.one_backend
def test_a_refusal_is_not_saved_but_worded_again(tmp_path):
    stack = [ksl.MaskZero(), layers.Conv1D(2, 3, name="mixer"), ksl.BlockLSTM(2)]
    keras.Sequential([keras.Input((None, 2)), *stack]).save(tmp_path / "stack.keras")
    x = keras.Input((None, 2))
    keras.Model(x, stack[2](stack[1](stack[0](x)))).save(tmp_path / "graph.keras")
    for path in tmp_path.iterdir():
        assert "padding, and" not in zipfile.Path(path, "config.json").read_text()
        with pytest.raises(ksl.PaddingError, match="'mixer'"):
            keras.saving.load_model(path)(np.ones((1, 4, 2), "float32"))


@pytest.mark.one_backend
def test_each_residual_block_adds_the_same_few_nodes():
    def size(blocks):
        h = ksl.MaskZero()(x := keras.Input((None, 2)))
        for _ in range(blocks):
            h = h + ksl.BlockLSTM(2)(h)
        return len(keras.Model(x, ksl.LastTimeStep()(h)).operations)

    first, second, third = map(size, (5, 10, 15))
    assert third - second == second - first
