"""The recurrence in a TensorFlow trace that is bound for SavedModel, ONNX or LiteRT."""

from keras import backend, ops

from keras_seqlayers import export
from keras_seqlayers.lstm import portable
from keras_seqlayers.lstm.equations import Cell, State, select
from keras_seqlayers.lstm.loop import scan_in_blocks
from keras_seqlayers.lstm.needs import Needs
from keras_seqlayers.types import Tensor


def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, needs: Needs
) -> tuple[Tensor | None, State]:
    """`portable.run`, with no more in its loop than the caller needs."""
    advance, steps = portable.stepper(cell, portable.cleared(x, real), real)
    final, hs = scan_in_blocks(advance, state, steps, lambda s: [s.h] if needs.sequence else [])
    y = select(real, hs[0]) if needs.sequence else None
    if export.target() is not export.Target.ONNX or not _suits_onnx(cell):
        return y, final
    from keras_seqlayers.lstm import onnx_op

    return onnx_op.offer(cell, x, real, state, ops.zeros((0,)) if y is None else y, final, needs)


def _suits_onnx(cell: Cell) -> bool:
    """Its op's `clip` bounds the pre-activations, and ONNX Runtime has the op in float32 alone."""
    is_single = backend.standardize_dtype(cell.kernel.dtype) == "float32"
    return is_single and cell.clip is None and cell.recurrent_keep is None
