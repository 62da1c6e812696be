"""Torch's loop for the options that its fused kernel lacks: few ops a step, all in place.

Sequences are packed: only real steps are stored, step after step, with the longest rows first.
The rows of one step are then the first rows of the step before, and no mask is needed.
"""

from typing import Any

import torch
from keras import activations

from keras_seqlayers.lstm.equations import Cell, Form, State
from keras_seqlayers.lstm.slopes import SLOPES, Function
from keras_seqlayers.lstm.wanted import NO_SECOND_ORDER
from keras_seqlayers.types import Tensor


def run_packed(cell: Cell, x: Tensor, sizes: list[int], state: State) -> tuple[Tensor, State]:
    """The packed `h` and the final state, for packed `x` with `sizes[t]` rows at step t."""
    tensors = (*cell[:5], x, *state)
    hs, cs = _Recurrence.apply(cell.form, sizes, *tensors)
    batch = len(state.h)
    rows = torch.arange(batch, device=x.device)
    counts = torch.tensor([batch, *sizes], device=x.device)
    lengths = torch.searchsorted(-counts[1:], -rows)
    last = (counts.cumsum(0) - counts)[lengths] + rows
    return hs[batch:], State(hs[last], cs[last])


class _Recurrence(torch.autograd.Function):
    """Gives the initial `h` and `c`, followed by the packed ones."""

    @staticmethod
    def forward(ctx: Any, form: Form, sizes: list[int], *tensors: Tensor) -> Any:
        cell, (x, h, c) = Cell(*tensors[:5])._replace(form=form), tensors[5:]
        gates = torch.addmm(cell.bias, x, cell.kernel)
        hs, cs = (torch.cat([first, first.new_empty(len(x), first.shape[1])]) for first in (h, c))
        _advance(cell, sizes, gates, hs, cs)
        ctx.form, ctx.sizes = form, sizes
        ctx.save_for_backward(*tensors[:5], x, gates, hs, cs)
        return hs, cs

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, dhs: Tensor, dcs: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(NO_SECOND_ORDER)
        *weights, x, gates, hs, cs = ctx.saved_tensors
        cell, batch = Cell(*weights)._replace(form=ctx.form), len(hs) - len(x)
        previous, rows = _previous_rows(batch, ctx.sizes, x.device)
        h, c, cs = hs.index_select(0, previous), cs.index_select(0, previous), cs[batch:]
        dhs, dcs = (d.clone(memory_format=torch.contiguous_format) for d in (dhs, dcs))
        dz = _retreat(cell, ctx.sizes, _slopes(cell, gates, c, cs), dhs, dcs)

        if cell.recurrent_keep is not None:
            h *= cell.recurrent_keep[rows]
        peephole = None
        if cell.peephole is not None:
            dz_i, dz_f, _, dz_o = dz.chunk(4, 1)
            peephole = torch.stack([(dz_i * c).sum(0), (dz_f * c).sum(0), (dz_o * cs).sum(0)])
        *_, needs_dx, _, _ = ctx.needs_input_grad
        dx = dz @ cell.kernel.T if needs_dx else None
        weights = [x.T @ dz, h.T @ dz, dz.sum(0), peephole, None]
        return None, None, *weights, dx, dhs[:batch], dcs[:batch]


def _advance(cell: Cell, sizes: list[int], gates: Tensor, hs: Tensor, cs: Tensor) -> None:
    """Fill `hs` and `cs`, and turn the projected inputs in `gates` into the activated gates."""
    peephole, keep, batch = cell.peephole, cell.recurrent_keep, len(hs) - len(gates)
    blocks = gates.unflatten(1, (4, -1))
    views = (gates, blocks[:, :2], *blocks.unbind(1), hs[batch:], cs[batch:])
    peephole_if, peephole_o = (None, None) if peephole is None else (peephole[:2], peephole[2])
    h, c = hs[:batch], cs[:batch]
    activate, gate = _in_place(cell.form.activation), _in_place(cell.form.gate)
    for size, z, i_f, i, f, ci, o, new_h, new_c in zip(
        sizes, *(view.split(sizes) for view in views), strict=True
    ):
        if size < h.shape[0]:
            h, c = h[:size], c[:size]
        z.addmm_(h if keep is None else h * keep[:size], cell.recurrent_kernel)
        if peephole is not None:
            i_f.addcmul_(c.unsqueeze(1), peephole_if)
        gate(i_f)
        activate(ci)
        c = torch.mul(f, c, out=new_c).addcmul_(i, ci)
        if cell.form.clip is not None:
            c.clamp_(-cell.form.clip, cell.form.clip)
        if peephole is not None:
            o.addcmul_(c, peephole_o)
        h = activate(new_h.copy_(c)).mul_(gate(o))


def _in_place(function: Function) -> Function:
    native = {activations.tanh: torch.tanh_, activations.sigmoid: torch.sigmoid_}
    return native.get(function, lambda x: x.copy_(function(x)))


def _slopes(cell: Cell, gates: Tensor, c: Tensor, cs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each step's local derivatives, which do not have to wait for the loop.

    They are: of `cs` by z_i, z_f and z_c with that of `h` by z_o; of `h` by `cs`; of `cs` by `c`.
    """
    i, f, ci, o = gates.chunk(4, 1)
    slope, co = SLOPES[cell.form.activation], cell.form.activation(cs)
    by_z = SLOPES[cell.form.gate](gates)
    by_i, by_f, by_ci, by_o = by_z.chunk(4, 1)
    by_i *= ci
    by_f *= c
    by_o *= co
    torch.mul(i, slope(ci), out=by_ci)
    h_by_cs, cs_by_c = o * slope(co), f.clone()
    if cell.peephole is not None:
        h_by_cs.addcmul_(by_o, cell.peephole[2])
        cs_by_c.addcmul_(by_i, cell.peephole[0]).addcmul_(by_f, cell.peephole[1])
    if cell.form.clip is not None:
        inside = cs.abs().lt_(cell.form.clip)
        by_z.unflatten(1, (4, -1))[:, :3].mul_(inside.unsqueeze(1))
        cs_by_c *= inside
    return by_z, h_by_cs, cs_by_c


def _retreat(cell: Cell, sizes: list[int], slopes: Any, dhs: Tensor, dcs: Tensor) -> Tensor:
    """Add to `dhs` and `dcs` what later steps contribute, and return the gradient of z."""
    dz, h_by_cs, cs_by_c = slopes
    blocks, keep = dz.unflatten(1, (4, -1)), cell.recurrent_keep
    transposed = cell.recurrent_kernel.T.contiguous()
    dh, dc = (d.split([len(dhs) - len(dz), *sizes]) for d in (dhs, dcs))
    views = (view.split(sizes) for view in (dz, blocks[:, :3], blocks[:, 3], h_by_cs, cs_by_c))
    steps = zip(sizes, dh, dc, dh[1:], dc[1:], *views, strict=False)
    for size, dh_before, dc_before, dh, dc, z, z_ifc, z_o, by_cs, by_c in reversed(list(steps)):
        if size < dh_before.shape[0]:
            dh_before, dc_before = dh_before[:size], dc_before[:size]
        dc.addcmul_(dh, by_cs)
        z_ifc.mul_(dc.unsqueeze(1))
        z_o.mul_(dh)
        dc_before.addcmul_(dc, by_c)
        if keep is None:
            dh_before.addmm_(z, transposed)
        else:
            dh_before.addcmul_(z @ transposed, keep[:size])
    return dz


def _previous_rows(batch: int, sizes: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each packed step, where the state before it lies, and its row in the batch."""
    counts = torch.tensor([batch, *sizes], device=device)
    starts = counts.cumsum(0) - counts
    steps = torch.repeat_interleave(counts[1:])
    rows = torch.arange(batch, batch + len(steps), device=device) - starts[steps + 1]
    return starts[steps] + rows, rows
