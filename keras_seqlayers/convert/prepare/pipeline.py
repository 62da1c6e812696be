"""The order of the passes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph import Graph, Ref, Shape
from keras_seqlayers.convert.prepare import (
    batch_norm,
    boundary,
    conds,
    controls,
    dropout,
    functions,
    outputs,
    partitions,
    refusals,
    variables,
)
from keras_seqlayers.convert.readers.source import Source, choose_signature
from keras_seqlayers.convert.readers.variables import StoredVariables


@dataclass
class Options:
    """The arguments of `import_tf_graph` that choose what to import."""

    inputs: Iterable[str] | Mapping[str, Sequence[int | None] | None] | None = None
    outputs: Iterable[str] | None = None
    constants: Mapping[str, Any] | None = None
    signature: str | None = None


@dataclass
class Prepared:
    graph: Graph
    # The same, but with batch normalisation and partitioned variables as the file has them.
    unfolded: Graph


def prepare(source: Source, options: Options) -> Prepared:
    """Rewrites `source.graph` into one that only predicts."""
    graph = source.graph
    functions.inline_calls(graph)
    variables.mark_frozen_variables(graph)
    stored = StoredVariables(source)
    listed = _set_boundary(source, options)

    controls.drop_checks(graph)
    variables.freeze_unwritten(graph, stored)
    functions.lower_flag_conds(graph)
    momenta = batch_norm.find_momenta(graph)
    # Before conds, to see dropout in a branch that is off; after, for a rate that a cond picks.
    dropout.fold_dropout(graph)
    conds.resolve_conds(graph)
    dropout.fold_dropout(graph)
    batch_norm.use_moving_statistics(graph)

    declared, graph.inputs = graph.inputs, []
    variables.expose_state(graph, stored)
    state, graph.inputs = graph.inputs, listed or []
    controls.drop_controls(graph)
    placeholders = [Ref(name) for name, node in graph.nodes.items() if node.op == "Placeholder"]
    in_order = dict.fromkeys(
        [*declared, *(ref for ref in placeholders if ref not in state), *state]
    )
    graph.inputs = [ref for ref in in_order if ref.node in graph.nodes]
    _refuse_leftovers(graph, listed and listed + state)

    unfolded = graph.copy()
    partitions.join_partitions(graph)
    batch_norm.fold_batch_norms(graph, momenta)
    return Prepared(graph, unfolded)


def _set_boundary(source: Source, options: Options) -> list[Ref] | None:
    """Sets the graph's outputs and its declared inputs. Returns the inputs that the user listed."""
    graph = source.graph
    takes, gives = choose_signature(source, options.signature, needed=options.outputs is None)
    constants = options.constants or {}
    if not isinstance(constants, Mapping):
        raise GraphImportError(f"`constants` maps names to values. Received: {constants!r}")
    fixed = boundary.find_tensors(graph, "constants", constants, takes)
    if options.inputs is None:
        declared = boundary.find_tensors(graph, "signature", takes.values(), {})
        shapes = {
            r: None for r in declared if r not in fixed and not boundary.has_default(graph, r)
        }
    else:
        shapes = _listed_inputs(graph, options.inputs, takes, fixed)
    wanted = gives.values() if options.outputs is None else options.outputs
    graph.outputs = boundary.find_tensors(
        graph, "outputs", wanted, {} if options.outputs is None else gives
    )
    if options.outputs is not None and not graph.outputs:
        raise GraphImportError("`outputs` is empty. Leave it out to have them found.")

    refusals.refuse_oversized(graph, list(shapes))  # shape inference may build constants
    graph.inputs = boundary.cut(graph, shapes)
    boundary.set_constants(graph, dict(zip(fixed, constants.values(), strict=True)))
    boundary.cut_at_feeds(graph)
    graph.outputs = graph.outputs or outputs.guess_outputs(graph)
    refusals.refuse_oversized(graph, graph.outputs)
    return None if options.inputs is None else graph.inputs


def _listed_inputs(
    graph: Graph, inputs: Any, keys: Mapping[str, str], fixed: list[Ref]
) -> dict[Ref, Shape]:
    refs = boundary.find_tensors(graph, "inputs", inputs, keys)
    for ref in refs:
        if (refs + fixed).count(ref) > 1:
            raise GraphImportError(
                f"{graph.label(ref)!r} is named twice in `inputs` and `constants`."
            )
    given = inputs.values() if isinstance(inputs, Mapping) else [None] * len(refs)
    return {
        ref: boundary.as_shape(graph, ref, shape) for ref, shape in zip(refs, given, strict=True)
    }


def _refuse_leftovers(graph: Graph, listed: list[Ref] | None) -> None:
    refusals.refuse_text(graph)
    rankless = [ref for ref in graph.inputs if not graph.nodes[ref.node].attrs["shape"]]
    refusals.refuse_scalars(
        graph, {r: dropout.value_without_dropout(graph, r) for r in rankless[:64]}
    )
    refusals.refuse_bad_inputs(graph, listed)
