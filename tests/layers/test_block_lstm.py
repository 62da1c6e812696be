import inspect

import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlayers import Bidirectional, BlockLSTM, LastTimeStep
from keras_seqlayers.layers.lstm_base import LSTMBase
from keras_seqlayers.padding.masks import mask_of
from tests.lstm.reference import (
    assert_close,
    call_with_weights,
    compiled,
    gradients,
    normal,
    numpy,
    numpy_lstm,
    random_layer,
)

MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0]], bool)
LAYOUTS = {"channels_last": (0, 1, 2), "channels_first": (0, 2, 1), "time_major": (1, 0, 2)}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("data_format", LAYOUTS)
def test_mask_lengths_and_state_combine(rng, data_format, go_backwards):
    layout, lengths = LAYOUTS[data_format], np.array([3, 4, 5, 2])
    real = MASK & (np.arange(5) < lengths[:, None])
    x, (h, c) = np.where(real[..., None], normal(rng, 4, 5, 2), np.nan), normal(rng, 2, 4, 3)
    options = {"data_format": data_format, "go_backwards": go_backwards, "return_state": True}
    layer = random_layer(rng, x.transpose(layout).shape, use_peephole=True, **options)
    in_format = np.transpose if data_format == "time_major" else np.asarray

    actual = layer(
        x.transpose(layout), initial_state=[h, c], mask=in_format(MASK), sequence_length=lengths
    )

    order = slice(None, None, -1 if go_backwards else 1)
    y, *state = numpy_lstm(x[:, order], real[:, order], h, c, *layer.get_weights())
    assert_close(actual, [y["h"].transpose(layout), *state])
    np.testing.assert_array_equal(numpy(mask_of(actual[0])), in_format(real[:, order]))


def test_an_attached_mask_is_honoured_beside_other_tensor_arguments(rng):
    x, (h, c) = normal(rng, 4, 5, 2) * MASK[..., None], normal(rng, 2, 4, 3)
    inputs = [keras.Input((None, 2)), keras.Input((3,)), keras.Input((3,))]
    layer = random_layer(rng, x.shape, return_sequences=False)
    model = keras.Model(inputs, layer(keras.layers.Masking()(inputs[0]), initial_state=inputs[1:]))
    _, expected, _ = numpy_lstm(x, MASK, h, c, *layer.get_weights())
    assert_close(model.predict_on_batch([x, h, c]), expected)


def test_lengths_keep_padding_out_of_the_loss(rng):
    x, lengths = keras.Input((None, 2)), keras.Input((), dtype="int32")
    model = keras.Model([x, lengths], BlockLSTM(1)(x, sequence_length=lengths))
    model.compile(loss="mse")
    x, y = normal(rng, 1, 5, 2), normal(rng, 1, 5, 1)
    padded, bare = (model.test_on_batch([x[:, :t], np.array([2])], y[:, :t]) for t in (5, 2))
    assert padded == pytest.approx(bare, rel=1e-5)


def test_chunks_with_explicit_state_equal_one_pass(rng):
    x, state, chunks = normal(rng, 4, 5, 2), None, []
    layer = random_layer(rng, x.shape, return_state=True, use_peephole=True, cell_clip=0.5)
    for part in (slice(0, 2), slice(2, 2), slice(2, 5)):
        y, *state = layer(x[:, part], initial_state=state, mask=MASK[:, part])
        chunks.append(y)
    assert_close([ops.concatenate(chunks, 1), *state], layer(x, mask=MASK))


def test_a_stateful_model_equals_one_pass_and_can_be_reset_and_set(rng):
    x = normal(rng, 2, 6, 2)
    whole = random_layer(rng, x.shape, return_state=True)
    expected, (_, *halfway) = numpy(whole(x)[0]), numpy(whole(x[:, :3]))
    layer = BlockLSTM(3, stateful=True)
    model = keras.Sequential([keras.Input((None, 2), batch_size=2), layer])
    model.set_weights(whole.get_weights())

    def predict(chunk):
        return model.predict(chunk, verbose=0)

    assert_close(np.concatenate([predict(x[:, :3]), predict(x[:, 3:])], 1), expected)
    layer.reset_state()
    assert_close(predict(x[:, :3]), expected[:, :3])
    layer.reset_state()
    layer.reset_state(halfway)
    assert_close(predict(x[:, 3:]), expected[:, 3:])


def test_a_stateful_model_carries_its_state_through_training_and_saves(rng, tmp_path):
    x, layer = normal(rng, 2, 6, 2), BlockLSTM(3, stateful=True)
    model = keras.Sequential([keras.Input((None, 2), batch_size=2), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    for chunk in (x[:, :3], x[:, 3:]):
        model.train_on_batch(chunk, np.ones((2, 3, 3)))
    y, *state = numpy_lstm(x, np.ones((2, 6)), *np.zeros((2, 2, 3)), *layer.get_weights())
    assert_close([variable.value for variable in layer.states], state)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), y["h"])


@pytest.mark.parametrize(
    ("policy", "tolerance"), [("mixed_float16", 3e-3), ("mixed_bfloat16", 3e-2)]
)
def test_mixed_precision_stays_close_over_1000_steps(rng, policy, tolerance, accelerated):
    x = normal(rng, 1, 1000, 2)
    # A cell that forgets little and admits little: half precision would lose what it adds.
    bias = keras.initializers.Constant(np.repeat([-6.0, 6.0, 1.0, 0.0], 3).tolist())
    layer = BlockLSTM(3, bias_initializer=bias, return_state=True, dtype=policy)
    layer.build(x.shape)
    actual = compiled(layer)(x)
    y, *state = numpy_lstm(x, np.ones((1, 1000)), *np.zeros((2, 1, 3)), *layer.get_weights())
    assert {keras.backend.standardize_dtype(part.dtype) for part in actual} == {policy[6:]}
    assert_close([ops.cast(part, "float32") for part in actual], [y["h"], *state], tolerance)


@pytest.mark.parametrize("gates", [False, True])
@pytest.mark.parametrize(("batch", "steps"), [(0, 3), (2, 0), (2, 3)])
def test_nothing_real_gives_the_initial_state_and_zero_gradients(rng, batch, steps, gates):
    x, state = np.full((batch, steps, 2), np.nan, "float32"), list(normal(rng, 2, batch, 3))
    layer = random_layer(rng, x.shape, return_state=True, return_gates=gates, use_peephole=True)
    options = {"initial_state": state, "mask": np.zeros((batch, steps), bool)}

    def loss(*weights):
        outputs = call_with_weights(layer, weights, x, **options)
        return sum(map(ops.sum, keras.tree.flatten(outputs)))

    y, *final = layer(x, **options)
    assert_close([y["h"] if gates else y, *final], [np.zeros((batch, steps, 3)), *state])
    weights = layer.get_weights()
    assert_close(gradients(loss, weights), [np.zeros_like(weight) for weight in weights])


@pytest.mark.parametrize("kind", ["dropout", "recurrent_dropout"])
def test_dropout_scales_the_same_features_at_every_step(rng, kind):
    x = np.tile(normal(rng, 1, 4, 1), (40, 1, 1))
    layer = random_layer(rng, x.shape, units=1, seed=1, **{kind: 0.5})

    def expected(factor):
        weights = layer.get_weights()
        weights[kind == "recurrent_dropout"] *= factor
        return numpy_lstm(x, np.ones((40, 4)), *np.zeros((2, 40, 1)), *weights)[0]["h"]

    first, second = (numpy(layer(x, training=True)) for _ in range(2))
    kept = np.isclose(first, expected(2), atol=1e-5).all(axis=(1, 2), keepdims=True)
    assert 5 < kept.sum() < 35
    assert_close(first, np.where(kept, expected(2), expected(0)))
    assert not np.allclose(first, second)
    assert_close(layer(x), expected(1))


def test_regularizers_and_constraints_reach_their_weights():
    for index, prefix in enumerate(["kernel", "recurrent", "bias", "peephole"]):
        options = {"initializer": "ones", "regularizer": "l1", "constraint": "non_neg"}
        layer = BlockLSTM(2, use_peephole=True, **{f"{prefix}_{k}": v for k, v in options.items()})
        layer = BlockLSTM.from_config(layer.get_config())
        layer.build((1, 1, 3))
        assert [w.constraint is not None for w in layer.weights] == [i == index for i in range(4)]
        assert_close(layer.losses, [np.float32(0.01 * layer.get_weights()[index].size)])


@pytest.mark.parametrize(
    "options",
    [
        {"units": 0},
        {"units": 2.5},
        {"forget_bias": "1"},
        {"cell_clip": float("nan")},
        {"dropout": 1.0},
        {"recurrent_dropout": -0.1},
        {"data_format": "NWC"},
        {"return_sequences": False, "return_gates": True},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    name, value = next(iter(options.items()))
    with pytest.raises(ValueError, match=f"Received: {name}={value!r}"):
        BlockLSTM(**{"units": 2, **options})


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "came"),
    [
        ("sequences", np.zeros((2, 5)), r"\(2, 5\)"),
        ("sequences", np.zeros((2, 5, 4)), r"\(2, 5, 4\)"),
        ("mask", np.ones((5, 2), bool), r"\(5, 2\)"),
        ("initial_state", np.zeros((2, 4)), r"\(2, 4\)"),
        ("initial_state", [np.zeros((2, 4)), np.zeros((1, 4))], r"\(1, 4\)"),
        ("sequence_length", np.array([1, 2, 3]), r"\(3,\)"),
        ("sequence_length", np.ones((2, 2), int), r"\(2, 2\)"),
        ("sequence_length", 2.5, "float"),
        ("sequence_length", 6, "6"),
        ("sequence_length", [1, -1], "-1"),
        ("sequence_length", np.array([1, 6]), "6"),
        ("sequence_length", np.int64(-1), "-1"),
    ],
)
def test_a_bad_call_argument_is_named(name, value, came, symbolic):
    layer = BlockLSTM(4)
    layer.build((None, None, 3))
    arguments = {"sequences": np.zeros((2, 5, 3)), name: value}
    if symbolic:
        arguments["sequences"] = keras.Input(batch_shape=arguments["sequences"].shape)
    with pytest.raises(ValueError, match=f"`{name}` must .* Received: .*{came}"):
        layer(arguments.pop("sequences"), **arguments)


def test_a_mask_passed_by_position_goes_on(rng):
    assert_close(mask_of(BlockLSTM(2)(normal(rng, 4, 5, 3), None, MASK)), MASK, 0)


@pytest.mark.one_backend
@pytest.mark.parametrize("wrap", [lambda layer: layer, Bidirectional, LastTimeStep])
def test_lengths_may_be_a_column(rng, wrap):
    layer, x, lengths = wrap(BlockLSTM(2)), normal(rng, 3, 3, 1), np.int32([3, 0, 2])
    inputs = [keras.Input((None, 1)), keras.Input((1,), dtype="int32")]
    model = keras.Model(inputs, layer(inputs[0], sequence_length=inputs[1]))
    expected = layer(x, mask=np.arange(3) < lengths[:, None])
    assert_close(model.predict_on_batch([x, lengths[:, None]]), expected)
    assert_close(layer(x, sequence_length=lengths[:, None]), expected)


@pytest.mark.one_backend
def test_each_argument_that_only_stock_lstm_has_gets_a_remedy():
    def names(*classes):
        return {name for cls in classes for name in inspect.signature(cls.__init__).parameters}

    missing = names(keras.layers.LSTM) - names(BlockLSTM, LSTMBase, keras.Layer)
    assert "unit_forget_bias" in missing
    for name in missing:
        with pytest.raises(ValueError, match=f"no argument `{name}`.*(Use|Leave)"):
            BlockLSTM(2, **{name: True})


def test_a_stateful_model_names_a_last_batch_that_is_short(rng):
    model = keras.Sequential([keras.Input((None, 2), batch_size=2), BlockLSTM(3, stateful=True)])
    with pytest.raises(Exception, match="a multiple of 2 rows"):  # a graph has errors of its own
        model.predict(normal(rng, 5, 3, 2), batch_size=2, verbose=0)


def test_lengths_in_a_tensor_are_clipped(rng):
    layer, x = BlockLSTM(2), normal(rng, 2, 3, 1)
    clipped = layer(x, sequence_length=ops.convert_to_tensor([4, -1]))
    assert_close(clipped, layer(x, sequence_length=[3, 0]), 0)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize(
    "options", [{}, {"return_state": True}, {"forget_bias": 0, "use_peephole": True}]
)
def test_float64_agrees_with_float32(rng, options):
    x = normal(rng, 4, 5, 3)
    single, double = (BlockLSTM(2, dtype=dtype, **options) for dtype in ("float32", "float64"))
    expected = single(x, mask=MASK)
    double.build(x.shape)
    double.set_weights(single.get_weights())
    assert_close(double(x.astype("float64"), mask=MASK), expected, 1e-6)


def test_a_stateful_layer_needs_its_batch_size():
    with pytest.raises(ValueError, match="known batch size"):
        BlockLSTM(2, stateful=True)(keras.Input((None, 3)))
    layer = BlockLSTM(2, stateful=True)
    layer.build((2, None, 3))
    with pytest.raises(ValueError, match=r"was built with, 2\. Give .*`batch_size=2`"):
        layer(np.zeros((3, 1, 3)))


@pytest.mark.parametrize(
    "wrong",
    [
        {"w": np.ones((5, 4))},
        {"w": np.ones((6, 8))},
        {"b": [1.0]},
        {"wcf": None},
        {"gate_order": "ifog"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_bad_tensorflow_weights_change_nothing(rng, wrong):
    layer = random_layer(rng, (1, 1, 3), units=2, use_peephole=True)
    before = layer.get_weights()
    good = {"w": np.ones((5, 8)), "b": np.ones(8), "wci": [1, 1], "wcf": [1, 1], "wco": [1, 1]}
    with pytest.raises(ValueError, match=f"`{next(iter(wrong))}` must"):
        layer.set_tf_weights(**{**good, **wrong})
    assert_close(layer.get_weights(), before, 0)
