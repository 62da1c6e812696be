"""What is common to the formats that list layers, and whose frameworks cannot run beside us."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.report import Change, ImportReport, TensorReport, lstms_in
from keras_seqlayers.models.model import Model

_NOT_COMPARED = (
    "The result was not compared with the framework that wrote the file, which does not run here. "
    "To compare it with saved outputs, give them to `verify_import` or to `convert --data`."
)


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Makes a `GraphImportError` of whatever the contents of a file cause to be raised.

    Args:
        what: The part of the file, such as "The layer 'dense_1'".
    """
    try:
        yield
    except GraphImportError:
        raise
    except Exception as error:
        raise GraphImportError(
            f"{what} cannot be read ({type(error).__name__}: {error}). If the file is truncated or "
            "damaged, get a whole copy. If the framework that wrote it can load it, please report "
            "this."
        ) from error


class Records:
    """The layer names that an import has handed out, and the changes that it has made."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._noted: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)

    def free_name(self, name: str) -> str:
        """One that every backend takes. It keeps a name's underscores, for `get_layer`."""
        base = (
            "".join(c if c.isascii() and c.isalnum() else "_" for c in name).lstrip("_") or "layer"
        )
        names = (f"{base}_{count}" if count else base for count in range(len(self._taken) + 1))
        self._taken.add(free := next(each for each in names if each not in self._taken))
        return free

    def record(self, kind: str, description: str, name: str) -> None:
        self._noted[kind, description][name] = None

    @property
    def changes(self) -> list[Change]:
        return [Change(*key, tuple(names)) for key, names in self._noted.items()]


def finished_model(
    format: str,
    inputs: Sequence[tuple[str, keras.KerasTensor]],
    outputs: Sequence[tuple[str, keras.KerasTensor]],
    changes: Sequence[Change],
    permutations: Mapping[str, tuple[int, ...]] | None = None,
) -> Model:
    """The model with its report.

    Args:
        inputs: Each with its name in the file, as the outputs are.
        permutations: By that name, the file's axes in the order that the model has them.
    """

    def bare(ends: Sequence[tuple[str, Any]]) -> Any:
        return [x for _, x in ends] if len(ends) > 1 else ends[0][1]

    def described(name: str, x: keras.KerasTensor) -> TensorReport:
        axes = (permutations or {}).get(name, tuple(range(x.ndim)))
        return TensorReport(name, tuple(x.shape), x.dtype, axes)

    model = Model(bare(inputs), bare(outputs), name="imported", is_import=True)
    model.import_report = ImportReport(
        tuple(described(*each) for each in inputs),
        tuple(described(*each) for each in outputs),
        lstms_in(model),
        rows_first=True,
        rows_independent=True,
        changes=tuple(changes),
        format=format,
        notes=(_NOT_COMPARED,),
    )
    return model
