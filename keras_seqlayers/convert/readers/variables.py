"""Which value of the checkpoint belongs to which variable, and whether it trains."""

import functools

import numpy as np

from keras_seqlayers.convert.errors import GraphImportError, WeightsNeededError
from keras_seqlayers.convert.graph.nodes import Graph, Node, Ref, const_node, shape_fits
from keras_seqlayers.convert.graph.tracing import CANONICAL_OPS
from keras_seqlayers.convert.readers.source import Source

_RESTORE_OPS = ("Restore", "RestoreSlice", "RestoreV2")


class StoredVariables:
    """Learns the checkpoint's keys by reading the saver's nodes, without running them.

    A key need not be the variable's name: savers can rename, and TensorFlow 2 uses object paths.
    The graph must have its function calls inlined.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.keys: dict[str, tuple[str, str]] = {}
        self.values: dict[Ref, np.ndarray] = {}  # all that were read, by address
        # For a variable of cuDNN's, the tensor that the saver makes of the canonical ones.
        self.conversions: dict[str, Ref] = {}
        graph = source.graph
        if source.restore_op in graph.nodes:
            for node in graph.upstream([Ref(source.restore_op)], controls=True):
                if node.op in ("Assign", "AssignVariableOp"):
                    target, value = (graph.origin(ref) for ref in node.inputs)
                    if entry := _restored(graph, value):
                        self.keys[target.node] = entry
                    elif graph.nodes[value.node].op in CANONICAL_OPS:
                        self.conversions[target.node] = value

    def restored(self, ref: Ref) -> tuple[str, np.ndarray] | None:
        """The key and the value, if a tensor is one that a restore op reads."""
        entry = _restored(self.source.graph, ref)
        return (entry[0], self._read(entry[0], *entry)) if entry else None

    def holds(self, variable: Node) -> bool:
        """Whether a variable was saved."""
        checkpoint = self.source.checkpoint
        return checkpoint is not None and checkpoint.holds(self._entry(variable.name)[0])

    def as_const(self, variable: Node) -> Node:
        key, part = self._entry(variable.name)
        value, attrs = self._read(variable.name, key, part), variable.attrs
        const = const_node(
            variable.name, value.astype(object) if value.dtype.kind == "S" else value
        )
        # The oldest variable op writes an unknown shape as that of a scalar.
        declared = attrs["shape"] or None if variable.op == "Variable" else attrs["shape"]
        if const.dtypes != [attrs["dtype"]] or not shape_fits(value.shape, declared):
            raise GraphImportError(
                f"The checkpoint is not this graph's: {key!r} is {value.dtype} {value.shape} "
                f"there, and {attrs['dtype']} {attrs['shape']} in the graph."
            )
        self.values[self.source.graph.in_file(Ref(variable.name))] = const.attrs["value"]
        const.trainable = self.is_trainable(variable) is not False
        return const

    def is_trainable(self, variable: Node) -> bool | None:
        """`None` if the file does not say."""
        source = self.source
        if "float" not in variable.attrs["dtype"]:
            return False
        if source.trainable_objects is not None and variable.name in self.keys:
            return self._object_ids.get(self.keys[variable.name][0]) in source.trainable_objects
        return None if source.trainable_names is None else variable.name in source.trainable_names

    @functools.cached_property
    def _object_ids(self) -> dict[str, int]:
        return self.source.checkpoint.object_ids() if self.source.checkpoint else {}

    def _read(self, name: str, key: str, part: str) -> np.ndarray:
        if self.source.checkpoint is None:
            raise WeightsNeededError(
                f"{name!r} is a variable, and a {self.source.format} holds no value for it."
            )
        return self.source.checkpoint.read(key, part)

    def _entry(self, name: str) -> tuple[str, str]:
        """The key and the slice."""
        if name in self.keys:
            return self.keys[name]
        described = self.source.variables.get(name)
        if described is None or not (part := described.save_slice_info_def).full_name:
            return name, ""
        extents = zip(part.var_offset, part.var_shape, strict=False)
        return part.full_name, ":".join(f"{start},{size}" for start, size in extents)


def _restored(graph: Graph, ref: Ref) -> tuple[str, str] | None:
    """The key and the slice that a restore op reads for one of its outputs."""
    node = graph.nodes[ref.node]
    if node.op not in _RESTORE_OPS:
        return None
    texts = []
    for argument in node.inputs[1:]:
        listed = graph.nodes[graph.origin(argument).node].attrs.get("value")
        if not isinstance(listed, np.ndarray) or ref.port >= listed.size:
            return None
        texts.append(listed.flat[ref.port].decode(errors="replace"))
    return texts[0], "".join(texts[1:])
