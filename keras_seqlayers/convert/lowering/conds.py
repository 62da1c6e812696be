"""Conds whose condition is a matter of shapes."""

from dataclasses import dataclass
from typing import Any

from keras_seqlayers.convert.lowering.ops.table import require
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.constants import scalar
from keras_seqlayers.convert.symbolic.patterns import (
    as_comparison,
    as_latch,
    reduced_lengths,
    uncast,
)
from keras_seqlayers.convert.symbolic.sizes import Dim, Size
from keras_seqlayers.convert.symbolic.values import Value


@dataclass(frozen=True)
class Branch:
    predicate: Value
    taken_if: bool

    @property
    def scope(self) -> str:
        return f"{self.predicate.key}/{self.taken_if}"

    @property
    def is_dead(self) -> bool:
        return scalar(self.predicate) == (not self.taken_if)

    def enter(self, x: Any) -> Any:
        """`x` as the branch sees it: what is computed from it runs only in the branch."""
        fixed = not isinstance(x, Value) or x.op in ("constant", "weight")
        if fixed or not isinstance(scalar(self.predicate), Size):
            return x
        return Value("gate", [x], x.shape, x.dtype, {"scope": self.scope})


def join(predicate: Value, otherwise: Any, then: Any) -> Value:
    """The result of a cond, given those of its two branches."""
    if otherwise == then:
        return then
    require(
        isinstance(then, Value) and isinstance(otherwise, Value), "its branches return tensor lists"
    )
    condition = scalar(predicate)
    if condition is None:
        require(_is_shortcut(predicate, otherwise, then), "its condition depends on the data")
        return otherwise
    if otherwise.op == then.op == "constant" and otherwise.shape == then.shape:
        return build.make("where", predicate, then, otherwise)
    require(otherwise.rank == then.rank, "its branches give tensors of different ranks")
    shape = [_either(condition, *pair) for pair in zip(otherwise.shape, then.shape, strict=True)]
    if shape == list(otherwise.shape) and all(
        n in (1, m) for n, m in zip(then.shape, shape, strict=True)
    ):
        then = build.broadcast_to(then, shape)  # an export traces both, and they must agree
    scopes = tuple(Branch(predicate, taken_if).scope for taken_if in (False, True))
    return Value(
        "cond", [otherwise, then], shape, then.dtype, {"binds": scopes, "condition": condition}
    )


def _either(condition: Dim, otherwise: Dim, then: Dim) -> Dim:
    atom = sizes.as_atom(condition)
    if atom and atom.kind == "equal" and (symbol := sizes.as_atom(atom.operands[0])):
        given = {symbol: atom.operands[1]}
        if sizes.substitute(otherwise, given) == sizes.substitute(then, given):
            return otherwise
    return otherwise + condition * (then - otherwise)


def _is_shortcut(predicate: Value, otherwise: Value, then: Value) -> bool:
    """Whether the cond only skips a choice between rows when all rows would choose alike.

    `static_rnn` does that at every step: past the longest row, and before the shortest.
    """
    comparison, latch = as_comparison(predicate), as_latch(otherwise)
    if not comparison or not latch or uncast(comparison.smaller) != latch.step:
        return False
    extreme, chosen = ("min", latch.fresh) if comparison.holds else ("max", latch.held)
    return then == chosen and reduced_lengths(comparison.larger, extreme) == latch.lengths
