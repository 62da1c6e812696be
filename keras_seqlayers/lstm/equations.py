"""One LSTM step and its derivative. Any leading axes work, so a whole sequence does too."""

from dataclasses import dataclass
from typing import NamedTuple

from keras import activations, ops

from keras_seqlayers.lstm.slopes import SLOPES, Function
from keras_seqlayers.types import Tensor


class State(NamedTuple):
    h: Tensor
    c: Tensor


class Gates(NamedTuple):
    """The seven outputs of TensorFlow's op, in its order."""

    i: Tensor
    cs: Tensor
    f: Tensor
    o: Tensor
    ci: Tensor
    co: Tensor
    h: Tensor


@dataclass(frozen=True)
class Form:
    """The options of a step that are no tensors."""

    clip: float | None = None
    activation: Function = activations.tanh
    gate: Function = activations.sigmoid

    @property
    def has_slopes(self) -> bool:
        """Whether `step_gradient` knows it. If not, the backend must differentiate the step."""
        return self.activation in SLOPES and self.gate in SLOPES


class Cell(NamedTuple):
    """All that a step needs besides its input and state.

    The two kernels have the dtype of the products. The rest has the dtype of the state, which
    under mixed precision is wider.
    """

    kernel: Tensor
    recurrent_kernel: Tensor
    bias: Tensor  # includes the forget bias
    peephole: Tensor | None = None
    recurrent_keep: Tensor | None = None  # the (batch, units) factors of recurrent dropout
    form: Form = Form()

    @property
    def weights(self) -> list[Tensor]:
        return [weight for weight in self[:4] if weight is not None]


def product(cell: Cell, left: Tensor, right: Tensor) -> Tensor:
    """A matrix product in the kernels' precision, returned in the state's."""
    narrow = cell.kernel.dtype
    return ops.cast(ops.matmul(ops.cast(left, narrow), ops.cast(right, narrow)), cell.bias.dtype)


def dropped(cell: Cell, h: Tensor) -> Tensor:
    return h if cell.recurrent_keep is None else h * cell.recurrent_keep


def project(cell: Cell, x: Tensor) -> Tensor:
    """The input's part of the pre-activations."""
    return product(cell, x, cell.kernel) + cell.bias


def next_gates(cell: Cell, projected: Tensor, state: State) -> Gates:
    z = projected + product(cell, dropped(cell, state.h), cell.recurrent_kernel)
    return step(cell, z, state.c)


def step(cell: Cell, z: Tensor, c: Tensor) -> Gates:
    """The gates for pre-activations `z` and the previous cell state `c`."""
    activation, gate = cell.form.activation, cell.form.gate
    z_i, z_f, z_c, z_o = ops.split(z, 4, axis=-1)
    if cell.peephole is not None:
        z_i, z_f = z_i + cell.peephole[0] * c, z_f + cell.peephole[1] * c
    i, f, ci = gate(z_i), gate(z_f), activation(z_c)
    cs = cell_state(cell, i, f, ci, c)
    if cell.peephole is not None:
        z_o = z_o + cell.peephole[2] * cs
    o, co = gate(z_o), activation(cs)
    return Gates(i, cs, f, o, ci, co, o * co)


def cell_state(cell: Cell, i: Tensor, f: Tensor, ci: Tensor, c: Tensor) -> Tensor:
    cs, clip = i * ci + f * c, cell.form.clip
    return cs if clip is None else ops.clip(cs, -clip, clip)


def step_gradient(cell: Cell, gates: Gates, c: Tensor, upstream: State) -> tuple[Tensor, Tensor]:
    """The gradients of a step's `z` and previous `c`, from those of its `h` and `cs`."""
    i, cs, f, o, ci, co, _ = gates
    slope, gate_slope = SLOPES[cell.form.activation], SLOPES[cell.form.gate]
    dz_o = upstream.h * co * gate_slope(o)
    dcs = upstream.c + upstream.h * o * slope(co)
    if cell.peephole is not None:
        dcs = dcs + dz_o * cell.peephole[2]
    if cell.form.clip is not None:
        dcs = ops.where(ops.abs(cs) < cell.form.clip, dcs, 0)
    dz_i, dz_f, dz_c = dcs * ci * gate_slope(i), dcs * c * gate_slope(f), dcs * i * slope(ci)
    dc = dcs * f
    if cell.peephole is not None:
        dc = dc + dz_i * cell.peephole[0] + dz_f * cell.peephole[1]
    return ops.concatenate([dz_i, dz_f, dz_c, dz_o], axis=-1), dc


def weight_gradients(cell: Cell, x: Tensor, before: State, cs: Tensor, dz: Tensor) -> list[Tensor]:
    """The gradients of the kernels, bias and peephole over a sequence, each in one reduction."""
    c, cs, dz = (ops.reshape(value, (-1, value.shape[-1])) for value in (before.c, cs, dz))
    # Transposed before they are flattened, or XLA would pick a slower kernel for the product.
    gradients = [
        product(cell, ops.reshape(ops.transpose(inputs, (2, 0, 1)), (inputs.shape[-1], -1)), dz)
        for inputs in (x, dropped(cell, before.h))
    ]
    gradients.append(ops.sum(dz, axis=0))
    if cell.peephole is not None:
        dz_i, dz_f, _, dz_o = ops.split(dz, 4, axis=-1)
        terms = (dz_i * c, dz_f * c, dz_o * cs)
        gradients.append(ops.stack([ops.sum(term, axis=0) for term in terms]))
    return gradients


def select(real: Tensor | None, value: Tensor, otherwise: Tensor = 0) -> Tensor:
    """`value` at real steps. A selection rather than a product, since padding may be NaN."""
    return value if real is None else ops.where(real, value, otherwise)


def widened(cell: Cell, x: Tensor) -> tuple[Cell, Tensor]:
    """In the state's precision throughout, since a CPU gains nothing from less."""
    if cell.kernel.dtype == cell.bias.dtype:
        return cell, x
    x, kernel, recurrent = (ops.cast(each, cell.bias.dtype) for each in (x, *cell[:2]))
    return cell._replace(kernel=kernel, recurrent_kernel=recurrent), x
