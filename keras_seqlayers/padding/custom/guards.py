"""Intercepts the calls that a subclassed layer makes of the layers that it holds.

Its `call` runs with a stand-in for `self`, whose attributes give stand-ins for those layers. No
layer is changed, so other threads see nothing of this.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import keras

from keras_seqlayers import internals

Intercept = Callable[[keras.Layer, tuple[Any, ...], dict[str, Any]], Any]


def intercepted(layer: Any, intercept: Intercept, **attributes: Any) -> Any:
    """A `variant` of `layer`, each of whose calls of a layer goes to `intercept` instead."""
    call = partial(type(layer).call, _InterceptedLayer(layer, intercept))
    return internals.variant(layer, call=call, **attributes)


class _InterceptedLayer:
    def __init__(self, layer: keras.Layer, intercept: Intercept) -> None:
        vars(self).update(_stands_for=layer, _intercept=intercept)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance` and `super()`
        return type(self._stands_for)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stands_for, name)
        is_own_method = isinstance(value, MethodType) and value.__self__ is self._stands_for
        if is_own_method and not value.__module__.startswith(("keras.", "torch.")):
            return MethodType(value.__func__, self)
        return self._wrapped(value)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stands_for, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._intercept(self._stands_for, args, kwargs)

    def _wrapped(self, value: Any) -> Any:
        if isinstance(value, keras.Layer):
            return _InterceptedLayer(value, self._intercept)
        if not _holds_layers(value):
            return value
        if isinstance(value, Mapping):
            return {key: self._wrapped(item) for key, item in value.items()}
        return [self._wrapped(item) for item in value]


def _holds_layers(value: Any) -> bool:
    items = value.values() if isinstance(value, Mapping) else value
    is_container = isinstance(value, Mapping | list | tuple)
    return isinstance(value, keras.Layer) or (is_container and any(map(_holds_layers, items)))
