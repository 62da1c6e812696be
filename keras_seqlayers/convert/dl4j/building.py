"""What the functions that make layers share."""

from typing import Any, TypeVar

import keras
import numpy as np

from keras_seqlayers.convert.dl4j.archive import Parameters
from keras_seqlayers.convert.dl4j.configuration import Part
from keras_seqlayers.convert.dl4j.forms import ArrangedTensor
from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.layered import Records

_Layer = TypeVar("_Layer", bound=keras.Layer)


def unsupported(what: str) -> RefusedError:
    return RefusedError(
        f"{what} is not supported. In Deeplearning4j, replace or remove it with "
        "`TransferLearning` and save again, or copy the arrays of `paramTable()` into Keras layers."
    )


class Builder(Records):
    """An import under way, at the node called `name`."""

    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        self.take = parameters.take
        self.name = ""
        self.values: dict[str, ArrangedTensor] = {}

    def named(self, role: str = "") -> str:
        """A free name for a layer that stands for the node, or plays `role` in it."""
        return self.free_name(f"{self.name}_{role}" if role else self.name)

    def note(self, kind: str, description: str) -> None:
        self.record(kind, description, self.name)


def loaded(layer: _Layer, part: Part, x: Any, weights: list[np.ndarray]) -> _Layer:
    """`layer`, built for `x` with the weights of `part`."""
    if not isinstance(layer, keras.layers.Embedding) and x.shape[-1] != part.sizes[0]:
        raise RefusedError(
            f"it declares {part.sizes[0]} inputs and is given {x.shape[-1]}. The file is damaged, "
            "so get a copy that Deeplearning4j can load."
        )
    layer.build(x.shape)
    layer.set_weights(weights)
    layer.trainable = not part.is_frozen
    return layer
