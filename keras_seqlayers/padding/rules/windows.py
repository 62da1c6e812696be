"""Convolution, pooling and resampling along time. With real steps first, only lengths matter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_seqlayers import internals
from keras_seqlayers.packing import take_steps
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.plan.alignment import packed, require_axes
from keras_seqlayers.padding.plan.steps import Call, Fill, Site, Step, rule, unchanged
from keras_seqlayers.padding.plan.stock import stock_class
from keras_seqlayers.padding.plan.timelines import Grid, Layout, Timeline
from keras_seqlayers.padding.rules.reductions import extreme
from keras_seqlayers.types import Tensor


class _Along(NamedTuple):
    """Where time lies in the input of a layer that has spatial axes."""

    axis: int
    spatial: int  # its place among the spatial axes

    def of(self, sizes: int | Sequence[int]) -> int:
        """The size for time, given one for each spatial axis or one for all."""
        return sizes if isinstance(sizes, int) else sizes[self.spatial]


def _along(site: Site) -> _Along | None:
    data_format = getattr(site.op, "data_format", "channels_last")  # an op's may be None
    is_first = (data_format or keras.config.image_data_format()) == "channels_first"
    spatial = list(range(1 + is_first, site.x.rank - 1 + is_first))
    if any(spec.layout.is_padded for spec in site.specs[1:]):
        raise site.refusal("its kernel is itself a padded sequence")
    require_axes(site, site.x, 0, spatial)
    found = [axis for axis in spatial if axis in site.x.layout.timelines]
    if len(found) > 1:
        raise site.refusal(
            "it slides along two axes that have padding",
            "Use a layer that slides along the inner axis only, and wrap it in "
            "`TimeDistributedFF`.",
        )
    return _Along(found[0], spatial.index(found[0])) if found else None


def _strides(op: Any) -> Any:
    return op.pool_size if op.strides is None else op.strides


def _kernel_size(site: Site, along: _Along) -> int:
    if isinstance(site.op, keras.Layer):
        return along.of(site.op.kernel_size)
    kernel = site.specs[1]
    if (size := kernel.shape[along.spatial]) is None:
        raise site.refusal("its kernel has no fixed size")
    return size


def resizing(
    site: Site,
    axis: int,
    run: Callable[[Call, Layout], Tensor] = lambda call, _: call(),
    *,
    lengths: Callable[[Tensor], Tensor] | None = None,
    scale: tuple[int, int] = (1, 1),
    fill: Fill = Fill.ZEROS,
) -> Step:
    """The step of a call that takes real steps first and gives them first, but another number.

    Args:
        lengths: The new number from the old. By default each step of padding becomes `scale[0]`.
    """
    layout = packed(site, site.x.layout, [axis])
    old, new = layout.timelines[axis], Timeline(grid=Grid()).packed

    def resized(call: Call) -> Tensor:
        outputs, had = run(call, layout), call.run.lengths(old)
        before, after = (ops.shape(tensor)[axis] for tensor in (call.x, outputs))
        if lengths is None:
            added = ops.convert_to_tensor(after - before * scale[0], "int32")
            call.run.resize(new, old, had * scale[0] + added, after, scale)
        else:
            call.run.resize(new, old, lengths(had), after, scale)
        return outputs

    return Step([Layout(layout.at({axis: new}).axes)], resized, {site.x: layout}, fill)


def _sliding(
    site: Site, along: _Along, width: int, run: Callable[[Call, Tensor, Tensor], Tensor]
) -> Step:
    """`run(call, x, real)` makes the call so that entries which are not real play no part."""
    axis, stride, padding = along.axis, along.of(_strides(site.op)), site.op.padding
    if width == stride == 1:
        return unchanged(site)
    if padding != "same":  # no real output looks past its row's end
        if padding == "causal" and stride == 1:
            layout = Layout(packed(site, site.x.layout, [axis]).axes)
            return Step([layout], takes={site.x: layout})
        reach = 1 if padding == "causal" else width
        return resizing(
            site,
            axis,
            lengths=lambda n: (n - reach) // stride + 1,
            scale=(1, stride),
            fill=Fill.FINITE,
        )
    if stride == 1:
        layout = Layout(packed(site, site.x.layout, [axis]).axes)
        return Step(
            [layout],
            lambda call: run(call, call.x, call.run.real(layout)),
            {site.x: layout},
            Fill.ANYTHING,
        )

    def shifted(call: Call, layout: Layout) -> Tensor:
        # The left margin comes from the length. It is least for a multiple of the stride, so the
        # layer gets such a length, and each row is shifted by the rest of its own margin.
        lengths, size = call.run.lengths(layout.timelines[axis]), ops.shape(call.x)[axis]
        margin = ops.maximum(width - 1 - (lengths - 1) % stride, 0) // 2
        steps = ops.arange((size + stride - 1) // stride * stride, dtype="int32")
        sources = steps - (margin - max(width - stride, 0) // 2)
        real = ops.logical_and(sources >= 0, sources < lengths)
        x = take_steps(call.x, ops.where(real, sources, 0), 0, axis)
        return run(call, x, masks.place(real, [0, axis], layout.rank))

    return resizing(
        site,
        axis,
        shifted,
        lengths=lambda n: (n + stride - 1) // stride,
        scale=(1, stride),
        fill=Fill.ANYTHING,
    )


@rule(
    layers="Conv1D Conv2D Conv3D DepthwiseConv1D DepthwiseConv2D SeparableConv1D SeparableConv2D",
    ops="Conv DepthwiseConv SeparableConv",
)
def convolution(site: Site) -> Step:
    if (along := _along(site)) is None:
        return unchanged(site)
    width = (_kernel_size(site, along) - 1) * along.of(site.op.dilation_rate) + 1
    return _sliding(site, along, width, lambda call, x, real: call(masks.fill(x, real)))


@rule(
    layers="""MaxPooling1D MaxPooling2D MaxPooling3D
    AveragePooling1D AveragePooling2D AveragePooling3D""",
    ops="MaxPool AveragePool",
)
def pooling(site: Site) -> Step:
    if (along := _along(site)) is None:
        return unchanged(site)

    is_max = stock_class(site.op).__name__.startswith("Max")
    if internals.REPEATS_EDGES and not is_max and site.op.padding == "same":
        return _average_with_edges(site, along)

    def pool_real(call: Call, x: Tensor, real: Tensor) -> Tensor:
        x = ops.cast(x, getattr(site.op, "compute_dtype", x.dtype))
        if is_max:
            lowest = extreme(x.dtype, is_lowest=True)
            pooled = call(masks.fill(x, real, lowest))
            return masks.fill(pooled, pooled > lowest)
        share = call(masks.fill(ops.ones_like(x), real))
        return call(masks.fill(x, real)) / masks.fill(share, share > 0, 1)

    return _sliding(site, along, along.of(site.op.pool_size), pool_real)


def _average_with_edges(site: Site, along: _Along) -> Step:
    """A row's margins count only if those of some axis are uneven, which its length decides."""
    layer, stride = site.op, along.of(_strides(site.op))

    def pool(call: Call, layout: Layout) -> Tensor:
        x, lengths = call.x, call.run.lengths(layout.timelines[along.axis])
        inside, is_uneven = True, False
        for spatial in range(layout.rank - 2):
            each = _Along(along.axis - along.spatial + spatial, spatial)
            axis, width, step = each.axis, each.of(layer.pool_size), each.of(_strides(layer))
            size = ops.shape(x)[axis]
            length = lengths if axis == along.axis else ops.full_like(lengths, size)
            margins = ops.maximum(width - 1 - (length - 1) % step, 0)
            sources = ops.arange((size - 1) // step * step + width, dtype="int32") - margins // 2
            nearest = ops.maximum(ops.minimum(sources, length - 1), 0)
            x = take_steps(x, nearest, 0, axis)
            inside = inside & masks.place(sources == nearest, [0, axis], layout.rank)
            is_uneven = is_uneven | masks.place(margins % 2 == 1, [0, axis], layout.rank)
        counted, valid = inside | is_uneven, internals.variant(layer, padding="valid")
        share = call(masks.fill(ops.ones_like(x), counted), op=valid)
        return call(masks.fill(x, counted), op=valid) / masks.fill(share, share > 0, 1)

    if stride == 1:
        layout = Layout(packed(site, site.x.layout, [along.axis]).axes)
        return Step([layout], lambda call: pool(call, layout), {site.x: layout})
    return resizing(
        site, along.axis, pool, lengths=lambda n: (n + stride - 1) // stride, scale=(1, stride)
    )


@rule(layers="Conv1DTranspose Conv2DTranspose Conv3DTranspose", ops="ConvTranspose")
def transposed_convolution(site: Site) -> Step:
    if (along := _along(site)) is None:
        return unchanged(site)
    layer, stride = site.op, along.of(site.op.strides)
    width = _kernel_size(site, along)
    keeps_length = layer.padding == "same" and layer.output_padding is None
    if stride == 1 and (keeps_length or width == 1):
        layout = Layout(packed(site, site.x.layout, [along.axis]).axes)
        return Step([layout], takes={site.x: layout}, fill=Fill.ZEROS)
    return resizing(site, along.axis, scale=(stride, 1))


@rule(layers="ZeroPadding1D ZeroPadding2D ZeroPadding3D Cropping1D Cropping2D Cropping3D")
def margins(site: Site) -> Step:
    """These act at each row's own ends."""
    widths: Any = getattr(site.op, "cropping", None) or site.op.padding
    along = _along(site)
    if along is None or not any(widths if site.x.rank == 3 else widths[along.spatial]):
        return unchanged(site)
    return resizing(site, along.axis)


@rule(layers="UpSampling1D UpSampling2D UpSampling3D")
def upsampling(site: Site) -> Step:
    along, size = _along(site), site.op.size
    factor = 1 if along is None else along.of(size)
    interpolation = getattr(site.op, "interpolation", "nearest")
    if along is None or factor == 1:
        return unchanged(site)
    if interpolation == "nearest":
        return Step([repeated(site.x.layout, along.axis, factor)])
    if interpolation != "bilinear":
        raise site.refusal(
            f"its {interpolation} interpolation reads past a row's end", "Use bilinear."
        )

    def from_edges(call: Call, layout: Layout) -> Tensor:
        last = ops.maximum(call.run.lengths(layout.timelines[along.axis]) - 1, 0)
        steps = ops.arange(ops.shape(call.x)[along.axis], dtype="int32")
        return call(take_steps(call.x, ops.minimum(steps, last), 0, along.axis))

    return resizing(site, along.axis, from_edges, scale=(factor, 1), fill=Fill.FINITE)


def repeated(layout: Layout, axis: int, factor: int) -> Layout:
    """The layout in which each step has become several."""
    old = layout.timelines[axis]

    def repeat(mask: Tensor) -> Tensor:
        steps = ops.arange(ops.shape(mask)[-1] * factor, dtype="int32")
        return ops.take(mask, steps // factor, axis=-1)

    new = Timeline(old.depth, Grid(), (old.home,), repeat)
    return Layout(layout.at({axis: new.packed if old.is_packed else new}).axes)
