"""Where an axis of an argument goes in each kernel's result.

Each function takes the result, the argument's index and the axis.
"""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value


class AxisOutcome(Enum):
    """What becomes of the slices along an axis, if they do not simply go on side by side."""

    MIXED = "they keep their axis, but affect each other"
    POOLED = "they are combined into something that belongs to none of them"
    LOST = "they can no longer be told apart"


class Place(NamedTuple):
    """Rows or steps lie along `axis`, whose size is `outer * their number * inner`."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1


def reshaped(old: Sequence[Dim], new: Sequence[Dim], place: Place) -> Place | AxisOutcome:
    """Where a reshape between these shapes takes a place."""
    before = place.outer * sizes.product(old[: place.axis])
    after = place.inner * sizes.product(old[place.axis + 1 :])
    options = []
    for axis in range(len(new)):
        outer = sizes.quotient(before, sizes.product(new[:axis]))
        inner = sizes.quotient(after, sizes.product(new[axis + 1 :]))
        if outer is not None and inner is not None:
            options.append(Place(axis, outer, inner))
    # Several fit only a batch of one row, which is best placed on an axis of its own.
    return min(options, key=lambda option: option[1:] != (1, 1), default=AxisOutcome.LOST)


def named(value: Value) -> tuple[int, ...]:
    """The axes in a value's `axis` parameter."""
    return value["axis"] if isinstance(value["axis"], tuple) else (value["axis"],)


def aligned(value: Value, index: int, axis: int) -> int:
    """As in broadcasting."""
    return axis + value.rank - value.args[index].rank


def same(value: Value, index: int, axis: int) -> int:
    return axis


def lost(value: Value, index: int, axis: int) -> AxisOutcome:
    return AxisOutcome.LOST


def mixed(value: Value, index: int, axis: int) -> AxisOutcome:
    return AxisOutcome.MIXED


def unless_named(outcome: AxisOutcome, value: Value, index: int, axis: int) -> int | AxisOutcome:
    return outcome if axis in named(value) else axis


def unless_resized(value: Value, index: int, axis: int) -> int | AxisOutcome:
    return axis if value.shape[axis] == value.args[index].shape[axis] else AxisOutcome.LOST


def batch_only(data_arguments: int, value: Value, index: int, axis: int) -> int | AxisOutcome:
    return 0 if axis == 0 and index < data_arguments else AxisOutcome.LOST


def transpose(value: Value, index: int, axis: int) -> int:
    return value["axes"].index(axis)


def element(value: Value, index: int, axis: int) -> int | AxisOutcome:
    return axis - 1 if axis else AxisOutcome.LOST


def matmul(value: Value, index: int, axis: int) -> int | AxisOutcome:
    is_summed = axis == value.args[index].rank - 1 - index
    return AxisOutcome.POOLED if is_summed else aligned(value, index, axis)


def einsum(value: Value, index: int, axis: int) -> int | AxisOutcome:
    terms, result = value["equation"].split("->")
    letter = terms.split(",")[index][axis]
    return result.index(letter) if letter in result else AxisOutcome.POOLED


def take(value: Value, index: int, axis: int) -> int | AxisOutcome:
    if index == 1:
        return value["axis"] + axis
    if axis == value["axis"]:
        return AxisOutcome.POOLED
    return axis if axis < value["axis"] else aligned(value, index, axis)


def pick(value: Value, index: int, axis: int) -> int | AxisOutcome:
    if index == 1 or axis == 0:
        return axis
    return AxisOutcome.LOST if axis == 1 else aligned(value, index, axis)


def layer(value: Value, index: int, axis: int) -> int | AxisOutcome:
    """Through a native Keras layer."""
    if value.data.kind in ("Dense", "BatchNormalization"):
        return AxisOutcome.POOLED if axis == value.args[index].rank - 1 else axis
    return axis if not axis or value.data.kind in ("Dropout", "Embedding") else AxisOutcome.LOST
