"""Calls a recurrent layer so that masked steps hold what they did in the file's Keras."""

from typing import Any

import keras
from keras import ops, tree

from keras_seqlayers.convert.keras_h5.configs import Upgrade
from keras_seqlayers.convert.keras_h5.entries import RECURRENT, Entry
from keras_seqlayers.convert.keras_h5.flow import Flow
from keras_seqlayers.convert.keras_h5.writer import Writer
from keras_seqlayers.layers.bidirectional import Bidirectional
from keras_seqlayers.layers.block_lstm import BlockLSTM
from keras_seqlayers.layers.mask_zero import MaskZero

_MERGES = {
    "concat": keras.layers.Concatenate,
    "sum": keras.layers.Add,
    "mul": keras.layers.Multiply,
    "ave": keras.layers.Average,
}


def make_layer(entry: Entry, upgrade: Upgrade, has_masks: bool) -> keras.Layer:
    if entry.kind != "Bidirectional":
        layer = upgrade.layer(entry)
        if isinstance(layer, BlockLSTM) or not has_masks:
            return layer
        return MaskZero(layer, None, name=upgrade.free_name(f"{entry.name}_masked"))
    if others := [part for part in entry.parts if part.kind not in RECURRENT]:
        raise entry.refusal(f"holds a layer that is not known, {others[0].kind}")
    if entry.parts[0].is_frozen != entry.parts[-1].is_frozen:
        raise entry.refusal("has one frozen direction", "Make both trainable, and save it again.")
    forward = upgrade.layer(entry.parts[0])
    backward = upgrade.layer(entry.parts[-1], "backward_", go_backwards=not forward.go_backwards)
    # Each direction repeats its own outputs at masked steps, so that they are merged afterwards.
    repeats = has_masks and forward.return_sequences and not upgrade.writer.zeroes_both_ways
    merge_mode = None if repeats else entry.config["merge_mode"]
    options = {"name": upgrade.free_name(entry.name), "trainable": not entry.is_frozen}
    return Bidirectional(forward, merge_mode, backward, **options)


def directions(entry: Entry, layer: Any) -> list[tuple[Entry, keras.Layer]]:
    if entry.kind == "Bidirectional":
        return [(entry.parts[0], layer.forward_layer), (entry.parts[-1], layer.backward_layer)]
    return [(entry, layer.layer if isinstance(layer, MaskZero) else layer)]


def call(entry: Entry, layer: Any, flows: list[Flow], writer: Writer, **kwargs: Any) -> list[Flow]:
    x, states = flows[0], [state.exact for state in flows[1:]]
    mask, (own, first), count = x.mask, directions(entry, layer)[0], len(directions(entry, layer))
    kwargs |= {"initial_state": states} if states else {}
    kwargs |= {} if mask is None else {"mask": mask}
    outputs = tree.flatten(layer(x.tensor if x.is_masked_in_place else x.exact, **kwargs))
    sequences = 2 if count == 2 and layer.merge_mode is None else 1
    # A masked step holds zeros, or else the output before it. See `Writer` for the first one.
    zeroes = own.config.get("zero_output_for_mask") or (
        count == 2 and first.return_sequences and writer.zeroes_both_ways
    )
    repeats_state = writer.repeats_state and not own.config.get("unroll")
    results = []
    for index, y in enumerate(outputs[:sequences]):
        if mask is None:
            results.append(Flow(y))
            continue
        # The outputs of a layer that runs backwards were reversed, and their mask was not.
        real = ops.flip(mask, 1) if first.go_backwards else mask
        if not first.return_sequences:
            if zeroes or (not repeats_state and (states or first.stateful)):
                y = ops.where(real[:, -1:] if zeroes else ops.any(real, 1, keepdims=True), y, 0)
            results.append(Flow(y))
            continue
        if repeats_state and first.stateful:
            raise entry.refusal(
                "is stateful and gets a mask, so that its masked steps would hold an earlier state",
                "Load it in Keras 2.3 or later, and save it again.",
            )
        own_states = states[len(states) // 2 :] if index else states
        start = own_states[:1] if repeats_state else []
        repeat = None if zeroes else ("previous", "next")[index]
        results.append(Flow(y, mask, (real, *start), repeat))
    if sequences == 2 and (mode := entry.config["merge_mode"]):
        results = [Flow(_MERGES[mode]()([each.exact for each in results]), mask)]
    return results + list(map(Flow, outputs[sequences:]))
