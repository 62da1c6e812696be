"""Whether a model says that its scores are probabilities, or that they are logits."""

from typing import Any

import keras

from keras_seqlayers import internals
from keras_seqlayers.padding.plan.stock import is_ours, is_stock_activation, stock_class
from keras_seqlayers.padding.rules import KEEP_VALUES

_BY_CLASS = {"Softmax": False, "LogSoftmax": True, "Sigmoid": True, "BlockLSTM": True}
_BY_KERNEL = {"softmax": False, "log_softmax": True, "matmul": True}


def gives_logits(model: Any, index: int) -> bool | None:
    """Of one of a model's flat outputs. None if its last layers do not tell."""
    graph = internals.graph_of(model)
    return (
        None if graph is None or index >= len(graph.outputs) else holds_logits(graph.outputs[index])
    )


def holds_logits(tensor: keras.KerasTensor) -> bool | None:
    """The same for any symbolic tensor."""
    if (node := internals.node_of(tensor)) is None:
        return None
    index = next(i for i, output in enumerate(node.outputs) if output is tensor)
    op = node.op
    while is_ours(op) or isinstance(op, keras.layers.TimeDistributed):
        if (inner := getattr(op, "layer", None)) is None:
            break
        op = inner
    if internals.graph_of(op) is not None:
        return gives_logits(op, index)
    if hasattr(op, "last_kernels"):
        return _BY_KERNEL.get(op.last_kernels[index])
    name = type(op).__name__ if is_ours(op) else getattr(stock_class(op), "__name__", None)
    activation = getattr(op, "activation", None) if name else None
    is_copy = name in (*KEEP_VALUES, "MaskZero") or (
        name == "Activation" and activation is keras.activations.linear
    )
    if is_copy and node.args and isinstance(node.args[0], keras.KerasTensor):
        return holds_logits(node.args[0])
    if activation is not None and is_stock_activation(activation):
        return activation.__name__ not in ("softmax", "sparsemax")
    return _BY_CLASS.get(name or "")
