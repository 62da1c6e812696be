"""`FusedBatchNorm` as the op table takes it, with no pass before it that might replace the node."""

import numpy as np
import pytest
import tensorflow as tf

from keras_seqlayers.convert.importer import convert_graph
from keras_seqlayers.convert.prepare.load import load_graph
from tests.convert.lowering.ops.cases import IMAGE, statistics
from tests.convert.oracle import Written, compiled


def written(x, is_training):
    def function(x):
        options = {"is_training": is_training, "exponential_avg_factor": 0.25, "name": "norm"}
        return tf.raw_ops.FusedBatchNormV3(x=x, **statistics(), **options)[:3]

    return Written(function, x)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("is_training", [False, True])
def test_both_modes_equal_tensorflow(is_training, dtype):
    x = IMAGE.astype(dtype) * 100  # whose squares sum to more than half precision holds
    outputs = ["norm:0", "norm:1", "norm:2"]
    graph = load_graph(written(x, False).graph.as_graph_def(), outputs=outputs)
    graph.nodes["norm"].attrs["is_training"] = is_training
    model, report = convert_graph(graph)
    for got, want in zip(compiled(model)([x]), written(x, is_training).expected(), strict=True):
        assert np.asarray(got).dtype == want.dtype
        tolerance = 2e-3 if want.dtype == "float16" else 2e-5
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    if is_training:
        assert not report.rows_independent
    assert sorted(weight.name for weight in model.trainable_weights) == ["beta", "gamma"]
