"""The F1 score of whole entities."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_seqlayers import export, faults, internals
from keras_seqlayers.metrics.sequence_metric import Ratio
from keras_seqlayers.packing import ids_to_front, row_counts
from keras_seqlayers.padding import masks
from keras_seqlayers.saved_format import register
from keras_seqlayers.tagging import Scheme, checked_tags
from keras_seqlayers.types import Tensor


class _Entities(NamedTuple):
    """For each step: whether an entity starts, goes on and ends there, and its type."""

    starts: Tensor
    continues: Tensor
    ends: Tensor
    kinds: Tensor


@register
class EntityF1(Ratio):
    """The F1 score over all entities, each of which counts if its span and its type are right.

    It equals `f1_score` of seqeval with its defaults, so an I tag that continues nothing starts an
    entity. `y_true` has the tags' ids, (batch, time). `y_pred` has ids too, or scores,
    (batch, time, tags). Its mask says which steps are real. If it has none, a number below zero in
    `y_true` marks padding. `sample_weight` has one number for each row.

    Args:
        tags: The names of the tags by id, in BIO or BIOES.
        name: The name of the metric.

    Returns:
        A number from 0 to 1, over all updates so far. It is 0 if there was no entity.

    Example:
        >>> f1 = metrics.EntityF1(["O", "B-PER", "I-PER"])
        >>> float(f1(np.array([[1, 2, 0, 1]]), np.array([[1, 0, 0, 1]])))
        0.5
    """

    def __init__(self, tags: Sequence[str], *, name: str = "entity_f1") -> None:
        super().__init__(name=name)
        self._scheme = Scheme(tags)
        internals.set_direction(self, "up")

    def row_terms(self, y_true: Any, y_pred: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        count, shape = len(self._scheme.names), tuple(y_pred.shape)
        if len(shape) < 2 or shape[2:] not in ((), (count,)):
            raise ValueError(
                "`y_pred` must be tags of shape (batch, time), or scores of shape (batch, time, "
                f"{count}). Received: y_pred.shape={shape}"
            )
        masks.check_mask(mask, shape, "channels_last")
        y_true = checked_tags("y_true", y_true, y_pred)
        y_pred = export.argmax(y_pred) if len(shape) == 3 else y_pred
        real = ops.greater_equal(y_true, 0) if mask is None else ops.cast(mask, "bool")
        tags = ops.stack([ops.cast(y, "float32") for y in (y_true, y_pred)])
        is_tag = ops.all(ops.equal(tags, ops.clip(ops.round(tags), 0, count - 1)), axis=0)
        is_wrong = ops.any(ops.logical_and(real, ~is_tag), axis=1)
        gold, found = (self._entities(y, ops.logical_and(real, is_tag)) for y in ops.unstack(tags))
        return (
            2 * row_counts(_matches(gold, found)),
            row_counts(gold.starts) + row_counts(found.starts),
            faults.first_kind({faults.Label.NO_TAG: is_wrong}),
        )

    def _entities(self, tags: Tensor, real: Tensor) -> _Entities:
        # Ids count from one here, and zero is what lies beside a row.
        tags = ops.pad(ids_to_front(ops.cast(tags, "int32"), real) + 1, [(0, 0), (1, 1)])
        scheme, own = self._scheme, tags[:, 1:-1]
        moves = tags[:, :-1] * (len(scheme.names) + 1) + tags[:, 1:]
        is_joined = _look_up(scheme.continues, moves) > 0
        is_entity = _look_up(scheme.is_entity, own) > 0
        starts, ends = (
            ops.logical_and(is_entity, ~x) for x in (is_joined[:, :-1], is_joined[:, 1:])
        )
        return _Entities(starts, is_joined[:, :-1], ends, _look_up(scheme.kinds, own))

    def get_config(self) -> dict[str, Any]:
        return {"tags": self._scheme.names, "name": self.name}


def _look_up(table: np.ndarray, indices: Tensor) -> Tensor:
    return ops.take(np.pad(table, (1, 0)).astype("int32").ravel(), indices)


def _matches(gold: _Entities, found: _Entities) -> Tensor:
    """Where an entity ends that both have, since both began it and neither broke it off."""
    both_start = ops.logical_and(gold.starts, found.starts)
    both_start = ops.logical_and(both_start, ops.equal(gold.kinds, found.kinds))
    is_break = ~ops.logical_and(gold.continues, found.continues)
    # The steps between two breaks are a run. Each step looks up how its run began.
    runs = ops.cumsum(ops.cast(is_break, "int32"), axis=1) - 1
    beginnings = ids_to_front(ops.cast(both_start, "int32"), is_break)
    began_well = ops.take_along_axis(beginnings, runs, axis=1) > 0
    return ops.logical_and(began_well, ops.logical_and(gold.ends, found.ends))
