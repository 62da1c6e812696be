"""What BlockLSTM accepts as arguments, and its errors for the rest."""

import math
from numbers import Integral, Real
from typing import Any

import keras
import numpy as np

from keras_seqlayers.padding.formats import reformat_shape
from keras_seqlayers.padding.masks import sizes_agree
from keras_seqlayers.types import Shape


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
        raise ValueError(
            f"`sequences` must have the batch size that the stateful layer was built with, "
            f"{built}. Received: a batch size of {batch}"
        )


def check_lengths(lengths: Any, steps: int | None, batch: int | None) -> None:
    if not hasattr(lengths, "shape"):  # plain numbers, whose values can be checked as well
        lengths = np.asarray(lengths)
    shape, dtype = tuple(lengths.shape), keras.backend.standardize_dtype(lengths.dtype)
    if "int" not in dtype or not (shape == () or sizes_agree(shape, (batch,))):
        raise ValueError(
            f"`sequence_length` must be an integer, or integers of shape (batch,) = ({batch},). "
            f"Received: sequence_length with shape {shape} and dtype {dtype}"
        )
    most = steps if type(steps) is int else math.inf
    if isinstance(lengths, np.ndarray) and not np.all((lengths >= 0) & (lengths <= most)):
        raise ValueError(
            f"`sequence_length` must lie between 0 and the number of steps, {steps}. "
            f"Received: sequence_length={lengths.tolist()}"
        )
