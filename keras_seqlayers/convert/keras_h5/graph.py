"""Connects the layers as the file's config says. Nested models become part of the one graph."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers import internals
from keras_seqlayers.convert.keras_h5 import contrib_crf, recurrent
from keras_seqlayers.convert.keras_h5.configs import Upgrade
from keras_seqlayers.convert.keras_h5.entries import ATTENTION, MERGES, PASS_MASKS, RECURRENT, Entry
from keras_seqlayers.convert.keras_h5.flow import Flow
from keras_seqlayers.convert.keras_h5.weights import Taker, Weights
from keras_seqlayers.convert.layered import reading
from keras_seqlayers.layers.crf import CRF
from keras_seqlayers.layers.time_distributed import TimeDistributedFF
from keras_seqlayers.runtime.steps_as_rows import StepsAsRows


def references(structure: Any) -> list[list[Any]]:
    """The flat references in a part of a config. Each may have keyword arguments after it."""
    if isinstance(structure, dict):
        return [each for key in sorted(structure) for each in references(structure[key])]
    if not isinstance(structure, list):
        return []
    if len(structure) >= 3 and isinstance(structure[0], str) and isinstance(structure[1], int):
        return [structure]
    return [each for part in structure for each in references(part)]


def input_entries(model: Entry) -> list[Entry]:
    """For each input, the layer whose config has its shape."""
    if model.kind == "Merge":
        return [each for part in model.parts for each in input_entries(part)]
    if model.kind == "Sequential":
        first = model.parts[0]
        return input_entries(first) if first.is_model or first.kind == "Merge" else [first]
    by_name = {part.name: part for part in model.parts}
    return [by_name[name] for name, *_ in references(model.config["input_layers"])]


def output_names(model: Entry, count: int) -> list[str]:
    if model.kind == "Sequential":
        names = [model.parts[-1].name] * count
    else:
        names = [name for name, *_ in references(model.config["output_layers"])]
    return [f"{x}:{names[:i].count(x)}" if names.count(x) > 1 else x for i, x in enumerate(names)]


class GraphBuilder:
    """Makes each layer once, so that a shared one stays shared."""

    def __init__(self, upgrade: Upgrade, weights: Weights, has_masks: bool) -> None:
        self.upgrade, self.weights, self.has_masks = upgrade, weights, has_masks
        self.writer = upgrade.writer
        self.unused: list[str] = []  # the layers that no output needs
        self._made: dict[Entry, Any] = {}

    def call(self, entry: Entry, flows: list[Flow], **kwargs: Any) -> list[Flow]:
        """The flat outputs of a layer or a model. The one keyword argument is `training`."""
        with reading(f"The layer {entry.name!r} ({entry.kind})"):
            stand_in = None if entry.is_model else self.upgrade.stand_in(entry)
            if contrib_crf.is_one(entry) and stand_in in (None, CRF):
                return [self._crf(entry, *flows)]
            if stand_in is not None:
                return self._custom(entry, flows, **kwargs)
            if entry.is_model:
                run = self._sequential if entry.kind == "Sequential" else self._functional
                return run(entry, flows, **kwargs)
            if entry.kind in (*RECURRENT, "Bidirectional"):
                return self._recurrent(entry, flows, **kwargs)
            if entry.kind == "TimeDistributed":
                return self._time_distributed(entry, *flows, **kwargs)
            return flows if entry.kind == "InputLayer" else [self._stock(entry, flows, **kwargs)]

    def finish(self, model: Entry) -> None:
        """Gives the layers their weights."""
        self.weights.assign(model, self.unused)
        for layer in self._made.values():
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()
        for name in self.unused:
            self.upgrade.record("training", "Leaves out what no output needs", name)

    def _once(self, entry: Entry, make: Callable[[Entry], Any]) -> Any:
        if entry not in self._made:
            self._made[entry] = make(entry)
        return self._made[entry]

    def _sequential(self, model: Entry, flows: list[Flow], **kwargs: Any) -> list[Flow]:
        for entry in model.parts:
            if entry.kind == "Merge" and entry.parts:  # which holds the models that it merges
                remaining = iter(flows)
                given = [[next(remaining) for _ in input_entries(each)] for each in entry.parts]
                flows = [self.call(*each)[0] for each in zip(entry.parts, given, strict=True)]
            flows = self.call(entry, flows, **kwargs)
        return flows

    def _functional(self, model: Entry, flows: list[Flow], **outer: Any) -> list[Flow]:
        entries = {each.name: each for each in model.parts}
        nodes = {
            x.name: spec["inbound_nodes"] for x, spec in zip(model.parts, model.specs, strict=True)
        }
        given = dict(zip((each.name for each in input_entries(model)), flows, strict=True))
        outputs, reached = references(model.config["output_layers"]), set(given)
        # Most releases count a nested model's own graph as its call 0, and leave that out here.
        with_call_0 = {x[0] for x in (*references(list(nodes.values())), *outputs) if x[1] == 0}

        def flow(name: str, index: int, place: int, *_: Any) -> Flow:
            index -= entries[name].is_model and name not in with_call_0
            return given[name] if name in given else results(name, index)[place]

        @cache
        def results(name: str, index: int) -> list[Flow]:
            reached.add(name)
            sources = references(nodes[name][index])
            kwargs = {k: v for k, v in dict(*sources[0][3:]).items() if v is not None}
            training = {"training": kwargs.pop("training")} if "training" in kwargs else {}
            others = sorted(set(kwargs) - {"initial_state"})
            if others and self.upgrade.stand_in(entries[name]) is None:
                raise entries[name].refusal(f"is called with the arguments {others}")
            sources = [each for each in sources + references(kwargs) if each[0] in entries]
            return self.call(entries[name], [flow(*each) for each in sources], **outer | training)

        found = [flow(*each) for each in outputs]
        self.unused += [name for name in entries if name not in reached]
        return found

    def _called(self, entry: Entry, layer: keras.Layer, flows: list[Flow], **kwargs: Any) -> Any:
        inputs = [each.exact for each in flows]
        with self.weights.building(entry, layer):
            outputs = layer(inputs if len(inputs) > 1 else inputs[0], **kwargs)
        self.weights.takers[entry] = [Taker.of(entry, layer, self.writer)]
        return outputs

    def _stock(self, entry: Entry, flows: list[Flow], **kwargs: Any) -> Flow:
        layer = self._once(entry, self.upgrade.layer)
        kind, x, mask = type(layer).__name__, flows[0], flows[0].mask
        masks = [each.mask for each in flows if each.mask is not None]
        if masks and kind == "Softmax" and self.writer.number >= (2, 4):
            raise entry.refusal(
                "gets a mask, which different releases of Keras applied in different ways"
            )
        if masks and kind in ATTENTION:
            kwargs["mask"] = [each.mask for each in flows[:2]]
        if masks and kind == "GlobalAveragePooling1D":
            kwargs["mask"] = mask
        y = self._called(entry, layer, flows, **kwargs)
        if entry.makes_masks and not entry.parts:
            mask = ops.not_equal(x.exact, getattr(layer, "mask_value", 0))
            mask = ops.any(mask, axis=-1) if kind == "Masking" else mask
            return Flow(y, mask, (mask,))
        if kind in ATTENTION:
            return Flow(y, mask, () if mask is None else (mask,))
        if masks and kind in MERGES:
            return Flow(y, _merged_mask(entry, layer, flows, masks))
        drops_mask = entry.kind == "ReLU" and self.writer.relu_drops_masks
        return Flow(y, mask if kind in PASS_MASKS and not drops_mask else None)

    def _custom(self, entry: Entry, flows: list[Flow], **kwargs: Any) -> list[Flow]:
        layer = self._once(entry, self.upgrade.custom_layer)
        inputs, masks = [each.exact for each in flows], [each.mask for each in flows]
        x, mask = (each if len(flows) > 1 else each[0] for each in (inputs, masks))
        is_masked = any(each is not None for each in masks)
        is_function = isinstance(layer, keras.layers.Lambda)
        takes_mask = "mask" in layer.call_signature_parameters
        if is_masked and (internals.lambda_takes_mask(layer) if is_function else takes_mask):
            kwargs["mask"] = mask
        outputs = tree.flatten(self._called(entry, layer, flows, **kwargs))
        is_dropped = entry.kind.endswith("Lambda") and not entry.config.get("mask")
        if is_masked and entry.kind == "Lambda" and not (is_dropped or layer.supports_masking):
            raise entry.refusal(
                "has a `mask` function, which its replacement in `custom_objects` lacks",
                "Replace it with `keras.layers.Lambda(function, mask=...)`.",
            )
        keeps_mask = layer.supports_masking and not is_dropped
        made = tree.flatten(layer.compute_mask(x, mask) if keeps_mask else None)
        made = made if len(made) == len(outputs) else made[:1] * len(outputs)
        return [Flow(y, m, () if m is None else (m,)) for y, m in zip(outputs, made, strict=True)]

    def _recurrent(self, entry: Entry, flows: list[Flow], **kwargs: Any) -> list[Flow]:
        layer = self._once(
            entry, lambda _: recurrent.make_layer(entry, self.upgrade, self.has_masks)
        )
        with self.weights.building(entry, layer):
            results = recurrent.call(entry, layer, flows, self.writer, **kwargs)
        directions = recurrent.directions(entry, layer)
        self.weights.takers[entry] = [Taker.of(*each, self.writer) for each in directions]
        return results

    def _crf(self, entry: Entry, x: Flow) -> Flow:
        is_masked = x.mask is not None
        layers = self._once(entry, lambda _: contrib_crf.ContribCRF(entry, self.upgrade, is_masked))
        if is_masked != layers.is_masked:
            raise entry.refusal("is called both with a mask and without one")
        with self.weights.building(entry, layers.dense), self.weights.building(entry, layers.crf):
            y = layers(x)
        self.weights.takers[entry] = [layers.taker()]
        return y

    def _time_distributed(self, entry: Entry, x: Flow, **kwargs: Any) -> list[Flow]:
        (inner,) = entry.parts
        is_nested = x.mask is not None and x.mask.ndim > 2
        if not (is_nested or inner.makes_masks):
            layer = self._once(entry, lambda _: self._for_each_step(entry, x))
            return [Flow(y, x.mask) for y in tree.flatten(layer(x.exact, **kwargs))]
        if x.tensor.shape[0] is not None or self.writer.version == "2.1.6-tf":
            raise entry.refusal(
                "uses masks, which Keras treated differently in tf.keras 2.1.6 and with a fixed "
                "batch size",
                "Load it in Keras 2.2 or later, with a batch size of None, and save it again.",
            )
        gives_mask = is_nested and self.writer.distributes_masks
        rows = Flow(StepsAsRows()(x.exact), StepsAsRows()(x.mask) if gives_mask else None)
        (y,) = self.call(inner, [rows], **kwargs)
        steps = StepsAsRows()(y.exact, like=x.exact)
        if not self.writer.distributes_masks:
            return [Flow(steps, x.mask)]
        if y.mask is not None:
            return [Flow(steps, StepsAsRows()(y.mask, like=x.exact))]
        return [Flow(steps, None if x.mask is None else _any_after_time(x.mask))]

    def _for_each_step(self, entry: Entry, x: Flow) -> TimeDistributedFF:
        (inner,) = entry.parts
        step = keras.Input(x.tensor.shape[2:], dtype=x.tensor.dtype)
        outputs = [each.exact for each in self.call(inner, [Flow(step)])]
        model = keras.Model(step, outputs if len(outputs) > 1 else outputs[0])
        is_one_layer = model.operations[1:] == model.layers[1:2]
        layer = model.layers[1] if is_one_layer and len(model.layers) > 1 else model
        return TimeDistributedFF(
            layer, name=self.upgrade.free_name(entry.name), trainable=not entry.is_frozen
        )


def _any_after_time(mask: keras.KerasTensor) -> keras.KerasTensor:
    return ops.any(mask, axis=list(range(2, mask.ndim))) if mask.ndim > 2 else mask


def _merged_mask(entry: Entry, layer: Any, flows: list[Flow], masks: list[Any]) -> Any:
    """A step is real if it is in all inputs. Keras 3 asks that it be in any."""
    rank = flows[0].tensor.ndim
    axis = getattr(layer, "axis", -1) % rank
    if any(mask.ndim != rank - 1 for mask in masks) or (
        axis < rank - 1 and len(masks) < len(flows)
    ):
        raise entry.refusal("joins masks that do not line up")
    return reduce(ops.logical_and, masks) if axis == rank - 1 else ops.concatenate(masks, axis)
