"""Holds lists against what a rehearsal of one step has shown, and names the row at fault."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import tree

from keras_seqlayers.models.data import Data
from keras_seqlayers.models.step import SameLength, StepContext
from keras_seqlayers.padding.masks import real_steps

# The shape of each row of the flat output with this index.
OutputShapes = Callable[[Any], np.ndarray]

_OTHER_TARGETS = (
    "For one label for each row, pass `return_sequences=False` to the last recurrent layer. For "
    "labels that are not aligned with the steps, compile with `losses.CTC()`, and with no metric "
    "but `metrics.ErrorRate()`. "
)


def check_lengths(data: Data, step: StepContext, output_shapes: OutputShapes) -> None:
    for demand in dict.fromkeys(step.demands):
        _check_length(data, demand, output_shapes)


def _check_length(data: Data, demand: SameLength, output_shapes: OutputShapes) -> None:
    column, (other, axis) = data.columns[demand.column], demand.other
    if other is None:
        wanted, source = output_shapes(demand.output)[:, axis], "the model's output"
    else:
        wanted, source = data.columns[other].shapes[:, axis], data.columns[other].name
    wrong = column.shapes[:, demand.axis] != wanted
    if other is not None and column.inner:  # the words of a row must agree one by one
        theirs = data.columns[other].inner or [None] * len(column)
        for row, pair in enumerate(zip(column.inner, theirs, strict=True)):
            own, their = ((masks or {}).get(demand.axis - 1) for masks in pair)
            wrong[row] |= own is not None and not np.array_equal(own, np.asarray(their))
    if wrong.any():
        row, is_target = wrong.argmax(), demand.column >= len(data.inputs)
        advice = _OTHER_TARGETS if is_target and wrong.mean() > 0.5 else ""
        raise ValueError(
            f"Row {row} of {column.name} must have the same length as row {row} of {source}, which "
            f"is {wanted[row]}. {advice}Received: shape {tuple(column.shapes[row, 1:].tolist())}"
        )


def check_labels(data: Data, step: StepContext) -> None:
    """On JAX, Keras's sparse cross-entropy is zero for a label beyond the last class."""
    if not any(isinstance(column.rows, list) for column in data.inputs):
        return  # the shape of a padded array does not show which rows are empty
    for index, classes in step.classes.items():
        column = data.columns[index]
        labels = np.concatenate(column.rows, None) if column.time_axes else column.rows
        if not np.any(labels >= classes):
            continue
        for row in np.flatnonzero(data.input_lengths.all(axis=1)):  # an empty row is not scored
            if np.any(column.rows[row] >= classes):
                raise ValueError(
                    f"Row {row} of {column.name} has a label that is out of range. The model gives "
                    f"scores for {classes} classes, so the labels must run from 0 to "
                    f"{classes - 1}. Received: the label {np.max(column.rows[row])}"
                )


def scoring_error(data: Data, step: StepContext, cause: Exception) -> ValueError:
    """What to raise if the model ran in the rehearsal, and then its loss or a metric failed."""
    if _has_one_label_for_many_steps(data, step):
        return ValueError(
            "The model gives an output at each step, but the targets have one label for each row. "
            "Pass `return_sequences=False` to the last recurrent layer, or pool the steps."
        )
    sizes = [y.shape[-1] for y in step.outputs[-1] if len(y.shape)]
    shapes = {column.name: column.shapes[0, 1:].tolist() for column in data.columns}
    return ValueError(
        f"The loss or a metric failed on a padded batch: {cause}\nThe model's outputs have the "
        f"last sizes {sizes}, and row 0 of the data has the shapes {shapes}."
    )


def _has_one_label_for_many_steps(data: Data, step: StepContext) -> bool:
    (output, *others), target = step.outputs[-1], tree.flatten(data.parts[1])[0]
    real = real_steps.noted(output)
    if others or target is None or target.time_axes or not (real and real.masks):
        return False
    return target.rows.shape[1:] in ((), (1,), tuple(output.shape[2:]))
