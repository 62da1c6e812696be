"""A layer that reduces a sequence to its last real step."""

from dataclasses import replace
from typing import Any

import keras
from keras import ops, tree
from keras.layers import Layer

from keras_seqlayers.layers.wrapper import Wrapper, resolve_format, symbolic_like
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.boundary import blank_value
from keras_seqlayers.padding.masks.formats import AXES
from keras_seqlayers.padding.plan.alignment import require_axes
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import (
    Call,
    Fill,
    Needs,
    Site,
    Step,
    substitute,
    tensors_in,
)
from keras_seqlayers.padding.plan.stock import first_format, stages
from keras_seqlayers.padding.plan.timelines import Layout, Timeline
from keras_seqlayers.padding.rules.reductions import define_remaining, remaining
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Tensor


@register
class LastTimeStep(Wrapper):
    """Returns each row's last unmasked step, of its input or of the output of `layer`.

    Without a mask that is the last step. A row with no real step gives zeros. The time mask ends
    here; the further axes of a nested mask go on.

    Args:
        layer: A layer or model that returns a sequence, or None to take the input. Each of
            several sequences is reduced, and states pass through.
        data_format: `"channels_last"`, `"channels_first"` or `"time_major"`. By default the
            wrapped layer's, else `"channels_last"`.

    Call arguments:
        inputs: A sequence of any rank, or a list or dict of inputs for `layer`.
        mask: (batch, time), or (time, batch) for `"time_major"`. It may have further axes.
        training: Passed to `layer`, as are `initial_state` and any other keyword arguments.

    Returns:
        The sequence without its time axis, so (batch, features) for (batch, time, features).

    Example:
        >>> x = np.array([[[1.0], [2.0], [3.0]]])
        >>> float(LastTimeStep()(x, mask=np.array([[True, True, False]]))[0, 0])
        2.0
    """

    return_sequences = False

    def __init__(
        self, layer: Layer | None = None, *, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(layer, resolve_format(layer, data_format), **kwargs)
        self.return_state = getattr(layer, "return_state", False)
        if len(getattr(layer, "outputs", None) or [0]) == 1 and _ends_time(layer):
            raise self._no_sequence_error("one that removes the time axis")

    def padding_rule(self, site: Site) -> Step:
        inner = (
            None if self.layer is None else site.planner.plan(self.layer, site.args, site.kwargs)
        )
        if inner is None:
            self.check_no_arguments(site.kwargs)
            for spec in site.specs:
                require_axes(site, spec, AXES[self.data_format][0], AXES[self.data_format][1:])
        layouts = inner.gives if inner else [spec.layout for spec in tree.flatten(site.args[0])]
        axes = self._time_axes(site.args[0], site.kwargs)
        lefts = [
            x if a is None else remaining(site, x, [a]) for x, a in zip(layouts, axes, strict=True)
        ]

        def run(call: Call) -> Any:
            if timeline := site.x.layout.timelines.get(AXES[self.data_format][1]):
                call.run.note_mask(call.run.mask(timeline))
            outputs = (
                inner(call.run, call.values, call.training)
                if inner
                else substitute(site.args[0], call.values)
            )
            each = zip(tree.flatten(outputs), layouts, lefts, axes, strict=True)
            return tree.pack_sequence_as(outputs, [_last_step(call.run, *item) for item in each])

        gives = [
            x
            if a is None
            else replace(x.select([i for i in range(x.rank) if i != a]), is_softmax=x.is_softmax)
            for x, a in zip(lefts, axes, strict=True)
        ]
        return Step(gives, run, fill=Fill.ANYTHING, needs=Needs.KERAS_MASK)

    def _time_axes(self, inputs: Any, kwargs: dict[str, Any]) -> list[int | None]:
        """For each flat output of `layer`, the axis that is time, whether or not it has a mask."""
        time_axis = AXES[self.data_format][1]
        flat = tree.flatten(inputs)
        if self.layer is None:
            return [time_axis if len(x.shape) > time_axis else None for x in flat]
        tensors = tensors_in((inputs, kwargs))
        is_sequence = [
            x is flat[0]
            or len(x.shape) > 2
            or (
                any(x is y for y in flat)
                and not keras.backend.is_float_dtype(x.dtype)
                and len(x.shape) == 2
            )
            for x in tensors
        ]
        ranks = [2 if each else None for each in is_sequence]
        plan = self._boundary.entry(
            self, self._plan_layer, (inputs, kwargs), ranks, is_hypothetical=True
        ).plan
        axes = [
            next((a for a, t in x.timelines.items() if not t.depth), None) if x.mask_span else None
            for x in plan.gives
        ]
        if any(axis is not None for axis in axes):
            return axes
        # The layer makes steps of its own, as a decoder does, or its code hides where they go.
        time_axis = AXES[first_format(stages(self.layer)[::-1]) or self.data_format][1]
        axes = [time_axis if layout.rank > 2 else None for layout in plan.gives]
        if not any(axis is not None for axis in axes):
            symbolic = symbolic_like((inputs, kwargs))
            shapes = [y.shape for y in tree.flatten(super().output_spec(*symbolic))]
            raise self._no_sequence_error(f"one with outputs of shapes {shapes}")
        return axes

    def _plan_layer(self, site: Site) -> Step:
        return site.planner.plan(self.layer, site.args, site.kwargs).step

    def _no_sequence_error(self, received: str) -> ValueError:
        return ValueError(
            "`layer` of LastTimeStep must return a sequence, as a recurrent layer does with "
            f"`return_sequences=True`. Received: layer={self.layer.name!r}, {received}"
        )

    def output_spec(self, inputs: Any, kwargs: dict[str, Any]) -> Any:
        outputs = super().output_spec(inputs, kwargs)
        flat = [
            y
            if axis is None
            else keras.KerasTensor((*y.shape[:axis], *y.shape[axis + 1 :]), y.dtype)
            for y, axis in zip(tree.flatten(outputs), self._time_axes(inputs, kwargs), strict=True)
        ]
        return tree.pack_sequence_as(outputs, flat)


def _ends_time(layer: Layer | None) -> bool:
    return not all(getattr(last, "return_sequences", True) for last in stages(layer)[-1:])


def _last_step(
    run: Run, sequence: Tensor, layout: Layout, left: Layout, axis: int | None
) -> Tensor:
    """A sum over at most one step, where a gather would fail on rows that have none."""
    if axis is None:
        return sequence
    if axis not in layout.timelines:
        return _sum(sequence[(slice(None),) * axis + (slice(-1, None),)], axis)
    real = run.mask(layout.timelines[axis])
    counts = ops.cast(real, "int32")
    is_last = ops.logical_and(real, ops.equal(ops.cumsum(counts, 1), ops.sum(counts, 1, True)))
    last = Timeline()
    run.masks[last] = is_last
    only_last = layout.at({axis: last})
    define_remaining(run, only_last, left.at({axis: last}), [axis])
    step = _sum(masks.fill(sequence, run.real(only_last)), axis)
    if not layout.is_softmax:
        return step
    started = ops.any(masks.place(real, layout.mask_axes(axis), layout.rank), axis)
    return masks.fill(step, started, blank_value(layout, step.dtype))


def _sum(sequence: Tensor, axis: int) -> Tensor:
    return ops.cast(ops.sum(sequence, axis), sequence.dtype)
