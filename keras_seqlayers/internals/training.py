"""Where our model class reaches into Keras's trainer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.trainers import compile_utils
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from keras_seqlayers.internals.layers import set_untracked


def logits_of(probabilities: Any) -> Any:
    """What Keras's softmax was applied to, if it gave this very tensor. Else None."""
    return getattr(probabilities, "_keras_logits", None)


@contextlib.contextmanager
def state_of_step(model: Any, results: Any) -> Iterator[Callable[[Any], Any]]:
    """Reads metrics' variables just after a step. If that raises, the model keeps its state.

    On JAX the state is among the step's `results`, and the one that went in is gone.
    """
    if keras.backend.backend() != "jax":
        yield lambda variable: variable.value
        return
    *weights, metrics = results[1]
    places = list(map(id, model.metrics_variables))
    try:
        yield lambda variable: metrics[places.index(id(variable))]
    except Exception:
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] if len(weights) > 2 else []
        pairs = zip(
            keras.tree.flatten([*groups, model.metrics_variables]),
            keras.tree.flatten(results[1]),
            strict=True,
        )
        for variable, value in pairs:
            variable._value = value
        model._jax_state = None
        raise


def can_assign() -> bool:
    """Whether variables may be assigned now. Under JAX's transforms that takes Keras's scope."""
    return keras.backend.backend() != "jax" or in_stateless_scope()


def dry_run(function: Callable[..., Any], *arguments: Any) -> Any:
    """The symbolic results of a function, which is traced on the arguments' shapes and not run."""

    def symbolic(x: Any) -> Any:
        return (
            x if x is None else keras.KerasTensor(x.shape, keras.backend.standardize_dtype(x.dtype))
        )

    return backend.compute_output_spec(function, *keras.tree.map_structure(symbolic, arguments))


def set_logits(probabilities: Any, logits: Any) -> None:
    """TensorFlow's cross-entropies use these, which cannot underflow, if they are there."""
    probabilities._keras_logits = logits


class _Iterable:
    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Any]:
        return self.start()


class Epochs(PyDatasetAdapter):
    """Batches for `fit` or `evaluate` that are drawn anew for each pass, and vary in shape.

    Args:
        draw: Gives the batches of a pass, from the number of the epoch that starts it.
        examples: Two batches that differ in every size that varies. TensorFlow would otherwise fix
            each size that the first two batches happen to share.
    """

    def __init__(self, draw: Callable[[int], Iterator[Any]], count: int, examples: list[Any]):
        super().__init__(keras.utils.PyDataset())
        self._draw, self._count, self._epochs = draw, count, 0
        if keras.backend.backend() == "tensorflow":
            self._output_signature = data_adapter_utils.get_tensor_spec(examples)
        self.py_dataset = SimpleNamespace(num_batches=count)

    def _get_iterator(self) -> Iterator[Any]:
        yield from self._draw(self._epochs)

    def get_torch_dataloader(self) -> Any:
        """Keras only iterates over it. The step converts the arrays, faster than a loader would."""
        return _Iterable(self._get_iterator)

    def on_epoch_begin(self) -> None:
        self._epochs += 1

    def on_epoch_end(self) -> None:
        pass

    @property
    def num_batches(self) -> int:
        return self._count


class CompileLoss(compile_utils.CompileLoss):
    """Keras's matching of losses with outputs, with a say in how each loss is called."""

    def wrap(self, loss: keras.Loss, weight: float, name: str) -> tuple[Any, keras.Metric]:
        """What to call in place of a loss, and what to report as `name` if there are several."""
        raise NotImplementedError

    def build(self, y_true: Any, y_pred: Any) -> None:
        super().build(y_true, y_pred)
        for index, entry in enumerate(self._flat_losses):
            weight = 1.0 if entry.loss_weights is None else entry.loss_weights
            wrapped, metric = self.wrap(entry.loss, weight, f"{entry.name}_loss")
            self._flat_losses[index] = entry._replace(loss=wrapped)
            if self._metrics:
                self._metrics[index] = metric

    def _call_loss(self, loss: Any, y_true: Any, y_pred: Any, weights: Any, name: str) -> Any:
        return loss(y_true, y_pred, weights)  # Keras would raise a plain ValueError for ours


class CompileMetrics(compile_utils.CompileMetrics):
    """Keras's matching of metrics with outputs, with a say in how each metric is updated."""

    def suited(self, metric: keras.Metric, y_pred: Any) -> keras.Metric:
        """The metric to use for an output, in place of the one that Keras has chosen."""
        raise NotImplementedError

    def update(self, metric: keras.Metric, y_true: Any, y_pred: Any, sample_weight: Any) -> None:
        raise NotImplementedError

    def build(self, y_true: Any, y_pred: Any) -> None:
        super().build(y_true, y_pred)
        for groups in self._flat_metrics, self._flat_weighted_metrics:
            for group, output in zip(groups, self._flatten_y(y_pred), strict=False):
                if group:
                    group.metrics[:] = [self.suited(metric, output) for metric in group.metrics]
        for group in filter(None, self._flat_metrics + self._flat_weighted_metrics):
            group.update_state = functools.partial(self._update_all, group.metrics)

    def _update_all(self, metrics: Any, y_true: Any, y_pred: Any, weights: Any = None) -> None:
        for metric in metrics:
            self.update(metric, y_true, y_pred, weights)


def replace_scoring(
    model: Any, tracker: keras.Metric, make_loss: Callable[..., Any], metrics_class: type
) -> None:
    """Puts ours in place of the loss, its tracker and the metrics that `compile` has just made."""
    names = getattr(model, "output_names", None)
    parts: dict[str, Any] = {"_loss_tracker": tracker}
    if (loss := model._compile_loss) is not None:
        parts["_compile_loss"] = make_loss(
            loss._user_loss, loss._user_loss_weights, output_names=names
        )
    if (metrics := model._compile_metrics) is not None:
        parts["_compile_metrics"] = metrics_class(
            metrics._user_metrics, metrics._user_weighted_metrics, output_names=names
        )
    set_untracked(model, **parts)


class Stack(keras.Sequential):
    """The layers that our `Sequential` holds, which never run as this model would run them."""

    _default_save_signature = None  # TensorFlow would trace it for a SavedModel, and its graph's

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(*args, **kwargs)
        return {name: child for name, child in children.items() if name != "_functional"}


def refuse_legacy_format() -> None:
    if global_state.get_global_attribute("use_legacy_config", False):
        raise ValueError(
            "An `.h5` file would load as a plain Keras model, whose results padding changes. Save "
            "the model as a `.keras` file."
        )


class Hooks:
    """The private methods of `keras.Model` that ours overrides, each handed to a plain one."""

    def _symbolic_build(self: Any, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras builds the model, the loss and the metrics apart, so that the masks are lost."""
        parts = self._compile_loss, self._compile_metrics, self.optimizer
        if all(part.built for part in (*self._flatten_layers(), *filter(None, parts))):
            return
        if data_batch is None:
            data = next(iter(iterator))[2]
            data_batch = data[0] if isinstance(data, list | tuple) else next(data)
        self._rehearse(data_batch)
        if self.optimizer is not None and not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        self._post_build()

    def _run_through_graph(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = super()._run_through_graph(inputs, *args, **kwargs)  # type: ignore[misc]
        # Only `clone_model` passes both, and it hands the constructor nothing but the tensors.
        if kwargs.keys() == {"operation_fn", "call_fn"} and self.built:
            keras.tree.flatten(outputs)[0]._cloned_from = self
        return outputs


def cloned_from(outputs: Any) -> Any:
    """The model whose clone is being made from these outputs, or None."""
    first = next(iter(keras.tree.flatten(outputs)), None)
    return vars(first).pop("_cloned_from", None) if isinstance(first, keras.KerasTensor) else None


def score(model: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> None:
    """Calls the model's hooks for whichever of a loss and metrics it was compiled with."""
    # A layer that the call has left unbuilt may be one that a subclass uses for its loss.
    has_own_loss = type(model).compute_loss is not keras.Model.compute_loss
    is_built = all(layer.built for layer in model._flatten_layers())
    if model._compile_loss is not None or (has_own_loss and not is_built):
        model._compute_loss(x, y, y_pred, sample_weight, training=False)
    if model._compile_metrics is not None:
        model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)


def direction_of(metric: keras.Metric) -> str | None:
    return getattr(metric, "_direction", None)


def set_direction(metric: keras.Metric, direction: str | None) -> None:
    """Callbacks such as `EarlyStopping` ask a metric whether "up" or "down" is better."""
    if direction:
        metric._direction = direction
