"""What is real in a tensor, in more detail than a Keras mask can tell."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import ops

from keras_seqlayers import export, internals
from keras_seqlayers.padding import masks
from keras_seqlayers.types import Tensor


@dataclass(frozen=True, eq=False)
class RealSteps:
    """The real entries of a model's input, output or target.

    Attributes:
        masks: For each time axis, its (batch, time) mask. That of a nested axis, such as the
            characters of words, has the outer time axes in between.
        rows: Which rows have a real step anywhere in the model, if some may have none.
        follows: For each time axis that has the steps of an input: that input's mask.
        extents: For those axes, where that input's steps lie, even if a layer has masked some.
        logits: What the tensor is the softmax or the sigmoid of, if the backend keeps that.
        is_softmax: Whether its last layer is a softmax, or in a trial has proved to act as one.
    """

    masks: dict[int, Tensor] = field(default_factory=dict)
    rows: Tensor | None = None
    batch_axis: int = 0
    follows: dict[int, Tensor] = field(default_factory=dict)
    extents: dict[int, Tensor] = field(default_factory=dict)
    logits: Tensor | None = None
    is_softmax: bool = False

    @property
    def axes(self) -> list[int]:
        """The batch axis, and then the time axes from the outermost."""
        return [self.batch_axis, *sorted(self.masks, key=lambda a: (len(self.masks[a].shape), a))]

    @property
    def mask(self) -> Tensor | None:
        """The one mask over all of `axes`. Attention's scores, which have two times, have none."""
        innermost = self.masks.get(self.axes[-1])
        return None if innermost is None or len(innermost.shape) < len(self.axes) else innermost

    def entries(self, axes: list[int], rank: int) -> Tensor | None:
        """Which entries are real in a tensor of this rank that has `self.axes` at `axes`."""
        placed = [
            masks.place(mask, [*axes[: len(mask.shape) - 1], axis], rank)
            for axis, mask in zip(axes[1:], map(self.masks.get, self.axes[1:]), strict=True)
            if mask is not None
        ]
        if not placed and self.rows is not None:
            return masks.place(self.rows, axes[:1], rank)
        return masks.combine(*placed)

    def extent(self, axis: int) -> Tensor:
        """The places along an axis that the row would have if it ran alone."""
        return self.extents.get(axis, self.masks[axis])


_noted: dict[int, RealSteps] = {}


def note(tensor: Tensor, real: RealSteps) -> None:
    """Keeps `real` for as long as `tensor` lives."""
    _keep(_noted, tensor, real)


def _keep(table: dict[int, Any], tensor: Tensor, value: Any) -> None:
    # As an auxiliary result of JAX's gradient, a tensor comes out as its `primal`.
    for each in tensor, getattr(tensor, "primal", tensor):
        table[id(each)] = value
        weakref.finalize(each, table.pop, id(each), None)


def noted(tensor: Tensor) -> RealSteps | None:
    return _noted.get(id(tensor))


def logits_of(tensor: Tensor) -> Tensor | None:
    """What a tensor is the softmax or the sigmoid of, if that is known."""
    return internals.logits_of(tensor) if (real := noted(tensor)) is None else real.logits


_chains: dict[int, Any] = {}


def note_chain(output: Tensor, chain: Any) -> Tensor:
    """Keeps the paths that a CRF's output was chosen from, for its loss. Returns `output`."""
    if chain is not None:
        _keep(_chains, output, chain)
    return output


def chain_behind(output: Tensor) -> Any:
    return _chains.get(id(output))


def real_steps_of(tensor: Tensor) -> RealSteps | None:
    """What was noted for a tensor, or else what its Keras mask says."""
    return noted(tensor) or from_keras_mask(masks.any_mask_of(tensor))


def from_keras_mask(mask: Tensor | None) -> RealSteps | None:
    if mask is None:
        return None
    mask, rank = ops.cast(mask, "bool"), len(mask.shape)
    if rank == 1:
        return RealSteps(rows=mask)
    return RealSteps({axis: masks.any_except(mask, range(axis + 1)) for axis in range(1, rank)})


_finder: ContextVar[Callable[[Tensor], Tensor | None] | None] = ContextVar("finder", default=None)


@contextlib.contextmanager
def masks_from(finder: Callable[[Tensor], Tensor | None] | None) -> Iterator[None]:
    """Lets `finder` answer `mask_of`, for custom code that runs on tensors with no Keras mask."""
    token = _finder.set(finder)
    try:
        yield
    finally:
        _finder.reset(token)


@export.uncompiled
def mask_of(tensor: Tensor) -> Tensor | None:
    """Returns the mask of a sequence, which is true at its real steps.

    Use it in the `call`, `compute_loss` and `train_step` of a `Model` subclass, on the inputs, the
    targets, the outputs and the tensors in between.

    Args:
        tensor: A tensor of the backend.

    Returns:
        A boolean tensor of shape (batch, time), with one more axis for each nested time axis. It
        is None if the tensor is no sequence, or if nothing in the model masks steps.

    Example:
        >>> sequences = MaskZero()(np.array([[[1.0], [2.0], [0.0]]]))
        >>> keras.ops.convert_to_numpy(mask_of(sequences)).tolist()
        [[True, True, False]]
    """
    if isinstance(tensor, keras.KerasTensor):
        raise ValueError(
            "A symbolic tensor has no mask to read yet. Call `mask_of` in the `call` of a layer or "
            f"model. Received: tensor={tensor}"
        )
    if (finder := _finder.get()) is not None:
        return finder(tensor)
    mask, real = masks.any_mask_of(tensor), noted(tensor)
    return real.mask if mask is None and real else mask
