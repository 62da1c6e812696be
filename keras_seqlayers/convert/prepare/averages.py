"""Finds the variables that keep a moving average, by what their updates compute."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref
from keras_seqlayers.convert.graph.tracing import (
    ADD_OPS,
    CARRIERS,
    DIVIDE_OPS,
    FUSED_NORM_OPS,
    VARIABLE_OPS,
    both_ways,
    from_data,
    is_write,
)
from keras_seqlayers.convert.lowering.constants import Constants

# The ops that hand a value on, in another shape or precision at most.
VIEWS = (*CARRIERS, "ReadVariableOp", "Reshape", "Squeeze", "ExpandDims", "Cast", "StopGradient")
_SIGNS = {"Assign": 0, "AssignAdd": 1, "AssignSub": -1}
_ANY_RATE = 0.37  # stands for a rate that is fed or scheduled
_MOST_OPS = 8  # between a write and what it weighs

Terms = dict[Ref, float]  # a weighted sum of tensors


class Average(NamedTuple):
    """variable = momentum * variable + (1 - momentum) * statistic"""

    variable: Node
    statistic: Ref
    momentum: float | None  # None if it is fed or scheduled
    writes: tuple[str, ...]


def assignments(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each assignment to a whole variable, with that variable, which may have been frozen."""
    return (pair for pair in updates(graph) if pair[0].op.removesuffix("VariableOp") in _SIGNS)


def updates(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """The same, with the writes to a part of a variable. An optimiser's steps are left out."""
    for write in graph.nodes.values():
        if is_write(write) and "Apply" not in write.op and len(write.inputs) > 1:
            variable = graph.producer(write.inputs[0], (*CARRIERS, *_SIGNS))
            if variable.op in (*VARIABLE_OPS, "Const"):
                yield write, variable


def find_averages(graph: Graph) -> list[Average]:
    """The averages of tensors that come from the data."""
    if not (writes := list(assignments(graph))):
        return []
    data, needed = from_data(graph), {node.name for node in graph.upstream(graph.outputs)}
    # While not training, a graph may switch the momentum to 1, so try both sides of its conds.
    sides = [Constants(graph, branch=1), Constants(graph, branch=0)]
    found, by_helper = [], defaultdict(list)
    for write, variable in writes:
        on, off = (_Update(constants, data, needed, write, variable) for constants in sides)
        if helper := on.helper():
            by_helper[helper].append(on)
        elif average := on.average() or off.average():
            found.append(average)
    plain = [
        average
        for first in found
        if first.statistic.node in data
        for average in _averages_of_copy(first, found) or [first]
    ]
    # With `zero_debias`, a helper does the averaging, and the real average is derived from it.
    debiased = [
        average._replace(variable=update.variable, writes=(*average.writes, update.write.name))
        for average in plain
        for update in by_helper.get(average.variable.name, ())
        if update.removes_bias()
    ]
    return [average for average in plain if average.variable.name not in by_helper] + debiased


def _averages_of_copy(copy: Average, averages: list[Average]) -> list[Average]:
    """A variable may only take each batch's statistic, for another one to average it."""
    return [
        average._replace(statistic=copy.statistic, writes=(*copy.writes, *average.writes))
        for average in (averages if copy.momentum == 0 else ())
        if average.statistic == Ref(copy.variable.name)
    ]


def paused_averages(graph: Graph) -> list[Node]:
    """The variables that the outputs update only with a momentum of 1, which changes nothing."""
    constants, data = Constants(graph), from_data(graph)
    waited_for = {node.name for node in graph.upstream(graph.outputs, controls=True)}
    paused = {
        write.name
        for write, variable in assignments(graph)
        if write.name in waited_for
        and _Update(constants, data, set(), write, variable).terms == {Ref(variable.name): 1}
    }
    run = [(write, variable) for write, variable in updates(graph) if write.name in waited_for]
    moving = {variable.name for write, variable in run if write.name not in paused}
    return [variable for _, variable in run if variable.name not in moving]


class _Update:
    """A variable's new value as a weighted sum, however the graph spells and groups it."""

    def __init__(
        self, constants: Constants, data: set[str], needed: set[str], write: Node, variable: Node
    ) -> None:
        self.constants, self.graph, self.data, self.needed = (
            constants,
            constants.graph,
            data,
            needed,
        )
        self.write, self.variable, self.is_rate_known = write, variable, True
        self.terms = self._terms(write.inputs[1], _MOST_OPS)
        if sign := _SIGNS[write.op.removesuffix("VariableOp")]:
            self.terms = _sum({Ref(variable.name): 1}, self.terms, sign)

    def average(self) -> Average | None:
        terms = dict(self.terms)
        momentum = terms.pop(Ref(self.variable.name), 0.0)
        if len(terms) != 1 or not 0 <= momentum < 1:
            return None
        ((statistic, share),) = terms.items()
        if not math.isclose(momentum + share, 1, rel_tol=1e-6):
            return None
        known = round(momentum, 6) if self.is_rate_known else None
        return Average(self.variable, statistic, known, (self.write.name,))

    def helper(self) -> str | None:
        """The other variable that the new value is a fraction of, if it is one."""
        if len(self.terms) != 1 or self._only_term().op not in DIVIDE_OPS:
            return None
        source = self.graph.producer(self._only_term().inputs[0], (*VIEWS, *_SIGNS))
        return source.name if source.op in (*VARIABLE_OPS, "Const") else None

    def removes_bias(self) -> bool:
        """Whether that fraction is `helper / (1 - momentum ** step)`."""
        bias = self.graph.producer(self._only_term().inputs[1], VIEWS)
        return (
            list(self.terms.values()) == [1]
            and bias.op == "Sub"
            and self.constants.scalar(bias.inputs[0]) == 1
            and self.graph.producer(bias.inputs[1], VIEWS).op == "Pow"
        )

    def _only_term(self) -> Node:
        return self.graph.nodes[next(iter(self.terms)).node]

    def _terms(self, ref: Ref, budget: int) -> Terms:
        ref = self.graph.origin(ref, VIEWS)
        node = self.graph.nodes[ref.node]
        if node.op in FUSED_NORM_OPS and ref.port in (1, 2):  # it can do the averaging itself
            share = node.attrs.get("exponential_avg_factor", 1.0)
            old = self.graph.origin(node.inputs[2 + ref.port], VIEWS)
            return _sum({ref: share}, {old: 1}, 1 - share)
        # A statistic may end in a sum or a product too, but that arithmetic is the model's.
        if not budget or node.name in self.needed:
            return {ref: 1}
        if node.op in ("Sub", *ADD_OPS):
            first, second = (self._terms(operand, budget - 1) for operand in node.inputs)
            return _sum(first, second, -1 if node.op == "Sub" else 1)
        if node.op in DIVIDE_OPS and (divisor := self.constants.scalar(node.inputs[1])):
            return _sum({}, self._terms(node.inputs[0], budget - 1), 1 / divisor)
        for term, factor in both_ways(node) if node.op == "Mul" else ():
            if self._is_rate(factor):
                return _sum({}, self._terms(term, budget - 1), self._rate(factor, budget))
        return {ref: 1}

    def _is_rate(self, ref: Ref) -> bool:
        if self._is_bessel_correction(ref):
            return True
        return ref.node not in self.data and all(
            node.name != self.variable.name for node in self.graph.upstream([ref])
        )

    def _rate(self, ref: Ref, budget: int) -> float:
        if self._is_bessel_correction(ref):  # either estimate is the variance
            return 1
        if (number := self.constants.scalar(ref)) is not None:
            return number
        node = self.graph.producer(ref, VIEWS)
        if budget and node.op == "Sub" and self.constants.scalar(node.inputs[0]) == 1:
            return 1 - self._rate(node.inputs[1], budget - 1)
        self.is_rate_known = False
        return _ANY_RATE

    def _is_bessel_correction(self, ref: Ref) -> bool:
        """Whether a factor is `n / (n - 1)` or its inverse, for an `n` that comes from shapes."""
        node = self.graph.producer(ref, VIEWS)
        for count, other in both_ways(node) if node.op in DIVIDE_OPS else ():
            fewer = self.graph.producer(other, VIEWS)
            if fewer.op == "Sub" and self.constants.scalar(fewer.inputs[1]) == 1:
                same = self.graph.origin(fewer.inputs[0], VIEWS) == self.graph.origin(count, VIEWS)
                return same and node.name not in self.data
        return False


def _sum(first: Terms, second: Terms, factor: float) -> Terms:
    """first + factor * second"""
    total = {ref: first.get(ref, 0) + factor * second.get(ref, 0) for ref in first | second}
    return {ref: weight for ref, weight in total.items() if weight}
