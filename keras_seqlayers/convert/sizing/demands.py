"""Sizes that a file's inputs leave open, and that its ops fix after all."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.lowering.interpreter import Demand
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.sizes import Atom, Dim, Size
from keras_seqlayers.convert.symbolic.traits import is_row_by_row
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, walk


def solve(demands: list[Demand], asked: Collection[Atom]) -> dict[Atom, tuple[int, str]]:
    """The only size that each symbol can have, and the node that says so.

    One that is not strict counts only for the symbols that are `asked` for.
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


def from_reshapes(outputs: list[Value]) -> Iterator[Demand]:
    """The sizes in a reshape that parts two merged axes by a number and a -1, as in (8, -1, 5).

    At any other size it would still run, and give an output whose rows are mixed.
    """
    given = {size for y in outputs for size in y.shape}
    for value in walk(outputs):
        flat = merged = value.args[0] if value.op == "reshape" else value
        if value.rank != flat.rank + 1 or value.shape[2:] != flat.shape[1:]:
            continue
        while is_row_by_row(merged):
            merged = next((x for x in merged.args if x.shape[:1] == flat.shape[:1]), ABSENT)
        factors = merged.args[0].shape[:2] if merged.op == "reshape" else ()
        if len(factors) == 2 and sizes.product(factors) == flat.shape[0]:
            for own, other in (0, 1), (1, 0):
                if isinstance(value.shape[own], int) and value.shape[other] in given - {*factors}:
                    # A number in second place may also be the length of a group of steps.
                    yield Demand(value.name, factors[own], value.shape[own], is_strict=not own)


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
