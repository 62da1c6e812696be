"""Masks that arrive as tensors, and how they become timelines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.alignment import require_axes
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import Call, Fill, Site, Spec, Step, specs_in, substitute
from keras_seqlayers.padding.plan.stock import is_ours
from keras_seqlayers.padding.plan.timelines import Layout, StepRows, Timeline
from keras_seqlayers.types import Tensor


@dataclass
class Narrowing:
    """Masks more of a tensor, whose steps are in their places.

    Attributes:
        axes: The axes that the further mask spans: the batch, then time, then any nested ones.
    """

    before: Layout
    axes: Sequence[int]

    def __post_init__(self) -> None:
        batch_axis, *time_axes = self.axes
        old = self.before.timelines
        new: dict[int, Any] = {
            axis: old[axis].narrowed() if axis in old else Timeline(depth)
            for depth, axis in enumerate(time_axes)
        }
        new[batch_axis] = self.before.batch if time_axes else StepRows()
        self.after = self.before.at(new)

    def apply(self, run: Run, mask: Tensor) -> None:
        """`mask` has its axes in the order of `axes`."""
        mask = ops.cast(mask, "bool")
        for depth, axis in enumerate(self.axes[1:] or self.axes):
            old: Any = self.before.axes[axis]
            new: Any = self.after.axes[axis]
            reduced = masks.any_except(mask, range(min(depth + 2, len(self.axes))))
            is_masked = isinstance(old, Timeline | StepRows)
            run.masks[new] = masks.combine(reduced, run.mask(old) if is_masked else None)
            if len(self.axes) > 1 and not isinstance(self.after.batch, StepRows):
                run.note_mask(run.masks[new])
                run.sequences_seen += [] if depth else [new]


def narrowing(site: Site, spec: Spec, axes: Sequence[int]) -> Narrowing:
    if len(axes) > 1:
        require_axes(site, spec, axes[0], axes[1:2])
        site.planner.masking.append(site.op)
    return Narrowing(spec.layout.home, axes)


def axes_for_mask(op: Any, rank: int, mask_rank: int) -> list[int]:
    """The axes of an argument that a mask for it spans, in the mask's order."""
    return (op.mask_axes(rank) if hasattr(op, "mask_axes") else list(range(rank)))[:mask_rank]


def batch_first(op: Any, axes: list[int], mask: Tensor = None) -> tuple[list[int], Tensor]:
    """A time-major mask and its axes, with the batch first."""
    if getattr(op, "data_format", None) != "time_major" or len(axes) < 2:
        return axes, mask
    return [axes[1], axes[0], *axes[2:]], None if mask is None else ops.swapaxes(mask, 0, 1)


def plan_given_masks(site: Site) -> Step | None:
    """If a layer is called with `mask=` or the like: that mask joins the one that it would get."""
    pairs = {key: found for key in site.kwargs if (found := _masked_arguments(site, key))}
    if not pairs:
        return None
    narrowings, renamed, takes = {}, {}, {}
    for spec, mask in (pair for found in pairs.values() for pair in found):
        axes = axes_for_mask(site.op, spec.rank, mask.rank)
        narrowed = narrowings[spec, mask] = narrowing(site, spec, batch_first(site.op, axes)[0])
        renamed[spec], takes[spec] = spec.having(narrowed.after), narrowed.before
        lined_up = {
            i: narrowed.before.axes[a] for i, a in enumerate(axes) if a in spec.layout.timelines
        }
        takes[mask] = mask.layout.home.at(lined_up)
    kwargs = {key: value for key, value in site.kwargs.items() if key not in pairs}
    args, kwargs = substitute((site.args, kwargs), renamed)
    rest = site.planner.plan(site.op, args, kwargs, site.known_outputs)
    rest.charges = False

    def run(call: Call) -> Any:
        for (spec, mask), narrowed in narrowings.items():
            tensor = call.run.fill(call.values[mask], takes[mask])
            narrowed.apply(call.run, batch_first(site.op, list(range(mask.rank)), tensor)[1])
            call.run.suspect[id(call.values[spec])] = call.values[spec]
        values = {renamed.get(spec, spec): tensor for spec, tensor in call.values.items()}
        return rest(call.run, values, call.training)

    return Step(rest.gives, run, takes, Fill.ANYTHING, rest.step.needs)


def _masked_arguments(site: Site, key: str) -> list[tuple[Spec, Spec]]:
    """The sequences that a keyword argument masks, each with its mask."""
    if not isinstance(site.op, keras.Layer) or not site.args or not specs_in(site.kwargs[key]):
        return []
    named = {site.op.call_signature_parameters[0]: site.args[0], **site.kwargs}
    if key != "mask" and not (key.endswith("_mask") and key[:-5] in named):
        return []
    sequences = tree.flatten(site.args[0] if key == "mask" else named[key[:-5]])
    given = tree.flatten(site.kwargs[key])
    given = given * len(sequences) if len(given) == 1 else given
    pairs = [pair for pair in zip(sequences, given, strict=False) if all(pair)]
    return pairs if all(_is_over_steps(site, *pair) for pair in pairs) else []


def _is_over_steps(site: Site, spec: Spec, mask: Spec) -> bool:
    """As against a mask of attention's scores, or of a softmax's classes."""
    if is_ours(site.op):
        return mask.rank > 1
    if isinstance(site.op, keras.layers.Softmax):
        return (mask.rank, spec.rank, list(spec.layout.timelines)) == (2, 3, [1])
    fits = masks.sizes_agree(mask.shape, spec.shape[: mask.rank])
    return fits and (mask.rank == 2 or 2 < mask.rank < spec.rank)
