"""The ways to call a custom layer, of which a trial picks one."""

from dataclasses import dataclass, field
from typing import Any

import keras
from keras import backend, ops, tree

from keras_seqlayers import internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.custom.guards import intercepted
from keras_seqlayers.padding.custom.inner_calls import Schedule, Scope, Watch
from keras_seqlayers.padding.custom.samples import Samples, Signature
from keras_seqlayers.padding.masks.real_steps import chain_behind, masks_from, note_chain
from keras_seqlayers.padding.plan.given_masks import Narrowing
from keras_seqlayers.padding.plan.steps import Call, Site, Spec, substitute
from keras_seqlayers.padding.plan.stock import has_own_compute_mask, inner_padding_value
from keras_seqlayers.padding.plan.timelines import BATCH, Axis, Grid, Layout, StepRows, Timeline
from keras_seqlayers.types import Tensor


def mask_parameters(site: Site) -> dict[str, Any]:
    """The arguments through which a layer takes masks, each with the tensors that they are for."""
    op = site.op
    if not isinstance(op, keras.Layer) or not site.args:
        return {}
    if isinstance(op, keras.layers.Lambda) and not internals.lambda_takes_mask(op):
        return {}
    names = op.call_signature_parameters
    named = {"": site.args[0], f"{names[0]}_": site.args[0]} | {
        f"{k}_": v for k, v in site.kwargs.items()
    }
    wanted = {f"{prefix}mask": value for prefix, value in named.items()}
    return {
        key: value for key, value in wanted.items() if key in names and site.kwargs.get(key) is None
    }


@dataclass
class Protection:
    """One way to make a custom call.

    Attributes:
        layouts: Of the arguments, with their steps in their places.
        found: For an argument that has no mask: the padding that the layer itself will find.
        results: The signature of each axis of each flat result.
        packs: Whether the layer gets the real steps first.
        guards: Whether the layers that it calls are protected by their rules.
        attaches: Whether its arguments carry Keras masks.
        filler: What it gets at padded steps, or None for whatever is there.
    """

    site: Site
    samples: Samples
    schedule: Schedule
    layouts: dict[Spec, Layout]
    found: dict[Spec, Narrowing]
    results: list[list[Signature]]
    packs: bool = False
    guards: bool = False
    attaches: bool = False
    filler: float | None = 0
    gives: list[Layout] = field(init=False)

    def __post_init__(self) -> None:
        op = self.site.op
        self.reads_masks = has_own_compute_mask(op) or inner_padding_value(op) is not None
        self.batch = next(layout.batch for layout in self.layouts.values() if layout.is_padded)
        # What the layer takes for the steps' places. Those of the rows that it is shown, it sees.
        self.seen = {
            timeline: Timeline(
                timeline.depth,
                parts=(self._shown(timeline),),
                recipe=lambda mask: mask,
                is_unsearched=timeline.is_unsearched,
            )
            for layout in self.layouts.values()
            for timeline in layout.timelines.values()
        }
        self.gives = list(map(self._layout_of_result, self.results))

    def _shown(self, timeline: Timeline) -> Timeline:
        return timeline.packed if self.packs else timeline

    def _role(self, signature: Signature, axis: int) -> Axis:
        """Which axis of the inputs this is."""
        samples, first = self.samples, next(x for x in self.layouts.values() if x.is_padded)
        role = samples.role_of(signature)
        # Where a size cannot vary, only its position is left to go by.
        known = first.axes[axis] if axis < first.rank else None
        if (
            role is None
            and known
            and signature == samples.signatures[known if isinstance(known, Timeline) else BATCH]
        ):
            role = known
        return role if role is None or isinstance(role, Timeline) else self.batch

    def _layout_of_result(self, signatures: list[Signature]) -> Layout:
        axes = [self._role(signature, axis) for axis, signature in enumerate(signatures)]
        if not any(axis is self.batch for axis in axes):
            return Layout.plain(len(axes))
        varying = [
            i
            for i, (a, b) in enumerate(signatures)
            if axes[i] is not self.batch and (axes[i] or a < b)
        ]
        for axis in varying:
            role = axes[axis]
            if not isinstance(role, Timeline):
                axes[axis] = Timeline(grid=Grid())
            elif self.reads_masks and len(varying) == 1:
                axes[axis] = role.narrowed()
            else:
                axes[axis] = self._shown(role)
        return Layout(tuple(axes))

    def __call__(self, call: Call, is_trial: bool = False) -> Any:
        run, site = call.run, call.site
        for spec, narrowing in self.found.items():
            if not is_trial or not has_own_compute_mask(site.op):
                narrowing.apply(run, self._mask_found(call, spec, narrowing))
        shown = {
            spec: layout.at({a: self.seen[t] for a, t in layout.timelines.items()})
            for spec, layout in self.layouts.items()
        }
        values = {spec: self._argument(call, spec, layout) for spec, layout in shown.items()}
        given = {
            key: substitute(
                specs, {spec: self._mask_for(call, spec, layout) for spec, layout in shown.items()}
            )
            for key, specs in mask_parameters(site).items()
        }
        given = {
            key: mask
            for key, mask in given.items()
            if any(m is not None for m in tree.flatten(mask))
        }

        def role_of(signature: Signature, axis: int) -> Axis:
            role = self._role(signature, axis)
            return self.seen[role] if isinstance(role, Timeline) else role

        scope = Scope(self.schedule, run, call.training, role_of, is_trial)
        scope.known = {id(values[s]): (values[s], x) for s, x in shown.items() if x.is_padded}
        op = self.variant(
            site.op, scope if self.guards else Watch() if is_trial else None, is_trial
        )
        with masks_from(scope.mask_of):
            outputs = Call(run, site, values, call.training)(op=op, **given)
        finished = [
            note_chain(self._finish(scope, y, layout, sizes), chain_behind(y))
            for y, layout, sizes in zip(
                tree.flatten(outputs), self.gives, self.results, strict=True
            )
        ]
        return tree.pack_sequence_as(outputs, finished)

    @staticmethod
    def variant(op: Any, intercept: Any, is_trial: bool) -> Any:
        if not isinstance(op, keras.Layer):
            return op
        op = internals.variant(op, activity_regularizer=None) if is_trial else op
        attributes = {} if has_own_compute_mask(op) else internals.NO_MASKS
        if intercept is None or not internals.sublayers(op):
            call = getattr(op, "unprotected_call", op.call)  # bound, as it may set attributes
            return internals.variant(op, call=call, **attributes)
        return intercepted(op, intercept, **attributes)

    def _mask_found(self, call: Call, spec: Spec, narrowing: Narrowing) -> Tensor:
        x = call.values[spec]
        mask = (
            call.site.op.compute_mask(x, None)
            if has_own_compute_mask(call.site.op) and spec is call.site.args[0]
            else None
        )
        return (
            ops.ones([ops.shape(x)[axis] for axis in narrowing.axes], "bool")
            if mask is None
            else mask
        )

    def _argument(self, call: Call, spec: Spec, seen: Layout) -> Tensor:
        run, tensor, home = call.run, call.values[spec], self.layouts[spec]
        if not home.is_padded:
            return tensor
        shown = home.at({axis: self._shown(timeline) for axis, timeline in home.timelines.items()})
        tensor = run.move(tensor, home if spec in self.found else spec.layout, shown)
        if self.filler is not None and spec not in self.found:
            tensor = run.fill(
                tensor, shown, self.filler if backend.is_float_dtype(spec.dtype) else 0
            )
        if self.attaches or has_own_compute_mask(call.site.op):
            tensor = masks.with_mask(tensor, None if spec in self.found else run.keras_mask(seen))
            run.borrowed[id(tensor)] = tensor
            return tensor
        return ops.copy(tensor) if id(tensor) in run.borrowed else tensor

    def _mask_for(self, call: Call, spec: Spec, layout: Layout) -> Tensor | None:
        if layout.timelines:
            return None if spec in self.found else call.run.keras_mask(layout)
        # With more axes, or with ids, a layer would read the rows' mask as one over its own steps.
        is_vector = spec.rank == 2 and backend.is_float_dtype(spec.dtype)
        return (
            call.run.mask(layout.batch)
            if is_vector and isinstance(layout.batch, StepRows)
            else None
        )

    def _finish(
        self, scope: Scope, output: Tensor, layout: Layout, signatures: list[Signature]
    ) -> Tensor:
        if output is None:
            return None
        run, own = scope.run, masks.mask_of(output)
        inside = scope.layout(output, signatures)
        output = output if own is None else ops.copy(output)
        for axis, timeline in layout.timelines.items():
            if timeline in self.seen or timeline.unpacked:
                continue
            if own is not None and len(own.shape) == 2 and has_own_compute_mask(self.site.op):
                mask = ops.cast(
                    own if layout.mask_axes(axis)[0] < axis else ops.transpose(own), "bool"
                )
            elif axis in inside.timelines:
                mask = run.mask(inside.timelines[axis])
            else:
                raise self.site.refusal(
                    "it changes the number of steps, and has no mask that says which of the new "
                    "steps are padding",
                    "It must keep the length, or give its output a mask with `compute_mask`.",
                )
            if timeline.parts and self.packs:
                (old,) = timeline.parts
                output = run.move(output, layout.at({axis: old.packed}), layout.at({axis: old}))
                mask = run.move(mask, Layout((BATCH, old.packed)), Layout((BATCH, old)))
                mask = ops.logical_and(mask, run.mask(old))
            elif timeline.parts and self.found:  # a trial cannot draw what the layer looks for
                mask = ops.logical_and(mask, run.mask(timeline.parts[0]))
            run.masks[timeline] = mask
        if layout.timelines:
            run.suspect[id(output)] = output
        return output
