"""Opens files of format 1, whose models were saved before anything was refused."""

import warnings
from collections.abc import Callable
from typing import Any

from keras_seqlayers.saved_format import VersionedLayer

LETS_PADDING_IN = "lets_padding_in"


class MigratedLayer(VersionedLayer):
    """A layer that is judged once, while its file of format 1 is loaded.

    If nothing is refused then, it is an ordinary layer from there on. Otherwise its config says
    `lets_padding_in`, so that the model goes on giving its earlier results, with a warning.

    Attributes:
        tolerate: If set, it takes the message of each refusal in place of a `PaddingError`.
    """

    tolerate: Callable[[str], None] | None = None
    _lets_padding_in = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        layer = super().from_config({k: v for k, v in config.items() if k != LETS_PADDING_IN})
        layer._lets_padding_in = config.get(LETS_PADDING_IN, False)
        if layer._lets_padding_in or config.get("format_version") == 1:
            layer.tolerate = layer._let_padding_in
        return layer

    def _let_padding_in(self, refusal: str) -> None:
        self._lets_padding_in = True
        warnings.warn(
            f"{refusal} This model was saved by a release that did not check this, so it still "
            "runs, but only its results on data without padding are right.",
            stacklevel=2,
        )

    def load_own_variables(self, store: Any) -> None:
        """Keras loads the weights last, when it has made the whole model."""
        super().load_own_variables(store)
        if not self._lets_padding_in:
            self.tolerate = None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({LETS_PADDING_IN: True} if self._lets_padding_in else {})
