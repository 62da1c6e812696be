"""Has tf2onnx write ONNX's own `LSTM` op in place of the exported loop.

Each result of the loop passes through a `Print` that never prints, whose data are the op's
arguments. So the trace still runs in TensorFlow, and plainer carriers are optimised away.
"""

from functools import partial
from typing import Any

import tensorflow as tf
from onnx import TensorProto
from tf2onnx import constants
from tf2onnx.handler import tf_op

from keras_seqlayers import export
from keras_seqlayers.lstm.equations import Cell, State
from keras_seqlayers.lstm.wanted import Wanted
from keras_seqlayers.packing import Packing
from keras_seqlayers.types import Tensor

_MESSAGES = [b"keras_seqlayers LSTM: " + result for result in (b"y", b"h", b"c")]
_GATES, _PEEPHOLES = [0, 3, 1, 2], [0, 2, 1]  # ONNX has them in the order i, o, f, c


def offer(
    cell: Cell,
    x: Tensor,
    real: Tensor | None,
    state: State,
    y: Tensor,
    final: State,
    wanted: Wanted,
) -> tuple[Tensor | None, State]:
    """`y` and `final`, which the loop has computed from the other arguments."""
    _register()
    steps, batch = tf.shape(x)[0], tf.shape(x)[1]
    packing = None if real is None else Packing(real)
    lengths = tf.fill([batch], steps) if packing is None else packing.lengths
    bias = _reordered(cell.bias)
    arguments = [
        _with_a_row(x if packing is None else packing.to_front(x)),
        *(_reordered(tf.transpose(kernel)) for kernel in cell[:2]),
        tf.concat([bias, tf.zeros_like(bias)], axis=1),
        _with_a_row(lengths[None])[0],
        *(_with_a_row(part[None]) for part in state),
    ]
    if cell.peephole is not None:
        arguments.append(tf.reshape(tf.gather(cell.peephole, _PEEPHOLES), (1, -1)))
    # The op gives its outputs packed, with an axis for the direction.
    y = y if packing is None or not wanted.sequence else packing.to_front(y)
    results = [tf.expand_dims(y, 1), *(part[None] for part in final)]
    y, h, c = _carried(results, arguments)
    started = lengths[:, None] > 0  # for an empty row the op gives zeros
    final = State(
        *(export.where(started, a[0, :batch], b) for a, b in zip((h, c), state, strict=True))
    )
    if not wanted.sequence:
        return None, final
    y = tf.squeeze(y, 1)
    return y[:, :batch] if packing is None else packing.to_places(y), final


def _with_a_row(tensor: Tensor) -> Tensor:
    """An empty batch, on axis 1, would make ONNX Runtime abort the process."""
    if tensor.shape[1]:
        return tensor
    missing = tf.maximum(1 - tf.shape(tensor)[1], 0)
    return tf.pad(tensor, [(0, missing if axis == 1 else 0) for axis in range(tensor.ndim)])


def _reordered(weight: Tensor) -> Tensor:
    gates = tf.split(weight, 4)
    return tf.concat([gates[index] for index in _GATES], axis=0)[None]


def _carried(results: list[Tensor], arguments: list[Tensor]) -> list[Tensor]:
    return [
        tf.raw_ops.Print(input=result, data=arguments, message=message, first_n=0)
        for result, message in zip(results, _MESSAGES, strict=True)
    ]


def _register() -> None:
    """tf2onnx has one handler of an op for the whole process, so ours hands others' nodes on."""
    tables = tf_op.get_opsets().setdefault(constants.ONNX_DOMAIN, [{}])
    tables[0].setdefault("Print", (_unsupported, {}))
    for table in tables:
        theirs, options = table.get("Print", (None, {}))
        if theirs is not None and getattr(theirs, "func", None) is not _handle:
            table["Print"] = partial(_handle, theirs), options


def _unsupported(ctx: Any, node: Any, **_: Any) -> None:
    raise ValueError(f"ONNX has no op for {node.name!r} (Print).")


def _handle(theirs: Any, ctx: Any, node: Any, **options: Any) -> None:
    if (message := node.get_attr_value("message")) not in _MESSAGES:
        theirs(ctx, node, **options)
        return
    arguments = node.input[1:]
    units = ctx.get_shape(arguments[2])[-1]
    readers = ctx.find_output_consumers(arguments[0])
    op = next((each for each in readers if each.type == "LSTM" and each.input == arguments), None)
    op = op or ctx.make_node(
        "LSTM",
        arguments,
        {"hidden_size": units},
        output_count=3,
        shapes=[[-1, 1, -1, units], [1, -1, units], [1, -1, units]],
        dtypes=[TensorProto.FLOAT] * 3,
    )
    ctx.replace_all_inputs(node.output[0], op.output[_MESSAGES.index(message)])
    ctx.remove_node(node.name)
