"""A loss's value and a metric's update, for a batch that is read in a given way."""

import copy
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.masks.real_steps import RealSteps
from keras_seqlayers.scoring.batch import Batch, Reading
from keras_seqlayers.types import Tensor, as_tensor


class Total(NamedTuple):
    """A loss, as `total / count`. Both add up over batches."""

    total: Tensor
    count: Tensor

    @property
    def value(self) -> Tensor:
        return ops.divide_no_nan(self.total, self.count)


def is_stock(figure: Any) -> bool:
    function = getattr(figure, "fn", None) or getattr(figure, "_fn", None)
    kinds = [type(figure), *([function] if type(figure).__name__.endswith("Wrapper") else [])]
    return all(getattr(kind, "__module__", "").startswith("keras.") for kind in kinds)


def loss_values(loss: keras.Loss, reading: Reading, batch: Batch) -> tuple[Tensor, Batch]:
    """The values before their reduction, and the batch whose rows they are for."""
    given, labels = batch.real, real_steps.noted(batch.y_true)
    batch = batch.as_steps(keep_rank=True) if reading.by_step else batch.as_rows(reading)
    batch = batch.with_zeros() if reading.by_step and is_stock(loss) else batch.with_stand_ins()
    y_true, y_pred = as_tensor(batch.y_true, loss.dtype), as_tensor(batch.y_pred, loss.dtype)
    if given.masks and not reading.by_step:  # for a loss that calls `mask_of`
        real_steps.note(y_pred, given)
        real_steps.note(y_true, labels or RealSteps())
    call = loss.call
    if type(loss).__call__ is not keras.Loss.__call__:
        call = copy.copy(loss)
        call.reduction = None
    values = call(y_true, y_pred)
    if given.masks and reading.by_step and not len(values.shape):  # it takes a mean itself
        values = ops.vectorized_map(
            lambda pair: call(pair[0][None], pair[1][None]), [y_true, y_pred]
        )
    return values, batch


def reduced(values: Tensor, weights: Tensor | None, rows: Tensor | None, reduction: Any) -> Total:
    """Keras's reduction, over the real rows. With `"sum"` the count is that of their values."""
    rank = len(values.shape)
    if not rank:  # the loss has made its own reduction, so that a weight can only scale it
        weights = None if weights is None else ops.mean(weights)
        rows = None
    # A loss may mask some of its values itself, as with `ignore_class`.
    real = masks.combine(masks.mask_of(values), rows)
    real = None if real is None else masks.place(real, range(len(real.shape)), rank)
    counted = ops.ones_like(values) if real is None else masks.fill(ops.ones_like(values), real)
    values = values if real is None else masks.fill(values, real)
    if weights is not None:
        weights = as_tensor(weights, keras.backend.standardize_dtype(values.dtype))
        while len(weights.shape) > rank and weights.shape[-1] == 1:
            weights = ops.squeeze(weights, -1)
        # From the left, so that a weight for each row is never taken for one for each step.
        weights = masks.place(weights, range(len(weights.shape)), rank)
        values = values * weights
        counted = counted * weights if reduction == "mean_with_sample_weight" else counted
    return Total(ops.sum(values), ops.sum(counted))


def update_metric(metric: keras.Metric, reading: Reading, batch: Batch) -> None:
    """Hands `metric` the steps or the rows, with a weight of zero for those that are padding."""
    has_steps = reading.by_step and batch.real.masks
    batch = batch.as_steps(keep_rank=False) if reading.by_step else batch.as_rows(reading)
    batch = batch.with_stand_ins()
    y_true, y_pred, weights = batch.y_true, batch.y_pred, batch.weights
    if has_steps and len(y_pred.shape) == 1:
        y_pred = y_pred[:, None]
    if has_steps and len(y_true.shape) == 1 and tuple(y_pred.shape[1:]) == (1,):
        y_true = y_true[:, None]
    if batch.real.rows is not None:
        real = ops.cast(batch.real.rows, metric.dtype)
        if weights is None or not len(weights.shape):
            weights = real if weights is None else real * ops.cast(weights, metric.dtype)
        while len(weights.shape) > 1 and weights.shape[-1] == 1:
            weights = ops.squeeze(weights, -1)
    if weights is None:
        metric.update_state(y_true, y_pred)
    else:
        metric.update_state(y_true, y_pred, sample_weight=_shaped_for(metric, weights, y_pred))


def _shaped_for(metric: Any, weights: Tensor, y_pred: Tensor) -> Tensor:
    """Most metrics line weights up from the left. These two kinds want one for each entry."""
    if isinstance(metric, keras.metrics.IoU):
        shape = ops.shape(y_pred) if metric.sparse_y_pred else ops.shape(y_pred)[:-1]
    elif isinstance(metric, keras.metrics.RootMeanSquaredError) or len(y_pred.shape) < 3:
        return weights
    else:
        shape = ops.shape(y_pred)[: len(y_pred.shape) - isinstance(metric, keras.metrics.Mean)]
    return ops.broadcast_to(masks.place(weights, range(len(weights.shape)), len(shape)), shape)
