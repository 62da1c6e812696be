"""Attention, which gets a mask for its queries and one for its keys."""

from typing import Any

from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.alignment import align, require_axes
from keras_seqlayers.padding.plan.steps import Call, Needs, Site, Spec, Step, rule
from keras_seqlayers.padding.plan.timelines import Axis, Layout, Timeline
from keras_seqlayers.types import Tensor


@rule(layers="MultiHeadAttention GroupedQueryAttention Attention AdditiveAttention")
def attention(site: Site) -> Step:
    is_single_head = tree.is_nested(site.args[0])
    if is_single_head:
        query, *memory = site.args[0]
    else:
        query, *memory = filter(None, (site.x, site.kwargs["value"], site.kwargs.get("key")))
    layouts = [spec.layout for spec in (query, *memory)]
    is_charged = any(part.activity_regularizer for part in internals.sublayers(site.op))
    if not any(layout.timelines for layout in layouts) and not is_charged:
        return Step([query.layout.rows_only(rank) for rank in site.ranks], needs=Needs.NOTHING)
    if is_charged or any(layout.rank != 3 for layout in layouts):
        return site.planner.by_trial(site)
    for spec in query, *memory:
        require_axes(site, spec, 0, [1])

    allowed = site.kwargs.get("attention_mask")
    key_label = "q" if query in memory else "k"
    operands: list[tuple[Spec, Any]] = [(query, ["b", "q", query])]
    operands += [(spec, ["b", key_label, spec]) for spec in memory]
    if isinstance(allowed, Spec):
        labels = ["b", "h", "q", key_label] if allowed.rank == 4 else ["b", "q", key_label]
        operands.append((allowed, labels[-allowed.rank :]))
    alignment = align(site, operands)
    axes, takes = alignment.axes, alignment.takes

    # These count positions. Causal self-attention needs only their order.
    is_causal = site.kwargs.get("use_causal_mask") and axes["q"] is not axes[key_label]
    counts = is_causal or internals.attention_window(site.op)
    if counts:
        if isinstance(allowed, Spec) and not allowed.layout.timelines:
            return site.planner.by_trial(site)
        axes, takes, _ = alignment.packed(site)
    rows, columns, batch = axes["q"], axes[key_label], axes["b"]

    def run(call: Call) -> Any:
        first, second = _mask(call, rows), _mask(call, columns)
        if is_single_head:
            return call.with_masks(mask=[first, second])
        return call.with_masks(query_mask=first, value_mask=second)

    scores = (batch, *[None] * (not is_single_head), rows, columns)
    gives = [Layout((batch, rows, *[None] * (site.ranks[0] - 2))), Layout(scores)]
    needs = Needs.WRAPPER if counts or alignment.needs is Needs.WRAPPER else Needs.KERAS_MASK
    return Step(gives[: len(site.ranks)], run, takes, needs=needs)


def _mask(call: Call, axis: Axis) -> Tensor | None:
    return call.run.mask(axis) if isinstance(axis, Timeline) else None


@rule(ops="DotProductAttention")
def dot_product_attention(site: Site) -> Step:
    """Its arguments are (batch, time, heads, features)."""
    query, key, value = site.args[:3]
    has_more = any(site.kwargs.get(name) is not None for name in ("bias", "mask"))
    if has_more or any(spec.layout.is_nested for spec in site.specs):
        return site.planner.by_trial(site)
    for spec in query, key, value:
        require_axes(site, spec, 0, [1])
    key_label = "q" if query in (key, value) else "k"
    operands = [(query, ["b", "q"]), (key, ["b", key_label]), (value, ["b", key_label])]
    alignment = align(site, operands).packed(site)

    def run(call: Call) -> Tensor:
        if (real := _mask(call, alignment.axes[key_label])) is None:
            return call()
        batch, queries, heads, _ = ops.shape(call.x)
        keys = ops.arange(ops.shape(real)[1], dtype="int32")
        # An empty row attends to its first step, since attending to none may give NaN.
        allowed = masks.place(ops.logical_or(real, ops.equal(keys, 0)), [0, 3], 4)
        if site.op.is_causal:  # not every backend takes both this flag and a mask
            allowed = ops.logical_and(allowed, keys <= ops.arange(queries, dtype="int32")[:, None])
        allowed = ops.broadcast_to(allowed, (batch, heads, queries, ops.shape(real)[1]))
        return call(op=internals.variant(site.op, is_causal=False), mask=allowed)

    return Step([alignment.layout(["b", "q", "heads", "features"])], run, alignment.takes)
