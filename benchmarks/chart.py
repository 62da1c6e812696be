"""The chart of the speed page."""

import numpy as np
from matplotlib.figure import Figure

COLOURS = {
    "BlockLSTM": "#0b5394",
    "BlockLSTM, peepholes": "#6fa8dc",
    "op": "#e69138",
    "torch.nn.LSTM": "#a64d79",
    "ONNX Runtime": "#999999",
}
LABELS = {"op": "TensorFlow's BlockLSTM op"}


def draw(results, modes, shapes, path):
    """Speed-ups over stock LSTM on ragged batches, with a panel for each mode and backend."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels, bars = figure.subplots(len(modes), len(results), squeeze=False), {}
    for row, mode in zip(panels, modes, strict=True):
        for panel, backend in zip(row, results, strict=True):
            cases = [results[backend][mode, "ragged", shape] for shape in shapes]
            names = [name for name in COLOURS if name in cases[0]]
            width = 0.85 / len(names)
            for index, name in enumerate(names):
                positions = np.arange(len(shapes)) + (index - (len(names) - 1) / 2) * width
                heights = [times["stock LSTM"] / times[name] for times in cases]
                bars[name] = panel.bar(positions, heights, width, color=COLOURS[name])
                panel.bar_label(bars[name], fmt=lambda x: f"{x:.{int(x < 10)}f}", fontsize=7)
            panel.axhline(1, color="black", linewidth=0.8)
            panel.set(title=f"{backend}, {mode}", xticks=range(len(shapes)), xticklabels=shapes)
            panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Times as fast as keras.layers.LSTM")
    labels = [LABELS.get(name, name) for name in bars]
    figure.legend(bars.values(), labels, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)
