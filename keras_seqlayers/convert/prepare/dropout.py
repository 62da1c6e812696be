"""Finds dropout by its arithmetic: x, times a random mask, divided by the chance of being kept."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from keras_seqlayers.convert.graph.contexts import outermost
from keras_seqlayers.convert.graph.ledger import Draw, Give, Ledger, Scale
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, Shape, const_node
from keras_seqlayers.convert.graph.shapes import infer_shapes
from keras_seqlayers.convert.graph.tensors import numpy_dtype
from keras_seqlayers.convert.graph.tracing import DIVIDE_OPS, FLAG_OPS, SELECT_OPS, both_ways
from keras_seqlayers.convert.lowering.constants import Constants, is_flag
from keras_seqlayers.convert.prepare.random_masks import (
    MOST_RATES,
    UNIFORM_OPS,
    DropoutMask,
    drawn_mask,
)

_OFF = "Dropout with a rate of {rate:.3g} is off, except in training"
_IDLE = "Draws no random numbers for a mask that keeps everything"


def mark_dropout(
    graph: Graph, settings: Sequence[Ref], resolve: Callable[[Graph], None], ledger: Ledger
) -> dict[Ref, np.ndarray]:
    """Makes `Dropout` nodes, which also absorb the cond on a flag that turns them on and off.

    Returns, for each of the `settings` that gives one of them its rate, the value that means none.
    `resolve` leaves only the live side of each cond on a constant.
    """
    scopes = list(Constants(graph).scopes())
    marked = [_mark(constants) for constants in scopes]
    switched = [_absorb_switches(c, found, ledger) for c, found in zip(scopes, marked, strict=True)]
    # A dropout that the model will not have asks nothing of its rate.
    live = _live_addresses(graph, resolve) if settings and any(marked) else set()
    masks = [
        [mask for name, mask in found.items() if constants.graph.path + name in live]
        for constants, found in zip(scopes, switched, strict=True)
    ]
    off = {
        ref: value
        for ref in (settings if any(masks) else ())
        if (value := _off_value(graph, ref, masks)) is not None
    }
    for ref, value in off.items():
        ledger.note(
            "dropout",
            f"Predicts as if this were {value}; the value that it has sets the rate in training",
            [graph.label(ref)],
            Give(graph.in_file(ref), value),
        )
    for constants, found, when_off in zip(
        scopes, marked, list(Constants(graph, off).scopes()), strict=True
    ):
        scope = constants.graph
        for name, mask in found.items():
            # Dropout that keeps everything, times the chance of being kept, is its mean.
            ledger.note(
                "dropout",
                _OFF.format(rate=1 - mask.keep) if mask.keep < 1 else _IDLE,
                [name],
                Draw(scope.in_file(Ref(mask.noise.name)), mask.keeping_draw()),
                Scale(scope.in_file(Ref(name)), mask.keep_under(when_off)),
            )
        if _draws(scope):
            _fix_idle_noise(constants, ledger)
    return off


def _live_addresses(graph: Graph, resolve: Callable[[Graph], None]) -> set[str]:
    resolve(tried := graph.copy())
    return {scope.path + name for scope in tried.scopes() for name in scope.nodes}


def _draws(graph: Graph) -> bool:
    return any(node.op in UNIFORM_OPS for node in graph.nodes.values())


def _mark(constants: Constants) -> dict[str, DropoutMask]:
    """Rewrites one scope. Returns the mask of each new `Dropout`."""
    graph = constants.graph
    nodes = graph.upstream(graph.outputs, controls=True) if _draws(graph) else []
    found = [(node, *match) for node in nodes if (match := _match(constants, node))]
    shapes = _noise_shapes(graph, [(x, mask.noise) for _, x, mask in found])
    masks, outside = {}, outermost(graph) if found else set()
    uses = Counter(mask.noise.name for _, _, mask in found)
    for node, x, mask in found:
        if (noise_shape := shapes.get((x, mask.noise.name), None)) != ():
            attrs = {"rate": round(1 - mask.keep, 6), "noise_shape": noise_shape}
            # Variational dropout draws once: outside its loop, or for all the unrolled steps.
            if uses[mask.noise.name] > 1 or (
                mask.noise.name in outside and node.name not in outside
            ):
                attrs["same_each_step"] = True
            node.op, node.inputs, node.attrs, masks[node.name] = "Dropout", [x], attrs, mask
    # A part of one dropout may look like another.
    left = graph.upstream(graph.outputs, controls=True) if masks else []
    return {node.name: masks[node.name] for node in left if node.name in masks}


def _off_value(graph: Graph, setting: Ref, masks: list[list[DropoutMask]]) -> np.ndarray | None:
    """Ones or zeros, whichever makes some of each scope's masks keep more, and none less."""
    given = graph.nodes[setting.node].attrs.get("value") if setting.node in graph.nodes else None
    if given is None or "float" not in graph.dtype(setting) or given.size > MOST_RATES:
        return None
    if graph.nodes[setting.node].trainable is not None and given.ndim == 0:
        # A variable that a rate is only worked out from, such as a step count, keeps its value.
        own = np.array([given, 1 - given])
        if not any(np.isclose(own, mask.keep).any() for found in masks for mask in found):
            return None
    for value in np.ones_like(given), np.zeros_like(given):
        scopes = zip(Constants(graph, {setting: value}).scopes(), masks, strict=True)
        keeps = [(mask.keep, mask.keep_under(inner)) for inner, found in scopes for mask in found]
        if all(old <= new <= 1 for old, new in keeps) and any(old < new for old, new in keeps):
            return value
    return None


def _match(constants: Constants, node: Node) -> tuple[Ref, DropoutMask] | None:
    """The tensor that `node` is the dropout of, whichever way its three factors are grouped."""
    graph = constants.graph
    if (masked := _masked(constants, node)) is not None:
        value, mask = masked
        if (x := _unscaled(constants, graph.producer(value), mask.keep)) is not None:
            return x, mask
        return (value, mask) if mask.keep == 1 else None
    if node.op not in ("Mul", *DIVIDE_OPS):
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


def _masked(constants: Constants, node: Node) -> tuple[Ref, DropoutMask] | None:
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
        candidates = [(node.inputs[0], node.inputs[1], keep)] if node.op in DIVIDE_OPS else []
    for x, operand, expected in candidates:
        value = constants.scalar(operand)
        if value is not None and math.isclose(value, expected, rel_tol=tolerance):
            return x
    return None


def _mask(constants: Constants, ref: Ref) -> DropoutMask | None:
    """A tensor that is 1 with a fixed probability, and otherwise 0."""
    mask = drawn_mask(constants, ref)
    return mask if mask and 0 < mask.keep <= 1 else None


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


def _fix_idle_noise(constants: Constants, ledger: Ledger) -> None:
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
            edit = Draw(graph.in_file(Ref(noise.name)), mask.keeping_draw())
            ledger.note("dropout", _IDLE, [node.name], edit)
            dtype, shape = noise.dtypes[0], noise.inputs[0]
            half = const_node(f"{noise.name}/half", np.array(0.5, numpy_dtype(dtype)))
            half.controls = [shape.node]  # ties it to the loop or cond that it is used in
            noise.op, noise.inputs = "Fill", [shape, graph.add(half)]
            noise.attrs = {"T": dtype, "index_type": graph.dtype(shape)}


def _absorb_switches(
    constants: Constants, masks: dict[str, DropoutMask], ledger: Ledger
) -> dict[str, DropoutMask]:
    """Returns `masks`, with those of the switches that became a `Dropout`."""
    graph, masks = constants.graph, dict(masks)
    used = {ref for node in graph.nodes.values() for ref in node.inputs}.union(graph.outputs)
    for node in graph.upstream(graph.outputs, controls=True) if _draws(graph) else ():
        if Ref(node.name, 1) in used:  # a Merge's index says which side ran
            continue
        if (absorbed := _absorb_switch(constants, node, ledger)) and absorbed in masks:
            masks[node.name] = masks[absorbed]
    return masks


def _absorb_switch(constants: Constants, node: Node, ledger: Ledger) -> str | None:
    """`dropout(x) if flag else x` is a Dropout: Keras's own training flag takes over.

    Returns the name of the dropout within it, if `node` is such a choice.
    """
    graph = constants.graph
    if node.op == "Merge" and len(node.inputs) == 2:
        sides = node.inputs
        gates = [graph.producer(ref) for ref in sides]
        flags = [gate.inputs[1] for gate in gates if gate.op == "Switch"]
    elif node.op in SELECT_OPS:
        sides, flags = node.inputs[1:], node.inputs[:1]
    else:
        return None
    if not flags or not is_flag(constants, flags[0]):
        return None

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
            if constants.scalar(flags[0]) is None:
                flag = graph.origin(flags[0], FLAG_OPS)
                edit = Give(graph.in_file(flag), np.zeros((), numpy_dtype(graph.dtype(flag))))
                description = "Keras's own training mode takes the place of this flag"
                ledger.note("flag", description, [graph.label(flag)], edit)
            return dropout.name
    return None
