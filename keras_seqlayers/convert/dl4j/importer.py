"""From a zip of Deeplearning4j's `ModelSerializer` to a model."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import keras

from keras_seqlayers.convert.dl4j import archive, feed_forward, recurrent, vertices
from keras_seqlayers.convert.dl4j.building import Builder, unsupported
from keras_seqlayers.convert.dl4j.configuration import Network, Part, Vertex, read_network
from keras_seqlayers.convert.dl4j.forms import RECURRENT, ArrangedTensor, Arrangement, input_forms
from keras_seqlayers.convert.dl4j.normalizer import Scaling, read_normalizer
from keras_seqlayers.convert.errors import GraphImportError, RefusedError
from keras_seqlayers.convert.layered import finished_model, reading
from keras_seqlayers.models.model import Model

_MAKERS: dict[str, Callable[..., ArrangedTensor]] = {
    **dict.fromkeys([*RECURRENT, *recurrent.WRAPPERS], recurrent.recurrent),
    **dict.fromkeys(["DenseLayer", "OutputLayer", "RnnOutputLayer"], feed_forward.dense),
    **dict.fromkeys(["ActivationLayer", "LossLayer", "RnnLossLayer"], feed_forward.activation),
    **dict.fromkeys(["EmbeddingLayer", "EmbeddingSequenceLayer"], feed_forward.embedding),
    "Convolution1DLayer": feed_forward.convolution,
    "DropoutLayer": feed_forward.dropout,
    "GlobalPoolingLayer": feed_forward.global_pooling,
    "TimeDistributed": feed_forward.time_distributed,
    "DuplicateToTimeSeriesVertex": vertices.duplicate,
    "ElementWiseVertex": vertices.element_wise,
    "LastTimeStepVertex": vertices.last_step,
    "MergeVertex": vertices.merge,
    "FeedForwardToRnnPreProcessor": vertices.rows_to_steps,
    "RnnToFeedForwardPreProcessor": vertices.steps_to_rows,
}
_TRAINING_FIELDS = {
    "Dropout": ("idropout", "iDropout", "dropOut"),
    "Weight noise": ("weightNoise",),
    "Regularisation": ("regularization", "regularizationBias", "l1", "l2", "l1Bias", "l2Bias"),
    "A constraint": ("constraints",),
    "Gradient normalisation": ("gradientNormalization",),
    "The updater": ("iupdater", "iUpdater", "updater"),
    "The loss": ("lossFn", "lossFunction"),
}


def import_zip(path: Path) -> Model:
    """The network or graph in the zip, with sequences as (batch, time, features)."""
    with reading("The zip"):
        entries = archive.read_entries(Path(path))
    with reading(f"The entry {archive.CONFIGURATION}"):
        network = read_network(json.loads(entries[archive.CONFIGURATION]))
    for node in network.nodes:
        with _naming(node):
            _check_supported(node.part)
    with reading(f"The entry {archive.COEFFICIENTS}"):
        parameters = archive.Parameters(archive.JavaStream(entries[archive.COEFFICIENTS]).vector())
    scalings: tuple[list[Scaling], list[Scaling]] = [], []
    if archive.NORMALIZER in entries:
        with reading(f"The entry {archive.NORMALIZER}"):
            counts = len(network.inputs), len(network.outputs)
            scalings = read_normalizer(entries[archive.NORMALIZER], *counts)
    with reading("The network"):
        return _model(network, parameters, *scalings)


def _model(
    network: Network,
    parameters: archive.Parameters,
    input_scalings: list[Scaling],
    label_scalings: list[Scaling],
) -> Model:
    builder = Builder(parameters)
    if parameters.unread.itemsize != 4:
        builder.name = archive.COEFFICIENTS
        builder.note("weights", f"The weights were {parameters.unread.dtype.name}, and are float32")
    inputs = {}
    for name, (form, width) in zip(network.inputs, input_forms(network), strict=True):
        builder.name = name
        shape = {Arrangement.IDS: (None,), Arrangement.VECTOR: (width,)}.get(form, (None, width))
        dtype = "int32" if form is Arrangement.IDS else "float32"
        inputs[name] = ArrangedTensor(keras.Input(shape, dtype=dtype, name=builder.named()), form)
    builder.values = _scaled(builder, inputs, input_scalings)
    for node in network.nodes:
        builder.name = node.name
        with _naming(node):
            sources = [builder.values[name] for name in node.sources]
            builder.values[node.name] = _MAKERS[node.part.kind](builder, node.part, *sources)
            _note_left_out(builder, node.part)
    if parameters.unread.size:
        raise GraphImportError(
            f"{archive.COEFFICIENTS} holds {parameters.unread.size} more values than the layers "
            "take. If the file is damaged, get a whole copy. If Deeplearning4j loads it, please "
            "report this."
        )
    outputs = {name: builder.values[name] for name in network.outputs}
    outputs = _scaled(builder, outputs, label_scalings, invert=True)
    for name in (name for name, value in outputs.items() if value.form is Arrangement.ROWS):
        builder.name = name
        builder.note("layout", "The output had a row for each step, and is (batch, time, features)")
    return finished_model(
        "Deeplearning4j",
        [(name, value.tensor) for name, value in inputs.items()],
        [(name, value.tensor) for name, value in outputs.items()],
        builder.changes,
        {
            name: (0, 2, 1)
            for name, value in (inputs | outputs).items()
            if value.form is Arrangement.NCW
        },
    )


def _scaled(
    builder: Builder, ends: dict[str, ArrangedTensor], scalings: list[Scaling], invert: bool = False
) -> dict[str, ArrangedTensor]:
    scaled = dict(ends)
    for name, scaling in zip(ends, scalings, strict=False):
        builder.name = name
        scaled[name] = scaling.apply(builder, ends[name], invert=invert)
    return scaled


def _check_supported(part: Part) -> None:
    for each in part.nested():
        if each.kind not in _MAKERS:
            raise unsupported(f"the type {each.kind}")
        if each.get("hasLayerNorm"):
            raise unsupported("layer normalisation")


def _note_left_out(builder: Builder, part: Part) -> None:
    for what, fields in _TRAINING_FIELDS.items():
        settings = [each.get(field) for each in part.nested() for field in fields]
        # An unset number is NaN, which Java writes as a string.
        if any(setting and setting not in ("NaN", "None") for setting in settings):
            builder.note("training", f"{what} only affects training, and was left out")


@contextlib.contextmanager
def _naming(node: Vertex) -> Iterator[None]:
    what = f"The layer {node.name!r} ({node.part.kind})"
    try:
        with reading(what):
            yield
    except RefusedError as error:
        raise GraphImportError(f"{what} cannot be imported: {error}") from None
