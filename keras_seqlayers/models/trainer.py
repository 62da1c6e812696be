"""`compile`, `fit`, `evaluate` and `predict`, for lists of rows and with exact figures."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlayers import faults, internals
from keras_seqlayers.losses.row_loss import RowLoss
from keras_seqlayers.models import scoring, targets
from keras_seqlayers.models.accelerators import with_one_trace
from keras_seqlayers.models.columns import Column
from keras_seqlayers.models.data import read_data
from keras_seqlayers.models.lists import Job
from keras_seqlayers.models.step import Padded, StepContext, current_step, map_padded
from keras_seqlayers.models.traits import overrides
from keras_seqlayers.models.trimming import trimming_job
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.runtime.graph_ops import GraphOps


class Trainer(internals.Hooks, keras.Model):
    """The half of `Model` that stands between the user's data and Keras's loops."""

    trial_findings: dict[
        Any, Any
    ]  # what trials and rehearsals have shown, until the next `compile`
    train_function: Any
    test_function: Any
    _class_weight: dict[int, float] | None = None

    def make_train_function(self, force: bool = False) -> Any:
        if self._wrap_step("train", force):
            super().make_train_function(force)
            self.train_function = self._raising_faults(
                with_one_trace(self, self.train_step, self.train_function)
            )
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        if self._wrap_step("test", force):
            super().make_test_function(force)
            self.test_function = self._raising_faults(
                with_one_trace(self, self.test_step, self.test_function)
            )
        return self.test_function

    def make_predict_function(self, force: bool = False) -> Any:
        self._wrap_step("predict", force)
        return super().make_predict_function(force)

    def _wrap_step(self, kind: str, force: bool) -> bool:
        """On the instance, the wrapper comes before a subclass's method. JAX would keep its trace
        of an earlier wrapper, so each function gets a new one."""
        if is_needed := force or getattr(self, f"{kind}_function") is None:
            method = getattr(self, f"{kind}_step")
            wrapped = self._in_step(kind, getattr(method, "own_step", method))
            internals.set_untracked(self, **{f"{kind}_step": wrapped})

        return is_needed

    def _raising_faults(self, function: Callable[..., Any]) -> Callable[..., Any]:
        fault = self._fault

        def run(*arguments: Any) -> Any:
            results = function(*arguments)
            if fault.is_used:
                with internals.state_of_step(self, results) as value_of:
                    fault.raise_for(value_of(fault.found))
            return results

        return run

    @property
    def names_rows(self) -> bool:
        """Whether a compiled loss may find a row at fault, and so needs its place in the data."""
        losses = tree.flatten(self.loss) if self.compiled else []
        return any(
            isinstance(x, RowLoss | keras.losses.CTC) or x in ("ctc", "CTC", keras.losses.ctc)
            for x in losses
        )

    def _in_step(self, kind: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """A step that gets plain tensors, whose masks `mask_of` finds. On JAX it has a state."""

        @internals.keeping_weights
        def run(*arguments: Any) -> Any:
            *state, given = arguments
            sink = None if kind == "predict" else self._fault.note
            with StepContext(self) as step, faults.label_faults_to(sink):
                data = step.unpack(given)
                if kind == "train" and self._class_weight is not None:
                    data = self._with_class_weights(step, data)
                results = method(*state, data)
            if kind != "predict" or not step.columns:
                return results
            return (_with_extents(results[0]), results[1]) if state else _with_extents(results)

        run.own_step = method  # type: ignore[attr-defined]
        return run

    def _with_class_weights(self, step: StepContext, data: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        class_weight = targets.check_class_weight(self._class_weight, weights) or {}
        if (graph := internals.graph_of(self)) is None and "output" not in self.trial_findings:
            self.trial_findings["output"] = tree.flatten(internals.dry_run(self, x))[0]
            step.outputs.clear()
        output = self.trial_findings["output"] if graph is None else graph.outputs[0]
        weights = targets.class_weights(class_weight, y, output.ndim)
        step.derive(weights, y)
        return x, y, weights

    def _rehearse(
        self, batch: Any, step: StepContext | None = None, scored: bool = True
    ) -> StepContext:
        """Traces a step on a batch's shapes, which builds all parts and shows their demands."""
        sizes = tree.traverse(_fixed_sizes, batch)
        key, step = ("step", scored, repr(sizes)), step or StepContext(self)

        def score(data: Any) -> None:
            with step:
                x, y, weights = keras.utils.unpack_x_y_sample_weight(step.unpack(data))
                y_pred = self(x, training=False)
                if scored:
                    internals.score(self, x, y, y_pred, weights)

        if key not in self.trial_findings:
            internals.dry_run(score, batch)
            self.trial_findings[key] = step.findings()
        return self.trial_findings[key]

    def compile(self, *args: Any, **kwargs: Any) -> None:
        super().compile(*args, **kwargs)
        tracker = scoring.LossTracker(overrides(self, "compute_loss", "train_step", "test_step"))
        losses = functools.partial(scoring.Losses, tracker)
        internals.replace_scoring(self, tracker, losses, scoring.Metrics)
        internals.set_untracked(self, _fault=tracker.fault)
        self.trial_findings.clear()

    compile.__doc__ = keras.Model.compile.__doc__

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if type(self).compile is not Trainer.compile:
            super().compile_from_config(config)  # which warns that it cannot
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)

    @property
    def declared_inputs(self) -> Any:
        """The symbolic inputs in their structure, or None if the model has none."""
        return internals.input_structure(self) if isinstance(self, internals.Functional) else None

    def check_input_range(self, x: Any) -> None:
        """Raises for arrays that the model cannot take, before Keras converts them."""

    def declare_inputs(self, columns: Sequence[Column]) -> None:
        """Tells a model that builds its graph from the first data what that data is like."""

    @property
    def holds_import(self) -> bool:
        parts = self, *internals.sublayers(self)
        return any(isinstance(x, GraphOps) or getattr(x, "is_import", False) for x in parts)

    @property
    def rows_needed(self) -> int:
        """The batch size that the inputs fix, as those of a stateful model do, or else any."""
        declared = tree.flatten(self.declared_inputs)[0]
        return (declared is not None and declared.shape[0]) or 2

    def _prediction(self, x: Any, batch_size: int | None = None) -> Job | None:
        data = read_data(self, x)
        return None if data is None else Job(self, data, batch_size, scored=False)

    def _one_batch(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        if (data := read_data(self, x, y, sample_weight)) is None:
            return x, y, sample_weight
        return keras.utils.unpack_x_y_sample_weight(Job(self, data).whole())

    def _set_class_weight(self, class_weight: Any, sample_weight: Any) -> None:
        class_weight = targets.check_class_weight(class_weight, sample_weight)
        if class_weight != self._class_weight:
            internals.set_untracked(self, _class_weight=class_weight, train_function=None)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> keras.callbacks.History:
        """Trains the model, as `keras.Model.fit` does, on arrays, datasets or lists of rows.

        With lists, rows of like length share a batch, unless `shuffle` is False or the rows affect
        each other. `class_weight` applies to each step of targets that are sequences.
        """
        self._assert_compile_called("fit")
        self._set_class_weight(class_weight, sample_weight)
        size, held_out = validation_batch_size or batch_size, None
        expecting: Any = contextlib.nullcontext()
        if (data := read_data(self, x, y, sample_weight, with_places=self.names_rows)) is not None:
            job: Job | None = Job(self, data, batch_size)  # whose errors count rows before a split
        else:
            job = trimming_job(self, batch_size, x, y, sample_weight)
        if job:
            data = job.data
            if validation_split and validation_data is None:
                data, held_out = data.split(validation_split)
            if steps_per_epoch and not batch_size:  # as in Keras
                batch_size = -(-len(data) // steps_per_epoch)
            job = job.on(data, batch_size)
            x, y, sample_weight = job.epochs(training=True, shuffle=bool(shuffle)), None, None
            validation_split, shuffle, expecting = 0.0, False, job.expecting()
        if isinstance(validation_data, list | tuple):
            held_out = read_data(self, *validation_data, prefix="the validation ")
        if held_out is not None:
            validation_data = Job(self, held_out, size).first(validation_steps, size).epochs(False)
            validation_steps = None
        with expecting:
            return super().fit(
                *(x, y, batch_size, epochs, verbose, callbacks, validation_split, validation_data),
                *(shuffle, None, sample_weight, initial_epoch, steps_per_epoch, validation_steps),
                *(validation_batch_size, validation_freq),
            )

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Returns the loss and the metrics, as `keras.Model.evaluate` does. It takes lists too."""
        self._assert_compile_called("evaluate")
        if (data := read_data(self, x, y, sample_weight, with_places=self.names_rows)) is not None:
            job: Job | None = Job(self, data, batch_size).first(steps, batch_size)
        else:  # `fit` hands its validation data over with further arguments, and caches it itself
            job = None if steps or kwargs else trimming_job(self, batch_size, x, y, sample_weight)
        if job:
            x, y, sample_weight, steps = job.epochs(training=False), None, None, None
        with job.expecting() if job else contextlib.nullcontext():
            return super().evaluate(
                x, y, batch_size, verbose, sample_weight, steps, callbacks, return_dict, **kwargs
            )

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Returns the outputs, as `keras.Model.predict` does.

        If `x` holds a list of rows, an output with a time axis is a list of rows without padding,
        in the order of `x`. Any other output is one array.
        """
        if job := self._prediction(x, batch_size):
            return job.first(steps, batch_size).predict(callbacks, verbose)
        if not (steps or callbacks) and (job := trimming_job(self, batch_size, x)):
            return job.predict(None, verbose)
        return super().predict(x, batch_size, verbose, steps, callbacks)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """Makes one update, as `keras.Model.train_on_batch` does. It takes lists too."""
        self._assert_compile_called("train_on_batch")
        self._set_class_weight(class_weight, sample_weight)
        return super().train_on_batch(*self._one_batch(x, y, sample_weight), None, return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """Scores one batch, as `keras.Model.test_on_batch` does. It takes lists too."""
        self._assert_compile_called("test_on_batch")
        return super().test_on_batch(*self._one_batch(x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """Predicts one batch, as `keras.Model.predict_on_batch` does. It takes lists too."""
        if job := self._prediction(x):
            return job.joined([self.predict_padded(job.whole()[0])], [np.arange(len(job.data))])
        return super().predict_on_batch(x)

    def predict_padded(self, x: Any) -> Any:
        """The outputs for `Padded` inputs, as `Padded` arrays."""
        return super().predict_on_batch(x)

    def predict_eagerly(self, x: Any) -> Any:
        """The same without `predict_step`, which a subclass may have changed."""
        with StepContext(self) as step:
            outputs = self(
                step.unpack(tree.map_structure(ops.convert_to_tensor, x)), training=False
            )
        return tree.map_structure(ops.convert_to_numpy, _with_extents(outputs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and current_step() is None and not self.built_in_full:
            # On JAX, Keras calls a model that has an unbuilt layer on the batch as it comes.
            args = (map_padded(lambda padded: padded.values, args[0]), *args[1:])
        return super().__call__(*args, **kwargs)

    @property
    def built_in_full(self) -> bool:
        return all(layer.built for layer in (self, *internals.sublayers(self)))


def _with_extents(outputs: Any) -> Any:
    def padded(output: Any) -> Any:
        real = real_steps.noted(output) or real_steps.RealSteps()
        if real.batch_axis:
            raise ValueError("To predict from lists, every output must have the batch on axis 0.")
        return (
            output
            if output is None
            else Padded(output, {a: real.extent(a) for a in real.masks}, {})
        )

    return tree.map_structure(padded, outputs)


def _fixed_sizes(part: Any) -> Any:
    """For `tree.traverse`: what does not vary among the batches of a column or an array."""
    if isinstance(part, Padded):
        sizes = enumerate(part.values.shape)
        return str([None if not axis or axis in part.masks else size for axis, size in sizes])
    return None if tree.is_nested(part) else str(len(getattr(part, "shape", ())))
