"""The ways in which `check_padding` pads, and which axis of which input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import tree

from keras_seqlayers import internals
from keras_seqlayers.padding.custom import trial
from keras_seqlayers.padding.masks.formats import AXES
from keras_seqlayers.padding.plan.graphs import nodes_before
from keras_seqlayers.padding.plan.stock import (
    entry_padding_value,
    inner_padding_value,
    input_format,
)

# An odd count and an even one move a stride's windows differently.
_COUNTS = {"right": (1, 6), "left": (1, 4), "middle": (3,)}


@dataclass(frozen=True)
class Padding:
    side: str = "right"
    count: int = 0

    def __str__(self) -> str:
        place = "in the middle" if self.side == "middle" else f"on the {self.side}"
        return f"{self.count} padded step{'s' * (self.count != 1)} {place}"

    def start(self, length: int) -> int:
        return {"left": 0, "middle": (length + 1) // 2, "right": length}[self.side]

    def places(self, length: int) -> np.ndarray:
        """Where the real steps of a row of this length come to lie."""
        steps = np.arange(length)
        return steps + self.count * (steps >= self.start(length))

    def mask(self, length: int) -> np.ndarray:
        return np.isin(np.arange(length + self.count), self.places(length))


def paddings(sides: Sequence[str]) -> list[Padding]:
    sides = [sides] if isinstance(sides, str) else sides
    if not sides or not set(sides) <= set(_COUNTS):
        raise ValueError(f"`sides` must list some of {list(_COUNTS)}. Received: sides={sides!r}")
    return [Padding(side, count) for side in sides for count in _COUNTS[side]]


@dataclass
class Input:
    values: np.ndarray
    time_axis: int | None
    mask_value: float

    def padded(self, padding: Padding) -> np.ndarray:
        if self.time_axis is None:
            return self.values
        real = padding.mask(self.values.shape[self.time_axis])
        return trial.spread(self.values, real, self.time_axis, self.mask_value)


def sequences_of(model: Any, x: Any, mask_value: Any, time_axis: Any) -> list[Input]:
    """The flat inputs, each with the axis and the value that were stated or that `model` has."""
    arrays = tree.flatten(x)
    shapes, readers = _declared(model, x)
    if time_axis is None:
        has_open_axis = any(None in shape[1:] for shape in shapes)
        axes = [
            _time_axis(*each, has_open_axis, len(arrays) == 1)
            for each in zip(arrays, shapes, readers, strict=True)
        ]
    else:
        axes = _for_each("time_axis", time_axis, len(arrays))
    if all(axis is None for axis in axes):
        raise ValueError(
            "The shapes of the inputs do not show which axis is time. Pass `time_axis`. Received: "
            f"x with shapes {[np.shape(array) for array in arrays]}"
        )
    values = list(map(_padding_value, readers))
    if stated := getattr(model, "input_masking", None):
        values = [
            own if its is None else float(its)
            for own, its in zip(values, stated["mask_value"], strict=True)
        ]
    values = values if mask_value is None else _for_each("mask_value", mask_value, len(arrays))
    return list(map(Input, arrays, axes, values))


def masking_for(model: Any, mask_value: Any) -> dict[str, Any]:
    """The arguments of the `MaskZero` that finds padding of this value in a graph's inputs."""
    inputs = internals.graph_of(model).inputs
    names = internals.input_structure(internals.graph_of(model))
    _, readers = _declared(model, names)
    is_open = any(None in x.shape[1:] for x in inputs)
    axes = [
        _time_axis(x, x.shape, ops, is_open, len(inputs) == 1)
        for x, ops in zip(inputs, readers, strict=True)
    ]
    values = _for_each("mask_value", mask_value, len(inputs))
    if tree.is_nested(mask_value):  # which then says what is a sequence
        axes = [
            None if value is None else axis or 1 for value, axis in zip(values, axes, strict=True)
        ]
    if len(found := set(axes) - {None}) != 1 or 0 in found:
        raise ValueError(
            "`mask_value` needs inputs that all have time on the same axis, which is axis 1 or has "
            "the size None. Otherwise, pass `mask_value=None`, and wrap the result as in "
            "`MaskZero(copy, mask_value, time_axis=...)`. Received: inputs of shapes "
            f"{[x.shape for x in inputs]}"
        )
    values = [value if axis else None for value, axis in zip(values, axes, strict=True)]
    return {"mask_value": values, "time_axis": found.pop()}


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    flat = tree.flatten(value) if tree.is_nested(value) else [value] * count
    if len(flat) != count:
        raise ValueError(
            f"`{name}` must be one value, or one for each of the {count} inputs. "
            f"Received: {name}={value!r}"
        )
    return flat


def _declared(model: Any, x: Any) -> tuple[list[Any], list[list[Any]]]:
    """For each flat input: the shape that the model declares, and the layers that read it."""
    arrays = tree.flatten(x)
    if (graph := internals.graph_of(model)) is None:
        return list(map(np.shape, arrays)), [[model]] * len(arrays)
    order = internals.flat_inputs(graph, tree.pack_sequence_as(x, list(range(len(arrays)))))
    if len(order) != len(graph.inputs):
        raise ValueError(
            f"`x` must have an array for each of the model's {len(graph.inputs)} inputs. Each is a "
            "batch without padding, so pass a single sequence as `sequence[None]`. Received: x "
            f"with {len(order)} arrays"
        )
    inputs = dict(zip(order, graph.inputs, strict=True))
    nodes = nodes_before(graph.outputs, lambda _: False)
    readers = [
        [n.op for n in nodes if any(leaf is inputs.get(i) for leaf in tree.flatten(n.args))]
        for i in range(len(arrays))
    ]
    return [inputs[i].shape if i in inputs else () for i in range(len(arrays))], readers


def _time_axis(
    array: Any, shape: Any, readers: list[Any], has_open_axis: bool, is_alone: bool
) -> int | None:
    if array is None or len(shape) < 2 or (has_open_axis and None not in shape[1:]):
        return None
    for reader in readers:
        if getattr(reader, "time_axis", None):
            return reader.time_axis
        if len(shape) > 2 and (data_format := input_format(reader)):
            return AXES[data_format][1]
    if has_open_axis:
        return shape.index(None, 1)
    is_ids = "float" not in str(array.dtype) and shape[1] > 1
    return 1 if len(shape) > 2 or is_ids or is_alone else None


def _padding_value(readers: list[Any]) -> float:
    values = (find(op) for find in (entry_padding_value, inner_padding_value) for op in readers)
    return next((value for value in values if value is not None), 0)
