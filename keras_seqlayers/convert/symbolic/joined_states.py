"""Takes apart a state that a graph keeps as one matrix, as with `state_is_tuple=False`."""

from itertools import accumulate, pairwise

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.constants import uniform
from keras_seqlayers.convert.symbolic.patterns import as_latch
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value


def parts_of(state: Value) -> list[Value]:
    """The matrices that lie side by side in `state`, which may be just itself."""
    if not _is_joined(state):
        return [state]
    return [part for arg in state.args for part in parts_of(arg)]


def _is_joined(value: Value) -> bool:
    is_matrix = value.op == "concatenate" and (value.rank, value["axis"]) == (2, 1)
    return is_matrix and isinstance(value.shape[1], int)


def _edges(parts: list[Value]) -> list[Dim]:
    return list(accumulate((part.shape[1] for part in parts), initial=0))


def cut_like(state: Value, parts: list[Value]) -> list[Value]:
    """`state`, in pieces as wide as these."""
    pieces = (build.cut(state, 1, start, stop) for start, stop in pairwise(_edges(parts)))
    return [take_apart(piece) or piece for piece in pieces]


def take_apart(value: Value) -> Value | None:
    """A rule that moves a join past the latches after it, and cancels it against the cuts."""
    if value.rank != 2:
        return None
    if value.op == "slice" and (value["axis"], value["step"]) == (1, 1):
        return _piece(value, *value.args)
    latch = as_latch(value)
    if not latch or not _is_joined(latch.fresh) or latch.held.shape[1:] != latch.fresh.shape[1:]:
        return None
    condition, parts = value.args[0], parts_of(latch.fresh)
    if value.op == "where" and condition.shape[-1:] != (1,):
        return None
    sides = zip(*(cut_like(side, parts) for side in value.args[1:]), strict=True)
    return build.concatenate([build.make(value.op, condition, *pair) for pair in sides], 1)


def _piece(piece: Value, whole: Value) -> Value | None:
    if uniform(whole) == 0 and not whole.scopes:
        return build.full(piece.shape, 0, piece.dtype)
    parts, start = parts_of(whole), piece["start"]
    edges = _edges(parts)
    if len(parts) < 2 or start not in edges or (stop := start + piece.shape[1]) not in edges[1:]:
        return None
    chosen = parts[edges.index(start) : edges.index(stop)]
    return build.concatenate(chosen, 1) if chosen else None
