"""A layer that applies another layer to every step of a sequence."""

from typing import Any

import keras
from keras import ops, tree
from keras.layers import Layer

from keras_seqlayers.layers.wrapper import Wrapper, check_layer
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks.formats import AXES, mask_format, reformat_shape
from keras_seqlayers.padding.plan.steps import Site, Step, is_tensor
from keras_seqlayers.padding.plan.stock import entry_padding_value, input_format
from keras_seqlayers.padding.rules.merging import Merging, check_rows, real_by_value
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Shape, Tensor


@register
class TimeDistributedFF(Wrapper):
    """Applies `layer` to every step: merges time into the batch, and calls it once.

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
            of two or more axes are sequences, and are merged as the inputs are.

    Returns:
        The outputs of `layer` for each step, as (batch, time, ...) or as `data_format` says, with
        the mask.

    Example:
        >>> video = np.ones((2, 5, 8, 8, 3))
        >>> tuple(TimeDistributedFF(keras.layers.Conv2D(4, 3))(video).shape)
        (2, 5, 6, 6, 4)
    """

    merges_time = True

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

    def mask_axes(self, rank: int) -> list[int]:
        """A nested mask spans the axes that `layer` takes for time."""
        axes = sorted(AXES[self.data_format])
        step = [axis for axis in range(rank) if axis not in axes]
        return [*axes, *step[input_format(self.layer) == "channels_first" :]]

    def padding_rule(self, site: Site) -> Step:
        return Merging(site, self.data_format, self.mask_zero).step()

    def run(self, inputs: Any, mask: Any, training: bool | None, kwargs: dict[str, Any]) -> Any:
        self._check_sequences(inputs, kwargs)
        grid = self._grid(tree.flatten(inputs)[0].shape)
        if any(type(size) is int and not size for size in grid):
            mask = ops.zeros(grid, "bool")  # so that no statistic is taken over nothing
        return super().run(inputs, mask, training, kwargs)

    def found_padding(self, inputs: Any, is_masked: bool) -> Tensor | None:
        flat = tree.flatten(inputs)
        mask = masks.any_mask_of(flat[0]) if is_masked else None
        is_nested = mask is not None and len(mask.shape) > 2
        value = entry_padding_value(self.layer, is_nested) if len(flat) == 1 else None
        return real_by_value(value, flat, AXES[self.data_format], self.mask_zero)

    def layer_input_shape(self, input_shape: Any) -> Any:
        return tree.map_shape_structure(self._step_shape, input_shape)

    def _step_shape(self, shape: Shape) -> Shape:
        self.check_rank(shape)
        return (None, *reformat_shape(tuple(shape), self.data_format, "channels_last")[2:])

    def _grid(self, shape: Shape) -> Shape:
        """The batch and time sizes, in the order that a mask has them."""
        self.check_rank(shape)
        return tuple(shape[axis] for axis in sorted(AXES[self.data_format]))

    def _check_sequences(self, inputs: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """The inputs, then the keyword arguments that are sequences."""
        others = (x for x in tree.flatten(kwargs) if is_tensor(x) and len(x.shape) >= 2)
        sequences = [*tree.flatten(inputs), *others]
        if not all(
            masks.sizes_agree(self._grid(x.shape), self._grid(sequences[0].shape))
            for x in sequences
        ):
            raise ValueError(
                "`inputs`, and keyword arguments that are sequences, must agree in batch and "
                f"time. Received: shapes {[tuple(x.shape) for x in sequences]}"
            )
        return sequences

    def output_spec(self, inputs: Any, kwargs: dict[str, Any]) -> Any:
        sequences = self._check_sequences(inputs, kwargs)
        rows = {id(x): keras.KerasTensor(self._step_shape(x.shape), x.dtype) for x in sequences}
        outputs = super().output_spec(
            *tree.map_structure(lambda x: rows.get(id(x), x), (inputs, kwargs))
        )

        def parted(output: Any) -> Any:
            check_rows(self.layer, output, None)
            shape = (*self._grid(sequences[0].shape), *output.shape[1:])
            if len(shape) > 2:
                shape = reformat_shape(shape, mask_format(self.data_format), self.data_format)
            return keras.KerasTensor(shape, output.dtype)

        return tree.map_structure(lambda y: None if y is None else parted(y), outputs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mask_zero": self.mask_zero}
