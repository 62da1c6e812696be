"""The values that stand for an LSTM and for a loop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.constants import uniform
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, item

# An LSTM's results: TensorFlow's seven sequences, then the final state.
GATES = ("i", "cs", "f", "o", "ci", "co", "h")
CS, H, FINAL_H, FINAL_C = 1, 6, 7, 8


@dataclass(frozen=True)
class LSTM:
    """An `lstm` over a batch-major sequence, or an `lstm_cell` on one step of it.

    As in the layer, the state is held and the outputs are zero from `lengths` on.
    """

    x: Value
    h: Value  # ABSENT, as is `c`, for zeros
    c: Value
    lengths: Value  # ABSENT, a scalar, or one for each row
    weights: tuple[Value, ...]  # w and b, then the three peepholes if they are used
    options: dict[str, Any]  # forget_bias, cell_clip, gate_order and go_backwards
    name: str = ""

    @classmethod
    def of(cls, value: Value) -> "LSTM":
        x, h, c, lengths, *weights = value.args
        return cls(x, h, c, lengths, tuple(weights), value.params, value.name)

    @property
    def units(self) -> Dim:
        return self.weights[0].shape[1] // 4

    @property
    def value(self) -> Value:
        state = (ABSENT, ABSENT) if all(map(is_zero, (self.h, self.c))) else (self.h, self.c)
        is_shared = self.lengths.shape == (1,) != self.x.shape[:1]
        lengths = build.reshape(self.lengths, ()) if is_shared else self.lengths
        args = (self.x, *state, lengths, *self.weights)
        value = Value("lstm" if self.x.rank == 3 else "lstm_cell", args, params=self.options)
        value.name = self.name
        return value

    def result(self, index: int) -> Value:
        leading = self.x.shape[:-1] if index <= H else self.x.shape[:1]
        return item(self.value, index, (*leading, self.units), self.x.dtype)

    def but(self, **changes: Any) -> "LSTM":
        return replace(self, **changes)


def is_zero(value: Value) -> bool:
    return value is ABSENT or uniform(value) == 0


def lstm_result(value: Value, op: str = "lstm") -> tuple[LSTM, int] | None:
    """The LSTM that `value` is a result of, and which one."""
    if value.op != "item" or value.args[0].op != op:
        return None
    return LSTM.of(value.args[0]), value["index"]


@dataclass(frozen=True)
class Loop:
    """Makes the values of one `scan`."""

    scope: str
    name: str = ""  # if the scope is not fit to be one

    @property
    def counter(self) -> Value:
        """The number of the step, from 0."""
        return Value("counter", (), (), "int32", {"scope": self.scope})

    def state(self, index: int, initial: Value) -> Value:
        params = {"scope": self.scope, "index": index}
        return Value("state", [initial], initial.shape, initial.dtype, params)

    def element(self, sequence: Value) -> Value:
        """This step's row of a sequence that has just one row for each step."""
        return Value(
            "element", [sequence], sequence.shape[1:], sequence.dtype, {"scope": self.scope}
        )

    def scan(
        self, length: Dim, updates: dict[Value, Value], outputs: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        """The final states and the stacked outputs, given each state's next value."""
        for state, update in updates.items():
            changes = (new - old for old, new in zip(state.shape, update.shape, strict=False))
            if state.rank != update.rank or any(map(_is_never_zero, changes)):
                raise RefusedError("the shape of one of its variables changes from step to step")
        params = {"binds": (self.scope,), "length": length, "states": len(updates)}
        scan = Value("scan", (*updates, *updates.values(), *outputs), params=params)
        scan.name = self.name or self.scope
        specs = [(state.shape, state.dtype) for state in updates]
        specs += [((length, *output.shape), output.dtype) for output in outputs]
        results = [item(scan, index, *spec) for index, spec in enumerate(specs)]
        return results[: len(updates)], results[len(updates) :]


def _is_never_zero(size: Dim) -> bool:
    return max(sizes.least(size, filled=True), sizes.least(-size, filled=True)) > 0


def scan_parts(scan: Value) -> tuple[tuple[Value, ...], ...]:
    """A scan's states, their next values, and its outputs for one step."""
    count = scan["states"]
    return scan.args[:count], scan.args[count : 2 * count], scan.args[2 * count :]


def scan_source(value: Value) -> Value | None:
    """The state or the output of a step that `value` holds, if it is a scan's result."""
    if value.op != "item" or value.args[0].op != "scan":
        return None
    states, _, outputs = scan_parts(value.args[0])
    return (*states, *outputs)[value["index"]]


def zero_padding(sequence: Value, lengths: Value) -> Value:
    """A time-major sequence with zeros from each row's length on."""
    steps = build.cast(build.arange(sequence.shape[0]), lengths.dtype)
    real = build.apply("less", steps, build.expand(lengths, 1))
    real = build.reshape(real, (*real.shape, *[1] * (sequence.rank - 2)))
    return build.swap(build.apply("where", real, build.swap(sequence), 0))


def dropout_factors(dropout: Value, leading: Sequence[Dim] = ()) -> Value:
    """What `dropout` multiplies by, drawn outside its scope, anew along each leading axis."""
    return build.batched(dropout, build.full((*leading, *dropout.shape), 1, dropout.dtype))
