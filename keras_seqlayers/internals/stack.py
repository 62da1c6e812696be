"""What only the stack can tell of the plain Keras model that is running."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import keras
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from keras_seqlayers.internals.graphs import graph_of

_SCORING = ("compute_loss", "compute_metrics", "train_step", "test_step")
_FIT, _EVALUATE, _PREDICT, _PREDICT_ON_BATCH = (
    inspect.unwrap(getattr(keras.Model, name)).__code__
    for name in ("fit", "evaluate", "predict", "predict_on_batch")
)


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
