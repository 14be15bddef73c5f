"""Exact accounts: each procedure's n, shares of δ and unions, and its bound worked out by hand.

A dropped ln K or a δ that is spent twice seldom shows in an audit, as most bounds have more slack
than that. Here it changes a figure. The last test plants such mistakes to show that it does.
"""

import dataclasses
import math

import exact
import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import pbjax as pb
from pbjax.certificates import Ledger
from pbjax.certificates._claim import Claim
from pbjax.models import bandits, density, finite

DELTA = 0.2


def close(value, tolerance=1e-9):
    return pytest.approx(value, rel=tolerance)


def inverse(risk, cost, end=1):
    return float(exact.kl_inverse(risk, cost, end))


def seeger(risk, kl, n, delta):
    xi = math.sqrt(math.pi * n / 2) * math.exp(1 / (12 * n)) + 2 / 3
    return inverse(risk, (kl + math.log(xi / delta)) / n)


def catoni_on_a_grid(mean, kl, n, delta, sign):
    """The best of Catoni's bounds for C from √(8·ln(1/δ)/n) up to 8, in steps of 1.5."""
    first = math.sqrt(8 * math.log(1 / delta) / n)
    c = sign * first * 1.5 ** np.arange(math.ceil(math.log(8 / first, 1.5)) + 1)
    ends = np.expm1(-c * mean - (kl + math.log(len(c) / delta)) / n) / np.expm1(-c)
    return ends.min() if sign > 0 else ends.max()


def shtarkov(symbols, n):
    """The summed maximum likelihoods, as a coefficient in a power of the series Σ kᵏe⁻ᵏzᵏ/k!."""
    k = np.arange(n + 1)
    series = np.exp(special.xlogy(k, k) - k - special.gammaln(k + 1))
    return np.polynomial.polynomial.polypow(series, symbols)[n] / series[n]


def clustering_kl(rows):
    information = special.rel_entr(rows, rows.mean(axis=0)).sum()
    return information + math.log(shtarkov(rows.shape[1], len(rows)))


def policy_kl(policy):
    """From the even mixture of the uniform prior and the clustering prior."""
    each = special.rel_entr(policy, 1 / policy.shape[1]).sum(), clustering_kl(policy)
    return -math.log(np.exp(np.negative(each)).mean())


def sampled_and_weighted():
    lists = {
        "choices": {"prior": 5, "width": 3},
        "weights": {"prior": 0.1},
        "compared": {"seed": 4},
    }
    found = pb.certify(0.1, 2, 300, 0.15, draws=900, delta_mc=0.05, **lists)
    corrected = inverse(0.1, math.log(5 * 3 * 4 / 0.05) / 900)
    assert found.bound == close(seeger(corrected, 2, 300, 0.15 * 0.1 / 3))
    assert found.delta == DELTA


def holdout():
    y, groups = np.arange(12) < 3, np.repeat(range(4), [1, 4, 5, 2])
    account = {"delta": DELTA, "choices": {"model": 3}}
    by_row = pb.certify_holdout(np.zeros_like, y, y, **account)
    assert stats.binom.cdf(3, 12, by_row.bound) == close(DELTA / 3)
    by_group = pb.certify_holdout(np.zeros_like, y, y, groups=groups, **account)
    assert by_group.bound == close(inverse((1 + 2 / 4) / 4, math.log(3 / DELTA) / 4))
    assert (by_row.n, by_group.n) == (12, 4)


def sweep():
    def cell(mu, eta, width, n, delta):
        return {"risk": mu / width, "kl": eta, "n": n, "draws": 900, "share": delta}

    axes = {"posteriors": {"mu": [0.4, 0.2, 0.6, 0.8]}, "choices": {"width": [1.0, 2.0]}}
    axes |= {"priors": {"eta": [9.0, 1.0, 7.0]}, "over": {"n": [300, 600]}}
    with jax.enable_x64(True):
        account = {"weights": {"eta": [0.5, 0.1, 0.4]}, "delta": [0.1, 0.15], "delta_mc": 0.05}
        best = pb.sweep(cell, **axes, **account).best()
    # Neither the posteriors, nor `over`, nor the list of δ divides the bound's share.
    share, corrected = 0.15 * 0.1 / 2, inverse(0.1, math.log(4 * 2 * 3 / 0.05) / 900)
    assert best.output["share"][0, 1] == close(share)
    assert best.value[0, 1] == close(seeger(corrected, 1, 300, share))
    assert best.certificate[0, 1].bound == close(seeger(corrected, 1, 300, share))


def select():
    losses = 1.0 * (np.random.default_rng(0).random((200, 3)) < [0.3, 0.1, 0.2])
    risks, prior, gammas = losses.mean(axis=0), np.array([0.5, 0.2, 0.3]), [3.0, 10.0, 30.0, 100.0]
    account = {"delta": DELTA, "choices": {"task": 5}, "groups": np.arange(200) // 2}
    found = finite.select(losses, bound="lever", gamma=gammas, prior=10 * prior, **account)
    assert found.best_certificate.bound == close(inverse(risks[1], math.log(5 / 0.2 / DELTA) / 100))

    def lever(gamma, share=DELTA / 5 / 4):
        surprise = math.log((math.sqrt(50 * math.pi) * math.exp(1 / 1200) + 2 / 3) / share)
        kl = gamma * math.sqrt(2 * surprise / 100) + gamma**2 / 200
        return seeger(special.softmax(np.log(prior) - gamma * risks) @ risks, kl, 100, share)

    assert found.certificate.bound == close(min(map(lever, gammas)))


def log():
    rng = np.random.default_rng(0)
    states, actions = rng.integers(3, size=400), 1 * (rng.random(400) < 0.8)
    rewards = 1.0 * (rng.random(400) < 0.3 + 0.5 * actions)
    return states, actions, rewards, np.where(actions, 0.8, 0.2)


def given_policy():
    states, actions, rewards, propensities = rounds = log()
    policy, levels = np.array([[0.1, 0.9], [0.3, 0.7], [0.2, 0.8]]), [0.1, 0.2, 0.5]
    account = {"delta": DELTA, "choices": {"states": 5}, "clip": levels, "compare": True}
    found = bandits.certify_policy(policy, *rounds, **account)

    def value(level):
        mean = np.mean(policy[states, actions] * rewards * np.minimum(1, level / propensities))
        return catoni_on_a_grid(mean, policy_kl(policy), 400, DELTA / 2 / 5 / 3, -1) / level

    logger = catoni_on_a_grid(rewards.mean(), 0, 400, DELTA / 2 / 5, 1)
    assert found.certificate.bound == close(max(map(value, levels)))
    assert found.gain.bound == close(max(map(value, levels)) - logger)


def held_out_policy():
    _, actions, rewards, propensities = rounds = log()
    policy = np.tile([0.2, 0.8], (3, 1))
    found = bandits.certify_policy(
        policy, *rounds, delta=DELTA, held_out=True, estimator="clipping"
    )

    def value(level):
        cap = max(1, 0.8 / level)
        mean = np.mean(rewards * np.minimum(cap, policy[0, actions] / propensities)) / cap
        return cap * catoni_on_a_grid(mean, 0, 400, DELTA / 6, -1)

    assert found.certificate.bound == close(max(map(value, 0.5 ** np.arange(6))))


def learned_policy():
    states, actions, rewards, propensities = rounds = log()
    account = {"delta": DELTA, "clip": [0.2, 0.8], "listed": False}
    found = bandits.learn_policy(*rounds, n_states=3, n_actions=2, **account)
    kl = special.rel_entr(found.policy, 0.5).sum()
    mean = np.mean(found.policy[states, actions] * rewards * np.minimum(1, 0.8 / propensities))
    assert found.certificate.bound == close(catoni_on_a_grid(mean, kl, 400, DELTA / 2, -1) / 0.8)


def softmax_policy():
    states, *rest = log()
    account = {"delta": DELTA, "mc_fraction": 0.25, "passes": 7, "clip": [0.2, 0.8]}
    found = bandits.learn_softmax_policy(
        np.eye(3)[states], *rest, n_actions=2, key=jax.random.key(0), prior_scale=3, **account
    )
    kl = np.sum(np.asarray(found.policy.posterior.mean) ** 2) / (2 * 3**2)
    mean = inverse(found.certificate.empirical_risk * 0.8, math.log(2 / 0.05) / (400 * 7), end=0)
    assert found.certificate.bound == close(catoni_on_a_grid(mean, kl, 400, 0.15 / 2, -1) / 0.8)


def smoothed_softmax_policy():
    """The correction for sampling is on the scale of the largest term. There are eight λ."""
    states, _, rewards, propensities = rounds = log()
    account = {"delta": DELTA, "mc_fraction": 0.25, "passes": 7, "key": jax.random.key(0)}
    found = bandits.learn_softmax_policy(np.eye(3)[states], *rounds[1:], n_actions=2, **account)
    c, lams = found.certificate, 2.0 ** np.arange(-1, 7) / 20
    lam = lams[abs(lams - c.parameters["lam"] / c.loss_range[1]).argmin()]
    largest = np.log1p(lam * rewards / propensities).max()
    mean = inverse(c.empirical_risk * lam / largest, math.log(8 / 0.05) / (400 * 7), end=0)
    assert c.bound == close(math.expm1(largest * mean - (c.kl + math.log(8 / 0.15)) / 400) / lam)


def regret():
    """With this much exploration every propensity is ½. The learner has no record of squares."""
    states, actions, rewards, _ = log()
    bandit, sums = bandits.init(3, 2, exploration=1000), np.zeros((3, 2))
    bandit = dataclasses.replace(bandit, _squares=None)
    for state, action, reward in zip(states, actions, rewards, strict=True):
        bandit = bandits.update(bandit, state, action, reward, 0.5)
        sums[state, action] += 2 * (reward - 0.5)
    policy = np.array([[0.1, 0.9], [0.3, 0.7], [0.2, 0.8]])
    found = bandits.certify_regret(bandit, delta=DELTA, policy=policy)
    # The differences are at most 2, with variance 1. The point λ = 1.15⁻ʲ gets 1/((j + 1)(j + 2))
    # of δ, and all pay as much as the last that could be wanted.
    last = math.ceil(math.log(math.sqrt((math.e - 2) * 400 / math.log(1 / DELTA)), 1.15))
    cost = policy_kl(policy) + math.log((last + 1) * (last + 2) / DELTA)
    lam = 1.15 ** -np.arange(5.0, last + 1)
    gap = np.min((np.expm1(2 * lam) - 2 * lam) / (4 * lam) + cost / (400 * lam))
    estimate = (sums.max(axis=1).sum() - np.sum(policy * sums)) / 400
    assert found.bound == close(estimate + gap, 1e-4)  # the weights are rounded up by this much


def grid_density():
    rng, n = np.random.default_rng(0), 300
    first = rng.integers(4, size=n)
    pairs = np.c_[first, np.where(rng.random(n) < 0.8, first // 2, 2)]
    account = {"delta": DELTA, "choices": {"n_clusters": 5}, "restarts": 1, "steps": 5}
    found = density.fit_grid_density(
        pairs, key=jax.random.key(0), shape=(4, 3), n_clusters=(2, 2), **account
    )

    def largest(shares, ratios, kl):
        """The largest mean of −ln ratio, over the laws near these shares. Each gets δ/3."""
        radius, losses = (
            (kl + math.log(shtarkov(len(shares), n) * 3 * 5 / DELTA)) / n,
            -np.log(ratios),
        )
        dual = lambda nu: nu - math.exp(shares @ np.log(nu - losses) - radius)  # noqa: E731
        ends = losses.max(), losses.max() + 100
        return optimize.minimize_scalar(dual, bounds=ends, options={"xatol": 1e-10}).fun

    rows, columns = (side[x] for side, x in zip(found.assignments, pairs.T, strict=True))
    kl = sum(map(clustering_kl, found.assignments))
    total = largest((rows.T @ columns).ravel() / n, found.lift.ravel(), kl)
    total += sum(map(largest, (np.bincount(x) / n for x in pairs.T), found.marginals, (0, 0)))
    assert found.certificate.bound == close(total, 1e-7)


def kernel_density():
    """At bandwidth 0 the estimate is the sample, and only the deviation term is left."""
    X, account = np.arange(200.0), {"width": 1, "delta": DELTA, "choices": {"width": 3}}
    mmd = (1 + math.sqrt(math.log(3 / DELTA))) / math.sqrt(200)
    assert density.certify_kde(X, 0, **account).bound == close(mmd, 1e-4)
    xi = math.sqrt(100 * math.pi) * math.exp(1 / 2400) + 2 / 3
    for weights, kl in ((None, math.log(6)), ([1, 1, 0, 0, 0, 0], math.log(3))):
        found = density.certify_kde(X, 0, centres=np.arange(6), weights=weights, **account)
        assert found.bound == close(math.sqrt((kl + math.log(3 * xi / DELTA)) / 400))


CHARGED = [sampled_and_weighted, holdout, sweep, select, given_policy, held_out_policy]
CHARGED += [learned_policy, softmax_policy, smoothed_softmax_policy, grid_density, kernel_density]


@pytest.mark.parametrize("account", [*CHARGED, regret])
def test_the_bound_is_the_one_worked_out_by_hand(account):
    account()


def unchanged(ledger, *_, **__):
    return ledger


def without(field):
    """`Ledger.delta`, blind to one of the ledger's lists."""
    delta = Ledger.delta
    return lambda ledger, *share: delta(dataclasses.replace(ledger, **{field: {}}), *share)


def added(ledger, mc_fraction):
    whole = ledger.shares["bound"]
    return Ledger({"bound": whole, "monte_carlo": whole * mc_fraction}, ledger.choices)


def inflated(n, **fields):
    return Claim(n=n + 1, **fields)


LEDGER = "pbjax.certificates.Ledger."
MISTAKES = {
    "no union": (LEDGER + "combinations", 1, CHARGED),
    "a list uncharged": (LEDGER + "charging", unchanged, [select, held_out_policy, learned_policy]),
    "delta spent twice": (LEDGER + "divided", unchanged, [given_policy, grid_density]),
    "sampling for free": (LEDGER + "sampling", added, [softmax_policy]),
    "equal weights": (LEDGER + "delta", without("weights"), [sampled_and_weighted, sweep]),
    "rivals uncharged": (LEDGER + "delta", without("compared"), [sampled_and_weighted, sweep]),
    "rows as groups": ("pbjax.models.finite.number_groups", lambda _, n: np.arange(n), [select]),
    "one round too many": ("pbjax.models.bandits._regret.Claim", inflated, [regret]),
    "one row too many": ("pbjax.models.density._kde.Claim", inflated, [kernel_density]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_library_changes_the_account(mistake, monkeypatch):
    target, replacement, accounts = MISTAKES[mistake]
    monkeypatch.setattr(target, replacement)
    for account in accounts:
        # A certificate with parts also checks for itself what they spend.
        with pytest.raises((AssertionError, ValueError), match=r"^assert|more than its share"):
            account()
