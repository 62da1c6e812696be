"""How `keras-seqlayers convert` scales with the size of a file and with its number of nodes.

Usage: python benchmarks/import_size.py [--only size|nodes]

Each conversion is the whole command: reading, building, the check against TensorFlow and saving.
It runs on the backend that KERAS_BACKEND names. Needs Linux, for the figure of peak memory.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def weight(tf, name, rows, columns=None):
    shape = (rows,) if columns is None else (rows, columns)
    values = np.random.default_rng(list(name.encode())).standard_normal(shape, "float32")
    return tf.identity(tf.constant(values / rows**0.5, name=name), f"{name}/read")


def dense(tf, name, x, units):
    product = tf.matmul(x, weight(tf, f"{name}/weights", x.shape[1], units))
    return tf.nn.bias_add(product, weight(tf, f"{name}/bias", units))


def lstm_weights(tf, inputs, units):
    kernel = weight(tf, "lstm/kernel", inputs + units, 4 * units)
    peepholes = dict.fromkeys(["wci", "wcf", "wco"], tf.zeros([units]))
    return {"w": kernel, "b": weight(tf, "lstm/bias", 4 * units), **peepholes}


def speech(tf, units):
    """The layers of DeepSpeech, which has 2,048 units: one row, 16 steps and an explicit state."""
    placeholder = tf.compat.v1.placeholder
    x = tf.reshape(placeholder(tf.float32, [1, 16, 19, 26], "features"), [16, 494])
    steps = tf.cast(placeholder(tf.int32, [1], "lengths")[0], tf.int64)
    c, h = (placeholder(tf.float32, [1, units], name) for name in "ch")
    for name in ("layer_1", "layer_2", "layer_3"):
        x = tf.minimum(tf.nn.relu(dense(tf, name, x, units)), 20)
    _, cs, *_, hs = tf.raw_ops.BlockLSTM(
        seq_len_max=steps, x=x[:, None], cs_prev=c, h_prev=h, **lstm_weights(tf, units, units)
    )
    x = tf.minimum(tf.nn.relu(dense(tf, "layer_5", hs[:, 0], units)), 20)
    tf.nn.softmax(dense(tf, "layer_6", x, 29)[:, None], name="logits")
    tf.identity(cs[-1], "new_c"), tf.identity(hs[-1], "new_h")


def unrolled(tf, steps):
    """What `static_rnn` makes: a cell for every step, with one set of weights."""
    x = tf.compat.v1.placeholder(tf.float32, [None, steps, 8], "x")
    weights, results = lstm_weights(tf, 8, 8), []
    c = h = tf.zeros([tf.shape(x)[0], 8])
    for step in range(steps):
        _, c, *_, h = tf.raw_ops.LSTMBlockCell(x=x[:, step], cs_prev=c, h_prev=h, **weights)
        results.append(h)
    tf.stack(results, 1, "y")


def deep(tf, layers):
    """Dense layers one after another, each with weights of its own."""
    x = tf.compat.v1.placeholder(tf.float32, [None, 8], "x")
    for layer in range(layers):
        x = tf.tanh(dense(tf, f"layer_{layer}", x, 8))


def write(build, size, path):
    """Returns the number of nodes."""
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        build(tf, size)
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return len(graph.get_operations())


def convert(path):
    """Returns the seconds that it took, and the most memory that this process has held."""
    start = time.perf_counter()
    sys.argv = [
        "keras-seqlayers",
        "convert",
        str(path),
        str(path.with_suffix(".keras")),
        "--overwrite",
    ]
    with contextlib.redirect_stdout(io.StringIO()) as log, contextlib.redirect_stderr(log):
        from keras_seqlayers.__main__ import main

        failed = main()
    if failed:
        raise RuntimeError(log.getvalue())
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.perf_counter() - start, int(peak[1]) * 1024


def in_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def size(path):
    """The same graph with 8 units shows what the frameworks need by themselves."""
    results = []
    for units in (8, 2048):
        write(speech, units, path)
        results.append(in_new_process(convert, path))
    (_, base), (seconds, peak), megabytes = *results, path.stat().st_size / 1e6
    print(
        f"{megabytes:.0f} MB file: {seconds:.1f} s with start-up; peak memory {peak / 1e6:.0f} MB, "
        f"of which the frameworks take {base / 1e6:.0f} MB and the rest is "
        f"{(peak - base) / 1e6 / megabytes:.1f}x the file"
    )


def nodes(path):
    for build, small in ((unrolled, 200), (deep, 100)):
        write(build, 3, path)
        convert(path)  # imports and first calls are not timed
        rows = [(write(build, n, path), convert(path)[0]) for n in (small, 10 * small)]
        listed = "; ".join(f"{count:,} nodes {seconds:.1f} s" for count, seconds in rows)
        print(f"{build.__name__}: {listed}; {rows[1][1] / rows[0][1]:.1f}x the time")


if __name__ == "__main__":
    parts = {"size": size, "nodes": nodes}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        for name in [only] if only else parts:
            parts[name](Path(folder, "model.pb"))
