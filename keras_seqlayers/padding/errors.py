"""The refusal."""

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
