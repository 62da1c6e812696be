"""Finds how a loss or a metric reads a sequence, so that padding cannot change its figure."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import backend, ops, tree

from keras_seqlayers.padding.custom import trial
from keras_seqlayers.padding.custom.sandbox import in_isolation
from keras_seqlayers.padding.errors import PaddingError
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.masks.real_steps import RealSteps
from keras_seqlayers.scoring import figures
from keras_seqlayers.scoring.batch import BY_STEP, Batch, Reading
from keras_seqlayers.scoring.figures import is_stock

_LOWEST = -1e4  # a logit whose probability is zero, and which fits float16
_BY_ROW = [Reading(False, lined, filler) for lined in (False, True) for filler in (0, _LOWEST)]
_DRAWS, _STEPS = 4, 5
_WHOLE_BATCH = ("dice", "tversky", "circle")
_REMEDY = (
    "Make it return a value for each step, as Keras's losses and metrics do, or make it leave out "
    "the steps that `mask_of(y_pred)` marks as padding. A metric class must apply `sample_weight`."
)


def joins_rows(loss: keras.Loss) -> bool:
    """Whether a stock loss's value for one row depends on the others."""
    return is_stock(loss) and getattr(getattr(loss, "fn", None), "__name__", "") in _WHOLE_BATCH


def reading_of(figure: Any, batch: Batch) -> Reading:
    """The way to read `batch`, with which padding does not change a loss or a metric."""
    real, rank = batch.real, len(batch.y_pred.shape)
    if not real.masks:
        return BY_STEP
    if is_stock(figure) and not joins_rows(figure):
        axis = getattr(figure, "_fn_kwargs", {}).get("axis", -1)
        counts_entries = not isinstance(figure, keras.Loss | keras.metrics.Mean)
        if (counts_entries or axis % rank not in real.axes) and batch.step_axes(batch.y_true):
            return BY_STEP
    shapes = [_row_shape(batch, y) for y in (batch.y_true, batch.y_pred)]
    return in_isolation(partial(_try, figure, batch, *shapes))


def _row_shape(batch: Batch, tensor: Any) -> list[int]:
    """That of a batch of one short row."""
    axes = (batch.step_axes(tensor) or [0])[1:]
    sizes = [n if type(n) is int and a not in axes else _STEPS for a, n in enumerate(tensor.shape)]
    sizes[(batch.step_axes(tensor) or [0])[0]] = 1
    return sizes


def _try(figure: Any, batch: Batch, true_shape: list[int], pred_shape: list[int]) -> Reading:
    """Compares Keras's figure for random rows with ours for the same rows, padded."""
    rng, axes = np.random.default_rng(0), batch.real.axes
    dtypes = [backend.standardize_dtype(y.dtype) for y in (batch.y_true, batch.y_pred)]
    true_axes = batch.step_axes(batch.y_true)
    rows = [
        (rng.integers(0, 2, true_shape), rng.uniform(0.05, 0.95, pred_shape)) for _ in range(_DRAWS)
    ]
    # Zeros at padding would win a maximum over these, of which the first is the right class.
    rows.append((np.zeros(true_shape, int), -np.sort(rows[0][1], axis=None).reshape(pred_shape)))
    places = np.isin(np.arange(2 * _STEPS), np.arange(_STEPS) + 2 * bool(true_axes))

    def sample(y_true: np.ndarray, y_pred: np.ndarray, real: np.ndarray, reading: Reading) -> Batch:
        for axis in axes[1:]:
            y_pred = trial.spread(y_pred, real, axis, 0)
        for axis in (true_axes or [])[1:] if reading.has_step_targets else ():
            y_true = trial.spread(y_true, real, axis, 0)
        masks = {
            axis: ops.convert_to_tensor(np.tile(real, [1, *[len(real)] * (len(mask.shape) - 2), 1]))
            for axis, mask in batch.real.masks.items()
        }
        tensors = (ops.cast(y, dtype) for y, dtype in zip((y_true, y_pred), dtypes, strict=True))
        return Batch(*tensors, None, RealSteps(masks, batch_axis=axes[0]))  # type: ignore[call-arg]

    def figures_of(score: Callable[[Batch], Any], real: np.ndarray, reading: Reading) -> Any:
        try:
            with keras.StatelessScope():
                found = [score(sample(*row, real, reading)) for row in rows]
                return [np.asarray(ops.convert_to_numpy(y), "float64") for y in tree.flatten(found)]
        except Exception:  # each backend, and each function, has its own kinds
            return None

    wanted = figures_of(partial(_alone, figure), np.ones(_STEPS, bool), BY_STEP)
    tolerance = trial.tolerance_for(dtypes)
    for reading in _BY_ROW if joins_rows(figure) else [BY_STEP, *_BY_ROW]:
        found = figures_of(partial(_ours, figure, reading), places, reading)
        if wanted and found and trial.agree(found, wanted, tolerance):
            return reading
    if wanted is None and is_stock(figure):
        return BY_STEP  # Keras's own cannot take sequences, as `F1Score` cannot
    if wanted is None:  # it may take nothing but rows
        found = figures_of(partial(_ours, figure, BY_STEP), places, BY_STEP)
        wanted = figures_of(partial(_on_steps_alone, figure), np.ones(_STEPS, bool), BY_STEP)
        if wanted and found and trial.agree(found, wanted, tolerance):
            return BY_STEP
    raise PaddingError(f"On random inputs, padding changed {figure.name!r}. {_REMEDY}")


def _alone(figure: Any, batch: Batch) -> Any:
    real_steps.note(batch.y_pred, batch.real)
    if isinstance(figure, keras.Loss):
        return ops.mean(figure(batch.y_true, batch.y_pred))
    figure.reset_state()
    figure.update_state(batch.y_true, batch.y_pred)
    return figure.result()


def _on_steps_alone(figure: Any, batch: Batch) -> Any:
    return _alone(figure, batch.as_steps(keep_rank=False))


def _ours(figure: Any, reading: Reading, batch: Batch) -> Any:
    if isinstance(figure, keras.Loss):
        values, rows = figures.loss_values(figure, reading, batch)
        result = figures.reduced(values, None, rows.real.rows, figure.reduction)
        return result.total if figure.reduction == "sum" else result.value
    figure.reset_state()
    figures.update_metric(figure, reading, batch)
    return figure.result()
