"""Finds the batch axis of a graph, and whether its data may be cut into batches."""

from collections.abc import Iterable, Set
from dataclasses import dataclass

from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.axes import AxisOutcome, Place, named
from keras_seqlayers.convert.symbolic.constants import sizes_in
from keras_seqlayers.convert.symbolic.equalities import equal_symbols
from keras_seqlayers.convert.symbolic.following import EqualSymbols, Track
from keras_seqlayers.convert.symbolic.sizes import Atom, Dim
from keras_seqlayers.convert.symbolic.traits import is_along_axis
from keras_seqlayers.convert.symbolic.values import Value, walk


@dataclass(frozen=True)
class BatchAxes:
    """The batch axis of each input and output, or None where it has none."""

    inputs: list[int | None]
    outputs: list[int | None]
    independent: bool


def find_rows(inputs: list[Value], outputs: list[Value]) -> BatchAxes:
    order = walk([*inputs, *outputs])
    axes = _input_axes(inputs, order)
    batch = _BatchAxis(order, axes)
    independent = not (
        batch.is_fixed
        or batch.track.coupled
        or any(map(batch.is_lost, outputs))
        or any(map(batch.counts_rows, order))
    )
    return BatchAxes(list(map(axes.get, inputs)), list(map(batch.axis_in, outputs)), independent)


def changed_by_cuts(inputs: list[Value], outputs: list[Value]) -> set[Value]:
    """What a cut of the inputs along axis 0 may change or misplace, once layers are folded."""
    order = walk([*inputs, *outputs])
    batch = _BatchAxis(order, {x: 0 for x in inputs if x.rank})
    if batch.is_fixed:
        return set(order)
    found = [value for value in order if batch.is_lost(value) or batch.counts_rows(value)]
    found += [*batch.track.coupled, *(y for y in outputs if batch.axis_in(y) != 0)]

    def causes(value: Value) -> list[Value]:
        """A native layer goes wrong only where ops before it have moved the rows."""
        is_native = value.op == "layer" or (value.op == "item" and value.args[0].op == "layer")
        return [x for x in value.args if is_native and batch.axis_in(x) != 0]

    return set(walk(found, causes))


class _AxisSize:
    """An axis's size, which is known by its symbols."""

    def __init__(self, order: list[Value], names: Iterable[Dim], same: EqualSymbols) -> None:
        self.order, self.same = order, same
        self.symbols: Set[Atom] = {leaf for n in names for leaf in sizes.leaves(self.canonical(n))}

    def canonical(self, dim: Dim) -> Dim:
        return sizes.substitute(dim, self.same)

    def among(self, dims: Iterable[Dim]) -> list[int]:
        """The positions of the `dims` that depend on it."""
        return [i for i, dim in enumerate(dims) if sizes.leaves(self.canonical(dim)) & self.symbols]

    @property
    def counts_rows_of_a_loop(self) -> bool:
        rows = [v.args[0].shape[0] for v in self.order if v.op == "lstm"]
        rows += [v["length"] for v in self.order if v.op == "scan" and not v["states"]]
        return bool(self.among(rows))

    @property
    def counts_steps_of_a_loop(self) -> bool:
        steps = [v.args[0].shape[1] for v in self.order if v.op == "lstm"]
        steps += [v["length"] for v in self.order if v.op == "scan" and v["states"]]
        return bool(self.among(steps))


class _BatchAxis:
    """The rows that lie along these axes of the inputs."""

    def __init__(self, order: list[Value], axes: dict[Value, int]) -> None:
        counts = [x.shape[axis] for x, axis in axes.items()]
        # A fixed batch size may be baked into constants, where nothing marks it.
        self.is_fixed = any(isinstance(count, int) and count != 1 for count in counts)
        self.size = size = _AxisSize(order, counts, equal_symbols(order, counts))
        # A pattern that is copied for each row is followed too: a reshape may deal it out unevenly.
        copies = {
            value: axis
            for value in order
            if value.op == "broadcast_to" and sizes.product(value.args[0].shape) != 1
            for axis, dim in enumerate(value.shape)
            if sizes.as_atom(size.canonical(dim)) in size.symbols
        }
        self.track = Track(order, axes | copies, size.same)

    def is_lost(self, value: Value) -> bool:
        return self.track.places.get(value) is AxisOutcome.LOST

    def counts_rows(self, value: Value) -> bool:
        """Whether `value` depends on how many rows there are, other than by having that many."""
        among = self.size.among
        if value.op == "constant":
            return value.data.dtype == object and bool(among(value.data.flat))
        if value.op not in ("reshape", "broadcast_to") and among(sizes_in(value.params.values())):
            return True
        axes, place = among(value.shape), self.track.places.get(value)
        if isinstance(place, Place):
            return bool(set(axes) - {place.axis})
        sums_them = value.dtype and not axes and any(among(arg.shape) for arg in value.args)
        return (
            bool(sums_them)
            or len(axes) > 1
            or (is_along_axis(value) and bool(set(axes) & set(named(value))))
        )

    def axis_in(self, value: Value) -> int | None:
        place = self.track.places.get(value)
        if isinstance(place, Place):
            return place.axis if place.outer == 1 else None
        # Where the rows cannot be followed, an axis of just their number still holds them.
        whole = [
            axis
            for axis in self.size.among(value.shape)
            if sizes.is_symbol(self.size.canonical(value.shape[axis]))
        ]
        sure = place is None or (len(whole) == 1 and not self.size.counts_steps_of_a_loop)
        return whole[0] if whole and sure else None


def _input_axes(inputs: list[Value], order: list[Value]) -> dict[Value, int]:
    """The axis that is most like a batch to the loops, else one that meets such an axis, else 0."""
    same = equal_symbols(order, [])
    tracks = {
        x: [Track(order, {x: axis}, same) for axis in range(x.rank)] for x in inputs if x.rank > 1
    }
    axes = {x: 0 for x in inputs if x.rank}
    settled = []
    for x, options in tracks.items():
        pairs = zip(options, x.shape, strict=True)
        scores = [_likeness(track, _AxisSize(order, [dim], same)) for track, dim in pairs]
        if max(scores):
            axes[x] = scores.index(max(scores))
            settled.append(options[axes[x]])
    for x, options in tracks.items():
        if not any(track in settled for track in options):
            axes[x] = next(
                (a for a, track in enumerate(options) if any(map(track.meets, settled))), 0
            )
    return axes


def _likeness(track: Track, size: _AxisSize) -> int:
    """2 if loops only run an axis's rows side by side, 1 if some also run along it, else 0."""
    placed = (value for value, place in track.places.items() if isinstance(place, Place))
    if not (any(value.op in ("lstm", "state") for value in placed) or size.counts_rows_of_a_loop):
        return 0
    return 1 if size.counts_steps_of_a_loop else 2
