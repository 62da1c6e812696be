"""One step of BlockLSTM, as a cell."""

from types import SimpleNamespace
from typing import Any

from keras import ops

from keras_seqlayers import internals
from keras_seqlayers.layers.lstm_base import LSTMBase
from keras_seqlayers.layers.lstm_checks import check_state, check_step
from keras_seqlayers.lstm.equations import State, next_gates, project
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Shape, Tensor


@register
class BlockLSTMCell(LSTMBase, internals.DropoutCell):
    """One step of `BlockLSTM`, for `keras.layers.RNN` or a loop of your own.

    It has that layer's equations and weights, so each takes the other's through `set_weights`.

    Args:
        units: Size of the state and of the output.
        **kwargs: `activation`, `recurrent_activation`, `forget_bias`, `cell_clip`, `use_peephole`,
            `dropout`, `recurrent_dropout`, `seed`, and the initializers, regularizers and
            constraints, all as for `BlockLSTM`.

    Call arguments:
        inputs: (batch, features).
        states: `[h, c]`, each (batch, units). Zeros by default.
        training: Whether dropout applies. In `keras.layers.RNN` it drops the same features at
            every step. Each call of your own draws anew.

    Returns:
        `h, [h, c]`: the output and the next states.

    Example:
        >>> cell = BlockLSTMCell(4, use_peephole=True)
        >>> y, states = cell(np.ones((2, 3)))
        >>> y, states = cell(np.ones((2, 3)), states)
        >>> tuple(y.shape), tuple(keras.layers.RNN(cell)(np.ones((2, 5, 3))).shape)
        ((2, 4), (2, 4))
    """

    _is_cell = True

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.state_size = [self.units, self.units]
        self.output_size = self.units
        # Dropout's factors, while `keras.layers.RNN` runs one sequence.
        self._held = SimpleNamespace(input_keep=None, recurrent_keep=None)

    def build(self, input_shape: Shape) -> None:
        self._add_weights(check_step(input_shape)[1])

    def _input_shape(self, features: int) -> Shape:
        return (None, features)

    def get_initial_state(self, batch_size: Any) -> list[Tensor]:
        return [ops.zeros((batch_size, size), self.compute_dtype) for size in self.state_size]

    def call(
        self, inputs: Tensor, states: list[Tensor] | None = None, training: bool | None = False
    ) -> tuple[Tensor, list[Tensor]]:
        self._check_call(inputs, states)
        batch, held, keep = ops.shape(inputs)[0], self._held, None
        if training and self.dropout:
            inputs = inputs * (
                self._input_keep(batch) if held.input_keep is None else held.input_keep
            )
        if training and self.recurrent_dropout:
            keep = (
                self._recurrent_keep(batch) if held.recurrent_keep is None else held.recurrent_keep
            )
        states = self.get_initial_state(batch) if states is None else states
        cell, state = self._cell(keep), State(*(ops.cast(x, self._state_dtype) for x in states))
        gates = next_gates(cell, project(cell, inputs), state)
        h, c = (ops.cast(value, self.compute_dtype) for value in (gates.h, gates.cs))
        return h, [h, c]

    def _check_call(self, inputs: Tensor, states: Any) -> None:
        batch, _ = check_step(inputs.shape, self.kernel.shape[0])
        if states is not None:
            check_state("states", states, batch, self.units)

    # `keras.layers.RNN` calls the first two before its loop, and the other two after it.

    def get_dropout_mask(self, step_input: Tensor) -> Tensor | None:
        self._held.input_keep = self._input_keep(ops.shape(step_input)[0])
        return self._held.input_keep

    def get_recurrent_dropout_mask(self, step_input: Tensor) -> Tensor | None:
        self._held.recurrent_keep = self._recurrent_keep(ops.shape(step_input)[0])
        return self._held.recurrent_keep

    def reset_dropout_mask(self) -> None:
        self._held.input_keep = None

    def reset_recurrent_dropout_mask(self) -> None:
        self._held.recurrent_keep = None

    def compute_output_shape(self, input_shape: Shape) -> tuple[Shape, list[Shape]]:
        shape = (check_step(input_shape)[0], self.units)
        return shape, [shape, shape]

    def compute_output_spec(
        self, inputs: Tensor, states: list[Tensor] | None = None, training: bool | None = False
    ) -> Any:
        self._check_call(inputs, states)
        return super().compute_output_spec(inputs)
