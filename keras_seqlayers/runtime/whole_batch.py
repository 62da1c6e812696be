"""A model for graphs whose data must not be cut into batches along axis 0."""

from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlayers.runtime.cut_guard import refuse_rows
from keras_seqlayers.runtime.graph_ops import GraphOps
from keras_seqlayers.runtime.imported_model import ImportedModel
from keras_seqlayers.saved_format import register

_DEFAULT_BATCH_SIZE = 32  # Keras's
_ON_BATCH = {"fit": "train_on_batch", "evaluate": "test_on_batch", "predict": "predict_on_batch"}


@register
class WholeBatchModel(ImportedModel):
    """A functional model whose `predict` runs all the arrays that it is given at once.

    `predict`, `evaluate` and `fit` cut arrays along axis 0. That silently changes the result if
    rows affect each other, or if axis 0 is not the batch. `import_tf_graph` returns this class for
    such graphs. A dataset or generator is taken as it comes: its batches are the caller's choice.
    Other models that hold its layers are kept from cutting by `runtime.cut_guard`.

    If the graph has a fixed number of rows, `predict` runs no other. It cuts the arrays into
    such batches if `batch_size` is that number, or if the number is 1.

    Args:
        rows_first: Whether axis 0 of every input and output is the batch. Only then can `fit` and
            `evaluate` take more than one batch of arrays.
    """

    def __init__(self, *args: Any, rows_first: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rows_first = rows_first

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        if not _are_arrays(x):
            return super().predict(x, batch_size, verbose, steps, callbacks)
        # `predict_on_batch` takes fewer kinds of array than `predict`: no pandas on JAX.
        x = tree.map_structure(
            lambda array: array if ops.is_tensor(array) else np.asarray(array), x
        )
        if steps and batch_size:  # Keras then stops after this many rows
            if not self.rows_first:
                _refuse_cutting("predict", x, steps * batch_size)
            x = tree.map_structure(lambda array: array[: steps * batch_size], x)
        size = self.inputs[0].shape[0] if self.rows_first else None
        if size and size in (1, batch_size) and _are_batches_of(size, x):
            return super().predict(x, size, verbose, callbacks=callbacks)
        # Keras's own loop cannot take arrays of unlike lengths, or give a scalar.
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = keras.callbacks.CallbackList(
                callbacks, add_progbar=verbose != 0, model=self, verbose=verbose, epochs=1, steps=1
            )
        self.stop_predicting = False
        callbacks.on_predict_begin()
        callbacks.on_predict_batch_begin(0)
        outputs = self.predict_on_batch(x)
        callbacks.on_predict_batch_end(0, {"outputs": outputs})
        callbacks.on_predict_end()
        return outputs

    def predict_on_batch(self, x: Any) -> Any:
        # The layers check this too, but a TensorFlow graph that has run once cannot say why.
        size = self.inputs[0].shape[0]
        shapes = [tuple(array.shape) for array in tree.flatten(x) if hasattr(array, "shape")]
        if size and shapes and all(shape[:1] != (size,) for shape in shapes) and _fixes_rows(self):
            refuse_rows(size, f"arrays of shapes {shapes}")
        return super().predict_on_batch(x)

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.rows_first and _are_arrays(x):
            _refuse_cutting("evaluate", (x, y), batch_size)
        return super().evaluate(x, y, batch_size, *args, **kwargs)

    def fit(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.rows_first and _are_arrays(x):
            # Even with a single batch, shuffling and the validation split work along axis 0.
            _refuse_cutting("fit", (x, y), 0)
        return super().fit(x, y, batch_size, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rows_first": self.rows_first}


def _are_arrays(data: Any) -> bool:
    return all(hasattr(item, "shape") for item in tree.flatten(data))


def _are_batches_of(size: int, arrays: Any) -> bool:
    first, *others = (tuple(array.shape[:1]) for array in tree.flatten(arrays))
    return any(first) and first[0] % size == 0 and all(other == first for other in others)


def _fixes_rows(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Model):
        return any(map(_fixes_rows, layer.layers))
    return isinstance(layer, GraphOps) and layer.fixed_batch_size is not None


def _refuse_cutting(method: str, data: Any, batch_size: int | None) -> None:
    most = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    shapes = [tuple(item.shape) for item in tree.flatten(data) if item is not None]
    if any(not shape or shape[0] > most for shape in shapes):
        raise ValueError(
            f"`{method}` would cut the arrays along axis 0, which is not the batch in all of this "
            "model's inputs and outputs. Pass a dataset of whole batches, or call "
            f"`{_ON_BATCH[method]}`. If the graph was imported with `batch_first=False`, the "
            f"default may help. Received: arrays of shapes {shapes}"
        )
