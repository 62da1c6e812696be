"""Sets the length of a sequence free, if each op along it has a meaning at any length."""

from collections.abc import Collection

from keras_seqlayers.convert.sizing.counts import Counts, Steps, always
from keras_seqlayers.convert.sizing.freed_axes import FixedSizeError, Freed, is_whole
from keras_seqlayers.convert.sizing.sweep import Sweep
from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.axes import AxisOutcome, Place
from keras_seqlayers.convert.symbolic.constants import scalar
from keras_seqlayers.convert.symbolic.following import destination
from keras_seqlayers.convert.symbolic.recurrence import Loop
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.traits import SCALINGS, is_along_axis
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, walk

WINDOWS = ("conv", "depthwise_conv", "max_pool", "average_pool")


class FreeSteps(Sweep):
    """Its `mixers` are the file's values that work along the steps."""

    are_steps = True

    def __init__(
        self, seeds: dict[Value, dict[int, Dim]], outputs: list[Value], from_shapes: Collection[str]
    ) -> None:
        super().__init__(seeds)
        self.counts = Counts(walk(outputs), from_shapes)
        self.mixers: dict[Value, None] = {}

    def learnt(self) -> int:
        return super().learnt() + len(self.counts.of)

    def step(self, value: Value, args: list[Freed]) -> Freed:
        freed = super().step(value, self.counts.restated(value, args, self.stretch))
        while self.stretch.met:  # what a range of the steps is compared with counts them
            self.counts.mark(*self.stretch.met.popitem())
        if value.op == "scan" and value["binds"][0] in self.loop_lengths and value["states"]:
            self.mixers[value] = None
        if not freed.places:
            self.counts.follow(value)
        if value.op in ("less", "less_equal", "greater", "greater_equal"):
            self._note_latch(value)
        return freed

    def along(self, value: Value, args: list[Freed], axes: list[tuple[int, int]]) -> Freed:
        if not all(is_whole(args[index].places[axis]) for index, axis in axes):
            raise FixedSizeError(
                value, "works along an axis in which the steps are merged with another axis"
            )
        (index, axis), new = axes[0], [arg.value for arg in args]
        steps = value.args[index].shape[axis], new[index].shape[axis]
        if value.op == "element":
            self.loop_lengths.setdefault(value["scope"], steps[1])
            self.counts.mark(Loop(value["scope"]).counter, steps)
            return Freed(value.altered(new), {})
        self.mixers[value] = None
        if value.op in ("matmul", "einsum"):
            return self._product(value, args, steps)
        if value.op in ("lstm", "reverse_sequence", "pick", "ctc_decode") and axes == [(0, 1)]:
            return self._with_lengths(value, new, steps)
        if value.op == "take":
            return self._take(value, new, steps)
        if value.op == "slice":
            return _slice(value, new[0], steps[0])
        is_window = value.op in WINDOWS and all(not i and 0 < a < value.rank - 1 for i, a in axes)
        if is_window and any(value.shape[a] == 1 for _, a in axes):
            raise FixedSizeError(value, f"has a window as long as the {steps[0]} steps")
        if not (is_window or is_along_axis(value) or value.op == "pad"):
            raise FixedSizeError(value, "has no meaning at another size")
        if value.op == "sum" and isinstance(steps[0], int):
            self._refuse_mean(value.args[0], steps[0])
        result = build.rebuild(value, new)
        kept = {a: Place(a) for _, a in axes if result.shape[a] != value.shape[a]}
        if not kept:
            self.counts.of.setdefault(value, steps)
        return Freed(result, kept)

    def _refuse_mean(self, terms: Value, steps: int) -> None:
        """Raises if what is added up has been divided by the number of steps."""
        for value in walk([terms], lambda v: v.args if v.op in SCALINGS else ()):
            for arg in value.args if value.op in SCALINGS else ():
                self.counts.refuse_length(value, arg, [steps])

    def _note_latch(self, comparison: Value) -> None:
        for one, other in comparison.args, comparison.args[::-1]:
            if one in self.counts.of and one.scopes:  # a loop's counter
                self.counts.mark(other, self.counts.of[one])

    def _product(self, value: Value, args: list[Freed], steps: Steps) -> Freed:
        for index, old in enumerate(value.args):
            for axis, size in enumerate(old.shape):
                is_summed = destination(value, index, Place(axis)) is AxisOutcome.POOLED
                if is_summed and size == steps[0] and axis not in args[index].places:
                    raise FixedSizeError(value, f"has weights for just {size} steps")
        self.counts.of.setdefault(value, steps)
        return Freed(build.rebuild(value, [arg.value for arg in args]), {})

    def _with_lengths(self, value: Value, new: list[Value], steps: Steps) -> Freed:
        index = 3 if value.op == "lstm" else 1
        lengths, places = value.args[index], {} if value.op == "pick" else {1: Place(1)}
        if lengths in self.counts.varying:
            self.counts.mark(lengths, steps)
        elif lengths is not ABSENT:
            number = always(lengths)
            if value.op == "pick" and lengths.rank == 1 and isinstance(number, int):
                return Freed(build.take(new[0], _position(value, number, steps[0]), 1), {})
            if value.op == "pick" or number != steps[0]:
                raise FixedSizeError(value, "has lengths or positions that are constants")
            if value.op == "reverse_sequence":
                return Freed(build.flip(new[0], 1), places)
            new[index] = ABSENT
        return Freed(build.rebuild(value, new), places)

    def _take(self, value: Value, new: list[Value], steps: Steps) -> Freed:
        x, index = new[0], value.args[1]
        if index in self.counts.varying and not index.scopes:
            self.counts.mark(index, steps)
            return Freed(build.rebuild(value, new), {})
        if index.rank or (position := scalar(index)) is None:
            raise FixedSizeError(value, "picks steps by their numbers")
        return Freed(build.take(x, _position(value, position, steps[0]), value["axis"]), {})


def is_near_an_end(index: int, steps: int) -> bool:
    """Whether an index is so near the end that it counts from that it is no share of the steps."""
    return 3 * abs(index) < steps or abs(index) <= 1


def _position(user: Value, index: Dim, steps: Dim) -> int:
    """An index at any length: one near the start is counted from there, and the last stays so."""
    if isinstance(index, int) and isinstance(steps, int):
        if index == steps - 1:
            return -1
        if is_near_an_end(index, steps):
            return index
    raise FixedSizeError(
        user, f"uses step {index}, which could mean a fixed index or a share of the length"
    )


def _slice(value: Value, x: Value, steps: Dim) -> Freed:
    axis, stop = value["axis"], value["stop"]
    start = _position(value, value["start"], steps)
    stop = None if stop is None or stop == steps else _position(value, stop, steps)
    result = build.cut(x, axis, start, stop, value["step"])
    if (start >= 0) == (stop is None or stop < 0):  # from near the start to near the end
        return Freed(result, {axis: Place(axis)})
    return Freed(build.sized(result, axis, value.shape[axis]), {})
