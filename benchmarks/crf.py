"""Times the CRF beside pytorch-crf, on the backend that KERAS_BACKEND names. `run.py` calls it."""

import itertools
import json
import statistics
import sys

import keras
import numpy as np
import torch
import torchcrf
from epochs import seconds
from jobs import BATCH_SIZE, Job, sorted_batches

import keras_seqlayers as ksl

STEPS, FEATURES, ROUNDS = 60_000, 64, 5


def draw_job(seed, tags, median):
    """Sentences of features, from which one dense layer makes the scores."""
    rng = np.random.default_rng(seed)
    lengths = np.ceil(rng.lognormal(np.log(median), 0.6, STEPS // median)).astype(int)
    x = [rng.standard_normal((n, FEATURES), "float32") for n in lengths]
    return Job("crf", FEATURES, 0, 0, 0, tags, x, [rng.integers(0, tags, n) for n in lengths])


def ours(job):
    stages = [keras.Input((None, FEATURES)), keras.layers.Dense(job.classes), ksl.CRF()]
    model = ksl.Sequential(stages)
    model.compile("adam", ksl.losses.CRF())
    return {
        "training": lambda: model.fit(job.x, job.y, BATCH_SIZE, verbose=0),
        "decoding": lambda: model.predict(job.x, BATCH_SIZE, verbose=0),
    }


def pytorch_crf(job):
    dense, crf = torch.nn.Linear(FEATURES, job.classes), torchcrf.CRF(job.classes, True)
    optimizer = torch.optim.Adam([*dense.parameters(), *crf.parameters()])
    batches = [
        (torch.tensor(x), torch.tensor(y), torch.tensor(np.arange(x.shape[1]) < lengths[:, None]))
        for x, y, lengths in sorted_batches(job)
    ]

    def train():
        for x, y, mask in batches:
            optimizer.zero_grad()
            (-crf(dense(x), y, mask, "mean")).backward()
            optimizer.step()

    @torch.no_grad()
    def decode():
        return [crf.decode(dense(x), mask) for x, _, mask in batches]

    return {"training": train, "decoding": decode}


if __name__ == "__main__":
    for tags, median in itertools.product([9, 73], [20, 100]):
        job = draw_job(int(sys.argv[1]), tags, median)
        contenders = {"ours": ours(job), "pytorch-crf": pytorch_crf(job)}
        for mode in "training", "decoding":
            turns = [
                [seconds(each[mode]) for each in contenders.values()] for _ in range(1 + ROUNDS)
            ]
            times = [1000 * statistics.median(each) for each in zip(*turns[1:], strict=True)]
            print(
                json.dumps(
                    {"Tags": tags, "Median length": median, "Mode": mode}
                    | dict(zip(contenders, times, strict=True))
                )
            )
