"""The way into a model's plan and out of it, which also notes what is real in each output."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.models.step import SameLength, current_step
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.boundary import Boundary, CachedPlan
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.masks.real_steps import RealSteps
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.timelines import GIVEN, Layout, Timeline
from keras_seqlayers.types import Tensor


def mask_on(tensor: Tensor, given: Tensor | None) -> Tensor | RealSteps | None:
    """The mask with which an input enters a model: the one that was passed, else its own."""
    real, own = real_steps.noted(tensor), masks.any_mask_of(tensor)
    if real and real.mask is not None and not real.batch_axis and (given is None or given is own):
        return real
    return own if given is None else given


class ModelBoundary(Boundary):
    def finish(
        self, run: Run, entry: CachedPlan, given: Sequence[Any], outputs: Any, results: list[Tensor]
    ) -> None:
        inputs = {
            timeline: mask.masks[axis] if isinstance(mask, RealSteps) else mask
            for mask, narrowing in zip(given, entry.narrowings, strict=True)
            if narrowing is not None
            for axis, timeline in narrowing.after.timelines.items()
            if isinstance(mask, RealSteps) or axis == narrowing.axes[-1]
        }
        rows = run.rows()
        for y, result, layout in zip(tree.flatten(outputs), results, entry.plan.gives, strict=True):
            if result is not None and len(result.shape) and (rows is not None or layout.timelines):
                real_steps.note(result, _real_in(run, y, layout, rows, inputs))
        if (step := current_step()) and internals.is_dry_run():
            for alignment in entry.plan.site.planner.alignments:
                places = filter(None, (step.place_of(_followed(t, inputs)) for t in alignment))
                step.demands += [SameLength(*one, other) for other, one in pairwise(places)]


def _real_in(
    run: Run, output: Tensor, layout: Layout, rows: Tensor | None, inputs: dict[Timeline, Tensor]
) -> RealSteps:
    timelines = layout.home.timelines
    follows = {a: m for a, t in timelines.items() if (m := _followed(t, inputs)) is not None}
    extents = {a: m if timelines[a].grid is GIVEN else ops.flip(m, -1) for a, m in follows.items()}
    logits = internals.logits_of(output)
    return RealSteps(
        {axis: run.mask(timeline) for axis, timeline in timelines.items()},
        rows,
        layout.batch_axis or 0,
        follows,
        extents,
        None if logits is None else run.move(logits, layout, layout.home),
        layout.is_softmax,
    )


def _followed(timeline: Timeline, inputs: dict[Timeline, Tensor]) -> Tensor | None:
    """The mask of the input whose places a timeline has, in their order or reversed."""
    if timeline.grid not in (GIVEN, GIVEN.mirror):
        return None
    found = (m for t, m in inputs.items() if t in timeline.sources and t.depth == timeline.depth)
    return next(found, None)
