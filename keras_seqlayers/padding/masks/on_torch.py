"""Torch's CPU kernels for booleans take one entry at a time. These do the same work in vectors."""

from collections.abc import Sequence
from typing import Any

import torch

_BITS = {torch.float32: torch.int32, torch.float16: torch.int16, torch.bfloat16: torch.int16}
_FEWEST_ENTRIES = 2**15  # below this, the further calls cost more than they save


def serves(x: Any) -> bool:
    return (
        isinstance(x, torch.Tensor)
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and not torch._C._are_functorch_transforms_active()
        and x.is_cpu
        and x.dtype in _BITS
        and x.numel() >= _FEWEST_ENTRIES
    )


class KeepReal(torch.autograd.Function):
    """`where(real, x, 0)`, by clearing bits."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        context.real, bits = real, _BITS[x.dtype]
        result = torch.empty_like(torch.broadcast_tensors(x, real)[0])
        torch.bitwise_and(x.view(bits), -real.to(bits), out=result.view(bits))
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return KeepReal.jvp(context, gradient), None

    @staticmethod
    def jvp(context: Any, change: torch.Tensor, _: None = None) -> torch.Tensor:
        if serves(change) and not torch._C._functorch.is_legacy_batchedtensor(change):
            return KeepReal.apply(change, context.real)
        return torch.where(context.real, change, 0)


class RealRows:
    """Takes the real rows out of a tensor, and puts results back among zeros."""

    def __init__(self, real: torch.Tensor) -> None:
        self._count, self._indices = len(real), real.nonzero()[:, 0]

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.index_select(0, self._indices)

    def put(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.new_zeros(self._count, *rows.shape[1:]).index_add_(0, self._indices, rows)


def any_differs(x: torch.Tensor, value: float, axes: Sequence[int]) -> torch.Tensor:
    """Whether any entry along `axes` is not `value`, which is not NaN."""
    x, wanted = x.detach(), torch.tensor(value, dtype=x.dtype)
    return (x.amax(axes) != wanted) | (x.amin(axes) != wanted)
