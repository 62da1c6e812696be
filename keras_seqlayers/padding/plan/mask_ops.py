"""The nodes by which a mask travels through a Functional graph."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_seqlayers import internals
from keras_seqlayers.padding.errors import PaddingError
from keras_seqlayers.padding.masks import any_mask_of
from keras_seqlayers.padding.masks.formats import mask_axes
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Tensor


@register
class MaskOf(keras.Operation):
    """The mask that a tensor carries at run time. If it has none, every step is real.

    Args:
        axes: The tensor's axes that the mask spans, if they are not those of `data_format`.
        required: Whether it is an error if the tensor has none.
    """

    def __init__(
        self,
        rank: int,
        data_format: str = "channels_last",
        axes: list[int] | None = None,
        required: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.rank, self.data_format, self.axes, self.required = rank, data_format, axes, required

    def axes_in(self, rank: int) -> list[int]:
        data_format = self.data_format if rank > 2 else "channels_last"
        return list(self.axes or mask_axes(data_format, rank)[: self.rank])

    @internals.keeping_weights
    def call(self, sequence: Tensor) -> Tensor:
        if (mask := any_mask_of(sequence)) is not None:
            return mask
        if self.required and not internals.is_dry_run():
            raise PaddingError(
                "The mask on a nested model's output is gone, as happens when MultiHeadAttention "
                "is called on it. Convert the whole model with `from_keras`."
            )
        shape = ops.shape(sequence)
        return ops.ones([shape[axis] for axis in self.axes_in(len(sequence.shape))], "bool")

    def padding_rule(self, site: Site) -> Step:
        """Inside a wrapper, for a graph that was saved with its masks wired in."""
        axes = self.axes_in(site.x.rank)
        result = site.x.layout.select(axes)

        def run(call: Call) -> Tensor:
            return call.run.fill(ops.ones([ops.shape(call.x)[a] for a in axes], "bool"), result)

        return Step([result], run, fill=Fill.ANYTHING, needs=Needs.NOTHING)

    def compute_output_spec(self, sequence: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor([sequence.shape[a] for a in self.axes_in(sequence.ndim)], "bool")

    def get_config(self) -> dict[str, Any]:
        names = ("rank", "data_format", "axes", "required", "name")
        return {name: getattr(self, name) for name in names}


@register
class UpstreamMask(keras.Operation):
    """The mask that one of our layers has found upstream. Inside a wrapper it is ignored.

    A model is made before it is wrapped, so what is wrong with the way down from that mask can
    only be raised here, when the model runs unwrapped.

    Args:
        is_refused: Whether padding has reached the sequence.

    Attributes:
        refuse: Raises, or warns. It is not saved: the layer that gets the mask sets it anew.
    """

    refuse: Callable[[], None]

    def __init__(self, is_refused: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        self.is_refused = is_refused

    @internals.keeping_weights
    def call(self, mask: Tensor) -> Tensor:
        if self.is_refused and not internals.is_dry_run():
            self.refuse()
        return mask

    def compute_output_spec(self, mask: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(mask.shape, mask.dtype)

    def get_config(self) -> dict[str, Any]:
        return {"is_refused": self.is_refused, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "UpstreamMask":
        """Format 2 saved the message itself."""
        return cls(bool(config.get("is_refused", config.get("refusal"))), config["name"])
