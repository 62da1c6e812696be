"""Where each data format keeps its batch and time axes."""

from typing import Any

from keras import ops

from keras_seqlayers.types import Shape, Tensor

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


def mask_axes(data_format: str, rank: int) -> list[int]:
    """The axes of a sequence that those of a mask, nested or not, stand for."""
    return [axis for axis in range(rank) if (data_format, axis) != ("channels_first", 1)]


def length_mask(lengths: Any, batch: Any, steps: Any) -> Tensor:
    """The (batch, time) mask of the steps within `lengths`: one number, or one for each row."""
    lengths = ops.cast(ops.convert_to_tensor(lengths), "int32")
    lengths = ops.squeeze(lengths, 1) if len(lengths.shape) == 2 else lengths
    return ops.arange(steps, dtype="int32") < ops.broadcast_to(lengths, (batch,))[:, None]
