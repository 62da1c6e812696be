"""Looks from one of our layers up a graph that no wrapper protects, to where its mask comes from.

Keras drops a mask at `+`, at a convolution and after a recurrent layer. Where all that lies between
gives the unpadded result anyway, the mask is taken back. Otherwise the layer's call is refused.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.internals import KerasNode
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.boundary import carries_mask
from keras_seqlayers.padding.errors import PaddingError, describe, is_excused, note_refusal, refuse
from keras_seqlayers.padding.plan.given_masks import axes_for_mask, batch_first
from keras_seqlayers.padding.plan.graphs import Visit, nodes_before, walk
from keras_seqlayers.padding.plan.mask_ops import MaskOf, UpstreamMask
from keras_seqlayers.padding.plan.plans import Plan
from keras_seqlayers.padding.plan.run import Run
from keras_seqlayers.padding.plan.steps import END_THE_MASK, Needs, Spec
from keras_seqlayers.padding.plan.stock import is_ours, makes_masks
from keras_seqlayers.padding.plan.timelines import GIVEN, Grid, Layout, Timeline
from keras_seqlayers.padding.planner import Planner

_REMEDY = (
    "Wrap that layer, as in `MaskZero(layer, mask_value=None)`, or convert the model with "
    "`from_keras`. " + END_THE_MASK
)
_NESTED_REMEDY = (
    "Wrap the nested model, as in `MaskZero(nested, mask_value=None)`, and also the layer that is "
    f"the cause if it lies outside. Or convert the whole model with `from_keras`. {END_THE_MASK}"
)
_LOST = "its mask is lost on the way"
_wired: weakref.WeakKeyDictionary[Timeline, keras.KerasTensor] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, order=True)
class Missed:
    """A mask that does not reach one of our layers in a nested model.

    Attributes:
        sequence: The id of the layer's symbolic input.
        carriers: The ids of the tensors in that model whose mask is the one that it lacks.
    """

    refusal: str
    sequence: int
    carriers: tuple[int, ...]
    layer: Any = field(compare=False)

    def refuse(self) -> None:
        refuse(self.layer, self.refusal)


@dataclass(frozen=True)
class Followed:
    """What is known of a symbolic tensor.

    Attributes:
        has_mask: Whether the Keras mask that it will carry is the right one.
        leak: How padding has got into its values, if it has.
        reads_as: The axes of batch and time in the output of one of our layers, masked or not.
        missed: What our layers in nested models on the way to it lack.
    """

    layout: Layout
    has_mask: bool = False
    leak: str | None = None
    reads_as: Layout | None = None
    missed: frozenset[Missed] = frozenset()


def followed(tensor: keras.KerasTensor) -> Followed:
    """Kept on each tensor, so that a model is walked once however many of our layers it has."""
    specs: dict[int, Spec] = {}

    def spec_of(x: keras.KerasTensor) -> Spec | None:
        if hasattr(x, "_followed") and id(x) not in specs:
            specs[id(x)] = Spec.of(x, x._followed.layout.home)
        return specs.get(id(x))

    for visit in walk(Planner(lambda _: None, is_unwrapped=True), [tensor], spec_of):
        for output, result in zip(visit.node.outputs, _judge(visit, _known, True), strict=True):
            output._followed = result
    return _known(tensor)


def _known(tensor: keras.KerasTensor) -> Followed:
    return getattr(tensor, "_followed", None) or Followed(Layout.plain(tensor.ndim))


def _judge(
    visit: Visit, known: Callable[[keras.KerasTensor], Followed], is_outermost: bool
) -> list[Followed]:
    """What becomes of a planned node's outputs when it runs with nothing but Keras's masks.

    `is_outermost` says that the node's symbolic masks can be wired into the graph being made.
    """
    node, plan, _ = visit
    given = list(map(known, _symbolic((node.args, node.kwargs))))
    padded = [each for each in given if each.layout.is_padded]
    leak = next(filter(None, (each.leak for each in given)), None)
    missed = frozenset().union(*(each.missed for each in given))
    if plan.step.visits is not None and not is_ours(node.op):
        return _judge_model(visit, known, is_outermost)
    if hasattr(node.op, "mask_sources"):  # an imported graph says where its masks end
        return [
            replace(given[i] if layout.is_padded else Followed(layout), missed=missed)
            for layout, i in zip(plan.gives, node.op.mask_sources, strict=True)
        ]
    gets_masks = all(each.has_mask for each in padded) and _is_handed_masks(node, plan)
    if not is_outermost and is_ours(node.op):
        lacks = _missed_by(node, known)
        gets_masks = gets_masks or _has_looked_back(node) or any(x.carriers for x in lacks)
        missed |= lacks
    if plan.step.needs is Needs.WRAPPER and (padded or makes_masks(plan.site)):
        leak = leak or f"{describe(node.op)} mixes the padding with real steps"
    elif plan.step.needs is Needs.KERAS_MASK and not gets_masks:
        leak = leak or f"{describe(node.op)} does not get the mask"
    results = []
    for output, layout in zip(node.outputs, plan.gives, strict=True):
        mask = internals.symbolic_mask(output)
        keeps = mask is not None and gets_masks and len(padded) <= 1 and not _reverses(node.op)
        keeps = keeps or (is_ours(node.op) and gets_masks)
        if not (keeps or is_outermost) and gets_masks and layout.timelines:
            keeps = _would_keep_mask(node, known, padded)
        if plan.step.visits is not None and (span := layout.mask_span):  # one of our models
            keeps = keeps and carries_mask(node.op, layout, output.dtype)
            mask = MaskOf(len(span), axes=span)(output) if keeps and is_outermost else None
        layout = _with_source(layout.home, mask if keeps and is_outermost else None)
        reads_as = _still_reads_as(node, given) if len(node.outputs) == 1 else None
        results.append(Followed(layout, keeps, leak, reads_as, missed))
    return results


def _would_keep_mask(
    node: KerasNode, known: Callable[[keras.KerasTensor], Followed], padded: list[Followed]
) -> bool:
    """A nested model was made before its input had a mask, so its graph shows none."""
    if not (padded and node.args and getattr(node.op, "supports_masking", False)):
        return False
    if _reverses(node.op) or any(x.layout.timelines != padded[0].layout.timelines for x in padded):
        return False

    def mask_on(x: Any) -> keras.KerasTensor | None:
        span = known(x).layout.mask_span if isinstance(x, keras.KerasTensor) else None
        return keras.KerasTensor([x.shape[axis] for axis in span], "bool") if span else None

    given = tree.map_structure(mask_on, node.args[0])
    is_alone = sum(mask is not None for mask in tree.flatten(given)) == len(padded)
    return is_alone and tree.flatten(node.op.compute_mask(node.args[0], given))[0] is not None


def _has_looked_back(node: KerasNode) -> bool:
    """Whether one of our layers found its mask upstream, in the graph that it was made in."""
    wired = internals.node_of(node.outputs[0]) or node
    return any(isinstance(internals.source_of(x), UpstreamMask) for x in _symbolic(wired.kwargs))


def _missed_by(node: KerasNode, known: Callable[[keras.KerasTensor], Followed]) -> set[Missed]:
    """What one of our layers in a nested model could not see of the model around that."""
    if any(node.kwargs.get(key) is not None for key in ("mask", "sequences_mask")):
        return set()
    missed = set()
    for x in _symbolic(node.args[:1]):
        facts = known(x)
        if facts.layout.timelines and (
            facts.leak or not (facts.has_mask or _has_looked_back(node))
        ):
            span = tuple(facts.layout.mask_span or ())
            fits = x is node.args[0] and span == tuple(axes_for_mask(node.op, x.ndim, len(span)))
            carriers = _carriers(x, known) if fits and not facts.leak else ()
            refusal = _refusal(node.op, facts.leak or _LOST, _NESTED_REMEDY)
            missed.add(Missed(refusal, id(x), carriers, node.op))
    return missed


def _symbolic(structure: Any) -> list[keras.KerasTensor]:
    return [x for x in tree.flatten(structure) if isinstance(x, keras.KerasTensor)]


def _carriers(
    sequence: keras.KerasTensor, known: Callable[[keras.KerasTensor], Followed]
) -> tuple[int, ...]:
    def steps(x: keras.KerasTensor) -> Any:
        return known(x).layout.batch_axis, known(x).layout.timelines

    earlier = _symbolic([node.args for node in nodes_before([sequence], lambda _: False)])
    return tuple(id(x) for x in earlier if known(x).has_mask and steps(x) == steps(sequence))


def _refusal(layer: Any, leak: str, remedy: str) -> str:
    return f"The sequence that reaches {describe(layer)} has padding, and {leak}. {remedy}"


def _reverses(op: Any) -> bool:
    return isinstance(op, keras.layers.RNN) and op.go_backwards


def _is_handed_masks(node: KerasNode, plan: Plan) -> bool:
    """Beside a second tensor argument, Keras fills in only those named `<argument>_mask`."""
    names = getattr(node.op, "call_signature_parameters", ())
    others = [
        key
        for key, value in plan.site.kwargs.items()
        if any(isinstance(x, Spec) for x in tree.flatten(value))
    ]
    return (
        not others
        or is_ours(node.op)
        or f"{names[0] if names else ''}_mask" in names
        or "mask" in others
    )


def _still_reads_as(node: KerasNode, given: list[Followed]) -> Layout | None:
    """Follows the axes of an unmasked sequence through the layers that plainly keep them."""
    keeps_axes = (keras.layers.Dropout, keras.layers.Activation, keras.layers.Identity)
    return given[0].reads_as if given and isinstance(node.op, keeps_axes) else None


def _with_source(layout: Layout, mask: Any) -> Layout:
    """Gives a timeline that a layer defines as it runs the mask that Keras has for it."""
    span = layout.mask_span
    if mask is None or span is None or mask.ndim != len(span) or _is_known(layout):
        return layout
    changes: dict[int, Any] = {}
    for depth, axis in enumerate(a for a in span if a != layout.batch_axis):
        old = layout.timelines[axis]
        parts = tuple(part for part in old.parts if part.has_recipe)

        def recipe(*earlier: Any, depth: int = depth) -> Any:
            own = mask if span[0] == layout.batch_axis else ops.swapaxes(mask, 0, 1)
            return masks.combine(masks.any_except(own, range(depth + 2)), *earlier)

        changes[axis] = Timeline(depth, old.grid, parts, recipe)
    return layout.at(changes)


def _is_known(layout: Layout) -> bool:
    return all(timeline.has_recipe for timeline in layout.timelines.values())


def judge_call(op: Any, inputs: Any) -> list[Followed]:
    """What becomes of a layer's outputs, for `inputs` that are specs and carry their masks."""
    plan = Planner(lambda _: None, is_unwrapped=True).plan(op, [inputs], {})
    if (graph := internals.graph_of(op)) is None or plan.step.visits is None:
        leak = (
            f"{describe(op)} mixes the padding with real steps"
            if plan.step.needs is Needs.WRAPPER
            else None
        )
        return [Followed(layout, leak=leak) for layout in plan.gives]
    given = [spec and Followed(spec.layout, True) for spec in internals.flat_inputs(graph, inputs)]
    return _judge_graph(graph, plan.step.visits, given)


def _judge_graph(graph: Any, visits: Sequence[Visit], inputs: list[Any]) -> list[Followed]:
    facts = dict(zip(map(id, graph.inputs), inputs, strict=True))

    def known(tensor: keras.KerasTensor) -> Followed:
        return facts.get(id(tensor)) or Followed(Layout.plain(tensor.ndim))

    for visit in visits:
        facts.update(zip(map(id, visit.node.outputs), _judge(visit, known, False), strict=True))
    return list(map(known, graph.outputs))


def _judge_model(
    visit: Visit, known: Callable[[keras.KerasTensor], Followed], is_outermost: bool
) -> list[Followed]:
    node, graph = visit.node, internals.graph_of(visit.node.op)
    inputs = internals.flat_inputs(graph, node.args[0] if node.args else node.kwargs["inputs"])
    given = [None if x is None else known(x) for x in inputs]
    results = []
    judged = _judge_graph(graph, visit.plan.step.visits or (), given)
    for result, output in zip(judged, node.outputs, strict=True):
        span = result.layout.mask_span
        if is_outermost and result.has_mask and span and not _is_known(result.layout):
            mask = MaskOf(len(span), axes=span, required=True)(output)
            result = replace(result, layout=_with_source(result.layout, mask))
        results.append(result)
    return results


def mask_for(layer: Any, sequence: keras.KerasTensor) -> keras.KerasTensor | None:
    """The mask to call one of our layers with, if the one that `sequence` carries will not do."""
    facts = followed(sequence)
    layout = facts.layout
    expected = batch_first(layer, axes_for_mask(layer, sequence.ndim, 2))[0]
    if contradiction := _contradiction(layer, sequence, facts, expected):
        if not is_excused(layer):
            raise PaddingError(contradiction)
        return UpstreamMask(True)(MaskOf(2, axes=sorted(expected))(sequence))
    source = internals.node_of(sequence)
    if not layout.timelines or (facts.has_mask and source and is_ours(source.op)):
        return None
    if not facts.leak and layout.mask_span and _is_known(layout):
        return UpstreamMask()(_symbolic_mask(layout))
    return UpstreamMask(True)(MaskOf(2, axes=sorted(expected))(sequence))


def word_refusal(layer: Any, sequence: keras.KerasTensor, mask: Any) -> None:
    """If `mask` stands for a refusal, be it new or loaded: gives that its message."""
    op = internals.source_of(mask) if isinstance(mask, keras.KerasTensor) else None
    if isinstance(op, UpstreamMask) and op.is_refused:
        facts = followed(sequence)
        expected = batch_first(layer, axes_for_mask(layer, sequence.ndim, 2))[0]
        message = _contradiction(layer, sequence, facts, expected)
        message = message or _refusal(layer, facts.leak or _LOST, _REMEDY)
        op.refuse = partial(refuse, layer, message)
        note_refusal(layer)  # since the model may be saved before it runs


def _symbolic_mask(layout: Layout) -> keras.KerasTensor:
    """Each timeline's mask is wired once, however many later ones are made of it."""
    run = Run()
    run.masks = _wired  # type: ignore[assignment]
    return run.keras_mask(layout)


def _contradiction(layer: Any, sequence: Any, facts: Followed, expected: list[int]) -> str | None:
    layout = facts.layout if facts.layout.timelines else facts.reads_as
    span = layout and layout.mask_span
    if not layout or not span or facts.leak or len(expected) < 2:
        return None
    found = [layout.batch_axis, next(axis for axis in span if axis != layout.batch_axis)]
    # With no mask, running along another axis may be meant, unless just the other has no size.
    is_evident = facts.layout.timelines or (
        sequence.shape[found[1]] is None and sequence.shape[expected[1]] is not None
    )
    if found == expected or not is_evident:
        return None
    return (
        f"{describe(layer)} has data_format={layer.data_format!r}, with the batch and time on axes "
        f"{tuple(expected)}, but its input has them on axes {tuple(found)}. Give the layers the "
        "same `data_format`, or transpose the input."
    )


def note_output(
    output: keras.KerasTensor,
    layout: Layout,
    reads_as: Layout | None,
    grid: Grid,
    has_mask: bool,
) -> None:
    """Makes the output of one of our layers a source. `grid` is that of the layer's input."""
    span = layout.mask_span
    moved = {GIVEN: grid, GIVEN.mirror: grid.mirror}
    fresh = {a: Timeline(t.depth, moved.get(t.grid) or Grid()) for a, t in layout.timelines.items()}
    layout = layout.at(dict(fresh))
    if span and has_mask:
        mask = MaskOf(len(span), axes=span)(output)
        internals.set_symbolic_mask(output, mask)
        layout = _with_source(layout, mask)
    output._followed = Followed(layout, has_mask, None, reads_as)
