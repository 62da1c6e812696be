"""TensorFlow's dtypes, shapes and tensors as plain Python and NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph import limits
from keras_seqlayers.convert.graph.nodes import Shape

# The field of a TensorProto that lists the values of each dtype.
_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
    "string": "string_val",
    **dict.fromkeys(["float16", "bfloat16"], "half_val"),
    **dict.fromkeys(["int8", "int16", "int32", "uint8", "uint16"], "int_val"),
}
# Quantised values are held as the integers that they are.
_QUANTISED = {f"q{dtype}": dtype for dtype in ("int8", "uint8", "int16", "uint16", "int32")}


def decode_dtype(number: int) -> str:
    try:
        return tf.as_dtype(number).base_dtype.name
    except (TypeError, KeyError):
        raise GraphImportError(f"{number} is not a dtype.") from None


def numpy_dtype(dtype: str) -> np.dtype:
    if dtype not in _FIELDS:
        raise GraphImportError(f"Values of dtype {dtype} are not supported.")
    return np.dtype(tf.as_dtype(dtype).as_numpy_dtype)


def decode_shape(proto: Any) -> Shape:
    if proto.unknown_rank:
        return None
    if len(proto.dim) > limits.MAX_RANK:
        raise GraphImportError(f"A shape has more than {limits.MAX_RANK} axes, which is the limit.")
    return tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def known_sizes(shape: Shape) -> tuple[int, ...]:
    """The shape of a stored tensor, which can have no unknown part."""
    if shape is None or None in shape:
        raise GraphImportError(f"A stored tensor has the incomplete shape {shape}.")
    sizes = tuple(size for size in shape if size is not None)
    if math.prod(max(size, 1) for size in sizes) >= 2**56:
        raise GraphImportError(f"A tensor of shape {shape} is past the limit on size.")
    return sizes


def from_bytes(data: Any, dtype: str, shape: tuple[int, ...], padded: bool = False) -> np.ndarray:
    """A view of raw little-endian values, which may be `padded` at the end."""
    kind, count = numpy_dtype(dtype), math.prod(shape)
    spare = len(data) - count * kind.itemsize
    if dtype == "string" or spare < 0 or (spare and not padded):
        raise GraphImportError(f"{len(data)} bytes are not a {dtype} tensor of shape {shape}.")
    return np.frombuffer(data, kind, count).reshape(shape)


def decode_tensor(name: str, proto: Any, allowance: limits.Allowance) -> np.ndarray | None:
    """A tensor's value, or `None` if its dtype is one that no imported model can hold.

    A single repeated value comes back as a broadcast view, which costs nothing until it is used.
    """
    dtype = decode_dtype(proto.dtype)
    dtype = _QUANTISED.get(dtype, dtype)
    if dtype not in _FIELDS:
        return None
    shape = known_sizes(decode_shape(proto.tensor_shape))
    if content := proto.tensor_content:
        return None if dtype == "string" else from_bytes(content, dtype, shape)
    values, size = _listed_values(proto, dtype), math.prod(shape)
    if len(values) == size:
        return values.reshape(shape)
    if len(values) > size:
        raise GraphImportError(f"A tensor of shape {shape} holds {len(values)} values.")
    if len(values) > 1:
        allowance.spend(name, shape, values.itemsize)
        return np.pad(values, (0, size - len(values)), "edge").reshape(shape)
    fill = values[0] if len(values) else b"" if dtype == "string" else 0
    return np.broadcast_to(np.array(fill, values.dtype), shape)


def evaluate(build: Callable[[], Any]) -> np.ndarray:
    """The value of ops of our own, on the CPU, whether or not the caller runs eagerly."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        return np.asarray(session.run(build()))


def _listed_values(proto: Any, dtype: str) -> np.ndarray:
    field, kind = _FIELDS[dtype], numpy_dtype(dtype)
    listed = getattr(proto, field)
    if field == "half_val":  # bit patterns
        return np.fromiter(listed, "int32").astype("uint16").view(kind)
    return np.fromiter(listed, "int32" if field == "int_val" else kind).astype(kind, copy=False)
