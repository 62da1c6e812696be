"""Random stacks of layers give the same outputs, loss and update with and without padding.

Set RANDOM_STACKS to try more of them.
"""

import os

import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlayers as ksl
from tests.helpers import (
    COMPILED,
    EAGER,
    FORMATS,
    assert_padding_is_ignored,
    input_for,
    no_lost_masks,
    normal,
    pick,
)

pytestmark = no_lost_masks

# Torch compiles nothing, and so has time for more.
SEEDS = range(int(os.getenv("RANDOM_STACKS", 12 if keras.backend.backend() == "torch" else 6)))
FILLS = [0.0, -1.0, np.nan]
ROWS, REAL_STEPS, STEPS = 3, 3, 6


def random_mask(rng):
    """A row padded on the right, one on the left, one anyhow, and an empty one, in any order."""
    right = np.arange(STEPS) < REAL_STEPS
    return rng.permutation([right, right[::-1], rng.permutation(right), np.zeros(STEPS, bool)])


def block_lstm(rng, data_format, **options):
    return ksl.BlockLSTM(
        2,
        use_peephole=pick(rng, False, True),
        peephole_initializer="random_normal",
        cell_clip=pick(rng, None, 0.5),
        data_format=data_format,
        **options,
    )


def per_step(rng, data_format):
    inner = pick(
        rng,
        lambda: layers.Dense(2, "tanh", bias_initializer="ones", activity_regularizer="l2"),
        lambda: keras.Sequential([layers.Dense(2, "tanh"), layers.BatchNormalization(epsilon=0.1)]),
    )
    return ksl.TimeDistributedFF(inner(), data_format=data_format)


def bidirectional(rng, data_format):
    return ksl.Bidirectional(block_lstm(rng, data_format), pick(rng, "concat", "sum", "mul", "ave"))


def stock(rng, data_format):
    if data_format != "channels_last":
        return ksl.MaskZero(block_lstm(rng, data_format), mask_value=7.0)
    layer = pick(rng, layers.LSTM, layers.GRU)(2, return_sequences=True)
    return pick(rng, ksl.Bidirectional, lambda layer: ksl.MaskZero(layer, mask_value=7.0))(layer)


def random_stack(rng, data_format, fill):
    kinds = (block_lstm, per_step, per_step, bidirectional, stock)
    stack = [pick(rng, *kinds)(rng, data_format) for _ in range(rng.integers(2, 4))]
    wrapped = pick(rng, None, stack[0], "all")
    if wrapped == "all":
        wrapped, stack = keras.Sequential(stack), []
    elif wrapped is not None:
        stack = stack[1:]
    ending = pick(
        rng,
        lambda: [],
        lambda: [],
        lambda: [ksl.LastTimeStep(data_format=data_format)],
        lambda: [ksl.LastTimeStep(block_lstm(rng, data_format, go_backwards=True))],
    )
    return [ksl.MaskZero(wrapped, fill, data_format=data_format), *stack, *ending()]


@pytest.mark.parametrize("seed", SEEDS)
def test_padding_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    data_format, fill = FORMATS[seed % 3], FILLS[(seed + seed // 3) % 3]
    x = normal(ROWS, REAL_STEPS, 2, seed=seed)
    outputs = inputs = input_for(x, data_format)
    for layer in random_stack(rng, data_format, fill):
        outputs = layer(outputs)
    runs = [EAGER, COMPILED[seed % len(COMPILED)]]
    model = keras.Model(inputs, outputs)
    assert_padding_is_ignored(model, x, random_mask(rng), fill, data_format, runs)
