"""Draws Functional graphs from a seed. Every stage maps (batch, time, 4) to (batch, time', 4)."""

import itertools
import random

from keras import layers, ops

import keras_seqlayers as ksl

WIDTH = 4
# A row of this length keeps a step, whatever is drawn.
SHORTEST, MOST_RESIZES = 13, 2


class Graph:
    """The same seed gives the same layers, under the same names.

    Attributes:
        is_gentle: Whether all stages are right without a wrapper.
        has_no_rule: Whether a stage may be refused even inside a wrapper.
        keeps_steps: Whether the output has the input's steps.
    """

    def __init__(self, seed, is_wrapped, is_gentle):
        self.random = random.Random(seed)
        self.is_wrapped = is_wrapped
        self.is_gentle = is_gentle
        self.has_no_rule, self.keeps_steps = False, True
        self.drawn = []
        self._numbers = itertools.count()

    def __call__(self, x):
        """With no wrapper, the last layer is one of ours, as nothing is promised after that."""
        x, resizes = self.layer(layers.Dense, WIDTH)(x), 0
        for _ in range(self.pick(2, 3, 4)):
            if not self.is_gentle and resizes < MOST_RESIZES and self.random.random() < 0.35:
                x, resizes, self.keeps_steps = self.stage(RESIZING, x), resizes + 1, False
            else:
                x = self.same_steps(x, depth=0)
        x = self.layer(ksl.BlockLSTM, WIDTH)(x)
        self.keeps_steps = self.keeps_steps and self.pick(True, False)
        endings = ENDINGS if self.is_wrapped else [last_time_step]
        return x if self.keeps_steps else self.stage(endings, x)

    def same_steps(self, x, depth):
        if depth < 2 and self.random.random() < 0.4 - 0.2 * depth:
            left = self.same_steps(x, depth + 1)
            right = self.same_steps(x, depth + 1) if self.pick(True, False) else x
            return self.stage(JOINS, left, right)
        if self.is_gentle or self.random.random() < 0.3:
            return self.stage(GENTLE, x)
        if self.random.random() < 0.03:
            self.has_no_rule = True
            return self.stage(WITHOUT_RULE, x)
        return self.stage(MIXING, x)

    def stage(self, stages, *tensors):
        stage = self.random.choice(stages)
        self.drawn.append(stage.__name__)
        return stage(self, *tensors)

    def pick(self, *options):
        return self.random.choice(options)

    def layer(self, cls, *args, **kwargs):
        return cls(*args, **kwargs, name=f"{cls.__name__}_{next(self._numbers)}")


GENTLE, MIXING, RESIZING, JOINS, ENDINGS, WITHOUT_RULE = ([] for _ in range(6))


def among(stages):
    def register(stage):
        stages.append(stage)
        return stage

    return register


@among(GENTLE)
def dense(g, x):
    return g.layer(layers.Dense, WIDTH, g.pick("tanh", "relu", "softmax"))(x)


@among(GENTLE)
def arithmetic(g, x):
    return g.pick(ops.tanh, lambda x: 1 - x / 2, lambda x: ops.log(1 + x * x), ops.softmax)(x)


@among(GENTLE)
def features(g, x):
    return ops.concatenate([x[..., 1:], ops.mean(x, -1, keepdims=True)], -1)


@among(GENTLE)
def ours(g, x):
    return g.pick(
        lambda: g.layer(ksl.BlockLSTM, WIDTH),
        lambda: g.layer(ksl.Bidirectional, ksl.BlockLSTM(WIDTH // 2)),
        lambda: g.layer(ksl.TimeDistributedFF, layers.Dense(WIDTH)),
    )()(x)


@among(MIXING)
def convolution(g, x):
    options = {"padding": g.pick("same", "causal"), "dilation_rate": g.pick(1, 2)}
    return g.layer(layers.Conv1D, WIDTH, g.pick(2, 3, 4), **options)(x)


@among(MIXING)
def pooling(g, x):
    return g.layer(g.pick(layers.MaxPooling1D, layers.AveragePooling1D), g.pick(2, 3), 1, "same")(x)


@among(MIXING)
def image(g, x):
    x = ops.swapaxes(g.layer(layers.Reshape, (-1, 2, 2))(x), 1, 2)
    x = g.layer(layers.Conv2D, 2, g.pick(2, 3), padding="same")(x)
    return g.layer(layers.Reshape, (-1, WIDTH))(g.layer(layers.Permute, (2, 1, 3))(x))


@among(MIXING)
def recurrence(g, x):
    cls = g.pick(layers.LSTM, layers.GRU, layers.SimpleRNN)
    if g.pick(True, False):
        return g.layer(cls, WIDTH, return_sequences=True)(x)
    return g.layer(layers.Bidirectional, cls(WIDTH // 2, return_sequences=True))(x)


@among(MIXING)
def normalisation(g, x):
    return g.pick(
        lambda: g.layer(layers.BatchNormalization, epsilon=0.1),
        lambda: g.layer(layers.GroupNormalization, 2, epsilon=0.1),
        lambda: g.layer(layers.LayerNormalization, epsilon=0.1),
        # Keras's own layer fails on the mask of a sequence, before one of ours is reached.
        lambda: g.layer(layers.Softmax, 1) if g.is_wrapped else lambda x: ops.softmax(x, 1),
    )()(x)


@among(MIXING)
def statistic(g, x):
    return x - g.pick(ops.mean, ops.max, ops.min, ops.var, ops.logsumexp)(x, 1, keepdims=True)


@among(MIXING)
def one_step(g, x):
    return x * ops.sigmoid(g.pick(lambda: x[:, -1:], lambda: x[:, 0][:, None])())


@among(MIXING)
def running_sum(g, x):
    return ops.tanh(ops.cumsum(x, axis=1) / 4)


@among(MIXING)
def backwards(g, x):
    return ops.flip(convolution(g, ops.flip(x, 1)), 1)


@among(MIXING)
def shifted(g, x):
    return g.layer(layers.Cropping1D, (1, 0))(g.layer(layers.ZeroPadding1D, (0, 1))(x)) + x


@among(MIXING)
def attention(g, x):
    memory, is_causal = g.pick(x, x[:, ::2], ops.flip(x, 1)), g.pick(True, False)
    if g.pick(True, False):
        return g.layer(layers.Attention)([x, memory], use_causal_mask=is_causal)
    return g.layer(layers.MultiHeadAttention, 2, 2)(x, memory, use_causal_mask=is_causal)


@among(MIXING)
def attention_by_hand(g, x):
    keys = g.pick(dense, convolution)(g, x)
    return ops.softmax(ops.einsum("bqf,bkf->bqk", ops.tanh(x), keys)) @ keys


@among(RESIZING)
def strided(g, x):
    window = g.pick(1, 2, 3), g.pick(1, 2, 3), g.pick("valid", "same")
    left = g.layer(layers.Conv1D, WIDTH, *window)(x)
    right = g.layer(g.pick(layers.MaxPooling1D, layers.AveragePooling1D), *window)(x)
    return g.pick(left, right, left + right)


@among(RESIZING)
def longer(g, x):
    return g.pick(
        lambda: g.layer(layers.Conv1DTranspose, WIDTH, g.pick(2, 3), 2, g.pick("valid", "same")),
        lambda: g.layer(layers.UpSampling1D, 2),
        lambda: g.layer(layers.ZeroPadding1D, (g.pick(0, 1), 2)),
    )()(x)


@among(RESIZING)
def sliced(g, x):
    return g.pick(x[:, 1:-1], x[:, -5:], x[:, :6], x[:, 1::2], x[:, 1:] - x[:, :-1], ops.flip(x, 1))


@among(RESIZING)
def reshaped(g, x):
    x = g.layer(layers.Reshape, (-1, 2))(x)
    if g.pick(True, False):
        x = g.layer(layers.Reshape, (-1, WIDTH))(g.layer(layers.Conv1D, 2, 3, padding="same")(x))
    return dense(g, x)


@among(RESIZING)
def joined_in_time(g, x):
    return ops.concatenate([x, g.pick(x[:, :2], x[:, -1:], ops.tanh(x))][:: g.pick(1, -1)], 1)


@among(JOINS)
def by_op(g, left, right):
    return g.pick(ops.add, lambda a, b: a * ops.sigmoid(b), lambda a, b: a / (1 + b * b))(
        left, right
    )


@among(JOINS)
def by_layer(g, left, right):
    return g.layer(g.pick(layers.Add, layers.Average, layers.Multiply))([left, right])


@among(JOINS)
def side_by_side(g, left, right):
    both = ops.concatenate([left, right], -1), g.layer(layers.Concatenate)([left, right])
    return dense(g, g.pick(*both))


@among(ENDINGS)
def last_time_step(g, x):
    return g.layer(ksl.LastTimeStep)(x)


@among(ENDINGS)
def pooled(g, x):
    x = g.pick(
        lambda: g.layer(layers.GlobalAveragePooling1D)(x)[:, None],
        lambda: g.layer(layers.GlobalMaxPooling1D, keepdims=True)(x),
        lambda: ops.sum(x * ops.softmax(x, 1), 1, keepdims=True),
        lambda: x[:, -1:],
    )()
    return x[:, 0]


@among(WITHOUT_RULE)
def rolled(g, x):
    return ops.roll(x, 1, axis=1)


@among(WITHOUT_RULE)
def sorted_in_time(g, x):
    return ops.sort(x, axis=1)
