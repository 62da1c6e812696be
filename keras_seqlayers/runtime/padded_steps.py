"""What an imported model has at masked steps, which Keras 1 and 2 did not leave at zero."""

from typing import Any

import keras
from keras import ops

from keras_seqlayers.packing import real_first, take_steps
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.given_masks import narrowing
from keras_seqlayers.padding.plan.steps import Call, Needs, Site, Step
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.saved_format import VersionedLayer, register
from keras_seqlayers.types import Tensor


@register
class PaddedSteps(VersionedLayer):
    """Takes `[sequence, mask]`, and returns the sequence with what its source has at masked steps.

    Args:
        repeat: `"previous"` or `"next"` repeats the nearest real step on that side. Where there
            is none, the step holds a third input, (batch, features), or else zeros. None leaves
            the values as they are.
        keep_mask: Whether the result carries the mask. Otherwise it has none.
    """

    is_import = True

    def __init__(self, repeat: str | None = None, keep_mask: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.repeat, self.keep_mask = repeat, keep_mask

    def call(self, inputs: list[Tensor]) -> Tensor:
        sequence, mask, *outside = inputs
        if self.repeat is None:
            return ops.copy(sequence)
        counts = ops.cast(mask, "int32")
        so_far = ops.cumsum(counts, axis=1)
        places = so_far - (1 if self.repeat == "previous" else counts)
        exists = ops.logical_and(places >= 0, places < so_far[:, -1:])
        sources = take_steps(real_first(mask), ops.where(exists, places, 0), 0, 1)
        exists = masks.place(exists, [0, 1], len(sequence.shape))
        otherwise = ops.cast(ops.expand_dims(outside[0], 1), sequence.dtype) if outside else 0
        return ops.where(exists, take_steps(sequence, sources, 0, 1), otherwise)

    def compute_mask(self, inputs: list[Tensor], mask: Any = None) -> Tensor | None:
        return inputs[1] if self.keep_mask else None

    def padding_rule(self, site: Site) -> Step:
        sequence, mask, *_ = site.args[0]
        takes = {spec: spec.layout.home for spec in site.specs}
        if not self.keep_mask:
            return Step([Layout.plain(sequence.rank)], Call.with_masks, takes, needs=Needs.NOTHING)
        within = narrowing(site, sequence, range(mask.rank))

        def run(call: Call) -> Tensor:
            within.apply(call.run, call.values[mask])
            return call.with_masks()

        return Step([within.after], run, takes, needs=Needs.NOTHING)

    def compute_output_spec(self, inputs: list[Tensor]) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"repeat": self.repeat, "keep_mask": self.keep_mask}
