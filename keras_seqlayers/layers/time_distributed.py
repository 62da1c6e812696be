"""A layer that applies another layer to every step of a sequence."""

from functools import reduce
from typing import Any

import keras
from keras import ops, tree
from keras.layers import Layer

from keras_seqlayers.layers.container import symbolic_like
from keras_seqlayers.layers.folding import StandIn, fold, fold_shape, unfold, unfold_shape
from keras_seqlayers.layers.inner_call import Padding
from keras_seqlayers.layers.inner_layer import (
    check_layer,
    ends_time,
    entry_mask,
    input_format,
    output_format,
    restarts_time,
    starts_with_mask,
)
from keras_seqlayers.layers.masks import (
    attach_mask,
    check_mask,
    combine,
    fill_masked,
    fits,
    mask_of,
    mask_shape,
    masks_for,
    reduce_mask,
    sizes_agree,
)
from keras_seqlayers.layers.padding_scope import count_sequences, is_plain, run_layer
from keras_seqlayers.layers.saved_format import register
from keras_seqlayers.layers.time_axis import Tensor
from keras_seqlayers.layers.wrapper import Wrapper, layer_arguments, output_masks


@register
class TimeDistributedFF(Wrapper):
    """Applies `layer` to every step: folds time into the batch, calls it once and unfolds.

    Masked steps give zeros, and reach no gradient, batch statistic or activity loss. The further
    axes of a nested mask go to `layer`, and a mask that `layer` makes comes out. If `layer`
    consumes such an axis, a step is real where any of its elements was.

    Args:
        layer: Any layer or model, with nested inputs and outputs too.
        mask_zero: Whether also to mask the steps whose input is all zero.
        data_format: `"channels_last"`, `"channels_first"` or `"time_major"`.

    Call arguments:
        inputs: A sequence of any rank, or a list or dict of sequences.
        mask: (batch, time), or (time, batch) for `"time_major"`, and maybe further axes. One for
            all inputs or one for each; a step is real if it is in all of them.
        training: Passed to `layer`, as are any other keyword arguments. Those that are tensors
            of two or more axes are sequences, and are folded as the inputs are.

    Example:
        >>> video = np.ones((2, 5, 8, 8, 3))
        >>> tuple(TimeDistributedFF(keras.layers.Conv2D(4, 3))(video).shape)
        (2, 5, 6, 6, 4)
    """

    def __init__(
        self,
        layer: Layer,
        *,
        mask_zero: bool = False,
        data_format: str = "channels_last",
        **kwargs: Any,
    ) -> None:
        super().__init__(check_layer("layer", layer), data_format, **kwargs)
        if not isinstance(mask_zero, bool):
            raise ValueError(f"`mask_zero` must be a boolean. Received: mask_zero={mask_zero!r}")
        self.mask_zero = mask_zero
        self.step_format = input_format(layer) or "channels_last"
        self.step_output_format = output_format(layer) or "channels_last"

    def build(self, input_shape: Any) -> None:
        self.build_layer(tree.map_shape_structure(self._step_shape, input_shape))

    def _step_shape(self, shape: Any) -> Any:
        self.check_rank(shape)
        return fold_shape(shape, self.data_format)

    def call(
        self,
        inputs: Any,
        mask: Any = None,
        training: bool | None = None,
        layer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        if not self.layer.built:
            self.compute_output_spec(inputs, None, training, layer_options, **kwargs)
        if kwargs or layer_options:  # beside these, Keras may not pass the masks that tensors carry
            mask = mask_of(inputs) if mask is None else mask
        elif mask is None and self._is_only_folding(inputs):
            return self._fold_and_call(inputs, training)

        sequences = _sequences(inputs, kwargs)
        masks = self._checked_masks(inputs, mask, sequences)
        grid = mask_shape(ops.shape(sequences[0]), self.data_format)
        rows, element_masks, real = self._fold(inputs, sequences, masks)
        if real is not None:
            stand_in = StandIn(real)
            element_masks = [None if m is None else stand_in(m) for m in element_masks]
            rows = [attach_mask(stand_in(x), m) for x, m in zip(rows, element_masks, strict=True)]

        steps = None if real is None else ops.reshape(real, grid)
        step_inputs, step_kwargs = _replace_sequences(inputs, kwargs, rows)
        step_kwargs = layer_arguments(step_kwargs, layer_options, training)
        batch_size = count_sequences(sequences[0], steps, self.data_format)
        padding = Padding(self.step_format, batch_size, real, latest_mask=element_masks[0])
        outputs = run_layer(self.layer, step_inputs, step_kwargs, padding)
        self._check_rows(outputs, rows[0].shape[0])
        return self._unfold(outputs, element_masks[0], real, grid)

    def _is_only_folding(self, inputs: Any) -> bool:
        one_with_rows = not tree.is_nested(inputs) and 0 not in tuple(inputs.shape)
        return one_with_rows and not self.mask_zero and is_plain(self.layer)

    def _fold_and_call(self, inputs: Tensor, training: bool | None) -> Any:
        """The case without padding, where eager Torch would feel the cost of looking for it."""
        self.check_rank(inputs.shape)
        grid = mask_shape(ops.shape(inputs), self.data_format)
        rows = fold(inputs, self.data_format)
        outputs = self.layer(rows, **layer_arguments({}, None, training))
        self._check_rows(outputs, rows.shape[0])
        return tree.map_structure(
            lambda y: None if y is None else unfold(y, grid, self.data_format), outputs
        )

    def _checked_masks(self, inputs: Any, mask: Any, sequences: list[Tensor]) -> list[Tensor]:
        """The mask, or None, that came with each sequence."""
        masks = masks_for(inputs, mask)
        for argument in sequences[len(masks) :]:
            symbolic = isinstance(argument, keras.KerasTensor)
            masks += masks_for(argument, None if symbolic else mask_of(argument))
        for sequence, its_mask in zip(sequences, masks, strict=True):
            self.check_rank(sequence.shape)
            check_mask(its_mask, sequence.shape, self.data_format, nested=True)
            grids = (mask_shape(x.shape, self.data_format) for x in (sequence, sequences[0]))
            if not sizes_agree(*grids):
                raise ValueError(
                    "`inputs`, and keyword arguments that are sequences, must agree in batch and "
                    f"time. Received: shapes {[tuple(x.shape) for x in sequences]}"
                )
        return masks

    def _fold(
        self, inputs: Any, sequences: list[Tensor], masks: list[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None], Tensor | None]:
        """Each sequence as rows, the mask within its rows if any, and which rows are real."""
        rows = [fold(sequence, self.data_format) for sequence in sequences]
        masks = [None if mask is None else fold(mask, "channels_last") for mask in masks]
        element_masks = [None if m is None or len(m.shape) == 1 else m for m in masks]
        rows = [self._zero_elements(*pair) for pair in zip(rows, element_masks, strict=True)]
        masks.append(self._mask_by_value(_replace_sequences(inputs, {}, rows)[0]))
        if type(rows[0].shape[0]) is int and rows[0].shape[0] == 0:
            masks.append(ops.zeros((0,), "bool"))  # so that no statistic is taken over nothing
        real = combine(*(reduce_mask(mask, 1) for mask in masks if mask is not None))
        return rows, element_masks, real

    def _zero_elements(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return rows
        if not fits(mask, rows, self.step_format):
            raise ValueError(
                "The axes of `mask` after batch and time must be the first axes of a step, whose "
                f"shape is {tuple(rows.shape[1:])}. Received: axes {tuple(mask.shape[1:])}"
            )
        return fill_masked(rows, mask, self.step_format)

    def _mask_by_value(self, rows: Any) -> Tensor | None:
        """The padding that `mask_zero` or the inner layer finds in the folded inputs."""
        mask = entry_mask(self.layer, rows)
        if not self.mask_zero:
            return mask
        non_zero = [reduce_mask(ops.not_equal(x, ops.zeros_like(x)), 1) for x in tree.flatten(rows)]
        return combine(mask, reduce(ops.logical_or, non_zero))

    def _check_rows(self, outputs: Any, count: int | None) -> None:
        for output in tree.flatten(outputs):
            if output is not None and not sizes_agree(tuple(output.shape)[:1], (count,)):
                raise ValueError(
                    "`layer` must return one row for each row of its input. Received: an output "
                    f"of shape {tuple(output.shape)} from layer={self.layer.name!r}"
                )

    def _unfold(self, outputs: Any, element_mask: Tensor, real: Tensor, grid: Any) -> Any:
        masks = output_masks(self.layer, outputs, element_mask, self.step_output_format)
        flat = tree.flatten(outputs)
        for index, (rows, own) in enumerate(zip(flat, masks, strict=True)):
            if rows is None:
                continue
            mask = combine(real, own)
            if mask is not None:
                rows = self.blank(rows, mask, self.step_output_format)
                mask = unfold(mask, grid, "channels_last")
            flat[index] = attach_mask(unfold(rows, grid, self.data_format), mask)
        return tree.pack_sequence_as(outputs, flat)

    def compute_output_spec(
        self,
        inputs: Any,
        mask: Any = None,
        training: bool | None = None,
        layer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        sequences = symbolic_like(_sequences(inputs, kwargs))
        self._checked_masks(inputs, mask, sequences)
        rows = [keras.KerasTensor(self._step_shape(x.shape), x.dtype) for x in sequences]
        step_inputs, step_kwargs = _replace_sequences(inputs, symbolic_like(kwargs), rows)
        outputs = self.layer_spec(
            step_inputs, layer_arguments(step_kwargs, layer_options, training)
        )
        self._check_rows(outputs, None)
        self.note_outputs([True] * len(tree.flatten(outputs)))
        return tree.map_structure(lambda y: self._unfolded_spec(y, sequences[0]), outputs)

    def _unfolded_spec(self, rows: Any, like: Tensor) -> Any:
        if rows is None:
            return None
        return keras.KerasTensor(unfold_shape(rows.shape, like.shape, self.data_format), rows.dtype)

    def input_mask(self, inputs: Any) -> Tensor | None:
        if not self.mask_zero and not starts_with_mask(self.layer):
            return None
        first = tree.flatten(inputs)[0]
        if isinstance(first, keras.KerasTensor):
            # Only its presence and shape are used. See `AttachesMasks`.
            rows = tree.map_structure(
                lambda x: keras.KerasTensor(self._step_shape(x.shape), x.dtype), inputs
            )
            mask = self._mask_by_value(rows)
            grid = mask_shape(first.shape, self.data_format)
            return None if mask is None else keras.KerasTensor((*grid, *mask.shape[1:]), "bool")
        mask = self._mask_by_value(tree.map_structure(lambda x: fold(x, self.data_format), inputs))
        grid = mask_shape(ops.shape(first), self.data_format)
        return None if mask is None else unfold(mask, grid, "channels_last")

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        mask = combine(*masks_for(inputs, mask), self.input_mask(inputs))
        if mask is not None and (ends_time(self.layer) or restarts_time(self.layer)):
            mask = reduce_mask(mask)
        return self.for_masked_outputs(mask)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mask_zero": self.mask_zero}


def _is_sequence(value: Any) -> bool:
    return len(getattr(value, "shape", ())) >= 2


def _sequences(inputs: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The inputs, then the keyword arguments that are sequences."""
    return [*tree.flatten(inputs), *filter(_is_sequence, tree.flatten(kwargs))]


def _replace_sequences(inputs: Any, kwargs: dict[str, Any], new: list[Tensor]) -> tuple[Any, Any]:
    """The inverse of `_sequences`."""
    remaining = iter(new)
    inputs = tree.pack_sequence_as(inputs, [next(remaining) for _ in tree.flatten(inputs)])
    values = [next(remaining) if _is_sequence(value) else value for value in tree.flatten(kwargs)]
    return inputs, tree.pack_sequence_as(kwargs, values)
