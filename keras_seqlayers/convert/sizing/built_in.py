"""Whether a graph that was lowered with a size unknown still has that size built in somewhere."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.graph.nodes import Graph
from keras_seqlayers.convert.lowering.interpreter import Demand, Lowered
from keras_seqlayers.convert.sizing.counts import stands_for
from keras_seqlayers.convert.sizing.steps import WINDOWS, is_near_an_end
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.constants import scalar, uniform
from keras_seqlayers.convert.symbolic.sizes import Atom, Dim
from keras_seqlayers.convert.symbolic.values import Value, walk

_ANY_SIZE = 5040  # which most strides divide
_MOST_SIZES = 8  # in one constant

AtFile = Mapping[Atom, int]


def fixers(graph: Graph, lowered: Lowered, at_file: AtFile) -> Iterator[str]:
    """The nodes that may be right only at the file's sizes."""
    yield from (problem.name for problem in lowered.problems)
    yield from (demand.node for demand in lowered.demands if _is_broken(demand, at_file))
    yield from (value.name for value in walk(lowered.outputs) if _has_position(value, at_file))
    nodes = [node for scope in graph.scopes() for node in scope.nodes.values()]
    rates = {graph.origin(n.inputs[1]).node for n in graph.nodes.values() if n.op == "Mfcc"}
    for node in nodes:
        is_number = node.op == "Const" and node.name not in rates  # a second has as many samples
        if is_number and _holds_a_size(node.attrs["value"], set(at_file.values())):
            yield node.name


def _number(dim: Dim, given: AtFile, otherwise: int = _ANY_SIZE) -> Dim | None:
    with contextlib.suppress(RefusedError):
        return sizes.substitute(dim, {s: given.get(s, otherwise) for s in sizes.leaves(dim)})
    return None


def _is_broken(demand: Demand, at_file: AtFile) -> bool:
    """Whether it holds at the file's sizes, and not with one of those numbers changed."""
    changes = (
        {symbol: other if n == old else n for symbol, n in at_file.items()}
        for old in set(at_file.values())
        for other in (_ANY_SIZE, 11 * 13 * old, old + 1)
    )
    gap = demand.left - demand.right
    return _number(gap, at_file) == 0 and any(_number(gap, given) != 0 for given in changes)


def _has_position(value: Value, at_file: AtFile) -> bool:
    """Whether an op has a constant place or length along an axis that is now unknown."""

    def at_the_file(dim: Dim) -> int | None:
        size = None if sizes.leaves(dim).isdisjoint(at_file) else _number(dim, at_file, 1)
        return size if isinstance(size, int) else None

    if value.op in ("lstm", "reverse_sequence", "ctc_decode"):
        lengths = value.args[3 if value.op == "lstm" else 1]
        return isinstance(uniform(lengths), int) and bool(at_the_file(value.args[0].shape[1]))
    if value.op in WINDOWS:
        return 1 in map(at_the_file, value.shape[1:-1])
    if value.op not in ("take", "slice"):
        return False
    size = at_the_file(value.args[0].shape[value["axis"]])
    places = [value["start"], value["stop"]] if value.op == "slice" else [scalar(value.args[1])]
    fixed = [place for place in places if isinstance(place, int) and place > 0]
    return bool(size) and not all(is_near_an_end(place, size or 0) for place in fixed)


def _holds_a_size(array: np.ndarray, numbers: set[int]) -> bool:
    if array.dtype.kind == "i" and array.size <= _MOST_SIZES:
        return not (numbers - {1}).isdisjoint(array.ravel().tolist())
    return array.dtype.kind == "f" and array.size == 1 and stands_for(array.item(), numbers)
