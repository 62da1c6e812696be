"""Runs a layer for a trial: at once, with made-up weights, and leaving no trace."""

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
from keras import backend, ops, tree

from keras_seqlayers import faults, internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.custom import trial
from keras_seqlayers.padding.plan.run import in_plan

Result = TypeVar("Result")
_NOISE = (
    *(keras.layers.Dropout, keras.layers.AlphaDropout, keras.layers.GaussianDropout),
    keras.layers.GaussianNoise,
)
_MOST_DRAWS = 100_003  # a larger weight repeats them


class Outcome(NamedTuple):
    outputs: list[np.ndarray | None]
    loss: float

    def agrees_with(self, wanted: "Outcome", tolerance: float) -> bool:
        return trial.agree([*self.outputs, self.loss], [*wanted.outputs, wanted.loss], tolerance)


class _Host(keras.Layer):
    """Keras clears the losses of the outermost layer, which must not be the one on trial."""

    def call(self, function: Any = None) -> Any:
        return function()


def in_isolation(function: Callable[[], Result]) -> Result:
    """A new thread is outside whatever graph, trace or scope the caller is in."""

    def run() -> Result:
        with in_plan(), faults.label_faults_to(lambda _: None):  # random labels are often at fault
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


class Sandbox:
    """The weights are random, since a gate or a bias that starts at zero would hide a leak."""

    def __init__(self, op: Any) -> None:
        self.op, self._values = op, {}  # type: ignore[var-annotated]

    def build(self, function: Callable[[], Any]) -> None:
        """Some layers build those that they hold only when they first run."""
        if not all(layer.built for layer in internals.sublayers(self.op)):
            with contextlib.suppress(Exception):  # the trial then meets the same error
                _host(function)

    def run(self, *functions: Callable[[], Any]) -> list[Outcome]:
        """Calls the functions in turn, from the same weights and random state as any other run."""
        variables = getattr(self.op, "variables", ())
        mapping = [(variable, self._value(variable)) for variable in variables]
        outcomes = []
        with keras.StatelessScope(
            mapping, collect_losses=True, initialize_variables=False
        ) as scope:
            for function in functions:
                scope.losses.clear()
                outputs = [_as_array(y) for y in tree.flatten(_host(function))]
                outcomes.append(
                    Outcome(outputs, sum(float(_as_array(x).sum()) for x in scope.losses))
                )
        return outcomes

    def _value(self, variable: Any) -> Any:
        if id(variable) not in self._values:
            rng, shape = np.random.default_rng(len(self._values)), tuple(variable.shape)
            count = min(math.prod(shape), _MOST_DRAWS)
            drawn: np.ndarray
            if not backend.is_float_dtype(variable.dtype):
                drawn = rng.integers(0, 2, count)
            elif len(shape) < 2:  # positive, as it may be a variance or a scale
                drawn = rng.uniform(0.5, 1.5, count)
            else:
                drawn = rng.normal(0, max(math.prod(shape[:-1]), 1) ** -0.5, count)
            self._values[id(variable)] = ops.cast(np.resize(drawn, shape), variable.dtype)
        return self._values[id(variable)]


def _host(function: Callable[[], Any]) -> Any:
    return _Host(dtype="float32", autocast=False)(function=function)


def _as_array(tensor: Any) -> Any:
    return None if tensor is None else np.asarray(ops.convert_to_numpy(tensor)).astype("float64")


def without_noise(layer: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Arguments that turn dropout off, so that the rest of training can be compared."""
    return kwargs | {"training": False} if isinstance(layer, _NOISE) else kwargs


@contextlib.contextmanager
def leaving_no_trace(model: Any) -> Iterator[None]:
    """Puts back the state of stateful layers, so that every run starts from the same one."""
    stateful = (part for part in internals.sublayers(model) if getattr(part, "stateful", False))
    states = [
        state for part in stateful for state in tree.flatten(part.states) if state is not None
    ]
    before = [ops.copy(state) for state in states]
    try:
        with masks.keeping_masks():
            yield
    finally:
        for state, value in zip(states, before, strict=True):
            state.assign(value)
