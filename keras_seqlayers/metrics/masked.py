"""Any Keras metric, over real steps."""

from typing import Any

import keras
from keras import ops

from keras_seqlayers import internals
from keras_seqlayers.metrics.sequence_metric import SequenceMetric
from keras_seqlayers.padding import masks
from keras_seqlayers.padding.masks import real_steps
from keras_seqlayers.padding.masks.formats import check_data_format, mask_axes, mask_format
from keras_seqlayers.padding.masks.real_steps import RealSteps
from keras_seqlayers.saved_format import register
from keras_seqlayers.scoring.batch import BY_STEP, Batch
from keras_seqlayers.scoring.figures import update_metric
from keras_seqlayers.types import Tensor, as_tensor


@register
class Masked(SequenceMetric):
    """A Keras metric over the steps that the mask on `y_pred` calls real.

    `metric` gets the steps as its rows, (steps, features), and a weight of zero for padding. So
    one that refuses sequences, as `F1Score` does, works too. Targets may hold anything at padding.
    `sample_weight` has a number for each row, each step or each entry.

    Args:
        metric: A metric that takes `y_true`, `y_pred` and `sample_weight`, or its name.
        data_format: That of `y_pred`: `"channels_last"`, `"channels_first"` or `"time_major"`.
        name: By default that of `metric`.

    Returns:
        The result of `metric`.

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
        internals.set_direction(self, internals.direction_of(metric))

    @internals.keeping_weights
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        y_pred = as_tensor(y_pred)
        real = self._real_steps(y_pred, self.mask_on(y_pred))
        batch = Batch(as_tensor(y_true), y_pred, as_tensor(sample_weight), real)
        update_metric(self.metric, BY_STEP, batch)

    def _real_steps(self, y_pred: Tensor, mask: Tensor | None) -> RealSteps:
        shape, rank = tuple(y_pred.shape), len(y_pred.shape)
        if mask is None and rank < 3:  # no sequence
            return real_steps.noted(y_pred) or RealSteps()
        data_format = self.data_format if rank > 2 else mask_format(self.data_format)
        axes = mask_axes(data_format, rank)
        if mask is None:
            mask = ops.ones([ops.shape(y_pred)[axis] for axis in axes[: rank - 1]], "bool")
        if not masks.sizes_agree(
            tuple(mask.shape), tuple(shape[a] for a in axes[: len(mask.shape)])
        ):
            raise ValueError(
                f"`mask` must line up with the steps of `y_pred`, whose shape is {shape}, for "
                f"data_format={self.data_format!r}. Received: mask.shape={tuple(mask.shape)}"
            )
        if data_format == "time_major":
            mask, axes = ops.swapaxes(mask, 0, 1), [1, 0, *axes[2:]]
        leading = real_steps.from_keras_mask(mask) or RealSteps()
        by_axis = {axes[axis]: each for axis, each in leading.masks.items()}
        return RealSteps(by_axis, leading.rows, axes[0])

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
