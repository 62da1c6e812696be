"""The graph that readers produce, passes rewrite and the builder turns into a model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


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


@dataclass
class Graph:
    """Nodes by name. Every input is a `Placeholder` with `dtype` and `shape` attributes."""

    nodes: dict[str, Node] = field(default_factory=dict)
    inputs: list[Ref] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)

    def upstream(self, refs: Iterable[Ref]) -> list[Node]:
        """The nodes that `refs` depend on, each after its inputs, back edges of loops aside."""
        ordered: list[Node] = []
        seen: set[str] = set()
        stack = [(ref.node, False) for ref in reversed(list(refs))]
        while stack:
            name, finished = stack.pop()
            if finished:
                ordered.append(self.nodes[name])
            elif name not in seen:
                seen.add(name)
                stack.append((name, True))
                stack.extend((ref.node, False) for ref in reversed(self.nodes[name].inputs))
        return ordered
