"""TensorFlow 1's TensorArrays and TensorFlow 2's tensor lists.

Neither exists in the imported model. A list is filled from the front, and what has been written
so far is kept as ordinary tensors. A TensorArray's flow value stands for its contents.
"""

from dataclasses import dataclass, replace

from keras_seqlayers.convert.errors import RefusedError
from keras_seqlayers.convert.lowering.ops.table import op, require
from keras_seqlayers.convert.symbolic import build, measured, sizes
from keras_seqlayers.convert.symbolic.constants import constant, scalar
from keras_seqlayers.convert.symbolic.patterns import range_size
from keras_seqlayers.convert.symbolic.sizes import Dim
from keras_seqlayers.convert.symbolic.values import Value

_HINTS = ("dtype", "element_dtype", "element_shape")


@dataclass(frozen=True)
class TensorList:
    size: Dim | None  # None if it is as long as what has been written
    chunks: tuple[Value, ...] = ()

    @property
    def filled(self) -> Dim:
        return sum(chunk.shape[0] for chunk in self.chunks)

    @property
    def length(self) -> Dim:
        return self.filled if self.size is None else self.size

    def extended(self, rows: Value) -> "TensorList":
        return replace(self, chunks=(*self.chunks, rows))

    def stacked(self) -> Value:
        """The contents, with zeros for the elements that were never written."""
        require(self.chunks, "it reads a list that nothing has written")
        rows, length = build.concatenate(self.chunks, 0), self.length
        if sizes.is_measured(rows.shape[0]) and not sizes.is_measured(length):
            return measured.extend(rows, length)
        return build.pad(rows, [(0, length - rows.shape[0]), *[(0, 0)] * (rows.rank - 1)])


@dataclass(frozen=True)
class LoopList(TensorList):
    """A list that a loop writes, as that loop's body sees it."""

    pending: tuple[Value, Value] | None = None  # the index and the element of this step's write

    def stacked(self) -> Value:
        raise RefusedError("it reads a list that its loop also writes")


def _sized(size: Value) -> TensorList:
    count = scalar(size)
    return TensorList(measured.size_from(size) if count is None else count)


@op(
    "TensorArrayV3",
    ignores=[*_HINTS, "clear_after_read", "identical_element_shapes", "tensor_array_name"],
)
def tensor_array(size: Value, *, dynamic_size: bool) -> list[TensorList]:
    require(not dynamic_size or scalar(size) in (0, 1), "its array has a fixed size and also grows")
    return [TensorList(None) if dynamic_size else _sized(size)] * 2


@op("TensorArrayScatterV3")
def scatter(_: TensorList, indices: Value, rows: Value, array: TensorList) -> TensorList:
    require(
        range_size(indices) is not None and not array.chunks, "it does not fill its array in order"
    )
    return array.extended(rows)


@op("TensorArrayWriteV3")
def write(_: TensorList, index: Value, element: Value, array: TensorList) -> TensorList:
    if isinstance(array, LoopList):
        require(not array.pending, "its loop writes one list twice in a step")
        return replace(array, pending=(index, element))
    require(scalar(index) == array.filled, "it does not fill its list in order")
    return array.extended(build.expand(element, 0))


@op("TensorArrayReadV3", ignores=_HINTS)
def read(_: TensorList, index: Value, array: TensorList) -> Value:
    return build.take(measured.restore(array.stacked(), 0, 0), index, 0)


@op("TensorArrayGatherV3", ignores=_HINTS)
def gather(_: TensorList, indices: Value, array: TensorList) -> Value:
    whole = range_size(indices) == array.length
    return array.stacked() if whole else build.take(array.stacked(), indices, 0)


@op("TensorArrayConcatV3", ignores=["dtype", "element_shape_except0"])
def concatenate(_: TensorList, array: TensorList) -> Value:
    rows = array.stacked()
    return build.reshape(rows, [rows.shape[0] * rows.shape[1], *rows.shape[2:]])


@op("TensorArraySizeV3")
def array_size(_: TensorList, array: TensorList) -> Value:
    return list_length(array)


@op("TensorListReserve", ignores=_HINTS)
def reserve(_: Value, size: Value) -> TensorList:
    return TensorList(None) if scalar(size) == 0 else _sized(size)


@op("EmptyTensorList", ignores=_HINTS)
def empty(*_: Value) -> TensorList:
    """Once a loop's gradient has been taken, it fills such lists, which no output needs."""
    return TensorList(None)


@op("TensorListFromTensor", ignores=_HINTS)
def from_tensor(rows: Value, _: Value) -> TensorList:
    return TensorList(None, (rows,))


@op("TensorListSetItem", ignores=[*_HINTS, "resize_if_index_out_of_bounds"])
def set_item(items: TensorList, index: Value, element: Value) -> TensorList:
    return write(items, index, element, items)


@op("TensorListGetItem", ignores=_HINTS)
def get_item(items: TensorList, index: Value, _: Value) -> Value:
    return read(items, index, items)


@op("TensorListGather", ignores=_HINTS)
def gather_items(items: TensorList, indices: Value, _: Value) -> Value:
    return gather(items, indices, items)


@op("TensorListStack", ignores=[*_HINTS, "num_elements"])
def stack(items: TensorList, _: Value) -> Value:
    return items.stacked()


@op("TensorListLength")
def list_length(items: TensorList) -> Value:
    require(
        items.size is not None or not isinstance(items, LoopList),
        "it asks for the length of a list that its loop is still adding to",
    )
    return constant(items.length)
