"""Keeps a loss or a metric from counting padding, where a model's output has lost its mask."""

from keras import tree

from keras_seqlayers import export, internals
from keras_seqlayers.padding.errors import PaddingError
from keras_seqlayers.padding.steps import END_THE_MASK
from keras_seqlayers.padding.stock import has_own_rule
from keras_seqlayers.padding.upstream import followed
from keras_seqlayers.types import Tensor


@export.uncompiled
def refuse_padding(name: str, y_pred: Tensor, mask: Tensor | None) -> None:
    """Raises if a compiled model is scoring `y_pred`, and its graph shows padding in that."""
    model, outputs = internals.scoring_model()
    if (
        (graph := internals.graph_of(model)) is None
        or has_own_rule(model)
        or internals.is_dry_run()
    ):
        return
    for symbolic, output in zip(graph.outputs, tree.flatten(outputs), strict=False):
        facts = followed(symbolic) if output is y_pred else None
        if facts and facts.layout.timelines and (facts.leak or mask is None):
            raise PaddingError(
                f"The output that reaches {name!r} has padding, and "
                f"{facts.leak or 'its mask is lost on the way'}. Convert the model with "
                f"`from_keras`, or wrap its last layers in `MaskZero(layers, mask_value=None)`. "
                f"{END_THE_MASK}"
            )
