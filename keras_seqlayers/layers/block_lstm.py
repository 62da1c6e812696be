"""The LSTM of TensorFlow's BlockLSTM op, as a Keras layer."""

from types import SimpleNamespace
from typing import Any

import keras
from keras import constraints, initializers, ops, regularizers

from keras_seqlayers import export, internals, lstm
from keras_seqlayers.layers import lstm_checks as checks
from keras_seqlayers.layers.sequence_layer import SequenceLayer
from keras_seqlayers.lstm.tf_layout import keras_weights
from keras_seqlayers.padding.formats import (
    AXES,
    check_data_format,
    length_mask,
    mask_format,
    reformat,
    reformat_shape,
)
from keras_seqlayers.padding.given_masks import narrowing
from keras_seqlayers.padding.masks import attach_mask, check_mask, combine
from keras_seqlayers.padding.meeting import require_axes
from keras_seqlayers.padding.steps import Call, Fill, Needs, Site, Spec, Step
from keras_seqlayers.padding.timelines import Layout
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Shape, Tensor

_WEIGHT_PREFIXES = ("kernel", "recurrent", "bias", "peephole")
_WEIGHT_OPTIONS = {
    "initializer": initializers,
    "regularizer": regularizers,
    "constraint": constraints,
}


@register
class BlockLSTM(SequenceLayer):
    """An LSTM with the options and outputs of TensorFlow's `BlockLSTM` op.

    At a masked step the state is held and every output is zero. The weights have the layout of
    `keras.layers.LSTM`, whose weights this layer takes as they are when `forget_bias=0`.

    Args:
        units: Size of the state and of the output.
        forget_bias: Added to the forget gate at every step. It is not part of `bias`.
        cell_clip: Limits the cell state to this size. None, 0 or below is off.
        use_peephole: Whether the gates see the cell state, through a (3, units) weight.
        return_sequences: Whether to return `h` at every step, or only the final one.
        return_state: Whether to append the final `h` and `c` to the output.
        return_gates: Whether the output is a dict of all seven of the op's outputs:
            `i`, `cs`, `f`, `o`, `ci`, `co` and `h`. Needs `return_sequences`.
        go_backwards: Whether to run from the last step to the first. The output and its mask
            stay in that reversed order.
        stateful: Whether each call starts from the state that the previous one left.
        dropout: Fraction of the input features to drop, the same ones at every step.
        recurrent_dropout: The same for `h` as it feeds back.
        seed: Seed for dropout.
        data_format: `"channels_last"`, `"channels_first"` or `"time_major"`.
        kernel_initializer: With the other initializers, regularizers and constraints, as in
            `keras.layers.LSTM`.

    Call arguments:
        sequences: (batch, time, features), or as `data_format` says.
        initial_state: `[h, c]`, each (batch, units). Zeros by default.
        mask: (batch, time), or (time, batch) for `"time_major"`. False at padding.
        sequence_length: How many steps count: one integer, or one for each row. It combines
            with the mask, and the output carries the result. A number or NumPy array outside
            0 to time is an error; a tensor is clipped to that range.
        training: Whether dropout applies.

    Example:
        >>> x = np.ones((2, 5, 3))
        >>> y, h, c = BlockLSTM(4, return_state=True)(x, sequence_length=[5, 2])
        >>> tuple(y.shape), tuple(h.shape)
        ((2, 5, 4), (2, 4))
    """

    _attaches_masks = True  # not inside a wrapper, which keeps the masks itself

    def __init__(
        self,
        units: int,
        *,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        return_sequences: bool = True,
        return_state: bool = False,
        return_gates: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        data_format: str = "channels_last",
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
        super().__init__(**kwargs)
        if return_gates and not return_sequences:
            raise ValueError(
                "`return_gates=True` needs `return_sequences=True`, since the gates are "
                "sequences. Received: return_sequences=False"
            )
        self.units = checks.check_units(units)
        self.forget_bias = checks.check_number("forget_bias", forget_bias)
        self.cell_clip = None if cell_clip is None else checks.check_number("cell_clip", cell_clip)
        self.use_peephole = bool(use_peephole)
        self.return_sequences = bool(return_sequences)
        self.return_state = bool(return_state)
        self.return_gates = bool(return_gates)
        self.go_backwards = bool(go_backwards)
        self.stateful = bool(stateful)
        self.dropout = checks.check_rate("dropout", dropout)
        self.recurrent_dropout = checks.check_rate("recurrent_dropout", recurrent_dropout)
        self.seed = seed
        self.data_format = check_data_format(data_format)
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
        is_plain = not (self.use_peephole or self._clip or self.recurrent_dropout or return_gates)
        self.supports_jit = not (is_plain and lstm.rules_out_xla())
        # Out of Keras's sight, so that the state is no weight and a stateful layer can take
        # the weights of a stateless one.
        self._carried = SimpleNamespace(states=None)

    def build(self, input_shape: Shape) -> None:
        _, batch, features = checks.check_sequences(input_shape, self.data_format)
        if self.stateful:
            checks.check_stateful_batch(batch, batch)
        width = 4 * self.units
        self.kernel = self._add_weight("kernel", (features, width))
        self.recurrent_kernel = self._add_weight("recurrent_kernel", (self.units, width))
        self.bias = self._add_weight("bias", (width,))
        self.peephole = self._add_weight("peephole", (3, self.units)) if self.use_peephole else None
        if self.stateful:
            shape, zeros = (batch, self.units), initializers.Zeros()
            self._carried.states = [
                keras.Variable(zeros, shape, self._state_dtype, False, autocast=False, name=name)
                for name in ("state_h", "state_c")
            ]

    def _add_weight(self, name: str, shape: Shape) -> Any:
        prefix = name.removesuffix("_kernel")
        options = {option: getattr(self, f"{prefix}_{option}") for option in _WEIGHT_OPTIONS}
        return self.add_weight(name=name, shape=shape, autocast="kernel" in name, **options)

    @property
    def _clip(self) -> float | None:
        return self.cell_clip if self.cell_clip and self.cell_clip > 0 else None

    @property
    def _state_dtype(self) -> str:
        # Half precision would round away the small changes that a cell state adds up.
        return "float64" if self.compute_dtype == "float64" else "float32"

    @property
    def states(self) -> list[Any] | None:
        """The `[h, c]` variables of a built, stateful layer."""
        return self._carried.states

    @property
    def variables(self) -> list[Any]:
        # JAX carries only these from one compiled call to the next.
        return super().variables + (self.states or [])

    def reset_state(self, states: list[Any] | None = None) -> None:
        """Set the state of a stateful layer to `states=[h, c]`, or to zeros."""
        if states is not None:
            if self.states is None:
                raise ValueError(
                    "`states` can be set only on a built layer with `stateful=True`. "
                    f"Received: a layer with built={self.built}, stateful={self.stateful}"
                )
            checks.check_state("states", states, *self.states[0].shape)
        for index, variable in enumerate(self.states or []):
            variable.assign(ops.zeros(variable.shape) if states is None else states[index])

    reset_states = reset_state  # Keras's recurrent layers answer to both names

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
            self.build(reformat_shape((None, None, features), "time_major", self.data_format))
        if features != self.kernel.shape[0]:
            raise ValueError(
                f"`w` must have features + units = {self.kernel.shape[0]} + {self.units} rows. "
                f"Received: w.shape={(features + self.units, 4 * self.units)}"
            )
        self.set_weights(weights)

    def call(
        self,
        sequences: Tensor,
        initial_state: list[Tensor] | None = None,
        mask: Tensor = None,
        sequence_length: Any = None,
        training: bool | None = False,
        sequences_mask: Tensor = None,  # Keras's name for the mask beside other tensor arguments
    ) -> Any:
        mask = self.mask_on(sequences, sequences_mask if mask is None else mask)
        self._check_call(sequences, initial_state, mask, sequence_length)
        if self.stateful:
            sequences = export.guard_state(self, sequences)
        sequences = ops.convert_to_tensor(sequences)  # which moves it to Keras's device
        x = reformat(sequences, self.data_format, "time_major")
        _, batch, features = ops.shape(x)
        real = self._real_steps(x, mask, sequence_length)
        if self.go_backwards:
            x, real = ops.flip(x, 0), None if real is None else ops.flip(real, 0)
        if training and self.dropout:
            x = x * self._keep_factors(self.dropout, (batch, features), self.compute_dtype)
        # Every cast comes last, since on Torch any other op may turn float64 into float32.
        x = ops.cast(x, self.compute_dtype)

        column = None if real is None else ops.expand_dims(real, -1)
        arguments = self._cell(batch, training), x, column, self._start(initial_state, batch)
        if self.return_gates:
            sequence, state = lstm.run_with_gates(*arguments)
        else:
            needs = lstm.Needs(
                bool(training), self.return_sequences, self.return_state or self.stateful
            )
            sequence, state = lstm.run(*arguments, needs)
        for variable, value in zip(self.states or [], state, strict=False):
            variable.assign(ops.stop_gradient(value))

        if self.return_gates:
            output = {name: self._output(y, real) for name, y in sequence._asdict().items()}
        elif self.return_sequences:
            output = self._output(sequence, real)
        else:
            output = ops.cast(state.h, self.compute_dtype)
        if not self.return_state:
            return output
        return output, *(ops.cast(value, self.compute_dtype) for value in state)

    def _check_call(self, sequences: Tensor, state: Any, mask: Tensor, lengths: Any) -> None:
        shape = tuple(sequences.shape)
        steps, batch, _ = checks.check_sequences(shape, self.data_format, self.kernel.shape[0])
        check_mask(mask, shape, self.data_format)
        if state is not None:
            checks.check_state("initial_state", state, batch, self.units)
        if self.states is not None:
            checks.check_stateful_batch(self.states[0].shape[0], batch)
        if lengths is not None:
            checks.check_lengths(lengths, steps, batch)

    def _real_steps(self, x: Tensor, mask: Tensor, lengths: Any) -> Tensor | None:
        """The mask and the lengths combined, as (time, batch)."""
        if mask is not None:
            mask = reformat(ops.cast(mask, "bool"), mask_format(self.data_format), "time_major")
        steps, batch, _ = ops.shape(x)
        return (
            mask
            if lengths is None
            else combine(ops.transpose(length_mask(lengths, batch, steps)), mask)
        )

    def _keep_factors(self, rate: float, shape: Shape, dtype: str) -> Tensor:
        factors = keras.random.dropout(ops.ones(shape, dtype), rate, seed=self.seed_generator)
        return ops.cast(factors, dtype)

    def _cell(self, batch: Any, training: bool | None) -> lstm.Cell:
        wide, keep = self._state_dtype, None
        if training and self.recurrent_dropout:
            keep = self._keep_factors(self.recurrent_dropout, (batch, self.units), wide)
        bias = ops.cast(self.bias.value, wide)
        if self.forget_bias:
            offsets = ops.convert_to_tensor([[0.0], [self.forget_bias], [0.0], [0.0]], wide)
            bias = ops.reshape(ops.reshape(bias, (4, self.units)) + offsets, (-1,))
        return lstm.Cell(
            kernel=ops.cast(self.kernel.value, self.compute_dtype),
            recurrent_kernel=ops.cast(self.recurrent_kernel.value, self.compute_dtype),
            bias=ops.cast(bias, wide),
            peephole=None if self.peephole is None else ops.cast(self.peephole.value, wide),
            recurrent_keep=keep,
            clip=self._clip,
        )

    def _start(self, initial_state: list[Tensor] | None, batch: Any) -> lstm.State:
        given = self.states if initial_state is None else initial_state
        if given is None:
            zeros = ops.zeros((batch, self.units), self._state_dtype)
            return lstm.State(zeros, zeros)
        # A copy, since Torch assigns to the state variables in place before the backward pass.
        return lstm.State(*(ops.cast(ops.copy(value), self._state_dtype) for value in given))

    def _output(self, sequence: Tensor, real: Tensor | None) -> Tensor:
        sequence = reformat(ops.cast(sequence, self.compute_dtype), "time_major", self.data_format)
        if real is None or not self._attaches_masks:
            return sequence
        return attach_mask(sequence, reformat(real, "time_major", mask_format(self.data_format)))

    def follow_time(self, site: Site) -> Step:
        """The layer takes padding as it comes, so it needs only to be handed the mask."""
        batch_axis, time_axis = AXES[self.data_format]
        require_axes(site, site.x, batch_axis, [time_axis])
        lengths = site.kwargs.get("sequence_length")
        within = None if lengths is None else narrowing(site, site.x, [batch_axis, time_axis])
        layout = Layout(within.after.axes if within else site.x.layout.axes)
        if self.go_backwards:
            layout = layout.home
        steps = layout.timelines.get(time_axis)
        sequence = layout.at({time_axis: steps.flipped}) if steps and self.go_backwards else layout
        gives = keras.tree.flatten(self._like_output(sequence, layout.rows_only(2)))
        if not layout.is_padded:
            return Step(gives, needs=Needs.NOTHING)

        def run(call: Call) -> Any:
            if within:
                given = call.values[lengths] if isinstance(lengths, Spec) else lengths
                sizes = [ops.shape(call.x)[axis] for axis in within.axes]
                checks.check_lengths(given, *(n if type(n) is int else None for n in sizes[::-1]))
                within.apply(call.run, length_mask(given, *sizes))
            quiet = internals.without_masks(call.site.op, _attaches_masks=False)
            outputs = call(op=quiet, mask=call.run.keras_mask(layout), sequence_length=None)
            for output, its_layout in zip(keras.tree.flatten(outputs), gives, strict=True):
                call.run.note_zeroed(output, its_layout)
            return outputs

        takes = {site.x: within.before if within else layout}
        return Step(gives, run, takes, Fill.ANYTHING, Needs.KERAS_MASK)

    def _like_output(self, sequence: Any, state: Any) -> Any:
        """The structure that `call` returns, holding these two values."""
        output = dict.fromkeys(lstm.Gates._fields, sequence) if self.return_gates else sequence
        output = output if self.return_sequences else state
        return (output, state, state) if self.return_state else output

    def compute_mask(self, sequences: Tensor, mask: Tensor) -> Any:
        if isinstance(mask, keras.KerasTensor):
            return None  # `__call__` gives symbolic outputs theirs
        if mask is not None and self.return_sequences:
            mask = ops.cast(mask, "bool")
            if self.go_backwards:
                mask = ops.flip(mask, AXES[mask_format(self.data_format)][1])
        return self._like_output(mask, None)

    def compute_output_shape(self, input_shape: Shape) -> Any:
        steps, batch, _ = checks.check_sequences(input_shape, self.data_format)
        sequence = reformat_shape((steps, batch, self.units), "time_major", self.data_format)
        return self._like_output(sequence, (batch, self.units))

    def compute_output_spec(
        self,
        sequences: Tensor,
        initial_state: list[Tensor] | None = None,
        mask: Tensor = None,
        sequence_length: Any = None,
        **_: Any,
    ) -> Any:
        self._check_call(sequences, initial_state, mask, sequence_length)
        return super().compute_output_spec(sequences)

    def get_config(self) -> dict[str, Any]:
        config = {
            "units": self.units,
            "forget_bias": self.forget_bias,
            "cell_clip": self.cell_clip,
            "use_peephole": self.use_peephole,
            "return_sequences": self.return_sequences,
            "return_state": self.return_state,
            "return_gates": self.return_gates,
            "go_backwards": self.go_backwards,
            "stateful": self.stateful,
            "dropout": self.dropout,
            "recurrent_dropout": self.recurrent_dropout,
            "seed": self.seed,
            "data_format": self.data_format,
        }
        for prefix in _WEIGHT_PREFIXES:
            for option, module in _WEIGHT_OPTIONS.items():
                config[f"{prefix}_{option}"] = module.serialize(getattr(self, f"{prefix}_{option}"))
        return {**super().get_config(), **config}
