"""A model that also holds the constants that its graph kept beside the network."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_seqlayers.saved_format import register


@register
class ImportedModel(keras.Model):
    """A functional model with `constants`: arrays by name, which are saved with it.

    Text is an array of `str`. What is not UTF-8 stays `bytes`.
    """

    def __init__(
        self, *args: Any, constants: Mapping[str, np.ndarray] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.constants = dict(constants or {})

    def get_config(self) -> dict[str, Any]:
        records = [_record(name, array) for name, array in self.constants.items()]
        return super().get_config() | ({"constants": records} if records else {})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ImportedModel":
        arrays = {record["name"]: _array(record) for record in config.get("constants", ())}
        return super().from_config(config | {"constants": arrays}, custom_objects)


def _record(name: str, array: np.ndarray) -> dict[str, Any]:
    values = [list(each) if isinstance(each, bytes) else each for each in array.ravel().tolist()]
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape), "values": values}


def _array(record: dict[str, Any]) -> np.ndarray:
    values = [bytes(each) if isinstance(each, list) else each for each in record["values"]]
    return np.array(values, record["dtype"]).reshape(record["shape"])
