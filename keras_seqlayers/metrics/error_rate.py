"""The edit distance over the labels' length."""

from typing import Any

from keras import ops

from keras_seqlayers import ctc, export, faults, internals
from keras_seqlayers.metrics.sequence_metric import Ratio
from keras_seqlayers.packing import ids_to_front, row_counts
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Tensor, as_tensor

_FAR = 2**30  # more than any distance


@register
class ErrorRate(Ratio):
    """All insertions, deletions and substitutions, over the length of all labels.

    That is the character, word or phone error rate, depending on what a label stands for. `y_true`
    is (batch, labels), padded with the blank or with numbers below zero. It can also be
    a list of rows. `y_pred` is either scores, (batch, time, classes), whose real steps are decoded
    as by `CTCDecode`, or labels that are padded as `y_true` is. It can also be the output of a
    `CRF`, which has no blank. `sample_weight` has one number for each row.

    Args:
        blank_index: The class of the blank. -1 is the last class of the scores.
        name: The name of the metric.

    Returns:
        A number from 0 up, over all updates so far. Insertions can take it above 1.

    Example:
        >>> float(metrics.ErrorRate()(np.array([[1, 2, 3, 4]]), np.array([[1, 3, 4, -1]])))
        0.25
    """

    has_step_targets = False

    def __init__(self, blank_index: int = 0, *, name: str = "error_rate") -> None:
        super().__init__(name=name)
        self.blank_index = ctc.check_blank_index(blank_index)
        internals.set_direction(self, "down")

    def row_terms(self, y_true: Any, y_pred: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        y_true, blank, shape = as_tensor(y_true), self.blank_index, tuple(y_pred.shape)
        if not masks.sizes_agree(tuple(y_true.shape), (shape[0], None)):
            raise ValueError(
                f"`y_true` must have shape (batch, labels), with the {shape[0]} rows of `y_pred`. "
                f"Received: y_true.shape={tuple(y_true.shape)}"
            )
        listed = getattr(real_steps.noted(y_true), "mask", None)
        found = ops.zeros(ops.shape(y_true)[:1], "int32")
        if real_steps.chain_behind(y_pred) is not None:
            y_pred = export.argmax(y_pred) if len(shape) == 3 else y_pred
            wanted = _labels(y_true, mask if listed is None else listed)
        else:
            if len(shape) != 2:
                ctc.check_scores("y_pred", shape, "channels_last", blank)
                masks.check_mask(mask, shape, "channels_last")
                y_pred = ctc.greedy_decode(*ctc.batch_first(y_pred, mask, "channels_last"), blank)
                found = faults.first_kind(ctc.label_faults(y_true, shape[2], blank, listed))
                blank, mask = blank % shape[2], None
            if listed is None:  # then the blank is padding, on both sides
                listed = ops.not_equal(y_true, blank)
                mask = masks.combine(mask, ops.not_equal(y_pred, blank))
            wanted = _labels(y_true, listed)
        return _edit_distance(_labels(y_pred, mask), wanted), _length(wanted), found

    def result(self) -> Tensor:
        """With no labels at all, each edit counts as one."""
        edits, length = ops.unstack(ops.convert_to_tensor(self.sums))
        return edits / ops.where(length > 0, length, 1)

    def get_config(self) -> dict[str, Any]:
        return {"blank_index": self.blank_index, "name": self.name}


def _labels(ids: Tensor, real: Tensor | None) -> Tensor:
    """Each row's labels, and then at least one -1."""
    ids = ops.cast(ids, "int32")
    ids = ops.pad(
        ops.where(masks.combine(ids >= 0, real), ids, -1), [(0, 0), (0, 1)], constant_values=-1
    )
    return ids_to_front(ids, ids >= 0)


def _length(labels: Tensor) -> Tensor:
    return row_counts(labels >= 0)


def _edit_distance(given: Tensor, wanted: Tensor) -> Tensor:
    """For rows that end in -1. The table is filled a whole diagonal at a time.

    Cell j of diagonal k is the distance from the first k - j labels given to the first j wanted.
    """
    places, last = ops.arange(ops.shape(wanted)[1], dtype="int32"), ops.shape(given)[1] - 1
    goals = (_length(given) + _length(wanted))[:, None]

    def shifted(cells: Tensor) -> Tensor:
        return ops.where(places > 0, ops.roll(cells, 1, axis=1), _FAR)

    latest_wanted, rounds = shifted(wanted), ops.max(ops.pad(goals, [(0, 1), (0, 0)]))

    def fill(k: Tensor, before: Tensor, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        latest_given = ops.take(given, ops.clip(k - places - 1, 0, last), axis=1)
        replaced = shifted(before) + ops.cast(ops.not_equal(latest_given, latest_wanted), "int32")
        best = ops.minimum(ops.minimum(cells, shifted(cells)) + 1, replaced)
        return k + 1, cells, ops.reshape(ops.where(k <= goals, best, cells), ops.shape(cells))

    far = ops.zeros_like(wanted) + _FAR
    start = 1, far, ops.where(places > 0, far, 0)
    cells = ops.while_loop(lambda k, *_: k <= rounds, fill, start)[2]
    return ops.take_along_axis(cells, _length(wanted)[:, None], axis=1)[:, 0]
