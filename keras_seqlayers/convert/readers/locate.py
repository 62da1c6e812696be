"""From the path that a user gives to the file with the graph and the checkpoint beside it."""

import glob
import ntpath
import re
from pathlib import Path, PureWindowsPath

from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

from keras_seqlayers.convert.errors import GraphImportError
from keras_seqlayers.convert.readers.messages import as_text, parse_text, refuse_stand_ins

_SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")
_PART_OF_CHECKPOINT = re.compile(r"(\.index|(\.data)?-[\d?]{5}-of-\d{5})$")


def locate(path: Path) -> tuple[Path, Path | None]:
    """The file that holds the graph, and the checkpoint's prefix if the path picks one."""
    if path.is_dir():
        return _in_folder(path)
    if path.name == "tfhub_module.pb" and path.is_file():  # it only marks its folder as a module
        return locate(path.with_name("saved_model.pb"))
    if path.name == "checkpoint" and path.is_file():
        return _with_graph(_latest_prefix(path))
    prefix = path.with_name(_PART_OF_CHECKPOINT.sub("", path.name) or path.name)
    if prefix != path or _beside(path, ".meta").is_file() or _beside(path, ".index").is_file():
        return _with_graph(prefix)
    if not path.is_file():
        raise GraphImportError("There is no such file, folder or checkpoint prefix.")
    return path, None


def weights_at(path: Path) -> Path:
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
    prefix = path.with_name(_PART_OF_CHECKPOINT.sub("", path.name.removesuffix(".meta")))
    if not checkpoint_files(prefix):
        raise GraphImportError(f"There is no checkpoint at {path}.")
    return prefix


def prefix_of(meta_file: Path) -> Path:
    """The checkpoint that belongs to a MetaGraphDef."""
    prefix, state = meta_file.with_suffix(""), meta_file.with_name("checkpoint")
    if not checkpoint_files(prefix) and state.is_file():
        # A graph written once, as model.meta, serves model-100, model-200 and so on.
        latest = _latest_prefix(state)
        if re.fullmatch(re.escape(prefix.name) + r"-\d+", latest.name):
            return latest
    return prefix


def latest_beside(graph_file: Path) -> Path | None:
    state = graph_file.with_name("checkpoint")
    return _latest_prefix(state) if state.is_file() else None


def no_graph(prefix: Path) -> GraphImportError:
    return GraphImportError(
        f"A checkpoint holds only weights, and {prefix.name}.meta, which has its graph, is "
        "missing. Give the graph's file, with this as its `checkpoint` (--checkpoint). "
        "TensorFlow 2 writes none: export a SavedModel there instead."
    )


def checkpoint_files(prefix: Path) -> list[Path]:
    candidates = prefix.parent.glob(glob.escape(prefix.name) + "*")
    return sorted(
        path
        for path in candidates
        if path.is_file() and _PART_OF_CHECKPOINT.sub("", path.name) == prefix.name
    )


def _beside(prefix: Path, suffix: str) -> Path:
    return prefix.with_name(prefix.name + suffix)


def _in_folder(folder: Path) -> tuple[Path, Path | None]:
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


def _latest_prefix(state_file: Path) -> Path:
    refuse_stand_ins(state_file)
    state = parse_text(as_text(state_file.read_bytes()), CheckpointState())
    folder, recorded = state_file.parent.resolve(), state.model_checkpoint_path
    tails = _possible_tails(folder, recorded)
    found = [tail for tail in tails if checkpoint_files(folder / tail)]
    if len(found) > 1:  # unless it was renamed, the folder itself is a part of the path
        whole = _parts(recorded)
        found = [t for t in found if whole[: -len(t.parts)][-1:] == (folder.name,)] or found
    if len(found) == 1:
        return state_file.parent / found[0]
    if found:
        raise GraphImportError(
            f"The file `checkpoint` names {recorded!r}, which here may be "
            f"{' or '.join(repr(str(tail)) for tail in found)}. Give the path of the one you mean."
        )
    raise GraphImportError(
        f"The file `checkpoint` names {recorded!r}, but the folder has no checkpoint "
        f"{str(tails[0]) if tails else recorded!r}. Give the .meta file of one that it has."
    )


def _possible_tails(folder: Path, recorded: str) -> list[Path]:
    """Where in `folder` a recorded path may lead, shortest first. It never leads out of it."""
    parts, here = _parts(recorded), _parts(str(folder))
    is_relative = not PureWindowsPath(recorded).anchor
    names = [part for part in parts[0 if is_relative else 1 :] if part != ".."]
    if not names or "\0" in recorded:
        return []
    if parts[: len(here)] == here and len(parts) > len(here):
        return [Path(*parts[len(here) :])]
    if is_relative and ".." not in parts:  # TensorFlow reads it from this folder
        path = Path(*parts)
        is_subfolder = (folder / path.parent).is_dir() and path.parent.name != folder.name
        if is_subfolder or checkpoint_files(folder / path):
            return [path]
    # It starts on another machine, or where training ran, so any of its folders may be this one.
    return [Path(*names[start:]) for start in reversed(range(len(names)))]


def _parts(path: str) -> tuple[str, ...]:
    """The parts of a checkpoint's prefix, from a machine of either kind."""
    return PureWindowsPath(ntpath.normpath(_PART_OF_CHECKPOINT.sub("", path))).parts


def _with_graph(prefix: Path) -> tuple[Path, Path]:
    if (own := _beside(prefix, ".meta")).is_file():
        return own, prefix
    # Training often writes the graph only with its first checkpoint.
    run = re.sub(r"-\d+$", "", prefix.name)
    metas = prefix.parent.glob(f"{glob.escape(run)}*.meta")
    found = [path for path in metas if re.sub(r"-\d+$", "", path.stem) == run]
    found = found or list(prefix.parent.glob("*.pbtxt")) or list(prefix.parent.glob("*.pb"))
    if len(found) != 1:
        raise no_graph(prefix)
    return found[0], prefix
