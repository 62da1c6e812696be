"""What `Model.compile` puts in place of Keras's loss, loss tracker and metrics."""

from dataclasses import replace
from functools import partial
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers import export, faults, internals
from keras_seqlayers.losses import CTC
from keras_seqlayers.losses.row_loss import RowLoss
from keras_seqlayers.metrics.sequence_metric import SequenceMetric
from keras_seqlayers.models.step import current_step
from keras_seqlayers.models.targets import check_blank, lined_up, note_labels, real_in_output
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.masks.real_steps import RealSteps
from keras_seqlayers.scoring import figures, readings
from keras_seqlayers.scoring.batch import BY_STEP, Batch, Reading
from keras_seqlayers.scoring.figures import Total
from keras_seqlayers.types import Tensor, as_tensor

_ACCURACIES = (
    keras.metrics.BinaryAccuracy,
    keras.metrics.CategoricalAccuracy,
    keras.metrics.SparseCategoricalAccuracy,
)


class _Share(keras.Metric):
    """One loss's total and count over an epoch."""

    def __init__(self, weight: float) -> None:
        super().__init__(name="share")
        self.weight = weight
        self.sums = self.add_variable((2,), "zeros", name="sums")
        # A subclass or a callback may compute the loss more often than it is tracked.
        self.latest = self.add_variable((2,), "zeros", name="latest")

    def offer(self, result: Total) -> None:
        self.latest.assign(ops.stop_gradient(ops.cast(ops.stack(result), self.dtype)))

    def update_state(self) -> None:
        self.sums.assign_add(self.latest)

    def result(self) -> Tensor:
        return Total(*ops.unstack(ops.convert_to_tensor(self.sums))).value


class _Report(keras.Metric):
    """Shows a share under its output's name. Keras would weigh its updates by their rows."""

    def __init__(self, name: str, share: _Share) -> None:
        super().__init__(name=name)
        self.result = share.result

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        pass


class Fault(keras.Metric):
    """The first row whose labels are at fault. A compiled step cannot raise for it."""

    def __init__(self) -> None:
        super().__init__(name="fault")
        self.is_used = False
        self.found = self.add_variable((3,), "zeros", "float32", "only_first_replica", "found")

    def note(self, kinds: Tensor, places: Tensor | None = None) -> None:
        """Takes each row's fault, and its place in the data if that is known.

        It raises at once where it can, and so before any update.
        """
        fault = faults.first_fault(kinds, places)
        found = ops.cast(
            ops.pad(fault, [(0, 1)], constant_values=int(places is not None)), "float32"
        )
        self.is_used = True
        if faults.has_values(found) and not internals.is_dry_run():
            self.raise_for(found)
        elif internals.can_assign():
            earlier = ops.convert_to_tensor(self.found)
            self.found.assign(ops.where(earlier[1] > 0, earlier, found))

    @staticmethod
    def raise_for(found: Tensor) -> None:
        row, kind, is_in_data = map(int, ops.convert_to_numpy(found))
        if kind:
            where = "" if is_in_data else " of a batch"
            raise ValueError(f"Row {row}{where} {faults.LABEL_MESSAGES[kind - 1]}")


def _naming_rows(y_true: Tensor) -> Any:
    """While these targets are scored, a fault names its row by its place in the data."""
    step, sink = current_step(), faults.label_sink.get()
    if sink is None or not internals.can_assign():
        return faults.label_faults_to(None)
    shares = step and step.shares.get(id(y_true))
    return faults.label_faults_to(partial(sink, places=shares["index"]) if shares else sink)


class LossTracker(keras.Metric):
    """The loss of an epoch: each compiled loss over all its steps or rows, and the rest.

    The rest is what regularisers add, which is a mean over rows. If a subclass has a hand in it,
    it is more likely made of the first loss, and is weighed as that is.
    """

    def __init__(self, is_customised: bool) -> None:
        super().__init__(name="loss")
        self.is_customised = is_customised
        self.rest = self.add_variable((2,), "zeros", name="rest")
        self.fault = Fault()
        self.shares: list[_Share] = []
        self.compiled = self.add_variable((), "zeros", name="compiled")  # of the current step

    def update_state(self, loss: Tensor, sample_weight: Any = None) -> None:
        count = _rows_with_steps(1 if sample_weight is None else sample_weight, self.dtype)
        if self.is_customised and self.shares:
            count = ops.where(self.shares[0].latest[1] > 0, self.shares[0].latest[1], count)
        rest = ops.stop_gradient(ops.mean(ops.cast(loss, self.dtype))) - self.compiled
        self.rest.assign_add(ops.stack([rest * count, count]))
        for share in self.shares:
            share.update_state()

    def result(self) -> Tensor:
        return sum(
            (each.weight * each.result() for each in self.shares),
            Total(*ops.unstack(ops.convert_to_tensor(self.rest))).value,
        )


def _rows_with_steps(rows: Any, dtype: str) -> Tensor:
    step = current_step()
    noted = map(real_steps.noted, step.outputs[-1] if step and step.outputs else ())
    real = next((each.rows for each in noted if each and each.rows is not None), None)
    return ops.cast(rows, dtype) if real is None else ops.sum(ops.cast(real, dtype))


class Losses(internals.CompileLoss):
    def __init__(self, tracker: LossTracker, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tracker = tracker

    def wrap(self, loss: keras.Loss, weight: float, name: str) -> tuple[Any, keras.Metric]:
        share = _Share(weight)
        self.tracker.shares.append(share)
        return _OverRealSteps(loss, share), _Report(name, share)

    @export.uncompiled
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        _restore_masks(y_pred)
        loss = super().__call__(y_true, y_pred, sample_weight)
        if loss is not None and internals.can_assign():
            unscaled = internals.unscale_loss_for_distribution(ops.stop_gradient(loss))
            self.tracker.compiled.assign(ops.cast(unscaled, self.tracker.dtype))
        return loss


def _restore_masks(y_pred: Any) -> None:
    for index, output in enumerate(tree.flatten(y_pred)):
        if output is not None and (real := real_in_output(index, output)):
            real_steps.note(output, real)


class _Readings:
    """How one loss or metric reads its output. That takes a trial, so it is found once."""

    def __init__(self) -> None:
        self._found: dict[Any, Reading] = {}

    def of(self, figure: Any, batch: Batch) -> Reading:
        key = id(figure), tuple(batch.real.axes), tuple(batch.step_axes(batch.y_true) or ())
        if key not in self._found:
            self._found[key] = readings.reading_of(figure, batch)
        return self._found[key]


def _batch(y_true: Any, y_pred: Any, weights: Any) -> Batch:
    real = real_steps.real_steps_of(y_pred) or RealSteps()
    return Batch(as_tensor(y_true), as_tensor(y_pred), as_tensor(weights), real)


class _OverRealSteps:
    """Stands in for one compiled loss."""

    def __init__(self, loss: keras.Loss, share: _Share) -> None:
        is_ctc = getattr(loss, "fn", None) is keras.losses.ctc  # which counts every frame
        self.loss = CTC(from_logits=True, reduction=loss.reduction) if is_ctc else loss
        self.name, self.share, self.readings = loss.name, share, _Readings()

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        loss, step = self.loss, current_step()
        if y_true is None or tree.is_nested(y_true) or tree.is_nested(y_pred):
            value = loss(y_true, y_pred, sample_weight)
            return self._tracked(Total(value, ops.ones_like(value)), is_summed=True)
        batch, shares = _batch(y_true, y_pred, sample_weight), step and step.shares.get(id(y_true))
        note_labels(loss, batch)
        if isinstance(loss, RowLoss):
            source = (
                internals.Scoring(step.model, None, step.outputs[-1])
                if step and step.outputs
                else None
            )
            labels = lined_up(batch, BY_STEP).y_true if loss.has_step_targets else y_true
            with _naming_rows(y_true):
                values = loss.unreduced(labels, y_pred, sample_weight, source)
            rows, by_step = None, False
        elif real_steps.chain_behind(y_pred) and keras.backend.is_int_dtype(y_pred.dtype):
            raise ValueError(
                f"The loss {self.name!r} cannot train a CRF's tags. Pass `losses.CRF()` to "
                "`compile`. To scale that loss, use `loss_weights`."
            )
        else:
            reading = self.readings.of(loss, batch)
            values, batch = figures.loss_values(loss, reading, lined_up(batch, reading))
            rows, by_step = batch.real.rows, reading.by_step
        result = figures.reduced(values, batch.weights, rows, loss.reduction)
        is_whole = not len(values.shape)
        # A batch's share of these losses cannot be told from its lengths.
        is_uneven = loss.reduction == "mean_with_sample_weight" or (
            by_step and masks.mask_of(values) is not None
        )
        if step and (is_whole or is_uneven or readings.joins_rows(loss)):
            step.needs_mixed_batches = True
        if is_whole or loss.reduction in ("sum", "none", None):
            return self._tracked(result, is_summed=True)
        value = self._tracked(result, is_summed=False)
        return (
            value * ops.cast(shares["steps" if by_step else "rows"][0], value.dtype)
            if shares
            else value
        )

    def _tracked(self, result: Total, is_summed: bool) -> Tensor:
        """As in Keras, a sum is reported as the mean of the batches' sums, weighed by rows."""
        value = result.total if is_summed else result.value
        if is_summed:
            rows = _rows_with_steps(1, value.dtype)
            result = Total(value * rows, rows)
        if internals.can_assign():
            self.share.offer(result)
        return (
            value if self.loss.reduction == "sum" else internals.scale_loss_for_distribution(value)
        )


class Metrics(internals.CompileMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.readings = _Readings()

    def build(self, y_true: Any, y_pred: Any) -> None:
        """Keras would take the steps of (batch, time) scores for the classes of `"accuracy"`."""
        outputs, given = tree.flatten(y_pred), tree.flatten(y_true)
        for index, (y, target) in enumerate(zip(outputs, given, strict=False)):
            real, last = real_steps.noted(y), len(getattr(y, "shape", ())) - 1
            if (
                real
                and last in real.masks
                and not real.is_softmax
                and len(getattr(target, "shape", ())) > last
            ):
                outputs[index] = ops.expand_dims(y, -1)
        super().build(y_true, tree.pack_sequence_as(y_pred, outputs))

    @export.uncompiled
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        _restore_masks(y_pred)
        super().update_state(y_true, y_pred, sample_weight)

    def suited(self, metric: keras.Metric, y_pred: Any) -> keras.Metric:
        """Keras would take tags for scores."""
        is_ids = y_pred is not None and keras.backend.is_int_dtype(y_pred.dtype)
        is_for_scores = type(metric) in _ACCURACIES
        return keras.metrics.Accuracy(metric.name) if is_ids and is_for_scores else metric

    def update(self, metric: keras.Metric, y_true: Any, y_pred: Any, sample_weight: Any) -> None:
        batch = _batch(y_true, y_pred, sample_weight)
        if isinstance(metric, SequenceMetric):
            check_blank(metric, batch)
            batch = lined_up(batch, BY_STEP) if metric.has_step_targets else batch
            with _naming_rows(y_true):
                metric.update_state(batch.y_true, y_pred, batch.weights)
            return
        if not batch.real.masks and len(batch.y_pred.shape) > 2 and figures.is_stock(metric):
            batch = _with_all_steps(batch)
        reading = self.readings.of(metric, batch)
        figures.update_metric(metric, reading, lined_up(batch, reading))


def _with_all_steps(batch: Batch) -> Batch:
    """Sequences of one length are steps too, to a metric that takes nothing but rows."""
    grid, rows = ops.shape(batch.y_pred)[:2], batch.real.rows
    mask = ops.ones(grid, "bool") if rows is None else ops.broadcast_to(rows[:, None], grid)
    stepped = replace(batch, real=RealSteps({1: mask}))
    return stepped if stepped.step_axes(batch.y_true) else batch
