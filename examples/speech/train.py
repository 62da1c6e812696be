"""Trains output_graph.pb, which transcribes the language of tones.py.

Its nodes are laid out as in an export of DeepSpeech 0.9, with 48 units in place of 2,048.
Needs TensorFlow 2. Usage: python train.py [FOLDER]

Inputs:  input_node (1, 16, 19, 26): for 16 steps, the MFCCs of 19 frames.
         input_lengths (1,); previous_state_c and previous_state_h (1, 48).
Outputs: logits (16, 1, 29): probabilities, the blank last; new_state_c and new_state_h.
Apart from those: input_samples (512,) gives mfccs (1, 26), and there are metadata_* constants.
"""

import struct
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tones
from deepspeech import COEFFICIENTS, CONTEXT, in_context

v1 = tf.compat.v1
UNITS, CLASSES, WIDTH = 48, len(tones.ALPHABET) + 1, (2 * CONTEXT + 1) * COEFFICIENTS
WINDOW_MS, STRIDE_MS = 32, 20
WINDOW, STRIDE = (tones.RATE * ms // 1000 for ms in (WINDOW_MS, STRIDE_MS))
LSTM = "cudnn_lstm/rnn/multi_rnn_cell/cell_0/cudnn_compatible_lstm_cell"
UTTERANCES, BATCH, STEPS = 3000, 32, 2000


def mfccs(samples):
    power = tf.raw_ops.AudioSpectrogram(
        input=tf.expand_dims(samples, -1), window_size=WINDOW, stride=STRIDE, magnitude_squared=True
    )
    cepstra = tf.raw_ops.Mfcc(
        spectrogram=power,
        sample_rate=tones.RATE,
        upper_frequency_limit=tones.RATE / 2,
        dct_coefficient_count=COEFFICIENTS,
    )
    return tf.reshape(cepstra, [-1, COEFFICIENTS])


def dense(name, x, units, relu=True):
    with v1.variable_scope(name):
        bias = v1.get_variable("bias", [units], initializer=v1.zeros_initializer())
        weights = v1.get_variable("weights", [x.shape[-1], units])
    y = tf.nn.bias_add(tf.matmul(x, weights), bias)
    return tf.minimum(tf.nn.relu(y), 20.0) if relu else y


def lstm(x, lengths, c, h):
    """The op, with the mask and the final states that TensorFlow 1's fused cell puts around it."""
    with v1.variable_scope(LSTM):
        kernel = v1.get_variable("kernel", [2 * UNITS, 4 * UNITS])
        bias = v1.get_variable("bias", [4 * UNITS], initializer=v1.zeros_initializer())
        unused = dict.fromkeys(["wci", "wcf", "wco"], tf.zeros([UNITS]))
        longest = tf.cast(tf.reduce_max(lengths), tf.int64)
        options = {"w": kernel, "b": bias, "forget_bias": 0, "cell_clip": -1, **unused}
        steps = tf.raw_ops.BlockLSTM(seq_len_max=longest, x=x, cs_prev=c, h_prev=h, **options)
        mask = tf.transpose(tf.sequence_mask(lengths, x.shape[0] or tf.shape(x)[0], tf.float32))
        y = steps.h * tf.tile(tf.expand_dims(mask, -1), [1, 1, UNITS])
        ends = tf.stack([lengths, tf.range(lengths.shape[0])], axis=1)
        histories = (tf.concat([tf.expand_dims(s, 0), z], 0) for s, z in [(c, steps.cs), (h, y)])
        return y, [tf.gather_nd(history, ends) for history in histories]


def network(windows, lengths, c, h):
    """Time-major logits, and the final states."""
    rows = windows.shape[0]
    x = tf.reshape(tf.transpose(windows, [1, 0, 2, 3]), [-1, WIDTH])
    for name in ("layer_1", "layer_2", "layer_3"):
        x = dense(name, x, UNITS)
    x, states = lstm(tf.reshape(x, [-1, rows, UNITS]), lengths, c, h)
    x = dense("layer_5", tf.reshape(x, [-1, UNITS]), UNITS)
    x = dense("layer_6", x, CLASSES, relu=False)
    return tf.reshape(x, [-1, rows, CLASSES], name="raw_logits"), states


def placeholders(rows, steps):
    windows = v1.placeholder(tf.float32, [rows, steps, 2 * CONTEXT + 1, COEFFICIENTS], "input_node")
    return windows, v1.placeholder(tf.int32, [rows], "input_lengths")


def utterance(rng):
    """Labels and MFCCs. A quarter have 8 bits and so pauses of exact silence."""
    text = tones.random_text(rng)
    samples = tones.speak(text, rng)
    samples = np.round(samples * 128) / 128 if rng.random() < 0.25 else samples
    return [tones.ALPHABET.index(character) for character in text], mfccs(samples).numpy()


def sparse(rows):
    places = [(row, column) for row, labels in enumerate(rows) for column in range(len(labels))]
    return v1.SparseTensorValue(places, np.concatenate(rows), (len(rows), max(map(len, rows))))


def train():
    """The weights by name."""
    rng = np.random.default_rng(0)
    texts, features = zip(*(utterance(rng) for _ in range(UTTERANCES)), strict=True)
    scale = np.tile(1 / np.concatenate(features).std(0), (2 * CONTEXT + 1, 1))
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        windows, lengths = placeholders(BATCH, None)
        labels, rate = v1.sparse_placeholder(tf.int32), v1.placeholder(tf.float32, [])
        logits, _ = network(windows * scale, lengths, *[tf.zeros([BATCH, UNITS])] * 2)
        loss = tf.reduce_mean(v1.nn.ctc_loss(labels, logits, lengths))
        update = v1.train.AdamOptimizer(rate).minimize(loss)
        session.run(v1.global_variables_initializer())
        for step in range(1, STEPS + 1):
            rows = rng.integers(UTTERANCES, size=BATCH)
            feed = {labels: sparse([texts[row] for row in rows]), rate: 0.005 * (1 - step / STEPS)}
            feed[windows], feed[lengths] = in_context([features[row] for row in rows])
            _, value = session.run([update, loss], feed)
            if step % 200 == 0:
                print(f"step {step}: loss {value:.4f}", flush=True)
        weights = session.run({weight.op.name: weight for weight in v1.trainable_variables()})
    weights["layer_1/weights"] *= scale.reshape(-1, 1)  # the export takes MFCCs as they are
    return weights


def metadata():
    labels = [struct.pack("<HHc", n, 1, label.encode()) for n, label in enumerate(tones.ALPHABET)]
    return {
        "metadata_version": 6,
        "metadata_sample_rate": tones.RATE,
        "metadata_feature_win_len": WINDOW_MS,
        "metadata_feature_win_step": STRIDE_MS,
        "metadata_beam_width": 500,
        "metadata_alphabet": struct.pack("<H", len(labels)) + b"".join(labels),
    }


def export(weights):
    with tf.Graph().as_default(), v1.Session() as session:
        ends = [tf.identity(mfccs(v1.placeholder(tf.float32, [WINDOW], "input_samples")), "mfccs")]
        inputs = placeholders(1, 16)
        c, h = (v1.placeholder(tf.float32, [1, UNITS], f"previous_state_{part}") for part in "ch")
        logits, (c, h) = network(*inputs, c, h)
        ends += [tf.nn.softmax(logits, name="logits")]
        ends += [tf.identity(c, "new_state_c"), tf.identity(h, "new_state_h")]
        ends += [tf.constant([value], name=name) for name, value in metadata().items()]
        session.run([weight.assign(weights[weight.op.name]) for weight in v1.trainable_variables()])
        names = [end.op.name for end in ends]
        return v1.graph_util.convert_variables_to_constants(session, session.graph_def, names)


if __name__ == "__main__":
    v1.disable_resource_variables()  # which TensorFlow 1 did not use, and which freeze differently
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    (folder / "output_graph.pb").write_bytes(export(train()).SerializeToString())
