"""Joins the parts of a partitioned variable into the one weight that they stand for."""

from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, const_node, identity_node
from keras_seqlayers.convert.graph.tracing import SELECT_OPS
from keras_seqlayers.convert.lowering.constants import Constants


class _Use(NamedTuple):
    """A node that takes all of a variable's parts, and the whole variable as that node sees it."""

    node: Node
    parts: tuple[str, ...]
    readers: list[str]
    value: np.ndarray
    ids: Ref | None = None  # for a lookup


def join_partitions(graph: Graph) -> None:
    constants, by_parts = Constants(graph), defaultdict(list)
    readers = defaultdict(set)
    for node in graph.nodes.values():
        if use := _concatenation(constants, node) or _lookup(graph, node):
            by_parts[use.parts].append(use)
        for ref in node.inputs if node.op != "Identity" else ():
            readers[graph.origin(ref).node].add(node.name)
    for parts, uses in by_parts.items():
        known = {name for use in uses for name in use.readers}
        # Joining for some uses only would split a shared weight in two.
        if all(readers[part] <= known for part in parts) and all(
            np.array_equal(use.value, uses[0].value, equal_nan=True) for use in uses[1:]
        ):
            name = _shared_scope(parts) or parts[0]
            # The concatenation, or an Identity of it, bears the variable's name, and hands it on.
            bearer = graph.origin(Ref(name)).node if name in graph.nodes else None
            if any(use.node.name == bearer and use.ids is None for use in uses):
                del graph.nodes[name]
            whole = graph.add(const_node(name, uses[0].value, graph.nodes[parts[0]].trainable))
            for use in uses:
                if use.node.name != whole.node:
                    _use_whole(graph, use, whole)
    _drop_flattening(graph, [use for uses in by_parts.values() for use in uses if use.ids])
    graph.prune()


def _shared_scope(names: tuple[str, ...]) -> str:
    levels = zip(*(name.split("/") for name in names), strict=False)
    return "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _parts(graph: Graph, refs: list[Ref], axis: int) -> list[Node] | None:
    parts = [graph.producer(ref) for ref in refs]
    if not parts or {(part.op, part.trainable) for part in parts} not in (
        {("Const", True)},
        {("Const", False)},
    ):
        return None
    shapes = [np.shape(part.attrs["value"]) for part in parts]
    if len({part.name for part in parts}) < len(parts) or not all(
        0 <= axis < len(s) for s in shapes
    ):
        return None
    return parts if len({s[:axis] + s[axis + 1 :] for s in shapes}) == 1 else None


def _concatenation(constants: Constants, node: Node) -> _Use | None:
    axis = constants.scalar(node.inputs[-1]) if node.op == "ConcatV2" else None
    if axis is None or not (parts := _parts(constants.graph, node.inputs[:-1], int(axis))):
        return None
    value = np.concatenate([part.attrs["value"] for part in parts], int(axis))
    return _Use(node, tuple(part.name for part in parts), [node.name], value)


def _lookup(graph: Graph, node: Node) -> _Use | None:
    """`embedding_lookup` sends each id to a part and a row, gathers, and restores the order."""
    if node.op not in ("DynamicStitch", "ParallelDynamicStitch") or not (count := node.attrs["N"]):
        return None
    gathers = [graph.producer(ref) for ref in node.inputs[count:]]
    if not all(_gathers_rows(graph, gather) for gather in gathers):
        return None
    parts = _parts(graph, [gather.inputs[0] for gather in gathers], 0)
    rows = _split(graph, [gather.inputs[1] for gather in gathers])
    positions = _split(graph, node.inputs[:count])
    if not (parts and rows and positions) or rows.inputs[1] != positions.inputs[1]:
        return None
    if (ids := _flat_ids(graph, rows, positions)) is None:
        return None
    # Whatever the strategy, sending every id through its arithmetic shows where each row lies.
    sizes = np.array([len(part.attrs["value"]) for part in parts])
    every_id = Constants(graph, {ids: np.arange(sizes.sum())})
    row, part = (every_id.value(ref) for ref in rows.inputs)
    if row is None or part is None or not row.shape == part.shape == (sizes.sum(),):
        return None
    if not np.all((part >= 0) & (part < count)) or not np.all((row >= 0) & (row < sizes[part])):
        return None
    order = (np.cumsum(sizes) - sizes)[part] + row
    if len(np.unique(order)) < len(order):
        return None
    value = np.concatenate([part.attrs["value"] for part in parts])[order]
    return _Use(node, tuple(p.name for p in parts), [g.name for g in gathers], value, ids)


def _gathers_rows(graph: Graph, node: Node) -> bool:
    if node.op != "GatherV2":
        return node.op == "Gather"
    return not node.attrs["batch_dims"] and Constants(graph).scalar(node.inputs[2]) == 0


def _split(graph: Graph, refs: list[Ref]) -> Node | None:
    """The DynamicPartition whose outputs `refs` are."""
    node = graph.producer(refs[0])
    outputs = [Ref(node.name, port) for port in range(len(node.dtypes))]
    return (
        node if node.op == "DynamicPartition" and list(map(graph.origin, refs)) == outputs else None
    )


def _flat_ids(graph: Graph, rows: Node, positions: Node) -> Ref | None:
    """The vector that the rows are computed from, if the positions count its elements."""
    arithmetic = ("Identity", "FloorDiv", "FloorMod", "Cast", *SELECT_OPS, "Less", "Maximum")
    ids, counter = graph.origin(rows.inputs[0], arithmetic), graph.producer(positions.inputs[0])
    constants = Constants(graph)
    if counter.op != "Range" or [constants.scalar(r) for r in counter.inputs[::2]] != [0, 1]:
        return None
    # The range needs no check of its end: TensorFlow refuses one of another length than the ids.
    return ids


def _use_whole(graph: Graph, use: _Use, whole: Ref) -> None:
    node, dtype = use.node, graph.dtype(whole)
    if use.ids is None:
        graph.nodes[node.name] = identity_node(node.name, whole, dtype, node.controls)
    else:
        axis = const_node(f"{node.name}/axis", np.array(0, "int32"))
        node.op, node.inputs = "GatherV2", [whole, use.ids, graph.add(axis)]
        node.attrs = {
            "Tparams": dtype,
            "Tindices": graph.dtype(use.ids),
            "Taxis": "int32",
            "batch_dims": 0,
        }


def _drop_flattening(graph: Graph, lookups: list[_Use]) -> None:
    """Looks up the ids in their own shape, where the graph flattens them and reshapes the rows."""
    consumers = graph.consumers()
    for gather, _, _, table, ids in lookups:
        flat = graph.producer(ids) if ids else gather
        for node in (
            consumers[gather.name] if gather.op == "GatherV2" and flat.op == "Reshape" else ()
        ):
            shape = graph.producer(node.inputs[1]) if node.op == "Reshape" else node
            if shape.op == "ConcatV2" and len(shape.inputs) == 3:
                leading, trailing = (
                    graph.producer(shape.inputs[0]),
                    Constants(graph).value(shape.inputs[1]),
                )
                same_ids = leading.op == "Shape" and leading.inputs == flat.inputs[:1]
                if same_ids and trailing is not None and tuple(trailing.flat) == table.shape[1:]:
                    node.op, node.attrs = "GatherV2", dict(gather.attrs)
                    node.inputs = [gather.inputs[0], flat.inputs[0], gather.inputs[2]]
