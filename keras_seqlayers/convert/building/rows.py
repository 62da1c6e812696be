"""Follows the batch axis through a graph, to see how its data may be cut into batches."""

from collections.abc import Iterable, Set
from dataclasses import dataclass

from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.axes import AxisOutcome, Place, named, reshaped
from keras_seqlayers.convert.symbolic.constants import sizes_in
from keras_seqlayers.convert.symbolic.equalities import equal_symbols
from keras_seqlayers.convert.symbolic.patterns import restates_size
from keras_seqlayers.convert.symbolic.recurrence import scan_parts
from keras_seqlayers.convert.symbolic.sizes import Atom, Dim
from keras_seqlayers.convert.symbolic.traits import TRAITS, is_along_axis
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
    batch_sizes = [x.shape[axis] for x, axis in axes.items()]
    tracker, batch = _follow_batch(order, axes)
    # A fixed batch size may be baked into constants, where nothing marks it.
    fixed = any(isinstance(size, int) and size != 1 for size in batch_sizes)
    lost = any(tracker.places.get(y) is AxisOutcome.LOST for y in outputs)
    independent = not (
        fixed or lost or tracker.coupled or any(tracker.counts_rows(v, batch) for v in order)
    )
    return BatchAxes(
        [axes.get(x) for x in inputs], [tracker.batch_axis(y, batch) for y in outputs], independent
    )


def changed_by_cuts(inputs: list[Value], outputs: list[Value]) -> set[Value]:
    """What a cut of the inputs along axis 0 may change or misplace, once layers are folded."""
    order, axes = walk([*inputs, *outputs]), {x: 0 for x in inputs if x.rank}
    batch_sizes = [x.shape[0] for x in axes]
    if any(isinstance(size, int) and size != 1 for size in batch_sizes):
        return set(order)
    tracker, batch = _follow_batch(order, axes)
    found = [
        v
        for v in order
        if tracker.places.get(v) is AxisOutcome.LOST or tracker.counts_rows(v, batch)
    ]
    found += [*tracker.coupled, *(y for y in outputs if tracker.batch_axis(y, batch) != 0)]

    def causes(value: Value) -> list[Value]:
        """A native layer goes wrong only where ops before it have moved the rows."""
        is_native = value.op == "layer" or (value.op == "item" and value.args[0].op == "layer")
        return [x for x in value.args if is_native and tracker.batch_axis(x, batch) != 0]

    return set(walk(found, causes))


def _follow_batch(order: list[Value], axes: dict[Value, int]) -> tuple["_Tracker", set[Atom]]:
    """Where the rows along these axes of the inputs go, and the symbols of their number."""
    batch_sizes = [x.shape[axis] for x, axis in axes.items()]
    same = equal_symbols(order, batch_sizes)
    batch = {leaf for size in batch_sizes for leaf in sizes.leaves(sizes.substitute(size, same))}
    # A pattern that is copied for each row is followed too: a reshape may deal it out unevenly.
    copies = {
        value: axis
        for value in order
        if value.op == "broadcast_to" and sizes.product(value.args[0].shape) != 1
        for axis, size in enumerate(value.shape)
        if sizes.as_atom(sizes.substitute(size, same)) in batch
    }
    return _Tracker(order, axes | copies, same), batch


def _input_axes(inputs: list[Value], order: list[Value]) -> dict[Value, int]:
    """The axis that is most like a batch to the loops, else one that meets such an axis, else 0."""
    same = equal_symbols(order, [])
    tracks = {
        x: [_Tracker(order, {x: axis}, same) for axis in range(x.rank)]
        for x in inputs
        if x.rank > 1
    }
    axes = {x: 0 for x in inputs if x.rank}
    settled = []
    for x, options in tracks.items():
        scores = [track.likeness(size) for track, size in zip(options, x.shape, strict=True)]
        if max(scores):
            axes[x] = scores.index(max(scores))
            settled.append(options[axes[x]])
    for x, options in tracks.items():
        if not any(track in settled for track in options):
            axes[x] = next(
                (a for a, track in enumerate(options) if any(map(track.meets, settled))), 0
            )
    return axes


class _Tracker:
    """Where some axes of the inputs go. A value that has no place is the same for every row."""

    def __init__(self, order: list[Value], axes: dict[Value, int], same: dict[Atom, Dim]) -> None:
        self.order, self.same = order, same
        self.coupled: set[Value] = set()
        self.places: dict[Value, Place | AxisOutcome] = {x: Place(axis) for x, axis in axes.items()}
        while self._sweep():  # a loop's state takes the place of its next value too
            pass

    def canonical(self, dim: Dim) -> Dim:
        return sizes.substitute(dim, self.same)

    def _sweep(self) -> bool:
        again = False
        for value in self.order:
            if value.op == "scan":
                for state, update in zip(*scan_parts(value)[:2], strict=True):
                    again |= self._join(state, self.places.get(update))
            elif value.op == "item" and value.args[0].op == "scan":
                self._join(value, self._scan_result(value.args[0], value["index"]))
            else:
                for index, arg in enumerate(value.args):
                    place = self.places.get(arg)
                    self._join(
                        value,
                        self._follow(value, index, place) if isinstance(place, Place) else place,
                    )
        return again

    def _join(self, value: Value, place: Place | AxisOutcome | None) -> bool:
        if place is AxisOutcome.POOLED:
            self.coupled.add(value)
        before = self.places.get(value)
        if place not in (None, AxisOutcome.POOLED, before):
            self.places[value] = place if before is None and place is not None else AxisOutcome.LOST
        return self.places.get(value) != before

    def _scan_result(self, scan: Value, index: int) -> Place | AxisOutcome | None:
        states, _, outputs = scan_parts(scan)
        place = self.places.get((*states, *outputs)[index])
        stacked = index >= len(states) and isinstance(place, Place)
        return (
            place._replace(axis=place.axis + 1) if stacked and isinstance(place, Place) else place
        )

    def _follow(self, value: Value, index: int, place: Place) -> Place | AxisOutcome:
        if value.op == "reshape":
            return self._reshaped(value, place)
        axis = TRAITS[value.op].axis(value, index, place.axis)
        if axis is AxisOutcome.MIXED:
            self.coupled.add(value)
            return place
        return axis if isinstance(axis, AxisOutcome) else place._replace(axis=axis)

    def _reshaped(self, value: Value, place: Place) -> Place | AxisOutcome:
        if restates_size(value):
            return place
        old, new = ([self.canonical(size) for size in v.shape] for v in (value.args[0], value))
        return reshaped(old, new, place)

    def likeness(self, size: Dim) -> int:
        """2 if loops only run an axis's rows side by side, 1 if some also run along it, else 0."""
        symbols = sizes.leaves(self.canonical(size))
        carried = (v for v in self.order if v.op in ("lstm", "state"))
        side_by_side = [v.args[0].shape[0] for v in self.order if v.op == "lstm"]
        side_by_side += [v["length"] for v in self.order if v.op == "scan" and not v["states"]]
        if not (
            any(isinstance(self.places.get(value), Place) for value in carried)
            or self._mention(side_by_side, symbols)
        ):
            return 0
        return 1 if self._is_time(symbols) else 2

    def _is_time(self, symbols: Set[Atom]) -> bool:
        lengths = [v.args[0].shape[1] for v in self.order if v.op == "lstm"]
        lengths += [v["length"] for v in self.order if v.op == "scan" and v["states"]]
        return bool(self._mention(lengths, symbols))

    def meets(self, other: "_Tracker") -> bool:
        return any(
            isinstance(p, Place) and other.places.get(v) == p for v, p in self.places.items()
        )

    def _mention(self, dims: Iterable[Dim], batch: Set[Atom]) -> list[int]:
        return [i for i, dim in enumerate(dims) if sizes.leaves(self.canonical(dim)) & batch]

    def counts_rows(self, value: Value, batch: Set[Atom]) -> bool:
        """Whether `value` depends on how many rows there are, other than by having that many."""
        if value.op == "constant":
            return value.data.dtype == object and bool(self._mention(value.data.flat, batch))
        if value.op not in ("reshape", "broadcast_to") and self._mention(
            sizes_in(value.params.values()), batch
        ):
            return True
        axes, place = self._mention(value.shape, batch), self.places.get(value)
        if isinstance(place, Place):
            return bool(set(axes) - {place.axis})
        sums_them = (
            value.dtype and not axes and any(self._mention(a.shape, batch) for a in value.args)
        )
        return (
            bool(sums_them)
            or len(axes) > 1
            or (is_along_axis(value) and bool(set(axes) & set(named(value))))
        )

    def batch_axis(self, value: Value, batch: Set[Atom]) -> int | None:
        place = self.places.get(value)
        if isinstance(place, Place):
            return place.axis if place.outer == 1 else None
        # Where the rows cannot be followed, an axis of just their number still holds them.
        whole = [
            axis
            for axis in self._mention(value.shape, batch)
            if sizes.is_symbol(self.canonical(value.shape[axis]))
        ]
        sure = place is None or (len(whole) == 1 and not self._is_time(batch))
        return whole[0] if whole and sure else None
