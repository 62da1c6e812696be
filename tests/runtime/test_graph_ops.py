import json
import zipfile

import keras
import numpy as np
import pytest

from keras_seqlayers.runtime.graph_ops import GraphOps
from keras_seqlayers.saved_format import FORMAT_VERSION


def step(op, **more):
    return {"op": op, "inputs": ["x0"], "outputs": ["v0"], "params": {}, **more}


def layer_of(*steps):
    program = {"inputs": ["x0"], "steps": list(steps), "outputs": ["v0"]}
    return GraphOps(program, [], [{"shape": [None, 2], "dtype": "float32", "mask": None}])


def saved_with(path, old, new):
    """A saved model with one piece of its config replaced."""
    x = keras.Input((2,))
    keras.Model(x, layer_of(step("tanh"))(x)).save(path / "honest.keras")
    with (
        zipfile.ZipFile(path / "honest.keras") as source,
        zipfile.ZipFile(path / "edited.keras", "w") as edited,
    ):
        for name in source.namelist():
            data = source.read(name)
            if name == "config.json":
                assert old.encode() in data
                data = data.replace(old.encode(), new.encode())
            edited.writestr(name, data)
    return path / "edited.keras"


def test_a_config_runs_what_it_says(tmp_path):
    model = keras.saving.load_model(saved_with(tmp_path, '"tanh"', '"negative"'))
    np.testing.assert_array_equal(model.predict_on_batch(np.ones((1, 2))), [[-1, -1]])


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "op", ["eval", "os.system", "__class__", "custom_gradient", "vectorized_map"]
)
def test_a_config_can_name_only_the_table(tmp_path, op):
    with pytest.raises((ValueError, TypeError), match="has an op that this"):
        keras.saving.load_model(saved_with(tmp_path, '"tanh"', json.dumps(op)))


@pytest.mark.one_backend
def test_blocks_and_sizes_can_name_only_the_table():
    block = {"inputs": [], "steps": [step("eval")], "outputs": ["v0"]}
    with pytest.raises(ValueError, match="has an op that this"):
        layer_of(step("cond", blocks=[block, block]))
    layer = layer_of(step("reshape", params={"newshape": [{"size": ["attrgetter", 1, 2]}]}))
    with pytest.raises(ValueError, match="A size must be made of"):
        layer(np.ones((1, 2)))


@pytest.mark.one_backend
def test_a_newer_format_is_refused(tmp_path):
    current, newer = (f'"format_version": {FORMAT_VERSION + step}' for step in (0, 1))
    with pytest.raises(ValueError, match="Upgrade keras-seqlayers"):
        keras.saving.load_model(saved_with(tmp_path, current, newer))
