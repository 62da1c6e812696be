"""The importer's errors."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any


class GraphImportError(ValueError):
    """A model cannot be read, or cannot be imported so that it equals TensorFlow."""


class OptionsNeededError(GraphImportError):
    """A model imports only with further arguments, which `options` holds by name.

    `...` stands for a value that only the model's owner can know. `remedy` gives the same advice
    in Python's words, which the command replaces by its own.
    """

    def __init__(self, cause: str, remedy: str = "", options: dict[str, Any] | None = None) -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause, self.options = cause, options or {}


@contextlib.contextmanager
def naming(source: Any) -> Iterator[None]:
    """Starts the message of any `GraphImportError` with the file that it is about."""
    try:
        yield
    except GraphImportError as error:
        if isinstance(source, str | os.PathLike):
            prefix = f"{os.fspath(source)}: "
            error.args = (prefix + str(error).removeprefix(prefix),)
        raise
