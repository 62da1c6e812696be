"""Random graphs give the outputs, loss and update of the unpadded run, or are refused.

`KSL_GRAPH_SEEDS` sets how many are drawn for each way. `pytest -s` shows the shares refused.
"""

import functools
import os

import keras
import numpy as np
import pytest

import keras_seqlayers as ksl
from tests.helpers import (
    COMPILED,
    QUICKEST,
    close,
    compile_for_steps,
    model_of,
    normal,
    padded,
    without_initializers,
)
from tests.padding.random_graphs import SHORTEST, Graph

SEEDS = range(int(os.getenv("KSL_GRAPH_SEEDS", 12 if keras.backend.backend() == "torch" else 2)))
# Each way has graphs of its own, so that few seeds still cover much.
WAYS = ["MaskZero", "from_keras", "unwrapped"]
MOST_REFUSED = {"MaskZero": 0.2, "from_keras": 0.2, "unwrapped": 0.5}
FILLS = {"MaskZero": np.nan, "from_keras": -7.0, "unwrapped": np.nan}
TOTAL = SHORTEST + 6


def blank_model(body):
    with without_initializers():
        return model_of(body, shape=(None, 3))


def graph_for(way, seed):
    """Without a wrapper, every other graph has only stages that must not be refused."""
    is_wrapped = way != "unwrapped"
    return Graph(f"{way} {seed}", is_wrapped, is_gentle=not is_wrapped and seed % 2 == 0)


def protected(way, graph):
    """The model, and the one that holds the graph's layers."""
    if way == "MaskZero":
        inner = blank_model(graph)
        return blank_model(ksl.MaskZero(inner, np.nan)), inner
    if way == "from_keras":
        model = ksl.from_keras(blank_model(lambda x: graph(keras.layers.Masking(FILLS[way])(x))))
    else:
        model = blank_model(lambda x: graph(ksl.MaskZero(mask_value=np.nan)(x)))
    return model, model


def mask_for(lengths, rng):
    """A row padded on the right, one on the left, and one with holes."""
    right, left, holes = (np.arange(TOTAL) < length for length in lengths)
    return np.stack([right, left[::-1], rng.permutation(holes)])


def assert_same_outputs(model, plain, keeps_steps, fill, rng):
    mask = mask_for(rng.permutation([SHORTEST, SHORTEST, SHORTEST + rng.integers(1, 4)]), rng)
    x = normal(3, TOTAL, 3)
    outputs = model.predict_on_batch(np.where(mask[..., None], x, np.float32(fill)))
    for output, row, real in zip(outputs, x, mask, strict=True):
        expected = plain.predict_on_batch(row[real][None])
        expected = padded(expected, real[None], 0) if keeps_steps else expected
        close(output, expected[0], atol=1e-4)


def assert_same_loss(model, plain, keeps_steps, fill, rng):
    """Trains both for one step. The rows are of one length, so that they make a plain batch."""
    mask, x = mask_for([SHORTEST] * 3, rng), normal(3, SHORTEST, 3)
    y = normal(3, SHORTEST, 4, seed=1) if keeps_steps else normal(3, 4, seed=1)
    loss = model.train_on_batch(padded(x, mask, fill), padded(y, mask, 9) if keeps_steps else y)
    close(loss, plain.train_on_batch(x, y), atol=1e-4)


@functools.cache
def is_refused(way, seed):
    """Fails unless the graph is right or refused."""
    graph, rng = graph_for(way, seed), np.random.default_rng(seed)
    plain = blank_model(graph)
    for weight in plain.trainable_weights:
        weight.assign(0.5 * rng.normal(size=weight.shape))
    try:
        model, holder = protected(way, graph_for(way, seed))
        pairs = [(holder.get_layer(layer.name), layer) for layer in plain.layers if layer.weights]
        for layer, original in pairs:
            layer.set_weights(original.get_weights())
        compile_for_steps(model, **COMPILED[seed % len(COMPILED)])
        compile_for_steps(plain, **QUICKEST)
        assert_same_outputs(model, plain, graph.keeps_steps, FILLS[way], rng)
    except ksl.PaddingError:
        if graph.has_no_rule or not (graph.is_wrapped or graph.is_gentle):
            return True
        raise
    before = plain.get_weights()
    assert_same_loss(model, plain, graph.keeps_steps, FILLS[way], rng)
    assert not all(map(np.array_equal, before, plain.get_weights()))
    for layer, original in pairs:
        for weight, expected in zip(layer.weights, original.weights, strict=True):
            close(weight, expected, atol=2e-4)
    return False


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", WAYS)
def test_a_graph_is_right_or_refused(way, seed):
    graph = graph_for(way, seed)
    blank_model(graph)
    print(*graph.drawn)  # shown on failure
    is_refused(way, seed)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("way", WAYS)
def test_few_graphs_are_refused(way):
    refused = sum(is_refused(way, seed) for seed in SEEDS)
    print(f"{way}: {refused} of {len(SEEDS)} refused")
    assert refused <= MOST_REFUSED[way] * len(SEEDS)
