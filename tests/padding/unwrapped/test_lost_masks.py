"""A mask that custom code loses, or that does not reach our loss or metric, is refused."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_seqlayers as ksl
from tests.helpers import array, close, once
from tests.rows import draw, draw_ids, each_alone, pad

X = draw(3, (4, 2, 4))
IDS = [row + 1 for row in draw_ids(4, (4, 2, 4))]
LABELS = np.array([[1, 2], [2, 0], [1, 1]])


def residual(base):
    class Residual(base):
        def __init__(self, finds=True):
            super().__init__()
            self.find = ksl.MaskZero() if finds else layers.Identity()
            self.lstm, self.last = ksl.BlockLSTM(3), ksl.LastTimeStep(name="last")

        def call(self, x):
            x = self.find(x)
            return self.last(x + self.lstm(x))

        def compute_output_shape(self, shape):
            return shape[0], 3

    return Residual


class Embedded(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.last = (
            layers.Embedding(5, 3, mask_zero=True),
            ksl.LastTimeStep(name="last"),
        )

    def call(self, ids):
        return self.last(self.embed(ids) + 1)


LOSING = {
    "subclass": lambda: residual(keras.Model)(),
    "layer": lambda: keras.Sequential(
        [keras.Input((None, 3)), layers.Masking(), residual(keras.Layer)(False)]
    ),
    "stock_source": Embedded,
}


@pytest.mark.parametrize(
    "name",
    ["subclass", *once(*list(LOSING)[1:])],
)
def test_a_mask_lost_in_custom_code_is_refused_and_costs_no_weight(name):
    model = LOSING[name]()
    rows = IDS if name == "stock_source" else X
    model.compile("sgd", "mse")
    for run in model.predict, lambda x, **options: model.fit(x, np.ones((3, 3)), **options):
        with pytest.raises(ksl.PaddingError, match=r"'last'.*keras_seqlayers\.Model.*MaskZero"):
            run(pad(rows), verbose=0)
        assert all(np.isfinite(weight).all() for weight in model.get_weights())
    safe = ksl.MaskZero(model, mask_value=None)
    close(safe(pad(rows)), each_alone(safe, rows))
    if name != "stock_source":
        ours = residual(ksl.Model)() if name == "subclass" else ksl.from_keras(model)
        close(ours(pad(rows)), each_alone(ours, rows))


@pytest.mark.one_backend
def test_a_model_that_is_called_on_a_masked_tensor_is_refused_too():
    x = keras.Input((None, 3))
    model = keras.Model(x, ksl.LastTimeStep()(x + 1))
    with pytest.raises(ksl.PaddingError):
        model(ksl.MaskZero()(pad(X)))


@pytest.mark.one_backend
def test_a_sequence_that_never_had_a_mask_is_not_refused():
    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.find, self.encode = layers.Masking(), layers.GRU(3)
            self.repeat, self.decode = layers.RepeatVector(2), ksl.BlockLSTM(3)

        def call(self, x):
            return self.decode(self.repeat(self.encode(self.find(x))))

    model = Autoencoder()
    close(model(pad(X)), each_alone(model, X))


def stages():
    return [ksl.MaskZero(), ksl.BlockLSTM(3), layers.Conv1D(3, 3, padding="same")]


class OwnLoss:
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ksl.losses.CTC()(y, y_pred)


def reader(base):
    class Reader(OwnLoss, base):
        def __init__(self):
            super().__init__()
            self.stages = stages()

        def call(self, x):
            for stage in self.stages:
                x = stage(x)
            return x

    return Reader()


def test_ctc_in_compute_loss_behind_a_convolution():
    plain, ours = reader(keras.Model), reader(ksl.Model)
    for model in plain, ours:
        model.compile()
    with pytest.raises(ksl.PaddingError, match="'ctc' has padding"):
        plain.evaluate(pad(X), LABELS, verbose=0)
    assert plain.get_weights()
    each = [ksl.losses.CTC()(y[None], array(ours(x[None]))) for x, y in zip(X, LABELS, strict=True)]
    close(ours.evaluate(pad(X), LABELS, verbose=0), np.mean(list(map(float, each))))


def test_a_refusal_from_a_compiled_loss_keeps_its_class():
    model = keras.Sequential([keras.Input((None, 3)), *stages()])
    model.compile("sgd", ksl.losses.CTC())
    with pytest.raises(ksl.PaddingError, match="from_keras"):
        model.fit(pad(X), LABELS, verbose=0)
    assert model.get_weights()


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.skipif(keras.backend.backend() != "torch", reason="about torch.compile")
def test_masked_refuses_a_lost_mask_under_torch_compile():
    import torch

    model = keras.Sequential([keras.Input((None, 3)), *stages()])
    model.compile("sgd", "mse", metrics=[ksl.metrics.Masked("mae")], jit_compile=True)
    with torch.compiler.set_stance(force_backend="eager"), pytest.raises(ksl.PaddingError):
        model.evaluate(pad(X), pad(X), verbose=0)


class Custom(keras.Model):
    def __init__(self, body):
        super().__init__()
        self.body, self.embed = body, layers.Embedding(5, 3, mask_zero=True)
        self.lstm, self.last, self.find = ksl.BlockLSTM(3), ksl.LastTimeStep(), ksl.MaskZero()

    def call(self, inputs):
        return self.body(self, inputs)


ALSO_LOSING = {
    "float_ids": (lambda m, x: m.last(m.embed(x) + 1), pad(IDS).astype("float32")),
    "given": (lambda m, x: m.last(x + m.lstm(x, sequence_length=[4, 2, 4])), pad(X)),
    "found_again": (lambda m, x: m.last(m.find(m.embed(x) + 1)), pad(IDS)),
}


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ALSO_LOSING)
def test_a_mask_of_any_origin_is_not_lost_in_silence(name):
    body, x = ALSO_LOSING[name]
    with pytest.raises(ksl.PaddingError, match="has no mask"):
        Custom(body).predict(x, verbose=0)


@pytest.mark.one_backend
def test_an_unpadded_sequence_beside_a_masked_one_is_not_refused():
    model = Custom(lambda m, x: m.last(m.embed(x[0])) + m.last(m.lstm(x[1])))
    other = np.stack([row[:2] for row in X])
    want = [array(model([ids[None], each[None]]))[0] for ids, each in zip(IDS, other, strict=True)]
    close(model([pad(IDS), other]), np.stack(want))


class Endpoint(keras.Layer):
    def call(self, labels, scores):
        self.add_loss(ksl.losses.CTC()(labels, scores))
        return scores


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "head", [layers.Dense(3), layers.Conv1D(3, 3, padding="same")], ids=["kept", "lost"]
)
def test_ctc_in_an_endpoint_layer(head):
    x, labels = keras.Input((None, 3)), keras.Input((2,), dtype="int32")
    model = keras.Model([x, labels], Endpoint()(labels, head(layers.Masking()(x))))
    each = [ksl.losses.CTC()(y[None], head(row[None])) for row, y in zip(X, LABELS, strict=True)]
    model.compile()
    if isinstance(head, layers.Conv1D):
        with pytest.raises(ksl.PaddingError, match="from_keras"):
            model.evaluate([pad(X), LABELS], verbose=0)
        model = ksl.from_keras(model)
        model.compile()
    close(model.evaluate([pad(X), LABELS], verbose=0), np.mean(list(map(float, each))))
