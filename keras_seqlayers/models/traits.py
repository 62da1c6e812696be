"""What may be done to a model's batches without changing its results."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers

from keras_seqlayers import internals
from keras_seqlayers.models.step import StepContext
from keras_seqlayers.padding.custom.sandbox import Outcome, Sandbox, in_isolation
from keras_seqlayers.padding.plan.graphs import nodes_before
from keras_seqlayers.padding.plan.steps import LAYER_RULES, OP_RULES
from keras_seqlayers.padding.plan.stock import is_ours, is_stock_activation, stock_class
from keras_seqlayers.padding.rules import stepwise, stock
from keras_seqlayers.types import as_tensor

# These fit together with other layers only at some lengths, such as even ones.
_REGROUPING = ("Reshape", "UpSampling", "Transpose")


def overrides(model: Any, *names: str) -> bool:
    """Whether a subclass has its own version of any of these methods."""
    methods = (getattr(type(model), name) for name in names)
    return not all(each.__module__.startswith(("keras.", "keras_seqlayers.")) for each in methods)


def is_stateful(model: Any) -> bool:
    return any(getattr(layer, "stateful", False) for layer in internals.sublayers(model))


def _operations(model: Any) -> Iterator[Any]:
    """The layers and ops at any depth, but for the graphs that only hold them."""
    for layer in (model, *internals.sublayers(model)):
        if (graph := internals.graph_of(layer)) is None:
            yield layer
        else:
            yield from (op for op in graph.operations if not isinstance(op, keras.Layer))


def _nodes(model: Any) -> list[internals.KerasNode]:
    graphs = filter(None, map(internals.graph_of, (model, *internals.sublayers(model))))
    return [node for graph in graphs for node in nodes_before(graph.outputs, lambda _: False)]


def _keeps_rows_apart(op: Any) -> bool:
    """Whether its class and its options alone show that."""
    cls = stock_class(op)
    if is_ours(op) or type(op).__module__.startswith("keras_seqlayers.padding."):
        return True
    if not isinstance(op, keras.Layer):
        is_entrywise = cls and OP_RULES.get(cls.__name__) is stepwise.broadcast
        return bool(is_entrywise or (cls and cls.__name__ == "Concatenate" and op.axis == -1))
    axes = keras.tree.flatten(getattr(op, "axis", -1))
    activation = getattr(op, "activation", None) or keras.activations.linear
    is_stock = cls and LAYER_RULES.get(cls.__name__) is not stock.across_rows
    return bool(is_stock and 0 not in axes and is_stock_activation(activation))


def takes_any_length(model: Any) -> bool:
    """Whether a batch may be padded to a length unlike any in the data.

    Custom code may not take one: it may have a table of positions, or stack frames in threes.
    """
    return not overrides(model, "compute_loss", "train_step", "test_step") and all(
        _keeps_rows_apart(op) and not any(word in type(op).__name__ for word in _REGROUPING)
        for op in _operations(model)
    )


def is_plain_function(model: Any) -> bool:
    """Whether `predict` is stock code that changes no state, as dropout that stays on would."""
    nodes = _nodes(model)
    is_stock = takes_any_length(model) and not overrides(model, "predict_step")
    return is_stock and not is_stateful(model) and not any(n.kwargs.get("training") for n in nodes)


def widest_step(model: Any) -> int:
    """The most numbers that any layer of a graph gives for one step."""
    nodes = _nodes(model)
    tensors = [*model.inputs, *(y for node in nodes for y in node.outputs)]
    return max(math.prod(size or 1 for size in x.shape[1:]) for x in tensors)


def merges_steps_into_rows(model: Any) -> bool:
    parts = internals.sublayers(model)
    return any(hasattr(x, "merges_time") or isinstance(x, layers.TimeDistributed) for x in parts)


def has_independent_rows(model: Any, training: bool, batches: Callable[[], list[Any]]) -> bool:
    """Whether a row's result is the same whichever rows share its batch.

    Args:
        batches: Gives two batches of one shape that share only their first row. A model with
            custom code is tried on them, with random weights.
    """
    operations = list(_operations(model))
    if training and any(
        isinstance(op, layers.BatchNormalization) and op.trainable for op in operations
    ):
        return False
    if is_stateful(model):
        return False
    if all(map(_keeps_rows_apart, operations)):
        return True

    def first_row(batch: Any) -> Outcome:
        def run() -> Any:
            with StepContext(model) as step:
                return model(
                    step.unpack(keras.tree.map_structure(as_tensor, batch)), training=training
                )

        outputs = sandbox.run(run)[0].outputs
        return Outcome([y if y is None or not y.ndim else y[0] for y in outputs], 0)

    sandbox = Sandbox(model)
    first, second = in_isolation(lambda: list(map(first_row, batches())))
    return first.agrees_with(second, 1e-5)
