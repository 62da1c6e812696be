"""Whole jobs on rows of uneven length, drawn from a seed."""

from dataclasses import dataclass

import numpy as np

BATCH_SIZE, WORDS = 32, 5000
# Whether the rows are ids, whether their lengths are skewed, whether each step has a label, and
# the range of the median length.
KINDS = {
    "reviews": (True, True, False, (40, 90)),
    "tags": (True, True, True, (10, 25)),
    "sensors": (False, False, False, (60, 160)),
    "frames": (False, False, True, (30, 80)),
}


@dataclass
class Job:
    name: str
    features: int
    units: int
    layers: int
    directions: int
    classes: int
    x: list[np.ndarray]
    y: list[np.ndarray] | np.ndarray

    @property
    def has_ids(self):
        return self.x[0].ndim == 1

    @property
    def labels_steps(self):
        return isinstance(self.y, list)

    def __str__(self):
        lengths = list(map(len, self.x))
        return (
            f"{self.name}: {len(lengths)} rows of {min(lengths)} to {max(lengths)} steps, "
            f"{self.layers} x {self.directions} x {self.units} units"
        )


def draw_jobs(seed):
    """The units come from each quarter of 24 to 400, on a log scale, in a random order."""
    rng = np.random.default_rng(seed)
    units = 24 * (400 / 24) ** ((rng.permutation(4) + rng.random(4)) / 4)
    layers, directions = rng.permutation([1, 1, 2, 2]), rng.permutation([1, 2, 2, 2])
    sizes = zip(
        KINDS, units.round().astype(int).tolist(), layers.tolist(), directions.tolist(), strict=True
    )
    return [_draw_job(rng, *each) for each in sizes]


def _draw_job(rng, name, units, layers, directions):
    has_ids, is_skewed, labels_steps, medians = KINDS[name]
    median, features, classes = (int(rng.integers(*r)) for r in (medians, (16, 128), (2, 18)))
    # As many rows as keep an epoch of the slowest contender within bounds.
    rows = int(np.clip(4e9 / (median * layers * directions * (units + 100) ** 2), 400, 3000))
    if is_skewed:
        lengths = np.clip(rng.lognormal(np.log(median), 0.7, rows), 1, 8 * median).astype(int)
    else:
        lengths = rng.integers(median // 5, 2 * median - median // 5, rows)
    if has_ids:
        x = [rng.integers(1, WORDS, n, "int32") for n in lengths]
    else:
        x = [rng.standard_normal((n, features), "float32") for n in lengths]
    y = [rng.integers(0, classes, n, "int32") for n in lengths]
    y = y if labels_steps else np.array([row[0] for row in y])
    return Job(name, features, units, layers, directions, classes, x, y)


def padded(rows, size=None):
    batch = np.zeros((len(rows), size or max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for place, row in zip(batch, rows, strict=True):
        place[: len(row)] = row
    return batch


def sorted_batches(job, size=lambda longest: longest):
    """The inputs, labels and lengths of each batch, with the longest rows first."""
    order = np.argsort([-len(row) for row in job.x], kind="stable")
    for rows in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE)):
        x = [job.x[index] for index in rows]
        steps = size(len(x[0]))
        y = padded([job.y[index] for index in rows], steps) if job.labels_steps else job.y[rows]
        yield padded(x, steps), y, np.array(list(map(len, x)))
