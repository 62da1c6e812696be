"""Loops over time that export with an unknown length, or refuse to."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers import export

# The steps in a block, in a block of those, and so on.
_SPANS = (4096, 256, 16)


def scan_states(
    advance: Callable[[Any, Any], Any], initial: Any, sequences: Any, *, reverse: bool = False
) -> Any:
    """Every state that `advance(state, step)` passes through, stacked along a new first axis.

    `initial` and `sequences` are nests of tensors, the latter time-major, with None allowed.
    There is one state more than there are steps: the initial one is first, or last in reverse.
    """
    if keras.backend.backend() == "tensorflow":
        fill = _fill_buffers if export.target() else _fill_lists
        return fill(advance, initial, sequences, reverse)
    export.refuse_tracing()
    ends = tree.map_structure(lambda state: state[None], initial)
    present = [sequence for sequence in tree.flatten(sequences) if sequence is not None]
    if present[0].shape[0] == 0:
        return ends

    is_nested = tree.is_nested(sequences)  # on Torch, walking a nest takes as long as a step

    def body(state: Any, values: Any) -> tuple[Any, Any]:
        if is_nested:
            remaining = iter(values)
            values = tree.map_structure(lambda s: None if s is None else next(remaining), sequences)
        state = advance(state, values)
        return state, state

    _, states = ops.scan(body, initial, present if is_nested else sequences, reverse=reverse)
    parts = (states, ends) if reverse else (ends, states)
    return tree.map_structure(lambda *pair: ops.concatenate(pair), *parts)


def scan_in_blocks(
    advance: Callable[[Any, Any], Any],
    initial: Any,
    sequences: Any,
    keep: Callable[[Any], Any],
    spans: tuple[int, ...] = _SPANS,
) -> tuple[Any, Any]:
    """The final state, and what `keep` takes from the state after each step, stacked.

    The only loop that SavedModel, ONNX and LiteRT all accept writes into a tensor, and they copy
    that tensor at every turn. So loops are nested, each over a few blocks of the one around it.
    Nothing that is kept may be empty, unless the whole state is.
    """
    steps = ops.shape(next(s for s in tree.flatten(sequences) if s is not None))[0]
    spans = tuple(span for span in spans if not isinstance(steps, int) or span < steps)

    def body(start: Any, state: Any, buffers: Any) -> tuple[Any, Any, Any]:
        if spans:
            stop = ops.minimum(start + spans[0], steps)
            block = tree.map_structure(lambda s: None if s is None else s[start:stop], sequences)
            state, kept = scan_in_blocks(advance, state, block, keep, spans[1:])
            rows = ops.expand_dims(ops.arange(start, stop, dtype="int32"), 1)
        else:
            stop, rows = start + 1, ops.reshape(start, (1, 1))
            state = advance(state, tree.map_structure(lambda s: _row(s, start), sequences))
            kept = tree.map_structure(lambda value: ops.expand_dims(value, 0), keep(state))
        return (
            stop,
            state,
            tree.map_structure(lambda b, k: ops.scatter_update(b, rows, k), buffers, kept),
        )

    buffers = tree.map_structure(
        lambda s: ops.zeros((steps, *ops.shape(s)), s.dtype), keep(initial)
    )
    # TensorFlow refuses to scatter into an empty buffer. An empty state has nothing to compute.
    limit = steps * ops.minimum(sum(map(ops.size, tree.flatten(initial))), 1)
    return ops.while_loop(lambda start, *_: start < limit, body, (0, initial, buffers))[1:]


def _row(sequence: Any, index: Any) -> Any:
    import tensorflow as tf

    return None if sequence is None else tf.gather(sequence, index)  # one op in every runtime


def _fill_buffers(advance: Callable[..., Any], initial: Any, sequences: Any, reverse: bool) -> Any:
    def turned(values: Any) -> Any:
        return tree.map_structure(
            lambda s: s if s is None or not reverse else ops.flip(s, 0), values
        )

    _, later = scan_in_blocks(advance, initial, turned(sequences), lambda state: state)
    return turned(tree.map_structure(lambda a, b: ops.concatenate([a[None], b]), initial, later))


def _fill_lists(advance: Callable[..., Any], initial: Any, sequences: Any, reverse: bool) -> Any:
    # `ops.scan` does not bound its loop, without which XLA cannot compile the gradient.
    import tensorflow as tf

    steps = tf.shape(next(s for s in tree.flatten(sequences) if s is not None))[0]

    def listed(sequence: Any) -> Any:
        empty = tf.TensorArray(sequence.dtype, steps, element_shape=sequence.shape[1:])
        return empty.unstack(sequence)

    def begun(state: Any) -> Any:
        states = tf.TensorArray(state.dtype, steps + 1, element_shape=state.shape)
        return states.write(steps if reverse else 0, state)

    def body(count: Any, state: Any, lists: Any) -> tuple[Any, Any, Any]:
        t = steps - 1 - count if reverse else count
        state = advance(state, tree.map_structure(lambda s: None if s is None else s.read(t), rows))
        row = t if reverse else t + 1
        return count + 1, state, tree.map_structure(lambda a, s: a.write(row, s), lists, state)

    rows = tree.map_structure(lambda s: None if s is None else listed(s), sequences)
    start = (0, initial, tree.map_structure(begun, initial))
    lists = tf.while_loop(lambda count, *_: count < steps, body, start, maximum_iterations=steps)[2]
    return tree.map_structure(lambda states: states.stack(), lists)
