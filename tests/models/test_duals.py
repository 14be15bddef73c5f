"""The duals, against SciPy's general solver for constrained problems."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.metrics.pairwise import rbf_kernel

from pbjax.models.linear import _svm_learners


@pytest.fixture(params=range(3))
def problem(request):
    rng = np.random.default_rng(request.param)
    X = rng.normal(size=(40, 2))
    y = np.sign(X[:, 0] + X[:, 1] ** 2 - 0.5 + rng.normal(size=40) / 2)
    return rbf_kernel(X, gamma=0.7) + 0.25, y, 0.3 * np.tanh(X[:, 0] + 0.2)


def general_qp(gram, y, linear, C, equality=None):
    Q = gram * np.outer(y, y)
    constraints = [] if equality is None else {"type": "eq", "fun": lambda a: a @ equality}
    result = minimize(
        lambda a: (a @ Q @ a / 2 - linear @ a, Q @ a - linear),
        np.zeros(len(y)),
        jac=True,
        method="SLSQP",
        bounds=[(0, C)] * len(y),
        constraints=constraints,
        options={"ftol": 1e-12, "maxiter": 2000},
    )
    return result.x * y, -result.fun


def primal(gram, y, coefficients, offset, C):
    hinge = np.maximum(0, 1 - y * (gram @ coefficients + offset)).sum()
    return coefficients @ gram @ coefficients / 2 + C * hinge


@pytest.mark.parametrize("C", [0.1, 10.0])
@pytest.mark.parametrize("eta", [0.0, 4.0])
def test_prior_svm(problem, C, eta, monkeypatch):
    monkeypatch.setattr(_svm_learners, "_TOLERANCE", 1e-7)
    gram, y, g = problem
    ours = _svm_learners.prior_svm(gram, y, eta * g, C)
    expected, optimum = general_qp(gram, y, 1 - eta * y * g, C)
    np.testing.assert_allclose(gram @ ours, gram @ expected, atol=1e-3)
    assert primal(gram, y, ours, eta * g, C) == pytest.approx(optimum, rel=1e-5)


@pytest.mark.parametrize("C", [0.1, 10.0])
def test_eta_prior_svm(problem, C, monkeypatch):
    monkeypatch.setattr(_svm_learners, "_TOLERANCE", 1e-7)
    gram, y, g = problem
    ours, eta = _svm_learners.eta_prior_svm(gram, y, g, C)
    expected, optimum = general_qp(gram, y, np.ones(len(y)), C, equality=y * g)
    np.testing.assert_allclose(gram @ ours, gram @ expected, atol=1e-3)
    assert primal(gram, y, ours, eta * g, C) == pytest.approx(optimum, rel=1e-5)
    assert ours @ g == pytest.approx(0, abs=1e-8)


def test_a_perfect_prior_is_only_rescaled(problem):
    gram, y, g = problem
    ours, eta = _svm_learners.eta_prior_svm(gram, y, y * abs(g), 1.0)
    assert primal(gram, y, ours, eta * y * abs(g), 1.0) == pytest.approx(0, abs=1e-9)
