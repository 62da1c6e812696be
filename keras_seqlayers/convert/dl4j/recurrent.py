"""The recurrent layers, and the wrappers around them."""

from itertools import takewhile
from typing import Any

import keras
import numpy as np

from keras_seqlayers.convert.dl4j.activations import activation_of
from keras_seqlayers.convert.dl4j.building import Builder, loaded, unsupported
from keras_seqlayers.convert.dl4j.configuration import Part
from keras_seqlayers.convert.dl4j.forms import (
    RECURRENT,
    ArrangedTensor,
    Arrangement,
    require,
    sequence_form,
)
from keras_seqlayers.layers.bidirectional import Bidirectional
from keras_seqlayers.layers.block_lstm import BlockLSTM
from keras_seqlayers.layers.last_time_step import LastTimeStep
from keras_seqlayers.layers.mask_zero import MaskZero
from keras_seqlayers.runtime.unbroken_steps import UnbrokenSteps

WRAPPERS = ("Bidirectional", "LastTimeStep", "MaskZeroLayer")
_MERGE_MODES = {"ADD": "sum", "AVERAGE": "ave", "CONCAT": "concat", "MUL": "mul"}


def recurrent(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    """A recurrent layer in its wrappers, which Deeplearning4j nests in any order."""
    *wrappers, core = part.nested()
    kinds = [wrapper.kind for wrapper in wrappers]
    directions = kinds.count("Bidirectional") + (core.kind == "GravesBidirectionalLSTM")
    if core.kind not in RECURRENT or directions > 1 or len(set(kinds) & {*WRAPPERS}) < len(kinds):
        raise unsupported(" around ".join([*kinds, core.kind]))
    x = require(value, sequence_form(core))
    # Inside a Bidirectional, LastTimeStep takes each direction's own last step.
    takes_last = "LastTimeStep" in takewhile(lambda kind: kind != "Bidirectional", kinds)
    is_masked = "MaskZeroLayer" in kinds
    name = builder.named("steps" if takes_last or is_masked else "")
    layer: keras.Layer
    if "Bidirectional" in kinds:
        layer = _bidirectional(builder, wrappers[kinds.index("Bidirectional")], x, name)
    elif directions:
        layer = _both_ways(builder, core, core, x, name, "sum")
    else:
        layer = _one_way(builder, core, x, name)
    if takes_last:
        layer = LastTimeStep(layer, name=builder.named("last" if is_masked else ""))
    if is_masked:
        masking = wrappers[kinds.index("MaskZeroLayer")]
        mask_value = float(masking.get("maskingValue", 0))
        x = _checked_padding(builder, masking, mask_value, bool(directions), x)
        # There, the mask reaches the wrapped layer and no later one.
        layer = MaskZero(layer, mask_value, keep_mask=False, name=builder.named())
    return ArrangedTensor(layer(x), Arrangement.VECTOR if "LastTimeStep" in kinds else value.form)


def _checked_padding(
    builder: Builder, masking: Part, mask_value: float, is_bidirectional: bool, x: Any
) -> Any:
    _, *between, core = masking.nested()
    if between and sequence_form(core) is Arrangement.NWC:
        # Deeplearning4j does not see the format through a wrapper, and masks along the features.
        raise unsupported(f"MaskZeroLayer around {between[0].kind} in the format NWC")
    # At first, a SimpleRnn's state ran on through padding. The fix is older than `rnnDataFormat`.
    may_run_on = core.kind == "SimpleRnn" and "rnnDataFormat" not in core.fields
    if may_run_on and is_bidirectional:
        raise unsupported("MaskZeroLayer with a bidirectional SimpleRnn from before 1.0.0-beta7")
    place = "before a real step" if may_run_on else "between real steps"
    builder.note("padding", f"A row with a masked step {place} is an error, or NaN under XLA")
    real = keras.ops.any(keras.ops.not_equal(x, mask_value), axis=-1)
    return UnbrokenSteps(may_run_on, name=builder.named("padding"))([x, real])


def _bidirectional(builder: Builder, part: Part, x: Any, name: str) -> Bidirectional:
    forward, backward = (part.inner(field).nested() for field in ("fwd", "bwd"))
    outlines = [
        [(each.kind, each.get("maskingValue"), sequence_form(each)) for each in half]
        for half in (forward, backward)
    ]
    if outlines[0] != outlines[1]:
        raise unsupported("a Bidirectional whose two directions differ in kind")
    whole = all(each.kind != "LastTimeStep" for each in forward)
    mode = _MERGE_MODES[part.fields["mode"]]
    return _both_ways(builder, forward[-1], backward[-1], x, name, mode, return_sequences=whole)


def _both_ways(
    builder: Builder, forward: Part, backward: Part, x: Any, name: str, mode: str, **options: Any
) -> Bidirectional:
    first = _one_way(builder, forward, x, builder.named("forward"), **options)
    second = _one_way(builder, backward, x, builder.named("backward"), go_backwards=True, **options)
    return Bidirectional(first, mode, second, name=name)


def _one_way(builder: Builder, part: Part, x: Any, name: str, **options: Any) -> Any:
    n_in, units = part.sizes
    activation = _function(part, "activationFn")
    options = {"activation": activation, "return_sequences": True, "name": name, **options}
    if part.kind == "SimpleRnn":
        has_bias = bool(part.get("useBias", True))
        weights = [builder.take(n_in, units), builder.take(units, units)]
        weights += [builder.take(units)] if has_bias else []
        return loaded(keras.layers.SimpleRNN(units, use_bias=has_bias, **options), part, x, weights)

    has_peepholes = part.kind != "LSTM"
    kernel = builder.take(n_in, 4 * units)
    recurrent_kernel = builder.take(units, 4 * units)
    # The peepholes are three more columns of the recurrent weights, in the order f, o, i.
    peepholes = [builder.take(units, 3).T[[2, 0, 1]]] if has_peepholes else []
    weights = [_in_keras_order(w) for w in (kernel, recurrent_kernel, builder.take(4 * units))]
    layer = BlockLSTM(
        units,
        recurrent_activation=_function(part, "gateActivationFn"),
        forget_bias=0,
        use_peephole=has_peepholes,
        **options,
    )
    return loaded(layer, part, x, weights + peepholes)


def _function(part: Part, field: str) -> Any:
    if isinstance(activation := activation_of(part, field), keras.Layer):
        raise unsupported("an activation with an alpha of its own in a recurrent layer")
    return activation


def _in_keras_order(weights: np.ndarray) -> np.ndarray:
    c, f, o, i = np.split(weights, 4, axis=-1)
    return np.concatenate([i, f, c, o], axis=-1)
