"""Keras's recurrent layers, and running any recurrent layer both ways."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keras import ops, tree

from keras_seqlayers import export, internals
from keras_seqlayers.packing import take_steps
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks.formats import AXES
from keras_seqlayers.padding.plan.alignment import require_axes
from keras_seqlayers.padding.plan.plans import settled
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Spec, Step, rule
from keras_seqlayers.padding.plan.timelines import Layout, Timeline
from keras_seqlayers.types import Tensor

NAMES = ("RNN", "SimpleRNN", "LSTM", "GRU", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")
MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": ops.add,
    "mul": ops.multiply,
    "ave": lambda forward, backward: (forward + backward) / 2,
}


@rule(layers=" ".join(NAMES))
def recurrent(site: Site) -> Step:
    step = _forwards_on_packed_rows(site)

    def guarded(call: Call) -> Any:
        x = export.guard_state(site.op, call.x)
        return step.run(replace(call, values=call.values | {site.x: x}))

    return replace(step, run=guarded) if site.op.stateful else step


def _forwards_on_packed_rows(site: Site) -> Step:
    """The layer always runs forwards, on rows that have their real steps first and are not empty.

    That is what its GPU kernels demand on TensorFlow, and on JAX they get `go_backwards` wrong.
    """
    layer, layout = site.op, site.x.layout
    if not isinstance(site.args[0], Spec) and any(spec.layout.timelines for spec in site.specs):
        return site.planner.by_trial(site)
    require_axes(site, site.x, 0, [1])
    gives = [layout.rows_only(rank) for rank in site.ranks]
    if (timeline := layout.timelines.get(1)) is None:
        if not layer.go_backwards or not isinstance(site.args[0], Spec):
            return Step(gives, needs=Needs.NOTHING)
        return Step(gives, _backwards, needs=Needs.NOTHING)
    steps = Layout((layout.batch, timeline, *[None] * (layout.rank - 2)))
    count = len(gives) - (len(tree.flatten(layer.state_size)) if layer.return_state else 0)
    for index in range(count if layer.return_sequences else 0):
        order = (timeline.flipped if layer.go_backwards else timeline).packed
        gives[index] = Layout((layout.batch, order, *[None] * (site.ranks[index] - 2)))

    def run(call: Call) -> Any:
        x = call.run.fill(call.x, layout) if layout.is_nested else call.x
        x = call.run.move(x, steps, steps.at({1: timeline.packed}))
        return _run_packed(call, x, timeline, count)

    return Step(gives, run, needs=Needs.KERAS_MASK)


def _backwards(call: Call) -> Any:
    return call(ops.flip(call.x, 1), op=internals.variant(call.site.op, go_backwards=False))


def _run_packed(call: Call, x: Tensor, timeline: Timeline, count: int) -> Any:
    layer, lengths = call.site.op, call.run.lengths(timeline)
    positions = ops.arange(ops.shape(x)[1], dtype="int32")
    if layer.go_backwards:
        x = take_steps(x, ops.maximum(lengths - 1 - positions, 0), 0, 1)
    mask = positions < ops.maximum(lengths, 1)
    given = call.site.kwargs.get("initial_state")
    start = layer.states if layer.stateful else None
    start = start if given is None else [call.values[spec] for spec in tree.flatten(given)]
    start = layer.get_initial_state(ops.shape(x)[0]) if start is None else start
    start = [ops.copy(state) for state in tree.flatten(start)]  # Torch overwrites them in place

    def unless_empty(result: Tensor, otherwise: Tensor) -> Tensor:
        started = masks.place(lengths[:, 0] > 0, [0], len(result.shape))
        return ops.where(started, result, ops.cast(otherwise, result.dtype))

    forwards = internals.without_masks(layer, go_backwards=False, zero_output_for_mask=False)
    # On JAX a mask is not broadcast against states that have spatial axes.
    is_spatial = hasattr(layer, "kernel_size")
    outputs = call(
        x, op=forwards, mask=masks.place(mask, [0, 1], len(x.shape)) if is_spatial else mask
    )
    flat = tree.flatten(outputs)
    flat[count:] = map(unless_empty, flat[count:], start)
    if not layer.return_sequences:  # an empty row gives its initial `h`
        is_state = masks.sizes_agree(tuple(flat[0].shape), tuple(start[0].shape))
        flat[0] = unless_empty(flat[0], start[0] if is_state else ops.zeros_like(flat[0]))
    for variable, before in zip(
        tree.flatten(layer.states) if layer.stateful else (), start, strict=False
    ):
        variable.assign(unless_empty(ops.convert_to_tensor(variable), before))
    return tree.pack_sequence_as(outputs, flat)


@rule(layers="Bidirectional")
def both_directions(site: Site) -> Step:
    """For Keras's layer and for ours."""
    layer, state = site.op, site.kwargs.get("initial_state")
    half = len(state or ()) // 2
    forward, backward = (
        site.planner.plan(
            inner, site.args, {**site.kwargs, "initial_state": list(state[part]) if state else None}
        )
        for inner, part in (
            (layer.forward_layer, slice(half)),
            (layer.backward_layer, slice(half, None)),
        )
    )
    count = len(tree.flatten(_split(layer, forward.site.structure)[0]))
    sequences = [layout.home for layout in forward.gives[:count]]
    gives = [
        *sequences * (2 if layer.merge_mode is None else 1),
        *forward.gives[count:],
        *backward.gives[count:],
    ]

    def run(call: Call) -> Any:
        results = [
            settled(call.run, plan(call.run, call.values, call.training), plan.gives)
            for plan in (forward, backward)
        ]
        is_zeroed = all(
            call.run.is_zeroed(tree.flatten(result)[0], plan.gives[0].home)
            for result, plan in zip(results, (forward, backward), strict=True)
        )
        outputs = join(layer, *results)
        for output, layout in zip(tree.flatten(outputs), gives if is_zeroed else (), strict=False):
            call.run.note_zeroed(output, layout)
        return outputs

    needs = Needs.NOTHING if forward.step.needs is Needs.NOTHING else Needs.KERAS_MASK
    return Step(gives, run, fill=Fill.ANYTHING, needs=needs)


def _split(layer: Any, results: Any) -> tuple[Any, tuple[Any, ...]]:
    return (results[0], tuple(results[1:])) if layer.return_state else (results, ())


def join(layer: Any, forward: Any, backward: Any) -> Any:
    """The result of a bidirectional layer, from those of its two directions."""
    (forward, first), (backward, second) = _split(layer, forward), _split(layer, backward)
    data_format = getattr(layer, "data_format", "channels_last")
    if layer.return_sequences:
        backward = tree.map_structure(lambda y: ops.flip(y, AXES[data_format][1]), backward)
    if layer.merge_mode is None:
        return (forward, backward, *first, *second)

    def merge(ahead: Tensor, back: Tensor) -> Tensor:
        if layer.merge_mode == "concat":
            return ops.concatenate([ahead, back], 1 if data_format == "channels_first" else -1)
        if not masks.sizes_agree(tuple(ahead.shape), tuple(back.shape)):
            raise ValueError(
                f"`merge_mode={layer.merge_mode!r}` needs outputs of one shape from both layers. "
                f"Received: shapes {tuple(ahead.shape)} and {tuple(back.shape)}"
            )
        return MERGES[layer.merge_mode](ahead, back)

    merged = tree.map_structure(merge, forward, backward)
    return (merged, *first, *second) if layer.return_state else merged
