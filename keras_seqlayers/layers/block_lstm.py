"""The LSTM of TensorFlow's BlockLSTM op, as a Keras layer."""

from types import SimpleNamespace
from typing import Any

import keras
from keras import initializers, ops

from keras_seqlayers import export, internals, lstm
from keras_seqlayers.layers import lstm_checks as checks
from keras_seqlayers.layers.lstm_base import LSTMBase
from keras_seqlayers.layers.sequence_layer import SequenceLayer
from keras_seqlayers.padding.masks import attach_mask, check_mask, combine
from keras_seqlayers.padding.masks.formats import (
    AXES,
    check_data_format,
    length_mask,
    mask_format,
    reformat,
    reformat_shape,
)
from keras_seqlayers.padding.plan.alignment import require_axes
from keras_seqlayers.padding.plan.given_masks import narrowing
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Spec, Step
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Shape, Tensor


@register
class BlockLSTM(LSTMBase, SequenceLayer):
    """An LSTM with the options and outputs of TensorFlow's `BlockLSTM` op.

    With `z = x @ kernel + h @ recurrent_kernel + bias` cut in four, a step computes:

        i  = sigmoid(z_i + peephole[0] * c)
        f  = sigmoid(z_f + peephole[1] * c + forget_bias)
        ci = tanh(z_c)
        cs = clip(i * ci + f * c)    # the next c
        o  = sigmoid(z_o + peephole[2] * cs)
        co = tanh(cs)
        h  = o * co

    At a masked step the state is held and every output is zero.

    Two defaults differ from those of `keras.layers.LSTM`. `return_sequences` is True. And
    `forget_bias=1` is added at every step, where Keras starts that part of `bias` at 1. The
    weights have Keras's layout, so with `forget_bias=0` this layer takes an `LSTM`'s as they are.

    Args:
        units: Size of the state and of the output.
        activation: Takes the place of tanh above.
        recurrent_activation: Takes the place of the sigmoid.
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
        **kwargs: `kernel_initializer`, `recurrent_initializer`, `bias_initializer` and
            `peephole_initializer`, each also with a `_regularizer` and a `_constraint`, as in
            `keras.layers.LSTM`; and the arguments of any layer.

    Call arguments:
        sequences: (batch, time, features), or as `data_format` says.
        initial_state: `[h, c]`, each (batch, units). Zeros by default.
        mask: (batch, time), or (time, batch) for `"time_major"`. False at padding.
        sequence_length: How many steps count: one integer, or one for each row, as (batch,) or
            (batch, 1). It combines with the mask, and the output carries the result. A number or
            NumPy array outside 0 to time is an error; a tensor is clipped to that range.
        training: Whether dropout applies.

    Returns:
        `h` at every step, as (batch, time, units) or as `data_format` says, with the mask. Without
        `return_sequences` it is the final `h`, (batch, units), and with `return_gates` a dict of
        seven sequences. With `return_state` the result is `(output, h, c)`.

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
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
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
        **kwargs: Any,
    ) -> None:
        super().__init__(
            units,
            activation=activation,
            recurrent_activation=recurrent_activation,
            forget_bias=forget_bias,
            cell_clip=cell_clip,
            use_peephole=use_peephole,
            dropout=dropout,
            recurrent_dropout=recurrent_dropout,
            seed=seed,
            **kwargs,
        )
        if return_gates and not return_sequences:
            raise ValueError(
                "`return_gates=True` needs `return_sequences=True`, since the gates are "
                "sequences. Received: return_sequences=False"
            )
        self.return_sequences = bool(return_sequences)
        self.return_state = bool(return_state)
        self.return_gates = bool(return_gates)
        self.go_backwards = bool(go_backwards)
        self.stateful = bool(stateful)
        self.data_format = check_data_format(data_format)
        has_extras = self.use_peephole or self.recurrent_dropout or return_gates
        is_plain = self._form == lstm.Form() and not has_extras
        self.supports_jit = not (is_plain and lstm.rules_out_xla())
        # Out of Keras's sight, so that the state is no weight and a stateful layer can take
        # the weights of a stateless one.
        self._carried = SimpleNamespace(states=None)

    def build(self, input_shape: Shape) -> None:
        _, batch, features = checks.check_sequences(input_shape, self.data_format)
        if self.stateful:
            checks.check_stateful_batch(batch, batch)
        self._add_weights(features)
        if self.stateful:
            shape, zeros = (batch, self.units), initializers.Zeros()
            self._carried.states = [
                keras.Variable(zeros, shape, self._state_dtype, False, autocast=False, name=name)
                for name in ("state_h", "state_c")
            ]

    def _input_shape(self, features: int) -> Shape:
        return reformat_shape((None, None, features), "time_major", self.data_format)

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
        if self.states is not None:
            rows, axis = self.states[0].shape[0], AXES[self.data_format][0]
            sequences = export.guard_size(sequences, axis, rows, checks.wrong_stateful_batch(rows))
            sequences = export.guard_state(self, sequences)
        sequences = ops.convert_to_tensor(sequences)  # which moves it to Keras's device
        x = reformat(sequences, self.data_format, "time_major")
        batch = ops.shape(x)[1]
        real = self._real_steps(x, mask, sequence_length)
        if self.go_backwards:
            x, real = ops.flip(x, 0), None if real is None else ops.flip(real, 0)
        if training and self.dropout:
            x = x * self._input_keep(batch)
        # Every cast comes last, since on Torch any other op may turn float64 into float32.
        x = ops.cast(x, self.compute_dtype)

        column = None if real is None else ops.expand_dims(real, -1)
        cell = self._cell(self._recurrent_keep(batch) if training else None)
        arguments = cell, x, column, self._start(initial_state, batch)
        if self.return_gates:
            sequence, state = lstm.run_with_gates(*arguments)
        else:
            wanted = lstm.Wanted(
                bool(training), self.return_sequences, self.return_state or self.stateful
            )
            sequence, state = lstm.run(*arguments, wanted)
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

    def padding_rule(self, site: Site) -> Step:
        """The layer takes padding as it comes, so it needs only to be handed the mask."""
        batch_axis, time_axis = AXES[self.data_format]
        require_axes(site, site.x, batch_axis, [time_axis])
        lengths = site.kwargs.get("sequence_length")
        within = None if lengths is None else narrowing(site, site.x, [batch_axis, time_axis])
        if within:
            within.after.timelines[time_axis].is_from_lengths = True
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
        return {
            **super().get_config(),
            "return_sequences": self.return_sequences,
            "return_state": self.return_state,
            "return_gates": self.return_gates,
            "go_backwards": self.go_backwards,
            "stateful": self.stateful,
            "data_format": self.data_format,
        }
