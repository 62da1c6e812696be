"""Rebuilds a graph's values at another size, following that size from the inputs.

The size is known by where it lies and never by its number, so equal sizes are not confused.
"""

from keras_seqlayers.convert.sizing.freed_axes import (
    FixedSizeError,
    Freed,
    resized,
    spread,
    with_shape,
)
from keras_seqlayers.convert.sizing.stretch import Stretcher, sources
from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.axes import Place, reshaped
from keras_seqlayers.convert.symbolic.recurrence import H, Loop, scan_parts
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import TRAITS
from keras_seqlayers.convert.symbolic.values import Value, give_name, walk


class Sweep:
    """What rows and steps have in common. A subclass says what ops may do along the axis."""

    are_steps = False

    def __init__(self, seeds: dict[Value, dict[int, Dim]]) -> None:
        """`seeds` has the new sizes of the inputs, by axis."""
        self.seeds, self.stretch = seeds, Stretcher(self.are_steps)
        self.done: dict[Value, Freed] = {}
        self.loop_lengths: dict[str, Dim] = {}  # of the loops that run along the axis
        self._results: dict[Value, list[Freed]] = {}

    def run(self, roots: list[Value]) -> list[Freed]:
        """Sweeps until nothing new is learnt, since a loop's end tells of its start."""
        order, learnt = walk(roots), -1
        while learnt != (learnt := self.learnt()):
            for value in order:
                freed = self.done[value] = self.step(value, [self.done[a] for a in value.args])
                give_name(freed.value, value.name)
        return [self.done[root] for root in roots]

    def learnt(self) -> int:
        return len(self.loop_lengths) + sum(map(len, self.stretch.states.values()))

    def along(self, value: Value, args: list[Freed], axes: list[tuple[int, int]]) -> Freed:
        """An op that works along these `(argument, axis)`. The other axes already agree."""
        raise NotImplementedError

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

    def target(self, value: Value, index: int, axis: int) -> int | None:
        """The result's axis for one of an argument's, or None if the op works along that."""
        target = axis if value.op == "squeeze" else TRAITS[value.op].axis(value, index, axis)
        return target if isinstance(target, int) else None

    def given(self, arg: Freed, place: Place, size: Dim, user: Value) -> Freed:
        """`arg` with this place, where `size` is that of the whole axis."""
        if place.axis not in arg.places:
            return Freed(self.stretch(arg.value, place, size), arg.places | {place.axis: place})
        if arg.places[place.axis] != place:
            raise FixedSizeError(user, "joins tensors that hold it in different orders")
        return arg

    def _op(self, value: Value, args: list[Freed]) -> Freed:
        places: dict[int, Place] = {}
        by_axis: dict[int, Dim] = {}
        along = []
        for index, arg in enumerate(args):
            for axis, place in arg.places.items():
                if (target := self.target(value, index, axis)) is None:
                    along.append((index, axis))
                else:
                    places.setdefault(target, place._replace(axis=target))
                    by_axis.setdefault(target, arg.value.shape[axis])
        args = list(args)
        for target, place in places.items():
            for index in range(len(args)):
                for axis in sources(value, index, target):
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
            moved = reshaped(value.args[0].shape, value.shape, place)
            if not isinstance(moved, Place) or moved.axis in places:
                raise FixedSizeError(value, "reshapes it in a way that fits no other size")
            places[moved.axis], by_axis[moved.axis] = moved, spread(moved, x.size_at(place))
        return Freed(build.reshape(x.value, resized(value.shape, by_axis)), places)

    def _item(self, value: Value, parent: Freed) -> Freed:
        if value.args[0].op == "scan":
            return self._results[value.args[0]][value["index"]]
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
        results = [Freed(y, state.places) for y, state in zip(finals, states, strict=True)]
        for stack, output in zip(stacks, outputs, strict=True):
            places = {a + 1: place._replace(axis=a + 1) for a, place in output.places.items()}
            results.append(
                Freed(stack, places | ({0: Place(0)} if scope in self.loop_lengths else {}))
            )
        self._results[value] = results
        return Freed(results[0].value.args[0], {})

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
