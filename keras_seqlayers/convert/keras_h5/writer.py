"""The ways in which the releases of Keras that wrote these files differ."""

import re
from dataclasses import dataclass

from keras_seqlayers.convert.errors import GraphImportError


@dataclass(frozen=True)
class Writer:
    """`version` and `backend` are as a file states them."""

    version: str
    backend: str

    def __post_init__(self) -> None:
        if self.number >= (3,):
            raise GraphImportError(
                "Keras 3 wrote this file. Open it with `keras.saving.load_model`, and pass that "
                "model to `from_keras`."
            )
        if self.backend not in ("tensorflow", "theano"):
            raise GraphImportError(
                f"The file is from the backend {self.backend!r}. Load it in the Keras that wrote "
                "it, with the TensorFlow backend, and save it again."
            )

    def __str__(self) -> str:
        return f"Keras {self.version} on {'Theano' if self.is_theano else 'TensorFlow'}"

    @property
    def number(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:3]))

    @property
    def is_theano(self) -> bool:
        return self.backend == "theano"

    @property
    def is_tf_keras(self) -> bool:
        return self.version.endswith("-tf") or self.number >= (2, 4)

    @property
    def repeats_state(self) -> bool:
        """Whether a recurrent layer's output before its first real step is its initial state."""
        return not self.is_theano and self.number < ((2, 2, 4) if self.is_tf_keras else (2, 2, 5))

    @property
    def zeroes_both_ways(self) -> bool:
        """Whether `Bidirectional` gives zeros at masked steps, in place of the output before."""
        return self.is_tf_keras and self.number >= (2, 2, 4)

    @property
    def distributes_masks(self) -> bool:
        """Whether `TimeDistributed` hands masks to its layer and takes them from it."""
        return self.number >= (2, 2)

    @property
    def relu_drops_masks(self) -> bool:
        return self.is_tf_keras and self.number < (2, 5)
