"""The private attributes of Keras's layers, and copies of layers."""

import importlib
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.layers.rnn import dropout_rnn_cell

# There, symmetric padding and the uneven margins of average pooling repeat the entry at the edge.
REPEATS_EDGES = keras.backend.backend() == "torch" and keras.version().startswith("3.15.")
NO_MASKS: dict[str, Any] = {"_supports_masking": True, "compute_mask": lambda *_: None}
# `keras.layers.RNN` tells a cell when a sequence starts and ends only if it is of this class.
DropoutCell: Any = dropout_rnn_cell.DropoutRNNCell
_LAYER_SETTINGS = {
    *("built", "activity_regularizer", "supports_jit", "_supports_masking", "_input_spec"),
    *("_auto_config", "_build_shapes_dict", "_convert_input_args"),
}


def set_untracked(layer: Any, /, **attributes: Any) -> None:
    """Sets attributes that neither Keras nor the backend is to track or to check."""
    vars(layer).update(attributes)


def training_in_context() -> bool | None:
    """The mode that Keras hands to every layer within the running call."""
    context = global_state.get_global_attribute("current_call_ctx")
    return None if context is None else context.get_value("training")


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


def sublayers(layer: Any, recursive: bool = True) -> list[Any]:
    """Every layer that `layer` holds, by default at any depth."""
    return layer._flatten_layers(False, recursive) if isinstance(layer, keras.Layer) else []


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
