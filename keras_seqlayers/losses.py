"""Losses that take each row's steps from the mask."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlayers import ctc, internals
from keras_seqlayers.padding import masks, real_steps
from keras_seqlayers.padding.formats import check_data_format
from keras_seqlayers.padding.model_outputs import refuse_padding
from keras_seqlayers.saved_format import register
from keras_seqlayers.scoring.batch import as_tensor
from keras_seqlayers.scoring.figures import reduced
from keras_seqlayers.types import Tensor

__all__ = ["CTC"]

_SUM_TOLERANCE = 0.02  # wide enough for a softmax in bfloat16
_LEAST_PROBABILITY = 1e-30  # its logarithm, and the gradient of that, are finite in float32


@register
class CTC(keras.Loss):
    """The CTC loss of each row, over the frames that the mask on `y_pred` calls real.

    `y_true` is (batch, labels), padded with the blank or with numbers below zero. `y_pred` is
    (batch, time, classes), and `sample_weight` has one number for each row.

    A row with no frames, or too few for its label, is left out of the loss and of the mean. A
    label needs one frame for each entry, and one more between two equal ones.

    Args:
        blank_index: The class of the blank. -1 is the last.
        from_logits: Whether `y_pred` holds logits, or else probabilities. By default it holds
            probabilities if every real frame of the batch is non-negative and sums to one.
        data_format: That of `y_pred`: `"channels_last"`, `"channels_first"` or `"time_major"`.
        reduction: As for any Keras loss. The default is the mean over the rows.
        name: The name of the loss.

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
        data_format: str = "channels_last",
        reduction: str | None = "sum_over_batch_size",
        name: str = "ctc",
    ) -> None:
        # Keras casts the labels to this dtype too, which half precision would round.
        super().__init__(
            name, reduction, keras.backend.result_type(keras.config.floatx(), "float32")
        )
        self.blank_index = ctc.check_blank_index(blank_index)
        self.from_logits = None if from_logits is None else bool(from_logits)
        self.data_format = check_data_format(data_format)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        losses = self.row_losses(y_true, y_pred, sample_weight)
        weights = as_tensor(sample_weight)
        if self.reduction in ("none", None):
            return (
                losses
                if weights is None
                else losses * ops.cast(ops.reshape(weights, (-1,)), losses.dtype)
            )
        result = reduced(losses, weights, None, self.reduction)
        if self.reduction == "sum":
            return result.total
        return internals.scale_loss_for_distribution(result.value)

    def row_losses(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        """Each row's loss, with a mask of the rows that count. The weights are only checked."""
        if hasattr(y_true, "dense_shape") or hasattr(y_true, "row_splits"):
            raise ValueError(
                "`y_true` must be dense. Pad it with -1, by `tf.sparse.to_dense(labels, -1)` or "
                f"`labels.to_tensor(-1)`. Received: a {type(y_true).__name__}"
            )
        y_true, y_pred = (y if hasattr(y, "shape") else np.asarray(y) for y in (y_true, y_pred))
        mask = real_steps.mask_of(y_pred)
        self._check(y_true, y_pred, mask, sample_weight)
        refuse_padding(self.name, y_pred, mask)
        scores, real = ctc.batch_first(y_pred, mask, self.data_format)
        parts = [scores]
        # Unlike a probability, a logit cannot underflow and so lose its gradient.
        noted = real_steps.noted(y_pred)
        logits = internals.logits_of(y_pred) if noted is None else noted.logits
        if self.data_format == "channels_last" and logits is not None:
            parts.append(logits)
        logits = self._logits(
            real, *(masks.fill(ops.cast(x, self.dtype), real[..., None]) for x in parts)
        )
        labels = ops.cast(ops.convert_to_tensor(y_true), "int32")
        return masks.attach_mask(*ctc.row_losses(labels, logits, real, self.blank_index))

    def _logits(self, real: Tensor, scores: Tensor, logarithms: Tensor = None) -> Tensor:
        if self.from_logits:
            return scores
        if logarithms is None:
            logarithms = ops.log(ops.maximum(scores, _LEAST_PROBABILITY))
        if self.from_logits is not None:
            return logarithms
        sums_to_one = ops.abs(ops.sum(scores, axis=-1) - 1) < _SUM_TOLERANCE
        is_distribution = ops.logical_and(sums_to_one, ops.all(scores >= 0, axis=-1))
        return ops.where(ops.all(ops.logical_or(is_distribution, ~real)), logarithms, scores)

    def _check(self, y_true: Any, y_pred: Any, mask: Tensor | None, sample_weight: Any) -> None:
        shape = tuple(y_pred.shape)
        batch, _, classes = ctc.check_scores("y_pred", shape, self.data_format, self.blank_index)
        masks.check_mask(mask, shape, self.data_format)
        if not masks.sizes_agree(tuple(y_true.shape), (batch, None)):
            raise ValueError(
                f"`y_true` must have shape (batch, labels), with the {batch} rows that `y_pred` "
                f"has for data_format={self.data_format!r}. "
                f"Received: y_true.shape={tuple(y_true.shape)}"
            )
        if isinstance(y_true, np.ndarray) and (y_true >= classes).any():
            raise ValueError(
                f"`y_true` must hold labels below {classes}, the number of classes with the blank. "
                f"Received: the label {y_true.max()}"
            )
        if isinstance(y_true, np.ndarray) and ops.any(
            ctc.holds_blank(y_true, self.blank_index % (classes or 1))
        ):
            raise ValueError(
                "`y_true` has the blank between two labels. If that is a label too, give the model "
                "one more class, and pass `blank_index=-1`. "
                f"Received: blank_index={self.blank_index}"
            )
        given = sample_weight.shape if hasattr(sample_weight, "shape") else np.shape(sample_weight)
        if not any(masks.sizes_agree(tuple(given), x) for x in ((), (batch,), (batch, 1))):
            raise ValueError(
                "`sample_weight` must have one number for each row, since the steps have no losses "
                f"of their own. Received: sample_weight.shape={tuple(given)}"
            )

    def get_config(self) -> dict[str, Any]:
        names = ("blank_index", "from_logits", "data_format", "reduction", "name")
        return {name: getattr(self, name) for name in names}
