"""An output with its targets and weights, in the forms that a loss or a metric can take."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_seqlayers import internals
from keras_seqlayers.packing import merge_leading
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks.real_steps import RealSteps
from keras_seqlayers.padding.rules.merging import StandIn
from keras_seqlayers.types import Tensor


class Reading(NamedTuple):
    """How a loss or a metric reads a sequence.

    Attributes:
        by_step: Whether it has a value for each step. If not, it gets whole rows.
        has_step_targets: Whether the targets have the output's steps, as labels for CTC do not.
        filler: What whole rows hold at padding.
    """

    by_step: bool
    has_step_targets: bool = True
    filler: float = 0


BY_STEP = Reading(True)


@dataclass(frozen=True)
class Batch:
    """What one loss or metric is given.

    Attributes:
        weights: A number for each row, each step or each entry, or None.
        real: What is real in `y_pred`.
    """

    y_true: Tensor
    y_pred: Tensor
    weights: Tensor | None
    real: RealSteps

    def step_axes(self, tensor: Tensor) -> list[int] | None:
        """Where a target or a weight has the batch and the time axes, if it has them all."""
        axes, shape = self.real.axes, tuple(tensor.shape)
        if len(shape) < len(axes):
            return None
        if len(shape) == len(axes) or max(axes) >= len(shape):  # it lacks the classes
            axes = [sorted(axes).index(axis) for axis in axes]
        sizes = (
            (shape[own], self.y_pred.shape[its])
            for own, its in zip(axes[1:], self.real.axes[1:], strict=True)
        )
        return None if any(own == 1 != its for own, its in sizes) else axes

    def as_steps(self, keep_rank: bool) -> "Batch":
        """With each step as a row. With `keep_rank`, each time axis stays, with a size of one."""
        if not self.real.masks:
            return self
        axes = self.real.axes
        grid = [ops.shape(self.y_pred)[axis] for axis in axes]

        def steps(name: str, tensor: Tensor, keep_rank: bool) -> Tensor:
            own = self.step_axes(tensor)
            if own is None or not masks.sizes_agree(
                tuple(tensor.shape[a] for a in own), tuple(grid)
            ):
                raise ValueError(
                    f"`{name}` must line up with the steps of `y_pred`, whose shape is "
                    f"{tuple(self.y_pred.shape)}. Received: {name}.shape={tuple(tensor.shape)}"
                )
            rank = len(tensor.shape)
            order = [*own, *(axis for axis in range(rank) if axis not in own)]
            tensor = tensor if order == sorted(order) else ops.transpose(tensor, order)
            for _ in own[1:]:
                tensor = merge_leading(tensor)
            for axis in sorted(own)[1:] if keep_rank else ():
                tensor = ops.expand_dims(tensor, axis)
            return tensor

        def spread(tensor: Tensor) -> Tensor:
            """From the step axes, or the first of them, to all steps."""
            tensor = masks.place(tensor, range(len(tensor.shape)), len(axes))
            return ops.reshape(ops.broadcast_to(tensor, grid), (-1,))

        weights = self.weights
        if weights is not None and self.step_axes(weights) is None:
            weights = spread(self._for_rows(weights))
        elif weights is not None:
            weights = steps("sample_weight", weights, keep_rank)
        real = spread(self.real.entries(list(range(len(axes))), len(axes)))
        logits = None if self.real.logits is None else steps("y_pred", self.real.logits, keep_rank)
        y_true, y_pred = (
            steps("y_true", self.y_true, keep_rank),
            steps("y_pred", self.y_pred, keep_rank),
        )
        return Batch(y_true, y_pred, weights, RealSteps(rows=real, logits=logits))

    def _for_rows(self, weights: Tensor) -> Tensor:
        """Weights that lack a time axis. They are for the rows, or for the outer steps."""
        while len(weights.shape) > 1 and weights.shape[-1] == 1:
            weights = ops.squeeze(weights, -1)
        grid = tuple(self.y_pred.shape[axis] for axis in self.real.axes)
        if not masks.sizes_agree(tuple(weights.shape), grid[: len(weights.shape)]):
            raise ValueError(
                f"`sample_weight` must line up with the rows or the steps of `y_pred`, {grid}. "
                f"Received: sample_weight.shape={tuple(weights.shape)}"
            )
        return weights

    def as_rows(self, reading: Reading) -> "Batch":
        """With fillers at padding. `y_pred` carries its mask, for a function that reads that."""
        real = self.real
        if not real.masks:
            return self
        entries = real.entries(real.axes, len(self.y_pred.shape))
        y_true, y_pred = self.y_true, masks.fill(self.y_pred, entries, reading.filler)
        if reading.has_step_targets and (axes := self.step_axes(y_true)):
            y_true = masks.fill(y_true, real.entries(axes, len(y_true.shape)))
        weights = None if self.weights is None else self._for_rows(self.weights)
        check_row_weights(weights, None)
        rows = ops.any(real.masks[real.axes[1]], axis=1)
        return Batch(y_true, y_pred, weights, RealSteps(rows=rows))

    def with_stand_ins(self) -> "Batch":
        """With a real row in place of each other one, since a weight of zero keeps NaN."""
        return self if self.real.rows is None else self._filled(StandIn(self.real.rows))

    def with_zeros(self) -> "Batch":
        """Cheaper, for a function that takes zeros. What it gives for them must be left out."""
        if (real := self.real.rows) is None:
            return self
        return self._filled(lambda x: masks.fill(x, masks.place(real, [0], len(x.shape))))

    def _filled(self, stand_in: Callable[[Tensor], Tensor]) -> "Batch":
        real, weights = self.real.rows, self.weights
        y_true, y_pred = stand_in(self.y_true), stand_in(self.y_pred)
        if self.real.logits is not None:
            internals.set_logits(y_pred, stand_in(self.real.logits))
        if weights is not None and len(weights.shape):
            weights = masks.fill(weights, masks.place(real, [0], len(weights.shape)))
        return replace(self, y_true=y_true, y_pred=y_pred, weights=weights)


def check_row_weights(weights: Any, rows: int | None) -> None:
    given = tuple(weights.shape if hasattr(weights, "shape") else np.shape(weights))
    if not any(masks.sizes_agree(given, shape) for shape in ((), (rows,), (rows, 1))):
        raise ValueError(
            "`sample_weight` must have one number for each row, since this loss or metric gives "
            "one value for each row and none for each step. For the same reason, `class_weight` "
            f"cannot be used. Received: sample_weight.shape={given}"
        )
