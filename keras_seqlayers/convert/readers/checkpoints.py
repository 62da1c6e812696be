"""The values of variables. TensorFlow's checkpoint reader runs no op of the model."""

import contextlib
import functools
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from keras_seqlayers.convert.errors import GraphImportError, WeightsNeededError
from keras_seqlayers.convert.graph.tensors import evaluate
from keras_seqlayers.convert.readers.locate import Prefix
from keras_seqlayers.convert.readers.messages import parse_binary, refuse_stand_ins

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")


class Checkpoint:
    """A V1 or V2 checkpoint, opened when the first value is needed."""

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = Prefix(prefix.folder.absolute(), prefix.name)
        self._cleanup = contextlib.ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def holds(self, key: str) -> bool:
        with self._explaining():
            return key in self._shapes

    def read(self, key: str, part: str = "") -> np.ndarray:
        """A tensor, or the part of it that a saver's slice, such as "6 4 0,3:-", describes."""
        with self._explaining():
            if key not in self._shapes:
                raise GraphImportError(f"Checkpoint {self.prefix.label} has no variable {key!r}.")
            if math.prod(self._shapes[key]) > sum(path.stat().st_size for path in self._files):
                raise GraphImportError(
                    f"Checkpoint {self.prefix.label} is truncated: it is too small to hold "
                    f"{key!r}, of shape {tuple(self._shapes[key])}."
                )
            value = np.asarray(self._whole(key))
        return value[_slices(part, value.ndim)] if part else value

    def object_ids(self) -> dict[str, int]:
        """For each key of a TensorFlow 2 checkpoint, the number of the object that it restores."""
        with self._explaining():
            data = self._reader.get_tensor(_OBJECT_GRAPH) if _OBJECT_GRAPH in self._shapes else b""
        objects = parse_binary(data, TrackableObjectGraph) or TrackableObjectGraph()
        return {
            a.checkpoint_key: i for i, node in enumerate(objects.nodes) for a in node.attributes
        }

    def _whole(self, key: str) -> Any:
        if any(path.suffix == ".index" for path in self._files):
            return self._reader.get_tensor(key)
        # Only the restore op joins the partitions of a V1 file. This one is ours, and just reads.
        dtype = self._reader.get_variable_to_dtype_map()[key]
        options = {"tensor_names": [key], "shape_and_slices": [""], "dtypes": [dtype]}
        return evaluate(lambda: tf.raw_ops.RestoreV2(prefix=self._pattern, **options)[0])

    @functools.cached_property
    def _files(self) -> list[Path]:
        files = self.prefix.weight_files()
        names = {path.name for path in files}
        if not files:
            raise WeightsNeededError(
                f"The weights are missing: there is no checkpoint at {self.prefix}."
            )
        for shard in filter(None, map(_SHARD.fullmatch, sorted(names))):
            expected = {f"{shard[1]}-{i:05}-of-{shard[2]}" for i in range(int(shard[2]))}
            if shard[1].endswith(".data"):
                expected.add(f"{self.prefix.name}.index")
            if expected - names:
                raise GraphImportError(f"The checkpoint lacks its file {min(expected - names)}.")
        if names == {f"{self.prefix.name}.index"}:
            raise WeightsNeededError(f"The checkpoint lacks its shards, {self.prefix.name}.data-*.")
        for path in files:
            if path.stat().st_size or ".data-" not in path.name:  # a shard may hold nothing
                refuse_stand_ins(path)
        return files

    @functools.cached_property
    def _pattern(self) -> str:
        prefix = self.prefix
        # TensorFlow would take these for wildcards, and refuses names that are not UTF-8.
        if os.name == "posix" and re.search(r"[*?\[\\\udc80-\udcff]", str(prefix)):
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
            prefix = Prefix(Path(folder), "model")
            for path in self._files:
                prefix.file(path.name.removeprefix(self.prefix.name)).symlink_to(path)
        sharded_v1 = all(path.name.startswith(f"{self.prefix.name}-") for path in self._files)
        return f"{prefix}-?????-of-?????" if sharded_v1 else str(prefix)

    @functools.cached_property
    def _reader(self) -> Any:
        return tf.compat.v1.train.NewCheckpointReader(self._pattern)

    @functools.cached_property
    def _shapes(self) -> dict[str, list[int]]:
        return self._reader.get_variable_to_shape_map()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except GraphImportError:
            raise
        except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
            raise GraphImportError(
                f"Checkpoint {self.prefix.label} is truncated or damaged: {error}"
            ) from None


def _slices(part: str, rank: int) -> tuple[slice, ...]:
    axes = [re.fullmatch(r"-|(\d{1,18}),(\d{1,18})", a) for a in part.rpartition(" ")[2].split(":")]
    if len(axes) != rank or not all(axes):
        raise GraphImportError(f"{part!r} is not a slice of a variable with {rank} axes.")
    return tuple(
        slice(int(a[1]), int(a[1]) + int(a[2])) if a and a[1] else slice(None) for a in axes
    )
