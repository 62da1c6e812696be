"""The bases of the metrics that read the mask on `y_pred` themselves."""

import weakref
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlayers import faults, internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.unwrapped.lost_masks import refuse_padding
from keras_seqlayers.scoring.batch import check_row_weights
from keras_seqlayers.types import Tensor, as_tensor


class SequenceMetric(keras.Metric):
    """`has_step_targets` says whether `y_true` has the steps of `y_pred`."""

    has_step_targets = True

    def mask_on(self, y_pred: Tensor) -> Tensor | None:
        """The mask. It is an error if the model has lost it."""
        mask = _mask_on(y_pred)
        refuse_padding(self.name, y_pred, mask)
        return mask


class Ratio(SequenceMetric):
    """One sum over all rows, divided by another. So the batches do not matter."""

    def __init__(self, *, name: str) -> None:
        super().__init__(keras.backend.result_type(keras.config.floatx(), "float32"), name)
        self.sums = self.add_variable((2,), "zeros", name="sums")

    def row_terms(self, y_true: Any, y_pred: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        """For each row: what it adds to the two sums, and its fault, as in `first_kind`."""
        raise NotImplementedError

    @internals.keeping_weights
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        y_true, y_pred = _padded(y_true), as_tensor(_padded(y_pred))
        *terms, found = self.row_terms(y_true, y_pred, self.mask_on(y_pred))
        check_row_weights(sample_weight, found.shape[0])
        factors = faults.report_labels(found, ops.ones_like(found, self.dtype))
        if sample_weight is not None:
            factors = factors * ops.ravel(as_tensor(sample_weight, self.dtype))
        self.sums.assign_add(ops.sum(ops.cast(ops.stack(terms), self.dtype) * factors, axis=1))

    def result(self) -> Tensor:
        return ops.divide_no_nan(*ops.unstack(ops.convert_to_tensor(self.sums)))


def _padded(ids: Any) -> Any:
    """Rows of ids in a list, as `predict` returns them, are filled up with -1."""
    if isinstance(ids, list) and all(np.ndim(row) == 1 for row in ids):
        return keras.utils.pad_sequences(ids, padding="post", value=-1, dtype="float32")
    return ids


_recomputed: dict[int, Tensor | None] = {}


def _mask_on(y_pred: Tensor) -> Tensor | None:
    """On JAX, outputs lose their masks as they leave the gradient, so the model is called again.

    The compiler keeps no more of that call than the masks need.
    """
    if (mask := real_steps.mask_of(y_pred)) is not None:
        return mask
    if (
        real_steps.noted(y_pred) is None
        and id(y_pred) not in _recomputed
        and (step := internals.jax_training_step())
    ):
        again, _ = step.call_again()
        for output, masked in zip(tree.flatten(step.outputs), tree.flatten(again), strict=True):
            if output is not None:
                _recomputed[id(output)] = masks.any_mask_of(masked)
                weakref.finalize(output, _recomputed.pop, id(output), None)
    return _recomputed.get(id(y_pred))
