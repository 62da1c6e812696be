import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlayers as ksl
from tests.helpers import (
    MASK,
    about_each,
    close,
    mask_list,
    masked,
    no_lost_masks,
    normal,
    reloaded,
)
from tests.rows import build, draw, draw_ids, mse, pad, scores

pytestmark = no_lost_masks


def test_it_repeats_at_real_steps_and_passes_the_mask_on():
    vector, sequence = normal(4, 2), np.full((4, 5, 3), np.nan, "float32")
    layer = ksl.RepeatOverTime()
    for output in layer([vector, masked(sequence, MASK)]), layer([vector, sequence], mask=MASK):
        close(output, vector[:, None] * MASK[..., None])
        assert mask_list(output) == MASK.tolist()
    close(layer([vector, sequence]), np.repeat(vector[:, None], 5, 1))
    for inputs in sequence, [vector], [vector[:3], sequence]:
        with pytest.raises(ValueError, match=r"must be `\[vector, sequence\]`"):
            ksl.RepeatOverTime()(inputs)


def autoencoder(x):
    code = ksl.BlockLSTM(2, return_sequences=False)(x)
    return layers.Dense(3)(ksl.BlockLSTM(2)(ksl.RepeatOverTime()([code, x])))


def test_an_autoencoder_counts_real_steps_only(tmp_path):
    x, (model, alone) = draw(3), build(autoencoder)
    model.compile(loss="mse")
    close(scores(reloaded(model, tmp_path), x, x), mse(alone(x), x))

    plain, alone = build(lambda x: autoencoder(ksl.MaskZero()(x)), cls=keras.Model)
    plain.compile(loss="mse")
    close(plain.test_on_batch(pad(x, left=True), pad(x, left=True)), mse(alone(x), x))


def test_static_features_beside_nested_ids():
    def body(static, ids):
        words = ksl.TimeDistributedFF(layers.GlobalMaxPooling1D())(layers.Embedding(5, 2)(ids))
        both = layers.Concatenate()([words, ksl.RepeatOverTime()([static, ids])])
        return layers.Conv1D(2, 3, padding="same")(both)

    model, alone = build(body, keras.Input((2,)), keras.Input((None, None), dtype="int32"))
    data = normal(2, 2), [np.array(draw_ids(5, (3, 3))), np.array(draw_ids(5, (2, 2, 2, 2)))]
    about_each(model.predict(data, verbose=0), alone(*data))
