"""What an import did, for its user."""

from dataclasses import dataclass, field

import keras
import numpy as np

from keras_seqlayers import internals
from keras_seqlayers.convert.free_sizes import Sizing
from keras_seqlayers.layers.block_lstm import BlockLSTM

_NODES_SHOWN = 4
_CHARACTERS_SHOWN = 200


def constant_line(name: str, array: np.ndarray) -> str:
    if array.dtype != object and array.size > _NODES_SHOWN:
        return f"{name}  {array.dtype} {array.shape}"
    text = repr(array.tolist()) if array.dtype == object else str(array)
    return f"{name}  {text[:_CHARACTERS_SHOWN]}{'...' * (len(text) > _CHARACTERS_SHOWN)}"


@dataclass(frozen=True)
class TensorReport:
    """One input or output. The model's tensor is the graph's, transposed by `permutation`."""

    name: str
    shape: tuple[int | None, ...]  # as the model has it
    dtype: str
    permutation: tuple[int, ...]

    @property
    def transposed(self) -> bool:
        return self.permutation != tuple(range(len(self.permutation)))

    def __str__(self) -> str:
        note = f", the file's axes {self.permutation}: now batch-first" if self.transposed else ""
        return f"{self.name}  {self.dtype} {self.shape}{note}"


@dataclass(frozen=True)
class LSTMReport:
    """One `BlockLSTM` layer."""

    name: str
    units: int
    forget_bias: float
    cell_clip: float | None
    use_peephole: bool
    go_backwards: bool

    def __str__(self) -> str:
        options = (f"{key}={value}" for key, value in vars(self).items() if key != "name")
        return f"{self.name}  {', '.join(options)}"


def lstms_in(model: keras.Model) -> tuple[LSTMReport, ...]:
    return tuple(
        LSTMReport(x.name, x.units, x.forget_bias, x.cell_clip, x.use_peephole, x.go_backwards)
        for x in _in_order(model)
        if isinstance(x, BlockLSTM)
    )


def _in_order(layer: keras.Layer) -> list[keras.Layer]:
    parts = layer.layers if isinstance(layer, keras.Model) else internals.sublayers(layer, False)
    return list(dict.fromkeys([layer, *(each for part in parts for each in _in_order(part))]))


@dataclass(frozen=True)
class Change:
    """One way in which the model departs from the file, or a choice that the importer made."""

    kind: str
    description: str
    nodes: tuple[str, ...]

    def __str__(self) -> str:
        more = f" and {hidden} more" if (hidden := len(self.nodes[_NODES_SHOWN:])) else ""
        return f"{self.description}: {', '.join(self.nodes[:_NODES_SHOWN])}{more}"


@dataclass(frozen=True)
class ImportReport:
    """The model's inputs and outputs in order, its LSTMs, its changes, and how it is batched."""

    inputs: tuple[TensorReport, ...]
    outputs: tuple[TensorReport, ...]
    lstms: tuple[LSTMReport, ...]
    rows_first: bool  # axis 0 of every input and output is the batch
    rows_independent: bool  # and a batch may be cut anywhere without changing a row's result
    changes: tuple[Change, ...] = ()
    constants: dict[str, np.ndarray] = field(default_factory=dict, compare=False)
    format: str = "TensorFlow"
    notes: tuple[str, ...] = ()
    sizing: Sizing = field(default_factory=Sizing, repr=False, compare=False)  # for the check

    def __str__(self) -> str:
        lines = []
        for title, items in (
            ("Inputs", self.inputs),
            ("Outputs", self.outputs),
            ("LSTMs", self.lstms),
            ("Changes from the file", self.changes),
            ("Constants", [constant_line(*each) for each in self.constants.items()]),
        ):
            if items:
                lines += [f"{title}:", *(f"  {item}" for item in items)]
        if not self.rows_first:
            lines.append(
                "Axis 0 is not the batch in every input and output, so `predict` runs its arrays "
                "as one batch and `fit` needs a dataset of whole batches."
            )
        elif not self.rows_independent:
            lines.append(
                "A row's result may depend on its batch, so `predict` runs its arrays as one batch."
            )
        return "\n".join([*lines, *self.notes])
