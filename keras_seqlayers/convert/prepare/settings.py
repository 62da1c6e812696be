"""Proves the value that a flag, a keep probability or a drop rate has at inference.

Each is tried at 0 and at 1. A value is proved if it turns off some of what only training does, and
turns none of that on.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, const_node
from keras_seqlayers.convert.graph.tensors import numpy_dtype
from keras_seqlayers.convert.graph.tracing import (
    ADD_OPS,
    CARRIERS,
    FUSED_NORM_OPS,
    SELECT_OPS,
    VARIABLE_OPS,
    Constants,
    downstream,
    from_data,
)
from keras_seqlayers.convert.prepare.random_masks import MOST_RATES, drawn_mask
from keras_seqlayers.convert.readers.variables import StoredVariables

_NORMAL_OPS = ("RandomStandardNormal", "TruncatedNormal", "StatelessRandomNormalV2")
_MOST_SETTINGS = 32  # each takes two passes over the graph

Sign = tuple[str, str]  # what training does, and the address of the node that does it


def inference_values(
    graph: Graph,
    defaults: Iterable[Ref],
    listed: list[Ref],
    stored: StoredVariables,
    resolve: Callable[[Graph], None],
) -> dict[Ref, np.ndarray]:
    """The proved value of each setting that has none, or whose default is another.

    `resolve` leaves only the live side of each cond on a constant.
    """
    needed = {node.name: node for node in graph.upstream(graph.outputs, controls=True)}
    flags = [ref for ref in defaults if ref.node in needed and graph.dtype(ref) == "bool"]
    pending = [*(Ref(name) for name, node in needed.items() if _may_be_setting(node)), *flags]
    pending = [ref for ref in pending if ref not in listed][:_MOST_SETTINGS]
    values: dict[Ref, np.ndarray] = {}

    def trial(given: dict[Ref, np.ndarray]) -> Graph:
        nodes = needed | {ref.node: const_node(ref.node, value) for ref, value in given.items()}
        tried = Graph(nodes, [], graph.outputs).copy()
        resolve(tried)
        return tried

    def proved(ref: Ref) -> np.ndarray | None:
        shape = needed[ref.node].attrs.get("shape") or ()
        both = [np.full(shape, number, numpy_dtype(graph.dtype(ref))) for number in (0, 1)]
        try:
            graphs = [trial(values | {ref: value}) for value in both]
        except GraphImportError:  # an output lies in one of the branches
            return None
        signs = [set(_signs_of_training(tried)) for tried in graphs]
        for side in 0, 1:
            if signs[side] < signs[1 - side]:
                is_normalised = any(kind == "norm" for kind, _ in signs[1 - side] - signs[side])
                is_unready = is_normalised and _never_updated(
                    graphs[side], graphs[1 - side], stored
                )
                return None if is_unready else both[side]
        return None

    # One setting's value may uncover what another controls.
    while found := {ref: value for ref in pending if (value := proved(ref)) is not None}:
        values |= found
        pending = [ref for ref in pending if ref not in found]
    current = Constants(graph)
    return {ref: value for ref, value in values.items() if current.scalar(ref) != value.flat[0]}


def _may_be_setting(node: Node) -> bool:
    if node.op != "Placeholder" or not any(
        kind in node.dtypes[0] for kind in ("bool", "int", "float")
    ):
        return False
    shape = node.attrs["shape"] or ()
    is_rates = len(shape) == 1 and "float" in node.dtypes[0] and 0 < (shape[0] or 0) <= MOST_RATES
    return not node.dtypes[0].startswith("q") and (is_rates or not shape)


def _live(constants: Constants) -> dict[str, Node]:
    """The nodes that the outputs need, without the side of a `Select` that is never chosen."""
    graph, found = constants.graph, {}
    pending = [ref.node for ref in graph.outputs]
    while pending:
        if (name := pending.pop()) not in found:
            node = found[name] = graph.nodes[name]
            chosen = constants.scalar(node.inputs[0]) if node.op in SELECT_OPS else None
            inputs = node.inputs if chosen is None else [node.inputs[1 if chosen else 2]]
            pending += (ref.node for ref in inputs)
    return found


def _signs_of_training(graph: Graph) -> Iterator[Sign]:
    for constants in Constants(graph).scopes():
        live = Graph(_live(constants))
        for name, node in live.nodes.items():
            address = constants.graph.path + name
            if (mask := drawn_mask(constants, Ref(name))) and mask.keep != 1:
                yield "dropout", address
            elif node.op in _NORMAL_OPS and _is_added_to_data(live, node):
                yield "noise", address
            elif _uses_batch_statistics(constants, node):
                yield "norm", address


def _is_added_to_data(graph: Graph, noise: Node) -> bool:
    """As against a sample that takes the data's place, which inference may draw."""
    data, noisy = from_data(graph), downstream(graph.consumers(), [noise.name])
    return any(
        node.op in (*ADD_OPS, "Mul")
        and any(r.node in data and r.node not in noisy for r in node.inputs)
        for node in map(graph.nodes.__getitem__, noisy)
    )


def _uses_batch_statistics(constants: Constants, node: Node) -> bool:
    if node.op in FUSED_NORM_OPS:
        return node.attrs["is_training"]
    if node.op not in ("Mean", "Sum"):
        return False
    axes, squares = (
        constants.value(node.inputs[1]),
        constants.graph.producer(node.inputs[0], CARRIERS),
    )
    if squares.op == "Square":
        squares = constants.graph.producer(squares.inputs[0])
    return squares.op in ("SquaredDifference", "Sub") and axes is not None and 0 in axes


def _never_updated(inference: Graph, training: Graph, stored: StoredVariables) -> bool:
    """Whether a variance that only inference reads is still all ones, beside a mean of zeros."""
    unread = _live(Constants(training))
    levels = set()
    for name, node in _live(Constants(inference)).items():
        if name not in unread and (node.trainable or node.op in VARIABLE_OPS):
            value = (stored.as_const(node) if node.op in VARIABLE_OPS else node).attrs["value"]
            levels |= {number for number in (0, 1) if np.all(value == number)}
    return levels == {0, 1}
