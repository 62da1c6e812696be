"""Deeplearning4j's activations in Keras's terms."""

from typing import Any

import keras

from keras_seqlayers.activations import legacy_hard_sigmoid
from keras_seqlayers.convert.dl4j.building import unsupported
from keras_seqlayers.convert.dl4j.configuration import Part
from keras_seqlayers.runtime import dl4j_activations

_FUNCTIONS = {
    **{name: name for name in ("elu", "mish", "relu", "relu6", "selu", "sigmoid", "softmax")},
    **{name: name for name in ("softplus", "softsign", "tanh")},
    "cube": dl4j_activations.cube,
    "hardsigmoid": legacy_hard_sigmoid,
    "hardtanh": "hard_tanh",
    "identity": "linear",
    "leakyrelu": dl4j_activations.slightly_leaky_relu,
    "lrelu": dl4j_activations.slightly_leaky_relu,
    "rectifiedtanh": dl4j_activations.rectified_tanh,
    "swish": "silu",
}
_DEFAULT_OPTIONS = {"elu": {"alpha": 1.0}, "lrelu": {"alpha": dl4j_activations.LEAK}}


def activation_of(part: Part, field: str = "activationFn", *, has_rows: bool = False) -> Any:
    """What a Keras layer takes as its `activation`.

    Args:
        has_rows: Whether Deeplearning4j applies it to a matrix. Only then is a softmax sure to be
            over the features.
    """
    if part.get(field) is not None:
        function = part.inner(field)
    elif field == "gateActivationFn":
        return "sigmoid"  # 0.6 has no other
    else:
        function = Part(part.fields["activationFunction"], {})
    name = function.kind.lower().removeprefix("activation")
    defaults = _DEFAULT_OPTIONS.get(name, {})
    options = {
        key: value
        for key, value in function.fields.items()
        if key != "@class" and value not in (None, defaults.get(key))
    }
    if name == "softmax" and not has_rows:
        raise unsupported("a softmax in this place")
    if name in _FUNCTIONS and not options:
        return _FUNCTIONS[name]
    if defaults and list(options) == ["alpha"]:
        with_alpha = keras.layers.ELU if name == "elu" else keras.layers.LeakyReLU
        return with_alpha(float(options["alpha"]))
    raise unsupported(f"the activation {function.kind}{f' with {options}' if options else ''}")
