"""Opens files of format 1, whose models were saved before anything was refused."""

from typing import Any

from keras_seqlayers.saved_format import VersionedLayer

LETS_PADDING_IN = "lets_padding_in"


class MigratedLayer(VersionedLayer):
    """A layer that is loaded from any format, and saved in the current one.

    Attributes:
        is_excused: Whether it warns where a new layer raises a `PaddingError`, so that an old model
            goes on giving its results. A nested model or custom code shows that only as it runs.
        lets_padding_in: Whether it has needed that. Only then is it still excused once it is saved.
    """

    is_excused = lets_padding_in = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        layer = super().from_config({k: v for k, v in config.items() if k != LETS_PADDING_IN})
        layer.lets_padding_in = config.get(LETS_PADDING_IN, False)
        layer.is_excused = layer.lets_padding_in or config.get("format_version") == 1
        return layer

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({LETS_PADDING_IN: True} if self.lets_padding_in else {})
