"""Runs a model on lists of rows: batches them, and takes the padding off again."""

import copy
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_seqlayers import internals
from keras_seqlayers.lstm.accelerators import expecting_rows
from keras_seqlayers.models import accelerators, batching, data_checks, traits
from keras_seqlayers.models.data import Data, Sizes
from keras_seqlayers.models.step import Padded, StepContext, map_padded, padded_in
from keras_seqlayers.padding.custom.sandbox import leaving_no_trace
from keras_seqlayers.padding.errors import PaddingError
from keras_seqlayers.padding.plan.stock import inner_padding_value

DEFAULT_BATCH_SIZE = 32  # Keras's
_JOINED_ON_TORCH = 4
_FEW_NUMBERS = 2**22  # in the output of one layer


class Job:
    """A model with the data of one call of `fit`, `evaluate` or `predict`."""

    def __init__(
        self, model: Any, data: Data, batch_size: int | None = None, scored: bool = True
    ) -> None:
        self.model, self.data, self.batch_size = model, data, batch_size or DEFAULT_BATCH_SIZE
        self.scored = scored
        self.lengths = data.input_lengths.sum(axis=1)
        model.declare_inputs(data.inputs)
        # An imported graph does with padding whatever its file does, so it gets none.
        self.masked = not model.holds_import
        self.pads = self.masked and (scored or not traits.overrides(model, "predict_step"))
        sizes = batching.FewSizes(1 if model.jit_compile else 2, traits.takes_any_length(model))
        self.sizes: Sizes = sizes if self.pads else batching.exact_size
        self.rehearsal = StepContext(model)
        if scored or sum(bool(x.time_axes) for x in data.inputs) > 1 or not model.built:
            self._check()

    def on(self, data: Data, batch_size: int | None) -> "Job":
        """The same for a part of the data, which needs no check of its own."""
        job = copy.copy(self)
        job.data, job.batch_size = data, batch_size or DEFAULT_BATCH_SIZE
        job.lengths = data.input_lengths.sum(axis=1)
        return job

    def first(self, steps: int | None, batch_size: int | None) -> "Job":
        """As in Keras, `steps` takes the first rows. With no `batch_size` it takes them all."""
        return (
            self.on(self.data[: steps * batch_size], batch_size) if steps and batch_size else self
        )

    def batch(self, rows: np.ndarray, among: int = 0) -> Any:
        return self.data.batch(rows, self.sizes, self.masked, among)

    def whole(self) -> Any:
        """All rows as one batch."""
        if not self.pads and len(np.unique(self.data.input_lengths, axis=0)) > 1:
            raise ValueError(
                "This model cannot be given padding, since it is imported or has a `predict_step` "
                "of its own. So the rows of one batch must have one length. Pass them to `fit`, "
                "`evaluate` or `predict`, which group them by length, or pad them yourself."
            )
        return self.batch(np.arange(len(self.data)))

    def epochs(self, training: bool, shuffle: bool = False) -> Any:
        """The batches for Keras's `fit` or `evaluate`."""
        shuffle = shuffle and not traits.is_stateful(self.model)
        keeps_order = training and not shuffle
        sorts = not keeps_order and self._may_sort(training)
        seed = np.random.randint(2**31)  # which `keras.utils.set_random_seed` settles

        def order(epoch: int) -> list[np.ndarray]:
            return self._order(sorts, np.random.default_rng([seed, epoch]) if shuffle else None)

        # Always the same draw, so that a later call of `fit` compiles nothing.
        typical = self._order(sorts, np.random.default_rng(0) if shuffle else None)
        self._use_few_programs(typical)
        count = len(typical)
        # A mean over each batch would give the steps of short rows more weight than the others.
        among = count if training and (sorts or not self.pads) else 0

        def draw(epoch: int) -> Iterator[Any]:
            return (self.batch(rows, among) for rows in order(epoch))

        return internals.Epochs(draw, count, self._examples())

    def _examples(self) -> list[Any]:
        """Two batches that differ in every size that varies."""
        row = self.lengths.argmin()[None]
        sizes: list[Sizes] = [batching.exact_size, lambda column, axis, longest: longest + 1]
        return [self.data.batch(row, each, self.masked) for each in sizes]

    def _use_few_programs(self, batches: list[np.ndarray]) -> None:
        sequences = [column for column in self.data.inputs if column.time_axes]
        if self.model.jit_compile and isinstance(self.sizes, batching.FewSizes) and sequences:
            self.sizes = self.sizes.fewer(max(sequences, key=lambda x: x.total_steps), batches)

    def expecting(self) -> Any:
        """Tells the LSTMs of the batch size, if it will keep coming."""
        is_steady = len(self.data) >= 3 * self.batch_size and self.pads
        is_known = is_steady and not traits.merges_steps_into_rows(self.model)
        return expecting_rows(self.batch_size if is_known else None)

    def _order(self, sorts: bool, rng: np.random.Generator | None) -> list[np.ndarray]:
        count, size, shapes = len(self.data), self.batch_size, self.data.input_lengths
        rows = np.arange(count) if rng is None else rng.permutation(count)
        if self.pads and sorts:
            if rng is None:
                return batching.by_length(self.lengths, size)
            return batching.shuffled_by_length(self.lengths, size, rng)
        if self.pads:
            return batching.in_order(rows, size)
        if rng is None and not sorts:
            return batching.runs_of_one_shape(shapes, size)
        batches = batching.of_one_shape(shapes, rows, size)
        return batches if rng is None else batching.shuffled(batches, rng)

    def _may_sort(self, training: bool) -> bool:
        if not self.masked:
            return not traits.is_stateful(self.model)
        if len(self.data) <= self.batch_size or self.lengths.min() == self.lengths.max():
            return False
        # What such a method takes a mean over is not known, and so neither is a batch's share.
        own_step = "train_step" if training else "test_step"
        if self.scored and traits.overrides(self.model, "compute_loss", own_step):
            return False
        if self.rehearsal.needs_mixed_batches:
            return False
        key = (
            "independent",
            training,
            tuple(layer.trainable for layer in internals.sublayers(self.model)),
        )
        if key not in self.model.trial_findings:
            found = traits.has_independent_rows(self.model, training, self._two_batches)
            self.model.trial_findings[key] = found
        return self.model.trial_findings[key]

    def _two_batches(self) -> list[Any]:
        """Inputs of one shape that share just their first row."""
        order = np.argsort(self.lengths, kind="stable")
        rows = order[(len(order) * np.array([0.5, 0, 0.2, 0.6, 0.7])).astype(int)]
        both = Data(self.data.parts[:1]).batch(rows, batching.exact_size)[0]
        return [tree.map_structure(lambda a, i=i: a[i], both) for i in ([0, 1, 2], [0, 3, 4])]

    def _check(self) -> None:
        """Raises, naming the row, if a length or a label is not what the model needs."""
        example = self.batch(
            np.argsort(self.lengths)[[len(self.data) // 2] * self.model.rows_needed]
        )
        step = StepContext(self.model)
        try:
            self.rehearsal = step = self.model._rehearse(example, step, self.scored)
        except Exception as error:  # each backend has its own kinds
            # A wrong length may well be the cause.
            data_checks.check_lengths(self.data, step, self._output_shapes)
            if not step.outputs or isinstance(error, PaddingError) or len(self.data.parts) < 2:
                raise
            raise data_checks.scoring_error(self.data, step, error) from error
        data_checks.check_lengths(self.data, step, self._output_shapes)
        data_checks.check_labels(self.data, step)

    def _output_shapes(self, index: Any) -> np.ndarray:
        """The shape of each row of an output. The model runs on a row of each length to find it."""
        inputs, rows = Data(self.data.parts[:1]), np.arange(len(self.data))
        kinds = rows
        is_by_shape = inner_padding_value(self.model) is None and not traits.is_stateful(self.model)
        if is_by_shape and not any(column.inner for column in inputs.columns):
            _, rows, kinds = np.unique(inputs.input_lengths, True, True, axis=0)
        job = Job(self.model, inputs, self.batch_size, scored=False)
        order = [rows[each] for each in batching.in_order(np.arange(len(rows)), self.batch_size)]
        order = (
            order
            if job.pads
            else batching.of_one_shape(inputs.input_lengths, rows, self.batch_size)
        )
        is_own = traits.overrides(self.model, "predict_step")
        run = self.model.predict_eagerly if is_own else self.model.predict_padded
        shapes: dict[int, tuple[int, ...]] = {}
        with leaving_no_trace(self.model):
            for each in order:
                output = padded_in(run(job.batch(each)[0]))[index]
                shapes.update(zip(each, ((1, *row.shape) for row in _rows_of(output)), strict=True))
        return np.array([shapes[row] for row in rows])[kinds.ravel()]

    def predict(self, callbacks: Any, verbose: Any) -> Any:
        sorts = self._may_sort(training=False)
        order = self._order(sorts, None)
        if self.pads and len(order) > 1 and traits.is_plain_function(self.model):
            order, batches = self._predict_quickly(order, may_join=not callbacks)
        else:
            batches = (self.model.predict_padded(self.batch(rows)[0]) for rows in order)
        outputs = run_callbacks(self.model, batches, len(order), callbacks, verbose)
        return self.joined(outputs, order[: len(outputs)])

    def _predict_quickly(
        self, order: list[np.ndarray], may_join: bool
    ) -> tuple[list[np.ndarray], Iterator[Any]]:
        """The batches, and their outputs as they come. The rows do not affect each other."""
        filled = order
        if self.model.jit_compile:  # a short batch is filled up, and so needs no program of its own
            filled = [np.resize(rows, self.batch_size) for rows in order]
            self._use_few_programs(filled)
        elif (
            may_join
            and keras.backend.backend() == "torch"
            and self.data.input_lengths.shape[1] == 1
        ):
            # A few larger batches cost less in Python, as long as they stay small in memory.
            most = _FEW_NUMBERS // traits.widest_step(self.model)
            filled = order = batching.joined(order, self.lengths, _JOINED_ON_TORCH, most)
        with self.expecting():
            shared = accelerators.shared_function(
                self.model, lambda: [x for x, *_ in self._examples()]
            )
        inputs = (self.batch(rows)[0] for rows in filled)
        outputs = (
            map(self.model.predict_padded, inputs)
            if shared is None
            else accelerators.in_threads(shared, inputs)
        )
        return order, (
            tree.map_structure(lambda y, rows=rows: y if y is None else y[: len(rows)], output)
            if len(rows) < len(full)
            else output
            for output, rows, full in zip(outputs, order, filled, strict=True)
        )

    def joined(self, outputs: list[Any], order: list[np.ndarray]) -> Any:
        """The outputs of these batches, with the rows in the order of the data and unpadded."""
        places = np.argsort(np.concatenate(order))
        graph = internals.graph_of(self.model)
        is_declared = not (
            graph is None or self.pads or traits.overrides(self.model, "predict_step")
        )
        results: list[Any] = []
        for index, batches in enumerate(zip(*map(padded_in, outputs), strict=True)):
            has_time = bool(batches[0].masks) or len({y.values.shape[1:] for y in batches}) > 1
            if has_time or (is_declared and None in graph.outputs[index].shape[1:]):
                rows = [row for batch in batches for row in _rows_of(batch)]
                results.append([rows[place] for place in places])
            else:
                results.append(np.concatenate([y.values for y in batches])[places])
        remaining = iter(results)
        return map_padded(lambda _: next(remaining), outputs[0])


def run_callbacks(
    model: Any, batches: Iterator[Any], count: int, callbacks: Any, verbose: Any
) -> Any:
    """Draws the outputs of each batch. Keras's own loop would join them, whatever their shapes."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose != 0, model=model, verbose=verbose, epochs=1, steps=count
        )
    outputs: list[Any] = []
    model.stop_predicting = False
    callbacks.on_predict_begin()
    while len(outputs) < count and not model.stop_predicting:
        callbacks.on_predict_batch_begin(len(outputs))
        outputs.append(next(batches))
        values = map_padded(lambda padded: padded.values, outputs[-1])
        callbacks.on_predict_batch_end(len(outputs) - 1, {"outputs": values})
    callbacks.on_predict_end()
    return outputs


def _rows_of(output: Padded) -> list[Any]:
    values, extents = output.values, sorted(output.masks.items())
    if len(extents) == 1 and extents[0][0] == 1:
        return [row[real] for row, real in zip(values, extents[0][1], strict=True)]
    return [
        _trimmed(row, {axis - 1: mask[index] for axis, mask in extents})
        for index, row in enumerate(values)
    ]


def _trimmed(row: np.ndarray, extents: dict[int, np.ndarray]) -> Any:
    """A row without its padding. If it is uneven itself, that is a list of its parts."""
    nested = {axis: mask for axis, mask in extents.items() if mask.ndim > 1}
    for axis in extents.keys() - nested.keys():
        row = row.compress(extents[axis], axis)
    if not nested:
        return row
    outer = min(extents.keys() - nested.keys())
    return [
        _trimmed(part, {a - (a > outer): mask[index] for a, mask in nested.items()})
        for part, index in zip(
            np.moveaxis(row, outer, 0), np.flatnonzero(extents[outer]), strict=True
        )
    ]
