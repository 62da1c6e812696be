"""Proves the value that a flag, a keep probability or a drop rate has at inference.

Each is tried at 0 and at 1. A value is proved if it turns off some of what only training does, and
turns none of that on. Flags come first, since a rate may mean something else once they are off.
Those without a default come before the others, whose branches may merely contain a dropout.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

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
    downstream,
    from_data,
    is_write,
    used_by,
)
from keras_seqlayers.convert.lowering.constants import Constants
from keras_seqlayers.convert.prepare.moments import Moments
from keras_seqlayers.convert.prepare.random_masks import MOST_RATES, drawn_mask
from keras_seqlayers.convert.readers.variables import StoredVariables

_NORMAL_OPS = ("RandomStandardNormal", "TruncatedNormal", "StatelessRandomNormalV2")
_AVERAGING_OPS = (*CARRIERS, *ADD_OPS, "Sub", "Mul", "Squeeze")
_MOST_SETTINGS = 32  # each takes two passes over the graph
_OTHER_MODES = (2, 3)  # an integer may choose among training, evaluation and prediction

Sign = tuple[str, str]  # what training does, and the address of the node that does it


class Setting(NamedTuple):
    value: np.ndarray
    reads_untrained: bool  # whether it picks moving statistics that were never updated

    @property
    def reason(self) -> str:
        warning = (
            ". The moving statistics were never updated, so the other value may predict better"
        )
        return ", which turns off what only training does" + warning * self.reads_untrained


def inference_values(
    graph: Graph, candidates: list[Ref], stored: StoredVariables, resolve: Callable[[Graph], None]
) -> dict[Ref, Setting]:
    """The proved value of each candidate that has none, or whose default is another.

    `resolve` leaves only the live side of each cond on a constant.
    """
    needed = {node.name: node for node in graph.upstream(graph.outputs, controls=True)}
    pending = [r for r in candidates if r.node in needed and _may_be_setting(needed[r.node])]
    pending = pending[:_MOST_SETTINGS]
    settled: dict[Ref, Setting] = {}

    def filled(ref: Ref, number: int) -> np.ndarray:
        shape = needed[ref.node].attrs.get("shape") or ()
        return np.full(shape, number, numpy_dtype(graph.dtype(ref)))

    def trial(ref: Ref, number: int) -> Graph:
        given = {other: each.value for other, each in settled.items()} | {ref: filled(ref, number)}
        nodes = needed | {r.node: const_node(r.node, array) for r, array in given.items()}
        resolve(tried := Graph(nodes, [], graph.outputs).copy())
        return tried

    def proved(ref: Ref) -> Setting | None:
        try:
            graphs = [trial(ref, n) for n in (0, 1)]
            signs = [set(_signs_of_training(tried)) for tried in graphs]
            own, other = (0, 1) if signs[0] < signs[1] else (1, 0)
            if not signs[own] < signs[other]:
                return None
            modes = [trial(ref, n) for n in _OTHER_MODES if "int" in graph.dtype(ref)]
        except GraphImportError:  # an output lies in one of the branches
            return None
        off, on = graphs[own], graphs[other]
        rivals = (mode for mode in modes if set(_signs_of_training(mode)) <= signs[own])
        if not all(_computes_the_same(off, rival) for rival in rivals):
            return None
        if modes and needed[ref.node].op == "Const" and not _is_only_a_flag(off, on, modes, stored):
            return None
        kinds = {kind for kind, _ in signs[other] - signs[own]}
        kept = _own_arrays(off, on, stored) if "norm" in kinds else []
        is_untrained = all(any(np.all(each == n) for each in kept) for n in (0, 1))
        # With nothing in its place, a normalisation may be a choice about the features.
        return Setting(filled(ref, own), is_untrained) if kept or kinds != {"norm"} else None

    # One setting's value may uncover what another controls.
    while found := {ref: setting for ref in pending if (setting := proved(ref))}:
        flags = {ref: setting for ref, setting in found.items() if "float" not in graph.dtype(ref)}
        required = {ref: flags[ref] for ref in flags if needed[ref.node].op == "Placeholder"}
        settled |= required or flags or found
        for ref in [ref for ref in found if ref not in settled]:
            if _computes_the_same(trial(ref, 0), trial(ref, 1)):  # the flags made it moot
                settled[ref] = found[ref]
        pending = [ref for ref in pending if ref not in settled]
    defaults = Constants(graph)
    return {
        ref: setting
        for ref, setting in settled.items()
        if (default := defaults.scalar(ref)) is None
        or (default != setting.value and not setting.reads_untrained)
    }


def _may_be_setting(node: Node) -> bool:
    dtype, shape = node.dtypes[0], list(node.attrs.get("shape") or ())
    if node.op != "Placeholder":  # a rate's default is the one that it trains with
        is_flag = node.op == "Const" and dtype.startswith(("bool", "int", "uint8"))
        return is_flag and node.attrs["value"].tolist() in (0, 1)
    if dtype.startswith(("float", "bfloat")) and len(shape) == 1:
        return 0 < (shape[0] or 0) <= MOST_RATES
    return not shape and dtype.startswith(("bool", "int", "uint8", "float", "bfloat"))


def _live(constants: Constants) -> dict[str, Node]:
    """The nodes that the outputs need, without the side of a `Select` that is never chosen."""
    graph, found = constants.graph, {}
    pending = [ref.node for ref in graph.outputs]
    while pending:
        if (name := pending.pop()) not in found:
            node = found[name] = graph.nodes[name]
            chosen = constants.scalar(node.inputs[0]) if node.op in SELECT_OPS else None
            inputs = node.inputs if chosen is None else [node.inputs[1 if chosen else 2]]
            pending += [*(ref.node for ref in inputs), *node.controls]
    return found


def _computes_the_same(first: Graph, second: Graph) -> bool:
    """Whether two trials of one graph run the same nodes on the same constants."""

    def steps(graph: Graph) -> dict[Ref, bytes | None]:
        constants, used = Constants(graph), used_by(graph, graph.outputs)
        nodes = (n for n in _live(constants).values() if constants.value(Ref(n.name)) is None)
        refs = used.intersection(ref for node in nodes for ref in node.inputs)
        values = {ref: constants.value(ref) for ref in (*refs, *graph.outputs)}
        return {ref: None if value is None else value.tobytes() for ref, value in values.items()}

    return steps(first) == steps(second)


def _is_only_a_flag(off: Graph, on: Graph, modes: list[Graph], stored: StoredVariables) -> bool:
    """As against an integer that counts, as a step does, or that picks layers, as a task does."""
    is_binary = all(_computes_the_same(off, mode) or _computes_the_same(on, mode) for mode in modes)
    return is_binary and all(array.ndim < 2 for array in _own_arrays(on, off, stored))


def _signs_of_training(graph: Graph) -> Iterator[Sign]:
    for constants in Constants(graph).scopes():
        live = Graph(_live(constants))
        of_batches = {ref.node for ref in Moments(constants.graph).of_batches()}
        for name, node in live.nodes.items():
            address = constants.graph.path + name
            if (mask := drawn_mask(constants, Ref(name))) and mask.keep != 1:
                yield "dropout", address
            elif node.op in _NORMAL_OPS and _is_added_to_data(live, node):
                yield "noise", address
            elif name in of_batches or _uses_batch_statistics(constants, node):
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
    """Whether a node takes a batch's variance, or moves an average towards its mean."""
    graph = constants.graph
    if node.op in FUSED_NORM_OPS:
        return node.attrs["is_training"]
    if is_write(node):
        terms = [ref.node for ref in node.inputs[1:]]
        for term in (graph.nodes[name] for name in terms):
            terms += {r.node for r in term.inputs if term.op in _AVERAGING_OPS}.difference(terms)
        return any(_pools_rows(constants, graph.nodes[name]) for name in terms)
    if not _pools_rows(constants, node):
        return False
    squares = graph.producer(node.inputs[0], CARRIERS)
    is_deviation = squares.op == "Square" and graph.producer(squares.inputs[0]).op == "Sub"
    return is_deviation or squares.op == "SquaredDifference"


def _pools_rows(constants: Constants, node: Node) -> bool:
    axes = constants.value(node.inputs[1]) if node.op in ("Mean", "Sum") else None
    return axes is not None and 0 in axes


def _own_arrays(trial: Graph, other: Graph, stored: StoredVariables) -> list[np.ndarray]:
    """The stored arrays that a trial reads, and that the other does not read or only updates."""
    read = {node.name for node in other.upstream(other.outputs)}
    read &= _live(Constants(other)).keys()
    read -= {other.origin(n.inputs[0], CARRIERS).node for n in other.nodes.values() if is_write(n)}
    nodes = (node for name, node in _live(Constants(trial)).items() if name not in read)
    constants = (stored.as_const(node) if node.op in VARIABLE_OPS else node for node in nodes)
    arrays = (node.attrs["value"] for node in constants if node.op == "Const")
    return [array for array in arrays if np.ndim(array) and array.dtype.kind == "f"]
