"""Reshapes: of the axes within a row, or of steps into rows and back."""

import math
from typing import Any

from keras import ops

from keras_seqlayers.packing import merge_leading
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.alignment import packed
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step, rule, unchanged
from keras_seqlayers.padding.plan.timelines import Grid, Layout, StepRows, Timeline
from keras_seqlayers.padding.rules.stepwise import sees_zeros
from keras_seqlayers.padding.rules.windows import repeated
from keras_seqlayers.types import Shape, Tensor


class Merged(StepRows):
    """The rows that a reshape has made of the steps of a sequence of fixed length."""

    def __init__(self, source: Layout, length: int | None) -> None:
        self.source, self.length = source, length


@rule(layers="Reshape Flatten", ops="Reshape")
def reshape(site: Site) -> Step:
    """Time survives on the axis before which the same sizes lie, and may be split or merged."""
    layout, old, new = site.x.layout, site.x.shape, tuple(site.outputs[0].shape)
    target = getattr(site.op, "newshape", None)
    if layout.batch_axis != 0:
        return site.planner.by_trial(site)
    if target is not None and not _keeps_rows(old, tuple(target)):
        return _merge_or_part(site, new)
    if not layout.timelines:
        return unchanged(site, layout.rows_only(len(new)))
    if target is None:
        target = (None, *getattr(site.op, "target_shape", (-1,)))
    axis, *others = layout.timelines
    if others:
        return site.planner.by_trial(site)
    is_turned = getattr(site.op, "data_format", None) == "channels_first" and len(old) > 2
    place = None if is_turned else _place_of_time(old, new, axis, tuple(target))
    if place is not None:
        return _regroup(site, axis, place)
    is_flatten = not hasattr(site.op, "target_shape") and len(new) == 2
    if -1 not in target[1:] or (is_flatten and None not in old[1:]):
        return sees_zeros(site, layout.rows_only(len(new)))
    raise site.refusal(
        "it interleaves steps with another axis",
        "Move the time axis to axis 1 first, as with `keras.layers.Permute`.",
    )


def _regroup(site: Site, axis: int, place: int) -> Step:
    """Time goes from `axis` to `place`, and a step from `had` entries to `has`."""
    layout, old, new = site.x.layout, site.x.shape, tuple(site.outputs[0].shape)
    had, has = _size(old[axis + 1 :]), _size(new[place + 1 :])
    sources = [0, *(axis if index == place else None for index in range(1, len(new)))]
    if had == has:
        return unchanged(site, layout.select(sources))
    if had % has == 0:
        return Step([repeated(layout, axis, had // has).select(sources)])
    layout, merged = packed(site, layout, [axis]), Timeline(grid=Grid()).packed

    def run(call: Call) -> Tensor:
        timeline = layout.timelines[axis]
        outputs = call(_padded_to_multiple(call.x, axis, has // math.gcd(had, has)))
        lengths = (call.run.lengths(timeline) * had + has - 1) // has
        call.run.resize(merged, timeline, lengths, ops.shape(outputs)[place], (had, has))
        return outputs

    return Step([layout.at({axis: merged}).select(sources)], run, {site.x: layout}, Fill.ZEROS)


def _padded_to_multiple(x: Tensor, axis: int, multiple: int) -> Tensor:
    """The length of a batch need not divide as those of its rows do."""
    size = ops.shape(x)[axis]
    if type(size) is int and size % multiple == 0:
        return x
    steps = ops.arange((size + multiple - 1) // multiple * multiple, dtype="int32")
    exists = steps < size
    longer = ops.take(x, ops.where(exists, steps, 0), axis)
    return masks.fill(longer, masks.place(exists, [axis], len(x.shape)))


def _size(sizes: Shape) -> int:
    """Zero if any is unknown."""
    return math.prod(size or 0 for size in sizes)


def _keeps_rows(old: Shape, target: tuple[int, ...]) -> bool:
    return target[0] == old[0] or (target[0] == -1 and _size(old[1:]) == _size(target[1:]))


def _place_of_time(old: Shape, new: Shape, axis: int, target: tuple[Any, ...]) -> int | None:
    before = _size(old[1:axis])
    if not (before and _size(old[axis + 1 :])):
        return None
    places = [i for i in range(1, len(new)) if _size(new[1:i]) == before and _size(new[i + 1 :])]
    if -1 in target[1:]:
        places = [place for place in places if target[place] == -1]
    likeliest = sorted(places, key=lambda place: (new[place] != old[axis], new[place] == 1))
    return likeliest[0] if likeliest else None


def _merge_or_part(site: Site, new: Shape) -> Step:
    layout, old, batch = site.x.layout, site.x.shape, site.x.layout.batch
    if list(layout.timelines) == [1] and _size(old[2:]) == _size(new[1:]) > 0:
        rows = Merged(layout, old[1])

        def merge(call: Call) -> Tensor:
            real = masks.any_except(call.run.real(layout, rows=True), [0, 1])
            call.run.masks[rows] = merge_leading(real)
            return call()

        return Step([Layout((rows, *[None] * (len(new) - 1)))], merge, needs=Needs.NOTHING)
    had = 0 if layout.timelines else _size(old[1:])
    if had and isinstance(batch, Merged) and new[1:2] == (batch.length,) and had == _size(new[2:]):
        return unchanged(site, batch.source.select([0, 1, *[None] * (len(new) - 2)]))
    if had and _size(new[1:]) and had % _size(new[1:]) == 0:
        return _split_rows(site, had // _size(new[1:]))
    raise site.refusal("it moves entries between the rows of a padded batch")


def _split_rows(site: Site, count: int) -> Step:
    old: Any = site.x.layout.batch
    rows = Merged(site.x.layout.rows_only(2), count)

    def run(call: Call) -> Tensor:
        call.run.masks[rows] = ops.repeat(call.run.mask(old), count)
        return call()

    return Step([Layout((rows, *[None] * (site.ranks[0] - 1)))], run, needs=Needs.NOTHING)
