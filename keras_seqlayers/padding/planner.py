"""Finds the rule for each call, and follows time through Sequential and Functional models."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import keras
from keras import tree

from keras_seqlayers import internals
from keras_seqlayers.padding import rules
from keras_seqlayers.padding.custom.rule import plan_custom
from keras_seqlayers.padding.errors import PaddingError, describe, is_excused, refuse
from keras_seqlayers.padding.plan.given_masks import plan_given_masks
from keras_seqlayers.padding.plan.graphs import plan_graph
from keras_seqlayers.padding.plan.plans import Plan
from keras_seqlayers.padding.plan.steps import (
    LAYER_RULES,
    OP_RULES,
    Call,
    Fill,
    Needs,
    Rule,
    Site,
    Spec,
    Step,
)
from keras_seqlayers.padding.plan.stock import (
    is_stock_activation,
    makes_masks,
    states_rule,
    stock_class,
)
from keras_seqlayers.padding.plan.timelines import BATCH, Grid, Layout, Timeline


@dataclass
class Planner:
    """Plans calls.

    Attributes:
        tolerate: If given, it gets the message of each refusal, and the call runs unprotected.
        is_unwrapped: Whether the plans only show what Keras will do, and are never run.
        alignments: The timelines that have been lined up with one another so far.
        masking: The layers so far that mask steps, by their values or as they are told.
    """

    tolerate: Callable[[str], None] | None = None
    outer_training_wins: bool = False
    is_unwrapped: bool = False
    alignments: list[Sequence[Timeline]] = field(default_factory=list)
    masking: list[Any] = field(default_factory=list)

    def plan(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outputs: list[keras.KerasTensor] | None = None,
    ) -> Plan:
        """`args` and `kwargs` have a `Spec` for each tensor."""
        planner = self.for_call_of(op)
        site = Site(planner, op, *by_keyword(op, args, kwargs), outputs)
        try:
            return Plan(site, plan_given_masks(site) or _annotated(site, _rule_for(site)(site)))
        except PaddingError as error:
            if not planner.tolerate:
                raise
            planner.tolerate(str(error))
            return Plan(site, _unprotected(site))

    def for_call_of(self, op: Any) -> "Planner":
        """What is refused inside an excused layer is that layer's to warn of."""
        if self.tolerate or not is_excused(op):
            return self
        return replace(self, tolerate=partial(refuse, op))

    def by_trial(self, site: Site) -> Step:
        return plan_custom(site)

    def inside_graph(self) -> "Planner":
        return replace(self, outer_training_wins=internals.OUTER_TRAINING_WINS)


def by_keyword(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """A layer's arguments, with just the first one by position."""
    if not isinstance(op, keras.Layer):
        return tuple(args), dict(kwargs)
    parameters = inspect.signature(op.call).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names) or not names:
        return tuple(args), dict(kwargs)
    named = dict(zip(names, args, strict=False)) | kwargs
    return ((named.pop(names[0]),), named) if names[0] in named else ((), named)


def _rule_for(site: Site) -> Rule:
    op = site.op
    if states_rule(op):
        return op.padding_rule
    if internals.graph_of(op) is not None:
        return plan_graph
    if hasattr(op, "mask_sources") and (
        site.planner.is_unwrapped or _has_only_its_own_padding(site)
    ):
        return _as_in_the_file
    cls = stock_class(op)
    name = cls.__name__ if cls else ""
    found = (LAYER_RULES if isinstance(op, keras.Layer) else OP_RULES).get(name)
    layouts = [spec.layout for spec in site.specs]
    if not (any(layout.is_padded for layout in layouts) or makes_masks(site)):
        return found if found in rules.ALWAYS else _plain
    if found is None and cls and isinstance(op, keras.Layer):
        return rules.stock.unclassified
    return found or plan_custom


def _plain(site: Site) -> Step:
    return Step([Layout.plain(rank) for rank in site.ranks], needs=Needs.NOTHING)


def _has_only_its_own_padding(site: Site) -> bool:
    """Whether the padding that reaches an imported layer is what the graph's lengths leave."""
    timelines = (timeline for spec in site.specs for timeline in spec.layout.timelines.values())
    roots = [source for timeline in timelines for source in timeline.sources if not source.parts]
    return bool(roots) and all(root.is_from_lengths for root in roots)


def _as_in_the_file(site: Site) -> Step:
    """An imported layer does with padding what its file does, and says where its masks end."""
    given = tree.flatten(site.args[0])
    gives = [
        Layout(given[i].layout.home.axes)
        if i is not None and given[i].rank == rank
        else Layout.plain(rank)
        for i, rank in zip(site.op.mask_sources, site.ranks, strict=True)
    ]
    return Step(gives, takes={spec: spec.layout.home for spec in site.specs}, needs=Needs.NOTHING)


def _unprotected(site: Site) -> Step:
    def run(call: Call) -> Any:
        return tree.map_structure(lambda y: y if y is None else keras.ops.copy(y), call())

    takes = {spec: spec.layout.home for spec in site.specs}
    gives = list(_plain(site).gives)
    if site.planner.is_unwrapped and any(layout.is_padded for layout in takes.values()):
        for index, y in enumerate(site.outputs):  # what is still a sequence still has padding
            if y is not None and y.ndim > 2 and y.shape[:2] == site.x.shape[:2]:
                gives[index] = Layout((BATCH, Timeline(grid=Grid()), *[None] * (y.ndim - 2)))
    return Step(gives, run, takes, Fill.ZEROS)


def _annotated(site: Site, step: Step) -> Step:
    """Adds what holds across rules: activations, softmax outputs and steps mixed with no mask."""
    op, cls = site.op, stock_class(site.op)
    if cls is None or internals.graph_of(op) is not None or not site.specs:
        return step
    name, gives = cls.__name__, list(step.gives)
    activation = None if name in rules.recurrent.NAMES else getattr(op, "activation", None)
    if activation and name != "Activation" and gives[0].is_padded:
        _check_activation(site, activation, gives[0])
    if name == "Softmax" or activation is keras.activations.softmax:
        gives[0] = replace(gives[0], is_softmax=True)
    elif name in rules.KEEP_VALUES or (name, activation) == (
        "Activation",
        keras.activations.linear,
    ):
        gives[0] = replace(gives[0], is_softmax=site.x.layout.is_softmax)
    mixed_by = next(filter(None, (spec.layout.mixed_by for spec in site.specs)), None)
    is_masked = any(spec.layout.timelines for spec in site.specs)
    if not (mixed_by or is_masked) and rules.mixes_steps(op, name):
        mixed_by = describe(op)
    for index, output in enumerate(site.outputs if mixed_by else ()):
        if not gives[index].timelines and output is not None and None in output.shape[1:]:
            gives[index] = replace(gives[index], mixed_by=mixed_by)
    return replace(step, gives=gives)


def _check_activation(site: Site, activation: Any, layout: Layout) -> None:
    if is_stock_activation(activation) and layout.rank - 1 not in layout.timelines:
        return
    result = Spec.of(site.outputs[0], layout)
    alone = keras.layers.Activation(activation, name=f"{site.op.name}_activation")
    if site.planner.plan(alone, [result], {}).step.needs is not Needs.NOTHING:
        raise site.refusal(
            "its activation mixes steps",
            "Move the activation into a layer of its own, such as `keras.layers.Softmax`.",
        )
