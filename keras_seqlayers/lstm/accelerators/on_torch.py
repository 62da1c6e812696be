"""Torch: its fused kernel (cuDNN on a GPU) where the options allow, else a loop of native ops.

Neither takes a mask, so each row's real steps are moved to the front and put back afterwards.
"""

import torch

from keras_seqlayers.lstm.accelerators.torch_loop import run_packed
from keras_seqlayers.lstm.equations import Cell, State, Tensor

ROWS_AT_ONCE = 2048  # of gates, when no gradient will need them
SATURATING = 1e9  # a pre-activation that makes a gate exactly 0 or 1


def serves(x: Tensor) -> bool:
    return not (x.is_meta or torch.jit.is_tracing() or torch.compiler.is_exporting())


@torch.compiler.disable  # it would unroll the loop, and again for every length
def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, training: bool
) -> tuple[Tensor, State]:
    plain = cell.peephole is None and cell.clip is None and cell.recurrent_keep is None
    if real is None or real.all():
        if plain:
            return _fused(cell, x, state)
        y, state = _loop(cell, x.flatten(0, 1), [x.shape[1]] * len(x), state)
        return y.unflatten(0, x.shape[:2]), state
    if not real.any():
        # Nothing changes, but every weight still needs its gradient of zero.
        zero = sum(tensor[:0].sum() for tensor in (*cell.weights, x, *state))
        return zero.expand(len(x), *state.h.shape).clone(), State(state.h + zero, state.c + zero)
    return (_fused_ragged if plain else _loop_ragged)(cell, x, real[..., 0], state)


def _fused(cell: Cell, x: Tensor, state: State) -> tuple[Tensor, State]:
    kernels = [cell.kernel.T.contiguous(), cell.recurrent_kernel.T.contiguous()]
    weights = [*kernels, cell.bias, torch.zeros_like(cell.bias)]
    y, h, c = torch.lstm(
        x,
        [state.h[None], state.c[None]],
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=False,
    )
    return y, State(h[0], c[0])


def _fused_ragged(cell: Cell, x: Tensor, real: Tensor, state: State) -> tuple[Tensor, State]:
    """An extra feature marks padding, where it shuts the input gate and opens the forget gate."""
    lengths = real.sum(0)
    sources, front = _to_front(real, lengths)
    padding = ~front[..., None]
    moved = _take(x, sources.flatten()).unflatten(0, front.shape).masked_fill_(padding, 0)
    holding = x.new_tensor([-SATURATING, SATURATING, 0, 0]).repeat_interleave(state.h.shape[1])
    cell = cell._replace(kernel=torch.cat([cell.kernel, holding[None]]))
    y, final = _fused(cell, torch.cat([moved, padding], -1), state)
    last = y[(lengths - 1).clamp(min=0), torch.arange(len(lengths), device=x.device)]
    h = torch.where(lengths[:, None] > 0, last, state.h)
    return _put(y.masked_fill(padding, 0).flatten(0, 1), sources.flatten(), x), State(h, final.c)


def _loop_ragged(cell: Cell, x: Tensor, real: Tensor, state: State) -> tuple[Tensor, State]:
    lengths = real.sum(0)
    order = lengths.argsort(descending=True)
    sources, front = (part[:, order] for part in _to_front(real, lengths))
    sources = sources[front]
    if cell.recurrent_keep is not None:
        cell = cell._replace(recurrent_keep=cell.recurrent_keep[order])
    state = State(state.h[order], state.c[order])
    y, state = _loop(cell, _take(x, sources), front.sum(1).tolist(), state)
    restore = order.argsort()
    return _put(y, sources, x), State(state.h[restore], state.c[restore])


def _loop(cell: Cell, x: Tensor, sizes: list[int], state: State) -> tuple[Tensor, State]:
    if torch.is_grad_enabled():
        return run_packed(cell, x, sizes, state)
    y, length, done = x.new_empty(len(x), state.h.shape[1]), -(-ROWS_AT_ONCE // sizes[0]), 0
    for start in range(0, len(sizes), length):
        block = sizes[start : start + length]
        rows = slice(done, done := done + sum(block))
        y[rows], state = run_packed(cell, x[rows], block, state)
    return y, state


def _to_front(real: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """With real steps moved to the front: each step's flat index before, and whether it is real."""
    longest, batch = int(lengths.max()), len(lengths)
    steps = (~real).argsort(dim=0, stable=True)[:longest]
    front = torch.arange(longest, device=real.device)[:, None] < lengths
    return steps * batch + torch.arange(batch, device=real.device), front


def _take(x: Tensor, sources: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, sources)


def _put(rows: Tensor, sources: Tensor, like: Tensor) -> Tensor:
    steps, batch, _ = like.shape
    y = rows.new_zeros(steps * batch, rows.shape[1]).index_copy_(0, sources, rows)
    return y.unflatten(0, (steps, batch))
