"""Finds what native Keras layers compute exactly.

A layer owns its weights, so it takes the place of an op only if it can take the place of every use
of them. It is then called once for each.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.depth import is_deep
from keras_seqlayers.convert.symbolic.recurrence import FINAL_C, FINAL_H, LSTM, H
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, item, users_of, walk

Users = dict[Value, list[Value]]
Replacements = dict[Value, Value]

_ACTIVATIONS = ("relu", "relu6", "elu", "selu", "tanh", "sigmoid", "softplus", "softsign")


@dataclass(frozen=True, eq=False)
class LayerRecipe:
    """A layer to make: its class's name, its options, and its weights in TensorFlow's layout."""

    kind: str
    name: str  # of the TensorFlow node or variable whose scope names the layer
    config: dict[str, Any] = field(default_factory=dict)
    weights: Sequence[Value] = ()
    parts: Sequence["LayerRecipe"] = ()

    def call(self, original: Value, *args: Value) -> Value:
        return Value("layer", args, params={"replaces": original.key}, data=self)

    def replacing(self, inputs: dict[Value, Value]) -> Replacements:
        """A call of this layer for each of some results, given the input that it comes from."""
        return {y: item(self.call(y, x), 0, y.shape, y.dtype) for y, x in inputs.items()}


def use_layers(outputs: list[Value]) -> list[Value]:
    """Puts native layers in place of the ops that they compute.

    Before: relu(matmul(x, w) + b)
    After:  Dense(activation="relu")(x)
    """
    layered = _with_layers(outputs, share=True)
    # A saved file cannot say that two nested models share a layer: each would load its own copy.
    return _with_layers(outputs, share=False) if is_deep(layered) else layered


def _with_layers(outputs: list[Value], *, share: bool) -> list[Value]:
    """Without `share`, a weight that has several uses is left to plain ops."""
    users = users_of(outputs)
    replacements: Replacements = {}
    lstms: list[list[Value]] = []
    for value in walk(outputs):
        if value.op == "weight" and _used_alike(value, users):
            calls = users[value]
            if len(calls) > 1 and not share:
                continue
            if calls[0].op == "lstm":
                # A layer trains all its weights or none.
                trains = {weight.params.get("trainable") for weight in calls[0].args[4:]}
                lstms += [calls] if value == calls[0].args[4] and len(trains) == 1 else []
            elif not _is_unrolled(calls):
                replacements |= _weighted(value, users)
        elif value.op == "ctc_decode":
            layer = LayerRecipe("CTCDecode", value.name, value.params).call(value, *value.args)
            replacements[value] = item(layer, 0, value.shape, value.dtype)
        elif not value.scopes and (plan := _weightless(value)):
            replacements |= plan.replacing({value: value.args[0]})
    replacements |= _recurrent([calls for calls in lstms if _owns_weights(calls, 4, users)], users)
    return build.rewrite(outputs, replace=replacements)


def _used_alike(weight: Value, users: Users) -> bool:
    uses = [(user.op, user.params, user.scopes, user.args.count(weight)) for user in users[weight]]
    return all(use == (*uses[0][:2], frozenset(), 1) for use in uses)


def _is_unrolled(calls: list[Value]) -> bool:
    """Whether uses of a weight feed each other. A layer for it would cut the model at each step."""
    return len(calls) > 1 and calls[0] in walk(calls[-1].args)


def _owns_weights(calls: list[Value], start: int, users: Users) -> bool:
    weights = calls[0].args[start:]
    return all(call.args[start:] == weights for call in calls) and all(
        weight.op == "weight" and len(users[weight]) == len(calls) for weight in weights
    )


def _weightless(value: Value) -> LayerRecipe | None:
    if value.op == "dropout":
        return LayerRecipe(
            "Dropout", value.name, {key: value[key] for key in ("rate", "noise_shape")}
        )
    if value.op in ("max_pool", "average_pool"):
        kind = "MaxPooling" if value.op == "max_pool" else "AveragePooling"
        return LayerRecipe(f"{kind}{value.rank - 2}D", value.name, value.params)
    return None


def _weighted(weight: Value, users: Users) -> Replacements:
    calls = users[weight]
    first = calls[0]
    if first.op == "take":
        return _embedding(weight, calls)
    if first.args[1:2] != (weight,) or not _owns_weights(calls, 1, users):
        return {}
    results = calls
    if first.op == "batch_norm":
        plan = LayerRecipe("BatchNormalization", weight.name, first.params, first.args[1:])
    elif linear := _linear(first, weight):
        results, plan = _with_bias_and_activation(calls, *linear, users)
    else:
        return {}
    return plan.replacing({y: call.args[0] for y, call in zip(results, calls, strict=True)})


def _embedding(table: Value, calls: list[Value]) -> Replacements:
    lookups = {call: call.args[1] for call in calls}
    if (
        table.rank != 2
        or calls[0]["axis"]
        or any(not ids.rank or ids.op == "constant" for ids in lookups.values())
    ):
        return {}
    config = {"input_dim": table.shape[0], "output_dim": table.shape[1]}
    return LayerRecipe("Embedding", f"{table.name}/", config, [table]).replacing(lookups)


def _linear(call: Value, kernel: Value) -> tuple[str, dict[str, Any]] | None:
    options = call.params | {"kernel_size": kernel.shape[:-2]}
    if call.op == "matmul" and kernel.rank == 2 and kernel.data.size:
        return "Dense", {"units": kernel.shape[1]}
    if call.op == "conv":
        groups = call.args[0].shape[-1] // kernel.shape[-2]
        return f"Conv{kernel.rank - 2}D", options | {"filters": kernel.shape[-1], "groups": groups}
    if call.op == "depthwise_conv":
        return f"DepthwiseConv{kernel.rank - 2}D", options | {"depth_multiplier": kernel.shape[-1]}
    return None


def _with_bias_and_activation(
    calls: list[Value], kind: str, config: dict[str, Any], users: Users
) -> tuple[list[Value], LayerRecipe]:
    def followers(results: list[Value]) -> list[Value]:
        """What follows each result, if one thing does and it is the same op for all."""
        found = [users[result][0] for result in results if len(users[result]) == 1]
        alike = len(found) == len(results) and all(
            f.op == found[0].op and not f.scopes for f in found
        )
        return found if alike else []

    results, weights, activation = calls, [calls[0].args[1]], None
    if (sums := followers(results)) and sums[0].op == "add":
        bias, *others = {arg for total in sums for arg in total.args}.difference(results) or [
            ABSENT
        ]
        is_bias = bias.op == "weight" and bias.shape == results[0].shape[-1:] and not others
        if (
            is_bias
            and len(users[bias]) == len(sums)
            and bias["trainable"] == weights[0]["trainable"]
        ):
            results, weights = sums, [*weights, bias]
    if (activations := followers(results)) and all(map(_is_activation, activations)):
        results, activation = activations, activations[0].op
    config = config | {"use_bias": len(weights) == 2, "activation": activation}
    return results, LayerRecipe(kind, weights[0].name, config, weights)


def _is_activation(value: Value) -> bool:
    over_features = value.op in ("softmax", "log_softmax") and value["axis"] == value.rank - 1
    return over_features or value.op in _ACTIVATIONS


def _recurrent(groups: list[list[Value]], users: Users) -> Replacements:
    """Layers for LSTMs, given the calls that share each set of weights."""
    replacements: Replacements = {}
    paired: set[Value] = set()
    for forward, backward in _pairs([calls[0] for calls in groups if len(calls) == 1], users):
        replacements |= _bidirectional(forward, backward, users)
        paired |= {forward, backward}
    for calls in groups:
        if calls[0] not in paired:
            plan, given = _lstm_plan(calls[0], _wanted(calls, users))
            for call in calls:
                lstm = LSTM.of(call)
                layer = plan.call(call, lstm.x, lstm.lengths, *_state(lstm))
                for result in users[call]:
                    index = given.index(result["index"])
                    replacements[result] = item(layer, index, result.shape, result.dtype)
    return replacements


def _wanted(calls: Sequence[Value], users: Users) -> set[int]:
    return {result["index"] for call in calls for result in users[call]}


def _lstm_plan(call: Value, wanted: set[int]) -> tuple[LayerRecipe, list[int]]:
    """A layer that gives the wanted results, and all the results that it gives, in order."""
    lstm, gates, sequences = LSTM.of(call), min(wanted) < H, min(wanted) <= H
    given = list(range(H + 1)) if gates else [H if sequences else FINAL_H]
    state = not wanted <= set(given)
    config = lstm.options | {
        "units": lstm.units,
        "use_peephole": len(lstm.weights) > 2,
        "return_sequences": sequences,
        "return_gates": gates,
        "return_state": state,
    }
    plan = LayerRecipe(
        "BlockLSTM",
        lstm.weights[0].name if "/" in lstm.weights[0].name else lstm.name,
        config,
        lstm.weights,
    )
    return plan, given + [FINAL_H, FINAL_C] * state


def _state(lstm: LSTM, spelled_out: bool = False) -> list[Value]:
    if lstm.h is not ABSENT:
        return [lstm.h, lstm.c]
    return [build.full((lstm.x.shape[0], lstm.units), 0, lstm.x.dtype)] * 2 * spelled_out


def _pairs(calls: list[Value], users: Users) -> Iterator[tuple[Value, Value]]:
    """A forward and a backward LSTM that read the same sequence, and nothing of each other."""
    by_input: dict[Any, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for call in calls:
        lstm = LSTM.of(call)
        if min(_wanted([call], users)) >= H:
            by_input[lstm.x, lstm.lengths, lstm.units][call["go_backwards"]].append(call)
    for forwards, backwards in by_input.values():
        for pair in zip(forwards, backwards, strict=False):
            states = [state for call in pair for state in _state(LSTM.of(call))]
            if set(pair).isdisjoint(walk(states)):
                yield pair


def _bidirectional(forward: Value, backward: Value, users: Users) -> Replacements:
    wanted = _wanted([forward, backward], users)
    (ahead, given), (back, _) = _lstm_plan(forward, wanted), _lstm_plan(backward, wanted)
    first, second = LSTM.of(forward), LSTM.of(backward)
    has_state = (first.h, second.h) != (ABSENT, ABSENT)
    plan = LayerRecipe("Bidirectional", "", parts=(ahead, back))
    layer = plan.call(
        forward, first.x, first.lengths, *_state(first, has_state), *_state(second, has_state)
    )

    def aligned(result: Value) -> Value:
        return build.flip(result, 1) if result.rank == 3 else result

    left, right = first.result(given[0]), second.result(given[0])
    both = build.concatenate([left, aligned(right)], left.rank - 1)
    merged = item(layer, 0, both.shape, both.dtype)
    replacements = {
        both: merged,
        left: build.cut(merged, left.rank - 1, 0, first.units),
        right: aligned(build.cut(merged, left.rank - 1, first.units, None)),
    }
    states = [lstm.result(index) for lstm in (first, second) for index in given[1:]]
    return replacements | {s: item(layer, i, s.shape, s.dtype) for i, s in enumerate(states, 1)}
