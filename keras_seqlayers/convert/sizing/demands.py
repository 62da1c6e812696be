"""Sizes that a file's inputs leave open, and that its ops fix after all."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.lowering.interpreter import Demand
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.constants import uniform
from keras_seqlayers.convert.symbolic.sizes import Atom, Dim, Size
from keras_seqlayers.convert.symbolic.values import Value, walk

_ANY_SIZE = 5040  # which most strides divide


def solve(demands: list[Demand], asked: Collection[Atom]) -> dict[Atom, tuple[int, str]]:
    """The only size that each symbol can have, and the node that says so.

    A broadcast would also take a size of 1, so it counts only for the symbols that are `asked` for.
    """
    known: dict[Atom, Dim] = {}
    nodes: dict[Dim, str] = {}
    count = -1
    while count != (count := len(known)):
        for demand in demands:
            if not (found := _solved(demand, known)):
                continue
            symbol, size = found
            if demand.is_strict or (symbol in asked and isinstance(size, int)):
                nodes.setdefault(size, demand.node)
                known = {a: sizes.substitute(n, {symbol: size}) for a, n in known.items()}
                known[symbol] = size
    return {symbol: (n, nodes[n]) for symbol, n in known.items() if isinstance(n, int)}


def fixers(demands: list[Demand], outputs: list[Value], at_file: Mapping[Atom, int]) -> list[str]:
    """The nodes that are right at the file's sizes, and fail or stop short at others."""

    def holds(demand: Demand, given: Mapping[Atom, int]) -> bool:
        gap = demand.left - demand.right
        numbers = {symbol: given.get(symbol, _ANY_SIZE) for symbol in sizes.leaves(gap)}
        with contextlib.suppress(RefusedError):
            return sizes.substitute(gap, numbers) == 0
        return False

    changes = [
        {symbol: other if n == old else n for symbol, n in at_file.items()}
        for old in set(at_file.values())
        for other in (_ANY_SIZE, 11 * 13 * old, old + 1)
    ]
    failing = (d for d in demands if holds(d, at_file) and not all(holds(d, c) for c in changes))
    return [*(demand.node for demand in failing), *_stopping_short(outputs, at_file)]


def _stopping_short(outputs: list[Value], symbols: Collection[Atom]) -> Iterator[str]:
    """The recurrences and reversals over these sizes whose number of steps is a constant."""
    for value in walk(outputs):
        if value.op in ("lstm", "reverse_sequence"):
            x, lengths = value.args[0], value.args[3 if value.op == "lstm" else 1]
            if isinstance(uniform(lengths), int) and not sizes.leaves(x.shape[1]).isdisjoint(
                symbols
            ):
                yield value.name


def _solved(demand: Demand, known: Mapping[Atom, Dim]) -> tuple[Atom, Dim] | None:
    """A symbol and what it equals: a number or another symbol."""
    try:
        gap = sizes.substitute(demand.left - demand.right, known)
    except RefusedError:  # no sizes fit, as the model will say when it is called
        return None
    if not isinstance(gap, Size) or len(gap.terms) != 2:
        return None
    common = functools.reduce(Counter.__and__, map(Counter, gap.terms))
    terms = [(tuple((Counter(atoms) - common).elements()), n) for atoms, n in gap.terms.items()]
    (other, constant), (own, factor) = sorted(terms, key=lambda term: len(term[0]))
    if len(own) != 1 or any(atom.kind != "symbol" for atom in own + other):
        return None
    if other:
        return (own[0], Size({other: 1})) if constant == -factor else None
    size, rest = divmod(-constant, factor)
    return (own[0], size) if size > 0 and not rest else None
