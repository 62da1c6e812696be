"""Makes the layers, and fills in their weights."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_seqlayers.convert.building.masks import LengthMask
from keras_seqlayers.convert.building.names import Names, scope_of, shared_scope
from keras_seqlayers.convert.building.programs import ProgramWriter
from keras_seqlayers.convert.folds.native import LayerRecipe
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.recurrence import GATES
from keras_seqlayers.convert.symbolic.values import Value
from keras_seqlayers.layers.bidirectional import Bidirectional
from keras_seqlayers.layers.block_lstm import BlockLSTM
from keras_seqlayers.layers.ctc_decode import CTCDecode
from keras_seqlayers.runtime.graph_ops import GraphLoop, GraphOps
from keras_seqlayers.runtime.lookups import Embedding
from keras_seqlayers.runtime.program import all_steps
from keras_seqlayers.types import Tensor


def native_layer(plan: LayerRecipe, dtype: str, names: Names) -> keras.Layer:
    """An unbuilt layer."""
    if plan.kind == "Bidirectional":
        forward, backward = (native_layer(part, dtype, names) for part in plan.parts)
        name = names.claim(shared_scope(*(part.name for part in plan.parts)), "bidirectional")
        return Bidirectional(forward, backward_layer=backward, name=name, dtype=dtype)
    config: dict[str, Any] = plan.config | {
        "name": names.claim(scope_of(plan.name), plan.kind.lower()),
        "dtype": dtype,
    }
    if plan.kind == "BlockLSTM":
        del config["gate_order"]
        # Drawing an orthogonal matrix takes a large model seconds at each import and each load.
        return BlockLSTM(**config, recurrent_initializer="glorot_uniform")
    if plan.kind == "CTCDecode":
        config["dtype"] = "float32"  # it casts nothing, and gives integers
        return CTCDecode(**config)
    return (Embedding if plan.kind == "Embedding" else getattr(keras.layers, plan.kind))(**config)


def call_native(
    layer: keras.Layer, x: Tensor, lengths: Tensor = None, *state: Tensor
) -> list[Tensor]:
    options = {"sequence_length": lengths, "initial_state": list(state) or None}
    results = layer(x, **{key: value for key, value in options.items() if value is not None})
    first, *rest = results if isinstance(results, tuple | list) else [results]
    return [*([first[gate] for gate in GATES] if isinstance(first, dict) else [first]), *rest]


def fill_native(layer: Any, plan: LayerRecipe) -> None:
    """Gives a built layer the graph's weights."""
    if plan.kind == "Bidirectional":
        for inner, part in zip(
            (layer.forward_layer, layer.backward_layer), plan.parts, strict=True
        ):
            fill_native(inner, part)
        return
    arrays = [weight.data for weight in plan.weights]
    if plan.kind == "BlockLSTM":
        layer.set_tf_weights(*arrays, gate_order=plan.config["gate_order"])
    else:
        layer.set_weights(arrays)
    learnt = plan.weights[:2] if plan.kind == "BatchNormalization" else plan.weights
    if learnt and not any(weight["trainable"] for weight in learnt):
        layer.trainable = False


def ops_layer(
    writer: ProgramWriter, outputs: Sequence[Value], masks: dict[Value, LengthMask], **options: Any
) -> GraphOps:
    program = writer.program(outputs)
    weight_names = Names()
    weight_specs = [
        {
            "name": weight_names.claim(value.name),
            "shape": list(value.shape),
            "dtype": value.dtype,
            "trainable": bool(value.params.get("trainable")),
        }
        for value in writer.stored
    ]
    output_specs = [
        {
            "shape": list(sizes.known(value.shape)),
            "dtype": value.dtype,
            "mask": _mask_source(value, writer.inputs, masks),
        }
        for value in outputs
    ]
    kind = GraphLoop if any(step["op"] == "scan" for step in all_steps(program)) else GraphOps
    layer = kind(program, weight_specs, output_specs, **options)
    for variable, value in zip(layer.stored, writer.stored, strict=True):
        variable.assign(value.data)
    return layer


def _mask_source(
    value: Value | None, inputs: list[Value], masks: dict[Value, LengthMask]
) -> int | None:
    while value in masks:
        if value in inputs:
            return inputs.index(value)
        value = masks[value].carrier
    return None
