"""The record that lets the check run the file at its own sizes, for a model that takes others."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Axis(NamedTuple):
    """Where a free size lies in a tensor. Unless `inner` is None, the axis is (-1, size, inner)."""

    axis: int
    inner: int | None = None


class PartialRuns(NamedTuple):
    """A free size, by the positions of the inputs and outputs.

    Attributes:
        size: The file's.
        lengths: The inputs that count steps.
        state: For each input that is a state, the output with its next value. Empty unless all
            state is carried so, which lets the file run a longer sequence chunk by chunk.
        is_causal: Whether padding on the right leaves the steps before it as they are.
        ends_at_lengths: Whether it also leaves the outputs that have no steps as they are.
    """

    size: int
    inputs: dict[int, Axis]
    outputs: dict[int, Axis]
    lengths: tuple[int, ...] = ()
    state: tuple[tuple[int, int], ...] = ()
    is_causal: bool = False
    ends_at_lengths: bool = False


@dataclass(frozen=True)
class Sizing:
    """What the check must know of a model's sizes.

    Attributes:
        shapes: Those of the inputs at which the file runs.
        rows, steps: The sizes that the model takes besides.
    """

    shapes: list[tuple[int | None, ...]] = field(default_factory=list)
    rows: PartialRuns | None = None
    steps: PartialRuns | None = None
