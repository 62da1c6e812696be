"""The graph that readers produce, passes rewrite and the builder turns into a model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int | None, ...] | None


class Ref(NamedTuple):
    """One output of a node: what TensorFlow writes as `"node:port"`."""

    node: str
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"


@dataclass
class Node:
    """A TensorFlow op, or a composite one that a pass made.

    Attributes are plain Python, with the op's defaults filled in: a dtype is its name, a shape is
    a tuple with `None` for unknown sizes (or `None` for an unknown rank), a string is `str`, a
    tensor is an array and a function is a `Graph`.
    """

    name: str
    op: str
    inputs: list[Ref] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    dtypes: list[str] = field(default_factory=list)  # one for each output
    controls: list[str] = field(default_factory=list)
    # For a Const that the file shows to be a variable: whether it trains. Otherwise None.
    trainable: bool | None = None
    # One for each output if the file records them, else empty.
    shapes: list[Shape] = field(default_factory=list)

    @property
    def is_random(self) -> bool:
        return any(kind in self.op for kind in ("Random", "TruncatedNormal", "Multinomial"))

    def functions(self) -> list["Graph"]:
        """The bodies and branches among the attributes."""
        values = (v for a in self.attrs.values() for v in (a if isinstance(a, list) else [a]))
        return [value for value in values if isinstance(value, Graph)]

    def inner_nodes(self) -> Iterator["Node"]:
        """The nodes of those, at any depth."""
        for function in self.functions():
            for scope in function.scopes():
                yield from scope.nodes.values()


@dataclass
class Graph:
    """Nodes by name. Every input is a `Placeholder` with `dtype` and `shape` attributes."""

    nodes: dict[str, Node] = field(default_factory=dict)
    inputs: list[Ref] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)
    # The file's name for each input or output that had to move to a node of its own.
    labels: dict[Ref, str] = field(default_factory=dict)
    # In a function as read: the node that stands for what a call runs besides its outputs.
    effects: str | None = None
    # What this scope's nodes start with in an address, and the address of each that has moved.
    path: str = ""
    addresses: dict[str, Ref] = field(default_factory=dict)
    # Placeholders that an old file describes in the same way whether they are scalars or not.
    maybe_scalars: list[str] = field(default_factory=list)
    # The shapes that the user gave. Where one has None, its input still has the file's size.
    asked_shapes: dict[Ref, tuple[int | None, ...]] = field(default_factory=dict)

    def label(self, ref: Ref) -> str:
        """The name under which users know a tensor."""
        return self.labels.get(ref, str(ref))

    def in_file(self, ref: Ref) -> Ref:
        """The address of the file's tensor that `ref` stands for. It is unique over all scopes."""
        first = self.addresses.get(ref.node, Ref(self.path + ref.node))
        return Ref(first.node, first.port + ref.port)

    def assign_addresses(self) -> None:
        """Gives each function the path of its caller. No name can hold a colon."""
        for node in self.nodes.values():
            for index, function in enumerate(node.functions()):
                function.path = f"{self.path}{node.name}:{index}:"
                function.assign_addresses()

    def dtype(self, ref: Ref) -> str:
        return self.nodes[ref.node].dtypes[ref.port]

    def origin(self, ref: Ref, through: Collection[str] = ("Identity",)) -> Ref:
        """The tensor that `ref` comes from by way of the first inputs of the ops in `through`."""
        while (node := self.nodes[ref.node]).op in through:
            ref = node.inputs[0]
        return ref

    def producer(self, ref: Ref, through: Collection[str] = ("Identity",)) -> Node:
        """The node of that origin."""
        return self.nodes[self.origin(ref, through).node]

    def upstream(
        self,
        refs: Iterable[Ref],
        *,
        controls: bool = False,
        stop: Callable[[Ref], bool] = lambda ref: False,
    ) -> list[Node]:
        """The nodes that `refs` depend on, each after its inputs, back edges of loops aside.

        The tensors for which `stop` is true count as given.
        """
        ordered: list[Node] = []
        seen: set[str] = set()
        stack = [(ref.node, False) for ref in reversed(list(refs)) if not stop(ref)]
        while stack:
            name, finished = stack.pop()
            node = self.nodes[name]
            if finished:
                ordered.append(node)
            elif name not in seen:
                seen.add(name)
                stack.append((name, True))
                if controls:
                    stack.extend((control, False) for control in node.controls)
                stack.extend((ref.node, False) for ref in reversed(node.inputs) if not stop(ref))
        return ordered

    def predecessors(self, node: Node) -> list[str]:
        """The nodes that must run before `node` first does."""
        names = [ref.node for ref in node.inputs]
        if node.op == "Merge":
            names = [name for name in names if self.nodes[name].op != "NextIteration"]
        return names + node.controls

    def in_order(self) -> list[Node]:
        """Every node after its predecessors. Nodes on or behind a cycle are left out."""
        waiting, followers = {}, defaultdict(list)
        for node in self.nodes.values():
            names = self.predecessors(node)
            waiting[node.name] = len(names)
            for name in names:
                followers[name].append(node)
        ordered = [node for node in self.nodes.values() if not waiting[node.name]]
        for node in ordered:
            for follower in followers[node.name]:
                waiting[follower.name] -= 1
                if not waiting[follower.name]:
                    ordered.append(follower)
        return ordered

    def consumers(self) -> dict[str, list[Node]]:
        """For each node's name, the nodes that take one of its outputs."""
        found: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes.values():
            for name in dict.fromkeys(ref.node for ref in node.inputs):
                found[name].append(node)
        return found

    def scopes(self) -> Iterator["Graph"]:
        """This graph, then the functions within it, at any depth."""
        yield self
        for node in list(self.nodes.values()):
            for function in node.functions():
                yield from function.scopes()

    def add(self, node: Node) -> Ref:
        """Adds a node, under another name if its own is taken, and returns its first output."""
        while node.name in self.nodes:
            node.name += f"_{len(self.nodes)}"
        self.nodes[node.name] = node
        return Ref(node.name)

    def rewire(self, replacements: Mapping[Ref, Ref]) -> None:
        """Makes every consumer of a key, the graph's outputs included, take its value instead."""
        for node in self.nodes.values():
            node.inputs = [replacements.get(ref, ref) for ref in node.inputs]
        self.outputs = [replacements.get(ref, ref) for ref in self.outputs]

    def prune(self) -> None:
        """Drops the nodes that no output needs. Inputs stay."""
        needed = {node.name for node in self.upstream(self.inputs + self.outputs, controls=True)}
        self.nodes = {name: node for name, node in self.nodes.items() if name in needed}

    def with_input_shapes(self, shapes: Iterable[Shape]) -> "Graph":
        """A graph that shares this one's other nodes."""
        pairs = zip(self.inputs, shapes, strict=True)
        inputs = {ref.node: placeholder_node(ref.node, self.dtype(ref), s) for ref, s in pairs}
        return replace(self, nodes=self.nodes | inputs)

    def copy(self) -> "Graph":
        """A graph that can be rewritten without changing this one. Arrays are shared."""
        nodes = {
            name: replace(
                node,
                inputs=list(node.inputs),
                attrs={key: _copy_attr(value) for key, value in node.attrs.items()},
                dtypes=list(node.dtypes),
                controls=list(node.controls),
            )
            for name, node in self.nodes.items()
        }
        return replace(
            self,
            nodes=nodes,
            inputs=list(self.inputs),
            outputs=list(self.outputs),
            labels=dict(self.labels),
            addresses=dict(self.addresses),
        )


def _copy_attr(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy_attr(item) for item in value]
    return value.copy() if isinstance(value, Graph) else value


def const_node(name: str, value: np.ndarray, trainable: bool | None = None) -> Node:
    dtype = "string" if value.dtype == object else value.dtype.name
    return Node(name, "Const", [], {"dtype": dtype, "value": value}, [dtype], trainable=trainable)


def placeholder_node(name: str, dtype: str, shape: Shape) -> Node:
    return Node(name, "Placeholder", [], {"dtype": dtype, "shape": shape}, [dtype])


def identity_node(name: str, source: Ref, dtype: str, controls: Iterable[str] = ()) -> Node:
    return Node(name, "Identity", [source], {"T": dtype}, [dtype], list(controls))


def shape_fits(sizes: tuple[int, ...], shape: Shape) -> bool:
    """Whether an array with these sizes has that shape."""
    if shape is None:
        return True
    return len(sizes) == len(shape) and all(
        b in (None, a) for a, b in zip(sizes, shape, strict=True)
    )
