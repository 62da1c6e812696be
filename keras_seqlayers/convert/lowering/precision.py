"""Finds the arithmetic that needs 64 bits.

JAX narrows an input to 32 bits before any layer sees it, and Keras narrows the results of most ops
on Torch. A saved model loads on any backend, so what needs more is refused on all of them.
"""

import math
from collections import Counter
from collections.abc import Collection
from enum import IntEnum

import numpy as np

from keras_seqlayers.convert.report import Change
from keras_seqlayers.convert.symbolic import index_limits, intervals
from keras_seqlayers.convert.symbolic.constants import uniform
from keras_seqlayers.convert.symbolic.intervals import UNKNOWN_SIZE, Interval
from keras_seqlayers.convert.symbolic.recurrence import scan_parts, scan_source
from keras_seqlayers.convert.symbolic.traits import copied
from keras_seqlayers.convert.symbolic.values import Value, users_of, walk

_INT32 = intervals.of_dtype("int32")
_WHOLE_FLOAT32 = Interval(-(2**24), 2**24)
# The low 32 bits of these ops' results depend only on those of their operands.
_MODULAR = ("add", "subtract", "multiply", "negative", "square", "sum", "cumsum", "prod")
# These do not magnify their operands' relative error.
_KEEP_DIGITS = (
    *("abs", "negative", "relu", "maximum", "minimum", "max", "min", "multiply", "divide"),
    *("reciprocal", "square", "sqrt", "rsqrt", "log1p", "tanh", "sigmoid", "dropout"),
    *("isnan", "isinf", "isfinite"),
)
_ROUNDING = ("floor", "ceil", "round", "mod")
_LINEAR = ("matmul", "einsum", "conv", "depthwise_conv")

_INTEGERS = "its integers may need 64 bits, and Keras keeps only 32 on JAX and Torch"
_FLOATS = "its floats may need 64 bits, and Keras keeps only 32 on JAX and Torch"
_PRESUMED = "Takes ids or lengths that fit in 32 bits, where the graph also accepts larger ones"
_ROUNDED = "Computes in single precision, where the graph has float64"


class _Float64(IntEnum):
    """What single precision does to a float64 value. A result is as its highest operand."""

    PLAIN = 0  # nothing: it is made of small whole numbers
    NEAR = 1  # it is a little off, which matters only where it is rounded to a whole number
    LEARNT = 2  # it is the activation of a network, which is as good in single precision
    RAW = 3  # it is data whose last digits are gone, and they may be all that a difference has


class Precision:
    """Where 32 bits may change a graph's results, and where to cut it so that they do not.

    Args:
        cuttable: The values that can be given as inputs.

    Attributes:
        faults: The first values that may be wrong, each with the reason.
        cuts: Values behind those. With them as inputs, the rest of the graph needs no 64 bits.
        lost: The outputs that no cut comes before.
    """

    def __init__(self, outputs: list[Value], cuttable: Collection[Value]) -> None:
        self.faults: dict[Value, str] = {}
        self.cuts: set[Value] = set()
        self.lost: list[Value] = []
        self._order, self._outputs, self._cuttable = walk(outputs), outputs, cuttable
        self._has_64_bits = any(value.dtype in ("int64", "float64") for value in self._order)
        if self._has_64_bits:
            self._study_uses()
            self._sweep_until_loops_settle()

    def changes(self) -> list[Change]:
        """Where a graph with no faults still departs from the file."""
        if not self._has_64_bits:
            return []
        tests = {_PRESUMED: self._is_presumed, _ROUNDED: self._is_rounded}
        return [
            Change("precision", description, names)
            for description, test in tests.items()
            if (names := tuple(dict.fromkeys(value.name for value in filter(test, self._order))))
        ]

    def narrow_inputs(self) -> list[Value]:
        """The 64-bit inputs that the model takes to fit in 32 bits, which it then checks."""
        if not self._has_64_bits:
            return []
        learns = _Float64.LEARNT in self._kinds.values()
        # A choice may pass over the large entries.
        chosen = {x for v in self._order if v.op in ("where", "select") for x in v.args[1:]}
        return [
            value
            for value in self._order
            if value.op == "input"
            and value not in chosen
            and (
                (value.dtype == "int64" and not (value in self._truncated or self._is_wide(value)))
                or (value.dtype == "float64" and learns)
            )
        ]

    def _study_uses(self) -> None:
        order, users = self._order, users_of(self._outputs)
        self._intervals: dict[Value, Interval] = {}
        for value in order:
            found = intervals.interval(value, self._intervals)
            self._intervals[value] = Interval() if value.op == "state" else found
        self._limits = index_limits.find_limits(order, self._intervals)
        self._given = _given(order)
        self._truncated = index_limits.used_only(order, users, index_limits.truncates, _MODULAR)
        # A graph that goes on in float32 has chosen float64 for the part before, and needs it.
        self._float64_throughout = all(v in self._outputs for v in order if _narrows_floats(v))

    def _sweep_until_loops_settle(self) -> None:
        self._carried: dict[Value, tuple[Interval, _Float64]] = {}
        self._widenings: Counter[Value] = Counter()
        scans = [value for value in self._order if value.op == "scan"]
        carries = [pair for scan in scans for pair in zip(*scan_parts(scan)[:2], strict=True)]
        self._sweep()
        while sum(self._widen(state, update) for state, update in carries):
            self._sweep()

    def _widen(self, state: Value, update: Value) -> bool:
        """Makes room in a loop's state for its next value, and says if that changed anything."""
        old, new = self._intervals[state], self._intervals[update]
        kind = max(self._kinds[state], self._kinds[update])
        if (old.holds(new) or self._is_tally(state, update)) and kind == self._kinds[state]:
            return False
        self._widenings[state] += 1
        wider = intervals.join([old, new]) if self._widenings[state] == 1 else Interval()
        if step := self._step(state, update):
            reach = self._intervals[state.args[0]].magnitude + step * UNKNOWN_SIZE
            wider = Interval().clipped(reach if self._widenings[state] < 3 else math.inf)
        self._carried[state] = wider, kind
        return True

    def _step(self, state: Value, update: Value) -> float:
        """The most that a step adds to a state, if adding is all that it does. Else 0."""
        while update.op in ("where", "select") and state in update.args[1:]:  # rows that idle
            update = update.args[2 if update.args[1] == state else 1]
        others = [arg for arg in update.args if arg != state]
        is_sum = update.op in ("add", "subtract") and len(others) == 1
        return self._intervals[others[0]].magnitude if is_sum else 0

    def _is_tally(self, state: Value, update: Value) -> bool:
        """Whether a state is only added to, and has room for what all the steps add."""
        step, start = self._step(state, update), self._intervals[state.args[0]].magnitude
        room = Interval().clipped(start + step * UNKNOWN_SIZE)
        return bool(step) and self._intervals[state].holds(room)

    def _sweep(self) -> None:
        self.faults, self.cuts = {}, set()
        self._kinds: dict[Value, _Float64] = {}
        behind: set[Value] = set()  # all that comes after a fault
        wrong: set[Value] = set()  # and has no cut in between
        for value in self._order:
            self._intervals[value], self._kinds[value] = self._interval(value), self._kind(value)
            reason, follows = self._fault(value), not behind.isdisjoint(value.args)
            if reason and not follows:
                self.faults[value] = reason
            if reason or follows:
                behind.add(value)
            if not reason and wrong.isdisjoint(value.args):
                continue
            if value in self._cuttable and value not in self._outputs:
                self.cuts.add(value)
                self._intervals[value], self._kinds[value] = self._as_input(value)
            else:
                wrong.add(value)
        self.lost = [y for y in self._outputs if y in wrong]

    def _as_input(self, value: Value) -> tuple[Interval, _Float64]:
        kind = _Float64.RAW if value.dtype == "float64" else _Float64.PLAIN
        return self._limited(value, intervals.of_dtype(value.dtype)), kind

    def _limited(self, value: Value, found: Interval) -> Interval:
        limit = self._limits.get(value, index_limits.Limit())
        if limit.is_enforced:
            return found.clipped(limit.magnitude)
        # What is computed from ids and lengths may well be large, whatever it is then used for.
        return found.clipped(max(limit.magnitude, UNKNOWN_SIZE)) if value in self._given else found

    def _interval(self, value: Value) -> Interval:
        if value in self._carried:
            return self._carried[value][0]
        found = intervals.interval(value, self._intervals)
        if value.op == "constant":
            return found
        if any(map(self._is_wide, value.args)) and not copied(value):
            return intervals.of_dtype(value.dtype)  # wrong high bits may be left in a small result
        return self._limited(value, found)

    def _is_wide(self, value: Value) -> bool:
        return value.dtype == "int64" and not _INT32.holds(self._intervals[value])

    def _kind(self, value: Value) -> _Float64:
        if value.dtype != "float64":
            return _Float64.PLAIN
        if value in self._carried:
            return self._carried[value][1]
        if value.op == "input":
            return _Float64.RAW
        if value.op in ("constant", "weight"):
            with np.errstate(over="ignore"):
                exact = value.data.dtype == object or (value.data.astype("f") == value.data).all()
            return _Float64.PLAIN if exact else _Float64.NEAR
        if value.op == "cast" and not value.args[0].is_float:
            is_small = _WHOLE_FLOAT32.holds(self._intervals[value.args[0]])
            return _Float64.PLAIN if is_small else _Float64.RAW
        if value.op == "cast":
            return _Float64.NEAR
        if self._enters_network(value):
            return _Float64.LEARNT
        sources = [source] if (source := scan_source(value)) else value.args
        return max((self._kinds[source] for source in sources), default=_Float64.PLAIN)

    def _enters_network(self, value: Value) -> bool:
        kinds = {self._kinds[arg] for arg in value.args}
        is_layer = value.op in _LINEAR and kinds != {_Float64.RAW}
        is_layer = is_layer and not (
            _Float64.RAW in kinds and any(map(_takes_differences, value.args))
        )
        is_residual = value.op == "add" and _Float64.LEARNT in kinds
        return self._float64_throughout and (is_layer or is_residual)

    def _fault(self, value: Value) -> str | None:
        if value.op in ("scan", "item"):  # these only hand their arguments on
            return _INTEGERS if self._is_wide(value) and value in self._outputs else None
        if self._needs_int64(value):
            return _INTEGERS
        return _FLOATS if self._needs_float64(value) else None

    def _needs_int64(self, value: Value) -> bool:
        if self._is_wide(value) and (value in self._outputs or _floors_floats(value)):
            return True
        is_modular = value.op in _MODULAR and value in self._truncated
        keeps_low_bits = is_modular or index_limits.truncates(value)
        return any(
            arg.op == "constant" or not (keeps_low_bits or arg in copied(value))
            for arg in filter(self._is_wide, value.args)
        )

    def _needs_float64(self, value: Value) -> bool:
        kind = max((self._kinds[arg] for arg in value.args), default=_Float64.PLAIN)
        if kind is not _Float64.RAW:
            return kind is _Float64.NEAR and (value.op in _ROUNDING or _floors_floats(value))
        return not (
            copied(value)
            or value.op in _KEEP_DIGITS
            or _narrows_floats(value)
            or index_limits.tests_for_zero(value)
            or self._enters_network(value)
        )

    def _is_presumed(self, value: Value) -> bool:
        if value.dtype != "int64" or value not in self._given or self._is_wide(value):
            return False
        is_exact = value in self._truncated and not _floors_floats(value)
        is_bounded = _INT32.holds(intervals.interval(value, self._intervals))
        return not (is_exact or is_bounded or self._limits[value].is_enforced)

    def _is_rounded(self, value: Value) -> bool:
        if value.dtype == "bool":  # a comparison
            return any(self._kinds[arg] is not _Float64.PLAIN for arg in value.args)
        computes = bool(value.args) and not copied(value) and value.op not in ("cast", "item")
        on_data = computes and math.isinf(self._intervals[value].magnitude)
        return value.dtype == "float64" and on_data


def _given(order: list[Value]) -> set[Value]:
    """The numbers that come from outside, and the parts and rearrangements of those."""
    found: set[Value] = set()
    for value in order:
        parts = {part for part in copied(value) if uniform(part) is None}
        if value.op == "input" or _floors_floats(value) or (parts and parts <= found):
            found.add(value)
    return found


def _takes_differences(factor: Value) -> bool:
    """Whether a matrix holds whole numbers of both signs, as no trained one does."""
    while factor.args and len(copied(factor)) == 1:
        factor = next(iter(copied(factor)))
    data = factor.data if factor.op in ("constant", "weight") and factor.is_float else np.zeros(1)
    return bool((data == np.round(data)).all() and (data < 0).any() and (data > 0).any())


def _floors_floats(value: Value) -> bool:
    return value.op == "cast" and "int" in value.dtype and value.args[0].is_float


def _narrows_floats(value: Value) -> bool:
    return value.op == "cast" and value.is_float and value.args[0].dtype == "float64"
