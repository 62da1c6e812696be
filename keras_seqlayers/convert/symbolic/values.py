"""Expressions over tensors, which are equal when they compute the same thing in the same way."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from keras_seqlayers.convert.symbolic.sizes import Dim, digest


class Value:
    """An op applied to other values.

    Most ops are kernels of the runtime. The rest give the graph its structure:

    - `input`, `weight`, and `constant`, whose `data` may hold sizes as well as numbers.
    - `item`: one result of an op that has several.
    - `lstm`, `lstm_cell`, `batch_norm`, `dropout` and `ctc_decode`, which become a `layer` or
      plain ops.
    - `counter`, `state` and `element` inside a `scan`, and `gate` inside a branch of a `cond`.
      They open a scope, which everything computed from them is in until an op `binds` it.
    """

    def __init__(
        self,
        op: str,
        args: Iterable["Value"] = (),
        shape: Iterable[Dim] = (),
        dtype: str = "",
        params: Mapping[str, Any] | None = None,
        data: Any = None,
    ) -> None:
        self.op, self.args, self.shape, self.dtype = op, tuple(args), tuple(shape), dtype
        self.params, self.data = dict(params or {}), data
        self.name = ""  # of the TensorFlow node that it comes from
        scopes = {scope for arg in self.args for scope in arg.scopes}
        scopes.update([self.params["scope"]] if "scope" in self.params else [])
        self.scopes: frozenset[str] = frozenset(scopes.difference(self.params.get("binds", ())))
        content = (self.shape, dtype, _content(data)) if op == "constant" else None
        self.key: str = digest(
            op, [arg.key for arg in self.args], sorted(self.params.items()), content
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<{self.op} {self.name!r}>"

    def __getitem__(self, param: str) -> Any:
        return self.params[param]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def altered(self, args: Iterable["Value"] | None = None, **params: Any) -> "Value":
        """A value of the same op, shape and name with other arguments or parameters."""
        args = self.args if args is None else args
        value = Value(self.op, args, self.shape, self.dtype, self.params | params, self.data)
        value.name = self.name
        return value


def _content(data: np.ndarray) -> Any:
    return data.tolist() if data.dtype == object else data.tobytes()


ABSENT = Value("absent")  # stands for an optional argument


def item(parent: Value, index: int, shape: Iterable[Dim], dtype: str) -> Value:
    return Value("item", [parent], shape, dtype, {"index": index})


def walk(
    roots: Iterable[Value], children: Callable[[Value], Iterable[Value]] = lambda value: value.args
) -> list[Value]:
    """Every value that `roots` depend on, each once and after its children."""
    ordered: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, finished = stack.pop()
        if finished:
            ordered.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack.extend((child, False) for child in reversed(list(children(value))))
    return ordered


def within(scope: str, roots: Iterable[Value]) -> list[Value]:
    """The part of `walk(roots)` that lies in a scope."""
    reached = walk(roots, lambda value: value.args if scope in value.scopes else ())
    return [value for value in reached if scope in value.scopes]


def users_of(outputs: list[Value]) -> dict[Value, list[Value]]:
    """What uses each value, once for each use. Being an output counts as a use by `ABSENT`."""
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in walk(outputs):
        for arg in value.args:
            users[arg].append(value)
    for output in outputs:
        users[output].append(ABSENT)
    return users


def give_name(value: Value, name: str) -> Value:
    """Names `value`, and the values made along with it, unless they have names."""
    pending = [value] if name else []
    while pending:
        current = pending.pop()
        if not current.name and current is not ABSENT:
            current.name = name
            pending.extend(current.args)
    return value
