"""Sizes that a file's inputs leave open, and that its ops fix after all."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Mapping

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.lowering.interpreter import Demand
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.sizes import Atom, Dim, Size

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


def hold_beyond(demands: list[Demand], at_file: Mapping[Atom, int]) -> bool:
    """Whether all that holds at the file's sizes holds with any of its numbers changed."""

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
    return all(
        holds(demand, given) for demand in demands for given in changes if holds(demand, at_file)
    )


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
