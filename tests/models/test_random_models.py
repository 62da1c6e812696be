"""Random models, losses and metrics, on lists and on padded arrays, against each row alone."""

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics, ops

import keras_seqlayers as ksl
from tests.helpers import about, about_each, array, once, padded, pick
from tests.rows import build, draw, scores

STAGES = [
    lambda h: h + layers.Dense(3, "tanh")(h),
    lambda h: layers.Conv1D(3, 3, padding="same")(h),
    lambda h: layers.Conv1D(3, 2, strides=2, padding="same")(h),
    lambda h: layers.MaxPooling1D(2, padding="same")(h),
    lambda h: h - ops.mean(h, axis=1, keepdims=True) / 2,
    lambda h: layers.Attention()([h, h]),
    lambda h: layers.LayerNormalization()(h),
    lambda h: ksl.BlockLSTM(3)(h),
    lambda h: ksl.Bidirectional(ksl.BlockLSTM(3), "sum")(h),
    lambda h: layers.GRU(3, return_sequences=True)(h),
]
ENDS = [layers.Identity, layers.Identity, layers.GlobalAveragePooling1D, ksl.LastTimeStep]
# The activation, a loss, metrics, and how to make targets of normal numbers.
HEADS = [
    (None, losses.Huber, [metrics.RootMeanSquaredError, metrics.R2Score], lambda y: y),
    (None, losses.CosineSimilarity, [metrics.MeanAbsoluteError], lambda y: y),
    ("sigmoid", losses.BinaryCrossentropy, [metrics.AUC, metrics.Recall], lambda y: 1.0 * (y > 0)),
    (
        "softmax",
        losses.SparseCategoricalCrossentropy,
        [metrics.SparseCategoricalAccuracy, metrics.SparseCategoricalCrossentropy],
        lambda y: y.argmax(-1),
    ),
]


def scattered(rng, rows, total):
    """A mask with the rows' steps at random places, and then an empty row."""
    mask = np.zeros((len(rows) + 1, total), bool)
    for real, row in zip(mask, rows, strict=False):
        real[rng.permutation(total)[: len(row)]] = True
    return mask


@pytest.mark.parametrize("seed", [0, 1, *once(*range(2, 30))])
def test_every_figure_is_that_of_the_rows_alone(seed):
    rng = np.random.default_rng(seed)
    activation, loss, kinds, targets_of = pick(rng, *HEADS)

    def body(h):
        for _ in range(rng.integers(1, 4)):
            h = pick(rng, *STAGES)(h)
        return layers.Dense(3, activation)(pick(rng, *ENDS)()(h))

    model, alone = build(body)
    x = draw(3, rng.choice([1, 2, 5], 6) if seed < 2 else rng.integers(1, 9, 6), seed)
    outputs = alone(x)
    y = [targets_of(rng.normal(size=row.shape)) for row in outputs]
    weights = rng.uniform(0.5, 2, len(x))
    has_time = outputs[0].ndim > 1
    join = np.concatenate if has_time else np.stack
    flat = (
        join(y),
        join(outputs),
        np.repeat(weights, [len(row) if has_time else 1 for row in outputs]),
    )
    want = [loss()(*flat), *(kind()(*flat[:2]) for kind in kinds), kinds[0]()(*flat)]
    want = list(map(float, want))

    def compiled(model):
        options = {"metrics": [kind() for kind in kinds], "weighted_metrics": [kinds[0](name="w")]}
        model.compile(keras.optimizers.SGD(0.0), loss(), **options)
        return model

    about_each(model.predict(x, batch_size=3, verbose=0), outputs)
    history = compiled(model).fit(x, y, 3, verbose=0, sample_weight=list(weights)).history
    about(
        [history[name][0] for name in ("loss", *(m.name for m in model.metrics[1].metrics))],
        want,
        1e-3,
    )

    masked = compiled(
        ksl.Sequential([keras.Input((None, 3)), ksl.MaskZero(mask_value=np.nan), model])
    )
    x = padded(np.concatenate(x)[None], scattered(rng, x, 11), np.nan)
    if has_time:
        y = padded(np.concatenate(y)[None], array(ksl.mask_of(masked(x))), -100)
    else:
        y = np.stack([*y, np.full_like(y[0], -100)])
    size = int(rng.choice([1, 7] if seed < 2 else range(1, 8)))
    about(scores(masked, x, y, batch_size=size, sample_weight=np.r_[weights, np.nan]), want, 1e-3)
