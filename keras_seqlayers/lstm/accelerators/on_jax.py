"""JAX: the blocked recurrence, which keeps a trace only when it is being differentiated.

Its loops stop on their data, so JAX cannot differentiate them. What a second derivative needs of
the two passes comes from the equations instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.interpreters.ad import JVPTracer
from jax.interpreters.partial_eval import JaxprTracer

from keras_seqlayers.lstm import portable
from keras_seqlayers.lstm.accelerators import blocks
from keras_seqlayers.lstm.accelerators.fused import Kernel
from keras_seqlayers.lstm.equations import Cell, Form, State, widened
from keras_seqlayers.lstm.wanted import Wanted
from keras_seqlayers.types import Tensor

CUDNN_PLATFORM = "cuda"

jax.tree_util.register_static(Form)


def serves(x: Tensor) -> bool:
    # On other devices, a loop whose length depends on data waits for the host at every step.
    return all(isinstance(size, int) for size in x.shape) and jax.default_backend() == "cpu"


def is_transforming(arguments: Any) -> bool:
    """Whether this is forward mode, which JAX refuses for a function with a gradient of its own."""

    def has_tangent(x: Any) -> bool:
        if isinstance(x, JVPTracer):
            return not isinstance(x.tangent, JaxprTracer)  # as in some versions' reverse mode
        return isinstance(x, jax.core.Tracer) and hasattr(x, "batch_dim") and has_tangent(x.val)

    return any(map(has_tangent, jax.tree.leaves(arguments)))


def wherever_it_runs(kernel: Kernel) -> Kernel:
    """cuDNN's primitive has no batching rule and no CPU lowering. The equations step in there."""

    def by_equations(cell: Cell, x: Tensor, state: State) -> Any:
        return portable.run(cell, x, None, state, own_gradient=False)

    def either(function: Callable[..., Any]) -> Callable[..., Any]:
        fast, slow = partial(function, kernel), partial(function, by_equations)

        @jax.custom_batching.custom_vmap
        def chosen(*arguments: Any) -> Any:
            return jax.lax.platform_dependent(*arguments, default=slow, **{CUDNN_PLATFORM: fast})

        @chosen.def_vmap
        def batched(size: int, is_batched: Any, *arguments: Any) -> Any:
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
            results = jax.vmap(slow, axes, axis_size=size)(*arguments)
            return results, jax.tree.map(lambda _: True, results)

        return chosen

    # The two branches keep unlike traces, so the backward pass runs the forward one again.
    forward = either(lambda run, *arguments: run(*arguments))
    backward = either(lambda run, arguments, upstream: jax.vjp(run, *arguments)[1](upstream))
    guarded = jax.custom_vjp(lambda *arguments: forward(*arguments))
    guarded.defvjp(lambda *arguments: (forward(*arguments), arguments), backward)
    return guarded


def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, wanted: Wanted
) -> tuple[Tensor, State]:
    cell, x = widened(cell, x)
    return _compiled(cell, x, real, state)


@jax.custom_vjp
def _recurrence(cell: Cell, x: Tensor, real: Tensor, state: State) -> Any:
    return blocks.forward(cell, x, real, state, traced=False)[:2]


@jax.custom_jvp
def _traced(cell: Cell, x: Tensor, real: Tensor, state: State) -> Any:
    y, state, trace = blocks.forward(cell, x, real, state, traced=True)
    return (y, state), trace


@jax.custom_jvp
def _gradients(arguments: Any, upstream: Any, trace: Any) -> Any:
    cell, x, real, _ = arguments
    return blocks.backward(cell, x, real, trace, *upstream)


def _forward(*arguments: Any) -> Any:
    results, trace = _traced(*arguments)
    return results, (arguments, trace)


def _backward(saved: Any, upstream: tuple[Tensor, State]) -> Any:
    weights, dx, initial = _gradients(saved[0], upstream, saved[1])
    return Cell(*weights)._replace(form=saved[0][0].form), dx, None, initial


def _by_equations(cell: Cell, x: Tensor, real: Tensor, state: State) -> Any:
    return portable.run(cell, x, real, state, own_gradient=False)


@_traced.defjvp
def _traced_tangents(arguments: Any, tangents: Any) -> Any:
    results, trace = _traced(*arguments)
    _, changes = jax.jvp(_by_equations, arguments, tangents)
    return (results, trace), (changes, jax.tree.map(jax.numpy.zeros_like, trace))


@_gradients.defjvp
def _gradient_tangents(primals: Any, tangents: Any) -> Any:
    def gradients(arguments: Any, upstream: Any) -> Any:
        cell, dx, _, initial = jax.vjp(_by_equations, *arguments)[1](upstream)
        return cell.weights, dx, initial

    return jax.jvp(gradients, primals[:2], tangents[:2])


_recurrence.defvjp(_forward, _backward)
_compiled = jax.jit(_recurrence)
