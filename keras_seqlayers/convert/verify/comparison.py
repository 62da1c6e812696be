"""Compares a model with TensorFlow and, if they differ, finds where that starts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.nodes import Graph, Ref
from keras_seqlayers.convert.graph.places import outermost
from keras_seqlayers.convert.graph.tracing import downstream
from keras_seqlayers.convert.importer import convert_graph
from keras_seqlayers.convert.prepare.pipeline import Prepared
from keras_seqlayers.convert.report import ImportReport
from keras_seqlayers.convert.verify import samples
from keras_seqlayers.convert.verify.reference import Reference, RejectedInputError

# Unknown sizes by axis, batch first. No two are equal, so that a swap of axes cannot pass.
_SIZES = ((3, 12, 8), (5, 7, 6))

Arrays = list[np.ndarray]


def compare(
    model: keras.Model, prepared: Prepared, data: Any, tolerance: float, batch_first: bool
) -> dict[str, float]:
    """The largest difference in each output. Raises if one is too large."""
    if not 0 <= tolerance < 1:
        raise GraphImportError(f"`tolerance` must be at least 0 and below 1. Received: {tolerance}")
    graph, reference = prepared.graph, Reference(prepared.unfolded)
    report = (
        getattr(model, "import_report", None) or convert_graph(graph, batch_first=batch_first)[1]
    )
    _check_ends(model, graph, report)
    errors = dict.fromkeys(map(graph.label, graph.outputs), 0.0)
    for arrays, expected in _cases(graph, reference, report, data):
        results = zip(graph.outputs, _predict(model, report, arrays), expected, strict=True)
        failed = []
        for ref, found, wanted in results:
            error, is_close = difference(found, wanted, tolerance)
            errors[graph.label(ref)] = max(errors[graph.label(ref)], error)
            failed += [] if is_close else [ref]
        if failed:
            listed = ", ".join(f"{error:.3g} in {name!r}" for name, error in errors.items())
            cause = _Search(prepared, reference, arrays, tolerance).explain(failed[0])
            raise GraphImportError(f"The model differs from TensorFlow, by up to {listed}. {cause}")
    return errors


def _check_ends(model: keras.Model, graph: Graph, report: ImportReport) -> None:
    has = [[tensor.name for tensor in tensors] for tensors in (report.inputs, report.outputs)]
    needs = [list(map(graph.label, refs)) for refs in (graph.inputs, graph.outputs)]
    if has != needs or [len(model.inputs), len(model.outputs)] != list(map(len, needs)):
        raise GraphImportError(
            f"The model's inputs and outputs are not {needs[0]} and {needs[1]}. Pass the "
            "arguments that it was imported with."
        )


def _cases(
    graph: Graph, reference: Reference, report: ImportReport, data: Any
) -> Iterator[tuple[Arrays, Arrays]]:
    """Inputs, each time with what TensorFlow makes of them."""
    if data is not None:
        attempts = [iter([samples.given_inputs(graph, data)])]
    else:
        time_major = [tensor.transposed for tensor in report.inputs]
        attempts = [samples.guess_inputs(graph, sizes, time_major) for sizes in _SIZES]
    problems: list[str] = []
    found = 0
    for candidates in attempts:
        for arrays in candidates:
            try:
                expected = reference.run(arrays)
            except RejectedInputError as error:
                problems.append(str(error))
                continue
            # Agreeing on NaN, or on nothing at all, would prove nothing.
            if all(value.size and not np.isnan(value).any() for value in expected):
                found += 1
                yield arrays, expected
                break
            problems.append("an output is empty or holds NaN")
        if not found:
            which = "the given data"
            if data is None:
                which = "every generated input, so pass real ones as `data` (--data). It says"
            raise GraphImportError(f"TensorFlow itself fails on {which}: {problems[0]}")


def _predict(model: keras.Model, report: ImportReport, arrays: Arrays) -> Arrays:
    """Runs the model on arrays in the graph's layout, and returns to that layout."""
    fed = [a.transpose(t.permutation) for a, t in zip(arrays, report.inputs, strict=True)]
    try:
        results = keras.tree.flatten(model.predict_on_batch(fed if len(fed) > 1 else fed[0]))
    except Exception as error:  # each backend has its own kinds
        text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received by")[0]
        problem = " ".join(text.split())[:500]
        raise GraphImportError(
            f"The model fails on inputs that TensorFlow accepts: {problem}"
        ) from error
    return [
        np.transpose(result, np.argsort(t.permutation)) if t.transposed else np.asarray(result)
        for result, t in zip(results, report.outputs, strict=True)
    ]


def difference(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> tuple[float, bool]:
    """The largest absolute difference, and whether every value is close enough."""
    if found.shape != wanted.shape:
        return np.inf, False
    if wanted.dtype.kind in "biu":
        tolerance = 0
    elif wanted.dtype.itemsize == 2:
        tolerance = max(tolerance, 1e-2 if wanted.dtype == "float16" else 5e-2)
    found, wanted = found.astype("float64"), wanted.astype("float64")
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    gaps = np.nan_to_num(np.abs(found[~same] - wanted[~same]), nan=np.inf, posinf=np.inf)
    sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    # Small outputs, such as probabilities over many classes, are held to their own scale.
    allowed = tolerance * (sizes[~same] + min(1, sizes.max(initial=0) or 1))
    return float(gaps.max(initial=0)), bool(np.all(gaps <= allowed))


class _Search:
    """Halves the graph until a tensor is left that differs while nothing before it does."""

    def __init__(
        self, prepared: Prepared, reference: Reference, arrays: Arrays, tolerance: float
    ) -> None:
        self.graph, self.unfolded = prepared.graph, prepared.unfolded
        self.reference, self.arrays, self.tolerance = reference, arrays, tolerance

    def explain(self, output: Ref) -> str:
        if self._differs(output) is False:
            return "A fresh import does match, so the model has changed or has another source."
        culprit, suspects = output, self._observable(output)
        while suspects:
            ref = suspects.pop(len(suspects) // 2)
            if (differs := self._differs(ref)) is not None:
                earlier = {node.name for node in self.graph.upstream([ref])} - {ref.node}
                suspects = [other for other in suspects if (other.node in earlier) == differs]
                culprit = ref if differs else culprit
        node = self.graph.nodes[culprit.node]
        return f"The first node that differs is {self.graph.label(culprit)!r} ({node.op})."

    def _observable(self, output: Ref) -> list[Ref]:
        """The tensors before `output` that come from the inputs and lie in no loop or cond."""
        graph, consumers = self.graph, self.graph.consumers()
        nodes = graph.upstream([output])
        shown = downstream(consumers, [ref.node for ref in graph.inputs]) & outermost(graph)
        shown = shown.intersection(self.unfolded.nodes).difference(ref.node for ref in graph.inputs)
        position = {node.name: index for index, node in enumerate(nodes)}
        refs = {ref for node in nodes for ref in node.inputs if ref.node in shown}
        return sorted(refs, key=lambda ref: (position[ref.node], ref.port))

    def _differs(self, ref: Ref) -> bool | None:
        """`None` if the tensor cannot be a model's output."""
        try:
            (wanted,) = self.reference.run(self.arrays, [ref])
            model, report = convert_graph(replace(self.graph, outputs=[ref]), batch_first=False)
            (found,) = _predict(model, report, self.arrays)
        except GraphImportError:
            return None
        return not difference(found, wanted, self.tolerance)[1]
