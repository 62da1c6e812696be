"""Losses that take each row's steps from the mask."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlayers import ctc, export, faults, internals
from keras_seqlayers.padding import masks, real_steps
from keras_seqlayers.padding.formats import check_data_format
from keras_seqlayers.padding.unwrapped import refuse_padding
from keras_seqlayers.saved_format import register
from keras_seqlayers.scoring.batch import as_tensor
from keras_seqlayers.scoring.figures import reduced
from keras_seqlayers.scoring.probabilities import gives_logits
from keras_seqlayers.types import Tensor

__all__ = ["CTC"]

_TOLERANCE = 0.02  # wide enough for a softmax in bfloat16
_LEAST_PROBABILITY = 1e-30  # its logarithm, and the gradient of that, are finite in float32
# What is wrong with a row, by the number that `row_losses` gives it, less one.
FAULTS = (
    "has a label that is no class. Labels must be whole numbers below the number of classes.",
    "has the blank among its labels. If that is a label too, give the model one more class, and "
    "pass `blank_index=-1`.",
    "has scores that may be probabilities or logits, and the model does not tell which. Pass "
    "`from_logits=False` or `from_logits=True` to the CTC loss.",
    "has too few frames for its label, which needs one for each entry and one more between two "
    "equal ones. Use smaller strides, or pass `skip_impossible=True` to leave such rows out.",
)


@register
class CTC(keras.Loss):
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
        # Keras casts the labels to this dtype too, which half precision would round.
        super().__init__(
            name, reduction, keras.backend.result_type(keras.config.floatx(), "float32")
        )
        self.blank_index = ctc.check_blank_index(blank_index)
        self.from_logits = None if from_logits is None else bool(from_logits)
        self.skip_impossible = bool(skip_impossible)
        self.data_format = check_data_format(data_format)

    @internals.keeping_weights
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        losses, found = self.row_losses(y_true, y_pred, sample_weight, _said_by_model(y_pred))
        if (sink := faults.label_sink.get()) is not None:
            sink(faults.first_fault(found))
        else:
            counts, is_sound = masks.mask_of(losses), ops.equal(found, 0)
            losses = masks.fill(losses, faults.raise_if_possible(found, FAULTS, is_sound), math.nan)
            losses = masks.attach_mask(losses, ops.logical_or(counts, ~is_sound))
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

    def row_losses(
        self, y_true: Any, y_pred: Any, sample_weight: Any, said: bool | None
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss, with a mask of the rows that count, and each row's fault, or zero.

        Args:
            sample_weight: It is only checked.
            said: Whether the model says that `y_pred` holds logits, if it says anything.
        """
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
        said = False if getattr(real_steps.noted(y_pred), "is_softmax", False) else said
        from_logits = said if self.from_logits is None else self.from_logits
        logits, is_unclear = self._logits(y_pred, scores, real, from_logits)
        listed = (real_steps.noted(y_true) or real_steps.RealSteps()).mask
        labels = ops.cast(ops.convert_to_tensor(y_true), self.dtype)
        wrong = [
            *ctc.label_faults(labels, logits.shape[-1], self.blank_index, listed),
            is_unclear,
        ]
        is_sound = ~ops.any(ops.stack(wrong), axis=0)
        labels = masks.fill(labels, masks.combine(is_sound[:, None], listed), -1)
        losses, fits = ctc.row_losses(
            ops.cast(labels, "int32"), logits, real, self.blank_index, is_sound
        )
        wrong += [] if self.skip_impossible else [~fits]
        found = ops.zeros_like(fits, dtype="int32")
        for kind, is_wrong in reversed(list(enumerate(wrong, 1))):
            found = ops.where(ops.logical_and(is_wrong, ops.any(real, axis=1)), kind, found)
        # A compiled step goes on to its update, which such a batch must not drive.
        losses = ops.where(ops.any(found > 0), ops.stop_gradient(losses), losses)
        return masks.attach_mask(losses, ops.logical_and(fits, is_sound)), found

    def _logits(
        self, y_pred: Any, scores: Tensor, real: Tensor, from_logits: bool | None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and for each row whether it is unclear that they are."""
        scores = masks.fill(ops.cast(scores, self.dtype), real[..., None])
        is_clear = ops.zeros(ops.shape(real)[:1], "bool")
        if from_logits:
            return scores, is_clear

        def in_every_frame(holds: Tensor) -> Tensor:
            return ops.all(ops.logical_or(ops.all(holds, axis=-1), ~real), axis=1)

        logits = scores if from_logits is None else ops.log(ops.maximum(scores, _LEAST_PROBABILITY))
        sums_to_one = ops.abs(ops.sum(scores, axis=-1, keepdims=True) - 1) < _TOLERANCE
        may_be_softmax = in_every_frame(ops.logical_and(sums_to_one, scores >= 0))
        noted = real_steps.noted(y_pred)
        before = internals.logits_of(y_pred) if noted is None else noted.logits
        if before is not None and self.data_format == "channels_last":
            # Keras keeps the input of a softmax, which cannot underflow. It keeps a sigmoid's too.
            before = masks.fill(ops.cast(before, self.dtype), real[..., None])
            is_its_softmax = in_every_frame(ops.abs(ops.softmax(before) - scores) < _TOLERANCE / 2)
            is_its_softmax = ops.logical_and(is_its_softmax, may_be_softmax)
            logits = ops.where(is_its_softmax[:, None, None], before, logits)
            may_be_softmax = ops.logical_and(may_be_softmax, ~is_its_softmax)
        return logits, may_be_softmax if from_logits is None else is_clear

    def _check(self, y_true: Any, y_pred: Any, mask: Tensor | None, sample_weight: Any) -> None:
        shape = tuple(y_pred.shape)
        batch, _, _ = ctc.check_scores("y_pred", shape, self.data_format, self.blank_index)
        masks.check_mask(mask, shape, self.data_format)
        if not masks.sizes_agree(tuple(y_true.shape), (batch, None)):
            raise ValueError(
                f"`y_true` must have shape (batch, labels), with the {batch} rows that `y_pred` "
                f"has for data_format={self.data_format!r}. "
                f"Received: y_true.shape={tuple(y_true.shape)}"
            )
        given = sample_weight.shape if hasattr(sample_weight, "shape") else np.shape(sample_weight)
        if not any(masks.sizes_agree(tuple(given), x) for x in ((), (batch,), (batch, 1))):
            raise ValueError(
                "`sample_weight` must have one number for each row, since the steps have no losses "
                f"of their own. Received: sample_weight.shape={tuple(given)}"
            )

    def get_config(self) -> dict[str, Any]:
        names = (
            "blank_index",
            "from_logits",
            "skip_impossible",
            "data_format",
            "reduction",
            "name",
        )
        return {name: getattr(self, name) for name in names}


@export.uncompiled
def _said_by_model(y_pred: Any) -> bool | None:
    """Whether `y_pred` holds logits, if it is an output of a model that is computing its loss."""
    if (scoring := internals.scoring_model()) is None:
        return None
    places = (index for index, y in enumerate(tree.flatten(scoring.y_pred)) if y is y_pred)
    return next((gives_logits(scoring.model, index) for index in places), None)
