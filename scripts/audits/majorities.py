"""The bounds on majority votes and their margins, for four voters and each way that they err."""

import itertools
from functools import partial

import jax
import numpy as np

from audits._adversary import worst
from audits._mistakes import bounds
from audits.case import DELTA, Case, Trials
from pbjax.models.vote import align

_N, _GAMMA = 2000, 0.5
_RIGHT = np.array(list(itertools.product([1, -1], repeat=4)))  # +1 where a voter is right
_ERRING = np.sum(_RIGHT < 0, axis=1)
# The posteriors: every pair, three voters, and all four.
_MEMBERS = np.vstack([_RIGHT[_ERRING == 2] > 0, [1, 1, 1, 0], [1, 1, 1, 1]])


def _votes(chances: np.ndarray, rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    shares = rng.multinomial(_N, chances, repetitions) / _N
    sizes, totals = _MEMBERS.sum(axis=1), _RIGHT @ _MEMBERS.T
    margins, rest = totals / sizes, (np.log(4 / sizes), _N, DELTA)
    wrong, error = (1 - margins) / 2, chances @ (totals <= 0)
    risk, tandem, disagreement = (shares @ x for x in (wrong, wrong**2, 2 * wrong * (1 - wrong)))
    # An aligned posterior splits an absent voter's quarter evenly with its negation.
    aligned = totals / 4
    gibbs, spread = (1 - aligned) / 2, (1 - aligned**2) / 2
    squared, exponential = (1 - margins) ** 2, np.exp(-margins)
    aligned_squared = (1 - aligned / _GAMMA) ** 2
    found = {
        "`first_order`": (bounds.first_order(risk, *rest), error),
        "`tandem`": (bounds.tandem(tandem, *rest), error),
        "`chebyshev_cantelli`": (bounds.chebyshev_cantelli(risk, tandem, *rest), error),
        "`c_bound`": (bounds.c_bound(risk, disagreement, *rest), error),
        "`aligned`": (bounds.aligned(shares @ gibbs, _N, DELTA), chances @ gibbs),
        "`aligned_c_bound`": (
            bounds.aligned_c_bound(shares @ gibbs, shares @ spread, _N, DELTA),
            error,
        ),
        "`exponential_loss`": (
            bounds.exponential_loss(shares @ exponential, *rest),
            chances @ exponential,
        ),
        "`quadratic_loss`": (bounds.quadratic_loss(shares @ squared, *rest), chances @ squared),
        "`quadratic_loss`, aligned": (
            bounds.quadratic_loss(shares @ aligned_squared, 0, _N, DELTA, gamma=_GAMMA),
            chances @ aligned_squared,
        ),
    }
    # A loss of the margin may exceed 1, where its bound says nothing.
    return {
        name: worst(Trials.upper(bound, np.minimum(1, truth)))
        for name, (bound, truth) in found.items()
    }


def _aligned_afterwards(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """Each of 200 voters is a coin, and is weighted by how lucky it was on 20 rows."""
    n, margins = 20, rng.binomial(20, 0.5, (repetitions, 200)) / 10 - 1
    voters, negations = np.swapaxes(jax.vmap(align)(np.sign(margins)), 0, 1)
    risk = (1 - np.sum((voters - negations) * margins, axis=1)) / 2
    return {"`aligned`, after `align`": Trials.upper(bounds.aligned(risk, n, DELTA), 0.5)}


# A pair then errs only by a tie, where the inequalities of Markov and Cantelli are exact.
_ALONE = np.select([_ERRING == 0, _ERRING == 1], [0.6, 0.1])

CASES = [
    Case(
        "4 voters that never err together, n = 2,000", partial(_votes, _ALONE), 10_000, quick=1000
    ),
    Case("200 voters that are fair coins, n = 20", _aligned_afterwards, 10_000),
]
