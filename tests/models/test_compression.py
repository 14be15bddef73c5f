"""One deterministic model on all rows: picked rows, and short messages."""

import itertools
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

import pbjax as pb
from pbjax.certificates import Ledger
from pbjax.models.compression import (
    KernelLearner,
    _picking,
    code_length,
    learn_code,
    pick_to_learn,
)

KEY = jax.random.key(0)


def blobs(n, seed, noise=0.0):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=n)
    X = np.float32(rng.normal(size=(n, 4)) + 3.5 * np.eye(4)[y])
    return X, np.where(rng.random(n) < noise, rng.integers(3, size=n), y)


(X, Y), (NEW, TRUTH) = blobs(600, 0), blobs(20_000, 1)
START = {"w": np.zeros((4, 3), np.float32), "b": np.zeros(3, np.float32)}


def linear(params, x):
    return x @ params["w"] + params["b"]


def perceptron(params, x, y):
    """It goes on from the last round's weights, so its result depends on the order of the picks."""
    w = np.array(params["w"])
    for _ in range(20):
        for row, label in zip(np.asarray(x), y, strict=True):
            guess = np.argmax(row @ w)
            w[:, label] += row
            w[:, guess] -= row
    return params | {"w": w}


NETWORK = {"apply_fn": linear, "params": START}
LEARNERS = {
    "kernel": (KernelLearner(), {}),
    "pipeline": (make_pipeline(StandardScaler(), SVC(C=100)), {}),
    "neighbour": (KNeighborsClassifier(1), {}),
    "network": (perceptron, NETWORK),
}
learners = pytest.mark.parametrize(("learner", "given"), LEARNERS.values(), ids=LEARNERS)


@learners
def test_the_certificate_counts_picked_and_wrong_rows_and_covers_predict(learner, given):
    found = pick_to_learn(learner, X, Y, **given)
    c, counted = found.certificate, {*found.picked, *np.flatnonzero(found.predict(X) != Y)}
    assert (c.n, round(c.empirical_risk * 600), c.predictor) == (600, len(counted), "deterministic")
    assert np.mean(found.predict(NEW) != TRUTH) < c.bound < 0.16 and c.verify()


def repeating(seed):
    """Rows on a grid, with chance repeats, some of which disagree on the label."""
    rows, labels = blobs(300, seed, noise=0.1)
    return np.round(rows / 4) + 0, labels


@learners
def test_only_rows_that_count_change_anything_alone_or_together(learner, given):
    """This is the property on which the theorem rests."""
    rows, labels = repeating(2)

    def stops(kept):
        own = _picking._learner_for(
            learner, rows[kept], labels[kept], *map(given.get, NETWORK), True
        )
        endless = mock.Mock(bound=1, n=np.inf, empirical_risk=1)  # so that every stop is reached
        with mock.patch.object(_picking, "_certify", return_value=endless) as certify:
            _picking._pick(own, None, Ledger.of(0.05), 4, 3, 34, mock.Mock())
        return [(kept[stop.args[1]], kept[stop.args[2]]) for stop in certify.call_args_list]

    def content(numbers):
        return np.c_[rows[numbers], labels[numbers]].tolist()

    rng, whole = np.random.default_rng(0), stops(np.arange(300))
    assert len(whole) > 2 and len(np.unique(content(whole[-1][0]), axis=0)) < len(whole[-1][0])
    for k, (picked, wrong) in enumerate(whole):
        for others in (0, 1, 60):
            kept = rng.permutation(np.unique(np.r_[picked, wrong, rng.choice(300, others)]))
            again = stops(kept)[k]
            assert content(again[0]) == content(picked)
            assert sorted(content(again[1])) == sorted(content(wrong))


def test_chance_repeats_are_picked_one_at_a_time():
    rng = np.random.default_rng(0)
    rows, between = rng.integers(4, size=(4000, 4)) / 10 + 0.3, rng.uniform(0.3, 0.6, (2000, 4))
    found = pick_to_learn(KernelLearner(), rows, rows.sum(axis=1) > 1.85)
    assert len(np.unique(rows[found.picked], axis=0)) == len(found.picked)
    assert np.mean(found.predict(between) != (between.sum(axis=1) > 1.85)) < 0.15
    assert found.certificate.n == 4000 and found.certificate.bound < 0.02


def test_the_commoner_label_of_an_input_wins():
    rng = np.random.default_rng(0)
    rows = rng.integers(2, size=(600, 3))
    found = pick_to_learn(KernelLearner(), rows, rows[:, 0] ^ (rng.random(600) < 0.05))
    assert (found.predict(rows) == rows[:, 0]).all() and found.certificate.bound < 0.2


@pytest.mark.parametrize("learner", [KernelLearner(), SVC(C=0.5)], ids=["kernel", "underfit"])
def test_copies_give_the_model_and_the_bound_of_the_draws_themselves(learner):
    (rows, labels), sizes = blobs(100, 3, noise=0.2), {"batch": 5, "max_picked": 60}
    copies = np.random.default_rng(0).permutation(300) % 100
    plain = pick_to_learn(learner, rows, labels, **sizes)
    call = partial(pick_to_learn, learner, rows[copies], labels[copies], **sizes)
    copied, vouched = call(), call(groups="independent").certificate
    np.testing.assert_array_equal(copies[copied.picked], plain.picked)
    assert (copied.certificate.n, copied.certificate.bound) == (100, plain.certificate.bound)
    assert vouched.n == 300 and vouched.bound < plain.certificate.bound


@pytest.mark.parametrize("name", ["kernel", "pipeline", "network"])
def test_named_columns_are_matched_by_name(name, tmp_path):
    (learner, given), table = LEARNERS[name], pd.DataFrame(X, columns=[*"abcd"])
    found = pick_to_learn(learner, table, pd.Series(Y), **given)
    rows = {"X": table} if name == "pipeline" else {}
    found.save(tmp_path / "model", **rows)
    loaded = pb.load(tmp_path / "model", **given, **(rows and rows | {"model": found.model}))
    for model in (found, loaded):
        assert np.mean(model.predict(table[[*"dcba"]]) != Y) < 0.05
        with pytest.raises(ValueError, match="lacks the column 'd'"):
            model.predict(table.rename(columns={"d": "e"}))


def test_the_stops_share_delta():
    sizes = _picking._listed_sizes(10, 600)
    noisy = pick_to_learn(
        KNeighborsClassifier(1), *blobs(600, 0, 0.3), choices={"k": 3}
    ).certificate
    clean = pick_to_learn(KernelLearner(), X[:, :3] + 9 * np.eye(3)[Y], Y).certificate
    for c, share in ((noisy, 0.5 / 3 / len(sizes)), (clean, 0.5)):
        limit = pb.bounds.pick_to_learn(round(600 * c.empirical_risk), 600, 0.05 * share)
        assert c.bound == pytest.approx(float(limit), rel=1e-5)


def test_picking_goes_on_for_just_as_long_as_a_later_stop_can_win():
    sizes = []

    class Recording(KNeighborsClassifier):
        def fit(self, X, y):
            sizes.append(len(y))
            return super().fit(X, y)

    c = pick_to_learn(Recording(1), *blobs(600, 0, 0.3), batch=2).certificate
    without_errors = pb.bounds.pick_to_learn(max(sizes) + np.array([0, 2]), 600, 0.05 / 2)
    assert without_errors[0] < c.bound <= without_errors[1]


def test_the_kernel_learner_is_kernel_ridge_on_the_picked_rows():
    names = np.array(["a", "b", "c"])
    found = pick_to_learn(KernelLearner(sigma=2, ridge=0.1), X, names[Y], max_picked=25, batch=4)
    gram, new = (1 + rbf_kernel(x, X[found.picked], 1 / 8) for x in (X[found.picked], NEW[:999]))
    ridge = KernelRidge(alpha=0.1, kernel="precomputed")
    scores = ridge.fit(gram, np.eye(3)[Y[found.picked]]).predict(new)
    assert len(found.picked) <= 25
    assert np.mean(found.predict(NEW[:999]) == names[scores.argmax(axis=1)]) > 0.998


def test_pure_noise_and_a_single_class():
    noise = np.random.default_rng(7).integers(2, size=200)
    assert pick_to_learn(KNeighborsClassifier(1), X[:200], noise).certificate.bound > 0.5
    same = pick_to_learn(SVC(), pd.DataFrame(X), ["only"] * 600, start=1)
    assert same.predict(NEW[:2]).tolist() == ["only"] * 2 and same.certificate.bound < 0.02


@pytest.mark.parametrize(
    ("learner", "change", "cause"),
    [
        (SVC, {}, "learner must be"),
        (perceptron, {}, "needs apply_fn"),
        (lambda *_: {"w": START["w"]}, NETWORK, "must return params"),
        (SVC(), NETWORK, "go with a function"),
        (SVC(), {"X": sparse.csr_array(X)}, "must be dense"),
        (make_pipeline(FunctionTransformer(lambda x: x - x.mean(0)), SVC()), {}, "a row alone"),
        (SVC(), {"y": Y[1:]}, "y must"),
        (SVC(), {"groups": np.arange(600) // 2}, "one row of each group"),
        (SVC(), {"batch": 0}, "batch must"),
        (KernelLearner(), {"X": X * np.nan}, "NaN|finite"),
    ],
)
def test_picking_names_bad_input(learner, change, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        pick_to_learn(learner, **{"X": X, "y": Y} | change)


@pytest.mark.slow
def test_a_start_that_knows_the_rows_is_refused_unless_it_is_vouched_for():
    rows, trained = np.tile(X, 8), START | {"w": np.tile(np.eye(4, 3, dtype=np.float32), (8, 1))}
    for call in (
        partial(learn_code, linear, trained, key=KEY, steps=2),
        partial(
            pick_to_learn, lambda params, *_: params, apply_fn=linear, params=trained, batch=99
        ),
        partial(pick_to_learn, make_pipeline(FrozenEstimator(SVC().fit(rows, Y))), batch=99),
    ):
        with pytest.raises(ValueError, match="pass held_out=True"):
            call(rows, Y)
        assert call(rows, Y, held_out=True).certificate.bound < 0.2


def test_refitting_the_model_or_reusing_a_name_of_the_ledger_gains_nothing():
    found = pick_to_learn(SVC(), X, Y, choices={"stopping early": 9, "picking to the end": 9})
    found.model.fit(X, Y[::-1])
    assert np.mean(found.predict(X) != Y) < 0.1
    same = pick_to_learn(SVC(), X, Y, choices={"settings": 9}).certificate
    assert found.certificate.bound >= same.bound * (1 - 1e-9)


def test_all_messages_of_one_size_have_a_total_weight_of_one(x64):
    counts = [np.bincount(m, minlength=3) for m in itertools.product(range(3), repeat=6)]
    assert np.exp(-code_length(np.array(counts, float))).sum() == pytest.approx(1, rel=1e-12)
    law = stats.dirichlet_multinomial(np.full(5, 0.5), 1000)
    own = np.array([50, 200, 500, 200, 50])
    orders = stats.multinomial.logpmf(own, 1000, np.full(5, 0.2)) + 1000 * np.log(5)
    assert code_length(1.0 * own) == pytest.approx(orders - law.logpmf(own), rel=1e-10)


@pytest.fixture(scope="module")
def coded():
    return learn_code(linear, START, X, Y, key=KEY, steps=300)


@pytest.mark.slow
def test_the_weights_can_be_rebuilt_from_a_message_of_the_length_that_is_charged(coded):
    length, c = 0, coded.certificate
    for leaf in map(np.ravel, coded.model.values()):
        step = min(abs(leaf[leaf != 0]), default=1)
        assert np.isin(np.round(leaf / step, 5), range(-2, 3)).all()
        length += code_length(np.bincount(np.rint(leaf / step + 2).astype(int), minlength=5))
    assert c.kl == pytest.approx(float(length) + 2 * np.log(256), rel=1e-5)
    errors = np.sum(linear(coded.model, X).argmax(axis=1) != Y)
    assert stats.binom.logcdf(errors, 600, c.bound) == pytest.approx(np.log(0.05) - c.kl, rel=1e-6)
    assert np.mean(coded.predict(NEW) != TRUTH) < c.bound < 0.15 and c.verify()


@pytest.mark.slow
def test_a_subspace_ties_weights_and_groups_count_once():
    def network(params, x):
        return jnp.tanh(x @ params["body"]) @ params["head"]

    rng = np.random.default_rng(0)
    start = {"body": np.float32(rng.normal(size=(4, 90))), "head": np.zeros((90, 3), np.float32)}
    options = {"dimensions": 30, "levels": 3, "only": "head", "groups": np.arange(600) // 2}
    found = learn_code(network, start, X, Y, key=KEY, steps=300, choices={"size": 4}, **options)
    c = found.certificate
    np.testing.assert_array_equal(found.model["body"], start["body"])
    assert not np.any(np.unique(abs(found.model["head"]), return_counts=True)[1] % 9)
    assert (c.n, c.theorem, c.ledger.choices) == (300, "occam", {"size": 4})
    assert c.kl < 30 * np.log(3) + np.log(256) + 5 and c.verify()
    assert np.mean(found.predict(NEW) != TRUTH) < c.bound < 0.5


@pytest.mark.slow
def test_a_message_counts_copies_once_and_keeps_the_names_of_columns():
    table = pd.DataFrame(np.tile(X[:200], (3, 1)), columns=[*"abcd"])
    found = learn_code(linear, START, table, np.tile(Y[:200], 3), key=KEY, steps=300)
    c, errors = found.certificate, np.sum(found.predict(table[[*"dcba"]][:200]) != Y[:200])
    assert stats.binom.logcdf(errors, 200, c.bound) == pytest.approx(np.log(0.05) - c.kl, rel=1e-6)


@pytest.mark.parametrize("option", [{"levels": 4}, {"levels": 1}, {"dimensions": 0}, {"delta": 1}])
def test_learn_code_names_bad_input(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        learn_code(linear, START, X, Y, key=KEY, **option)


@learners
def test_a_model_comes_back_whole(learner, given, tmp_path):
    found, path = pick_to_learn(learner, X, Y, **given), tmp_path / "model"
    rows = {"X": X} if hasattr(learner, "fit") else {}
    if rows:
        with pytest.raises(ValueError, match="Pass some rows as X="):
            found.save(path)
    found.save(path, **rows)
    loaded = pb.load(path, **given, **(rows and rows | {"model": found.model}))
    np.testing.assert_array_equal(loaded.predict(NEW[:500]), found.predict(NEW[:500]), strict=True)
    np.testing.assert_array_equal(loaded.picked, found.picked)
    assert loaded.certificate == found.certificate
    if rows:
        with pytest.raises(ValueError, match="does not predict on X as"):
            pb.load(path, model=KNeighborsClassifier(1).fit(X, Y[::-1]), X=X)
    if rows or given:
        with pytest.raises(ValueError, match="load must be given"):
            pb.load(path)


@pytest.mark.slow
def test_a_coded_network_comes_back_whole_and_knows_its_function(coded, tmp_path):
    coded.save(path := tmp_path / "model")
    loaded = pb.load(path, **NETWORK)
    np.testing.assert_equal(jax.device_get(loaded.model), jax.device_get(coded.model))
    assert (loaded.certificate, loaded.picked) == (coded.certificate, None)
    with pytest.raises(ValueError, match="does not give the scores"):
        pb.load(path, apply_fn=lambda params, x: -linear(params, x), params=START)
