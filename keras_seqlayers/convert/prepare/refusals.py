"""What stops a prepared graph from being a model, each with the arguments that get past it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_seqlayers.convert.errors import OptionsNeededError
from keras_seqlayers.convert.graph import limits
from keras_seqlayers.convert.graph.contexts import outermost
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, const_node
from keras_seqlayers.convert.graph.shapes import infer_shapes
from keras_seqlayers.convert.graph.tracing import (
    LSTM_OPS,
    VARIABLE_OPS,
    downstream,
    from_data,
    is_scalar,
    used_by,
)
from keras_seqlayers.convert.lowering.constants import Constants

_MOST_HELD = 32  # each takes a pass over the graph
_MAY_HAVE_AXES = (
    " If TensorFlow 1.1 or older wrote the file, a placeholder with an unknown size looks the "
    "same, and needs its shape in `inputs`."
)


def refuse_oversized(graph: Graph, roots: list[Ref]) -> None:
    """Checks the tensors that `roots` need and that the file describes without storing."""
    allowance = limits.Allowance()
    for constants in Constants(Graph({n.name: n for n in graph.upstream(roots)})).scopes():
        for node in constants.graph.nodes.values():
            if (shape := _unstored_shape(constants, node)) is not None:
                allowance.spend(node.name, shape, 8 if "64" in node.dtypes[0] else 4)


def _unstored_shape(constants: Constants, node: Node) -> Any:
    match node.op:
        case "Const" if np.size(value := node.attrs["value"]) > 1 and not any(value.strides):
            return value.shape
        case "Placeholder":
            return [size or 1 for size in node.attrs["shape"] or ()]
        case "Fill" | "RandomUniform" | "BroadcastTo" | "Tile":
            sizes = constants.value(node.inputs[node.op in ("BroadcastTo", "Tile")])
            return None if sizes is None or sizes.dtype.kind != "i" else sizes.ravel()
        case "OneHot":
            depth = constants.scalar(node.inputs[1])
            return None if depth is None else [depth]
        case "Range":
            start, stop, step = map(constants.scalar, node.inputs)
            if start is not None and stop is not None and step:
                return [min(2.0**63, abs((stop - start) / step))]
    return None


def refuse_scalars(graph: Graph) -> None:
    """A Keras input has a batch axis, and nothing in the graph proves the value of these."""
    needed = graph.upstream([*graph.outputs, *graph.inputs], controls=True)
    scalars = {node.name for node in needed if node.op == "Placeholder" and is_scalar(node)}
    if labels := [graph.label(Ref(name)) for name in graph.nodes if name in scalars]:
        listed = ", ".join(f"{label!r}: ..." for label in labels)
        rates = {graph.label(graph.origin(node.inputs[1])) for node in needed if node.op == "Mfcc"}
        kind = "sample rate" if rates.issuperset(labels) else "scalar placeholder"
        is_vague = not scalars.isdisjoint(graph.maybe_scalars)
        raise OptionsNeededError(
            f"No value is given for the {kind} {' or '.join(map(repr, labels))}, and "
            f"the file does not show what it is at inference.{_MAY_HAVE_AXES * is_vague}",
            f"Pass constants={{{listed}}}.",
            {"constants": dict.fromkeys(labels, ...)},
        )


def refuse_held_rates(graph: Graph, mark_dropout: Callable[[Graph], None]) -> None:
    """Names the numbers, taken from variables, with other values for which nothing is random."""

    def draws(graph: Graph) -> bool:
        scopes = graph.scopes()
        return any(node.is_random for scope in scopes for node in scope.upstream(scope.outputs))

    def cures(refs: list[Ref], value: float) -> bool:
        tried = graph.copy()
        constants = (const_node(f"{ref}/tried", np.array(value, graph.dtype(ref))) for ref in refs)
        tried.rewire(dict(zip(refs, map(tried.add, constants), strict=True)))
        mark_dropout(tried)
        return not draws(tried)

    held = _held_numbers(graph)[:_MOST_HELD] if draws(graph) else []
    for value in 1.0, 0.0:
        if held and cures(held, value):
            for ref in list(held):
                others = [other for other in held if other != ref]
                held = others if cures(others, value) else held
            constants = dict.fromkeys(map(graph.label, held), value)
            raise OptionsNeededError(
                f"Dropout takes its rate from {' and '.join(map(repr, constants))}, whose value at "
                "inference the file does not show.",
                f"Pass constants={constants}.",
                {"constants": constants},
            )


def _held_numbers(graph: Graph) -> list[Ref]:
    """The float scalars outside any loop that are variables, or that no known op makes of them."""
    consumers, constants = graph.consumers(), Constants(graph)
    variables = [
        n.name for n in graph.nodes.values() if n.trainable is not None or n.op in VARIABLE_OPS
    ]
    names = (downstream(consumers, variables) - from_data(graph)) & outermost(graph)
    used = (ref for node in graph.upstream(graph.outputs) for ref in node.inputs)
    refs = [
        ref
        for ref in dict.fromkeys(used)
        if ref.node in names and "float" in graph.dtype(ref)
        if ref.node in variables or (constants.value(ref) is None and not constants.computes(ref))
    ]
    return [ref for ref, shape in zip(refs, infer_shapes(graph, refs), strict=True) if shape == ()]


def refuse_shared_rates(graph: Graph, off_values: dict[Ref, np.ndarray]) -> None:
    """A setting cannot be both the rate of a `Dropout` and a number that predictions use."""
    used = used_by(graph, graph.outputs) if off_values else ()
    if values := {graph.label(ref): off.tolist() for ref, off in off_values.items() if ref in used}:
        raise OptionsNeededError(
            f"{next(iter(values))!r} sets the rate of a dropout, and the outputs also use it in "
            "another way. So the model cannot train with one value and predict with another.",
            f"Pass constants={values}.",
            {"constants": values},
        )


def refuse_bad_inputs(graph: Graph, listed: list[Ref] | None) -> None:
    labels = [graph.label(ref) for ref in graph.inputs]
    if not labels:
        likely = _frozen_data(graph)
        raise OptionsNeededError(
            "The outputs depend on no placeholder.",
            f"Name the tensors to feed, as in inputs={likely or ['x:0']}.",
            {"inputs": likely} if likely else {},
        )
    if missing := [graph.label(ref) for ref in graph.inputs if listed and ref not in listed]:
        raise OptionsNeededError(
            f"The outputs also need {', '.join(map(repr, missing))}.",
            f"Pass inputs={labels}, or give values in `constants`.",
            {"inputs": labels},
        )
    shapeless = [graph.label(r) for r in graph.inputs if graph.nodes[r.node].attrs["shape"] is None]
    if shapeless:
        shapes = {label: ... if label in shapeless else None for label in labels}
        raise OptionsNeededError(
            f"The rank of {', '.join(map(repr, shapeless))} is unknown.",
            f"Give `inputs` as a dict from name to shape, as in {{{shapeless[0]!r}: (None, None, "
            "40)} for features or (None,) for lengths. A scalar takes its value in `constants`.",
            {"inputs": shapes},
        )


def _frozen_data(graph: Graph) -> list[str]:
    """The variables that reach an LSTM other than as its weights."""
    lstms = [node for node in graph.nodes.values() if node.op in LSTM_OPS]
    weights = {n.name for n in graph.upstream(ref for node in lstms for ref in node.inputs[-5:])}
    data = graph.upstream(ref for node in lstms for ref in node.inputs[-8:-5])
    return [f"{node.name}:0" for node in data if node.trainable and node.name not in weights]
