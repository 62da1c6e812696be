"""Lining up the steps of tensors that a call combines."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from keras_seqlayers.padding.plan.steps import Needs, Site, Spec
from keras_seqlayers.padding.plan.timelines import (
    GIVEN,
    Axis,
    Layout,
    RowAxis,
    StepRows,
    Timeline,
    intersection,
    longest,
)


class Alignment(NamedTuple):
    axes: dict[Hashable, Axis]  # by label
    takes: dict[Spec, Layout]
    needs: Needs

    def layout(self, labels: Sequence[Hashable]) -> Layout:
        return Layout(tuple(self.axes.get(label) for label in labels))

    def packed(self, site: Site) -> "Alignment":
        """The same, with the real steps of every timeline at the front."""
        axes = {
            label: axis.packed if isinstance(axis, Timeline) else axis
            for label, axis in self.axes.items()
        }
        takes = {spec: packed(site, x, range(x.rank)) for spec, x in self.takes.items()}
        return Alignment(axes, takes, Needs.WRAPPER)


def align(site: Site, operands: Sequence[tuple[Spec, Sequence[Hashable]]]) -> Alignment:
    """Gives the axes that have the same label, as in an einsum, one timeline."""
    columns: dict[Hashable, list[tuple[Spec, int]]] = {}
    for spec, labels in operands:
        for axis, label in enumerate(labels):
            columns.setdefault(label, []).append((spec, axis))
    axes = {label: _common(site, column) for label, column in columns.items()}
    if sum(isinstance(axis, RowAxis) for axis in axes.values()) > 1:
        raise site.refusal("it combines the rows of a padded batch with one another")
    takes: dict[Spec, Layout] = {}
    needs = Needs.NOTHING
    for label, column in columns.items():
        for spec, axis in column:
            old, new = spec.layout.axes[axis], axes[label]
            if isinstance(old, Timeline) and isinstance(new, Timeline):
                takes[spec] = takes.get(spec, spec.layout).at({axis: new})
                needs = needs if old.grid is new.grid else Needs.WRAPPER
    return Alignment(axes, takes, needs)


def _common(site: Site, column: list[tuple[Spec, int]]) -> Axis:
    roles = [spec.layout.axes[axis] for spec, axis in column]
    timelines = [role for role in roles if isinstance(role, Timeline)]
    batches = [role for role in roles if isinstance(role, RowAxis)]
    if not timelines:
        return max(batches, key=lambda batch: isinstance(batch, StepRows), default=None)
    if batches or len({timeline.depth for timeline in timelines}) > 1:
        raise site.refusal(
            "it combines the time axis of one input with a different axis of another",
            "Transpose one of them, or check the `data_format` of the layers before.",
        )
    # What has no mask, such as a table of positions, lines up with the steps where they lie.
    unmasked = [
        spec for spec, axis in column if spec.layout.axes[axis] is None and spec.shape[axis] != 1
    ]
    for spec in unmasked:
        if spec.layout.mixed_by:
            raise site.refusal(
                "it joins a masked sequence with one that has no mask, in which "
                f"{spec.layout.mixed_by} has already mixed padding with real steps",
                "Give that sequence the mask too, as in `MaskZero(layer, None)(x, mask=mask)`.",
            )
    grids = list(dict.fromkeys(timeline.grid for timeline in timelines))
    if len(grids) > 1 and timelines[0].depth:
        raise site.refusal("it combines nested sequences whose steps do not line up")
    groups = [
        [timeline for timeline in timelines if timeline.grid is grid]
        for grid in ([GIVEN] if GIVEN in grids else grids)
    ]
    site.planner.alignments += groups
    common = intersection(groups[0]) if len(groups) == 1 else longest(map(intersection, groups))
    stays_packed = len(grids) > 1 or all(timeline.is_packed for timeline in timelines)
    return common.packed if stays_packed and not unmasked else common


def packed(site: Site, layout: Layout, axes: Sequence[int]) -> Layout:
    """`layout` with the real steps of these axes at the front."""
    timelines = {axis: layout.timelines[axis] for axis in axes if axis in layout.timelines}
    if timelines and layout.is_nested:
        raise site.refusal(
            "it combines the steps of a sequence of sequences",
            "Put it in `TimeDistributedFF`, which gives it one sequence at a time.",
        )
    return layout.at({axis: timeline.packed for axis, timeline in timelines.items()})


def require_axes(site: Site, spec: Spec, batch_axis: int, time_axes: Sequence[int]) -> None:
    """Refuses a sequence that keeps its rows or its steps where the layer does not expect them."""
    layout = spec.layout
    found = [axis for axis, timeline in layout.timelines.items() if not timeline.depth]
    if layout.is_padded and (layout.batch_axis != batch_axis or not set(found) <= set(time_axes)):
        raise site.refusal(
            f"it expects the batch on axis {batch_axis} and time on axis "
            f"{' or '.join(map(str, time_axes))}, but its input has the batch on axis "
            f"{layout.batch_axis} and time on axis {' and '.join(map(str, found)) or None}",
            "Give the layers the same `data_format`, or transpose the input.",
        )


def aligned(specs: Sequence[Spec], rank: int) -> Mapping[Spec, range]:
    """The labels of operands that broadcast against each other."""
    return {spec: range(rank - spec.rank, rank) for spec in specs}
