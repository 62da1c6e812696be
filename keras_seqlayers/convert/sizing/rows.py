"""Sets the number of rows free, if no op works across them."""

import numpy as np

from keras_seqlayers.convert.sizing.freed_axes import FixedSizeError, Freed, resized, spread
from keras_seqlayers.convert.sizing.sweep import Sweep
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.axes import Place
from keras_seqlayers.convert.symbolic.constants import constant, scalar
from keras_seqlayers.convert.symbolic.following import destination, origins
from keras_seqlayers.convert.symbolic.patterns import range_size, reduced_lengths
from keras_seqlayers.convert.symbolic.recurrence import lstm_result
from keras_seqlayers.convert.symbolic.values import Value, walk

_MIXES = "works across the rows"


def free_rows(
    inputs: list[Value], outputs: list[Value], axes: list[int]
) -> tuple[list[Freed], list[Freed]]:
    """The inputs and outputs for any number of rows, which lie along these axes of the inputs."""
    count: sizes.Dim = sizes.symbol(inputs[0]["name"], axes[0])
    seeds = {x: {axis: count} for x, axis in zip(inputs, axes, strict=True)}
    is_single = inputs[0].shape[axes[0]] == 1
    roots = [*inputs, *build.rewrite(outputs, lambda y: _own_length(y) or own_step(y))]
    freed = (_OneRow if is_single else _Rows)(seeds).run(roots)
    for old, new in zip(roots, freed, strict=True):
        if len(new.places) != 1:
            raise FixedSizeError(old, "does not have one part for each row")
    results = zip(outputs, freed[len(inputs) :], strict=True)
    return freed[: len(inputs)], [_apart(*pair) if is_single else pair[1] for pair in results]


class _Rows(Sweep):
    def along(self, value: Value, args: list[Freed], axes: list[tuple[int, int]]) -> Freed:
        raise FixedSizeError(value, _MIXES)


class _OneRow(_Rows):
    """A file for one row does not show where rows lie: any place gives it the same tensor.

    So the rows move to an axis that each op keeps apart, and each has the result that it has alone.
    """

    def step(self, value: Value, args: list[Freed]) -> Freed:
        holders = [index for index, arg in enumerate(args) if arg.places]
        if not holders or value.op in ("reshape", "state", "scan", "item", "squeeze"):
            return super().step(value, args)
        first = next(iter(args[holders[0]].places.values()))
        shape = value.shape or value.args[0].shape[:1]  # an LSTM has none
        end = destination(value, holders[0], first)
        present = end.axis if isinstance(end, Place) else None
        for target in sorted(range(len(shape)), key=lambda a: (a != present, shape[a] != 1)):
            if all(options := [origins(value, index, target) for index in holders]):
                place = first if first.axis in options[0] else Place(0, 1, shape[target])
                for index, axes in zip(holders, options, strict=True):
                    args[index] = _moved(
                        value.args[index], args[index], place._replace(axis=axes[0])
                    )
                return super().step(value, args)
        raise FixedSizeError(value, _MIXES)

    def carried(self, old: Value, state: Freed, update: Freed) -> tuple[Freed, Freed]:
        if state.places and update.places:
            update = _moved(old, update, *state.places.values())
        return super().carried(old, state, update)


def _moved(old: Value, x: Freed, place: Place) -> Freed:
    """`x`, which stands for the single row `old`, with its rows in another place."""
    (present,) = x.places.values()
    count = x.size_at(present)
    before, wanted = (p.outer * sizes.product(old.shape[: p.axis]) for p in (present, place))
    total, value = sizes.product(old.shape), x.value
    if before != wanted:
        if before != 1:
            value = build.swap(build.reshape(value, (before, count, total // before)))
        if wanted != 1:
            value = build.swap(build.reshape(value, (count, wanted, total // wanted)))
    shape = resized(old.shape, {place.axis: spread(place, count)})
    return Freed(build.reshape(value, shape), {place.axis: place})


def _apart(old: Value, y: Freed) -> Freed:
    """An output whose rows have an axis of their own, or else follow each other on the first."""
    (place,) = y.places.values()
    if old.shape[place.axis] == 1:
        return y
    axis = old.shape.index(1) if 1 in old.shape else 0
    return _moved(old, y, Place(axis, 1, old.shape[axis]))


def _own_length(value: Value) -> Value | None:
    """The longest row of one is that row."""
    if not (found := lstm_result(value)):
        return None
    lstm, index = found
    lengths = reduced_lengths(lstm.lengths)
    is_own = lengths and lengths.shape == lstm.x.shape[:1] == (1,)
    return lstm.but(lengths=lengths).result(index) if is_own else None


def own_step(value: Value) -> Value | None:
    """`x[row, step]`, if a graph writes it as `flat[row * steps + step]`."""
    if value.op != "take" or value["axis"] or value.args[0].op != "reshape":
        return None
    (flat, index), x = value.args, value.args[0].args[0]
    if x.rank < 2 or flat.shape != (x.shape[0] * x.shape[1], *x.shape[2:]) or index.rank != 1:
        return None
    terms = walk([index], lambda v: {"add": v.args, "subtract": v.args[:1]}.get(v.op, ()))
    for term in terms:
        if (first := _first_of_each_row(term, *x.shape[:2])) is not None:
            (step,) = build.rewrite([index], replace={term: constant(first, term.dtype)})
            return build.make("pick", x, build.broadcast_to(step, x.shape[:1]))
    return None


def _first_of_each_row(term: Value, rows: sizes.Dim, steps: sizes.Dim) -> int | None:
    """`first`, if `term` is `first + range(rows) * steps`."""
    if term.op == "constant" and term.shape == (rows,):
        return term.data[0] if np.all(np.diff(term.data) == steps) else None
    pairs = (term.args, term.args[::-1]) if term.op == "multiply" else ()
    return 0 if any((range_size(a), scalar(b)) == (rows, steps) for a, b in pairs) else None
