"""Runs a model for `check_padding`, and compares results whose sizes differ."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.models.model import Model
from keras_seqlayers.models.paddings import Padding
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.custom import trial
from keras_seqlayers.padding.custom.guards import intercepted
from keras_seqlayers.padding.custom.sandbox import leaving_no_trace
from keras_seqlayers.padding.plan.graphs import nodes_before
from keras_seqlayers.padding.plan.steps import tensors_in
from keras_seqlayers.padding.plan.stock import is_ours


@dataclass
class Result:
    values: np.ndarray

    @classmethod
    def all_of(cls, outputs: Any) -> list["Result"]:
        arrays = map(ops.convert_to_numpy, tensors_in(outputs))
        return [cls(array.astype("float64")) for array in arrays if array.dtype.kind not in "OSU"]

    def error(self, padded: "Result", padding: Padding) -> float:
        """How far `padded` is from this at its real steps, relative to the largest value here."""
        return self._closest(padded, padding)[0]

    def spread(self, targets: np.ndarray, padded: "Result", padding: Padding) -> np.ndarray:
        """`targets` for this result, moved to where `padded` has the real steps."""
        for axis, places in enumerate(self._closest(padded, padding)[1][: targets.ndim]):
            if targets.shape[axis] == len(places) != (size := padded.values.shape[axis]):
                targets = trial.spread(targets, np.isin(np.arange(size), places), axis, 0)
        return targets

    def _closest(self, padded: "Result", padding: Padding) -> tuple[float, tuple[np.ndarray, ...]]:
        sizes = zip(self.values.shape, padded.values.shape, strict=False)
        options = [list(_possible_places(*pair, padding)) for pair in sizes]
        errors = [
            (trial.error(padded.values[np.ix_(*places)], self.values), places)
            for places in itertools.product(*options)
            if self.values.ndim == padded.values.ndim
        ]
        finite = [(float(error), places) for error, places in errors if np.isfinite(error)]
        return min(finite, key=lambda pair: pair[0], default=(np.inf, ()))


def _possible_places(size: int, padded_size: int, padding: Padding) -> Iterator[np.ndarray]:
    """Where the real entries of an axis may lie: as in the input, reversed, or side by side."""
    if padded_size == size + padding.count:
        yield padding.places(size)
        yield padded_size - 1 - padding.places(size)[::-1]
    for start in range(padded_size - size + 1):
        yield start + np.arange(size)


@dataclass
class Traced:
    """One call. `sources` are the calls that gave its arguments."""

    op: Any
    results: list[Result]
    sources: list[int] = field(default_factory=list)


@dataclass
class Trace:
    """A model's calls in order, those that give its outputs, and the op that raised, if one did."""

    calls: list[Traced] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    failed: Any = None
    _made: dict[int, tuple[Any, int]] = field(default_factory=dict)

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a call."""
        self.failed = op
        outputs = op(*args, **kwargs)
        self.failed = None
        self.calls.append(Traced(op, Result.all_of(outputs), self.origins((args, kwargs))))
        self._made |= {id(y): (y, len(self.calls) - 1) for y in tensors_in(outputs)}
        return outputs

    def origins(self, tensors: Any) -> list[int]:
        return [self._made[id(x)][1] for x in tensors_in(tensors) if id(x) in self._made]

    def reaching_outputs(self, calls: set[int]) -> set[int]:
        """Those of `calls` from which a chain of them leads to an output."""
        reaching = calls & set(self.ends)
        for index in sorted(calls, reverse=True):
            if index in reaching:
                reaching |= calls & set(self.calls[index].sources)
        return reaching


def outputs_of(model: Any, x: Any) -> Any:
    x = _tensors(x)
    with leaving_no_trace(model):
        graph = internals.graph_of(model)
        if graph is None or _fits(graph, x):
            return model(x, training=False)
        # Its layers may well take a length that its `Input` rules out.
        if is_ours(model):
            return model.call(x, training=False)
        return _run_nodes(graph, x, lambda op, args, kwargs: op(*args, **kwargs))


def trace(model: Any, x: Any) -> Trace:
    result, x, graph = Trace(), _tensors(x), internals.graph_of(model)
    # What fails is in the trace, and the caller has the error already.
    with leaving_no_trace(model), contextlib.suppress(Exception):
        if graph is None:
            intercepted(model, result.record)(x, training=False)
        elif is_ours(model):
            nodes = nodes_before(graph.outputs, lambda _: False)
            probe = Model(
                graph.inputs,
                {"all": [node.outputs for node in nodes]},
                input_masking=model.input_masking,
            )
            outputs = probe.call(internals.flat_inputs(graph, x), training=False)["all"]
            pairs = zip(nodes, outputs, strict=True)
            result.calls += [Traced(node.op, Result.all_of(y)) for node, y in pairs]
        else:
            result.ends = result.origins(_run_nodes(graph, x, result.record))
    return result


def _run_nodes(graph: Any, inputs: Any, call: Callable[..., Any]) -> Any:
    """Runs a graph as Keras would, but for any length, and with nested graphs opened."""

    def run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = None if is_ours(op) else internals.graph_of(op)
        return _run_nodes(inner, args[0], call) if inner else call(op, args, kwargs)

    return internals.run_graph(graph, inputs, lambda op: partial(run, op))


def _tensors(x: Any) -> Any:
    return tree.map_structure(lambda a: a if a is None else ops.convert_to_tensor(a), x)


def _fits(graph: Any, x: Any) -> bool:
    pairs = zip(graph.inputs, internals.flat_inputs(graph, x), strict=True)
    return all(
        given is None or masks.sizes_agree(declared.shape[1:], tuple(given.shape[1:]))
        for declared, given in pairs
    )
