"""Rebuilds a graph's values at another size, following that size from the inputs.

The size is known by where it lies and never by its number, so equal sizes are not confused.
"""

from abc import abstractmethod

from keras_seqlayers.convert.sizing.freed_axes import (
    FixedSizeError,
    Freed,
    resized,
    spread,
    with_shape,
)
from keras_seqlayers.convert.sizing.stretch import Stretcher
from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.axes import Place
from keras_seqlayers.convert.symbolic.following import Follower, destination, origins
from keras_seqlayers.convert.symbolic.recurrence import H, Loop, scan_parts
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import TRAITS
from keras_seqlayers.convert.symbolic.values import Value, give_name, walk


class Sweep(Follower):
    """What rows and steps have in common. A subclass says what ops may do along the axis."""

    are_steps = False

    def __init__(self, seeds: dict[Value, dict[int, Dim]]) -> None:
        """`seeds` has the new sizes of the inputs, by axis."""
        self.seeds, self.stretch = seeds, Stretcher(self.are_steps)
        self.done: dict[Value, Freed] = {}
        self.loop_lengths: dict[str, Dim] = {}  # of the loops that run along the axis
        # For each loop its new results, and the places in what they hold of a step.
        self._results: dict[Value, list[tuple[Value, dict[int, Place]]]] = {}

    def run(self, roots: list[Value]) -> list[Freed]:
        self.follow(walk(roots))
        return [self.done[root] for root in roots]

    def visit(self, value: Value) -> None:
        self.done[value] = self.step(value, [self.done[arg] for arg in value.args])
        give_name(self.done[value].value, value.name)

    def learnt(self) -> int:
        return len(self.loop_lengths) + sum(map(len, self.stretch.states.values()))

    @abstractmethod
    def along(self, value: Value, args: list[Freed], axes: list[tuple[int, int]]) -> Freed:
        """An op that works along these `(argument, axis)`. The other axes already agree."""

    def step(self, value: Value, args: list[Freed]) -> Freed:
        if value in self.seeds:
            new = with_shape(value, (), resized(value.shape, self.seeds[value]))
            return Freed(new, {axis: Place(axis) for axis in self.seeds[value]})
        if value.op == "state":
            return self._state(value, *args)
        if value.op == "scan":
            return self._scan(value, args)
        if value.op == "item":
            return self._item(value, *args)
        if value.op == "element" and value["scope"] in self.loop_lengths:
            args = [self.given(args[0], Place(0), self.loop_lengths[value["scope"]], value)]
        if not any(arg.places for arg in args):
            return Freed(build.rebuild(value, [arg.value for arg in args]), {})
        if value.op == "reshape":
            return self._reshape(value, *args)
        return self._op(value, args)

    def given(self, arg: Freed, place: Place, size: Dim, user: Value) -> Freed:
        """`arg` with this place, where `size` is that of the whole axis."""
        if place.axis not in arg.places:
            return Freed(self.stretch(arg.value, place, size), arg.places | {place.axis: place})
        if arg.places[place.axis] != place:
            raise FixedSizeError(
                user, "joins tensors in which that axis is merged with others in different orders"
            )
        return arg

    def _op(self, value: Value, args: list[Freed]) -> Freed:
        places: dict[int, Place] = {}
        by_axis: dict[int, Dim] = {}
        along = []
        for index, arg in enumerate(args):
            for axis, place in arg.places.items():
                # A `squeeze` checks at run time that it drops no axis.
                end = place if value.op == "squeeze" else destination(value, index, place)
                if isinstance(end, Place):
                    places.setdefault(end.axis, end)
                    by_axis.setdefault(end.axis, arg.value.shape[axis])
                else:
                    along.append((index, axis))
        args = list(args)
        for target, place in places.items():
            for index in range(len(args)):
                for axis in origins(value, index, target):
                    own = place._replace(axis=axis)
                    args[index] = self.given(args[index], own, by_axis[target], value)
        if along:
            result = self.along(value, args, along)
            if value.rank and not TRAITS[value.op].shape:
                shape = resized(value.shape, by_axis)
                return Freed(with_shape(value, result.value.args, shape), places)
            return Freed(result.value, places | result.places)
        return Freed(_rebuilt(value, [arg.value for arg in args], by_axis), places)

    def _reshape(self, value: Value, x: Freed) -> Freed:
        places, by_axis = {}, {}
        for place in x.places.values():
            moved = destination(value, 0, place)
            if not isinstance(moved, Place) or moved.axis in places:
                raise FixedSizeError(value, "reshapes that axis in a way that fits no other size")
            places[moved.axis], by_axis[moved.axis] = moved, spread(moved, x.size_at(place))
        return Freed(build.reshape(x.value, resized(value.shape, by_axis)), places)

    def _item(self, value: Value, parent: Freed) -> Freed:
        if (scan := value.args[0]).op == "scan":
            result, places = self._results[scan][value["index"]]
            ends = [destination(value, 0, place) for place in places.values()]
            if value["index"] >= scan["states"] and scan["binds"][0] in self.loop_lengths:
                ends.append(Place(0))
            return Freed(result, {end.axis: end for end in ends if isinstance(end, Place)})
        places = {a: p for a, p in parent.places.items() if not a or value["index"] <= H}
        by_axis = {axis: parent.value.args[0].shape[axis] for axis in places}
        return Freed(with_shape(value, [parent.value], resized(value.shape, by_axis)), places)

    def _state(self, value: Value, initial: Freed) -> Freed:
        for place, size in self.stretch.states.get((value["scope"], value["index"]), {}).items():
            initial = self.given(initial, place, size, value)
        return Freed(with_shape(value, [initial.value], initial.value.shape), initial.places)

    def _scan(self, value: Value, args: list[Freed]) -> Freed:
        (scope,), count = value["binds"], value["states"]
        states, updates, outputs = args[:count], args[count : 2 * count], args[2 * count :]
        for index, old in enumerate(scan_parts(value)[0]):
            states[index], updates[index] = self.carried(old, states[index], updates[index])
        length = self.loop_lengths.get(scope, value["length"])
        finals, stacks = Loop(scope, value.name).scan(
            length,
            {state.value: new.value for state, new in zip(states, updates, strict=True)},
            [output.value for output in outputs],
        )
        pairs = zip([*finals, *stacks], [*states, *outputs], strict=True)
        self._results[value] = [(result, source.places) for result, source in pairs]
        return Freed([*finals, *stacks][0].args[0], {})

    def carried(self, old: Value, state: Freed, update: Freed) -> tuple[Freed, Freed]:
        """A loop's state and its next value, with the same places."""
        for axis, place in update.places.items():
            state = self.given(state, place, update.value.shape[axis], old)
        for axis, place in state.places.items():
            update = self.given(update, place, state.value.shape[axis], old)
        return state, update


def _rebuilt(value: Value, args: list[Value], by_axis: dict[int, Dim]) -> Value:
    if value.op == "broadcast_to":
        return build.broadcast_to(args[0], resized(value.shape, by_axis))
    if TRAITS[value.op].shape:
        return build.rebuild(value, args)
    return with_shape(value, args, resized(value.shape, by_axis))
