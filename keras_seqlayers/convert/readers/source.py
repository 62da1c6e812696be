"""One description of a model, whichever format it came in."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_seqlayers.convert.errors import GraphImportError, OptionsNeededError
from keras_seqlayers.convert.graph.nodes import Graph
from keras_seqlayers.convert.graph.tracing import VARIABLE_OPS
from keras_seqlayers.convert.readers import locate, memmapped, messages
from keras_seqlayers.convert.readers.checkpoints import Checkpoint
from keras_seqlayers.convert.readers.locate import Prefix
from keras_seqlayers.convert.readers.protos import decode_graph

_DEFAULT_SIGNATURES = ("serving_default", "default")  # TensorFlow Serving's, and TF-Hub's


@dataclass
class Source:
    """Every node of a file, and what else the file says about them."""

    format: str
    graph: Graph
    # By signature: its inputs and its outputs, each a dict from key to tensor name.
    signatures: dict[str, tuple[dict[str, str], dict[str, str]]] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    restore_op: str = ""
    # TensorFlow 1 describes variables by node name, TensorFlow 2 by their number as objects.
    variables: dict[str, Any] = field(default_factory=dict)
    trainable_names: set[str] | None = None
    trainable_objects: set[int] | None = None

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *exception: object) -> None:
        if self.checkpoint:
            self.checkpoint.close()


def read_source(
    source: Any, tags: str | Iterable[str] | None = None, checkpoint: Any = None
) -> Source:
    """Reads a path, or a `GraphDef`, without running anything in it."""
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise GraphImportError(f"`checkpoint` must be a path. Received: {checkpoint!r}")
    weights = None if checkpoint is None else locate.weights_at(Path(checkpoint))
    if isinstance(source, GraphDef):
        found = _from_graph("GraphDef", decode_graph(source), weights)
    elif isinstance(source, str | os.PathLike):
        try:
            found = _read_path(Path(source), tags, weights)
        except OSError as error:
            raise GraphImportError(f"Cannot be read: {error}") from None
    else:
        raise GraphImportError(
            f"`source` must be a path or a GraphDef. Received: {type(source).__name__}"
        )
    if tags is not None and "SavedModel" not in found.format:
        raise GraphImportError(f"Only a SavedModel has `tags`, and this is a {found.format}.")
    if not found.graph.nodes:
        raise GraphImportError("The graph has no nodes.")
    if weights and not any(node.op in VARIABLE_OPS for node in found.graph.nodes.values()):
        raise GraphImportError("The graph has no variables, so `checkpoint` would change nothing.")
    return found


def choose_signature(source: Source, name: str | None, needed: bool) -> tuple[dict, dict]:
    """The inputs and outputs of the named or obvious signature; empty if there is none."""
    names = list(source.signatures)
    if name is not None and name not in names:
        raise GraphImportError(f"There is no signature {name!r}. The file has: {names or 'none'}.")
    defaults = [default for default in _DEFAULT_SIGNATURES if default in names]
    if name is None and len(names) > 1 and not defaults:
        if not needed:
            return {}, {}
        raise OptionsNeededError(
            f"There are several signatures, and none is the default: {names}.",
            f"Choose one, as in signature={names[0]!r}.",
            {"signature": names[0]},
        )
    if not names and needed and source.trainable_objects is not None:
        raise GraphImportError("The SavedModel has no signature. Save it with `signatures=`.")
    return source.signatures[name or (defaults or names)[0]] if names else ({}, {})


def _read_path(path: Path, tags: str | Iterable[str] | None, weights: Prefix | None) -> Source:
    file, prefix = locate.locate(path)
    if regions := memmapped.find_regions(file):
        return Source("memory-mapped graph", memmapped.read_package(file, regions))
    messages.refuse_stand_ins(file)
    message = messages.read_model_message(file)
    if isinstance(message, SavedModel):
        meta = _tagged(message, tags)
        version = 2 if meta.HasField("object_graph_def") else 1
        prefix = weights or Prefix(file.parent / "variables", "variables")
        return _from_meta_graph(f"TensorFlow {version} SavedModel", meta, prefix)
    if isinstance(message, MetaGraphDef):
        return _from_meta_graph("checkpoint", message, weights or prefix or locate.prefix_of(file))
    found = _from_graph("frozen graph", decode_graph(message), weights)
    if weights:
        return found
    if found.restore_op and (prefix := prefix or locate.latest_beside(file)):
        return _from_graph("checkpoint", found.graph, prefix)
    if prefix:
        raise locate.no_graph(prefix)
    return found


def _from_graph(format: str, graph: Graph, weights: Prefix | None) -> Source:
    # Training also writes its graph bare, as graph.pbtxt, with a saver that has standard names.
    savers = ["", *(name for name in graph.nodes if name.endswith("/restore_all"))]
    if weights:
        return Source("checkpoint", graph, checkpoint=Checkpoint(weights), restore_op=savers[-1])
    return Source("graph without weights" if savers[-1] else format, graph, restore_op=savers[-1])


def _tagged(saved_model: Any, tags: str | Iterable[str] | None) -> Any:
    by_tags = {frozenset(meta.meta_info_def.tags): meta for meta in saved_model.meta_graphs}
    if tags is None and len(by_tags) == 1:
        return saved_model.meta_graphs[0]
    if tags is None:  # in a TF-Hub module, the graph for inference is the one without tags
        is_module = frozenset() in by_tags and frozenset(["serve"]) not in by_tags
        wanted = frozenset([] if is_module else ["serve"])
    else:
        wanted = frozenset(tags.split(",") if isinstance(tags, str) else tags) - {""}
    if wanted in by_tags:
        return by_tags[wanted]
    choices = [sorted(found) for found in by_tags]
    cause = f"No graph has the tags {sorted(wanted)}. The file has: {choices}."
    if tags is None and choices:
        raise OptionsNeededError(cause, "Pass one of them as `tags`.", {"tags": choices[0]})
    raise GraphImportError(cause)


def _from_meta_graph(format: str, meta: Any, prefix: Prefix) -> Source:
    source = Source(format, decode_graph(meta.graph_def), checkpoint=Checkpoint(prefix))
    source.restore_op = meta.saver_def.restore_op_name.partition(":")[0]
    source.signatures = {
        name: (_tensor_names(signature.inputs), _tensor_names(signature.outputs))
        for name, signature in sorted(meta.signature_def.items())
        if not name.startswith("__")  # initialisers
    }
    source.variables = _variables(meta, "variables")
    if source.variables:
        source.trainable_names = set(_variables(meta, "trainable_variables"))
    if meta.HasField("object_graph_def"):
        objects = enumerate(meta.object_graph_def.nodes)
        source.trainable_objects = {number for number, saved in objects if saved.variable.trainable}
    return source


def _tensor_names(infos: Any) -> dict[str, str]:
    """A signature has no order, so keys are sorted, "output_2" before "output_10"."""
    keys = sorted(infos, key=lambda key: re.sub(r"\d+", lambda digits: digits[0].zfill(20), key))
    return {key: infos[key].name for key in keys if infos[key].name}


def _variables(meta: Any, collection: str) -> dict[str, Any]:
    listed = meta.collection_def[collection].bytes_list.value
    found = filter(None, (messages.parse_binary(data, VariableDef) for data in listed))
    return {variable.variable_name.partition(":")[0]: variable for variable in found}
