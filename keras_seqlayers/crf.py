"""A linear-chain conditional random field over real steps, in `keras.ops`."""

from typing import Any, NamedTuple

from keras import ops

from keras_seqlayers import export, faults
from keras_seqlayers.loops import scan_states
from keras_seqlayers.packing import Packing, take_steps
from keras_seqlayers.padding import masks
from keras_seqlayers.types import Tensor

IMPOSSIBLE = -1e30  # finite, so that it can be subtracted from itself
_SMALLEST_SUM = 1e-28  # beside which the terms that underflow in float32 do not count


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
        sequence = _not_empty(masks.fill(sequence, ops.expand_dims(mask, -1)))
        return packing.to_front(ops.swapaxes(sequence, 0, 1))

    def _unpacked(self, sequence: Tensor) -> Tensor:
        return ops.swapaxes(self._packing.to_places(sequence), 0, 1)[: self._batch, : self._steps]

    def best_tags(self) -> Tensor:
        """(batch, time), by the Viterbi algorithm. Of equally good tags, the first wins."""
        scores, transitions = map(ops.stop_gradient, (_relative(self.scores), self.transitions))
        count = scores.shape[-1]

        # With the rows on the last axis, the maximum is one over whole vectors.
        scores, moves = ops.swapaxes(scores, 1, 2), ops.expand_dims(transitions, -1)

        def advance(arriving: Tensor, step: Tensor) -> Tensor:
            return ops.max(ops.expand_dims(arriving + step, 1) + moves, axis=0)

        start = ops.zeros(ops.shape(scores)[1:], scores.dtype)
        best = ops.swapaxes(scan_states(advance, start, scores)[:-1] + scores, 1, 2)
        # One more tag stands for padding. It is the only one there, and a move to it is free.
        into = ops.pad(ops.transpose(transitions), [(0, 1), (0, 1)])
        is_open = ops.equal(self.real, ops.arange(count + 1) < count)
        # The others rank below even a tag whose score, start, end and moves are all impossible.
        best = ops.where(is_open, ops.pad(best, [(0, 0), (0, 0), (0, 1)]), 8 * IMPOSSIBLE)

        def retreat(later: Tensor, step: Tensor) -> Tensor:
            return export.argmax(step + ops.take(into, later, axis=0))

        past_the_end = ops.zeros_like(self._packing.lengths) + count
        tags = scan_states(retreat, past_the_end, best, reverse=True)[:-1]
        return ops.squeeze(self._unpacked(ops.expand_dims(tags, -1)), -1)

    def marginals(self) -> Tensor:
        """(batch, time, tags): the probability of each tag at each step."""
        paths = _both_ways(self.scores, self.real), self.transitions
        return self._unpacked(_Messages.of(_by_terms(*paths), self.scores, self.real).marginals)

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
    return Packing(ops.expand_dims(ops.transpose(mask), -1))


def _relative(scores: Tensor) -> Tensor:
    """With the best tag at zero, so that a long sequence neither overflows nor loses digits."""
    return scores - ops.max(scores, axis=-1, keepdims=True)


def _mirrored(sequence: Tensor, real: Tensor) -> Tensor:
    """With each row's real steps in reverse order, and still first."""
    steps = ops.cumsum(ops.cast(real, "int32"), axis=0)[..., 0]
    return take_steps(sequence, ops.transpose(steps[-1] - steps), 1, 0)


def _both_ways(scores: Tensor, real: Tensor) -> Tensor:
    """(time, batch, 2, tags), so that one loop runs the forward and the backward algorithm."""
    return ops.stack([scores, _mirrored(scores, real)], axis=2)


def _by_terms(scores: Tensor, transitions: Tensor) -> Tensor:
    """For `_both_ways`: the logarithm of the sum over all paths that arrive at each tag.

    The paths are scaled to a sum of one before each move.
    """
    moves = ops.stack([transitions, ops.transpose(transitions)])

    def advance(arriving: Tensor, step: Tensor) -> Tensor:
        return ops.logsumexp(ops.expand_dims(ops.log_softmax(arriving + step), -1) + moves, axis=-2)

    return scan_states(advance, ops.zeros(ops.shape(scores)[1:], scores.dtype), scores)[:-1]


def _by_products(scores: Tensor, transitions: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """The same by one product of matrices a step, and whether underflow has left it exact."""
    steps, batch, _, count = ops.shape(scores)
    largest = ops.max(transitions)
    moves = ops.exp(transitions - largest)
    # For each direction, the columns of its moves and then those of its sum.
    ones, zeros = ops.ones_like(moves), ops.zeros_like(moves)
    halves = [moves, zeros, ones, zeros], [zeros, ops.transpose(moves), zeros, ones]
    matrix = ops.concatenate([ops.concatenate(half, axis=1) for half in halves])

    def advance(arriving: Tensor, step: Tensor) -> Tensor:
        sums = (arriving * step) @ matrix
        return sums[:, : 2 * count] / sums[:, 2 * count :]

    factors = ops.exp(_relative(scores))
    start = ops.ones((batch, 2 * count), scores.dtype)
    found = scan_states(advance, start, ops.reshape(factors, (steps, batch, 2 * count)))
    found, real = ops.reshape(found[:-1], ops.shape(scores)), ops.expand_dims(real, -1)
    unscaled = found[1:] * ops.sum(found * factors, axis=-1, keepdims=True)[:-1]
    is_exact = ops.all(ops.where(real[1:], unscaled, 1) > _SMALLEST_SUM)
    is_later = ops.cast(ops.arange(steps) > 0, scores.dtype)[:, None, None, None]
    return ops.log(ops.where(real, found, 1)) + is_later * largest, is_exact


class _Messages(NamedTuple):
    """For each step and tag, the logarithm of a scaled sum over paths.

    Attributes:
        arriving: Over all paths from the start up to this tag, without its own score.
        through: The same with that score.
        leaving: Over all paths from this tag to the end.
    """

    arriving: Tensor
    through: Tensor
    leaving: Tensor

    @classmethod
    def of(cls, both_ways: Tensor, scores: Tensor, real: Tensor) -> "_Messages":
        arriving, leaving = ops.unstack(both_ways, 2, axis=2)
        return cls(arriving, arriving + scores, _mirrored(leaving, real))

    @property
    def marginals(self) -> Tensor:
        return ops.softmax(self.through + self.leaving)


def _log_partition(scores: Tensor, real: Tensor, transitions: Tensor) -> Tensor:
    """For each row, the logarithm of the sum over all its paths. Its gradient needs no loop."""

    def find(scores: Tensor, counts: Tensor, transitions: Tensor) -> tuple[_Messages, Tensor]:
        paths = _both_ways(scores, counts), transitions
        quick, is_exact = _by_products(*paths, counts > 0)
        found = ops.cond(is_exact, lambda: quick, lambda: _by_terms(*paths))
        return _Messages.of(found, scores, counts), is_exact

    @ops.custom_gradient
    def total(*arguments: Tensor) -> tuple[Tensor, Any]:
        found, (_, counts, transitions) = find(*arguments), arguments

        def gradient(*received: Tensor, upstream: Tensor = None) -> tuple[Tensor, ...]:
            (messages, is_exact), moves = found, transitions
            if upstream is None:
                (upstream,) = received
            elif export.is_recorded_by_torch():  # for a gradient of this gradient
                (messages, is_exact), moves = find(*received), received[2]
            shares = messages.marginals * counts * upstream[:, None]
            return shares, None, _expected_moves(messages, shares, moves, is_exact)

        return ops.sum(ops.logsumexp(found[0].through, -1) * counts[..., 0], axis=0), gradient

    return total(scores, ops.cast(real, scores.dtype), transitions)


def _expected_moves(
    messages: _Messages, shares: Tensor, transitions: Tensor, may_multiply: Tensor
) -> Tensor:
    """(from, to): each tag's share, split among the tags that may have come before it."""
    before, arriving, shares = (
        ops.reshape(part, (-1, transitions.shape[0]))
        for part in (messages.through[:-1], messages.arriving[1:], shares[1:])
    )

    def by_products() -> Tensor:
        largest = ops.max(transitions)
        sums = ops.transpose(ops.softmax(before)) @ (shares * ops.exp(largest - arriving))
        return sums * ops.exp(transitions - largest)

    def by_terms() -> Tensor:
        parts = ops.softmax(before[..., None] + transitions, axis=1)
        return ops.sum(parts * shares[:, None], axis=0)

    return ops.cond(may_multiply, by_products, by_terms)
