"""Connects the layers into a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import tree

from keras_seqlayers.convert.building import layers
from keras_seqlayers.convert.building.masks import place_masks
from keras_seqlayers.convert.building.names import Names
from keras_seqlayers.convert.building.programs import ProgramWriter
from keras_seqlayers.convert.building.rows import changed_by_cuts
from keras_seqlayers.convert.building.stages import VIEWS, split_into_stages
from keras_seqlayers.convert.folds.native import LayerRecipe
from keras_seqlayers.convert.symbolic import sizes
from keras_seqlayers.convert.symbolic.depth import MAX_DEPTH, is_deep
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, walk
from keras_seqlayers.runtime.kernels import available
from keras_seqlayers.types import Tensor


@dataclass
class _LayerCall:
    inputs: list[Value]
    outputs: list[Value]
    run: Callable[..., Sequence[Tensor]]


def connect(
    inputs: list[Value],
    outputs: list[Value],
    labels: list[str],
    *,
    rows_first: bool,
    independent: bool,
) -> tuple[Any, Any]:
    """The Keras inputs and outputs of a model that computes these values.

    Unless rows are `independent`, the layers that are the reason guard any model that holds them.
    """
    names = Names()
    tensors = [_keras_input(value, names.claim(value.name, "input")) for value in inputs]
    outputs, masks = place_masks(outputs)
    for output, label in zip(outputs, labels, strict=True):
        output.name = label.removesuffix(":0") if output.op != "weight" else output.name
    guarded = set() if independent else changed_by_cuts(inputs, outputs)
    batch_size = tensors[0].shape[0] if rows_first else None
    calls = _LayerMaker(inputs, outputs, masks, names, guarded, batch_size).calls()
    if is_deep(outputs):
        calls = _nest(calls, outputs, names)
    results = _run(calls, dict(zip(inputs, tensors, strict=True)), outputs)
    return _bare_if_single(tensors), _bare_if_single(results)


def _bare_if_single(items: list[Tensor]) -> Any:
    return items[0] if len(items) == 1 else items


def _keras_input(value: Value, name: str) -> Tensor:
    shape, dtype = sizes.known(value.shape), available(value.dtype)
    return keras.Input(batch_shape=shape, dtype=dtype, name=name)


def _run(
    calls: list[_LayerCall], tensors: dict[Value, Tensor], outputs: list[Value]
) -> list[Tensor]:
    for call in calls:
        results = call.run(*(None if x is ABSENT else tensors[x] for x in call.inputs))
        tensors.update(zip(call.outputs, results, strict=True))
    return [tensors[value] for value in outputs]


class _LayerMaker:
    def __init__(
        self,
        inputs: list[Value],
        outputs: list[Value],
        masks: Any,
        names: Names,
        guarded: set[Value],
        batch_size: int | None,
    ) -> None:
        self.inputs, self.outputs, self.masks, self.names = inputs, outputs, masks, names
        self.guarded, self.batch_size = guarded, batch_size
        self.natives: dict[LayerRecipe, keras.Layer] = {}
        self.from_data: set[Value] = set()
        for value in walk(outputs):
            if (
                value.op in ("input", "layer")
                or "binds" in value.params
                or not self.from_data.isdisjoint(value.args)
            ):
                self.from_data.add(value)

    def calls(self) -> list[_LayerCall]:
        stages = split_into_stages(self.outputs)
        writers: dict[int, ProgramWriter] = {}
        # A weight belongs to the first layer that needs it, which passes it to the others.
        supplied, wanted = set(self.inputs), set(self.outputs)
        for index, stage in enumerate(stages):
            if stage[0].op == "layer":
                wanted.update(stage[0].args)
            else:
                writers[index] = ProgramWriter(stage, supplied.__contains__, self.inputs)
                wanted.update(writers[index].inputs)
                supplied.update(writers[index].stored)
            supplied.update(value for value in stage if value in self.from_data)
        return [
            self._ops(writers[index], stage, wanted) if index in writers else self._native(stage)
            for index, stage in enumerate(stages)
        ]

    def _ops(self, writer: ProgramWriter, stage: list[Value], wanted: set[Value]) -> _LayerCall:
        outputs = [value for value in dict.fromkeys([*stage, *writer.stored]) if value in wanted]
        given = set(writer.inputs)
        computed = walk(stage, lambda value: [arg for arg in value.args if arg not in given])
        options: dict[str, Any] = {"name": self.names.claim(self._title(stage))}
        if not self.guarded.isdisjoint(computed):
            options |= {"whole_batch": True, "fixed_batch_size": self.batch_size}
            if self.batch_size:
                options["input_shapes"] = [list(sizes.known(x.shape)) for x in writer.inputs]
        layer = layers.ops_layer(writer, outputs, self.masks, **options)
        return _LayerCall(
            writer.inputs, outputs, lambda *x: tree.flatten(layer(_bare_if_single(list(x))))
        )

    def _title(self, stage: list[Value]) -> str:
        """The name of the stage's loop, else of its output, else of the last thing it computes."""
        loops = [value for value in stage if value.op == "scan"]
        outputs = [value for value in stage if value in self.outputs]
        computed = [value for value in stage if value.op not in VIEWS]
        return (loops or outputs or computed or stage)[-1].name or "ops"

    def _native(self, stage: list[Value]) -> _LayerCall:
        call, *results = stage
        plan, is_first = call.data, call.data not in self.natives
        if is_first:
            self.natives[plan] = layers.native_layer(plan, results[0].dtype, self.names)

        def run(*tensors: Tensor) -> list[Tensor]:
            given = layers.call_native(self.natives[plan], *tensors)
            if is_first:
                layers.fill_native(self.natives[plan], plan)
            return [given[result["index"]] for result in results]

        return _LayerCall(list(call.args), results, run)


def _nest(calls: list[_LayerCall], outputs: list[Value], names: Names) -> list[_LayerCall]:
    size = max(MAX_DEPTH // 2, len(calls) // MAX_DEPTH + 1)
    last_use = {x: index for index, call in enumerate(calls) for x in call.inputs}
    last_use |= dict.fromkeys(outputs, len(calls) + size)
    blocks = []
    for start in range(0, len(calls), size):
        part = calls[start : start + size]
        made = dict.fromkeys(value for call in part for value in call.outputs)
        taken = dict.fromkeys(
            x for call in part for x in call.inputs if x not in made and x is not ABSENT
        )
        given = [value for value in made if last_use.get(value, 0) >= start + size]
        tensors = {value: _keras_input(value, names.claim("block_input")) for value in taken}
        block = keras.Model(
            list(tensors.values()), _run(part, tensors, given), name=names.claim("block")
        )
        blocks.append(
            _LayerCall(list(taken), given, lambda *x, block=block: tree.flatten(block(list(x))))
        )
    return blocks
