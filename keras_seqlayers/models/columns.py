"""The user's data as columns: one for each input, target and weight, with a row an example."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlayers.types import Shape


@dataclass(frozen=True, eq=False)
class Column:
    """The rows of one input, target or weight.

    Attributes:
        name: What the user calls it, for messages.
        rows: One array if no axis is time, and otherwise a list with an array for each row.
        time_axes: The axes of a batch along which the rows differ in size.
        inner: For each row that is uneven itself, as the words of a sentence are: its masks.
    """

    name: str
    rows: Any
    time_axes: tuple[int, ...] = ()
    inner: list[dict[int, np.ndarray] | None] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> "Column":
        return replace(self, rows=self.rows[rows], inner=self.inner and self.inner[rows])

    @cached_property
    def shapes(self) -> np.ndarray:
        """The shape that each row has as a batch of one."""
        if not self.time_axes:
            return np.broadcast_to((1, *self.rows.shape[1:]), (len(self), self.rows.ndim))
        return np.array([(1, *row.shape) for row in self.rows])

    @cached_property
    def distinct_lengths(self) -> dict[int, list[int]]:
        return {axis: np.unique(self.shapes[:, axis]).tolist() for axis in self.time_axes}

    @cached_property
    def steps(self) -> np.ndarray:
        """How many real steps each row has. They are the innermost ones, if there are several."""
        counts = self.shapes[:, self.time_axes].prod(axis=1)
        for index, masks in enumerate(self.inner or ()):
            counts[index] = masks[max(masks)].sum() if masks else counts[index]
        return counts

    @cached_property
    def total_steps(self) -> int:
        return int(self.steps.sum())

    def padded(
        self, indices: np.ndarray, sizes: Sequence[int]
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """These rows, followed by zeros up to `sizes` on the time axes, and each axis's mask."""
        if not self.time_axes:
            return self.rows[indices], {}
        shapes = self.shapes[indices]
        shape = [len(indices), *shapes[0, 1:]]
        masks, mask = {}, np.ones(len(indices), bool)
        for axis, size in zip(self.time_axes, sizes, strict=True):
            shape[axis] = size
            lengths = shapes[:, axis].reshape(-1, *[1] * mask.ndim)
            masks[axis] = mask = mask[..., None] & (np.arange(size) < lengths)
        dtype = self.rows[0].dtype
        values = np.full(shape, "", object) if dtype.kind == "O" else np.zeros(shape, dtype)
        for place, index in enumerate(indices.tolist()):
            row = self.rows[index]
            if self.time_axes == (1,):
                values[place, : len(row)] = row
                continue
            values[place][tuple(map(slice, row.shape))] = row
            for axis, own in ((self.inner and self.inner[index]) or {}).items():
                masks[axis + 1][place][tuple(map(slice, own.shape))] = own
        return values, masks


def is_array(data: Any) -> bool:
    """Whether `data` is one array of numbers or text, as opposed to a collection of rows."""
    if not hasattr(data, "shape") or hasattr(data, "row_splits"):
        return False
    if getattr(data, "dtype", None) != np.dtype(object) or not len(data.shape) or not len(data):
        return True
    return not is_rows(np.asarray(data).flat[0]) and not np.ndim(np.asarray(data).flat[0])


def is_rows(data: Any) -> bool:
    """Whether `data` is a list, a tuple, an object array or a ragged tensor."""
    return isinstance(data, list | tuple) or (hasattr(data, "shape") and not is_array(data))


def read_column(
    name: str,
    data: Any,
    shape: Shape | None = None,
    dtype: str | None = None,
    like: Shape | None = (),
) -> Column:
    """Checks and converts the rows.

    Args:
        shape: That of a row, with None for each time axis, if it is declared.
        like: Otherwise, a shape whose None entries say where time is. With None it is the
            first axis, but for plain vectors of floats, which are features.
    """
    if not is_rows(data):
        if not hasattr(data, "shape") or not len(data.shape):
            raise ValueError(f"{name} must be an array or a list of rows. Received: {data!r}")
        return Column(name, _as_numpy(data))
    rows = data.to_list() if hasattr(data, "row_splits") else list(data)
    if not rows:
        raise ValueError(f"{name} has no rows.")
    rows = [
        row if type(row) is np.ndarray and row.dtype.kind != "O" else _converted(name, index, row)
        for index, row in enumerate(rows)
    ]
    dtype = dtype or _dtype_of(rows)
    if like is None:
        like = (
            () if "float" in dtype and all(np.ndim(x) == 1 for x in _arrays_in(rows)) else (None,)
        )
    shape = _shape_of(rows, like) if shape is None else shape
    read = [_read_row(name, index, row, shape, dtype) for index, row in enumerate(rows)]
    arrays, inner = [array for array, _ in read], [masks for _, masks in read]
    if time_axes := tuple(axis + 1 for axis, size in enumerate(shape) if size is None):
        return Column(name, arrays, time_axes, inner if any(inner) else None)
    return Column(name, np.stack(arrays))


def _as_numpy(data: Any) -> np.ndarray:
    return ops.convert_to_numpy(data) if ops.is_tensor(data) else np.asarray(data)


def _converted(name: str, index: int, row: Any) -> Any:
    """An array, or for a row that is uneven itself a list of its converted parts."""
    if row is None or isinstance(row, dict | set):
        raise ValueError(f"Row {index} of {name} must hold numbers. Received: {row!r}")
    try:
        array = _as_numpy(row)
    except ValueError:
        return [_converted(name, index, part) for part in row]
    if array.dtype.kind == "O" and array.ndim:
        if isinstance(row, list | tuple):
            return [_converted(name, index, part) for part in row]
        return _converted(name, index, array.tolist())
    return array


def _arrays_in(row: Any) -> list[np.ndarray]:
    return [row] if isinstance(row, np.ndarray) else [a for part in row for a in _arrays_in(part)]


def _shape_of(rows: list[Any], like: Shape = ()) -> Shape:
    """The shape that most rows have, with None for time.

    Time is where `like` has None, or else the first axis along which the rows differ, and any
    along which a row is uneven itself.
    """
    if uneven := next((row for row in rows if isinstance(row, list)), None):
        return (None, *_shape_of(uneven))
    shapes = [row.shape for row in rows if row.size] or [rows[0].shape]
    rank = statistics.mode(map(len, shapes))
    sizes = list(zip(*(shape for shape in shapes if len(shape) == rank), strict=True))
    varying = [axis for axis, each in enumerate(sizes) if len(set(each)) > 1]
    time = [axis for axis, size in enumerate(like[:rank]) if size is None] or varying[:1]
    return tuple(None if a in time else statistics.mode(each) for a, each in enumerate(sizes))


def _dtype_of(rows: list[Any]) -> str:
    dtypes = {array.dtype for array in _arrays_in(rows) if array.size}
    if any(dtype.kind in "SUO" for dtype in dtypes):
        return "string"
    dtype = np.result_type(*dtypes or {np.dtype(int)})
    if dtype.itemsize < 8:
        return dtype.name
    return keras.config.floatx() if dtype.kind == "f" else "int32"


def _read_row(
    name: str, index: int, row: Any, shape: Shape, dtype: str
) -> tuple[np.ndarray, dict[int, np.ndarray] | None]:
    if isinstance(row, list):
        return _read_uneven_row(name, index, row, shape, dtype)
    if not row.size and row.ndim < len(shape) and None in shape:  # as `[]` is
        row = row.reshape(*row.shape, *(size or 0 for size in shape[row.ndim :]))
    elif row.ndim + 1 == len(shape) and shape[-1] == 1:  # Keras adds and drops such an axis too
        row = row[..., None]
    elif row.ndim == len(shape) + 1 and row.shape[-1] == 1:
        row = row[..., 0]
    if not _fits(row.shape, shape):
        raise _wrong_shape(name, index, shape, f"shape {row.shape}")
    return _cast(name, index, row, dtype), None


@lru_cache(maxsize=4096)
def _fits(found: tuple[int, ...], shape: Shape) -> bool:
    pairs = zip(shape, found, strict=False)
    return len(found) == len(shape) and all(size in (None, own) for size, own in pairs)


def _read_uneven_row(
    name: str, index: int, row: list[Any], shape: Shape, dtype: str
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    if len(shape) < 2 or shape[0] is not None or None not in shape[1:]:
        raise _wrong_shape(name, index, shape, "parts that differ in size")
    read = [_read_row(name, index, part, shape[1:], dtype) for part in row]
    time_axes = tuple(axis for axis, size in enumerate(shape) if axis and size is None)
    parts = Column(name, [array for array, _ in read], time_axes, [masks for _, masks in read])
    return parts.padded(np.arange(len(row)), parts.shapes[:, time_axes].max(axis=0))


def _wrong_shape(name: str, index: int, shape: Shape, received: str) -> ValueError:
    if None in shape:
        advice = ", where None is any length. If you passed a single sequence, put it in a list"
    else:
        advice = (
            ". Pad the rows to that shape, or give the `keras.Input` of the model a length of None"
        )
    return ValueError(
        f"Row {index} of {name} must have shape {shape}{advice}. Received: {received}"
    )


def _cast(name: str, index: int, row: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "string":
        return row.astype(object)
    if row.dtype == dtype or not row.size:
        return row.astype(dtype, copy=False)
    if row.dtype.kind in "SUO":
        raise ValueError(f"Row {index} of {name} must hold numbers. Received: {row.item(0)!r}")
    with np.errstate(invalid="ignore"):
        cast = row.astype(dtype)
    if cast.dtype.kind in "iub" and (changed := cast != row).any():
        raise ValueError(
            f"Row {index} of {name} must hold numbers that fit {dtype}. Received: {row[changed][0]}"
        )
    return cast
