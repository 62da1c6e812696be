"""One measurement on the backend that KERAS_BACKEND names, printed as JSON. `run.py` calls it."""

import json
import logging
import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import contenders
import keras
import numpy as np
from contenders import make_batch
from keras import ops

import keras_seqlayers as ksl

LAYERS = {"BlockLSTM": contenders.block_lstm, "stock LSTM": contenders.stock_lstm}
ROUNDS = 7
SECONDS_A_TURN = 0.04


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


def check_agreement(steps, batch, training):
    """Every contender gives the portable code's output and input gradient at the real steps."""
    ksl.use_accelerators(False)
    expected = [contenders.block_lstm(batch, training, peephole)() for peephole in (False, True)]
    ksl.use_accelerators(True)
    for name, step in steps.items():
        wanted = expected["peepholes" in name]
        for pair in zip(step()[:2], wanted[:2], strict=True):
            got, want = (ops.convert_to_numpy(value)[batch.real] for value in pair)
            np.testing.assert_allclose(got, want, atol=2e-3, err_msg=name)


def speed(shape, padding, training):
    batch = make_batch(shape, padding)
    steps = {
        name: make(batch, training) for name, make in contenders.lstm_contenders(training).items()
    }
    check_agreement(steps, batch, training)
    steps["matrix product"] = contenders.matrix_product(batch, training)
    return interleaved(steps)


def trailing_padding(shape, real_steps, training):
    short = (shape[0], real_steps, *shape[2:])
    batches = {
        "padded": make_batch(shape, "full", real_steps),
        "unpadded": make_batch(short, "full"),
        "all real": make_batch(shape, "full"),
    }
    return interleaved({name: contenders.block_lstm(b, training) for name, b in batches.items()})


def footprint(layer, shape, training):
    """First call, later calls and peak memory. Each needs a process of its own."""
    step = LAYERS[layer](make_batch(shape, "ragged"), training)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = _peak_megabytes()
    first, *later = (milliseconds(step) for _ in range(3))
    return {"first": first, "later": min(later), "megabytes": _peak_megabytes() - before}


def _peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def many_lengths(layer, shape, lengths):
    """One epoch of `fit` in a new process, with a different length in every batch."""
    rows, _, features, units = shape
    recurrent = ksl.BlockLSTM if layer == "BlockLSTM" else keras.layers.LSTM
    model = keras.Sequential(
        [
            keras.Input((None, features)),
            keras.layers.Masking(),
            recurrent(units, return_sequences=False),
            keras.layers.Dense(1),
        ]
    )
    model.compile("adam", "mse")
    inputs = [make_batch((rows, steps, features, units), "ragged").x for steps in lengths]
    batches = ((x, np.ones((rows, 1), "float32")) for x in inputs)
    return milliseconds(
        lambda: model.fit(batches, steps_per_epoch=len(inputs), shuffle=False, verbose=0)
    )


def time_distributed(shape, training):
    batch, units = make_batch(shape, "unmasked"), shape[-1]
    layers = {
        "Dense": keras.layers.Dense(units),
        "TimeDistributedFF": ksl.TimeDistributedFF(keras.layers.Dense(units)),
        "stock TimeDistributed": keras.layers.TimeDistributed(keras.layers.Dense(units)),
    }
    steps = {name: contenders.layer_step(layer, batch, training) for name, layer in layers.items()}
    masked = ksl.TimeDistributedFF(keras.layers.Dense(units))
    steps["masked"] = contenders.layer_step(masked, make_batch(shape, "ragged"), training)
    first = {name: milliseconds(step) for name, step in steps.items()}
    return {"first": first, "later": interleaved(steps)}


def padding_cost(shape, training):
    """What protection costs on right-padded rows, through the calls that users make."""
    features, units = shape[2:]
    layers, x = keras.layers, make_batch(shape, "ragged").x

    def front_end():
        return [
            *(layers.Conv1D(units, 5, 2, "same"), layers.BatchNormalization(), layers.ReLU()),
            *(layers.Conv1D(units, 3, 1, "same", activation="relu"), layers.MaxPooling1D(2)),
            layers.Conv1D(units, 3, 1, "same"),
        ]

    stacks = {
        "front end": front_end(),
        "wrapped front end": [ksl.MaskZero(keras.Sequential(front_end()))],
        "Dense": [layers.Dense(units)],
        "masked TimeDistributedFF": [ksl.MaskZero(), ksl.TimeDistributedFF(layers.Dense(units))],
    }
    steps = {}
    for name, stack in stacks.items():
        model = keras.Sequential([keras.Input((None, features)), *stack])
        model.compile("adam", "mse")
        y = np.ones_like(model.predict_on_batch(x))
        steps[name] = (
            partial(model.train_on_batch, x, y) if training else partial(model.predict_on_batch, x)
        )
        steps[name]()
    return interleaved(steps)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # TensorFlow takes the many contenders for retracing
    for measurement, arguments in json.loads(sys.argv[1]):
        print(json.dumps(globals()[measurement](**arguments)), flush=True)
