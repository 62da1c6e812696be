"""Checks that need a batch's values, which a compiled call does not have."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from enum import Enum
from typing import Any

import keras
from keras import ops

from keras_seqlayers import export, internals
from keras_seqlayers.types import Tensor


class Label(Enum):
    """What can be wrong with a row's labels, in the words that follow "Row 3"."""

    NO_CLASS = (
        "has a label that is out of range. Labels must be whole numbers below the number of "
        "classes."
    )
    BLANK = (
        "has the index of the CTC blank among its labels. If that index is a real label, give the "
        "model one more class for the blank, and pass `blank_index=-1`."
    )
    UNCLEAR_SCORES = (
        "has scores that may be probabilities or logits, and the model does not show which they "
        "are. Pass `from_logits=False` or `from_logits=True` to the CTC loss or decoder."
    )
    TOO_FEW_FRAMES = (
        "has too few frames for its label. CTC needs a frame for each entry of the label, and one "
        "more between two equal entries. If you padded the labels, pad them with -1. Otherwise use "
        "smaller strides, or pass `skip_impossible=True` to leave such rows out."
    )
    NO_TAG = (
        "has a tag that is out of range. Tags must be whole numbers that are at least 0 and below "
        "the number of tags."
    )
    FORBIDDEN_PATH = (
        "has tags in an order that cannot occur. Either one of their scores is minus infinity, or "
        "the tags' names forbid that order, as with an I tag that follows no B tag. Correct the "
        "row, or leave out the CRF's `tags` to allow all moves."
    )


LABEL_MESSAGES = [kind.value for kind in Label]

# What takes the fault of each row of a batch, in place of an error.
label_sink: ContextVar[Callable[..., None] | None] = ContextVar("label_sink", default=None)


@contextlib.contextmanager
def label_faults_to(sink: Callable[..., None] | None) -> Iterator[None]:
    token = label_sink.set(sink)
    try:
        yield
    finally:
        label_sink.reset(token)


def first_kind(wrong: Mapping[Label, Tensor]) -> Tensor:
    """For each row, the first of these faults that it has, as a number from one. Or else zero."""
    found: Tensor = 0
    for kind, is_wrong in reversed(list(wrong.items())):
        found = ops.where(is_wrong, list(Label).index(kind) + 1, found)
    return ops.cast(found, "int32")


def report_labels(found: Tensor, values: Tensor) -> Tensor:
    """Has these faults raised, and returns `values`. Where nothing can raise, they become NaN."""
    if (sink := label_sink.get()) is not None:
        sink(found)
        return values
    is_sound = raise_if_possible(found, LABEL_MESSAGES, ops.equal(found, 0))
    return ops.where(is_sound, values, math.nan)


def first_fault(faults: Tensor, rows: Tensor | None = None) -> Tensor:
    """`[row, kind]` of the first row that has a kind of fault above zero, or zeros."""
    faults = ops.pad(ops.cast(faults, "int32"), [(0, 1)])
    place = ops.cast(ops.argmax(ops.minimum(faults, 1)), "int32")
    row = place if rows is None else ops.take(ops.pad(ops.cast(rows, "int32"), [(0, 1)]), place)
    return ops.stack([row, ops.take(faults, place)])


@export.uncompiled
def raise_if_possible(faults: Tensor, messages: Sequence[str], guarded: Tensor) -> Tensor:
    """Raises for the first row with a fault, where the backend can. Returns `guarded`.

    Under XLA nothing can raise, so the caller must also make such a row's result NaN.

    Args:
        faults: For each row, zero or one more than the index of its message.
        messages: What to say after "Row 3".
        guarded: In a TensorFlow graph, the check comes before any use of this.
    """
    if internals.is_dry_run():
        return guarded
    if has_values(faults):
        if ops.any(faults):
            row, kind = ops.convert_to_numpy(first_fault(faults))
            raise ValueError(f"Row {row} {messages[kind - 1]}")
        return guarded
    if not export.is_tensorflow_graph(faults) or export.is_under_way():
        return guarded
    return export.assert_no_fault(first_fault(faults), messages, guarded)


def has_values(tensor: Any) -> bool:
    """Whether `tensor` can be read now, as a symbolic one or one in a trace cannot."""
    if isinstance(tensor, keras.KerasTensor) or not ops.is_tensor(tensor):
        return not isinstance(tensor, keras.KerasTensor)
    if keras.backend.backend() == "jax":
        return not type(tensor).__name__.endswith("Tracer")
    if keras.backend.backend() == "torch":
        return not (tensor.is_meta or export.is_transformed_by_torch())
    return not export.is_tensorflow_graph(tensor)
