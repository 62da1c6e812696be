"""Decides what a normalisation in training mode predicts with.

Its moving averages, where they are provably its own and have been updated. The batch's statistics,
as in TensorFlow, where it has no averages or they never were. Anything in between is refused.
"""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.ledger import Give, Ledger, Normalise
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, const_node
from keras_seqlayers.convert.graph.shapes import infer_shapes, recorded_shape
from keras_seqlayers.convert.graph.tensors import numpy_dtype
from keras_seqlayers.convert.graph.tracing import FUSED_NORM_OPS
from keras_seqlayers.convert.lowering.constants import Constants
from keras_seqlayers.convert.prepare.averages import (
    VIEWS,
    Average,
    assignments,
    find_averages,
    paused_averages,
    updates,
)
from keras_seqlayers.convert.prepare.moments import Moments
from keras_seqlayers.convert.readers.variables import StoredVariables


def use_moving_statistics(
    graph: Graph, stored: StoredVariables, given: Collection[str], ledger: Ledger
) -> None:
    """`given` names the nodes whose values come from the user, and not from the file."""
    if not any(updates(graph)):
        return
    moments, history = Moments(graph), _History(graph, stored, given)
    for variable in paused_averages(graph):
        history.freeze(variable)
    kept: dict[Ref, list[Average]] = defaultdict(list)
    averages = [(moments.before_virtual_batches(a.statistic), a) for a in find_averages(graph)]
    normalising = {ref for ref, _ in averages if moments.normalises(ref)}
    normalised = {subject for ref in normalising for subject in moments.subjects(ref)}
    others = []
    for ref, average in averages:
        # A variance belongs with its mean, even where both are taken of a selection of the steps.
        is_sibling = ref.node in moments.needed and moments.subjects(ref) & normalised
        if ref in normalising or is_sibling:
            kept[ref].append(average)
        else:
            others.append(average)
    chosen = {ref: found for ref in kept if (found := _updated(ref, kept[ref], history))}
    _refuse_per_row(moments, chosen)
    replaced = {subject for ref in chosen for subject in moments.subjects(ref)}
    _substitute(graph, chosen, history, ledger)

    moments = Moments(graph)
    _refuse_unused(moments, others, history)
    if left := moments.of_batches():
        explained = {name for found in kept.values() for each in found for name in each.writes}
        _refuse_unexplained(moments, left, replaced, explained, history)
    for ref in kept.keys() - chosen.keys():
        for average in kept[ref]:
            history.freeze(average.variable)
    ledger.note(
        "batch statistics",
        "Normalises by each batch's own statistics, as TensorFlow does, since the file's moving "
        "averages were never updated",
        (ref.node for ref in kept if ref not in chosen),
    )


class _History:
    """Tells whether training ever wrote to a variable."""

    def __init__(self, graph: Graph, stored: StoredVariables, given: Collection[str]) -> None:
        self.graph, self.stored, self.given = graph, stored, given
        self.assigned: dict[str, list[Node]] = defaultdict(list)
        for write, variable in assignments(graph):
            if write.op in ("Assign", "AssignVariableOp"):
                self.assigned[variable.name].append(graph.producer(write.inputs[1], VIEWS))

    def value(self, variable: Node) -> np.ndarray | None:
        """`None` if it was not saved."""
        node = self.graph.nodes[variable.name]
        if node.op == "Const":
            return node.attrs["value"]
        return self.stored.as_const(node).attrs["value"] if self.stored.holds(node) else None

    def freeze(self, variable: Node) -> None:
        """An average is no state of the model, even if each run of the graph updates it."""
        if (value := self.value(variable)) is not None:
            self.graph.nodes[variable.name] = const_node(variable.name, value, trainable=False)

    def was_updated(self, variable: Node) -> bool:
        if variable.name in self.given:
            return True
        value = self.value(variable)
        if value is None or np.all(value == 0) or np.all(value == 1):
            return False
        constants = Constants(self.graph)
        for node in self.assigned[variable.name]:
            start = self.graph.producer(node.inputs[1], VIEWS) if node.op == "Fill" else node
            first = start.attrs.get("value", constants.value(Ref(start.name)))
            if first is not None and first.size in (1, value.size):
                if np.all(first.ravel() == value.ravel()):
                    return False
            elif _is_drawn(self.graph, node):
                raise GraphImportError(
                    f"The moving average {variable.name!r} starts from random numbers, so the "
                    "file does not show whether it was ever updated. If it was, pass its value "
                    "from the checkpoint in `constants`."
                )
        return True


def _is_drawn(graph: Graph, node: Node) -> bool:
    """Whether a value is random numbers, scaled and shifted."""
    for _ in range(2):
        node = graph.producer(node.inputs[0]) if node.op in ("Add", "AddV2", "Mul") else node
    return node.is_random


def _updated(statistic: Ref, averages: list[Average], history: _History) -> Node | None:
    """The one variable that has been following a statistic."""
    variables = {a.variable.name: a.variable for a in averages if history.was_updated(a.variable)}
    if len(variables) > 1:
        raise _refusal(statistic.node, f"the file keeps several averages of it, {list(variables)}")
    return next(iter(variables.values()), None)


def _substitute(graph: Graph, chosen: dict[Ref, Node], history: _History, ledger: Ledger) -> None:
    fused = {ref.node: None for ref in chosen if graph.nodes[ref.node].op in FUSED_NORM_OPS}
    plain = [ref for ref in chosen if ref.node not in fused]
    shapes = dict(zip(plain, infer_shapes(graph, plain), strict=True))
    for variable in chosen.values():
        history.freeze(variable)
    description = "Normalises by the moving averages, where the graph uses each batch's statistics"
    for name in fused:
        node, pair = graph.nodes[name], [chosen.get(Ref(name, port)) for port in (1, 2)]
        if not all(pair):
            raise _refusal(name, "only one of its mean and variance has an updated average")
        node.inputs[3:], node.attrs["is_training"] = [Ref(v.name) for v in pair if v], False
        values = (graph.nodes[ref.node].attrs["value"] for ref in node.inputs[3:])
        ledger.note(
            "moving statistics", description, [name], Normalise(graph.in_file(Ref(name)), *values)
        )
    for ref, shape in shapes.items():
        variable, dtype = graph.nodes[chosen[ref].name], graph.dtype(ref)
        value = variable.attrs["value"]
        if (sizes := _layout(shape, value.size)) is None:
            raise _refusal(
                ref.node,
                f"its shape, {shape}, does not show how {variable.name!r} fits it (giving the "
                "inputs' shapes may help)",
            )
        read = Ref(variable.name)
        if dtype != variable.dtypes[0]:
            attrs = {"SrcT": variable.dtypes[0], "DstT": dtype}
            read = graph.add(Node(f"{ref.node}/Cast", "Cast", [read], attrs, [dtype]))
        layout = graph.add(const_node(f"{ref.node}/shape", np.array(sizes, "int32")))
        graph.nodes[ref.node] = Node(ref.node, "Reshape", [read, layout], {"T": dtype}, [dtype])
        edit = Give(graph.in_file(ref), value.astype(numpy_dtype(dtype)).reshape(sizes))
        ledger.note("moving statistics", description, [ref.node], edit)


def _layout(shape: tuple[int | None, ...] | None, count: int) -> list[int] | None:
    """The sizes in which an average of `count` numbers stands in for a tensor of this shape."""
    if shape is None or shape.count(None) > 1:
        return None
    known = int(np.prod([size for size in shape if size is not None]))
    sizes = [count // max(known, 1) if size is None else size for size in shape]
    if np.prod(sizes) != count and len(sizes) > 1:  # one average serves all virtual batches
        sizes[1] = 1
    return sizes if np.prod(sizes) == count else None


def _refuse_per_row(moments: Moments, chosen: dict[Ref, Node]) -> None:
    """Raises for what may be a layer normalisation that an average only watches."""
    doubtful = list(filter(moments.keeps_rows, chosen))
    inputs = [node for node in moments.needed.values() if node.op == "Placeholder"]
    has_free_rows = all((node.attrs.get("shape") or [None])[0] is None for node in inputs)
    for ref, shape in zip(doubtful, infer_shapes(moments.graph, doubtful), strict=True):
        # If its shape holds for any number of rows, it has pooled them, on whatever axis they were.
        shapes = shape, recorded_shape(moments.graph, ref)
        if not has_free_rows or all(sizes is None or None in sizes for sizes in shapes):
            raise _refusal(
                ref.node,
                f"{chosen[ref].name!r} averages it, though it may have a value for each row",
            )


def _refuse_unused(moments: Moments, averages: list[Average], history: _History) -> None:
    """Raises if the outputs use a statistic, but not the average that training kept of it."""
    for variable, statistic, momentum, _ in averages:
        is_passed_over = statistic.node in moments.needed and variable.name not in moments.needed
        is_average = is_passed_over and momentum != 0 and moments.pools_rows(statistic)
        if is_average and history.was_updated(variable):
            raise _refusal(
                statistic.node,
                f"its moving average {variable.name!r} could not be proved to take its place",
            )


def _refuse_unexplained(
    moments: Moments, left: list[Ref], replaced: set[Ref], explained: set[str], history: _History
) -> None:
    """Raises if the file keeps something of a statistic that is still the batch's."""
    by_subject = {subject: ref.node for ref in left for subject in moments.subjects(ref)}
    for subject in sorted(by_subject.keys() & replaced):
        raise _refusal(by_subject[subject], "only some of its statistics have an updated average")
    for write, variable in updates(moments.graph):
        subjects = set() if write.name in explained else moments.summarised(write.inputs[-1])
        for subject in sorted(subjects & by_subject.keys()):
            if history.was_updated(variable):
                raise _refusal(
                    by_subject[subject],
                    f"{variable.name!r} keeps track of the same tensor, but could not be proved "
                    "to be that statistic's moving average",
                )


def _refusal(name: str, reason: str) -> GraphImportError:
    return GraphImportError(
        f"{name!r} belongs to a normalisation in training mode, and {reason}. So the file does not "
        "show what it predicts with. Build the graph for inference and save that, or, if a flag "
        "turns training off, give it in `constants`."
    )
