"""The loss of a model that ends in a CRF."""

from typing import Any

import keras
from keras import ops

from keras_seqlayers import internals
from keras_seqlayers.losses.row_loss import RowLoss, Source
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.unwrapped.lost_masks import refuse_padding
from keras_seqlayers.saved_format import PACKAGE
from keras_seqlayers.tagging import checked_tags
from keras_seqlayers.types import Tensor


@keras.saving.register_keras_serializable(PACKAGE, "CRFLoss")  # the layer has the plain name
class CRF(RowLoss):
    """The negative log-likelihood of each row's tags, for an output of the `CRF` layer.

    `y_true` has a tag for each step, (batch, time), and anything at padding. `y_pred` is the
    layer's output itself, be that the tags or the marginals: the loss finds the scores behind it.
    `sample_weight` has one number for each row.

    A tag that is no class, or an order of tags that their names forbid, is an error that names its
    row. A row with no steps is not scored.

    Args:
        reduction: As for any Keras loss. The default is the mean over the rows.
        name: The name of the loss.

    Returns:
        The reduced loss, or with `reduction=None` one number for each row.

    Example:
        >>> model = Sequential([keras.Input((None, 2)), CRF()])
        >>> model.compile(loss=losses.CRF())
        >>> round(model.evaluate([np.zeros((3, 2))], [[0, 1, 1]], verbose=0), 3)  # -log(1/8)
        2.079
    """

    has_step_targets = True

    def __init__(self, *, reduction: str | None = "sum_over_batch_size", name: str = "crf") -> None:
        super().__init__(reduction=reduction, name=name)

    def row_losses(self, y_true: Any, y_pred: Any, source: Source = None) -> tuple[Tensor, Tensor]:
        if (chain := real_steps.chain_behind(y_pred)) is None:
            if source is None and internals.is_dry_run():  # a plain model gives only the shapes
                none = ops.zeros(ops.shape(y_pred)[:1], self.dtype)
                return masks.with_mask(none, none > 0), ops.cast(none, "int32")
            raise ValueError(
                "`losses.CRF` needs the unchanged output of a `CRF` layer. Make that the last "
                "layer of the model, or call the layer's `log_likelihood(scores, tags)` in a loss "
                "of your own."
            )
        mask = real_steps.mask_of(y_pred)
        refuse_padding(self.name, y_pred, mask)
        mask = chain.mask if mask is None else mask
        likelihoods, found = chain.log_likelihood(checked_tags("y_true", y_true, mask), mask)
        losses = ops.cast(-likelihoods, self.dtype)
        return masks.attach_mask(losses, ops.any(chain.mask, axis=1)), found
