"""Finds normalisation by fixed statistics, fused or written out, which becomes a layer."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, Shape, const_node
from keras_seqlayers.convert.graph.shapes import infer_shapes
from keras_seqlayers.convert.graph.tracing import ADD_OPS, FUSED_NORM_OPS, both_ways
from keras_seqlayers.convert.lowering.constants import Constants
from keras_seqlayers.convert.prepare.averages import find_averages

_VIEWS = ("Identity", "Reshape", "Squeeze")
_DEFAULT_MOMENTUM = 0.99  # Keras's, for a frozen graph, which has lost its updates


class _Norm(NamedTuple):
    x: Ref
    gamma: Ref | None
    beta: Ref | None
    mean: Ref
    variance: Ref
    epsilon: float
    axis: int | None = None  # None: the shape of the statistics tells


def find_momenta(graph: Graph) -> dict[str, float]:
    """The momentum of each moving average. Call it while the training branches are still there."""
    return {each.variable.name: each.momentum for each in find_averages(graph) if each.momentum}


def mark_batch_norms(graph: Graph, momenta: Mapping[str, float]) -> None:
    """Makes a `BatchNormalization` node of each normalisation by constant statistics."""
    constants = Constants(graph)
    used = {ref for node in graph.nodes.values() for ref in node.inputs}.union(graph.outputs)
    found = [
        (node, norm)
        for node in graph.nodes.values()
        if (norm := _fused(node, used) or _written_out(constants, node))
        and all(ref is None or graph.producer(ref, _VIEWS).op == "Const" for ref in norm[1:5])
    ]
    asked = [ref for _, norm in found for ref in norm[:5] if ref]
    shapes = dict(zip(asked, infer_shapes(graph, asked), strict=True))
    for node, norm in found:
        if (axis := _axis(graph, node, norm, shapes)) is not None:
            mean = graph.origin(norm.mean, _VIEWS).node
            momentum = momenta.get(mean, _DEFAULT_MOMENTUM)
            node.op, node.inputs = "BatchNormalization", [norm.x, *_weights(graph, norm)]
            node.attrs = {"axis": axis, "epsilon": norm.epsilon, "momentum": momentum}
            node.dtypes, node.shapes = node.dtypes[:1], node.shapes[:1]
    graph.prune()


def _fused(node: Node, used: set[Ref]) -> _Norm | None:
    if node.op not in FUSED_NORM_OPS or node.attrs["is_training"]:
        return None
    if any(Ref(node.name, port) in used for port in range(1, len(node.dtypes))):
        return None
    x, gamma, beta, mean, variance = node.inputs
    axis = 1 if node.attrs["data_format"].startswith("NC") else -1
    return _Norm(x, gamma, beta, mean, variance, node.attrs["epsilon"], axis)


def _written_out(constants: Constants, node: Node) -> _Norm | None:
    """x * scale + (beta - mean * scale), where scale = rsqrt(variance + epsilon) * gamma."""
    graph = constants.graph
    for first, second in both_ways(node) if node.op in ADD_OPS else ():
        product, shift = graph.producer(first), graph.producer(second)
        beta = shift.inputs[0] if shift.op == "Sub" else None
        centre = graph.producer(shift.inputs[1]) if beta else shift
        if product.op != "Mul" or centre.op != "Mul":
            continue
        for (x, scale), (mean, same) in (
            (a, b) for a in both_ways(product) for b in both_ways(centre)
        ):
            negation = graph.producer(mean)
            if (
                scale == same
                and (beta or negation.op == "Neg")
                and (parts := _scale(constants, scale))
            ):
                gamma, variance, epsilon = parts
                return _Norm(
                    x, gamma, beta, mean if beta else negation.inputs[0], variance, epsilon
                )
    return None


def _scale(constants: Constants, ref: Ref) -> tuple[Ref | None, Ref, float] | None:
    graph = constants.graph
    node = graph.producer(ref)
    for root, gamma in both_ways(node) if node.op == "Mul" else [(ref, None)]:
        if (rsqrt := graph.producer(root)).op == "Rsqrt":
            total = graph.producer(rsqrt.inputs[0])
            for variance, epsilon in both_ways(total) if total.op in ADD_OPS else ():
                if (number := constants.scalar(epsilon)) is not None:
                    return gamma, variance, number
    return None


def _axis(graph: Graph, node: Node, norm: _Norm, shapes: Mapping[Ref, Shape]) -> int | None:
    """The axis of x that the four vectors lie along; `None` if they do anything else."""
    refs = [ref for ref in norm[1:5] if ref]
    shape, x_shape = shapes[norm.mean], shapes[norm.x]
    stored = {np.shape(graph.producer(ref, _VIEWS).attrs["value"]) for ref in refs}
    if not shape or any(shapes[ref] != shape for ref in refs) or len(stored) != 1:
        return None
    size = max(size or 0 for size in shape)
    if stored != {(size,)} or {graph.dtype(ref) for ref in refs} != {node.dtypes[0]} or not size:
        return None
    if norm.axis is not None:
        return norm.axis
    axis = shape[::-1].index(size)
    if x_shape is not None and len(x_shape) < len(shape):
        return None
    channels = None if x_shape is None else x_shape[-1 - axis]
    return -1 - axis if channels == size or (channels is None and size > 1) else None


def _weights(graph: Graph, norm: _Norm) -> list[Ref]:
    mean, variance = (graph.producer(ref, _VIEWS) for ref in (norm.mean, norm.variance))
    weights = []
    for ref, role, fill in ((norm.gamma, "gamma", 1), (norm.beta, "beta", 0)):
        if ref is None:
            value = np.full_like(mean.attrs["value"], fill)
            ref = graph.add(const_node(f"{mean.name}/{role}", value, trainable=False))
        weight = graph.producer(ref, _VIEWS)
        if weight.trainable is None and mean.trainable is not None:
            weight.trainable = False  # the file marks its variables, and this is none of them
        weights.append(weight)
    mean.trainable = variance.trainable = False
    return [Ref(node.name) for node in (*weights, mean, variance)]
