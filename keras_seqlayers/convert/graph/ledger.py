"""The record that lets the check run the file itself: where the model starts, ends and departs.

Tensors and nodes are given here by their address in the file, which `Graph.in_file` finds.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from keras_seqlayers.convert.graph.nodes import Graph, Ref
from keras_seqlayers.convert.report import Change


class Give(NamedTuple):
    """A tensor, or a variable, has this value."""

    tensor: Ref
    value: np.ndarray


class Draw(NamedTuple):
    """Every number that a random op draws is this one."""

    tensor: Ref
    number: float


class Scale(NamedTuple):
    """A tensor is multiplied by a factor."""

    tensor: Ref
    factor: float


class Normalise(NamedTuple):
    """A fused batch normalisation uses these statistics, and not its batch's."""

    tensor: Ref
    mean: np.ndarray
    variance: np.ndarray


class Skip(NamedTuple):
    """A write to a variable does not run."""

    write: Ref


class Carry(NamedTuple):
    """A variable is fed before these writes run, and fetched after them."""

    variable: Ref
    writes: tuple[Ref, ...]
    is_new_output: bool  # unless one of the outputs already is its new value


class Restore(NamedTuple):
    """A variable has the value of the tensor that the file's saver assigns to it."""

    variable: Ref
    tensor: Ref


class Substitute(NamedTuple):
    """A cuDNN op is computed by other ops, and with no dropout."""

    tensor: Ref


class Widen(NamedTuple):
    """The dense form of a CTC decoder's labels has a column for each step."""

    tensor: Ref
    decoder: Ref


Edit = Give | Draw | Scale | Normalise | Skip | Carry | Restore | Substitute | Widen


class Ledger:
    """Opened on a graph as it was read. The check makes no edit that the user is not told of."""

    def __init__(self, graph: Graph) -> None:
        graph.assign_addresses()
        self.file = graph.copy()
        self.inputs: list[Ref] = []
        self.outputs: list[Ref] = []
        self.variables: dict[Ref, np.ndarray] = {}  # as the checkpoint has them
        self.edits: list[Edit] = []
        self._nodes: dict[tuple[str, str], dict[str, None]] = {}

    def note(self, kind: str, description: str, nodes: Iterable[str], *edits: Edit) -> None:
        """Lists a change, as one entry with any that read the same."""
        if names := dict.fromkeys(nodes):
            self._nodes.setdefault((kind, description), {}).update(names)
            self.edits += edits

    @property
    def changes(self) -> tuple[Change, ...]:
        return tuple(Change(*entry, tuple(nodes)) for entry, nodes in self._nodes.items())
