"""Predicts several batches at a time on a CPU, where one LSTM keeps few cores busy."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_seqlayers.lstm import accelerators

_MOST_THREADS = 4

Predict = Callable[[Any], Any]


def shared_function(model: Any, examples: Callable[[], list[Any]]) -> Predict | None:
    """A `predict_on_batch` that threads can share, if there is one for this model here.

    Args:
        examples: Gives two inputs that differ in every size that varies.
    """
    is_distributed = keras.distribution.distribution() is not None
    if model.run_eagerly or is_distributed or not accelerators.are_enabled():
        return None
    make = {"jax": _on_jax, "tensorflow": _on_tensorflow}.get(keras.backend.backend())
    model.make_predict_function()
    return make and make(model, examples)


def in_threads(function: Predict, batches: Iterable[Any]) -> Iterator[Any]:
    """The results in order. Only a few batches are in memory at once."""
    count = min(os.cpu_count() or 1, _MOST_THREADS)
    pending: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(count) as threads:
        for batch in batches:
            pending.append(threads.submit(function, batch))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _kept(model: Any, key: Any, make: Callable[[], Any]) -> Any:
    """A compiled function, which lasts as long as Keras's own."""
    function, made = model.findings.get("shared", (None, {}))
    if function is not model.predict_function:
        model.findings["shared"] = model.predict_function, (made := {})
    if key not in made:
        made[key] = make()
    return made[key]


def _on_jax(model: Any, _: Any) -> Predict | None:
    """Keras's function hands its state over to the result, so two calls cannot overlap."""
    import jax

    if jax.default_backend() != "cpu" or not model.jit_compile:
        return None
    step = _kept(model, None, lambda: jax.jit(lambda state, x: model.predict_step(state, (x,))[0]))
    state = [
        [v.value for v in part]
        for part in (model.trainable_variables, model.non_trainable_variables)
    ]
    return lambda x: jax.device_get(step(state, x))


def _on_tensorflow(model: Any, examples: Callable[[], list[Any]]) -> Predict | None:
    """One trace for all sizes. Keras's function would learn which of them vary by tracing again."""
    import tensorflow as tf

    if (
        tf.config.get_visible_devices("GPU")
        or model.jit_compile
        or model.distribute_strategy.num_replicas_in_sync > 1
    ):
        return None

    def spec(first: np.ndarray, second: np.ndarray) -> Any:
        sizes = zip(first.shape[1:], second.shape[1:], strict=True)
        return tf.TensorSpec(
            [None, *(a if a == b else None for a, b in sizes)], tf.as_dtype(first.dtype)
        )

    first, second = examples()
    if any(leaf is None for leaf in tree.flatten(first)):
        return None
    specs = list(map(spec, tree.flatten(first), tree.flatten(second)))

    def flat_step(*arrays: Any) -> Any:
        return model.predict_step((tree.pack_sequence_as(first, arrays),))

    key = repr(
        (tree.flatten_with_path(tree.pack_sequence_as(first, specs)), accelerators.steady_rows())
    )
    step = _kept(
        model, key, lambda: tf.function(flat_step, autograph=False).get_concrete_function(*specs)
    )
    return lambda x: tree.map_structure(
        np.asarray, step(*map(tf.constant, tree.flatten(x))), none_is_leaf=False
    )
