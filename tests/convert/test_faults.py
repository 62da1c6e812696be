"""A fault of the importer's is told apart from a refusal."""

import traceback

import pytest
import tensorflow as tf

import keras_seqlayers as ksl
from keras_seqlayers import cli
from keras_seqlayers.convert.errors import ImportFaultError
from keras_seqlayers.convert.lowering.ops import networks
from tests.convert.oracle import Written, normal

pytestmark = pytest.mark.one_backend
X = normal(2, 3)


@pytest.fixture(params=[AttributeError, ValueError, NameError])
def typo(request, monkeypatch):
    """Breaks the call that the translation of Softmax makes, and gives the exception's type."""
    mistakes = {
        AttributeError: lambda _, x, axis: x.rnak,
        ValueError: lambda _, x, axis: x.shape.index("rank"),
        NameError: lambda _, x, axis: axsi,  # noqa: F821
    }
    monkeypatch.setattr(networks, "make", mistakes[request.param])
    return request.param


@pytest.mark.usefixtures("faults_allowed")
def test_a_fault_keeps_its_cause(typo):
    pattern = r"(?s)'Softmax' \(Softmax\).*malformed, or this is a bug"
    with pytest.raises(ksl.GraphImportError, match=pattern) as caught:
        Written(tf.nn.softmax, X).imported()
    cause = caught.value.__cause__
    assert type(cause) is typo
    assert "softmax" in [frame.name for frame in traceback.extract_tb(cause.__traceback__)]


@pytest.mark.usefixtures("typo")
def test_a_fault_fails_a_test_that_expects_a_refusal():
    with (
        pytest.raises(pytest.fail.Exception, match="this is a bug"),
        pytest.raises(ksl.GraphImportError),
    ):
        Written(tf.nn.softmax, X).imported()


@pytest.mark.usefixtures("faults_allowed", "typo")
@pytest.mark.parametrize(("function", "is_fault"), [(tf.nn.softmax, True), (tf.math.lgamma, False)])
def test_the_command_prints_a_traceback_only_for_a_fault(tmp_path, capsys, function, is_fault):
    path = tmp_path / "model.pb"
    path.write_bytes(Written(function, X).graph.as_graph_def().SerializeToString())
    assert cli.main(["convert", str(path), str(tmp_path / "model.keras")]) == 1
    assert ("Traceback" in capsys.readouterr().err) == is_fault


def test_a_tensor_list_in_place_of_a_tensor_is_a_refusal():
    def function(x):
        options = {"element_shape": -1, "element_dtype": x.dtype}
        rows = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=-1)
        return tf.raw_ops.TensorListStack(input_handle=tf.raw_ops.ZerosLike(x=rows), **options)

    with pytest.raises(ksl.GraphImportError, match="tensor list") as caught:
        Written(function, X).imported()
    assert not isinstance(caught.value, ImportFaultError)
