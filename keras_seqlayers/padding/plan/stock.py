"""What can be told of a layer from its class and its options."""

from typing import Any

import keras
from keras import layers

from keras_seqlayers import activations, internals
from keras_seqlayers.padding.plan.steps import Site, Spec, substitute

# These hold code that Keras knows no more of than we do.
HOLD_CUSTOM_CODE = {
    *("Layer", "Wrapper", "Model", "Sequential", "Lambda", "Pipeline"),
    *("JaxLayer", "FlaxLayer", "TorchModuleWrapper", "TFSMLayer"),
}
_ONE_DIMENSIONAL = ("Conv1D", "Conv1DTranspose", "Pooling1D")
_KEEP_AXES = (
    *(layers.Dense, layers.Activation, layers.ReLU, layers.LeakyReLU, layers.Dropout),
    *(layers.BatchNormalization, layers.LayerNormalization, layers.Identity, layers.Masking),
)
_TRANSPOSING = {"Permute", "Transpose", "Swapaxes", "Moveaxis"}
# Subclasses may override these and still compute what their base does.
_HARMLESS = {"build", "get_config", "from_config", "compute_output_shape", "compute_output_spec"}


def _is_keras(item: Any) -> bool:
    return item.__module__.partition(".")[0] == "keras"


def stock_class(op: Any) -> Any:
    """The class of Keras's whose code `op` runs, or None if it has code of its own."""
    classes = type(op).__mro__
    stock = next(cls for cls in classes if _is_keras(cls))
    subclasses = (
        c for c in classes[: classes.index(stock)] if "computes_as_its_base" not in vars(c)
    )
    own = (name for cls in subclasses for name in vars(cls))
    overrides = any(
        callable(getattr(stock, name, None)) and name not in _HARMLESS and name[:2] != "__"
        for name in own
    )
    return None if overrides or stock.__name__ in {*HOLD_CUSTOM_CODE, "Operation"} else stock


def extends_ours(op: Any) -> bool:
    """Whether `op` is one of our layers or models, or of a subclass of one."""
    is_of_ours = any(cls.__module__.startswith("keras_seqlayers.") for cls in type(op).__mro__)
    return is_of_ours and hasattr(op, "padding_rule")


def is_ours(op: Any) -> bool:
    """The same, but for a subclass with another `call`."""
    return hasattr(op, "padding_rule") and type(op).call.__module__.startswith("keras_seqlayers.")


def states_rule(op: Any) -> bool:
    """Whether `op` has a `padding_rule` that was written for its `call`, and not for an earlier."""
    owners = (vars(cls) for cls in type(op).__mro__ if {"call", "padding_rule"} & set(vars(cls)))
    return is_ours(op) or (hasattr(op, "padding_rule") and "padding_rule" in next(owners))


def is_stock_activation(function: Any) -> bool:
    is_legacy = function is activations.legacy_hard_sigmoid
    return is_legacy or (hasattr(function, "__module__") and _is_keras(function))


def padding_value(layer: Any) -> float | None:
    """The value that a layer itself takes for padding, if it looks for one."""
    if isinstance(layer, layers.Masking) or extends_ours(layer):
        value = getattr(layer, "mask_value", None)
        if isinstance(value, int | float):
            return value
    return 0 if getattr(layer, "mask_zero", False) is True else None


def inner_padding_value(layer: Any) -> float | None:
    """The same for the layer or any that it holds."""
    values = map(padding_value, [layer, *internals.sublayers(layer)])
    return next((value for value in values if value is not None), None)


def entry_padding_value(layer: Any, is_masked: bool = False) -> float | None:
    """The value that marks padding in a layer's or model's input, if it starts by seeking one."""
    first = next(iter(stages(layer)), None)
    searches = not is_masked or getattr(first, "searches_masked", True)
    if (value := padding_value(first) if searches else None) is not None:
        return value
    inner = getattr(first, "layer", None) if extends_ours(first) else None
    return None if inner is None else entry_padding_value(inner, is_masked)


def makes_masks(site: Site) -> bool:
    """Whether a call may find padding in arguments that have no mask."""
    return inner_padding_value(site.op) is not None or own_mask_rank(site) is not None


def has_own_compute_mask(op: Any) -> bool:
    if isinstance(op, layers.Lambda):
        return op.mask is not None
    is_custom = isinstance(op, keras.Layer) and not _is_keras(type(op).compute_mask)
    return is_custom and not type(op).compute_mask.__module__.startswith("keras_seqlayers.models")


def own_mask_rank(site: Site) -> int | None:
    """The rank of the mask that a custom layer's `compute_mask` makes from unmasked inputs."""
    if not (has_own_compute_mask(site.op) and site.args and isinstance(site.args[0], Spec)):
        return None
    symbolic = {spec: keras.KerasTensor(spec.shape, spec.dtype) for spec in site.specs}
    mask = site.op.compute_mask(substitute(site.args[0], symbolic), None)
    return len(mask.shape) if hasattr(mask, "shape") else None


def stages(layer: Any) -> list[Any]:
    """A model's layers and ops from input to output, with nested models opened."""
    layer = stack if (stack := internals.keras_sequential(layer)) is not None else layer
    if not isinstance(layer, keras.Sequential | keras.Function):
        return [] if layer is None or isinstance(layer, layers.InputLayer) else [layer]
    parts = layer.operations if isinstance(layer, keras.Function) else layer.layers
    return [stage for part in parts for stage in stages(part)]


def _format_of(part: Any) -> str | None:
    if isinstance(part, layers.RNN | layers.Bidirectional | layers.TimeDistributed):
        return "channels_last"
    cls = stock_class(part)
    reads_sequences = hasattr(part, "mask_axes") or (
        cls and cls.__name__.endswith(_ONE_DIMENSIONAL)
    )
    return part.data_format if reads_sequences else None


def first_format(parts: list[Any]) -> str | None:
    """The data format of the first of these stages that has one, unless a transpose comes first."""
    for part in parts:
        if type(part).__name__ in _TRANSPOSING:
            return None
        if data_format := _format_of(part):
            return data_format
    return None


def input_format(layer: Any) -> str | None:
    """A wrapper's default `data_format`. The analysis then holds the model to it."""
    return first_format(stages(layer))


def certain_format(layer: Any) -> str | None:
    """The same, if no stage before the one that has it can move an axis."""
    return first_format([part for part in stages(layer) if not isinstance(part, _KEEP_AXES)][:1])
