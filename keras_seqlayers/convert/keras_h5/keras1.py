"""From the layers of Keras 1 to those of Keras 2."""

import re
from typing import Any

import numpy as np

_CLASSES = {
    **{f"{old}{n}D": f"Conv{n}D" for old in ("Convolution", "AtrousConvolution") for n in (1, 2)},
    "TimeDistributedDense": "Dense",
}
_OPTIONS = {
    "output_dim": "units",
    "inner_activation": "recurrent_activation",
    "init": "kernel_initializer",
    "inner_init": "recurrent_initializer",
    "gamma_init": "gamma_initializer",
    "beta_init": "beta_initializer",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "bias": "use_bias",
    "p": "rate",
    "sigma": "stddev",
    "nb_filter": "filters",
    "filter_length": "kernel_size",
    "pool_length": "pool_size",
    "length": "size",
    "border_mode": "padding",
    "atrous_rate": "dilation_rate",
    **dict.fromkeys(("subsample", "subsample_length", "stride"), "strides"),
    **{
        f"{old}_{option}": f"{new}_{option}"
        for old, new in (("W", "kernel"), ("U", "recurrent"), ("b", "bias"))
        for option in ("regularizer", "constraint")
    },
}
_FORMATS = {"tf": "channels_last", "th": "channels_first"}
# For each of today's gates, its place in a file that keeps the gates apart.
_GATE_ORDERS = {"LSTM": [0, 2, 1, 3], "GRU": [0, 1, 2]}


def upgraded(kind: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class and the options. What has no counterpart is left as it is, and so refused."""
    new = {_OPTIONS.get(key, key): value for key, value in config.items()}
    for key in "consume_less", "forget_bias_init":
        new.pop(key, None)
    if "nb_row" in new:
        new["kernel_size"] = new.pop("nb_row"), new.pop("nb_col")
    if "dim_ordering" in new:
        new["data_format"] = _FORMATS[new.pop("dim_ordering")]
    if kind == "Embedding":
        new = {key.replace("kernel_", "embeddings_"): value for key, value in new.items()}
        new["output_dim"], new["word_dropout"] = new.pop("units"), new.pop("dropout", 0)
    if kind == "PReLU":
        new["alpha_initializer"] = new.pop("kernel_initializer", "zero")
    if kind == "BatchNormalization" and new.get("mode") == 0:
        del new["mode"]
    return _CLASSES.get(kind, kind), new


def training_option(option: str, value: Any) -> Any:
    """An initialiser, regulariser or constraint in the form that Keras 2 has."""
    if isinstance(value, str):
        names = {"uniform": "random_uniform", "normal": "random_normal"}
        return names.get(value, re.sub("^(zero|one)$", r"\1s", value))
    options = {{"m": "max_value"}.get(key, key): each for key, each in value.items()}
    name = options.pop("name")
    return {"class_name": "L1L2" if option.endswith("regularizer") else name, "config": options}


def gates_apart(kind: str, config: dict[str, Any]) -> int:
    """For how many gates the file has three weights each, or 1."""
    is_apart = kind in _GATE_ORDERS and config.get("consume_less") != "gpu"
    return len(_GATE_ORDERS[kind]) if is_apart else 1


def joined_gates(kind: str, arrays: list[np.ndarray]) -> list[np.ndarray]:
    gates = _GATE_ORDERS[kind]
    return [np.concatenate([arrays[3 * gate + i] for gate in gates], axis=-1) for i in range(3)]


def convolution_kernel(kernel: np.ndarray, config: dict[str, Any]) -> np.ndarray:
    """With the filters last. That of one dimension was stored with two."""
    if "nb_row" in config:
        return kernel.transpose(2, 3, 1, 0) if config["dim_ordering"] == "th" else kernel
    if kernel.shape[:2] + kernel.shape[3:] != (config["filter_length"], 1, config["nb_filter"]):
        kernel = kernel.transpose(2, 3, 1, 0)  # the first releases
    return kernel[:, 0]
