"""One step of `fit`, `evaluate` or `predict`: how a batch's masks get in, and what it has seen."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.masks.real_steps import RealSteps
from keras_seqlayers.types import Tensor, as_tensor


class Padded(NamedTuple):
    """A tensor with its masks, by time axis, in a form that Keras's pipelines pass on.

    Attributes:
        shares: For targets, under `"rows"` and `"steps"`: how many of each the batch holds, as a
            multiple of the average batch. Each row repeats the number. Under `"index"`: each
            row's place in the data.
    """

    values: Tensor
    masks: dict[int, Tensor]
    shares: dict[str, Tensor]


def map_padded(function: Any, structure: Any) -> Any:
    """`structure`, with `function(leaf)` in place of each `Padded`, in the order of `flatten`."""
    if isinstance(structure, Padded):
        return function(structure)
    if isinstance(structure, dict):
        mapped = {key: map_padded(function, structure[key]) for key in sorted(structure)}
        return type(structure)((key, mapped[key]) for key in structure)
    if isinstance(structure, list | tuple):
        parts = [map_padded(function, part) for part in structure]
        return type(structure)(*parts) if hasattr(structure, "_fields") else type(structure)(parts)
    return structure


def padded_in(structure: Any) -> list[Padded]:
    found: list[Padded] = []
    map_padded(found.append, structure)
    return found


class SameLength(NamedTuple):
    """A demand that each row of a column of the data is as long as something else.

    Attributes:
        other: The column and the axis that it must agree with, or else `output` and its axis.
    """

    column: int
    axis: int
    other: tuple[int | None, int]
    output: int | None = None


@dataclass
class StepContext:
    """What a model's call, its loss and its metrics know of the step that they are part of.

    Attributes:
        columns: For the id of each tensor and mask that was `Padded`: its place among those.
        outputs: The flat outputs of each call of the model.
        classes: For each column that a loss takes for the ids of classes: how many there are.
        blanks: For the id of each target of a CTC loss: that loss's `blank_index`.
        needs_mixed_batches: Whether a loss has no value for each row or step.
    """

    model: Any
    columns: dict[int, int] = field(default_factory=dict)
    shares: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    outputs: list[list[Tensor]] = field(default_factory=list)
    demands: list[SameLength] = field(default_factory=list)
    classes: dict[int, int] = field(default_factory=dict)
    blanks: dict[int, int] = field(default_factory=dict)
    needs_mixed_batches: bool = False
    _unpacked: list[Padded] = field(default_factory=list)

    def __enter__(self) -> "StepContext":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: Any) -> None:
        _current.reset(self._token)

    def unpack(self, data: Any) -> Any:
        """`data` with plain tensors, whose masks `mask_of` finds."""
        self._unpacked = []  # Keras may trace a function twice to find its shapes
        return map_padded(self._unpack, data)

    def _unpack(self, padded: Padded) -> Tensor:
        padded = Padded(
            as_tensor(padded.values),
            {a: as_tensor(m) for a, m in padded.masks.items()},
            padded.shares,
        )
        real, values = RealSteps(dict(padded.masks)), padded.values
        for tensor in values, *padded.masks.values():
            self.columns[id(tensor)] = len(self._unpacked)
        self._unpacked.append(padded)
        self.shares[id(values)] = padded.shares
        if real.masks:
            real_steps.note(values, real)
        if real.masks and not padded.shares and real.axes == list(range(len(real.axes))):
            return masks.attach_mask(values, real.mask)
        return values

    def derive(self, tensor: Tensor, source: Tensor) -> None:
        """Lets `tensor`, which has the rows and steps of `source`, count as that one's column."""
        if id(source) in self.columns:
            self.columns[id(tensor)] = self.columns[id(source)]
        if real := real_steps.noted(source):
            real_steps.note(tensor, real)

    def findings(self) -> "StepContext":
        """What holds for every step on such data, without the tensors."""
        kept = ("demands", "classes", "needs_mixed_batches")
        return StepContext(None, **{name: getattr(self, name) for name in kept})

    def demand_length(self, target: Tensor, axis: int, output: Tensor, its_axis: int) -> None:
        """Notes that a target has the steps of one of the model's outputs."""
        column, real = self.columns.get(id(target)), real_steps.noted(output)
        if column is None or not self.outputs:
            return
        if real and (followed := self.place_of(real.follows.get(its_axis))):
            self.demands.append(SameLength(column, axis, followed))
        for index, each in enumerate(self.outputs[-1]):
            is_it = each is output or (real is not None and real_steps.noted(each) is real)
            if is_it and not (real and followed):
                self.demands.append(SameLength(column, axis, (None, its_axis), index))

    def place_of(self, mask: Tensor | None) -> tuple[int, int] | None:
        """The column and the axis that a mask is for, if it came with the batch."""
        if (column := self.columns.get(id(mask))) is None:
            return None
        return column, next(a for a, its in self._unpacked[column].masks.items() if its is mask)


_current: ContextVar[StepContext | None] = ContextVar("step", default=None)


def current_step() -> StepContext | None:
    return _current.get()
