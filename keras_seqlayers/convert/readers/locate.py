"""From the path that a user gives to the file with the graph and the checkpoint beside it."""

import glob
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
    if path.name == "checkpoint" and path.is_file():
        return _with_graph(_latest_prefix(path))
    prefix = path.with_name(_PART_OF_CHECKPOINT.sub("", path.name) or path.name)
    if prefix != path or _beside(path, ".meta").is_file() or _beside(path, ".index").is_file():
        return _with_graph(prefix)
    if not path.is_file():
        raise GraphImportError("There is no such file, folder or checkpoint prefix.")
    return path, None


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
        "missing. TensorFlow 2 writes none: export a SavedModel there instead."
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
    recorded = parse_text(as_text(state_file.read_bytes()), CheckpointState()).model_checkpoint_path
    # The path is often from another machine, of either kind; the files travel with this one.
    name = _PART_OF_CHECKPOINT.sub("", PureWindowsPath(recorded).name)
    if not name or "\0" in name or not checkpoint_files(state_file.parent / name):
        raise GraphImportError(
            f"The file `checkpoint` names {recorded!r}, but the folder has no checkpoint {name!r}. "
            "Give the .meta file of one that it has."
        )
    return state_file.parent / name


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
