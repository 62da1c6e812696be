"""A linear-chain conditional random field over real steps, in `keras.ops`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_seqlayers import export, faults
from keras_seqlayers.loops import scan_states
from keras_seqlayers.packing import Packing
from keras_seqlayers.padding import masks
from keras_seqlayers.types import Tensor

IMPOSSIBLE = -1e30  # finite, so that it can be subtracted from itself
_SMALLEST_SUM = 1e-25  # beside which the terms that underflow in float32 do not count


class Chain:
    """The paths through a batch. Inside, it is time-major and has each row's real steps first.

    Args:
        scores: (batch, time, tags), with anything at padding.
        mask: (batch, time).
        transitions: (from, to). Like `start` and `end`, it has `IMPOSSIBLE` for what is forbidden.
    """

    def __init__(
        self, scores: Tensor, mask: Tensor, transitions: Tensor, start: Tensor, end: Tensor
    ) -> None:
        self.mask, self.transitions = mask, transitions
        self._batch, self._steps = ops.shape(mask)
        mask = _not_empty(mask)
        self._packing = _packing_of(mask)
        steps = ops.arange(ops.shape(mask)[1], dtype="int32")[:, None, None]
        lengths = self._packing.lengths[:, None]
        self.real = steps < lengths
        is_first, is_last = (ops.cast(ops.equal(steps, t), start.dtype) for t in (0, lengths - 1))
        self.scores = (
            ops.maximum(self._packed(scores, self.mask), IMPOSSIBLE)
            + is_first * start
            + is_last * end
        )

    def _packed(self, sequence: Tensor, mask: Tensor) -> Tensor:
        packing = self._packing if mask is self.mask else _packing_of(_not_empty(mask))
        sequence = _not_empty(masks.fill(sequence, mask[..., None]))
        return packing.to_front(ops.swapaxes(sequence, 0, 1))

    def _unpacked(self, sequence: Tensor) -> Tensor:
        return ops.swapaxes(self._packing.to_places(sequence), 0, 1)[: self._batch, : self._steps]

    def best_tags(self) -> Tensor:
        """(batch, time), by the Viterbi algorithm. Of equally good tags, the first wins."""
        scores, transitions = ops.stop_gradient(self.scores), ops.stop_gradient(self.transitions)
        count = scores.shape[-1]

        def advance(arriving: Tensor, step: Tensor) -> Tensor:
            return ops.max(_relative(arriving + step)[..., None] + transitions, axis=-2)

        start = ops.zeros(ops.shape(scores)[1:], scores.dtype)
        best = scan_states(advance, start, scores)[:-1] + scores
        # One more tag stands for padding. It is the only one there, and a move to it is free.
        into = ops.pad(ops.transpose(transitions), [(0, 1), (0, 1)])
        is_open = ops.equal(self.real, ops.arange(count + 1) < count)
        best = ops.where(is_open, ops.pad(best, [(0, 0), (0, 0), (0, 1)]), 8 * IMPOSSIBLE)

        def retreat(later: Tensor, step: Tensor) -> Tensor:
            return export.argmax(step + ops.take(into, later, axis=0))

        past_the_end = ops.zeros_like(self._packing.lengths) + count
        tags = scan_states(retreat, past_the_end, best, reverse=True)[:-1]
        return self._unpacked(tags[..., None])[..., 0]

    def marginals(self) -> Tensor:
        """(batch, time, tags): the probability of each tag at each step."""
        return self._unpacked(_messages(self.scores, self.real, self.transitions).marginals)

    def log_likelihood(self, tags: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """For each row: the log-probability of its tags, and its fault, which makes that zero.

        Args:
            mask: Where the real tags lie. A wrapper may have moved the steps since the scores came.
        """
        count = self.scores.shape[-1]
        tags = self._packed(ops.cast(tags, self.scores.dtype)[..., None], mask)
        is_tag = ops.equal(tags, ops.arange(count, dtype=tags.dtype))
        earlier = ops.pad(
            export.argmax(ops.cast(is_tag, "int32")), [(1, 0), (0, 0)], constant_values=count
        )
        moves = ops.take(ops.pad(self.transitions, [(0, 1), (0, 0)]), earlier[:-1], axis=0)
        gold = ops.sum(ops.where(is_tag, self.scores + moves, 0), axis=-1, keepdims=True)
        wrong = {
            faults.Label.NO_TAG: ops.logical_not(ops.any(is_tag, axis=-1, keepdims=True)),
            faults.Label.FORBIDDEN_PATH: gold < IMPOSSIBLE / 2,
        }
        found = faults.first_kind(
            {kind: ops.any(ops.logical_and(at, self.real), (0, 2)) for kind, at in wrong.items()}
        )
        real = ops.logical_and(self.real, ops.equal(found, 0)[:, None])
        # Subtracted at each step, since the difference of two long sums would lose its digits.
        total = _log_partition(ops.where(real, self.scores - gold, 0), real, self.transitions)
        return -total[: self._batch], found[: self._batch]


def _not_empty(batch: Tensor) -> Tensor:
    """With a row or a step of padding if it has none, since the backends fail on that."""
    extra = [(0, int(axis < 2 and size == 0)) for axis, size in enumerate(batch.shape)]
    return ops.pad(batch, extra) if (0, 1) in extra else batch


def _packing_of(mask: Tensor) -> Packing:
    return Packing(ops.transpose(mask)[..., None])


class _Messages(NamedTuple):
    """For each step and tag, the logarithm of a sum over paths, less a number for the step.

    Attributes:
        arriving: Over all paths from the start up to this tag, without its own score.
        through: The same with that score.
        leaving: Over all paths from this tag to the end.
        is_quick: Whether products of matrices were exact enough to find them.
    """

    arriving: Tensor
    through: Tensor
    leaving: Tensor
    is_quick: Tensor

    @property
    def marginals(self) -> Tensor:
        return ops.softmax(self.through + self.leaving)


def _messages(scores: Tensor, real: Tensor, transitions: Tensor) -> _Messages:
    """The forward and the backward algorithm, side by side in one loop.

    A step's sum over tags is a product of matrices, unless some sum comes out so small that
    underflow may have changed it. All sums are then taken again, term by term.
    """
    scores_both_ways = ops.stack([scores, ops.flip(scores, 0)], axis=1)
    is_real = ops.cast(real, "int32")
    is_real = ops.stack([is_real, ops.flip(is_real, 0)], axis=1) > 0
    moves = ops.stack([transitions, ops.transpose(transitions)])
    largest = ops.max(moves, axis=1, keepdims=True)
    factors = ops.exp(moves - largest)

    def by_products(paths: Tensor) -> Tensor:
        return ops.log(ops.matmul(ops.exp(paths), factors) + _SMALLEST_SUM * 1e-8) + largest

    def by_terms(paths: Tensor) -> Tensor:
        return ops.logsumexp(paths[..., None] + moves[:, None], axis=-2)

    def run(move_on: Callable[[Tensor], Tensor]) -> Tensor:
        def advance(arriving: Tensor, step: tuple[Tensor, Tensor]) -> Tensor:
            return ops.where(step[1], move_on(_relative(arriving + step[0])), arriving)

        start = ops.zeros(ops.shape(scores_both_ways)[1:], scores.dtype)
        return scan_states(advance, start, (scores_both_ways, is_real))[:-1]

    if export.is_under_way():  # where a choice between two loops does not convert
        found, is_quick = run(by_terms), False
    else:
        quick = run(by_products)
        is_quick = ops.all(quick - largest > math.log(_SMALLEST_SUM))
        found = ops.cond(is_quick, lambda: quick, lambda: run(by_terms))
    return _Messages(found[:, 0], found[:, 0] + scores, ops.flip(found[:, 1], 0), is_quick)


def _relative(paths: Tensor) -> Tensor:
    """With the best tag at zero, so that a long sequence neither overflows nor loses digits."""
    return paths - ops.max(paths, axis=-1, keepdims=True)


def _log_partition(scores: Tensor, real: Tensor, transitions: Tensor) -> Tensor:
    """For each row, the logarithm of the sum over all its paths. Its gradient needs no loop."""

    @ops.custom_gradient
    def total(scores: Tensor, counts: Tensor, transitions: Tensor) -> tuple[Tensor, Any]:
        found = _messages(scores, counts > 0, transitions)
        is_last = counts > ops.pad(counts, [(0, 1), (0, 0), (0, 0)])[1:]
        taken_out = ops.where(
            is_last[..., 0], ops.logsumexp(found.through, -1), ops.max(found.through, -1)
        )

        def gradient(*received: Tensor, upstream: Tensor = None) -> tuple[Tensor, ...]:
            messages, moves = found, transitions
            if upstream is None:
                (upstream,) = received
            elif export.is_recorded_by_torch():  # for a gradient of this gradient
                messages, moves = _messages(received[0], counts > 0, received[2]), received[2]
            shares = messages.marginals * counts * upstream[:, None]
            return shares, None, _expected_moves(messages, shares, moves)

        return ops.sum(taken_out * counts[..., 0], axis=0), gradient

    return total(scores, ops.cast(real, scores.dtype), transitions)


def _expected_moves(messages: _Messages, shares: Tensor, transitions: Tensor) -> Tensor:
    """(from, to): each tag's share, split among the tags that may have come before it."""
    count = transitions.shape[0]
    before, arriving, shares = (
        ops.reshape(part, (-1, count))
        for part in (_relative(messages.through[:-1]), messages.arriving[1:], shares[1:])
    )

    def by_products() -> Tensor:
        largest = ops.max(transitions, axis=0)
        sums = ops.matmul(ops.transpose(ops.exp(before)), shares * ops.exp(largest - arriving))
        return sums * ops.exp(transitions - largest)

    def by_terms() -> Tensor:
        parts = ops.softmax(before[..., None] + transitions, axis=1)
        return ops.sum(parts * shares[:, None], axis=0)

    return ops.cond(messages.is_quick, by_products, by_terms)
