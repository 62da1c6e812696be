"""What a model that was imported from another framework's file keeps and must refuse."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.faults import has_values
from keras_seqlayers.runtime.cut_guard import refuse_rows
from keras_seqlayers.runtime.graph_ops import GraphOps

_DEFAULT_BATCH_SIZE = 32  # Keras's
_ON_BATCH = {"fit": "train_on_batch", "evaluate": "test_on_batch", "predict": "predict_on_batch"}


def constants_config(constants: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Text is an array of `str`. What is not UTF-8 stays `bytes`."""
    return [
        {
            "name": name,
            "dtype": array.dtype.str if array.dtype.kind in "SU" else array.dtype.name,
            "shape": list(array.shape),
            "values": [list(v) if isinstance(v, bytes) else v for v in array.ravel().tolist()],
        }
        for name, array in constants.items()
    ]


def constants_from_config(records: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {
        record["name"]: np.array(
            [bytes(v) if isinstance(v, list) else v for v in record["values"]], record["dtype"]
        ).reshape(record["shape"])
        for record in records
    }


def are_arrays(data: Any) -> bool:
    return all(hasattr(item, "shape") for item in tree.flatten(data))


def whole_batch(model: Any, x: Any, rows: int | None) -> Any:
    """The arrays that `predict` is to run at once. Keras stops after `rows`, if that is given."""
    # `predict_on_batch` takes fewer kinds of array than `predict`: no pandas on JAX.
    x = tree.map_structure(lambda array: array if ops.is_tensor(array) else np.asarray(array), x)
    if rows and not model.rows_first:
        refuse_cutting("predict", x, rows)
    return tree.map_structure(lambda array: array[:rows], x) if rows else x


def fixed_batch_size(model: Any, x: Any, batch_size: int | None) -> int | None:
    """The graph's own number of rows, if the arrays may be cut into batches of that size."""
    size = model.inputs[0].shape[0] if model.rows_first else None
    first, *others = (tuple(array.shape[:1]) for array in tree.flatten(x))
    is_multiple = size and any(first) and first[0] % size == 0 and all(o == first for o in others)
    return size if is_multiple and size in (1, batch_size) else None


def check_rows(model: Any, x: Any) -> None:
    """The layers check this too, but a TensorFlow graph that has run once cannot say why."""
    size = model.inputs[0].shape[0]
    shapes = [tuple(array.shape) for array in tree.flatten(x) if hasattr(array, "shape")]
    if size and shapes and all(shape[:1] != (size,) for shape in shapes) and fixes_rows(model):
        refuse_rows(size, f"arrays of shapes {shapes}")


def fixes_rows(model: keras.Model) -> bool:
    parts = internals.sublayers(model)
    return any(isinstance(part, GraphOps) and part.fixed_batch_size for part in parts)


def refuse_cutting(method: str, data: Any, batch_size: int | None) -> None:
    most = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    shapes = [tuple(np.shape(item)) for item in tree.flatten(data) if item is not None]
    if any(not shape or shape[0] > most for shape in shapes):
        raise ValueError(
            f"`{method}` would cut the arrays along axis 0, which is not the batch in all of this "
            "model's inputs and outputs. Pass a dataset of whole batches, or call "
            f"`{_ON_BATCH[method]}`. If the graph was imported with `batch_first=False`, import it "
            f"again without that argument. Received: arrays of shapes {shapes}"
        )


def check_range(model: Any, x: Any) -> None:
    """Raises for a 64-bit value that the model would change. JAX narrows it before any layer."""
    if not model.narrow_inputs or not (isinstance(x, dict) or are_arrays(x)):
        return
    flat = internals.flat_inputs(model, x)
    for index in model.narrow_inputs if len(flat) == len(model.inputs) else ():
        if str(getattr(flat[index], "dtype", "")).rstrip("'>").endswith("64") and has_values(
            flat[index]
        ):
            values = (
                ops.convert_to_numpy(flat[index])
                if ops.is_tensor(flat[index])
                else np.asarray(flat[index])
            )
            with np.errstate(over="ignore", invalid="ignore"):
                narrowed = values.astype("float32" if values.dtype.kind == "f" else "int32")
                is_lost = np.abs(narrowed - values) > 0.5
            if is_lost.any():
                raise ValueError(
                    f"The input {model.inputs[index].name!r} is kept in 32 bits, which cannot hold "
                    f"{values[is_lost][0]}. Ids and lengths must be below 2**31. If the input "
                    "holds larger numbers, such as timestamps, subtract an offset first."
                )
