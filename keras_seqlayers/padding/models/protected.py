"""Models that run their own graph as a wrapper would run it."""

from dataclasses import replace
from typing import Any

import keras
from keras import tree

from keras_seqlayers import internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.boundary import Boundary
from keras_seqlayers.padding.graphs import plan_graph
from keras_seqlayers.padding.steps import Needs, Site, Step
from keras_seqlayers.saved_format import register


class _Protected:
    """Unlike a wrapped model, one of these keeps its layers and its outputs' names on top."""

    _boundary: Boundary

    def follow_time(self, site: Site) -> Step:
        return replace(plan_graph(site), needs=Needs.KERAS_MASK)

    def check_rules(self) -> None:
        """Raises now what the first call would."""
        inputs = internals.graph_of(self).inputs
        self._boundary.entry(self, self.follow_time, (inputs, {}), [None] * len(inputs))

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        graph = internals.graph_of(self)
        given = tree.pack_sequence_as(inputs, masks.masks_for(inputs, mask))
        pairs = zip(*(internals.flat_inputs(graph, each) for each in (inputs, given)), strict=True)
        found = [masks.vouched_mask(x) if its is None else its for x, its in pairs if x is not None]
        arguments: Any = internals.standard_inputs(graph, inputs), {}
        return self._boundary.run(self, self.follow_time, arguments, found, training)

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        """`call` attaches the masks."""

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        with masks.keeping_masks():
            return super().from_config(config, custom_objects)  # type: ignore[misc]


@register
class ProtectedFunctional(_Protected, keras.Model):
    """What `from_keras` makes of a Functional model.

    Args:
        layer_order: The layers' names. Keras orders layers, and so weights, by their depth in the
            graph, which the masks that our layers wire in would change.
    """

    _places: dict[str, int]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        places = {name: index for index, name in enumerate(kwargs.pop("layer_order", ()))}
        # The base class reads `layers` before it takes attributes.
        object.__setattr__(self, "_places", places)
        super().__init__(*args, **kwargs)
        self._boundary = Boundary()

    @property
    def layers(self) -> list[keras.Layer]:
        return sorted(super().layers, key=lambda layer: self._places.get(layer.name, 0))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer_order": list(self._places)}


@register
class ProtectedSequential(_Protected, keras.Sequential):
    """What `from_keras` makes of a Sequential model."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._boundary = Boundary()

    def build(self, input_shape: Any = None) -> None:
        with masks.keeping_masks():
            super().build(input_shape)
