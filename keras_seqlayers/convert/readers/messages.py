"""Bytes to a protocol buffer. The content tells which kind it is, since suffixes often lie."""

import json
import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.graph import limits

_MAX_MESSAGE_BYTES = 2**31  # a limit of protocol buffers themselves
_FIRST_FIELD = re.compile(r"(?:\s|#[^\n]*\n)*+(\w+)\s*[:{<]")
# By the pattern that a file starts with. A checkpoint's shard is raw numbers, so none is short.
_LOOKALIKES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model. Fetch it with `git lfs pull`",
    rb"\n*<!DOCTYPE": "a web page, not the model. Download the raw file",
    rb"\x89HDF": "an HDF5 file, not a TensorFlow graph. Use `import_model`",
    rb".{4}TFL3": "a TensorFlow Lite model, not a TensorFlow graph",
    rb"PK\x03\x04": "a zip archive. Unpack it; or, if Deeplearning4j wrote it, use `import_model`",
    rb".{257}ustar(  )?\x00|.{148}[0-7]{6}\x00 ": "a tar archive. Unpack it first",
    rb"\x1f\x8b\x08": "a gzip archive. Unpack it first",
    rb"BZh[1-9]1AY&SY": "a bzip2 archive. Unpack it first",
    rb"\xfd7zXZ\x00": "an xz archive. Unpack it first",
    rb"\x5d\x00\x00..\xff{8}": "an LZMA archive. Unpack it first",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive. Unpack it first",
    rb"\x04\x22\x4d\x18": "an LZ4 archive. Unpack it first",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive. Unpack it first",
    rb"Rar!\x1a\x07": "a RAR archive. Unpack it first",
}


def refuse_stand_ins(path: Path) -> None:
    """Explains the files that people get in place of the one that they meant to download."""
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise GraphImportError(f"{path.name} is empty.")
    for start, what in _LOOKALIKES.items():
        if re.match(start, head, re.DOTALL):
            raise GraphImportError(f"{path.name} is {what}.")


def as_text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def parse_text(text: str, message: Any) -> Any:
    try:
        return text_format.Parse(text, message)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise GraphImportError(
            f"The text is not a valid {message.DESCRIPTOR.name}: {str(error)[:300]}"
        ) from None


def parse_binary(data: Any, kind: Any) -> Any:
    """The message, or `None` if the bytes are not one of that kind."""
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None


def read_model_message(path: Path) -> Any:
    """The `GraphDef`, `MetaGraphDef` or `SavedModel` in a binary or text file."""
    if path.stat().st_size > _MAX_MESSAGE_BYTES:
        raise GraphImportError(f"{path.name} is over 2 GiB, which no TensorFlow graph can be.")
    data = path.read_bytes()
    first = _FIRST_FIELD.match(as_text(data[:65536]))
    for kind in (GraphDef, SavedModel, MetaGraphDef):
        if first and first[1] in kind.DESCRIPTOR.fields_by_name:
            text = as_text(data)
            limits.check_node_count(text.count("node {"))
            return parse_text(text, kind())
    for kind in (GraphDef, SavedModel, MetaGraphDef):
        message = parse_binary(data, kind)
        if message is not None and _holds_nodes(message):
            return message
    raise GraphImportError(
        f"{path.name} is truncated, damaged or not a TensorFlow model: it does not parse as a "
        "GraphDef, a MetaGraphDef, a SavedModel or a memory-mapped package. Files of other "
        "formats, such as ONNX and PyTorch, cannot be imported."
    )


def _holds_nodes(message: Any) -> bool:
    if isinstance(message, SavedModel):
        return any(map(_holds_nodes, message.meta_graphs))
    nodes = (message if isinstance(message, GraphDef) else message.graph_def).node
    return bool(nodes) and bool(nodes[0].name) and nodes[0].op.isidentifier()
