"""What TensorFlow's registry says about an op: its attributes and the dtypes of its arguments."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph import limits
from keras_seqlayers.convert.graph.tensors import decode_dtype


@functools.lru_cache(maxsize=4096)
def op_def(op: str) -> Any:
    """The op's `OpDef`, or `None` for a custom op or one that TensorFlow has dropped."""
    try:
        return _registry().op_def_for_type(op)
    except (RuntimeError, tf.errors.NotFoundError):
        return None


@functools.cache
def _registry() -> Any:
    return tf.Graph()


def argument_dtypes(arguments: Iterable[Any], attrs: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each input or output argument of an op, the dtypes of the tensors that it stands for."""
    found = {}
    for argument in arguments:
        if argument.type_list_attr:
            found[argument.name] = list(attrs[argument.type_list_attr])
            continue
        dtype = attrs[argument.type_attr] if argument.type_attr else decode_dtype(argument.type)
        count = attrs[argument.number_attr] if argument.number_attr else 1
        if not 0 <= count <= limits.MAX_NODES:
            raise GraphImportError(f"{argument.number_attr}={count} is out of range.")
        found[argument.name] = [dtype] * count
    return found


def flat_dtypes(arguments: Iterable[Any], attrs: Mapping[str, Any]) -> list[str]:
    return [dtype for dtypes in argument_dtypes(arguments, attrs).values() for dtype in dtypes]
