"""Runs a wrapped layer so that padding reaches none of the layers inside it.

A wrapper cannot pass arguments to a layer deep inside a model, least of all a subclassed one. So
while the wrapped layer runs, the calls of the layers that need it go through their rule in
`padding_rules`. The layers are as they were afterwards, and other threads see no change.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from keras import backend, layers, ops, regularizers, tree
from keras.layers import Layer

from keras_seqlayers.layers.inner_call import Call, Padding, spread
from keras_seqlayers.layers.inner_layer import all_layers, entry_mask, is_custom
from keras_seqlayers.layers.masks import combine, fill_masked, fits, mask_of, masks_for, reduce_mask
from keras_seqlayers.layers.padding_rules import rule_for
from keras_seqlayers.layers.saved_format import VersionedLayer
from keras_seqlayers.layers.symbolic_masks import AttachesMasks
from keras_seqlayers.layers.time_axis import AXES, Tensor, length_mask, mask_format

_current = threading.local()
_lock = threading.Lock()
_hooks: dict[int, "_Hook"] = {}


def run_layer(layer: Layer, inputs: Any, kwargs: dict[str, Any], padding: Padding) -> Any:
    """Call `layer`, keeping padding from the layers inside it."""
    masked = padding.latest_mask is not None or padding.real_rows is not None
    guarded = layers_to_guard(layer, masked)
    if not guarded:
        return layer(inputs, **kwargs)
    if not _is_one_sequence(inputs, kwargs):
        padding = replace(padding, one_sequence=False, latest_mask=None)
    with padding_scope(guarded, padding):
        return layer(inputs, **kwargs)


def count_sequences(inputs: Tensor, mask: Tensor | None, data_format: str) -> Any:
    """How many sequences have a real step."""
    if mask is None:
        return ops.shape(inputs)[AXES[data_format][0]]
    time_axis = AXES[mask_format(data_format)][1]
    return ops.sum(ops.cast(ops.any(reduce_mask(mask), axis=time_axis), "int32"))


def layers_to_guard(root: Layer, masked: bool) -> list[Layer]:
    """The layers that padding could reach. Often none, and then `root` just runs."""
    found = [layer for layer in all_layers(root) if not isinstance(layer, layers.InputLayer)]
    if all(isinstance(layer, VersionedLayer) and not is_custom(layer) for layer in found):
        masked = False  # this package's layers need no rules between them
    else:
        masked = masked or any(map(_may_make_mask, found))
    with _lock:  # a hook changes what is read here
        return [
            layer
            for layer in found
            if always_guarded(layer)
            or (masked and rule_for(layer, layer.supports_masking) is not None)
        ]


def is_plain(root: Layer) -> bool:
    """Whether `root`, given no mask, needs no scope and returns no mask."""
    return not any(always_guarded(layer) or _may_make_mask(layer) for layer in all_layers(root))


def always_guarded(layer: Layer) -> bool:
    return layer.activity_regularizer is not None or id(layer) in _hooks


def _may_make_mask(layer: Layer) -> bool:
    makers = (layers.Embedding, layers.Masking, layers.Lambda, AttachesMasks)
    return isinstance(layer, makers) or is_custom(layer)


def _is_one_sequence(inputs: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `inputs` is the only sequence among a call's arguments."""
    others = [value for value in tree.flatten(kwargs) if len(getattr(value, "shape", ())) > 2]
    return not tree.is_nested(inputs) and not others


@contextmanager
def padding_scope(guarded: list[Layer], padding: Padding) -> Iterator[None]:
    """Route the calls of the `guarded` layers through their rules, in this thread."""
    outer = getattr(_current, "padding", None)
    with hooked(guarded):
        try:
            _current.padding = padding if outer is None else _nest(padding, outer)
            yield
        finally:
            _current.padding = outer


@contextmanager
def hooked(guarded: list[Layer]) -> Iterator[None]:
    """Take over the `guarded` layers' calls. Outside a scope, only activity losses change."""
    with _lock:
        for layer in guarded:
            if id(layer) not in _hooks:
                _hooks[id(layer)] = _Hook(layer)
            _hooks[id(layer)].users += 1
    try:
        yield
    finally:
        with _lock:
            for layer in guarded:
                _hooks[id(layer)].users -= 1
                if not _hooks[id(layer)].users:
                    _hooks.pop(id(layer)).remove()


def _nest(inner: Padding, outer: Padding) -> Padding:
    rows = outer.real_rows
    if rows is not None and inner.real_rows is not None:
        rows = combine(inner.real_rows, spread(rows, inner.real_rows))
    rows = inner.real_rows if rows is None else rows
    return replace(inner, real_rows=rows, batch_size=outer.batch_size)


def _own_padding(call: Call) -> Padding:
    """What a wrapper around one of this package's layers would know."""
    mask = combine(call.mask, entry_mask(call.layer, call.inputs))
    first, lengths = tree.flatten(call.inputs)[0], call.kwargs.get("sequence_length")
    if lengths is not None and "sequence_length" in call.layer.call_signature_parameters:
        mask = combine(mask, length_mask(lengths, first, call.data_format))
    return Padding(call.data_format, count_sequences(first, mask, call.data_format))


@dataclass
class _Hook:
    """Takes over a layer's call, mask and activity loss until it is removed."""

    layer: Layer
    users: int = 0

    def __post_init__(self) -> None:
        layer = self.layer
        self.supports_masking = layer.supports_masking
        self.regularizer = layer.activity_regularizer
        self.layer_compute_mask = layer.compute_mask
        self.overrides: dict[str, Any] = {
            "call": partial(self.call, layer.call),
            "quantized_call": partial(self.call, layer.quantized_call),
            "compute_mask": self.compute_mask,
        }
        if self.regularizer is not None:
            get_config = partial(self.get_config, layer.get_config)
            self.overrides |= {"activity_regularizer": None, "get_config": get_config}
        self.shadowed = {key: vars(layer)[key] for key in self.overrides if key in vars(layer)}
        vars(layer).update(self.overrides)
        layer.supports_masking = True

    def remove(self) -> None:
        self.layer.supports_masking = self.supports_masking
        for key in self.overrides.keys() - self.shadowed.keys():
            del vars(self.layer)[key]
        vars(self.layer).update(self.shadowed)

    def get_config(self, method: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        # Another thread may be saving the model.
        return {**method(), "activity_regularizer": regularizers.serialize(self.regularizer)}

    def own_mask(self, inputs: Any, mask: Any) -> Any:
        return self.layer_compute_mask(inputs, mask) if self.supports_masking else None

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        # In a scope, the rule has attached all the masks that there should be.
        return None if getattr(_current, "padding", None) else self.own_mask(inputs, mask)

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        padding = getattr(_current, "padding", None)
        if padding is None:
            outputs = method(*args, **kwargs)
        else:
            call = Call(self.layer, method, args, kwargs, padding, self.own_mask)
            rule = rule_for(self.layer, self.supports_masking) or Call.as_usual
            outputs = rule(call)
            call.remember_mask(outputs)
        if self.regularizer is not None:
            if padding is None and isinstance(self.layer, VersionedLayer):
                padding = _own_padding(
                    Call(self.layer, method, args, kwargs, Padding(), self.own_mask)
                )
            for output in filter(ops.is_tensor, tree.flatten(outputs)):
                self.layer.add_loss(self.activity_loss(output, padding))
        return outputs

    def activity_loss(self, output: Tensor, padding: Padding | None) -> Tensor:
        """Keras's loss, but over real steps only and for each sequence, not each folded row."""
        # A sum in half precision overflows, and TensorFlow cannot add it to the main loss.
        wide = backend.result_type(output.dtype, "float32")
        if not len(output.shape):
            return self.regularizer(ops.cast(output, wide))
        batch_size = ops.shape(output)[0]
        if padding is not None:
            batch_size = padding.batch_size
            (mask,) = masks_for(output, mask_of(output))
            if mask is not None and fits(mask, output, padding.data_format):
                output = fill_masked(output, mask, padding.data_format)
            if padding.real_rows is not None:
                output = fill_masked(output, spread(padding.real_rows, output))
        loss = self.regularizer(ops.cast(output, wide))
        return ops.divide_no_nan(loss, ops.cast(batch_size, loss.dtype))
