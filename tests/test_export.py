"""Models of the layers through `model.export`, run in the real runtimes at other sizes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import keras_seqlayers as ksl
from keras_seqlayers.loops import scan_in_blocks
from tests.helpers import randomise
from tests.lstm.reference import assert_close, normal
from tests.runtimes import ROUTES, interpreted, named, onnx

BACKEND = keras.backend.backend()
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="its converters")
SIZES = [(3, 5), (2, 9), (1, 1), (4, 2), (2, 275)]  # the last has several blocks of blocks


def classifier():
    x = keras.Input((None, 3), name="in0")
    y = ksl.MaskZero(ksl.TimeDistributedFF(keras.layers.Dense(4)), mask_value=np.nan)(x)
    y = ksl.Bidirectional(ksl.BlockLSTM(3, use_peephole=True, cell_clip=0.7))(y)
    return keras.Model([x], ksl.LastTimeStep(ksl.BlockLSTM(2))(y))


def features(rng, batch, steps):
    return [np.where(rng.random((batch, steps, 1)) < 0.3, np.nan, normal(rng, batch, steps, 3))]


def nested_tagger():
    ids = keras.Input((None, None), dtype="int32", name="in0")
    characters = ksl.TimeDistributedFF(keras.layers.Embedding(3, 2, mask_zero=True))(ids)
    words = ksl.TimeDistributedFF(ksl.LastTimeStep(ksl.BlockLSTM(3)))(characters)
    return keras.Model([ids], ksl.BlockLSTM(2)(words))


def words(rng, batch, steps):
    return [rng.integers(0, 3, (batch, steps, batch + 1), "int32")]


def gates_from_lengths():
    x, lengths = keras.Input((3, None), name="in0"), keras.Input((), dtype="int32", name="in1")
    layer = ksl.BlockLSTM(2, return_gates=True, go_backwards=True, data_format="channels_first")
    return keras.Model([x, lengths], layer(x, sequence_length=lengths)["f"])


def features_and_lengths(rng, batch, steps):
    lengths = rng.integers(0, steps + 1, batch, "int32")
    real = np.arange(steps) < lengths[:, None, None]
    return [np.where(real, normal(rng, batch, 3, steps), np.inf), lengths]


def per_step():
    x = keras.Input((None, 3), name="in0")
    return keras.Model([x], ksl.TimeDistributedFF(keras.layers.Dense(1))(x))


def converted():
    """Left padding and holes are moved aside for the strides, and the stock layers get masks."""
    layers = keras.layers
    x = keras.Input((None, 3), name="in0")
    y = layers.Conv1D(2, 3, 2, "same")(layers.Masking(-9.0)(x))
    y = layers.MaxPooling1D(2, 1, "same")(layers.GroupNormalization(1)(y))
    y = layers.Bidirectional(layers.LSTM(2, return_sequences=True), "sum")(y) + y
    y = layers.MultiHeadAttention(1, 2)(y, layers.Dense(2)(y))
    return ksl.from_keras(keras.Model([x], ops.mean(y, axis=1) + y[:, -1]))


def decoder():
    x, lengths = keras.Input((None, 3), name="in0"), keras.Input((), dtype="int32", name="in1")
    scores = ksl.MaskZero(mask_value=np.nan)(x)
    return keras.Model([x, lengths], ksl.CTCDecode(-1)(scores, sequence_length=lengths))


def scores_and_lengths(rng, batch, steps):
    return [*features(rng, batch, steps), rng.integers(0, steps + 1, batch, "int32")]


def best_tags():
    x = keras.Input((None, 3), name="in0")
    crf = ksl.CRF(tags=["O", "B", "I"])
    return keras.Model([x], crf(ksl.MaskZero(mask_value=np.nan)(x)))


def marginals_with_static_features():
    x = keras.Input((None, 3), name="in0")
    steps = ksl.MaskZero(mask_value=np.nan)(x)
    scores = steps + ksl.RepeatOverTime()([ksl.LastTimeStep()(steps), steps])
    return ksl.Model([x], ksl.CRF(return_marginals=True)(scores))


MODELS = [
    (best_tags, features),
    (marginals_with_static_features, features),
    (decoder, scores_and_lengths),
    (converted, lambda *size: [np.nan_to_num(features(*size)[0], nan=-9)]),
    (classifier, features),
    (nested_tagger, words),
    (gates_from_lengths, features_and_lengths),
    (per_step, lambda rng, *size: [normal(rng, *size, 3)]),
]


@pytest.fixture(scope="module", params=MODELS, ids=lambda pair: pair[0].__name__)
def model_and_batches(request):
    """The routes share a model, so that its `predict` is traced once."""
    (make_model, make_inputs), rng = request.param, np.random.default_rng(0)
    return randomise(make_model()), [make_inputs(rng, *size) for size in SIZES]


@pytest.mark.parametrize("export", ROUTES.get(BACKEND, []))
def test_batch_and_time_stay_unknown(model_and_batches, export, tmp_path):
    model, batches = model_and_batches
    model.predict_on_batch(batches[0])  # a trace with the accelerator must not be the one exported
    run = export(model, tmp_path)
    for arrays in batches:
        assert_close(run(*arrays), model.predict_on_batch(arrays), 1e-4)


@pytest.mark.skipif(BACKEND != "torch", reason="only Torch exports by tracing one call")
@pytest.mark.parametrize(("make_model", "make_inputs"), MODELS)
def test_onnx_from_torch_never_freezes_a_size(make_model, make_inputs, tmp_path):
    model, rng = randomise(make_model()), np.random.default_rng(0)
    model(make_inputs(rng, *SIZES[0]))
    if make_model is per_step:
        run = onnx(model, tmp_path)
        for arrays in (make_inputs(rng, *size) for size in SIZES):
            assert_close(run(*arrays), model(arrays), 1e-4)
    else:
        with pytest.raises(ValueError, match="would freeze"):
            onnx(model, tmp_path)


def op_types(path):
    import onnx

    return [node.op_type for node in onnx.load(path).graph.node]


@on_tensorflow
def test_onnx_has_its_own_lstm_op(tmp_path):
    x, state = keras.Input((None, 3), name="in0"), keras.Input((2,), name="in1")
    layer = ksl.Bidirectional(ksl.BlockLSTM(2, use_peephole=True, return_state=True))
    y, *states = layer(ksl.MaskZero(mask_value=np.nan)(x), initial_state=[state, -state] * 2)
    summary = ksl.BlockLSTM(2, return_sequences=False)(y)
    model, rng = (
        randomise(keras.Model([x, state], [y, summary, *states])),
        np.random.default_rng(0),
    )
    batches = [
        [*features(rng, *size), normal(rng, size[0], 2)] for size in [*SIZES, (2, 0), (0, 2)]
    ]
    batches[0][0][1] = np.nan  # an empty row
    model(batches[0])
    run = onnx(model, tmp_path)
    kinds = op_types(tmp_path / "model.onnx")
    assert (kinds.count("LSTM"), kinds.count("Loop")) == (3, 0)
    for arrays in batches:
        assert_close(run(*arrays), model(arrays), 1e-4)


@on_tensorflow
def test_what_the_exported_loop_copies_grows_with_the_length_alone(monkeypatch):
    scatter, copied = ops.scatter_update, []
    monkeypatch.setattr(
        ops, "scatter_update", lambda b, *a: copied.append(len(b)) or scatter(b, *a)
    )
    steps = ops.arange(600, dtype="float32")[:, None]
    final, sums = scan_in_blocks(ops.add, ops.zeros((1,)), steps, lambda state: state)
    assert_close([final, sums], [ops.sum(steps, 0), ops.cumsum(steps, 0)])
    assert sum(copied) < 40 * 600


def traced(model):
    signature = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in model.inputs]
    function = tf.function(lambda *inputs: model(list(inputs)), input_signature=signature)
    function.get_concrete_function()
    return function


def by_tf2onnx(function, folder):
    import onnxruntime
    import tf2onnx

    path = str(folder / "model.onnx")
    tf2onnx.convert.from_function(function, function.input_signature, output_path=path)
    session = onnxruntime.InferenceSession(path)
    return lambda *arrays: session.run(None, named(arrays))


def by_litert(function, folder):
    holder = tf.Module()
    holder.weights = list(function.get_concrete_function().variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions
    return interpreted(converter([function.get_concrete_function()], holder).convert())


@on_tensorflow
@pytest.mark.parametrize(
    ("convert", "format"), [(by_tf2onnx, None), (by_tf2onnx, "onnx"), (by_litert, None)]
)
def test_a_trace_of_ones_own_converts_later_and_still_runs(convert, format, tmp_path):
    model, arrays = randomise(classifier()), features(np.random.default_rng(0), 3, 20)
    with ksl.exporting(format):
        function = traced(model)
    assert_close(convert(function, tmp_path)(*arrays), model(arrays), 1e-4)
    assert_close(function(*map(np.float32, arrays)), model(arrays), 1e-4)
    assert not format or "LSTM" in op_types(tmp_path / "model.onnx")


@on_tensorflow
def test_an_unmarked_trace_is_right_or_fails(accelerated, tmp_path):
    arrays = features(np.random.default_rng(0), 3, 5)
    x = keras.Input((None, 3), name="in0")
    pooled = keras.Model([x], ksl.MaskZero(keras.layers.GlobalAveragePooling1D(), np.nan)(x))
    assert_close(by_tf2onnx(traced(pooled), tmp_path)(*arrays), pooled(arrays), 1e-4)
    with pytest.raises(Exception, match=r"ONNXRuntimeError.*Load model"):
        by_tf2onnx(traced(stateful()), tmp_path)


STATEFUL = {
    "ours": lambda: ksl.BlockLSTM(2, stateful=True),
    "stock_masked": lambda: ksl.MaskZero(keras.layers.GRU(2, stateful=True)),
    "stock_unmasked": lambda: ksl.Bidirectional(keras.layers.SimpleRNN(2, stateful=True)),
}


def stateful(name="ours"):
    x = keras.Input((None, 3), batch_size=2, name="in0")
    return randomise(keras.Model([x], STATEFUL[name]()(x)))


@pytest.mark.parametrize("export", ROUTES.get(BACKEND, []))
@pytest.mark.parametrize("name", STATEFUL)
def test_state_is_kept_or_the_export_is_refused(name, export, tmp_path):
    model, x = stateful(name), normal(np.random.default_rng(0), 2, 3, 3)
    expected = [model([x]), model([x])]
    model.layers[-1].reset_state()
    if BACKEND == "tensorflow" and export is not onnx:
        run = export(model, tmp_path)
        assert_close([run(x), run(x)], expected)
    else:
        with pytest.raises(ValueError, match=r"(?s)is stateful.*initial_state"):
            export(model, tmp_path)


@on_tensorflow
def test_litert_with_int8_weights(tmp_path):
    x = keras.Input((None, 64), name="in0")
    model = keras.Model([x], ksl.BlockLSTM(128)(ksl.MaskZero()(x)))
    arrays = [normal(np.random.default_rng(0), 2, 20, 64)]
    expected, built_in = model(arrays), {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
    path = tmp_path / "model.tflite"
    model.export(
        str(path), "litert", target_spec=built_in, optimizations=[tf.lite.Optimize.DEFAULT]
    )
    assert_close(interpreted(path.read_bytes())(*arrays), expected, 3e-2)
    assert path.stat().st_size < 2 * model.count_params()


@on_tensorflow
def test_an_opset_that_lacks_our_ops_is_refused(tmp_path):
    model = keras.Sequential([keras.Input((None, 2)), ksl.BlockLSTM(2)])
    model(np.ones((1, 2, 2)))
    with pytest.raises(ValueError, match="opset 11"):
        model.export(tmp_path / "model.onnx", format="onnx", opset_version=9, verbose=False)


@on_tensorflow
def test_a_users_own_handler_for_print_stays(tmp_path, monkeypatch):
    import onnx
    import tensorflow as tf
    from tf2onnx.handler import tf_op

    seen = []

    def drop(ctx, node, **_):
        seen.append(node.get_attr_value("message"))
        node.type = "Identity"
        ctx.replace_inputs(node, node.input[:1])

    monkeypatch.setitem(tf_op.get_opsets()[""][1], "Print", (drop, {}))
    printing = keras.layers.Lambda(
        lambda x: tf.raw_ops.Print(input=x, data=[x], message="own", first_n=0), lambda s: s
    )
    model = keras.Sequential([keras.Input((None, 2)), printing, ksl.BlockLSTM(2)])
    model(np.ones((1, 2, 2)))
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    assert seen == [b"own"]
    assert "LSTM" in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
