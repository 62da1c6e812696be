"""The greedy CTC decoder, which `prepare` has joined with the op that makes its labels dense."""

from keras_seqlayers.convert.lowering.ops.table import dims, op, require
from keras_seqlayers.convert.symbolic import build, sizes
from keras_seqlayers.convert.symbolic.constants import scalar
from keras_seqlayers.convert.symbolic.patterns import as_vector
from keras_seqlayers.convert.symbolic.values import Value


@op("GreedyLabels")
def greedy_labels(
    scores: Value,
    lengths: Value,
    fill: Value,
    shape: Value | None = None,
    *,
    merge_repeated: bool,
    blank_index: int,
) -> Value:
    require(scores.rank == 3, "its scores are not (time, batch, classes)")
    classes = sizes.known(scores.shape)[2] or 0
    require(-classes <= blank_index < classes, "its blank is not one of a known number of classes")
    require(not scores.scopes, "it lies in a loop or a cond")
    options = {"blank_index": blank_index, "merge_repeated": merge_repeated}
    ids = build.make("ctc_decode", build.swap(scores), as_vector(lengths), **options)
    if shape and (width := dims(shape, "shape")[-1]) != ids.shape[1]:
        wider = build.pad(ids, [(0, 0), (0, width)], constant_values=-1)
        ids = build.sized(build.cut(wider, 1, 0, width), 1, width)
    ids = build.cast(ids, fill.dtype)
    return (
        ids if scalar(fill) == -1 else build.apply("where", build.apply("less", ids, 0), fill, ids)
    )
