"""Copies of layers that share nothing with them."""

import inspect
import tempfile
from typing import Any

import keras
from keras import layers, ops

from keras_seqlayers import internals
from keras_seqlayers.layers.migration import LETS_PADDING_IN
from keras_seqlayers.padding.errors import describe

WRAP_INSTEAD = (
    "To keep padding out of a model without copying it, wrap it as `MaskZero(model, "
    "mask_value=value)`, with the value that its inputs are padded with."
)


def blank_copy(layer: Any) -> Any:
    """A layer like `layer`, with no weights yet. Its classes need not be registered."""
    if type(layer) is layers.Lambda:
        options = {"mask": layer.mask, "arguments": layer.arguments, "dtype": layer.dtype_policy}
        shape = internals.lambda_output_shape(layer)
        return layers.Lambda(layer.function, shape, name=layer.name, **options)
    parts = [layer, *internals.sublayers(layer)]
    held = [*parts, *(value for part in parts for value in vars(part).values() if callable(value))]
    kinds = [each if inspect.isfunction(each) else type(each) for each in held]
    known = {kind.__name__: kind for kind in kinds if not kind.__module__.startswith("keras.")}
    try:
        config = config_for_copy(layer)
        if (activation := vars(layer).get("activation")) in known.values():
            config["activation"] = activation  # as a config, a lambda loses its globals
        with keras.saving.custom_object_scope(known):
            return type(layer).from_config(config)
    except Exception:  # a custom layer's config can fail in any way, and it may have none
        return internals.twin(layer, _built_copy)


def config_for_copy(layer: Any) -> dict[str, Any]:
    """A copy is protected, whatever a migrated layer was allowed."""
    return {key: value for key, value in layer.get_config().items() if key != LETS_PADDING_IN}


def _built_copy(layer: Any) -> Any:
    copy = blank_copy(layer)
    if layer.built and not copy.built:
        copy.build_from_config(layer.get_build_config())
    return copy


def copy_state(pairs: list[tuple[Any, Any]]) -> None:
    """Gives each copy all that its layer has learnt. Inner layers come before their holders."""
    converted = {id(layer) for layer, _ in pairs}
    copies: dict[int, Any] = {}
    for layer, copy in reversed(pairs):  # a holder's `trainable` overwrites those inside it
        copy.trainable = layer.trainable
        if any(id(inner) in converted for inner in internals.sublayers(layer, recursive=False)):
            continue
        if type(layer) is type(copy):
            _copy_parts(layer, copy)
        if [w.shape for w in layer.weights] != [w.shape for w in copy.weights]:
            raise ValueError(
                f"{describe(layer)} cannot be copied, since a layer made from its config has "
                f"weights of other shapes. {WRAP_INSTEAD}"
            )
        for weight, new in zip(layer.weights, copy.weights, strict=True):
            if copies.setdefault(id(weight), new) is not new:
                _refuse_to_untie(layer)
            _assign(new, weight)
            new.trainable = weight.trainable
        if getattr(layer, "stateful", False):
            for state, new in zip(layer.states, copy.states, strict=True):
                _assign(new, state)
    for layer, copy in pairs:
        if len(layer.weights) != len(copy.weights):
            _refuse_to_untie(layer)


def _assign(new: keras.Variable, old: keras.Variable) -> None:
    """On JAX `assign` shares the array, which training either model would then free."""
    new.assign(ops.copy(old.value))


def _refuse_to_untie(layer: Any) -> None:
    raise ValueError(
        f"{describe(layer)} shares weights with another layer in a way that no config shows, so a "
        f"copy would train them separately. {WRAP_INSTEAD}"
    )


def _copy_parts(layer: Any, copy: Any) -> None:
    """Vocabularies and adapted statistics travel as they do when a model is saved."""
    parts = ([each, *internals.sublayers(each)] for each in (layer, copy))
    for part, new in zip(*parts, strict=False):
        new.trainable = part.trainable
        if part.built and new.built:
            store: dict[str, Any] = {}
            part.save_own_variables(store)
            new.load_own_variables(store)
        if hasattr(part, "save_assets"):
            with tempfile.TemporaryDirectory() as folder:
                part.save_assets(folder)
                new.load_assets(folder)
