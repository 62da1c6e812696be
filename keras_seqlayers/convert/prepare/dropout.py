"""Finds dropout by its arithmetic: x, times a random mask, divided by the chance of being kept."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, Shape, const_node
from keras_seqlayers.convert.graph.shapes import infer_shapes
from keras_seqlayers.convert.graph.tensors import numpy_dtype
from keras_seqlayers.convert.graph.tracing import (
    ADD_OPS,
    CARRIERS,
    SELECT_OPS,
    Constants,
    both_ways,
    is_flag,
)

_UNIFORM_OPS = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_DIVIDE_OPS = ("RealDiv", "Div")
_MOST_RATES = 64  # in one placeholder


class _Mask(NamedTuple):
    keep: float
    noise: Node


def fold_dropout(graph: Graph) -> None:
    """Makes `Dropout` nodes, which also absorb the cond on a flag that turns them on and off."""
    for constants in Constants(graph).scopes():
        scope = constants.graph
        if not any(node.op in _UNIFORM_OPS for node in scope.nodes.values()):
            continue
        nodes = scope.upstream(scope.outputs, controls=True)
        found = [(node, *match) for node in nodes if (match := _match(constants, node))]
        shapes = _noise_shapes(scope, [(x, mask.noise) for _, x, mask in found])
        for node, x, mask in found:
            if (noise_shape := shapes.get((x, mask.noise.name), None)) != ():
                attrs = {"rate": round(1 - mask.keep, 6), "noise_shape": noise_shape}
                node.op, node.inputs, node.attrs = "Dropout", [x], attrs
        used = {ref for node in scope.nodes.values() for ref in node.inputs}.union(scope.outputs)
        for node in nodes:
            if Ref(node.name, 1) not in used:  # a Merge's index says which side ran
                _absorb_switch(constants, node)
        _fix_idle_noise(constants)


def value_without_dropout(graph: Graph, placeholder: Ref) -> Any:
    """1 for a keep probability, 0 for a rate, a list for a vector of them, or else `None`."""
    shape = graph.nodes[placeholder.node].attrs["shape"] or ()
    if "float" not in graph.dtype(placeholder) or not all(shape) or sum(shape) > _MOST_RATES:
        return None

    def masks_off(given: dict[Ref, Any]) -> int:
        scopes = Constants(graph, given).scopes()
        masks = (_mask(c, Ref(name)) for c in scopes for name in c.graph.nodes)
        return sum(mask is not None and mask.keep == 1 for mask in masks)

    baseline = masks_off({})
    values = (np.full(shape, value).tolist() for value in (1.0, 0.0))
    return next((value for value in values if masks_off({placeholder: value}) > baseline), None)


def _match(constants: Constants, node: Node) -> tuple[Ref, _Mask] | None:
    """The tensor that `node` is the dropout of, whichever way its three factors are grouped."""
    graph = constants.graph
    if (masked := _masked(constants, node)) is not None:
        value, mask = masked
        if (x := _unscaled(constants, graph.producer(value), mask.keep)) is not None:
            return x, mask
        return (value, mask) if mask.keep == 1 else None
    if node.op not in ("Mul", *_DIVIDE_OPS):
        return None
    for first, second in both_ways(node):
        inner = graph.producer(first)
        masked = _masked(constants, inner)  # (x * mask) / keep
        if masked and _unscaled(constants, node, masked[1].keep) == first:
            return masked
        for ref in inner.inputs if node.op == "Mul" else ():  # x * (mask / keep)
            found = _mask(constants, ref)
            if found and _unscaled(constants, inner, found.keep) == ref:
                return second, found
    return None


def _masked(constants: Constants, node: Node) -> tuple[Ref, _Mask] | None:
    if node.op == "Mul":
        pairs = both_ways(node)
    elif node.op in SELECT_OPS and _is_zero(constants, node.inputs[2]):
        pairs = [(node.inputs[1], node.inputs[0])]
    else:
        return None
    return next(((value, mask) for value, ref in pairs if (mask := _mask(constants, ref))), None)


def _unscaled(constants: Constants, node: Node, keep: float) -> Ref | None:
    """x, if `node` computes x / keep."""
    tolerance = 1e-2 if node.dtypes[:1] in (["float16"], ["bfloat16"]) else 1e-4
    if node.op == "Mul":
        candidates = [(x, factor, 1 / keep) for x, factor in both_ways(node)]
    else:
        candidates = [(node.inputs[0], node.inputs[1], keep)] if node.op in _DIVIDE_OPS else []
    for x, operand, expected in candidates:
        value = constants.scalar(operand)
        if value is not None and math.isclose(value, expected, rel_tol=tolerance):
            return x
    return None


def _mask(constants: Constants, ref: Ref) -> _Mask | None:
    """A tensor that is 1 with a fixed probability, and otherwise 0."""
    node = constants.graph.producer(ref, (*CARRIERS, "Cast"))
    if node.op == "Floor" and (total := constants.graph.producer(node.inputs[0])).op in ADD_OPS:
        pairs, is_rate = both_ways(total), False
    elif node.op in ("Less", "LessEqual", "Greater", "GreaterEqual"):
        pairs, is_rate = both_ways(node)[:1], node.op.startswith("Greater")
    else:
        return None
    for random, threshold in pairs:
        noise = _unit_noise(constants, random)
        if noise and (value := constants.scalar(threshold)) is not None:
            keep = 1 - value if is_rate else value
            return _Mask(keep, noise) if 0 < keep <= 1 else None
    return None


def _unit_noise(constants: Constants, ref: Ref) -> Node | None:
    """The op that draws `ref` from [0, 1). `tf.random.uniform` adds "times 1, plus 0"."""
    node = constants.graph.producer(ref, CARRIERS)
    for ops, neutral in ((ADD_OPS, 0), (("Mul",), 1)):
        if node.op in ops and constants.scalar(node.inputs[1]) == neutral:
            node = constants.graph.producer(node.inputs[0])
    return node if node.op in _UNIFORM_OPS else None


def _is_zero(constants: Constants, ref: Ref) -> bool:
    node = constants.graph.producer(ref)
    if node.op == "Const":
        value = node.attrs["value"]
        return value is not None and value.dtype != object and not value.any()
    return (
        node.op == "ZerosLike"
        or constants.scalar(node.inputs[1] if node.op == "Fill" else ref) == 0
    )


def _noise_shapes(graph: Graph, pairs: list[tuple[Ref, Node]]) -> dict[tuple[Ref, str], Shape]:
    """The noise shape of each dropout that was given one; `()` if the noise is larger than x."""
    sizes = [graph.producer(noise.inputs[0]) for _, noise in pairs]
    given = [
        (x, noise)
        for (x, noise), size in zip(pairs, sizes, strict=True)
        if size.op != "Shape" or graph.origin(size.inputs[0]) != graph.origin(x)
    ]
    shapes = infer_shapes(graph, [ref for x, noise in given for ref in (x, Ref(noise.name))])
    return {
        (x, noise.name): _shared_axes(x_shape, noise_shape)
        for (x, noise), x_shape, noise_shape in zip(given, shapes[::2], shapes[1::2], strict=True)
    }


def _shared_axes(x: Shape, noise: Shape) -> Shape:
    if noise is None:
        return None
    x = (None,) * len(noise) if x is None else x
    noise = (1,) * (len(x) - len(noise)) + noise
    if len(noise) > len(x) or any(a == 1 and (b or 1) > 1 for a, b in zip(x, noise, strict=True)):
        return ()
    axes = tuple(1 if b == 1 and a != 1 else None for a, b in zip(x, noise, strict=True))
    return axes if 1 in axes else None


def _fix_idle_noise(constants: Constants) -> None:
    """Alpha dropout and zoneout use their mask in other ways. If it keeps all, noise is moot."""
    graph = constants.graph
    needed = Graph({node.name: node for node in graph.upstream(graph.outputs)})
    consumers = needed.consumers()
    for node in needed.nodes.values():
        mask = _mask(constants, Ref(node.name))
        if not mask or mask.keep < 1:
            continue
        noise = step = mask.noise
        while step is not node and len(consumers[step.name]) == 1:
            (step,) = consumers[step.name]
        if step is node:  # the mask is the noise's only use
            dtype, shape = noise.dtypes[0], noise.inputs[0]
            half = const_node(f"{noise.name}/half", np.array(0.5, numpy_dtype(dtype)))
            half.controls = [shape.node]  # ties it to the loop or cond that it is used in
            noise.op, noise.inputs = "Fill", [shape, graph.add(half)]
            noise.attrs = {"T": dtype, "index_type": graph.dtype(shape)}


def _absorb_switch(constants: Constants, node: Node) -> None:
    """`dropout(x) if flag else x` is a Dropout: Keras's own training flag takes over."""
    graph = constants.graph
    if node.op == "Merge" and len(node.inputs) == 2:
        sides = node.inputs
        gates = [graph.producer(ref) for ref in sides]
        flags = [gate.inputs[1] for gate in gates if gate.op == "Switch"]
    elif node.op in SELECT_OPS:
        sides, flags = node.inputs[1:], node.inputs[:1]
    else:
        return
    if not flags or not is_flag(constants, flags[0]):
        return

    def outside(ref: Ref) -> Ref:
        while (gate := graph.producer(ref)).op == "Switch" and same_flag(gate.inputs[1]):
            ref = gate.inputs[0]
        return graph.origin(ref)

    def same_flag(ref: Ref) -> bool:
        return graph.origin(ref) == graph.origin(flags[0])

    for plain, other in (sides, sides[::-1]):
        dropout = graph.nodes[outside(other).node]
        if dropout.op == "Dropout" and outside(dropout.inputs[0]) == outside(plain):
            node.op, node.inputs, node.attrs = "Dropout", [outside(plain)], dict(dropout.attrs)
            node.dtypes, node.shapes = node.dtypes[:1], node.shapes[:1]
            return
