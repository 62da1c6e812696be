"""The entries of a zip, and the big-endian values that Java wrote into them."""

import math
import zipfile
from pathlib import Path
from typing import Any, Literal

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError, RefusedError

CONFIGURATION, COEFFICIENTS, NORMALIZER = "configuration.json", "coefficients.bin", "normalizer.bin"
_PREPROCESSOR = "preprocessor.bin"
# Trained weights hardly compress, so a large entry that does is no model.
_LARGEST_RATIO = 100
_ALWAYS_READ = 2**24
_COUNT_TYPES = {
    **dict.fromkeys(["HEAP", "DIRECT", "JAVACPP"], ">i4"),
    **dict.fromkeys(["LONG_SHAPE", "MIXED_DATA_TYPES"], ">i8"),
}
_VALUE_TYPES = {"INT": ">i4", "LONG": ">i8", "HALF": ">f2", "FLOAT": ">f4", "DOUBLE": ">f8"}
_JAVA_OBJECT = b"\xac\xed"


def read_entries(path: Path) -> dict[str, bytes]:
    """Those entries that affect predictions, by name."""
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if missing := [name for name in (CONFIGURATION, COEFFICIENTS) if name not in names]:
            raise GraphImportError(
                f"The zip has no {' and no '.join(missing)}, so it is not a Deeplearning4j model. "
                "Save one with `ModelSerializer.writeModel`. If the zip holds a model of another "
                "kind, unpack it and import that."
            )
        wanted = (CONFIGURATION, COEFFICIENTS, NORMALIZER, _PREPROCESSOR)
        size = path.stat().st_size
        entries = {name: _unpacked(archive, name, size) for name in wanted if name in names}
    for name in NORMALIZER, _PREPROCESSOR:
        if name in entries and (name == _PREPROCESSOR or entries[name].startswith(_JAVA_OBJECT)):
            raise GraphImportError(
                f"The entry {name} is a serialised Java object, which is never loaded, and the "
                "model expects data that this object has prepared. Delete the entry from a copy of "
                "the zip, and prepare the data in the same way yourself."
            )
    return entries


def _unpacked(archive: zipfile.ZipFile, name: str, zip_size: int) -> bytes:
    entry = archive.getinfo(name)
    packed = min(entry.compress_size, zip_size)
    limit = _ALWAYS_READ if name == CONFIGURATION else max(_ALWAYS_READ, _LARGEST_RATIO * packed)
    if entry.file_size > limit:
        raise GraphImportError(
            f"The entry {name} declares {entry.file_size} bytes and is packed into {packed}, which "
            "is not plausible for a model. If it is one, pack the zip again without compression."
        )
    # The other methods unpack without regard to the size that is asked for.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise GraphImportError(
            f"The entry {name} is compressed by a method that Deeplearning4j does not read. Pack "
            "the zip again with the usual one, deflate."
        )
    with archive.open(entry) as stream:
        return stream.read(entry.file_size)


class JavaStream:
    """Reads what a `DataOutputStream` wrote. No count is trusted beyond the bytes at hand."""

    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def values(self, dtype: str, count: int) -> np.ndarray:
        end = self.position + count * np.dtype(dtype).itemsize
        if count < 0 or end > len(self.data):
            raise ValueError(f"it declares {count} values, and does not hold as many")
        values = np.frombuffer(self.data, dtype, count, self.position)
        self.position = end
        return values

    def number(self, dtype: str) -> Any:
        return self.values(dtype, 1).item()

    def text(self) -> str:
        return self.values("u1", self.number(">u2")).tobytes().decode()

    def vector(self) -> np.ndarray:
        """An ND4J array with at most one axis longer than 1."""
        rank, *rest = self._buffer()[:64].tolist()
        sizes, values = rest[:rank], self._buffer()
        if math.prod(sizes) != values.size or sum(size > 1 for size in sizes) > 1:
            raise ValueError(f"an array of shape {sizes} is not a vector of {values.size} values")
        return values

    def _buffer(self) -> np.ndarray:
        count = self.number(_COUNT_TYPES[self.text()])
        if (kind := self.text()) not in _VALUE_TYPES:
            raise GraphImportError(
                f"The zip holds an array of type {kind[:40]!r}, which is not supported. Save the "
                "model again after `convertDataType(DataType.FLOAT)`."
            )
        return self.values(_VALUE_TYPES[kind], count)


class Parameters:
    """The one vector of all weights, from which each layer in turn takes its own."""

    def __init__(self, vector: np.ndarray) -> None:
        self.unread = vector

    def take(self, *shape: int, order: Literal["C", "F"] = "F") -> np.ndarray:
        if not 0 < (count := math.prod(shape)) <= self.unread.size or min(shape) < 1:
            raise RefusedError(
                f"it declares weights of shape {shape}, and {COEFFICIENTS} has "
                f"{self.unread.size} values left. Get a whole copy of the file."
            )
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken.reshape(shape, order=order).astype("float32")
