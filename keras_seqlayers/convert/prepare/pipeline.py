"""The order of the passes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.ledger import Ledger
from keras_seqlayers.convert.graph.nodes import Graph, Ref, Shape
from keras_seqlayers.convert.graph.tracing import is_scalar
from keras_seqlayers.convert.prepare import (
    batch_norm,
    boundary,
    conds,
    controls,
    cudnn,
    decoders,
    dropout,
    effects,
    functions,
    outputs,
    partitions,
    quantised,
    ranks,
    refusals,
    settings,
    statistics,
    unportable,
    unused_constants,
    variables,
)
from keras_seqlayers.convert.readers.source import Source, choose_signature
from keras_seqlayers.convert.readers.variables import StoredVariables


@dataclass
class Options:
    """The arguments of `import_tf_graph` that choose what to import."""

    inputs: Iterable[str] | Mapping[str, Sequence[int | None] | None] | None = None
    outputs: Sequence[str] | None = None
    constants: Mapping[str, Any] | None = None
    signature: str | None = None


@dataclass
class Prepared:
    """A graph that only predicts, and the record of how it differs from the file."""

    graph: Graph
    ledger: Ledger
    constants: dict[str, np.ndarray]  # that the file holds beside the network


def prepare(source: Source, options: Options) -> Prepared:
    """Rewrites `source.graph` into one that only predicts."""
    ledger = Ledger(source.graph)
    try:
        return _prepare(source, options, ledger)
    except unportable.CutNeededError as error:
        cut = _with_cut(source.graph, options, error)
        source.graph, earlier = ledger.file.copy(), ledger
        ledger = Ledger(source.graph)
        for change in earlier.changes:
            if change.kind == "outputs" and not error.new_ends:
                ledger.note(change.kind, change.description, change.nodes)
        ledger.note("cut", "Ends here, and leaves out what only TensorFlow can run", error.new_ends)
    return _prepare(source, cut, ledger)


def _with_cut(graph: Graph, options: Options, error: unportable.CutNeededError) -> Options:
    """Raises the error where the cut would overrule the user, or drop a layer."""
    inputs, outputs = error.options["inputs"], error.options["outputs"]
    has_new_inputs = not set(inputs) <= set(map(graph.label, graph.inputs))
    if (options.inputs is not None and has_new_inputs) or (options.outputs and error.new_ends):
        raise error
    if not error.keeps_weights:
        raise error
    return replace(options, inputs=options.inputs or inputs, outputs=options.outputs or outputs)


def _prepare(source: Source, options: Options, ledger: Ledger) -> Prepared:
    graph = source.graph
    functions.inline_calls(graph)
    quantised.dequantise_weights(graph)
    variables.mark_frozen_variables(graph)
    stored = StoredVariables(source)
    ledger.variables = stored.values
    defaults = [Ref(name) for name in graph.nodes if boundary.has_default(graph, Ref(name))]
    listed, given = _set_boundary(source, options, stored, ledger)
    constants = unused_constants.find_unused(graph, ledger.file, stored)
    unset = [*(Ref(name) for name, n in graph.nodes.items() if n.op == "Placeholder"), *defaults]
    fed = [ref for ref in listed or () if not is_scalar(graph.nodes[ref.node])]
    unset = [ref for ref in unset if ref not in given + fed]
    proved = settings.inference_values(graph, unset, stored, _resolve_flags)
    for ref, setting in proved.items():
        given += boundary.set_constants(graph, {ref: setting.value}, stored, ledger, setting.reason)
        graph.inputs = [other for other in graph.inputs if other != ref]
        listed = listed and graph.inputs

    cudnn.restore_canonical(graph, stored, ledger)
    variables.freeze_unwritten(graph, stored)
    functions.lower_flag_conds(graph)
    side_effects = effects.find_effects(graph)
    controls.drop_checks(graph)
    momenta = batch_norm.find_momenta(graph)
    rates = [*given, *defaults, *variables.frozen_scalars(graph)]
    # Before conds, to see dropout in a branch that is off; after, for a rate that a cond picks.
    off_values = dropout.mark_dropout(graph, rates, _resolve_flags, ledger)
    conds.resolve_conds(graph, off_values)
    off_values |= dropout.mark_dropout(graph, rates, _resolve_flags, ledger)
    refusals.refuse_held_rates(graph, _mark_dropout)

    declared = graph.inputs
    try:
        statistics.use_moving_statistics(graph, stored, {ref.node for ref in given}, ledger)
        graph.inputs = []
        variables.expose_state(graph, stored, ledger)
    except GraphImportError:
        refusals.refuse_scalars(graph)  # the trouble may lie in a branch that a flag turns off
        raise
    effects.list_left_out(graph, side_effects, ledger)
    state, graph.inputs = graph.inputs, listed or []
    refusals.refuse_oversized(graph, state)
    controls.drop_controls(graph)
    placeholders = [Ref(name) for name, node in graph.nodes.items() if node.op == "Placeholder"]
    in_order = dict.fromkeys(
        [*declared, *(ref for ref in placeholders if ref not in state), *state]
    )
    graph.inputs = [ref for ref in in_order if ref.node in graph.nodes]
    ranks.find_scalars(graph)
    decoders.mark_greedy_decoders(graph, ledger)
    unportable.refuse_unportable(graph)
    refusals.refuse_scalars(graph)
    refusals.refuse_shared_rates(graph, off_values)
    ranks.infer_ranks(graph)
    refusals.refuse_bad_inputs(graph, listed and listed + state)
    boundary.list_cuts(graph, ledger)
    cudnn.list_stacks(graph, ledger)

    partitions.join_partitions(graph)
    batch_norm.mark_batch_norms(graph, momenta)
    return Prepared(graph, ledger, constants)


def _set_boundary(
    source: Source, options: Options, stored: StoredVariables, ledger: Ledger
) -> tuple[list[Ref] | None, list[Ref]]:
    """Sets the outputs and the declared inputs. Returns the user's inputs and constants."""
    graph = source.graph
    keys = {key for _, named in source.signatures.values() for key in named} - graph.nodes.keys()
    needed = options.outputs is None or any(key in options.outputs for key in keys)
    takes, gives = choose_signature(source, options.signature, needed)
    constants = options.constants or {}
    if not isinstance(constants, Mapping):
        raise GraphImportError(f"`constants` maps names to values. Received: {constants!r}")
    fixed = boundary.find_tensors(graph, "constants", constants, takes)
    shapes: dict[Ref, Shape]
    if options.inputs is None:
        declared = boundary.find_tensors(graph, "signature", takes.values(), {})
        shapes = {
            r: None for r in declared if r not in fixed and not boundary.has_default(graph, r)
        }
    else:
        shapes = _listed_inputs(graph, options.inputs, takes, fixed)
    wanted = gives.values() if options.outputs is None else options.outputs
    graph.outputs = boundary.find_tensors(
        graph, "outputs", wanted, {} if options.outputs is None else takes | gives
    )
    if options.outputs is not None and not graph.outputs:
        raise GraphImportError("`outputs` is empty. Leave it out to have them found.")

    # A signature's keys say more than its tensors' names, such as "StatefulPartitionedCall:1".
    named = [
        (k, n) for k, n in (*gives.items(), *takes.items()) if n.partition(":")[0] in graph.nodes
    ]
    refs = boundary.find_tensors(graph, "signature", [name for _, name in named], {})
    graph.labels |= {ref: key for ref, (key, _) in zip(refs, named, strict=True)}

    refusals.refuse_oversized(graph, list(shapes))  # shape inference may build constants
    ledger.outputs = list(map(graph.in_file, graph.outputs))
    graph.inputs = boundary.cut(graph, shapes)
    values = dict(zip(fixed, constants.values(), strict=True))
    given = boundary.set_constants(graph, values, stored, ledger)
    boundary.cut_at_feeds(graph)
    if not graph.outputs:
        graph.outputs = outputs.guess_outputs(
            graph, source.checkpoint is None and not source.restore_op
        )
        ledger.outputs = list(map(graph.in_file, graph.outputs))
        description = "Gives these as its outputs, since the file does not name any"
        ledger.note("outputs", description, map(graph.label, graph.outputs))
    refusals.refuse_oversized(graph, graph.outputs)
    return None if options.inputs is None else graph.inputs, given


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


def _resolve_flags(graph: Graph) -> None:
    functions.lower_flag_conds(graph)
    conds.resolve_conds(graph, {})


def _mark_dropout(graph: Graph) -> None:
    dropout.mark_dropout(graph, [], _resolve_flags, Ledger(graph))
