import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_seqlayers as ksl
from keras_seqlayers.convert.lowering.ops import audio
from keras_seqlayers.convert.verify.check import verify_import
from tests import runtimes
from tests.convert.oracle import (
    Written,
    assert_all_weights_train,
    compiled,
    normal,
    reloaded,
    v1,
    variable,
)
from tests.convert.recurrent_graphs import block_lstm, lstm_weights, swap

raw = tf.raw_ops
SPEECH = {"upper_frequency_limit": 8000, "dct_coefficient_count": 26}


def spectrogram(x, window=512, stride=320, squared=True):
    return raw.AudioSpectrogram(
        input=x, window_size=window, stride=stride, magnitude_squared=squared
    )


def mfcc(x, rate=16000, **options):
    return raw.Mfcc(spectrogram=spectrogram(x), sample_rate=rate, **SPEECH | options)


def listener(x):
    """An LSTM's outputs, with a row for each channel."""
    frames = swap(mfcc(x)) / 10
    steps = raw.Shape(input=frames)[0]
    return block_lstm(frames, lstm_weights("lstm", 26, 3), steps=steps)[6]


def assert_within(found, expected, tolerance):
    found = keras.ops.convert_to_numpy(found)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("window", "stride", "squared"),
    [
        (2, 1, True),
        (3, 7, False),
        (8, 8, True),
        (257, 100, False),
        (400, 160, True),
        (4096, 9, False),
    ],
)
def test_any_window_and_stride(window, stride, squared):
    x = normal(window + 3 * stride + 1, 2) + 0.5
    graph = Written(lambda x: spectrogram(x, window, stride, squared), x)
    (expected,) = graph.expected()
    assert_within(graph.imported()(x), expected, 1e-6 * expected.max())


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("bins", "rate", "low", "high", "bands", "count"),
    [
        (257, 16000, 20, 4000, 40, 13),
        (513, 44100, 0, 22050, 128, 128),
        (129, 8000, 133.3, 4020, 23, 1),  # less than one bin past the last
        (17, 22050, 300, 9000, 40, 20),  # most bands are empty
        (9, 16000, 1100, 1900, 2, 2),  # all are
        (2, 100, 0, 50, 1, 1),
    ],
)
def test_any_filterbank(bins, rate, low, high, bands, count):
    options = {"lower_frequency_limit": low, "upper_frequency_limit": high, "sample_rate": rate}
    options |= {"filterbank_channel_count": bands, "dct_coefficient_count": count}
    power = np.exp(3 * normal(2, 3, bins))
    graph = Written(lambda x: raw.Mfcc(spectrogram=x, **options), power)
    assert_within(graph.imported()(power), *graph.expected(), 1e-4)


def test_any_length_and_silence():
    graph = Written(mfcc, normal(1500, 2))
    run = compiled(reloaded(graph.imported()))
    tone = 0.9 * np.sin(0.17 * np.arange(1500, dtype="float32"))[:, None] + normal(1500, 2) / 1000
    quiet = [np.full((1500, 2), level, "float32") for level in (0, 2**-15)]
    for x in [tone, *quiet, normal(0, 1), normal(511, 1), normal(512, 3)]:
        assert_within(run([x]), *graph.expected(x), 5e-4)


@pytest.mark.one_backend
def test_a_weight_before_the_spectrogram_trains_through_silence():
    x = np.concatenate([np.zeros((600, 1), "float32"), normal(600, 1)])
    graph = Written(lambda x: mfcc(x * variable("gain", 1)) / 100, x)
    assert_all_weights_train(graph.imported(), x)


@pytest.mark.one_backend
def test_predict_keeps_the_samples_together_and_the_tables_are_small_and_fixed():
    graph = Written(mfcc, normal(2000, 2))
    model = graph.imported()
    assert_within(model.predict(*graph.arrays, verbose=0), *graph.expected(), 1e-4)
    assert not model.trainable_weights
    assert model.count_params() < 7000


@pytest.mark.one_backend
@pytest.mark.parametrize("samples", [512, 16000])
@pytest.mark.parametrize("function", [mfcc, listener])
def test_a_fixed_number_of_samples_is_set_free(function, samples):
    fixed = Written(lambda x: function(x[:, None]), normal(samples), dynamic=0)
    options = {"inputs": {"in0": (None,)}, "outputs": [fixed.outputs[0].name]}
    model = fixed.imported(**options)
    verify_import(model, fixed.graph.as_graph_def(), **options)
    x = normal(1777)
    expected = Written(lambda x: function(x[:, None]), x).expected()
    assert_within(model.predict(x, verbose=0), *expected, 1e-4)


@pytest.mark.one_backend
def test_channels_are_the_batch_of_an_lstm():
    graph = Written(listener, normal(1500, 3))
    found = graph.imported().predict(graph.arrays[0].T, batch_size=2, verbose=0)
    assert_within(found, graph.expected()[0].swapaxes(0, 1), 1e-5)
    assert graph.imported().predict(normal(3, 100), verbose=0).shape == (3, 0, 3)


@pytest.mark.one_backend
@pytest.mark.parametrize("turn", [tf.identity, tf.transpose])
def test_the_check_makes_up_enough_samples_to_see_a_fault(turn, monkeypatch):
    # The sum is not empty, and is right, where there are no frames.
    graph = Written(lambda x: tf.reduce_sum(mfcc(turn(x)), 1), normal(600, 600))
    verify_import(graph.imported(), graph.graph.as_graph_def())
    monkeypatch.setattr(audio, "_QUIETEST_BAND", 50.0)
    with pytest.raises(ksl.GraphImportError, match="differs from TensorFlow"):
        verify_import(graph.imported(), graph.graph.as_graph_def())


@pytest.mark.one_backend
def test_the_rate_of_a_wav_file_is_asked_for():
    with tf.Graph().as_default() as graph:
        wav = raw.DecodeWav(contents=v1.placeholder(tf.string, []), desired_channels=1, name="wav")
        outputs = [mfcc(wav.audio, wav.sample_rate).name]
    with pytest.raises(ksl.GraphImportError, match=r"constants=\{'wav:1': \.\.\.\}"):
        ksl.import_tf_graph(graph.as_graph_def(), outputs=outputs)
    model = ksl.import_tf_graph(graph.as_graph_def(), outputs=outputs, constants={"wav:1": 22050})
    x = normal(900, 1)
    assert_within(model(x), mfcc(x, 22050).numpy(), 1e-4)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: mfcc(x, 8000), "reach 8000 Hz"),
        (lambda x: mfcc(x, 0), "rate is 0"),
        (lambda x: mfcc(x, tf.cast(x[0, 0], tf.int32)), "`constants`"),
        (lambda x: mfcc(x, lower_frequency_limit=9000), "from 9000 to 8000"),
        (lambda x: mfcc(x, filterbank_channel_count=20), "26 coefficients of 20"),
        (lambda x: raw.Mfcc(spectrogram=x[None], sample_rate=8000), "number of bins"),
        (lambda x: spectrogram(x, 2**30), "window"),
    ],
)
def test_what_has_no_meaning_is_refused(function, reason):
    with pytest.raises(ksl.GraphImportError, match=reason):
        Written(function, normal(600, 1)).imported()


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it has all the routes")
@pytest.mark.parametrize("route", runtimes.ROUTES["tensorflow"])
def test_exports_take_any_length(route, tmp_path):
    graph = Written(mfcc, normal(1500, 2), dynamic=1)
    model = graph.imported()
    model(*graph.arrays)
    run = route(model, tmp_path)
    for x in normal(1500, 2), normal(600, 2), normal(300, 2):
        assert_within(*keras.tree.flatten(run(x)), *graph.expected(x), 1e-4)
