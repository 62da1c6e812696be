"""A stack of layers as a `Model`."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_seqlayers import internals
from keras_seqlayers.models.columns import Column
from keras_seqlayers.models.model import Model
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.steps import Site, Step
from keras_seqlayers.saved_format import register


@register
class Sequential(Model):
    """A `Model` with the interface of `keras.Sequential`.

    It holds a `keras.Sequential` and is not one, since `keras.models.clone_model` makes a plain
    `Sequential` of every subclass, and padding would then change the clone's results.

    Args:
        layers: The layers, which may start with a `keras.Input`. An axis of size None is time.
        trainable: Whether the weights are trained.
        name: The name of the model.

    Example:
        >>> model = Sequential([keras.Input((None,), dtype="int32"), keras.layers.Embedding(9, 4)])
        >>> [row.shape for row in model.predict([[4, 0, 7], [2]], verbose=0)]
        [(3, 4), (1, 4)]
    """

    def __init__(self, layers: Any = None, trainable: bool = True, name: str | None = None) -> None:
        # Its `Input` says what the data is cast to. Half precision would round ids.
        super().__init__(trainable=trainable, name=name, autocast=False)
        with masks.keeping_masks():
            self._sequential = internals.Stack(layers, trainable, name=self.name)
        self._follow_stack()

    def _follow_stack(self) -> None:
        """Is built exactly if the stack has an input and so has connected its layers."""
        self.built = False
        self.trial_findings.clear()
        if graph := internals.graph_of(self._sequential):
            self.build(graph.inputs[0].shape)
            if self.input_masking:
                self.mask_inputs(**self.input_masking)

    def add(self, layer: Any, rebuild: bool = True) -> None:
        """Adds a layer at the end."""
        with masks.keeping_masks():
            self._sequential.add(layer, rebuild)
        self._follow_stack()

    def pop(self, rebuild: bool = True) -> keras.Layer:
        """Removes the last layer and returns it."""
        with masks.keeping_masks():
            layer = self._sequential.pop(rebuild)
        self._follow_stack()
        return layer

    def build(self, input_shape: Any = None) -> None:
        if not self._sequential.built:
            with masks.keeping_masks():
                self._sequential.build(input_shape)

    @property
    def layers(self) -> list[keras.Layer]:
        return self._sequential.layers

    inputs = property(lambda self: self._sequential.inputs)
    outputs = property(lambda self: self._sequential.outputs)
    input_shape = property(lambda self: self._sequential.input_shape)
    output_shape = property(lambda self: self._sequential.output_shape)
    input_dtype = property(lambda self: self._sequential.input_dtype)

    @property
    def declared_inputs(self) -> Any:
        """The shape of the first batch, from which Keras builds a stack with no `Input`, is not."""
        graph = internals.graph_of(self._sequential)
        return graph.inputs[0] if graph is not None and None in graph.inputs[0].shape else None

    def check_input_range(self, x: Any) -> None:
        if self.layers and isinstance(self.layers[0], Model):
            self.layers[0].check_input_range(x)

    def declare_inputs(self, columns: Sequence[Column]) -> None:
        if self.built or len(columns) != 1:
            return
        column, layers = columns[0], [self.pop(rebuild=False) for _ in self.layers]
        shape = [None if a in column.time_axes else int(n) for a, n in enumerate(column.shapes[0])]
        dtype = "string" if column.rows[0].dtype == object else column.rows[0].dtype.name
        if "int" in dtype and shape[-1] is not None:  # features, which may next have fractions
            dtype = keras.config.floatx()
        for layer in keras.Input(shape[1:], dtype=dtype), *reversed(layers):
            self.add(layer, rebuild=layer is layers[0])

    def padding_rule(self, site: Site) -> Step:
        return self._plan(site)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if internals.graph_of(self._sequential) is None:
            raise ValueError(
                "A Sequential model takes one tensor, and its layers must be able to tell the "
                "shapes of their outputs. For several inputs, use `Model(inputs, outputs)`."
            )
        return self._call_graph(inputs, training, mask)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with masks.keeping_masks():
            return self._sequential.compute_output_spec(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self._sequential.compute_output_shape(input_shape)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: Any = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Exports the model, as `keras.Model.export` does, by default for its declared input."""
        if input_signature is None and self.built:
            input_signature = [
                keras.InputSpec(x.dtype, (None, *x.shape[1:]), name=x.name) for x in self.inputs
            ]
        return super().export(filepath, format, verbose, input_signature, **kwargs)

    def get_config(self) -> dict[str, Any]:
        internals.refuse_legacy_format()
        config = self._sequential.get_config() | {"name": self.name, "trainable": self.trainable}
        return config | ({"input_masking": self.input_masking} if self.input_masking else {})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Sequential":
        model = cls(name=config.get("name"))
        for layer in config["layers"]:
            model.add(keras.saving.deserialize_keras_object(layer, custom_objects), rebuild=False)
        if config["layers"] and config["layers"][0]["class_name"] == "InputLayer":
            model.build(tuple(config["layers"][0]["config"]["batch_shape"]))
        if "input_masking" in config:
            model.mask_inputs(**config["input_masking"])
        if not config.get("trainable", True):
            model.trainable = False
        return model
