"""Which stored arrays train, and the form in which layers hold them."""

import numpy as np

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.constants import REARRANGE, sizes_in, uniform, weight
from keras_seqlayers.convert.symbolic.recurrence import LSTM
from keras_seqlayers.convert.symbolic.values import Value, users_of, walk

_LINEAR = ("matmul", "conv", "depthwise_conv", "einsum")
_CELLS = ("lstm", "lstm_cell")


def settle_trainable(outputs: list[Value]) -> list[Value]:
    """Where the file does not say whether an array trains, it does if it is used as a weight.

    Before: matmul(x, a) * b, with nothing said of a and b
    After:  matmul(x, a) * b, where a trains and b does not
    """
    outputs = build.rewrite(outputs, _own_filled_weights)
    roots = [arg for value in walk(outputs) for arg in _weight_arguments(value)]
    trained = set(walk(roots, lambda v: v.args if v.op in (*REARRANGE, "cast", "take") else ()))

    def decide(value: Value) -> Value | None:
        if value.op != "weight" or value["trainable"] is not None:
            return None
        return value.altered(trainable=value in trained and not _only_selects(value.data))

    return build.rewrite(outputs, decide)


def _only_selects(array: np.ndarray) -> bool:
    """Whether this is a matrix of zeros and ones, such as a filter that cuts windows."""
    ones = np.count_nonzero(array == 1)
    return array.ndim > 1 and bool(0 < ones == np.count_nonzero(array) < array.size)


def _own_filled_weights(value: Value) -> Value | None:
    """An LSTM with a weight of its own for each vector that the graph merely fills."""
    if value.op not in _CELLS:
        return None
    kernel, *vectors = LSTM.of(value).weights
    parts = walk([kernel], lambda part: part.args if part.op in REARRANGE else ())
    is_frozen = {part["trainable"] for part in parts if part.op == "weight"} == {False}
    for index, vector in enumerate(vectors):
        is_variable = vector.op == "weight" and vector["trainable"] is not None
        if not is_variable and (number := uniform(vector)) is not None:
            array = np.full(np.array(vector.shape, int), number, vector.dtype)
            name = f"{kernel.name}/filled_{index}"
            vectors[index] = weight(name, array, False if is_frozen else None).altered(
                is_filled=True
            )
    return value.altered([*value.args[: -len(vectors)], *vectors])


def _weight_arguments(value: Value) -> tuple[Value, ...]:
    if value.op in _LINEAR:
        return value.args
    if value.op in _CELLS:
        return LSTM.of(value).weights
    if value.op == "batch_norm":
        return value.args[1:3]
    if value.op == "take" and value.args[0].rank > 1 and value.args[1].op != "constant":
        return value.args[:1]
    if value.op == "add" and any(_is_linear(arg) for arg in value.args):
        return tuple(arg for arg in value.args if arg.rank == 1)
    return ()


def _is_linear(value: Value) -> bool:
    while value.op in ("reshape", "transpose"):
        value = value.args[0]
    return value.op in _LINEAR


def absorb_rearrangements(outputs: list[Value]) -> list[Value]:
    """Stores a weight as it is used, if all that uses it is a reshape, a transpose or the like.

    Before: matmul(x, transpose(w))
    After:  matmul(x, v), where v holds w transposed
    """
    users = users_of(outputs)
    stored: dict[Value, Value] = {}
    for value in walk(outputs):
        sole_use = value.args and all(arg in stored and len(users[arg]) == 1 for arg in value.args)
        if value.op == "weight":
            stored[value] = value
        elif sole_use and (new := _rearranged(value, [stored[arg] for arg in value.args])):
            stored[value] = new
    return build.rewrite(outputs, replace={old: new for old, new in stored.items() if old != new})


def _rearranged(value: Value, parts: list[Value]) -> Value | None:
    arrays, trainable = [part.data for part in parts], {part["trainable"] for part in parts}
    if len(trainable) > 1 or sizes_in(value.params.values()):
        return None
    if value.op in REARRANGE:
        array = REARRANGE[value.op](*arrays, **value.params)
    elif value.op == "cast" and value.is_float:
        array = arrays[0].astype(value.dtype)
    else:
        return None
    result = weight(value.key, array, trainable.pop())
    result.name = parts[0].name
    return result
