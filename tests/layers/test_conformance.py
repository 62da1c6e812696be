"""What every public layer must do, in every data format."""

import copy
import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import (
    COMPILED,
    FORMATS,
    MASK,
    array,
    assert_padding_is_ignored,
    assert_same_step,
    close,
    compile_for_steps,
    dtype_of,
    in_format,
    input_for,
    mask_in_format,
    mask_list,
    masked,
    no_lost_masks,
    normal,
    padded,
    reloaded,
    training_step,
)

pytestmark = no_lost_masks


def lstm(data_format, **options):
    options = {"use_peephole": True, "cell_clip": 2.0, "forget_bias": 0.5, **options}
    # Larger peepholes make the cell feed on itself, which amplifies any rounding of its weights.
    peepholes = keras.initializers.Constant(0.25)
    return ksl.BlockLSTM(2, peephole_initializer=peepholes, data_format=data_format, **options)


MAKERS = {
    ksl.Bidirectional: lambda f, **options: ksl.Bidirectional(lstm(f), "ave", **options),
    ksl.BlockLSTM: lstm,
    ksl.LastTimeStep: lambda f, **options: ksl.LastTimeStep(lstm(f), **options),
    ksl.MaskZero: lambda f, **options: ksl.MaskZero(lstm(f), -1.0, **options),
    ksl.TimeDistributedFF: lambda f, **options: ksl.TimeDistributedFF(
        layers.Dense(2, "tanh", bias_initializer="ones"), mask_zero=True, data_format=f, **options
    ),
}
every_layer = pytest.mark.parametrize("make", MAKERS.values(), ids=[c.__name__ for c in MAKERS])
# The other two have no weights or no time, so part of the suite applies.
OTHER_MAKERS = {
    ksl.BlockLSTMCell: lambda _, **options: ksl.BlockLSTMCell(
        2, use_peephole=True, cell_clip=2.0, forget_bias=0.5, **options
    ),
    ksl.CTCDecode: lambda f, **options: ksl.CTCDecode(
        -1, merge_repeated=False, data_format=f, **options
    ),
}
# These have one data format, and suites of their own.
ELSEWHERE = {ksl.CRF, ksl.RepeatOverTime, ksl.Model, ksl.Sequential}


def cell_in_a_loop(data_format):
    cell = OTHER_MAKERS[ksl.BlockLSTMCell](data_format)
    return ksl.MaskZero(layers.RNN(cell, return_sequences=True), None)


def also(make, marks=()):
    makers = [pytest.param(each, id=cls.__name__) for cls, each in MAKERS.items()]
    return pytest.mark.parametrize("make", [*makers, pytest.param(make, marks=marks)])


def decoder(data_format, **options):
    return OTHER_MAKERS[ksl.CTCDecode](data_format, **options)


every_format = pytest.mark.parametrize("data_format", FORMATS)

X = normal(3, 3, 2)
PADDED = padded(X, MASK, np.nan)


def padded_input(data_format):
    return masked(in_format(PADDED, data_format), mask_in_format(MASK, data_format))


def model_around(layer, data_format, sequential=False):
    stack = [ksl.MaskZero(mask_value=np.nan, data_format=data_format), layer]
    inputs = input_for(X, data_format)
    if sequential:
        return keras.Sequential([inputs, *stack])
    return keras.Model(inputs, stack[1](stack[0](inputs)))


def test_every_public_layer_is_in_this_suite():
    public = [getattr(ksl, name) for name in ksl.__all__]
    makers = MAKERS | OTHER_MAKERS
    classes = {c for c in public if isinstance(c, type) and issubclass(c, layers.Layer)}
    assert set(makers) == classes - ELSEWHERE
    assert all(type(make("channels_last")) is cls for cls, make in makers.items())


@every_layer
@every_format
def test_build_makes_all_weights_and_shapes_are_inferred(make, data_format):
    layer, symbolic = make(data_format), input_for(X, data_format)
    assert (
        make(data_format).compute_output_shape(symbolic.shape) == make(data_format)(symbolic).shape
    )
    layer.build(symbolic.shape)
    weights = [weight.path for weight in layer.trainable_weights]
    x = padded_input(data_format)
    outputs = layer(x)
    assert weights == [weight.path for weight in layer.weights] != []
    assert layer.compute_output_shape(tuple(x.shape)) == tuple(outputs.shape)
    assert layer.compute_output_shape(symbolic.shape) == layer(symbolic).shape
    assert layer(symbolic).shape == tuple(2 if size == 2 else None for size in outputs.shape)


@also(decoder)
@every_format
def test_config_round_trip(make, data_format):
    layer = make(data_format, name="named", trainable=False)
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(layer), allow_nan=False))
    untouched = copy.deepcopy(config)
    clone = keras.saving.deserialize_keras_object(config)
    assert config == untouched
    assert clone.get_config() == layer.get_config()

    x = padded_input(data_format)
    expected, _ = layer(x), clone(x)
    clone.set_weights(layer.get_weights())
    close(clone(x), expected)
    assert layer.trainable_weights == clone.trainable_weights == []


@also(decoder)
@every_format
def test_masks_come_in_and_go_out(make, data_format):
    layer, x, mask = make(data_format), padded_input(data_format), mask_in_format(MASK, data_format)
    ends_time = isinstance(layer, ksl.LastTimeStep | ksl.CTCDecode)
    expected = None if ends_time else mask.astype(int).tolist()
    attached = layer(x)
    assert mask_list(attached) == expected
    computed = layer.compute_mask(x, ops.convert_to_tensor(mask))
    assert (computed if computed is None else array(computed).tolist()) == expected

    bare = ops.convert_to_tensor(in_format(PADDED, data_format))
    passed = layer(bare, mask=mask.astype("float32"))
    close(passed, attached)
    assert mask_list(passed) == expected
    assert mask_list(bare) is None


@also(cell_in_a_loop)
def test_padding_is_ignored_in_graphs_and_under_xla(make):
    model = model_around(make("channels_last"), "channels_last")
    assert_padding_is_ignored(model, X, runs=COMPILED)


@every_layer
@every_format
def test_activity_loss_is_for_each_sequence_with_real_steps(make, data_format):
    layer = make(data_format, activity_regularizer=keras.regularizers.L2(1))
    outputs = layer(padded_input(data_format))
    close(sum(layer.losses), np.square(array(outputs)).sum() / MASK.any(axis=1).sum())


def test_activity_loss_does_not_overflow_in_half_precision(mixed_float16):
    layer = ksl.TimeDistributedFF(layers.Identity(activity_regularizer=keras.regularizers.L2(1)))
    layer(np.full((1, 2, 1), 1000, "float32"))
    close(sum(layer.losses), 2e6)


@every_layer
def test_a_layer_made_untrainable_has_nothing_to_train(make):
    model = keras.Sequential([input_for(X), make("channels_last", trainable=False)])
    assert model.trainable_weights == []
    assert not any(weight.trainable for weight in model.weights)


@every_layer
def test_formats_agree_in_outputs_training_and_after_reloading(make, tmp_path):
    results, weights = [], None
    for data_format in FORMATS:
        model = model_around(make(data_format), data_format)
        weights = weights or model.get_weights()
        model.set_weights(weights)
        model, x = reloaded(model, tmp_path), in_format(PADDED, data_format)
        outputs = array(model(x))
        compile_for_steps(model, data_format)
        step = training_step(model, x, np.ones_like(outputs))
        results.append((in_format(outputs, data_format) if outputs.ndim > 2 else outputs, step))
    for outputs, step in results[1:]:
        close(outputs, results[0][0])
        assert_same_step(step, results[0][1])


@also(cell_in_a_loop, pytest.mark.one_backend)
def test_sequential_model_fits_saves_and_copies(make, tmp_path):
    model = model_around(make("channels_last"), "channels_last", sequential=True)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    y = np.full(model(PADDED).shape, -0.5, "float32")
    losses = model.fit(PADDED, y, epochs=3, verbose=0).history["loss"]
    assert losses[2] < losses[1] < losses[0]
    for clone in reloaded(model, tmp_path), pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        close(clone(PADDED), model(PADDED))


@every_layer
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.05)])
def test_mixed_precision_stays_close_over_1000_steps(make, dtype, tolerance, set_policy):
    x = normal(2, 1000, 2)
    x[0, 900:] = x[1, ::7] = np.nan
    exact = model_around(make("channels_last"), "channels_last")
    set_policy(f"mixed_{dtype}")
    model = model_around(make("channels_last"), "channels_last")
    model.set_weights(exact.get_weights())
    assert dtype_of(model(PADDED)) == model.output.dtype == dtype
    assert {weight.dtype for weight in model.weights} == {"float32"}
    close(model.predict_on_batch(x).astype("float32"), exact.predict_on_batch(x), tolerance)


@also(cell_in_a_loop, pytest.mark.one_backend)
def test_mixed_precision_trains(make, mixed_float16):
    model = model_around(make("channels_last"), "channels_last")
    compile_for_steps(model, auto_scale_loss=False)
    _, weights = training_step(model, PADDED, np.zeros(model(PADDED).shape, "float32"))
    assert all(np.isfinite(weight).all() for weight in weights)
    assert (weights[0] != model.get_weights()[0]).any()


@every_layer
def test_nothing_real_gives_zeros_and_no_gradient(make):
    layer = make("channels_last")
    model = model_around(layer, "channels_last")
    # The product drops the mask, so that the loss pulls on every output.
    model = keras.Model(model.input, model.output * 1.0)
    model.compile("sgd", lambda y_true, y_pred: ops.sum(ops.square(y_pred - y_true)))
    for batch, steps in (4, 5), (0, 5), (4, 0):
        x = np.full((batch, steps, 2), np.nan, "float32")
        zeros = np.zeros(layer.compute_output_shape(x.shape), "float32")
        close(model.predict_on_batch(x), zeros)
        for weight, before in zip(
            training_step(model, x, zeros + 1)[1], model.get_weights(), strict=True
        ):
            close(weight, before)


@also(decoder)
@every_format
def test_wrong_rank_and_wrong_mask_are_named(make, data_format):
    with pytest.raises(ValueError, match=r"(?s)`(inputs|sequences)`.*Received.*\(4,\)"):
        make(data_format)(normal(4))
    with pytest.raises(ValueError, match=r"(?s)`mask` must have shape.*Received.*\(7, 6\)"):
        make(data_format)(in_format(PADDED, data_format), mask=np.ones((7, 6), bool))


@also(decoder)
def test_a_ragged_tensor_is_told_to_pad(make):
    with pytest.raises(ValueError, match=r"not ragged tensors\. Pad the rows"):
        make("channels_last")(tf.ragged.constant([[[1.0, 2.0]], []], ragged_rank=1))
    with pytest.raises(ValueError, match=r"not ragged tensors\. Pad the rows"):
        make("channels_last")(keras.KerasTensor((None, None, 2), ragged=True))


def test_check_padding_tells_our_layers_from_keras_own():
    x, y = normal(2, 3, 2), normal(2, 2)
    ours = keras.Sequential([ksl.MaskZero(), ksl.LastTimeStep()])
    ours.compile(loss="mse")
    ksl.check_padding(ours, x, y, sides=["left"])
    with pytest.raises(ksl.PaddingError, match="'mean'"):
        ksl.check_padding(keras.Sequential([layers.GlobalAveragePooling1D(name="mean")]), x)
