"""Hands one of our layers in a nested model what `upstream` has found in the model around it."""

import weakref
from typing import Any

from keras_seqlayers import internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.graphs import nodes_before
from keras_seqlayers.padding.plan.run import is_in_plan
from keras_seqlayers.padding.plan.stock import is_ours
from keras_seqlayers.padding.unwrapped.upstream import Missed, followed
from keras_seqlayers.types import Tensor

_missed_in: weakref.WeakKeyDictionary[Any, list[Missed]] = weakref.WeakKeyDictionary()


def mask_in_nested_model(layer: Any) -> Tensor | None:
    """The mask that one of our layers has lost in a nested model. Refuses if padding got in.

    Keras tells no layer that its model has been made part of another, so this waits for a run.
    """
    runs = [] if internals.is_dry_run() or is_in_plan() else internals.running_graphs()
    found = None
    for missed in (each for run in runs[1:] for each in _missed_inside(run.graph)):
        if not missed.carriers:
            missed.refuse()
        elif runs[0].op is layer and runs[0].first_argument == missed.sequence:
            # MultiHeadAttention deletes the masks on its arguments, and leaves one on its output.
            tensors = (runs[0].values[key] for key in (*missed.carriers, missed.sequence))
            found = next((m for m in map(masks.any_mask_of, tensors) if m is not None), None)
            if found is None:
                missed.refuse()
    return found


def _missed_inside(graph: Any) -> list[Missed]:
    if graph not in _missed_in:
        nested = [
            output
            for node in nodes_before(graph.outputs, lambda _: False)
            if internals.graph_of(node.op) is not None and not is_ours(node.op)
            for output in node.outputs
        ]
        _missed_in[graph] = sorted({each for y in nested for each in followed(y).missed})
    return _missed_in[graph]
