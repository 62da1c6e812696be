import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from keras_seqlayers import TimeDistributedFF as TD
from tests.helpers import (
    COMPILED,
    FORMATS,
    MASK,
    array,
    assert_padding_is_ignored,
    assert_same_step,
    both_lstms,
    close,
    column,
    compile_for_steps,
    dtype_of,
    in_format,
    mask_in_format,
    mask_list,
    masked,
    model_of,
    no_lost_masks,
    normal,
    padded,
    reloaded,
    training_step,
)

pytestmark = no_lost_masks

X = normal(3, 3, 2)
PADDED = padded(X, MASK, np.nan)


def nan_is_padding():
    return ksl.MaskZero(mask_value=np.nan)


class Affine(layers.Layer):
    def call(self, x, scale=1.0, shift=0.0, negate=False):
        return (-x if negate else x) * scale + shift


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = {"conv": layers.Conv1D(2, 1), "norm": layers.BatchNormalization()}

    def call(self, x):
        return self.parts["norm"](self.parts["conv"](x[..., None]))[:, 0]


def residual_model():
    x = keras.Input((2,))
    return keras.Model(x, layers.BatchNormalization()(x + layers.Dense(2)(x)))


def test_around_dense_it_is_dense_through_adam_steps_and_reloading(tmp_path):
    wrapped, bare = model_of(TD(layers.Dense(3))), model_of(layers.Dense(3))
    wrapped.set_weights(bare.get_weights())
    for model in wrapped, bare:
        model.compile(keras.optimizers.Adam(0.1), "mse")
        for _ in range(3):
            model.train_on_batch(X, normal(3, 3, 3))
    close(reloaded(wrapped, tmp_path)(X), bare(X))


@pytest.mark.parametrize("data_format", FORMATS)
def test_frames_of_any_rank_in_each_format(data_format):
    first = data_format == "channels_first"
    conv = layers.Conv2D(3, 2, bias_initializer="ones")
    inner = keras.Sequential([layers.Permute((2, 3, 1)), conv, layers.Permute((3, 1, 2))])
    video = normal(3, 3, 2, 3, 3)
    x = in_format(padded(video, MASK, np.inf), data_format)
    outputs = TD(inner, data_format=data_format)(x, mask=mask_in_format(MASK, data_format))
    expected = np.stack([array(inner(clip)) for clip in video])
    assert outputs.shape[1 if first else 2] == 3
    close(in_format(outputs, data_format), padded(expected, MASK, 0))


def test_the_global_image_format_plays_no_part():
    keras.config.set_image_data_format("channels_first")
    try:
        assert TD(layers.Dense(5))(X).shape == (3, 3, 5)
        assert ksl.LastTimeStep(ksl.MaskZero(ksl.BlockLSTM(5)))(X).shape == (3, 5)
    finally:
        keras.config.set_image_data_format("channels_last")


def test_several_inputs_and_outputs():
    a, b = keras.Input((2,)), keras.Input((2,))
    inner = keras.Model([a, b], {"sum": a + b, "both": ops.concatenate([a, b], 1)})
    x, y = normal(2, 3, 2), normal(2, 3, 2, seed=1)
    outputs = TD(inner)([x, y])
    close(outputs["sum"], x + y)
    close(outputs["both"], np.concatenate([x, y], 2))


def test_layer_without_compute_output_shape():
    class Twice(layers.Layer):
        def call(self, x):
            return ops.concatenate([x, x], -1)

    model, x = model_of(TD(Twice())), normal(2, 3, 2)
    assert model.output_shape == (None, None, 4)
    close(model(x), np.concatenate([x, x], -1))


def test_ids_of_rank_two():
    embedding, ids = layers.Embedding(9, 2), np.array([[1, 2, 3]])
    close(TD(embedding)(ids), embedding(ids))


def test_second_prediction_may_have_another_length():
    model = model_of(TD(layers.Dense(1)))
    for steps in (3, 4, 5):
        assert model.predict(normal(2, steps, 2), verbose=0).shape == (2, steps, 1)


def test_quantized_dense():
    model, x = model_of(TD(layers.Dense(3))), normal(2, 3, 2)
    expected = model(x)
    model.quantize("int8")
    assert model.layers[-1].layer.kernel.dtype == "int8"
    close(model(x), expected, atol=0.03)


@pytest.mark.usefixtures("mixed_float16")
def test_inner_layer_keeps_its_own_dtype():
    dense, x = layers.Dense(3, dtype="float32"), normal(2, 3, 2)
    model = model_of(TD(dense))
    assert dtype_of(model.output) == dtype_of(model(x)) == "float32"
    close(model(x), dense(x), atol=1e-6)


def test_inner_layer_runs_once_on_all_steps():
    shapes = []
    layer = TD(layers.Lambda(lambda x: shapes.append(tuple(x.shape)) or x, output_shape=(2,)))
    layer(normal(3, 200, 2))
    assert shapes == [(600, 2)]


def count_ops(layer, steps, with_padding):
    """The ops of one call: in TensorFlow's graph, in JAX's program, or as Torch runs them."""
    x = ops.ones((2, steps, 2))

    def call(x):
        return layer(x, mask=x[..., 0] > 0 if with_padding else None)

    call(x)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return len(tf.function(call).get_concrete_function(x).graph.get_operations())
    if keras.backend.backend() == "jax":
        import jax

        return len(jax.make_jaxpr(call)(x).eqns)
    import torch

    with torch.autograd.profiler.profile() as profile:
        call(x)
    return sum(event.cpu_parent is None for event in profile.function_events)


@pytest.mark.parametrize("with_padding", [False, True])
def test_the_graph_does_not_grow_with_time(with_padding):
    layer, stock = TD(layers.Dense(2)), layers.TimeDistributed(layers.Dense(2))
    assert count_ops(layer, 3, with_padding) == count_ops(layer, 200, with_padding)
    assert count_ops(stock, 3, False) < count_ops(stock, 4, False)


@pytest.mark.parametrize(
    "inner",
    [
        residual_model,
        Subclassed,
        lambda: keras.Sequential([layers.Dense(2, activity_regularizer="l1"), layers.Dense(2)]),
    ],
    ids=["functional", "subclassed", "activity loss"],
)
def test_padding_reaches_nothing_in_an_inner_model(inner, tmp_path):
    model = model_of(nan_is_padding(), TD(inner()))
    close(reloaded(model, tmp_path)(PADDED), model(PADDED))
    assert_padding_is_ignored(model, X, runs=COMPILED)


@pytest.mark.parametrize("function", [ops.log, ops.reciprocal, ops.sqrt])
def test_inner_layer_may_be_infinite_at_zero(function):
    positive = layers.Dense(2, use_bias=False, kernel_initializer="ones")
    inner = keras.Sequential([positive, layers.Lambda(function)])
    assert_padding_is_ignored(model_of(nan_is_padding(), TD(inner)), np.abs(X) + 1)


def test_batch_statistics_are_those_of_the_real_steps():
    wrapped, bare = (layers.BatchNormalization(momentum=0.5) for _ in range(2))
    outputs = TD(wrapped)(masked(PADDED, MASK), training=True)
    close(outputs, padded(array(bare(X, training=True)), MASK, 0))
    TD(wrapped)(masked(PADDED, np.zeros_like(MASK)), training=True)  # must leave them alone
    close(wrapped.moving_mean, bare.moving_mean)
    close(wrapped.moving_variance, bare.moving_variance)


def test_batch_normalization_counts_every_step():
    outputs = TD(layers.BatchNormalization())(column(1, 5, 9), training=True)
    close(outputs, column(-1.2247, 0, 1.2247), atol=1e-3)


def test_batch_normalization_behind_a_convolution():
    norm = layers.BatchNormalization(momentum=0)
    inner = keras.Sequential([layers.Conv2D(1, 1, kernel_initializer="ones"), norm])
    video = np.ones((1, 4, 2, 2, 1), "float32") * np.reshape([3, 4, 5, 0], (1, 4, 1, 1, 1))
    TD(inner)(masked(video.astype("float32"), [[1, 1, 1, 0]]), training=True)
    close(norm.moving_mean, [4])
    close(norm.moving_variance, [2 / 3])


@pytest.mark.parametrize("wrapper", [TD, ksl.MaskZero])
def test_masked_batch_normalization_with_one_channel(wrapper):
    layer = wrapper(layers.BatchNormalization())
    outputs = layer(masked(column(1, 5, 9, 70), [[1, 1, 1, 0]]), training=True)
    close(outputs, column(-1.2247, 0, 1.2247, 0), atol=1e-3)


def test_custom_layer_that_takes_a_mask_is_told_the_real_rows():
    class Centre(layers.Layer):
        def call(self, x, mask=None):
            weights = ops.ones_like(x[:, :1]) if mask is None else ops.cast(mask, x.dtype)[:, None]
            return x - ops.sum(x * weights, 0) / ops.sum(weights)

    close(TD(Centre())(masked(PADDED, MASK)), padded(X - X.mean((0, 1)), MASK, 0))


def test_nested_inputs_and_outputs_with_masks(tmp_path):
    a, b = keras.Input((2,), name="a"), keras.Input((), dtype="int32", name="b")
    embedded = layers.Embedding(4, 2)(b)
    inner = keras.Model({"a": a, "b": b}, [a * embedded, {"id": b + 1}])
    inputs = [keras.Input((None, 2)), keras.Input((None,), dtype="int32")]
    product, rest = TD(inner)({"a": nan_is_padding()(inputs[0]), "b": inputs[1]})
    model = reloaded(keras.Model(inputs, [product, rest["id"]]), tmp_path)

    ids = np.arange(9, dtype="int32").reshape(3, 3) % 4
    expected = inner({"a": X.reshape(9, 2), "b": ids.reshape(9)})[0]
    data = [PADDED, padded(ids, MASK, 99)]  # an id that the embedding does not have
    product, next_ids = model.predict_on_batch(data)
    close(product, padded(array(expected).reshape(3, 3, 2), MASK, 0))
    close(next_ids, padded(ids + 1, MASK, 0))
    assert dtype_of(next_ids) == "int32"
    assert [mask_list(y) for y in model(data)] == [MASK.tolist()] * 2


def test_a_step_is_real_if_it_is_in_every_input():
    x = column(1, 2, 3)
    outputs = TD(layers.Add())([masked(x, [[1, 1, 0]]), masked(x, [[0, 1, 1]])])
    close(outputs, column(0, 4, 0))
    assert mask_list(outputs) == [[0, 1, 0]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"negate": True, "scale": 2.0}, (-2, -4, 0)),
        ({"scale": np.array([3.0], "float32"), "shift": 1.0}, (4, 7, 0)),
        ({"shift": column(10, 20, np.nan), "negate": True}, (9, 18, 0)),
        ({"negate": None}, (1, 2, 0)),
    ],
    ids=["options", "tensor", "sequence", "none"],
)
def test_keyword_arguments_reach_the_layer_and_hide_no_mask(arguments, expected):
    outputs = TD(Affine())(masked(column(1, 2, np.nan), [[1, 1, 0]]), **arguments)
    close(outputs, column(*expected))
    assert mask_list(outputs) == [[1, 1, 0]]


def test_keyword_arguments_are_saved(tmp_path):
    x, memory = keras.Input((None, 3, 2)), keras.Input((None, 3, 2))
    attention = layers.MultiHeadAttention(1, 2)
    model = keras.Model([x, memory], TD(attention)(x, value=memory, use_causal_mask=True))
    data = [normal(1, 4, 3, 2), normal(1, 4, 3, 2, seed=1)]
    expected = attention(data[0][0], data[1][0], use_causal_mask=True)
    close(reloaded(model, tmp_path).predict_on_batch(data)[0], expected)


def test_a_shared_layer_stays_shared(tmp_path):
    dense, x = layers.Dense(2), keras.Input((None, 2))
    model = reloaded(keras.Model(x, dense(TD(dense)(TD(dense)(x)))), tmp_path)
    assert len(model.weights) == 2
    bare = keras.Model(x, dense(dense(dense(x))))
    for each in model, bare:
        compile_for_steps(each)
    assert_same_step(training_step(model, X, X), training_step(bare, X, X))


def test_freezing_and_weight_regularizers():
    frozen = layers.Dense(2, trainable=False)
    layer = TD(keras.Sequential([frozen, layers.Dense(1, kernel_regularizer="l2")]))
    layer(X)
    assert len(layer.trainable_weights) == len(layer.non_trainable_weights) == 2
    close(sum(layer.losses), 0.01 * np.square(array(layer.trainable_weights[0])).sum())
    layer.trainable = False
    assert layer.trainable_weights == []


def test_activity_loss_is_as_without_the_wrapper():
    dense, x = layers.Dense(3, activity_regularizer="l2"), normal(2, 3, 2)
    dense(x)
    expected = array(dense.losses[0])
    layer = TD(dense)
    layer(x)
    close(sum(layer.losses), expected)


def test_frozen_batch_normalization_uses_its_moving_statistics():
    norm = layers.BatchNormalization(epsilon=0, trainable=False)
    close(TD(norm)(masked(PADDED, MASK), training=True), padded(X, MASK, 0))


def test_dropout_is_independent_for_each_step():
    layer, x = TD(layers.Dropout(0.5)), np.ones((1, 20, 64), "float32")
    assert len(np.unique(array(layer(x, training=True))[0], axis=0)) == 20
    close(layer(x), x)


def test_mask_zero_masks_steps_that_are_all_zero():
    layer = TD(layers.Dense(1, bias_initializer="ones", kernel_initializer="ones"), mask_zero=True)
    outputs = layer(masked(np.array([[[0, 0], [0, 2], [1, 1]]], "float32"), [[1, 1, 0]]))
    close(outputs, column(0, 3, 0))
    assert mask_list(outputs) == [[0, 1, 0]]
    assert_padding_is_ignored(model_of(layer), X, fill=0)  # unlike BigDL, also in the gradients


def test_masked_steps_add_nothing_to_the_loss():
    model = model_of(layers.Masking(), TD(layers.Identity()), shape=(None, 1))
    model.compile(loss="mse")
    assert model.test_on_batch(column(1, 2, 0, 0), column(1, 2, 12, 12)) == 0


def test_without_a_mask_none_is_made():
    assert mask_list(TD(layers.Dense(1))(X)) is None


@both_lstms
def test_characters_in_words(lstm):
    embedding, reader = (
        layers.Embedding(9, 2, mask_zero=True),
        lstm(2, return_sequences=True, go_backwards=True),
    )
    words = TD(ksl.LastTimeStep(reader))(
        TD(embedding)(np.array([[[1, 2, 0], [0, 0, 0], [3, 0, 0]]]))
    )
    for word, ids in ((0, [1, 2]), (2, [3])):
        close(words[:, word], reader(ops.take(embedding.embeddings, np.array([ids]), 0))[:, -1])
    close(words[0, 1], [0, 0])
    assert mask_list(words) == [[1, 0, 1]]


def test_characters_read_by_a_plain_stock_lstm():
    embedding, reader = layers.Embedding(9, 2, mask_zero=True), layers.LSTM(3)
    words = TD(reader)(TD(embedding)(np.array([[[1, 2, 0], [0, 0, 0]]])))
    close(words[:, 0], reader(ops.take(embedding.embeddings, np.array([[1, 2]]), 0)))
    assert mask_list(words) == [[1, 0]]


def document_model():
    """Characters into words, words into sentences, and a vector for each sentence."""
    word = keras.Sequential([layers.Embedding(9, 2, mask_zero=True), layers.GRU(2)])
    sentence = ksl.LastTimeStep(ksl.BlockLSTM(2))
    stack = [TD(TD(word)), TD(TD(layers.BatchNormalization())), TD(sentence)]
    return model_of(*stack, shape=(None, None, None), dtype="int32")


@pytest.mark.parametrize("options", COMPILED, ids=str)
def test_characters_in_words_in_sentences(options, tmp_path):
    ids = np.random.default_rng(0).integers(1, 9, (2, 2, 2, 2), "int32")
    spaced = np.zeros((3, 3, 3, 4), "int32")
    spaced[:2, 1:, ::2, 1::2] = ids
    model, y = reloaded(document_model(), tmp_path), normal(3, 3, 2)
    compile_for_steps(model, **options)
    expected = np.pad(model.predict_on_batch(ids), [(0, 1), (1, 0), (0, 0)])
    close(model.predict_on_batch(spaced), expected)
    assert_same_step(training_step(model, spaced, y), training_step(model, ids, y[:2, 1:]), 1e-4)


@pytest.mark.parametrize("data_format", ["channels_last", "time_major"])
def test_a_nested_mask_goes_in_and_is_reduced_with_its_axis(data_format):
    x = np.array([[[[1.0], [3.0], [np.nan]], [[np.nan]] * 3]], "float32")
    x, mask = (in_format(value, data_format) for value in (x, ~np.isnan(x[..., 0])))
    kept = TD(layers.Identity(), data_format=data_format)(masked(x, mask))
    assert mask_list(kept) == mask.tolist()
    pooled = TD(layers.GlobalAveragePooling1D(), data_format=data_format)(kept)
    close(in_format(pooled, data_format), column(2, 0))
    assert mask_list(pooled) == mask.any(-1).tolist()


def test_characters_under_a_convolution_and_pooling():
    inner = keras.Sequential([layers.Conv1D(3, 2, padding="same"), layers.GlobalMaxPooling1D()])
    embedding = layers.Embedding(9, 2, mask_zero=True)
    model = model_of(TD(embedding), TD(inner), shape=(None, None), dtype="int32")
    words = model.predict_on_batch(np.array([[[1, 2, 3, 0], [0, 0, 0, 0], [0, 0, 4, 5]]]))[0]
    for index, ids in (0, [1, 2, 3]), (2, [4, 5]):
        close(words[index], inner(ops.take(embedding.embeddings, np.array([ids]), 0))[0])
    close(words[1], np.zeros(3))


SOFTMAXES = {
    "activation": lambda: [TD(layers.Dense(3, "softmax"))],
    "layer": lambda: [TD(layers.Dense(3)), TD(layers.Softmax())],
}


@pytest.mark.parametrize(
    ("head", "policy", "sparse"),
    [("activation", "float32", True), ("activation", "mixed_float16", False),
     ("layer", "float32", False)],
)  # fmt: skip
def test_cross_entropy_and_accuracy_count_real_steps_only(head, policy, sparse, set_policy):
    set_policy(policy)
    model = model_of(nan_is_padding(), *SOFTMAXES[head]())
    labels = np.arange(9).reshape(3, 3) % 3
    probabilities = array(ops.cast(model(X), "float32"))
    loss = -np.log(np.take_along_axis(probabilities, labels[..., None], -1)).mean()
    accuracy = (probabilities.argmax(-1) == labels).mean()

    name = "sparse_categorical_crossentropy" if sparse else "categorical_crossentropy"
    model.compile("sgd", name, metrics=["accuracy", name])
    y = padded(labels if sparse else np.eye(3, dtype="float32")[labels], MASK, 0)
    close(np.array(model.test_on_batch(PADDED, y)), [loss, accuracy, loss], 2e-3)
    # Keras's training step on JAX gives the mask to the loss, but not to the metrics.
    close(model.train_on_batch(PADDED, y)[0], loss, 2e-3)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: TD("dense"), "`layer` must be a `keras.layers.Layer`.*'dense'"),
        (lambda: TD(layers.Dense(1), data_format="NCW"), "`data_format` must be one of.*'NCW'"),
        (lambda: TD(layers.Dense(1), mask_zero="yes"), "`mask_zero` must be a boolean.*'yes'"),
        (lambda: TD(layers.Add())([X, PADDED]), r"must agree in batch and time.*\(4, 5, 2\)"),
        (lambda: TD(layers.Add())([X, X], mask=[MASK] * 3), "one for each of the 2 inputs"),
        (lambda: TD(layers.Identity())(X, mask=np.ones((3, 3, 7))), r"first axes of a step.*7"),
        (lambda: TD(layers.Lambda(ops.sum))(X), r"one row for each row.*shape \(\)"),
        (lambda: TD(layers.Lambda(lambda x: x[:1]))(X), r"one row for each row.*\(1, 2\)"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        attempt()
