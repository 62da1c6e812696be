"""Follows axes through values: the batch, a size that is set free, and the steps of a mask."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.axes import AxisOutcome, Place, reshaped
from keras_seqlayers.convert.symbolic.patterns import restates_size
from keras_seqlayers.convert.symbolic.recurrence import scan_parts, scan_source
from keras_seqlayers.convert.symbolic.sizes import Atom, Dim
from keras_seqlayers.convert.symbolic.traits import TRAITS
from keras_seqlayers.convert.symbolic.values import Value

EqualSymbols = Mapping[Atom, Dim]  # the one name of the symbols that stand for the same size


def destination(
    value: Value, index: int, place: Place, same: EqualSymbols | None = None
) -> Place | AxisOutcome:
    """Where a place in an argument lies in the result.

    The argument of a loop's result is the state or the output of a step that it holds.
    """
    if restates_size(value):
        return place
    if value.op == "reshape":
        shapes = (value.args[0].shape, value.shape)
        old, new = ([sizes.substitute(size, same or {}) for size in shape] for shape in shapes)
        return reshaped(old, new, place)
    if (source := scan_source(value)) is not None:  # outputs are stacked, and states are not
        return place._replace(axis=place.axis + value.rank - source.rank)
    axis = TRAITS[value.op].axis(value, index, place.axis)
    return axis if isinstance(axis, AxisOutcome) else place._replace(axis=axis)


def origins(value: Value, index: int, axis: int) -> list[int]:
    """The axes of an argument that become an axis of the result, other than by broadcasting."""
    arg = value.args[index]
    size = value.shape[axis] if value.rank else value.args[0].shape[axis]  # an LSTM has no shape
    return [
        own
        for own in range(arg.rank)
        if TRAITS[value.op].axis(value, index, own) == axis and arg.shape[own] == size
    ]


class Follower(ABC):
    """Visits values until it learns nothing new, since a loop's end tells of its start."""

    def follow(self, order: Sequence[Value]) -> None:
        learnt = -1
        while learnt != (learnt := self.learnt()):
            for value in order:
                self.visit(value)

    @abstractmethod
    def visit(self, value: Value) -> None:
        """Works out a value's places from those of its arguments."""

    @abstractmethod
    def learnt(self) -> int:
        """A number that grows with each finding that concerns values which were visited before."""


class Track(Follower):
    """Where one axis goes, from the `starts` through the values in `order`.

    Attributes:
        places: Its place in each value, or `LOST`. A value that does not depend on it has none.
        coupled: The values in which the slices along it affect each other.
    """

    def __init__(
        self, order: Sequence[Value], starts: Mapping[Value, int], same: EqualSymbols
    ) -> None:
        self.places: dict[Value, Place | AxisOutcome] = {x: Place(a) for x, a in starts.items()}
        self.coupled: set[Value] = set()
        self._same, self._changed_states = same, 0
        self.follow(order)

    def learnt(self) -> int:
        return self._changed_states

    def visit(self, value: Value) -> None:
        if value.op == "scan":
            for state, update in zip(*scan_parts(value)[:2], strict=True):
                self._changed_states += self._join(state, self.places.get(update))
            return
        source = scan_source(value)
        for index, arg in enumerate(value.args if source is None else [source]):
            place = self.places.get(arg)
            if isinstance(place, Place):
                end = destination(value, index, place, self._same)
                if end in (AxisOutcome.MIXED, AxisOutcome.POOLED):
                    self.coupled.add(value)
                    place = place if end is AxisOutcome.MIXED else None
                else:
                    place = end
            self._join(value, place)

    def _join(self, value: Value, place: Place | AxisOutcome | None) -> bool:
        """Whether that changes the value's place. One that gets two places has lost the axis."""
        before = self.places.get(value)
        if place is not None and place != before:
            self.places[value] = place if before is None else AxisOutcome.LOST
        return self.places.get(value) != before

    def meets(self, other: "Track") -> bool:
        """Whether some value has both axes in one place."""
        return any(
            isinstance(place, Place) and other.places.get(value) == place
            for value, place in self.places.items()
        )
