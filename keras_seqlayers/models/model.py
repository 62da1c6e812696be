"""The model class, which keeps padding out of every result from the data to the printed metric."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_seqlayers import export, internals
from keras_seqlayers.layers.mask_zero import MaskZero
from keras_seqlayers.models import imported
from keras_seqlayers.models.boundary import ModelBoundary, mask_on
from keras_seqlayers.models.data import read_data
from keras_seqlayers.models.lists import run_callbacks
from keras_seqlayers.models.step import current_step, map_padded
from keras_seqlayers.models.trainer import Trainer
from keras_seqlayers.models.traits import overrides
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.boundary import span_of
from keras_seqlayers.padding.custom.inner_calls import all_real
from keras_seqlayers.padding.custom.rule import plan_custom
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.plan import steps
from keras_seqlayers.padding.plan.graphs import plan_model
from keras_seqlayers.padding.plan.stock import inner_padding_value
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.saved_format import register


class Model(Trainer):
    """A `keras.Model` whose results padding cannot change, and which takes lists of rows.

    Make one from inputs and outputs, or subclass it, as you would with Keras's. Its predictions,
    its loss and its metrics are those of each row alone, with any stock layer, loss and metric.

    `fit`, `evaluate`, `predict` and the `*_on_batch` methods take padded arrays, as in Keras, and
    also lists of rows that differ in length. In a list the lengths are the mask, so zeros are data.
    For a list, `predict` returns a list of unpadded rows for each output that has a time axis.

    A subclass may have its own `call`, `compute_loss` and `train_step`, and can read masks there
    with `mask_of`.

    Args:
        inputs: A `keras.Input`, or a list or dict of them. An axis of size None is time.
        outputs: The outputs, as for `keras.Model`.
        name: The name of the model.

    Example:
        >>> x = keras.Input((None, 1))
        >>> model = Model(x, keras.layers.GlobalMaxPooling1D()(x))
        >>> model.predict([[[-1.0], [-3.0]], [[-2.0]]], verbose=0).tolist()
        [[-1.0], [-2.0]]
    """

    is_import = False
    input_masking: dict[str, Any] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Keras would make every base of this class Functional, for good, and so every subclass.
        cls = Functional if cls is Model and _are_graph_arguments(args, kwargs) else cls
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if _are_graph_arguments(args, kwargs) and not isinstance(self, Functional):
            bases = [Functional if base is Model else base for base in type(self).__bases__]
            type(self).__bases__ = tuple(dict.fromkeys([*bases, Functional]))
            Functional.__init__(self, *args, **kwargs)
            return
        super().__init__(*args, **kwargs)
        own = {"_boundary": ModelBoundary(), "trial_findings": {}}
        if overrides(self, "call"):
            own |= {"unprotected_call": self.call, "call": self._protected(self.call)}
        internals.set_untracked(self, **own)

    # Calls

    def _protected(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """A subclass's `call`, which runs as custom code inside a wrapper does."""

        @export.uncompiled
        @internals.keeping_weights
        def protected(*args: Any, **kwargs: Any) -> Any:
            if not self.built and internals.is_dry_run():
                with real_steps.masks_from(all_real), masks.keeping_masks():
                    return call(*args, **kwargs)
            names = self.call_signature_parameters
            options = dict(zip(names, args, strict=False)) | kwargs
            inputs = options.pop(names[0])
            training = options.pop("training", internals.training_in_context())
            given = masks.masks_for(inputs, options.pop("mask", None))
            given = [
                m for x, m in zip(tree.flatten(inputs), given, strict=True) if steps.is_tensor(x)
            ]
            tensors = steps.tensors_in((inputs, options))
            found = list(map(mask_on, tensors, [*given, *[None] * len(tensors)]))
            spans = list(map(span_of, found))
            is_plain = not any(spans) and inner_padding_value(self) is None
            if (
                is_plain
                or self._boundary.entry(self, plan_custom, (inputs, options), spans).plan.is_plain
            ):
                return self._noted(call(*args, **kwargs))
            return self._noted(
                self._boundary.run(self, plan_custom, (inputs, options), found, training)
            )

        return functools.wraps(call)(protected)

    @export.uncompiled
    @internals.keeping_weights
    def _call_graph(self, inputs: Any, training: bool | None, mask: Any) -> Any:
        graph = internals.graph_of(self)
        given = tree.pack_sequence_as(inputs, masks.masks_for(inputs, mask))
        pairs = zip(*(internals.flat_inputs(graph, each) for each in (inputs, given)), strict=True)
        found = [mask_on(x, its) for x, its in pairs if x is not None]
        arguments: Any = internals.standard_inputs(graph, inputs), {}
        return self._noted(self._boundary.run(self, self._plan, arguments, found, training))

    def mask_inputs(self, mask_value: list[Any], time_axis: int) -> None:
        """Has a graph's inputs searched for padding, as by a `MaskZero` around it."""
        graph = internals.graph_of(self)
        values = [value if value is None else float(value) for value in mask_value]
        plain = internals.Functional(graph.inputs, internals.output_structure(graph))
        # JSON has no NaN or infinity.
        saved = [value if value is None or math.isfinite(value) else str(value) for value in values]
        internals.set_untracked(
            self,
            input_masking={"mask_value": saved, "time_axis": time_axis},
            mask_value=next(value for value in values if value is not None),
            _search=SimpleNamespace(layer=MaskZero(plain, values, time_axis=time_axis)),
        )

    def _plan(self, site: steps.Site) -> steps.Step:
        if self.input_masking is None:
            return plan_model(site)
        inputs = internals.flat_inputs(internals.graph_of(self), site.args[0])
        plan = site.planner.plan(self._search.layer, [inputs], {})

        def run(call: steps.Call) -> Any:
            return plan(call.run, call.values, call.training)

        return steps.Step(
            plan.gives, run, {}, steps.Fill.ANYTHING, steps.Needs.KERAS_MASK, visits=()
        )

    def output_layouts(self) -> Sequence[Layout]:
        """Where a graph's outputs have time, for unmasked inputs. It raises what a call would."""
        inputs = internals.graph_of(self).inputs
        return self._boundary.entry(self, self._plan, (inputs, {}), [None] * len(inputs)).plan.gives

    def _noted(self, outputs: Any) -> Any:
        if (step := current_step()) and step.model is self:
            step.outputs.append(tree.flatten(outputs))
        return outputs

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        """`call` attaches the masks."""


def _are_graph_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    inputs = tree.flatten(args[0] if args else kwargs.get("inputs"))
    has_outputs = len(args) > 1 or "outputs" in kwargs
    return has_outputs and any(isinstance(x, keras.KerasTensor) for x in inputs)


@register
class Functional(Model, internals.Functional):
    """What `Model(inputs, outputs)` makes.

    Args:
        constants: Arrays by name, which are saved with the model.
        layer_order: The layers' names. Keras orders layers, and so weights, by their depth in the
            graph, which the masks that our layers wire in would change.
        input_masking: The arguments of `mask_inputs`, if `from_keras` was given a `mask_value`.
        narrow_inputs: The places of the 64-bit inputs whose values must fit in 32 bits.
        is_import: Whether it computes what another framework's file does, at padding too.
        whole_batch: Whether `predict` must run all rows at once, since they affect each other or
            axis 0 is not the batch. If the graph fixes the number of rows, it runs no other.
        rows_first: Whether axis 0 of every input and output is the batch.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        outputs = args[1] if len(args) > 1 else kwargs.get("outputs")
        source = internals.cloned_from(outputs)
        options = _DEFAULTS if source is None else source.saved_options
        options = {name: kwargs.pop(name, value) for name, value in options.items()}
        options["constants"] = dict(options["constants"] or {})
        # The base class reads `layers` before it takes attributes.
        internals.set_untracked(self, **options)
        Model.__init__(self, *args, **kwargs)
        for index in self.narrow_inputs:  # for a model that is derived from the same inputs
            self.inputs[index].is_narrow = True
        narrow = [i for i, x in enumerate(self.inputs) if getattr(x, "is_narrow", False)]
        internals.set_untracked(self, narrow_inputs=narrow)
        if self.input_masking:
            self.mask_inputs(**self.input_masking)
        if internals.graph_of(self) is None:  # a subclass's `call` reaches it by `super().call`
            internals.set_untracked(self, _graph=Functional(self.input, self.output))

    constants: Mapping[str, np.ndarray]
    layer_order: Sequence[str]
    narrow_inputs: Sequence[int]
    whole_batch: bool
    rows_first: bool

    @property
    def saved_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DEFAULTS}

    @property
    def layers(self) -> list[keras.Layer]:
        places = {name: index for index, name in enumerate(self.layer_order)}
        return sorted(super().layers, key=lambda layer: places.get(layer.name, 0))

    @property
    def padding_rule(self) -> steps.Rule:
        if self.is_import:
            raise AttributeError("An import runs as a plain Functional model does.")
        return self._plan

    @internals.keeping_weights
    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if self.is_import:
            internals.check_inputs(self, inputs)
            return self._noted(super().call(inputs, training=training, mask=mask))
        if hasattr(self, "_graph"):
            return self._graph(inputs, training=training, mask=mask)
        return self._call_graph(inputs, training, mask)

    def check_input_range(self, x: Any) -> None:
        imported.check_range(self, x)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            self.check_input_range(args[0])
        return super().__call__(*args, **kwargs)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self.rows_first and imported.are_arrays(x):
            # Even with a single batch, shuffling and the validation split work along axis 0.
            imported.refuse_cutting("fit", (x, y), 0)
        return super().fit(x, y, *args, **kwargs)

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.rows_first and imported.are_arrays(x):
            imported.refuse_cutting("evaluate", (x, y), batch_size)
        return super().evaluate(x, y, batch_size, *args, **kwargs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        if not self.whole_batch:
            return super().predict(x, batch_size, verbose, steps, callbacks)
        if self.rows_first and (job := self._prediction(x, batch_size)):
            if self.rows_needed == 1:
                return super().predict(x, 1, verbose, steps, callbacks)
            x = map_padded(lambda padded: padded.values, job.whole()[0])
        if not imported.are_arrays(x):
            return super().predict(x, batch_size, verbose, steps, callbacks)
        x = imported.whole_batch(self, x, steps and batch_size and steps * batch_size)
        if size := imported.fixed_batch_size(self, x, batch_size):
            return super().predict(x, size, verbose, callbacks=callbacks)
        return run_callbacks(self, map(self.predict_on_batch, [x]), 1, callbacks, verbose)[0]

    def predict_on_batch(self, x: Any) -> Any:
        if self.whole_batch and read_data(self, x) is None:
            imported.check_rows(self, x)
        return super().predict_on_batch(x)

    def get_config(self) -> dict[str, Any]:
        internals.refuse_legacy_format()
        options = self.saved_options | {"constants": imported.constants_config(self.constants)}
        changed = {k: v for k, v in options.items() if (v or None) != (_DEFAULTS[k] or None)}
        return super().get_config() | changed

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        if "constants" in config:
            config = config | {"constants": imported.constants_from_config(config["constants"])}
        with masks.keeping_masks():
            return super().from_config(dict(config), custom_objects)


_DEFAULTS: dict[str, Any] = {
    "constants": None,
    "layer_order": (),
    "input_masking": None,
    "narrow_inputs": (),
    "is_import": False,
    "whole_batch": False,
    "rows_first": True,
}
