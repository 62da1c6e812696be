"""The normaliser that a zip may hold, as layers at the model's ends."""

from dataclasses import dataclass

import numpy as np
from keras import layers

from keras_seqlayers.convert.dl4j.archive import NORMALIZER, JavaStream
from keras_seqlayers.convert.dl4j.building import Builder
from keras_seqlayers.convert.dl4j.forms import ArrangedTensor, Arrangement
from keras_seqlayers.convert.errors import GraphImportError

_KINDS = ("STANDARDIZE", "MIN_MAX", "MULTI_STANDARDIZE", "MULTI_MIN_MAX")
_SMALLEST_SPREAD = 1e-5  # Deeplearning4j's floor under a deviation or a range


@dataclass(frozen=True)
class Scaling:
    """`(x - origin) / spread`, which is then stretched from (0, 1) to `target`."""

    origin: np.ndarray
    spread: np.ndarray
    target: tuple[float, float]

    def apply(
        self, builder: Builder, value: ArrangedTensor, *, invert: bool = False
    ) -> ArrangedTensor:
        # Deeplearning4j normalises along axis 1, whatever that is.
        if (
            value.form in (Arrangement.NWC, Arrangement.IDS)
            or value.tensor.shape[-1] != self.origin.size
        ):
            raise _refusal(f"does not fit {builder.name!r}, which is {value.form.value}")
        low, high = self.target
        scale, offset = (1 / (high - low), -low / (high - low)) if invert else (high - low, low)
        steps = [
            layers.Normalization(
                mean=self.origin.tolist(),
                variance=np.square(self.spread).tolist(),
                invert=invert,
                name=builder.named("normalizer"),
            )
        ]
        if self.target != (0, 1):
            steps.append(layers.Rescaling(scale, offset, name=builder.named("range")))
        x = value.tensor
        for layer in reversed(steps) if invert else steps:
            x = layer(x)
        effect = "is undone, as by `revertLabels`" if invert else "is applied, so pass raw data"
        builder.note("normalizer", f"The stored normaliser {effect}")
        return ArrangedTensor(x, value.form)


def read_normalizer(data: bytes, inputs: int, outputs: int) -> tuple[list[Scaling], list[Scaling]]:
    """The scaling of each input, and of each output if the labels were normalised too."""
    stream = JavaStream(data)
    if (stream.text(), stream.number(">i4")) != ("NORMALIZER", 1):
        raise _refusal("has an unknown header")
    if (kind := stream.text()) not in _KINDS:
        raise _refusal(f"is of the kind {kind[:40]!r}, which is not supported")
    has_labels, is_range = stream.number("?"), kind.endswith("MIN_MAX")
    counts = stream.values(">i4", 2).tolist() if kind.startswith("MULTI") else [1, 1]
    if counts[0] != inputs or (has_labels and counts[1] != outputs):
        raise _refusal("is for another number of inputs or outputs than the model has")
    low, high = stream.values(">f8", 2).tolist() if is_range else (0, 1)

    def scaling() -> Scaling:
        origin, second = stream.vector().astype("float64"), stream.vector().astype("float64")
        spread = np.maximum(second - origin if is_range else second, _SMALLEST_SPREAD)
        return Scaling(origin, spread, (low, max(high, low + _SMALLEST_SPREAD)))

    return [scaling() for _ in range(inputs)], [scaling() for _ in range(outputs * has_labels)]


def _refusal(reason: str) -> GraphImportError:
    return GraphImportError(
        f"The stored normaliser {reason}. Delete {NORMALIZER} from a copy of the zip, and "
        "normalise the data in the same way yourself."
    )
