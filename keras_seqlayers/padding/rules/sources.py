"""Layers that find padding by its value. They add to the mask that they get."""

from keras import ops

from keras_seqlayers import internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.given_masks import narrowing
from keras_seqlayers.padding.plan.steps import Call, Fill, Needs, Site, Step, rule
from keras_seqlayers.padding.plan.timelines import Layout
from keras_seqlayers.padding.rules.stepwise import over_the_last_axis
from keras_seqlayers.types import Tensor


@rule(layers="Embedding ReversibleEmbedding")
def embedding(site: Site) -> Step:
    if site.kwargs.get("reverse"):
        return over_the_last_axis(site)
    if not site.op.mask_zero:
        # Any id may lie under the mask, and zero is in every table.
        return Step([Layout((*site.x.layout.axes, None))], fill=Fill.ZEROS, needs=Needs.NOTHING)
    narrowed = narrowing(site, site.x, _own_axes(site, site.x.rank))

    def run(call: Call) -> Tensor:
        narrowed.apply(call.run, masks.any_except(ops.not_equal(call.x, 0), narrowed.axes))
        return call(op=internals.variant(call.site.op, mask_zero=False))

    gives = Layout((*narrowed.after.axes, None))
    return Step([gives], run, {site.x: narrowed.before}, Fill.ZEROS, Needs.NOTHING)


@rule(layers="Masking")
def masking(site: Site) -> Step:
    narrowed = narrowing(site, site.x, _own_axes(site, site.x.rank - 1))

    def run(call: Call) -> Tensor:
        x = site.op.dtype_policy.convert_input(call.x, site.op.autocast, site.op.input_dtype)
        found = masks.steps_other_than(site.op.mask_value, x, narrowed.axes)
        narrowed.apply(call.run, found)
        return masks.fill(x, call.run.real(narrowed.after, rows=len(narrowed.axes) == 1))

    return Step([narrowed.after], run, {site.x: narrowed.before}, Fill.ANYTHING, Needs.NOTHING)


def _own_axes(site: Site, count: int) -> list[int]:
    """The first axes, with the batch first if it is known to be another."""
    batch_axis = site.x.layout.batch_axis or 0
    return [batch_axis, *(axis for axis in range(count) if axis != batch_axis)]
