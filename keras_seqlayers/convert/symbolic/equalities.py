"""Which of the inputs' unknown sizes a graph expects to be equal."""

import itertools
from collections.abc import Iterator, Sequence

from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.sizes import Atom, Dim
from keras_seqlayers.convert.symbolic.traits import is_pointwise
from keras_seqlayers.convert.symbolic.values import Value


def equal_symbols(order: list[Value], also: Sequence[Dim]) -> dict[Atom, Dim]:
    """One name for each set of symbols that meet, in these values or in `also`."""
    groups = (
        [size for size in g if not isinstance(size, int)]
        for g in (also, *_sizes_that_must_agree(order))
    )
    pairs = dict.fromkeys(pair for group in groups for pair in itertools.pairwise(group))
    names: dict[Atom, Dim] = {}
    while found := next(filter(None, (_renaming(pair, names) for pair in pairs)), None):
        names = {atom: sizes.substitute(name, found) for atom, name in names.items()} | found
    return names


def _sizes_that_must_agree(order: list[Value]) -> Iterator[Sequence[Dim]]:
    for value in order:
        if is_pointwise(value) or value.op in ("concatenate", "select"):
            shapes = (arg.shape[::-1] for arg in value.args[value.op == "select" :])
            columns = list(itertools.zip_longest(*shapes, fillvalue=1))[::-1]
            yield from (c for axis, c in enumerate(columns) if axis != value.params.get("axis"))
        if value.op == "reshape":
            yield [sizes.product(side.shape) for side in (value, *value.args)]
        if value.op in ("lstm", "pick", "reverse_sequence", "select"):
            yield [arg.shape[0] for arg in value.args[:4] if arg.rank]


def _renaming(pair: tuple[Dim, Dim], names: dict[Atom, Dim]) -> dict[Atom, Dim] | None:
    """A symbol and its new name, if two sizes differ in just that, as `b * t` and `b * u` do."""
    first, second = (sizes.substitute(size, names) for size in pair)
    kept, dropped = (
        sizes.leaves(a) - sizes.leaves(b) for a, b in ((first, second), (second, first))
    )
    if len(kept) != 1 or len(dropped) != 1:
        return None
    renaming: dict[Atom, Dim] = {min(dropped): sizes.Size({(min(kept),): 1})}
    return renaming if sizes.substitute(second, renaming) == first else None
