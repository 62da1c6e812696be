"""The graphs that TensorFlow 1's recurrent helpers build, written with the ops that remain."""

import tensorflow as tf

from tests.convert.oracle import variable


def swap(x):
    return tf.transpose(x, [1, 0, 2])


def lstm_weights(scope, features, units):
    shapes = {"w": (features + units, 4 * units), "b": (4 * units,)}
    shapes |= dict.fromkeys(("wci", "wcf", "wco"), (units,))
    return {name: variable(f"{scope}/{name}", *shape) for name, shape in shapes.items()}


def zero_state(batch, units):
    return (tf.zeros([batch, units]),) * 2


def block_lstm(x, weights, state=None, steps=None, **options):
    """The bare op's seven outputs, for a time-major `x` and a state `(c, h)`."""
    c, h = state or zero_state(tf.shape(x)[1], weights["wci"].shape[0])
    steps = tf.cast(tf.shape(x)[0] if steps is None else steps, tf.int64)
    return tf.raw_ops.BlockLSTM(seq_len_max=steps, x=x, cs_prev=c, h_prev=h, **weights, **options)


def fused(x, weights, lengths=None, state=None, **options):
    """`LSTMBlockFusedCell`: the outputs and the final `(c, h)`."""
    units, batch = weights["wci"].shape[0], tf.shape(x)[1]
    state = state or zero_state(batch, units)
    steps = None if lengths is None else tf.reduce_max(lengths)
    _, cs, *_, h = block_lstm(x, weights, state, steps, **options)
    if lengths is None:
        return h, (cs[-1], h[-1])
    mask = tf.transpose(tf.sequence_mask(lengths, tf.shape(x)[0], tf.float32))
    h *= tf.tile(mask[..., None], [1, 1, units])
    ends = tf.stack([lengths, tf.range(batch)], 1)
    histories = (tf.concat([s[None], y], 0) for s, y in zip(state, (cs, h), strict=True))
    return h, tuple(tf.gather_nd(history, ends) for history in histories)


def backwards(run, x, lengths=None):
    """`run` over the time-major `x` reversed, with its outputs reversed again."""

    def turn(y):
        return tf.reverse(y, [0]) if lengths is None else tf.reverse_sequence(y, lengths, 0, 1)

    outputs, state = run(turn(x))
    return turn(outputs), state


def dense(scope, x, units):
    kernel = variable(f"{scope}/kernel", x.shape[-1], units)
    product = tf.tensordot(x, kernel, [[x.shape.rank - 1], [0]])
    return tf.nn.bias_add(product, variable(f"{scope}/bias", units))


def block_cell(weights, **options):
    def cell(x, state):
        _, c, *_, h = tf.raw_ops.LSTMBlockCell(
            x=x, cs_prev=state[0], h_prev=state[1], **weights, **options
        )
        return h, (c, h)

    return cell


def gru_cell(scope, features, units):
    gates, candidate = (
        variable(f"{scope}/{n}", features + units, k * units) for n, k in (("g", 2), ("c", 1))
    )

    def cell(x, h):
        reset, keep = tf.split(tf.sigmoid(tf.concat([x, h], 1) @ gates), 2, 1)
        h = keep * h + (1 - keep) * tf.tanh(tf.concat([x, reset * h], 1) @ candidate)
        return h, h

    return cell


def stacked(*cells):
    def cell(x, states):
        new = []
        for inner, state in zip(cells, states, strict=True):
            x, state = inner(x, state)
            new.append(state)
        return x, tuple(new)

    return cell


def _hold(done, old, new):
    return tf.nest.map_structure(lambda a, b: tf.compat.v1.where(done, a, b), old, new)


def dynamic_rnn(cell, x, state, lengths=None, dtype=tf.float32):
    """`tf.nn.dynamic_rnn` on a time-major `x`."""
    steps = tf.shape(x)[0]
    reads = tf.TensorArray(x.dtype, steps, element_shape=x.shape[1:]).unstack(x)
    limit = steps if lengths is None else tf.minimum(steps, tf.maximum(1, tf.reduce_max(lengths)))

    def body(t, writes, old):
        y, new = cell(reads.read(t), old)
        if lengths is not None:
            y, new = _hold(t >= lengths, (tf.zeros_like(y), old), (y, new))
        return t + 1, writes.write(t, y), new

    start = (0, tf.TensorArray(dtype, steps), state)
    _, writes, state = tf.while_loop(lambda t, *_: t < limit, body, start, maximum_iterations=steps)
    return writes.stack(), state


def static_rnn(cell, steps, state, lengths=None):
    """`tf.nn.static_rnn`, which skips work with two conds a step when it has lengths."""

    def guarded(t, x, old):
        idle = (tf.zeros([tf.shape(x)[0], tf.nest.flatten(old)[-1].shape[1]]), old)

        def run():
            fresh = cell(x, old)
            return tf.cond(
                t < tf.reduce_min(lengths), lambda: fresh, lambda: _hold(t >= lengths, idle, fresh)
            )

        return tf.cond(t >= tf.reduce_max(lengths), lambda: idle, run)

    outputs = []
    for t, x in enumerate(steps):
        y, state = cell(x, state) if lengths is None else guarded(t, x, state)
        outputs.append(y)
    return outputs, state


def crf_decode(scores, transitions, lengths):
    """The best tags for batch-major scores: a cond on one step, around two loops."""

    def forward(x, best):
        paths = best[:, :, None] + transitions[None]
        return tf.cast(tf.argmax(paths, 1), tf.int32), x + tf.reduce_max(paths, 1)

    def backward(pointers, tag):
        chosen = tf.gather_nd(pointers, tf.stack([tf.range(tf.shape(pointers)[0]), tag[:, 0]], 1))
        return chosen[:, None], chosen[:, None]

    def many():
        rest = tf.maximum(0, lengths - 1)
        pointers, best = dynamic_rnn(forward, swap(scores[:, 1:]), scores[:, 0], rest, tf.int32)
        last = tf.cast(tf.argmax(best, 1), tf.int32)[:, None]
        tags, _ = dynamic_rnn(
            backward, tf.reverse_sequence(pointers, rest, 0, 1), last, rest, tf.int32
        )
        return tf.reverse_sequence(tf.concat([last, swap(tags)[..., 0]], 1), lengths, 1)

    def one():
        return tf.cast(tf.argmax(tf.squeeze(scores, [1]), 1), tf.int32)[:, None]

    return many() if scores.shape[1] else tf.cond(tf.equal(tf.shape(scores)[1], 1), one, many)
