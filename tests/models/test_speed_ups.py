"""The quicker ways to batch and to predict give the results of the plain one."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlayers as ksl
from keras_seqlayers.models import batching
from keras_seqlayers.models.data import read_data
from keras_seqlayers.models.lists import Job
from keras_seqlayers.models.trimming import trimming_job
from tests.helpers import about, about_each, once, randomise
from tests.rows import draw, draw_ids, pad, scores

LENGTHS = np.random.default_rng(0).integers(1, 14, 14)
X = draw(3, LENGTHS)


def tagger(*front):
    stages = [*front, ksl.BlockLSTM(2), layers.Dense(3, "softmax")]
    return randomise(ksl.Sequential([keras.Input((None, 3)), *stages]))


def test_many_batches_train_and_predict_as_one_at_a_time():
    model, tags, results = tagger(), draw_ids(3, LENGTHS), []
    start = model.get_weights()
    for enabled in True, False:
        ksl.use_accelerators(enabled)
        model.set_weights(start)
        model.compile("sgd", "sparse_categorical_crossentropy")
        model.fit(X, tags, batch_size=4, shuffle=False, verbose=0)
        results.append(model.predict(X, batch_size=4, verbose=0))
    ksl.use_accelerators(True)
    about_each(*results)
    about_each(results[0], model.predict_on_batch(X))


@pytest.mark.parametrize("left", [True, *once(False)])
def test_a_padded_array_is_trimmed_and_sorted_with_the_same_results(left):
    model = tagger(ksl.MaskZero(mask_value=np.nan))
    x, y = pad(X, np.nan, 40, left), pad(draw_ids(3, LENGTHS), -1, 40, left)
    x[3], x[5, -2 if left else 1] = np.nan, np.nan  # an empty row and a hole
    model.compile("sgd", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    assert trimming_job(model, 4, x).batch(np.arange(4))[0].values.shape[1] <= 16
    np.testing.assert_allclose(model.predict(x, 4, verbose=0), model.predict_on_batch(x), rtol=1e-4)
    weights = np.random.default_rng(0).random(y.shape)
    about(
        scores(model, x, y, batch_size=4, sample_weight=weights), model.test_on_batch(x, y, weights)
    )


@pytest.mark.parametrize("left", [False, *once(True)])
def test_fit_on_a_trimmed_array_is_that_on_its_whole_batches(left):
    model = tagger(layers.Masking(), layers.Conv1D(2, 3, padding="same"))
    x, y = pad(X, total=40, left=left), pad(draw_ids(3, LENGTHS), total=40, left=left)
    start, weights = model.get_weights(), {0: 1, 1: 3, 2: 0.5}
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert trimming_job(model, 4, x, y)
    options = {"class_weight": weights, "validation_split": 0.1, "shuffle": False, "verbose": 0}
    history = model.fit(x, y, batch_size=4, **options).history
    trimmed = model.get_weights()
    model.set_weights(start)
    for rows in np.arange(12).reshape(3, 4):
        model.train_on_batch(x[rows], y[rows], class_weight=weights)
    about_each(trimmed, model.get_weights())
    about(history["val_loss"][0], model.test_on_batch(x[12:], y[12:]))


@pytest.mark.one_backend
def test_later_epochs_and_calls_meet_no_new_size():
    x = draw(3, np.random.default_rng(1).lognormal(3, 1, 90).astype(int) + 1)
    model = tagger()
    model.compile("sgd", "mse")
    model._jit_compile = True

    def shapes():
        job = Job(model, read_data(model, x, x), 4)
        return frozenset(x.values.shape for x, _ in job.epochs(True, True).get_numpy_iterator())

    assert len({shapes() for _ in range(8)}) == 1


UNTRIMMED = {
    "no_mask": [layers.Identity],
    "mask_ends": [lambda: ksl.MaskZero(keep_mask=False)],
    "strided": [layers.Masking, lambda: layers.MaxPooling1D(2)],
    "shifted_first": [lambda: layers.Rescaling(1, 1), layers.Masking],
}


@pytest.mark.one_backend
@pytest.mark.parametrize("name", UNTRIMMED)
def test_an_array_stays_whole_where_its_length_may_matter(name):
    assert trimming_job(tagger(*(make() for make in UNTRIMMED[name])), 4, pad(X, total=40)) is None


def test_dropout_that_stays_on_draws_anew():
    x = keras.Input((None, 3))
    model = ksl.Model(x, layers.Dropout(0.5)(x, training=True))
    first, second = (np.concatenate(model.predict(X, 7, verbose=0)) for _ in range(2))
    assert (first != second).any() or keras.version().startswith(
        "3.15."
    )  # whose `predict` overrules it


@pytest.mark.one_backend
def test_one_long_row_pads_only_its_own_batch():
    x = [np.ones((10_000, 1)), *[np.ones((5, 1))] * 3200]
    model = ksl.Sequential([keras.Input((None, 1)), layers.Dense(1)])
    model.compile("sgd", "mse")
    job = Job(model, read_data(model, x, x))
    steps = sum(x.values.size for x, _ in job.epochs(True, True).get_numpy_iterator())
    assert steps < 3 * sum(map(len, x))
    batches = batching.by_length(job.lengths, 33)
    assert (
        batching.FewSizes(1, True).fewer(job.data.inputs[0], batches)(job.data.inputs[0], 1, 5)
        == 16
    )
