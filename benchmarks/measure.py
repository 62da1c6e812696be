"""Measurements on the backend that KERAS_BACKEND names, printed as JSON. `run.py` calls it."""

import contextlib
import json
import logging
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import contenders
import keras
import numpy as np
from contenders import LAYERS, make_batch

import keras_seqlayers as ksl

ROUNDS = 7
SECONDS_A_TURN = 0.04
BATCHES_AN_EPOCH = 50


def milliseconds(function):
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)


def interleaved(steps):
    """Each step's median time. Taking turns spreads the machine's drift over all of them."""
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            turn = [milliseconds(step)]
            while sum(turn) < 1000 * SECONDS_A_TURN:
                turn.append(milliseconds(step))
            times[name].append(statistics.median(turn))
    return {name: statistics.median(values) for name, values in times.items()}


def warm(models, x):
    """The models' times in training and in inference, once nothing is left to compile."""
    times = {}
    for mode in "inference", "training":
        steps = {}
        for name, model in models.items():
            steps[name] = partial(model.predict_on_batch, x)
            if mode == "training":
                steps[name] = partial(model.train_on_batch, x, np.zeros_like(steps[name]()))
            for _ in range(3):
                steps[name]()
        times[mode] = interleaved(steps)
    return times


def speed(shape):
    batch = make_batch(*shape)
    models = {name: contenders.tagger(name, batch) for name in LAYERS}
    for _ in range(2):  # TensorFlow takes the accelerator from the second call
        ours, stock = (
            models[name].predict_on_batch(batch.x) for name in ("BlockLSTM", "stock LSTM")
        )
        np.testing.assert_allclose(ours[batch.real], stock[batch.real], atol=1e-4)
    return warm(models, batch.x)


def padding_cost(shape):
    features, units = shape[2:]
    stacks = {
        "front end": contenders.front_end(units),
        "wrapped front end": [ksl.MaskZero(keras.Sequential(contenders.front_end(units)))],
        "Dense": [keras.layers.Dense(units)],
        "masked TimeDistributedFF": [
            ksl.MaskZero(),
            ksl.TimeDistributedFF(keras.layers.Dense(units)),
        ],
    }
    models = {name: contenders.compiled(*s, shape=(None, features)) for name, s in stacks.items()}
    for model in models.values():
        model.compile("adam", "mse")
    return warm(models, make_batch(*shape).x)


def first_epoch(layer, task):
    """`fit` and `predict`, with new sizes in every batch. It needs a process of its own."""
    rng = np.random.default_rng(0)
    sizes = rng.integers((1, 20), (33, 100), (BATCHES_AN_EPOCH, 2))
    if task == "rows":
        model = contenders.classifier(layer, 64, 128)
        pairs = [(make_batch(*size, 64, 1).x, np.ones((size[0], 1), "float32")) for size in sizes]
    else:
        model = contenders.word_encoder(layer, 16, 32)
        sizes = [(rows, steps // 3) for rows, steps in sizes]
        pairs = [
            (
                rng.integers(0, 50, (*size, rng.integers(4, 16)), "int32"),
                np.ones((*size, 1), "float32"),
            )
            for size in sizes
        ]
    fit = partial(model.fit, (pair for pair in pairs), steps_per_epoch=len(pairs), verbose=0)
    return {
        "fit": milliseconds(partial(fit, shuffle=False)),
        "predict": milliseconds(lambda: [model.predict_on_batch(x) for x, _ in pairs]),
    }


def exports(rows, lengths, features, units):
    """Each runtime's time for each length."""
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    batches = [make_batch(rows, steps, features, units) for steps in lengths]
    models = {name: contenders.tagger(name, batches[0]) for name in LAYERS}
    runtimes = {}
    with tempfile.TemporaryDirectory() as folder:

        def exported(name, format, **options):
            path = Path(folder, f"{len(runtimes)}.{format.replace('litert', 'tflite')}")
            models[name](batches[0].x)
            models[name].export(str(path), format, verbose=False, **options)
            return str(path)

        for name in "BlockLSTM", "stock LSTM":
            loaded = tf.saved_model.load(exported(name, "tf_saved_model"))
            runtimes[f"SavedModel, {name}"] = lambda x, loaded=loaded: loaded.serve(x)
        for name in "BlockLSTM", "BlockLSTM, peepholes":
            runtimes[f"ONNX, {name}"] = onnx_runtime(exported(name, "onnx"))
        built_in = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
        content = Path(exported("BlockLSTM", "litert", target_spec=built_in)).read_bytes()
        runtimes["LiteRT, BlockLSTM"] = Interpreter(model_content=content).get_signature_runner()
    times = []
    for batch in batches:
        by_hand = onnx_runtime(contenders.onnx_node(batch).SerializeToString())
        steps = {name: partial(run, x=batch.x) for name, run in runtimes.items()}
        np.testing.assert_allclose(steps["ONNX, BlockLSTM"](), by_hand(batch.x), atol=1e-4)
        times.append(interleaved(steps | {"ONNX, by hand": partial(by_hand, batch.x)}))
    return times


def onnx_runtime(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its threads would otherwise go on spinning during the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # TensorFlow takes the many contenders for retracing
    for measurement, arguments in json.loads(sys.argv[1]):
        with contextlib.redirect_stdout(sys.stderr):  # the converters print
            result = globals()[measurement](**arguments)
        print(json.dumps(result), flush=True)
