"""What BlockLSTM and its cell accept as arguments, and their errors for the rest."""

import math
from numbers import Integral, Real
from typing import Any

import keras
import numpy as np

from keras_seqlayers.padding.masks import sizes_agree
from keras_seqlayers.padding.masks.formats import reformat_shape
from keras_seqlayers.types import Shape

_OWN_LOOP = "Leave it out: the fastest way to run is chosen at each call."
_STOCK_ARGUMENTS = {
    "use_bias": (
        "It always has a bias. Leave the argument out, or use Keras's layer, as in "
        "`MaskZero(keras.layers.LSTM(...), mask_value=None)`."
    ),
    **dict.fromkeys(("unroll", "use_cudnn", "implementation"), _OWN_LOOP),
    "unit_forget_bias": (
        "Use `forget_bias` instead. Its default of 1 stands for True. Pass 0 for False, or to "
        "load the weights of Keras's layer."
    ),
    "zero_output_for_mask": "Leave it out: outputs are always zero at masked steps.",
    "time_major": 'Use `data_format="time_major"`.',
}
_OF_THE_LOOP = (
    *("return_sequences", "return_state", "go_backwards", "stateful"),
    *("unroll", "zero_output_for_mask"),
)
_NOT_OF_A_STEP = {
    **dict.fromkeys(_OF_THE_LOOP, "Give it to the `keras.layers.RNN` around the cell."),
    **dict.fromkeys(("return_gates", "data_format", "time_major"), "Use `BlockLSTM`."),
}


def refuse_foreign_arguments(layer: str, kwargs: dict[str, Any], is_cell: bool) -> None:
    """Says what to do in place of an argument that a similar layer has."""
    remedies = _STOCK_ARGUMENTS | (_NOT_OF_A_STEP if is_cell else {})
    for name, value in kwargs.items():
        if name in remedies:
            raise ValueError(
                f"{layer} has no argument `{name}`. {remedies[name]} Received: {name}={value!r}"
            )


def check_units(units: Any) -> int:
    if isinstance(units, bool) or not isinstance(units, Integral) or int(units) <= 0:
        raise ValueError(f"`units` must be a positive integer. Received: units={units!r}")
    return int(units)


def check_number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"`{name}` must be a finite number. Received: {name}={value!r}")
    return float(value)


def check_rate(name: str, rate: Any) -> float:
    if not 0 <= check_number(name, rate) < 1:
        raise ValueError(f"`{name}` must be at least 0 and below 1. Received: {name}={rate!r}")
    return float(rate)


def check_sequences(shape: Shape, data_format: str, features: int | None = None) -> Shape:
    """The (time, batch, features) sizes of an input, whose features must be known and agree."""
    shape = tuple(shape)
    if len(shape) == 3 and not any(isinstance(size, tuple | list) for size in shape):
        sizes = reformat_shape(shape, data_format, "time_major")
        if sizes[2] is not None if features is None else sizes_agree(sizes[2:], (features,)):
            return sizes
    names: Any = ("time", "batch", "features" if features is None else str(features))
    axes = ", ".join(map(str, reformat_shape(names, "time_major", data_format)))
    raise ValueError(
        f"`sequences` must have rank 3, with shape ({axes}) and a known number of features, "
        f"for data_format={data_format!r}. Received: sequences.shape={shape}"
    )


def check_step(shape: Shape, features: int | None = None) -> Shape:
    """The same for the (batch, features) of one step."""
    shape = tuple(shape)
    if len(shape) == 2 and type(shape[1]) is int and features in (None, shape[1]):
        return shape
    raise ValueError(
        f"`inputs` must be one step, of shape (batch, {features or 'features'}) with a known "
        "number of features. For a sequence, use `keras.layers.RNN(cell)`. "
        f"Received: inputs.shape={shape}"
    )


def check_state(name: str, state: Any, batch: int | None, units: int) -> None:
    parts = state if isinstance(state, list | tuple) else [state]
    shapes = [tuple(part.shape) if hasattr(part, "shape") else np.shape(part) for part in parts]
    if len(shapes) != 2 or not all(sizes_agree(shape, (batch, units)) for shape in shapes):
        raise ValueError(
            f"`{name}` must be [h, c], each of shape (batch, units) = {(batch, units)}. "
            f"Received: {name} with shapes {shapes}"
        )


def check_stateful_batch(built: int | None, batch: int | None) -> None:
    if built is None:
        raise ValueError(
            "`stateful=True` needs a known batch size, as from `keras.Input(..., batch_size=...)`. "
            "Received: a batch size of None"
        )
    if not sizes_agree((built,), (batch,)):
        raise ValueError(f"{wrong_stateful_batch(built)} Received: a batch size of {batch}")


def wrong_stateful_batch(built: int) -> str:
    return (
        f"`sequences` must have the batch size that the stateful layer was built with, {built}. "
        f"Give `fit`, `evaluate` and `predict` `batch_size={built}` and a multiple of {built} "
        "rows. You can add rows of padding to reach that number. For another size, build a second "
        "model and give it the weights with `set_weights`."
    )


def check_lengths(lengths: Any, steps: int | None, batch: int | None) -> None:
    if not hasattr(lengths, "shape"):  # plain numbers, whose values can be checked as well
        lengths = np.asarray(lengths)
    shape, dtype = tuple(lengths.shape), keras.backend.standardize_dtype(lengths.dtype)
    if "int" not in dtype or not any(sizes_agree(shape, x) for x in ((), (batch,), (batch, 1))):
        raise ValueError(
            f"`sequence_length` must be an integer, or integers of shape (batch,) = ({batch},) or "
            f"(batch, 1). Received: sequence_length with shape {shape} and dtype {dtype}"
        )
    most = steps if type(steps) is int else math.inf
    if isinstance(lengths, np.ndarray) and not np.all((lengths >= 0) & (lengths <= most)):
        raise ValueError(
            f"`sequence_length` must lie between 0 and the number of steps, {steps}. "
            f"Received: sequence_length={lengths.tolist()}"
        )
