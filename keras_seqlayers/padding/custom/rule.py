"""The rule for a `Lambda`, a custom layer, a subclassed model, or an op that has no rule."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.custom import samples as sampling
from keras_seqlayers.padding.custom import trial
from keras_seqlayers.padding.custom.inner_calls import Schedule, Watch, paired
from keras_seqlayers.padding.custom.protection import Protection, mask_parameters
from keras_seqlayers.padding.custom.samples import Samples
from keras_seqlayers.padding.custom.sandbox import Outcome, Sandbox, in_isolation
from keras_seqlayers.padding.custom.sources import searched_arguments
from keras_seqlayers.padding.errors import PaddingError
from keras_seqlayers.padding.masks.real_steps import masks_from
from keras_seqlayers.padding.plan.given_masks import Narrowing
from keras_seqlayers.padding.plan.plans import settled
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import (
    END_THE_MASK,
    Call,
    Fill,
    Needs,
    Site,
    Spec,
    Step,
    substitute,
)
from keras_seqlayers.padding.plan.stock import (
    has_own_compute_mask,
    inner_padding_value,
    own_mask_rank,
)
from keras_seqlayers.padding.plan.timelines import BATCH, Layout, StepRows, Timeline
from keras_seqlayers.types import Tensor

_REMEDY = (
    "Build it from Keras's layers and ops, or leave out the masked steps in its `call`, which can "
    f"take a `mask` argument or call `mask_of`. {END_THE_MASK}"
)
_STATE_THE_VALUE = (
    "It masks its own input, so the padding cannot be removed before it runs. Pass "
    "`mask_value={value}` to `from_keras`, or to a `MaskZero` around it. If its own ops combine "
    "steps, make them leave out the steps that `mask_of` marks as padding."
)


def plan_custom(site: Site) -> Step:
    found = _padding_to_find(site)
    site.planner.masking += [site.op] if found else []
    layouts = {s: found[s].after if s in found else Layout(s.layout.home.axes) for s in site.specs}
    if not any(layout.is_padded for layout in layouts.values()):
        return Step([Layout.plain(rank) for rank in site.ranks], needs=Needs.NOTHING)
    with masks.keeping_masks():
        return in_isolation(_Trial(site, layouts, found).step)


def _padding_to_find(site: Site) -> dict[Spec, Narrowing]:
    """The arguments without a mask in which the layer, or one that it holds, looks for padding."""
    if any(spec.layout.timelines for spec in site.specs) or not site.args:
        return {}
    if (rank := own_mask_rank(site)) and 1 < rank <= site.x.rank:
        return {site.x: Narrowing(site.x.layout, range(rank))}
    if (value := inner_padding_value(site.op)) is None:
        return {}
    found = {spec: Narrowing(spec.layout, [0, 1]) for spec in searched_arguments(site, value)}
    for narrowing in found.values():
        narrowing.after.timelines[1].is_unsearched = True
    return found


class _Trial:
    """Compares a call on unpadded rows with ever more protected calls on the same rows, padded."""

    def __init__(
        self, site: Site, layouts: dict[Spec, Layout], found: dict[Spec, Narrowing]
    ) -> None:
        self.site, self.layouts, self.found = site, layouts, found
        self.sandbox, self.schedule = Sandbox(site.op), Schedule(site)
        self.inner = internals.sublayers(site.op)
        self.padding_value = inner_padding_value(site.op)
        self.takes_masks, self.reads_masks = bool(mask_parameters(site)), False
        has_modes = self.inner or "training" in getattr(site.op, "call_signature_parameters", ())
        self.modes = [False, True] if has_modes else [False]
        dtypes = [getattr(op, "compute_dtype", "") for op in (site.op, *self.inner)]
        self.tolerance = trial.tolerance_for([*dtypes, *(spec.dtype for spec in site.specs)])
        self.expected: dict[bool, Outcome | None] = {}  # None where the layer draws random numbers

    def step(self) -> Step:
        base = self._first_that_runs()
        if base.samples.is_fixed:  # it has no unpadded form, so it sees zeros
            is_stepwise = self._ignores_junk(replace(base, filler=None), False)
            needs = Needs.NOTHING if is_stepwise and not self.inner else Needs.WRAPPER
            return self._step(replace(base, guards=bool(self.inner)), needs)
        needs, stepwise = Needs.WRAPPER, replace(base, filler=None)
        self.site.planner.alignments += base.samples.lined_up()
        if self.reads_masks:
            pass  # through `mask_of`, which only a protected call answers
        elif self._holds_in_every_mode(stepwise):
            needs = Needs.KERAS_MASK if self.takes_masks else Needs.NOTHING
            has_statistics = any(isinstance(x, keras.layers.BatchNormalization) for x in self.inner)
            if not has_statistics and self.padding_value is None:
                return self._step(replace(base, filler=0 if self.takes_masks else 1), needs)
            needs = Needs.KERAS_MASK if has_statistics else needs
        elif self.inner and self._holds_in_every_mode(replace(stepwise, attaches=True)):
            needs = Needs.KERAS_MASK
        predicts = None
        for protection in self._protections(base):
            if self._holds(protection, False):
                if self._holds_in_every_mode(protection, self.modes[1:]):
                    return self._step(protection, needs)
                predicts = predicts or protection
        if predicts is None:
            remedy = _REMEDY
            if self.found and self.padding_value is not None:
                remedy = _STATE_THE_VALUE.format(value=self.padding_value)
            raise self.site.refusal(
                "on random inputs, padding changed its result or its loss", remedy
            )
        return self._step(
            predicts,
            Needs.WRAPPER,
            self.site.refusal(
                "on random inputs, padding changed what it computes in training", _REMEDY
            ),
        )

    def _protections(self, base: Protection) -> Iterator[Protection]:
        yield replace(base, guards=bool(self.inner))
        is_nested = any(layout.is_nested for layout in self.layouts.values())
        has_time = any(layout.timelines for layout in self.layouts.values())
        follows = any(
            isinstance(role, Timeline) and not self.layouts[spec].is_padded
            for spec, roles in base.samples.roles.items()
            for role in roles
        )
        is_known = not self.found or has_own_compute_mask(self.site.op)
        if has_time and is_known and not (is_nested or follows):
            yield replace(base, guards=bool(self.inner), packs=True)

    def _step(
        self, protection: Protection, needs: Needs, in_training: PaddingError | None = None
    ) -> Step:
        tolerate, expected = self.site.planner.tolerate, self.expected.get(False)

        def run(call: Call) -> Any:
            if in_training and call.training and not internals.is_dry_run():
                if not tolerate:
                    raise PaddingError(str(in_training))
                tolerate(str(in_training))
            return protection(call)

        outputs = expected.outputs if expected else [None] * len(protection.gives)
        gives = [
            replace(x, is_softmax=_is_softmax(y))
            for x, y in zip(protection.gives, outputs, strict=True)
        ]
        return Step(gives, run, fill=Fill.ANYTHING, needs=needs)

    def _first_that_runs(self) -> Protection:
        errors = []
        for samples in sampling.candidates(self.layouts):
            samples.ids = {
                spec for spec in self.found if spec.rank == 2 and self.padding_value == 0
            }
            try:
                results = self._watch(samples)
            except Exception as error:  # each backend, and each layer, has its own kinds
                errors.append(error)
            else:
                return Protection(
                    self.site, samples, self.schedule, self.layouts, self.found, results
                )
        cause = " ".join(
            str(errors[0]).replace("\x1b[1m", "").partition("Arguments received")[0].split()
        )
        raise self.site.refusal(
            f"it cannot be tried on random inputs, where it fails with {type(errors[0]).__name__}: "
            f"{cause[:300]}"
        ) from errors[0]

    def _watch(self, samples: Samples) -> list[list[sampling.Signature]]:
        """Runs the layer without padding, at two sizes. Returns the signatures of its results."""

        def unpadded(run: int, training: bool, watch: Watch) -> Any:
            values = sampling.as_tensors(samples.unpadded(run, self.padding_value))
            real = {s: _all_real(values[s], x) for s, x in self.layouts.items()}
            given = {k: substitute(v, real) for k, v in mask_parameters(self.site).items()}
            given = {k: v for k, v in given.items() if any(m is not None for m in tree.flatten(v))}
            op = Protection.variant(self.site.op, watch, is_trial=True)
            with masks_from(watch.mask_of):
                return Call(Run(), self.site, values, training)(op=op, **given)

        self.sandbox.build(partial(unpadded, 0, False, Watch()))
        for training in self.modes[::-1]:
            watches = [Watch(is_masked=not self.found) for _ in range(3)]
            runs = (
                partial(unpadded, run, training, w)
                for run, w in zip((0, 0, 1), watches, strict=True)
            )
            first, again, other = self.sandbox.run(*runs)
            is_stateful = any(getattr(layer, "stateful", False) for layer in self.inner)
            self.expected[training] = (
                first if is_stateful or first.agrees_with(again, self.tolerance) else None
            )
            self.schedule.learn(training, watches[0], watches[2])
            self.reads_masks |= watches[0].reads_masks
        if any(y is not None and not y.size for y in first.outputs):
            raise ValueError("The result is empty.")
        return paired(
            *([getattr(y, "shape", ()) for y in outcome.outputs] for outcome in (first, other))
        )

    def _holds_in_every_mode(self, protection: Protection, modes: list[bool] | None = None) -> bool:
        return all(
            self._holds(protection, training)
            for training in (self.modes if modes is None else modes)
        )

    def _holds(self, protection: Protection, training: bool) -> bool:
        if (expected := self.expected[training]) is None:
            # Random numbers depend on the shape. With one shape, junk at least must not matter.
            return self._ignores_junk(replace(protection, filler=None), training) or (
                training and protection.guards
            )
        outcome = self._padded(protection, training)
        return outcome is not None and outcome.agrees_with(expected, self.tolerance)

    def _ignores_junk(self, protection: Protection, training: bool) -> bool:
        first, second = (self._padded(protection, training, seed) for seed in (0, 1))
        return (
            first is not None and second is not None and first.agrees_with(second, self.tolerance)
        )

    def _padded(self, protection: Protection, training: bool, seed: int = 0) -> Outcome | None:
        """The real part of the results on padded rows, or None if the layer fails on those."""
        samples, run = protection.samples, Run()
        junk = self.padding_value if self.found and not has_own_compute_mask(self.site.op) else None

        def padded() -> list[Tensor]:
            values = sampling.as_tensors(samples.padded(self.padding_value, junk, seed))
            _define_masks(run, samples, self.layouts)
            for spec in self.layouts.keys() - self.found.keys():
                values[spec] = run.move(values[spec], spec.layout.home, spec.layout)
            outputs = protection(Call(run, self.site, values, training), is_trial=True)
            flat = tree.flatten(settled(run, outputs, protection.gives))
            return [_real_part(run, *pair) for pair in zip(flat, protection.gives, strict=True)]

        try:
            return self.sandbox.run(padded)[0]
        except PaddingError:
            if protection.guards or not self.inner:
                raise
            return None
        except Exception:
            return None


def _all_real(tensor: Tensor, layout: Layout) -> Tensor | None:
    span = layout.mask_span
    return None if span is None else ops.ones([tensor.shape[axis] for axis in span], "bool")


def _define_masks(run: Run, samples: Samples, layouts: dict[Spec, Layout]) -> None:
    run.note_sequences(lambda: samples.signatures[BATCH][0])
    for layout in layouts.values():
        if isinstance(layout.batch, StepRows):
            run.masks[layout.batch] = ops.convert_to_tensor(samples.rows)
        for axis, timeline in layout.timelines.items():
            outer = [len(samples.mask(layout.timelines[a])) for a in layout.mask_axes(axis)[1:-1]]
            real = samples.mask(timeline)
            run.masks[timeline] = ops.convert_to_tensor(
                np.tile(real, [len(samples.rows), *outer, 1])
            )


def _real_part(run: Run, output: Tensor, layout: Layout) -> Tensor:
    """All rows of a trial have their padding in the same places."""
    for axis, role in enumerate(layout.home.axes):
        if isinstance(role, Timeline | StepRows):
            real = ops.convert_to_numpy(run.mask(role))
            real = real.reshape(-1, real.shape[-1]).any(axis=0)
            output = ops.take(output, np.flatnonzero(real).astype("int32"), axis)
    return output


def _is_softmax(output: np.ndarray | None) -> bool:
    if output is None or not output.ndim or output.shape[-1] < 2 or not (output > 0).all():
        return False
    return bool(np.allclose(output.sum(axis=-1), 1, atol=1e-2))
