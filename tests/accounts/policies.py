"""Policies from a log, and the bandit's regret."""

import dataclasses
import math

import jax
import numpy as np
from scipy import special, stats

from accounts import DELTA, Parts, account, figures
from accounts.clusterings import clustering_kl
from pbjax.models import bandits

N, KEY, _rng = 400, jax.random.key(0), np.random.default_rng(0)
STATES, ACTIONS = _rng.integers(3, size=N), 1 * (_rng.random(N) < 0.8)
REWARDS, PROPENSITIES = 1.0 * (_rng.random(N) < 0.3 + 0.6 * ACTIONS), np.where(ACTIONS, 0.8, 0.2)
LOG = STATES, ACTIONS, REWARDS, PROPENSITIES
POLICY = np.array([[0.1, 0.9], [0.3, 0.7], [0.2, 0.8]])


def policy_kl(policy, listed=True):
    """From the even mixture of the uniform prior and the clustering prior."""
    uniform = special.rel_entr(policy, 1 / policy.shape[1]).sum()
    return -special.logsumexp([-uniform, -clustering_kl(policy)], b=0.5) if listed else uniform


def estimates(chances, kl, delta, options, **more):
    """The figures under each estimator that these options allow, and charge."""
    weighted, is_fixed = REWARDS / PROPENSITIES, options.get("held_out")
    listed, found = options.get("clip") or [options.get("floor")], []
    if options.get("estimator") == "clipping":
        listed = 0.5 ** np.arange(6)
    if listed[0] is None:
        lams = 2.0 ** np.arange(-14, 2) if options.get("anytime") else 2.0 ** np.arange(-1, 7) / 20
        for lam in lams:
            terms = (
                np.log1p(lam * chances * weighted)
                if is_fixed
                else chances * np.log1p(lam * weighted)
            )
            unit = max(1, math.log1p(lam * weighted.max()) / lam)
            found.append(
                ("log_smoothing", terms.mean() / lam, {"lam": lam * unit, "loss_range": (0, unit)})
            )
    else:
        for level in listed:
            cap = max(1, POLICY.max() / level) if is_fixed else 1 / level
            capped = np.minimum(cap, (chances if is_fixed else 1) / PROPENSITIES)
            terms = REWARDS * capped * (1 if is_fixed else chances)
            found.append(("martingale_kl", terms.mean(), {"drift": 1, "loss_range": (0, cap)}))
    if options.get("exact_floor"):
        found.append(
            ("martingale_kl", 1 - np.mean(chances * (1 - REWARDS) / PROPENSITIES), {"drift": 1})
        )
    more = {k: x / len(found) if k == "delta_mc" else x for k, x in more.items()}
    return [
        figures(name, N, risk, kl, delta=delta / len(found), side="lower", **own, **more)
        for name, risk, own in found
    ]


def tables(certify, *variants):
    for options in variants:
        found = certify(*LOG, delta=DELTA, choices={"states": 5}, **options)
        kl = 0 if options.get("held_out") else policy_kl(found.policy, options.get("listed", True))
        share = DELTA / (10 if options.get("compare") else 5)
        value = estimates(found.policy[STATES, ACTIONS], kl, share, options)
        yield found.certificate, value
        if options.get("compare"):
            logger = figures("martingale_kl", N, REWARDS.mean(), delta=share, drift=1)
            yield found.gain, Parts({"value": value, "logging value": logger})


SHARED = (
    {"floor": 0.2, "listed": False, "anytime": True},
    {"floor": 0.2, "exact_floor": True},
    {"estimator": "clipping", "compare": True},
    {"compare": True},
)


@account("certify_policy.*")
def given_policy(patch):
    held_out = (options | {"held_out": True} for options in (*SHARED, {"anytime": True}))
    yield from tables(
        lambda *log, **o: bandits.certify_policy(POLICY, *log, **o), *SHARED, *held_out
    )


@account("learn_policy.*")
def learned_policy(patch):
    yield from tables(
        lambda *log, **o: bandits.learn_policy(*log, n_states=3, n_actions=2, **o), *SHARED
    )


@account("learn_softmax_policy.*")
def softmax_policy(patch):
    given = {"n_actions": 2, "key": KEY, "prior_scale": 3, "mc_fraction": 0.25, "passes": 50}
    for options in ({"clip": [0.2, 0.8]}, {}):
        found = bandits.learn_softmax_policy(
            np.eye(3)[STATES], *LOG[1:], delta=DELTA, **given, **options
        )
        mean, z = np.float64(found.policy.posterior.mean), np.linspace(-9, 9, 1801)
        lead = (mean[:-1] + mean[-1]) @ [-1, 1] / math.sqrt(2)
        second = np.trapezoid(
            special.expit(lead[:, None] + 3 * math.sqrt(2) * z) * stats.norm.pdf(z), z
        )
        chances = np.c_[1 - second, second][STATES, ACTIONS]
        sampled = {"delta_mc": 0.05, "draws": 50 * N, "slack": {"empirical_risk": 0.02}}
        yield found.certificate, estimates(chances, np.sum(mean**2) / 18, 0.15, options, **sampled)


def _regret(sums, policy, n):
    """The stake 2^(−j/2) has the share 1/(j(j + 1)). The learner's float32 has an allowance."""
    risk = (sums.max(axis=1).sum() - np.sum(policy * sums)) / n
    slack = {"empirical_risk": 1e-4}
    return [
        figures(
            "martingale_fixed_stake",
            n,
            risk,
            policy_kl(policy),
            delta=DELTA / (j * (j + 1)),
            lam=2 ** (-j / 2),
            slack=slack,
        )
        for j in range(1, 30)
    ]


@account("certify_regret.*", "simulate.*")
def regret(patch):
    """With this much exploration every propensity is ½."""
    bandit, sums = bandits.init(3, 2, exploration=1000), np.zeros((3, 2))
    for state, action, reward in zip(STATES, ACTIONS, REWARDS, strict=True):
        bandit = bandits.update(bandit, state, action, reward, 0.5)
        sums[state, action] += 2 * (reward - 0.5)
    yield bandits.certify_regret(bandit, delta=DELTA, policy=POLICY), _regret(sums, POLICY, N)
    # An older learner has no record of squares. Its differences are at most 2, with variance 1.
    found = bandits.certify_regret(
        dataclasses.replace(bandit, _squares=None), delta=DELTA, policy=POLICY
    )
    spread = {"variance": 1, "max_variance": 1, "increment": 2}
    slack = dict.fromkeys([*spread, "empirical_risk"], 1e-3)
    risk = _regret(sums, POLICY, N)[0]["empirical_risk"]
    yield found, figures("martingale_bernstein", N, risk, policy_kl(POLICY), slack=slack, **spread)
