"""What stops a prepared graph from being a model, each with the arguments that get past it."""

from typing import Any

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError, OptionsNeededError
from keras_seqlayers.convert.graph import limits
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import (
    DECODER_OPS,
    FUSED_NORM_OPS,
    LSTM_OPS,
    RECURRENT_OPS,
    SELECT_OPS,
    Constants,
    downstream,
    used_by,
)

# Steps before and after a model that only TensorFlow can take.
_UNPORTABLE_OPS = (
    *("AudioSpectrogram", "Mfcc", "PyFunc", "PyFuncStateless", "EagerPyFunc"),
    *DECODER_OPS,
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


def refuse_unportable(graph: Graph) -> None:
    """Strings, lookup tables and the like have no form that runs on every backend."""
    nodes = graph.nodes.values()
    causes = [node for node in nodes if _handles_text(graph, node) or node.op in _UNPORTABLE_OPS]
    if not causes:
        return
    foreign = {node.name for node in causes}
    foreign |= downstream(graph.consumers(), (n.name for n in causes if n.op in DECODER_OPS))
    foreign |= {node.name for node in nodes if _finishes(graph, node, foreign)}
    outputs = _portable_outputs(graph, foreign)
    options = {"inputs": _portable_inputs(graph, foreign, outputs), "outputs": outputs}
    labels = {argument: [graph.label(ref) for ref in refs] for argument, refs in options.items()}
    example = f"{causes[0].name!r} ({causes[0].op})"
    problem = (
        f"Strings and lookup tables, such as {example}, are not portable."
        if _handles_text(graph, causes[0])
        else f"{example} is not portable: only TensorFlow can run it."
    )
    if not all(labels.values()):
        raise GraphImportError(problem)
    raise OptionsNeededError(
        f"{problem} The model has to leave that part to your own code.",
        f"Cut around it with inputs={labels['inputs']}, outputs={labels['outputs']}.",
        labels,
    )


def _handles_text(graph: Graph, node: Node) -> bool:
    dtypes = [*node.dtypes, *map(graph.dtype, node.inputs)]
    return "string" in dtypes or "LookupTable" in node.op or "HashTable" in node.op


def _finishes(graph: Graph, node: Node, foreign: set[str]) -> bool:
    """Whether a node pads what was parsed, or is a lookup's `id if id != default else bucket`."""
    if node.op == "SparseToDense":
        return any(graph.origin(ref).node in foreign for ref in node.inputs)
    if node.op not in SELECT_OPS or (found := node.inputs[1]).node not in foreign:
        return False
    test = graph.nodes[node.inputs[0].node]
    return test.op == "NotEqual" and found in test.inputs


def _portable_outputs(graph: Graph, foreign: set[str]) -> list[Ref]:
    """Each output or, for one that is text, the numbers that it is made from."""
    consumers = graph.consumers()
    recurrent = [node.name for node in graph.nodes.values() if node.op in RECURRENT_OPS]
    weights = [node.name for node in graph.nodes.values() if node.trainable]
    computed = downstream(consumers, recurrent or weights, stop=("Shape",))
    found, seen, stack = [], set(), graph.outputs[::-1]
    while stack:
        if (ref := stack.pop()) in seen:
            continue
        seen.add(ref)
        node = graph.nodes[ref.node]
        if node.name in foreign:
            stack.extend(reversed(node.inputs))
        elif ref in graph.outputs or (node.name in computed and node.op != "Const"):
            found.append(ref)
    return found


def _portable_inputs(graph: Graph, foreign: set[str], outputs: list[Ref]) -> list[Ref]:
    portable = Graph({n: Node(n, "Cut") if n in foreign else v for n, v in graph.nodes.items()})
    needed = portable.upstream(outputs)
    cuts = [ref for node in needed for ref in node.inputs if ref.node in foreign]
    fed = {Ref(n.name) for n in needed if n.op == "Placeholder" and not _is_scalar(n)}
    return list(dict.fromkeys(cuts + [ref for ref in graph.inputs if ref in fed]))


def _is_scalar(placeholder: Node) -> bool:
    shape = placeholder.attrs["shape"]
    return shape == () or (shape is None and placeholder.dtypes == ["bool"])


def refuse_scalars(graph: Graph, off_values: dict[Ref, Any]) -> None:
    """A Keras input has a batch axis. `off_values` has what turns a scalar's dropout off."""
    values: dict[str, Any] = {}
    for ref, off in off_values.items():
        if off is not None or _is_scalar(graph.nodes[ref.node]):
            is_flag = graph.dtype(ref) == "bool"
            values[graph.label(ref)] = False if is_flag else ... if off is None else off
    if values:
        listed = str(values).replace(": Ellipsis", ": ...")
        raise OptionsNeededError(
            f"No value is given for the scalar placeholder {' or '.join(map(repr, values))}.",
            f"Pass constants={listed}.",
            {"constants": values},
        )


def refuse_shared_rates(graph: Graph, off_values: dict[Ref, np.ndarray]) -> None:
    """A setting cannot be both the rate of a `Dropout` and a number that predictions use."""
    used = used_by(graph, graph.outputs) if off_values else ()
    if values := {graph.label(ref): off.tolist() for ref, off in off_values.items() if ref in used}:
        raise OptionsNeededError(
            f"{next(iter(values))!r} sets a dropout, and the outputs use it in another way too. "
            "So the model cannot train with one value and predict with another.",
            f"Pass constants={values}.",
            {"constants": values},
        )


def refuse_training_mode(graph: Graph, flags: list[Ref]) -> None:
    """Freezing drops the updates by which a batch norm's moving statistics could be found."""
    norms = [n for n in graph.nodes.values() if n.op in FUSED_NORM_OPS and n.attrs["is_training"]]
    if norms and flags:
        values = dict.fromkeys(map(graph.label, flags), False)
        raise OptionsNeededError(
            f"{norms[0].name!r} is in training mode, and {graph.label(flags[0])!r} is true by "
            "default.",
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
            "40)}, or for a scalar give its value in `constants`.",
            {"inputs": shapes},
        )
    for node in graph.nodes.values():
        if node.op == "Const" and node.attrs["value"] is None:
            raise GraphImportError(
                f"Constant {node.name!r} has the unsupported dtype {node.dtypes[0]}."
            )


def _frozen_data(graph: Graph) -> list[str]:
    """The variables that reach an LSTM other than as its weights."""
    lstms = [node for node in graph.nodes.values() if node.op in LSTM_OPS]
    weights = {n.name for n in graph.upstream(ref for node in lstms for ref in node.inputs[-5:])}
    data = graph.upstream(ref for node in lstms for ref in node.inputs[-8:-5])
    return [f"{node.name}:0" for node in data if node.trainable and node.name not in weights]
