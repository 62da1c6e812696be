"""Whether a trace will be exported, and what that changes in small ways."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

import keras
from keras import ops

from keras_seqlayers.types import Tensor


class Target(Enum):
    ONNX = auto()
    ANY = auto()


# Exporters trace the model themselves, and none says so. But each is on the stack meanwhile.
_EXPORTERS = {
    Target.ONNX: ("keras.src.export.onnx", "tf2onnx", "jax2onnx"),
    Target.ANY: ("keras.src.export", "tensorflow.lite", "tensorflow.python.saved_model"),
}
_OLDEST_OPSET = 11
_declared: ContextVar[Target | None] = ContextVar("export_target", default=None)


@contextlib.contextmanager
def exporting(format: str | None = None) -> Iterator[None]:
    """Marks a trace of your own, such as a concrete function, as one that will be exported.

    `model.export` needs no such mark. A function that was traced before keeps that trace, so make
    a new one.

    Args:
        format: By default the trace suits SavedModel, ONNX and LiteRT alike. With `"onnx"` it is
            for tf2onnx in this process alone, which then writes ONNX's own, faster `LSTM` op.

    Returns:
        A context manager, within which to make the trace.

    Example:
        >>> model = Sequential([keras.Input((None, 3)), BlockLSTM(2)])
        >>> with exporting():
        ...     outputs = model(keras.Input((None, 3)))  # or `function.get_concrete_function(...)`
    """
    if format not in (None, "onnx"):
        raise ValueError(f'`format` must be None or "onnx". Received: format={format!r}')
    token = _declared.set(Target.ONNX if format else Target.ANY)
    try:
        yield
    finally:
        _declared.reset(token)


def is_under_way() -> bool:
    if keras.backend.backend() != "torch":
        return target() is not None
    import torch

    return bool(_declared.get()) or torch.jit.is_tracing() or torch.compiler.is_exporting()


def target() -> Target | None:
    """Where the current trace is going, if it is being exported."""
    found = (each for each, modules in _EXPORTERS.items() if is_called_from(*modules))
    return Target.ONNX if _declared.get() is Target.ONNX else next(found, _declared.get())


def is_called_from(*modules: str) -> bool:
    frames = traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__", "").startswith(modules) for frame, _ in frames)


def is_tensorflow_graph(tensor: Tensor) -> bool:
    """Whether `tensor` is in a trace that someone may yet convert, without saying so now."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.executing_eagerly() and not isinstance(tensor, keras.KerasTensor)


def where(keep: Tensor, value: Tensor, otherwise: Tensor) -> Tensor:
    """`ops.where`, in a form that discards NaN and infinity in ONNX too."""
    if not (is_tensorflow_graph(value) and keras.backend.is_float_dtype(value.dtype)):
        return ops.where(keep, value, otherwise)
    # tf2onnx turns a selection into two products, unless its condition is a test for NaN.
    marker = ops.where(keep, 0.0, math.nan)
    return ops.where(ops.not_equal(marker, marker), otherwise, value)


def argmax(values: Tensor) -> Tensor:
    """`ops.argmax` of the last axis. On TensorFlow, that uses bit operations that do not export."""
    if is_tensorflow_graph(values):
        import tensorflow as tf

        return tf.argmax(values, axis=-1, output_type=tf.int32)
    return ops.argmax(values, axis=-1)


def guard_state(layer: keras.Layer, sequences: Tensor) -> Tensor:
    """The input of a stateful layer. ONNX has no variables, and would forget the state."""
    if (destination := target()) is Target.ONNX or (
        destination and keras.backend.backend() == "jax"
    ):
        raise ValueError(
            f"{layer.name!r} is stateful, and this export would forget its state after each call. "
            "Export a model that takes and returns the state instead, as in "
            "`y, h, c = BlockLSTM(units, return_state=True)(x, initial_state=[h0, c0])`."
        )
    if not is_tensorflow_graph(sequences):
        return sequences
    import tensorflow as tf

    # tf2onnx has no translation of this identity, so converting the trace later fails, by its name.
    name = "onnx_would_forget_this_state_so_pass_initial_state_instead"
    return tf.grad_pass_through(lambda x: tf.raw_ops.Snapshot(input=x, name=name))(sequences)


def guard_size(tensor: Tensor, axis: int, size: int, message: str) -> Tensor:
    """`tensor`, with a check at run time if a TensorFlow graph does not know that axis before."""
    if not is_tensorflow_graph(tensor) or tensor.shape[axis] is not None or is_under_way():
        return tensor
    import tensorflow as tf

    with tf.control_dependencies(
        [tf.debugging.assert_equal(tf.shape(tensor)[axis], size, message)]
    ):
        return tf.identity(tensor)


def assert_no_fault(fault: Tensor, messages: Sequence[str], guarded: Tensor) -> Tensor:
    """`guarded`, behind a check in a TensorFlow graph that `[row, kind]` has a kind of zero."""
    import tensorflow as tf

    if tf.__internal__.get_enclosing_xla_context() is not None:
        return guarded
    text = tf.strings.join(
        ["Row", tf.as_string(fault[0]), tf.gather(["", *messages], fault[1])], " "
    )
    with tf.control_dependencies([tf.raw_ops.Assert(condition=fault[1] == 0, data=[text])]):
        return tf.identity(guarded)


def is_transformed_by_torch() -> bool:
    """Whether Torch's tensors stand for values that cannot be read now."""
    import torch

    return is_under_way() or torch._C._are_functorch_transforms_active()


def is_recorded_by_torch() -> bool:
    """Whether Torch's ops can be differentiated now. In a backward pass they seldom can."""
    import torch

    return torch.is_grad_enabled()


def refuse_old_opset() -> None:
    """tf2onnx only logs the ops that an opset lacks, and writes a file that does not load."""
    if keras.backend.backend() != "tensorflow":
        return
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith(_EXPORTERS[Target.ONNX]):
            opset = frame.f_locals.get("opset") or frame.f_locals.get("opset_version")
            if isinstance(opset, int) and opset < _OLDEST_OPSET:
                raise ValueError(
                    f"These layers need ONNX's opset {_OLDEST_OPSET} or a later one. "
                    f"Received: opset {opset}"
                )


def refuse_tracing() -> None:
    """Raises if the call is being recorded for a file that would not do what the layer does."""
    refuse_old_opset()
    if keras.backend.backend() != "torch":
        return
    import torch

    if torch.jit.is_tracing():
        raise ValueError(
            "TorchScript tracing, which Keras uses to export ONNX with unknown sizes from Torch, "
            "would freeze the sequence length. Save the model as `.keras` and export it with "
            "KERAS_BACKEND=tensorflow, or pass an `input_signature` with no unknown size."
        )


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, out of reach of `torch.compile`, which fails on the objects that plans hold."""
    if keras.backend.backend() != "torch":
        return function
    import torch

    return torch.compiler.disable(function)
