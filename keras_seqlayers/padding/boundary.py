"""The way into a run and out of it: Keras masks become timelines, and timelines Keras masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras import backend, ops, tree

from keras_seqlayers import export, internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks.real_steps import RealSteps, chain_behind, note_chain
from keras_seqlayers.padding.plan.given_masks import Narrowing, axes_for_mask, batch_first
from keras_seqlayers.padding.plan.plans import Plan
from keras_seqlayers.padding.plan.run import Run, in_plan
from keras_seqlayers.padding.plan.steps import Fill, Site, Spec, Step, is_tensor, tensors_in
from keras_seqlayers.padding.plan.stock import extends_ours, stages
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.padding.planner import Planner
from keras_seqlayers.types import Tensor

_MOST_PLANS = 64

# The axes that a mask spans: their number, if they are where the layer's `data_format` has them.
Span = int | tuple[int, ...] | None


@dataclass
class CachedPlan:
    """A plan for a layer's own call, and for each of its tensors the spec and the mask's place."""

    plan: Plan
    specs: list[Spec]
    narrowings: list[Narrowing | None]


class Boundary:
    """Runs a layer by its own rule, and keeps the plans that it has made for that."""

    def __init__(self) -> None:
        self._entries: dict[Any, CachedPlan] = {}
        # Of the latest run's flat outputs: the layouts, and which were given a Keras mask.
        self.latest: Sequence[Layout] = ()
        self.carries: Sequence[bool] = ()

    def entry(
        self,
        layer: Any,
        rule: Callable[[Site], Step],
        arguments: tuple[Any, dict[str, Any]],
        spans: Sequence[Span],
        is_hypothetical: bool = False,
    ) -> CachedPlan:
        """The plan for `(inputs, kwargs)`, given the span of the mask on each tensor among them.

        A hypothetical one only shows where time would go, and refuses nothing.
        """
        tensors = tensors_in(arguments)
        key = (_signature(layer, arguments, tensors, spans), tuple(spans), is_hypothetical)
        if (entry := self._entries.get(key)) is None:
            if len(self._entries) >= _MOST_PLANS:
                self._entries.clear()
            entry = self._entries[key] = _plan(layer, rule, arguments, spans, is_hypothetical)
        return entry

    @export.uncompiled
    def run(
        self,
        layer: Any,
        rule: Callable[[Site], Step],
        arguments: tuple[Any, dict[str, Any]],
        given: Sequence[Tensor | RealSteps | None],
        training: bool | None,
    ) -> Any:
        """The layer's outputs, which are zero at masked steps and carry their masks."""
        export.refuse_old_opset()
        entry, run = self.entry(layer, rule, arguments, list(map(span_of, given))), Run()
        tensors = tensors_in(arguments)
        for tensor, mask, narrowing in zip(tensors, given, entry.narrowings, strict=True):
            if narrowing is not None:
                _enter(run, layer, tensor, mask, narrowing)
        with in_plan():
            outputs = entry.plan(run, dict(zip(entry.specs, tensors, strict=True)), training)
        pairs = list(zip(tree.flatten(outputs), entry.plan.gives, strict=True))
        self.latest = entry.plan.gives
        self.carries = [
            y is not None and carries_mask(layer, layout, y.dtype) for y, layout in pairs
        ]
        results = [note_chain(_leave(run, layer, y, x), chain_behind(y)) for y, x in pairs]
        self.finish(run, entry, given, outputs, results)
        return tree.pack_sequence_as(outputs, results)

    def finish(
        self, run: Run, entry: CachedPlan, given: Sequence[Any], outputs: Any, results: list[Tensor]
    ) -> None:
        """A subclass's last look at a run. `results` are the flat `outputs`, as they leave it."""


def span_of(mask: Tensor | RealSteps | None) -> Span:
    if isinstance(mask, RealSteps):
        return tuple(mask.axes)
    return None if mask is None else len(mask.shape)


def _signature(layer: Any, arguments: Any, tensors: list[Tensor], spans: Sequence[Span]) -> Any:
    """What a plan depends on. The batch size and the length are not among it."""

    def described(leaf: Any) -> Any:
        if not is_tensor(leaf):
            return repr(leaf)
        rank, free = len(leaf.shape), axes_for_mask(layer, len(leaf.shape), 2)
        is_ids = rank == 2 and not backend.is_float_dtype(leaf.dtype) and leaf.shape[1] != 1
        free = free if rank > 2 or leaf is tensors[0] or is_ids else [0]
        free = list(range(rank)) if internals.graph_of(layer) else free  # it declares its shapes
        same_as = next(index for index, other in enumerate(tensors) if other is leaf)
        free += span if isinstance(span := spans[same_as], tuple) else ()
        sizes = [n if type(n) is int and i not in free else None for i, n in enumerate(leaf.shape)]
        return f"{backend.standardize_dtype(leaf.dtype)} {sizes} {same_as}"

    graph = internals.graph_of(getattr(layer, "layer", layer))  # a Sequential model can be added to
    return repr(tree.map_structure(described, arguments)), id(graph)


def _plan(
    layer: Any,
    rule: Callable[[Site], Step],
    arguments: Any,
    spans: Sequence[Span],
    is_hypothetical: bool,
) -> CachedPlan:
    made: dict[int, Spec] = {}
    narrowings = []
    tensors = tensors_in(arguments)
    for tensor, span in zip(tensors, spans, strict=True):
        narrowing, plain = None, Layout.plain(len(tensor.shape))
        if span is not None and id(tensor) not in made:  # self-attention gets a sequence twice
            axes = list(span) if isinstance(span, tuple) else axes_for_mask(layer, plain.rank, span)
            narrowing = Narrowing(plain, batch_first(layer, axes)[0])
        made.setdefault(id(tensor), Spec.of(tensor, narrowing.after if narrowing else plain))
        narrowings.append(narrowing)
    inputs, kwargs = tree.map_structure(lambda leaf: made.get(id(leaf), leaf), arguments)
    planner = Planner((lambda _: None) if is_hypothetical else None).for_call_of(layer)
    site = Site(planner, layer, (inputs,), kwargs)
    # The layer's own `__call__` adds its activity loss.
    plan = Plan(site, replace(rule(site), fill=Fill.ANYTHING), charges=False)
    return CachedPlan(plan, [made[id(tensor)] for tensor in tensors], narrowings)


def _enter(run: Run, layer: Any, tensor: Tensor, mask: Tensor, narrowing: Narrowing) -> None:
    # The count of sequences waits for the layer, which may find more padding.
    scratch, mask = Run(), mask.mask if isinstance(mask, RealSteps) else mask
    narrowing.apply(scratch, batch_first(layer, list(narrowing.axes), mask)[1])
    run.masks |= scratch.masks
    run.sequences_seen += scratch.sequences_seen
    run.borrowed[id(tensor)] = tensor
    if masks.mask_of_zero_padded(tensor) is mask:
        run.note_zeroed(tensor, narrowing.after)
    else:
        run.suspect[id(tensor)] = tensor


def _leave(run: Run, layer: Any, output: Tensor, layout: Layout) -> Tensor:
    if not layout.timelines:
        return ops.copy(output) if id(output) in run.borrowed else output
    output = run.move(output, layout, layout.home)
    output = run.fill(output, layout.home, blank_value(layout, output.dtype))
    output = ops.copy(output) if id(output) in run.borrowed else output
    if not carries_mask(layer, layout, output.dtype):
        return output
    return masks.attach_mask(output, run.keras_mask(layout.home))


def blank_value(layout: Layout, dtype: Any) -> float:
    """What an output holds at masked steps: zero, or after a softmax next to zero.

    Keras's cross-entropies divide probabilities by their sum before they apply the mask, so exact
    zeros would make the loss NaN.
    """
    dtype = backend.standardize_dtype(dtype)
    if not (layout.is_softmax and backend.is_float_dtype(dtype)):
        return 0
    return 2.0**-14 if dtype == "float16" else 2.0**-100


def carries_mask(layer: Any, layout: Layout, dtype: Any) -> bool:
    """Whether an output gets a Keras mask.

    A loss reduces the last axis, and then cannot apply a mask that spans it. So a stock layer's
    scores with no axis of features have none, as in Keras.
    """
    span = layout.mask_span
    if span is None or len(span) < layout.rank or not backend.is_float_dtype(dtype):
        return span is not None
    last = stages(getattr(layer, "layer", layer))[-1:]
    return hasattr(layer, "merges_time") or not last or extends_ours(last[0])
