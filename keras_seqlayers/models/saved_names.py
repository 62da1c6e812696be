"""The names under which formats 1 and 2 saved models. Keras files a nested model's weights under
the name of its class, so each name needs a class."""

from typing import Any

from keras_seqlayers.models.model import Functional
from keras_seqlayers.models.sequential import Sequential
from keras_seqlayers.saved_format import register


@register
class ProtectedSequential(Sequential):
    pass


@register
class ProtectedFunctional(Functional):
    pass


@register
class ImportedModel(Functional):
    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return super().from_config(config | {"is_import": True}, custom_objects)


@register
class WholeBatchModel(ImportedModel):
    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return super().from_config(config | {"whole_batch": True}, custom_objects)
