"""One call of a layer inside a wrapper, and the masks that go in and come out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras import ops, tree
from keras.layers import Layer

from keras_seqlayers.layers.inner_layer import (
    GLOBAL_POOLING,
    input_format,
    restarts_time,
    reverses_time,
    sequence_outputs,
)
from keras_seqlayers.layers.masks import combine, fits, mask_of, sizes_agree, with_mask
from keras_seqlayers.layers.time_axis import AXES, Tensor, mask_format


@dataclass
class Padding:
    """What the enclosing wrappers know about the padding, beyond the masks on the tensors."""

    data_format: str = "channels_last"
    batch_size: Any = 1  # how many sequences have a real step
    real_rows: Tensor | None = None  # where time is folded into the batch, the rows that count
    # Arithmetic such as `x + y` drops masks. Where only one sequence flows through the wrapped
    # layer, a layer that gets it bare takes the mask that the layer before it gave.
    one_sequence: bool = True
    latest_mask: Tensor | None = None


@dataclass
class Call:
    """A call that is about to be made, with its first argument and that argument's mask."""

    layer: Layer
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    padding: Padding
    own_mask: Callable[[Any, Any], Any]  # the layer's `compute_mask`

    def __post_init__(self) -> None:
        names = self.layer.call_signature_parameters
        if not self.args and names[0] in self.kwargs:
            self.args = (self.kwargs.pop(names[0]),)
        self.inputs: Any = self.args[0] if self.args else None
        self.takes_mask = "mask" in names[len(self.args) :]
        self.masks = self._given_masks()
        flat, masks = tree.flatten(self.inputs), tree.flatten(self.masks)
        if len(masks) == len(flat) and any(mask is None for mask in masks):
            masks = [
                self.dropped_mask(x) if m is None else m for x, m in zip(flat, masks, strict=True)
            ]
            self.masks = tree.pack_sequence_as(self.inputs, masks)
        first = next((mask for mask in tree.flatten(self.masks) if mask is not None), None)
        self.mask = None if first is None else ops.cast(first, "bool")

    def _given_masks(self) -> Any:
        passed, attached = self.kwargs.get("mask"), mask_of(self.inputs)
        if passed is None or passed is attached:
            return attached  # Keras passes it only when there is no other tensor argument
        # A mask that is wired into a model's graph knows nothing of the wrapper's.
        both = ops.is_tensor(passed) and ops.is_tensor(attached)
        if both and sizes_agree(tuple(passed.shape), tuple(attached.shape)):
            return combine(ops.cast(passed, "bool"), ops.cast(attached, "bool"))
        return passed

    def dropped_mask(self, sequence: Tensor) -> Tensor | None:
        """The mask for an argument that came without one. See `Padding.latest_mask`."""
        mask, scope_format = self.padding.latest_mask, self.padding.data_format
        data_format = input_format(self.layer) or scope_format
        if mask is None or len(getattr(sequence, "shape", ())) < 3:
            return None
        if len(mask.shape) != 2 or mask_format(data_format) != mask_format(scope_format):
            return None
        return _if_same_steps(mask, sequence, data_format)

    @property
    def data_format(self) -> str:
        """The format of a convolution's or pooling's input, whose first spatial axis is time."""
        return getattr(self.layer, "data_format", "channels_last")

    def run(self, inputs: Any, mask: Any = None) -> Any:
        """Make the call with another first argument, and with `mask` if the layer takes one."""
        kwargs = {**self.kwargs, "mask": mask} if self.takes_mask else self.kwargs
        return self.method(inputs, *self.args[1:], **kwargs)

    def as_usual(self) -> Any:
        return self.with_own_masks(self.method(*self.args, **self.kwargs))

    def with_own_masks(self, outputs: Any) -> Any:
        return with_missing_masks(outputs, tree.flatten(self.own_mask(self.inputs, self.masks)))

    def remember_mask(self, outputs: Any) -> None:
        output = tree.flatten(outputs)[0]
        # A summary of the sequence changes nothing for the branches that still hold its steps.
        summary = len(getattr(output, "shape", ())) < 3 or isinstance(self.layer, GLOBAL_POOLING)
        if self.padding.one_sequence and not (summary and mask_of(output) is None):
            forgotten = reverses_time(self.layer)  # the next operation may flip it back
            self.padding.latest_mask = None if forgotten else mask_of(output)


def with_missing_masks(outputs: Any, masks: list[Tensor | None]) -> Any:
    """`outputs`, where each flat one that has no mask gets its entry of `masks`."""
    flat = tree.flatten(outputs)
    for index, (output, mask) in enumerate(zip(flat, masks, strict=False)):
        if mask is not None and output is not None and mask_of(output) is None:
            flat[index] = with_mask(output, mask)
    return tree.pack_sequence_as(outputs, flat)


def carried_masks(layer: Layer, outputs: Any, mask: Tensor, data_format: str) -> list[Tensor]:
    """For each flat output, the input's mask if that output still has the input's steps."""
    if restarts_time(layer):
        return [None] * len(tree.flatten(outputs))
    if reverses_time(layer):
        mask = ops.flip(mask, AXES[mask_format(data_format)][1])
    return [
        _if_same_steps(mask, output, data_format) if is_sequence else None
        for output, is_sequence in zip(
            tree.flatten(outputs), sequence_outputs(layer, outputs), strict=True
        )
    ]


def _if_same_steps(mask: Tensor, sequence: Tensor, data_format: str) -> Tensor | None:
    """`mask` if `sequence` has its length, and otherwise one that masks nothing, or None."""
    if not fits(mask, sequence, data_format):
        return None
    mask_axis, time_axis = AXES[mask_format(data_format)][1], AXES[data_format][1]
    if len(sequence.shape) == 2 or None not in (mask.shape[mask_axis], sequence.shape[time_axis]):
        return mask
    # In a TensorFlow graph the two lengths can be compared only when it runs.
    had, has = ops.shape(mask)[mask_axis], ops.shape(sequence)[time_axis]
    resized = ops.take(mask, ops.minimum(ops.arange(has, dtype="int32"), had - 1), mask_axis)
    return ops.logical_or(resized, ops.not_equal(had, has))


def spread(real_rows: Tensor, tensor: Tensor) -> Tensor:
    """The row mask for `tensor`, into whose first axis further axes may have been folded."""
    rows, size = ops.shape(real_rows)[0], ops.shape(tensor)[0]
    if type(rows) is type(size) is int and rows == size:
        return real_rows
    repeats = ops.maximum(ops.floor_divide(size, ops.maximum(rows, 1)), 1)
    index = ops.floor_divide(ops.arange(size, dtype="int32"), repeats)
    return ops.take(real_rows, ops.minimum(index, rows - 1), axis=0)
