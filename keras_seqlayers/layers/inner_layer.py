"""What a wrapper can tell about the layer or model that it wraps, without running it."""

import inspect
from typing import Any

import keras
from keras import layers, tree
from keras.activations import softmax
from keras.layers import Layer

from keras_seqlayers.layers.saved_format import VersionedLayer
from keras_seqlayers.layers.time_axis import Tensor

ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention)
STOCK_RECURRENT = (layers.RNN, layers.Bidirectional)
GLOBAL_MAX = (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D)
GLOBAL_AVERAGE = (
    layers.GlobalAveragePooling1D,
    layers.GlobalAveragePooling2D,
    layers.GlobalAveragePooling3D,
)
GLOBAL_POOLING = GLOBAL_MAX + GLOBAL_AVERAGE

_ALONG_TIME = (
    layers.Conv1D,
    layers.Conv1DTranspose,
    layers.DepthwiseConv1D,
    layers.SeparableConv1D,
    layers.MaxPooling1D,
    layers.AveragePooling1D,
    layers.GlobalMaxPooling1D,
    layers.GlobalAveragePooling1D,
)
_TRANSPOSING = {"Permute", "Transpose", "Swapaxes", "Moveaxis"}


def check_layer(name: str, layer: Any) -> Layer:
    if not isinstance(layer, Layer):
        raise ValueError(
            f"`{name}` must be a `keras.layers.Layer` or a `keras.Model`. "
            f"Received: {name}={layer!r}"
        )
    return layer


def is_custom(layer: Layer) -> bool:
    """Whether the layer's code is neither Keras's nor this package's."""
    return type(layer).__module__.partition(".")[0] not in ("keras", "keras_seqlayers")


def all_layers(root: Layer) -> list[Layer]:
    """`root` and every layer that it holds, at any depth, in subclassed layers too."""
    found: dict[int, Layer] = {}

    def visit(layer: Layer) -> None:
        found[id(layer)] = layer
        # However a layer is held, Keras also keeps it in a list on the holder.
        for items in [value for value in tuple(vars(layer).values()) if isinstance(value, list)]:
            for item in items:
                if isinstance(item, Layer) and id(item) not in found:
                    visit(item)

    visit(root)
    return list(found.values())


def stages(layer: Any) -> list[Any]:
    """A model's layers and operations from input to output, with nested models opened."""
    if not isinstance(layer, keras.Model):
        return [] if layer is None or isinstance(layer, layers.InputLayer) else [layer]
    parts = layer.operations if isinstance(layer, keras.Function) else layer.layers
    return [stage for part in parts for stage in stages(part)]


def input_format(layer: Layer | None) -> str | None:
    """The data format in which `layer` reads sequences, if it has one."""
    return _first_format(stages(layer))


def output_format(layer: Layer | None) -> str | None:
    return _first_format(stages(layer)[::-1])


def _first_format(parts: list[Any]) -> str | None:
    for part in parts:
        if type(part).__name__ in _TRANSPOSING:
            return None
        if isinstance(part, (*STOCK_RECURRENT, layers.TimeDistributed)):
            return "channels_last"
        if isinstance(part, (VersionedLayer, *_ALONG_TIME)) and hasattr(part, "data_format"):
            return part.data_format
    return None


def ends_time(layer: Layer | None) -> bool:
    """Whether `layer` is known to return no time axis."""
    if isinstance(layer, keras.Sequential):
        for part in reversed(layer.layers):
            if ends_time(part):
                return True
            if restarts_time(part) or isinstance(part, layers.Reshape):
                break
        return False
    if isinstance(layer, keras.Function):
        last = layer.operations[-1]
        return ends_time(last) and (len(layer.outputs) == 1 or getattr(last, "return_state", False))
    pools = isinstance(layer, (*GLOBAL_POOLING, layers.Flatten))
    return pools or not getattr(layer, "return_sequences", True)


def restarts_time(layer: Layer | None) -> bool:
    """Whether `layer` makes steps of its own, as a decoder does, to which no input mask applies."""
    if isinstance(layer, keras.Sequential):
        return not ends_time(layer) and any(ends_time(x) or restarts_time(x) for x in layer.layers)
    if isinstance(layer, keras.Function):
        return any(map(restarts_time, layer.operations))
    return isinstance(layer, layers.RepeatVector) or getattr(layer, "restarts_time", False)


def reverses_time(layer: Layer | None) -> bool:
    """Whether `layer` returns its steps last to first."""
    if isinstance(layer, keras.Sequential):
        return sum(map(reverses_time, layer.layers)) % 2 == 1
    return bool(getattr(layer, "go_backwards", False))


def has_softmax(layer: Layer | None) -> bool:
    """Whether `layer` holds a softmax, other than an attention layer's own."""
    if layer is None:
        return False
    parts = [stage for part in all_layers(layer) for stage in stages(part)]
    internal = {id(p) for part in parts if isinstance(part, ATTENTION) for p in all_layers(part)}
    return any(
        type(part).__name__ == "Softmax" or getattr(part, "activation", None) is softmax
        for part in parts
        if id(part) not in internal
    )


def starts_with_mask(layer: Layer | None) -> bool:
    """Whether `layer` may start by making a mask from its input, as `Embedding` does."""
    if isinstance(layer, keras.Model) and not isinstance(layer, keras.Sequential | keras.Function):
        return False  # a subclassed model may call its layers in any order
    first = next(iter(stages(layer)), None)
    return isinstance(first, layers.Embedding | layers.Masking) or hasattr(first, "input_mask")


def entry_mask(layer: Layer | None, inputs: Any) -> Tensor | None:
    """The mask that `layer` starts by making from its only input."""
    if tree.is_nested(inputs) or not starts_with_mask(layer):
        return None
    first = stages(layer)[0]
    if hasattr(first, "input_mask"):
        return first.input_mask(inputs)
    return type(first).compute_mask(first, inputs, None)


def sequence_outputs(layer: Layer | None, outputs: Any) -> list[bool]:
    """For each flattened output, whether it has a time axis, though maybe of another length."""
    flat = tree.flatten(outputs)
    if ends_time(layer):
        return [False] * len(flat)
    count = len(flat)
    if getattr(layer, "return_state", False):
        count = len(tree.flatten(outputs[: 2 if _is_unmerged(layer) else 1]))
    # By shape alone, (batch, time) cannot be told from (batch, features).
    per_step = isinstance(layer, VersionedLayer) and not is_custom(layer) and len(flat) == 1
    least_rank = 2 if per_step or layer is None else 3
    return [
        index < count and output is not None and len(output.shape) >= least_rank
        for index, output in enumerate(flat)
    ]


def _is_unmerged(layer: Any) -> bool:
    if getattr(layer, "layer", None) is not None:
        return _is_unmerged(layer.layer)
    return getattr(layer, "merge_mode", "") is None


def builds_from_shape(layer: Layer) -> bool:
    """Whether `layer` has a `build` of its own, and one that needs only the input's shape."""
    others = list(inspect.signature(layer.build).parameters)[1:]
    own = type(layer).build not in (Layer.build, keras.Model.build)
    return own and set(others) <= {"initial_state_shape"}
