"""The masks of symbolic tensors, for layers whose mask is known only once they have run."""

from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers.layers.masks import mask_of
from keras_seqlayers.layers.saved_format import VersionedLayer, register
from keras_seqlayers.layers.time_axis import Tensor, reformat_shape


@register
class MaskOf(keras.Operation):
    """A node of a Functional graph that stands for the mask its input carries at run time."""

    def __init__(self, rank: int, data_format: str, name: str | None = None) -> None:
        super().__init__(name=name)
        self.rank = rank
        self.data_format = data_format

    def _shape(self, shape: Any) -> Any:
        if self.data_format == "channels_first" and len(shape) > 2:
            shape = reformat_shape(shape, self.data_format, "channels_last")
        return shape[: self.rank]

    def call(self, sequence: Tensor) -> Tensor:
        mask = mask_of(sequence)
        return ops.ones(self._shape(ops.shape(sequence)), "bool") if mask is None else mask

    def compute_output_spec(self, sequence: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self._shape(sequence.shape), "bool")

    def get_config(self) -> dict[str, Any]:
        return {"rank": self.rank, "data_format": self.data_format, "name": self.name}


class AttachesMasks(VersionedLayer):
    """A layer whose `call` attaches masks that `compute_mask` can only estimate.

    Keras 3.15 wires a symbolic output's mask into the graph, where the estimate would override
    the real one. So each symbolic mask is replaced by a node that reads the real one.
    """

    data_format: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)
        for output in tree.flatten(outputs):
            if isinstance(output, keras.KerasTensor) and hasattr(output, "_keras_mask"):
                rank = min(output._keras_mask.ndim, max(output.ndim - 1, 2))
                output._keras_mask = MaskOf(rank, self.data_format)(output)
        return outputs
