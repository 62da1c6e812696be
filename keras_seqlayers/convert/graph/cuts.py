"""Where to cut a graph so as to leave a part of it out, and the arguments that do so."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import is_scalar

_LISTS = ("TensorArray", "TensorList")
_SIZES = ("TensorArraySizeV3", "TensorListLength")
_PLUMBING = ("Identity", "Range", *_SIZES)
_READERS = ("TensorArrayGatherV3", "TensorArrayReadV3", "TensorListStack", "TensorListGetItem")


class Cut(NamedTuple):
    """The `inputs` and the `outputs` of an import, by name. An empty list leaves them as is."""

    inputs: list[str]
    outputs: list[str]

    @classmethod
    def at(cls, graph: Graph, inputs: Iterable[Ref] = (), outputs: Iterable[Ref] = ()) -> "Cut":
        return cls(*(list(dict.fromkeys(map(graph.label, refs))) for refs in (inputs, outputs)))

    def __str__(self) -> str:
        return ", ".join(f"{key}={names}" for key, names in self._asdict().items() if names)


def search(start: Iterable[Ref], onward: Callable[[Ref], list[Ref] | None]) -> list[Ref]:
    """The tensors for which `onward` gives None, on the ways that it leads from `start`."""
    found, seen, stack = [], set(), list(start)[::-1]
    while stack:
        if (ref := stack.pop()) not in seen:
            seen.add(ref)
            if (following := onward(ref)) is None:
                found.append(ref)
            else:
                stack += following[::-1]
    return found


def inputs_for(graph: Graph, outputs: list[Ref], is_fed: Callable[[Ref], bool]) -> list[Ref]:
    """The tensors that are fed and that the outputs need, then the graph's inputs that they do."""
    needed = graph.upstream(outputs, stop=is_fed)
    fed = filter(is_fed, [*(ref for node in needed for ref in node.inputs), *outputs])
    kept = {Ref(node.name) for node in needed if node.op == "Placeholder" and not is_scalar(node)}
    return list(dict.fromkeys([*fed, *(ref for ref in graph.inputs if ref in kept)]))


def advice_around(graph: Graph, node: Node) -> str:
    """A sentence with the cuts that leave out a node, a loop or a cond, or none."""
    ways = []
    if arguments := _arguments(graph, node):
        ways.append(f"`{Cut.at(graph, outputs=arguments)}` for the part before it")
    if results := _results(graph, node):
        inputs = inputs_for(graph, graph.outputs, results.__contains__)
        ways.append(f"`{Cut.at(graph, inputs)}` for the part after it")
    return f". To leave it out, pass {' or '.join(ways)}" if ways else ""


def advice_behind(graph: Graph, values: Mapping[Ref, object], lost: Collection[Ref]) -> str:
    """A sentence with the cut that starts the graph at some tensors, without the `lost` outputs.

    `values` gives the value of each of those tensors, since several may be one and the same.
    """
    kept = [ref for ref in graph.outputs if ref not in lost]
    if not kept:
        return ". Name an earlier tensor in `outputs=`, and compute the rest in NumPy"
    inputs = inputs_for(graph, kept, values.__contains__)

    def repeats(ref: Ref) -> bool:
        """Whether a tensor only hands on another, as a transpose that moves no axis does."""
        value = values.get(ref)
        while value is not None and graph.nodes[ref.node].op in ("Identity", "Transpose"):
            ref = graph.nodes[ref.node].inputs[0]
            if values.get(ref) is not value:
                break
            if ref in inputs:
                return True
        return False

    cut = Cut.at(graph, (ref for ref in inputs if not repeats(ref)), kept if lost else ())
    return f". Compute that part in NumPy, and pass `{cut}`"


def _arguments(graph: Graph, node: Node) -> list[Ref]:
    """The nearest tensors of data before a node that lie in no cond."""
    data: set[str] = set()
    depth: dict[str, int] = {}
    for earlier in graph.upstream(node.inputs, controls=True):
        names = [ref.node for ref in earlier.inputs]
        if earlier.op == "Placeholder" or (
            data.intersection(names) and earlier.op not in ("Shape", "Size")
        ):
            data.add(earlier.name)
        deepest = max((depth.get(name, 0) for name in names + earlier.controls), default=0)
        depth[earlier.name] = deepest + (earlier.op == "Switch") - (earlier.op == "Merge")

    def onward(ref: Ref) -> list[Ref] | None:
        if ref.node not in data:
            return []
        source = graph.nodes[ref.node]
        is_list = source.op.startswith(_LISTS) and source.op not in _READERS
        return source.inputs if depth[ref.node] > 0 or is_list else None

    return search(node.inputs, onward)


def _results(graph: Graph, node: Node) -> list[Ref]:
    """The first tensors that hold a node's results."""
    consumers = graph.consumers()
    used = [*graph.outputs, *(ref for other in consumers[node.name] for ref in other.inputs)]

    def onward(ref: Ref) -> list[Ref] | None:
        later = consumers[ref.node]
        if ref.node == node.name and node.op != "Merge":
            later = [other for other in later if ref in other.inputs]
            passed_on = later and all(other.op in _PLUMBING + _READERS for other in later)
        else:
            listed = any(other.op.startswith(_LISTS) for other in later)
            op = graph.nodes[ref.node].op
            passed_on = op in _SIZES or (listed and op in _PLUMBING)
        return [Ref(other.name) for other in later] if passed_on else None

    return search((ref for ref in used if ref.node == node.name), onward)
