"""Checks that need a batch's values, which a compiled call does not have."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import keras
from keras import ops

from keras_seqlayers import export, internals
from keras_seqlayers.types import Tensor

# What takes the `[row, kind]` of a fault in a batch's labels, in place of an error.
label_sink: ContextVar[Callable[[Tensor], None] | None] = ContextVar("label_sink", default=None)


@contextlib.contextmanager
def label_faults_to(sink: Callable[[Tensor], None] | None) -> Iterator[None]:
    token = label_sink.set(sink)
    try:
        yield
    finally:
        label_sink.reset(token)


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
