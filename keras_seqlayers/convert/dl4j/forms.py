"""How Deeplearning4j lays out each tensor, and what follows from that for the inputs.

Here every sequence is (batch, time, features). Its form there is followed all the same, since a
layer that is given another form than it expects works along the wrong axis.
"""

from enum import Enum
from typing import NamedTuple, TypeVar

import keras

from keras_seqlayers.convert.dl4j.configuration import Network, Part, Vertex
from keras_seqlayers.convert.errors import GraphImportError, RefusedError
from keras_seqlayers.convert.layered import reading

_Fact = TypeVar("_Fact")


class Arrangement(Enum):
    VECTOR = "(batch, features)"
    NCW = "(batch, features, time)"
    NWC = "(batch, time, features)"
    ROWS = "(batch * time, features)"
    IDS = "(batch, time) ids"


class ArrangedTensor(NamedTuple):
    tensor: keras.KerasTensor
    form: Arrangement


RECURRENT = ("LSTM", "GravesLSTM", "GravesBidirectionalLSTM", "SimpleRnn")
_TAKE_SEQUENCES = (
    *(*RECURRENT, "RnnOutputLayer", "RnnLossLayer", "Convolution1DLayer", "GlobalPoolingLayer"),
    *("TimeDistributed", "LastTimeStepVertex", "RnnToFeedForwardPreProcessor"),
)
_KEEP_FORM = ("ActivationLayer", "DropoutLayer", "LossLayer", "ElementWiseVertex", "MergeVertex")
_HAVE_SIZES = (
    *(*RECURRENT, "DenseLayer", "OutputLayer", "RnnOutputLayer", "Convolution1DLayer"),
    *("EmbeddingLayer", "EmbeddingSequenceLayer"),
)


def sequence_form(part: Part) -> Arrangement:
    """The form of the sequences that `part` works on."""
    if part.get("timeAxis") is not None:
        return {1: Arrangement.NWC, 2: Arrangement.NCW, -1: Arrangement.NCW}[part.get("timeAxis")]
    if part.kind == "GlobalPoolingLayer":
        return Arrangement.NWC if part.get("poolingDimensions") == [1] else Arrangement.NCW
    name = part.get("rnnDataFormat", part.get("outputFormat", "NCW"))
    return {"NCW": Arrangement.NCW, "NWC": Arrangement.NWC}[name]


def require(value: ArrangedTensor, *forms: Arrangement) -> keras.KerasTensor:
    if value.form not in forms:
        raise RefusedError(
            f"it works on {forms[0].value} and is given {value.form.value}. In Deeplearning4j, "
            "give it the data format of the layer before it, or a preprocessor, and save again."
        )
    return value.tensor


def input_forms(network: Network) -> list[tuple[Arrangement, int]]:
    """The form and the number of features of each input, which only their users tell."""
    forms: dict[str, Arrangement] = {}
    widths: dict[str, int] = {}
    known = -1
    while known < len(forms) + len(widths):
        known = len(forms) + len(widths)
        for node in network.nodes:
            with reading(f"The layer {node.name!r}"):
                _note_forms(node, forms)
                _note_widths(node, widths)
    for name in network.inputs:
        if widths.get(name, 0) < 1:
            raise GraphImportError(
                f"The file does not tell how many features the input {name!r} has, since no layer "
                "takes it alone. In Deeplearning4j, merge the inputs into one, and save again."
            )
    return [(forms.get(name, Arrangement.VECTOR), widths[name]) for name in network.inputs]


def _note_forms(node: Vertex, forms: dict[str, Arrangement]) -> None:
    parts = node.part.nested()
    if node.part.kind in _KEEP_FORM:
        _share([*node.sources, node.name], forms)
    elif node.part.kind == "EmbeddingSequenceLayer":
        forms.setdefault(node.sources[0], Arrangement.IDS)
    elif node.part.kind == "DuplicateToTimeSeriesVertex":
        forms.setdefault(node.name, Arrangement.NCW)
    elif taker := next((part for part in parts if part.kind in _TAKE_SEQUENCES), None):
        forms.setdefault(node.sources[0], sequence_form(taker))


def _note_widths(node: Vertex, widths: dict[str, int]) -> None:
    parts = node.part.nested()
    if parts[-1].kind in _HAVE_SIZES:
        n_in, n_out = parts[-1].sizes
        is_doubled = any(part.get("mode") == "CONCAT" for part in parts)
        widths.setdefault(node.sources[0], 1 if "Embedding" in parts[-1].kind else n_in)
        widths.setdefault(node.name, 2 * n_out if is_doubled else n_out)
    elif node.part.kind == "MergeVertex":
        unknown = [name for name in node.sources if name not in widths]
        total = sum(widths.get(name, 0) for name in node.sources)
        if not unknown:
            widths.setdefault(node.name, total)
        elif len(set(unknown)) == 1 and node.name in widths:
            widths[unknown[0]] = (widths[node.name] - total) // len(unknown)
    else:
        _share([*node.sources, node.name], widths)


def _share(names: list[str], facts: dict[str, _Fact]) -> None:
    """Gives all of `names` what is known of one."""
    for fact in [facts[name] for name in names if name in facts][:1]:
        facts.update({name: fact for name in names if name not in facts})
