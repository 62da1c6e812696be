"""Every use of Keras that is not public API. The tests run it on the oldest and newest Keras."""

from typing import Any, NamedTuple

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

# Up to 3.15, a model's `training` overrides the one that a layer was given in the graph.
OUTER_TRAINING_WINS = keras.version().split(".")[:2] == ["3", "15"]
NO_MASKS: dict[str, Any] = {"_supports_masking": True, "compute_mask": lambda *_: None}


class Node(NamedTuple):
    """One call in a Functional graph."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]


def node_of(tensor: keras.KerasTensor) -> Node | None:
    """The call that gives a symbolic tensor, unless it is an input."""
    op, index, _ = getattr(tensor, "_keras_history", None) or (None, 0, 0)
    if op is None or isinstance(op, keras.layers.InputLayer):
        return None
    node = op._inbound_nodes[index]
    return Node(op, node.arguments.args, node.arguments.kwargs, node.outputs)


def graph_of(layer: Any) -> Any:
    """The Functional model that a model runs, or None if it runs code of its own."""
    if isinstance(layer, keras.Sequential):
        return layer._functional if type(layer).call is keras.Sequential.call else None
    is_functional = isinstance(layer, keras.Model) and isinstance(layer, keras.Function)
    owner = getattr(type(layer), "call", None).__module__ if is_functional else ""
    return layer if owner.startswith(("keras.", "keras_seqlayers.")) else None


def flat_inputs(graph: Any, inputs: Any) -> list[Any]:
    """What a Functional model is given, in the order of its own inputs."""
    if not isinstance(inputs, dict):
        return keras.tree.flatten(inputs)
    if isinstance(graph._inputs_struct, dict):
        return keras.tree.flatten({key: inputs[key] for key in graph._inputs_struct})
    return [inputs[tensor.name] for tensor in graph.inputs]


def pack_outputs(graph: Any, outputs: list[Any]) -> Any:
    packed = keras.tree.pack_sequence_as(graph._outputs_struct, outputs)
    return packed[0] if isinstance(packed, list | tuple) and len(packed) == 1 else packed


def sublayers(layer: Any, recursive: bool = True) -> list[Any]:
    """Every layer that `layer` holds, by default at any depth."""
    return layer._flatten_layers(False, recursive) if isinstance(layer, keras.Layer) else []


def symbolic_mask(tensor: Any) -> keras.KerasTensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_symbolic_mask(tensor: keras.KerasTensor, mask: keras.KerasTensor) -> None:
    tensor._keras_mask = mask


def is_dry_run() -> bool:
    """Whether Keras is running a model just to find its shapes. It rewraps any error from that."""
    return in_symbolic_scope()


def variant(layer: Any, **attributes: Any) -> Any:
    """A built layer with other attributes, for one call. It shares the weights and the losses.

    The layer itself is never changed, as other threads may be using it.
    """
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), **attributes)
    return copy


def without_masks(layer: Any, **attributes: Any) -> Any:
    """A `variant` that neither passes a mask on nor warns that it does not."""
    return variant(layer, **NO_MASKS, **attributes)


def lambda_takes_mask(layer: keras.layers.Lambda) -> bool:
    return layer._fn_expects_mask_arg


def attention_window(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None) or getattr(layer, "_sliding_window", None)
