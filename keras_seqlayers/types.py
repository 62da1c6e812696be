"""The types that the whole package shares."""

from typing import TYPE_CHECKING, Any, TypeAlias

import keras

# A tensor of whichever backend is in use, or a symbolic one. They have no base class in common.
Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]

if TYPE_CHECKING:

    class KerasLayer:
        """What our layers use of `keras.Layer`. Keras has no types, so it would admit any name."""

        name: str
        built: bool
        trainable: bool
        compute_dtype: str
        supports_jit: bool
        activity_regularizer: Any
        call_signature_parameters: list[str]

        @property
        def variables(self) -> list[Any]: ...
        def __init__(self, **kwargs: Any) -> None: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
        def add_loss(self, loss: Tensor) -> None: ...
        def add_weight(self, **options: Any) -> Any: ...
        def build(self, input_shape: Any) -> None: ...
        def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any: ...
        def get_config(self) -> dict[str, Any]: ...
        def set_weights(self, weights: list[Any]) -> None: ...

else:
    KerasLayer = keras.Layer
