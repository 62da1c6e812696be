"""The padding trial: a result on some rows is compared with that on the same rows, padded."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_SMALLEST = 1e-4  # below this scale, a difference is rounding around zero


def spread(values: np.ndarray, real: np.ndarray, axis: int, filler: Any) -> np.ndarray:
    """`values` at the places along an axis that `real` marks. `filler` is a value or a function."""
    shape = (*values.shape[:axis], len(real), *values.shape[axis + 1 :])
    padded = np.array(filler(shape) if callable(filler) else np.full(shape, filler), values.dtype)
    padded[(slice(None),) * axis + (real,)] = values
    return padded


def error(found: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, relative to the largest finite value of `wanted`."""
    if found.shape != wanted.shape:
        return np.inf
    is_same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    with np.errstate(invalid="ignore"):
        largest = np.where(is_same, 0, np.abs(found - wanted)).max(initial=0)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return float(np.nan_to_num(largest / max(scale, _SMALLEST), nan=np.inf, posinf=np.inf))


def agree(found: Sequence[Any], wanted: Sequence[Any], tolerance: float) -> bool:
    pairs = [(a, b) for a, b in zip(found, wanted, strict=True) if a is not None and b is not None]
    return all(error(np.asarray(a), np.asarray(b)) <= tolerance for a, b in pairs)


def tolerance_for(dtypes: Iterable[Any]) -> float:
    return 5e-2 if any("float16" in str(dtype) for dtype in dtypes) else 1e-3
