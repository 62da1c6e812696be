"""The base of the five public layers."""

from typing import Any

import numpy as np

from keras_seqlayers.layers.lstm_checks import check_lengths
from keras_seqlayers.layers.padding_scope import always_guarded, hooked
from keras_seqlayers.layers.saved_format import VersionedLayer
from keras_seqlayers.layers.time_axis import AXES


class SequenceLayer(VersionedLayer):
    """A layer that knows where its input keeps batch and time, as Keras's `__call__` does not."""

    data_format: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1:  # Keras passes a mask on only if it came by keyword
            named = dict(zip(self.call_signature_parameters[1 : len(args)], args[1:], strict=True))
            args, kwargs = args[:1], dict(**named, **kwargs)
        self._check_numpy_lengths(args, kwargs.get("sequence_length"))
        if not always_guarded(self):
            return super().__call__(*args, **kwargs)
        # Keras would divide the activity loss by the first axis, which has empty rows, or is time.
        with hooked([self]):
            return super().__call__(*args, **kwargs)

    def _check_numpy_lengths(self, args: tuple[Any, ...], lengths: Any) -> None:
        # `call` gets them as a tensor, whose values cannot be read in a graph.
        if isinstance(lengths, np.ndarray | np.generic) and args:
            shape = getattr(args[0], "shape", ())
            if len(shape) == 3 and "sequence_length" in self.call_signature_parameters:
                batch, steps = (shape[axis] for axis in AXES[self.data_format])
                check_lengths(np.asarray(lengths), steps, batch)
