"""Keeps the `predict` of any model from cutting the batch of a layer that needs it whole.

Keras tells a layer neither which model it is in nor that `predict` has cut the arrays, so this
module reads both off the stack, from the local variables of Keras's `predict`. Those are no public
API, and the tests hold each backend to them. Only the one model that is predicting is changed.
"""

import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import keras

_PREDICT = inspect.unwrap(keras.Model.predict).__code__
_PREDICT_ON_BATCH = inspect.unwrap(keras.Model.predict_on_batch).__code__


@dataclass(frozen=True)
class CutGuard:
    """What a layer calls each time that it runs. Training, exports and direct calls pass."""

    layer_name: str
    batch_size: int | None  # if the graph takes only this many rows, each such batch is whole

    def __call__(self) -> None:
        in_step = False  # as opposed to a callback or a generator, which may call another model
        for frame, _ in traceback.walk_stack(sys._getframe()):
            in_step = in_step or "predict_step" in frame.f_code.co_name
            if in_step and frame.f_code in (_PREDICT, _PREDICT_ON_BATCH):
                model = frame.f_locals["self"]
                if not isinstance(model.predict_function, _GuardedFunction):
                    model.predict_function = _GuardedFunction(model.predict_function)
                if self not in model.predict_function.guards:
                    model.predict_function.guards.append(self)
                    self.stop_if_cut(frame)
                return

    def stop_if_cut(self, caller: FrameType) -> None:
        if caller.f_code is not _PREDICT:
            return
        model, callbacks = caller.f_locals["self"], caller.f_locals["callbacks"]
        data = caller.f_locals["epoch_iterator"].data_adapter
        # `x` cannot tell arrays from a dataset: on JAX, `predict` may rebind it to the first batch.
        is_cut = type(data).__name__ == "ArrayDataAdapter" and data.num_batches > 1
        if not is_cut or data.batch_size == self.batch_size:
            return
        last = data.partial_batch_size or data.batch_size
        whole = self.batch_size or (data.num_batches - 1) * data.batch_size + last
        error = ValueError(
            f"`predict` would cut the arrays into batches of {data.batch_size} along axis 0, which "
            f"may change the result: at the imported layer {self.layer_name!r}, rows affect each "
            f"other or axis 0 is not the batch. Pass `batch_size={whole}`, call "
            "`predict_on_batch`, or pass a dataset of whole batches."
        )
        model.stop_predicting = True
        callbacks.callbacks.append(_RaiseAtEnd(error, callbacks))


class _GuardedFunction:
    """A model's `predict_function`. Once that is compiled, the layers' `call` no longer runs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.guards: list[CutGuard] = []

    def __call__(self, *args: Any) -> Any:
        for guard in self.guards:
            guard.stop_if_cut(sys._getframe(1))
        return self.function(*args)


class _RaiseAtEnd(keras.callbacks.Callback):
    """On JAX, `predict` takes the weights out of the model, and raising sooner would lose them."""

    def __init__(self, error: Exception, owner: keras.callbacks.CallbackList) -> None:
        super().__init__()
        self.error, self.owner = error, owner

    def on_predict_end(self, logs: Any = None) -> None:
        # The list may be the caller's own, and be used again.
        self.owner.callbacks = [c for c in self.owner.callbacks if not isinstance(c, _RaiseAtEnd)]
        raise self.error
