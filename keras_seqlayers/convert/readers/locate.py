"""From the path that a user gives to the file with the graph and the checkpoint beside it."""

import glob
import ntpath
import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.readers.messages import as_text, parse_text, refuse_stand_ins

_SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")
_PART_OF_CHECKPOINT = re.compile(r"(\.index|(\.data)?-[\d?]{5}-of-\d{5})$")
_LONE_BACKSLASH = re.compile(r"(?<!\\)\\[A-Za-z]")


@dataclass(frozen=True)
class Prefix:
    """How the paths of a checkpoint's files start. After `save(session, "run/")`, `name` is ""."""

    folder: Path
    name: str

    @classmethod
    def of(cls, path: Path) -> "Prefix":
        """Given the prefix itself, or a file with weights."""
        return cls(path.parent, _PART_OF_CHECKPOINT.sub("", path.name))

    def __str__(self) -> str:
        return os.path.join(self.folder, self.name)

    @property
    def label(self) -> str:
        return self.name or str(self)

    def file(self, suffix: str) -> Path:
        return self.folder / (self.name + suffix)

    def weight_files(self) -> list[Path]:
        candidates = self.folder.glob(glob.escape(self.name) + "*")
        return sorted(path for path in candidates if Prefix.of(path) == self and path.is_file())


def locate(path: Path) -> tuple[Path, Prefix | None]:
    """The file that holds the graph, and the checkpoint's prefix if the path picks one."""
    if path.is_dir():
        return _in_folder(path)
    if path.name == "tfhub_module.pb" and path.is_file():  # it only marks its folder as a module
        return locate(path.with_name("saved_model.pb"))
    if path.name == "checkpoint" and path.is_file():
        return _with_graph(_latest_prefix(path))
    prefix = Prefix.of(path)
    if prefix.name != path.name or any(prefix.file(end).is_file() for end in (".meta", ".index")):
        return _with_graph(prefix)
    if not path.is_file():
        raise GraphImportError("There is no such file, folder or checkpoint prefix.")
    return path, None


def weights_at(path: Path) -> Prefix:
    """The prefix of a checkpoint, given that, one of its files or its folder."""
    if path.is_dir() and not (path / "checkpoint").is_file():
        found = sorted(path.glob("*.index")) or sorted(path.glob("variables/*.index"))
        if len(found) != 1:
            raise GraphImportError(
                f"The folder {path} holds {len(found)} checkpoints. Give the prefix of one."
            )
        path = found[0]
    if path.is_dir() or (path.name == "checkpoint" and path.is_file()):
        return _latest_prefix(path / "checkpoint" if path.is_dir() else path)
    prefix = Prefix(path.parent, _PART_OF_CHECKPOINT.sub("", path.name.removesuffix(".meta")))
    if not prefix.weight_files():
        raise GraphImportError(f"There is no checkpoint at {path}.")
    return prefix


def prefix_of(meta_file: Path) -> Prefix:
    """The checkpoint that belongs to a MetaGraphDef."""
    prefix = Prefix(meta_file.parent, re.sub(r"\.[^.]*$", "", meta_file.name))
    if not prefix.weight_files() and (latest := latest_beside(meta_file)):
        # A graph written once, as model.meta, serves model-100, model-200 and so on.
        return latest if re.fullmatch(re.escape(prefix.name) + r"-\d+", latest.name) else prefix
    return prefix


def latest_beside(graph_file: Path) -> Prefix | None:
    state = graph_file.with_name("checkpoint")
    return _latest_prefix(state) if state.is_file() else None


def no_graph(prefix: Prefix) -> GraphImportError:
    return GraphImportError(
        f"A checkpoint holds only weights, and {prefix.name}.meta, which has its graph, is "
        "missing. Give the graph's file, with this as its `checkpoint` (--checkpoint). TensorFlow "
        "2 writes no .meta file, so export a SavedModel from it instead."
    )


def _in_folder(folder: Path) -> tuple[Path, Prefix | None]:
    for name in (*_SAVED_MODEL_NAMES, "checkpoint"):
        if (folder / name).is_file():
            return locate(folder / name)
    patterns = ("*.meta", "*.pb", "*.pbmm", "*.pbtxt", *(f"*/{n}" for n in _SAVED_MODEL_NAMES))
    found = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    if len(found) == 1:
        return found[0], None
    if not found:
        raise GraphImportError("The folder holds no SavedModel, .meta file or frozen graph.")
    names = ", ".join(str(path.relative_to(folder)) for path in found[:10])
    raise GraphImportError(f"The folder holds several models. Give one of them: {names}.")


def _latest_prefix(state_file: Path) -> Prefix:
    recorded, listed = _read_state(state_file)
    folder, index = state_file.parent.resolve(), _index_file(recorded)
    tails = _possible_tails(folder, index, listed) if recorded and "\0" not in recorded else []
    found = [tail for tail in tails if Prefix.of(folder / tail).weight_files()]
    if len(found) == 1:
        return Prefix.of(state_file.parent / found[0])
    names = [repr(str(tail).removesuffix(".index") or ".") for tail in found or tails]
    if found:
        raise GraphImportError(
            f"The file `checkpoint` names {recorded!r}, which here may be "
            f"{' or '.join(names)}. Give the path of the one you mean."
        )
    raise GraphImportError(
        f"The file `checkpoint` names {recorded!r}, but the folder has no checkpoint "
        f"{names[0] if names else repr(recorded)}. Give the .meta file of one that it has."
    )


def _read_state(state_file: Path) -> tuple[str, list[PureWindowsPath]]:
    """The path of the latest checkpoint, and the index files of all that are listed."""
    refuse_stand_ins(state_file)
    # TensorFlow doubles a path's backslashes. In one pasted by hand, \best is no backspace.
    lines = (
        line.replace("\\", "\\\\") if _LONE_BACKSLASH.search(line) else line
        for line in as_text(state_file.read_bytes()).split("\n")
    )
    state = parse_text("\n".join(lines), CheckpointState())
    return state.model_checkpoint_path, list(map(_index_file, state.all_model_checkpoint_paths))


def _index_file(prefix: str) -> PureWindowsPath:
    """Stands for a prefix from a machine of either kind, since a path cannot end in no name."""
    prefix = "" if prefix == "." else _PART_OF_CHECKPOINT.sub("", prefix)
    return PureWindowsPath(ntpath.normpath(f"{prefix}.index"))


def _possible_tails(
    folder: Path, recorded: PureWindowsPath, listed: list[PureWindowsPath]
) -> list[Path]:
    """Where in `folder` a recorded file may be, shortest first. It is never outside."""
    parts, here = recorded.parts, PureWindowsPath(folder).parts
    if parts[: len(here)] == here and len(parts) > len(here):
        return [Path(*parts[len(here) :])]
    if not recorded.anchor and ".." not in parts:  # TensorFlow reads it from this folder
        path = Path(*parts)
        # A file that also lists `m` shows that `best/m` is another checkpoint.
        has_subfolder = (folder / path.parent).is_dir() or PureWindowsPath(path.name) in listed
        is_inside = has_subfolder and path.parent.name != folder.name
        if is_inside or Prefix.of(folder / path).weight_files():
            return [path]
    # It starts on another machine, or where training ran, so any of its folders may be this one.
    names = [part for part in parts[bool(recorded.anchor) :] if part != ".."]
    tails = {start: Path(*names[start:]) for start in reversed(range(len(names)))}
    present = {start: tail for start, tail in tails.items() if (folder / tail.parent).is_dir()}
    # Unless it was renamed, the folder itself is a part of the path.
    named = [tail for start, tail in present.items() if start and names[start - 1] == folder.name]
    return named or list(present.values())


def _with_graph(prefix: Prefix) -> tuple[Path, Prefix]:
    if (own := prefix.file(".meta")).is_file():
        return own, prefix
    # Training often writes the graph only with its first checkpoint.
    run = re.sub(r"-\d+$", "", prefix.name)
    metas = prefix.folder.glob(f"{glob.escape(run)}*.meta")
    found = [path for path in metas if re.sub(r"(-\d+)?\.meta$", "", path.name) == run]
    found = found or list(prefix.folder.glob("*.pbtxt")) or list(prefix.folder.glob("*.pb"))
    if len(found) != 1:
        raise no_graph(prefix)
    return found[0], prefix
