"""JAX: the blocked recurrence, which keeps a trace only when it is being differentiated."""

from functools import partial
from typing import Any

import jax

from keras_seqlayers import export
from keras_seqlayers.lstm.accelerators import blocks
from keras_seqlayers.lstm.accelerators.limits import Needs
from keras_seqlayers.lstm.equations import Cell, State
from keras_seqlayers.types import Tensor


def serves(x: Tensor) -> bool:
    # On other devices, a loop whose length depends on data waits for the host at every step.
    sized = all(isinstance(size, int) for size in x.shape)
    return sized and jax.default_backend() == "cpu" and not export.target()


def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, needs: Needs
) -> tuple[Tensor, State]:
    return _compiled(cell.clip, cell._replace(clip=None), x, real, state)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recurrence(clip: float | None, cell: Cell, x: Tensor, real: Tensor, state: State) -> Any:
    return blocks.forward(cell._replace(clip=clip), x, real, state, traced=False)[:2]


def _forward(clip: float | None, cell: Cell, x: Tensor, real: Tensor, state: State) -> Any:
    y, state, trace = blocks.forward(cell._replace(clip=clip), x, real, state, traced=True)
    return (y, state), (cell, x, real, trace)


def _backward(clip: float | None, saved: Any, upstream: tuple[Tensor, State]) -> Any:
    cell, x, real, trace = saved
    weights, dx, initial = blocks.backward(cell._replace(clip=clip), x, real, trace, *upstream)
    return Cell(*weights), dx, None, initial


_recurrence.defvjp(_forward, _backward)
_compiled = jax.jit(_recurrence, static_argnums=0)
