"""Times BlockLSTM beside its peers on each backend, prints Markdown tables and draws the chart."""

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from chart import draw

HERE = Path(__file__).parent
BACKENDS = ["tensorflow", "jax", "torch"]
MODES = {"training": True, "inference": False}
LAYERS = ["BlockLSTM", "stock LSTM"]
# (batch, time, features, units)
SHAPES = {
    "tagger": (32, 100, 128, 128),
    "speech": (16, 100, 512, 512),
    "stream": (1, 200, 64, 128),
    "chars": (512, 16, 32, 32),
}
OTHER_SHAPES = [
    (64, 50, 300, 256),
    (8, 400, 40, 64),
    (4, 30, 256, 1024),
    (20, 25, 50, 100),
    (1, 4, 512, 1024),
]


def measure(backend, *jobs):
    """The results of `(function of measure.py, arguments)` jobs, from one new process."""
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore"}
    output = subprocess.check_output(
        [sys.executable, HERE / "measure.py", json.dumps(jobs)],
        env=os.environ | quiet | {"KERAS_BACKEND": backend},
    )
    return [json.loads(line) for line in output.splitlines()]


def table(title, rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row in rows:
        print(f"| {' | '.join(cell(row.get(column, '')) for column in columns)} |", flush=True)


def cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def speeds(backend, shapes, paddings):
    """The contenders' times, by mode, padding and shape."""
    cases = list(itertools.product(MODES, paddings, shapes))
    jobs = [
        ("speed", {"shape": shapes[shape], "padding": padding, "training": MODES[mode]})
        for mode, padding, shape in cases
    ]
    results = dict(zip(cases, measure(backend, *jobs), strict=True))
    rows = [{"Case": ", ".join(case), **times} for case, times in results.items()]
    table(f"{backend}, milliseconds", rows)
    return results


def speed_ups(backend, results):
    """The geometric mean over the shapes of each peer's time divided by BlockLSTM's."""
    for mode, ours in itertools.product(MODES, ["BlockLSTM", "BlockLSTM, peepholes"]):
        plain = ours == "BlockLSTM"
        peers = ["stock LSTM", *(["op", "torch.nn.LSTM"] if plain else ["op, peepholes"])]
        row = {"Backend": backend, "Mode": mode, "Peepholes": "no" if plain else "yes"}
        for peer in filter(results[mode, "full", "tagger"].__contains__, peers):
            means = [
                geometric_mean(times[peer] / times[ours] for times in cases)
                for cases in ([results[mode, p, s] for s in SHAPES] for p in ("full", "ragged"))
            ]
            row[peer.removesuffix(", peepholes")] = "{:.2f} / {:.2f}".format(*means)
        yield row


def main_shapes(options):
    results = {b: speeds(b, SHAPES, ["full", "ragged"]) for b in options.backends}
    rows = [row for backend in results for row in speed_ups(backend, results[backend])]
    table("Speed-up over each peer, on full / ragged batches", rows)
    draw(results, list(MODES), list(SHAPES), options.chart)


def other_shapes(options):
    for backend in options.backends:
        speeds(backend, {"x".join(map(str, shape)): shape for shape in OTHER_SHAPES}, ["ragged"])


def many_lengths(options):
    arguments = {"shape": SHAPES["tagger"], "lengths": list(range(40, 160, 4))}
    rows = [
        {"Backend": backend}
        | {x: measure(backend, ("many_lengths", {"layer": x, **arguments}))[0] for x in LAYERS}
        for backend in options.backends
    ]
    table("An epoch of 30 lengths, with compilation, in milliseconds", rows)


def trailing_padding(options):
    arguments, rows = {"shape": (32, 1000, 128, 128), "real_steps": 100}, []
    for backend in options.backends:
        jobs = [("trailing_padding", {"training": flag, **arguments}) for flag in MODES.values()]
        for mode, times in zip(MODES, measure(backend, *jobs), strict=True):
            rows.append({"Backend": backend, "Mode": mode, **times})
    table("100 real steps in 1,000, in milliseconds", rows)


def footprint(options):
    rows = []
    for backend, mode, layer in itertools.product(options.backends, MODES, LAYERS):
        row = {"Backend": backend, "Mode": mode, "Layer": layer}
        for steps in (1000, 10000) if layer == "BlockLSTM" else (1000,):
            arguments = {"layer": layer, "shape": (32, steps, 64, 128), "training": MODES[mode]}
            (result,) = measure(backend, ("footprint", arguments))
            row |= {f"{steps:,} steps: {key}": value for key, value in result.items()}
        rows.append(row)
    table("First call and later calls in milliseconds, and peak memory", rows)


def time_distributed(options):
    rows = []
    for backend in options.backends:
        job = "time_distributed", {"shape": (32, 200, 128, 128), "training": True}
        for call, times in measure(backend, job)[0].items():
            rows.append({"Backend": backend, "Call": call, **times})
    table("Training Dense over 200 steps, in milliseconds", rows)


def padding_cost(options):
    rows = []
    for backend in options.backends:
        jobs = [
            ("padding_cost", {"shape": (32, 200, 128, 128), "training": t}) for t in MODES.values()
        ]
        for mode, times in zip(MODES, measure(backend, *jobs), strict=True):
            rows.append({"Backend": backend, "Mode": mode, **times})
    table("The cost of protection from padding, in milliseconds", rows)


PARTS = {
    part.__name__: part
    for part in (
        main_shapes,
        other_shapes,
        many_lengths,
        trailing_padding,
        footprint,
        time_distributed,
        padding_cost,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--chart", type=Path, default=Path("speed.png"))
    options = parser.parse_args()
    for name in options.parts:
        PARTS[name](options)
