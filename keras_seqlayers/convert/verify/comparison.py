"""Compares a model with what TensorFlow makes of the file."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_seqlayers.convert.errors import GraphImportError, reporting_faults
from keras_seqlayers.convert.graph.nodes import Graph, shape_fits
from keras_seqlayers.convert.importer import convert_graph
from keras_seqlayers.convert.prepare.pipeline import Prepared
from keras_seqlayers.convert.report import ImportReport
from keras_seqlayers.convert.verify import samples
from keras_seqlayers.convert.verify.closeness import check_tolerance, difference
from keras_seqlayers.convert.verify.diagnosis import Diagnosis
from keras_seqlayers.convert.verify.prediction import Arrays, predict
from keras_seqlayers.convert.verify.reference import Reference, RejectedInputError
from keras_seqlayers.convert.verify.resized import Expected, PartialReference, other_sizes

# Unknown sizes by axis, batch first. No two are equal, so that a swap of axes cannot pass.
_SIZES = ((3, 12, 8), (5, 7, 6))
_AT_OTHER_SIZES = (
    "The data has sizes that the file does not take, so TensorFlow was run on it piece by piece. "
    "Give the file's own sizes in `inputs`, and please report it as a fault of the importer."
)


@reporting_faults("checking the model")
def compare(
    model: keras.Model, prepared: Prepared, data: Any, tolerance: float, batch_first: bool
) -> dict[str, float]:
    """The largest difference in each output. Raises if one is too large."""
    check_tolerance(tolerance)
    graph, reference = prepared.graph, Reference(prepared.ledger)
    report = getattr(model, "import_report", None)
    report = report or convert_graph(graph, batch_first=batch_first)[1]
    _check_ends(model, graph, report)
    errors = dict.fromkeys(map(graph.label, graph.outputs), 0.0)
    for arrays, expected in _cases(graph, PartialReference(reference, report.sizing), report, data):
        results = zip(graph.outputs, predict(model, report, arrays), expected, strict=True)
        failed = []
        for ref, found, wanted in results:
            if wanted is None:
                continue
            error, is_close = difference(found, wanted, tolerance)
            errors[graph.label(ref)] = max(errors[graph.label(ref)], error)
            failed += [] if is_close else [(ref, error)]
        if failed:
            listed = ", ".join(f"{error:.3g} in {name!r}" for name, error in errors.items())
            cause = _AT_OTHER_SIZES
            if all(map(shape_fits, (array.shape for array in arrays), report.sizing.shapes)):
                cause = Diagnosis(prepared, arrays, tolerance, batch_first).explain(*failed[0])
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
    graph: Graph, reference: PartialReference, report: ImportReport, data: Any
) -> Iterator[tuple[Arrays, Expected]]:
    """Inputs, each time with what TensorFlow makes of them."""
    problems: list[str] = []

    def accepted(candidates: Iterable[Arrays]) -> tuple[Arrays, Expected] | None:
        for arrays in candidates:
            try:
                expected = reference.run(arrays)
            except RejectedInputError as error:
                problems.append(str(error))
                continue
            # Agreeing on NaN, or on nothing at all, would prove nothing.
            if all(y is None or (y.size and not np.isnan(y).any()) for y in expected):
                return arrays, expected
            problems.append("an output is empty or holds NaN")
        return None

    if data is not None:
        shapes = [tuple(t.shape[a] for a in np.argsort(t.permutation)) for t in report.inputs]
        if not (case := accepted([samples.given_inputs(graph.with_input_shapes(shapes), data)])):
            raise GraphImportError(f"TensorFlow itself fails on the given data: {problems[0]}")
        if any(y is None for y in case[1]):
            raise GraphImportError(
                "The file cannot give every result at the data's length. Pass data of the file's "
                f"own length: its inputs are {report.sizing.shapes}."
            )
        yield case
        return
    graph = graph.with_input_shapes(report.sizing.shapes)
    time_major = [tensor.transposed for tensor in report.inputs]
    first, second = (samples.guess_inputs(graph, sizes, time_major) for sizes in _SIZES)
    if not (case := accepted(first)):
        raise GraphImportError(
            "TensorFlow itself fails on every generated input, so pass real ones as `data` "
            "(--data) or, if it cannot run this file at all, skip the check (--no-verify). It "
            f"says: {problems[0]}"
        )
    yield case
    resized = other_sizes(report.sizing, case[0], samples.length_inputs(graph))
    yield from filter(None, map(accepted, (second, resized)))
