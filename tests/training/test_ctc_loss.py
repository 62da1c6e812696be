"""The CTC loss, against Keras's and TensorFlow's on each row alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_seqlayers as ksl
from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written
from tests.convert.oracle import reloaded as reloaded_model
from tests.helpers import (
    COMPILED,
    FORMATS,
    QUICKEST,
    array,
    assert_same_step,
    close,
    in_format,
    mask_in_format,
    masked,
    model_of,
    normal,
    once,
    padded,
    reloaded,
    training_step,
)
from tests.lstm.reference import compiled, gradients

# As many rows as steps, so that a mask which is wrongly broadcast goes unnoticed by shapes.
REAL = np.array(
    [[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [1, 1, 0, 0, 0], [0, 1, 0, 0, 0]], bool
)
LOGITS = normal(5, 5, 4)
LABELS = np.array([[1, 2, 1], [2, 2, -1], [-1, 1, 2], [-1, -1, -1], [-5, 1, -1]])


def by_tensorflow(labels, logits, real, blank):
    """TensorFlow's CTCLoss kernel, which no backend of Keras runs."""
    losses = []
    for label, row, steps in zip(labels, logits, real, strict=True):
        label = np.int32(label[label >= 0])
        if not len(label):  # which the kernel refuses
            losses.append(-np.sum(tf.nn.log_softmax(row[steps])[:, blank]))
            continue
        places = np.stack([0 * label, np.arange(len(label))], 1)
        sparse = tf.SparseTensor(places, label, (1, len(label)))
        loss = tf.nn.ctc_loss(sparse, row[steps][:, None], None, [steps.sum()], blank_index=blank)
        losses.append(loss[0])
    return np.float32(losses)


def losses_of(labels, scores, real, *args, data_format="channels_last", **options):
    loss = ksl.losses.CTC(*args, data_format=data_format, **{"reduction": None, **options})
    scores = in_format(np.where(real[..., None], scores, np.nan), data_format)
    mask = mask_in_format(real, data_format)
    return compiled(lambda y, x: loss(y, masked(x, mask)))(labels, scores)


@pytest.mark.parametrize(("blank", "data_format"), list(zip([0, -1, 3], FORMATS, strict=True)))
def test_each_row_has_the_loss_of_its_real_frames(blank, data_format):
    labels = np.where(LABELS == -1, blank % 4, LABELS)
    losses = losses_of(labels, LOGITS, REAL, blank, data_format=data_format)
    close(losses, by_tensorflow(LABELS, LOGITS, REAL, blank))


@pytest.mark.one_backend
def test_probabilities_give_the_loss_of_their_logits():
    losses = losses_of(LABELS, array(ops.softmax(LOGITS)), REAL, from_logits=False)
    close(losses, by_tensorflow(LABELS, LOGITS, REAL, 0))


@pytest.mark.one_backend
def test_logits_that_look_like_probabilities_can_be_stated():
    logits = array(ops.softmax(LOGITS))
    close(losses_of(LABELS, logits, REAL, from_logits=True), by_tensorflow(LABELS, logits, REAL, 0))


@pytest.mark.one_backend
def test_a_probability_of_zero_keeps_all_finite():
    def loss(x):
        return ksl.losses.CTC(from_logits=False)(np.array([[1]]), x)

    certain = np.float32([[[1, 0, 0], [0, 0, 1]]])
    assert 50 < float(loss(certain)) < 100
    assert np.isfinite(array(gradients(loss, [certain])[0])).all()


@pytest.mark.one_backend
def test_rows_that_cannot_fit_can_be_left_out_of_the_mean():
    """A label that is too long, one with no room for the blank in a repeat, and an empty row."""
    labels = np.array([[1, 2, 1], [2, 2, 2], [1, 1, 0], [1, 1, 0], [0, 0, 0]])
    real, weights = REAL & (np.arange(5) < 4)[:, None], np.float32([2, 5, 3, 5, 5])
    kept = by_tensorflow(np.where(labels, labels, -1)[:3:2], LOGITS[:3:2], real[:3:2], 0)
    close(
        losses_of(labels, LOGITS, real, skip_impossible=True),
        np.float32([kept[0], 0, kept[1], 0, 0]),
    )
    mean = ksl.losses.CTC(skip_impossible=True)(labels, masked(LOGITS, real), weights)
    close(mean, (2 * kept[0] + 3 * kept[1]) / 2)


@pytest.mark.parametrize(("steps", "width"), [(0, 2), (2, 0)])
def test_no_steps_or_no_labels(steps, width):
    losses = losses_of(np.ones((1, width), int), LOGITS[:1, :steps], REAL[:1, :steps])
    close(losses, -array(ops.log_softmax(LOGITS))[:1, :steps, 0].sum(1))


@pytest.mark.parametrize("options", COMPILED, ids=str)
def test_a_step_after_a_stride_equals_keras_own_without_padding(options, tmp_path):
    stock = model_of(layers.Conv1D(4, 3, 2, "same"))
    stock.compile(keras.optimizers.SGD(0.1), keras.losses.CTC(), **QUICKEST)
    x, labels = normal(3, 5, 2), np.array([[1, 1, 0, 0], [3, 0, 0, 0], [2, 1, 3, 0]])
    expected = training_step(stock, x, labels)

    model = model_of(ksl.MaskZero(stock.layers[1], np.nan))
    model.compile(keras.optimizers.SGD(0.1), ksl.losses.CTC(skip_impossible=True), **options)
    real = np.array([[1] * 5 + [0] * 3, [0] * 3 + [1] * 5, [1, 0, 1, 1, 0, 0, 1, 1]], bool)
    # And two rows that must change nothing: one whose label is too long, and one of padding.
    x = padded(x, real, np.nan)
    x, labels = np.concatenate([x, x[:1], np.nan * x[:1]]), [*labels, [1, 2, 3, 1], [1, 0, 0, 0]]
    assert_same_step(training_step(reloaded(model, tmp_path), x, np.array(labels)), expected)


def test_an_imported_model_trains_on_its_probabilities():
    def speech(x, lengths):
        h, _ = rnn.fused(rnn.swap(x), rnn.lstm_weights("lstm", 2, 3), lengths)
        return tf.nn.softmax(rnn.dense("head", rnn.swap(h), 4))

    x, lengths = normal(5, 5, 2), REAL.sum(1, dtype="int32")
    graph = Written(speech, x, lengths)
    model = graph.imported()
    model.compile(keras.optimizers.SGD(0.1), ksl.losses.CTC(-1))
    real = np.arange(5) < lengths[:, None]
    expected = by_tensorflow(LABELS, np.log(graph.expected()[0]), real, -1).mean()
    close(model.train_on_batch([x, lengths], LABELS), expected)
    assert model.train_on_batch([x, lengths], LABELS) < expected


@pytest.mark.one_backend
def test_check_padding_does_not_take_labels_for_steps():
    model = model_of(ksl.MaskZero(layers.Dense(4)))
    model.compile("sgd", ksl.losses.CTC(-1))
    ksl.check_padding(model, normal(5, 3, 2), LABELS)


@pytest.mark.one_backend
def test_config_round_trip():
    options = {"from_logits": False, "data_format": "time_major", "reduction": "sum", "name": "a"}
    clone = keras.losses.deserialize(keras.losses.serialize(ksl.losses.CTC(-1, **options)))
    assert vars(clone).items() >= {"blank_index": -1, **options}.items()


FAULTY = {
    "is out of range": ([1, 4, -1], [1, 1.7, -1], [np.nan, 1, -1]),
    "blank among its labels": ([1, 0, 2],),
    "too few frames.*skip_impossible": ([2, 2, 1],),
}


@pytest.mark.parametrize(
    ("message", "label"), [(message, label) for message in FAULTY for label in FAULTY[message]]
)
@pytest.mark.one_backend
def test_a_label_at_fault_is_an_error_that_names_its_row(message, label):
    labels = np.array([LABELS[0], label, *LABELS[2:]])
    with pytest.raises(ValueError, match=f"Row 1 .*{message}"):
        ksl.losses.CTC()(labels, masked(LOGITS, REAL))


@pytest.mark.parametrize("options", COMPILED, ids=str)
def test_in_a_plain_model_it_is_an_error_or_under_xla_nan_and_harms_no_weight(options):
    model = model_of(ksl.MaskZero(layers.Dense(4)))
    model.compile("sgd", ksl.losses.CTC(), **options)
    before, data = model.get_weights(), (normal(1, 2, 2), np.array([[2, 2]]))
    if options["jit_compile"]:
        assert np.isnan(model.train_on_batch(*data))
    else:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="Row 0 has too few"):
            model.train_on_batch(*data)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("as_lists", [True, False])
def test_our_model_names_the_row_of_the_data_on_every_backend(as_lists):
    model = ksl.Sequential([keras.Input((None, 2)), layers.Masking(), layers.Dense(4)])
    model.compile("sgd", ksl.losses.CTC())
    x, labels = normal(12, 3, 2), np.array([[1, 2, 3]] * 9 + [[1, 1, 3]] + [[1, 2, 3]] * 2)
    data = (list(x), labels.tolist()) if as_lists else (x, labels)
    with pytest.raises(ValueError, match="Row 9 has too few frames"):
        model.fit(*data, batch_size=4, verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert np.isfinite(model.fit(*(part[:8] for part in data), 4, verbose=0).history["loss"]).all()


@pytest.mark.one_backend
def test_in_a_list_the_blank_is_no_padding():
    model = ksl.Sequential([keras.Input((None, 2)), layers.Dense(4)])
    model.compile("sgd", ksl.losses.CTC())
    with pytest.raises(ValueError, match="Row 1 has the index of the CTC blank"):
        model.evaluate(list(normal(2, 4, 2)), [[1], [2, 0]], verbose=0)


HEADS = {
    "softmax": lambda: ksl.TimeDistributedFF(layers.Dense(4, "softmax")),
    "sigmoid": lambda: layers.Dense(4, "sigmoid"),
    "linear": lambda: layers.Dense(4),
}


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (keras.Sequential, "softmax"),
        (ksl.Sequential, "sigmoid"),
        *(
            pytest.param(keras.Sequential, n, marks=pytest.mark.one_backend)
            for n in ("sigmoid", "linear")
        ),
        *(
            pytest.param(ksl.Sequential, n, marks=pytest.mark.one_backend)
            for n in ("softmax", "linear")
        ),
    ],
)
def test_the_model_says_whether_its_scores_are_probabilities(cls, name):
    """The linear layer's scores are distributions too."""
    model, x = cls([keras.Input((None, 4)), ksl.MaskZero(), HEADS[name]()]), ops.softmax(LOGITS)
    model.set_weights([np.eye(4), np.zeros(4)])
    model.compile("sgd", ksl.losses.CTC())
    logits = array(ops.sigmoid(x) if name == "sigmoid" else x)
    got = model.test_on_batch(array(x) * REAL[..., None], LABELS)
    close(got, by_tensorflow(LABELS, logits, REAL, 0).mean())


@pytest.mark.one_backend
def test_scores_that_may_be_probabilities_are_asked_about_whatever_the_other_rows_hold():
    scores = np.concatenate([LOGITS[:3], array(ops.softmax(LOGITS[3:]))])
    with pytest.raises(ValueError, match=r"Row 3 .*from_logits"):
        ksl.losses.CTC()(LABELS, scores)
    sigmoid = keras.activations.sigmoid(ops.convert_to_tensor(LOGITS))
    close(
        ksl.losses.CTC()(LABELS, sigmoid), ksl.losses.CTC(from_logits=True)(LABELS, array(sigmoid))
    )


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("name", "value"),
    [("y_true", LABELS[:4]), ("y_true", LOGITS), ("y_pred", LOGITS[0]), ("sample_weight", REAL)],
)
def test_a_wrong_shape_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must.*Received: {name}.shape"):
        ksl.losses.CTC()(**{"y_true": LABELS, "y_pred": LOGITS, name: value})


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (lambda h: h + ksl.BlockLSTM(4)(h), "its mask is lost"),
        (lambda h: layers.Conv1D(4, 3, padding="same")(h), "mixes the padding"),
        (lambda h: layers.Softmax()(h), "mixes the padding"),
    ],
)
@pytest.mark.one_backend
@pytest.mark.filterwarnings("ignore:Layer")
def test_an_output_that_has_lost_its_mask_is_refused(head, cause):
    x = keras.Input((None, 4))
    model = keras.Model(x, head(ksl.MaskZero()(x)))
    scores, labels = LOGITS[1:, 1:] * REAL[1:, 1:, None], LABELS[1:]
    model.compile("sgd", ksl.losses.CTC())
    with pytest.raises(ValueError, match=cause):
        model.train_on_batch(scores, labels)
    safe = ksl.from_keras(model)
    safe.compile("sgd", ksl.losses.CTC())
    assert np.isfinite(safe.train_on_batch(scores, labels))


@pytest.mark.one_backend
def test_an_import_keeps_its_mask_past_a_convolution():
    def function(x, lengths):
        y, _ = rnn.fused(rnn.swap(x), rnn.lstm_weights("lstm", 4, 3), lengths)
        return tf.nn.conv1d(rnn.swap(y), rnn.variable("kernel", 3, 3, 4), 1, "SAME")

    lengths, labels = np.int32([5, 3]), LABELS[:2]
    graph = Written(function, LOGITS[:2], lengths)
    model = reloaded_model(graph.check())
    model.compile("sgd", ksl.losses.CTC())
    expected = by_tensorflow(labels, *graph.expected(), np.arange(5) < lengths[:, None], 0)
    close(model.test_on_batch([LOGITS[:2], lengths], labels), expected.mean())


@pytest.mark.one_backend
def test_a_softmax_that_underflows_gives_the_loss_of_its_logits():
    logits = ops.convert_to_tensor(LOGITS * 100)
    loss = ksl.losses.CTC(reduction=None)
    close(loss(LABELS, keras.activations.softmax(logits)) / 100, loss(LABELS, logits) / 100)


class OwnLoss(ksl.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ksl.losses.CTC(-1)(y, y_pred)


@pytest.mark.parametrize("cls", [OwnLoss, *once(ksl.Model)])
def test_called_by_a_method_or_a_function_of_ones_own(cls):
    x, rows = keras.Input((None, 2)), [normal(4, 2), normal(2, 2)]
    model = cls(x, layers.Dense(4)(x))
    model.compile("sgd", None if cls is OwnLoss else lambda y, p: ksl.losses.CTC(-1)(y, p))
    labels, before = [[0, 1, 2], [0]], model.get_weights()
    each = [ksl.losses.CTC(-1)([y], model(row[None])) for y, row in zip(labels, rows, strict=True)]
    close(model.test_on_batch(rows, labels), np.mean(list(map(float, each))))
    with pytest.raises(ValueError, match=r"Row 1 .*too few frames"):
        model.train_on_batch(rows, [[0, 1, 2], [1, 1]])
    np.testing.assert_equal(model.get_weights(), before)
