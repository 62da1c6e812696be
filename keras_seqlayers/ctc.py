"""Connectionist temporal classification over real steps, in `keras.ops`.

`scores` are (batch, time, classes), `real` is their (batch, time) mask, and `blank` is a class,
or counts back from -1 for the last.
"""

from numbers import Integral
from typing import Any

from keras import ops

from keras_seqlayers import export
from keras_seqlayers.faults import Label
from keras_seqlayers.packing import ids_to_front, real_first, row_counts, take_steps
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.masks.formats import mask_format, reformat, reformat_shape
from keras_seqlayers.types import Shape, Tensor

_TOLERANCE = 0.02  # wide enough for a softmax in bfloat16
_LEAST_PROBABILITY = 1e-30  # its logarithm, and the gradient of that, are finite in float32


def check_blank_index(blank_index: Any) -> int:
    if isinstance(blank_index, bool) or not isinstance(blank_index, Integral):
        raise ValueError(f"`blank_index` must be an integer. Received: blank_index={blank_index!r}")
    return int(blank_index)


def check_scores(name: str, shape: Shape, data_format: str, blank_index: int) -> Shape:
    """The (batch, time, classes) sizes of scores, whose classes must include the blank."""
    shape = tuple(shape)
    sizes = reformat_shape(shape, data_format, "channels_last") if len(shape) == 3 else None
    if sizes is None or sizes[2] is None:
        names: Any = ("batch", "time", "classes")
        axes = ", ".join(map(str, reformat_shape(names, "channels_last", data_format)))
        raise ValueError(
            f"`{name}` must have shape ({axes}) and a known number of classes, for "
            f"data_format={data_format!r}. Received: {name}.shape={shape}"
        )
    if not -sizes[2] <= blank_index < sizes[2]:
        raise ValueError(
            f"`blank_index` must be one of the {sizes[2]} classes, or count back from -1 for the "
            f"last. Received: blank_index={blank_index}"
        )
    return sizes


def batch_first(scores: Tensor, mask: Tensor | None, data_format: str) -> tuple[Tensor, Tensor]:
    """Scores and their mask in any format, as the functions below take them."""
    scores = reformat(ops.convert_to_tensor(scores), data_format, "channels_last")
    if mask is None:
        return scores, ops.ones(ops.shape(scores)[:2], "bool")
    return scores, reformat(ops.cast(mask, "bool"), mask_format(data_format), "channels_last")


def as_logits(
    scores: Tensor, real: Tensor, from_logits: bool | None, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The logits, and for each row whether it is unclear that they are.

    Args:
        given: The tensor that `scores` were made of, if it has their axes.
    """
    scores = masks.fill(scores, real[..., None])
    is_clear = ops.zeros(ops.shape(real)[:1], "bool")
    if from_logits:
        return scores, is_clear

    def in_every_frame(holds: Tensor) -> Tensor:
        return ops.all(ops.logical_or(ops.all(holds, axis=-1), ~real), axis=1)

    logits = scores if from_logits is None else ops.log(ops.maximum(scores, _LEAST_PROBABILITY))
    sums_to_one = ops.abs(ops.sum(scores, axis=-1, keepdims=True) - 1) < _TOLERANCE
    may_be_softmax = in_every_frame(ops.logical_and(sums_to_one, scores >= 0))
    if given is not None and (before := real_steps.logits_of(given)) is not None:
        # Keras keeps the input of a softmax, which cannot underflow. It keeps a sigmoid's too.
        before = masks.fill(ops.cast(before, scores.dtype), real[..., None])
        is_its_softmax = in_every_frame(ops.abs(ops.softmax(before) - scores) < _TOLERANCE / 2)
        is_its_softmax = ops.logical_and(is_its_softmax, may_be_softmax)
        logits = ops.where(is_its_softmax[:, None, None], before, logits)
        may_be_softmax = ops.logical_and(may_be_softmax, ~is_its_softmax)
    return logits, may_be_softmax if from_logits is None else is_clear


def greedy_decode(scores: Tensor, real: Tensor, blank: int, merge_repeated: bool = True) -> Tensor:
    """The best class of each real step, less repeats and blanks: (batch, time), filled with -1."""
    if 0 in tuple(scores.shape):  # on which TensorFlow and JAX would fail
        return ops.cast(real, "int32")
    ids = ids_to_front(export.argmax(scores), real)
    keep = ops.logical_and(ids >= 0, ops.not_equal(ids, blank % scores.shape[-1]))
    if merge_repeated:
        keep = ops.logical_and(keep, ops.logical_not(_repeats(ids)))
    return ids_to_front(ids, keep)


def beam_decode(scores: Tensor, real: Tensor, blank: int, beam_width: int) -> Tensor:
    """The most probable labels that a beam search finds, from logits, in the same form."""
    if 0 in tuple(scores.shape):
        return ops.cast(real, "int32")
    logits = take_steps(scores, real_first(real), 0, 1)
    lengths = row_counts(real)
    paths, _ = ops.ctc_decode(
        logits, lengths, "beam_search", beam_width, mask_index=blank % scores.shape[-1]
    )
    # Some backends read the first step of an empty row too.
    return ops.where(lengths[:, None] > 0, ops.cast(paths[0], "int32"), -1)


def label_faults(
    labels: Tensor, classes: int, blank: int, is_listed: Tensor | None
) -> dict[Label, Tensor]:
    """Whether each row has an entry that is no class, and whether it has the blank for a label.

    Args:
        is_listed: Which entries are labels, if that is known. Otherwise the blank and numbers
            below zero are padding.
    """
    is_class = ops.logical_and(ops.equal(labels, ops.round(labels)), labels < classes)
    if is_listed is None:
        no_class, has_blank = ~ops.all(is_class, axis=1), holds_blank(labels, blank % classes)
    else:
        wrong = ~ops.logical_and(is_class, labels >= 0), ops.equal(labels, blank % classes)
        no_class, has_blank = (ops.any(ops.logical_and(each, is_listed), axis=1) for each in wrong)
    return {Label.NO_CLASS: no_class, Label.BLANK: has_blank}


def row_losses(
    labels: Tensor, logits: Tensor, real: Tensor, blank: int, is_sound: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss of each row, and whether it has frames enough for its label.

    A row that has not, or is not sound, has a loss of zero and gives no gradient. `logits` must be
    finite at padding too.
    """
    blank %= logits.shape[-1]
    # One more place each, since the backends fail on an axis of size zero.
    labels = ops.pad(labels, [(0, 0), (0, 1)], constant_values=-1)
    logits = ops.pad(logits, [(0, 0), (0, 1), (0, 0)])
    real = ops.pad(ops.cast(real, "int32"), [(0, 0), (0, 1)]) > 0

    labels = ids_to_front(labels, ops.logical_and(labels >= 0, ops.not_equal(labels, blank)))
    is_label, frames = labels >= 0, row_counts(real)
    # Two equal labels need a blank between them.
    needed = row_counts(is_label) + row_counts(ops.logical_and(is_label, _repeats(labels)))
    fits = frames >= ops.maximum(needed, 1)

    # The other rows get an empty label. Their own would have gradients of NaN, even if unused.
    counts = ops.logical_and(fits, is_sound)
    is_label = ops.logical_and(is_label, counts[:, None])
    losses = ops.ctc_loss(
        ops.where(is_label, labels, blank),
        take_steps(logits, real_first(real), 0, 1),
        row_counts(is_label),
        ops.maximum(frames, 1),
        blank,
    )
    return masks.fill(losses, counts), fits


def holds_blank(labels: Tensor, blank: int) -> Tensor:
    """Whether a row has the blank between two labels, where it cannot be padding."""
    is_blank = ops.equal(labels, blank)
    is_label = ops.logical_and(ops.greater_equal(labels, 0), ~is_blank)
    so_far = ops.cumsum(ops.cast(is_label, "int32"), axis=1)
    is_between = ops.logical_and(so_far > 0, so_far < row_counts(is_label)[:, None])
    return ops.any(ops.logical_and(is_blank, is_between), axis=1)


def _repeats(ids: Tensor) -> Tensor:
    """Whether each id is the same as the one before it."""
    return ops.equal(ids, ops.pad(ids, [(0, 0), (1, 0)], constant_values=-1)[:, :-1])
