"""Applies `inputs`, `outputs` and `constants`: decides where the graph begins and ends."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph.ledger import Carry, Give, Ledger
from keras_seqlayers.convert.graph.nodes import (
    Graph,
    Node,
    Ref,
    Shape,
    const_node,
    identity_node,
    placeholder_node,
    shape_fits,
)
from keras_seqlayers.convert.graph.shapes import infer_shapes, recorded_shape
from keras_seqlayers.convert.graph.tensors import numpy_dtype
from keras_seqlayers.convert.graph.tracing import FEED_OPS, VARIABLE_OPS
from keras_seqlayers.convert.readers.variables import StoredVariables

_MOST_SHOWN = 8  # elements of a constant, in the report


def find_tensors(
    graph: Graph, argument: str, names: str | Iterable[str], keys: Mapping[str, str]
) -> list[Ref]:
    """The tensors that names stand for: "node", "node:port", or a key of the signature."""
    moved = {label: ref for ref, label in graph.labels.items()}
    refs = []
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise GraphImportError(f"`{argument}` takes tensor names. Received: {name!r}")
        node, _, port = keys.get(name, name).partition(":")
        ref = Ref(node, int(port)) if port.isdecimal() and len(port) < 9 else Ref(node)
        ref = moved.get(str(ref), ref)
        if node not in graph.nodes or (port and not graph.label(ref).endswith(f":{port}")):
            raise GraphImportError(
                f"`{argument}` names {name!r}, which is not in the graph.{_near(graph, node, keys)}"
            )
        if ref.port >= len(graph.nodes[ref.node].dtypes):
            found = graph.nodes[ref.node]
            raise GraphImportError(
                f"`{argument}` names {name!r}, but that {found.op} has {len(found.dtypes)} outputs."
            )
        refs.append(ref)
    return refs


def has_default(graph: Graph, ref: Ref) -> bool:
    """Whether a tensor is a scalar placeholder that needs no value."""
    node = graph.nodes[ref.node]
    return node.op == "PlaceholderWithDefault" and not node.attrs["shape"]


def as_shape(graph: Graph, ref: Ref, sizes: Any) -> Shape:
    """Checks a shape that the user gives for an input."""
    if sizes is None:
        return None
    is_list = isinstance(sizes, list | tuple)
    if not is_list or not all(
        size is None or (isinstance(size, int) and size >= 0) for size in sizes
    ):
        raise GraphImportError(
            f"The shape of {graph.label(ref)!r} must list sizes or None. Received: {sizes!r}"
        )
    return tuple(sizes)


def set_constants(
    graph: Graph,
    values: Mapping[Ref, Any],
    stored: StoredVariables,
    ledger: Ledger,
    reason: str = "",
) -> list[Ref]:
    """Returns the new constants. A weight that is given another value stays a weight.

    `reason` ends the report's sentence about a value that the importer chose.
    """
    arrays = {ref: _cast(graph, ref, value) for ref, value in values.items()}
    for ref, array in arrays.items():
        shown = array if array.size <= _MOST_SHOWN else "the values given"
        edit = Give(graph.in_file(ref), array)
        kind = "setting" if reason else "constant"
        ledger.note(kind, f"Fixed at {shown!s}{reason}", [graph.label(ref)], edit)
    nodes = {ref: const_node(ref.node, array) for ref, array in arrays.items()}
    for ref, node in nodes.items():
        old = graph.nodes[ref.node]
        node.trainable = stored.is_trainable(old) if old.op in VARIABLE_OPS else old.trainable
    return _replace(graph, nodes)


def cut(graph: Graph, shapes: Mapping[Ref, Shape]) -> list[Ref]:
    """Makes placeholders of tensors, with the file's sizes where none are given. Returns them."""
    nodes = {
        ref: placeholder_node(ref.node, _value_dtype(graph, ref), _completed(shapes[ref], found))
        for ref, found in zip(shapes, infer_shapes(graph, list(shapes)), strict=True)
    }
    inputs = _replace(graph, nodes)
    asked = zip(inputs, shapes.values(), strict=True)
    graph.asked_shapes = {ref: s for ref, s in asked if s is not None}
    return inputs


def _completed(given: Shape, found: Shape) -> Shape:
    if given is None or found is None or len(given) != len(found):
        return found if given is None else given
    return tuple(theirs if own is None else own for own, theirs in zip(given, found, strict=True))


def cut_at_feeds(graph: Graph) -> None:
    """What iterators and queues deliver becomes an input; a default stays a default."""
    nodes = [node for node in graph.nodes.values() if node.op.startswith(FEED_OPS)]
    refs = [Ref(node.name, port) for node in nodes for port in range(len(node.dtypes))]
    refs = [ref for ref in refs if graph.dtype(ref) != "variant"]
    gates = [_gate(graph, graph.nodes[ref.node]) for ref in refs]
    feeds = {r: placeholder_node(r.node, graph.dtype(r), recorded_shape(graph, r)) for r in refs}
    inputs = _replace(graph, feeds)
    _keep_in_branches(graph, {ref: gate for ref, gate in zip(inputs, gates, strict=True) if gate})
    for name, node in graph.nodes.items():
        if node.op == "PlaceholderWithDefault":
            graph.nodes[name] = _default(graph, node)
        elif node.op in ("Placeholder", "PlaceholderV2"):
            graph.nodes[name] = placeholder_node(name, node.dtypes[0], _declared_shape(node))


def list_cuts(graph: Graph, ledger: Ledger) -> None:
    """Records the final inputs, and lists those that the file computes or fetches itself."""
    ledger.inputs = list(map(graph.in_file, graph.inputs))
    for ref, address in zip(graph.inputs, ledger.inputs, strict=True):
        node = ledger.file.nodes.get(address.node)
        is_state = any(isinstance(e, Carry) and e.variable == address for e in ledger.edits)
        if not (is_state or (node and node.op.startswith("Placeholder"))):
            description = "Takes this tensor as an input, and leaves out what comes before it"
            ledger.note("cut", description, [graph.label(ref)])


def _gate(graph: Graph, feed: Node) -> Ref | None:
    """The side of a Switch by which an iterator or a queue enters the cond that reads it."""
    handle = graph.origin(feed.inputs[0]) if feed.inputs else None
    if handle is None or (switch := graph.nodes[handle.node]).op != "Switch":
        return None
    return None if graph.producer(switch.inputs[1]).op == "LoopCond" else handle


def _keep_in_branches(graph: Graph, gates: Mapping[Ref, Ref]) -> None:
    """An input lies in no cond, so what reads it would outlive a branch that is turned off."""
    switches = {}
    for ref, gate in gates.items():
        dtype, flag = graph.dtype(ref), graph.nodes[gate.node].inputs[1]
        switches[ref] = Node(f"{ref.node}/Switch", "Switch", [ref, flag], {"T": dtype}, [dtype] * 2)
    moved = {ref: Ref(graph.add(switches[ref]).node, gate.port) for ref, gate in gates.items()}
    graph.rewire(moved)
    for ref, switch in switches.items():
        switch.inputs[0] = ref


def _default(graph: Graph, node: Node) -> Node:
    default = graph.nodes[node.inputs[0].node]
    if (
        default.op == "Const"
        and np.shape(value := default.attrs["value"]) == ()
        and value is not None
    ):
        return const_node(node.name, value)
    return identity_node(node.name, node.inputs[0], node.dtypes[0], node.controls)


def _declared_shape(node: Node) -> Shape:
    shape = node.attrs["shape"]
    # Before TensorFlow 1.1 a shape with any unknown size was written as that of a scalar.
    return node.shapes[0] if node.shapes and not shape else shape


def _replace(graph: Graph, sources: Mapping[Ref, Node]) -> list[Ref]:
    """Puts each new node in place of its tensor. One of several outputs needs a name of its own."""
    moved = {}
    for ref, node in sources.items():
        old = graph.nodes[ref.node]
        if len(old.dtypes) == 1:
            node.controls = old.controls if node.op == "Const" else []
            graph.nodes[ref.node] = node
        else:
            node.name = f"{ref.node}_{ref.port}"
            moved[ref] = graph.add(node)
            graph.labels[moved[ref]] = graph.label(ref)
            graph.addresses[node.name] = graph.in_file(ref)
    graph.rewire(moved)
    return [moved.get(ref, ref) for ref in sources]


def _value_dtype(graph: Graph, ref: Ref) -> str:
    node = graph.nodes[ref.node]
    return node.attrs["dtype"] if node.op in VARIABLE_OPS else node.dtypes[ref.port]


def _cast(graph: Graph, ref: Ref, value: Any) -> np.ndarray:
    dtype, given = _value_dtype(graph, ref), np.asarray(value)
    if dtype == "string" and isinstance(value, str | bytes):
        return np.array(value.encode() if isinstance(value, str) else value, object)
    shape = recorded_shape(graph, ref)
    if dtype != "string" and given.dtype.kind in "biuf" and shape_fits(given.shape, shape):
        with np.errstate(all="ignore"):
            cast = given.astype(numpy_dtype(dtype))
        if "float" in dtype or np.array_equal(cast, given):
            return cast
    raise GraphImportError(
        f"`constants` gives {value!r} for {graph.label(ref)!r}, which is {dtype}"
        + ("." if shape is None else f" of shape {shape}.")
    )


def _near(graph: Graph, name: str, keys: Iterable[str]) -> str:
    names = [*keys, *graph.nodes]
    scoped = [found for found in names if found.endswith(f"/{name}")]
    near = list(dict.fromkeys(scoped + difflib.get_close_matches(name, names[:100_000], 3)))[:3]
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
