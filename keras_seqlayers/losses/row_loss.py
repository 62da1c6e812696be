"""The base of the losses that score a whole row's labels at once."""

from typing import Any, TypeAlias

import keras
from keras import ops

from keras_seqlayers import faults, internals
from keras_seqlayers.padding import masks
from keras_seqlayers.scoring.batch import check_row_weights
from keras_seqlayers.scoring.figures import reduced
from keras_seqlayers.types import Tensor, as_tensor

# The model that is being scored and its outputs, if the caller knows them.
Source: TypeAlias = internals.Scoring | None


class RowLoss(keras.Loss):
    """A loss with one value for each row, which can find a row's labels at fault."""

    has_step_targets = False

    def __init__(self, *, reduction: str | None, name: str) -> None:
        # Keras casts the labels to this dtype too, which half precision would round.
        dtype = keras.backend.result_type(keras.config.floatx(), "float32")
        super().__init__(name, reduction, dtype)

    def row_losses(self, y_true: Any, y_pred: Any, source: Source = None) -> tuple[Tensor, Tensor]:
        """Each row's loss, with a mask of the rows that count, and its kind of fault."""
        raise NotImplementedError

    def unreduced(self, y_true: Any, y_pred: Any, weights: Any, source: Source = None) -> Tensor:
        """The same losses, once their faults are reported. The weights are only checked."""
        losses, found = self.row_losses(y_true, y_pred, source)
        check_row_weights(weights, found.shape[0])
        counts = ops.logical_or(masks.mask_of(losses), found > 0)
        # A compiled step goes on to its update, which a batch with a fault must not drive.
        losses = ops.where(ops.any(found > 0), ops.stop_gradient(losses), losses)
        return masks.attach_mask(faults.report_labels(found, losses), counts)

    @internals.keeping_weights
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        losses, weights = self.unreduced(y_true, y_pred, sample_weight), as_tensor(sample_weight)
        if self.reduction in ("none", None):
            return losses * (1 if weights is None else as_tensor(ops.ravel(weights), self.dtype))
        result = reduced(losses, weights, None, self.reduction)
        if self.reduction == "sum":
            return result.total
        return internals.scale_loss_for_distribution(result.value)

    def get_config(self) -> dict[str, Any]:
        return {"reduction": self.reduction, "name": self.name}
