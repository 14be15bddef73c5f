"""Variance-sensitive, betting and localised bounds."""

import itertools
from functools import partial

import jax
import mpmath
import numpy as np
import pytest
from scipy import optimize, special, stats

from pbjax import bounds, certify, kl_inverse, sweep
from pbjax.certificates._theorems import curvature_of
from pbjax.posteriors import Categorical

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(
    ("form", "variance", "risk"),
    [("closed", 0.05267176, 0.14464458), ("grid", 0.04058276, 0.13652916)],
)
def test_reference_values(form, variance, risk):
    assert float(bounds.variance(0.01, 5, 1000, 0.025, form=form)) == pytest.approx(
        variance, abs=5e-9
    )
    found = bounds.empirical_bernstein(0.1, 0.01, 5, 1000, 0.05, form=form)
    assert float(found) == pytest.approx(risk, abs=5e-9)
    assert bounds.empirical_bernstein(0.1, 0.01, 5, 1000, 0.05) < found


def test_lever_reference_value_and_certificate():
    assert float(bounds.lever(0.1, 100, 1000, 0.05)) == pytest.approx(0.17674333, abs=1e-8)
    certificate = certify(0.1, 100, 1000, 0.05, bound=bounds.lever)
    assert certificate.parameters == {"gamma": 100} and certificate.verify()
    assert certificate.kl == pytest.approx(100 * np.sqrt(np.log(40.3032 / 0.05) / 500) + 5, 1e-6)


def test_a_tiny_variance_takes_the_second_branch():
    points = 1 + np.ceil(np.log(np.sqrt((np.e - 2) * 1000 / (4 * np.log(20)))) / np.log(1.15))
    closed = bounds.bernstein(0.1, 1e-9, 5, 1000, 0.05, form="closed")
    assert float(closed) == pytest.approx(0.1 + 2 * (5 + np.log(points / 0.05)) / 1000)


@pytest.mark.parametrize("form", ["grid", "closed"])
@pytest.mark.parametrize("ratio", [1.01, 4.0])
def test_the_second_route_finds_the_same_grid_point(form, ratio):
    rng, bound = np.random.default_rng(0), partial(bounds.empirical_bernstein, ratio=ratio)
    for variance, kl, n in 10 ** rng.uniform([-8, -1, 1], [-0.7, 3, 8], (10, 3)):
        both = [
            certify(
                0.3,
                kl,
                int(n),
                0.05,
                bound=partial(bound, form=f),
                statistics={"variance": variance},
            )
            for f in ("exact", form)
        ]
        assert both[0].bound <= both[1].bound + 1e-15 and both[0].verify() and both[1].verify()


def three_valued(n):
    """Every sample of n losses from {0, 0.4, 1}, as counts and as its statistics."""
    counts = np.array([(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)])
    values = np.array([0, 0.4, 1])
    risk, second = counts @ values / n, counts @ values**2 / n
    return counts, values, risk, second, np.maximum(0, second - risk**2) * n / (n - 1)


@pytest.mark.parametrize(
    "law", [(0, 0.98, 0.02), (0.02, 0.96, 0.02), (0.9, 0.1, 0), (0.3, 0.4, 0.3)]
)
def test_exact_failure_rates_on_three_valued_losses(law):
    n, delta = 200, 0.3
    counts, values, risk, second, variance = three_valued(n)
    chance, mean = stats.multinomial.pmf(counts, n, law), values @ law
    true_variance, common = values**2 @ law - mean**2, (0, n, delta)
    for limit, truth in [
        (bounds.bernstein(risk, true_variance, *common), mean),
        (bounds.empirical_bernstein(risk, variance, *common), mean),
        (bounds.unexpected_bernstein(risk, second, *common), mean),
        (bounds.split_kl(risk, 0.6 * counts[:, 2] / n, *common, pivot=0.4), mean),
        (bounds.variance(variance, *common), true_variance),
    ]:
        assert chance[np.asarray(limit) < truth].sum() <= delta


def test_split_kl_is_the_published_form():
    radius, below, above = (5 + np.log(2 * 40.30324 / 0.05)) / 1000, 0.05, 0.02
    lower = 1 - kl_inverse(1 - below / 0.3, radius)
    found = bounds.split_kl(0.3 + above - below, above, 5, 1000, 0.05, pivot=0.3)
    assert float(found) == pytest.approx(
        float(0.3 + 0.7 * kl_inverse(above / 0.7, radius) - 0.3 * lower)
    )
    with pytest.raises(ValueError, match="risk − excess"):
        bounds.split_kl(0.1, 0.2, 5, 1000, 0.05)


def test_anytime_pays_just_above_the_regret_of_betting():
    for n in [*range(1, 60), 10**3, 10**6]:
        paid = -n * np.log1p(-float(bounds.anytime(0, 0, n, 0.5))) - np.log(2)
        assert 0 <= paid - (n * mpmath.log(4) - mpmath.log(mpmath.binomial(2 * n, n))) < 1e-3


def test_anytime_survives_stopping_at_the_best_moment():
    bias, delta, alive = 0.3, 0.3, np.ones(1)
    errors, n = np.ix_(np.arange(601), np.arange(1, 601))
    limits = np.asarray(bounds.anytime(np.minimum(1, errors / n), 0, n, delta))
    for step in range(600):
        alive = np.convolve(alive, [1 - bias, bias]) * (limits[: step + 2, step] >= bias)
    assert 0.02 < 1 - alive.sum() <= delta


def test_coin_betting_is_the_largest_mean_that_the_wealth_allows():
    rng = np.random.default_rng(0)
    losses = np.c_[rng.beta(8, 12, 40), rng.random(40) < 0.2, np.zeros(40)]
    weights, kl = np.array([0.5, 0.3, 0.2]), 1.0
    budget = kl + np.log(4.0**40 / special.comb(80, 40) / 0.05)

    def wealth(x, mean):
        loss = lambda bet: -np.log(bet * x / mean + (1 - bet) * (1 - x) / (1 - mean)).sum()  # noqa: E731
        return -optimize.minimize_scalar(loss, bounds=(0, 1), options={"xatol": 1e-12}).fun

    def slack(means):
        return budget - weights @ list(map(wealth, losses.T, means))

    worst = optimize.minimize(
        lambda means: -weights @ means,
        losses.mean(axis=0) + 0.05,
        bounds=[(1e-6, 0.99)] * 3,
        constraints={"type": "ineq", "fun": slack},
        tol=1e-10,
    )
    found, risk = float(bounds.coin_betting(losses, weights, kl, 0.05)), losses.mean(0) @ weights
    assert 0 <= found + worst.fun + 1e-8 < 1e-5 and found < bounds.anytime(risk, kl, 40, 0.05)
    given = {"losses": losses, "weights": weights}
    certificate = certify(risk, kl, 40, 0.05, bound=bounds.coin_betting, statistics=given)
    assert certificate.verify() and certificate.bound == pytest.approx(found)


@pytest.mark.parametrize(("errors", "kl"), [*itertools.product([0, 7, 40], [0.0, 30.0, np.inf])])
def test_coin_betting_on_one_coin_is_anytime_in_both_widths(errors, kl):
    for dtype, tolerance in ((np.float64, 1e-6), (np.float32, 1e-4)):
        coin = (np.arange(40) < errors).astype(dtype)[:, None]
        found = float(bounds.coin_betting(coin, np.ones(1, dtype), dtype(kl), dtype(0.05)))
        assert -1e-9 <= found - float(bounds.anytime(errors / 40, kl, 40, 0.05)) < tolerance


def test_lever_covers_the_gibbs_posterior_over_many_coins():
    rng, n, gamma = np.random.default_rng(0), 50, 40.0
    truth = rng.uniform(0.3, 0.5, 3000)
    risks = rng.binomial(n, truth, (200, 3000)) / n
    weights = jax.vmap(lambda r: Categorical.gibbs(r, gamma).weights)(risks)
    np.testing.assert_allclose(weights, special.softmax(-gamma * risks, axis=1), rtol=1e-10)
    assert np.mean(bounds.lever((weights * risks).sum(1), gamma, n, 0.2) < weights @ truth) <= 0.2


def test_statistics_reach_a_certificate_from_a_sweep():
    def cell(k, delta):
        return {"risk": 0.1, "variance": 0.01 * k, "kl": 5.0, "n": 1000}

    bound = partial(bounds.empirical_bernstein, form="grid")
    best = sweep(cell, posteriors={"k": [2, 1]}, delta=0.05, bound=bound).best()
    assert (best.value, best.certificate.bound) == pytest.approx([0.13652916] * 2)
    assert best.certificate.statistics == {"variance": 0.01} and best.certificate.verify()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"needs the statistics \['variance'\]"),
        ({"statistics": {"variance": -1}}, "variance must be"),
        ({"statistics": {"variance": 0.1}, "draws": 9, "delta_mc": 0.01}, "exact statistics"),
        ({"statistics": {"variance": 0.1}, "bound": bounds.seeger}, "no further statistics"),
    ],
)
def test_missing_or_sampled_statistics_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        certify(0.1, 5, 1000, 0.05, **{"bound": bounds.empirical_bernstein} | options)


def test_a_sampled_risk_is_not_promised_to_survive_stopping():
    exact = certify(0.1, 5, 1000, 0.05, bound=bounds.anytime)
    sampled = certify(0.1, 5, 1000, 0.05, bound=bounds.anytime, draws=99, delta_mc=0.01)
    assert "grown until" in repr(exact) and "grown" not in repr(sampled)


def test_a_custom_bound_names_its_arguments_freely_and_may_take_a_statistic():
    def plain(q, divergence, n, d, slack=0.25):
        return q + slack

    def wider(q, spread, divergence, m, d):
        return q + spread

    assert certify(0.5, 1, 9, 0.05, bound=plain).bound == 0.75
    assert certify(0.5, 1, 9, 0.05, bound=wider, statistics={"spread": 0.125}).bound == 0.625


@pytest.mark.parametrize("lam", [0.05, 0.5, 0.99])
@pytest.mark.parametrize("chances", [(0.9, 0.1, 0), (0.5, 0.45, 0.05), (0.02, 0.9, 0.08)])
def test_one_bet_fails_at_most_delta_of_the_time_by_enumeration(lam, chances, x64):
    n, delta, values = 40, 0.2, np.array([0, 0.3, 1])
    counts = np.array([(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)])
    curvature = counts @ curvature_of(values, lam) / n
    limits = np.asarray(bounds.fixed_stake(counts @ values / n, curvature, 0, n, delta, lam=lam))
    growth = np.prod((1 - lam * values) ** (counts / n), axis=1)
    assert limits == pytest.approx((1 - growth * delta ** (1 / n)) / lam, rel=1e-12)
    assert stats.multinomial.pmf(counts, n, chances)[limits < values @ chances].sum() <= delta
    assert (curvature <= counts @ values**2 / n + 1e-15).all()
