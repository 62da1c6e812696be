"""Keeps any model from cutting the batch of a layer that needs it whole.

Keras tells a layer neither which model it is in nor that `predict` has cut the arrays, so both are
read off the stack. Only the one model that is predicting is changed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from keras import ops

from keras_seqlayers.internals import Prediction, prepare_to_raise, running_prediction
from keras_seqlayers.types import Tensor


@dataclass(frozen=True)
class CutGuard:
    """What a layer asks each time that it runs."""

    layer_name: str
    batch_size: int | None  # if the graph takes only this many rows, each such batch is whole

    def watch_predict(self) -> None:
        """Guards the model that is predicting. Training, exports and direct calls pass."""
        if not (prediction := running_prediction(in_step=True)):
            return
        model = prediction.model
        if not isinstance(model.predict_function, _GuardedFunction):
            model.predict_function = _GuardedFunction(model.predict_function)
        if self not in model.predict_function.guards:
            model.predict_function.guards.append(self)
            self.stop_if_cut(prediction)

    def stop_if_cut(self, prediction: Prediction) -> None:
        size, rows = prediction.batch_size, prediction.rows
        if size >= rows:
            return
        if not self.batch_size:
            _stop(
                f"`predict` would cut the arrays into batches of {size} along axis 0, which "
                f"may change the result: at the imported layer {self.layer_name!r}, rows affect "
                f"each other or axis 0 is not the batch. Pass `batch_size={rows}`, call "
                "`predict_on_batch`, or pass a dataset of whole batches."
            )
        if size != self.batch_size or rows % size:
            refuse_rows(self.batch_size, f"{rows} rows in batches of {size}")

    def with_shape(self, x: Tensor, shape: Sequence[int | None]) -> Tensor:
        """`x`, which must have these sizes. Keras holds a model to every axis but the first."""
        fixed = [(size, own) for size, own in zip(shape, x.shape, strict=True) if size is not None]
        if any(isinstance(own, int) and own != size for size, own in fixed):
            found = f"a tensor of shape {tuple(x.shape)} for {tuple(shape)} in {self.layer_name!r}"
            refuse_rows(self.batch_size, found)
        if all(isinstance(own, int) for _, own in fixed):
            return x
        # A TensorFlow graph learns its sizes only as it runs, and then this reshape fails.
        return ops.reshape(x, [size or own for size, own in zip(shape, ops.shape(x), strict=True)])


def refuse_rows(batch_size: int | None, received: str) -> NoReturn:
    _stop(
        f"The graph was written for batches of {batch_size}, and other numbers of rows may change "
        f"its result. Pass that many, or `batch_size={batch_size}` and a multiple of it. "
        f"Received: {received}"
    )


def _stop(message: str) -> NoReturn:
    prepare_to_raise()
    raise ValueError(message)


class _GuardedFunction:
    """A model's `predict_function`. Once that is compiled, the layers' `call` no longer runs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.guards: list[CutGuard] = []

    def __call__(self, *args: Any) -> Any:
        if (prediction := running_prediction()) and prediction.model.predict_function is self:
            for guard in self.guards:
                guard.stop_if_cut(prediction)
        return self.function(*args)
