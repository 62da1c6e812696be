"""TensorFlow and JAX on a GPU: cuDNN, by the way that Keras's own `LSTM` takes to it."""

import keras
from keras import ops

from keras_seqlayers import internals
from keras_seqlayers.lstm.accelerators import fused
from keras_seqlayers.lstm.equations import Cell, State
from keras_seqlayers.lstm.needs import Needs
from keras_seqlayers.types import Tensor


def is_present() -> bool:
    return keras.backend.backend() in ("tensorflow", "jax") and internals.has_cudnn()


def serves(cell: Cell, x: Tensor) -> bool:
    if not (fused.suits(cell) and is_present()):
        return False
    if keras.backend.backend() == "jax":
        return keras.backend.standardize_dtype(x.dtype) == "float32"  # it has no other
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is None  # XLA has no such op


def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, needs: Needs
) -> tuple[Tensor, State]:
    """Raises `NotImplementedError` where this build of the backend turns out to have no cuDNN."""
    return fused.run(_kernel, cell, x, real, state, needs)


def _kernel(cell: Cell, x: Tensor, state: State) -> tuple[Tensor, State]:
    y, final = internals.cudnn_lstm(ops.swapaxes(x, 0, 1), state, cell.weights)
    y = ops.reshape(ops.swapaxes(y, 0, 1), (*ops.shape(x)[:2], state.h.shape[1]))
    return y, State(*(ops.reshape(part, ops.shape(state.h)) for part in final))
