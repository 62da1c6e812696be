"""The importer's errors."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class GraphImportError(ValueError):
    """A model cannot be read, or cannot be imported so that it equals its source.

    Example:
        >>> try:
        ...     import_model("examples/adder/model.pb", outputs=["no_such_tensor"])
        ... except GraphImportError as error:
        ...     "no_such_tensor" in str(error)
        True
    """


class RefusedError(GraphImportError):
    """Why a node cannot be imported, as a clause about it: "its axis is not a constant"."""


class Problem(NamedTuple):
    name: str
    op: str
    reason: str


class UnsupportedNodesError(GraphImportError):
    """Every node that stops a graph from being imported."""

    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = problems


class ImportFaultError(GraphImportError):
    """An exception that nobody raised on purpose, which is this one's `__cause__`."""


class OptionsNeededError(GraphImportError):
    """A model imports only with further arguments, which `options` holds by name.

    `...` stands for a value that only the model's owner can know. `remedy` gives the same advice
    in Python's words, which the command replaces by its own.
    """

    def __init__(self, cause: str, remedy: str = "", options: dict[str, Any] | None = None) -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause, self.options = cause, options or {}


class WeightsNeededError(OptionsNeededError):
    """The graph has variables, and their values are not beside it."""

    def __init__(self, cause: str) -> None:
        remedy = "If the weights are kept elsewhere, pass their path as `checkpoint`."
        super().__init__(cause, remedy, {"checkpoint": ...})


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


@contextlib.contextmanager
def reporting_faults(activity: str) -> Iterator[None]:
    """Lets refusals through, and makes an `ImportFaultError` of any other exception.

    Args:
        activity: What is being done, such as "reading the file".
    """
    try:
        yield
    except GraphImportError:
        raise
    except Exception as error:
        raise ImportFaultError(
            f"{type(error).__name__} while {activity}: {error}\nEither the graph is malformed, or "
            "this is a bug in keras-seqlayers. If TensorFlow runs the graph, please report it with "
            "the traceback."
        ) from error
