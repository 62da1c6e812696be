"""Faster ways to compute what `portable.run` defines, and the choice between them."""

import importlib

import keras
from keras import ops

from keras_seqlayers import export
from keras_seqlayers.lstm import portable
from keras_seqlayers.lstm.accelerators.limits import Needs
from keras_seqlayers.lstm.equations import Cell, State
from keras_seqlayers.types import Tensor

# Each module has `serves(x)` and `run`, and imports its own backend.
_MODULES = {"jax": "on_jax", "tensorflow": "on_tensorflow", "torch": "on_torch"}

_enabled = True


def use_accelerators(enabled: bool) -> None:
    """Turn the accelerators on (the default) or off, leaving the `keras.ops` code.

    A model that has already been traced keeps its choice until it is compiled again.
    """
    global _enabled
    _enabled = bool(enabled)


def are_enabled() -> bool:
    return _enabled


def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, needs: Needs
) -> tuple[Tensor, State]:
    """`portable.run` by the fastest means."""
    if export.is_tensorflow_graph(x) and export.target():
        return importlib.import_module("keras_seqlayers.lstm.exported").run(
            cell, x, real, state, needs
        )
    module = _MODULES.get(keras.backend.backend()) if _enabled else None
    accelerator = module and importlib.import_module(f"{__name__}.{module}")
    if not accelerator or 0 in tuple(x.shape) or not accelerator.serves(x):
        return portable.run(cell, x, real, state)
    # The state's precision throughout: CPUs gain nothing from less, and fused kernels cannot mix.
    wide = cell.bias.dtype
    if cell.kernel.dtype != wide:
        x, kernel, recurrent = (ops.cast(t, wide) for t in (x, cell.kernel, cell.recurrent_kernel))
        cell = cell._replace(kernel=kernel, recurrent_kernel=recurrent)
    return accelerator.run(cell, x, real, state, needs)
