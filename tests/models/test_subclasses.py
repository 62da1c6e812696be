"""A subclass keeps its own methods, and they can read the masks."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import about, about_each, randomise
from tests.rows import build, draw, each_alone, mse, pad, scores

X, Y = draw(3), draw(2)


class Residual(ksl.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.find, self.windows, self.head = ksl.MaskZero(), layers.Conv1D(3, 2), layers.Dense(2)

    def call(self, x):
        x = self.find(x)
        return self.head(self.windows(x + 1))


def test_a_call_of_its_own_is_protected():
    model = Residual()
    model.compile("sgd", "mse")
    y = [row[1:] for row in Y]
    model.fit(X, y, verbose=0)
    kernel, bias = model.windows.get_weights()
    hidden = [(row[:-1] + 1) @ kernel[0] + (row[1:] + 1) @ kernel[1] + bias for row in X]
    want = [row @ model.head.get_weights()[0] + model.head.get_weights()[1] for row in hidden]
    about_each(model.predict(X, batch_size=3, verbose=0), want)
    about(scores(model, pad(X), pad(y, np.nan, total=7)), mse(want, y))


class Pooling(ksl.Model):
    def __init__(self, reads_mask):
        super().__init__()
        self.dense, self.reads_mask = layers.Dense(3, bias_initializer="ones"), reads_mask

    def call(self, x):
        h = x * self.dense(x) + 1
        if not self.reads_mask or (mask := ksl.mask_of(h)) is None:
            return ops.mean(h, axis=1)
        real = ops.cast(mask, h.dtype)[..., None]
        return ops.sum(h * real, axis=1) / ops.sum(real, axis=1)


def test_mask_of_is_the_remedy_for_a_call_that_mixes_steps():
    with pytest.raises(ksl.PaddingError, match="mask_of"):
        Pooling(False).predict(X, verbose=0)
    model = Pooling(True)
    about(model.predict(X, verbose=0), each_alone(model, X))


class OwnLoss(ksl.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        assert ksl.mask_of(x) is not None
        real = ops.cast(ksl.mask_of(y_pred), "float32")
        return ops.sum(ops.mean(ops.square(y - y_pred), -1) * real) / ops.sum(real)


class Doubled(ksl.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, 2 * y_pred + 1, sample_weight, training)


@pytest.mark.parametrize("cls", [OwnLoss, Doubled])
def test_a_loss_of_its_own(cls):
    model, alone = build(layers.Conv1D(2, 3, padding="same"), cls=cls)
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mse"])
    outputs = alone(X)
    want = mse([2 * row + 1 for row in outputs] if cls is Doubled else outputs, Y)
    about(model.train_on_batch(X, Y), [want, mse(outputs, Y)])
    assert not isinstance(Residual(), type(ksl.Model(model.input, model.output)))


class OwnStep(ksl.Model):
    """As Keras's guides write one for each backend."""

    def train_step(self, *arguments):
        x, y = arguments[-1]
        step = getattr(self, f"on_{keras.backend.backend()}")
        return step(*arguments[:-1], x, y)

    def on_torch(self, x, y):
        self.zero_grad()
        loss = self.compute_loss(y=y, y_pred=(y_pred := self(x, training=True)))
        loss.backward()
        self.optimizer.apply([w.value.grad for w in self.trainable_weights], self.trainable_weights)
        return self.logs(loss, y, y_pred)

    def on_tensorflow(self, x, y):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=(y_pred := self(x, training=True)))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return self.logs(loss, y, y_pred)

    def on_jax(self, state, x, y):
        import jax

        def forward(weights):
            y_pred, _ = self.stateless_call(weights, state[1], x, training=True)
            return self.compute_loss(x, y, y_pred), y_pred

        (loss, y_pred), gradients = jax.value_and_grad(forward, has_aux=True)(state[0])
        weights, optimizer = self.optimizer.stateless_apply(state[2], gradients, state[0])
        with keras.StatelessScope(
            list(zip(self.metrics_variables, state[3], strict=True))
        ) as scope:
            logs = self.logs(loss, y, y_pred)
        metrics = list(map(scope.get_current_value, self.metrics_variables))
        return logs, (weights, state[1], optimizer, metrics)

    def logs(self, loss, y, y_pred):
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, y_pred]))
        steps = ops.sum(ops.cast(ksl.mask_of(y_pred), "float32"))
        return self.get_metrics_result() | {"steps": steps}


def test_a_training_step_of_its_own():
    model, alone = build(layers.Conv1D(2, 3, padding="same"), cls=OwnStep)
    model.compile("sgd", "mse", metrics=["mse"])
    want = mse(alone(X), Y)
    history = model.fit(X, Y, verbose=0).history
    about([history[name][0] for name in ("loss", "mse", "steps")], [want, want, sum(map(len, X))])
    assert mse(alone(X), Y) < want


class Pair(ksl.Model):
    def __init__(self):
        super().__init__()
        self.pool = layers.GlobalAveragePooling1D()

    def call(self, inputs):
        return self.pool(inputs[0]) + inputs[1]


@pytest.mark.one_backend
def test_a_list_of_inputs_is_told_from_a_list_of_rows():
    table = draw(3, [5])[0]
    want = np.array([row.mean(0) for row in X]) + table
    about(Pair().predict([X, table], verbose=0), want)
    about(Pair().predict([np.stack([row[:2] for row in X]), table], verbose=0)[1], want[1])
    model, even = randomise(Residual()), [row[:2] for row in X]
    model.build((None, None, 3))
    about_each(model.predict(even, verbose=0), each_alone(model, even))


class Decoding(ksl.Model):
    def predict_step(self, *arguments):
        results = super().predict_step(*arguments)
        if len(arguments) > 1:
            return ops.argmax(results[0], -1), results[1]
        return ops.argmax(results, -1)


class Shifted(ksl.Model):
    def call(self, x):
        return super().call(x) + 1


@pytest.mark.one_backend
def test_other_methods_of_its_own():
    model, alone = build(layers.Conv1D(4, 3, padding="same"), cls=Decoding)
    about_each(model.predict(X, verbose=0), [row.argmax(-1) for row in alone(X)])
    model, alone = build(layers.Conv1D(4, 3, padding="same"), cls=Shifted)
    about_each(model.predict(X, verbose=0), [row + 1 for row in alone(X)])


@pytest.mark.one_backend
def test_it_is_saved_with_its_weights(tmp_path):
    model = Residual()
    want = model.predict(X, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Residual": Residual})
    about_each(loaded.predict(X, verbose=0), want)
    about(ops.convert_to_numpy(loaded(x=X[0][None]))[0], want[0])


class Twice(ksl.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred) + 2 * super().compute_loss(x, 3 * y, y_pred)


@pytest.mark.one_backend
def test_a_loss_that_is_computed_twice_is_reported_as_it_is_returned():
    model, alone = build(layers.Dense(2), cls=Twice)
    model.compile("sgd", "mse")
    want = mse(alone(X), Y) + 2 * mse(alone(X), [3 * row for row in Y])
    about(scores(model, X, Y, batch_size=2), want)


class Rectified(ksl.Model):
    def __init__(self):
        super().__init__()
        self.windows = ksl.MaskZero(layers.Conv1D(2, 3, padding="same", bias_initializer="ones"))

    def call(self, x):
        return self.windows(ops.relu(x))


@pytest.mark.one_backend
def test_mask_zero_keeps_the_real_zeros_of_a_list():
    model, x = Rectified(), draw(1)
    got = model.predict(x, verbose=0)
    about_each(got, each_alone(model.windows.layer, [np.maximum(row, 0) for row in x]))


def test_ordinary_attribute_names_are_free():
    class Tagger(ksl.Model):
        def __init__(self):
            super().__init__()
            self.masking, self.mask_value = layers.Masking(), 0.0
            self.options, self.findings = {"units": 2}, ["a note"]
            self.head = layers.Dense(2)

        def call(self, x):
            return self.head(self.masking(x))

    model = Tagger()
    model.compile("sgd", "mse")
    model.fit(X, Y, verbose=0)
    kernel, bias = model.head.get_weights()
    want = [row @ kernel + bias for row in X]
    about_each(model.predict(X, verbose=0), want)
    about(scores(model, pad(X), pad(Y)), mse(want, Y))
    about_each(
        [row[: len(x)] for row, x in zip(model.predict(pad(X), 2, verbose=0), X, strict=True)], want
    )
    assert list(model.findings) == ["a note"]
