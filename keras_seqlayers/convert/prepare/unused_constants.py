"""Finds the constants that a file holds for its owner: an alphabet, a rate, a CRF's transitions."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import CARRIERS, LSTM_OPS, VARIABLE_OPS
from keras_seqlayers.convert.readers.variables import StoredVariables

_MOST_ELEMENTS = 2**18
_READS = (*CARRIERS, "ReadVariableOp")
_TAKE_WEIGHTS = ("MatMul", "BatchMatMul", "Einsum", "Gather", "ResourceGather", *LSTM_OPS)
_UNNAMED = re.compile(r"(.*/)?Const(_\d+)?")


def find_unused(graph: Graph, file: Graph, stored: StoredVariables) -> dict[str, np.ndarray]:
    """`graph` has its outputs set, and still all its other nodes. `file` is as it was read."""
    needed = {node.name for node in graph.upstream(graph.outputs, controls=True)}
    found = {name: value for name, value in _unread(file) if name not in needed}
    consumers = graph.consumers()
    for name, node in graph.nodes.items():
        if name not in needed and _is_square(node, stored):
            users = [user.op for user in _users(consumers, node)]
            if not any(op.startswith(_TAKE_WEIGHTS) for op in users):
                found[name] = (node if node.op == "Const" else stored.as_const(node)).attrs["value"]
    return {name: _with_text(value) for name, value in found.items()}


def _unread(file: Graph) -> Iterator[tuple[str, np.ndarray]]:
    consumers = file.consumers()
    # Freezing keeps only what was asked for. Other graphs are littered with TensorFlow's own.
    is_pruned = not any(node.op in ("Assert", "RestoreV2") for node in file.nodes.values())
    for name, node in file.nodes.items():
        for key, value in node.attrs.items() if node.op == "NoOp" else ():  # a carrier of settings
            if isinstance(value, int | float | str):
                yield (
                    f"{name}/{key}",
                    np.array(value.encode(), object) if isinstance(value, str) else np.array(value),
                )
        if (
            node.dtypes
            and not consumers[name]
            and (source := file.producer(Ref(name))).op == "Const"
        ):
            value = source.attrs["value"]
            is_named = not _UNNAMED.fullmatch(name) and (is_pruned or "/" not in name)
            if _fits(value) and (is_named or _is_table(value)):
                yield source.name if name == f"{source.name}/read" else name, value


def _with_text(array: np.ndarray) -> np.ndarray:
    """TensorFlow's strings are bytes, and an alphabet may be packed in them."""
    if array.dtype == object:
        with contextlib.suppress(UnicodeDecodeError):
            return np.array([each.decode() for each in array.flat], object).reshape(array.shape)
    return np.array(array)


def _fits(value: np.ndarray | None) -> bool:
    return value is not None and 0 < value.size <= _MOST_ELEMENTS


def _is_table(value: np.ndarray) -> bool:
    return value.dtype.kind == "f" and value.min() < value.max()


def _is_square(node: Node, stored: StoredVariables) -> bool:
    """Whether a node is a square matrix that was trained."""
    if node.op == "Const" and node.trainable:
        shape = node.attrs["value"].shape
    elif node.op in VARIABLE_OPS and stored.is_trainable(node):
        shape = node.attrs["shape"] or ()
    else:
        return False
    is_square = (
        len(shape) == 2 and shape[0] == shape[1] and 1 < (shape[0] or 0) ** 2 <= _MOST_ELEMENTS
    )
    return is_square and (node.op == "Const" or stored.holds(node))


def _users(consumers: dict[str, list[Node]], node: Node) -> Iterator[Node]:
    for user in consumers[node.name]:
        yield from _users(consumers, user) if user.op in _READS else [user]
