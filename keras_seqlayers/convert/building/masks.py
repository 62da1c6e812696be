"""Where Keras masks flow.

An LSTM with lengths puts a mask on its output. Following that to the model's output lets a loss
ignore padding, but the graph had no such mask, so no layer whose numbers it would change gets it.
"""

from typing import NamedTuple

from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.axes import Place
from keras_seqlayers.convert.symbolic.equalities import equal_symbols
from keras_seqlayers.convert.symbolic.following import Track, destination
from keras_seqlayers.convert.symbolic.values import ABSENT, Value, give_name, walk

_ROWS_AND_STEPS = (Place(0), Place(1))
_PASS_MASKS_ON = ("Dense", "Dropout")
_RECURRENT = ("BlockLSTM", "Bidirectional")


class LengthMask(NamedTuple):
    lengths: Value
    reversed: bool
    carrier: Value | None  # the argument that it came with


def place_masks(outputs: list[Value]) -> tuple[list[Value], dict[Value, LengthMask]]:
    """The outputs with a `copy` wherever a mask must end, and each value's mask."""
    masks: dict[Value, LengthMask] = {}

    def follow(value: Value) -> Value | None:
        if value.op == "layer":
            args = [
                _unmasked(arg) if arg in masks and not _accepts(value, masks[arg]) else arg
                for arg in value.args
            ]
            return value.altered(args)
        if mask := _mask_of(value, masks):
            masks[value] = mask
        return None

    return [_masked_again(y, masks) for y in build.rewrite(outputs, follow)], masks


def _masked_again(output: Value, masks: dict[Value, LengthMask]) -> Value:
    """The output with the mask of the last sequence before it, if it has just those steps."""
    if output.rank != 3 or output in masks:
        return output
    reached = walk([output], lambda value: () if value in masks else value.args)
    carriers = [value for value in reached if value in masks]
    if (
        len({masks[value].lengths for value in carriers}) != 1
        or any(masks[x].reversed or x.shape[:2] != output.shape[:2] for x in carriers)
        or any(value.op == "flip" or value.scopes for value in reached)
    ):
        return output
    if _has_moved_the_steps(output, reached, carriers):
        return output
    masked = give_name(build.make("beside", output, carriers[0]), output.name)
    masks[masked] = masks[carriers[0]]._replace(carrier=carriers[0])
    return masked


def _has_moved_the_steps(output: Value, reached: list[Value], carriers: list[Value]) -> bool:
    """Whether axis 1 only has their size."""
    if any(value.op == "input" for value in reached):  # which may bring steps of its own there
        return False
    steps = Track(reached, dict.fromkeys(carriers, 1), equal_symbols(reached, []))
    return isinstance(place := steps.places.get(output), Place) and place != Place(1)


def _unmasked(x: Value) -> Value:
    return give_name(build.make("copy", x), f"{x.name}/unmasked")


def _accepts(layer: Value, mask: LengthMask) -> bool:
    if layer.data.kind in _RECURRENT:
        return mask[:2] == (layer.args[1], False)
    return layer.data.kind in _PASS_MASKS_ON


def _mask_of(value: Value, masks: dict[Value, LengthMask]) -> LengthMask | None:
    if value.rank != 3 or value.scopes:
        return None
    if value.op == "item" and value.args[0].op == "layer":
        layer = value.args[0]
        if layer.data.kind in _RECURRENT and layer.args[1] is not ABSENT:
            return LengthMask(layer.args[1], layer.data.config.get("go_backwards", False), None)
        return masks.get(layer.args[0])
    for index, arg in enumerate(value.args if value.op != "copy" else ()):
        is_carrier = arg in masks and arg.shape[:2] == value.shape[:2]
        if is_carrier and all(destination(value, index, x) == x for x in _ROWS_AND_STEPS):
            return masks[arg]._replace(carrier=arg)
    return None
