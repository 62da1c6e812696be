"""The bases of the layers that hold other layers, and leave the computing to them."""

import inspect
from typing import Any

import keras
from keras import ops, tree
from keras.layers import Layer

from keras_seqlayers import internals
from keras_seqlayers.layers.sequence_layer import SequenceLayer
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.errors import PaddingError
from keras_seqlayers.padding.masks.formats import AXES, check_data_format, mask_format
from keras_seqlayers.padding.plan.steps import tensors_in
from keras_seqlayers.padding.plan.stock import certain_format, input_format
from keras_seqlayers.padding.plan.timelines import GIVEN, Grid
from keras_seqlayers.types import Shape, Tensor

_OWN_ARGUMENTS = ("mask", "training", "layer_options")


class Container(SequenceLayer):
    """A layer that runs by its own rule, casts nothing, and offers the state of those inside it."""

    def __init__(self, dtype: Any = None, **kwargs: Any) -> None:
        # A Sequential model without an Input casts its data to the first layer's compute dtype,
        # which under mixed precision would round ids and padding values.
        dtype = dtype or keras.config.dtype_policy().variable_dtype
        super().__init__(**{**kwargs, "dtype": dtype, "autocast": False})

    def run(self, inputs: Any, mask: Any, training: bool | None, kwargs: dict[str, Any]) -> Any:
        """The outputs, which are zero at masked steps and carry their masks."""
        sequences, tensors = tree.flatten(inputs), tensors_in((inputs, kwargs))
        given = [*masks.masks_for(inputs, mask), *[None] * (len(tensors) - len(sequences))]
        given = list(map(self.mask_on, tensors, given))
        given = [
            m if self.usable_rank(x, m, i) else None
            for i, (x, m) in enumerate(zip(tensors, given, strict=True))
        ]
        for sequence, its_mask in zip(sequences, given, strict=False):
            self.check_mask(sequence, its_mask)
        return self._boundary.run(self, self.padding_rule, (inputs, kwargs), given, training)

    def check_mask(self, sequence: Tensor, mask: Tensor | None) -> None:
        if mask is None:
            return
        shape, axes = tuple(sequence.shape), self.mask_axes(len(sequence.shape))
        masks.check_mask(mask, shape, self.data_format, axes[:2], nested=True)
        if not masks.sizes_agree(
            tuple(mask.shape), tuple(shape[a] for a in axes[: len(mask.shape)])
        ):
            raise ValueError(
                "The axes of `mask` after batch and time must be the first axes of a step, whose "
                f"shape is {tuple(shape[a] for a in axes[2:])}. "
                f"Received: axes {tuple(mask.shape[2:])}"
            )

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """`call` attaches the masks. This gives those that are the input's own, or its reverse."""
        first, layouts = tree.flatten(inputs)[0], self._boundary.latest
        grids = [next((t.grid for t in x.timelines.values()), None) for x in layouts]
        if isinstance(first, keras.KerasTensor) or not {GIVEN, GIVEN.mirror} & set(grids):
            return None
        found = self.found_padding(inputs, masks.masks_for(inputs, mask)[0] is not None)
        found = (
            ops.transpose(found)
            if found is not None and self.data_format == "time_major"
            else found
        )
        mask = masks.combine(masks.masks_for(inputs, mask)[0], found)
        if mask is None:
            return None
        options: dict[Grid | None, Tensor] = {
            GIVEN: mask,
            GIVEN.mirror: ops.flip(mask, AXES[mask_format(self.data_format)][1]),
        }
        results = [
            options.get(grid) if carries else None
            for grid, carries in zip(grids, self._boundary.carries, strict=True)
        ]
        return results if len(results) > 1 else results[0]

    @property
    def states(self) -> list[Any] | None:
        """The state variables of the built, stateful layers inside, in order."""
        inner = [layer for layer in _in_order(self) if not isinstance(layer, Container)]
        found = tree.flatten([getattr(layer, "states", None) for layer in inner])
        return list({id(v): v for v in found if isinstance(v, keras.Variable)}.values()) or None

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


class Wrapper(Container):
    """A container of one `layer`, which gets any further keyword arguments."""

    def __init__(self, layer: Layer | None, data_format: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer: Any = layer
        self.data_format = check_data_format(data_format)
        if layer is not None and not self.trainable:
            layer.trainable = False

    def keras_arguments(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        # Keras refuses `**kwargs` that mix tensors and other values, so the others travel apart.
        options = {k: v for k, v in kwargs.items() if k not in _OWN_ARGUMENTS and not tensors_in(v)}
        rest = {key: value for key, value in kwargs.items() if key not in options}
        return rest | {"layer_options": options} if options else rest

    def build(self, input_shape: Any) -> None:
        """Builds the wrapped layer if a shape is all that it needs. Else its first call does."""
        shapes = self.layer_input_shape(input_shape)
        if self.layer is not None and not self.layer.built and _builds_from_shape(self.layer):
            with masks.keeping_masks():
                self.layer.build(shapes)

    def layer_input_shape(self, input_shape: Any) -> Any:
        shapes = tree.map_shape_structure(tuple, input_shape)
        self.check_rank(max(_flat_shapes(shapes), key=len))
        return shapes

    def call(
        self,
        inputs: Any,
        mask: Any = None,
        training: bool | None = None,
        layer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        self.check_rank(max((x.shape for x in tree.flatten(inputs)), key=len))
        if self.layer is not None and not self.layer.built:
            self.compute_output_spec(inputs, None, training, layer_options, **kwargs)
        return self.run(inputs, mask, training, {**kwargs, **(layer_options or {})})

    def compute_output_spec(
        self,
        inputs: Any,
        mask: Any = None,
        training: bool | None = None,
        layer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        inputs, kwargs = symbolic_like((inputs, {**kwargs, **(layer_options or {})}))
        self.check_rank(max((x.shape for x in tree.flatten(inputs)), key=len))
        for pair in zip(tree.flatten(inputs), masks.masks_for(inputs, mask), strict=True):
            self.check_mask(*pair)
        return symbolic_like(self.output_spec(inputs, kwargs))

    def output_spec(self, inputs: Any, kwargs: dict[str, Any]) -> Any:
        """The wrapped layer's symbolic outputs, or the inputs if there is none. This builds it."""
        if self.layer is None:
            self.check_no_arguments(kwargs)
            return inputs
        if self.layer.built:
            return self.layer.compute_output_spec(inputs, **kwargs)
        with masks.keeping_masks():
            return self.layer(inputs, **kwargs)

    def check_no_arguments(self, kwargs: dict[str, Any]) -> None:
        if unexpected := sorted(kwargs.keys() - {"training"}):
            raise ValueError(
                f"{type(self).__name__} passes further arguments to its `layer`, but has none. "
                f"Received: {unexpected}"
            )

    def check_rank(self, shape: Shape) -> None:
        rank = max(self.mask_axes(32)[:2]) + 1
        if len(shape) < rank:
            raise ValueError(
                f"`inputs` of {type(self).__name__} must have at least {rank} axes with "
                f"data_format={self.data_format!r}. Received: inputs.shape={tuple(shape)}"
            )

    def get_config(self) -> dict[str, Any]:
        layer = serialize_inner(self.layer)
        return {**super().get_config(), "layer": layer, "data_format": self.data_format}

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        saved = config["layer"]
        with masks.keeping_masks():
            layer = keras.saving.deserialize_keras_object(saved)
            if (
                internals.keras_sequential(layer) is not None
                and not layer.built
                and "build_config" in saved
            ):
                layer.build_from_config(saved["build_config"])
        return {**config, "layer": layer}


def check_layer(name: str, layer: Any) -> Layer:
    if not isinstance(layer, Layer):
        raise ValueError(
            f"`{name}` must be a `keras.layers.Layer` or a `keras.Model`. "
            f"Received: {name}={layer!r}"
        )
    return layer


def resolve_format(layer: Layer | None, data_format: str | None) -> str:
    """The stated format, else the wrapped layer's, else the default."""
    if layer is not None:
        check_layer("layer", layer)
    if data_format is None:
        return input_format(layer) or "channels_last"
    if (inner := certain_format(layer)) not in (None, check_data_format(data_format)):
        raise PaddingError(
            f"`data_format` must be None or the wrapped layer's, {inner!r}. "
            f"Received: data_format={data_format!r}"
        )
    return data_format


def serialize_inner(layer: Layer | None) -> Any:
    """The config of a layer that a container holds, and that the model may also use elsewhere."""
    # Keras marks a layer as shared when it meets it again, but by then it has copied this config.
    keras.saving.serialize_keras_object(layer)
    return keras.saving.serialize_keras_object(layer)


def symbolic_like(values: Any) -> Any:
    """`values`, with each tensor replaced by a symbolic one that has no mask and no history."""
    made = {
        id(x): keras.KerasTensor([n if type(n) is int else None for n in x.shape], x.dtype)
        for x in tensors_in(values)
    }
    return tree.map_structure(lambda x: made.get(id(x), x), values)


def _flat_shapes(shapes: Any) -> list[Shape]:
    return [x.shape for x in tree.flatten(tree.map_shape_structure(keras.KerasTensor, shapes))]


def _builds_from_shape(layer: Layer) -> bool:
    """Whether `layer` has a `build` of its own, and one that needs only the input's shape."""
    others = list(inspect.signature(layer.build).parameters)[1:]
    own = type(layer).build not in (Layer.build, keras.Model.build)
    return own and set(others) <= {"initial_state_shape"}


def _in_order(layer: Any) -> list[Any]:
    """`layer` and all that it holds, depth first."""
    return [layer, *(x for inner in internals.sublayers(layer, False) for x in _in_order(inner))]
