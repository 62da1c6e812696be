"""Every use of Keras that is not public API. The tests run it on the oldest and newest Keras."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.layers.rnn import dropout_rnn_cell
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

# Up to 3.15, a model's `training` overrides the one that a layer was given in the graph.
OUTER_TRAINING_WINS = keras.version().split(".")[:2] == ["3", "15"]
# There, symmetric padding and the uneven margins of average pooling repeat the entry at the edge.
REPEATS_EDGES = keras.backend.backend() == "torch" and keras.version().startswith("3.15.")
NO_MASKS: dict[str, Any] = {"_supports_masking": True, "compute_mask": lambda *_: None}
# `keras.layers.RNN` tells a cell when a sequence starts and ends only if it is of this class.
DropoutCell: Any = dropout_rnn_cell.DropoutRNNCell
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


def graph_of(layer: Any) -> Any:
    """The Functional model that a model runs, or None if it runs code of its own."""
    is_graph = isinstance(layer, keras.Model) and isinstance(
        layer, keras.Sequential | keras.Function
    )
    if not is_graph or not type(layer).call.__module__.startswith(("keras.", "keras_seqlayers.")):
        return None
    return layer._functional if isinstance(layer, keras.Sequential) else layer


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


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
            graph, node, values = (frame.f_locals[key] for key in ("self", "node", "tensor_dict"))
            first = next(iter(node.arguments.args), None)
            runs.append(GraphRun(graph, node.operation, id(first), values))
    return runs


def scoring_model() -> tuple[Any, Any]:
    """The model that is computing its loss or its metrics now, and its outputs. Else two Nones."""
    for frame in _callers():
        if frame.f_code in (
            keras.Model.compute_loss.__code__,
            keras.Model.compute_metrics.__code__,
        ):
            return frame.f_locals["self"], frame.f_locals["y_pred"]
    return None, None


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
            model, state, x, outputs = (frame.f_locals[k] for k in ("self", "state", "x", "y_pred"))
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
            return Prediction(frame.f_locals["self"])
        if is_wanted and frame.f_code is _PREDICT:
            # `x` cannot tell arrays from a dataset: JAX's `predict` may rebind it to a batch.
            model, data = frame.f_locals["self"], frame.f_locals["epoch_iterator"].data_adapter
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
    model = frame.f_locals["self"]
    if in_step:  # TensorFlow lets only a function's first trace make the optimiser's variables
        model.train_function = model.test_function = None
    if "state" in frame.f_locals and not model._jax_state_synced:
        # JAX's loops take the values out of the variables, and put them back only at their end.
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        variables += model.optimizer.variables if frame.f_code is _FIT else []
        variables += model.metrics_variables if frame.f_code is not _PREDICT else []
        values = keras.tree.flatten(frame.f_locals["state"])
        for variable, value in zip(variables, values, strict=True):
            variable._value = value  # `assign` would only tell the trace
        model._jax_state_synced = True


def copy_direction(source: keras.Metric, target: keras.Metric) -> None:
    """Callbacks such as `EarlyStopping` ask a metric whether higher is better."""
    if hasattr(source, "_direction"):
        target._direction = source._direction


def run_graph(graph: Any, inputs: Any, stand_in: Callable[[Any], Any]) -> Any:
    """Runs a Functional model on inputs of any size, with `stand_in(op)` in place of each op."""
    outputs = graph._run_through_graph(flat_inputs(graph, inputs), operation_fn=stand_in)
    return pack_outputs(graph, keras.tree.flatten(outputs))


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
