"""Torch: its fused kernel (cuDNN on a GPU) where the options allow, else a loop of native ops.

Neither takes a mask, so each row's real steps are moved to the front and put back afterwards.
"""

from typing import Any

import torch

from keras_seqlayers.lstm.accelerators import fused
from keras_seqlayers.lstm.accelerators.torch_loop import run_packed
from keras_seqlayers.lstm.equations import Cell, State, widened
from keras_seqlayers.lstm.wanted import Wanted
from keras_seqlayers.packing import real_first
from keras_seqlayers.types import Tensor

# Steps times batch: for the fused kernel, and for the loop when no gradient needs its gates.
FUSED_ROWS, LOOP_ROWS = 8192, 2048


def serves(x: Tensor) -> bool:
    return not x.is_meta


def is_transforming(arguments: Any) -> bool:
    """Under `torch.func`, the mask cannot be read and no function may have its own gradient."""
    return torch._C._are_functorch_transforms_active()


@torch.compiler.disable  # it would unroll the loop, and again for every length
def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, wanted: Wanted
) -> tuple[Tensor, State]:
    if _can_fuse(cell, real) and not x.is_cpu:
        return fused.run(_fused, cell, x, real, state, wanted)
    with torch.autocast(x.device.type, enabled=False):  # it would mix dtypes in ops done in place
        return _run_wide(*widened(cell, x), real, state, wanted)


def _can_fuse(cell: Cell, real: Tensor | None) -> bool:
    """Keras's ops prepare a mask for the kernel, and they may turn float64 into float32."""
    return fused.suits(cell) and (real is None or cell.kernel.dtype != torch.float64)


def _run_wide(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, wanted: Wanted
) -> tuple[Tensor, State]:
    # The kernel first rearranges the weights, which a few steps with many units do not repay.
    is_fused = _can_fuse(cell, real) and 50 * len(x) >= len(cell.recurrent_kernel)
    lengths = None if real is None else real.sum((0, 2)).cpu()  # the one wait for the device
    if real is None or lengths is None or (lengths == len(x)).all():
        if is_fused:
            return _fused(cell, x, state)
        y, state = _loop(cell, x.flatten(0, 1), [x.shape[1]] * len(x), state)
        return y.unflatten(0, x.shape[:2]), state
    if not lengths.any():
        # Nothing changes, but every weight still needs its gradient of zero.
        zero: Tensor = sum(tensor[:0].sum() for tensor in (*cell.weights, x, *state))
        return zero.expand(len(x), *state.h.shape).clone(), State(state.h + zero, state.c + zero)
    if is_fused:
        return _fused_ragged(cell, x, real[..., 0], state, wanted)
    return _loop_ragged(cell, x, real[..., 0], lengths, state)


def _fused(cell: Cell, x: Tensor, state: State) -> tuple[Tensor, State]:
    weights = [cell.kernel.T, cell.recurrent_kernel.T, cell.bias, torch.zeros_like(cell.bias)]
    weights = [weight.contiguous() for weight in weights] if x.is_cpu else _in_one_buffer(weights)
    # On a CPU the kernel's scratch space is several times its output, so it gets a piece at a time.
    length = -(-FUSED_ROWS // x.shape[1]) if x.is_cpu else len(x)
    ys, carried = [], [part[None].contiguous() for part in state]
    for piece in x.split(length) if length < len(x) else [x]:
        y, *carried = torch.lstm(
            piece,
            carried,
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
            batch_first=False,
        )
        ys.append(y)
    return torch.cat(ys) if len(ys) > 1 else y, State(*(part[0] for part in carried))


def _in_one_buffer(weights: list[Tensor]) -> list[Tensor]:
    """Otherwise cuDNN copies them into one at every call, and warns."""
    parts = torch.cat([weight.flatten() for weight in weights]).split([w.numel() for w in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


def _fused_ragged(
    cell: Cell, x: Tensor, real: Tensor, state: State, wanted: Wanted
) -> tuple[Tensor, State]:
    front = _at_front(real.sum(0))
    if torch.equal(front, real[: len(front)]):
        y, state = _fused_padded(cell, x[: len(front)], front, state, wanted)
        left_out = len(x) - len(y)
        return torch.nn.functional.pad(y, (0, 0, 0, 0, 0, left_out)) if left_out else y, state
    sources = _sources(real, front).flatten()
    y, state = _fused_padded(
        cell, _take(x, sources).unflatten(0, front.shape), front, state, wanted
    )
    return _put(y.flatten(0, 1), sources, x), state


def _fused_padded(
    cell: Cell, x: Tensor, real: Tensor, state: State, wanted: Wanted
) -> tuple[Tensor, State]:
    """For padding after the real steps, which can reach only gradients and the final `c`."""
    padded_rows = (~real).flatten().nonzero()[:, 0]
    if wanted.final_c:
        cell, x = fused.holding_at_padding(cell, _zeroed(x, padded_rows), real[..., None])
    elif torch.is_grad_enabled():
        x = _zeroed(x, padded_rows)
    y, final = _fused(cell, x, state)
    y, lengths = _zeroed(y, padded_rows, copy=y.requires_grad), real.sum(0)
    last = _take(y, (lengths - 1).clamp(min=0) * len(lengths) + _row_numbers(lengths))
    h = torch.where(real[0, :, None], last, state.h)
    return y, State(h, final.c if wanted.final_c else None)


def _zeroed(sequence: Tensor, rows: Tensor, copy: bool = True) -> Tensor:
    """`sequence` with zeros in these flat rows. It is several times faster than `masked_fill`."""
    flat = sequence.flatten(0, 1)
    return (flat.index_fill if copy else flat.index_fill_)(0, rows, 0).view(sequence.shape)


def _loop_ragged(
    cell: Cell, x: Tensor, real: Tensor, lengths: Tensor, state: State
) -> tuple[Tensor, State]:
    order = lengths.argsort(descending=True)
    front = _at_front(lengths[order])
    sources = _sources(real, front)[:, order][front]
    if cell.recurrent_keep is not None:
        cell = cell._replace(recurrent_keep=cell.recurrent_keep[order])
    state = State(state.h[order], state.c[order])
    y, state = _loop(cell, _take(x, sources), front.sum(1).tolist(), state)
    restore = order.argsort()
    return _put(y, sources, x), State(state.h[restore], state.c[restore])


def _loop(cell: Cell, x: Tensor, sizes: list[int], state: State) -> tuple[Tensor, State]:
    if torch.is_grad_enabled():
        return run_packed(cell, x, sizes, state)
    y, length, done = x.new_empty(len(x), state.h.shape[1]), -(-LOOP_ROWS // sizes[0]), 0
    for start in range(0, len(sizes), length):
        block = sizes[start : start + length]
        rows = slice(done, done := done + sum(block))
        y[rows], state = run_packed(cell, x[rows], block, state)
    return y, state


def _at_front(lengths: Tensor) -> Tensor:
    """The mask, up to the longest row, once each row's real steps have moved to the front."""
    return torch.arange(int(lengths.max()), device=lengths.device)[:, None] < lengths


def _sources(real: Tensor, front: Tensor) -> Tensor:
    """For each step of `front`, its flat index before the move."""
    steps = real_first(real.T).T[: len(front)].long()
    return steps * real.shape[1] + _row_numbers(real[0])


def _row_numbers(step: Tensor) -> Tensor:
    return torch.arange(len(step), device=step.device)


def _take(x: Tensor, sources: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, sources)


def _put(rows: Tensor, sources: Tensor, like: Tensor) -> Tensor:
    steps, batch, _ = like.shape
    y = rows.new_zeros(steps * batch, rows.shape[1]).index_copy_(0, sources, rows)
    return y.unflatten(0, (steps, batch))
