"""Stops the rows on which a masked recurrent layer of ours would differ from Deeplearning4j's."""

import math
from typing import Any

from keras import ops

from keras_seqlayers import faults
from keras_seqlayers.padding import masks
from keras_seqlayers.saved_format import VersionedLayer, register
from keras_seqlayers.types import Shape, Tensor


@register
class UnbrokenSteps(VersionedLayer):
    """Returns its (batch, time, features) input, if the real steps of each row lie together.

    Deeplearning4j resets the state at a masked step, and our layers hold it. A row with a gap is
    therefore an error, and where nothing can raise it becomes NaN.

    Args:
        mask_value: A step is masked if all its features have this value.
        from_start: Whether padding before the first real step counts as a gap.
    """

    def __init__(self, mask_value: float = 0.0, from_start: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.mask_value, self.from_start = mask_value, from_start

    def call(self, inputs: Tensor) -> Tensor:
        real = ops.cast(masks.steps_other_than(self.mask_value, inputs, [0, 1]), "int32")
        before = ops.pad(real, [(0, 0), (1, 0)], constant_values=int(self.from_start))[:, :-1]
        resumptions = ops.sum(real * (1 - before), axis=1)
        is_sound = resumptions <= (0 if self.from_start else 1)
        message = (
            f"has a real step after a gap of steps that are all {self.mask_value}, where "
            f"Deeplearning4j's state differs from that of the layer after {self.name!r}. Cut the "
            "row at the gap, and pass each piece as a row with its padding at the end."
        )
        found = 1 - ops.cast(is_sound, "int32")
        is_sound = faults.raise_if_possible(found, [message], is_sound)
        return ops.where(is_sound[:, None, None], inputs, math.nan)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        options = {"mask_value": self.mask_value, "from_start": self.from_start}
        return {**super().get_config(), **options}
