"""What all kernel models share, against explicit vectors, mpmath and scikit-learn."""

import dataclasses

import mpmath
import numpy as np
import pytest

from pbjax.models._kernels import Kernel
from pbjax.models.linear import _expansion, svm_grid
from pbjax.models.linear._expansion import Basis, Expansion

RNG = np.random.default_rng(0)
X, TARGETS = RNG.normal(size=(40, 3)), RNG.normal(size=40)
LINEAR = Kernel("linear", constant=0.0)


def vectors(f):
    """A linear expansion's weights, with that of the constant feature last."""
    return np.vstack([f.landmarks.T @ f.coefficients, f.bias / f.intercept])


def test_an_expansion_behaves_as_its_weight_vectors_do():
    rng, beta = np.random.default_rng(1), np.array([0.5, 2.0])
    sparse = rng.normal(size=(30, 2)) * (np.arange(30) % 3 == 0)[:, None]
    f = Expansion(LINEAR, X[:30], sparse, rng.normal(size=2), beta)
    g = Expansion(LINEAR, X[30:], rng.normal(size=(10, 2)), rng.normal(size=2), beta)
    u, v = vectors(f), vectors(g)
    scores = X @ u[:3] + beta * u[3]
    np.testing.assert_allclose(f.scores(X), scores)
    spreads = np.hypot(np.linalg.norm(X, axis=1)[:, None], beta)
    np.testing.assert_allclose(f.scores(X, standard=True), scores / spreads)
    np.testing.assert_allclose(f.inner(g), np.sum(u * v, axis=0))
    assert f.times(-2).plus(g).kl() == pytest.approx(np.sum((v - 2 * u) ** 2) / 2)
    assert f.pick(1).squared_norms() == pytest.approx(u[:, 1] @ u[:, 1])
    assert len(f.pruned().landmarks) == 10 and f.times(0).kl() == 0


@pytest.mark.parametrize("distance", [0.0, 9.9, 1e4])
def test_a_norm_whose_terms_cancel_is_never_too_small(distance, monkeypatch):
    """At a distance of 9.9 from the origin, the kernel's own rounding is at its worst."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(8, 2)) * 1e-7 + [distance, 0]
    coefficients = rng.normal(size=(8, 20)) * 1e6
    f = Expansion(Kernel("rbf"), points, coefficients - coefficients.mean(axis=0))
    with mpmath.workdps(60):
        exact = np.frompyfunc(mpmath.mpf, 1, 1)
        squares = np.sum((exact(points)[:, None] - exact(points)) ** 2, axis=2)
        gram, alpha = np.frompyfunc(mpmath.exp, 1, 1)(-squares) + 1, exact(f.coefficients)
        truth = np.sum(alpha * (gram @ alpha), axis=0).astype(float)
    assert (f.squared_norms() >= truth).all()
    monkeypatch.setattr(_expansion, "_KERNEL_ERROR", 0)
    assert (f.squared_norms() < truth).any()


def test_coordinates_keep_the_inner_products_of_the_features():
    kernel = Kernel("poly", degree=2)
    basis = Basis.spanning(kernel, X)
    features = basis.coordinates(X)
    assert len(basis) == 10  # the monomials of degree at most 2 in 3 variables
    np.testing.assert_allclose(features @ features.T, (X @ X.T + 1) ** 2 + 1)
    weights = TARGETS[:10]
    np.testing.assert_allclose(basis.expansion(weights).scores(X), features @ weights)
    assert basis.expansion(weights).kl() == pytest.approx(weights @ weights / 2)


def test_a_precomputed_kernel_keeps_its_columns_through_the_split():
    """The solution's KL, from its scores alone, is wrong if any row took another's number."""
    gram = Kernel("rbf", 0.5, constant=0.0)(X, X)
    grid = svm_grid(gram, X[:, 0] > 0, kernel="precomputed", learner="prior-svm", C=1, intercept=1)
    model = grid.select(predictor="gibbs", mu=3)
    (bias,) = model.decision_function(np.zeros((1, 40)))
    alpha = model.decision_function(np.eye(40)) - bias
    assert alpha @ gram @ alpha + bias**2 == pytest.approx(2 * model.certificate.kl)
    assert np.mean((model.decision_function(gram) > 0) == (X[:, 0] > 0)) > 0.9


def test_landmarks_and_coefficients_must_match():
    with pytest.raises(ValueError, match="do not match"):
        dataclasses.replace(Expansion(LINEAR, X, TARGETS), landmarks=X[1:])
