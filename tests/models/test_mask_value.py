"""`from_keras` on a model that masks no steps, so that it must be told what padding is."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import close, once, randomise, reloaded
from tests.rows import draw, draw_ids, each_alone, pad

X = draw(3, (4, 2, 4))
IDS = [row + 1 for row in draw_ids(4, (4, 2, 4))]


class TransformerBlock(layers.Layer):
    """It has no config, and its constructor takes no name."""

    def __init__(self, width, inner):
        super().__init__()
        self.attention, self.inner = layers.MultiHeadAttention(1, width), inner
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        h = self.norms[0](x + self.attention(x, x))
        return self.norms[1](h + self.gain * self.inner(h))


def reviews():
    ids = keras.Input((None,), dtype="int32")
    return ids, layers.LSTM(2)(layers.Embedding(5, 3)(ids))


def masked_ids():
    ids = keras.Input((None,), dtype="int32")
    return ids, layers.LSTM(2)(layers.Embedding(5, 3)(layers.Masking()(ids)))


def transformer():
    ids = keras.Input((None,), dtype="int32")
    block = TransformerBlock(3, keras.Sequential([layers.Dense(4, "relu"), layers.Dense(3)]))
    return ids, layers.GlobalAveragePooling1D()(block(layers.Embedding(5, 3)(ids)))


def images(masks=False):
    x = keras.Input((3, None, 1))
    h = layers.Conv2D(2, 3, 2, "same")(layers.Masking()(x) if masks else x)
    return x, layers.GRU(2)(layers.Reshape((-1, 4))(layers.Permute((2, 1, 3))(h)))


@pytest.mark.parametrize(
    "make",
    [
        transformer,
        *once(reviews, masked_ids, images, lambda: images(True)),
    ],
)
def test_it_asks_for_the_value_where_the_model_masks_no_steps(make, tmp_path):
    stock = randomise(keras.Model(*make()))
    if stock.input.ndim == 2:
        rows = IDS
        x = pad(rows, left=True)
    else:
        rows, x = [row.T[..., None] for row in X], pad(X, left=True).swapaxes(1, 2)[..., None]
    with pytest.raises(ksl.PaddingError, match="mask_value=0"):
        ksl.from_keras(stock)
    safe, want = ksl.from_keras(stock, mask_value=0), each_alone(stock, rows)
    close(safe.predict_on_batch(x), want)
    assert not {id(weight) for weight in safe.weights} & set(map(id, stock.weights))
    if keras.backend.backend() != "torch":
        return
    close(ksl.from_keras(stock, mask_value=None).predict(rows, verbose=0), want)
    ksl.check_padding(safe, rows[0][None])
    if make is transformer:
        close(ksl.MaskZero(stock, mask_value=0)(x), want)
        return
    clone = keras.models.clone_model(safe)
    clone.set_weights(safe.get_weights())
    for copy in clone, reloaded(safe, tmp_path), ksl.from_keras(safe):
        close(copy(x), want)


@pytest.mark.one_backend
def test_a_value_masks_a_step_only_if_all_inputs_that_it_joins_have_it():
    ids, flags = keras.Input((None,), dtype="int32"), keras.Input((None, 1))
    joined = layers.concatenate([layers.Embedding(5, 2)(ids), flags])
    stock = keras.Model([ids, flags], layers.LSTM(2)(joined))
    x = [np.array([[3, 1]]), np.float32([[[0], [1]]])]
    close(ksl.from_keras(stock, mask_value=0)([pad(list(each)) for each in x]), stock(x))


class Positions(keras.Layer):
    def __init__(self, most, **kwargs):
        super().__init__(**kwargs)
        self.words, self.places = layers.Embedding(5, 3, mask_zero=True), layers.Embedding(most, 3)

    def call(self, ids):
        return self.words(ids) + self.places(ops.arange(ops.shape(ids)[-1]))


@pytest.mark.one_backend
@pytest.mark.parametrize("most", [8, 40])
def test_a_table_of_positions_of_any_size_gets_the_real_steps_first(most):
    ids = keras.Input((None,), dtype="int32")
    stock = randomise(keras.Model(ids, layers.GlobalAveragePooling1D()(Positions(most)(ids))))
    with pytest.raises(ksl.PaddingError, match="mask_value=0"):
        ksl.from_keras(stock)
    close(ksl.from_keras(stock, mask_value=0)(pad(IDS, left=True)), each_alone(stock, IDS))
