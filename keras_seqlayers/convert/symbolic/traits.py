"""One record for each op of a `Value`: all that a pass may assume without asking for it by name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from keras_seqlayers.convert.symbolic import axes, shapes
from keras_seqlayers.convert.symbolic.axes import AxisOutcome
from keras_seqlayers.convert.symbolic.values import Value
from keras_seqlayers.runtime.kernels import BINARY, PREDICATES, REDUCTIONS, UNARY

SCALINGS = ("multiply", "divide", "rounded_divide", "divide_no_nan")

Span = tuple[int, ...] | None


@dataclass(frozen=True)
class Traits:
    """How an op treats its arguments.

    Attributes:
        shape: The result's shape and dtype, given the arguments and parameters. None for an op
            that gives the graph its structure, and is told its shape.
        axis: Where an axis of an argument goes.
        span: The axes that the op works along, if it treats every position on the others apart
            and alike, however many of them there are. Else None.
        copies: The arguments whose elements make up the result, if it computes no new ones.
        is_random: Whether it multiplies its argument by factors that are drawn in training.
    """

    shape: Callable[..., shapes.Spec] | None = None
    axis: Callable[[Value, int, int], int | AxisOutcome] = axes.lost
    span: Callable[[Value], Span] = lambda value: None
    copies: slice | None = None
    is_random: bool = False


TRAITS: dict[str, Traits] = {}


def register(names: str | Iterable[str], traits: Traits) -> None:
    for name in names.split() if isinstance(names, str) else names:
        if name in TRAITS:
            raise ValueError(f"The op {name!r} already has its traits.")
        TRAITS[name] = traits


def span(value: Value) -> Span:
    return TRAITS[value.op].span(value)


def is_pointwise(value: Value) -> bool:
    """Whether each element comes from those at its own position, after broadcasting."""
    return span(value) == ()


def is_along_axis(value: Value) -> bool:
    """Whether the op keeps the rank, and works along its `axis` parameter alone."""
    return TRAITS[value.op].span is axes.named


def is_row_by_row(value: Value) -> bool:
    """Whether the op treats each vector along the last axis by itself, and all of them alike."""
    return span(value) in ((), (value.rank - 1,))


def is_random(value: Value) -> bool:
    return TRAITS[value.op].is_random


def copied(value: Value) -> tuple[Value, ...]:
    """The arguments whose elements make up `value`, or none if it computes new ones."""
    return value.args[TRAITS[value.op].copies or slice(0)]


def _pointwise(
    shape: Callable[..., shapes.Spec], copies: slice | None = None, is_random: bool = False
) -> Traits:
    return Traits(shape, axes.aligned, lambda value: (), copies, is_random)


def _along_axis(
    shape: Callable[..., shapes.Spec], outcome: AxisOutcome, copies: slice | None = None
) -> Traits:
    return Traits(shape, partial(axes.unless_named, outcome), axes.named, copies)


def _last_axis(value: Value) -> Span:
    return (value.rank - 1,)


def _last_axis_by_a_matrix(value: Value) -> Span:
    return _last_axis(value) if value.args[1].rank == 2 else None


_FIRST, _ALL, _CHOICES = slice(1), slice(None), slice(1, None)
_IDENTITIES = ("copy", "stop_gradient")

register((name for name in UNARY if name not in _IDENTITIES), _pointwise(shapes.unchanged))
register(_IDENTITIES, _pointwise(shapes.unchanged, _FIRST))
register(BINARY, _pointwise(shapes.elementwise))
register(PREDICATES, _pointwise(shapes.predicate))
register("cast", _pointwise(shapes.cast))
register("where", _pointwise(shapes.elementwise, _CHOICES))
register("dropout", _pointwise(shapes.unchanged, is_random=True))

register(REDUCTIONS, _along_axis(shapes.reduction, AxisOutcome.POOLED))
register("argmax argmin", _along_axis(shapes.position, AxisOutcome.POOLED))
register("argsort", _along_axis(shapes.order, AxisOutcome.MIXED))
register("softmax log_softmax cumsum cumprod", _along_axis(shapes.unchanged, AxisOutcome.MIXED))
register("flip", _along_axis(shapes.unchanged, AxisOutcome.MIXED, _FIRST))
register("slice", _along_axis(shapes.sliced, AxisOutcome.LOST, _FIRST))
register("concatenate", _along_axis(shapes.concatenate, AxisOutcome.LOST, _ALL))

register("beside", Traits(shapes.unchanged, axes.same, copies=_FIRST))
register("batch_norm", Traits(shapes.unchanged, axes.aligned, _last_axis))
register("matmul", Traits(shapes.matmul, axes.matmul, _last_axis_by_a_matrix))
register("einsum", Traits(shapes.einsum, axes.einsum))
register("ctc_decode", Traits(shapes.labels, partial(axes.batch_only, 2)))
register("conv", Traits(shapes.conv, partial(axes.batch_only, 1)))
register("depthwise_conv", Traits(shapes.depthwise, partial(axes.batch_only, 1)))
register("max_pool average_pool", Traits(shapes.pool, partial(axes.batch_only, 1)))

register("arange", Traits(shapes.arange))
# What a reshape does to an axis is a matter of sizes, which `axes.reshaped` works out.
register("reshape", Traits(shapes.reshape, copies=_FIRST))
# An axis that happens to have one slice is dropped, so each slice depends on there being others.
register("squeeze", Traits(shapes.unchanged, axes.mixed, copies=_FIRST))
register("transpose", Traits(shapes.transpose, axes.transpose, copies=_FIRST))
register("broadcast_to", Traits(shapes.broadcast_to, axes.aligned, copies=_FIRST))
register("tile", Traits(shapes.tile, axes.unless_resized, copies=_FIRST))
register("pad", Traits(shapes.pad, axes.unless_resized, copies=_FIRST))
register("select", Traits(shapes.select, axes.same, copies=_CHOICES))
register("take", Traits(shapes.take, axes.take, copies=_FIRST))
register("pick", Traits(shapes.pick, axes.pick, copies=_FIRST))
register("reverse_sequence", Traits(shapes.unchanged, axes.pick, copies=_FIRST))

register("input weight constant absent counter scan", Traits())
register("layer", Traits(axis=axes.layer))
register("lstm lstm_cell", Traits(axis=partial(axes.batch_only, 4)))
register("item", Traits(axis=axes.same))
register("gate cond state", Traits(axis=axes.aligned, copies=_ALL))
register("element", Traits(axis=axes.element, copies=_FIRST))
