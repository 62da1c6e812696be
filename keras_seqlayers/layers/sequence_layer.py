"""The base of the public layers that take sequences."""

from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.layers.lstm_checks import check_lengths
from keras_seqlayers.layers.migration import MigratedLayer
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.boundary import Boundary, carries_mask
from keras_seqlayers.padding.errors import describe
from keras_seqlayers.padding.masks.formats import AXES, length_mask, mask_axes, mask_format
from keras_seqlayers.padding.plan.plans import activity_loss
from keras_seqlayers.padding.plan.run import is_in_plan
from keras_seqlayers.padding.plan.steps import Site, Step, tensors_in
from keras_seqlayers.padding.plan.stock import entry_padding_value
from keras_seqlayers.padding.plan.timelines import BATCH, GIVEN, Axis, Layout, Timeline
from keras_seqlayers.padding.unwrapped import lost_masks, nested_models, upstream
from keras_seqlayers.types import Tensor

_MASK_ARGUMENTS = ("mask", "sequences_mask")


class SequenceLayer(MigratedLayer):
    """A layer that knows where its input keeps batch and time, as Keras's `__call__` does not."""

    data_format: str
    sequence_index = 0  # which of the flat inputs has the steps

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._boundary = Boundary()

    def padding_rule(self, site: Site) -> Step:
        """The layer's rule: what it does with time, and how it runs inside a wrapper."""
        raise NotImplementedError

    def mask_axes(self, rank: int) -> list[int]:
        """The axes of an input that those of its mask, nested or not, stand for."""
        return mask_axes(self.data_format, rank)

    def found_padding(self, inputs: Any, is_masked: bool) -> Tensor | None:
        """The (batch, time) mask of the steps that the layer finds real by their values."""
        return None

    def mask_on(self, sequence: Tensor, given: Tensor | None) -> Tensor | None:
        """The mask that was passed, else the one that `sequence` has or had."""
        return masks.any_mask_of(sequence) if given is None else given

    @internals.keeping_weights
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras passes a mask on only if it came by keyword.
        names = self.call_signature_parameters
        kwargs = dict(zip(names, args, strict=False)) | kwargs
        if names[0] not in kwargs or len(args) > len(names):
            return super().__call__(*args, **kwargs)  # which names the mistake
        inputs = kwargs.pop(names[0])
        self._refuse_ragged(inputs)
        self._check_numpy_lengths(inputs, kwargs.get("sequence_length"))
        if any(isinstance(x, keras.KerasTensor) for x in tree.flatten(inputs)):
            return self._call_in_graph(inputs, kwargs)
        if (lost := nested_models.mask_in_nested_model(self)) is not None:
            kwargs["mask"] = lost
        if not is_in_plan():
            self._check_custom_code(inputs, kwargs)
        if self.activity_regularizer is None:
            outputs = super().__call__(inputs, **self.keras_arguments(kwargs))
        else:
            outputs = self._call_and_charge(inputs, kwargs)
        for output in tree.flatten(outputs):
            if (mask := masks.mask_of(output)) is not None:
                masks.note_zero_padded(output, mask)
        return outputs

    def _check_custom_code(self, inputs: Any, kwargs: dict[str, Any]) -> None:
        """Refuses a sequence whose mask the code around this call has lost."""
        tensors, axes = tensors_in(inputs)[self.sequence_index :], AXES[self.data_format]
        if not tensors or len(tensors[0].shape) <= max(axes):
            return
        grid = tuple(tensors[0].shape[axis] for axis in axes)
        given = tree.flatten([kwargs.get(key) for key in (*_MASK_ARGUMENTS, "sequence_length")])
        if any(masks.any_mask_of(x) is not None for x in tensors):
            return
        if any(each is not None for each in given):
            lost_masks.note_given_mask(grid)
        elif entry_padding_value(self, is_masked=True) is None:
            finds_padding = entry_padding_value(self) is not None
            lost_masks.refuse_lost_mask(describe(self), tensors[0], grid, self, finds_padding)

    def keras_arguments(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments in the form that `call` takes."""
        return kwargs

    def _call_in_graph(self, inputs: Any, kwargs: dict[str, Any]) -> Any:
        """Takes the masks from upstream, refuses what cannot be right, and marks the outputs."""
        sequences = tree.flatten(inputs)
        given = next((kwargs[key] for key in _MASK_ARGUMENTS if kwargs.get(key) is not None), None)
        if given is None and all(isinstance(x, keras.KerasTensor) for x in sequences):
            wired = [upstream.mask_for(self, x) for x in sequences]
            carried = list(map(internals.symbolic_mask, sequences))
            given = [
                theirs if ours is None else ours
                for ours, theirs in zip(wired, carried, strict=True)
            ]
            if any(mask is not None for mask in wired):
                kwargs["mask"] = given if len(given) > 1 else given[0]
        for sequence, mask in zip(sequences, tree.flatten(given), strict=False):
            upstream.word_refusal(self, sequence, mask)
        outputs = super().__call__(inputs, **self.keras_arguments(kwargs))

        arguments = inputs, layer_arguments(kwargs)
        tensors = tensors_in(arguments)
        given = [
            *masks.masks_for(inputs, given),
            *map(internals.symbolic_mask, tensors[len(sequences) :]),
        ]
        ranks = [
            self.usable_rank(x, mask, index)
            for index, (x, mask) in enumerate(zip(tensors, given, strict=True))
        ]
        gives = self._boundary.entry(self, self.padding_rule, arguments, ranks).plan.gives
        timelines = upstream.followed(sequences[self.sequence_index]).layout.timelines.values()
        grid = next((timeline.grid for timeline in timelines), GIVEN)
        for output, layout, axes in zip(
            tree.flatten(outputs), gives, self.time_in(outputs), strict=True
        ):
            upstream.note_output(
                output, layout.home, axes, grid, carries_mask(self, layout, output.dtype)
            )
        return outputs

    def usable_rank(self, tensor: Tensor, mask: Tensor | None, index: int) -> int | None:
        """A state may carry the echo of a sequence's mask, which says nothing about it."""
        is_state = index and len(tensor.shape) < 3 and keras.backend.is_float_dtype(tensor.dtype)
        return None if mask is None or is_state else len(mask.shape)

    def time_in(self, outputs: Any) -> list[Layout | None]:
        """Where each flat output has its batch and time, masked or not, if that is plain to see."""
        is_plain = getattr(self, "return_sequences", True) and getattr(
            self, "merges_time", not hasattr(self, "layer")
        )
        batch_axis, time_axis = AXES[self.data_format]
        roles: dict[int, Axis] = {batch_axis: BATCH, time_axis: Timeline()}
        return [
            Layout(tuple(map(roles.get, range(y.ndim)))) if is_plain and y.ndim > 2 else None
            for y in tree.flatten(outputs)
        ]

    def _call_and_charge(self, inputs: Any, kwargs: dict[str, Any]) -> Any:
        """Keras would divide the activity loss by the first axis: it has empty rows, or is time."""
        inputs = tree.map_structure(
            lambda x: x if ops.is_tensor(x) else ops.convert_to_tensor(x), inputs
        )
        if not self.built:
            self.build(tree.map_structure(lambda x: tuple(x.shape), inputs))
        outputs = internals.variant(self, activity_regularizer=None)(inputs, **kwargs)
        first, axes = tree.flatten(inputs)[self.sequence_index], AXES[self.data_format]
        sizes = [ops.shape(first)[axis] for axis in axes]
        mask = self.mask_on(first, masks.masks_for(inputs, kwargs.get("mask"))[self.sequence_index])
        found = [self.found_padding(inputs, mask is not None)]
        if mask is not None:
            found.append(
                masks.any_except(ops.cast(mask, "bool"), AXES[mask_format(self.data_format)])
            )
        if kwargs.get("sequence_length") is not None:
            found.append(length_mask(kwargs["sequence_length"], *sizes))
        real = masks.combine(*found)
        count = sizes[0] if real is None else ops.sum(ops.cast(ops.any(real, axis=1), "int32"))
        for output in filter(ops.is_tensor, tree.flatten(outputs)):
            self.add_loss(activity_loss(self.activity_regularizer, output, count))
        return outputs

    def _refuse_ragged(self, inputs: Any) -> None:
        if any(map(_is_ragged, tree.flatten(inputs))):
            raise ValueError(
                f"{type(self).__name__} takes padded batches, not ragged tensors. Pad the rows to "
                "one length, as `x.to_tensor()` does, and mark the padding with `MaskZero` or "
                "give BlockLSTM `sequence_length=x.row_lengths()`."
            )

    def _check_numpy_lengths(self, inputs: Any, lengths: Any) -> None:
        # `call` gets them as a tensor, whose values cannot be read in a graph.
        if isinstance(lengths, np.ndarray | np.generic):
            shape = getattr(inputs, "shape", ())
            if len(shape) == 3 and "sequence_length" in self.call_signature_parameters:
                batch, steps = (shape[axis] for axis in AXES[self.data_format])
                check_lengths(np.asarray(lengths), steps, batch)


def _is_ragged(x: Any) -> bool:
    """As a symbolic tensor, TensorFlow and Torch each say it."""
    return any(getattr(x, name, False) for name in ("ragged", "ragged_rank", "is_nested"))


def layer_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments that a rule sees: neither masks nor the training mode."""
    merged = {**kwargs, **(kwargs.get("layer_options") or {})}
    hidden = (*_MASK_ARGUMENTS, "training", "layer_options")
    return {key: value for key, value in merged.items() if key not in hidden}
