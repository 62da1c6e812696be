"""cuDNN's stack of LSTMs.

Each layer and direction has eight matrices of shape (units, inputs) and eight biases: those of the
gates i, f, c and o for the input, then those for the state.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.lowering.ops.table import op, require
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.constants import stored_array, weight
from keras_seqlayers.convert.symbolic.patterns import as_vector
from keras_seqlayers.convert.symbolic.recurrence import FINAL_C, FINAL_H, LSTM, H, is_zero
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, give_name, walk

_PARTS = 8
_SEEDS = ("seed", "seed2")
_MODES = ("rnn_mode", "input_mode", "num_proj")
_OPTIONS = {"forget_bias": 0.0, "cell_clip": None, "gate_order": "ifco", "go_backwards": False}


@dataclass(frozen=True)
class Canonical:
    """Stands for a buffer that cuDNN itself lays out, from these parts."""

    matrices: tuple[Value, ...]
    biases: tuple[Value, ...]


def _require_plain_lstm(rnn_mode: str, input_mode: str, num_proj: int) -> None:
    remedy = "save the model with cuDNN-compatible cells, which read the same checkpoint"
    require(rnn_mode == "lstm", f"its rnn_mode is {rnn_mode!r}, not 'lstm'; {remedy}")
    require(not num_proj, f"it projects its output, which BlockLSTM cannot; {remedy}")
    require(
        input_mode == "linear_input",
        f"its input_mode is {input_mode!r}, and only 'linear_input' can be imported",
    )


@op(
    "CudnnRNNCanonicalToParams",
    "CudnnRNNCanonicalToParamsV2",
    ignores=[*_SEEDS, "dropout", "direction", "num_params", "num_params_weights", *_MODES],
)
def canonical_to_params(*inputs: Value, num_params_biases: int = 0) -> Canonical:
    """Whether these are an LSTM's parts is for the op that takes them to say."""
    parts = inputs[3:]
    count = len(parts) - (num_params_biases or len(parts) // 2)
    return Canonical(parts[:count], parts[count:])


def _array(value: Value) -> np.ndarray:
    if (array := stored_array(value)) is None:
        raise RefusedError("its parameters are computed, not stored")
    return array.ravel()


def _weights(parts: list[Value], units: int) -> tuple[Value, Value]:
    """One LSTM's kernel and bias, from tensors that hold its parameters in order."""
    flat = np.concatenate([_array(part) for part in parts])
    rows, rest = divmod(flat.size - _PARTS * units, 4 * units)
    require(rows > units and not rest, "its parameters do not fit its state")
    *matrices, biases = np.split(flat, [4 * units * (rows - units), 4 * units * rows])
    kernel = np.concatenate([matrix.reshape(4 * units, -1).T for matrix in matrices])
    sources = [value for value in walk(parts) if value.op == "weight"]
    said = {source["trainable"] for source in sources}
    trainable = True if True in said else False if said == {False} else None
    key = sizes.digest([part.key for part in parts])
    made = (
        weight(f"{key}/kernel", kernel, trainable),
        weight(f"{key}/bias", biases[: 4 * units] + biases[4 * units :], trainable),
    )
    for value in made:
        value.name = sources[0].name if sources else ""
    return made


def _layers(params: Any, count: int, units: int) -> list[tuple[Value, Value]]:
    if isinstance(params, Canonical):
        fits = len(params.matrices) == len(params.biases) == _PARTS * count
        require(fits, "its parameters do not fit its state")
        spans = (slice(index * _PARTS, (index + 1) * _PARTS) for index in range(count))
        return [_weights([*params.matrices[at], *params.biases[at]], units) for at in spans]
    # Keras relies on the layout of one LSTM. Only cuDNN knows how it arranges several.
    require(
        isinstance(params, Value) and count == 1,
        f"its {count} LSTMs share a buffer whose layout only cuDNN knows; import the checkpoint "
        "that CudnnLSTM's saver wrote, which has their canonical weights",
    )
    return [_weights([params], units)]


def _reversed(x: Value, lengths: Value) -> Value:
    return build.flip(x, 1) if lengths is ABSENT else build.make("reverse_sequence", x, lengths)


@op("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3", ignores=_SEEDS)
def cudnn_rnn(
    x: Value,
    h: Value,
    c: Value,
    params: Value | Canonical,
    lengths: Value = ABSENT,
    *,
    rnn_mode: str,
    input_mode: str,
    direction: str,
    dropout: float,
    is_training: bool,
    num_proj: int = 0,
    time_major: bool = True,
    name: str,
) -> list[Value]:
    _require_plain_lstm(rnn_mode, input_mode, num_proj)
    require(x.rank == h.rank == c.rank == 3, "its input and its state are not of rank 3")
    stacked, directions = int(not time_major), 2 if direction == "bidirectional" else 1
    count, units = (sizes.same(h.shape[axis], c.shape[axis]) for axis in (stacked, 2))
    if not (isinstance(count, int) and isinstance(units, int) and count and units):
        raise RefusedError("the shape of its state is unknown; give it in `inputs=`")
    require(count % directions == 0, "its state is not one for each direction")
    # TensorFlow declares such a state to be batch-major, but hands it to cuDNN as it is.
    has_clear_state = time_major or count == 1
    require(
        has_clear_state or (is_zero(h) and is_zero(c)),
        "the order of its initial states is unclear unless time_major is true",
    )
    x = give_name(build.swap(x), f"{name}/transpose") if time_major else x
    lengths = lengths if lengths is ABSENT else as_vector(lengths)
    sizes.same(h.shape[1 - stacked], x.shape[0])

    lstms: list[LSTM] = []
    outputs: list[Value] = []
    for index, weights in enumerate(_layers(params, count, units)):
        is_backward = index % directions
        if index and not is_backward:
            x, outputs = build.concatenate(outputs, 2), []
            if dropout and is_training:
                options = {"rate": round(dropout, 6), "noise_shape": None}
                x = build.make("dropout", x, **options, name=f"{name}/dropout_{index}")
        x = build.sized(x, 2, weights[0].shape[0] - units)
        state = [ABSENT if is_zero(both) else build.take(both, index, stacked) for both in (h, c)]
        zeros = build.full((x.shape[0], units), 0, x.dtype)
        first_h, first_c = (zeros if part is ABSENT else part for part in state)
        steps = _reversed(x, lengths) if is_backward else x
        lstms.append(LSTM(steps, first_h, first_c, lengths, weights, _OPTIONS, name))
        y = lstms[-1].result(H)
        outputs.append(_reversed(y, lengths) if is_backward else y)
    y = give_name(build.concatenate(outputs, 2), name)
    finals = [build.stack([lstm.result(i) for lstm in lstms], stacked) for i in (FINAL_H, FINAL_C)]
    return [build.swap(y) if time_major else y, *(finals if has_clear_state else ())]
