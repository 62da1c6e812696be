"""The vertices and preprocessors, which join and reshape tensors."""

from typing import Any

from keras import layers

from keras_seqlayers.convert.dl4j.building import Builder, unsupported
from keras_seqlayers.convert.dl4j.configuration import Part
from keras_seqlayers.convert.dl4j.forms import ArrangedTensor, Arrangement, require, sequence_form
from keras_seqlayers.layers.last_time_step import LastTimeStep
from keras_seqlayers.layers.repeat_over_time import RepeatOverTime

_OPERATIONS = {
    "Add": layers.Add,
    "Average": layers.Average,
    "Max": layers.Maximum,
    "Product": layers.Multiply,
    "Subtract": layers.Subtract,
}
_FEATURE_AXES = {
    Arrangement.VECTOR: (1, -1),
    Arrangement.ROWS: (1, -1),
    Arrangement.NCW: (1,),
    Arrangement.NWC: (2, -1),
}


def merge(builder: Builder, part: Part, *values: ArrangedTensor) -> ArrangedTensor:
    if (axis := part.get("mergeAxis", 1)) not in _FEATURE_AXES.get(values[0].form, ()):
        raise unsupported(f"merging {values[0].form.value} along axis {axis}")
    return _joined(layers.Concatenate(name=builder.named()), values)


def element_wise(builder: Builder, part: Part, *values: ArrangedTensor) -> ArrangedTensor:
    if (operation := part.fields["op"]) not in _OPERATIONS:
        raise unsupported(f"the operation {operation}")
    return _joined(_OPERATIONS[operation](name=builder.named()), values)


def _joined(layer: Any, values: tuple[ArrangedTensor, ...]) -> ArrangedTensor:
    tensors = [require(value, values[0].form) for value in values]
    return ArrangedTensor(layer(tensors), values[0].form) if len(values) > 1 else values[0]


def last_step(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    return ArrangedTensor(
        LastTimeStep(name=builder.named())(require(value, Arrangement.NCW)), Arrangement.VECTOR
    )


def duplicate(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    sequence = require(builder.values[part.fields["inputName"]], Arrangement.NCW, Arrangement.IDS)
    layer = RepeatOverTime(name=builder.named())
    return ArrangedTensor(layer([require(value, Arrangement.VECTOR), sequence]), Arrangement.NCW)


def steps_to_rows(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    """Keras's layers work on the last axis, so the steps can stay where they are."""
    return ArrangedTensor(require(value, sequence_form(part)), Arrangement.ROWS)


def rows_to_steps(builder: Builder, part: Part, value: ArrangedTensor) -> ArrangedTensor:
    x = require(value, Arrangement.ROWS, Arrangement.VECTOR)
    if value.form is Arrangement.VECTOR:
        x = layers.RepeatVector(1, name=builder.named())(x)
    return ArrangedTensor(x, sequence_form(part))
