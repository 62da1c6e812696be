"""Where to cut a graph so as to leave out a node, a loop or a cond."""

from collections.abc import Callable, Collection, Iterable, Mapping

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref

_SIZES = ("TensorArraySizeV3", "TensorListLength")
_PLUMBING = ("Identity", "Range", *_SIZES)
_READERS = ("TensorArrayGatherV3", "TensorArrayReadV3", "TensorListStack", "TensorListGetItem")


def advice(graph: Graph, node: Node) -> str:
    """A sentence with the `outputs=` before a node and the `inputs=` after it, or none."""
    before, after = _names(graph, _before(graph, node)), _names(graph, _after(graph, node))
    cuts = [f"`outputs={before}` for the part before it"] if before else []
    cuts += [f"`inputs={after}` for the part after it"] if after else []
    return f". To leave it out, pass {' or '.join(cuts)}" if cuts else ""


def advice_behind(graph: Graph, cuts: Mapping[Ref, object], lost: Collection[Ref]) -> str:
    """A sentence with the arguments that start the graph at `cuts`, without the `lost` outputs.

    `cuts` gives each tensor's value, since several may be one and the same.
    """
    kept = [ref for ref in graph.outputs if ref not in lost]
    if not kept:
        return ". Name an earlier tensor in `outputs=`, and compute the rest in NumPy"

    def onward(ref: Ref) -> list[Ref] | None:
        return None if ref in cuts or ref in graph.inputs else graph.nodes[ref.node].inputs

    def repeats(ref: Ref) -> bool:
        """Whether a cut only hands on another, as a transpose that moves no axis does."""
        value = cuts.get(ref)
        while value is not None and graph.nodes[ref.node].op in ("Identity", "Transpose"):
            ref = graph.nodes[ref.node].inputs[0]
            if cuts.get(ref) is not value:
                break
            if ref in found:
                return True
        return False

    found = _search(kept, onward)
    reached = [ref for ref in found if not repeats(ref)]
    inputs = [ref for ref in graph.inputs if ref in reached] + reached
    outputs = f" and `outputs={_names(graph, kept)}`" if lost else ""
    return f". Compute that part in NumPy, and pass `inputs={_names(graph, inputs)}`{outputs}"


def _names(graph: Graph, refs: Iterable[Ref]) -> list[str]:
    return list(dict.fromkeys(map(graph.label, refs)))


def _is_list(graph: Graph, ref: Ref) -> bool:
    op = graph.nodes[ref.node].op
    return op.startswith(("TensorArray", "TensorList")) and op not in _READERS


def _search(start: Iterable[Ref], onward: Callable[[Ref], Iterable[Ref] | None]) -> list[Ref]:
    """The tensors at which `onward` stops."""
    found, seen, pending = [], set(), list(start)
    for ref in pending:
        if ref not in seen:
            seen.add(ref)
            following = onward(ref)
            found += [ref] if following is None else []
            pending += following or []
    return found


def _before(graph: Graph, node: Node) -> list[Ref]:
    """The nearest tensors of data that lie in no cond."""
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
        inner = depth[ref.node] > 0 or _is_list(graph, ref)
        return graph.nodes[ref.node].inputs if inner else None

    return _search(node.inputs, onward)


def _after(graph: Graph, node: Node) -> list[Ref]:
    """The first tensors that hold the node's results."""
    consumers = graph.consumers()
    used = [*graph.outputs, *(ref for other in consumers[node.name] for ref in other.inputs)]

    def onward(ref: Ref) -> list[Ref] | None:
        later = consumers[ref.node]
        if ref.node == node.name and node.op != "Merge":
            later = [other for other in later if ref in other.inputs]
            passed_on = later and all(other.op in _PLUMBING + _READERS for other in later)
        else:
            listed = any(other.op.startswith(("TensorArray", "TensorList")) for other in later)
            op = graph.nodes[ref.node].op
            passed_on = op in _SIZES or (listed and op in _PLUMBING)
        return [Ref(other.name) for other in later] if passed_on else None

    return _search((ref for ref in used if ref.node == node.name), onward)
