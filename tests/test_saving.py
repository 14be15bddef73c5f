"""A saved model comes back with the same predictions and certificates, by any way to open it."""

import copy
import dataclasses
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.ensemble import BaggingClassifier, ExtraTreesClassifier, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

import pbjax as pb
from pbjax import estimators
from pbjax.models import bandits, density, finite, linear, vote

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, NEW = RNG.normal(size=(2, 200, 3))
THREE = np.array(["low", "mid", "=top"])[np.digitize(X[:, 0] + X[:, 1] ** 2, [0, 1.5])]
TWO = X[:, 0] > 0
GAPS = np.where(RNG.random(X.shape) < 0.2, np.nan, X)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def reloaded(model, path):
    model.save(path)
    assert type(type(model).load(path)) is type(model)
    return pb.load(path)


def forest(kind=RandomForestClassifier, **options):
    return kind(n_estimators=5, random_state=0, **options)


@pytest.mark.parametrize(
    ("model", "shape", "rows", "y"),
    [
        (forest(), np.asarray, GAPS, THREE),
        (forest(ExtraTreesClassifier, bootstrap=True), sparse.csr_matrix, X, TWO),
        (forest(BaggingClassifier, max_features=2), np.asarray, X, THREE.astype(object)),
        (forest(max_leaf_nodes=6), lambda x: pd.DataFrame(x, columns=[*"abc"]), X, 7 * TWO),
        (forest(min_samples_split=500), np.asarray, X, TWO),
    ],
)
def test_stored_trees_vote_as_scikit_learn_does(path, model, shape, rows, y):
    certified = vote.certify_ensemble(model.fit(shape(rows), y), shape(rows), y)
    loaded = reloaded(reloaded(certified, path), path)
    # Values on, and just beside, a threshold tell float32 from float64 and ≤ from <.
    cuts = np.concatenate([tree.tree_.threshold for tree in model.estimators_])
    cuts = cuts[np.isfinite(cuts)]
    edges = np.repeat(np.r_[cuts, cuts * (1 + 1e-9), cuts * (1 - 1e-7)][:, None], 3, axis=1)
    new = shape(np.vstack([NEW, rows, edges]))
    for own, stored in zip(certified._voters.votes(new), loaded._voters.votes(new), strict=True):
        np.testing.assert_array_equal(own, stored)
    np.testing.assert_array_equal(loaded.predict(new), certified.predict(new), strict=True)
    assert repr(loaded) == repr(certified) and loaded.certificate == certified.certificate
    with pytest.raises(ValueError, match=r"feature|lacks the column"):
        loaded.predict(new[["c", "b"]] if hasattr(new, "columns") else new[:, :2])


def test_a_list_of_trees_is_stored_though_each_knows_other_classes(path):
    trees = [DecisionTreeClassifier().fit(X[k != THREE], THREE[k != THREE]) for k in set(THREE)]
    labels = np.array(["low", "mid", "=top"])[np.digitize(NEW[:, 0] + NEW[:, 1] ** 2, [0, 1.5])]
    certified = vote.certify_ensemble(trees, NEW, labels)
    np.testing.assert_array_equal(reloaded(certified, path).predict(X), certified.predict(X))
    with pytest.raises(ValueError, match="takes neither model nor X"):
        pb.load(path, model=trees, X=X)


def test_other_voters_are_given_again_and_recognised(path):
    voters = [GaussianNB().fit(X, TWO), lambda rows: rows[:, 1] > 0]
    certified = vote.certify_ensemble(voters, NEW, NEW[:, 0] > 0)
    with pytest.raises(ValueError, match="pass some rows as X="):
        certified.save(path)
    assert not path.exists()
    certified.save(path, X=X)
    loaded = pb.load(path, model=copy.deepcopy(voters), X=X)
    np.testing.assert_array_equal(loaded.predict(NEW), certified.predict(NEW))
    for given, cause in [
        ({}, "does not hold its voters"),
        ({"model": voters[:1], "X": X}, "has 2 voters, and model has 1"),
        ({"model": voters[::-1], "X": X}, "voter 0 does not vote"),
        ({"model": [voters[0], lambda rows: rows[:, 1] > 0.1], "X": X}, "voter 1 does not vote"),
        ({"model": voters, "X": NEW}, "does not vote"),
    ]:
        with pytest.raises(ValueError, match=f"model: .*{cause}"):
            pb.load(path, **given)


def test_a_random_voter_is_refused_before_it_makes_a_file_that_cannot_open(path):
    certified = vote.certify_ensemble([lambda rows: RNG.random(len(rows)) < 0.5] * 2, X, TWO)
    with pytest.raises(ValueError, match="change from call to call"):
        certified.save(path, X=X)


TABLE = pd.DataFrame({"x": GAPS[:, 0], "kind": np.where(X[:, 1] > 0, "ä", None)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (estimators.KLBoostClassifier(gamma=1.0, C=1.0), TABLE),
        (estimators.KLBoostClassifier(gamma=1.0, C=1.0, voters="precomputed"), np.tanh(X)),
        (estimators.DirichletStumpsClassifier(), TABLE),
        (estimators.MinCqClassifier(margin=0.01), TABLE),
        (estimators.SampleCompressionClassifier(gamma=1.0, aligned=True), TABLE[:80]),
    ],
)
def test_a_vote_estimator_comes_back_whole(path, model, rows):
    with pytest.raises(NotFittedError):
        model.save(path)
    loaded = reloaded(model.fit(rows, np.where(TWO, "já", "nee")[: len(rows)]), path)
    np.testing.assert_array_equal(loaded.decision_function(rows), model.decision_function(rows))
    np.testing.assert_array_equal(loaded.predict(rows), model.predict(rows), strict=True)
    assert (loaded.certificate_, loaded.get_params()) == (model.certificate_, model.get_params())


def laplacian(A, B, gamma=0.5):
    return np.exp(-gamma * abs(A[:, None] - B).sum(axis=2))


def with_fixed_noise(predict, *rows, **options):
    with mock.patch.object(np.random, "default_rng", return_value=np.random.default_rng(0)):
        return predict(*rows, **options)


@pytest.mark.parametrize("kernel", ["poly", "precomputed", laplacian])
def test_kernel_machines_come_back_whole(path, kernel):
    rows, new = (laplacian(Z, X) for Z in (X, NEW)) if kernel == "precomputed" else (X, NEW)
    given = {"kernel": kernel} if callable(kernel) else {}
    drawing = {"diagonal": 1.0} if kernel == "precomputed" else {}
    options = {"kernel": kernel, "landmarks": 20}
    grid = linear.svm_grid(rows, np.where(TWO, "a", "b"), C=1, intercept=0.5, **options)
    ridge = {"target_range": (-1, 1), "predictor": "gibbs"}
    for model, extra in [
        (grid.select(predictor="gibbs", mu=3), drawing),
        (linear.kernel_ridge(rows, np.tanh(X[:, 0]), **ridge, **options), drawing),
        (linear.kernel_ranker(rows, TWO, **options), {}),
    ]:
        model.save(path)
        loaded = pb.load(path, **given)
        found, expected = (with_fixed_noise(m.predict, new, **extra) for m in (loaded, model))
        np.testing.assert_array_equal(found, expected, strict=True)
        np.testing.assert_array_equal(loaded.decision_function(new), model.decision_function(new))
        assert repr(loaded) == repr(model) and loaded.certificate == model.certificate
        assert path.stat().st_size < 20_000  # a precomputed matrix is not in it
    if given:
        with pytest.raises(ValueError, match="pass that to load as kernel="):
            pb.load(path)
    with pytest.raises(ValueError, match="does not give the values" if given else "takes none"):
        pb.load(path, kernel=lambda A, B: laplacian(A, B, 0.5001))


def test_a_subclass_loads_as_itself(frozen):
    class Mine(estimators.PACBayesClassifier):
        pass

    assert type(Mine.load(frozen / "model-v1.pbjax")) is Mine


def test_a_selection_comes_back_whole(path):
    found = finite.select(1 / (1 + np.exp(X + np.eye(3)[1])), bound="lever")
    loaded = reloaded(found, path)
    np.testing.assert_equal(vars(loaded), vars(found))
    assert loaded.best == 1


def test_a_density_comes_back_whole(path):
    pairs = RNG.integers((4, 5), size=(100, 2))
    found = density.fit_grid_density(pairs, key=KEY, shape=(6, 5), n_clusters=(2, 3), restarts=1)
    loaded, grid = reloaded(found, path), list(np.ndindex(6, 5))
    np.testing.assert_array_equal(loaded.log_prob(grid), found.log_prob(grid))
    assert loaded.certificate == found.certificate


def test_policies_come_back_whole(path):
    actions = RNG.integers(2, size=200)
    log = actions, actions == TWO, np.full(200, 0.5)
    table = bandits.certify_policy(np.eye(2), 1 * TWO, *log, floor=0.5, compare=True)
    np.testing.assert_equal(vars(reloaded(table, path)), vars(table))
    softmax = bandits.learn_softmax_policy(X, *log, n_actions=2, key=KEY, floor=0.5, passes=2)
    loaded = reloaded(softmax, path)
    np.testing.assert_array_equal(loaded.policy.act(KEY, NEW), softmax.policy.act(KEY, NEW))
    np.testing.assert_equal(vars(loaded.policy.posterior), vars(softmax.policy.posterior))
    assert (loaded.certificate, loaded.gain) == (softmax.certificate, None)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("bandit-v1.zip", "Bandit"),
        ("certificate-v1.json", "Certificate"),
        ("clustering-v1.pbjax", "CoClustering"),
        ("model-v1.pbjax", "PACBayesClassifier"),
        ("regressor-v1.pbjax", "PACBayesRegressor"),
        ("sweep-v1.zip", "Sweep"),
    ],
)
def test_load_tells_the_kind_from_the_file(frozen, name, kind):
    assert type(pb.load(frozen / name)).__name__ == kind


def test_load_passes_on_what_a_network_needs(frozen):
    given = {"apply_fn": lambda params, x: x @ params["w"], "params": {"w": np.float32([0, 0])}}
    assert pb.load(frozen / "network-v1.pbjax", **given).certificate.verify()
    with pytest.raises(TypeError, match="'apply_fn' and 'params'"):
        pb.load(frozen / "network-v1.pbjax")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("training-v1.zip", r"holds a pbjax training: use minimize\(checkpoint="),
        ("checkpoint-v1.zip", r"holds a pbjax checkpoint: use sweep\(checkpoint="),
        ("model-v1.csv", "not a certificate"),
    ],
)
def test_load_says_what_it_cannot_open(frozen, name, cause):
    with pytest.raises(ValueError, match=cause):
        pb.load(frozen / name)


@pytest.mark.parametrize(
    ("name", "field", "changed", "cause"),
    [
        ("policy-v1.pbjax", "policy", lambda x: 2 * x.policy, "policy"),
        ("policy-v1.pbjax", "gain", lambda x: x.certificate, "value and gain"),
        ("density-v1.pbjax", "marginals", lambda x: tuple(2 * p for p in x.marginals), "total"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(name, field, changed, cause, frozen, tmp_path):
    found = pb.load(frozen / name)
    dataclasses.replace(found, **{field: changed(found)}).save(tmp_path / "changed")
    with pytest.raises(ValueError, match=cause):
        pb.load(tmp_path / "changed")
