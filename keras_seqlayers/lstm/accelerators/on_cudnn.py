"""TensorFlow and JAX on a GPU: cuDNN, by the way that Keras's own `LSTM` takes to it."""

import keras
from keras import ops

from keras_seqlayers import internals
from keras_seqlayers.lstm.accelerators import fused
from keras_seqlayers.lstm.equations import Cell, State
from keras_seqlayers.lstm.wanted import Wanted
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
    cell: Cell, x: Tensor, real: Tensor | None, state: State, wanted: Wanted
) -> tuple[Tensor, State]:
    """Raises `NotImplementedError` where this build of the backend turns out to have no cuDNN."""
    if keras.backend.backend() == "jax":
        from keras_seqlayers.lstm.accelerators.on_jax import wherever_it_runs

        return fused.run(wherever_it_runs(_kernel), cell, x, real, state, wanted)
    if x.shape[0] is not None:
        return fused.run(_kernel, cell, x, real, state, wanted)
    # TensorFlow's op rejects a batch with no steps, so such a one gets a step of padding.
    steps = ops.shape(x)[0]
    extra = [(0, ops.maximum(1 - steps, 0)), (0, 0), (0, 0)]
    x, real = (each if each is None else ops.pad(each, extra) for each in (x, real))
    y, final = fused.run(_kernel, cell, x, real, state, wanted)
    held = (
        new if new is None else ops.where(steps > 0, new, old)
        for new, old in zip(final, state, strict=True)
    )
    return y[:steps], State(*held)


def _kernel(cell: Cell, x: Tensor, state: State) -> tuple[Tensor, State]:
    y, final = internals.cudnn_lstm(ops.swapaxes(x, 0, 1), state, cell.weights)
    y = ops.reshape(ops.swapaxes(y, 0, 1), (*ops.shape(x)[:2], state.h.shape[1]))
    return y, State(*(ops.reshape(part, ops.shape(state.h)) for part in final))
