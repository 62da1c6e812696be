"""Upgrades a layer's config, and has Keras 3 make the layer."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras

from keras_seqlayers.activations import legacy_hard_sigmoid
from keras_seqlayers.convert.keras_h5 import keras1
from keras_seqlayers.convert.keras_h5.entries import ATTENTION, KNOWN, RECURRENT, WINDOWS, Entry
from keras_seqlayers.convert.keras_h5.writer import Writer
from keras_seqlayers.convert.layered import Records
from keras_seqlayers.layers.block_lstm import BlockLSTM

_OLD_MERGES = {
    **{"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"},
    **{"concat": "Concatenate", "dot": "Dot"},
}
_ACTIVATIONS: dict[str, Any] = {
    "hard_sigmoid": legacy_hard_sigmoid,
    "softmax_v2": "softmax",
    **{name: name for name in ("linear", "tanh", "sigmoid", "softmax", "relu", "elu", "selu")},
    **{name: name for name in ("softplus", "softsign", "exponential", "swish", "gelu", "mish")},
    **{name: name for name in ("silu", "relu6", "leaky_relu", "log_softmax")},
}
_TRAINING_MODULES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}
_OF_THE_INPUT = {"batch_input_shape", "input_dtype", "input_length", "input_dim", "input_shape"}
_OF_SPEED = {"implementation", "unroll", "use_cudnn", "fused", "synchronized"}
_OF_TRAINING = {
    "word_dropout",
    "renorm",
    "renorm_clipping",
    "renorm_momentum",
    "virtual_batch_size",
}
# Values that say what Keras 3 does without the option.
_NEUTRAL = {"time_major": False, "causal": False, "groups": 1, "num_constants": 0, "sparse": False}
# Many users wrote classes of these names before `tf.keras` had them. Its own have this option.
_LATE_ARRIVALS = {
    **dict.fromkeys(ATTENTION, "use_scale"),
    **dict.fromkeys(("LayerNormalization", "Normalization"), "axis"),
}
_FLOATS = ("float16", "float32", "float64", "mixed_float16", "mixed_bfloat16")


class Upgrade(Records):
    """Makes layers, and notes what they leave out."""

    def __init__(self, writer: Writer, custom_objects: Mapping[str, Any]) -> None:
        super().__init__()
        self.writer, self.custom_objects = writer, custom_objects

    def stand_in(self, entry: Entry) -> Any:
        """What `custom_objects` has for a layer, by its name, its function's or its class's."""
        function = entry.config.get("function") if entry.kind == "Lambda" else None
        keys: tuple[str | None, ...] = (
            entry.name,
            function if isinstance(function, str) else None,
            entry.kind,
        )
        keys += (entry.kind.rpartition(">")[2],)  # without the package that it was registered in
        return next((self.custom_objects[k] for k in keys if k and k in self.custom_objects), None)

    def custom_layer(self, entry: Entry) -> keras.Layer:
        given: Any = self.stand_in(entry)
        self.record("custom", "Takes this layer from `custom_objects`", entry.name)
        if isinstance(given, keras.Layer):
            return given
        if not inspect.isclass(given):
            arguments = entry.config.get("arguments") if entry.kind == "Lambda" else None
            return keras.layers.Lambda(given, arguments=arguments, name=self.free_name(entry.name))
        if given.__module__.startswith("keras.") and entry.kind != "Lambda":
            return self._made(entry, given, self._in_keras_2(entry)[1])
        own = {} if entry.kind == "Lambda" else entry.config
        left_out = {"batch_input_shape", "input_dtype", "dtype"}
        config = {key: value for key, value in own.items() if key not in left_out}
        old = [
            key for key in config if key.endswith("activation") and config[key] == "hard_sigmoid"
        ]
        config |= dict.fromkeys(old, legacy_hard_sigmoid)
        return given.from_config(config | {"name": self.free_name(entry.name)})  # type: ignore[attr-defined]

    def layer(self, entry: Entry, prefix: str = "", **changed: Any) -> keras.Layer:
        kind, config = self._in_keras_2(entry)
        mark = _LATE_ARRIVALS.get(kind)
        if kind not in KNOWN or (mark and not (self.writer.is_tf_keras and mark in config)):
            is_code = kind == "Lambda"
            raise entry.refusal("holds code, which is never run" if is_code else "is not known")
        self._check_windows(entry, kind, config)
        kind, config = self._in_keras_3(entry, kind, config)
        cls: Any = BlockLSTM if kind == "BlockLSTM" else getattr(keras.layers, kind)
        return self._made(entry, cls, config | changed, prefix)

    def _made(
        self, entry: Entry, cls: Any, config: dict[str, Any], prefix: str = ""
    ) -> keras.Layer:
        accepted = {
            name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters
        }
        options: dict[str, Any] = {}
        for key, value in config.items():
            if key.endswith(tuple(_TRAINING_MODULES)):
                found = value and self._training_option(entry, key, value)
                options |= {key: found} if found and key in accepted else {}
            elif key in _OF_TRAINING:
                if value:
                    self.record(
                        "training", f"Leaves out `{key}`, which acts in training", entry.name
                    )
            elif key in ("activation", "recurrent_activation"):
                options[key] = self.activation(entry, value)
            elif key == "dtype":
                name = value["config"]["name"] if isinstance(value, dict) else value
                options[key] = name if name in _FLOATS else None
            elif key in accepted and not _holds_dict(value):
                options[key] = value
            elif key not in _NEUTRAL or value != _NEUTRAL[key]:
                raise entry.refusal(f"has {key}={value!r}, which has no counterpart in Keras 3")
        is_trainable = options.pop("trainable", True)  # which not every constructor takes
        layer = cls(**options | {"name": self.free_name(prefix + entry.name)})
        layer.trainable = is_trainable
        return layer

    def _in_keras_2(self, entry: Entry) -> tuple[str, dict[str, Any]]:
        kind, config = entry.kind, entry.config
        if kind == "Merge":
            if config.get("mode_type", "raw") != "raw" or config["mode"] not in _OLD_MERGES:
                raise entry.refusal("has a mode that is code, or that Keras 3 lacks")
            axes = {"concat": {"axis": config["concat_axis"]}, "dot": {"axes": config["dot_axes"]}}
            return _OLD_MERGES[config["mode"]], axes.get(config["mode"], {})
        if self.writer.number < (2,):
            kind, config = keras1.upgraded(kind, config)
        left_out = (_OF_SPEED | _OF_THE_INPUT) - ({"input_dim"} if kind == "Embedding" else set())
        return kind, {key: value for key, value in config.items() if key not in left_out}

    def _in_keras_3(self, entry: Entry, kind: str, config: Any) -> tuple[str, dict[str, Any]]:
        if kind in RECURRENT:
            return self._recurrent(entry, kind, config)
        if kind.startswith("SpatialDropout"):
            config.pop("noise_shape", None)  # which it works out itself
        if kind == "LeakyReLU":
            config["negative_slope"] = config.pop("alpha")
        if kind == "ThresholdedReLU":
            kind, config["threshold"] = "ReLU", config.pop("theta")
        if kind == "BatchNormalization" and len(axes := keras.tree.flatten(config["axis"])) == 1:
            config["axis"] = axes[0]
        return kind, config

    def _recurrent(self, entry: Entry, kind: str, config: Any) -> tuple[str, dict[str, Any]]:
        config.pop("zero_output_for_mask", None)  # which `PaddedSteps` sees to
        if kind.endswith("GRU"):
            return "GRU", {"reset_after": kind == "CuDNNGRU"} | config
        if kind == "SimpleRNN" or not config.get("use_bias", True):
            return kind, config
        if config.get("dropout") or config.get("recurrent_dropout"):
            self.record("training", "Drops the same features for all gates in training", entry.name)
        own = {k: v for k, v in config.items() if k not in ("use_bias", "unit_forget_bias")}
        return "BlockLSTM", own | {"forget_bias": 0}

    def _check_windows(self, entry: Entry, kind: str, config: dict[str, Any]) -> None:
        if config.get("interpolation", "nearest") != "nearest":
            raise entry.refusal(
                "interpolates, which different releases of Keras did in different ways"
            )
        if self.writer.is_theano and kind in WINDOWS and config["padding"] == "same":
            sizes, strides = (
                keras.tree.flatten(config.get(k, 0)) for k in ("kernel_size", "strides")
            )
            if not all(size % 2 for size in sizes) or set(strides) != {1}:
                raise entry.refusal("has the padding 'same' of Theano, which differs from today's")

    def activation(self, entry: Entry, given: Any) -> Any:
        if isinstance(given, dict):
            return self.layer(Entry.of(given))
        if (found := self.custom_objects.get(given) or _ACTIVATIONS.get(given or "linear")) is None:
            raise entry.refusal(
                f"has the unknown activation {given!r}",
                f"Pass that function to `import_model`, as `custom_objects={{{given!r}: ...}}`.",
            )
        return found

    def _training_option(self, entry: Entry, key: str, value: Any) -> Any:
        """Keras's own `deserialize` would import whatever module the file names."""
        role = key.rpartition("_")[2]
        module = _TRAINING_MODULES[role]
        value = keras1.training_option(key, value) if self.writer.number < (2,) else value
        spec: Any = {"class_name": value, "config": {}} if isinstance(value, str) else value
        name, options = spec["class_name"], spec.get("config") or {}
        cls = self.custom_objects.get(name) or vars(module).get(name)
        if isinstance(cls, type):
            accepted = inspect.signature(cls).parameters
            try:
                return cls(**{k: v for k, v in options.items() if k in accepted})
            except (TypeError, ValueError):
                pass
        self.record("training", f"Leaves out the unknown {role} {name!r}", entry.name)
        return None


def _holds_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_holds_dict, value)))
