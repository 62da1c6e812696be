"""Against what each release itself computed, at masked steps too. See `releases/write.py`."""

import keras
import numpy as np
import pytest

import keras_seqlayers as ksl
from tests.convert.keras_h5.files import CASES, assert_predicts, unpacked
from tests.helpers import reloaded

ON_EACH_BACKEND = [("2.2.4", name) for name in ("both_ways", "characters", "ordinary_layers")]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(*x, marks=[] if x in ON_EACH_BACKEND else pytest.mark.one_backend)
        for x in CASES
    ],
)
def test_it_predicts_as_its_release_did(release, name, tmp_path):
    path, inputs, outputs = unpacked(tmp_path, release, name)
    model = ksl.import_model(path)
    assert isinstance(model, ksl.Model)
    assert release in model.import_report.format
    assert_predicts(model, inputs, outputs)
    if release == "2.2.4":
        assert_predicts(reloaded(model, tmp_path), inputs, outputs)


def test_it_trains_on_real_steps_and_takes_lists(tmp_path):
    path, ids, (sequences, last) = unpacked(tmp_path, "2.2.4", "both_ways")
    model, real = ksl.import_model(path), ids > 0
    model.compile(keras.optimizers.SGD(0.01), ["mse", None])
    rows = model.predict([row[row > 0] for row in ids[:4]], verbose=0)[0]
    np.testing.assert_allclose(np.concatenate(rows), sequences[real], rtol=1e-4, atol=2e-5)
    targets = [np.where(real[..., None], 0 * sequences, np.nan), last]
    first, second = model.fit(ids, targets, epochs=2, verbose=0).history["loss"]
    np.testing.assert_allclose(first, np.mean(sequences[real] ** 2), rtol=1e-4)
    assert second < first


@pytest.mark.one_backend
def test_a_new_head_gets_the_mask(tmp_path):
    path, x, (y,) = unpacked(tmp_path, "2.2.4", "stacked")
    imported, real = ksl.import_model(path), x.any(-1, keepdims=True)
    pooling = keras.layers.GlobalMaxPooling1D()
    expected = np.where(real, y, -np.inf).max(1)[:4]
    for features in imported.outputs[0], imported(imported.inputs[0]):
        model = ksl.Model(imported.inputs[0], pooling(features))
        assert_predicts(model, x[:4], [expected])
