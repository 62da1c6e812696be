"""In a plain Keras model, our layers, loss and metric are right or refuse with a remedy."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import array, close, randomise, reloaded
from tests.rows import draw, draw_ids, each_alone, pad

X = draw(3, (4, 2, 4))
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
    ["subclass", *(pytest.param(n, marks=pytest.mark.one_backend) for n in list(LOSING)[1:])],
)
def test_a_mask_lost_in_custom_code_is_refused_and_costs_no_weight(name):
    model = LOSING[name]()
    rows = [row + 1 for row in draw_ids(4, (4, 2, 4))] if name == "stock_source" else X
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


def test_mask_zero_leaves_a_masked_sequence_its_real_zeros(tmp_path):
    convolution = layers.Conv1D(2, 3, padding="same", bias_initializer="ones")
    model = keras.Sequential(
        [keras.Input((None, 1)), ksl.MaskZero(), layers.ReLU(), ksl.MaskZero(convolution)]
    )
    x = np.float32([[[1], [-1], [2], [0]]])
    for each in model, reloaded(model, tmp_path):
        close(each(x)[:, :3], convolution(np.maximum(x[:, :3], 0)))
    assert (
        array(ksl.mask_of(ksl.MaskZero(mask_value=0)(model.layers[1](model.layers[0](x))))).sum()
        == 2
    )


class TransformerBlock(layers.Layer):
    """It has no config, and its constructor takes no name."""

    def __init__(self, width, inner):
        super().__init__()
        self.attention, self.inner = layers.MultiHeadAttention(1, width), inner
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        h = self.norms[0](x + self.attention(x, x))
        return self.norms[1](h + self.gain * self.inner(h))


def reviews():
    ids = keras.Input((None,), dtype="int32")
    return ids, layers.LSTM(2)(layers.Embedding(5, 3)(ids))


def masked_ids():
    ids = keras.Input((None,), dtype="int32")
    return ids, layers.LSTM(2)(layers.Embedding(5, 3)(layers.Masking()(ids)))


def transformer():
    ids = keras.Input((None,), dtype="int32")
    block = TransformerBlock(3, keras.Sequential([layers.Dense(4, "relu"), layers.Dense(3)]))
    return ids, layers.GlobalAveragePooling1D()(block(layers.Embedding(5, 3)(ids)))


def images(masks=False):
    x = keras.Input((3, None, 1))
    h = layers.Conv2D(2, 3, 2, "same")(layers.Masking()(x) if masks else x)
    return x, layers.GRU(2)(layers.Reshape((-1, 4))(layers.Permute((2, 1, 3))(h)))


@pytest.mark.parametrize(
    "make",
    [
        transformer,
        *(
            pytest.param(f, marks=pytest.mark.one_backend)
            for f in (reviews, masked_ids, images, lambda: images(True))
        ),
    ],
)
def test_from_keras_asks_for_the_value_where_the_model_masks_no_steps(make, tmp_path):
    stock = randomise(keras.Model(*make()))
    if stock.input.ndim == 2:
        rows = [row + 1 for row in draw_ids(4, (4, 2, 4))]
        x = pad(rows, left=True)
    else:
        rows, x = [row.T[..., None] for row in X], pad(X, left=True).swapaxes(1, 2)[..., None]
    with pytest.raises(ksl.PaddingError, match="mask_value=0"):
        ksl.from_keras(stock)
    safe, want = ksl.from_keras(stock, mask_value=0), each_alone(stock, rows)
    close(safe.predict_on_batch(x), want)
    assert not {id(weight) for weight in safe.weights} & set(map(id, stock.weights))
    if keras.backend.backend() != "torch":
        return
    close(ksl.from_keras(stock, mask_value=None).predict(rows, verbose=0), want)
    ksl.check_padding(safe, rows[0][None])
    if make is transformer:
        close(ksl.MaskZero(stock, mask_value=0)(x), want)
        return
    clone = keras.models.clone_model(safe)
    clone.set_weights(safe.get_weights())
    for copy in clone, reloaded(safe, tmp_path), ksl.from_keras(safe):
        close(copy(x), want)


@pytest.mark.one_backend
def test_a_value_masks_a_step_only_if_all_inputs_that_it_joins_have_it():
    ids, flags = keras.Input((None,), dtype="int32"), keras.Input((None, 1))
    joined = layers.concatenate([layers.Embedding(5, 2)(ids), flags])
    stock = keras.Model([ids, flags], layers.LSTM(2)(joined))
    x = [np.array([[3, 1]]), np.float32([[[0], [1]]])]
    close(ksl.from_keras(stock, mask_value=0)([pad(list(each)) for each in x]), stock(x))


@pytest.mark.one_backend
def test_check_padding_does_not_send_a_converted_model_back_to_from_keras():
    safe = ksl.from_keras(randomise(keras.Model(*reviews())), mask_value=None)
    with pytest.raises(ksl.PaddingError, match="MaskZero") as raised:
        ksl.check_padding(safe, np.array([[1, 2, 3]]))
    assert "from_keras" not in str(raised.value)


@pytest.mark.one_backend
def test_each_residual_block_adds_the_same_few_nodes():
    def size(blocks):
        h = ksl.MaskZero()(x := keras.Input((None, 2)))
        for _ in range(blocks):
            h = h + ksl.BlockLSTM(2)(h)
        return len(keras.Model(x, ksl.LastTimeStep()(h)).operations)

    first, second, third = map(size, (5, 10, 15))
    assert third - second == second - first


class Custom(keras.Model):
    def __init__(self, body):
        super().__init__()
        self.body, self.embed = body, layers.Embedding(5, 3, mask_zero=True)
        self.lstm, self.last, self.find = ksl.BlockLSTM(3), ksl.LastTimeStep(), ksl.MaskZero()

    def call(self, inputs):
        return self.body(self, inputs)


IDS = [row + 1 for row in draw_ids(4, (4, 2, 4))]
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


class Positions(keras.Layer):
    def __init__(self, most, **kwargs):
        super().__init__(**kwargs)
        self.words, self.places = layers.Embedding(5, 3, mask_zero=True), layers.Embedding(most, 3)

    def call(self, ids):
        return self.words(ids) + self.places(ops.arange(ops.shape(ids)[-1]))


@pytest.mark.one_backend
@pytest.mark.parametrize("most", [8, 40])
def test_a_table_of_positions_of_any_size_gets_the_real_steps_first(most):
    ids = keras.Input((None,), dtype="int32")
    stock = randomise(keras.Model(ids, layers.GlobalAveragePooling1D()(Positions(most)(ids))))
    with pytest.raises(ksl.PaddingError, match="mask_value=0"):
        ksl.from_keras(stock)
    close(ksl.from_keras(stock, mask_value=0)(pad(IDS, left=True)), each_alone(stock, IDS))
