"""The `keras-seqlayers` command."""

import argparse
import contextlib
import dataclasses
import json
import os
import shlex
import sys
import tempfile
import traceback
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import keras
import numpy as np

from keras_seqlayers import __version__
from keras_seqlayers.convert import inspection
from keras_seqlayers.convert.errors import (
    GraphImportError,
    ImportFaultError,
    OptionsNeededError,
    UnsupportedNodesError,
    naming,
)
from keras_seqlayers.convert.formats import format_of, import_model
from keras_seqlayers.convert.importer import convert_graph
from keras_seqlayers.convert.prepare.load import load_prepared
from keras_seqlayers.convert.report import Change, constant_line
from keras_seqlayers.convert.verify.check import TOLERANCE
from keras_seqlayers.convert.verify.comparison import compare
from keras_seqlayers.convert.verify.saved_outputs import compare_saved

_PROGRAM = "keras-seqlayers"
_AS_OPTIONS = (
    "For this command, write inputs=['a:0', 'b:0'] as --inputs a:0 b:0, and outputs alike."
)
_FILL_IN = (
    "Fill in the capitals. A SHAPE looks like None,None,40, a VALUE like 32 or false, and a PATH "
    "like run/model.ckpt-100."
)


class _CommandError(Exception):
    """The user can put this right, and needs no traceback to do so."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command. Returns 0 on success and 1 on an error; bad usage exits with 2."""
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (GraphImportError, _CommandError, OSError) as error:
        if isinstance(error, ImportFaultError):
            _say("".join(traceback.format_exception(error.__cause__)), sys.stderr)
        _say(f"{_PROGRAM}: error: {_explain(args, error)}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _explain(args: argparse.Namespace, error: Exception) -> str:
    if isinstance(error, UnsupportedNodesError):
        return f"{error}\n{_AS_OPTIONS}"
    if not (isinstance(error, OptionsNeededError) and error.options):
        return str(error)
    options = inspection.with_advice(_options(args), error)
    if inspection.has_gaps(options):
        return f"{args.model}: {error.cause}\nTry: {_command(args, options)}\n{_FILL_IN}"
    try:  # the advice may not be all that is needed
        found = inspection.inspect_model(args.model, options)
    except GraphImportError:
        return f"{args.model}: {error.cause}"
    gaps = f"\n{_FILL_IN}" * inspection.has_gaps(found.options)
    advice = f"\nTry: {_command(args, found.options)}{gaps}" * found.converts
    return f"{args.model}: {error.cause}{advice}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM, description="Turn an old LSTM model into a Keras 3 model."
    )
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    inspect = _add_command(commands, "inspect", "describe a model, and show how to convert it")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.set_defaults(run=_inspect)

    convert = _add_command(commands, "convert", "write a .keras file, and check it")
    convert.set_defaults(run=_convert)
    convert.add_argument("target", metavar="OUT.keras", help="the file to write")
    convert.add_argument("--overwrite", action="store_true", help="replace OUT.keras if it exists")
    convert.add_argument(
        "--no-batch-first", action="store_true", help="keep time-major tensors time-major"
    )
    convert.add_argument(
        "--tolerance",
        type=float,
        default=TOLERANCE,
        help="relative error that the check allows (default: %(default)s)",
    )
    check = convert.add_mutually_exclusive_group()
    check.add_argument(
        "--data",
        metavar="FILE.npz",
        help="check on these arrays, named after the inputs and in the graph's own layout. For a "
        "Keras or Deeplearning4j file they include the saved outputs, and have time on axis 1",
    )
    check.add_argument("--no-verify", action="store_true", help="skip the check")
    return parser


def _add_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .pb, .pbtxt or .pbmm file, a checkpoint, a SavedModel, a Keras .h5 file or a "
        "Deeplearning4j zip",
    )
    for flag, metavar, kind, text in [
        ("--inputs", "NAME[=SHAPE]", _input, "tensors to feed; a shape looks like None,None,40"),
        ("--outputs", "NAME", str, "tensors to compute"),
        ("--constants", "NAME=VALUE", _constant, "values to fix, as in is_training=false"),
        ("--tags", "TAG", str, "which graph of a SavedModel"),
    ]:
        parser.add_argument(flag, metavar=metavar, type=kind, help=text, nargs="+", action="extend")
    parser.add_argument("--signature", metavar="KEY", help="which signature of a SavedModel")
    parser.add_argument("--checkpoint", metavar="PATH", help="weights that are kept elsewhere")
    parser.add_argument("--architecture", metavar="PATH", help="the JSON for Keras weights alone")
    return parser


def _input(text: str) -> tuple[str, tuple[int | None, ...] | None]:
    name, has_shape, listed = text.partition("=")
    sizes = [size.strip() for size in listed.strip("()[],").split(",")] if has_shape else []
    if not all(size.isdecimal() or size in ("None", "?", "-1") for size in sizes):
        raise argparse.ArgumentTypeError(f"{listed!r} is not a shape such as None,None,40")
    return name, tuple(int(size) if size.isdecimal() else None for size in sizes) or None


def _constant(text: str) -> tuple[str, Any]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    for parse in (lambda: json.loads(value.lower()), lambda: float(value)):
        with contextlib.suppress(ValueError):
            return name, parse()
    return name, value


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `import_model` that were given."""
    options = {
        "inputs": dict(args.inputs or ()),
        "outputs": args.outputs,
        "constants": dict(args.constants or ()),
        "tags": args.tags,
        "signature": args.signature,
        "checkpoint": args.checkpoint,
        "architecture": args.architecture,
    }
    return {name: value for name, value in options.items() if value}


def _command(args: argparse.Namespace, options: dict[str, Any]) -> str:
    """The line that converts the model, quoted for a POSIX shell."""
    target = getattr(args, "target", f"{Path(args.model).absolute().stem or 'model'}.keras")
    words = [
        _PROGRAM,
        "convert",
        *(f"./{p}" if p.startswith("-") else p for p in (args.model, target)),
    ]
    for option, given in options.items():
        given = "PATH" if given is ... else given
        items = [given] if isinstance(given, str) else list(given)
        if isinstance(given, dict):
            items = [_assignment(option, name, value) for name, value in given.items()]
        if any(item.startswith("-") for item in items):
            words += [f"--{option}={item}" for item in items]
        elif items:
            words += [f"--{option}", *items]
    for option in ("data", "tolerance", "no_batch_first", "no_verify", "overwrite"):
        if (value := getattr(args, option, None)) and value != TOLERANCE:
            words.append(f"--{option.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return shlex.join(words)


def _assignment(option: str, name: str, value: Any) -> str:
    if value is None:
        return name
    if option == "inputs":
        return f"{name}={'SHAPE' if value is ... else ','.join(map(str, value))}"
    if value is ...:
        return f"{name}=VALUE"
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def _inspect(args: argparse.Namespace) -> None:
    found = inspection.inspect_model(args.model, _options(args))
    # Spelling the inputs and outputs out shows their order, and gives a line to edit.
    options = found.options
    if not (found.problems or found.unsupported) and format_of(args.model) == "TensorFlow":
        ends = {"inputs": found.inputs, "outputs": found.outputs}
        options = {key: [tensor["name"] for tensor in ends[key]] for key in ends} | options
    command = _command(args, options) if found.converts else None
    if args.json:
        fields = dataclasses.asdict(found) | {"options": options, "command": command}
        print(json.dumps(fields, indent=2, default=_plain))
        return
    _say(f"Format: {found.format}")
    unsupported = ["{name}  {op}: {reason}".format(**node) for node in found.unsupported]
    sections = {
        "Signatures": found.signatures,
        "Inputs": [_tensor_line(**tensor) for tensor in found.inputs],
        "Outputs": [_tensor_line(**tensor) for tensor in found.outputs],
        "LSTMs": [_lstm_line(**lstm) for lstm in found.lstms],
        "Changes from the file": [str(Change(**change)) for change in found.changes],
        "Constants": [constant_line(*each) for each in found.constants.items()],
        "Unsupported": unsupported and [*unsupported, _AS_OPTIONS],
        "Notes": found.notes,
        "Problems": found.problems + [_FILL_IN] * inspection.has_gaps(options),
        "Convert with": [command] if command else [],
    }
    for title, lines in sections.items():
        if lines:
            _say(f"{title}:")
        for line in lines:
            _say(f"  {line}")


def _plain(value: Any) -> Any:
    """For JSON: an array as lists, bytes as their numbers, and a gap as null."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, bytes) else None


def _tensor_line(name: str, dtype: str, shape: Any) -> str:
    return f"{name}  {dtype} {'of unknown shape' if shape is None else shape}"


def _lstm_line(name: str, op: str, **options: Any) -> str:
    return f"{name}  {op}, " + ", ".join(f"{key}={value}" for key, value in options.items())


def _convert(args: argparse.Namespace) -> None:
    target = Path(args.target)
    _check_target(target, args.overwrite)
    data = _read_arrays(args.data) if args.data else None
    with naming(args.model):
        _say(f"Reading {args.model}", sys.stderr)
        is_graph = format_of(args.model) == "TensorFlow" and not args.architecture
        model = (_convert_graph if is_graph else _convert_layers)(args, data)
    _save(model, target, args.overwrite)
    _say(f"Wrote {target}: {len(model.layers)} layers, {model.count_params():,} parameters")


def _convert_graph(args: argparse.Namespace, data: Any) -> keras.Model:
    """The stages of `import_tf_graph`, since the check needs the file's graph too."""
    prepared, batch_first = load_prepared(args.model, **_options(args)), not args.no_batch_first
    _say(f"Building a model from {len(prepared.graph.nodes):,} nodes", sys.stderr)
    model, report = convert_graph(
        prepared.graph, prepared.ledger.changes, prepared.constants, batch_first=batch_first
    )
    _say(str(report))
    if not args.no_verify:
        _say("Checking it against TensorFlow", sys.stderr)
        _say_differences("TensorFlow", compare(model, prepared, data, args.tolerance, batch_first))
    return model


def _convert_layers(args: argparse.Namespace, data: Any) -> keras.Model:
    model = import_model(
        args.model, **_options(args), batch_first=False if args.no_batch_first else None
    )
    report = model.import_report
    _say(str(report if data is None else dataclasses.replace(report, notes=())))
    if data is not None:
        _say_differences("the saved outputs", compare_saved(model, report, data, args.tolerance))
    return model


def _say_differences(source: str, errors: dict[str, float]) -> None:
    _say(f"Largest difference from {source}:")
    for name, error in errors.items():
        _say(f"  {name}  {error:.1e}")


def _check_target(target: Path, overwrite: bool) -> None:
    if target.suffix != ".keras" or target.is_dir():
        raise _CommandError(f"{target}: The output must be a file whose name ends in .keras.")
    if not target.absolute().parent.is_dir():
        raise _CommandError(f"{target}: The folder {target.parent} does not exist.")
    if not os.access(target.absolute().parent, os.W_OK):
        raise _CommandError(f"{target}: Its folder is read-only.")
    if target.exists() and not overwrite:
        raise _CommandError(f"{target}: The file exists. Pass --overwrite to replace it.")


def _read_arrays(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise _CommandError(f"{path}: Not an .npz file of numeric arrays: {error}") from None


def _save(model: keras.Model, target: Path, overwrite: bool) -> None:
    """Whatever goes wrong, `target` is either as it was or complete."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".converting-") as folder:
        draft = Path(folder, "model.keras")
        model.save(draft)
        _check_target(target, overwrite)
        draft.replace(target)


def _say(line: str, stream: TextIO | None = None) -> None:
    """Prints a line. Names come from the model's file, and must not steer the terminal."""
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in line)
    print(text, file=stream, flush=True)
