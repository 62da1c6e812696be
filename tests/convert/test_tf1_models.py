"""Models that TensorFlow 1.15 itself built and ran. `tf1_models/write.py` shows how."""

import gzip
from pathlib import Path

import numpy as np
import pytest

import keras_seqlayers as ksl
from tests.convert.oracle import assert_equal, kinds, v1

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("error::UserWarning")]

FOLDER = Path(__file__).with_name("tf1_models")
# The layers besides GraphOps.
LAYERS = {
    "other_cells": "GraphLoop",
    "wrapped": "BlockLSTM Dropout BlockLSTM",
    "unrolled": "BlockLSTM Dropout BlockLSTM",
    "ocr": "Conv2D BatchNormalization MaxPooling2D Bidirectional Dense",
    "speech": "Conv1D Dense BlockLSTM Dense",
    "tagger": "Bidirectional Dense GraphLoop",
    "attention": "Bidirectional Dense Dense Dense",
    "plain_cells": "BlockLSTM BlockLSTM Bidirectional",
    "keras_lstms": "Bidirectional BlockLSTM GraphLoop",  # the last has a hard sigmoid
}


def imported(name, outputs=None):
    arrays = dict(np.load(FOLDER / f"{name}.npz"))
    graph = v1.GraphDef.FromString(gzip.decompress((FOLDER / f"{name}.pb.gz").read_bytes()))
    outputs = outputs or arrays["outputs"].tolist()
    return ksl.import_tf_graph(graph, inputs=["x", "lengths"], outputs=outputs), arrays


@pytest.mark.parametrize("name", LAYERS)
def test_model_reads_well_and_predicts_as_tensorflow_does(name):
    model, arrays = imported(name)
    report = model.import_report
    assert [kind for kind in kinds(model) if kind != "GraphOps"] == LAYERS[name].split()
    assert report.rows_independent
    for batch in range(3):
        inputs, outputs = (
            [arrays[f"{t.name.removesuffix(':0')}/{batch}"].transpose(t.permutation) for t in side]
            for side in (report.inputs, report.outputs)
        )
        assert_equal(model.predict(inputs, verbose=0), outputs)


def test_the_filter_that_cuts_windows_does_not_train():
    model, _ = imported("speech")
    assert [tuple(weight.shape) for weight in model.non_trainable_weights] == [(3, 4, 12)]


def test_our_crf_gives_the_tags_of_the_file_and_trains_on():
    scores, arrays = imported("tagger", ["dense/BiasAdd"])
    crf = ksl.CRF()
    model = ksl.Model(scores.inputs, crf(scores.outputs[0]))
    crf.transitions.assign(scores.constants["transitions"])
    for batch in range(3):
        x, tags = [arrays[f"x/{batch}"], arrays[f"lengths/{batch}"]], arrays[f"output_0/{batch}"]
        real = np.arange(tags.shape[1]) < x[1][:, None]
        assert model.predict(x, verbose=0)[real].tolist() == tags[real].tolist()
    model.compile("sgd", ksl.losses.CRF())
    first, second = model.fit(x, tags, epochs=2, verbose=0).history["loss"]
    assert second < first
