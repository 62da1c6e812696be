"""Loops in which a mask says which rows take a step, as Keras writes them.

Skipping a step is the same as leaving it out. So each row's real steps move to the front, where
lengths describe them, and the results move back.
"""

from dataclasses import dataclass

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.build import apply, make
from keras_seqlayers.convert.symbolic.constants import constant
from keras_seqlayers.convert.symbolic.patterns import trace
from keras_seqlayers.convert.symbolic.recurrence import is_zero, lstm_result
from keras_seqlayers.convert.symbolic.values import Value


@dataclass(frozen=True)
class StepMask:
    """A mask of shape (batch, time). The sequences that its methods take are batch-major too."""

    real: Value

    @property
    def lengths(self) -> Value:
        return build.reduce("sum", build.cast(self.real, "int32"), [1])

    @property
    def counts(self) -> Value:
        """The number of real steps up to and including each one."""
        return make("cumsum", build.cast(self.real, "int32"), axis=1)

    def pack(self, x: Value) -> Value:
        steps = self.real.shape[1]
        places = build.arange(steps)
        ranks = apply("where", self.real, places, apply("add", places, constant(steps)))
        return make("pick", x, make("argsort", ranks, axis=1))

    def unpack(self, y: Value) -> Value:
        """At a skipped step, the result of the real step before it."""
        return make("pick", y, apply("maximum", apply("subtract", self.counts, 1), 0))

    def fill(self, y: Value, skipped: Value) -> Value:
        """An unpacked sequence, with what the loop gives at the skipped steps."""
        if is_zero(skipped):
            return apply("where", build.expand(self.real, 2), y, 0)
        has_begun = build.expand(apply("greater", self.counts, 0), 2)
        return apply("where", has_begun, y, build.expand(skipped.args[0], 1))


def find_mask(updates: dict[Value, Value], outputs: list[Value]) -> StepMask | None:
    """The mask, if each result is `where(mask, fresh, skipped)`, and skipping changes nothing.

    At a skipped step a state stays, and an output is zero or repeats a cell's last result.
    """
    flags = {_flags(value) for value in (*updates.values(), *outputs)}
    if len(flags) != 1 or not (step := flags.pop()):
        return None
    if any(new.args[2] != state for state, new in updates.items()):
        return None
    for output in outputs:
        _, fresh, skipped = output.args
        repeats = updates.get(skipped) == output and lstm_result(fresh, "lstm_cell")
        if not (repeats or is_zero(skipped)):
            return None
    return StepMask(build.swap(build.reshape(step.args[0], step.args[0].shape[:2])))


def _flags(value: Value) -> Value | None:
    """This step's row of a mask, if `value` chooses between two matrices by it."""
    if value.op not in ("select", "where") or any(arg.rank != 2 for arg in value.args[1:]):
        return None
    source, places = trace(value.args[0], 1 if value.op == "select" else 2)
    if source.op != "element" or source.dtype != "bool" or source.shape[1:] not in ((), (1,)):
        return None
    if not source.rank or len({each.shape[0] == 1 for each in (source, *value.args[1:])}) > 1:
        return None
    return source if source.shape[0] == 1 or places.get(0) == 0 else None
