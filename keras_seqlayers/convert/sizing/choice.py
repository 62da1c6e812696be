"""Decides which sizes a model takes: those that `inputs` asks for, and by default any batch."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from keras_seqlayers.convert.building.rows import find_rows
from keras_seqlayers.convert.errors import GraphImportError, RefusedError
from keras_seqlayers.convert.folds.order import BEFORE_LAYOUT, run_folds
from keras_seqlayers.convert.free_sizes import Sizing
from keras_seqlayers.convert.graph.nodes import Graph
from keras_seqlayers.convert.graph.tracing import downstream, from_data
from keras_seqlayers.convert.lowering.interpreter import Lowered, lower
from keras_seqlayers.convert.report import Change
from keras_seqlayers.convert.sizing import built_in, demands, partial_runs
from keras_seqlayers.convert.sizing.freed_axes import FixedSizeError
from keras_seqlayers.convert.sizing.rows import free_rows, own_step
from keras_seqlayers.convert.sizing.steps import FreeSteps
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.sizes import Atom
from keras_seqlayers.convert.symbolic.values import Value

InputAxis = tuple[int, int]  # an input's position, and one of its axes


@dataclass
class Sized:
    """A graph as values, with its LSTMs found and its sizes settled."""

    inputs: list[Value]
    outputs: list[Value]
    sizing: Sizing
    changes: list[Change]

    def note(self, description: str, inputs: list[Value]) -> None:
        self.changes.append(Change("size", description, tuple(x["name"] for x in inputs)))


def settle_sizes(graph: Graph, lowered: Lowered) -> Sized:
    """`lowered` is the graph at the sizes that its inputs have, with no problems."""
    asked = [
        (index, axis)
        for index, ref in enumerate(graph.inputs)
        for axis, size in enumerate(graph.asked_shapes.get(ref, ()))
        if size is None
    ]
    lowered, fixers = _at_built_in_sizes(graph, lowered, asked)
    sized = _folded(lowered)
    fixed = {(i, a): n for i, a in asked if isinstance(n := sized.inputs[i].shape[a], int)}
    try:
        _free(graph, sized, fixed)
    except RefusedError as error:
        reason = str(error)
        try:
            return _already_open(graph, fixed)
        except RefusedError as other:
            if len(fixed) == 1 and str(other).split()[0] != reason.split()[0]:  # another node
                reason += f", and {other}"
        listed = ", ".join(f"axis {a} of {sized.inputs[i]['name']!r}" for i, a in fixed)
        raise GraphImportError(
            f"`inputs` has None for {listed}, but the file fixes a size there: "
            f"{reason}. Give the file's size, as in "
            f"{', '.join(map(str, dict.fromkeys(sized.sizing.shapes)))}."
        ) from None
    for (index, axis), node in fixers.items():
        if isinstance(size := (x := sized.inputs[index]).shape[axis], int):
            sized.note(f"Takes only the size {size} on axis {axis}, which {node!r} fixes", [x])
    return sized


def _folded(lowered: Lowered) -> Sized:
    shapes = [sizes.known(x.shape) for x in lowered.inputs]
    outputs = run_folds(BEFORE_LAYOUT, lowered.outputs)
    return Sized(lowered.inputs, outputs, Sizing(shapes), [*lowered.changes])


def _symbol(graph: Graph, index: int, axis: int) -> Atom:
    (symbol,) = sizes.leaves(sizes.symbol(graph.label(graph.inputs[index]), axis))
    return symbol


def _with_sizes(graph: Graph, given: Mapping[InputAxis, int | None]) -> Graph:
    shapes = [list(graph.nodes[ref.node].attrs["shape"]) for ref in graph.inputs]
    for (index, axis), size in given.items():
        shapes[index][axis] = size
    return graph.with_input_shapes(map(tuple, shapes))


def _at_built_in_sizes(
    graph: Graph, lowered: Lowered, asked: list[InputAxis]
) -> tuple[Lowered, dict[InputAxis, str]]:
    """The graph at the sizes that its ops demand, and the node that demands each."""
    # The width of the features is left as the file has it, since nobody means to vary that.
    symbols = {
        _symbol(graph, index, axis): (index, axis)
        for index, x in enumerate(lowered.inputs)
        for axis in range(x.rank - (x.is_float and x.rank > 1))
    }
    found_in_ops = [*lowered.demands, *demands.from_reshapes(lowered.outputs)]
    meant = [*asked, *((index, 0) for index in range(len(graph.inputs)))]
    solved = demands.solve(found_in_ops, {_symbol(graph, *each) for each in meant})
    found = {symbols[symbol]: each for symbol, each in solved.items() if symbol in symbols}
    again = lower(_with_sizes(graph, {a: n for a, (n, _) in found.items()})) if found else lowered
    return (lowered, {}) if again.problems else (again, {a: node for a, (_, node) in found.items()})


def _already_open(graph: Graph, fixed: dict[InputAxis, int]) -> Sized:
    """The graph itself, if only its placeholders have the sizes and its ops take any."""
    lowered = lower(_with_sizes(graph, dict.fromkeys(fixed)))
    at_file = {_symbol(graph, *each): size for each, size in fixed.items()}
    if (node := next(built_in.fixers(graph, lowered, at_file), None)) is not None:
        raise RefusedError(f"{node!r} may be right only at the file's size")
    sized = _folded(lowered)
    for (index, axis), size in fixed.items():
        sized.note(_any_size(axis, size), [sized.inputs[index]])
    return sized


def _any_size(axis: int, size: int) -> str:
    return f"Takes any size on the graph's axis {axis}, where the file has {size}"


def _free(graph: Graph, sized: Sized, fixed: dict[InputAxis, int]) -> None:
    found = find_rows(sized.inputs, sized.outputs).inputs
    batch = {(index, axis) for index, axis in enumerate(found) if axis is not None}
    is_asked = not batch.isdisjoint(fixed)
    given = [graph.asked_shapes.get(graph.inputs[i], {a: None})[a] for i, a in batch]
    counts = {sized.inputs[index].shape[axis] for index, axis in batch}
    if is_asked or (not any(given) and all(isinstance(count, int) for count in counts)):
        try:
            _free_rows(sized, dict(sorted(batch)), is_asked)
        except RefusedError as error:
            if is_asked:
                with contextlib.suppress(RefusedError):  # one utterance has its steps on axis 0
                    return _free_steps(graph, sized, fixed)
                raise
            sized.note(f"Keeps the file's number of rows, since {error}", sized.inputs)
    if steps := {each: size for each, size in fixed.items() if each not in batch}:
        _free_steps(graph, sized, steps)


def _free_rows(sized: Sized, axes: dict[int, int], is_asked: bool) -> None:
    size = sized.inputs[0].shape[axes[0]] if 0 in axes else 0
    for index, x in enumerate(sized.inputs):
        if index not in axes or x.shape[axes[index]] != size or not size:
            raise FixedSizeError(x, "has a different number of rows from the other inputs")
    inputs, outputs = free_rows(sized.inputs, sized.outputs, list(axes.values()))
    rows = partial_runs.located(size, inputs, outputs) if isinstance(size, int) else None
    # By default `predict` must be able to join the results of its batches.
    if not rows or not (is_asked or all(axis.inner is None for axis in rows.outputs.values())):
        raise RefusedError("an output holds the rows out of order")
    sized.inputs, sized.outputs = [x.value for x in inputs], [y.value for y in outputs]
    sized.sizing = replace(sized.sizing, rows=rows)
    sized.note(f"Takes any number of rows, where the file has {size}", sized.inputs)


def _free_steps(graph: Graph, sized: Sized, fixed: dict[InputAxis, int]) -> None:
    seeds: dict[Value, dict[int, sizes.Dim]] = {}
    for (index, axis), size in fixed.items():
        x = sized.inputs[index]
        if size < 2:
            raise FixedSizeError(x, "has one step only, which does not show how steps follow")
        seeds.setdefault(x, {})[axis] = sizes.symbol(x["name"], axis)
        sized.note(_any_size(axis, size), [x])
    sized.outputs = build.rewrite(sized.outputs, own_step)
    sweep = FreeSteps(seeds, sized.outputs, _from_shapes(graph))
    freed = [each.value for each in sweep.run([*sized.inputs, *sized.outputs])]
    steps = partial_runs.along_steps(sweep, sized.inputs, sized.outputs)
    lengths = set(fixed.values())
    for y, label in zip(freed[len(sized.inputs) :], map(graph.label, graph.outputs), strict=True):
        if not lengths.isdisjoint(y.shape[:-1]):
            description = "Keeps the file's length in this output, which does not follow an input's"
            sized.changes.append(Change("size", description, (label,)))
    sized.inputs, sized.outputs = freed[: len(sized.inputs)], freed[len(sized.inputs) :]
    sized.sizing = replace(sized.sizing, steps=steps)


def _from_shapes(graph: Graph) -> set[str]:
    """The nodes that the graph computes from the shapes of tensors, and from no data."""
    shapes = [name for name, node in graph.nodes.items() if node.op in ("Shape", "ShapeN", "Size")]
    return downstream(graph.consumers(), shapes) - from_data(graph)
