"""Leaves out of each batch of a padded array the steps that none of its rows reaches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_seqlayers import internals
from keras_seqlayers.layers.mask_zero import MaskZero
from keras_seqlayers.models import traits
from keras_seqlayers.models.columns import Column
from keras_seqlayers.models.data import Data
from keras_seqlayers.models.lists import DEFAULT_BATCH_SIZE, Job
from keras_seqlayers.models.step import map_padded, padded_in
from keras_seqlayers.padding.boundary import blank_value
from keras_seqlayers.padding.plan.graphs import nodes_before
from keras_seqlayers.padding.plan.stock import padding_value, stock_class
from keras_seqlayers.padding.plan.timelines import GIVEN, Layout


@dataclass(frozen=True, eq=False)
class _Trimmed(Column):
    """A padded array, of which a batch takes only the steps that its rows reach.

    The model still finds the padding itself, so it may lie anywhere within those.
    """

    reach: Any = None  # of each row, counted from the end if `is_at_end`
    is_at_end: bool = False

    def __getitem__(self, rows: slice) -> Column:
        return replace(self, rows=self.rows[rows], reach=self.reach[rows])

    @cached_property
    def shapes(self) -> np.ndarray:
        shapes = np.tile((1, *self.rows.shape[1:]), (len(self), 1))
        shapes[:, 1] = self.reach
        return shapes

    def window(self, size: int) -> slice:
        return slice(max(self.rows.shape[1] - size, 0), None) if self.is_at_end else slice(size)

    def padded(self, indices: np.ndarray, sizes: Sequence[int]) -> Any:
        return self.rows[indices, self.window(sizes[0])], {}


class _ArrayJob(Job):
    def _may_sort(self, training: bool) -> bool:
        """On an array, `fit` draws its batches as Keras does."""
        return not training and super()._may_sort(training)

    def joined(self, outputs: list[Any], order: list[np.ndarray]) -> Any:
        """Arrays of the full length, which hold at padding what the model would give there."""
        column: Any = self.data.inputs[0]
        results = []
        for layout, *batches in zip(
            self.model.output_layouts(), *map(padded_in, outputs), strict=True
        ):
            first = batches[0].values
            sizes = (
                [column.rows.shape[1], *first.shape[2:]] if layout.timelines else first.shape[1:]
            )
            result = np.full((len(column), *sizes), blank_value(layout, first.dtype), first.dtype)
            for rows, (values, *_) in zip(order, batches, strict=True):
                result[(rows, column.window(values.shape[1])) if layout.timelines else rows] = (
                    values
                )
            results.append(result)
        remaining = iter(results)
        return map_padded(lambda _: next(remaining), outputs[0])


def trimming_job(model: Any, batch_size: int | None, x: Any, *targets: Any) -> Job | None:
    """The job for a padded array, if the model's graph shows that trimming it changes nothing."""
    given = [x, *(part for part in targets if part is not None)]
    if not all(type(part) is np.ndarray and part.ndim and len(part) == len(x) for part in given):
        return None
    if len(x) <= (batch_size or DEFAULT_BATCH_SIZE) or (value := _padding_value(model, x)) is None:
        return None
    layouts = model.output_layouts()
    if targets and (targets[0] is None or len(layouts) > 1 or model.names_rows):
        return None
    differs = ~np.isnan(x) if np.isnan(value) else x != value
    real = differs.reshape(*x.shape[:2], -1).any(axis=2)
    # A row of nothing but padding keeps one step.
    reaches = [
        np.where(real.any(1), x.shape[1] - each.argmax(1), 1) for each in (real[:, ::-1], real)
    ]
    is_at_end = bool(reaches[1].sum() < reaches[0].sum())
    if (reach := reaches[is_at_end]).min() >= x.shape[1]:
        return None
    inputs = _Trimmed("x", x, (1,), reach=reach, is_at_end=is_at_end)
    has_steps = [layouts[0].timelines and part.shape[1:2] == x.shape[1:2] for part in given[1:]]
    if targets and layouts[0].timelines and not has_steps[0]:
        return None
    others = (
        replace(inputs, name=name, rows=part) if is_trimmed else Column(name, part)
        for name, part, is_trimmed in zip(
            ("y", "sample_weight"), given[1:], has_steps, strict=False
        )
    )
    return _ArrayJob(model, Data((inputs, *others)), batch_size, scored=bool(targets))


def _padding_value(model: Any, x: np.ndarray) -> float | None:
    """What the first layer masks, if no result can depend on how much of that there is."""
    graph = internals.graph_of(model)
    if graph is None or len(graph.inputs) > 1 or model.holds_import or x.dtype.kind not in "iuf":
        return None
    (given,) = graph.inputs
    if given.ndim != x.ndim or given.shape[:2] != (None, None) or given.shape[2:] != x.shape[2:]:
        return None
    ends_mask = any(not getattr(part, "keep_mask", True) for part in internals.sublayers(model))
    if ends_mask or not traits.is_plain_function(model):
        return None
    if not all(map(_keeps_steps, graph.outputs, model.output_layouts())):
        return None
    if model.input_masking:
        return model.mask_value if model.input_masking["time_axis"] == 1 else None
    nodes = nodes_before(graph.outputs, lambda _: False)
    readers = [n for n in nodes if any(leaf is given for leaf in tree.flatten((n.args, n.kwargs)))]
    return (
        padding_value(readers[0].op)
        if len(readers) == 1 and _masks_steps(readers[0], x.ndim)
        else None
    )


def _keeps_steps(output: keras.KerasTensor, layout: Layout) -> bool:
    """Whether an output has no time, or the input's steps in their places."""
    free = [axis for axis, size in enumerate(output.shape) if size is None]
    if not layout.timelines:
        return free == [0]
    return free == [0, 1] and list(layout.timelines) == [1] and layout.timelines[1].grid is GIVEN


def _masks_steps(node: internals.KerasNode, rank: int) -> bool:
    if type(node.op) is MaskZero:
        return node.op.mask_axes(rank)[:2] == [0, 1] and node.op.data_format == "channels_last"
    return (stock_class(node.op), rank) in ((keras.layers.Masking, 3), (keras.layers.Embedding, 2))
