"""Divides the values among layers."""

import functools
from collections import defaultdict
from collections.abc import Callable

from keras_seqlayers.convert.symbolic.depth import stands_alone
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, walk

VIEWS = ("transpose", "reshape", "flip", "reverse_sequence", "cast", "slice", "take")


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

    homes = _homes([value for value in order if value in placed], needs, outputs)
    plain = {value for value in placed if value.op != "input" and value not in homes}
    groups = _Groups()
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    for value in filter(placed.__contains__, order):
        home = homes.get(value, value)
        groups.join(value, home)
        level = depth[home] + stands_alone(home)
        neighbours[home] += [v for v in (value, *needs(value)) if v in plain and depth[v] == level]
    for near in neighbours.values():
        for other in near[1:]:
            groups.join(other, near[0])

    stages: dict[Value, list[Value]] = defaultdict(list)
    for value in order:
        if value in placed and value.op != "input":
            stages[groups.find(value)].append(value)
    heads = sorted(stages, key=lambda head: (-depth[head], not stands_alone(head)))
    return [stages[head] for head in heads]


def _homes(
    order: list[Value], needs: Callable[[Value], list[Value]], outputs: list[Value]
) -> dict[Value, Value]:
    """For each value that goes into a lone layer, the value that this layer is there for.

    A loop takes along the ops that only prepare its operands, and the views of its results.
    """
    homes = {value: value for value in order if stands_alone(value)}
    users: dict[Value, list[Value]] = defaultdict(list, {output: [ABSENT] for output in outputs})
    for value in order:
        for arg in needs(value):
            users[arg].append(value)
        if value.op == "item":
            homes[value] = value.args[0]
        elif (
            value.op in VIEWS
            and "binds" in (home := homes.get(value.args[0], ABSENT)).params
            and all(arg.op == "input" or arg in needs(home) for arg in value.args[1:])
        ):
            homes[value] = home
    for value in reversed(order):
        found = {homes.get(user, ABSENT) for user in users[value]}
        is_plain = value.op != "input" and all(arg.op != "weight" for arg in value.args)
        if is_plain and len(found) == 1 and "binds" in (home := found.pop()).params:
            homes.setdefault(value, home)
    return homes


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
