"""The base of every layer that holds other layers and leaves the computing to them."""

from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers.layers.inner_layer import all_layers
from keras_seqlayers.layers.sequence_layer import SequenceLayer
from keras_seqlayers.layers.symbolic_masks import AttachesMasks
from keras_seqlayers.layers.time_axis import Shape


class Container(AttachesMasks, SequenceLayer):
    """A layer that casts nothing, and offers the state of the stateful layers inside it."""

    def __init__(self, dtype: Any = None, **kwargs: Any) -> None:
        # A Sequential model without an Input casts its data to the first layer's compute dtype,
        # which under mixed precision would round ids and padding values.
        dtype = dtype or keras.config.dtype_policy().variable_dtype
        super().__init__(**{**kwargs, "dtype": dtype, "autocast": False})

    @property
    def states(self) -> list[Any] | None:
        """The state variables of the built, stateful layers inside, in order."""
        inner = [layer for layer in all_layers(self) if not isinstance(layer, Container)]
        found = tree.flatten([getattr(layer, "states", None) for layer in inner])
        return [state for state in found if isinstance(state, keras.Variable)] or None

    @property
    def variables(self) -> list[Any]:
        # JAX carries only these from one compiled call to the next, and stock layers omit theirs.
        return list({id(v): v for v in super().variables + (self.states or [])}.values())

    def reset_state(self, states: list[Any] | None = None) -> None:
        """Set the state of the stateful layers inside to `states`, or to zeros."""
        variables = self.states or []
        expected = [tuple(variable.shape) for variable in variables]
        if states is None:
            states = [ops.zeros(shape) for shape in expected]
        states = [ops.convert_to_tensor(state) for state in states]
        received = [tuple(state.shape) for state in states]
        if received != expected:
            raise ValueError(
                "`states` must hold a tensor for each state of the built, stateful layers, of "
                f"shapes {expected}. Received: shapes {received}"
            )
        for variable, state in zip(variables, states, strict=True):
            variable.assign(state)

    reset_states = reset_state  # Keras's recurrent layers answer to both names

    def compute_output_shape(self, input_shape: Any) -> Any:
        inputs = tree.map_shape_structure(keras.KerasTensor, input_shape)
        return tree.map_structure(lambda y: y.shape, self.compute_output_spec(inputs))


def serialize_inner(layer: keras.Layer | None) -> Any:
    """The config of a layer that a container holds, and that the model may also use elsewhere."""
    # Keras marks a layer as shared when it meets it again, but by then it has copied this config.
    keras.saving.serialize_keras_object(layer)
    return keras.saving.serialize_keras_object(layer)


def symbolic_like(values: Any) -> Any:
    """`values`, with each tensor replaced by a symbolic one that has no mask and no history."""
    return tree.map_structure(
        lambda x: keras.KerasTensor(_known_sizes(x.shape), x.dtype) if hasattr(x, "shape") else x,
        values,
    )


def _known_sizes(shape: Any) -> Shape:
    return tuple(size if type(size) is int else None for size in shape)
