"""Where a size that is set free lies in a value."""

from collections.abc import Sequence
from typing import NamedTuple

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.axes import Place
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value


class Freed(NamedTuple):
    """A value at any size, and by axis the places where that size lies in it."""

    value: Value
    places: dict[int, Place]

    def size_at(self, place: Place) -> Dim:
        return self.value.shape[place.axis] // (place.outer * place.inner)


class FixedSizeError(RefusedError):
    """A size cannot be set free. The message is a clause that starts with the node at fault."""

    def __init__(self, value: Value, reason: str) -> None:
        super().__init__(f"{value.name or value.op!r} {reason}")


def resized(shape: Sequence[Dim], by_axis: dict[int, Dim]) -> tuple[Dim, ...]:
    return tuple(by_axis.get(axis, size) for axis, size in enumerate(shape))


def with_shape(value: Value, args: Sequence[Value], shape: Sequence[Dim]) -> Value:
    """For the ops that are told their shape."""
    new = Value(value.op, args, shape, value.dtype, value.params, value.data)
    new.name = value.name
    return new


def is_whole(place: Place) -> bool:
    """Whether the size has its axis to itself."""
    return place.outer == place.inner == 1


def spread(place: Place, size: Dim) -> Dim:
    """The size of the whole axis."""
    return sizes.product([place.outer, size, place.inner])
