"""Connectionist temporal classification, over the frames that the mask calls real."""

from typing import Any

import numpy as np
from keras import ops, tree

from keras_seqlayers import ctc, export, faults, internals
from keras_seqlayers.losses.row_loss import RowLoss, Source
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.masks.formats import check_data_format
from keras_seqlayers.padding.rules.probabilities import gives_logits
from keras_seqlayers.padding.unwrapped.lost_masks import refuse_padding
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Tensor


@register
class CTC(RowLoss):
    """The CTC loss of each row, over the frames that the mask on `y_pred` calls real.

    `y_true` is (batch, labels), padded with the blank or with numbers below zero. `y_pred` is
    (batch, time, classes), and `sample_weight` has one number for each row.

    A label needs one frame for each entry, and one more between two equal ones. A label with too
    few frames, or with an entry that is no class, is an error that names its row. Under XLA, only
    `Model` can raise it; elsewhere that row's loss is NaN, and the batch gives no gradient. A
    row with no frames is not scored.

    Args:
        blank_index: The class of the blank. -1 is the last.
        from_logits: Whether `y_pred` holds logits, or else probabilities. By default it holds
            probabilities if the model ends in a softmax. If the model does not tell, scores that
            may be probabilities are an error.
        skip_impossible: Whether to leave a row with too few frames out of the loss and the mean.
        data_format: That of `y_pred`: `"channels_last"`, `"channels_first"` or `"time_major"`.
        reduction: As for any Keras loss. The default is the mean over the rows.
        name: The name of the loss.

    Returns:
        The reduced loss, or with `reduction=None` one number for each row.

    Example:
        >>> logits = MaskZero(mask_value=np.nan)(np.array([[[0.0, 0.0], [np.nan, np.nan]]]))
        >>> round(float(losses.CTC()(np.array([[1, 0]]), logits)), 3)  # -log(1/2)
        0.693
    """

    def __init__(
        self,
        blank_index: int = 0,
        *,
        from_logits: bool | None = None,
        skip_impossible: bool = False,
        data_format: str = "channels_last",
        reduction: str | None = "sum_over_batch_size",
        name: str = "ctc",
    ) -> None:
        super().__init__(reduction=reduction, name=name)
        self.blank_index = ctc.check_blank_index(blank_index)
        self.from_logits = None if from_logits is None else bool(from_logits)
        self.skip_impossible = bool(skip_impossible)
        self.data_format = check_data_format(data_format)

    def row_losses(self, y_true: Any, y_pred: Any, source: Source = None) -> tuple[Tensor, Tensor]:
        if hasattr(y_true, "dense_shape") or hasattr(y_true, "row_splits"):
            raise ValueError(
                "`y_true` must be dense. Pad it with -1, by `tf.sparse.to_dense(labels, -1)` or "
                f"`labels.to_tensor(-1)`. Received: a {type(y_true).__name__}"
            )
        y_true, y_pred = (y if hasattr(y, "shape") else np.asarray(y) for y in (y_true, y_pred))
        mask = real_steps.mask_of(y_pred)
        self._check(y_true, y_pred, mask)
        refuse_padding(self.name, y_pred, mask)
        scores, real = ctc.batch_first(y_pred, mask, self.data_format)
        from_logits = (
            _said_by_model(y_pred, source) if self.from_logits is None else self.from_logits
        )
        logits, is_unclear = ctc.as_logits(
            ops.cast(scores, self.dtype),
            real,
            from_logits,
            y_pred if self.data_format == "channels_last" else None,
        )
        listed = (real_steps.noted(y_true) or real_steps.RealSteps()).mask
        labels = ops.cast(ops.convert_to_tensor(y_true), self.dtype)
        wrong = ctc.label_faults(labels, logits.shape[-1], self.blank_index, listed)
        wrong[faults.Label.UNCLEAR_SCORES] = is_unclear
        is_sound = ops.equal(faults.first_kind(wrong), 0)
        labels = masks.fill(labels, masks.combine(is_sound[:, None], listed), -1)
        losses, fits = ctc.row_losses(
            ops.cast(labels, "int32"), logits, real, self.blank_index, is_sound
        )
        wrong |= {} if self.skip_impossible else {faults.Label.TOO_FEW_FRAMES: ~fits}
        found = ops.where(ops.any(real, axis=1), faults.first_kind(wrong), 0)
        return masks.attach_mask(losses, ops.logical_and(fits, is_sound)), found

    def _check(self, y_true: Any, y_pred: Any, mask: Tensor | None) -> None:
        shape = tuple(y_pred.shape)
        batch, _, _ = ctc.check_scores("y_pred", shape, self.data_format, self.blank_index)
        masks.check_mask(mask, shape, self.data_format)
        if not masks.sizes_agree(tuple(y_true.shape), (batch, None)):
            raise ValueError(
                f"`y_true` must have shape (batch, labels), with the {batch} rows that `y_pred` "
                f"has for data_format={self.data_format!r}. "
                f"Received: y_true.shape={tuple(y_true.shape)}"
            )

    def get_config(self) -> dict[str, Any]:
        names = "blank_index", "from_logits", "skip_impossible", "data_format"
        return {name: getattr(self, name) for name in names} | super().get_config()


@export.uncompiled
def _said_by_model(y_pred: Any, source: Source) -> bool | None:
    """What the model says, if `y_pred` is an output of one that is computing its loss."""
    if getattr(real_steps.noted(y_pred), "is_softmax", False):
        return False
    if (source := source or internals.scoring_model()) is None:
        return None
    places = (index for index, y in enumerate(tree.flatten(source.y_pred)) if y is y_pred)
    return next((gives_logits(source.model, index) for index in places), None)
