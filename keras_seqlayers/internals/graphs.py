"""Reading and running the graphs of Functional models."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras.src.models.functional import Functional

# Up to 3.15, a model's `training` overrides the one that a layer was given in the graph.
OUTER_TRAINING_WINS = keras.version().split(".")[:2] == ["3", "15"]


class KerasNode(NamedTuple):
    """One call in a Functional graph."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]


def node_of(tensor: keras.KerasTensor) -> KerasNode | None:
    """The call that gives a symbolic tensor, unless it is an input."""
    op, index, _ = getattr(tensor, "_keras_history", None) or (None, 0, 0)
    if op is None or isinstance(op, keras.layers.InputLayer):
        return None
    node = op._inbound_nodes[index]
    return KerasNode(op, node.arguments.args, node.arguments.kwargs, node.outputs)


def source_of(tensor: keras.KerasTensor) -> Any:
    """The layer or op that gives a symbolic tensor."""
    return tensor._keras_history[0]


def keras_sequential(layer: Any) -> keras.Sequential | None:
    """The model itself if it is Keras's `Sequential`, or the one that ours holds."""
    return layer if isinstance(layer, keras.Sequential) else getattr(layer, "_sequential", None)


def graph_of(layer: Any) -> Any:
    """The Functional model that a model runs, or None if it runs code of its own."""
    stack = keras_sequential(layer)
    is_graph = stack is not None or isinstance(layer, Functional)
    if not is_graph or not type(layer).call.__module__.startswith(("keras.", "keras_seqlayers.")):
        return None
    return layer if stack is None else stack._functional


def run_graph(graph: Any, inputs: Any, stand_in: Callable[[Any], Any]) -> Any:
    """Runs a Functional model on inputs of any size, with `stand_in(op)` in place of each op."""
    outputs = graph._run_through_graph(flat_inputs(graph, inputs), operation_fn=stand_in)
    return pack_outputs(graph, keras.tree.flatten(outputs))


def check_inputs(graph: Any, inputs: Any) -> None:
    """What `__call__` checks of the inputs' sizes. JAX's loops go straight to `call`."""
    graph._assert_input_compatibility(inputs)


def declared_inputs(layer: Any) -> list[keras.KerasTensor]:
    """The symbolic inputs with which a layer was first connected, if it was."""
    return layer._inbound_nodes[0].input_tensors if layer._inbound_nodes else []


def standard_inputs(graph: Any, inputs: Any) -> list[Any]:
    """The flat inputs, in the dtypes and ranks that a Functional model declares."""
    return graph._standardize_inputs(inputs)


def input_structure(graph: Any) -> Any:
    return graph._inputs_struct


def output_structure(graph: Any) -> Any:
    return graph._outputs_struct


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


def symbolic_mask(tensor: Any) -> keras.KerasTensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_symbolic_mask(tensor: keras.KerasTensor, mask: keras.KerasTensor) -> None:
    tensor._keras_mask = mask
