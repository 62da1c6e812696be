"""A recurrent layer run in both directions."""

from typing import Any

import keras
from keras import tree
from keras.layers import Layer

from keras_seqlayers import export, internals
from keras_seqlayers.layers.wrapper import Container, check_layer, serialize_inner, symbolic_like
from keras_seqlayers.padding.masks import check_mask
from keras_seqlayers.padding.plan.steps import Site, Step
from keras_seqlayers.padding.plan.stock import input_format
from keras_seqlayers.padding.rules.recurrent import MERGES, both_directions, join
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Shape, Tensor

_MERGE_MODES = ("concat", *MERGES, None)
_SHARED_OPTIONS = ("return_sequences", "return_state", "return_gates", "stateful")


@register
class Bidirectional(Container):
    """Runs a recurrent layer forwards and backwards, and merges the two outputs.

    It behaves as `keras.layers.Bidirectional`, but keeps the mask, works in the wrapped layer's
    data format, and keeps the weights of a layer that is already built.

    Args:
        layer: A `BlockLSTM` or one of Keras's recurrent layers. If it is built it becomes the
            `forward_layer`; if not, a copy does.
        merge_mode: `"concat"`, `"sum"`, `"mul"`, `"ave"`, or None to return both outputs.
        backward_layer: A layer with the opposite `go_backwards`. By default a copy of `layer`
            with new weights.

    Call arguments:
        sequences: A sequence in the wrapped layer's data format.
        initial_state: The forward layer's states, then the backward layer's.
        mask: (batch, time), or (time, batch) for `"time_major"`.
        sequence_length: For a `BlockLSTM`. The output carries the resulting mask.
        training: Passed to both layers.

    Returns:
        The merged output, which has the mask if it is a sequence. With `"concat"` it is
        (batch, time, 2 * units), or (batch, 2 * units) without `return_sequences`. With
        `return_state`, the forward layer's states follow, and then the backward layer's.

    Example:
        >>> x = np.ones((2, 5, 3))
        >>> tuple(Bidirectional(BlockLSTM(4))(x, sequence_length=[5, 2]).shape)
        (2, 5, 8)
    """

    def __init__(
        self,
        layer: Layer,
        merge_mode: str | None = "concat",
        backward_layer: Layer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if merge_mode not in _MERGE_MODES:
            raise ValueError(
                f"`merge_mode` must be one of {list(_MERGE_MODES)}. "
                f"Received: merge_mode={merge_mode!r}"
            )
        _check_recurrent("layer", layer)
        if backward_layer is None:
            backward_layer = _copy(layer, "backward_", go_backwards=True)
        _check_pair(layer, _check_recurrent("backward_layer", backward_layer))
        self.forward_layer = layer if layer.built else _copy(layer, "forward_")
        self.backward_layer = backward_layer
        self.merge_mode = merge_mode
        self.data_format = input_format(layer) or "channels_last"
        self.return_sequences = layer.return_sequences
        self.return_state = layer.return_state
        self.go_backwards = layer.go_backwards
        self.stateful = layer.stateful
        if not self.trainable:
            self.forward_layer.trainable = self.backward_layer.trainable = False

    def build(self, input_shape: Shape) -> None:
        self._build_layers(tuple(input_shape))

    def _build_layers(self, shape: Shape) -> None:
        if len(shape) < 3 or any(map(tree.is_nested, shape)):
            raise ValueError(
                "`sequences` must be one tensor with batch, time and feature axes. "
                f"Received: sequences.shape={shape}"
            )
        for layer in (self.forward_layer, self.backward_layer):
            if not layer.built:
                layer.build(shape)

    def call(
        self,
        sequences: Tensor,
        initial_state: list[Tensor] | None = None,
        mask: Tensor = None,
        sequence_length: Any = None,
        training: bool | None = None,
        sequences_mask: Tensor = None,  # Keras's name for the mask beside other tensor arguments
    ) -> Any:
        export.refuse_tracing()
        self._arguments(initial_state, sequence_length)
        given = {"initial_state": initial_state, "sequence_length": sequence_length}
        kwargs = {key: value for key, value in given.items() if value is not None}
        return self.run(sequences, sequences_mask if mask is None else mask, training, kwargs)

    def padding_rule(self, site: Site) -> Step:
        return both_directions(site)

    def _arguments(self, state: Any, lengths: Any) -> list[tuple[Layer, Any]]:
        """Each layer, with its keyword arguments."""
        if state is not None and (not isinstance(state, list | tuple) or len(state) % 2):
            raise ValueError(
                "`initial_state` must list the forward layer's states and then as many for the "
                f"backward layer. Received: initial_state={symbolic_like(state)}"
            )
        half = len(state or ()) // 2
        pairs = []
        for layer, part in (
            (self.forward_layer, slice(half)),
            (self.backward_layer, slice(half, None)),
        ):
            if lengths is not None and "sequence_length" not in layer.call_signature_parameters:
                raise ValueError(
                    "`sequence_length` works only with a layer that takes it, such as BlockLSTM. "
                    f"For any other layer, pass a `mask`. Received: layer={layer.name!r}"
                )
            given = {
                "initial_state": list(state[part]) if state else None,
                "sequence_length": lengths,
            }
            pairs.append((layer, {key: value for key, value in given.items() if value is not None}))
        return pairs

    def compute_output_spec(
        self,
        sequences: Tensor,
        initial_state: list[Tensor] | None = None,
        mask: Tensor = None,
        sequence_length: Any = None,
        **_: Any,
    ) -> Any:
        self._build_layers(tuple(sequences.shape))
        check_mask(mask, sequences.shape, self.data_format)
        forward, backward = (
            layer.compute_output_spec(sequences, **kwargs)
            for layer, kwargs in self._arguments(initial_state, sequence_length)
        )
        return symbolic_like(join(self, forward, backward))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "layer": serialize_inner(self.forward_layer),
            "merge_mode": self.merge_mode,
            "backward_layer": serialize_inner(self.backward_layer),
        }

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        keys = ("layer", "backward_layer")
        loaded = {key: keras.saving.deserialize_keras_object(config[key]) for key in keys}
        # A layer that came built may be shared. Keras defers its build, so it would now be copied.
        layer, build_config = loaded["layer"], config["layer"].get("build_config")
        if build_config and not layer.built and not layer.name.startswith("forward_"):
            layer.build_from_config(build_config)
        return config | loaded


def _check_recurrent(name: str, layer: Any) -> Layer:
    needed = ("go_backwards", "return_sequences", "return_state", "stateful")
    if not all(hasattr(check_layer(name, layer), option) for option in needed):
        raise ValueError(
            f"`{name}` must be a recurrent layer, with the attributes {list(needed)}. Put a "
            "MaskZero or a LastTimeStep around Bidirectional, and not inside it. Received: "
            f"{name}={layer!r}"
        )
    return layer


def _check_pair(forward: Layer, backward: Layer) -> None:
    if forward.go_backwards == backward.go_backwards:
        raise ValueError(
            "`layer` and `backward_layer` must differ in `go_backwards`. "
            f"Received: go_backwards={forward.go_backwards} in both"
        )
    options = {
        key: [getattr(x, key, False) for x in (forward, backward)] for key in _SHARED_OPTIONS
    }
    options["data_format"] = [input_format(x) or "channels_last" for x in (forward, backward)]
    for key, (expected, received) in options.items():
        if expected != received:
            raise ValueError(
                f"`backward_layer` must have {key}={expected!r}, as `layer` has. "
                f"Received: {key}={received!r}"
            )


def _copy(layer: Layer, prefix: str, **changes: Any) -> Layer:
    """A layer like `layer`, with no weights yet."""
    name = prefix + layer.name.removeprefix("forward_")
    classes = {type(part).__name__: type(part) for part in (layer, *internals.sublayers(layer))}
    with keras.saving.custom_object_scope(classes):
        return type(layer).from_config({**layer.get_config(), "name": name, **changes})
