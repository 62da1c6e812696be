"""A layer that reads the labels off a CTC model's scores."""

from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers import ctc, export, faults
from keras_seqlayers.layers.lstm_checks import check_lengths
from keras_seqlayers.layers.sequence_layer import SequenceLayer
from keras_seqlayers.padding.masks import check_mask, combine
from keras_seqlayers.padding.masks.formats import AXES, check_data_format, length_mask
from keras_seqlayers.padding.plan.alignment import require_axes
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step
from keras_seqlayers.padding.rules.probabilities import holds_logits
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Shape, Tensor


@register
class CTCDecode(SequenceLayer):
    """Takes the best class of each real step, merges repeats and drops blanks.

    With a `beam_width` above 1 it searches for the most probable labels instead, whose probability
    is a sum over all the ways to align them. That is the search of `keras.ops.ctc_decode`, which
    does not export, and which XLA cannot compile on TensorFlow.

    Args:
        blank_index: The class of the blank. -1 is the last.
        beam_width: How many beginnings the search keeps at each step.
        from_logits: For a search, whether the input holds logits, or else probabilities. By
            default the layers before it tell. If they do not, scores that may be probabilities
            are an error, and a model runs without XLA so that it can raise that.
        merge_repeated: Whether the same class on successive real steps is one label.
        data_format: `"channels_last"`, `"channels_first"` or `"time_major"`.

    Call arguments:
        sequences: Logits or probabilities, (batch, time, classes) or as `data_format` says.
        mask: (batch, time), or (time, batch) for `"time_major"`. False at padding.
        sequence_length: How many steps count, as for `BlockLSTM`. It combines with the mask.

    Returns:
        The labels as int32, (batch, time) in every format. Each row has its labels first and is
        filled with -1. They carry no mask.

    Example:
        >>> scores = np.eye(3)[[[1, 1, 0, 1, 2, 2]]]
        >>> keras.ops.convert_to_numpy(CTCDecode()(scores)).tolist()
        [[1, 1, 2, -1, -1, -1]]
    """

    return_sequences = False

    def __init__(
        self,
        blank_index: int = 0,
        *,
        beam_width: int = 1,
        from_logits: bool | None = None,
        merge_repeated: bool = True,
        data_format: str = "channels_last",
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        # Half precision would make close scores equal.
        dtype = dtype or keras.config.dtype_policy().variable_dtype
        super().__init__(**{**kwargs, "dtype": dtype, "autocast": False})
        self.blank_index = ctc.check_blank_index(blank_index)
        if type(beam_width) is not int or beam_width < 1 or (beam_width > 1 and not merge_repeated):
            raise ValueError(
                "`beam_width` must be a positive integer. With `merge_repeated=False` it must be "
                f"1. Received: beam_width={beam_width!r}"
            )
        self.beam_width = beam_width
        self.from_logits = None if from_logits is None else bool(from_logits)
        self._allow_xla(self.from_logits)
        self.merge_repeated = bool(merge_repeated)
        self.data_format = check_data_format(data_format)

    def _allow_xla(self, from_logits: bool | None) -> None:
        is_compilable = from_logits is not None and keras.backend.backend() == "jax"
        self.supports_jit = self.beam_width == 1 or is_compilable

    def _call_in_graph(self, inputs: Any, kwargs: dict[str, Any]) -> Any:
        if self.beam_width > 1 and self.from_logits is None:
            kwargs.setdefault("holds_logits", holds_logits(inputs))
            self._allow_xla(kwargs["holds_logits"])
        return super()._call_in_graph(inputs, kwargs)

    def call(
        self,
        sequences: Tensor,
        mask: Tensor = None,
        sequence_length: Any = None,
        sequences_mask: Tensor = None,  # Keras's name for the mask beside other tensor arguments
        holds_logits: bool | None = None,  # what a model's graph has shown
    ) -> Tensor:
        export.refuse_tracing()
        if tree.is_nested(sequences):
            raise ValueError(
                "`sequences` must be one padded batch. To decode a list of rows, make this the "
                "last layer of a `keras_seqlayers.Model`, and pass the list to its `predict`."
            )
        mask = self.mask_on(sequences, sequences_mask if mask is None else mask)
        self._check_call(sequences, mask, sequence_length)
        scores, real = ctc.batch_first(sequences, mask, self.data_format)
        if sequence_length is not None:
            real = combine(real, length_mask(sequence_length, *ops.shape(real)))
        if self.beam_width == 1:
            return ctc.greedy_decode(scores, real, self.blank_index, self.merge_repeated)
        if export.is_under_way():
            raise ValueError(
                "A beam search cannot be exported. Use `beam_width=1`, or export a model that "
                "returns the scores."
            )
        logits, is_unclear = ctc.as_logits(
            ops.cast(scores, self.dtype),
            real,
            holds_logits if self.from_logits is None else self.from_logits,
            sequences if self.data_format == "channels_last" else None,
        )
        is_unclear = ops.logical_and(is_unclear, ops.any(real, axis=1))
        real = faults.raise_if_possible(is_unclear, [faults.Label.UNCLEAR_SCORES.value], real)
        return ctc.beam_decode(
            logits, combine(real, ~is_unclear), self.blank_index, self.beam_width
        )

    def _check_call(self, sequences: Tensor, mask: Tensor, lengths: Any) -> None:
        batch, steps = self.compute_output_shape(sequences.shape)
        check_mask(mask, tuple(sequences.shape), self.data_format)
        if lengths is not None:
            check_lengths(lengths, steps, batch)

    def padding_rule(self, site: Site) -> Step:
        """The layer takes padding as it comes, so it needs only to be handed the mask."""
        batch_axis, time_axis = AXES[self.data_format]
        require_axes(site, site.x, batch_axis, [time_axis])
        layout = site.x.layout.home
        gives = [layout.rows_only(2)]
        if not layout.timelines:
            return Step(gives, needs=Needs.NOTHING)

        def run(call: Call) -> Tensor:
            return call(mask=call.run.keras_mask(layout))

        return Step(gives, run, {site.x: layout}, Fill.ANYTHING, Needs.KERAS_MASK)

    def compute_mask(self, sequences: Tensor, mask: Tensor) -> None:
        """The steps end here."""

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return ctc.check_scores("sequences", input_shape, self.data_format, self.blank_index)[:2]

    def compute_output_spec(
        self, sequences: Tensor, mask: Tensor = None, sequence_length: Any = None, **_: Any
    ) -> keras.KerasTensor:
        self._check_call(sequences, mask, sequence_length)
        return keras.KerasTensor(self.compute_output_shape(sequences.shape), "int32")

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "blank_index": self.blank_index,
            "beam_width": self.beam_width,
            "from_logits": self.from_logits,
            "merge_repeated": self.merge_repeated,
            "data_format": self.data_format,
        }
