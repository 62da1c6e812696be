"""Reading, attaching and applying Keras masks inside `call`."""

import contextlib
import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlayers import export, internals
from keras_seqlayers.lstm import accelerators
from keras_seqlayers.padding.masks.formats import AXES
from keras_seqlayers.types import Shape, Tensor


def mask_of(tensors: Any) -> Any:
    """The mask that a tensor carries, or None; for nested tensors, the same nest of masks."""
    if isinstance(tensors, list | tuple | dict):
        return tree.map_structure(internals.get_keras_mask, tensors)
    return internals.get_keras_mask(tensors)


_zero_padded: dict[int, Tensor] = {}


def note_zero_padded(output: Tensor, mask: Tensor) -> None:
    """Notes that one of our layers gave `output` this mask, and left nothing but zeros under it."""
    _zero_padded[id(output)] = mask
    weakref.finalize(output, _zero_padded.pop, id(output), None)


def mask_of_zero_padded(tensor: Tensor) -> Tensor | None:
    """That mask. It survives `MultiHeadAttention`, which deletes those on its arguments."""
    return _zero_padded.get(id(tensor))


def any_mask_of(tensor: Tensor) -> Tensor | None:
    mask = mask_of(tensor)
    return mask_of_zero_padded(tensor) if mask is None else mask


def with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """A copy of `tensor` that carries `mask`, or no mask at all if that is None."""
    return attach_mask(ops.copy(tensor), mask)


def attach_mask(new_tensor: Tensor, mask: Tensor | None) -> Tensor:
    """`with_mask` without the copy, for a tensor that has no mask and that nobody else holds.

    A cast, reshape or transpose that changes nothing may return its argument: it is not new.
    """
    if mask is not None:
        internals.set_keras_mask(new_tensor, mask)
    return new_tensor


@contextlib.contextmanager
def keeping_masks() -> Iterator[None]:
    """A model connects its layers as it is built, and they warn of masks that a wrapper keeps."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not support masking")
        yield


def sizes_agree(first: Shape, second: Shape) -> bool:
    """Whether two shapes can be equal, given that some sizes are unknown or symbolic."""
    return len(first) == len(second) and all(
        a == b for a, b in zip(first, second, strict=True) if type(a) is type(b) is int
    )


def check_mask(
    mask: Tensor | None,
    input_shape: Shape,
    data_format: str,
    spanned: Sequence[int] = (),
    *,
    nested: bool = False,
) -> None:
    """Refuse a mask that does not fit the sequence. `nested` allows further axes after the two."""
    if mask is None:
        return
    expected = tuple(input_shape[axis] for axis in spanned or sorted(AXES[data_format]))
    received = tuple(mask.shape) if hasattr(mask, "shape") else None
    if received is None or not sizes_agree(received[:2] if nested else received, expected):
        axes = "(time, batch)" if data_format == "time_major" else "(batch, time)"
        came = f"mask={mask!r}" if received is None else f"mask.shape={received}"
        raise ValueError(
            f"`mask` must have shape {axes} = {expected} for inputs of shape "
            f"{tuple(input_shape)} with data_format={data_format!r}. Received: {came}"
        )


def combine(*masks: Tensor | None) -> Tensor | None:
    """What is real in all of the masks, which share their leading axes."""
    given = [mask for mask in masks if mask is not None]
    if not given:
        return None
    rank = max(len(mask.shape) for mask in given)
    return reduce(ops.logical_and, (place(m, range(len(m.shape)), rank) for m in given))


def place(mask: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    """`mask` in a shape that broadcasts against a tensor in which its axes are these."""
    order = sorted(range(len(axes)), key=axes.__getitem__)
    mask = mask if order == sorted(order) else ops.transpose(mask, order)
    for axis in range(rank):
        mask = mask if axis in axes else ops.expand_dims(mask, axis)
    return mask


def fill(tensor: Tensor, real: Tensor, value: float = 0) -> Tensor:
    """A new tensor with `value` where `real` is false. It selects, as a product would keep NaN."""
    if value == 0 and (fast := accelerator_for(tensor)) and ops.is_tensor(real) and real.is_cpu:
        return fast.KeepReal.apply(tensor, real)
    filler = ops.zeros((), tensor.dtype) if value == 0 else ops.full((), value, tensor.dtype)
    return export.where(real, tensor, filler)


def accelerator_for(tensor: Tensor) -> Any:
    """The module `on_torch`, if it serves this tensor."""
    if keras.backend.backend() != "torch" or not accelerators.are_enabled():
        return None
    from keras_seqlayers.padding.masks import on_torch

    return on_torch if on_torch.serves(tensor) else None


def is_plainly_packed(mask: Tensor, sequence: Tensor) -> bool:
    """Whether no real step follows padding, where to look is cheaper than to move `sequence`."""
    return bool(accelerator_for(sequence)) and not (mask[..., 1:] > mask[..., :-1]).any()


def steps_other_than(value: float, inputs: Tensor, axes: Sequence[int]) -> Tensor:
    """Whether any entry is not `value`, for each place along these axes, in this order."""
    others = [axis for axis in range(len(inputs.shape)) if axis not in axes]
    if others and not math.isnan(value) and (fast := accelerator_for(inputs)):
        found = fast.any_differs(inputs, value, others)
        return any_except(found, [sorted(axes).index(axis) for axis in axes])
    return any_except(_differs(inputs, value), axes)


def _differs(inputs: Tensor, value: float) -> Tensor:
    """Where `inputs` is not `value`, compared in its own dtype. NaN matches NaN."""
    dtype = keras.backend.standardize_dtype(inputs.dtype)
    if keras.backend.is_float_dtype(dtype):
        if math.isnan(value):
            return ops.equal(inputs, inputs)
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= value <= high or value != int(value):
            return ops.ones_like(inputs, dtype="bool")  # a cast turns -1 into 255, or 0.5 into 0
    return ops.not_equal(inputs, ops.convert_to_tensor(np.array(value, dtype), dtype))


def any_except(flags: Tensor, axes: Sequence[int]) -> Tensor:
    """Whether any flag is set, for each place along these axes, which come out in this order."""
    others = [axis for axis in range(len(flags.shape)) if axis not in axes]
    flags = ops.any(flags, axis=others) if others else flags
    order = [sorted(axes).index(axis) for axis in axes]
    return flags if order == sorted(order) else ops.transpose(flags, order)


def masks_for(inputs: Any, mask: Any) -> list[Tensor | None]:
    """A boolean mask or None for each of the nested inputs, given one for all or one for each."""
    count = len(tree.flatten(inputs))
    masks = tree.flatten(mask)
    if len(masks) not in (1, count) or not all(m is None or hasattr(m, "shape") for m in masks):
        raise ValueError(
            f"`mask` must be one tensor, or one for each of the {count} inputs. "
            f"Received: mask={mask!r}"
        )
    return [_as_bool(mask) for mask in masks] * (count // len(masks))


def _as_bool(mask: Tensor | None) -> Tensor | None:
    is_done = mask is None or (
        keras.backend.standardize_dtype(mask.dtype) == "bool" and not isinstance(mask, np.ndarray)
    )
    return mask if is_done else ops.cast(mask, "bool")
