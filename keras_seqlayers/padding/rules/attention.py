"""Attention, which gets a mask for its queries and one for its keys."""

from typing import Any

from keras import tree

from keras_seqlayers.padding import internals
from keras_seqlayers.padding.meeting import meet, packed, require_axes
from keras_seqlayers.padding.steps import Call, Needs, Site, Spec, Step, rule
from keras_seqlayers.padding.timelines import Layout, Timeline


@rule(layers="MultiHeadAttention GroupedQueryAttention Attention AdditiveAttention")
def attention(site: Site) -> Step:
    is_single_head = tree.is_nested(site.args[0])
    given = (
        site.args[0] if is_single_head else (site.x, site.kwargs["value"], site.kwargs.get("key"))
    )
    query, *memory = filter(None, given)
    layouts = [spec.layout for spec in (query, *memory)]
    is_charged = any(part.activity_regularizer for part in internals.sublayers(site.op))
    if not any(layout.timelines for layout in layouts) and not is_charged:
        return Step([query.layout.rows_only(rank) for rank in site.ranks], needs=Needs.NOTHING)
    if is_charged or any(layout.rank != 3 for layout in layouts):
        return site.planner.opaque(site)
    for spec in query, *memory:
        require_axes(site, spec, 0, [1])

    allowed = site.kwargs.get("attention_mask")
    operands: list[tuple[Spec, Any]] = [(query, "bqf"), *((spec, "bkg") for spec in memory)]
    if query in memory:  # self-attention
        operands = [(spec, "bqf") for spec, _ in operands]
    key_label = "q" if query in memory else "k"
    if isinstance(allowed, Spec):
        labels = ["b", "h", "q", key_label] if allowed.rank == 4 else ["b", "q", key_label]
        operands.append((allowed, labels[-allowed.rank :]))
    meeting = meet(
        site,
        [
            (spec, [*labels[:-1], id(spec)] if spec is not allowed else labels)
            for spec, labels in operands
        ],
    )
    axes, takes = dict(meeting.axes), dict(meeting.takes)

    # These count positions. Causal self-attention needs only their order.
    is_causal = site.kwargs.get("use_causal_mask") and axes["q"] is not axes[key_label]
    counts = is_causal or internals.attention_window(site.op)
    if counts:
        if isinstance(allowed, Spec) and not allowed.layout.timelines:
            return site.planner.opaque(site)
        takes = {spec: packed(site, layout, range(layout.rank)) for spec, layout in takes.items()}
        axes = {label: a.packed if isinstance(a, Timeline) else a for label, a in axes.items()}
    rows, columns, batch = axes["q"], axes[key_label], axes["b"]

    def run(call: Call) -> Any:
        first, second = (
            call.run.mask(t) if isinstance(t, Timeline) else None for t in (rows, columns)
        )
        if is_single_head:
            return call.with_masks(mask=[first, second])
        return call.with_masks(query_mask=first, value_mask=second)

    scores = (batch, *[None] * (not is_single_head), rows, columns)
    gives = [Layout((batch, rows, *[None] * (site.ranks[0] - 2))), Layout(scores)]
    needs = Needs.WRAPPER if counts or meeting.needs is Needs.WRAPPER else Needs.KERAS_MASK
    return Step(gives[: len(site.ranks)], run, takes, needs=needs)
