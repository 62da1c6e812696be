"""Times whole epochs of one job on the backend that KERAS_BACKEND names. `run.py` calls it."""

import json
import statistics
import sys
import time

import keras
import numpy as np
import torch
from jobs import BATCH_SIZE, WORDS, draw_jobs, padded, sorted_batches
from keras import layers

import keras_seqlayers as ksl

ROUNDS = 2
PADDED_BATCHES = 2  # those of one padded array are all alike, so a few stand for the epoch


def keras_model(job, ours):
    if job.has_ids:
        embedding = layers.Embedding(WORDS, job.features, mask_zero=not ours)
        stages = [keras.Input((None,), dtype="int32"), embedding]
    else:
        stages = [keras.Input((None, job.features)), *([] if ours else [layers.Masking()])]
    for depth in range(job.layers, 0, -1):
        options = {"return_sequences": depth > 1 or job.labels_steps}
        lstm = (ksl.BlockLSTM if ours else layers.LSTM)(job.units, **options)
        both = ksl.Bidirectional if ours else layers.Bidirectional
        stages.append(both(lstm) if job.directions == 2 else lstm)
    model = (ksl.Sequential if ours else keras.Sequential)([*stages, layers.Dense(job.classes)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def on_lists(job):
    model = keras_model(job, ours=True)
    return (
        lambda: model.fit(job.x, job.y, BATCH_SIZE, verbose=0),
        lambda: model.predict(job.x, BATCH_SIZE, verbose=0),
        1,
    )


def stock_padded(job):
    """Scaling a call of `fit` up to the epoch would scale the cost of starting it too."""
    model, x = keras_model(job, ours=False), padded(job.x)[:BATCH_SIZE]
    y = (padded(job.y) if job.labels_steps else job.y)[:BATCH_SIZE]
    return (
        lambda: [model.train_on_batch(x, y) for _ in range(PADDED_BATCHES)],
        lambda: [model.predict_on_batch(x) for _ in range(PADDED_BATCHES)],
        len(job.x) / (PADDED_BATCHES * BATCH_SIZE),
    )


def stock_sorted(job):
    """Lengths are rounded up to a power of two, or to one and a half times one."""
    sizes = np.array([size << shift for shift in range(12) for size in (8, 12)])
    longest = max(map(len, job.x))
    batches = list(sorted_batches(job, lambda n: min(sizes[sizes >= n][0], longest)))
    model, rng = keras_model(job, ours=False), np.random.default_rng(0)
    return (
        lambda: [model.train_on_batch(*batches[i][:2]) for i in rng.permutation(len(batches))],
        lambda: [model.predict_on_batch(x) for x, _, _ in batches],
        1,
    )


def plain_torch(job, packs):
    """Without packing, each batch is trimmed to its longest row and the rest is let in."""
    nn, batches = torch.nn, [tuple(map(torch.tensor, batch)) for batch in sorted_batches(job)]
    embed = nn.Embedding(WORDS, job.features) if job.has_ids else nn.Identity()
    lstm = nn.LSTM(
        job.features, job.units, job.layers, batch_first=True, bidirectional=job.directions == 2
    )
    head = nn.Linear(job.directions * job.units, job.classes)
    optimizer = torch.optim.Adam(nn.ModuleList([embed, lstm, head]).parameters())

    def forward(x, lengths):
        x = embed(x)
        steps, (h, _) = lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, True) if packs else x)
        if not job.labels_steps:
            return head(torch.cat(tuple(h[-job.directions :]), 1))
        return head(nn.utils.rnn.pad_packed_sequence(steps, True)[0] if packs else steps)

    def fit():
        for index in torch.randperm(len(batches)):
            x, y, lengths = batches[index]
            scores, y = forward(x, lengths), y.long()
            if job.labels_steps:
                real = torch.arange(y.shape[1]) < lengths[:, None]
                scores, y = scores[real], y[real]
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, y).backward()
            optimizer.step()

    @torch.no_grad()
    def predict():
        return [forward(x, lengths).numpy() for x, _, lengths in batches]

    return fit, predict, 1


CONTENDERS = {
    "ours": on_lists,
    "stock, sorted": stock_sorted,
    "stock, padded": stock_padded,
    "PyTorch, packed": lambda job: plain_torch(job, packs=True),
    "PyTorch, trimmed": lambda job: plain_torch(job, packs=False),
}


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(job, names):
    """Each contender's first epoch, and the median of its later ones, for which they take turns."""
    keras.Sequential([layers.Dense(1)]).predict(np.ones((1, 1)), verbose=0)  # starts the backend
    contenders = {name: CONTENDERS[name](job) for name in names}
    times = {name: {"fit": [], "predict": []} for name in names}
    for _ in range(1 + ROUNDS):
        for name, (fit, predict, scale) in contenders.items():
            times[name]["fit"].append(scale * seconds(fit))
            times[name]["predict"].append(scale * seconds(predict))
    return {
        name: {call: [each[0], statistics.median(each[1:])] for call, each in calls.items()}
        for name, calls in times.items()
    }


if __name__ == "__main__":
    seed, index, *names = sys.argv[1:]
    print(json.dumps(measure(draw_jobs(int(seed))[int(index)], names or list(CONTENDERS))))
