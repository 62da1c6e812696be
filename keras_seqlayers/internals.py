"""Every use of Keras that is not public API. The tests run it on the oldest and newest Keras."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import FrameType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import keras
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.layers.rnn import dropout_rnn_cell
from keras.src.losses.loss import scale_loss_for_distribution, unscale_loss_for_distribution
from keras.src.models.functional import Functional
from keras.src.trainers import compile_utils
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

__all__ = [
    "Functional",
    "get_keras_mask",
    "scale_loss_for_distribution",
    "set_keras_mask",
    "unscale_loss_for_distribution",
]

# Up to 3.15, a model's `training` overrides the one that a layer was given in the graph.
OUTER_TRAINING_WINS = keras.version().split(".")[:2] == ["3", "15"]
# There, symmetric padding and the uneven margins of average pooling repeat the entry at the edge.
REPEATS_EDGES = keras.backend.backend() == "torch" and keras.version().startswith("3.15.")
NO_MASKS: dict[str, Any] = {"_supports_masking": True, "compute_mask": lambda *_: None}
# `keras.layers.RNN` tells a cell when a sequence starts and ends only if it is of this class.
DropoutCell: Any = dropout_rnn_cell.DropoutRNNCell
_LAYER_SETTINGS = {
    *("built", "activity_regularizer", "supports_jit", "_supports_masking", "_input_spec"),
    *("_auto_config", "_build_shapes_dict", "_convert_input_args"),
}
_SCORING = ("compute_loss", "compute_metrics", "train_step", "test_step")
_FIT, _EVALUATE, _PREDICT, _PREDICT_ON_BATCH = (
    inspect.unwrap(getattr(keras.Model, name)).__code__
    for name in ("fit", "evaluate", "predict", "predict_on_batch")
)


class Node(NamedTuple):
    """One call in a Functional graph."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]


def node_of(tensor: keras.KerasTensor) -> Node | None:
    """The call that gives a symbolic tensor, unless it is an input."""
    op, index, _ = getattr(tensor, "_keras_history", None) or (None, 0, 0)
    if op is None or isinstance(op, keras.layers.InputLayer):
        return None
    node = op._inbound_nodes[index]
    return Node(op, node.arguments.args, node.arguments.kwargs, node.outputs)


def source_of(tensor: keras.KerasTensor) -> Any:
    """The layer or op that gives a symbolic tensor."""
    return tensor._keras_history[0]


def keras_sequential(layer: Any) -> keras.Sequential | None:
    """The model itself if it is Keras's `Sequential`, or the one that ours holds."""
    return layer if isinstance(layer, keras.Sequential) else getattr(layer, "_sequential", None)


def graph_of(layer: Any) -> Any:
    """The Functional model that a model runs, or None if it runs code of its own."""
    stack = keras_sequential(layer)
    is_graph = stack is not None or isinstance(layer, Functional)
    if not is_graph or not type(layer).call.__module__.startswith(("keras.", "keras_seqlayers.")):
        return None
    return layer if stack is None else stack._functional


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _local(frame: FrameType, name: str) -> Any:
    if name not in frame.f_locals:
        raise RuntimeError(
            f"keras-seqlayers cannot check this call, since `{frame.f_code.co_name}` of Keras "
            f"{keras.version()} has no variable {name!r}. Use `keras_seqlayers.Model` or "
            "`keras_seqlayers.Sequential` in place of Keras's class."
        )
    return frame.f_locals[name]


class GraphRun(NamedTuple):
    """A Functional model in mid-call. Symbolic tensors are given by their ids."""

    graph: Any
    op: Any
    first_argument: int
    values: dict[int, Any]


def running_graphs() -> list[GraphRun]:
    """The Functional models whose calls this one is part of, from the innermost.

    Keras's call context does not do: JAX's trainer enters a model without it.
    """
    runs = []
    for frame in _callers():
        if frame.f_code is keras.Function._run_through_graph.__code__:
            graph, node, values = (_local(frame, key) for key in ("self", "node", "tensor_dict"))
            first = next(iter(node.arguments.args), None)
            runs.append(GraphRun(graph, node.operation, id(first), values))
    return runs


def running_calls() -> list[tuple[Any, Any]]:
    """The layers whose `call` this is part of, from the innermost, with their first argument."""
    calls = []
    for frame in _callers():
        code = frame.f_code
        if code.co_name == "call" and code.co_argcount > 1:
            layer, first = (frame.f_locals.get(name) for name in code.co_varnames[:2])
            if isinstance(layer, keras.Layer):
                calls.append((layer, _as_passed(frame, layer, first)))
    return calls


def _as_passed(frame: FrameType, layer: Any, first: Any) -> Any:
    """A `call` may have rebound its argument, but the frame that dispatched it has not."""
    caller = frame.f_back
    while caller and not (caller.f_locals.get("self") is layer and caller.f_locals.get("args")):
        caller = caller.f_back
    return first if caller is None else caller.f_locals["args"][0]


class Scoring(NamedTuple):
    model: Any
    x: Any
    y_pred: Any


def scoring_model() -> Scoring | None:
    """The model that is computing its loss or its metrics now, by Keras's code or the user's."""
    for frame in _callers():
        # By name, since `torch.compile` rewrites the code, and resumes it under a longer name.
        if any(name in frame.f_code.co_name for name in _SCORING):
            model, x, y_pred = (frame.f_locals.get(name) for name in ("self", "x", "y_pred"))
            if x is None and "data" in frame.f_locals:
                x = keras.utils.unpack_x_y_sample_weight(frame.f_locals["data"])[0]
            if isinstance(model, keras.Model) and (x is not None or graph_of(model) is not None):
                return Scoring(model, x, y_pred)
    return None


def past_compile_loss(error: ValueError) -> ValueError:
    """What a loss raises so that `error` reaches the user with its own class.

    Keras 3.16 catches a loss's `ValueError` and raises a plain one with its message. So there it is
    the message that raises.
    """

    class Message:
        def __str__(self) -> str:
            raise error from None

    callers = (frame for frame in _callers() if frame.f_code.co_name.endswith("_call_loss"))
    is_caught = any(frame.f_globals["__name__"].startswith("keras.") for frame in callers)
    return ValueError(Message()) if is_caught else error


def logits_of(probabilities: Any) -> Any:
    """What Keras's softmax was applied to, if it gave this very tensor. Else None."""
    return getattr(probabilities, "_keras_logits", None)


class TrainingStep(NamedTuple):
    """JAX's training step, once it has its gradients. `call_again` is its `stateless_call`."""

    outputs: Any
    call_again: Callable[[], Any]


def jax_training_step() -> TrainingStep | None:
    """The step that is updating its metrics now, if it is Keras's own for JAX."""
    for frame in _callers() if keras.backend.backend() == "jax" else ():
        if frame.f_code is keras.Model.train_step.__code__ and "y_pred" in frame.f_locals:
            model, state, x, outputs = (_local(frame, k) for k in ("self", "state", "x", "y_pred"))
            mode = {"training": True} if model._call_has_training_arg else {}
            forward = functools.partial(model.stateless_call, *state[:2], x, **mode)
            return TrainingStep(outputs, forward)
    return None


class Prediction(NamedTuple):
    """A call of `predict` or `predict_on_batch`. Its sizes are 0 unless it cuts up arrays."""

    model: Any
    batch_size: int = 0
    rows: int = 0


def running_prediction(in_step: bool = False) -> Prediction | None:
    """The innermost one, or with `in_step` the one whose `predict_step` this call is part of."""
    is_wanted = not in_step  # a callback or a generator may call another model
    for frame in _callers():
        is_wanted = is_wanted or "predict_step" in frame.f_code.co_name
        if is_wanted and frame.f_code is _PREDICT_ON_BATCH:
            return Prediction(_local(frame, "self"))
        if is_wanted and frame.f_code is _PREDICT:
            # `x` cannot tell arrays from a dataset: JAX's `predict` may rebind it to a batch.
            model, data = _local(frame, "self"), _local(frame, "epoch_iterator").data_adapter
            if not isinstance(data, ArrayDataAdapter):
                return Prediction(model)
            rows = (data.num_batches - 1) * data.batch_size
            rows += data.partial_batch_size or data.batch_size
            return Prediction(model, data.batch_size, rows)
    return None


def prepare_to_raise() -> None:
    """Keeps the model usable after an exception has ended its `fit`, `evaluate` or `predict`."""
    in_step = False  # as opposed to a callback, which may catch the exception
    for frame in _callers():
        in_step = in_step or frame.f_code.co_name.endswith(("train_step", "test_step"))
        if frame.f_code in (_FIT, _EVALUATE, _PREDICT):
            break
    else:
        return
    model = _local(frame, "self")
    if in_step:  # TensorFlow lets only a function's first trace make the optimiser's variables
        model.train_function = model.test_function = None
    if "state" in frame.f_locals and not model._jax_state_synced:
        # JAX's loops take the values out of the variables, and put them back only at their end.
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        variables += model.optimizer.variables if frame.f_code is _FIT else []
        variables += model.metrics_variables if frame.f_code is not _PREDICT else []
        values = keras.tree.flatten(_local(frame, "state"))
        for variable, value in zip(variables, values, strict=True):
            variable._value = value  # `assign` would only tell the trace
        model._jax_state = None  # which would later overwrite them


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


def keeping_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, whose exceptions leave the model that is running it usable."""

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception:
            prepare_to_raise()
            raise

    return guarded


def set_untracked(layer: Any, /, **attributes: Any) -> None:
    """Sets attributes that neither Keras nor the backend is to track or to check."""
    vars(layer).update(attributes)


def can_assign() -> bool:
    """Whether variables may be assigned now. Under JAX's transforms that takes Keras's scope."""
    return keras.backend.backend() != "jax" or in_stateless_scope()


def training_in_context() -> bool | None:
    """The mode that Keras hands to every layer within the running call."""
    context = global_state.get_global_attribute("current_call_ctx")
    return None if context is None else context.get_value("training")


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

    def update(self, metric: keras.Metric, y_true: Any, y_pred: Any, sample_weight: Any) -> None:
        raise NotImplementedError

    def build(self, y_true: Any, y_pred: Any) -> None:
        super().build(y_true, y_pred)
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
    if model._compile_loss is not None:
        model._compute_loss(x, y, y_pred, sample_weight, training=False)
    if model._compile_metrics is not None:
        model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)


def copy_direction(source: keras.Metric, target: keras.Metric) -> None:
    """Callbacks such as `EarlyStopping` ask a metric whether higher is better."""
    if hasattr(source, "_direction"):
        target._direction = source._direction


def run_graph(graph: Any, inputs: Any, stand_in: Callable[[Any], Any]) -> Any:
    """Runs a Functional model on inputs of any size, with `stand_in(op)` in place of each op."""
    outputs = graph._run_through_graph(flat_inputs(graph, inputs), operation_fn=stand_in)
    return pack_outputs(graph, keras.tree.flatten(outputs))


def check_inputs(graph: Any, inputs: Any) -> None:
    """What `__call__` checks of the inputs' sizes. JAX's loops go straight to `call`."""
    graph._assert_input_compatibility(inputs)


def declared_inputs(layer: Any) -> list[keras.KerasTensor]:
    """The symbolic inputs with which a layer was first connected, if it was."""
    return layer._inbound_nodes[0].input_tensors if layer._inbound_nodes else []


def twin(layer: Any, copy_of: Callable[[Any], Any]) -> Any:
    """A layer with a custom one's attributes, new weights, and `copy_of` each that it holds."""
    cls: Any = type(layer)
    new, base = cls.__new__(cls), keras.Model if isinstance(layer, keras.Model) else keras.Layer
    base.__init__(new, name=layer.name, dtype=layer.dtype_policy, autocast=layer.autocast)
    copies = {id(inner): new._tracker.track(copy_of(inner)) for inner in layer._layers}
    for old in layer._trainable_variables + layer._non_trainable_variables:
        options = {
            name: getattr(old, name) for name in ("regularizer", "constraint", "trainable", "name")
        }
        copies[id(old)] = new.add_weight(
            shape=old.shape, initializer="zeros", dtype=old.dtype, **options
        )

    def copied(value: Any) -> Any:
        if isinstance(value, keras.random.SeedGenerator):
            return keras.random.SeedGenerator.from_config(value.get_config())
        if inspect.ismethod(value) and value.__self__ is layer:
            return MethodType(value.__func__, new)
        if isinstance(value, dict):
            return {key: copied(item) for key, item in value.items()}
        if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            return (list if isinstance(value, list) else tuple)(map(copied, value))
        return copies.get(id(value), value)

    taken = {*vars(new), "_torch_params"} - _LAYER_SETTINGS
    for name, value in (vars(layer) | vars(layer).get("_modules", {})).items():
        if name not in taken and not name.startswith("_self_"):  # TensorFlow's own bookkeeping
            setattr(new, name, copied(value))
    return new


def standard_inputs(graph: Any, inputs: Any) -> list[Any]:
    """The flat inputs, in the dtypes and ranks that a Functional model declares."""
    return graph._standardize_inputs(inputs)


def input_structure(graph: Any) -> Any:
    return graph._inputs_struct


def output_structure(graph: Any) -> Any:
    return graph._outputs_struct


def flat_inputs(graph: Any, inputs: Any) -> list[Any]:
    """What a Functional model is given, in the order of its own inputs."""
    if not isinstance(inputs, dict):
        return keras.tree.flatten(inputs)
    if isinstance(graph._inputs_struct, dict):
        return keras.tree.flatten({key: inputs[key] for key in graph._inputs_struct})
    return [inputs[tensor.name] for tensor in graph.inputs]


def pack_outputs(graph: Any, outputs: list[Any]) -> Any:
    packed = keras.tree.pack_sequence_as(graph._outputs_struct, outputs)
    return packed[0] if isinstance(packed, list | tuple) and len(packed) == 1 else packed


def sublayers(layer: Any, recursive: bool = True) -> list[Any]:
    """Every layer that `layer` holds, by default at any depth."""
    return layer._flatten_layers(False, recursive) if isinstance(layer, keras.Layer) else []


def symbolic_mask(tensor: Any) -> keras.KerasTensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_symbolic_mask(tensor: keras.KerasTensor, mask: keras.KerasTensor) -> None:
    tensor._keras_mask = mask


def is_dry_run() -> bool:
    """Whether Keras is running a model just to find its shapes. It rewraps any error from that."""
    return in_symbolic_scope()


def variant(layer: Any, /, **attributes: Any) -> Any:
    """A built layer with other attributes, for one call. It shares the weights and the losses.

    The layer itself is never changed, as other threads may be using it.
    """
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), **attributes)
    return copy


def without_masks(layer: Any, /, **attributes: Any) -> Any:
    """A `variant` that neither passes a mask on nor warns that it does not."""
    return variant(layer, **NO_MASKS, **attributes)


def lambda_takes_mask(layer: keras.layers.Lambda) -> bool:
    return layer._fn_expects_mask_arg


def lambda_output_shape(layer: keras.layers.Lambda) -> Any:
    return layer._output_shape


def attention_window(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None) or getattr(layer, "_sliding_window", None)


_LSTM_ACTIVATIONS = keras.activations.tanh, keras.activations.sigmoid


def _recurrent_kernels() -> Any:
    return importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.rnn")


def has_cudnn() -> bool:
    return _recurrent_kernels().cudnn_ok(*_LSTM_ACTIVATIONS, unroll=False, use_bias=True)


def cudnn_lstm(x: Any, state: Any, weights: list[Any]) -> tuple[Any, Any]:
    """What `keras.layers.LSTM` runs on a GPU: the batch-major outputs, and the final state."""
    kernel = _recurrent_kernels().lstm
    return kernel(x, *state, None, *weights, *_LSTM_ACTIVATIONS, return_sequences=True)[1:]
