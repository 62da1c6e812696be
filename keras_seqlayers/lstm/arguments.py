"""The recurrence's arguments as the flat list of float tensors that a custom gradient needs."""

from collections.abc import Sequence

from keras import ops

from keras_seqlayers.lstm.equations import Cell, State
from keras_seqlayers.types import Tensor


class Arguments:
    """Flattens a cell, an input, a mask and a state, leaving out the tensors that are absent."""

    def __init__(self, cell: Cell, x: Tensor, real: Tensor | None, state: State) -> None:
        named = {**cell._asdict(), **state._asdict(), "x": x}
        named["real"] = None if real is None else ops.cast(real, cell.bias.dtype)
        self._form = named.pop("form")
        self._names = [name for name, tensor in named.items() if tensor is not None]
        self.tensors = [named[name] for name in self._names]

    def unpack(self, tensors: Sequence[Tensor]) -> tuple[Cell, Tensor, Tensor | None, State]:
        named = dict(zip(self._names, tensors, strict=True))
        x, state = named.pop("x"), State(named.pop("h"), named.pop("c"))
        real = named.pop("real") > 0 if "real" in named else None
        return Cell(**named, form=self._form), x, real, state

    def pack_gradients(self, weights: list[Tensor], x: Tensor, state: State) -> tuple[Tensor, ...]:
        """One gradient for each of `tensors`. Those of the mask and of dropout are None."""
        named = {**dict(zip(Cell._fields, weights, strict=False)), **state._asdict(), "x": x}
        return tuple(
            ops.cast(named[name], tensor.dtype) if name in named else None
            for name, tensor in zip(self._names, self.tensors, strict=True)
        )
