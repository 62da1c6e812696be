"""The version that every saved layer of this package carries."""

from typing import Any

import keras

from keras_seqlayers.types import KerasLayer

FORMAT_VERSION = 3
PACKAGE = "keras_seqlayers"

register = keras.saving.register_keras_serializable(PACKAGE)


class VersionedLayer(KerasLayer):
    """A layer whose config names its format, so that an older release can refuse a newer file."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "format_version": FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        version = config.pop("format_version", FORMAT_VERSION)
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"This {cls.__name__} was saved in format {version!r}, but this release of "
                f"keras-seqlayers reads formats up to {FORMAT_VERSION}. Upgrade keras-seqlayers."
            )
        return cls(**cls.arguments_from_config(config))

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Turn a config into constructor arguments."""
        return config
