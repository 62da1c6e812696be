"""Describes a model file without converting it, and works out the arguments that it needs."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from keras_seqlayers.convert.errors import (
    GraphImportError,
    ImportFaultError,
    OptionsNeededError,
    UnsupportedNodesError,
    naming,
    reporting_faults,
)
from keras_seqlayers.convert.formats import format_of, import_model
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.shapes import infer_shapes
from keras_seqlayers.convert.graph.tracing import (
    CARRIERS,
    CUDNN_OPS,
    LSTM_OPS,
    arguments,
    is_scalar,
)
from keras_seqlayers.convert.importer import convert_graph
from keras_seqlayers.convert.prepare.pipeline import Options, prepare
from keras_seqlayers.convert.readers.source import read_source
from keras_seqlayers.convert.report import LSTMReport

_MAX_ROUNDS = 6  # one for each kind of argument that an error can ask for


@dataclass
class Inspection:
    """What a file holds. In `options`, `...` is a value that the user must supply."""

    format: str = ""
    signatures: list[str] = field(default_factory=list)
    inputs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    lstms: list[dict[str, Any]] = field(default_factory=list)
    changes: list[dict[str, Any]] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    unsupported: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why `options` has more than was given
    problems: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def converts(self) -> bool:
        """Whether `options` give a model, or may once their gaps are filled."""
        return has_gaps(self.options) or not (self.problems or self.unsupported)


def inspect_model(path: str, options: dict[str, Any]) -> Inspection:
    """Tries to load the model, following the advice of each error until none is left."""
    found = Inspection(options=dict(options))
    with naming(path), reporting_faults("reading the file"):
        if format_of(path) != "TensorFlow" or "architecture" in options:
            return _inspect_layers(path, found)
        for _ in range(_MAX_ROUNDS):
            graph, error = _attempt(path, found)
            if error is None:
                break
            advised = with_advice(found.options, error)
            is_stuck = advised == found.options or has_gaps(advised)
            found.options = advised
            if is_stuck:
                found.problems.append(error.cause if has_gaps(advised) else str(error))
                break
            found.notes.append(error.cause)
        if graph is not None:
            _describe(graph, found, is_prepared=error is None)
    return found


def _inspect_layers(path: str, found: Inspection) -> Inspection:
    found.format = format_of(path)
    try:
        report = import_model(path, **found.options).import_report
    except GraphImportError as error:
        found.problems.append(str(error).removeprefix(f"{path}: "))
        found.options |= getattr(error, "options", {})
        return found
    found.format, found.notes = report.format, list(report.notes)
    found.inputs, found.outputs = (
        [{"name": x.name, "dtype": x.dtype, "shape": x.shape} for x in tensors]
        for tensors in (report.inputs, report.outputs)
    )
    found.lstms = [{"op": "BlockLSTM", **asdict(lstm)} for lstm in report.lstms]
    found.changes = list(map(asdict, report.changes))
    return found


def with_advice(options: dict[str, Any], error: OptionsNeededError) -> dict[str, Any]:
    advice = dict(error.options)
    if "constants" in advice:
        advice["constants"] = (options.get("constants") or {}) | advice["constants"]
        if listed := options.get("inputs"):  # a scalar cannot stay among them
            fixed = {name.removesuffix(":0") for name in advice["constants"]}
            shapes = listed if isinstance(listed, dict) else dict.fromkeys(listed)
            advice["inputs"] = {
                n: s for n, s in shapes.items() if n.removesuffix(":0") not in fixed
            }
    return options | advice


def has_gaps(options: dict[str, Any]) -> bool:
    return any(... in (v.values() if isinstance(v, dict) else [v]) for v in options.values())


def _attempt(path: str, found: Inspection) -> tuple[Graph | None, OptionsNeededError | None]:
    """The graph as far as it could be prepared, and what stopped that."""
    options = dict(found.options)
    try:
        source = read_source(path, options.pop("tags", None), options.pop("checkpoint", None))
    except OptionsNeededError as error:
        return None, error
    found.format, found.signatures = source.format, list(source.signatures)
    with source:
        try:
            prepared = prepare(source, Options(**options))
        except OptionsNeededError as error:
            return source.graph, error
    found.changes = list(map(asdict, prepared.ledger.changes))
    found.constants = prepared.constants
    return prepared.graph, None


def _describe(graph: Graph, found: Inspection, is_prepared: bool) -> None:
    if not is_prepared:
        needed = {node.name for node in graph.upstream(graph.inputs + graph.outputs)}
        fed = (n for n in graph.nodes.values() if n.op == "Placeholder" and n.name in needed)
        inputs = [Ref(node.name) for node in fed if not is_scalar(node)]
        graph = replace(
            graph, nodes={n: v for n, v in graph.nodes.items() if n in needed}, inputs=inputs
        )
    ends = [*graph.inputs, *graph.outputs]
    tensors = [
        {"name": graph.label(ref), "dtype": graph.dtype(ref), "shape": shape}
        for ref, shape in zip(ends, infer_shapes(graph, ends), strict=True)
    ]
    found.inputs, found.outputs = tensors[: len(graph.inputs)], tensors[len(graph.inputs) :]
    # The steps of an unrolled cell share their kernel.
    found.lstms = list(dict(reversed(list(_lstms(graph, {})))).values())[::-1]
    if is_prepared:
        try:
            _, report = convert_graph(graph, batch_first=False)
        except ImportFaultError:
            raise
        except UnsupportedNodesError as error:
            found.unsupported = [problem._asdict() for problem in error.problems]
        except GraphImportError as error:
            found.problems.append(str(error))
        else:
            found.changes += map(asdict, report.changes)
            # Only the import finds spelled-out cells, and it has no layer for one left in a loop.
            found.lstms = max(found.lstms, list(map(_layer_entry, report.lstms)), key=len)
            for tensor, built in zip(tensors, report.inputs + report.outputs, strict=True):
                tensor["shape"] = built.shape


def _lstms(graph: Graph, outer: dict[Ref, Node]) -> Iterator[tuple[str, dict[str, Any]]]:
    def source(ref: Ref) -> Node:
        ref = graph.origin(ref, (*CARRIERS, "ReadVariableOp"))
        return outer.get(ref, graph.nodes[ref.node])

    for node in graph.nodes.values():
        for function, given in arguments(node):
            yield from _lstms(function, {inner: source(ref) for inner, ref in given.items()})
        if node.op in CUDNN_OPS and node.attrs["rnn_mode"] == "lstm":
            *_, units = None, *(infer_shapes(graph, node.inputs[2:3])[0] or ())
            yield node.name, _entry(node.name, node.op, units, 0, 0, False)
        if node.op in LSTM_OPS:
            kernel, attrs = source(node.inputs[-5]), node.attrs
            value = kernel.attrs.get("value")
            shape = list((kernel.attrs.get("shape") if value is None else value.shape) or ())
            units = (shape[1] or 0) // 4 or None if len(shape) == 2 else None
            options = attrs.get("forget_bias", 0), attrs["cell_clip"], attrs["use_peephole"]
            key = kernel.name if node.op == "LSTMBlockCell" else node.name
            yield key, _entry(node.name, node.op, units, *options)


def _layer_entry(lstm: LSTMReport) -> dict[str, Any]:
    options = lstm.forget_bias, lstm.cell_clip or 0, lstm.use_peephole
    return _entry(lstm.name, "BlockLSTM", lstm.units, *options)


def _entry(
    name: str, op: str, units: int | None, forget_bias: float, cell_clip: float, use_peephole: bool
) -> dict[str, Any]:
    return {
        "name": name,
        "op": op,
        "units": units,
        "forget_bias": _short(forget_bias),
        "cell_clip": _short(cell_clip) if cell_clip > 0 else None,
        "use_peephole": use_peephole,
    }


def _short(number: float) -> float:
    """0.8, not the 0.800000011920929 that float32 makes of it."""
    return float(f"{number:.7g}")
