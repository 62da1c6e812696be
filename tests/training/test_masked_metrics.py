"""`Masked`, against Keras's own metrics on the real steps alone."""

import keras
import numpy as np
import pytest
from keras import layers, metrics, ops

import keras_seqlayers as ksl
from keras_seqlayers.metrics import Masked
from tests.helpers import (
    COMPILED,
    FORMATS,
    array,
    close,
    in_format,
    mask_in_format,
    masked,
    model_of,
    normal,
    reloaded,
)

rng = np.random.default_rng(0)
REAL = rng.random((4, 4)) < np.array([[0.6], [0], [0.6], [1]])
SCORES = array(ops.softmax(2 * normal(4, 4, 4)))
TAGS = rng.integers(0, 4, (4, 4))
ONE_HOT = np.eye(4, dtype="float32")[TAGS]
WEIGHTS = rng.integers(1, 4, (4, 4)).astype("float32")

CASES = {
    "auc": (metrics.AUC, ONE_HOT, SCORES),
    "auc of each label": (lambda: metrics.AUC(multi_label=True), ONE_HOT, SCORES),
    "precision": (lambda: metrics.Precision(top_k=1, class_id=2), ONE_HOT, SCORES),
    "recall of one score": (lambda: metrics.Recall(0.2), TAGS % 2, SCORES[..., :1]),
    "precision with no features": (lambda: metrics.Precision(0.2), TAGS % 2, SCORES[..., 0]),
    "f1": (metrics.F1Score, ONE_HOT, SCORES),
    "iou": (lambda: metrics.MeanIoU(4, sparse_y_pred=False), TAGS, SCORES),
    "iou of a column": (lambda: metrics.MeanIoU(4, sparse_y_pred=False), TAGS[..., None], SCORES),
    "binary iou": (lambda: metrics.BinaryIoU(threshold=0.2), ONE_HOT, SCORES),
    "rmse": (metrics.RootMeanSquaredError, ONE_HOT, SCORES),
    "r2": (metrics.R2Score, ONE_HOT, SCORES),
    "cross-entropy": (metrics.CategoricalCrossentropy, ONE_HOT, SCORES),
}


def spoiled(values):
    return np.where(REAL.reshape(4, 4, *[1] * (values.ndim - 2)), values, np.nan)


@pytest.mark.one_backend
@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_metric_on_the_real_steps(case):
    make, y_true, y_pred = CASES[case]
    ours, given = Masked(make()), (spoiled(y_true), masked(spoiled(y_pred), REAL))
    close(ours(*given), make()(y_true[REAL], y_pred[REAL]))

    # The same as each step, as many times over as its weight says.
    counts = WEIGHTS[REAL].astype(int)
    ours.reset_state()
    ours.update_state(given[0], masked(spoiled(y_pred), REAL & False))
    expected = make()(y_true[REAL].repeat(counts, 0), y_pred[REAL].repeat(counts, 0))
    close(ours(*given, sample_weight=spoiled(WEIGHTS)), expected)


@pytest.mark.one_backend
@pytest.mark.parametrize("data_format", FORMATS)
def test_formats_and_weights_of_rows(data_format):
    y_pred = masked(in_format(SCORES, data_format), mask_in_format(REAL, data_format))
    weights = np.repeat(WEIGHTS[:, :1], 4, 1)[REAL]
    for make, y_true, arrange in (
        (metrics.AUC, ONE_HOT, in_format),
        (metrics.SparseCategoricalCrossentropy, TAGS, mask_in_format),
    ):
        ours = Masked(make(), data_format=data_format)
        actual = ours(arrange(y_true, data_format), y_pred, WEIGHTS[:, 0])
        close(actual, make()(y_true[REAL], SCORES[REAL], weights))


@pytest.mark.one_backend
def test_nested_masks_frames_and_no_mask():
    y_true, y_pred = ONE_HOT.reshape(2, 2, 4, 4), SCORES.reshape(2, 2, 4, 4)
    for real in REAL.reshape(2, 2, 4), np.eye(2, dtype=bool):
        close(
            Masked("auc")(y_true, masked(y_pred, real)), metrics.AUC()(y_true[real], y_pred[real])
        )
    close(Masked("mse")(y_true, y_pred), np.square(y_true - y_pred).mean())
    close(Masked("auc")(ONE_HOT[0], SCORES[0]), metrics.AUC()(ONE_HOT[0], SCORES[0]))


@pytest.mark.parametrize("options", COMPILED, ids=str)
def test_in_fit_and_evaluate_after_reloading(options, tmp_path):
    def plain():
        iou = metrics.OneHotMeanIoU(4, name="iou")
        return [metrics.AUC(name="auc"), metrics.F1Score("macro", name="f1"), iou]

    def weighted():
        return [metrics.Precision(0.3, name="p"), metrics.RootMeanSquaredError(name="rmse")]

    model = model_of(ksl.MaskZero(mask_value=np.nan), layers.Dense(4, "softmax"))
    model.compile(
        keras.optimizers.SGD(0.0),
        # With the default reduction, Keras 3.15 on Torch rescales the sample weights in place.
        keras.losses.CategoricalCrossentropy(reduction="mean_with_sample_weight"),
        metrics=list(map(Masked, plain())),
        weighted_metrics=list(map(Masked, weighted())),
        **options,
    )
    data = spoiled(normal(4, 4, 2)), ONE_HOT
    real = ONE_HOT[REAL], array(model(data[0]))[REAL]
    expected = {m.name: m(*real) for m in plain()}
    expected |= {m.name: m(*real, WEIGHTS[REAL]) for m in weighted()}

    stop = keras.callbacks.EarlyStopping("auc")  # which must know that higher is better
    common = {"sample_weight": WEIGHTS, "batch_size": 2, "verbose": 0}
    history = model.fit(*data, epochs=2, callbacks=[stop], **common).history
    model = reloaded(model, tmp_path)
    scores = model.evaluate(*data, return_dict=True, **common)
    for name, value in expected.items():
        close([*history[name], scores[name]], np.full(3, array(value)))


def test_each_output_has_its_own_mask_in_training():
    x = keras.Input((None, 1))
    outputs = [layers.Dense(1)(ksl.MaskZero(mask_value=value)(x)) for value in (0, 1)]
    model, x = keras.Model(x, outputs), np.float32([[[0], [1], [1], [2]]])
    squares = [np.square(array(y))[0, :, 0] for y in model(x)]
    model.compile("sgd", ["mse"] * 2, metrics=[Masked("mse"), Masked("mse")])
    logs = model.train_on_batch(x, [0 * x] * 2, return_dict=True)
    found = [logs[f"{name}_mean_squared_error"] for name in model.output_names]
    close(found, np.float32([squares[0][1:].mean(), squares[1][::3].mean()]))


@pytest.mark.one_backend
def test_mistakes_are_named():
    with pytest.raises(ValueError, match="SparseCategoricalAccuracy"):
        Masked("accuracy")
    with pytest.raises(ValueError, match=r"`y_true` must line up.*\(4, 3, 4\)"):
        Masked("auc")(ONE_HOT[:, :3], masked(SCORES, REAL))
    with pytest.raises(ValueError, match=r"`sample_weight` must line up.*\(3,\)"):
        Masked("auc")(ONE_HOT, masked(SCORES, REAL), np.ones(3))
    with pytest.raises(ValueError, match=r"`mask` must line up.*data_format"):
        Masked("auc")(ONE_HOT[:, :3], masked(SCORES[:, :3], REAL))
