"""Faster ways than Keras's own to run the steps of a model on lists, on a CPU.

Several batches are predicted at a time, since one LSTM keeps few cores busy. And TensorFlow traces
a step once, where Keras's functions would learn which sizes vary by tracing again.
"""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_seqlayers.lstm import accelerators
from keras_seqlayers.models.step import padded_in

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
    function, made = model.trial_findings.get("shared", (None, {}))
    if function is not model.predict_function:
        model.trial_findings["shared"] = model.predict_function, (made := {})
    if key not in made:
        made[key] = make()
    return made[key]


def _on_jax(model: Any, _: Any) -> Predict | None:
    """Keras's function hands its state over to the result, so two calls cannot overlap."""
    import jax

    if jax.default_backend() != "cpu" or not model.jit_compile:
        return None
    key = tuple(map(id, model.trainable_variables))  # which decides what is where in the state
    step = _kept(model, key, lambda: jax.jit(lambda state, x: model.predict_step(state, (x,))[0]))
    state = [
        [v.value for v in part]
        for part in (model.trainable_variables, model.non_trainable_variables)
    ]
    return lambda x: jax.device_get(step(state, x))


def _suits_one_trace(model: Any) -> bool:
    import tensorflow as tf

    is_special = model.jit_compile or model.run_eagerly or model.steps_per_execution > 1
    is_distributed = (
        model.distribute_strategy.num_replicas_in_sync > 1 or tf.distribute.has_strategy()
    )
    return accelerators.are_enabled() and not (is_special or is_distributed)


def with_one_trace(model: Any, step: Callable[[Any], Any], function: Callable[..., Any]) -> Any:
    """Keras's `train_function` or `test_function`, but for batches from lists on TensorFlow."""
    if keras.backend.backend() != "tensorflow" or not _suits_one_trace(model):
        return function
    import tensorflow as tf

    traces: dict[str, Any] = {}
    latest: list[Any] = [None, None]  # an iterator and its trace

    def trace_for(structure: Any) -> Any:
        specs, key = tf.nest.flatten(structure), repr((structure, accelerators.steady_rows()))
        if not padded_in(structure) or not all(isinstance(x, tf.TensorSpec) for x in specs):
            return None
        if key not in traces:
            if model.optimizer is not None and not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)  # or the step is traced twice
            traces[key] = _traced(
                lambda flat: step(tf.nest.pack_sequence_as(structure, flat)), specs
            )
        return traces[key]

    def run(iterator: Any) -> Any:
        if latest[0] is None or latest[0]() is not iterator:
            is_typed = isinstance(iterator, tf.data.Iterator)
            latest[:] = (
                weakref.ref(iterator),
                trace_for(iterator.element_spec) if is_typed else None,
            )
        return (
            function(iterator) if latest[1] is None else latest[1](*tf.nest.flatten(next(iterator)))
        )

    return run


def _traced(function: Callable[[Any], Any], specs: list[Any]) -> Any:
    import tensorflow as tf

    return tf.function(lambda *flat: function(list(flat)), autograph=False).get_concrete_function(
        *specs
    )


def _on_tensorflow(model: Any, examples: Callable[[], list[Any]]) -> Predict | None:
    import tensorflow as tf

    if tf.config.get_visible_devices("GPU") or not _suits_one_trace(model):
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

    def flat_step(arrays: Any) -> Any:
        return model.predict_step((tree.pack_sequence_as(first, arrays),))

    key = repr(
        (tree.flatten_with_path(tree.pack_sequence_as(first, specs)), accelerators.steady_rows())
    )
    step = _kept(model, key, lambda: _traced(flat_step, specs))
    return lambda x: tree.map_structure(
        np.asarray, step(*map(tf.constant, tree.flatten(x))), none_is_leaf=False
    )
