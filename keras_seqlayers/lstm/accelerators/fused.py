"""Masks for a kernel that takes no mask, such as cuDNN's, with no wait for the device.

Each row's real steps go to the front, where the padding behind them cannot reach their outputs.
"""

from collections.abc import Callable

from keras import ops

from keras_seqlayers.lstm.equations import Cell, Form, State, select
from keras_seqlayers.lstm.wanted import Wanted
from keras_seqlayers.packing import Packing
from keras_seqlayers.types import Tensor

Kernel = Callable[[Cell, Tensor, State], tuple[Tensor, State]]

_SATURATING = 2.0**14  # a pre-activation that makes a gate exactly 0 or 1, and fits float16


def suits(cell: Cell) -> bool:
    return cell.peephole is None and cell.form == Form() and cell.recurrent_keep is None


def run(
    kernel: Kernel, cell: Cell, x: Tensor, real: Tensor | None, state: State, wanted: Wanted
) -> tuple[Tensor, State]:
    """The kernel computes in the precision of `x`, which under mixed precision is narrow."""
    narrow, wide = x.dtype, cell.bias.dtype
    cell = cell._replace(bias=ops.cast(cell.bias, narrow))
    start = State(*(ops.cast(part, narrow) for part in state))
    if real is None:
        y, final = kernel(cell, x, start)
        return y, State(*(ops.cast(part, wide) for part in final))
    packing, x = Packing(real), select(real, x)
    if wanted.final_c:
        cell, x = holding_at_padding(cell, x, real)
    y, final = kernel(cell, packing.to_front(x), start)
    started = packing.lengths[:, None] > 0
    last = packing.take(y, ops.maximum(packing.lengths - 1, 0))
    h, c = (select(started, ops.cast(a, wide), b) for a, b in ((last, state.h), (final.c, state.c)))
    return select(real, packing.to_places(y)), State(h, c if wanted.final_c else None)


def holding_at_padding(cell: Cell, x: Tensor, real: Tensor) -> tuple[Cell, Tensor]:
    """Adds a feature that, at padding, shuts the input gate and opens the forget gate."""
    gates = ops.convert_to_tensor([[-_SATURATING, _SATURATING, 0, 0]], x.dtype)
    holding = ops.repeat(gates, cell.recurrent_kernel.shape[0], axis=1)
    marked = ops.concatenate([x, ops.cast(ops.logical_not(real), x.dtype)], axis=-1)
    return cell._replace(kernel=ops.concatenate([cell.kernel, holding])), marked
