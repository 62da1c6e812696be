"""Faster ways to compute what `portable.run` defines, and the choice between them."""

import contextlib
import importlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import keras
from keras import ops

from keras_seqlayers import export, internals
from keras_seqlayers.lstm import exported, portable
from keras_seqlayers.lstm.accelerators import on_cudnn
from keras_seqlayers.lstm.equations import Cell, Gates, State
from keras_seqlayers.lstm.wanted import Wanted
from keras_seqlayers.types import Tensor

_enabled = True
_steady_rows: ContextVar[int | None] = ContextVar("steady_rows", default=None)


def use_accelerators(enabled: bool) -> None:
    """Turns each backend's faster code on or off. Off, the layers run in plain `keras.ops`.

    Turn it off to take a gradient of a gradient. A model that has already been traced keeps its
    choice until it is compiled again.

    Args:
        enabled: Whether to use the accelerators, as is the default.

    Example:
        >>> layer, x = BlockLSTM(2), np.ones((1, 4, 3), "float32")
        >>> use_accelerators(False)
        >>> plain = layer(x)
        >>> use_accelerators(True)
        >>> bool(keras.ops.max(keras.ops.abs(layer(x) - plain)) < 1e-5)
        True
    """
    global _enabled
    _enabled = bool(enabled)


def are_enabled() -> bool:
    return _enabled


@contextlib.contextmanager
def expecting_rows(rows: int | None) -> Iterator[None]:
    """Says that many batches of this many rows will come, which are worth compiling for at once."""
    token = _steady_rows.set(rows)
    try:
        yield
    finally:
        _steady_rows.reset(token)


def steady_rows() -> int | None:
    return _steady_rows.get()


def rules_out_xla() -> bool:
    """Whether a plain cell will run as TensorFlow's cuDNN op, which XLA cannot compile."""
    return _enabled and keras.backend.backend() == "tensorflow" and on_cudnn.is_present()


def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, wanted: Wanted
) -> tuple[Tensor, State]:
    """`portable.run` by the fastest means."""
    if internals.is_dry_run():  # which wants only shapes, and is not worth tracing a loop for
        return ops.zeros((ops.shape(x)[0], *ops.shape(state.h)), state.h.dtype), state
    own_gradient = _allows_own_gradient(cell, x, state)
    if export.is_under_way():
        if keras.backend.backend() == "tensorflow":
            return exported.run(cell, x, real, state, wanted)
    elif _enabled and own_gradient and 0 not in tuple(x.shape):
        if on_cudnn.serves(cell, x):
            with contextlib.suppress(NotImplementedError):
                return on_cudnn.run(cell, x, real, state, wanted)
        if (accelerator := _accelerator()) and accelerator.serves(x):
            return accelerator.run(cell, x, real, state, wanted)
    return portable.run(cell, x, real, state, own_gradient)


def run_with_gates(cell: Cell, x: Tensor, real: Tensor | None, state: State) -> tuple[Gates, State]:
    return portable.run_with_gates(cell, x, real, state, _allows_own_gradient(cell, x, state))


def _allows_own_gradient(cell: Cell, *arguments: Any) -> bool:
    """On JAX it rules out forward mode, even where that cannot be seen. So the switch ends it."""
    is_off = not _enabled and keras.backend.backend() == "jax"
    accelerator = _accelerator()
    is_transformed = accelerator and accelerator.is_transforming((cell, *arguments))
    return cell.form.has_slopes and not (is_off or is_transformed)


def _accelerator() -> Any:
    """A module with `serves`, `is_transforming` and `run`. Each imports its own backend."""
    backend = keras.backend.backend()
    has_one = backend in ("jax", "tensorflow", "torch")
    return importlib.import_module(f"{__name__}.on_{backend}") if has_one else None
