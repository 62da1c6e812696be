"""`import_tf_graph`: the stages of an import, in order."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from keras_seqlayers.convert.building.model import connect
from keras_seqlayers.convert.building.rows import find_rows
from keras_seqlayers.convert.errors import (
    GraphImportError,
    RefusedError,
    UnsupportedNodesError,
    reporting_faults,
)
from keras_seqlayers.convert.folds.order import AFTER_LAYOUT, run_folds
from keras_seqlayers.convert.graph.nodes import Graph, Ref
from keras_seqlayers.convert.lowering.interpreter import STRUCTURAL_OPS, lower
from keras_seqlayers.convert.lowering.ops import OPS
from keras_seqlayers.convert.prepare.load import load_prepared
from keras_seqlayers.convert.report import Change, ImportReport, TensorReport, lstms_in
from keras_seqlayers.convert.sizing.choice import settle_sizes
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.values import Value, give_name, walk
from keras_seqlayers.models.model import Model


def import_tf_graph(
    source: Any,
    *,
    inputs: Sequence[str] | Mapping[str, Sequence[int | None] | None] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    batch_first: bool = True,
    tags: Sequence[str] | None = None,
    signature: str | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> keras.Model:
    """Returns a Keras model that computes what a TensorFlow graph does, on any backend.

    Nothing in the file is executed. `model.import_report` describes the result, and lists each
    choice that was made for an argument that is left out.

    Args:
        source: The path of a frozen graph, a checkpoint, a SavedModel or a `.pbmm`, or a GraphDef.
        inputs: Tensor names or a signature's keys, in the order that the model takes them. Any
            tensor can be an input, which cuts the graph there. By default the signature's, else
            the graph's own. A dict also gives each one's shape, where None sets a size free.
        outputs: Tensor names or a signature's keys. The model takes or returns one tensor as it is,
            and several as a list.
        constants: Values that replace tensors, by name. Flags, keep probabilities and drop rates
            get their values for inference by default.
        batch_first: Whether the batch axis of every input and output moves to the front, where
            `predict` and `fit` expect it. False keeps the graph's own layout.
        tags: Which graph of a SavedModel to read.
        signature: Which of its signatures.
        checkpoint: The prefix or folder of the weights, if they are not beside the graph.

    Returns:
        A `Model` that is not compiled, with an `import_report`.

    Raises:
        GraphImportError: If the file cannot be read, or the model would not equal TensorFlow.

    Example:
        >>> model = import_tf_graph("examples/adder/model.pb", outputs=["probabilities"])
        >>> model.output_shape
        (None, None, 10)
    """
    prepared = load_prepared(
        source,
        tags,
        checkpoint,
        inputs=inputs,
        outputs=outputs,
        constants=constants,
        signature=signature,
    )
    graph, changes, unused = prepared.graph, prepared.ledger.changes, prepared.constants
    del prepared  # with the file's other nodes
    model, _ = convert_graph(graph, changes, unused, batch_first=batch_first)
    return model


def supported_ops() -> frozenset[str]:
    """The names of the ops that `convert_graph` takes."""
    return frozenset(OPS) | STRUCTURAL_OPS


def convert_graph(
    graph: Graph,
    changes: tuple[Change, ...] = (),
    constants: Mapping[str, np.ndarray] | None = None,
    *,
    batch_first: bool = True,
) -> tuple[keras.Model, ImportReport]:
    """The model for a graph that `load_graph` gave, which is left as it is."""
    with _converting():
        lowered = lower(graph)
        if problems := lowered.problems:
            lines = "".join(f"\n  {name!r} ({op}): {reason}." for name, op, reason in problems)
            raise UnsupportedNodesError(f"These nodes cannot be imported:{lines}", problems)
        if not lowered.inputs:
            raise GraphImportError("The outputs depend on no input. Name one with `inputs=`.")
        sized = settle_sizes(graph, lowered)
        inputs, outputs = sized.inputs, sized.outputs

        rows = find_rows(inputs, outputs)
        moves = [
            build.moved(value.rank, axis, 0) if batch_first and axis else tuple(range(value.rank))
            for value, axis in zip(inputs + outputs, rows.inputs + rows.outputs, strict=True)
        ]
        inputs, outputs = _transposed(inputs, outputs, moves)
        axes = rows.inputs + rows.outputs
        rows_first = all(axis == 0 or (batch_first and axis) for axis in axes)
        independent = rows_first and rows.independent

        layered = run_folds(AFTER_LAYOUT, outputs)
        labels = list(map(graph.label, graph.outputs))
        tensors = connect(inputs, layered, labels, rows_first=rows_first, independent=independent)
        options = {"whole_batch": not independent, "rows_first": rows_first, "constants": constants}
        model = Model(
            *tensors,
            name="imported",
            is_import=True,
            narrow_inputs=lowered.narrow_inputs,
            **options,
        )

    changes += tuple(sized.changes)
    if filled := [v.name for v in walk(outputs) if v.params.get("is_filled") and v["trainable"]]:
        description = "Trains this vector of an LSTM, where the file has a constant or none"
        changes += (Change("weight", description, tuple(filled)),)
    ends = _describe(graph, graph.inputs + graph.outputs, inputs + outputs, moves)
    report = ImportReport(
        ends[: len(inputs)],
        ends[len(inputs) :],
        lstms_in(model),
        rows_first,
        independent,
        changes,
        dict(constants or {}),
        sizing=sized.sizing,
    )
    model.import_report = report
    return model, report


@contextmanager
def _converting() -> Iterator[None]:
    """A graph whose parts do not fit together may show that only after its nodes have passed."""
    try:
        with reporting_faults("building the model"):
            yield
    except RefusedError as error:
        raise GraphImportError(f"The graph cannot be made into a model: {error}.") from error


def _transposed(
    inputs: list[Value], outputs: list[Value], moves: list[tuple[int, ...]]
) -> tuple[list[Value], list[Value]]:
    """The same computation, between inputs and outputs whose axes are in these orders."""
    turned, replacements = [], {}
    for x, axes in zip(inputs, moves, strict=False):
        new = Value(
            "input", (), [x.shape[axis] for axis in axes], x.dtype, x.params | {"axes": axes}
        )
        turned.append(give_name(new, x.name))
        replacements[x] = give_name(
            build.transpose(new, build.inverse(axes)), f"{x.name}/transpose"
        )
    pairs = zip(outputs, moves[len(inputs) :], strict=True)
    outputs = [give_name(build.transpose(y, axes), y.name) for y, axes in pairs]
    return turned, build.rewrite(outputs, replace=replacements)


def _describe(
    graph: Graph, refs: list[Ref], values: list[Value], moves: list[tuple[int, ...]]
) -> tuple[TensorReport, ...]:
    return tuple(
        TensorReport(graph.label(ref), sizes.known(value.shape), value.dtype, axes)
        for ref, value, axes in zip(refs, values, moves, strict=True)
    )
