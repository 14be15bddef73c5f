"""The bounds for loss terms that are not independent of each other, or of the hypothesis."""

import numpy as np
from scipy import stats

from audits._adversary import RIVALS, averaged, luckiest, worst
from audits.case import DELTA, Case, Trials
from pbjax import bounds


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


CASES = [
    Case("64 fair coins, 50 tosses that each count 5 times", _copies, 10_000),
    Case("32 models on a pool of 60, of which 40 are labelled", _pool, 10_000),
    Case("Models that memorise 7 rare labels, n = 400", _memory, 10_000),
]
