"""The types that the whole package shares."""

from typing import TYPE_CHECKING, Any, TypeAlias

import keras
from keras import ops

# A tensor of whichever backend is in use, or a symbolic one. They have no base class in common.
Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]

if TYPE_CHECKING:

    class KerasLayer:
        """What our layers use of `keras.Layer`. Keras has no types, so it would admit any name."""

        name: str
        built: bool
        trainable: bool
        dtype: str
        compute_dtype: str
        supports_jit: bool
        weights: list[Any]
        activity_regularizer: Any
        call_signature_parameters: list[str]

        @property
        def variables(self) -> list[Any]: ...
        def __init__(self, **kwargs: Any) -> None: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
        def add_loss(self, loss: Tensor) -> None: ...
        def add_weight(self, *arguments: Any, **options: Any) -> Any: ...
        def build(self, input_shape: Any) -> None: ...
        def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any: ...
        def get_config(self) -> dict[str, Any]: ...
        def set_weights(self, weights: list[Any]) -> None: ...

else:
    KerasLayer = keras.Layer


def as_tensor(value: Any, dtype: str | None = None) -> Tensor:
    """A tensor of the backend, or None."""
    if value is None or (ops.is_tensor(value) and dtype is None):
        return value
    tensor = ops.convert_to_tensor(value)
    is_done = dtype in (None, keras.backend.standardize_dtype(tensor.dtype))
    return tensor if is_done else ops.cast(tensor, dtype)
