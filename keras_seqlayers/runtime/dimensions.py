"""Sizes that are known only when a model is called.

A saved size is `{"size": expression}`. An expression is an integer, `["axis", tensor, k]` for the
size of a tensor's axis, or `[operator, left, right]`. It evaluates to whatever the backend has for
a size: an integer, a scalar tensor in a TensorFlow graph, or a symbol in a JAX or Torch export.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from keras import ops

from keras_seqlayers.types import Tensor


def _extreme(on_numbers: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *pair: (on_tensors if any(map(ops.is_tensor, pair)) else on_numbers)(*pair)


def _comparison(compare: Callable[..., Any]) -> Callable[..., Any]:
    def one_or_zero(left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            return int(compare(left, right))
        # A symbolic size is unequal to every number, so the question is left to run time.
        return ops.cast(compare(ops.convert_to_tensor(left - right, "int32"), 0), "int32")

    return one_or_zero


def _broadcast(left: Any, right: Any) -> Any:
    if ops.is_tensor(left):
        return ops.where(ops.equal(left, 1), right, left)
    return right if left == 1 else left


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "maximum": _extreme(max, ops.maximum),
    "minimum": _extreme(min, ops.minimum),
    "equal": _comparison(operator.eq),
    "less": _comparison(operator.lt),
    "broadcast": _broadcast,
}


def resolve(parameter: Any, tensors: Mapping[str, Tensor]) -> Any:
    """A step's parameter, with every saved size in it evaluated."""
    if isinstance(parameter, list):
        return [resolve(item, tensors) for item in parameter]
    return _evaluate(parameter["size"], tensors) if isinstance(parameter, dict) else parameter


def _evaluate(expression: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(expression, int):
        return expression
    kind, left, right = expression
    if kind == "axis":
        return ops.shape(tensors[left])[right]
    if kind not in OPERATORS:
        raise ValueError(f"A size must be made of {list(OPERATORS)}. Received: {kind!r}")
    return OPERATORS[kind](_evaluate(left, tensors), _evaluate(right, tensors))
