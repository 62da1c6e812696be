"""Refuses a sequence that has no mask, if the plain Keras model around it has lost one.

A symbolic graph shows our layers where their mask went. The `call` of a subclass or of a custom
layer does not, and nor does a loss see the model. So the model is found on the stack, and judged
by the rules and the trial that a wrapper would apply.
"""

import weakref
from typing import Any

from keras import tree

from keras_seqlayers import export, internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.errors import PaddingError, describe, refuse
from keras_seqlayers.padding.plan.run import is_in_plan
from keras_seqlayers.padding.plan.steps import END_THE_MASK, Spec, is_tensor, tensors_in
from keras_seqlayers.padding.plan.stock import (
    inner_padding_value,
    is_ours,
    padding_value,
    stock_class,
)
from keras_seqlayers.padding.plan.timelines import BATCH, Layout, Timeline
from keras_seqlayers.padding.unwrapped.upstream import Followed, followed, judge_call
from keras_seqlayers.types import Shape, Tensor

_REMEDY = (
    "Subclass `keras_seqlayers.Model` instead of `keras.Model`, or convert a Sequential or "
    "Functional model with `from_keras`. You can also wrap the model, as in `MaskZero(model, "
    "mask_value=None)`."
)
_judged: weakref.WeakKeyDictionary[Any, dict[str, list[Followed]]] = weakref.WeakKeyDictionary()


_given: dict[int, set[Shape]] = {}  # by the id of the outermost layer's first input


def _custom_call() -> tuple[Any, Any, bool] | None:
    """The outermost running layer and its inputs, and whether graphs show all that it does."""
    calls = [] if internals.is_dry_run() or is_in_plan() else internals.running_calls()
    if not calls or getattr(calls[-1][0], "is_import", False) or not tensors_in(calls[-1][1]):
        return None
    is_seen = all(internals.graph_of(op) or stock_class(op) or is_ours(op) for op, _ in calls)
    return *calls[-1], is_seen


@export.uncompiled
def note_given_mask(grid: Shape) -> None:
    """Custom code has passed a mask or lengths, whose origin no trial can follow."""
    if (call := _custom_call()) and not call[2]:
        first = tensors_in(call[1])[0]
        _given.setdefault(id(first), set()).add(grid)
        weakref.finalize(first, _given.pop, id(first), None)


@export.uncompiled
def refuse_lost_mask(
    name: str, x: Tensor, grid: Shape, layer: Any = None, finds_padding: bool = False
) -> None:
    """For a layer or a loss that has got no mask, within the call of other layers.

    Args:
        grid: The sizes of the batch and of time in `x`.
        finds_padding: Whether `layer` will look for padding itself, since it has got no mask.
    """
    if (call := _custom_call()) is None:
        return
    outermost, inputs, is_seen = call
    tensors = tensors_in(inputs)
    is_masked = any(masks.any_mask_of(each) is not None for each in tensors)
    if grid in _given.get(id(tensors[0]), ()) and grid[1] != 1:
        refuse(
            layer,
            f"The sequence that reaches {name} has no mask, though an earlier layer was given a "
            "mask or lengths for a sequence of the same length. Pass a `mask` here too. If there "
            "is no padding, pass one that is all true.",
        )
    if finds_padding:
        others = (part for part in internals.sublayers(outermost) if part is not layer)
        is_first = not is_masked and all(padding_value(part) is None for part in others)
        if is_first or any(x is each for each in tensors):
            return
    if is_seen and not is_masked:
        return
    for facts in _judge(outermost, inputs):
        if facts.leak or (is_masked and facts.missed):
            refuse(
                layer,
                f"The sequence that reaches {name} has no mask, and padding changes the result of "
                f"{describe(outermost)}, which calls it. {_REMEDY}",
            )


@export.uncompiled
def refuse_padding(name: str, y_pred: Tensor, mask: Tensor | None) -> None:
    """Raises if a model is scoring `y_pred`, and that has padding which its mask does not show."""
    if mask is None:
        refuse_lost_mask(repr(name), y_pred, tuple(y_pred.shape[:2]))
    is_inside = internals.is_dry_run() or is_in_plan() or internals.running_calls()
    scoring = None if is_inside else internals.scoring_model()
    if scoring is None or (
        hasattr(scoring.model, "trial_findings") and not scoring.model.is_import
    ):
        return
    if (graph := internals.graph_of(scoring.model)) is not None:
        judged = list(map(followed, graph.outputs))
    else:
        judged = _judge(scoring.model, scoring.x)
    # A `compute_loss` of the user's own may hand on something that it has made of an output.
    pairs = zip(judged, tree.flatten(scoring.y_pred), strict=False)
    found = [facts for facts, output in pairs if output is y_pred]
    for facts in found or (judged if mask is None else ()):
        has_padding = facts.layout.timelines and facts.layout.rank == len(y_pred.shape)
        if (facts.leak or mask is None) and (has_padding or (facts.leak and graph is None)):
            raise internals.past_compile_loss(
                PaddingError(
                    f"The output that reaches {name!r} has padding, and "
                    f"{facts.leak or 'its mask is lost on the way'}. {_REMEDY} {END_THE_MASK}"
                )
            )


def _judge(model: Any, inputs: Any) -> list[Followed]:
    """What is known of each flat output, if there is a mask to lose."""
    specs = tree.map_structure(lambda x: _spec(x) if is_tensor(x) else x, inputs)
    flat = [spec for spec in tree.flatten(specs) if isinstance(spec, Spec)]
    if inner_padding_value(model) is None and not any(spec.layout.is_padded for spec in flat):
        return []
    key = repr([(spec.rank, spec.dtype, list(spec.layout.timelines)) for spec in flat])
    known = _judged.setdefault(model, {})
    if key not in known:
        known[key] = judge_call(model, specs)
    return known[key]


def _spec(x: Tensor) -> Spec:
    mask, rank = masks.any_mask_of(x), len(x.shape)
    depths = range(0 if mask is None else len(mask.shape) - 1)
    return Spec.of(x, Layout((BATCH, *map(Timeline, depths), *[None] * rank)[:rank]))
