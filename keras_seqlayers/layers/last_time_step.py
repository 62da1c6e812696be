"""A layer that reduces a sequence to its last real step."""

from typing import Any

import keras
from keras import ops, tree
from keras.layers import Layer

from keras_seqlayers.layers.inner_layer import (
    ends_time,
    has_softmax,
    restarts_time,
    sequence_outputs,
)
from keras_seqlayers.layers.masks import attach_mask, fill_masked, reduce_mask
from keras_seqlayers.layers.saved_format import register
from keras_seqlayers.layers.sequence_wrapper import SequenceWrapper
from keras_seqlayers.layers.time_axis import AXES, Tensor, mask_format
from keras_seqlayers.layers.wrapper import layer_arguments


@register
class LastTimeStep(SequenceWrapper):
    """Returns each row's last unmasked step, of its input or of the output of `layer`.

    Without a mask that is the last step. A row with no real step gives zeros. The time mask ends
    here; the further axes of a nested mask go on.

    Args:
        layer: A layer or model that returns a sequence, or None to take the input. Each of
            several sequences is reduced, and states pass through.
        data_format: `"channels_last"`, `"channels_first"` or `"time_major"`. By default the
            wrapped layer's, else `"channels_last"`.

    Call arguments:
        inputs: A sequence of any rank.
        mask: (batch, time), or (time, batch) for `"time_major"`. It may have further axes.
        training: Passed to `layer`, as are `initial_state` and any other keyword arguments.

    Example:
        >>> x = np.array([[[1.0], [2.0], [3.0]]])
        >>> float(LastTimeStep()(x, mask=np.array([[True, True, False]]))[0, 0])
        2.0
    """

    return_sequences = False

    def __init__(
        self, layer: Layer | None = None, *, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(layer, data_format, **kwargs)
        if ends_time(layer):
            raise self._no_sequence_error("one that removes the time axis")

    def call(
        self,
        inputs: Tensor,
        mask: Tensor = None,
        training: bool | None = None,
        layer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        mask = self.incoming_mask(inputs, mask)
        kwargs = layer_arguments(kwargs, layer_options, training)
        outputs, masks = self.run_masked(inputs, mask, kwargs)
        flat = tree.flatten(outputs)
        for index in self._sequences(outputs):
            if mask is not None and masks[index] is None and not restarts_time(self.layer):
                raise ValueError(
                    f"`layer` must keep the length of a masked sequence, or give its output a "
                    f"mask that fits. Received: a mask of shape {tuple(mask.shape)} and an output "
                    f"of shape {tuple(flat[index].shape)}"
                )
            flat[index] = self._last_step(flat[index], masks[index])
        return tree.pack_sequence_as(outputs, flat)

    def _last_step(self, sequence: Tensor, mask: Tensor | None) -> Tensor:
        # A sum over at most one step, where a gather would fail on rows that have none.
        time_axis = AXES[self.output_format][1]
        if mask is None:
            return _sum(sequence[(slice(None),) * time_axis + (slice(-1, None),)], time_axis)
        mask_axis = AXES[mask_format(self.output_format)][1]
        real = reduce_mask(mask)
        counts = ops.cast(real, "int32")
        is_last = ops.equal(ops.cumsum(counts, mask_axis), ops.sum(counts, mask_axis, True))
        last = ops.logical_and(real, is_last)
        step = _sum(fill_masked(sequence, last, self.output_format), time_axis)
        if has_softmax(self.layer):
            step = self.blank(step, ops.any(real, mask_axis), "channels_last")
        if len(mask.shape) == 2:
            return step
        return attach_mask(step, ops.any(fill_masked(mask, last), mask_axis))

    def _sequences(self, outputs: Any) -> list[int]:
        found = [i for i, is_one in enumerate(sequence_outputs(self.layer, outputs)) if is_one]
        if not found:
            shapes = [tuple(output.shape) for output in tree.flatten(outputs)]
            raise self._no_sequence_error(f"one with outputs of shapes {shapes}")
        return found

    def _no_sequence_error(self, received: str) -> ValueError:
        return ValueError(
            "`layer` of LastTimeStep must return a sequence, as a recurrent layer does with "
            f"`return_sequences=True`. Received: layer={self.layer.name!r}, {received}"
        )

    def compute_output_spec(
        self,
        inputs: Tensor,
        mask: Tensor = None,
        training: bool | None = None,
        layer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        outputs = self.sequence_spec(inputs, mask, layer_arguments(kwargs, layer_options, training))
        flat = tree.flatten(outputs)
        for index in self._sequences(outputs):
            shape = list(flat[index].shape)
            del shape[AXES[self.output_format][1]]
            flat[index] = keras.KerasTensor(tuple(shape), flat[index].dtype)
        return tree.pack_sequence_as(outputs, flat)

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> None:
        return None


def _sum(sequence: Tensor, axis: int) -> Tensor:
    return ops.cast(ops.sum(sequence, axis), sequence.dtype)
