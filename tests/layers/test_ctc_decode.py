import itertools
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_seqlayers as ksl
from keras_seqlayers.padding.masks import keeping_masks
from tests.helpers import (
    COMPILED,
    FORMATS,
    array,
    dtype_of,
    in_format,
    mask_in_format,
    model_of,
    no_lost_masks,
    normal,
    reloaded,
)

pytestmark = no_lost_masks

REAL = np.random.default_rng(0).random((6, 9)) < np.linspace(0, 1, 6)[:, None]
SCORES = np.where(REAL[..., None], normal(6, 9, 3), np.nan)


def by_tensorflow(rows, width, blank, merge_repeated=True):
    """What Keras's own decoder runs on TensorFlow, on each row alone."""
    ids = np.full((len(rows), width), -1)
    for target, row in zip(ids, rows, strict=True):
        if len(row):
            (found,), _ = tf.nn.ctc_greedy_decoder(row[:, None], [len(row)], merge_repeated, blank)
            target[: len(found.values)] = found.values
    return ids.tolist()


def real_rows(scores, real):
    return [row[steps] for row, steps in zip(scores, real, strict=True)]


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(("blank", "merge"), [(0, True), (-1, True), (1, False)])
def test_it_decodes_each_row_as_if_alone(blank, merge, data_format):
    layer, lengths = ksl.CTCDecode(blank, merge_repeated=merge, data_format=data_format), [7] * 6
    x, mask = in_format(SCORES, data_format), mask_in_format(REAL, data_format)
    ids = layer(x, mask=mask)
    assert dtype_of(ids) == "int32"
    assert array(ids).tolist() == by_tensorflow(real_rows(SCORES, REAL), 9, blank, merge)
    expected = by_tensorflow(real_rows(SCORES[:, :7], REAL[:, :7]), 9, blank, merge)
    assert array(layer(x, mask=mask, sequence_length=lengths)).tolist() == expected


@pytest.mark.one_backend
def test_without_a_mask_it_is_keras_own_decoder():
    x = normal(6, 9, 3)
    assert array(ksl.CTCDecode()(x)).tolist() == array(ops.ctc_decode(x, [9] * 6)[0][0]).tolist()


def test_a_repeat_across_a_hole_is_merged_and_ties_take_the_first_class():
    x = np.float32([[[0, 1, 0], [9, 0, 0], [0, 1, 1]]])
    assert array(ksl.CTCDecode()(x, mask=np.array([[1, 0, 1]]))).tolist() == [[1, -1, -1]]


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3)])
def test_nothing_gives_nothing(shape):
    assert tuple(ksl.CTCDecode()(np.zeros(shape, "float32")).shape) == shape[:2]


def test_mixed_precision_does_not_round_the_scores(mixed_float16):
    model = model_of(ksl.CTCDecode())
    assert model.predict_on_batch(np.float32([[[1, 1.0001]]])).tolist() == [[1]]


@pytest.mark.parametrize("is_inside", [False, True])
def test_after_a_stride_compiled_and_reloaded(is_inside, tmp_path):
    conv, decode = layers.Conv1D(3, 3, 2, "same"), ksl.CTCDecode(-1)
    if is_inside:
        model = model_of(ksl.MaskZero(keras.Sequential([conv, decode]), np.nan), shape=(None, 3))
    else:
        model = model_of(ksl.MaskZero(conv, np.nan), decode, shape=(None, 3))
    rows = [array(conv(row[None]))[0] if len(row) else row for row in real_rows(SCORES, REAL)]
    model = reloaded(model, tmp_path)
    for options in COMPILED:
        model.compile(**options)
        assert model.predict_on_batch(SCORES).tolist() == by_tensorflow(rows, 5, -1)


@pytest.mark.one_backend
def test_it_looks_back_for_a_lost_mask():
    x = keras.Input((None, 3))
    h = ksl.MaskZero(mask_value=np.nan)(x)
    model = keras.Model(x, ksl.CTCDecode(-1)(h + h))
    assert array(model(SCORES)).tolist() == by_tensorflow(real_rows(SCORES, REAL), 9, -1)
    ksl.check_padding(model, normal(2, 4, 3))
    with keeping_masks(), pytest.raises(ksl.PaddingError, match="mixes the padding"):
        keras.Model(x, ksl.CTCDecode()(layers.Conv1D(3, 3)(h)))(SCORES)


@pytest.mark.one_backend
@pytest.mark.parametrize("blank", [3, -4, 0.5, None])
def test_a_blank_that_is_no_class_is_named(blank):
    with pytest.raises(ValueError, match=f"`blank_index` must.*Received: blank_index={blank}"):
        ksl.CTCDecode(blank)(keras.Input((None, 3)))


def most_probable(logits, blank):
    """By adding up every alignment."""
    probabilities, totals = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), Counter()
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        totals[labels] += probabilities[np.arange(len(path)), list(path)].prod()
    return list(totals.most_common(1)[0][0])


@pytest.mark.parametrize(("blank", "activation"), [(0, "linear"), (-1, "softmax")])
def test_a_wide_beam_finds_the_most_probable_labels(blank, activation, tmp_path):
    scores, real = SCORES[:, :5], REAL[:, :5]
    stack = [ksl.MaskZero(mask_value=np.nan), layers.Rescaling(0.7), layers.Activation(activation)]
    model = ksl.Sequential([keras.Input((None, 3)), *stack, ksl.CTCDecode(blank, beam_width=64)])
    found = reloaded(model, tmp_path).predict_on_batch(scores)
    expected = [most_probable(0.7 * row, blank % 3) for row in real_rows(scores, real)]
    assert [row[row >= 0].tolist() for row in found] == expected
    assert found.tolist() != by_tensorflow(real_rows(scores, real), 5, blank)


def test_a_beam_search_is_told_what_unclear_scores_are():
    scores = np.array([[[0.6, 0.4], [0.6, 0.4]]], "float32")
    model = ksl.Sequential([keras.Input((None, 2)), ksl.CTCDecode(beam_width=4)])
    with pytest.raises(Exception, match="Row 0 has scores that may be probabilities"):
        model.predict_on_batch(scores)
    assert array(ksl.CTCDecode(beam_width=4, from_logits=False)(scores)).tolist() == [[1, -1]]
    with pytest.raises(ValueError, match="`beam_width` must"):
        ksl.CTCDecode(beam_width=2, merge_repeated=False)


@pytest.mark.one_backend
def test_a_list_of_rows_is_sent_to_a_model():
    with pytest.raises(ValueError, match="pass the list to its `predict`"):
        ksl.CTCDecode()([np.ones((3, 2), "float32"), np.ones((2, 2), "float32")])
