"""From a file to a graph that only predicts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from keras_seqlayers.convert.errors import naming, reporting_faults
from keras_seqlayers.convert.graph.nodes import Graph

if TYPE_CHECKING:
    from keras_seqlayers.convert.prepare.pipeline import Prepared


def load_graph(
    source: Any,
    *,
    inputs: Iterable[str] | Mapping[str, Sequence[int | None] | None] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    tags: str | Iterable[str] | None = None,
    signature: str | None = None,
) -> Graph:
    """Reads a model and leaves only what its outputs need. The arguments are `import_tf_graph`'s.

    In the result every input is a `Placeholder` of known rank, every weight a `Const`, and
    functions are inlined except as the bodies of loops and conds. Conds on flags and asserts are
    gone. Two composite ops stand for training idioms: `Dropout` and `BatchNormalization`.
    """
    return load_prepared(
        source, tags, inputs=inputs, outputs=outputs, constants=constants, signature=signature
    ).graph


def load_prepared(
    source: Any, tags: Any = None, checkpoint: Any = None, **options: Any
) -> "Prepared":
    # These import TensorFlow, which a program that only loads saved models need not have.
    from keras_seqlayers.convert.prepare.pipeline import Options, prepare
    from keras_seqlayers.convert.readers.source import read_source

    with (
        naming(source),
        reporting_faults("reading the file"),
        read_source(source, tags, checkpoint) as opened,
    ):
        return prepare(opened, Options(**options))
