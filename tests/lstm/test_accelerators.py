"""The accelerators against the portable code, at sizes that span several blocks and segments."""

import re

import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlayers import BlockLSTM, lstm, use_accelerators
from keras_seqlayers.lstm import portable
from tests.lstm.reference import assert_close, compiled, gradients, normal

BACKEND = keras.backend.backend()
FEATURES, UNITS = 2, 3


@pytest.fixture(autouse=True)
def _warm_from_the_start(request, monkeypatch):
    if BACKEND == "tensorflow" and "compiled_rows" not in request.fixturenames:
        from keras_seqlayers.lstm.accelerators import compile_cost

        monkeypatch.setattr(compile_cost, "_WORTH_COMPILING", 0)


@pytest.fixture
def compiled_rows(monkeypatch):
    """The batch size of each forward pass that reaches XLA."""
    import tensorflow as tf

    from keras_seqlayers.lstm.accelerators import on_tensorflow

    forward, rows = on_tensorflow._forward, []

    def counted(cell, x, *others):
        tf.numpy_function(rows.append, [tf.shape(x)[1]], [])
        return forward(cell, x, *others)

    monkeypatch.setattr(on_tensorflow, "_forward", counted)
    return rows


def make_mask(pattern, rng, steps, batch):
    t, lengths = np.arange(steps)[:, None], rng.integers(0, steps + 1, batch)
    return {
        "full": np.ones((steps, batch), bool),
        "right": t < lengths,
        "left": t >= lengths,
        "holes": rng.random((steps, batch)) < 0.6,
        "middle": (t > steps // 3) & (t < lengths * 2 // 3),
        "empty": np.zeros((steps, batch), bool),
    }[pattern][..., None]


def make_arrays(rng, steps, batch, pattern, extras):
    real = make_mask(pattern, rng, steps, batch)
    x = np.where(real, normal(rng, steps, batch, FEATURES), np.nan)
    weights = [normal(rng, rows, 4 * UNITS) / 2 for rows in (FEATURES, UNITS)]
    weights += [normal(rng, 4 * UNITS)] + [normal(rng, 3, UNITS) / 2] * extras
    keep = 2 * rng.integers(0, 2, (batch, UNITS)).astype("float32")
    factors = [normal(rng, steps, batch, UNITS), *normal(rng, 2, batch, UNITS)]
    return real, keep, factors, [x, *normal(rng, 2, batch, UNITS), *weights]


def results_and_gradients(run, extras, masked=True):
    def results(real, keep, x, h, c, *weights):
        cell = lstm.Cell(*weights, keep, lstm.Form(clip=0.8)) if extras else lstm.Cell(*weights)
        y, state = run(cell, x, real if masked else None, lstm.State(h, c))
        return [y, *state]

    def both(real, keep, factors, tensors):
        def loss(*tensors):
            return sum(map(ops.sum, map(ops.multiply, results(real, keep, *tensors), factors)))

        return results(real, keep, *tensors), gradients(loss, tensors)

    return both


def accelerator(training=True):
    return lambda *arguments: lstm.run(*arguments, lstm.Wanted(gradients=training))


def tensors(arrays):
    return keras.tree.map_structure(ops.convert_to_tensor, arrays)


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "peephole-clip-dropout"])
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (9, 3), (141, 67)])
def test_outputs_and_gradients_equal_the_portable_code(steps, batch, extras):
    rng = np.random.default_rng(steps)
    fast = compiled(results_and_gradients(accelerator(training=extras), extras))
    slow = compiled(results_and_gradients(portable.run, extras))
    for pattern in ("full", "right", "left", "holes", "middle", "empty"):
        arrays = tensors(make_arrays(rng, steps, batch, pattern, extras))
        assert_close(fast(*arrays), slow(*arrays), 1e-4)


@pytest.mark.skipif(BACKEND != "torch", reason="the others always compute it")
@pytest.mark.parametrize("pattern", ["right", "middle", "holes"])
def test_leaving_out_the_final_cell_state_changes_nothing_else(pattern):
    import torch

    def without_c(run):
        def partial_run(cell, x, real, state):
            y, final = run(cell, x, real, state)
            return y, final._replace(c=state.c)

        return partial_run

    fast = without_c(lambda *arguments: lstm.run(*arguments, lstm.Wanted(final_c=False)))
    arrays = real, _, _, (x, h, c, *weights) = tensors(
        make_arrays(np.random.default_rng(0), 12, 9, pattern, False)
    )
    expected = results_and_gradients(without_c(portable.run), False)(*arrays)
    assert_close(results_and_gradients(fast, False)(*arrays), expected, 1e-4)
    with torch.no_grad():
        y, final = fast(lstm.Cell(*weights), x, real, lstm.State(h, c))
    assert_close([y, *final], expected[0], 1e-4)


def test_many_units():
    layer, x = BlockLSTM(256, use_peephole=True), normal(np.random.default_rng(0), 16, 64, 2)
    layer.build(x.shape)

    def result(enabled):
        use_accelerators(enabled)
        both = compiled(lambda x: (layer(x), gradients(lambda x: ops.sum(layer(x)), [x])))
        return both(ops.convert_to_tensor(x))

    assert_close(result(False), result(True), 1e-4)


def test_no_mask_equals_a_full_one():
    arrays = tensors(make_arrays(np.random.default_rng(0), 19, 70, "full", True))
    unmasked = compiled(results_and_gradients(accelerator(), True, masked=False))
    assert_close(
        unmasked(*arrays), compiled(results_and_gradients(portable.run, True))(*arrays), 1e-4
    )


def test_the_switch_chooses(accelerated, monkeypatch):
    calls, run = [], portable.run
    monkeypatch.setattr(portable, "run", lambda *a: calls.append(a) or run(*a))
    compiled(BlockLSTM(2))(ops.ones((1, 2, 2)))
    assert bool(calls) is not accelerated


def signature_of(samples):
    import tensorflow as tf

    def spec(*arrays):
        sizes = zip(*(array.shape for array in arrays), strict=True)
        return tf.TensorSpec([n[0] if len(set(n)) == 1 else None for n in sizes], arrays[0].dtype)

    return keras.tree.map_structure(spec, *samples)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="the others compile whole models, or nothing")
def test_only_a_batch_size_that_keeps_coming_is_compiled(compiled_rows):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    sizes = [
        (0, 2),
        (3, 0),
        *((7, batch) for batch in range(1, 33)),
        (4, 9),
        (5, 9),
        (6, 9),
        (3, 2),
        (7, 10),
    ]
    samples = [make_arrays(rng, *size, "holes", True) for size in sizes]
    fast, slow = (
        tf.function(results_and_gradients(run, True), signature_of(samples), autograph=False)
        for run in (accelerator(), portable.run)
    )
    for arrays in samples:
        assert_close(fast(*arrays), slow(*arrays), 1e-4)
    # The third batch of 9 rows, and the last, which rounds to the same size. Each runs twice.
    assert compiled_rows == [10] * 4


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow traces unknown sizes")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_unknown_batch_and_time(jit_compile, accelerated):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    samples = [make_arrays(rng, *size, "holes", True) for size in [(45, 33), (0, 2), (3, 0)]]
    signature = signature_of(samples)
    function = results_and_gradients(accelerator(), True)
    graph = tf.function(function, signature, jit_compile=jit_compile, autograph=False)
    for arrays in samples[: 1 if jit_compile else None]:
        assert_close(
            graph(*arrays), results_and_gradients(portable.run, True)(*tensors(arrays)), 1e-4
        )
    known = tf.function(function, autograph=False).get_concrete_function(*tensors(samples[0]))
    assert all(tensor.shape.is_fully_defined() for tensor in known.outputs)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow bakes arguments in")
@pytest.mark.parametrize("steps", [5, 70])
def test_another_mask_needs_no_new_compilation(steps):
    from keras_seqlayers.lstm.accelerators.on_tensorflow import _backward, _forward

    def programs(pattern):
        real, _, (dy, *_), (x, h, c, *weights) = tensors(
            make_arrays(np.random.default_rng(0), steps, 16, pattern, False)
        )
        cell, state = lstm.Cell(*weights), lstm.State(h, c)
        forward = cell, x, real, state, True
        backward = cell, x, real, _forward(*forward)[2], dy, state
        return [
            re.sub(r"[._]\d+|, metadata=.*", "", function.experimental_get_compiler_ir(*given)())
            for function, given in ((_forward, forward), (_backward, backward))
        ]

    assert programs("full") == programs("middle")


@pytest.mark.skipif(BACKEND != "torch", reason="Torch's loop alone has a path for no gradients")
def test_inference_in_several_blocks():
    import torch

    real, keep, _, (x, h, c, *weights) = tensors(
        make_arrays(np.random.default_rng(0), 40, 300, "holes", True)
    )
    arguments = lstm.Cell(*weights, keep, lstm.Form(clip=0.8)), x, real, lstm.State(h, c)
    with torch.no_grad():
        assert_close(lstm.run(*arguments, lstm.Wanted()), portable.run(*arguments))
