"""64-bit arithmetic equals TensorFlow's, or is refused with a cut that does."""

import ast
import random
import re
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import keras_seqlayers as ksl
from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written, assert_equal, bare, integers, normal, v1, variable

X, IDS, LENGTHS = normal(3, 5, 4), integers(9, 3, 5).astype("int64"), np.int64([5, 1, 3])
SECONDS = 1.7e9 + np.abs(normal(3, 5)).astype("float64").cumsum(1) * 20
MILLISECONDS = (SECONDS * 1000).astype("int64")
HASHES = np.random.default_rng(0).integers(0, 2**40, (3, 5))


def single(x):
    return tf.cast(x, tf.float32)


def embed(ids):
    return tf.gather(variable("table", 10, 2), ids)


def gaps(times):
    return times[:, 1:] - times[:, :-1]


def masked(x, lengths):
    return x * tf.sequence_mask(lengths, tf.shape(x)[1], tf.float32)[..., None]


def scanned(step, x):
    return rnn.swap(tf.scan(step, rnn.swap(x[..., None]), tf.ones_like(x[:, :1])))


def last_step(x, lengths):
    rows = tf.range(tf.shape(x, tf.int64)[0])
    return tf.gather_nd(x, tf.stack([rows, lengths - 1], 1))


def dense64(x):
    return tf.tanh(x @ normal(4, 4).astype("float64") + normal(4).astype("float64"))


def whole(x):
    return tf.cast(x, tf.int64)


EXACT = {
    "ids": (lambda i: [embed(i + 1), i > 0, single(i), i * 2, tf.reduce_sum(tf.sign(i), 1)], IDS),
    "one-hot ids": (lambda i: [tf.one_hot(i, 9), single(i)], IDS),
    "a column of ids": (lambda r: tf.one_hot(r[..., 0], 9), np.stack([IDS, HASHES], 2)),
    "shifted ids": (lambda i: [embed(i[:, :-1]), tf.equal(i, 3)], IDS),
    "ids and their mask": (lambda i: [embed(tf.cast(i, tf.int32)), tf.not_equal(i, 0)], IDS),
    "masked ids": (lambda i, x: tf.one_hot(i * whole(x[..., 0] > 0), 9), IDS, X),
    "forced ids": (lambda i, x: tf.one_hot(tf.where(x[..., 0] > 0, i, tf.argmax(x, 2)), 9), IDS, X),
    "segments": (lambda starts: tf.one_hot(tf.cumsum(starts, 1), 9), IDS % 2),
    "lengths of a mask": (
        lambda m, x: masked(x, tf.reduce_sum(m, 1)) * single(m)[..., None],
        IDS % 2,
        X,
    ),
    "a mean": (lambda x, n: tf.reduce_sum(masked(x, n), 1) / single(n)[:, None], X, LENGTHS),
    "the longest": (lambda x, n: [x[..., 0] * single(tf.sequence_mask(n)), single(n)], X, LENGTHS),
    "strided lengths": (lambda x, n: [masked(x, (n + 1) // 2), n * 160], X, LENGTHS),
    "capped lengths": (lambda x, n: masked(x, tf.minimum(tf.maximum(n, 2), 4)), X, LENGTHS),
    "true division": (lambda x, n: masked(x, whole(tf.math.ceil(n / 2))), X, LENGTHS),
    "the last step": (lambda x, n: [last_step(x, n), tf.reduce_sum(n)], X, LENGTHS),
    "low bits": (lambda h: [tf.cast(y, tf.int32) for y in (h[:, 1:], gaps(h) * 31)], HASHES),
    "positions": (lambda x: [tf.argmax(x, 2) * 1000 + 1, tf.math.count_nonzero(x, 1)], X),
    "a tally": (lambda x: scanned(tf.add, whole(x[..., 0] > 0)), X),
    "just cast": (lambda t: single(t[:, 1:, None]), SECONDS),
}


@pytest.mark.parametrize("name", EXACT)
def test_what_fits_in_32_bits_equals_tensorflow(name):
    graph = Written(*EXACT[name])
    actual = graph.imported(batch_first=False).predict_on_batch(bare(graph.arrays))
    assert_equal(actual, graph.expected())


@pytest.mark.one_backend
def test_an_input_is_ids_if_each_of_its_unrolled_steps_is():
    def unrolled(count):
        return lambda i: [tf.add_n(list(map(embed, tf.unstack(i, axis=1)[:count]))), tf.sign(i)]

    Written(unrolled(5), IDS, dynamic=1).check()
    with pytest.raises(ksl.GraphImportError, match="64 bits"):
        Written(unrolled(4), IDS, dynamic=1).imported()


REFUSED = {
    "gaps": (lambda t: tf.tanh(single(gaps(t))), SECONDS),
    "gaps and a shape": (lambda t: single(gaps(t)) / single(tf.shape(t)[1]), SECONDS),
    "standardised": (lambda t, x: x * single((t - 1.7e9) / 60)[..., None], SECONDS, X),
    "time of day": (lambda t: tf.sin(single(t % 86400.0)), SECONDS),
    "a deadline": (lambda t: single(t > 1.7e9 + 30), SECONDS),
    "a filter": (lambda t: tf.tanh(single(t[:, :2] @ np.float64([[-1], [1]]))), SECONDS),
    "seconds in int32": (lambda t: -single(gaps(tf.cast(t, tf.float64))), SECONDS.astype("int32")),
    "buckets": (lambda h: [embed(h % 10), single(h > 0)], HASHES),
    "a mask of times": (lambda t, x: x * single(t > 0)[..., None], MILLISECONDS, X),
    "a mask of keys": (lambda k, x: masked(x, tf.math.count_nonzero(k, 1)), IDS << 32, X),
    "signs": (lambda t, x: masked(x, tf.reduce_sum(tf.sign(t), 1)), MILLISECONDS, X),
    "scaled lengths": (lambda x, n: -single(tf.sequence_mask(n * 2**31, whole(5))), X, LENGTHS),
    "scaled classes": (lambda i: -tf.one_hot(i * 2**16 * 2**16, 9), IDS),
    "capped": (lambda h: embed(tf.minimum(h, 9)), HASHES),
    "capped by a choice": (lambda h: embed(tf.where(h > 9, whole(9), h)), HASHES),
    "capped by a mask": (lambda h: embed(h * whole(h < 9)), HASHES),
    "a large number": (lambda h: tf.math.log(single(h)), HASHES),
    "small gaps": (lambda t: embed(gaps(t)), IDS.cumsum(1) + 2**40),
    "beside ids": (lambda r: embed(r[:, 0]) * single(r[:, 1:]), np.int64([[1, 2**40]])[..., None]),
    "a key": (lambda x, key: [tf.tanh(x), tf.identity(key)], X, HASHES),
    "hashed ids": (lambda i: embed(whole(i) * 116049371 * 97 % 10), IDS.astype("int32")),
    "floats made whole": (lambda x: embed(whole(x * 1e12) % 10), X),
    "a loop": (lambda x: embed(scanned(lambda a, b: a * 999 + b, tf.argmax(x, 2)) % 10), X),
    "a sum in a loop": (lambda t: -single(scanned(lambda a, b: b - a, t)), SECONDS),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_64_bits_is_refused_with_a_cut_that_works(name):
    graph = Written(*REFUSED[name], dynamic=1 if name == "beside ids" else 2)
    with pytest.raises(ksl.GraphImportError, match="64 bits") as caught:
        graph.imported()
    advice = re.findall(r"(inputs|outputs)=(\[.*?\])", str(caught.value))
    options = {key: ast.literal_eval(names) for key, names in advice}
    model = graph.imported(**options, batch_first=False)
    with v1.Session(graph=graph.graph) as session:
        fetches = options["inputs"], options.get("outputs", graph.outputs)
        given, expected = session.run(fetches, dict(zip(graph.inputs, graph.arrays, strict=True)))
    assert_equal(model.predict_on_batch(bare(given)), expected)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("function", "is_listed"),
    [
        (lambda n: [embed(n + 1), single(n)], False),  # TensorFlow fails on a large one
        (lambda n: tf.sequence_mask(n, 6), False),  # it casts them to int32 itself
        (lambda n: tf.sequence_mask(n, whole(6)), True),
        (lambda n: [embed(tf.cast(n, tf.int32)), single(n)], True),
        (lambda n: embed(tf.maximum(n, 0)), True),
        (lambda n: tf.one_hot(n, 9), True),
    ],
)
def test_ids_and_lengths_that_must_fit_are_listed_if_tensorflow_takes_any(function, is_listed):
    changes = Written(function, LENGTHS).check().import_report.changes
    assert [(c.kind, c.nodes) for c in changes] == [("precision", ("in0",))] * is_listed


STEPS = [
    *(tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum),
    lambda a, b: a // (tf.abs(b) + 1),
    lambda a, b: tf.where(a > b, a, b),
    lambda a, b: tf.cumsum(a, 1),
    lambda a, b: tf.sign(a),
    lambda a, b: whole(tf.cast(a, tf.int32)),
]
ENDS = [
    *(single, embed, lambda a: a > 0, lambda a: tf.cast(a, tf.int32), lambda a: tf.one_hot(a, 9)),
    lambda a: tf.sequence_mask(a, 6),
    lambda a: tf.math.count_nonzero(a, 1),
]


def outcome_of_drawn_arithmetic(seed):
    rng = random.Random(seed)

    def function(*values):
        for step in rng.choices(STEPS, k=rng.randrange(3)):
            other = rng.choice([*values, *(whole(n) for n in (1, 1000, 2**30))])
            values += (step(values[-1], other),)
        return [end(rng.choice(values)) for end in rng.choices(ENDS, k=rng.randint(1, 2))]

    graph = Written(function, IDS)
    try:
        model = graph.imported(batch_first=False)
    except ksl.GraphImportError as error:
        if "64 bits" in str(error):
            return "refused"
        raise
    large = [] if model.import_report.changes else [MILLISECONDS, HASHES, IDS + (IDS << 32)]
    for array in IDS, *large:
        try:
            expected = graph.expected(array)
        except tf.errors.InvalidArgumentError:  # no id of the table
            continue
        assert_equal(model.predict_on_batch(array), expected)
    return "exact" if large else "limited"


def test_drawn_arithmetic_is_exact_or_refused_or_lists_its_limit():
    outcomes = Counter(map(outcome_of_drawn_arithmetic, range(60)))
    assert min(outcomes[each] for each in ("exact", "limited", "refused")) >= 5


@pytest.mark.one_backend
def test_the_cut_is_just_behind_the_arithmetic():
    graph = Written(lambda h: embed(tf.math.floormod(h, 10, name="bucket")), HASHES)
    with pytest.raises(ksl.GraphImportError, match=r"'bucket' \(FloorMod\).*inputs=\['bucket:0'\]"):
        graph.imported()


@pytest.mark.one_backend
def test_a_length_times_a_fraction_is_not_floored_in_single_precision():
    def function(x, lengths):
        return masked(x, tf.cast(tf.cast(lengths, tf.float64) * 0.7, tf.int32))

    with pytest.raises(ksl.GraphImportError, match="floats may need 64 bits"):
        Written(function, X, LENGTHS).imported()


def test_a_network_in_float64_runs_in_single_precision_and_says_so():
    graph = Written(lambda x: tf.nn.softmax(dense64(dense64(x / 3) + x)), X.astype("float64"))
    model = graph.imported()
    assert [change.kind for change in model.import_report.changes] == ["precision"]
    assert_equal(model.predict_on_batch(graph.arrays[0]), graph.expected())


@pytest.mark.one_backend
def test_a_comparison_in_float64_is_listed():
    model = Written(lambda x: tf.greater(tf.cast(x, tf.float64), 0.1, "above"), X).check()
    assert [(c.kind, c.nodes) for c in model.import_report.changes] == [("precision", ("above",))]


@pytest.mark.one_backend
def test_a_network_in_float64_is_refused_its_differences():
    with pytest.raises(ksl.GraphImportError, match=r"'sub' \(Sub\).*inputs=\['sub:0'\]"):
        Written(lambda x: dense64(x - 1.7e9), X.astype("float64")).imported()


@pytest.mark.one_backend
def test_the_cut_names_a_tensor_once():
    def function(x):
        shifted = x - 1.7e9
        same = tf.raw_ops.Transpose(x=shifted, perm=[0, 1, 2])
        return tf.reshape(dense64(tf.reshape(same, [-1, 4])), tf.shape(shifted))

    with pytest.raises(ksl.GraphImportError, match=r"inputs=\['sub:0'\]"):
        Written(function, X.astype("float64")).imported()
