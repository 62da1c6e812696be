"""Metrics that count real steps only."""

import weakref
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.formats import check_data_format, mask_format, reformat
from keras_seqlayers.padding.model_outputs import refuse_padding
from keras_seqlayers.saved_format import register
from keras_seqlayers.types import Tensor

__all__ = ["Masked"]


@register
class Masked(keras.Metric):
    """A Keras metric over the steps that the mask on `y_pred` calls real.

    `metric` gets the steps as its rows, (steps, features), and a weight of zero for padding. So
    one that refuses sequences, as `F1Score` does, works too. Targets may hold anything at padding.
    `sample_weight` has a number for each row, each step or each entry.

    Args:
        metric: A metric that takes `y_true`, `y_pred` and `sample_weight`, or its name.
        data_format: That of `y_pred`: `"channels_last"`, `"channels_first"` or `"time_major"`.
        name: By default that of `metric`.

    Example:
        >>> y_pred = MaskZero()(np.array([[[0.9], [0.2], [0.0]]]))
        >>> float(metrics.Masked(keras.metrics.Recall())(np.ones((1, 3, 1)), y_pred))
        0.5
    """

    def __init__(
        self, metric: Any, *, data_format: str = "channels_last", name: str | None = None
    ) -> None:
        metric = _as_metric(metric)
        super().__init__(name=name or metric.name)
        self.metric = metric
        self.data_format = check_data_format(data_format)
        internals.copy_direction(metric, self)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        y_pred = y_pred if ops.is_tensor(y_pred) else ops.convert_to_tensor(y_pred)
        mask = _mask_on(y_pred)
        refuse_padding(self.name, y_pred, mask)
        if mask is None and len(y_pred.shape) < 3:  # no sequence
            self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)
            return
        y_true, y_pred, real, weights = self._lined_up(y_true, y_pred, mask, sample_weight)
        steps = ops.shape(y_pred)[:-1]

        def as_rows(values: Tensor) -> Tensor:
            if len(values.shape) > len(steps):
                values = ops.broadcast_to(values, (*steps, ops.shape(values)[-1]))
                return ops.reshape(values, (-1, ops.shape(values)[-1]))
            values = masks.place(values, range(len(values.shape)), len(steps))
            return ops.reshape(ops.broadcast_to(values, steps), (-1,))

        y_true, y_pred, real, weights = map(as_rows, (y_true, y_pred, real, weights))
        weights = masks.fill(weights, masks.place(real, [0], len(weights.shape)))
        if len(y_true.shape) == 1 and y_pred.shape[1] == 1:
            y_true = y_true[:, None]
        if len(weights.shape) == 1 and getattr(self.metric, "sparse_y_pred", False):
            weights = ops.broadcast_to(weights[:, None], ops.shape(y_pred))  # as IoU demands
        self.metric.update_state(
            _with_stand_ins(y_true, real), _with_stand_ins(y_pred, real), sample_weight=weights
        )

    def _lined_up(self, y_true: Any, y_pred: Tensor, mask: Any, weights: Any) -> list[Tensor]:
        """The four, with the batch first and any features last. `y_pred` gets an axis of those."""
        rank = len(y_pred.shape)

        def channels_last(values: Any) -> Tensor:
            values = ops.convert_to_tensor(values)
            has_features = len(values.shape) == rank > 2
            source = self.data_format if has_features else mask_format(self.data_format)
            return reformat(values, source, "channels_last") if len(values.shape) > 1 else values

        real = ops.ones((), "bool") if mask is None else ops.cast(mask, "bool")
        weights = ops.ones((), self.metric.dtype) if weights is None else weights
        y_true, y_pred, real, weights = map(channels_last, (y_true, y_pred, real, weights))
        y_pred = y_pred[..., None] if len(real.shape) == rank else y_pred
        if len(weights.shape) > 1 and weights.shape[-1] == 1:
            weights = weights[..., 0]
        shape = tuple(y_pred.shape)
        fitting = {
            "y_true": (y_true, [shape[:-1], (*shape[:-1], None)]),
            "mask": (real, [shape[:end] for end in range(len(shape))]),
            "sample_weight": (weights, [shape[:end] for end in range(len(shape) + 1)]),
        }
        for name, (values, shapes) in fitting.items():
            if not any(masks.sizes_agree(tuple(values.shape), each) for each in shapes):
                raise ValueError(
                    f"`{name}` must line up with the steps of `y_pred`, {shape[:-1]} for "
                    f"data_format={self.data_format!r}. "
                    f"Received: {name}.shape={tuple(values.shape)}"
                )
        return [y_true, y_pred, real, weights]

    def result(self) -> Any:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        metric = keras.saving.serialize_keras_object(self.metric)
        return {"metric": metric, "data_format": self.data_format, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Masked":
        return cls(**config | {"metric": keras.saving.deserialize_keras_object(config["metric"])})


def _as_metric(given: Any) -> keras.Metric:
    if isinstance(given, str) and given.lower() in ("accuracy", "acc"):
        raise ValueError(
            f"Only `compile` can tell which metric {given!r} stands for. Name the one that you "
            "mean, such as `keras.metrics.SparseCategoricalAccuracy()`."
        )
    metric = keras.metrics.get(given)
    if isinstance(metric, keras.Metric):
        return metric
    if not callable(metric):
        raise ValueError(f"`metric` must be a Keras metric. Received: metric={given!r}")
    return keras.metrics.MeanMetricWrapper(metric, name=getattr(metric, "__name__", None))


def _with_stand_ins(rows: Tensor, real: Tensor) -> Tensor:
    """A real row in place of each masked one, since a weight of zero does not cancel NaN."""
    first = ops.take(rows, ops.argmax(ops.cast(real, "int32"))[None], axis=0)
    stand_in = ops.where(ops.any(real), first, ops.ones_like(first))
    return ops.where(masks.place(real, [0], len(rows.shape)), rows, stand_in)


_recomputed: dict[int, Tensor | None] = {}


def _mask_on(y_pred: Tensor) -> Tensor | None:
    """On JAX, outputs lose their masks as they leave the gradient, so the model is called again.

    The compiler keeps no more of that call than the masks need.
    """
    if (mask := masks.any_mask_of(y_pred)) is not None:
        return mask
    if id(y_pred) not in _recomputed and (step := internals.jax_training_step()):
        again, _ = step.call_again()
        for output, masked in zip(tree.flatten(step.outputs), tree.flatten(again), strict=True):
            if output is not None:
                _recomputed[id(output)] = masks.any_mask_of(masked)
                weakref.finalize(output, _recomputed.pop, id(output), None)
    return _recomputed.get(id(y_pred))
