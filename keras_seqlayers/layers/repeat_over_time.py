"""A layer that gives each step of a sequence the same vector."""

from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers.layers.sequence_layer import SequenceLayer
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.alignment import require_axes
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Shape, Tensor


@register
class RepeatOverTime(SequenceLayer):
    """Repeats a vector at each real step of a sequence, and gives it that sequence's mask.

    It takes the place of `RepeatVector` where rows differ in length: in an autoencoder, or to put
    static features beside a series.

    Call arguments:
        inputs: `[vector, sequence]`. The vector is (batch, features). The sequence is
            (batch, time, ...), and its values are not read.
        mask: The sequence's, (batch, time).

    Returns:
        (batch, time, features), with zeros at padding.

    Example:
        >>> sequence = MaskZero()(np.array([[[1.0], [2.0], [0.0]]]))
        >>> keras.ops.convert_to_numpy(RepeatOverTime()([np.array([[7.0]]), sequence])).tolist()
        [[[7.0], [7.0], [0.0]]]
    """

    data_format = "channels_last"
    sequence_index = 1

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: list[Tensor], mask: Any = None) -> Tensor:
        self.compute_output_shape([tuple(x.shape) for x in inputs])
        vector, sequence = inputs
        shape = *ops.shape(sequence)[:2], *ops.shape(vector)[1:]
        repeated = ops.broadcast_to(ops.expand_dims(vector, 1), shape)
        if (mask := self.compute_mask(inputs, mask)) is None:
            return repeated
        return masks.fill(repeated, masks.place(mask, [0, 1], len(shape)))

    def compute_mask(self, inputs: list[Tensor], mask: Any) -> Tensor | None:
        mask = self.mask_on(inputs[1], tree.flatten(mask)[-1])
        if mask is None or isinstance(mask, keras.KerasTensor):
            return None  # `__call__` gives symbolic outputs theirs
        masks.check_mask(mask, tuple(inputs[1].shape), self.data_format, nested=True)
        return masks.any_except(ops.cast(mask, "bool"), [0, 1])

    def usable_rank(self, tensor: Tensor, mask: Tensor | None, index: int) -> int | None:
        return len(mask.shape) if index and mask is not None else None

    def padding_rule(self, site: Site) -> Step:
        vector, sequence = site.args[0]
        require_axes(site, sequence, 0, [1])
        if vector.layout.timelines:
            raise site.refusal(
                "its first input is a sequence",
                "Pass `[vector, sequence]`, and reduce the first to one vector for each row.",
            )
        steps = Layout((*sequence.layout.home.axes[:2], *[None] * (vector.rank - 1)))
        if not steps.timelines:
            return Step([steps], needs=Needs.NOTHING)

        def run(call: Call) -> Tensor:
            output = call.with_masks(mask=call.run.keras_mask(steps))
            return call.run.note_zeroed(output, steps)

        return Step([steps], run, fill=Fill.ANYTHING, needs=Needs.KERAS_MASK)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        is_pair = len(input_shape) == 2 and all(map(tree.is_nested, input_shape))
        if not (
            is_pair
            and min(map(len, input_shape)) >= 2
            and masks.sizes_agree(*(tuple(shape[:1]) for shape in input_shape))
        ):
            raise ValueError(
                "`inputs` must be `[vector, sequence]`, of shapes (batch, features) and "
                f"(batch, time, ...). Received: inputs of shape {input_shape}"
            )
        vector, sequence = input_shape
        return (*sequence[:2], *vector[1:])

    def compute_output_spec(self, inputs: list[Tensor], mask: Any = None) -> keras.KerasTensor:
        shape = self.compute_output_shape(tree.map_structure(lambda x: x.shape, inputs))
        is_float = keras.backend.is_float_dtype(inputs[0].dtype)
        return keras.KerasTensor(shape, self.compute_dtype if is_float else inputs[0].dtype)
