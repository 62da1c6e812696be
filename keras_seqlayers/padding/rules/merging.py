"""Applying a layer to every step, by merging time into the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers import export, internals
from keras_seqlayers.packing import merge_leading
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks.formats import AXES, mask_format, reformat
from keras_seqlayers.padding.plan.alignment import align, require_axes
from keras_seqlayers.padding.plan.plans import Plan, settled
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Spec, Step, rule, substitute
from keras_seqlayers.padding.plan.stock import entry_padding_value, stock_class
from keras_seqlayers.padding.plan.timelines import BATCH, Axis, Layout, StepRows, Timeline
from keras_seqlayers.types import Tensor

# These are finite, with finite gradients, on a row of zeros, which costs less than a stand-in.
_TAME = (keras.layers.Dense, keras.layers.Embedding, keras.layers.Dropout, keras.layers.Softmax)


@dataclass
class Merging:
    """The step of `TimeDistributedFF`, for a site whose arguments are those of the inner layer."""

    site: Site
    data_format: str
    mask_zero: bool = False

    def __post_init__(self) -> None:
        site, self.axes = self.site, AXES[self.data_format]
        self.inputs = list(dict.fromkeys(tree.flatten(site.args[0])))
        self.sequences = [s for s in site.specs if s in self.inputs or s.rank >= 2]
        for spec in self.sequences:
            require_axes(site, spec, self.axes[0], self.axes[1:])
        labels = dict(zip(self.axes, "bt", strict=True))
        alignment = align(
            site, [(s, [labels.get(a, (s, a)) for a in range(s.rank)]) for s in self.sequences]
        )
        self.batch, timeline = alignment.axes["b"] or BATCH, alignment.axes["t"]
        is_nested = any(spec.layout.is_nested for spec in self.sequences)
        is_alone = len(self.inputs) == 1
        self.entry_value = entry_padding_value(site.op.layer, is_nested) if is_alone else None
        self.narrows = self.mask_zero or self.entry_value is not None or is_nested
        self.rows = (
            StepRows() if timeline or self.narrows or isinstance(self.batch, StepRows) else BATCH
        )
        self.merged = {spec: self._merged(spec) for spec in self.sequences}
        self.inner: Plan = site.planner.plan(
            site.op.layer, *substitute((site.args, site.kwargs), self.merged)
        )
        self.narrows |= any(self._is_narrower(g) or g.timelines for g in self.inner.gives)
        self.takes = {s: alignment.takes.get(s, s.layout) for s in self.sequences}
        self.before = self.after = timeline if isinstance(timeline, Timeline) else None
        if self.narrows:
            site.planner.masking.append(site.op)
            self.takes = {spec: layout.home for spec, layout in self.takes.items()}
            self.before = self.before and self.before.home
            self.after = self.before.narrowed() if self.before else Timeline()
        self.gives = list(map(self._parted, self.inner.gives))

    def step(self) -> Step:
        return Step(self.gives, self._run, self.takes, Fill.ANYTHING, Needs.KERAS_MASK)

    def _is_narrower(self, layout: Layout) -> bool:
        return isinstance(layout.batch, StepRows) and layout.batch is not self.rows

    def _step_axes(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in self.axes]

    def _merged(self, spec: Spec) -> Spec:
        step = self._step_axes(spec.rank)
        nested = (spec.layout.timelines.get(axis) for axis in step)
        axes = (self.rows, *(t and Timeline(t.depth - 1) for t in nested))
        layout = Layout(axes, is_softmax=spec.layout.is_softmax)
        return Spec((None, *(spec.shape[axis] for axis in step)), spec.dtype, layout)

    def _parted(self, layout: Layout) -> Layout:
        if layout.timelines and layout.batch_axis != 0:
            raise self.site.refusal(
                "its layer moves the rows away from axis 0", "Transpose them back."
            )
        nested = (layout.timelines.get(axis) for axis in range(1, layout.rank))
        axes: list[Axis] = [t and Timeline(t.depth + 1) for t in nested]
        places = self.axes if axes else AXES[mask_format(self.data_format)]
        for place, axis in sorted(
            zip(places, (self.batch, self.after), strict=True), key=lambda pair: pair[0]
        ):
            axes.insert(place, axis)
        return Layout(tuple(axes), is_softmax=layout.is_softmax)

    def _merge(self, tensor: Tensor) -> Tensor:
        """One row for each step, in the order of a Keras mask."""
        return merge_leading(reformat(tensor, self.data_format, mask_format(self.data_format)))

    def _merge_mask(self, mask: Tensor) -> Tensor:
        return merge_leading(ops.swapaxes(mask, 0, 1) if self.data_format == "time_major" else mask)

    def _part_mask(self, mask: Tensor, grid: Sequence[Any]) -> Tensor:
        mask = ops.reshape(mask, (*grid, *ops.shape(mask)[1:]))
        return ops.swapaxes(mask, 0, 1) if self.data_format == "time_major" else mask

    def _real_steps(self, call: Call) -> Tensor | None:
        """(batch, time)."""
        run, first = call.run, call.values[self.inputs[0]]
        found = [run.mask(self.before)] if self.before else []
        for spec, layout in self.takes.items():
            if spec.layout.is_nested:
                found.append(masks.any_except(run.real(layout), self.axes))
        if self.mask_zero or self.entry_value is not None:
            tensors = [call.values[spec] for spec in self.inputs]
            if self.mask_zero:  # what lies under a nested mask does not count
                tensors = [run.fill(call.values[spec], self.takes[spec]) for spec in self.inputs]
            found.append(real_by_value(self.entry_value, tensors, self.axes, self.mask_zero))
        if not found and (self.narrows or isinstance(self.batch, StepRows)):
            found.append(ops.ones([ops.shape(first)[axis] for axis in self.axes], "bool"))
        return masks.combine(*found)

    def _run(self, call: Call) -> Any:
        run, shape = call.run, ops.shape(call.values[self.inputs[0]])
        grid, real = [shape[axis] for axis in sorted(self.axes)], self._real_steps(call)
        if real is None:
            run.note_sequences(lambda: shape[self.axes[0]])
        else:
            run.note_mask(real)
        if real is not None and (fast := self._accelerator(call)):
            return self._run_real_rows(call, fast.RealRows(self._merge_mask(real)), grid)
        values = call.values | self._merge_all(call, real)
        seen, run.sequences_seen = run.sequences_seen, []  # the layer's rows are not the model's
        outputs = settled(run, self.inner(run, values, call.training), self.inner.gives)
        run.sequences_seen = seen
        flat = tree.flatten(outputs)
        for layout in filter(self._is_narrower, self.inner.gives):
            real = masks.combine(real, self._part_mask(run.mask(layout.batch), grid))  # type: ignore[arg-type]
        if self.narrows and self.after:
            run.masks[self.after] = real
            run.sequences_seen += [] if isinstance(self.batch, StepRows) else [self.after]
        rows = grid[0] * grid[1]
        for index, (inner, outer) in enumerate(zip(self.inner.gives, self.gives, strict=True)):
            if flat[index] is not None:
                check_rows(self.site.op.layer, flat[index], rows if type(rows) is int else None)
                flat[index] = self._part(flat[index], grid)
            nested = [timeline for timeline in outer.timelines.values() if timeline.depth]
            for old, new in zip(inner.home.timelines.values(), nested, strict=True):
                run.masks[new] = self._part_mask(run.mask(old), grid)
        return tree.pack_sequence_as(outputs, flat)

    def _accelerator(self, call: Call) -> Any:
        is_simple = len(self.site.specs) == 1 and not (
            self.narrows or isinstance(self.batch, StepRows)
        )
        return masks.accelerator_for(call.x) if is_simple and self._is_tame() else None

    def _run_real_rows(self, call: Call, rows: Any, grid: Sequence[Any]) -> Tensor:
        """Where shapes may depend on data, the layer need not see the padding at all."""
        x = rows.take(self._merge(call.x))
        call.run.masks[self.rows] = ops.ones(ops.shape(x)[:1], "bool")  # type: ignore[index]
        y = self.inner(call.run, {self.merged[self.site.x]: x}, call.training)
        return call.run.note_zeroed(self._part(rows.put(y), grid), self.gives[0])

    def _part(self, rows: Tensor, grid: Sequence[Any]) -> Tensor:
        sequence = ops.reshape(rows, (*grid, *ops.shape(rows)[1:]))
        if len(sequence.shape) == 2:
            return sequence  # no features to put first
        return reformat(sequence, mask_format(self.data_format), self.data_format)

    def _merge_all(self, call: Call, real: Tensor | None) -> dict[Spec, Tensor]:
        run = call.run
        if not isinstance(self.rows, StepRows):
            return {new: self._merge(call.values[old]) for old, new in self.merged.items()}
        outer = run.mask(self.batch) if isinstance(self.batch, StepRows) else None
        rows = run.masks[self.rows] = self._merge_mask(masks.combine(real, outer))
        stand_in, values = None if self._is_tame() else StandIn(rows), {}
        for old, new in self.merged.items():
            tensor, layout = call.values[old], self.takes[old]
            is_finite = layout.timelines and id(tensor) not in run.suspect and not self.narrows
            tensor = self._merge(run.fill(tensor, layout) if layout.is_nested else tensor)
            if stand_in:
                tensor = stand_in(tensor)
            elif not (is_finite and keras.backend.is_float_dtype(new.dtype)):
                tensor = masks.fill(tensor, masks.place(rows, [0], new.rank))
            nested = [timeline for timeline in layout.timelines.values() if timeline.depth]
            for source, timeline in zip(nested, new.layout.timelines.values(), strict=True):
                mask = self._merge_mask(run.mask(source))
                run.masks[timeline] = stand_in(mask) if stand_in else mask
            values[new] = tensor
        return values

    def _is_tame(self) -> bool:
        layer = self.site.op.layer
        activation = getattr(layer, "activation", keras.activations.linear)
        return stock_class(layer) in _TAME and activation.__module__.startswith("keras.")


def real_by_value(
    value: float | None, inputs: list[Tensor], axes: Sequence[int], mask_zero: bool
) -> Tensor | None:
    """The steps that are not all zero, if that is asked for, and not all `value`."""
    found = [] if value is None else [masks.steps_other_than(value, inputs[0], axes)]
    if mask_zero:
        found.append(reduce(ops.logical_or, (masks.steps_other_than(0, x, axes) for x in inputs)))
    return masks.combine(*found)


class StandIn:
    """Puts a copy of a real row in place of each padded one.

    Zeros would not do. A layer such as a logarithm is infinite there, and the zero gradient of a
    masked step times infinity is NaN. At a real row it is as finite as it would be anyway.
    """

    def __init__(self, real: Tensor) -> None:
        self.real = real
        self.any_real = ops.any(real)
        # These indices are safe on an empty batch, where there is no row to take.
        first = ops.argmax(ops.pad(ops.cast(real, "int32"), [[0, 1]]), axis=0)
        self.index = ops.arange(ops.shape(real)[0], dtype="int32")[:1] + ops.cast(first, "int32")

    def __call__(self, rows: Tensor) -> Tensor:
        dtype = keras.backend.standardize_dtype(rows.dtype)
        row = ops.stop_gradient(ops.take(rows, self.index, axis=0))
        harmless = dtype == "bool" or keras.backend.is_float_dtype(dtype)
        row = export.where(self.any_real, row, (ops.ones if harmless else ops.zeros)((), dtype))
        return export.where(masks.place(self.real, [0], len(rows.shape)), rows, row)


def check_rows(layer: Any, output: Tensor, count: int | None) -> None:
    if not masks.sizes_agree(tuple(output.shape)[:1], (count,)):
        raise ValueError(
            "`layer` must return one row for each row of its input. Received: an output "
            f"of shape {tuple(output.shape)} from layer={layer.name!r}"
        )


@rule(layers="TimeDistributed")
def time_distributed(site: Site) -> Step:
    """Keras's layer, which loses its layer's activity loss and normalises each step apart."""
    merging = Merging(site, "channels_last")
    merging.inner.charges = False
    step = merging.step()
    layers = [site.op.layer, *internals.sublayers(site.op.layer)]
    has_statistics = any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers)
    is_stepwise = merging.inner.step.needs is Needs.NOTHING and not merging.narrows
    step.needs = Needs.NOTHING if is_stepwise else Needs.WRAPPER
    if not has_statistics or merging.narrows or merging.before is None:
        return step
    timeline, layout = merging.before.packed, site.x.layout

    def run(call: Call) -> Any:
        if not call.training:
            return step.run(call)
        x = call.run.move(call.x, merging.takes[site.x], layout.at({1: timeline}))
        results = [
            _one_step(merging, call, x[:, t], call.run.mask(timeline)[:, t])
            for t in range(x.shape[1])
        ]
        return call.run.move(
            ops.stack(results, axis=1), step.gives[0].at({1: timeline}), step.gives[0]
        )

    return replace(step, run=run)


def _one_step(merging: Merging, call: Call, x: Tensor, real: Tensor) -> Tensor:
    run: Run = call.run
    run.masks[merging.rows] = real  # type: ignore[index]
    return merging.inner(run, {merging.merged[merging.site.x]: StandIn(real)(x)}, call.training)
