"""The table itself, and the checks that its entries share."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.graph.nodes import Node
from keras_seqlayers.convert.symbolic.build import unsqueezed
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value

Translation = TypeVar("Translation", bound=Callable[..., Any])

DTYPES = ("float32", "float16", "float64", "int32", "int64", "int16", "int8", "uint8", "bool")
# Attributes that only repeat the inputs' dtypes and number, or that tune a kernel's speed.
_INERT = {
    *("T", "N", "Ta", "Tb", "Tidx", "Tindices", "Tparams", "Taxis", "Tperm", "Tshape", "Tdim"),
    *("TI", "Tlabels", "Tshift"),
    *("Tlen", "Tmultiples", "Tpaddings", "Tblock_shape", "Tcrops", "Tindex", "Tk", "Index", "SrcT"),
    *("U", "index_type", "shape_type", "grad_a", "grad_b", "grad_x", "grad_y", "use_cudnn_on_gpu"),
}
# If a `Squeeze` before one of these drops more axes than usual, that is harmless or an error.
_FIX_THE_RANK = {
    *("Reshape", "Transpose", "EnsureShape", "MatMul", "Conv2D", "MaxPool", "AvgPool"),
    *("BlockLSTM", "BlockLSTMV2", "LSTMBlockCell"),
}


@dataclass(frozen=True)
class Op:
    """`translate` takes a node's inputs by position, and the attributes it reads by keyword."""

    translate: Callable[..., Any]
    reads: frozenset[str]
    ignores: frozenset[str]
    takes_lists: bool

    def check(self, node: Node) -> None:
        if unknown := sorted(node.attrs.keys() - self.reads - self.ignores - _INERT):
            raise RefusedError(f"its attribute {unknown[0]!r} is not understood")

    def __call__(self, node: Node, inputs: Sequence[Any], name: str) -> list[Any]:
        are_tensors = all(isinstance(x, Value) for x in inputs)
        require(are_tensors or self.takes_lists, "it takes a tensor list for a tensor")
        attrs = {"name": name} | node.attrs
        inputs = list(map(unsqueezed, inputs)) if node.op in _FIX_THE_RANK else inputs
        result = self.translate(*inputs, **{key: attrs[key] for key in self.reads & attrs.keys()})
        return result if isinstance(result, list) else [result]


OPS: dict[str, Op] = {}


def op(*names: str, ignores: Sequence[str] = ()) -> Callable[[Translation], Translation]:
    """Enters a function in the table. It refuses what it cannot translate with `require`."""

    def enter(translate: Translation) -> Translation:
        parameters = inspect.signature(translate).parameters.values()
        reads = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        positional = (p.annotation for p in parameters if p.kind is not p.KEYWORD_ONLY)
        takes_lists = any(kind not in (Value, Value | None) for kind in positional)
        for name in names:
            if name in OPS:
                raise ValueError(f"The op {name!r} already has a translation.")
            OPS[name] = Op(translate, reads, frozenset(ignores), takes_lists)
        return translate

    return enter


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise RefusedError(reason)


def one_of(name: str, value: Any, *allowed: Any) -> None:
    require(value in allowed, f"its {name} is {value!r}, and only {list(allowed)} can be imported")


def dims(value: Value, what: str) -> list[Dim]:
    """The elements of an input that may depend on shapes, but not on data."""
    require(value.op == "constant", f"its {what} depends on the data, not on shapes alone")
    return value.data.ravel().tolist()


def integers(value: Value, what: str) -> list[int]:
    """The elements of an input that must be a constant."""
    require(value.op == "constant" and value.data.dtype != object, f"its {what} is not a constant")
    return value.data.ravel().tolist()


def integer(value: Value, what: str) -> int:
    numbers = integers(value, what)
    require(len(numbers) == 1, f"its {what} is not one number")
    return numbers[0]


def axis_in(axis: Value | int, rank: int) -> int:
    """An axis, counted from the front."""
    number = integer(axis, "axis") if isinstance(axis, Value) else axis
    require(-rank <= number < rank, f"its axis {number} is out of range for rank {rank}")
    return number % rank
