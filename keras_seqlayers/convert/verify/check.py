"""Checks an imported model against TensorFlow, or against saved outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_seqlayers.convert.errors import naming
from keras_seqlayers.convert.formats import format_of, import_model
from keras_seqlayers.convert.prepare.load import load_prepared
from keras_seqlayers.convert.verify.saved_outputs import compare_saved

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

    A file of Keras 1 or 2 or of Deeplearning4j cannot be run here. For one of those, `data` must
    hold the inputs and the outputs that its framework gave, in the layout that the model has. They
    are named as in the report, or else `in0`, `in1` and so on, and `out0`, `out1` and so on.

    Args:
        model: What the import returned, or that model saved and loaded again.
        source: As given to the import.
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
    with naming(source):
        if format_of(source) != "TensorFlow":
            imported = model if hasattr(model, "import_report") else import_model(source, **options)
            return compare_saved(model, imported.import_report, data, tolerance)
        from keras_seqlayers.convert.verify.comparison import compare  # imports TensorFlow

        prepared = load_prepared(source, **options)
        return compare(model, prepared, data, tolerance, batch_first)
