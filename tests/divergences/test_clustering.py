import itertools
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy.special import rel_entr

from pbjax.divergences._clustering import clustering_kl, log_shtarkov, mutual_information


def maximum_likelihood(word, k):
    counts = np.bincount(word, minlength=k).tolist()
    return mpmath.fprod((mpmath.mpf(c) / len(word)) ** c for c in counts)


@pytest.mark.parametrize(("k", "n"), [(1, 5), (2, 1), (2, 9), (3, 6), (5, 4), (9, 2)])
def test_the_shtarkov_sum_is_just_above_the_sum_over_all_words(k, n):
    with mpmath.workdps(40):
        words = itertools.product(range(k), repeat=n)
        exact = mpmath.log(mpmath.fsum(maximum_likelihood(word, k) for word in words))
        assert exact <= log_shtarkov(k, n) <= exact + 1e-12


@pytest.mark.parametrize(
    ("k", "n", "value"), [(2, 1000, 40.30321293), (2, 10**9, 39633.939646), (4, 10, 37.96129408)]
)
def test_known_shtarkov_sums(k, n, value):
    assert math.exp(log_shtarkov(k, n)) == pytest.approx(value, rel=1e-9)


def test_two_draws_from_a_huge_alphabet():
    k = 200_000
    assert 0 <= log_shtarkov(k, 2) - math.log(k + k * (k - 1) / 4) < 1e-8


@pytest.mark.parametrize("concentration", [0.05, 1, 50])
def test_the_clustering_kl_bounds_the_enumerated_kl(concentration):
    rows = np.random.default_rng(0).dirichlet(np.full(3, concentration), 5)
    words = np.array(list(itertools.product(range(3), repeat=5)))
    prior = np.array([float(maximum_likelihood(word, 3)) for word in words])
    exact = rel_entr(rows[np.arange(5), words].prod(axis=1), prior / prior.sum()).sum()
    information = rel_entr(rows, rows.mean(axis=0)).sum()
    assert mutual_information(rows) == pytest.approx(information / 5, rel=1e-4)
    assert exact <= information + np.log(prior.sum()) <= clustering_kl(rows)
    assert clustering_kl(rows) == pytest.approx(information + np.log(prior.sum()), rel=1e-4)


def test_gradients_are_finite_at_zeros_and_bad_rows_are_refused():
    hard = jnp.eye(3)[np.array([0, 0, 1, 1, 1])]
    value_and_slope = jax.jit(jax.value_and_grad(clustering_kl))
    assert np.isfinite(value_and_slope(hard)[1]).all()
    assert np.isnan(value_and_slope(hard / 2)[0])
    with pytest.raises(ValueError, match="sum of each row of assignments must be 1"):
        clustering_kl(hard / 2)
    with pytest.raises(ValueError, match="items, clusters"):
        clustering_kl(np.ones(1))
