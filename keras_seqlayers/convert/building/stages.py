"""Divides the values among layers."""

import functools
from collections import defaultdict

from keras_seqlayers.convert.symbolic.values import ABSENT, Value, walk


def stands_alone(value: Value) -> bool:
    """Whether a value gets a layer to itself: a native one, a loop or a cond."""
    return value.op == "layer" or "binds" in value.params


def operands(value: Value) -> list[Value]:
    """What a value takes from outside any loop or cond."""
    reached = walk(value.args, lambda inner: inner.args if inner.scopes else ())
    return [arg for arg in reached if not arg.scopes and arg is not ABSENT]


def split_into_stages(outputs: list[Value]) -> list[list[Value]]:
    """Groups of values, each in order and after the groups that it needs.

    Ordinary ops are put off until something needs them, and those that are then connected share a
    layer. What does not depend on an input is left out: each layer makes its own.
    """
    needs = functools.cache(operands)
    order = walk(outputs, needs)
    placed: set[Value] = set()
    for value in order:
        if value.op == "input" or stands_alone(value) or not placed.isdisjoint(needs(value)):
            placed.add(value)
    placed.update(outputs, *(needs(value) for value in order if value.op == "layer"))

    depth: dict[Value, int] = defaultdict(int)  # how many lone layers can follow
    for value in reversed(order):
        for arg in needs(value):
            depth[arg] = max(depth[arg], depth[value] + stands_alone(value))

    plain = {v for v in placed if v.op not in ("input", "item") and not stands_alone(v)}
    groups = _Groups()
    for value in order:
        if value.op == "item":
            groups.join(value, value.args[0])
        elif value in placed:
            level = depth[value] + stands_alone(value)
            near = [v for v in (value, *needs(value)) if v in plain and depth[v] == level]
            for other in near[1:]:
                groups.join(other, near[0])

    stages: dict[Value, list[Value]] = defaultdict(list)
    for value in order:
        if value in placed and value.op != "input":
            stages[groups.find(value)].append(value)
    return sorted(stages.values(), key=lambda stage: (-depth[stage[0]], not stands_alone(stage[0])))


class _Groups:
    """Disjoint sets."""

    def __init__(self) -> None:
        self._parents: dict[Value, Value] = {}

    def find(self, value: Value) -> Value:
        path = []
        while value in self._parents:
            path.append(value)
            value = self._parents[value]
        self._parents.update(dict.fromkeys(path, value))
        return value

    def join(self, first: Value, second: Value) -> None:
        first, second = self.find(first), self.find(second)
        if first != second:
            self._parents[first] = second
