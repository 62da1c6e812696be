"""Lines targets and weights up with a model's outputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.losses import CTC
from keras_seqlayers.metrics import ErrorRate
from keras_seqlayers.models.step import current_step
from keras_seqlayers.packing import packed_positions, take_steps
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.errors import PaddingError
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.masks.real_steps import RealSteps
from keras_seqlayers.padding.plan.stock import inner_padding_value
from keras_seqlayers.scoring.batch import Batch, Reading
from keras_seqlayers.types import Tensor


def real_in_output(index: int, y_pred: Tensor) -> RealSteps | None:
    """For what a subclass hands on in place of an output, such as a multiple of it: its steps."""
    step = current_step()
    if step is None or not step.outputs or real_steps.real_steps_of(y_pred):
        return None
    output = step.outputs[-1][index] if index < len(step.outputs[-1]) else None
    if output is None or (real := real_steps.real_steps_of(output)) is None:
        return None
    if len(y_pred.shape) < len(output.shape) and len(y_pred.shape) <= len(real.axes) > 1:
        return RealSteps(rows=real.rows)  # it has reduced the steps itself
    sizes = [tuple(y.shape[a] for a in real.axes if a < len(y.shape)) for y in (y_pred, output)]
    if real.masks and (len(step.outputs) > 1 or not masks.sizes_agree(*sizes)):
        raise PaddingError(
            f"The tensor that the loss or metric has got, of shape {tuple(y_pred.shape)}, is not "
            "an output of the model, so its mask is not known. Give it one with "
            "`MaskZero(mask_value=None)(y_pred, mask=mask)`."
        )
    return replace(real, logits=None, is_softmax=False) if masks.sizes_agree(*sizes) else None


def lined_up(batch: Batch, reading: Reading) -> Batch:
    """With each step of a target or a weight from a list where the output has that step."""
    y_true = _lined_up(batch, batch.y_true) if reading.has_step_targets else batch.y_true
    weights = None if batch.weights is None else _lined_up(batch, batch.weights)
    return replace(batch, y_true=y_true, weights=weights)


def _lined_up(batch: Batch, tensor: Tensor) -> Tensor:
    step, real = current_step(), batch.real
    if step is None or id(tensor) not in step.columns:
        return tensor
    own = real_steps.noted(tensor)
    if not real.masks or (axes := batch.step_axes(tensor)) is None:
        for axis in own.masks if own else ():
            step.demand_length(tensor, axis, batch.y_pred, min(axis, len(batch.y_pred.shape) - 1))
        return tensor
    result = tensor
    for axis, its_axis in zip(axes[1:], real.axes[1:], strict=True):
        if not (own or real.follows):  # two padded arrays
            return tensor
        step.demand_length(tensor, axis, batch.y_pred, its_axis)
        extent, last = real.extent(its_axis), ops.shape(tensor)[axis] - 1
        size = extent.shape[-1]
        if extent is real.follows.get(its_axis) and size is not None and size == tensor.shape[axis]:
            continue
        if len(extent.shape) == 2:
            result = take_steps(result, ops.minimum(packed_positions(extent), last), 0, axis)
        else:
            steps = ops.arange(ops.shape(extent)[-1], dtype="int32")
            result = ops.take(result, ops.minimum(steps, last), axis)
    return result


def note_labels(loss: keras.Loss, batch: Batch) -> None:
    """Tells the step what a loss takes its targets for, so that they can be checked."""
    if (step := current_step()) is None:
        return
    if isinstance(loss, CTC):
        step.blanks[id(batch.y_true)] = loss.blank_index
    is_sparse = getattr(loss, "fn", None) is keras.losses.sparse_categorical_crossentropy
    if not (is_sparse and internals.is_dry_run()):  # labels are checked once, after the rehearsal
        return
    # A label that is ignored, that has no weight or that lies at a masked step may be any number.
    options = loss.get_config()
    has_only_real_steps = not batch.real.masks or (
        real_steps.noted(batch.y_true) and inner_padding_value(step.model) is None
    )
    is_plain = options.get("ignore_class") is None and batch.weights is None
    if has_only_real_steps and is_plain and id(batch.y_true) in step.columns:
        step.classes[step.columns[id(batch.y_true)]] = batch.y_pred.shape[options.get("axis", -1)]


def check_blank(metric: keras.Metric, batch: Batch) -> None:
    """Raises if a metric would decode scores with another blank than they are trained with."""
    step, shape = current_step(), batch.y_pred.shape
    if step and isinstance(metric, ErrorRate) and len(shape) == 3:
        blank = step.blanks.get(id(batch.y_true), metric.blank_index)
        if (blank - metric.blank_index) % shape[-1]:
            raise ValueError(
                f"The metric {metric.name!r} must have the `blank_index` of the CTC loss. Pass "
                f"`ErrorRate(blank_index={blank})`. Received: blank_index={metric.blank_index}"
            )


def check_class_weight(class_weight: Any, sample_weight: Any) -> dict[int, float] | None:
    if class_weight is None:
        return None
    if sample_weight is not None:
        raise ValueError("Pass `class_weight` or `sample_weight`, and not both.")
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            "`class_weight` must be a dict from classes to weights. "
            f"Received: class_weight={class_weight!r}"
        )
    return {int(key): float(weight) for key, weight in class_weight.items()}


def class_weights(class_weight: dict[int, float], y: Any, output_rank: int) -> Tensor:
    """The weight of each row or step of `y`, which holds classes or is one-hot. Others weigh 1."""
    if y is None or tree.is_nested(y):
        raise ValueError("`class_weight` needs targets, and a model with one output.")
    own = real_steps.noted(y)
    is_last_time = own is not None and len(y.shape) - 1 in own.masks
    if len(y.shape) == output_rank > 1 and not is_last_time:
        y = ops.squeeze(y, -1) if y.shape[-1] == 1 else ops.argmax(y, axis=-1)
    floatx = keras.config.floatx()
    classes, weights = (
        np.array(list(part), floatx) for part in (class_weight, class_weight.values())
    )
    is_class = ops.equal(ops.expand_dims(ops.round(ops.cast(y, floatx)), -1), classes)
    return ops.where(ops.any(is_class, -1), ops.sum(ops.cast(is_class, floatx) * weights, -1), 1)
