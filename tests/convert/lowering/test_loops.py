import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_seqlayers as ksl
from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import (
    Written,
    assert_all_weights_train,
    assert_equal,
    kinds,
    normal,
    reloaded,
    v1,
    variable,
)
from tests.convert.recurrent_graphs import swap

X, LENGTHS = normal(3, 5, 4), np.int32([4, 0, 2])
LONGER = normal(2, 9, 4), np.int32([9, 1])
both_versions = pytest.mark.parametrize("v2", [False, True], ids=["frames", "While"])


def run(cell, x, units, lengths=None):
    state = tf.nest.map_structure(lambda n: tf.zeros([tf.shape(x)[0], n]), units)
    y, state = rnn.dynamic_rnn(cell, swap(x), state, lengths)
    return swap(y), state


def lstm_cell(scope="cell", features=4, **options):
    return rnn.block_cell(rnn.lstm_weights(scope, features, 3), **options)


def dropped(cell, rate=0.5):
    def wrapper(x, state):
        y, state = cell(x, state)
        return tf.nn.dropout(y, rate), state

    return wrapper


@both_versions
def test_loop_around_a_cell_becomes_a_layer(v2):
    def function(x, lengths):
        return run(lstm_cell(use_peephole=True, cell_clip=0.4), x, (3, 3), lengths)

    model = Written(function, X, LENGTHS, v2=v2).check(LONGER)
    assert kinds(model) == ["BlockLSTM"]


def test_time_major_loop_without_lengths_and_with_a_state():
    graph = Written(
        lambda x, c, h: rnn.dynamic_rnn(lstm_cell(), x, (c, h)),
        X,
        normal(5, 3),
        normal(5, 3, seed=1),
    )
    graph.check()
    assert kinds(graph.imported()).count("BlockLSTM") == 1
    assert "GraphLoop" not in kinds(graph.imported())


@both_versions
def test_stacked_cells_with_dropout(v2):
    def function(x, lengths, wrap):
        cells = rnn.stacked(wrap(lstm_cell("first")), wrap(lstm_cell("second", 3)))
        return run(cells, x, ((3, 3), (3, 3)), lengths)

    model = Written(lambda *x: function(*x, dropped), X, LENGTHS, v2=v2).imported()
    assert kinds(model) == ["BlockLSTM", "Dropout", "BlockLSTM", "Dropout"]
    Written(lambda *x: function(*x, lambda cell: cell), X, LENGTHS).check(model=model)


@pytest.mark.parametrize(("keep", "kind"), [(1.0, "BlockLSTM"), (0.5, "GraphLoop")])
def test_dropout_on_the_state_needs_a_loop_unless_it_is_off(keep, kind):
    def function(x, lengths, keep):
        inner = lstm_cell()

        def cell(step, state):
            y, (c, h) = inner(step, state)
            return y, (c, v1.nn.dropout(h, rate=1 - keep))

        return run(cell, x, (3, 3), lengths)

    graph = Written(function, X, LENGTHS, np.float32(1))
    model = graph.imported(inputs=["in0", "in1"], constants={"in2": keep})
    assert kinds(model)[-1] == kind
    assert_equal(model.predict_on_batch([X, LENGTHS]), graph.expected())


def test_two_loops_become_bidirectional():
    def function(x, lengths):
        def direction(scope):
            state = rnn.zero_state(tf.shape(x)[0], 3)
            return lambda y: rnn.dynamic_rnn(lstm_cell(scope), y, state, lengths)

        ahead, first = direction("rnn/fw")(swap(x))
        back, second = rnn.backwards(direction("rnn/bw"), swap(x), lengths)
        return swap(tf.concat([ahead, back], -1)), first, second

    assert kinds(Written(function, X, LENGTHS).check()) == ["Bidirectional"]


def test_wrappers_around_a_cell_are_lifted_and_padding_stays_zero():
    def function(x, lengths):
        inner, kernel = lstm_cell(), variable("projection", 3, 4)

        def cell(step, state):
            y, state = inner(tf.tanh(step), state)
            return tf.nn.softmax(y @ kernel + step), state

        return run(cell, x, (3, 3), lengths)

    names = kinds(Written(function, X, LENGTHS).check())
    assert "BlockLSTM" in names
    assert "GraphLoop" not in names


@both_versions
def test_any_other_cell_becomes_one_layer_that_saves_and_trains(v2):
    graph = Written(lambda x, n: run(rnn.gru_cell("gru", 4, 3), x, 3, n), X, LENGTHS, v2=v2)
    model = graph.check(LONGER, model=reloaded(graph.imported()))
    assert kinds(model) == ["GraphLoop"]
    assert len(model.get_layer("while").trainable_weights) == 2
    assert graph.imported().import_report.rows_independent
    assert_all_weights_train(model, X, LENGTHS)


@pytest.mark.filterwarnings("ignore:Model doesn't support `jit_compile")
def test_a_scanned_cell_has_tensorflows_gradients():
    def function(x, lengths):
        y, state = run(rnn.gru_cell("gru", 4, 3), x, 3, lengths)
        return y + state[:, None]

    graph = Written(function, X, LENGTHS, v2=True)
    model = graph.imported()
    with graph.graph.as_default():
        (y,) = graph.outputs
        weights = [graph.graph.get_tensor_by_name(f"gru/{name}:0") for name in "cg"]
        graph.outputs = tf.gradients(tf.reduce_mean(y**2), weights)
    weights = sorted(model.trainable_weights, key=lambda weight: weight.name)
    before = [weight.numpy().copy() for weight in weights]
    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=True)
    assert model.jit_compile == (keras.backend.backend() != "torch")
    model.train_on_batch([X, LENGTHS], np.zeros((3, 5, 3), "float32"))
    steps = [old - weight.numpy() for old, weight in zip(before, weights, strict=True)]
    assert_equal(steps, graph.expected())


def test_cell_that_is_fed_its_own_output_is_scanned():
    def function(x):
        inner = lstm_cell(features=7, use_peephole=True, cell_clip=0.3, forget_bias=0.5)
        return run(lambda step, state: inner(tf.concat([step, state[1]], 1), state), x, (3, 3))

    assert "GraphLoop" in kinds(Written(function, X).check())


def test_dropout_in_a_scanned_body_is_drawn_anew_at_each_step():
    def function(x):
        return run(dropped(lambda step, total: (step, total + step)), x, 4)[0]

    ones = np.ones((2, 50, 4), "float32")
    model = Written(function, ones).imported()
    np.testing.assert_array_equal(model.predict_on_batch(ones), ones)
    noisy = keras.ops.convert_to_numpy(model(ones, training=True))
    assert set(noisy.ravel()) == {0, 2}
    assert (noisy.min(1) != noisy.max(1)).all()


@both_versions
def test_loop_that_the_data_stops_early(v2):
    def function(x, lengths):
        def body(t, total, writes):
            return t + 1, total + x[:, t], writes.write(t, total)

        writes = tf.TensorArray(x.dtype, tf.shape(x)[1], element_shape=[3, 4])
        t, total, writes = tf.while_loop(
            lambda t, *_: t < tf.reduce_max(lengths), body, (0, x[:, 0], writes)
        )
        return t, total, writes.stack()

    Written(function, X, LENGTHS, v2=v2, dynamic=0).check((X, np.int32([0, 0, 0])))


def test_a_generous_limit_on_iterations_does_not_lengthen_the_scan():
    def function(x, lengths):
        def body(t, total):
            return t + 1, total + x[:, t]

        def running(t, _):
            return t < tf.reduce_max(lengths)

        return tf.while_loop(running, body, (0, x[:, 0]), maximum_iterations=10**9)[1]

    Written(function, X, LENGTHS).check(LONGER)


def test_counters_of_any_start_step_and_direction():
    def function(x):
        def count(start, step, running):
            return tf.while_loop(
                lambda i, _: running(i), lambda i, y: (i + step, y + 1), (start, x)
            )

        steps = tf.shape(x)[1]
        return (
            count(1, 2, lambda i: i < steps),
            count(1, 2, lambda i: i <= steps),
            count(steps, -1, lambda i: i >= 2),
            count(7, -3, lambda i: steps < i),
            count(0, 2**31 - 1, lambda i: i < 3),
        )

    Written(function, X).check(LONGER[:1], (X[:, :1],))


@both_versions
def test_scan_map_and_fold(v2):
    def function(x):
        def step(total, row):
            return tf.tanh(total * 0.5 + row)

        x = swap(x)
        return (
            tf.scan(step, x),
            tf.scan(step, x, x[0], reverse=True),
            tf.map_fn(tf.nn.softmax, x),
            tf.foldl(step, x),
        )

    Written(function, X, v2=v2).check((X[:, :1],))


@both_versions
def test_nested_loops(v2):
    def function(x):
        kernel = variable("kernel", 4, 4)

        def ponder(step, state):
            body = lambda i, h: (i + 1, tf.tanh(h @ kernel + step))  # noqa: E731
            state = tf.while_loop(lambda i, _: i < 3, body, (0, state))[1]
            return state, state

        return run(ponder, x, 4)

    assert len(Written(function, X, v2=v2).check().trainable_weights) == 1


def test_list_that_grows():
    def function(x):
        start = (0, tf.TensorArray(x.dtype, 0, dynamic_size=True))
        body = lambda t, writes: (t + 1, writes.write(t, x[:, t] * tf.cast(t, x.dtype)))  # noqa: E731
        return tf.while_loop(lambda t, _: t < tf.shape(x)[1], body, start)[1].stack()

    Written(function, X).check()


def test_mask_as_wide_as_the_longest_row_is_read_as_tensorflow_reads_it():
    # Reversed, such a mask no longer lines up with its sequence. That is the graph's result.
    def function(x, lengths):
        mask = tf.reverse(tf.transpose(tf.sequence_mask(lengths, dtype=x.dtype)), [0])
        flags = tf.TensorArray(x.dtype, tf.shape(x)[1]).unstack(mask)
        body = lambda t, total: (t + 1, total + x[:, t] * flags.read(t)[:, None])  # noqa: E731
        return tf.while_loop(lambda t, _: t < tf.shape(x)[1], body, (0, x[:, 0]))[1]

    Written(function, X, LENGTHS).check(LONGER)


def test_mask_as_wide_as_the_longest_row_meets_a_sequence():
    def function(x, lengths):
        mask = tf.sequence_mask(lengths)
        return x * tf.cast(mask, x.dtype)[..., None]

    Written(function, X, np.int32([5, 0, 2])).check((X, np.int32([1, 0, 1])))


def test_mask_as_wide_as_the_longest_row_is_summed_multiplied_and_joined():
    def function(x, lengths):
        mask = tf.sequence_mask(lengths, dtype=x.dtype)
        return (
            tf.reduce_sum(x * mask[..., None], 1) / (1 + tf.reduce_sum(mask[..., None], 1)),
            tf.reduce_sum(tf.transpose(tf.sequence_mask(lengths, lengths[2], tf.int32)), 0),
            tf.reduce_sum(mask),
            mask[:, None] @ x,
            tf.concat([mask[..., None], x], 2),
        )

    Written(function, X, np.int32([5, 0, 2])).check((X[:, :1], np.int32([1, -1, 0])))


def test_mask_as_wide_as_the_longest_word_is_reshaped_like_its_characters():
    def function(characters, counts):
        rows, words, width, _ = tf.unstack(tf.shape(characters))
        mask = tf.reshape(tf.sequence_mask(counts, dtype=tf.float32), [rows * words, width, 1])
        return tf.reduce_max(tf.reshape(characters, [-1, width, 4]) * mask, 1)

    graph = Written(function, normal(2, 2, 3, 4), np.int32([[3, 0], [1, 2]]), dynamic=[3, 2])
    graph.check((normal(1, 3, 1, 4), np.int32([[0, 1, 1]])))


def test_sequence_cut_to_the_longest_row_is_reduced_or_meets_an_ordinary_shape():
    def function(x, lengths):
        longest = tf.reduce_max(lengths)
        cut, mask = x[:, :longest], tf.sequence_mask(lengths, dtype=x.dtype)[..., None]
        scores = tf.nn.softmax(tf.slice(x, [0, 0, 0], [-1, longest, -1]) @ variable("w", 4, 2))
        return (
            tf.reduce_sum(cut * mask, 1),
            tf.reduce_max(
                cut - 9 * (1 - tf.sequence_mask(lengths, longest, x.dtype)[..., None]), 1
            ),
            tf.reduce_min(scores, 1),
            tf.reduce_prod(swap(cut), [0, 2]),
        )

    graph = Written(function, X, LENGTHS)
    graph.check(LONGER, (X, LENGTHS * 0), model=reloaded(graph.imported()))
    Written(lambda x, n: x * x[:, : tf.reduce_max(n)], *LONGER).check((X, LENGTHS // 4))


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[:, : tf.reduce_max(n)] + 1,
        lambda x, n: tf.reduce_sum(x[:, : tf.reduce_max(n - 1)], 1),  # -1 counts from the end
        lambda x, n: tf.reduce_sum(x[:, : tf.reduce_max(n + 2)][:, ::-1], 1),
    ],
)
def test_other_cuts_to_the_longest_row_are_refused(function):
    with pytest.raises(ksl.GraphImportError, match=r"depends on the data.*`outputs=.*`inputs="):
        Written(function, X, LENGTHS).imported()


def test_lists_are_written_at_an_offset_from_the_counter():
    def function(x):
        steps = tf.shape(x)[1]

        def body(t, lists):
            places = t, t - 1, steps - 1 - t
            return t + 1, [a.write(i, x[:, t]) for a, i in zip(lists, places, strict=True)]

        lists = [tf.TensorArray(x.dtype, steps, element_shape=[None, 4]) for _ in range(3)]
        return [a.stack() for a in tf.while_loop(lambda t, _: t < steps, body, (1, lists))[1]]

    Written(function, X).check(LONGER[:1])


@pytest.mark.parametrize(("start", "limited"), [(0, False), (1, False), (1, True)])
def test_all_rows_stop_at_one_step_that_the_data_gives(start, limited):
    def function(x, lengths):
        cell = rnn.block_cell(rnn.lstm_weights("cell", 4, 3))
        return tf.while_loop(
            lambda t, _: t < lengths[0],
            lambda t, state: (t + 1, cell(x[:, t], state)[1]),
            (start, (x[:, 0, :3], x[:, 0, 1:])),
            maximum_iterations=tf.shape(x)[1] if limited else None,
        )[1]

    assert "BlockLSTM" in kinds(Written(function, X, LENGTHS).check(LONGER, (X, LENGTHS * 0)))


def test_loop_stops_at_the_width_of_a_mask():
    def function(x, lengths):
        width = tf.shape(tf.sequence_mask(lengths))[1]
        body = lambda t, total: (t + 1, total + x[:, t])  # noqa: E731
        start, steps = (0, x[:, 0]), tf.shape(x)[1]
        return tf.while_loop(lambda t, _: t < width, body, start, maximum_iterations=steps)[1]

    Written(function, X, LENGTHS).check(LONGER)


def test_final_state_of_a_loop_over_a_sequence_cut_to_the_longest_row():
    def function(x, lengths):
        cell = rnn.block_cell(rnn.lstm_weights("cell", 4, 3))
        return run(cell, x[:, : tf.reduce_max(lengths)], (3, 3), lengths)[1]

    assert "BlockLSTM" in kinds(Written(function, X, LENGTHS).check(LONGER))


def test_the_masks_of_all_gates_come_from_one_dropout():
    def function(x):
        ones = tf.ones_like(x[:, 0])
        return [x * tf.nn.dropout(ones, 0.5)[:, None] for _ in range(4)]

    model = Written(function, X).imported()
    assert kinds(model).count("Dropout") == 1
    assert_equal(model(X), [X] * 4)
    assert len({keras.ops.convert_to_numpy(y).tobytes() for y in model(X, training=True)}) == 4


def until_small(x):
    return tf.while_loop(lambda y: tf.reduce_max(y) > 0.1, lambda y: y / 2, [x], name="halving")[0]


def growing(x):
    body = lambda t, y: (t + 1, tf.concat([y, y[:, :1]], 1))  # noqa: E731
    return tf.while_loop(lambda t, _: t < 3, body, (0, x), name="halving")[1]


def shuffled_writes(x):
    body = lambda t, writes: (t + 1, writes.write((t + 2) % 5, x[:, t]))  # noqa: E731
    start = (0, tf.TensorArray(x.dtype, 5))
    return tf.while_loop(lambda t, _: t < 5, body, start, name="halving")[1].stack()


@pytest.mark.one_backend
@both_versions
@pytest.mark.parametrize(
    ("loop", "reason"),
    [(until_small, "not a counter"), (growing, "shape"), (shuffled_writes, "in order")],
)
def test_other_loops_are_refused_with_a_cut_that_works(loop, reason, v2):
    graph = Written(lambda x: tf.tanh(loop(tf.exp(x))), X, v2=v2)
    with pytest.raises(ksl.GraphImportError, match=f"'halving.*{reason}") as error:
        graph.imported()
    before, after = (
        str(error.value).split(f"`{side}=['")[1].split("'")[0] for side in ("outputs", "inputs")
    )
    assert_equal(graph.imported(outputs=[before])(X), np.exp(X))
    # TensorFlow records no shape for a TensorArray's elements unless it is told one.
    cut = {after: (None, None, 4)} if loop is shuffled_writes else [after]
    assert_equal(graph.imported(inputs=cut)(X), np.tanh(X))


@pytest.mark.one_backend
def test_unsupported_op_in_a_body_is_named():
    graph = Written(lambda x: tf.map_fn(lambda row: v1.lgamma(row, name="odd"), x), X)
    with pytest.raises(ksl.GraphImportError, match=r"odd' \(Lgamma\)"):
        graph.imported()
