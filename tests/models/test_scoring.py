"""Losses and metrics give the figures of the unpadded rows."""

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics, ops

import keras_seqlayers as ksl
from tests.helpers import about, once
from tests.rows import LENGTHS, build, draw, draw_ids, mse, pad, scores

X, Y, TAGS = draw(3), draw(2), draw_ids(3)
ONE_HOT = [np.eye(3, dtype="float32")[row] for row in TAGS]
STILL = keras.optimizers.SGD


def tagger(units=2, activation=None):
    def body(x):
        h = layers.Dense(units)(layers.Masking()(x))
        return layers.Activation(activation)(h + layers.Dense(units)(h))

    return build(body)


def classifier(units=1):
    return build(lambda x: layers.Dense(units)(ops.max(layers.Masking()(x), axis=1)))


def test_no_figure_depends_on_the_batches_the_padding_or_what_lies_under_it():
    model, alone = tagger()
    model.compile(STILL(0.0), "mse", metrics=["mse", metrics.RootMeanSquaredError()])
    want = mse(alone(X), Y) ** np.array([1, 1, 0.5])
    x, y = pad([*X, X[0][:0]], left=True), pad([*Y, Y[0][:0]], np.nan, left=True)
    about(scores(model, x, y, batch_size=2), want)
    about(scores(model, X, Y, batch_size=2), want)
    history = model.fit(X, Y, batch_size=2, verbose=0, validation_data=(x, y)).history
    about(history["val_loss"], want[:1])
    about([history[name][0] for name in ("loss", "mse", "root_mean_squared_error")], want)
    about(
        model.train_on_batch(x, y, pad([np.ones(n) for n in (*LENGTHS, 0)], np.nan, left=True)),
        want,
    )
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


PROBABILITIES = [
    *(losses.CategoricalCrossentropy(label_smoothing=0.1), losses.KLDivergence(), losses.Poisson()),
    *(losses.CategoricalFocalCrossentropy(), losses.CosineSimilarity(), losses.CategoricalHinge()),
    *(losses.BinaryCrossentropy(), losses.Huber(), losses.MeanAbsolutePercentageError()),
]


@pytest.mark.one_backend
@pytest.mark.parametrize("loss", PROBABILITIES, ids=lambda loss: loss.name)
def test_a_stock_loss_is_the_mean_over_all_real_steps(loss):
    model, alone = tagger(3, "softmax")
    model.compile("sgd", loss)
    want = loss(np.concatenate(ONE_HOT), np.concatenate(alone(X)))
    about(scores(model, pad(X), pad(ONE_HOT, np.nan), batch_size=2), ops.convert_to_numpy(want))


def one_hot_metrics():
    return [
        *(metrics.AUC(), metrics.AUC(multi_label=True, name="each"), metrics.F1Score("macro")),
        *(metrics.Precision(top_k=1), metrics.R2Score(), metrics.OneHotMeanIoU(3)),
        *(
            metrics.TopKCategoricalAccuracy(2),
            metrics.PearsonCorrelation(),
            metrics.TruePositives(),
        ),
    ]


@pytest.mark.parametrize("masked", [True, *once(False)])
def test_stock_metrics_need_no_wrapper(masked):
    model, alone = tagger(3, "softmax") if masked else build(layers.Dense(3, "softmax"))
    x, y = (X, ONE_HOT) if masked else ([row[:2] for row in rows] for rows in (X, ONE_HOT))
    model.compile(STILL(0.0), "categorical_crossentropy", metrics=one_hot_metrics())
    want = [float(m(np.concatenate(y), np.concatenate(alone(x)))) for m in one_hot_metrics()]
    data = (pad(x), pad(y, np.nan)) if masked else (np.stack(x), np.stack(y))
    about(model.train_on_batch(*data)[1:], want)


def test_ignored_classes_and_tags_at_padding_do_not_count():
    model, alone = tagger(3, "softmax")
    iou = metrics.MeanIoU(3, sparse_y_pred=False)
    model.compile("sgd", losses.SparseCategoricalCrossentropy(ignore_class=0), metrics=["acc", iou])
    tags, found = np.concatenate(TAGS), np.concatenate(alone(X))
    got = scores(model, pad(X), pad(TAGS, -100), batch_size=3)
    about(
        got[:2],
        [
            -np.log(found[np.arange(len(tags)), tags])[tags > 0].mean(),
            np.mean(found.argmax(1) == tags),
        ],
    )
    about(got[2], float(metrics.MeanIoU(3)(tags, found.argmax(1))))


@pytest.mark.one_backend
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_weight_for_each_row_is_not_taken_for_one_for_each_step(masked, shape):
    lengths, weights = (2, 3, 1) if masked else (3, 3, 3), np.float32([1, 10, 100])
    model, alone = tagger() if masked else build(layers.Dense(2))
    x, y = draw(3, lengths), draw(2, lengths)
    model.compile("sgd", "mse", weighted_metrics=["mse"])
    sums = [((a - b) ** 2).mean(1).sum() for a, b in zip(alone(x), y, strict=True)]
    got = scores(model, pad(x, total=3), pad(y, total=3), sample_weight=weights.reshape(shape))
    about(got, weights @ sums / np.array([sum(lengths), weights @ lengths]))


@pytest.mark.one_backend
@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight"])
def test_other_reductions(reduction):
    (model, alone), weights = tagger(), [np.abs(row[:, 0]) for row in draw(1)]
    model.compile("sgd", losses.MeanSquaredError(reduction))
    flat = np.concatenate(weights)
    total = ((np.concatenate(alone(X)) - np.concatenate(Y)) ** 2).mean(1) @ flat
    size = None if reduction == "sum" else 2
    got = scores(model, X, Y, sample_weight=weights, batch_size=size)
    about(got, total if reduction == "sum" else total / flat.sum())


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weight_weighs_each_step(one_hot):
    model, alone = tagger(3, "softmax")
    model.compile(STILL(0.0), ("" if one_hot else "sparse_") + "categorical_crossentropy")
    tags, y = np.concatenate(TAGS), ONE_HOT if one_hot else TAGS
    each = -np.log(np.concatenate(alone(X))[np.arange(len(tags)), tags])
    want = np.mean(each * np.float32([0.2, 1, 5])[tags])
    options = {"class_weight": {0: 0.2, 2: 5}, "validation_data": (X, y), "verbose": 0}
    history = model.fit(X, y, **options).history
    about([*history["loss"], *history["val_loss"]], [want, each.mean()])
    if not one_hot:
        about(model.train_on_batch(pad(X), pad(y, -100), class_weight={0: 0.2, 2: 5}), want)
        about(model.train_on_batch(pad(X), pad(y, -100)), each.mean())


def test_empty_rows_change_neither_the_figures_nor_the_update():
    def body(x):
        pooled = ksl.BlockLSTM(3, return_sequences=False)(layers.Masking()(x))
        return layers.Dense(1, activity_regularizer="l2")(layers.BatchNormalization()(pooled))

    model, y, results = build(body)[0], draw(1, [5])[0], []
    start = model.get_weights()
    for extra in (0, 3):
        model.set_weights(start)
        model.compile("sgd", "mse", metrics=["mae"])
        x = pad([*X, *[X[0][:0]] * extra])
        figures = model.train_on_batch(x, np.pad(y, [(0, extra), (0, 0)], constant_values=np.nan))
        results.append([figures, *model.get_weights()])
    for pair in zip(*results, strict=True):
        about(*pair)


def test_several_outputs_each_count_their_own_steps_or_rows():
    def body(x):
        h = layers.Dense(2, name="steps", kernel_regularizer="l2")(layers.Masking()(x))
        return [h, layers.Dense(1, name="rows")(layers.GlobalAveragePooling1D()(h))]

    (model, alone), labels = build(body), draw(1, [5])[0]
    model.compile("sgd", {"steps": "mse", "rows": "mse"}, {"steps": 2.0, "rows": 3.0})
    steps, rows = zip(*alone(X), strict=True)
    parts = mse(steps, Y), mse(rows, labels)
    penalty = 0.01 * np.sum(model.get_layer("steps").get_weights()[0] ** 2)
    got = scores(model, X, {"steps": Y, "rows": labels}, batch_size=2, return_dict=True)
    about(
        [got[name] for name in ("steps_loss", "rows_loss", "loss")],
        [*parts, np.dot(parts, [2, 3]) + penalty],
    )


@pytest.mark.one_backend
def test_scores_with_no_axis_of_features():
    model, alone = build(lambda x: ops.squeeze(layers.Dense(1)(layers.Masking()(x)), -1))
    y = [row[:, 0] for row in Y]
    model.compile("sgd", "mse", metrics=["mse"])
    about(scores(model, X, y, batch_size=2), [mse(alone(X), y)] * 2)
    model.compile("sgd", "mse", metrics=["accuracy"])
    flags = [row > 0 for row in y]
    about(
        scores(model, X, flags)[1],
        np.mean((np.concatenate(alone(X)) > 0.5) == np.concatenate(flags)),
    )
    # As logits over the steps, they have one loss for each row.
    places = np.array([4, 0, 2, 1, 5])
    model.compile(
        "sgd", losses.SparseCategoricalCrossentropy(True), metrics=["sparse_categorical_accuracy"]
    )
    pairs = list(zip(alone(X), places, strict=True))
    want = [(np.log(np.exp(row).sum()) - row[at], row.argmax() == at) for row, at in pairs]
    about(scores(model, pad(X), places, batch_size=2), np.mean(want, axis=0))


@pytest.mark.one_backend
def test_channels_first_outputs():
    convolution = layers.Conv1D(2, 3, padding="same", data_format="channels_first")
    model, alone = build(convolution, keras.Input((3, None)))
    x, y = [row.T for row in X], [row.T for row in Y]
    model.compile("sgd", "mse", metrics=["mse"])
    about(scores(model, x, y, batch_size=2), [mse([row.T for row in alone(x)], Y)] * 2)


def test_kerass_ctc_counts_real_frames_only():
    (model, alone), labels = tagger(4), [[1, 2], [3], [2, 2, 1], [1], [3, 1]]
    each = [losses.CTC()(np.array([y]), row[None]) for y, row in zip(labels, alone(X), strict=True)]
    model.compile("sgd", losses.CTC())
    about(scores(model, X, labels, batch_size=3), np.mean(list(map(float, each))))


def own_mean(y_true, y_pred):
    return ops.mean(ops.square(y_true - y_pred))


def summed(y_true, y_pred):
    return ops.sum(ops.square(y_true - y_pred), axis=(1, 2))


def rooted(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred), axis=(1, 2)))


def rooted_over_real_steps(y_true, y_pred):
    real = ops.cast(ksl.mask_of(y_pred), "float32")
    return ops.sqrt(ops.sum(ops.mean(ops.square(y_true - y_pred), -1) * real, 1) / ops.sum(real, 1))


def test_a_loss_of_ones_own_that_takes_the_mean_itself():
    model, alone = tagger()
    model.compile("sgd", own_mean)
    want = mse(alone(X), Y)
    about(model.train_on_batch(X, Y), want)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("loss", "reference"),
    [(summed, summed), (rooted_over_real_steps, rooted), (losses.Dice(axis=(1, 2)),) * 2],
)
def test_a_loss_with_a_value_for_each_row(loss, reference):
    model, alone = tagger(2, "sigmoid")
    model.compile("sgd", loss)
    y = [np.abs(row) for row in Y]
    want = [float(ops.mean(reference(a[None], b[None]))) for a, b in zip(y, alone(X), strict=True)]
    about(scores(model, pad(X), pad(y, np.nan), batch_size=2), np.mean(want))


class Unweighted(metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_pred)


@pytest.mark.parametrize("options", [{"loss": rooted}, {"loss": "mse", "metrics": [Unweighted]}])
def test_what_padding_changes_is_refused_and_costs_no_weight(options):
    model, _ = tagger()
    model.compile("sgd", options["loss"], metrics=[cls() for cls in options.get("metrics", [])])
    with pytest.raises(ksl.PaddingError, match=r"'(rooted|mean.*)'.*mask_of"):
        model.fit(pad(X), pad(Y), verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_a_saturated_softmax_has_the_loss_that_it_has_alone():
    model, _ = build(lambda x: layers.Dense(3, "softmax")(layers.Masking()(x)))
    model.set_weights([40 * weight for weight in model.get_weights()])
    plain = keras.Model(model.input, model.output)
    for each in model, plain:
        each.compile("sgd", "sparse_categorical_crossentropy")
    about(
        model.test_on_batch(pad(X[:1]), pad(TAGS[:1])),
        plain.test_on_batch(X[0][None], TAGS[0][None]),
    )
