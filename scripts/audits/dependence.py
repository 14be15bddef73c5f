"""The bounds for loss terms that are not independent of each other, or of the hypothesis."""

import math
from functools import partial

import numpy as np
from scipy import special, stats

from audits._adversary import RIVALS, averaged, jointly, luckiest, worst
from audits._mistakes import bounds
from audits.case import DELTA, Case, Trials


def _copies(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    risks = rng.binomial(50, 0.5, (repetitions, 64)) / 50
    weights, kl = luckiest(-risks)
    bound = bounds.chromatic(averaged(weights, risks), kl, 250, DELTA, chi=5)
    return {"`chromatic`": worst(Trials.upper(bound, 0.5))}


def _pool(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    n, rest = 40, 20
    losses = np.random.default_rng(0).random((n + rest, 32)) < 0.25
    errors = (np.argsort(rng.random((repetitions, n + rest)), axis=1) < n) @ losses.astype(float)
    risks, truths = errors / n, (losses.sum(axis=0) - errors) / rest
    weights, kl = luckiest(truths - risks)
    bound = bounds.transductive(averaged(weights, risks), kl, n, DELTA, unlabelled=rest)
    return {"`transductive`": worst(Trials.upper(bound, averaged(weights, truths)))}


def _memory(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """A hypothesis remembers the labels of its own examples, and elsewhere guesses the commoner.

    A posterior is uniform on the sets of examples that hold a given number of the rare labels.
    """
    n, size, truth = 400, RIVALS - 1, 0.03
    rare = rng.binomial(n, truth, (repetitions, 1))
    held = np.minimum(rare, np.arange(RIVALS))
    risk, kl = (rare - held) / n, abs(stats.hypergeom.logpmf(held, n, rare, size))
    # On a rare label, the vote's margin is 2·held/rare − 1.
    squared = 4 * risk * (1 - held / np.maximum(1, rare))
    return {
        "`sample_compression`": worst(
            Trials.upper(bounds.sample_compression(risk, kl, n, DELTA, size=size), truth)
        ),
        "`quadratic_loss`, compressed": worst(
            Trials.upper(bounds.quadratic_loss(squared, kl, n, DELTA, size=size), 4 * truth)
        ),
    }


def _series(rng: np.random.Generator, repetitions: int, *, blocked: bool) -> dict[str, Trials]:
    """At each step, with a chance of 0.2, the losses of all 64 models are tossed anew.

    Blocks of 45 steps are then independent but for a chance of 0.8⁴⁵.
    """
    pairs, length = 20, 45
    steps, risks = 2 * pairs * length, np.empty((repetitions, 64))
    for risk in risks:
        stays = np.diff(np.flatnonzero(np.r_[True, rng.random(steps - 1) < 0.2, True]))
        risk[:] = stays @ rng.integers(2, size=(len(stays), 64)) / steps
    weights, kl = luckiest(-risks)
    risk = averaged(weights, risks)
    if not blocked:
        bound = bounds.seeger(risk, kl, steps, DELTA)
        return {"`seeger` with each step of a series counted in n": worst(Trials.upper(bound, 0.5))}
    bound = bounds.beta_mixing(risk, kl, pairs, DELTA, beta=0.8**length)
    return {"`beta_mixing`": worst(Trials.upper(bound, 0.5))}


def _triples(rng: np.random.Generator, repetitions: int, *, by_rows: bool) -> dict[str, Trials]:
    """A triple loses if any of its rows is bad for the model, as one row in ten is."""
    n, triples = 60, math.comb(60, 3)
    risks = 1 - special.comb(rng.binomial(n, 0.9, (repetitions, 64)), 3) / triples
    weights, kl = luckiest(-risks)
    risk, truth = averaged(weights, risks), 1 - 0.9**3
    if not by_rows:
        bound = bounds.seeger(risk, kl, triples, DELTA)
        return {"`seeger` with each triple counted in n": worst(Trials.upper(bound, truth))}
    bound = bounds.u_statistic(risk, kl, n, DELTA, order=3)
    return {"`u_statistic`, order 3": worst(Trials.upper(bound, truth))}


def _tasks(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """Each of 32 priors suits half of the tasks, where both of its models err at 0.1, not 0.5.

    The rule picks the model that errs less on the task's rows, at a KL of ln 2.
    """
    tasks, rows = 50, 20
    rates = rng.choice([0.1, 0.5], (repetitions, 32, tasks))
    errors = np.minimum(rng.binomial(rows, rates), rng.binomial(rows, rates))
    risks = errors.mean(axis=2) / rows
    weights, kl = luckiest(-risks)
    bound = bounds.meta_learning(averaged(weights, risks), np.log(2), kl, tasks, DELTA, rows=rows)
    return {"`meta_learning`": worst(Trials.upper(bound, 0.3))}


def _signed(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """Each loss is 5 or −5, with the mean 0.5. The sample is looked at 20 times."""
    steps, found = 50, []
    ups = rng.binomial(steps, 0.55, (20, repetitions, 8)).cumsum(axis=0)
    for n, count in zip(steps * np.arange(1, 21), ups, strict=True):
        risks = 10 * count / n - 5
        weights, kl = luckiest(-risks)
        given = averaged(weights, risks), 25, kl, n, DELTA
        bound = bounds.martingale_fixed_stake(*given, lam=0.025, largest=5)
        found.append(worst(Trials.upper(bound, 0.5)))
    return {"`martingale_fixed_stake`, 20 looks": jointly(*found)}


_SERIES, _TRIPLES = "64 coins that are seldom tossed, 1,800 steps", "64 models on triples, n = 60"
CASES = [
    Case(_SERIES, partial(_series, blocked=True), 10_000),
    Case(_SERIES, partial(_series, blocked=False), 1000, planted=True),
    Case(_TRIPLES, partial(_triples, by_rows=True), 10_000),
    Case(_TRIPLES, partial(_triples, by_rows=False), 1000, planted=True),
    Case("32 priors on 50 tasks of 20 rows", _tasks, 10_000),
    Case("8 models with losses of either sign, 1,000 steps", _signed, 10_000),
    Case("64 fair coins, 50 tosses that each count 5 times", _copies, 10_000),
    Case("32 models on a pool of 60, of which 40 are labelled", _pool, 10_000),
    Case("Models that memorise 7 rare labels, n = 400", _memory, 10_000),
]
