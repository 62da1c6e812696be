"""Times this package beside Keras and PyTorch on each backend, and prints Markdown tables."""

import argparse
import itertools
import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from jobs import draw_jobs
from matplotlib.figure import Figure

HERE = Path(__file__).parent
BACKENDS = ["tensorflow", "jax", "torch"]
MODES = ["training", "inference"]
OURS, STOCK = "BlockLSTM", "stock LSTM"
RANGES = {"batch": (1, 128), "time": (10, 300), "features": (16, 400), "units": (24, 400)}
SHAPES = 8
CALLS = ["fit", "predict"]
# The contenders of `epochs.py`, and whether their first epoch counts or the later ones.
PEERS = {
    "stock, one padded array": ("stock, padded", 1),
    "stock, sorted batches": ("stock, sorted", 1),
    "plain PyTorch": ("PyTorch", 1),
    "stock, sorted, first epoch": ("stock, sorted", 0),
}


def run(backend, script, *arguments):
    """What a script prints, a line of JSON at a time, in a new process."""
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore"}
    output = subprocess.check_output(
        [sys.executable, HERE / script, *map(str, arguments)],
        env=os.environ | quiet | {"KERAS_BACKEND": backend},
    )
    return [json.loads(line) for line in output.splitlines()]


def measure(backend, *jobs):
    """The results of `(function of measure.py, arguments)` jobs."""
    return run(backend, "measure.py", json.dumps(jobs))


def table(title, rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row in rows:
        print(f"| {' | '.join(cell(row.get(column, '')) for column in columns)} |", flush=True)


def cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def draw_shapes(seed):
    """Each size is drawn evenly on a log scale, so most are odd ones."""
    rng = random.Random(seed)
    return [
        [round(math.exp(rng.uniform(*map(math.log, bounds)))) for bounds in RANGES.values()]
        for _ in range(SHAPES)
    ]


def whole_epochs(options):
    jobs, found = draw_jobs(options.seed), {}
    for backend in options.backends:
        results = [run(backend, "epochs.py", options.seed, index)[0] for index in range(len(jobs))]
        found[backend] = results
        rows = [
            {"Job": str(job), "Call": call, "Epoch": epoch}
            | {
                name: 1000 * times[call][index]
                for name, times in result.items()
                if index or "padded" not in name
            }
            for job, result in zip(jobs, results, strict=True)
            for call in CALLS
            for index, epoch in reversed(list(enumerate(["first", "later"])))
        ]
        table(f"Whole epochs on {backend}, in milliseconds", rows)
    summary = [
        {"Backend": backend, "Call": call}
        | {peer: speed_up(found, backend, call, *PEERS[peer]) for peer in PEERS}
        for backend, call in itertools.product(found, CALLS)
    ]
    table("Speed-up of whole epochs on lists", summary)
    draw_chart(summary, options.chart)


def speed_up(found, backend, call, prefix, epoch):
    """The mean over the jobs, beside the fastest contender whose name starts so."""
    # PyTorch runs slower in a process that also holds TensorFlow, so its best time of all counts.
    sources = list(found.values()) if prefix == "PyTorch" else [found[backend]]

    def best(job):
        contenders = (each for results in sources for each in results[job].items())
        return min(times[call][epoch] for name, times in contenders if name.startswith(prefix))

    return geometric_mean(
        best(job) / result["ours"][call][epoch] for job, result in enumerate(found[backend])
    )


def draw_chart(summary, path):
    figure, peers = Figure(figsize=(9, 3.2), layout="constrained"), list(PEERS)[:3]
    for axes, call in zip(figure.subplots(1, 2, sharey=True), CALLS, strict=True):
        rows = [row for row in summary if row["Call"] == call]
        for index, row in enumerate(rows):
            places = [place + 0.27 * (index - 1) for place in range(len(peers))]
            bars = axes.barh(places, [row[peer] for peer in peers], 0.25, label=row["Backend"])
            axes.bar_label(bars, fmt="%.1fx", padding=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=call, xlabel="speed-up", yticks=range(len(peers)), yticklabels=peers)
        axes.margins(x=0.22)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def warm_speed(options):
    shapes, summary = draw_shapes(options.seed), []
    for backend in options.backends:
        results = measure(backend, *(("speed", {"shape": shape}) for shape in shapes))
        rows = [
            {"Mode": mode, " x ".join(RANGES): " x ".join(map(str, shape)), **result[mode]}
            for mode in MODES
            for shape, result in zip(shapes, results, strict=True)
        ]
        table(f"Single batches on {backend}, in milliseconds", rows)
        for mode in MODES:
            ratios = [result[mode][STOCK] / result[mode][OURS] for result in results]
            figures = {"Mean": geometric_mean(ratios), "Worst": min(ratios), "Best": max(ratios)}
            summary.append({"Backend": backend, "Mode": mode, **figures})
    table("Speed-up of single batches over stock LSTM", summary)


def first_epoch(options):
    rows = []
    for backend, task in itertools.product(options.backends, options.tasks):
        ours, stock = (
            measure(backend, ("first_epoch", {"layer": layer, "task": task}))[0]
            for layer in (OURS, STOCK)
        )
        for call in ours:
            times = {OURS: ours[call], STOCK: stock[call], "Ratio": ours[call] / stock[call]}
            rows.append({"Backend": backend, "Task": task, "Call": call, **times})
    table("The first epoch of a plain Keras model, on changing sizes, in milliseconds", rows)


def crf(options):
    rows = [
        {"Backend": backend, **row, "Speed-up": row["pytorch-crf"] / row["ours"]}
        for backend in options.backends
        for row in run(backend, "crf.py", options.seed)
    ]
    table("The CRF over whole epochs, in milliseconds", rows)


def exports(_):
    for rows, lengths in (4, [100, 1000, 4000]), (32, [100]):
        job = "exports", {"rows": rows, "lengths": lengths, "features": 64, "units": 128}
        (results,) = measure("tensorflow", job)
        by_length = [{"Steps": n, **times} for n, times in zip(lengths, results, strict=True)]
        table(f"Exports at batch {rows}, in milliseconds", by_length)


def padding_cost(options):
    rows = []
    for backend in options.backends:
        (result,) = measure(backend, ("padding_cost", {"shape": (32, 200, 128, 128)}))
        rows += [{"Backend": backend, "Mode": mode, **result[mode]} for mode in MODES]
    table("The cost of protection from padding, in milliseconds", rows)


PARTS = {
    part.__name__: part
    for part in (whole_epochs, crf, warm_speed, first_epoch, exports, padding_cost)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--tasks", nargs="+", choices=["rows", "words"], default=["rows", "words"])
    parser.add_argument("--seed", type=int, default=0, help="draws other jobs and shapes")
    parser.add_argument("--chart", default=HERE.parent / "docs" / "speed.png")
    options = parser.parse_args()
    for name in options.parts:
        PARTS[name](options)
