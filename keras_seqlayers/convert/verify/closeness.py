"""When two results count as equal."""

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < 1:
        raise GraphImportError(f"`tolerance` must be at least 0 and below 1. Received: {tolerance}")


def difference(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> tuple[float, bool]:
    """The largest absolute difference, and whether every value is close enough."""
    if found.shape != wanted.shape:
        return np.inf, False
    if wanted.dtype.kind in "biu":
        tolerance = 0
    elif wanted.dtype.itemsize == 2:
        tolerance = max(tolerance, 1e-2 if wanted.dtype == "float16" else 5e-2)
    found, wanted = found.astype("float64"), wanted.astype("float64")
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    gaps = np.nan_to_num(np.abs(found[~same] - wanted[~same]), nan=np.inf, posinf=np.inf)
    sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    # Small outputs, such as probabilities over many classes, are held to their own scale.
    allowed = tolerance * (sizes[~same] + min(1, sizes.max(initial=0) or 1))
    return float(gaps.max(initial=0)), bool(np.all(gaps <= allowed))
