import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import LinearSVC

from pbjax import Rows
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._kernels import KERNELS, Kernel
from pbjax.models.linear import _ridge as ridge
from pbjax.models.linear._expansion import Basis


def numeric(X):
    return Inputs(X, np.empty((len(X), 0), object))


def sample(rows, groups=None):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3))
    y = np.argmax(X + rng.normal(size=X.shape), axis=1)
    order = (given := Rows(X, groups=groups)).order(rng)
    return given.with_data((numeric(X), y), checked=False).in_order(order)


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_and_their_coordinates_match_scikit_learn(name):
    points = np.random.default_rng(0).normal(size=(30, 3))
    kernel = Kernel(name, 0.5, constant=2.0)
    options = {} if name == "linear" else {"gamma": 0.5}
    gram = pairwise_kernels(points, metric=name, **options) * (0.5 if name == "linear" else 1) + 2
    np.testing.assert_allclose(kernel(points, points), gram, rtol=1e-12)
    np.testing.assert_allclose(kernel.diagonal(points), np.diag(gram), rtol=1e-12)
    basis = Basis.spanning(kernel, points)
    assert len(basis.landmarks) == {"rbf": 30, "linear": 4, "poly": 20}[name]
    coordinates = basis.coordinates(points)
    np.testing.assert_allclose(coordinates @ coordinates.T, gram, atol=1e-7)


@pytest.mark.parametrize("groups", [None, np.repeat(np.arange(20), [2, 4] * 10)])
def test_the_fit_and_its_error_match_refitting_without_each_group(groups, monkeypatch):
    monkeypatch.setitem(ridge._ROUNDS, "rbf", 0)
    s = sample(60, groups)
    owners = np.arange(60) if groups is None else s.groups
    encoder, kernel = Encoder.learn(s.data[0], "standard"), Kernel("rbf", 2.0)
    machine, _, _, error, _ = ridge.fit_classifier(
        s, np.arange(3), ridge.Setting(encoder, kernel, 0.1)
    )
    gram, targets = kernel(encoder(s.data[0]), encoder(s.data[0])), np.eye(3)[s.data[1]]

    def predicted(train, test):
        ridge = KernelRidge(alpha=0.1, kernel="precomputed").fit(
            gram[train][:, train], targets[train]
        )
        return ridge.predict(gram[test][:, train]).argmax(axis=1)

    assert (machine.scores(s.data[0]).argmax(axis=1) == predicted(owners >= 0, owners >= 0)).all()
    errors = sum(
        np.mean(predicted(owners != g, owners == g) != s.data[1][owners == g]) for g in range(s.n)
    )
    assert error == pytest.approx((errors + 0.5) / (s.n + 1))


def test_a_linear_prior_is_the_squared_hinge_svm():
    s = sample(300)
    encoder = Encoder.learn(s.data[0], "standard")
    machine, *_ = ridge.fit_classifier(
        s, np.arange(3), ridge.Setting(encoder, Kernel("linear"), 0.5)
    )
    svm = LinearSVC(C=1.0, tol=1e-10).fit(encoder(s.data[0]), s.data[1])
    weights = machine.coefficients.T @ machine.landmarks
    np.testing.assert_allclose(weights / weights[0, 0], svm.coef_ / svm.coef_[0, 0], atol=1e-4)


def test_past_the_limit_landmarks_stand_in_for_the_rows(monkeypatch):
    s = sample(900)
    setting = ridge.Setting(Encoder.learn(s.data[0], "standard"), Kernel("rbf", 1.0), 1.0)
    monkeypatch.setitem(ridge._ROUNDS, "rbf", 0)
    exact, _, _, *exact_errors = ridge.fit_classifier(s, np.arange(3), setting)
    monkeypatch.setattr(ridge, "LANDMARKS", 200)
    monkeypatch.setattr(ridge, "_CELLS_IN_MEMORY", 80_000)
    machine, _, _, *errors = ridge.fit_classifier(s, np.arange(3), setting)
    assert len(machine.landmarks) <= 200 < len(exact.landmarks)
    assert np.mean(machine.scores(s.data[0]).argmax(1) == exact.scores(s.data[0]).argmax(1)) > 0.98
    assert errors == pytest.approx(exact_errors, abs=0.08)


@pytest.mark.parametrize("scaling", ["range", "standard", "log"])
def test_encoding_ignores_units_and_survives_extremes(scaling):
    X = np.random.default_rng(0).lognormal(size=(50, 4))
    X[:, 2], X[:, 3], X[0, 0] = 7, np.nan, np.nan
    encoded = Encoder.learn(numeric(X), scaling)(numeric(X))
    assert encoded.var(axis=0).sum() == pytest.approx(1)
    for unit in (1e-300, 1e306):
        encoder = Encoder.learn(numeric(X * unit), scaling)
        np.testing.assert_allclose(encoder(numeric(X * unit)), encoded, atol=1e-9)
        assert np.isfinite(encoder(numeric(np.full((1, 4), -1.7e308)))).all()


def test_a_shuffle_keeps_groups_whole_and_thinning_spreads_over_them():
    names = np.repeat(np.arange(10), np.arange(1, 11))
    s = Rows(names, groups=names).shuffled(np.random.default_rng(0))
    first, rest = s.examples(0, 4), s.examples(4)
    assert (first.n, rest.n) == (4, 6) and not set(first.data) & set(rest.data)
    assert sorted(s.thinned(10).data) == list(range(10))
    np.testing.assert_allclose(np.bincount(s.groups, s.weights), 0.1)
