"""Draws small training graphs. Each block is built twice: for the file, and for inference."""

import random
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.python.training.moving_averages import assign_moving_average

from tests.convert.files.helpers import normal, v1, variable

WIDTH = 4


def by_sums(x, axes):
    """As TensorFlow 1.0 and 1.1 take moments."""
    shift = tf.stop_gradient(tf.reduce_mean(x, axes))
    count, *sums, _ = tf.nn.sufficient_statistics(x, axes, shift)
    return [tf.reshape(moment, [-1]) for moment in tf.nn.normalize_moments(count, *sums, shift)]


def by_squares(x, axes):
    mean = tf.reduce_mean(x, axes)
    return mean, tf.reduce_mean(tf.square(x), axes) - tf.square(mean)


def masked(x, axes):
    weights = tf.cast(x[..., :1] > -1, x.dtype) + 0.1
    return tf.nn.weighted_moments(x, axes, weights)


def written_out(moments, normalise):
    def norm(x, gamma, beta, given):
        statistics = given or moments(x, [0, 1])
        return normalise(x, *statistics, beta, gamma, 1e-3), statistics

    return norm


def by_hand(x, mean, variance, beta, gamma, epsilon):
    return (x - mean) / tf.sqrt(variance + epsilon) * gamma + beta


def fused(x, gamma, beta, given):
    y, *statistics = v1.nn.fused_batch_norm(
        x[:, None], gamma, beta, *given or (), is_training=not given
    )
    return y[:, 0], statistics


def fused_without_bessel(x, gamma, beta, given):
    y, (mean, variance) = fused(x, gamma, beta, given)
    count = tf.cast(tf.size(x) / WIDTH, x.dtype)
    return y, (mean, variance * ((count - 1) / count))


def fused_with_other_moments(x, gamma, beta, given):
    return fused(x, gamma, beta, given)[0], tf.nn.moments(x, [0, 1])


def half_precision(x, gamma, beta, given):
    half = tf.cast(x, tf.float16)
    statistics = given or [tf.cast(moment, x.dtype) for moment in tf.nn.moments(half, [0, 1])]
    mean, variance, *weights = (tf.cast(v, half.dtype) for v in (*statistics, beta, gamma))
    y = tf.nn.batch_normalization(half, mean, variance, *weights, 1e-3)
    return tf.cast(y, x.dtype), statistics


def virtual_batches(x, gamma, beta, given):
    rows = tf.reshape(x, [2, -1, 5, WIDTH])
    each = given or tf.nn.moments(rows, [0, 2], keepdims=True)
    y = tf.reshape(tf.nn.batch_normalization(rows, *each, beta, gamma, 1e-3), [-1, 5, WIDTH])
    return y, given or [tf.reshape(tf.reduce_mean(m, 1, keepdims=True), [-1]) for m in each]


def after_pooling(x, gamma, beta, given):
    pooled = tf.reduce_mean(x, 1)
    statistics = given or tf.nn.moments(pooled, [0])
    return x + tf.nn.batch_normalization(pooled, *statistics, beta, gamma, 1e-3)[
        :, None
    ], statistics


NORMS = {
    "moments": written_out(tf.nn.moments, tf.nn.batch_normalization),
    "sums": written_out(by_sums, tf.nn.batch_normalization),
    "weighted": written_out(masked, tf.nn.batch_normalization),
    "by hand": written_out(tf.nn.moments, by_hand),
    "squares": written_out(by_squares, by_hand),
    "fused": fused,
    "fused without Bessel": fused_without_bessel,
    "float16": half_precision,
    "virtual batches": virtual_batches,
    "after pooling": after_pooling,
    "other moments": fused_with_other_moments,
}


def two_averages(average, value):
    slower = v1.get_variable(f"{average.op.name}_slow", initializer=np.ones(WIDTH, "float32"))
    return tf.group(*(UPDATES["subtract"](each, value) for each in (average, slower)))


def scheduled(average, value):
    step = tf.cast(v1.train.get_or_create_global_step(), tf.float32)
    momentum = tf.minimum(0.9, (1 + step) / (2 + step))
    return average.assign(momentum * average + (1 - momentum) * value)


UPDATES = {
    "subtract": lambda average, value: assign_moving_average(average, value, 0.75, False),
    "debiased": lambda average, value: assign_moving_average(average, value, 0.75, True),
    "blend": lambda average, value: average.assign(average * 0.75 + 0.25 * value),
    "add": lambda average, value: average.assign_add((value - average) * 0.25),
    "in one": lambda average, value: average.assign(average - 0.25 * (average - value)),
    "scheduled": scheduled,
    "divided": lambda average, value: average.assign((3 * average + value) / 4),
    "clipped": lambda average, value: average.assign(tf.minimum(average * 0.5 + value * 0.5, 9)),
    "two": two_averages,
}
# Those that the importer need not see through.
DOUBTFUL = {"other moments", "clipped", "two", "zoneout"}


def uniform(x):
    return tf.random.uniform(tf.shape(x))


DROPOUTS = {
    "current": lambda x, keep: tf.nn.dropout(x, 1 - keep),
    "floor": lambda x, keep: x / keep * tf.floor(keep + uniform(x)),
    "mask first": lambda x, keep: tf.cast(uniform(x) < keep, x.dtype) * x / keep,
    "select": lambda x, keep: tf.where(uniform(x) < keep, x / keep, tf.zeros_like(x)),
    "zoneout": lambda x, keep: keep * tf.nn.dropout(tf.tanh(x) - x, 1 - keep) + x,
}


@dataclass
class Design:
    norms: list[tuple[str, str]]
    dropout: str
    flag: str  # "none", "given", "default" or "keep": what tells the graph that it trains
    is_training: bool
    keep_is_fed: bool
    was_trained: bool
    updates_at_every_run: bool
    resource: bool
    v2: bool

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        count = rng.choice([1, 1, 2])
        norms = [(rng.choice(list(NORMS)), rng.choice(list(UPDATES))) for _ in range(count)]
        dropout, flag = (
            rng.choice(list(DROPOUTS)),
            rng.choice(["none", "none", "given", "default", "keep"]),
        )
        is_training, was_trained = rng.random() < 0.6, rng.random() < 0.8
        keep_is_fed, attached, resource, v2 = (rng.random() < 0.5 for _ in range(4))
        keep_is_fed |= flag == "keep" or dropout == "zoneout"
        attached &= flag == "none" or not v2  # or both branches wait, and the averages are state
        return cls(
            norms,
            dropout,
            flag,
            is_training,
            keep_is_fed,
            was_trained,
            attached,
            resource or v2,
            v2,
        )

    @property
    def may_be_refused(self):
        return bool(DOUBTFUL & {self.dropout, *(name for pair in self.norms for name in pair)})

    def build(self):
        """The input, the file's output, the right output, the updates, and two sets of feeds."""
        x = v1.placeholder(tf.float32, [None, 5, WIDTH], "x")
        keep = v1.placeholder(tf.float32, [], "keep") if self.keep_is_fed else tf.constant(0.75)
        flag = {
            "none": lambda: None,
            "given": lambda: v1.placeholder(tf.bool, [], "flag"),
            "default": lambda: v1.placeholder_with_default(self.is_training, [], "flag"),
            "keep": lambda: keep < 1,
        }[self.flag]()
        v1.train.get_or_create_global_step()
        y = right = x
        updates = []
        for index, (norm, update) in enumerate(self.norms):
            with v1.variable_scope(f"block_{index}", use_resource=self.resource):
                y, right = self._block(y, right, flag, NORMS[norm], UPDATES[update], updates)
        y = DROPOUTS[self.dropout](y, keep)
        right = tf.tanh(right) if self.dropout == "zoneout" else right
        constants = {"keep": 0.75} if self.keep_is_fed else {}
        constants |= {"flag": self.is_training} if self.flag == "given" else {}
        training = {keep: 0.75} | ({flag: True} if self.flag in ("given", "default") else {})
        return x, tf.identity(y, "y"), right, updates, constants, training

    def _block(self, y, right, flag, norm, update, updates):
        kernel, gamma, beta = (
            variable(name, *shape, resource=self.resource)
            for name, shape in [("kernel", (WIDTH, WIDTH)), ("gamma", [WIDTH]), ("beta", [WIDTH])]
        )
        averages = [
            v1.get_variable(name, initializer=np.full(WIDTH, start, "float32"), trainable=False)
            for name, start in (("first", 0), ("second", 1))
        ]
        y, right = (tf.tensordot(h, kernel, 1) + normal(WIDTH) for h in (y, right))
        trained, statistics = norm(y, gamma, beta, None)
        made = [update(*pair) for pair in zip(averages, statistics, strict=True)]
        updates += made

        def training():
            with tf.control_dependencies(made if self.updates_at_every_run else []):
                return tf.identity(trained)

        def inference(h=y):
            return norm(h, gamma, beta, [tf.convert_to_tensor(each) for each in averages])[0]

        trains = flag is None or (self.is_training and self.flag != "keep")
        uses_batch = trains and not self.was_trained
        return (
            training() if flag is None else tf.cond(flag, training, inference),
            norm(right, gamma, beta, None)[0] if uses_batch else inference(right),
        )
