"""The rule for a Sequential or Functional model: a plan for each of its nodes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import keras
from keras import backend, ops, tree

from keras_seqlayers import internals
from keras_seqlayers.internals import KerasNode
from keras_seqlayers.padding.plan.mask_ops import UpstreamMask
from keras_seqlayers.padding.plan.plans import Plan
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Planning, Site, Spec, Step
from keras_seqlayers.padding.plan.stock import is_ours
from keras_seqlayers.types import Tensor


class Visit(NamedTuple):
    """A node of a graph, with its plan and a spec for each of its outputs."""

    node: KerasNode
    plan: Plan
    results: list[Spec]


def walk(
    planner: Planning,
    outputs: Iterable[keras.KerasTensor],
    spec_of: Callable[[keras.KerasTensor], Spec | None],
    absent: Iterable[int] = (),
) -> Iterator[Visit]:
    """Plans each node on the way to `outputs`, from the tensors that `spec_of` knows.

    A caller may come to know a node's outputs better, before it asks for the next node.

    Args:
        absent: The ids of the optional inputs that are None.
    """
    planned: dict[int, Any] = dict.fromkeys(absent)

    def spec(tensor: keras.KerasTensor) -> Spec:
        return spec_of(tensor) or planned.setdefault(id(tensor), Spec.of(tensor))

    for node in nodes_before(outputs, lambda tensor: spec_of(tensor) is not None):
        args, kwargs = with_specs((node.args, node.kwargs), spec)
        plan = planner.plan(node.op, args, kwargs, node.outputs)
        results = [Spec.of(y, layout) for y, layout in zip(node.outputs, plan.gives, strict=True)]
        planned.update(zip(map(id, node.outputs), results, strict=True))
        yield Visit(node, plan, results)


def plan_graph(site: Site) -> Step:
    graph = internals.graph_of(site.op)
    planner = site.planner.inside_graph()
    given = internals.flat_inputs(graph, site.args[0])
    if len(given) != len(graph.inputs) or any(
        spec and spec.rank != x.ndim for spec, x in zip(given, graph.inputs, strict=True)
    ):
        # Keras also takes inputs that lack a last axis of size 1.
        return site.planner.by_trial(site)
    specs = {
        id(x): spec and Spec(x.shape, x.dtype, spec.layout)  # an optional input may be None
        for x, spec in zip(graph.inputs, given, strict=True)
    }
    inputs = list(specs.values())
    absent = {key for key, spec in specs.items() if spec is None}
    visits = list(walk(planner, graph.outputs, lambda tensor: specs.get(id(tensor)), absent))
    specs |= {
        id(y): spec for v in visits for y, spec in zip(v.node.outputs, v.results, strict=True)
    }
    outputs = [specs[id(y)] for y in graph.outputs]
    gives = [spec.layout for spec in outputs]
    is_padded = any(spec.layout.is_padded for spec in site.specs)
    if all(visit.plan.is_plain for visit in visits) and not is_padded and not is_ours(site.op):
        return Step(gives, needs=Needs.NOTHING, visits=visits)

    def run(call: Call) -> Any:
        values = {
            inner: _as_input(call, call.values[outer], inner.dtype)
            for outer, inner in zip(given, inputs, strict=True)
            if outer
        }
        for _, plan, results in visits:
            computed = plan(call.run, values, call.training)
            values.update(zip(results, tree.flatten(computed), strict=True))
        return internals.pack_outputs(graph, [values[spec] for spec in outputs])

    is_stepwise = all(visit.plan.step.needs is Needs.NOTHING for visit in visits)
    needs = Needs.NOTHING if is_stepwise else Needs.WRAPPER
    return Step(gives, run, fill=Fill.ANYTHING, needs=needs, visits=visits)


def plan_model(site: Site) -> Step:
    """The rule of our own models, which protect their graph wherever they are called."""
    return replace(plan_graph(site), needs=Needs.KERAS_MASK)


def _as_input(call: Call, tensor: Tensor, dtype: str) -> Tensor:
    if backend.standardize_dtype(tensor.dtype) == dtype:
        return tensor
    cast = ops.cast(tensor, dtype)
    if id(tensor) in call.run.suspect:
        call.run.suspect[id(cast)] = cast
    return cast


def with_specs(arguments: Any, spec_of: Callable[[keras.KerasTensor], Spec]) -> Any:
    """A node's arguments, with a `Spec` for each symbolic tensor and each array."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, keras.KerasTensor):
            return spec_of(leaf)
        return Spec.of(leaf, constant=leaf) if len(getattr(leaf, "shape", ())) else leaf

    return tree.map_structure(convert, arguments)


def nodes_before(
    outputs: Iterable[keras.KerasTensor], is_known: Callable[[keras.KerasTensor], bool]
) -> list[KerasNode]:
    """The nodes that lead from known tensors to `outputs`, in order."""
    ordered: list[KerasNode] = []
    seen: set[int] = set()
    pending: list[Any] = list(outputs)[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, KerasNode):
            ordered.append(item)
        elif not is_known(item) and id(item) not in seen and (node := internals.node_of(item)):
            seen.update(map(id, node.outputs))
            node = _without_wired_masks(node)
            leaves = tree.flatten((node.args, node.kwargs))
            pending += [node, *(x for x in reversed(leaves) if isinstance(x, keras.KerasTensor))]
    return ordered


def _without_wired_masks(node: KerasNode) -> KerasNode:
    """Keras 3.15 and our own layers wire masks into a graph. The analysis knows better ones."""
    leaves = tree.flatten((node.args, node.kwargs))
    carried = {id(internals.symbolic_mask(leaf)) for leaf in leaves}

    def is_wired(mask: Any) -> bool:
        source = internals.node_of(mask) if isinstance(mask, keras.KerasTensor) else None
        is_upstream = source is not None and isinstance(source.op, UpstreamMask)
        return mask is None or id(mask) in carried or is_upstream

    kwargs = {
        key: value
        for key, value in node.kwargs.items()
        if not (_names_a_mask(node, key) and all(map(is_wired, tree.flatten(value))))
    }
    return node._replace(kwargs=kwargs)


def _names_a_mask(node: KerasNode, key: str) -> bool:
    parameters = getattr(node.op, "call_signature_parameters", ())
    is_paired = key.endswith("_mask") and key.removesuffix("_mask") in parameters
    return isinstance(node.op, keras.Layer) and (key == "mask" or is_paired)
