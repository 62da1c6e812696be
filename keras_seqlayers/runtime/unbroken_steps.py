"""Stops the rows on which a masked layer of ours would differ from the one that was imported."""

import math
from typing import Any

from keras import ops

from keras_seqlayers import faults
from keras_seqlayers.padding import masks
from keras_seqlayers.saved_format import VersionedLayer, register
from keras_seqlayers.types import Shape, Tensor


@register
class UnbrokenSteps(VersionedLayer):
    """Takes `[sequence, mask]`, and returns the sequence if each row's real steps lie together.

    Some sources start anew after a masked step, where our layers go on. A row with a gap is
    therefore an error, and where nothing can raise it becomes NaN.

    Args:
        from_start: Whether padding before the first real step counts as a gap.
    """

    is_import = True

    def __init__(self, from_start: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.from_start = from_start

    def call(self, inputs: list[Tensor]) -> Tensor:
        sequence, real = inputs[0], ops.cast(inputs[1], "int32")
        before = ops.pad(real, [(0, 0), (1, 0)], constant_values=int(self.from_start))[:, :-1]
        has_gap = ops.sum(real * (1 - before), axis=1) > (0 if self.from_start else 1)
        message = (
            f"has a real step after a gap of masked steps, where the layer after {self.name!r} "
            "would differ from its source. Cut the row at the gap, and pass each piece as a row "
            "with its padding at the end."
        )
        is_sound = faults.raise_if_possible(has_gap, [message], ~has_gap)
        return masks.fill(sequence, masks.place(is_sound, [0], len(sequence.shape)), math.nan)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"from_start": self.from_start}
