"""What cannot be imported exactly, and files that are damaged."""

import struct
import zipfile

import pytest

from keras_seqlayers import GraphImportError
from keras_seqlayers.convert.dl4j.importer import import_zip
from tests.convert.dl4j import reference as dl

pytestmark = pytest.mark.one_backend

NWC = {"rnnDataFormat": "NWC"}
LSTM = dl.lstm(2, 3)
NORMALIZER = dl.text("NORMALIZER") + struct.pack(">i", 1)
STANDARDIZE = NORMALIZER + dl.text("STANDARDIZE") + b"\0"


def changed(piece, **fields):
    return dl.Piece(piece.config | fields, piece.run, piece.parameters)


@pytest.mark.parametrize(
    ("piece", "reason"),
    [
        (changed(LSTM, **{"@class": "com.example.LSTM"}), "the type com.example.LSTM"),
        (dl.Piece(dl.typed("layers.BatchNormalization"), None), "the type BatchNormalization"),
        (changed(LSTM, activationFn=dl.function("RReLU")), "the activation ActivationRReLU"),
        (changed(LSTM, activationFn=dl.function("ReLU", max=2.0)), "'max': 2.0"),
        (changed(LSTM, activationFn=dl.function("LReLU", alpha=0.5)), "an alpha of its own"),
        (dl.activation("Softmax"), "a softmax in this place"),
        (dl.simple_rnn(2, 3, hasLayerNorm=True), "layer normalisation"),
        (dl.lstm(2, 3, **NWC), r"works on \(batch, time, features\)"),
        (dl.lstm(5, 3), "declares 5 inputs and is given 2"),
        (changed(LSTM, nout=2**40), "values left"),
        (changed(LSTM, nout=-1), "declares weights"),
        (dl.pooling("MAX", poolingDimensions=[1, 2]), "pooling over the axes"),
        (dl.convolution(2, 3, 2, "Same", cnn2dDataFormat="NCHW"), "kernelOrder"),
        (dl.convolution(2, 3, 2, "Same", stride=2, dilation=2), "a stride and a dilation"),
        (dl.mask_zero(dl.dense(2, 3)), "MaskZeroLayer around DenseLayer"),
        (dl.time_distributed(LSTM), "TimeDistributed around LSTM"),
        (dl.bidirectional(LSTM, dl.simple_rnn(2, 3)), "two directions differ"),
        (dl.mask_zero(dl.bidirectional(*[dl.simple_rnn(2, 3)] * 2)), "bidirectional SimpleRnn"),
    ],
)
def test_a_refusal_names_the_layer(piece, reason, imported):
    with pytest.raises(GraphImportError, match=f"The layer 'second' .*{reason}"):
        imported([dl.rnn_output(2, 2), changed(piece, layerName="second")])


@pytest.mark.parametrize(
    ("pieces", "reason"),
    [
        ([dl.Piece(dl.typed("preprocessor.CnnToRnnPreProcessor"), None), LSTM], "CnnToRnn"),
        ([dl.mask_zero(dl.last_time_step(dl.lstm(2, 3, **NWC)))], "in the format NWC"),
        ([dl.lstm(2, 3, **NWC), dl.pooling("MAX")], r"works on \(batch, features, time\)"),
        ([dl.Piece(LSTM.config, None, LSTM.parameters * 2)], "72 more values"),
        ([dl.dropout()], "how many features"),
        ([], "does not list"),
    ],
)
def test_other_networks_that_are_refused(pieces, reason, imported):
    with pytest.raises(GraphImportError, match=reason):
        imported(pieces)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("preprocessor.bin", b"\xac\xed\0\5", "Java object"),
        ("normalizer.bin", b"\xac\xed\0\5", "Java object"),
        ("normalizer.bin", NORMALIZER + dl.text("CUSTOM"), "'CUSTOM'"),
        ("normalizer.bin", STANDARDIZE, "normalizer.bin cannot be read"),
        ("normalizer.bin", STANDARDIZE + dl.array_bytes([1]) * 2, "does not fit"),
        ("coefficients.bin", dl.array_bytes([1], count=2**60), "does not hold as many"),
        ("coefficients.bin", dl.array_bytes([1], count=-1), "does not hold as many"),
        ("coefficients.bin", b"", "coefficients.bin cannot be read"),
        ("coefficients.bin", bytes(2**24 + 1), "not plausible"),
        ("configuration.json", "{", "configuration.json cannot be read"),
        ("configuration.json", "[" * 100_000, "configuration.json cannot be read"),
        ("configuration.json", '{"confs": [{"layer": 3}]}', "Layer 0 cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_an_entry_that_is_refused(name, content, reason, imported):
    with pytest.raises(GraphImportError, match=reason):
        imported([LSTM], entries={name: content})


def test_a_normaliser_of_channels_last_data_is_refused(imported):
    with pytest.raises(GraphImportError, match="does not fit"):
        imported(
            [dl.lstm(2, 3, **NWC)],
            entries={"normalizer.bin": STANDARDIZE + dl.array_bytes([1, 1]) * 2},
        )


def test_a_graph_with_a_cycle(path):
    config = dl.graph_config(["x"], {"a": (LSTM, "b"), "b": (LSTM, "a")}, ["b"])
    with pytest.raises(GraphImportError, match="no order"):
        import_zip(dl.write(path, config, [LSTM, LSTM]))


def test_a_cut_or_damaged_file(path):
    whole = dl.write(path, dl.stack_config([LSTM]), [LSTM]).read_bytes()
    place = whole.index(b"coefficients.bin") + 200
    damaged = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
    for content in [damaged, *(whole[:size] for size in range(2, len(whole), 97))]:
        path.write_bytes(content)
        with pytest.raises(GraphImportError, match="get a whole copy"):
            import_zip(path)


def test_a_zip_of_something_else(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(GraphImportError, match="not a Deeplearning4j model"):
        import_zip(path)
