import numpy as np
import pytest
import tensorflow as tf

from tests.convert import recurrent_graphs as rnn
from tests.convert.oracle import Written, normal, reloaded, variable
from tests.convert.recurrent_graphs import swap

pytestmark = pytest.mark.filterwarnings("error:.*mask")

X, LENGTHS = normal(3, 5, 3), np.int32([4, 1, 2])


def lstm(scope, x, lengths=None):
    return swap(rnn.fused(swap(x), rnn.lstm_weights(scope, 3, 3), lengths)[0])


@pytest.mark.parametrize(
    "after",
    [
        lambda y, n: lstm("second", y),
        lambda y, n: lstm("second", rnn.dense("between", y, 3) + 1, n + 1),
        lambda y, n: lstm("second", tf.reverse(y, [1]), n),
        lambda y, n: tf.nn.conv1d(y, variable("kernel", 3, 3, 2), 1, "SAME"),
        lambda y, n: tf.nn.avg_pool1d(y, 2, 1, "VALID"),
        lambda y, n: [tf.nn.softmax(y, 1), tf.reduce_mean(y, 1)],
        lambda y, n: lstm("second", y[:, :9]),
    ],
    ids=["lstm", "other lengths", "flipped", "convolution", "pooling", "over time", "idle step"],
)
def test_a_mask_changes_no_number(after):
    Written(lambda x, n: after(lstm("first", x, n), n), X, LENGTHS).check()


def test_a_loss_ignores_the_padding():
    def function(x, lengths):
        return rnn.dense(
            "head", tf.minimum(x + lstm("second", lstm("first", x, lengths), lengths), 2.0), 2
        )

    model = reloaded(Written(function, X, LENGTHS).imported())
    model.compile(loss="mse")
    real = np.arange(5) < LENGTHS[:, None]
    targets = model.predict_on_batch([X, LENGTHS]) + np.where(real, 1, 100)[..., None]
    assert model.test_on_batch([X, LENGTHS], targets) == pytest.approx(1, abs=1e-4)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("after", "has_the_steps"),
    [
        (lambda x, y: tf.matmul(x, y, transpose_b=True), True),
        (lambda x, y: tf.transpose(y, [0, 2, 1]), False),
    ],
    ids=["scores for each step of the input", "as many units as steps"],
)
def test_an_output_is_masked_only_if_its_axis_1_is_time(after, has_the_steps):
    x, lengths = normal(2, 3, 3), np.int32([3, 1])
    model = Written(lambda x, n: after(x, lstm("first", x, n)), x, lengths, dynamic=1).imported()
    model.compile(loss="mse")
    errors = np.where(np.arange(3) < lengths[:, None], 1, 2)[..., None]
    targets = model.predict_on_batch([x, lengths]) + errors
    loss = model.test_on_batch([x, lengths], targets)
    assert loss == pytest.approx(1 if has_the_steps else np.mean(errors**2), abs=1e-4)
