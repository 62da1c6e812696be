"""The CRF against the enumeration of all paths, and against pytorch-crf."""

import itertools
import re

import keras
import numpy as np
import pytest
import torch
import torchcrf
from keras import layers, ops

import keras_seqlayers as ksl
from tests.helpers import (
    COMPILED,
    about_each,
    array,
    close,
    mask_list,
    masked,
    no_lost_masks,
    normal,
    once,
    randomise,
    reloaded,
)
from tests.rows import draw, draw_ids, pad

pytestmark = no_lost_masks

# With the expressions that their paths match.
SCHEMES = {
    "none": (None, ".*"),
    "BIO": (["O", "B-a", "I-a", "B-b", "I-b"], "(0|12*|34*)*"),
    "BIOES": (["I-a", "B-a", "E-a", "S-a", "O"], "(4|3|10*2)*"),
}
MASK = np.array([[1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0], [1, 0, 1, 1], [0, 1, 0, 0]], bool)


def built(count, scale=1, **options):
    crf = ksl.CRF(**options)
    crf.build((None, None, count))
    crf.set_weights([scale * normal(*w.shape, seed=i) for i, w in enumerate(crf.weights)])
    return crf


def all_paths(crf, scores, pattern):
    """Each possible path, and its log-probability."""
    moves, start, end = (weight.astype("float64") for weight in crf.get_weights())
    paths = itertools.product(range(len(start)), repeat=len(scores))
    paths = np.array([path for path in paths if re.fullmatch(pattern, "".join(map(str, path)))])
    totals = scores.astype("float64")[np.arange(len(scores)), paths].sum(1)
    totals += moves[paths[:, :-1], paths[:, 1:]].sum(1) + start[paths[:, 0]] + end[paths[:, -1]]
    return paths, totals - np.logaddexp.reduce(totals)


@pytest.mark.parametrize(("scheme", "scale"), [("none", 1), ("BIO", 100), ("BIOES", 1)])
def test_it_equals_the_enumeration_of_all_paths(scheme, scale):
    """At the large scale, the products of matrices underflow."""
    names, pattern = SCHEMES[scheme]
    crf, soft = (built(5, scale, tags=names, return_marginals=flag) for flag in (False, True))
    scores = np.where(MASK[..., None], scale * normal(5, 4, 5), np.nan).astype("float32")
    best, gold = np.zeros(MASK.shape), np.full(MASK.shape, -100)
    marginals, likelihoods = np.zeros(scores.shape), np.zeros(len(MASK))
    for row in np.flatnonzero(MASK.any(1)):
        paths, logs = all_paths(crf, scores[row, MASK[row]], pattern)
        best[row, MASK[row]] = paths[logs.argmax()]
        marginals[row, MASK[row]] = np.einsum("p,ptk->tk", np.exp(logs), np.eye(5)[paths])
        gold[row, MASK[row]], likelihoods[row] = paths[len(paths) // 2], logs[len(paths) // 2]
    found = crf(masked(scores, MASK))
    close(found, best)
    assert keras.backend.standardize_dtype(found.dtype) == "int32"
    assert mask_list(found) == MASK.tolist()
    close(soft(scores, mask=MASK), marginals, 1e-4)
    close(crf.log_likelihood(scores, gold, MASK), likelihoods, 1e-4)
    close(crf.log_likelihood(masked(scores, MASK), gold), likelihoods, 1e-4)


@pytest.mark.skipif(keras.backend.backend() == "jax", reason="it traces both branches")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_ordinary_scores_need_no_second_pass(scheme, monkeypatch):
    monkeypatch.setattr("keras_seqlayers.crf._by_terms", None)
    crf, scores = built(5, tags=SCHEMES[scheme][0]), 5 * normal(5, 4, 5)
    assert np.isfinite(array(crf.log_likelihood(scores, crf(scores, mask=MASK), MASK))).all()


def peer_of(crf):
    peer = torchcrf.CRF(crf.start.shape[0], batch_first=True).double()
    weights = peer.transitions, peer.start_transitions, peer.end_transitions
    for theirs, ours in zip(weights, crf.get_weights(), strict=True):
        theirs.data = torch.tensor(ours).double()
    return peer, weights


@pytest.mark.parametrize("options", COMPILED)
@pytest.mark.parametrize(("count", "scale"), [(73, 1), (9, 40)])
def test_loss_gradients_and_tags_equal_those_of_pytorch_crf(count, scale, options):
    lengths, row_weights = (40, 1, 17, 33), np.array([1, 2, 0.5, 3], "float32")
    x, tags = draw(3, lengths), draw_ids(count, lengths)
    dense, crf = layers.Dense(count), built(count, scale)
    model = ksl.Sequential([keras.Input((None, 3)), dense, crf])
    dense.kernel.assign(scale * normal(3, count))
    peer, theirs = peer_of(crf)
    kernel = torch.tensor(dense.get_weights()[0]).double().requires_grad_()
    scores = torch.tensor(pad(x, total=40)).double() @ kernel
    mask = torch.arange(40) < torch.tensor(lengths)[:, None]
    likelihoods = peer(scores, torch.tensor(pad(tags, total=40)), mask, "none")
    loss = -(likelihoods * torch.tensor(row_weights)).mean()
    loss.backward()

    model.compile(keras.optimizers.SGD(1.0), ksl.losses.CRF(), **options)
    assert [row.tolist() for row in model.predict_on_batch(x)] == peer.decode(scores, mask)
    close(model.train_on_batch(x, tags, row_weights), loss.item())
    for ours, weight in zip([dense.kernel, *crf.weights], [kernel, *theirs], strict=True):
        close(ours, (weight - weight.grad).detach().numpy(), 1e-3)


@pytest.mark.parametrize("policy", ["mixed_float16", *once("mixed_bfloat16")])
def test_5000_steps_under_mixed_precision(policy, set_policy):
    set_policy(policy)
    x, tags = 8 * normal(1, 5000, 4).round(1).astype("float16"), np.array(draw_ids(4, [5000]))
    x = x.round().astype("float32")  # exact in both narrow types
    crf = built(4)
    model = ksl.Sequential([keras.Input((None, 4)), layers.Activation("linear"), crf])
    peer, scores = peer_of(crf)[0], torch.tensor(x).double()
    model.compile("sgd", ksl.losses.CRF(), auto_scale_loss=False)
    if keras.backend.backend() == "torch":  # where Keras builds a loss slowly, step by step
        model.test_on_batch(x[:, :2], tags[:, :2])
        model.reset_metrics()
    assert model.predict_on_batch(x).tolist() == peer.decode(scores)
    close(model.train_on_batch(x, tags), -peer(scores, torch.tensor(tags)).item())
    assert all(np.isfinite(weight).all() for weight in crf.get_weights())


def test_the_marginals_train_with_a_stock_loss():
    x, tags = draw(3), draw_ids(3)
    model = ksl.Sequential([keras.Input((None, 3)), built(3, return_marginals=True)])
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    crf, nudge = model.layers[0], 1e-2 * normal(3, 3, seed=5)
    moves, losses = crf.get_weights()[0], []
    for sign in 1, -1, 0:
        crf.transitions.assign(moves + sign * nudge)
        losses.append(model.test_on_batch(x, tags))
    model.train_on_batch(x, tags)
    close(((moves - array(crf.transitions)) * nudge).sum(), (losses[0] - losses[1]) / 2)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="the others differentiate a graph")
def test_a_gradient_of_the_gradient_is_right():
    crf, tags = built(3), torch.tensor([[0, 2, 1]])
    results = []
    for function in crf.log_likelihood, lambda s, t: peer_of(crf)[0](s.double(), t):
        scores = torch.tensor(normal(1, 3, 3), requires_grad=True)
        (first,) = torch.autograd.grad(function(scores, tags).sum(), scores, create_graph=True)
        results += torch.autograd.grad(first.square().sum(), scores)
    close(*results)


NAMES = ["O", "B-a", "I-a"]
X = draw(3)
TAGS = [[1, 2, 0, 1, 1], [0, 1], [0, 0, 1, 2, 2, 2, 0], [1, 0, 0], [0] * 6]


class Subclass(ksl.Model):
    def __init__(self, crf):
        super().__init__()
        self.conv, self.crf = layers.Conv1D(3, 3, padding="same"), crf

    def call(self, x):
        return self.crf(2 * self.conv(x))


def nested(crf):
    return ksl.Sequential([layers.Masking(), keras.Sequential([layers.Dense(3), crf])])


def in_plain_model(crf):
    return keras.Sequential([keras.Input((None, 3)), ksl.MaskZero(), layers.Dense(3), crf])


@pytest.mark.parametrize("make", [Subclass, nested, in_plain_model])
def test_the_loss_finds_its_layer_in_any_model(make):
    model = make(ksl.CRF(tags=NAMES))
    model(X[0][None])
    randomise(model).compile("sgd", ksl.losses.CRF())
    alone = [model.test_on_batch(x[None], np.array([y])) for x, y in zip(X, TAGS, strict=True)]
    tags = list(map(np.array, TAGS))
    data = (X, TAGS) if make is Subclass else (pad(X, left=True), pad(tags, -100, left=True))
    close(model.train_on_batch(*data), np.mean(alone))


class OwnLoss(ksl.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.crf = layers.Dense(3), ksl.CRF()

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return -ops.mean(self.crf.log_likelihood(y_pred, y))


def test_a_crf_that_only_the_loss_uses_is_trained():
    model = OwnLoss()
    model.compile(keras.optimizers.Adam(0.1))
    model.fit(X, TAGS, verbose=0)
    assert array(model.crf.transitions).all()


def test_a_tagger_scores_saves_and_goes_on_training(tmp_path):
    stack = [keras.Input((None, 3)), ksl.BlockLSTM(3), ksl.CRF(tags=NAMES)]
    model = randomise(ksl.Sequential(stack))
    model.compile("adam", ksl.losses.CRF(), metrics=["accuracy", ksl.metrics.EntityF1(NAMES)])
    model.fit(X, TAGS, batch_size=3, verbose=0)
    found, clone = model.predict(X, verbose=0), reloaded(model, tmp_path)
    about_each(clone.predict(X, verbose=0), found)
    figures = clone.evaluate(X, TAGS, batch_size=2, verbose=0)
    close(figures[0], model.test_on_batch(X, TAGS)[0])
    close(figures[1], np.mean(np.concatenate(found) == np.concatenate(TAGS)))
    close(figures[2], ksl.metrics.EntityF1(NAMES)(pad(list(map(np.array, TAGS)), -1), pad(found)))


@pytest.mark.parametrize("options", COMPILED)
def test_a_bad_row_is_named_and_harms_no_weight(options):
    model = randomise(ksl.Sequential([keras.Input((None, 3)), ksl.CRF(tags=NAMES)]))
    model.compile("sgd", ksl.losses.CRF(), **options)
    before = model.get_weights()
    for row, message in [
        ([0, 3, 0], "a tag that is out of range"),
        ([0, -1, 0], "a tag that is out of range"),
        ([0, 2, 0], "tags in an order"),
        ([2, 0, 0], "tags in an order"),
    ]:
        with pytest.raises(ValueError, match=f"Row 3 has {message}"):
            model.fit(X, [*TAGS[:3], row, TAGS[4]], verbose=0)
    about_each(model.get_weights(), before)
    with pytest.raises(ValueError, match=r"Row 3 of y must have the same length"):
        model.fit(X, [*TAGS[:3], [0], TAGS[4]], verbose=0)
    with pytest.raises(ValueError, match="Row 1 has a tag that is out of range"):
        model.layers[0].log_likelihood(normal(2, 1, 3), [[0], [0.5]])


def test_no_steps_or_no_rows():
    for shape in (2, 0, 3), (0, 2, 3):
        scores = ops.zeros(shape)
        assert tuple(built(3)(scores).shape) == shape[:2]
        close(built(3).log_likelihood(scores, np.zeros(shape[:2])), np.zeros(shape[0]))


@pytest.mark.one_backend
def test_mistakes_are_named():
    for tags, message in [
        ("OBI", "must list the names"),
        (["O", "I-a"], "'I-a' could never occur"),
        (["O", "B-a", "S-a"], "'B-a' could never occur"),
        (["O", "U-a"], "rename"),
        (["O", "PER"], "must have names in BIO"),
    ]:
        with pytest.raises(ValueError, match=message):
            ksl.CRF(tags=tags)
    with pytest.raises(ValueError, match=r"must have shape \(batch, time, 3\)"):
        ksl.CRF(tags=NAMES)(normal(1, 2, 4))
    with pytest.raises(ValueError, match="needs the unchanged output of a `CRF`"):
        ksl.losses.CRF()(np.zeros((1, 2)), ops.zeros((1, 2, 3)))
    model = ksl.Sequential([keras.Input((None, 3)), ksl.CRF()])
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="cannot train a CRF's tags"):
        model.fit(X, TAGS, verbose=0)
    with pytest.raises(ValueError, match="the id of a tag for each step"):
        built(3).log_likelihood(normal(1, 2, 3), np.eye(3)[[[0, 1]]])
