"""The recurrence in a TensorFlow trace that is bound for SavedModel, ONNX or LiteRT."""

from typing import Any

from keras import backend, ops

from keras_seqlayers import export
from keras_seqlayers.loops import scan_in_blocks
from keras_seqlayers.lstm import portable
from keras_seqlayers.lstm.equations import Cell, Form, State, select
from keras_seqlayers.lstm.wanted import Wanted
from keras_seqlayers.packing import Packing
from keras_seqlayers.types import Tensor


def run(
    cell: Cell, x: Tensor, real: Tensor | None, state: State, wanted: Wanted
) -> tuple[Tensor | None, State]:
    """`portable.run`, with no more in its loop than the caller needs."""
    export.refuse_old_opset()
    cleared = portable.cleared(x, real)
    if real is not None and wanted.sequence and not wanted.final_c:
        # Moving the steps once costs less than choosing at each whether to hold the state.
        y, final = _packed(cell, cleared, real, state)
    else:
        y, final = _loop(cell, cleared, real, state, wanted.sequence)
    if export.target() is not export.Target.ONNX or not _suits_onnx(cell):
        return y, final
    from keras_seqlayers.lstm import onnx_op

    return onnx_op.offer(cell, x, real, state, ops.zeros((0,)) if y is None else y, final, wanted)


def _packed(cell: Cell, x: Tensor, real: Tensor, state: State) -> tuple[Tensor, State]:
    """The final `c` is not computed."""
    packing = Packing(real)
    y, _ = _loop(cell, packing.to_front(x), None, state, keeps_steps=True)
    y = ops.concatenate([y, ops.stack([state.h, ops.zeros_like(state.h)])])
    steps = ops.shape(x)[0]
    last = packing.take(y, ops.where(packing.lengths > 0, packing.lengths - 1, steps))
    return packing.to_places(y, padding_from=steps + 1), state._replace(h=last)


def _loop(cell: Cell, x: Tensor, real: Tensor | None, state: State, keeps_steps: bool) -> Any:
    advance, steps = portable.stepper(cell, x, real)
    final, hs = scan_in_blocks(advance, state, steps, lambda each: [each.h] * keeps_steps)
    return select(real, hs[0]) if keeps_steps else None, final


def _suits_onnx(cell: Cell) -> bool:
    """Its op's `clip` bounds the pre-activations, and ONNX Runtime has the op in float32 alone."""
    is_single = backend.standardize_dtype(cell.kernel.dtype) == "float32"
    return is_single and cell.form == Form() and cell.recurrent_keep is None
