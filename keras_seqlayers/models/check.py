"""Pads data in several ways, and finds the first layer whose result changes."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_seqlayers import internals
from keras_seqlayers.losses import CTC
from keras_seqlayers.models.model import Model
from keras_seqlayers.models.paddings import Padding, paddings, sequences_of
from keras_seqlayers.models.traces import Result, Trace, outputs_of, trace
from keras_seqlayers.padding.errors import PaddingError, describe
from keras_seqlayers.padding.plan.stock import is_ours, states_rule

_REMEDY = (
    "`from_keras(model)` protects a Sequential or Functional model, and `MaskZero(model)` any "
    "model. If the model does not mask that padding itself, also pass its value as `mask_value`."
)
_REMEDY_FOR_SCORES = (
    "A plain Keras model may lose its mask, and many losses and metrics ignore masks. Compile "
    "`from_keras(model)` instead."
)
_REMEDY_FOR_OURS = (
    "The model does not treat that value as padding. Give it a layer that masks this value, such "
    "as `MaskZero`, or check it with the `mask_value` that it does mask."
)


def check_padding(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    mask_value: Any = None,
    time_axis: Any = None,
    sides: Sequence[str] = ("right", "left", "middle"),
    tolerance: float | None = None,
) -> None:
    """Raises a `PaddingError` if padding `x` changes what `model` predicts for its real steps.

    The error names the first layer whose result changes. Check a model once it has trained a
    little: while its biases are zero, padding often stays zero by chance. It runs with
    `training=False`, so padding that only gets into batch statistics is not seen.

    Args:
        model: Any Keras model. It is left as it was, but for its metrics, which are reset.
        x: A batch without padding, in any structure that `model` takes. One row is enough.
        y: Its targets, to check the compiled loss and metrics too.
        mask_value: What to pad with: one value, or one for each input. By default what the model
            masks, else zero.
        time_axis: The axis to pad: one, or one for each input, with None for an input that is no
            sequence. By default the axis whose size the model leaves open, else axis 1.
        sides: Where to pad: `"right"`, `"left"`, and in the `"middle"` as holes.
        tolerance: The error to allow, relative to a result's largest value. By default 1e-4, and
            2e-2 in half precision.

    Raises:
        PaddingError: If padding changes a prediction, the loss or a metric.

    Example:
        >>> stages = [MaskZero(), BlockLSTM(2), LastTimeStep()]
        >>> check_padding(keras.Sequential(stages), np.ones((1, 4, 3), "float32"))
    """
    if y is not None and not getattr(model, "compiled", False):
        raise ValueError("To check the loss and metrics on `y`, compile the model first.")
    x, y = _as_arrays(x), _as_arrays(y)
    if not model.built:
        model(x)
    if tolerance is None:
        parts = model, *internals.sublayers(model)
        tolerance = 2e-2 if any("float16" in str(part.compute_dtype) for part in parts) else 1e-4
    sequences = sequences_of(model, x, mask_value, time_axis)
    check = _Check(model, x, y, tolerance)
    for padding in paddings(sides):
        check.against(
            padding, tree.pack_sequence_as(x, [each.padded(padding) for each in sequences])
        )


def _as_arrays(data: Any) -> Any:
    """Nested lists of numbers are one array, and not a structure of many."""
    if isinstance(data, list) and all(isinstance(leaf, int | float) for leaf in tree.flatten(data)):
        return _as_array(keras.ops.convert_to_tensor(data))
    return tree.map_structure(_as_array, data)


def _as_array(value: Any) -> np.ndarray | None:
    return None if value is None else keras.ops.convert_to_numpy(value)


class _Check:
    def __init__(self, model: Any, x: Any, y: Any, tolerance: float) -> None:
        self.model, self.x, self.y, self.tolerance = model, x, y, tolerance
        outputs, again = outputs_of(model, x), outputs_of(model, x)
        self.expected = Result.all_of(outputs)
        for result, other in zip(self.expected, Result.all_of(again), strict=True):
            if not np.isfinite(result.values).all() or result.error(other, Padding()) > tolerance:
                raise ValueError(
                    "Even without padding, the model's outputs on `x` are random or not finite, "
                    "so there is nothing to compare with."
                )
        self.scores = None if y is None else self._scores(x, y, again)

    def against(self, padding: Padding, x: Any) -> None:
        try:
            outputs = outputs_of(self.model, x)
        except PaddingError:
            raise
        except Exception as error:  # each backend, and each layer, has its own kinds
            culprit = trace(self.model, x).failed or self.model
            raise PaddingError(
                f"{describe(culprit)} fails on data that has {padding}. If the model takes one "
                "length only, it has no unpadded result to compare with."
            ) from error
        results = Result.all_of(outputs)
        change = max(a.error(b, padding) for a, b in zip(self.expected, results, strict=True))
        if change > self.tolerance:
            culprit = self._first_to_change(
                trace(self.model, self.x), trace(self.model, x), padding
            )
            size = f"by {change:.2g} times its largest value" if change < np.inf else "altogether"
            raise PaddingError(
                f"Padding changes the result of {describe(culprit)}. With {padding}, the model's "
                f"output changes {size}. {self._remedy(culprit)}"
            )
        if self.scores is not None:
            self._compare_scores(padding, self._scores(x, self._targets(padding, results), outputs))

    def _remedy(self, culprit: Any) -> str:
        if not isinstance(self.model, Model) or self.model.is_import:
            return _REMEDY
        if states_rule(culprit) and not is_ours(culprit):
            return (
                "If the model masks that padding, correct the layer's `padding_rule`, or remove it."
            )
        return _REMEDY_FOR_OURS

    def _first_to_change(self, expected: Trace, padded: Trace, padding: Padding) -> Any:
        """A change that no output shows, as in attention's scores, is passed over."""
        changed = {
            index
            for index, (a, b) in enumerate(zip(expected.calls, padded.calls, strict=False))
            for result, other in zip(a.results, b.results, strict=False)
            if result.error(other, padding) > self.tolerance
        }
        reaching = expected.reaching_outputs(changed) or changed
        return expected.calls[min(reaching)].op if reaching else self.model

    def _targets(self, padding: Padding, results: list[Result]) -> Any:
        """`y`, with zeros at the steps that padding has added to its output."""
        pairs = list(zip(self.expected, results, strict=True))
        if isinstance(self.y, dict) and internals.graph_of(self.model) is not None:
            names = getattr(self.model, "output_names", None) or ()
            if set(self.y) <= set(names):
                pairs = [pairs[names.index(name)] for name in sorted(self.y)]
        targets = [
            # Labels for CTC are no steps, even if there are as many.
            y if y is None or isinstance(loss, CTC) else result.spread(y, other, padding)
            for y, loss, (result, other) in zip(
                tree.flatten(self.y), self._losses(), pairs, strict=False
            )
        ]
        return tree.pack_sequence_as(self.y, targets)

    def _losses(self) -> list[Any]:
        """The loss for each of the flat targets."""
        losses, count = self.model.loss, len(tree.flatten(self.y))
        if isinstance(self.y, dict) and isinstance(losses, dict):
            losses = {name: losses.get(name) for name in self.y}
        elif isinstance(losses, dict) and (names := getattr(self.model, "output_names", None)):
            losses = [losses.get(name) for name in names]
        flat = tree.flatten(losses)
        return flat if len(flat) >= count else flat[:1] * count

    def _scores(self, x: Any, y: Any, outputs: Any) -> dict[str, np.ndarray]:
        model = self.model
        y = tree.map_structure(lambda t: t if t is None else keras.ops.convert_to_tensor(t), y)
        model.reset_metrics()
        loss = model.compute_loss(x=x, y=y, y_pred=outputs, training=False)
        scores = model.compute_metrics(x, y, outputs) | {"loss": loss}
        arrays = {name: np.array(_as_array(score), "float64") for name, score in scores.items()}
        model.reset_metrics()
        return arrays

    def _compare_scores(self, padding: Padding, scores: dict[str, np.ndarray]) -> None:
        for name, expected in (self.scores or {}).items():
            if not np.allclose(scores[name], expected, self.tolerance, self.tolerance / 100):
                raise PaddingError(
                    f"Padding changes {name!r}, though not the model's outputs: with {padding} it "
                    f"is {scores[name].round(6)}, and without padding {expected.round(6)}. "
                    f"{_REMEDY_FOR_SCORES}"
                )
