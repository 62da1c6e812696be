"""Checks an imported model against TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_seqlayers.convert.errors import naming
from keras_seqlayers.convert.prepare.load import load_prepared

TOLERANCE = 1e-4


def verify_import(
    model: keras.Model,
    source: Any,
    *,
    data: Mapping[str, Any] | Sequence[Any] | None = None,
    tolerance: float = TOLERANCE,
    batch_first: bool = True,
    **options: Any,
) -> dict[str, float]:
    """Runs a model and the graph that it was imported from on the same inputs, and compares.

    TensorFlow runs the file's own nodes, with only the changes that `import_report.changes`
    lists, and never an op that has an effect. The model runs through `predict`.

    Args:
        model: What `import_tf_graph` returned, or that model saved and loaded again.
        source: As given to `import_tf_graph`.
        data: Arrays in the graph's own layout, by tensor name or in order. By default two
            batches are generated, with valid ids and lengths.
        tolerance: A value may differ by this times `abs(value) + min(1, largest value)`.
            Integers must be equal.
        batch_first: As given to `import_tf_graph`.
        **options: `inputs`, `outputs`, `constants`, `tags`, `signature` and `checkpoint`, as
            given there too.

    Returns:
        The largest absolute difference in each output, by tensor name.

    Raises:
        GraphImportError: On a mismatch. It names the first node that differs, or says that
            TensorFlow cannot reproduce its own result that closely.

    Example:
        >>> model = import_tf_graph("examples/adder/model.pb")
        >>> max(verify_import(model, "examples/adder/model.pb").values()) < 1e-4
        True
    """
    from keras_seqlayers.convert.verify.comparison import compare  # imports TensorFlow

    with naming(source):
        prepared = load_prepared(source, **options)
        return compare(model, prepared, data, tolerance, batch_first)
