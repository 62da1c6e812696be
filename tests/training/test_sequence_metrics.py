"""`EntityF1` against seqeval, and `ErrorRate` against the textbook's table."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers
from seqeval.metrics import f1_score

import keras_seqlayers as ksl
from tests.helpers import COMPILED, close, masked, once, reloaded
from tests.rows import draw, draw_ids, pad, scores

BIO = ["B-PER", "O", "I-PER", "B-ORG-X", "I-ORG-X"]
BIOES = ["O", *(f"{prefix}-{kind}" for kind in "ab" for prefix in "BIES")]
LENGTHS = np.random.default_rng(0).integers(0, 9, 60)


def echo(width, **options):
    model = ksl.Sequential([keras.Input((None, width)), layers.Identity()])
    model.compile(loss=lambda _, y: 0 * y, **options)
    return model


def gold_and_guess(count):
    gold, rng = draw_ids(count, LENGTHS), np.random.default_rng(1)
    noise = draw_ids(count, LENGTHS, 2)
    return gold, [
        np.where(rng.random(len(a)) < 0.8, a, b) for a, b in zip(gold, noise, strict=True)
    ]


def by_seqeval(names, *columns):
    return f1_score(*([[names[tag] for tag in row] for row in rows] for rows in columns))


@pytest.mark.parametrize("names", [BIO, BIOES, ["O", "B", "I"]])
def test_f1_equals_seqeval_with_any_padding(names):
    gold, guess = gold_and_guess(len(names))
    expected = by_seqeval(names, gold, guess)
    close(ksl.metrics.EntityF1(names)(pad(gold, -1), pad(guess, 99)), expected)
    close(ksl.metrics.EntityF1(names)(gold, guess), expected)
    real = np.random.default_rng(0).permuted(np.arange(8) < LENGTHS[:, None], axis=1)
    y_true, y_pred = np.full(real.shape, 99), np.full((*real.shape, len(names)), np.nan, "float32")
    y_true[real], y_pred[real] = np.concatenate(gold), np.eye(len(names))[np.concatenate(guess)]
    close(ksl.metrics.EntityF1(names)(y_true, masked(y_pred, real)), expected)


@pytest.mark.parametrize("options", COMPILED)
def test_f1_is_exact_over_an_epoch_and_names_a_bad_row(options):
    gold, guess = gold_and_guess(len(BIO))
    x, weights = [np.eye(5)[row] for row in guess], np.arange(60) % 2
    metric = ksl.metrics.EntityF1(BIO)
    model = echo(
        5,
        metrics=[metric],
        weighted_metrics=[ksl.metrics.EntityF1(BIO, name="weighted")],
        **options,
    )
    _, plain, weighted = scores(model, x, gold, batch_size=20, sample_weight=weights)
    close(plain, by_seqeval(BIO, gold, guess))
    close(weighted, by_seqeval(BIO, gold[1::2], guess[1::2]))
    gold[41], x[41] = [5], np.ones((1, 5))
    with pytest.raises(ValueError, match="Row 41 has a tag that is out of range"):
        scores(model, x, gold, batch_size=20, sample_weight=weights)


def distance(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        before, row = row, [i]
        for j, b in enumerate(second):
            row.append(min(before[j] + (a != b), before[j + 1] + 1, row[j] + 1))
    return row[-1]


def rate(wanted, given):
    return sum(map(distance, wanted, given)) / sum(map(len, wanted))


def test_error_rate_of_padded_labels():
    wanted = [row + 1 for row in draw_ids(3, LENGTHS)]
    given = [row + 1 for row in draw_ids(3, LENGTHS[::-1] * 2, 1)]
    for filler in 0, -1:
        metric = ksl.metrics.ErrorRate()
        for part in slice(25), slice(25, None):
            metric.update_state(pad(wanted[part], filler), pad(given[part], -1, 20, left=True))
        close(metric.result(), rate(wanted, given))
    close(ksl.metrics.ErrorRate()(np.ones((2, 3)), np.zeros((2, 0))), 1)


@pytest.mark.parametrize("options", COMPILED)
def test_error_rate_decodes_scores_and_is_saved(options, tmp_path):
    x, wanted = draw(4, LENGTHS + 16), draw_ids(3, LENGTHS)
    given = [[k for k, _ in itertools.groupby(row.argmax(1)) if k != 3] for row in x]
    model = ksl.Sequential([keras.Input((None, 4)), layers.Identity()])
    model.compile(loss=ksl.losses.CTC(-1), metrics=[ksl.metrics.ErrorRate(-1)], **options)
    close(scores(reloaded(model, tmp_path), x, wanted, batch_size=20)[1], rate(wanted, given))


@pytest.mark.parametrize("is_soft", [False, *once(True)])
def test_a_crf_has_no_blank(is_soft):
    gold, guess = gold_and_guess(3)
    x, stack = (
        [np.eye(3)[row] for row in guess],
        [ksl.MaskZero(), ksl.CRF(return_marginals=is_soft)],
    )
    model = ksl.Sequential([keras.Input((None, 3)), *stack])
    model.compile(keras.optimizers.SGD(0.0), ksl.losses.CRF(), metrics=[ksl.metrics.ErrorRate()])
    for data in (x, gold), (pad(x), pad(gold)):
        close(model.train_on_batch(*data)[1], rate(gold, guess))


def test_the_error_rate_must_have_the_blank_of_the_loss():
    model, frames = echo(3), [np.eye(3, dtype="float32")[[1, 2, 1]]]
    loss = ksl.losses.CTC(-1, from_logits=True)
    model.compile(loss=loss, metrics=[ksl.metrics.ErrorRate()])
    with pytest.raises(ValueError, match=r"Pass `ErrorRate\(blank_index=-1\)`"):
        scores(model, frames, [[1, 1]])
    model.compile(loss=loss, metrics=[ksl.metrics.ErrorRate(2)])
    assert scores(model, frames, [[1, 1]])[1] == 0
