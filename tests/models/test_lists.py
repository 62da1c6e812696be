"""Lists of rows go in, and lists of rows come out."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from keras_seqlayers.models.data import read_data
from keras_seqlayers.models.lists import Job
from tests.helpers import about, about_each, once
from tests.rows import LENGTHS, build, draw, draw_ids, mse, pad, scores

X, Y = draw(3), draw(2)
MANY = np.random.default_rng(0).integers(1, 40, 50)


def predict(model, x, **options):
    return model.predict(x, verbose=0, **options)


def windows(x):
    return layers.Conv1D(2, 3, padding="same")(x)


def objects(rows):
    array = np.empty(len(rows), object)
    array[:] = rows
    return array


FORMS = {
    "arrays": list,
    "tuple": tuple,
    "python": lambda rows: [row.tolist() for row in rows],
    "objects": objects,
    "list_of_one_input": lambda rows: [rows],
    "named": lambda rows: {"x": rows},
    "tensors": lambda rows: list(map(ops.convert_to_tensor, rows)),
}


@pytest.mark.one_backend
@pytest.mark.parametrize("form", FORMS)
def test_rows_in_any_form_come_back_in_order_and_zeros_are_data(form):
    model, alone = build(windows, keras.Input((None, 3), name="x"))
    x = [np.where(np.arange(len(row))[:, None] == 1, 0, row) for row in X]
    about_each(predict(model, FORMS[form](x), batch_size=2), alone(x))
    about_each(model.predict_on_batch(FORMS[form](x[:1])), alone(x[:1]))


BODIES = {
    "strided": lambda x: ksl.Bidirectional(ksl.BlockLSTM(2))(layers.Conv1D(2, 3, 2, "same")(x)),
    "backwards": lambda x: ksl.BlockLSTM(2, go_backwards=True)(x),
    "upsampled": lambda x: layers.UpSampling1D()(windows(x)),
    "masked_within": lambda x: ksl.BlockLSTM(2)(layers.Masking()(x)),
}


@pytest.mark.parametrize("name", ["strided", *once(*list(BODIES)[1:])])
def test_targets_have_the_steps_of_the_output(name):
    model, alone = build(BODIES[name])
    x = [row * (np.arange(len(row)) != 1)[:, None] for row in X] if name == "masked_within" else X
    want = alone(x)
    about_each(predict(model, x, batch_size=3), want)
    y = draw(want[0].shape[1], map(len, want))
    model.compile("sgd", "mse")
    real = np.concatenate(want).any(axis=1)
    about(scores(model, x, y), mse([np.concatenate(want)[real]], [np.concatenate(y)[real]]))
    with pytest.raises(ValueError, match=rf"Row 2 of y .* which is {len(y[2])}\."):
        model.fit(x, [*y[:2], y[2][1:], *y[3:]], verbose=0)


def test_several_inputs_and_outputs_with_a_table():
    def body(source, target, facts):
        attention = layers.Attention()([target, source], return_attention_scores=True)
        return {"steps": attention[0], "scores": attention[1], "rows": ops.mean(source, 1) + facts}

    model, alone = build(body, *map(keras.Input, [(None, 3), (None, 3), (3,)]))
    x = [X, draw(3, LENGTHS[::-1], seed=1), draw(3, [5])[0]]
    got, want = predict(model, x, batch_size=3), alone(*x)
    assert [type(got[name]) for name in ("steps", "scores", "rows")] == [list, list, np.ndarray]
    for name in got:
        about_each(got[name], [row[name] for row in want])


def test_characters_in_words():
    embed, read = layers.Embedding(6, 2), layers.GlobalMaxPooling1D()
    x = keras.Input((None, None), dtype="int32")
    model = ksl.Model(x, [characters := embed(x), ksl.TimeDistributedFF(read)(characters)])
    sentences = [[[1, 0], [5, 2, 3, 0]], [[4]], [[2], [0, 0, 1], [3, 3]]]
    table, (got_characters, got_words) = embed.get_weights()[0], predict(model, sentences)
    for sentence, each, words in zip(sentences, got_characters, got_words, strict=True):
        about_each(each, [table[word] for word in sentence])
        about(words, [table[word].max(0) for word in sentence])


@pytest.mark.one_backend
def test_an_empty_row_and_an_output_without_time():
    model, alone = build(lambda x: [h := windows(x), layers.GlobalAveragePooling1D()(h)])
    steps, rows = predict(model, [[], X[0].tolist()])
    assert steps[0].shape == (0, 2)
    about(rows, [[0, 0], alone(X[:1])[0][1]])


BAD = {
    r"Row 3 of x must have shape \(None, 3\)": ([*X[:3], X[3][:, :2], X[4]], Y),
    r"Row 0 of y must have shape \(None, 2\)": (X, [Y[0][:, :1], *Y[1:]]),
    r"Row 4 of y must have the same length as row 4 of x": (X, [*Y[:4], Y[4][:5]]),
    r"Row 1 of x must hold numbers": ([X[0], None, *X[2:]], Y),
    r"Row 1 of x .* differ in size": ([X[0], [[1, 2, 3], [4]], *X[2:]], Y),
    r"5 in x and 4 in y": (X, Y[:4]),
    r"x has no rows": ([], []),
    r"Row 0 of y must have the same length.*For one label for each row": (X, pad(Y)),
}


@pytest.mark.one_backend
@pytest.mark.parametrize("message", BAD)
def test_bad_data_is_named_before_any_weight_changes(message):
    model, _ = build(windows)
    model.compile("sgd", "mse")
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.fit(*BAD[message], batch_size=1, verbose=0)
    with pytest.raises(ValueError, match="the validation"):
        model.fit(X, Y, validation_data=BAD[message], verbose=0)
    about_each(model.get_weights(), before)


@pytest.mark.one_backend
def test_an_example_that_is_not_in_a_list_is_named_and_the_remedy_works():
    model, _ = build(
        lambda x, static: layers.GlobalMaxPooling1D()(x) + static,
        keras.Input((None, 3), name="series"),
        keras.Input((3,), name="static"),
    )
    static = np.float32([1, 2, 3])
    for given in [X[0], static], {"series": X[0], "static": static}:
        with pytest.raises(ValueError, match=r"'series', but it has one axis too few.*in a list"):
            predict(model, given)
    about(predict(model, [[X[0]], [static]]), [X[0].max(axis=0) + static])


@pytest.mark.parametrize("is_per_step", [True, False])
def test_a_label_beyond_the_last_class_is_named_unless_it_is_ignored(is_per_step):
    pooling = layers.Identity() if is_per_step else layers.GlobalMaxPooling1D()
    model, _ = build(pooling)
    labels = [np.full(len(x) if is_per_step else (), 1 + 2 * (i == 2)) for i, x in enumerate(X)]
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.raises(ValueError, match=r"Row 2 of y .* must run from 0 to 2.*the label 3"):
        scores(model, X, labels)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(True, ignore_class=3))
    assert np.isfinite(scores(model, X, labels))


@pytest.mark.parametrize("is_list", [True, False])
def test_the_label_of_an_empty_row_is_never_read(is_list):
    model = ksl.Sequential([keras.Input((None, 3)), ksl.MaskZero(), layers.GlobalMaxPooling1D()])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    rows, labels = [*X, X[0][:0]], np.array([0, 1, 2, 0, 1, 255])
    got = scores(model, rows if is_list else pad(rows), labels, batch_size=2)
    about(got, scores(model, X, labels[:-1]))


@pytest.mark.one_backend
def test_names_in_place_of_labels_are_named():
    model, _ = build(layers.GlobalMaxPooling1D())
    model.compile(loss="sparse_categorical_crossentropy")
    for names in list("abcab"), np.array(list("abcab")):
        with pytest.raises(ValueError, match="Replace each name by its integer id"):
            scores(model, X, names)


@pytest.mark.one_backend
def test_other_mistakes_name_their_row():
    model, _ = build(
        lambda ids, x: layers.Embedding(4, 3)(ids) + x,
        keras.Input((None,), dtype="int32"),
        keras.Input((None, 3)),
    )
    ids = draw_ids(4)
    with pytest.raises(
        ValueError, match=r"Row 2 of x\[1\] must have the same length as row 2 of x\[0\]"
    ):
        predict(model, [ids, [*X[:2], X[2][1:], *X[3:]]])
    with pytest.raises(ValueError, match=r"Row 1 of x\[0\] must hold numbers that fit int32.*1\.5"):
        predict(model, [[ids[0], [1.5, 2], *ids[2:]], X])
    pooled, _ = build(layers.GlobalMaxPooling1D())
    pooled.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"Row 1 of y"):
        pooled.fit(X, [[1, 0, 0], [0, 1], *[[0, 0, 1]] * 3], verbose=0)


def test_validation_split_holds_out_the_last_rows():
    model, alone = build(windows)
    model.compile(
        keras.optimizers.SGD(0.0),
        "mse",
        steps_per_execution=1 + (keras.backend.backend() != "torch"),
    )
    history = model.fit(X, Y, batch_size=1, epochs=2, validation_split=0.4, verbose=0).history
    about(history["loss"], [mse(alone(X[:3]), Y[:3])] * 2)
    about(history["val_loss"], [mse(alone(X[3:]), Y[3:])] * 2)


@pytest.mark.parametrize("shuffle", [True, False])
def test_lists_move_the_weights_as_the_padded_array_does(shuffle):
    """With small steps, an epoch's change is the sum of its batches' gradients."""
    model, _ = build(lambda x: layers.Dense(2)(layers.Masking()(x)))
    x = draw(3, MANY)
    y = [np.full((n, 2), 5 if n < 15 else -1, "float32") for n in MANY]  # short rows pull one way
    start, changes, padded = model.get_weights(), [], (pad(x, total=40), pad(y, total=40))
    # Shuffled, five batches must do what one step on all rows does, at five times the rate.
    for data, size, rate in ((x, y), 10, 1e-3), (padded, *((50, 5e-3) if shuffle else (10, 1e-3))):
        model.set_weights(start)
        model.compile(keras.optimizers.SGD(rate), "mse")
        model.fit(*data, batch_size=size, shuffle=shuffle, verbose=0)
        changes.append(model.get_weights()[1] - start[1])
    np.testing.assert_allclose(*changes, rtol=0.03 if shuffle else 1e-3)


def epochs_of(model, lengths, count=2, **options):
    """The rows of each batch, and its padded size, in each of some epochs."""
    x = [np.full((length, 1), index, "float32") for index, length in enumerate(lengths)]
    model.compile("sgd", "mse")
    batches = Job(model, read_data(model, x, x), 8).epochs(training=True, **options)
    for _ in range(count):
        batches.on_epoch_begin()
        yield [
            (x.values[:, 0, 0].tolist(), x.values.shape[1]) for x, _ in batches.get_numpy_iterator()
        ]


@pytest.mark.one_backend
def test_an_epoch_has_each_row_once_in_new_batches_of_like_length():
    lengths = np.random.default_rng(0).integers(1, 200, 403)
    first, second = epochs_of(
        ksl.Sequential([keras.Input((None, 1)), layers.Dense(1)]), lengths, shuffle=True
    )
    for epoch in first, second:
        assert sorted(row for rows, _ in epoch for row in rows) == list(range(403))
        assert sorted(len(rows) for rows, _ in epoch) == [3] + [8] * 50
        assert len({size for _, size in epoch}) <= 12
        assert sum(len(rows) * size for rows, size in epoch) < 1.5 * lengths.sum()
    assert (
        len({frozenset(rows) for rows, _ in first} & {frozenset(rows) for rows, _ in second}) < 25
    )
    assert [size for _, size in first] != sorted(size for _, size in first)


MIXING = {
    "statistics": lambda x: layers.BatchNormalization()(x),
    "op": lambda x: layers.Dense(1)(x) - ops.mean(ops.max(x, 1), 0),
}


@pytest.mark.one_backend
@pytest.mark.parametrize("name", MIXING)
def test_rows_that_affect_each_other_are_not_sorted(name):
    model, _ = build(MIXING[name], keras.Input((None, 1)))
    (epoch,) = epochs_of(model, np.arange(1, 65), count=1, shuffle=True)
    assert np.mean([np.ptp(rows) for rows, _ in epoch]) > 30
    if name == "op":
        x = draw(1, MANY)
        about_each(
            predict(model, x, batch_size=25),
            [*model.predict_on_batch(x[:25]), *model.predict_on_batch(x[25:])],
        )


def test_a_stateful_model_gets_its_rows_in_order():
    model = ksl.Sequential([keras.Input((None, 3), batch_size=1), ksl.BlockLSTM(2, stateful=True)])
    whole = model.predict_on_batch(np.concatenate(X)[None])[0]
    model.layers[0].reset_state()
    about(np.concatenate(predict(model, X, batch_size=1)), whole)


class Positions(keras.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(70, shape[-1]))

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.one_backend
def test_batches_are_padded_only_to_lengths_that_the_layers_take():
    model, alone = build(Positions())
    x = draw(3, (70, 3, 65))
    about_each(predict(model, x), alone(x))
    model, alone = build(layers.Reshape((-1, 9)))
    x = draw(3, (3, 9, 15, 30, 6))
    about_each(predict(model, x, batch_size=2), alone(x))


@pytest.mark.one_backend
def test_predict_runs_callbacks_and_takes_the_rows_that_steps_asks_for():
    (model, alone), seen = build(windows), []
    callback = keras.callbacks.Callback()
    callback.on_predict_batch_end = lambda index, logs: seen.append(len(logs["outputs"]))
    about_each(predict(model, X, batch_size=2, steps=2, callbacks=[callback]), alone(X[:4]))
    assert seen == [2, 2]


@pytest.mark.one_backend
def test_validation_steps_takes_the_first_rows():
    model, alone = build(windows)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    history = model.fit(X, Y, 2, verbose=0, validation_data=(X, Y), validation_steps=1).history
    about(history["val_loss"], [mse(alone(X[:2]), Y[:2])])
    with pytest.raises(ValueError, match=r"row 0 of the data has the shapes .*'y': \[5, 4\]"):
        model.fit(X, draw(4), verbose=0)


@pytest.mark.one_backend
def test_the_first_mistakes_of_a_newcomer_are_named():
    model = ksl.Sequential([keras.Input((None, 3)), ksl.BlockLSTM(2)])
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="Pass `return_sequences=False`"):
        model.fit(draw(3, (2, 1)), [0, 1], verbose=0)
    with pytest.raises(ValueError, match="y must hold numbers"):
        model.fit(draw(3, (2, 1)), [["O", "B"], ["O"]], verbose=0)
