"""Mistakes that the audit must catch, each after its correct twin, which gets the same samples.

Each trial takes `errs`, which says whether to make the mistake.
"""

from collections.abc import Callable, Mapping
from functools import partial
from unittest import mock

import jax
import numpy as np

import pbjax as pb
from audits import policies, selection
from audits._adversary import averaged, luckiest, worst
from audits._mistakes import bounds
from audits.case import DELTA, Case, Run, Trials, repeated
from pbjax.models import bandits

_MODELS = 64
_GUARD = "pbjax.models.bandits._log._refuse"  # two mistakes are made past it
_SAMPLED = {"delta": 0.01, "delta_mc": 0.19}


def _prior(errs: bool, rng: np.random.Generator) -> Trials:
    world = selection.NOISE
    (X, y), other = world.sample(rng), world.sample(rng)
    prior = 10 * np.linalg.lstsq(*((X, y) if errs else other))[0]
    return selection.minimised(world, prior, X, y)


def _union(errs: bool, rng: np.random.Generator) -> Trials:
    risk, choices = rng.binomial(50, 0.5, 1000).min() / 50, None if errs else {"prior": 1000}
    return Trials.of(pb.certify(risk, 0, 50, DELTA, choices=choices), 0.5)


def _weights(errs: bool, rng: np.random.Generator) -> Trials:
    risks, weights = rng.binomial(50, 0.5, _MODELS) / 50, 0.5 ** np.arange(1, _MODELS + 1)
    best = np.argmin(risks if errs else bounds.occam(risks, -np.log(weights), 50, DELTA))
    account = {"choices": {"model": _MODELS}, "weights": {"model": weights[0 if errs else best]}}
    return Trials.of(pb.certify(risks[best], 0, 50, DELTA, bound="occam", **account), 0.5)


def _size(errs: bool, rng: np.random.Generator) -> Trials:
    risk, n = rng.binomial(50, 0.5, 16).min() / 50, 1000 if errs else 50
    return Trials.of(pb.certify(risk, np.log(16), n, DELTA), 0.5)


def _sampling(errs: bool, rng: np.random.Generator) -> Trials:
    """A draw from the posterior is always wrong, with probability 0.03, or else always right."""
    account = {"delta": DELTA} if errs else {"draws": 10, **_SAMPLED}
    return Trials.of(pb.certify(rng.binomial(10, 0.03) / 10, 0, 10_000, **account), 0.03)


def _comparing(errs: bool, rng: np.random.Generator) -> Trials:
    risk, compared = rng.binomial(20, 0.5, _MODELS).min() / 20, {} if errs else {"rival": _MODELS}
    return Trials.of(pb.certify(risk, 0, 10**6, draws=20, compared=compared, **_SAMPLED), 0.5)


def _groups(errs: bool, rng: np.random.Generator) -> Trials:
    """The model misses a rare class, to which a subject belongs with all of its rows."""
    groups = np.repeat(np.arange(20), rng.integers(10, 40, 20))
    y = (rng.random(20) < 0.03)[groups]
    given = "independent" if errs else groups
    found = pb.certify_holdout(np.zeros_like, y, y, delta=DELTA, groups=given)
    return Trials.of(found, 0.03)


def _best_model(errs: bool, rng: np.random.Generator) -> Trials:
    guesses, y = rng.integers(2, size=(100, 10)), rng.integers(2, size=100)
    best, choices = np.argmax(np.sum(y == guesses.T, axis=1)), None if errs else {"model": 10}
    found = pb.certify_holdout(
        lambda X: X[:, best], guesses, y, delta=DELTA, choices=choices, groups="independent"
    )
    return Trials.of(found, 0.5)


def _axes(errs: bool, rng: np.random.Generator) -> Trials:
    axis = {"posteriors" if errs else "priors": {"risk": rng.binomial(50, 0.5, 1000) / 50}}
    with jax.enable_x64(True):
        grid = pb.sweep(lambda risk, delta: {"risk": risk, "kl": 0.0, "n": 50}, **axis, delta=DELTA)
        return Trials.of(grid.best().certificate, 0.5)


def _held_out(errs: bool, rng: np.random.Generator) -> Trials:
    states, actions = rng.integers(100, size=400), rng.integers(4, size=400)
    log = states, actions, rng.random(400) < 0.2, np.full(400, 0.25)
    policy = policies.fitted((100, 4), log)
    with mock.patch(_GUARD):
        found = bandits.certify_policy(policy, *log, held_out=errs, floor=0.25, delta=DELTA)
    return Trials.of(found.certificate, 0.2)


def _propensities(errs: bool, rng: np.random.Generator) -> Trials:
    """The logger mostly takes the action that pays. The estimates overlook the state."""
    states, strays = rng.integers(2, size=400), rng.random(400) < 0.2
    actions = states ^ strays
    rewards = ~strays & (rng.random(400) < 0.8)
    chances = np.bincount(actions)[actions] / 400 if errs else np.where(strays, 0.2, 0.8)
    log, first = (states, actions, rewards, chances), np.array([[1.0, 0.0], [1.0, 0.0]])
    with mock.patch(_GUARD):
        found = bandits.certify_policy(first, *log, held_out=True, delta=DELTA)
    return Trials.of(found.certificate, 0.4)


def _stopping(errs: bool, rng: np.random.Generator, repetitions: int) -> Trials:
    n = np.arange(10, 1001, 10)
    errors = rng.binomial(10, 0.5, (repetitions, len(n))).cumsum(axis=1)
    bound = bounds.test_set(errors, n, DELTA) if errs else bounds.anytime(errors / n, 0, n, DELTA)
    return worst(Trials.upper(bound, 0.5))


def _pairs(errs: bool, rng: np.random.Generator, repetitions: int) -> Trials:
    """The loss is the share of pairs of a positive and a negative in the wrong order."""
    ranks = np.argsort(rng.random((repetitions, 8, 50)), axis=-1)[..., :10]
    risks = (ranks - np.arange(10)).sum(axis=-1) / 400
    weights, kl = luckiest(-risks)
    bound = bounds.chromatic(averaged(weights, risks), kl, 400, DELTA, chi=1 if errs else 40)
    return worst(Trials.upper(bound, 0.5))


def _twins(
    problem: str,
    procedure: str,
    mistake: str,
    trial: Callable[..., Trials],
    *,
    quick: int = 0,
    wrap: Callable[..., Run] = repeated,
) -> list[Case]:
    """The two cases. Pass `wrap=partial` for a trial that makes all its repetitions at once."""

    def named(errs: bool, *arguments: object) -> Mapping[str, Trials]:
        return {f"{procedure}, {mistake}" if errs else procedure: trial(errs, *arguments)}

    return [Case(problem, wrap(partial(named, errs)), 500, quick, errs) for errs in (False, True)]


CASES = [
    *_twins(
        "Linear, pure noise, a learned prior, n = 30",
        "`minimize`, then `certify`",
        "with the prior fitted on the bound's rows",
        _prior,
        quick=20,
    ),
    *_twins(
        "The best of 1,000 priors, pure noise, n = 50",
        "`certify`",
        "with the union dropped",
        _union,
        quick=30,
    ),
    *_twins(
        "64 fair coins with halving weights, n = 50",
        "`certify`",
        "with the first entry's weight for the winner",
        _weights,
    ),
    *_twins(
        "The best of 16 fair coins, n = 50",
        "`certify`",
        "with the prior's 950 rows counted in n",
        _size,
        quick=20,
    ),
    *_twins(
        "A posterior with rare bad draws, 10 draws",
        "`certify`",
        "with no correction for sampling",
        _sampling,
        quick=40,
    ),
    *_twins(
        "The best of 64 posteriors, 20 draws from each",
        "`certify`",
        "with the comparison uncharged",
        _comparing,
    ),
    *_twins(
        "A rare class, 20 groups of rows",
        "`certify_holdout`",
        "with rows counted in place of groups",
        _groups,
        quick=50,
    ),
    *_twins(
        "The best of 10 guessers, n = 100",
        "`certify_holdout`",
        "with the choice uncharged",
        _best_model,
    ),
    *_twins("1,000 priors, pure noise, n = 50", "`sweep`", "with priors as posteriors", _axes),
    *_twins(
        "Pure noise, 100 states, 400 rounds",
        "`certify_policy`",
        "with a fitted policy called held out",
        _held_out,
        quick=10,
    ),
    *_twins(
        "A logger that knows the state, 400 rounds",
        "`certify_policy`",
        "with estimated propensities",
        _propensities,
    ),
    *_twins(
        "A fair coin, stopped at the worst of 100 looks",
        "`anytime`",
        "replaced by `test_set`",
        _stopping,
        wrap=partial,
    ),
    *_twins(
        "8 random rankings of 10 positives and 40 negatives",
        "`chromatic`",
        "with the pairs taken as independent",
        _pairs,
        wrap=partial,
    ),
]
