"""Reading, attaching and applying Keras masks inside `call`.

Keras has no public getter or setter for a tensor's mask, and under `jax.jit` it is not even an
attribute. Calling a layer is the one route that works everywhere, so two tiny layers do it.
"""

from functools import reduce
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers.layers.time_axis import AXES, Shape, Tensor, reformat
from keras_seqlayers.lstm import export


class _MaskWriter(keras.layers.Layer):
    def call(self, tensor: Tensor, mask: Tensor = None) -> Tensor:
        return tensor

    def compute_mask(self, tensor: Tensor, mask: Tensor) -> Tensor:
        return mask


class _MaskReader(keras.layers.Layer):
    def call(self, tensors: Any, mask: Any = None) -> Any:
        return mask

    def compute_mask(self, tensors: Any, mask: Any) -> None:
        return None


# The dtype is stated so that importing this module does not settle Keras's global policy.
_write_mask = _MaskWriter(name="write_mask", dtype="float32", autocast=False)
_read_mask = _MaskReader(name="read_mask", dtype="float32", autocast=False)


def mask_of(tensors: Any) -> Any:
    """The mask that a tensor carries, or None; for nested tensors, the same nest of masks."""
    return _read_mask(tensors)


def with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """A copy of `tensor` that carries `mask`, or no mask at all if that is None."""
    return attach_mask(ops.copy(tensor), mask)


def attach_mask(new_tensor: Tensor, mask: Tensor | None) -> Tensor:
    """`with_mask` without the copy, for a tensor that has no mask and that nobody else holds.

    A cast, reshape or transpose that changes nothing may return its argument: it is not new.
    """
    return new_tensor if mask is None else _write_mask(new_tensor, mask=mask)


def sizes_agree(first: Shape, second: Shape) -> bool:
    """Whether two shapes can be equal, given that some sizes are unknown or symbolic."""
    return len(first) == len(second) and all(
        a == b for a, b in zip(first, second, strict=True) if type(a) is type(b) is int
    )


def mask_shape(input_shape: Shape, data_format: str) -> Shape:
    """The batch and time sizes of a sequence, in the order that its mask has them."""
    return tuple(input_shape[axis] for axis in sorted(AXES[data_format]))


def check_mask(
    mask: Tensor | None, input_shape: Shape, data_format: str, *, nested: bool = False
) -> None:
    """Refuse a mask that does not fit the sequence. `nested` allows further axes after the two."""
    if mask is None:
        return
    expected = mask_shape(tuple(input_shape), data_format)
    received = tuple(mask.shape) if hasattr(mask, "shape") else None
    if received is None or not sizes_agree(received[:2] if nested else received, expected):
        axes = "(time, batch)" if data_format == "time_major" else "(batch, time)"
        came = f"mask={mask!r}" if received is None else f"mask.shape={received}"
        raise ValueError(
            f"`mask` must have shape {axes} = {expected} for inputs of shape "
            f"{tuple(input_shape)} with data_format={data_format!r}. Received: {came}"
        )


def fits(mask: Tensor, sequence: Tensor, data_format: str) -> bool:
    """Whether every axis of `mask` has its counterpart in `sequence`."""
    shape = tuple(sequence.shape)
    if data_format == "channels_first" and len(shape) > 2:
        shape = (shape[0], shape[2], shape[1], *shape[3:])
    return sizes_agree(tuple(mask.shape), shape[: len(mask.shape)])


def reduce_mask(mask: Tensor, rank: int = 2) -> Tensor:
    """A mask over the first `rank` axes: an entry is real if any of its elements is."""
    extra_axes = tuple(range(rank, len(mask.shape)))
    return ops.any(mask, axis=extra_axes) if extra_axes else mask


def combine(*masks: Tensor | None) -> Tensor | None:
    """What is real in all of the masks, which share their leading axes."""
    given = [mask for mask in masks if mask is not None]
    if not given:
        return None
    rank = max(len(mask.shape) for mask in given)
    return reduce(ops.logical_and, (_expand(mask, rank) for mask in given))


def align(mask: Tensor, sequence: Tensor, data_format: str = "channels_last") -> Tensor:
    """`mask` in a shape that broadcasts against `sequence`."""
    rank = len(sequence.shape)
    if data_format == "channels_first" and rank > 2:
        return reformat(_expand(mask, rank), "channels_last", data_format)
    return _expand(mask, rank)


def fill_masked(
    sequence: Tensor, mask: Tensor, data_format: str = "channels_last", value: float = 0
) -> Tensor:
    """A new tensor with `value` at masked steps. It selects, as a product would keep NaN."""
    fill = ops.zeros((), sequence.dtype) if value == 0 else ops.full((), value, sequence.dtype)
    return export.where(align(mask, sequence, data_format), sequence, fill)


def masks_for(inputs: Any, mask: Any) -> list[Tensor | None]:
    """A boolean mask or None for each of the nested inputs, given one for all or one for each."""
    count = len(tree.flatten(inputs))
    masks = tree.flatten(mask)
    if len(masks) not in (1, count) or not all(m is None or hasattr(m, "shape") for m in masks):
        raise ValueError(
            f"`mask` must be one tensor, or one for each of the {count} inputs. "
            f"Received: mask={mask!r}"
        )
    return [None if m is None else ops.cast(m, "bool") for m in masks] * (count // len(masks))


def _expand(mask: Tensor, rank: int) -> Tensor:
    for _ in range(rank - len(mask.shape)):
        mask = ops.expand_dims(mask, -1)
    return mask
