"""Arithmetic on sizes that are unknown until the model is called.

A size is an integer or a polynomial over atoms, kept in one normal form. So `==` means "provably
equal", which is what a fold needs to know before it may replace one thing by another.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from keras_seqlayers.convert.errors import RefusedError

Monomial: TypeAlias = tuple["Atom", ...]


def digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


@dataclass(frozen=True, order=True)
class Atom:
    """An input's axis ("symbol"), a size read from data ("measured"), or an operator's result."""

    key: str
    kind: str = field(compare=False)
    operands: tuple[Any, ...] = field(compare=False, repr=False)
    # Lower bounds: for any inputs, and for inputs that are not empty.
    least: tuple[float, float] = field(compare=False, repr=False)
    leaves: frozenset[Atom] = field(compare=False, repr=False, default=frozenset())


class Size:
    """A polynomial that is not a constant. Arithmetic gives plain integers where it can."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items()))
        self.key = digest(self.terms)

    def __repr__(self) -> str:
        return f"Size({self.key})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Dim) -> Dim:
        total = Counter(self.terms)
        total.update(_terms(other))
        return _from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        total: Counter[Monomial] = Counter()
        for left, first in self.terms.items():
            for right, second in _terms(other).items():
                total[tuple(sorted(left + right))] += first * second
        return _from_terms(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Size

_MAX_TERMS = 256  # products of sums grow exponentially, and no real shape comes near


def _terms(dim: Dim) -> dict[Monomial, int]:
    if isinstance(dim, Size):
        return dim.terms
    return {(): operator.index(dim)} if dim else {}


def _from_terms(terms: Mapping[Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if max(len(terms), *map(len, terms), 0) > _MAX_TERMS:
        raise RefusedError("its shape arithmetic is too complex to analyse")
    return Size(terms) if terms.keys() - {()} else terms.get((), 0)


def _atom(kind: str, left: Dim, right: Dim, bounds: Iterable[float]) -> Size:
    exact, filled = bounds
    key, below = digest(kind, left, right), leaves(left) | leaves(right)
    return Size({(Atom(key, kind, (left, right), (exact, filled), below),): 1})


def symbol(name: str, axis: int) -> Size:
    return Size({(Atom(digest(name, axis), "symbol", (name, axis), (0, 1)),): 1})


def measured(scalar: Any) -> Size:
    """The size that a scalar tensor holds, such as the largest length."""
    return Size({(Atom(scalar.key, "measured", (scalar,), (0, 0)),): 1})


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` is, if it is nothing more."""
    match list(_terms(dim).items()):
        case [((atom,), 1)]:
            return atom
    return None


def leaves(dim: Dim) -> frozenset[Atom]:
    """The symbols and measured sizes that `dim` is made of."""
    atoms = (atom for monomial in _terms(dim) for atom in monomial)
    return frozenset().union(*(atom.leaves or {atom} for atom in atoms))


def is_measured(dim: Dim) -> bool:
    return any(atom.kind == "measured" for atom in leaves(dim))


def least(dim: Dim, filled: bool = False) -> float:
    """A lower bound. With `filled`, it holds only for inputs that are not empty."""
    total: float = 0
    for monomial, factor in _terms(dim).items():
        bounds = [atom.least[filled] for atom in monomial]
        if monomial and (factor < 0 or (len(bounds) > 1 and min(bounds) < 0)):
            return -math.inf
        total += factor * math.prod(bounds)
    return total


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The result of a division that provably leaves no remainder, else None."""
    if divisor == 0:
        return None
    result: Dim = 0
    lead, factor = max(_terms(divisor).items(), key=_degree)
    while dividend != 0:
        monomial, multiple = max(_terms(dividend).items(), key=_degree)
        if multiple % factor or Counter(lead) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(lead)).elements()))
        term = _from_terms({rest: multiple // factor})
        result, dividend = result + term, dividend - term * divisor
    return result


def _degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


def _floor_divide(left: Dim, right: Dim) -> Dim:
    if right == 0:
        raise RefusedError("a size is divided by zero")
    if (exact := quotient(left, right)) is not None:
        return exact
    lows = [least(left, filled) for filled in (False, True)]
    if isinstance(right, int) and right > 0:
        return _atom(
            "floor_divide", left, right, (n if math.isinf(n) else n // right for n in lows)
        )
    return _atom(
        "floor_divide", left, right, [0 if min(lows[0], least(right)) >= 0 else -math.inf] * 2
    )


def _at_most(left: Dim, right: Dim, filled: bool) -> bool:
    below, above = as_atom(left), as_atom(right)
    return (
        least(right - left, filled) >= 0
        or bool(above and above.kind == "maximum" and left in above.operands)
        or bool(below and below.kind == "minimum" and right in below.operands)
    )


def _extreme(kind: str, left: Dim, right: Dim, filled: bool) -> Dim:
    for low, high in (left, right), (right, left):
        if _at_most(low, high, filled):
            return high if kind == "maximum" else low
    choose = max if kind == "maximum" else min
    bounds = (choose(least(left, f), least(right, f)) for f in (False, True))
    left, right = sorted((left, right), key=repr)
    return _atom(kind, left, right, bounds)


def maximum(left: Dim, right: Dim, filled: bool = False) -> Dim:
    return _extreme("maximum", left, right, filled)


def minimum(left: Dim, right: Dim, filled: bool = False) -> Dim:
    return _extreme("minimum", left, right, filled)


def less(left: Dim, right: Dim) -> Dim:
    """1 where `left < right`, else 0."""
    if least(right - left) > 0:
        return 1
    return 0 if _at_most(right, left, False) else _atom("less", left, right, (0, 0))


def equal(left: Dim, right: Dim) -> Dim:
    """1 where `left == right`, else 0."""
    if left == right:
        return 1
    return 0 if 1 in (less(left, right), less(right, left)) else _atom("equal", left, right, (0, 0))


def broadcast(left: Dim, right: Dim) -> Dim:
    """The size that results when axes of these two sizes meet in an elementwise op."""
    for first, second in (left, right), (right, left):
        atom = as_atom(first)
        if second in (1, first) or (atom and atom.kind == "broadcast" and second in atom.operands):
            return first
    if isinstance(left, int) or isinstance(right, int):
        return same(left, right, is_strict=False)
    left, right = sorted((left, right), key=repr)
    return _atom(
        "broadcast", left, right, (min(least(left, f), least(right, f)) for f in (False, True))
    )


_required: ContextVar[list[tuple[Dim, Dim, bool]] | None] = ContextVar("required", default=None)


@contextlib.contextmanager
def requirements() -> Iterator[list[tuple[Dim, Dim, bool]]]:
    """Collects the arguments of `same`, where they are not provably equal."""
    found: list[tuple[Dim, Dim, bool]] = []
    token = _required.set(found)
    try:
        yield found
    finally:
        _required.reset(token)


def same(left: Dim, right: Dim, is_strict: bool = True) -> Dim:
    """The better known of two sizes that an op requires to be equal or, if not strictly, 1."""
    if left != right and (found := _required.get()) is not None:
        found.append((left, right, is_strict))
    if isinstance(left, int) and isinstance(right, int) and left != right:
        raise RefusedError(f"sizes {left} and {right} do not match")
    return right if isinstance(right, int) or is_measured(left) else left


_OPERATORS = {
    "floor_divide": operator.floordiv,
    **{function.__name__: function for function in (maximum, minimum, less, equal, broadcast)},
}


def substitute(dim: Dim, replacements: Mapping[Atom, Dim]) -> Dim:
    """`dim` with other sizes in place of some of its symbols."""

    def replace(atom: Atom) -> Dim:
        if atom.leaves.isdisjoint(replacements):
            return replacements.get(atom, Size({(atom,): 1}))
        return _OPERATORS[atom.kind](*(substitute(side, replacements) for side in atom.operands))

    if isinstance(dim, int) or leaves(dim).isdisjoint(replacements):
        return dim
    return sum(factor * product(map(replace, atoms)) for atoms, factor in dim.terms.items())


def unbroadcast(dim: Dim, among: Collection[Dim]) -> Dim:
    """`dim`, with each factor that is a broadcast of one of these sizes taken to be that size."""

    def replace(atom: Atom) -> Dim:
        sides = atom.operands if atom.kind == "broadcast" else ()
        return next((side for side in sides if side in among), Size({(atom,): 1}))

    return sum(factor * product(map(replace, atoms)) for atoms, factor in _terms(dim).items())


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def known(shape: Iterable[Dim]) -> tuple[int | None, ...]:
    """A shape as Keras writes it."""
    return tuple(dim if isinstance(dim, int) else None for dim in shape)


def is_symbol(dim: Dim) -> bool:
    atom = as_atom(dim)
    return atom is not None and atom.kind == "symbol"
