"""Stand-ins for cuDNN's kernels, so that the code around them runs on a CPU."""

import functools


def cudnn_rnn(input, input_h, input_c, params, rnn_mode, sequence_lengths, time_major, **_):
    """One batch-major layer, by the equations in cuDNN's manual."""
    import tensorflow as tf

    assert not time_major
    gates, features, units = 4 if rnn_mode == "lstm" else 3, input.shape[-1], input_h.shape[-1]
    w, r, bw, br = tf.split(params, [gates * units * n for n in (features, units, 1, 1)])
    w, r = (tf.reshape(weight, (gates * units, -1)) for weight in (w, r))
    h, c, outputs = input_h[:, 0], input_c[:, 0] if gates == 4 else input_h[:, 0], []
    for t, x in enumerate(tf.unstack(input, axis=1)):
        a, b = (
            tf.split(tf.matmul(v, weight, transpose_b=True) + bias, gates, 1)
            for v, weight, bias in ((x, w, bw), (h, r, br))
        )
        first, second = (tf.sigmoid(a[i] + b[i]) for i in (0, 1))
        if rnn_mode == "lstm":
            new_c = second * c + first * tf.tanh(a[2] + b[2])
            new_h = tf.sigmoid(a[3] + b[3]) * tf.tanh(new_c)
        else:
            new_c = new_h = (1 - second) * tf.tanh(a[2] + first * b[2]) + second * h
        real = (t < sequence_lengths)[:, None]
        h, c = tf.where(real, new_h, h), tf.where(real, new_c, c)
        outputs.append(tf.where(real, h, tf.zeros_like(h)))
    return tf.stack(outputs, 1), h[:, None], c[:, None], None, None


def jax_lstm(x, h, c, weights, lengths, **options):
    """Like the real primitive, it has a gradient but no batching rule."""
    from jax.experimental import rnn

    sizes = [options[key] for key in ("input_size", "hidden_size", "num_layers", "bidirectional")]
    x = jax_primitive().bind(x)
    return rnn.lstm_ref(x, h, c, *rnn.unpack_lstm_weights(weights, *sizes), lengths, **options)


LOWERS = {"on_a_cpu": True}


@functools.cache
def jax_primitive():
    from jax.extend.core import Primitive
    from jax.interpreters import ad, mlir

    def lower(context, x):
        if not LOWERS["on_a_cpu"]:
            raise NotImplementedError("MLIR translation rule for cuDNN not found for platform cpu")
        return [x]

    primitive = Primitive("cudnn")
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    ad.deflinear2(primitive, lambda upstream, x: [primitive.bind(upstream)])
    mlir.register_lowering(primitive, lower)
    return primitive
