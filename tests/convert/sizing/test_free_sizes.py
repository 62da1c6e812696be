"""A graph written for one size, set free, equals the same network written for another size."""

import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers import GraphImportError, verify_import
from keras_seqlayers.convert.sizing import sweep
from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.constants import constant
from tests.convert.oracle import (
    Written,
    assert_all_weights_train,
    assert_equal,
    bare,
    kinds,
    normal,
    reloaded,
    variable,
)
from tests.convert.recurrent_graphs import (
    backwards,
    block_cell,
    crf_decode,
    dense,
    dynamic_rnn,
    fused,
    gru_cell,
    lstm_weights,
    static_rnn,
    swap,
    zero_state,
)

FEATURES, UNITS = 3, 4


def weights(scope="lstm", features=FEATURES):
    return lstm_weights(scope, features, UNITS)


def flat_dense(x, units):
    """As DeepSpeech writes it, with the sizes in the reshapes."""
    flat = tf.reshape(x, [-1, x.shape[-1]]) @ variable(f"w{units}", x.shape[-1], units)
    return tf.reshape(tf.minimum(tf.nn.relu(flat), 6.0), [*x.shape[:-1], units])


def streaming(x, lengths, c, h):
    y, state = fused(flat_dense(swap(x), FEATURES), weights(), lengths, (c, h))
    return tf.nn.softmax(swap(flat_dense(y, 5))), *state


def two_directions(x, lengths):
    ahead, _ = fused(swap(x), weights(), lengths)
    back, _ = backwards(lambda y: fused(y, weights("back"), lengths), swap(x), lengths)
    return swap(tf.concat([ahead, back], 2))


def looped_gru(x, lengths):
    state = tf.tile(variable("start", 1, UNITS), [x.shape[0], 1])
    y, state = dynamic_rnn(gru_cell("gru", FEATURES, UNITS), swap(x), state, lengths)
    return swap(y), state


def unrolled(x):
    steps, _ = static_rnn(
        block_cell(weights()), tf.unstack(x, axis=1), zero_state(x.shape[0], UNITS)
    )
    return dense("head", steps[-1], 2)


def split_both_ways(x):
    steps = tf.split(tf.reshape(swap(x), [-1, FEATURES]), x.shape[1])
    start = zero_state(x.shape[0], UNITS)
    ahead, _ = static_rnn(block_cell(weights()), steps, start)
    back, _ = static_rnn(block_cell(weights("back")), steps[::-1], start)
    return tf.stack([tf.concat(pair, 1) for pair in zip(ahead, back[::-1], strict=True)], 1)


def last_real_step(x, lengths):
    rows, steps, _ = x.shape
    return tf.gather(tf.reshape(tf.tanh(x), [-1, FEATURES]), tf.range(rows) * steps + (lengths - 1))


def encoder_decoder(x):
    _, state = fused(swap(x), weights(), tf.ones([x.shape[0]], tf.int32) * x.shape[1])
    return swap(fused(swap(x), weights("decoder"), state=state)[0])


def masked_mean(x, lengths):
    mask = tf.sequence_mask(lengths, x.shape[1], tf.float32)[..., None]
    return tf.reduce_sum(x * mask, 1) / tf.reduce_sum(mask, 1)


def attention(x):
    scores = tf.nn.softmax(tf.matmul(x, dense("keys", x, FEATURES), transpose_b=True))
    return tf.matmul(scores, x)[:, x.shape[1] - 1]


def convolution(x):
    deltas = tf.concat([tf.zeros([x.shape[0], 1, FEATURES]), x[:, 1:] - x[:, :-1]], 1)
    y = tf.nn.conv1d(deltas, variable("kernel", 3, FEATURES, FEATURES), 2, "SAME")
    return tf.reduce_max(fused(swap(y), weights(), tf.fill([y.shape[0]], y.shape[1]))[0], 0)


def tagger(x, lengths):
    scores = dense("scores", swap(fused(swap(x), weights(), lengths)[0]), 3)
    return crf_decode(scores, variable("transitions", 3, 3), lengths)


def arrays(rows, steps):
    lengths = np.linspace(steps, 2, rows).astype("int32")
    return normal(rows, steps, FEATURES), lengths, normal(rows, UNITS), normal(rows, UNITS, seed=1)


def written(network, rows, steps, **options):
    count = network.__code__.co_argcount
    return Written(network, *arrays(rows, steps)[:count], **{"dynamic": 0} | options)


def open_shapes(file):
    shapes = [(None, None, FEATURES), (None,), (None, UNITS), (None, UNITS)]
    return {x.name: shape for x, shape in zip(file.inputs, shapes, strict=False)}


def assert_same_network(model, other):
    assert_equal(model.predict_on_batch(bare(other.arrays)), other.expected())


def verify(model, file, **options):
    names = {"inputs": [x.name for x in file.inputs], "outputs": [y.name for y in file.outputs]}
    return verify_import(model, file.graph.as_graph_def(), **names | options)


NETWORKS = [
    *(streaming, two_directions, looped_gru, unrolled, split_both_ways),
    *(encoder_decoder, last_real_step, masked_mean, attention, convolution, tagger),
]


@pytest.mark.one_backend
@pytest.mark.parametrize(("rows", "steps"), [(1, 6), (6, 6), (4, 4)])
@pytest.mark.parametrize("network", NETWORKS)
def test_none_sets_a_size_free(network, rows, steps):
    file = written(network, rows, steps)
    model = file.imported(inputs=open_shapes(file))
    assert model.import_report.rows_independent
    for size in (3, 11), (2, 3):
        assert_same_network(model, written(network, *size))
    verify(model, file, inputs=open_shapes(file))


@pytest.mark.parametrize("network", [streaming, looped_gru])
def test_a_freed_model_saves_and_trains(network):
    file, other = written(network, 1, 6), written(network, 3, 9)
    model = reloaded(file.imported(inputs=open_shapes(file)))
    assert_same_network(model, other)
    assert ("BlockLSTM" in kinds(model)) == (network is streaming)
    assert_all_weights_train(model, *other.arrays)


@pytest.mark.one_backend
class TestChoices:
    @pytest.mark.parametrize("rows", [1, 5])
    def test_the_batch_is_free_by_default_and_the_length_is_not(self, rows):
        model = written(streaming, rows, 5).imported()
        assert model.inputs[0].shape == (None, 5, FEATURES)
        (change,) = model.import_report.changes
        assert change.description == f"Takes any number of rows, where the file has {rows}"
        other = written(streaming, 7, 5)
        assert_equal(model.predict(list(other.arrays), 2, verbose=0), other.expected())

    def test_a_number_keeps_the_size(self):
        file = written(attention, 2, 5)
        model = file.imported(inputs={"in0": (2, None, FEATURES)})
        assert model.inputs[0].shape == (2, None, FEATURES)
        assert_same_network(model, written(attention, 2, 8))

    def test_rows_that_affect_each_other_keep_their_number(self):
        file = Written(lambda x: x - tf.reduce_mean(x, 0, name="mean"), normal(4, 3), dynamic=0)
        model = file.check()
        assert model.inputs[0].shape == (4, 3)
        assert "'mean' works across the rows" in model.import_report.changes[0].description

    def test_ops_that_take_any_size_need_no_freeing(self):
        def centred(x):
            count = tf.cast(tf.shape(x, optimize=False)[0], tf.float32)
            return x - tf.reduce_sum(x, 0) / count

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tf, "shape", lambda x, optimize: tf.raw_ops.Shape(input=x))
            file, other = (Written(centred, normal(n, 3), dynamic=0) for n in (4, 7))
        assert_same_network(file.imported(inputs={"in0": (None, 3)}), other)

    @pytest.mark.parametrize(
        "network",
        [
            lambda x: x[:, 3:6],
            lambda x: tf.reshape(x, [-1, FEATURES])[5::6],
            lambda x: tf.reduce_sum(x / 6, 1),
            lambda x: tf.round(tf.reduce_sum(x, 1) / 6),
            lambda x: tf.math.divide_no_nan(tf.reduce_sum(x, 1), 6.0),
            lambda x: tf.reduce_sum(x, 1) / np.float32(6**0.5),
        ],
    )
    def test_ops_that_run_at_any_length_may_still_hold_the_file_s(self, network):
        file = Written(network, normal(2, 6, FEATURES), dynamic=1)
        with pytest.raises(GraphImportError, match="fixes a size there"):
            file.imported(inputs={"in0": (None, None, FEATURES)})

    @pytest.mark.parametrize("rows", [1, 4])
    @pytest.mark.parametrize("has_steps", [False, True])
    def test_a_number_beside_a_minus_one(self, rows, has_steps):
        def at(rows, steps):
            def network(x):
                flat = tf.reshape(x, [-1, FEATURES]) @ variable("w", FEATURES, 2)
                return tf.reshape(flat, [-1, steps, 2] if has_steps else [rows, -1, 2])

            return Written(network, normal(rows, steps, FEATURES))

        assert_same_network(at(rows, 6).imported(inputs={"in0": (None, None, FEATURES)}), at(3, 7))

    def test_an_input_with_no_batch(self):
        def at(steps):
            def network(x):
                return dynamic_rnn(block_cell(weights()), x[:, None], zero_state(1, UNITS))[0]

            return Written(network, normal(steps, FEATURES), dynamic=0)

        assert_same_network(at(6).imported(inputs={"in0": (None, FEATURES)}), at(9))

    def test_sizes_that_only_the_ops_have(self):
        def network(x, rows, steps):
            y = tf.reshape(tf.tanh(tf.reshape(x, [-1, FEATURES])), [rows, steps, FEATURES])
            return y, fused(swap(x), weights(), state=zero_state(rows, UNITS))[1][1]

        def at(*size):
            return Written(lambda x: network(x, *size), normal(*size, FEATURES))

        model = at(5, 5).imported()
        assert model.inputs[0].shape == (None, 5, FEATURES)
        assert_same_network(model, at(2, 5))
        verify(model, at(5, 5))
        assert_same_network(at(5, 5).imported(inputs={"in0": (None, None, FEATURES)}), at(2, 7))

    def test_one_row_that_was_reshaped_and_not_transposed(self):
        def network(x):
            y, _ = fused(tf.reshape(x, [6, 1, FEATURES]), weights())
            return tf.nn.softmax(tf.reshape(y, [6, UNITS]) - tf.reduce_max(tf.squeeze(y), 0))[None]

        file, x = Written(network, normal(1, 6, FEATURES), dynamic=0), normal(3, 6, FEATURES)
        alone = np.concatenate([file.expected(row[None])[0] for row in x])
        assert_equal(file.imported().predict_on_batch(x), alone)

    @pytest.mark.parametrize(
        ("network", "node"),
        [
            (
                lambda x: tf.matmul(tf.reshape(x, [2, 18]), variable("w", 18, 2), name="flat"),
                "flat",
            ),
            (lambda x: x + variable("positions", 6, FEATURES), "positions"),
            (lambda x: tf.divide(tf.reduce_sum(x, 1), 6.0, name="mean"), "mean"),
            (lambda x: tf.gather(x, 3, axis=1, name="middle"), "middle"),
            (lambda x: tf.reshape(x, [2, 2, 3, FEATURES], name="halves"), "halves"),
            (lambda x: tf.nn.max_pool(x[..., None], [6, 1], 1, "VALID", name="whole"), "whole"),
        ],
    )
    def test_a_size_that_cannot_be_freed_names_its_node(self, network, node):
        file = Written(network, normal(2, 6, FEATURES), dynamic=0)
        with pytest.raises(GraphImportError, match=f"fixes a size there: '{node}'"):
            file.imported(inputs={"in0": (None, None, FEATURES)})


@pytest.mark.one_backend
class TestCheck:
    @pytest.mark.parametrize("network", [streaming, two_directions])
    @pytest.mark.parametrize(("axis", "own"), [(0, 2), (1, 6)])
    def test_a_fault_at_other_sizes_only_is_found(self, network, axis, own, monkeypatch):
        file, run = written(network, 2, 6), sweep.Sweep.run

        def faulty(self, roots):
            freed = run(self, roots)
            if self.are_steps:
                first = len(file.inputs)
                y = freed[first].value
                offset = build.cast(constant(y.shape[axis] - own), y.dtype)
                freed[first] = freed[first]._replace(value=build.apply("add", y, offset))
            return freed

        monkeypatch.setattr(sweep.Sweep, "run", faulty)
        model = file.imported(inputs=open_shapes(file))
        assert_same_network(model, file)
        with pytest.raises(GraphImportError, match="sizes that the file does not take"):
            verify(model, file, inputs=open_shapes(file))

    def test_own_data_may_have_any_size_that_the_file_can_answer_for(self):
        file = written(streaming, 1, 6)
        options = {"inputs": open_shapes(file), "data": arrays(3, 14)}
        assert max(verify(file.imported(inputs=options["inputs"]), file, **options).values()) < 1e-5
        file = written(attention, 1, 6)
        options = {"inputs": open_shapes(file), "data": arrays(3, 14)[:1]}
        with pytest.raises(GraphImportError, match="data of the file's own length"):
            verify(file.imported(inputs=options["inputs"]), file, **options)
