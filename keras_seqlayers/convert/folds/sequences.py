"""Moves into an LSTM what graphs build around it: lengths, the final state and the direction."""

from collections import Counter

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.constants import scalar
from keras_seqlayers.convert.symbolic.patterns import as_vector, mask_lengths, reduced_lengths
from keras_seqlayers.convert.symbolic.recurrence import (
    CS,
    FINAL_C,
    FINAL_H,
    LSTM,
    H,
    is_zero,
    lstm_result,
)
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, walk

_FINAL = {H: FINAL_H, CS: FINAL_C}


def absorb_lengths(value: Value) -> Value | None:
    """An LSTM's own result, if `value` masks its outputs or picks its state at a row's end."""
    match value.op, value.args:
        case "multiply", (first, second):
            return _masked(first, second, value) or _masked(second, first, value)
        case "where", (mask, sequence, fill) if is_zero(fill):
            return _masked(sequence, mask, value)
        case "pick", (history, lengths) if history.rank == 3 and lengths.rank == 1:
            return _state_after(history, as_vector(lengths))
        case "take", (sequence, index) if not index.rank:
            return _last_step(sequence, scalar(index), value["axis"])
    return None


def _untransposed(value: Value) -> tuple[Value, tuple[int, ...]]:
    if value.op == "transpose":
        return value.args[0], value["axes"]
    return value, tuple(range(value.rank))


def _with_lengths(lstm: LSTM, lengths: Value) -> LSTM | None:
    """The LSTM stopped at each row's length, if it ran at least that far in every row."""
    ran = lstm.lengths
    far_enough = ran is ABSENT or lengths in (ran, reduced_lengths(ran))
    fits = lengths.shape != (1,) or lstm.x.shape[0] == 1
    return (
        lstm.but(lengths=lengths)
        if far_enough and fits and not lstm.options["go_backwards"]
        else None
    )


def _masked(sequence: Value, mask: Value, result: Value) -> Value | None:
    source, axes = _untransposed(sequence)
    if not (found := lstm_result(source)) or source.rank != 3 or result.rank != 3:
        return None
    (lstm, index), time_axis = found, axes.index(1)
    lengths = mask_lengths(mask, 3, axes.index(0), time_axis, source.shape[1])
    widened = any(a == 1 != b for a, b in zip(sequence.shape, result.shape, strict=True))
    stopped = _with_lengths(lstm, lengths) if lengths and not widened else None
    return build.transpose(stopped.result(index), axes) if stopped else None


def _state_after(history: Value, lengths: Value) -> Value | None:
    """The final state, if `history` is the initial state followed by that of every step."""
    joined, axes = _untransposed(history)
    if joined.op != "concatenate" or len(joined.args) != 2 or (joined["axis"], 2) != axes[1:]:
        return None
    first, rest = joined.args
    found = lstm_result(build.transpose(rest, axes))
    if not found or found[1] not in _FINAL or first.shape[axes[1]] != 1:
        return None
    lstm, index = found
    given, initial = build.drop_axes(first, [axes[1]]), lstm.h if index == H else lstm.c
    stopped = _with_lengths(lstm, lengths)
    same = given == initial or (is_zero(given) and is_zero(initial))
    return stopped.result(_FINAL[index]) if stopped and same else None


def _last_step(sequence: Value, position: object, axis: int) -> Value | None:
    source, axes = _untransposed(sequence)
    if not (found := lstm_result(source)) or found[1] not in _FINAL or axes[axis] != 1:
        return None
    lstm, index = found
    if lstm.lengths is not ABSENT or position not in (-1, source.shape[1] - 1):
        return None
    return build.transpose(lstm.result(_FINAL[index]), [min(a, 1) for a in axes if a != 1])


class Backwards:
    """A rule that turns an LSTM over a reversed sequence into one that goes backwards."""

    def __init__(self, outputs: list[Value]) -> None:
        kernels = (LSTM.of(value).weights[0] for value in walk(outputs) if value.op == "lstm")
        # One layer has one direction, so an LSTM whose weights are shared keeps its reversals.
        self.unshared = {kernel for kernel, count in Counter(kernels).items() if count == 1}

    def __call__(self, value: Value) -> Value | None:
        if not (found := lstm_result(value)):
            return None
        lstm, index = found
        x, axes = _untransposed(lstm.x)
        if x.op == "flip":
            x = build.flip(build.transpose(x.args[0], axes), axes.index(x["axis"]))
        else:
            x = lstm.x
        if lstm.weights[0] not in self.unshared or lstm.options["go_backwards"]:
            return None
        whole = x.op == "flip" and x["axis"] == 1 and lstm.lengths is ABSENT
        if not (whole or (x.op == "reverse_sequence" and x.args[1] == lstm.lengths)):
            return None
        result = lstm.but(x=x.args[0], options=lstm.options | {"go_backwards": True}).result(index)
        if whole or index > H:
            return result
        return build.make("reverse_sequence", build.flip(result, 1), lstm.lengths)
