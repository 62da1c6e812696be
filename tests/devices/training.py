"""Trains one model on ragged batches, alone or under a backend's engine, and saves its weights.

Usage: python training.py ENGINE OUT.npz [RANK PORT PORT]
"""

import json
import os
import sys

import keras
import numpy as np

import keras_seqlayers as ksl

ROWS, RATE = 8, 0.3


def make_model():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((None, 3)),
            ksl.MaskZero(mask_value=-1),
            ksl.TimeDistributedFF(keras.layers.Dense(4, activation="tanh")),
            ksl.Bidirectional(ksl.BlockLSTM(3, use_peephole=True)),
            ksl.LastTimeStep(ksl.BlockLSTM(2)),
        ]
    )


def batches(rank=0, workers=1):
    """One worker's share. The shares differ in length, and one is nothing but padding."""
    rng = np.random.default_rng(0)
    for lengths in ([7, 2, 5, 1, 3, 3, 0, 2], [0, 0, 0, 0, 4, 1, 7, 6]):
        x, y = (rng.normal(size=shape).astype("float32") for shape in [(ROWS, 7, 3), (ROWS, 2)])
        x[np.arange(7) >= np.array(lengths)[:, None]] = -1
        yield np.split(x, workers)[rank], np.split(y, workers)[rank]


def alone(**options):
    model = make_model()
    model.compile(keras.optimizers.SGD(RATE), "mse", **options)
    x, y = map(np.concatenate, zip(*batches(), strict=True))
    model.fit(x, y, batch_size=ROWS, shuffle=False, verbose=0)
    return model


def torch_compile():
    model = alone(jit_compile=True)
    assert model.jit_compile
    return model


def data_parallel():
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    model = alone()
    assert len(model.weights[0].value.devices()) == 4
    return model


def multi_worker_mirrored(rank, *ports):
    import tensorflow as tf

    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": cluster, "task": {"type": "worker", "index": rank}}
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = make_model(), keras.optimizers.SGD(RATE)
        optimizer.build(model.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(
                keras.losses.mean_squared_error(y, model(x, training=True))
            )
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    run = tf.function(lambda *batch: strategy.run(step, batch))
    for batch in batches(rank, len(ports)):
        run(*map(tf.constant, batch))
    return model


def distributed_data_parallel(rank, *ports):
    import torch

    torch.distributed.init_process_group(
        "gloo", f"tcp://127.0.0.1:{ports[0]}", rank=rank, world_size=len(ports)
    )
    model = make_model()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), RATE)
    for x, y in batches(rank, len(ports)):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(x, training=True), torch.tensor(y)).backward()
        optimizer.step()
    return model


if __name__ == "__main__":
    engine, path, *numbers = sys.argv[1:]
    np.savez(path, *globals()[engine](*map(int, numbers)).get_weights())
    if engine == "distributed_data_parallel":
        # On a busy machine, a worker can hang as it shuts its group down.
        sys.modules["torch"].distributed.barrier()
        os._exit(0)
