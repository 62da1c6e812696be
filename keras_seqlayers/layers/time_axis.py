"""Where each data format keeps its batch and time axes."""

from typing import Any, TypeAlias

from keras import ops

Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]

# (batch axis, time axis)
AXES = {"channels_last": (0, 1), "channels_first": (0, 2), "time_major": (1, 0)}


def check_data_format(data_format: str) -> str:
    if not isinstance(data_format, str) or data_format not in AXES:
        raise ValueError(
            f"`data_format` must be one of {list(AXES)}. Received: data_format={data_format!r}"
        )
    return data_format


def permutation(rank: int, source: str, target: str) -> list[int]:
    """The transposition that takes a sequence from one format to another."""
    order = [axis for axis in range(rank) if axis not in AXES[source]]
    for position, axis in sorted(zip(AXES[target], AXES[source], strict=True)):
        order.insert(position, axis)
    return order


def reformat(sequence: Tensor, source: str, target: str) -> Tensor:
    if source == target:
        return sequence
    return ops.transpose(sequence, permutation(len(sequence.shape), source, target))


def reformat_shape(shape: Shape, source: str, target: str) -> Shape:
    return tuple(shape[axis] for axis in permutation(len(shape), source, target))


def mask_format(data_format: str) -> str:
    """The format of a sequence's mask, which has no feature axis to put first."""
    return "time_major" if data_format == "time_major" else "channels_last"


def length_mask(lengths: Any, sequence: Tensor, data_format: str) -> Tensor:
    """The mask of the steps within `lengths`, which is one number or one for each row."""
    batch, steps = (ops.shape(sequence)[axis] for axis in AXES[data_format])
    lengths = ops.broadcast_to(ops.cast(ops.convert_to_tensor(lengths), "int32"), (batch,))
    within = ops.arange(steps, dtype="int32")[:, None] < lengths
    return reformat(within, "time_major", mask_format(data_format))
