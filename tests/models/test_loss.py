import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from pbjax.models.linear import gibbs_risk

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))


def test_two_classes_match_drawn_classifiers(x64):
    rng = np.random.default_rng(1)
    w, y = np.array([1.5, -1.0, 0.5]), np.sign(X[:, 0] + 0.3)
    margins = y * ((w + rng.normal(size=(200_000, 3))) @ X.T) / np.linalg.norm(X, axis=1)
    for theta in (0.0, 0.7):
        risk = float(gibbs_risk(w, X, y, margin=theta))
        assert risk == pytest.approx((margins <= theta).mean(), abs=2e-3)


@pytest.mark.parametrize("theta", [0.0, 1.0])
def test_many_classes_lie_between_the_exact_risk_and_a_union_bound(x64, theta):
    w = np.random.default_rng(2).normal(size=(3, 4)) * 4
    scores = X @ w / np.linalg.norm(X, axis=1, keepdims=True)
    for x, s in zip(X[:8], scores, strict=False):
        leads = s.max() - np.delete(s, s.argmax()) - np.sqrt(2) * theta

        def wins(z, leads=leads):
            return stats.norm.pdf(z) * stats.norm.cdf(leads + z).prod()

        exact = 1 - integrate.quad(wins, -10, 10)[0]
        union = stats.norm.sf(leads / np.sqrt(2)).sum()
        ours = gibbs_risk(w, x[None], s.argmax()[None], margin=theta)
        assert exact - 1e-12 <= ours <= union + 1e-12


def test_two_opposite_columns_are_the_binary_posterior(x64):
    w, y = np.array([1.5, -1.0, 0.5]), np.sign(X[:, 1])
    pair = np.column_stack([-w, w]) / np.sqrt(2)
    assert float(gibbs_risk(pair, X, y > 0)) == pytest.approx(float(gibbs_risk(w, X, y)), rel=1e-12)


def test_a_wide_margin_keeps_its_tail():
    assert float(gibbs_risk([10.0], [[3.0]], [1])) == pytest.approx(7.62e-24, rel=1e-3, abs=0)
    pair = [[0.0, 10 * np.sqrt(2)]]
    assert float(gibbs_risk(pair, [[3.0]], [1])) == pytest.approx(7.62e-24, rel=1e-3, abs=0)


@pytest.mark.parametrize(
    "w", [np.zeros(2), np.zeros((2, 3)), np.array([[99.0, 0, 0], [99.0, 0, 0]])]
)
def test_gradients_are_finite_at_zero_and_when_hopeless(w):
    rows = jnp.array([[0.0, 0.0], [1.0, 2.0]])
    gradients = jax.grad(gibbs_risk, (0, 1))(w, rows, jnp.array([1, 1]))
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_a_row_of_zeros_is_a_fair_coin():
    assert gibbs_risk([5.0, 5.0], [[0.0, 0.0]], [1]) == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], [[1.0]], [0]), "y must be −1 or \\+1"),
        (([[1.0, 2.0]], [[1.0]], [2]), "y must be a class from 0 to 1"),
        (([1.0], [[np.nan]], [1]), "X must be finite"),
        (([1.0], [[1.0], [2.0]], [[1], [1]]), "shapes"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        gibbs_risk(*arguments)


def test_bad_traced_labels_give_nan():
    assert np.isnan(jax.jit(gibbs_risk)(jnp.ones(1), jnp.ones((1, 1)), jnp.zeros(1)))


def test_the_risk_is_imported_without_scikit_learn_or_pandas():
    code = "import sys; from pbjax.models.linear import gibbs_risk; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jax" in loaded and not {"sklearn", "pandas"} & set(loaded)
