"""A layer that chooses a sequence's tags together."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_seqlayers import export, faults
from keras_seqlayers.crf import IMPOSSIBLE, Chain
from keras_seqlayers.layers.sequence_layer import SequenceLayer
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.boundary import blank_value
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.plan.alignment import require_axes
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.padding.unwrapped.lost_masks import refuse_padding
from keras_seqlayers.saved_format import register
from keras_seqlayers.tagging import Scheme, checked_tags
from keras_seqlayers.types import Shape, Tensor, as_tensor


@register
class CRF(SequenceLayer):
    """A linear-chain conditional random field, which finds the best path of tags for each row.

    The score of a path adds up the scores of its tags, the `transitions` (from, to) between them,
    the `start` of its first tag and the `end` of its last. Those three are the weights, in that
    order, and begin at zero. Train the layer with `losses.CRF`. It computes in float32 under mixed
    precision.

    Args:
        tags: The names of the tags by id, in BIO or BIOES, such as `["O", "B-PER", "I-PER"]`.
            Moves that cannot occur in that scheme are then forbidden. By default none is.
        return_marginals: Whether to return the probability of each tag at each step instead.

    Call arguments:
        sequences: The scores, (batch, time, tags), as from a `Dense` layer with no activation.
        mask: (batch, time). False at padding, which a path skips.

    Returns:
        The best tags as int32, (batch, time), or the marginals, (batch, time, tags). They carry
        the mask.

    Example:
        >>> scores = np.array([[[1.0, 0.0, 0.0], [0.0, 0.0, 5.0]]])
        >>> keras.ops.convert_to_numpy(CRF(tags=["O", "B-PER", "I-PER"])(scores)).tolist()
        [[1, 2]]
    """

    data_format = "channels_last"

    def __init__(
        self,
        *,
        tags: Sequence[str] | None = None,
        return_marginals: bool = False,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        dtype = keras.dtype_policies.get(dtype).variable_dtype
        dtype = keras.backend.result_type(dtype, "float32")
        super().__init__(**{**kwargs, "dtype": dtype, "autocast": False})
        scheme = None if tags is None else Scheme(tags)
        self.tags = scheme and tuple(scheme.names)
        self._allowed = scheme and tuple(scheme.allowed())
        self.return_marginals = bool(return_marginals)

    def build(self, input_shape: Shape) -> None:
        count = self._check_scores(input_shape)
        self.transitions = self.add_weight((count, count), "zeros", name="transitions")
        self.start = self.add_weight((count,), "zeros", name="start")
        self.end = self.add_weight((count,), "zeros", name="end")

    def call(self, sequences: Tensor, mask: Tensor = None) -> Tensor:
        export.refuse_tracing()
        mask = self.mask_on(sequences, mask)
        chain = self._chain(sequences, mask)
        if self.return_marginals:
            blank = blank_value(Layout((), is_softmax=True), self.dtype)
            output = masks.fill(chain.marginals(), ops.expand_dims(chain.mask, -1), blank)
        else:
            output = masks.fill(chain.best_tags(), chain.mask)
        return real_steps.note_chain(output, chain)

    def log_likelihood(self, scores: Tensor, tags: Tensor, mask: Tensor = None) -> Tensor:
        """Returns the logarithm of the probability of each row's tags.

        Args:
            scores: (batch, time, tags).
            tags: (batch, time). Those at padding are not read.
            mask: (batch, time). By default it is the mask of `scores`.

        Returns:
            One number for each row, which is zero for a row with no steps.

        Raises:
            ValueError: If a tag is no class, or the names forbid a row's path. Under XLA, outside
                a `Model`, that row's result is NaN instead.
        """
        scores = as_tensor(scores)
        mask = real_steps.mask_of(scores) if mask is None else as_tensor(mask)
        refuse_padding(self.name, scores, mask)
        if not self.built:
            self.build(tuple(scores.shape))
        chain = self._chain(scores, mask)
        likelihoods, found = chain.log_likelihood(checked_tags("tags", tags, scores), chain.mask)
        return faults.report_labels(found, likelihoods)

    def _chain(self, scores: Tensor, mask: Tensor | None) -> Chain:
        self._check_scores(tuple(scores.shape))
        masks.check_mask(mask, tuple(scores.shape), self.data_format)
        mask = ops.ones(ops.shape(scores)[:2], "bool") if mask is None else ops.cast(mask, "bool")
        weights = [ops.maximum(w, IMPOSSIBLE) for w in (self.transitions, self.start, self.end)]
        for index, is_allowed in enumerate(self._allowed or ()):
            weights[index] = ops.where(is_allowed, weights[index], IMPOSSIBLE)
        return Chain(ops.cast(scores, self.dtype), mask, *weights)

    def _check_scores(self, shape: Shape) -> int:
        """Returns the number of tags."""
        count = self.start.shape[0] if self.built else len(self.tags or ())  # zero if it is open
        if len(shape) != 3 or not shape[2] or shape[2] != (count or shape[2]):
            raise ValueError(
                f"`sequences` must have shape (batch, time, {count or 'tags'}), with a score for "
                f"each tag. Received: sequences.shape={tuple(shape)}"
            )
        return shape[2]

    def padding_rule(self, site: Site) -> Step:
        """The layer takes padding as it comes, so it needs only to be handed the mask."""
        require_axes(site, site.x, 0, [1])
        layout = site.x.layout.home
        axes = layout.axes if self.return_marginals else layout.axes[:2]
        gives = [Layout(axes, is_softmax=self.return_marginals)]
        if not layout.timelines:
            return Step(gives, needs=Needs.NOTHING)

        def run(call: Call) -> Tensor:
            return call.with_masks(mask=call.run.keras_mask(layout))

        return Step(gives, run, {site.x: layout}, Fill.ANYTHING, Needs.KERAS_MASK)

    def compute_mask(self, sequences: Tensor, mask: Tensor) -> Tensor:
        is_left = mask is None or isinstance(mask, keras.KerasTensor)  # `__call__` marks those
        return None if is_left else ops.cast(mask, "bool")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_scores(input_shape)
        return tuple(input_shape if self.return_marginals else input_shape[:2])

    def compute_output_spec(self, sequences: Tensor, mask: Tensor = None) -> keras.KerasTensor:
        masks.check_mask(mask, tuple(sequences.shape), self.data_format)
        dtype = self.dtype if self.return_marginals else "int32"
        return keras.KerasTensor(self.compute_output_shape(sequences.shape), dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"tags": self.tags and list(self.tags), "return_marginals": self.return_marginals}
        return super().get_config() | own
