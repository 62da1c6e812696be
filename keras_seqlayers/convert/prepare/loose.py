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


def find_loose(graph: Graph, stored: StoredVariables) -> dict[str, np.ndarray]:
    """Call it once the outputs are set, on the graph with all its other nodes."""
    needed = {node.name for node in graph.upstream(graph.outputs, controls=True)}
    consumers = graph.consumers()
    # Freezing keeps only what was asked for. Other graphs are littered with TensorFlow's own.
    is_pruned = not any(node.op in ("Assert", "RestoreV2") for node in graph.nodes.values())
    found = {}
    for name, node in graph.nodes.items():
        source = graph.producer(Ref(name)) if node.dtypes and not consumers[name] else node
        if name in needed:
            continue
        if source.op == "Const" and not consumers[name]:
            value, label = source.attrs["value"], source.name if source.trainable else name
            is_named = not _UNNAMED.fullmatch(name) and (is_pruned or "/" not in name)
            if _fits(value) and (is_named or _is_table(value)):
                found[label] = value
        elif _is_square(node, stored) and not any(
            user.op.startswith(_TAKE_WEIGHTS) for user in _users(consumers, node)
        ):
            found[name] = (node if node.op == "Const" else stored.as_const(node)).attrs["value"]
    return {name: _with_text(value) for name, value in found.items()}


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
