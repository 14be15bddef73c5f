import itertools
import math
from functools import partial

import numpy as np
import pytest
from scipy import stats

from pbjax import bounds, certify, kl_inverse
from pbjax.bounds import _dependent


def test_the_transductive_moment_is_the_reference_value():
    assert 9.52107836 <= math.exp(_dependent.log_transductive_moment(7, 11)) <= 9.52107836 * 1.0001


@pytest.mark.parametrize(("n", "u"), [(1, 1), (3, 500), (400, 2), (300, 300)])
def test_the_moment_for_huge_pools_is_never_below_the_exact_one(n, u, monkeypatch):
    exact = _dependent.log_transductive_moment(n, u)
    monkeypatch.setattr(_dependent, "_LARGEST_EXACT", 0)
    assert _dependent.log_transductive_moment.__wrapped__(n, u) >= exact


@pytest.mark.parametrize(("n", "u"), [(30, 10), (15, 60)])
def test_transductive_covers_the_best_of_many_classifiers_on_any_pool(n, u, x64):
    delta, classifiers, k = 0.2, 20, np.arange(n + 1)
    limits = np.asarray(bounds.transductive(k / n, np.log(classifiers), n, delta, unlabelled=u))
    for errors in range(n + u + 1):
        chances = stats.hypergeom.pmf(k, n + u, errors, n)
        assert classifiers * chances[(errors - k) / u > limits].sum() <= delta


def test_transductive_tends_to_the_kl_bound_for_a_large_pool(x64):
    ours = float(bounds.transductive(0.1, 5, 1000, 0.05, unlabelled=10**6))
    c = (5 + _dependent.log_transductive_moment(1000, 10**6) - math.log(0.05)) / 1000
    assert ours == pytest.approx(float(kl_inverse(0.1, c)), abs=1e-4)


def test_chromatic_covers_the_auc_of_binary_scores(x64):
    """Positives score 1 with chance a and negatives 1 with chance b. A tie loses."""
    positives, negatives, delta = 12, 30, 0.2
    i, j = np.ix_(range(positives + 1), range(negatives + 1))
    risk = 1 - i * (negatives - j) / (positives * negatives)
    limits = np.asarray(bounds.chromatic(risk, 0, positives * negatives, delta, chi=negatives))
    np.testing.assert_allclose(limits, bounds.seeger(risk, 0, positives, delta), rtol=1e-12)
    for a, b in itertools.product(np.linspace(0, 1, 11), repeat=2):
        chances = stats.binom.pmf(i, positives, a) * stats.binom.pmf(j, negatives, b)
        assert chances[limits < 1 - a * (1 - b)].sum() <= delta


def test_chi_cannot_exceed_n():
    with pytest.raises(ValueError, match="n/chi"):
        bounds.chromatic(0.1, 1, 10, 0.05, chi=11)


def test_certificates_state_the_right_sampling():
    pool = certify(0.1, 5, 1000, 0.05, bound=partial(bounds.transductive, unlabelled=50))
    assert "unlabelled" in pool.quantity and "uniformly at random" in pool.assumptions[0]
    pairs = certify(0.1, 5, 1000, 0.05, bound=partial(bounds.chromatic, chi=4))
    assert pairs.verify() and "chromatic" in pairs.assumptions[0]
