"""A site with its step, ready to be run any number of times."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from keras import backend, ops, tree

from keras_seqlayers import internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import Call, Fill, Site, Spec, Step
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.types import Tensor


@dataclass
class Plan:
    """`charges` says whether to add the layer's activity loss, if it has one."""

    site: Site
    step: Step
    charges: bool = True

    @property
    def gives(self) -> Sequence[Layout]:
        return self.step.gives

    @property
    def is_plain(self) -> bool:
        """Whether the call needs nothing from a wrapper."""
        return (
            self.step.run is Call.__call__
            and not any(spec.layout.is_padded for spec in self.site.specs)
            and self._regularizer is None
        )

    @property
    def _regularizer(self) -> Any:
        return getattr(self.site.op, "activity_regularizer", None)

    def __call__(self, run: Run, values: Mapping[Spec, Tensor], training: bool | None) -> Any:
        site, own = self.site, self.site.kwargs.get("training")
        if own is not None and (training is None or not site.planner.outer_training_wins):
            training = own
        prepared = {spec: self._prepared(run, spec, values) for spec in site.specs}
        if (regularizer := self._regularizer) is None:
            return self.step.run(Call(run, site, prepared, training))
        uncharged = internals.variant(site.op, activity_regularizer=None)
        site = Site(site.planner, uncharged, site.args, site.kwargs, site.known_outputs)
        outputs = self.step.run(Call(run, site, prepared, training))
        for output, layout in zip(tree.flatten(outputs), self.gives, strict=True):
            if self.charges and output is not None:
                real = run.counted(output, layout)
                output = output if real is None else masks.fill(output, real)
                self.site.op.add_loss(activity_loss(regularizer, output, run.sequences()))
        return outputs

    def _prepared(self, run: Run, spec: Spec, values: Mapping[Spec, Tensor]) -> Tensor:
        tensor = values[spec] if spec.constant is None else spec.constant
        if not spec.layout.is_padded:
            return tensor
        layout, fill = self.step.takes.get(spec, spec.layout), self.step.fill
        tensor = run.move(tensor, spec.layout, layout)
        if fill is Fill.ANYTHING:
            return tensor
        if fill is Fill.ONES and backend.is_float_dtype(spec.dtype):
            tensor = run.fill(tensor, layout, 1)
        elif fill is Fill.ZEROS or id(tensor) in run.suspect:
            tensor = run.fill(tensor, layout)
        return ops.copy(tensor) if id(tensor) in run.borrowed else tensor


def activity_loss(regularizer: Any, output: Tensor, sequences: Any) -> Tensor:
    """Keras's loss, but for each sequence that has a real step, where their number is known."""
    # A sum in half precision overflows, and TensorFlow cannot add it to the main loss.
    loss = regularizer(ops.cast(output, backend.result_type(output.dtype, "float32")))
    if not len(output.shape):
        return loss
    count = ops.shape(output)[0] if sequences is None else sequences
    return ops.divide_no_nan(loss, ops.cast(count, loss.dtype))


def settled(run: Run, outputs: Any, layouts: Sequence[Layout]) -> Any:
    """`outputs`, with their steps back in their places."""
    pairs = zip(tree.flatten(outputs), layouts, strict=True)
    return tree.pack_sequence_as(outputs, [run.move(y, layout, layout.home) for y, layout in pairs])
