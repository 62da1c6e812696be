"""The base of `BlockLSTM` and `BlockLSTMCell`."""

from typing import Any

import keras
import numpy as np
from keras import activations, constraints, initializers, ops, regularizers

from keras_seqlayers import lstm
from keras_seqlayers.layers import lstm_checks as checks
from keras_seqlayers.lstm.tf_layout import keras_weights
from keras_seqlayers.saved_format import VersionedLayer
from keras_seqlayers.types import Shape, Tensor

_WEIGHT_PREFIXES = ("kernel", "recurrent", "bias", "peephole")
_WEIGHT_OPTIONS = {
    "initializer": initializers,
    "regularizer": regularizers,
    "constraint": constraints,
}


class LSTMBase(VersionedLayer):
    """The options and the weights of a step."""

    _is_cell = False

    def __init__(
        self,
        units: int,
        *,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        peephole_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        peephole_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        peephole_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        checks.refuse_foreign_arguments(type(self).__name__, kwargs, self._is_cell)
        super().__init__(**kwargs)
        self.units = checks.check_units(units)
        self.activation = activations.get(activation)
        self.recurrent_activation = activations.get(recurrent_activation)
        self.forget_bias = checks.check_number("forget_bias", forget_bias)
        self.cell_clip = None if cell_clip is None else checks.check_number("cell_clip", cell_clip)
        self.use_peephole = bool(use_peephole)
        self.dropout = checks.check_rate("dropout", dropout)
        self.recurrent_dropout = checks.check_rate("recurrent_dropout", recurrent_dropout)
        self.seed = seed
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.recurrent_initializer = initializers.get(recurrent_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.peephole_initializer = initializers.get(peephole_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.recurrent_regularizer = regularizers.get(recurrent_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.peephole_regularizer = regularizers.get(peephole_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.recurrent_constraint = constraints.get(recurrent_constraint)
        self.bias_constraint = constraints.get(bias_constraint)
        self.peephole_constraint = constraints.get(peephole_constraint)
        if self.dropout or self.recurrent_dropout:
            self.seed_generator = keras.random.SeedGenerator(seed)

    def _add_weights(self, features: int | None) -> None:
        width = 4 * self.units
        self.kernel = self._add_weight("kernel", (features, width))
        self.recurrent_kernel = self._add_weight("recurrent_kernel", (self.units, width))
        self.bias = self._add_weight("bias", (width,))
        self.peephole = self._add_weight("peephole", (3, self.units)) if self.use_peephole else None

    def _add_weight(self, name: str, shape: Shape) -> Any:
        prefix = name.removesuffix("_kernel")
        options = {option: getattr(self, f"{prefix}_{option}") for option in _WEIGHT_OPTIONS}
        return self.add_weight(name=name, shape=shape, autocast="kernel" in name, **options)

    def _input_shape(self, features: int) -> Shape:
        """The shape to build with, where only the number of features is known."""
        raise NotImplementedError

    @property
    def _form(self) -> lstm.Form:
        clip = self.cell_clip if self.cell_clip and self.cell_clip > 0 else None
        return lstm.Form(clip, self.activation, self.recurrent_activation)

    @property
    def _state_dtype(self) -> str:
        # Half precision would round away the small changes that a cell state adds up.
        return "float64" if self.compute_dtype == "float64" else "float32"

    def set_tf_weights(
        self,
        w: Any,
        b: Any,
        wci: Any = None,
        wcf: Any = None,
        wco: Any = None,
        gate_order: str = "icfo",
    ) -> None:
        """Take weights as TensorFlow and Deeplearning4j store them, building the layer if need be.

        Args:
            w: (features + units, 4 * units), the input's rows first.
            b: (4 * units,).
            wci, wcf, wco: The (units,) peepholes. As in the op, they are ignored without
                `use_peephole`.
            gate_order: The order of the four blocks: `"icfo"`, or `"ifco"` for `BlockLSTMV2`.
        """
        peepholes = {"wci": wci, "wcf": wcf, "wco": wco} if self.use_peephole else {}
        weights = keras_weights(self.units, w, b, peepholes, gate_order)
        features = len(weights[0])
        if not self.built:
            self.build(self._input_shape(features))
        if features != self.kernel.shape[0]:
            raise ValueError(
                f"`w` must have features + units = {self.kernel.shape[0]} + {self.units} rows. "
                f"Received: w.shape={(features + self.units, 4 * self.units)}"
            )
        self.set_weights(weights)

    def _input_keep(self, batch: Any) -> Tensor | None:
        """Newly drawn factors for the features of `x`, if the layer has that dropout."""
        return self._keep_factors(self.dropout, (batch, self.kernel.shape[0]), self.compute_dtype)

    def _recurrent_keep(self, batch: Any) -> Tensor | None:
        """The same for those of `h`."""
        return self._keep_factors(self.recurrent_dropout, (batch, self.units), self._state_dtype)

    def _keep_factors(self, rate: float, shape: Shape, dtype: str) -> Tensor | None:
        if not rate:
            return None
        factors = keras.random.dropout(ops.ones(shape, dtype), rate, seed=self.seed_generator)
        return ops.cast(factors, dtype)

    def _cell(self, recurrent_keep: Tensor | None) -> lstm.Cell:
        wide = self._state_dtype
        bias = ops.cast(self.bias.value, wide)
        if self.forget_bias:
            bias = bias + ops.convert_to_tensor(
                np.repeat([0, self.forget_bias, 0, 0], self.units), wide
            )
        return lstm.Cell(
            kernel=ops.cast(self.kernel.value, self.compute_dtype),
            recurrent_kernel=ops.cast(self.recurrent_kernel.value, self.compute_dtype),
            bias=ops.cast(bias, wide),
            peephole=None if self.peephole is None else ops.cast(self.peephole.value, wide),
            recurrent_keep=recurrent_keep,
            form=self._form,
        )

    def get_config(self) -> dict[str, Any]:
        config = {
            "units": self.units,
            "activation": activations.serialize(self.activation),
            "recurrent_activation": activations.serialize(self.recurrent_activation),
            "forget_bias": self.forget_bias,
            "cell_clip": self.cell_clip,
            "use_peephole": self.use_peephole,
            "dropout": self.dropout,
            "recurrent_dropout": self.recurrent_dropout,
            "seed": self.seed,
        }
        for prefix in _WEIGHT_PREFIXES:
            for option, module in _WEIGHT_OPTIONS.items():
                config[f"{prefix}_{option}"] = module.serialize(getattr(self, f"{prefix}_{option}"))
        return {**super().get_config(), **config}
