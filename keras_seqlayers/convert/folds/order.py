"""The folds, in the order in which they run.

Each takes a graph's outputs and gives outputs that compute the same. One that cannot prove its
case leaves the values as they are.
"""

from collections.abc import Callable, Iterable

from keras_seqlayers.convert.folds.expand import draw_outside_conds, share_draws, spell_out
from keras_seqlayers.convert.folds.native import use_layers
from keras_seqlayers.convert.folds.sequences import Backwards, absorb_lengths
from keras_seqlayers.convert.folds.unrolled import roll_up, use_cells
from keras_seqlayers.convert.folds.views import sink_views
from keras_seqlayers.convert.folds.weights import absorb_rearrangements, settle_trainable
from keras_seqlayers.convert.symbolic import build
from keras_seqlayers.convert.symbolic.values import Value

Fold = Callable[[list[Value]], list[Value]]


def simplify(outputs: list[Value]) -> list[Value]:
    """Cancels views and moves lengths into LSTMs, in one sweep since each uncovers the other.

    Before: transpose(tanh(transpose(lstm(x) * sequence_mask(lengths))))
    After:  tanh(lstm(x, lengths))
    """
    return build.rewrite(outputs, lambda value: absorb_lengths(value) or sink_views(value))


def free_output_ranks(outputs: list[Value]) -> list[Value]:
    """Lets a `Squeeze` with no axes change the rank where no op comes after it.

    Before: squeeze(y), which raises if an unknown size is 1
    After:  squeeze(y, is_output=True), which drops that axis
    """
    return [y.altered(is_output=True) if y.op == "squeeze" else y for y in outputs]


def run_backwards(outputs: list[Value]) -> list[Value]:
    """Gives an LSTM the direction that the graph makes by reversing its sequence.

    Before: flip(tanh(lstm(flip(x))))
    After:  flip(tanh(lstm(x, go_backwards=True)))
    """
    backwards = Backwards(outputs)
    return build.rewrite(outputs, lambda value: backwards(value) or sink_views(value))


# These find the LSTMs, which tell the batch axis from time.
BEFORE_LAYOUT: list[Fold] = [use_cells, settle_trainable, simplify, roll_up, simplify]
# These run once the inputs and outputs have their batch axes where the model will have them.
AFTER_LAYOUT: list[Fold] = [
    simplify,
    free_output_ranks,
    absorb_rearrangements,
    draw_outside_conds,
    run_backwards,
    share_draws,
    use_layers,
    spell_out,
]


def run_folds(folds: Iterable[Fold], outputs: list[Value]) -> list[Value]:
    for fold in folds:
        outputs = fold(outputs)
    return outputs
