"""Recognises a tensor that is 1 with some probability, and otherwise 0."""

import math
from typing import NamedTuple

from keras_seqlayers.convert.graph.nodes import Node, Ref
from keras_seqlayers.convert.graph.tracing import ADD_OPS, CARRIERS, both_ways
from keras_seqlayers.convert.lowering.constants import Constants

UNIFORM_OPS = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
MOST_RATES = 64  # in one placeholder


class DropoutMask(NamedTuple):
    keep: float  # NaN if it is not a constant
    noise: Node
    threshold: Ref  # what the noise is compared with: the keep probability or the rate
    is_rate: bool
    keeps_high: bool  # whether it is the high draws that keep an element

    def keep_under(self, constants: Constants) -> float:
        value = constants.scalar(self.threshold)
        return math.nan if value is None else 1 - value if self.is_rate else value

    def keeping_draw(self) -> float:
        return 1 - self.keep / 2 if self.keeps_high else self.keep / 2


def drawn_mask(constants: Constants, ref: Ref) -> DropoutMask | None:
    node = constants.graph.producer(ref, (*CARRIERS, "Cast"))
    if node.op == "Floor" and (total := constants.graph.producer(node.inputs[0])).op in ADD_OPS:
        pairs, is_rate = both_ways(total), False
    elif node.op in ("Less", "LessEqual", "Greater", "GreaterEqual"):
        pairs, is_rate = both_ways(node)[:1], node.op.startswith("Greater")
    else:
        return None
    for random, threshold in pairs:
        if noise := _unit_noise(constants, random):
            mask = DropoutMask(math.nan, noise, threshold, is_rate, not node.op.startswith("Less"))
            return mask._replace(keep=mask.keep_under(constants))
    return None


def _unit_noise(constants: Constants, ref: Ref) -> Node | None:
    """The op that draws `ref` from [0, 1). `tf.random.uniform` adds "times 1, plus 0"."""
    node = constants.graph.producer(ref, CARRIERS)
    for ops, neutral in ((ADD_OPS, 0), (("Mul",), 1)):
        if node.op in ops and constants.scalar(node.inputs[1]) == neutral:
            node = constants.graph.producer(node.inputs[0])
    return node if node.op in UNIFORM_OPS else None
