"""The refusal."""

import warnings
from typing import Any


class PaddingError(ValueError):
    """Padding would change a result. The message names the layer or op, and the remedy.

    Example:
        >>> stages = [keras.Input((None, 1)), keras.layers.GlobalAveragePooling1D(name="mean")]
        >>> try:
        ...     check_padding(keras.Sequential(stages), np.ones((1, 3, 1), "float32"))
        ... except PaddingError as error:
        ...     "'mean'" in str(error)
        True
    """

    # TensorFlow's autograph re-raises an error as its own type only if it has this constructor.
    __init__ = Exception.__init__


def describe(op: Any) -> str:
    return f"{op.name!r} ({type(op).__name__})"


def is_excused(layer: Any) -> bool:
    """Whether `layer` is a migrated one, which warns in place of a refusal."""
    return getattr(layer, "is_excused", False)


def note_refusal(layer: Any) -> None:
    if is_excused(layer):
        layer.lets_padding_in = True


def refuse(layer: Any, message: str) -> None:
    if not is_excused(layer):
        raise PaddingError(message)
    note_refusal(layer)
    warnings.warn(
        f"{message} This model was saved by a release that did not check this, so it still runs, "
        "but only its results on data without padding are right.",
        stacklevel=2,
    )
