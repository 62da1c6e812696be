"""Tells rows from inputs in what `fit`, `evaluate` and `predict` are given, and makes batches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_seqlayers import internals
from keras_seqlayers.models.columns import Column, is_array, is_rows, read_column
from keras_seqlayers.models.step import Padded
from keras_seqlayers.models.traits import overrides
from keras_seqlayers.padding import masks
from keras_seqlayers.types import Shape

# The size to pad an axis of a column to, given the longest row of a batch.
Sizes = Callable[[Column, int, int], int]


@dataclass(frozen=True)
class Data:
    """The inputs, and any targets and weights, with a `Column` in place of each tensor."""

    parts: tuple[Any, ...]
    start: int = 0  # the place of its first row in what the user passed

    def __post_init__(self) -> None:
        first = self.columns[0]
        if other := next((column for column in self.columns if len(column) != len(first)), None):
            raise ValueError(
                "All inputs, targets and weights must have the same number of rows. "
                f"Received: {len(first)} in {first.name} and {len(other)} in {other.name}"
            )

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, rows: slice) -> "Data":
        parts = _map_columns(lambda column: column[rows], self.parts)
        return Data(parts, self.start + (rows.start or 0))

    @cached_property
    def columns(self) -> list[Column]:
        return _columns_in(self.parts)

    @cached_property
    def inputs(self) -> list[Column]:
        return _columns_in(self.parts[0])

    @cached_property
    def input_lengths(self) -> np.ndarray:
        """For each row, its size along each time axis of the inputs."""
        return np.concatenate([each.shapes[:, each.time_axes] for each in self.inputs], axis=1)

    def split(self, fraction: float) -> tuple["Data", "Data"]:
        """The first rows, and the last `fraction` of them, as for Keras's `validation_split`."""
        count = math.floor(len(self) * (1 - fraction))
        if not 0 < count < len(self):
            raise ValueError(
                f"`validation_split` must leave some of the {len(self)} rows for training and some "
                f"for validation. Received: validation_split={fraction}"
            )
        return self[:count], self[count:]

    def batch(self, rows: np.ndarray, sizes: Sizes, masked: bool = True, among: int = 0) -> Any:
        """These rows, with a `Padded` for each column.

        Args:
            masked: Whether the inputs get their masks.
            among: The number of batches in the epoch, if the loss is to be scaled by this one's
                share of the data.
        """

        def padded(column: Column, is_input: bool) -> Padded:
            longest = column.shapes[rows].max(axis=0)
            values, masks = column.padded(
                rows, [sizes(column, axis, int(longest[axis])) for axis in column.time_axes]
            )
            if is_input:
                return Padded(values, masks if masked else {}, {})
            shares = {
                "rows": len(rows) / len(self),
                "steps": column.steps[rows].sum() / max(column.total_steps, 1),
            }
            factors = {
                key: np.full(len(rows), share * among if among else 1, "float32")
                for key, share in shares.items()
            }
            return Padded(values, masks, factors | {"index": (rows + self.start).astype("int32")})

        inputs, *others = self.parts
        return (
            _map_columns(lambda column: padded(column, True), inputs),
            *_map_columns(lambda column: padded(column, False), others),
        )


def _map_columns(function: Callable[[Column], Any], structure: Any) -> Any:
    return tree.map_structure(lambda leaf: leaf if leaf is None else function(leaf), structure)


def _columns_in(structure: Any) -> list[Column]:
    return [leaf for leaf in tree.flatten(structure) if leaf is not None]


def read_data(
    model: Any,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    prefix: str = "",
    with_places: bool = False,
) -> Data | None:
    """The data as columns, or None if it holds only what Keras takes itself.

    Args:
        with_places: Whether to read NumPy arrays too, so that each row keeps its place in them.
    """
    if not (isinstance(x, dict) or is_rows(x) or is_array(x)):
        return None  # a dataset or a generator
    model.check_input_range(x)
    is_plain = not (with_places and _are_arrays((x, y)) and _are_alike(x, y, sample_weight))
    if is_plain and _are_arrays(y) and _are_arrays(sample_weight) and not _has_rows(model, x, y):
        count = next((array.shape[:1] for array in tree.flatten(x) if array is not None), ())
        others = (part for part in (y, sample_weight) if part is not None)
        if not count or not any(_is_one_column(model, part, count[0]) for part in others):
            return None
    inputs = _map_inputs(model, f"{prefix}x", x, y, read_column)
    count = len(_columns_in(inputs)[0])
    parts = [inputs, _read_targets(model, f"{prefix}y", y, count)]
    parts.append(_read_targets(model, f"{prefix}sample_weight", sample_weight, count))
    return Data(tuple(parts[: 3 if sample_weight is not None else 1 if y is None else 2]))


def _are_arrays(data: Any) -> bool:
    if isinstance(data, dict | list | tuple):
        return all(map(_are_arrays, data.values() if isinstance(data, dict) else data))
    return data is None or is_array(data)


def _are_alike(*parts: Any) -> bool:
    arrays = [array for array in tree.flatten(parts) if array is not None]
    are_numpy = all(isinstance(array, np.ndarray) for array in arrays)
    return are_numpy and len({array.shape[:1] for array in arrays}) == 1


def _has_rows(model: Any, x: Any, y: Any) -> bool:
    found = _map_inputs(model, "x", x, y, lambda _, data, *__, **___: is_rows(data))
    return any(tree.flatten(found))


def _map_inputs(model: Any, name: str, x: Any, y: Any, read: Callable[..., Any]) -> Any:
    """Calls `read` as `read_column` is called, for the part of `x` that belongs to each input."""
    declared = model.declared_inputs

    def match(name: str, part: Any, tensors: Any) -> Any:
        if part is None:
            return None
        if isinstance(part, dict):
            named = tensors if isinstance(tensors, dict) else _by_name(tensors)
            if missing := [key for key in named if key not in part]:
                raise ValueError(f"{name} lacks the inputs {missing}. Received: keys {list(part)}")
            return {key: match(f"{name}[{key!r}]", part[key], named[key]) for key in named}
        flat = tree.flatten(tensors)
        if len(flat) == 1 and not _is_list_of_one_input(part, flat[0].ndim):
            _check_batch_axis(model, name, part, flat[0])
            return read(name, part, flat[0].shape[1:], flat[0].dtype)
        tensors = tensors if isinstance(tensors, list | tuple) else flat
        if not isinstance(part, list | tuple) or len(part) != len(tensors):
            raise ValueError(
                f"{name} must be a list or dict with an entry for each of the inputs "
                f"{[tensor.name for tensor in flat]}. Each entry is an array or a list of rows. "
                f"Received: {type(part).__name__} of length {len(part)}"
            )
        pairs = enumerate(zip(part, tensors, strict=True))
        return tuple(match(f"{name}[{index}]", *pair) for index, pair in pairs)

    def undeclared(name: str, part: Any, is_structure: bool) -> Any:
        if isinstance(part, dict):
            return {key: undeclared(f"{name}[{key!r}]", part[key], False) for key in part}
        if is_structure:
            return tuple(undeclared(f"{name}[{i}]", each, False) for i, each in enumerate(part))
        return None if part is None else read(name, part, like=None)

    if declared is None:
        return undeclared(name, x, isinstance(x, list | tuple) and _lists_inputs(model, x, y))
    return match(name, x, declared)


def _check_batch_axis(model: Any, name: str, data: Any, declared: keras.KerasTensor) -> None:
    """Keras adds a missing last axis of size 1, and a subclass's own step may add any."""
    is_example = is_array(data) and masks.sizes_agree(tuple(data.shape), declared.shape[1:])
    steps = "__call__", "call", "train_step", "test_step", "predict_step"
    if is_example and declared.shape[-1] != 1 and not overrides(model, *steps):
        raise ValueError(
            f"{name} must be a batch of shape {declared.shape} for the input {declared.name!r}, "
            "but it has one axis too few. If it is a single example, put it in a list. "
            f"Received: an array of shape {tuple(data.shape)}"
        )


def _by_name(tensors: Any) -> dict[str, keras.KerasTensor]:
    return {tensor.name: tensor for tensor in tree.flatten(tensors)}


def _is_list_of_one_input(data: Any, rank: int) -> bool:
    """Whether `data` is `[x]` for an input `x` of this rank, and not a list of one row."""
    return isinstance(data, list | tuple) and len(data) == 1 and _depth(data[0]) >= rank


def _depth(data: Any) -> int:
    return 1 + max(map(_depth, data), default=0) if is_rows(data) else np.ndim(data)


def _lists_inputs(model: Any, x: Any, y: Any) -> bool:
    """For a model that declares no inputs: whether `x` lists inputs, as opposed to rows."""
    if internals.keras_sequential(model) is not None:
        return len(x) == 1 and model.built and _depth(x[0]) == model.inputs[0].ndim
    if (shapes := (model.get_build_config() or {}).get("input_shape")) is not None:
        return any(map(tree.is_nested, shapes))
    counts = {_count(part) for part in x if part is not None}
    if len(x) < 2 or len(counts) > 1 or None in counts or max(map(_depth, x)) < 2:
        return len(counts) == 1 and len(x) > 1 and is_array(x[0]) and _count(y) in counts
    # Both readings fit `x`. Unless the targets tell, it means what it means to Keras.
    return _count(y) in counts or not (_count(y) == len(x) or _is_regular_nest(x))


def _is_regular_nest(x: Any) -> bool:
    """Whether `x` is Python's lists of numbers all the way down, of one length on each level."""
    try:
        return not any(map(is_array, tree.flatten(x))) and np.ndim(x) > 0
    except ValueError:
        return False


def _count(data: Any) -> int | None:
    """The number of rows, if `data` is a column or a dict of them."""
    data = next(iter(data.values()), None) if isinstance(data, dict) else data
    if isinstance(data, list | tuple):
        return len(data)
    return data.shape[0] if len(getattr(data, "shape", ())) else None


def _is_one_column(model: Any, data: Any, count: int) -> bool:
    """Whether a list of targets or weights has an entry for each row, and not for each output."""
    if not isinstance(data, list | tuple):
        return False
    fits_outputs = all(part is None or _count(part) == count for part in data)
    if fits_outputs != (len(data) == count):
        return not fits_outputs
    graph = internals.graph_of(model)
    outputs = len(tree.flatten(model.loss) if graph is None else graph.outputs)
    return len(data) != outputs or (outputs == 1 and _is_one_row(model, data))


def _is_one_row(model: Any, data: Any) -> bool:
    """With one row and one output, `[y]` is a list of outputs if `y` has the output's rank."""
    graph = internals.graph_of(model)
    return graph is None or _depth(data[0]) < graph.outputs[0].ndim


def _read_targets(model: Any, name: str, data: Any, count: int) -> Any:
    graph = internals.graph_of(model)
    outputs = None if graph is None else internals.output_structure(graph)
    named = {} if graph is None else dict(zip(graph.output_names, graph.outputs, strict=True))

    def read(name: str, part: Any, output: Any, is_column: bool) -> Any:
        if isinstance(part, dict):
            known = output if isinstance(output, dict) else named
            return {key: read(f"{name}[{key!r}]", part[key], known.get(key), True) for key in part}
        if isinstance(part, list | tuple) and not is_column:
            flat = tree.flatten(output)
            pairs = enumerate(
                zip(part, flat if len(flat) == len(part) else [None] * len(part), strict=True)
            )
            return tuple(read(f"{name}[{index}]", *pair, True) for index, pair in pairs)
        if part is None:
            return None
        column = read_column(name, part, like=_row_shape(output))
        first = column.rows[0] if column.time_axes else column.rows
        if first.dtype.kind in "OSU" and first.size and isinstance(first.item(0), str | bytes):
            raise ValueError(f"{name} must hold numbers. Replace each name by its integer id.")
        return column

    return read(name, data, outputs, _is_one_column(model, data, count))


def _row_shape(output: Any) -> Shape:
    flat = tree.flatten(output)
    return flat[0].shape[1:] if len(flat) == 1 and flat[0] is not None else ()
