"""A loop over time that exports with an unknown length, or refuses to."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers.lstm.export import exporting, refuse_tracing


def scan_states(
    advance: Callable[[Any, Any], Any], initial: Any, sequences: Any, *, reverse: bool = False
) -> Any:
    """Every state that `advance(state, step)` passes through, stacked along a new first axis.

    `initial` and `sequences` are nests of tensors, the latter time-major, with None allowed.
    There is one state more than there are steps: the initial one is first, or last in reverse.
    """
    if keras.backend.backend() == "tensorflow":
        fill = _fill_buffers if exporting() else _fill_lists
        return fill(advance, initial, sequences, reverse)
    refuse_tracing()
    ends = tree.map_structure(lambda state: state[None], initial)
    present = [sequence for sequence in tree.flatten(sequences) if sequence is not None]
    if present[0].shape[0] == 0:
        return ends

    def body(state: Any, values: list[Any]) -> tuple[Any, Any]:
        remaining = iter(values)
        step = tree.map_structure(lambda s: None if s is None else next(remaining), sequences)
        state = advance(state, step)
        return state, state

    _, states = ops.scan(body, initial, present, reverse=reverse)
    parts = (states, ends) if reverse else (ends, states)
    return tree.map_structure(lambda *pair: ops.concatenate(pair), *parts)


def _fill_buffers(advance: Callable[..., Any], initial: Any, sequences: Any, reverse: bool) -> Any:
    # The one form that both ONNX and LiteRT accept. It may copy the buffers at every step.
    steps = ops.shape(next(s for s in tree.flatten(sequences) if s is not None))[0]

    def body(count: Any, state: Any, buffers: Any) -> tuple[Any, Any, Any]:
        t = steps - 1 - count if reverse else count
        step = tree.map_structure(lambda s: None if s is None else s[t], sequences)
        state = advance(state, step)
        row = ops.reshape(t if reverse else t + 1, (1, 1))
        buffers = tree.map_structure(
            lambda buffer, value: ops.scatter_update(buffer, row, value[None]), buffers, state
        )
        return count + 1, state, buffers

    buffers = tree.map_structure(
        lambda state: ops.broadcast_to(state[None], (steps + 1, *ops.shape(state))), initial
    )
    # TensorFlow refuses to scatter into an empty batch, which has nothing to compute anyway.
    limit = steps * ops.minimum(ops.size(tree.flatten(initial)[0]), 1)
    return ops.while_loop(lambda count, *_: count < limit, body, (0, initial, buffers))[2]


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
