"""From TensorFlow's layout of LSTM weights to Keras's."""

from typing import Any

import numpy as np
from keras import ops

KERAS_GATE_ORDER = "ifco"


def keras_weights(
    units: int, w: Any, b: Any, peepholes: dict[str, Any], gate_order: str
) -> list[np.ndarray]:
    """The kernel, the recurrent kernel, the bias and, if any are named, the stacked peepholes."""
    if not isinstance(gate_order, str) or sorted(gate_order) != sorted(KERAS_GATE_ORDER):
        raise ValueError(
            "`gate_order` must be an order of the letters i, c, f and o, such as 'icfo'. "
            f"Received: gate_order={gate_order!r}"
        )
    w = w if isinstance(w, np.ndarray) else ops.convert_to_numpy(w)  # which would copy it
    if w.ndim != 2 or w.shape[0] < units or w.shape[1] != 4 * units:
        raise ValueError(
            f"`w` must have shape (features + {units}, {4 * units}) for units={units}. "
            f"Received: w.shape={w.shape}"
        )
    blocks = np.arange(4 * units).reshape(4, units)
    columns = blocks[[gate_order.index(gate) for gate in KERAS_GATE_ORDER]].ravel()
    w = w.take(columns, axis=1)
    weights = [w[:-units], w[-units:], _vector("b", b, 4 * units)[columns]]
    if peepholes:
        weights.append(np.stack([_vector(name, v, units) for name, v in peepholes.items()]))
    return weights


def _vector(name: str, value: Any, size: int) -> np.ndarray:
    vector = None if value is None else ops.convert_to_numpy(value)
    if vector is None or vector.shape != (size,):
        came = f"{name}=None" if vector is None else f"{name}.shape={vector.shape}"
        raise ValueError(f"`{name}` must have shape ({size},). Received: {came}")
    return vector
