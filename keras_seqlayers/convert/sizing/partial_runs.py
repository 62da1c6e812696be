"""How the file, at its own sizes, can give the results of a model at others."""

from keras_seqlayers.convert.free_sizes import Axis, PartialRuns
from keras_seqlayers.convert.sizing.freed_axes import Freed
from keras_seqlayers.convert.sizing.steps import FreeSteps
from keras_seqlayers.convert.symbolic.patterns import as_latch
from keras_seqlayers.convert.symbolic.recurrence import FINAL_C, FINAL_H, LSTM, scan_parts
from keras_seqlayers.convert.symbolic.traits import SCALINGS
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, item, walk

_CHANGE_LENGTHS = ("add", "subtract", *SCALINGS, "floor_divide", "ceil", "floor")


def located(size: int, inputs: list[Freed], outputs: list[Freed]) -> PartialRuns | None:
    """None if some tensor holds the size twice, or between two unknown ones."""
    sides: list[dict[int, Axis]] = [{}, {}]
    for axes, tensors in zip(sides, (inputs, outputs), strict=True):
        for index, tensor in enumerate(tensors):
            for axis, outer, inner in tensor.places.values():
                if index in axes or not (outer == 1 or isinstance(inner, int)):
                    return None
                axes[index] = Axis(axis, inner if outer != 1 and isinstance(inner, int) else None)
    return PartialRuns(size, sides[0], sides[1])


def along_steps(sweep: FreeSteps, inputs: list[Value], outputs: list[Value]) -> PartialRuns | None:
    old = {x.shape[axis] for x, axes in sweep.seeds.items() for axis in axes}
    size, ends = old.pop(), ([sweep.done[x] for x in side] for side in (inputs, outputs))
    if old or not isinstance(size, int) or not (pieces := located(size, *ends)):
        return None
    recurrences = [value for value in sweep.mixers if value.op != "reverse_sequence"]
    lengths = tuple(i for i, x in enumerate(inputs) if x in sweep.counts.of and not x.is_float)
    pieces = pieces._replace(lengths=lengths)
    if any(value.op not in ("lstm", "scan") for value in recurrences) or any(
        value.op in _CHANGE_LENGTHS for value in sweep.counts.of
    ):
        return pieces
    reversals = [value for value in sweep.mixers if value.op == "reverse_sequence"]
    if any(value.args[1] not in sweep.counts.of for value in reversals):
        return pieces
    pairs = [pair for value in recurrences for pair in _states(value)]
    # A final state that feeds the steps, as an encoder's does, has seen the whole sequence.
    behind_steps = set(walk(outputs[index] for index in pieces.outputs))
    encoders = [v for v in recurrences if any(last in behind_steps for _, last in _states(v))]
    if not all(_ends_at_lengths(value, sweep) for value in encoders):
        return pieces
    carried = not (reversals or encoders) and all(x in inputs and y in outputs for x, y in pairs)
    return pieces._replace(
        state=tuple((inputs.index(x), outputs.index(y)) for x, y in pairs) if carried else (),
        is_causal=True,
        ends_at_lengths=all(_ends_at_lengths(value, sweep) for value in recurrences),
    )


def _states(value: Value) -> list[tuple[Value, Value]]:
    """The first and the last value of each part of a recurrence's state."""
    if value.op == "lstm":
        lstm = LSTM.of(value)
        return [(lstm.h, lstm.result(FINAL_H)), (lstm.c, lstm.result(FINAL_C))]
    states = enumerate(scan_parts(value)[0])
    return [(state.args[0], item(value, i, state.shape, state.dtype)) for i, state in states]


def _ends_at_lengths(value: Value, sweep: FreeSteps) -> bool:
    if value.op == "lstm":
        lengths = [value.args[3]]
    else:
        lengths = [
            latch.lengths if latch else ABSENT for latch in map(as_latch, scan_parts(value)[1])
        ]
    return all(each in sweep.counts.of for each in lengths)
