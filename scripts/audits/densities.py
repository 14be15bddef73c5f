"""The bounds on whole distributions, and the density estimates that rest on them."""

import itertools
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import special, stats

from audits._adversary import averaged, luckiest, worst
from audits._mistakes import bounds
from audits.case import DELTA, Case, Trials, repeated
from pbjax.models import density


def _alphabet(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """The estimate is the sample itself, and the loss is 1 on the symbols that it underrates."""
    n, law = 30, np.array([0.6, 0.3, 0.1])
    shares = rng.multinomial(n, law, repetitions) / n
    losses = 1.0 * (shares < law)
    radius = bounds.like(density.alphabet_radius)(0, n, DELTA, symbols=3)
    weights, kl = luckiest(errors := abs(shares - law))
    return {
        "`alphabet_radius`": Trials.upper(
            np.full(repetitions, radius), special.rel_entr(shares, law).sum(axis=1)
        ),
        "`finite_alphabet`": Trials.upper(
            bounds.finite_alphabet(shares, losses, 0, n, DELTA, symbols=3), losses @ law
        ),
        "`discrepancy`": worst(
            Trials.upper(bounds.discrepancy(0, kl, n, DELTA), averaged(weights, errors))
        ),
        # The kernel is 1 for equal symbols, and otherwise 0.
        "`mmd`": Trials.upper(
            np.full(repetitions, bounds.mmd(0, 0, n, DELTA)),
            np.linalg.norm(errors, axis=1) / np.sqrt(2),
        ),
    }


def _grid(law: np.ndarray, n: int, rng: np.random.Generator) -> dict[str, Trials]:
    points = np.array(list(itertools.product(*map(range, law.shape))))
    pairs, key = rng.choice(points, n, p=law.ravel()), jax.random.key(rng.integers(2**31))
    found = density.fit_grid_density(
        pairs, key=key, shape=law.shape, n_clusters=(2, 2), delta=DELTA, restarts=1, steps=10
    )
    log_prob = found.log_prob(points)
    np.testing.assert_allclose(np.exp(log_prob).sum(), 1)
    return {"`fit_grid_density`": Trials.of(found.certificate, -law.ravel() @ log_prob)}


def _kde(rng: np.random.Generator) -> dict[str, Trials]:
    """Narrow bumps and a bandwidth taken from the sample, so that the estimate overfits."""
    X, width, centres = rng.normal(size=50), 0.2, np.linspace(-2, 2, 16)
    bandwidth = X.std() / 20

    def bump(distance: Any, variance: float) -> Any:
        """A bump's mean, when its argument is normal."""
        return (
            width * np.sqrt(2 * np.pi) * stats.norm.pdf(distance, 0, np.sqrt(width**2 + variance))
        )

    own, mixed = bump(X[:, None] - X, 2 * bandwidth**2).mean(), bump(X, 1 + bandwidth**2).mean()
    errors = abs(bump(centres[:, None] - X, bandwidth**2).mean(axis=1) - bump(centres, 1))
    weights = special.softmax(100 * errors)
    certify = partial(density.certify_kde, X, bandwidth, width=width, delta=DELTA)
    return {
        "`certify_kde`, MMD": Trials.of(certify(), np.sqrt(own - 2 * mixed + bump(0, 2))),
        "`certify_kde`, largest error": Trials.of(certify(centres=centres), errors.max()),
        "`certify_kde`, average error": Trials.of(
            certify(centres=centres, weights=weights), weights @ errors
        ),
    }


_ITEMS = 0.5 ** np.arange(6)
_APART = np.outer(_ITEMS, _ITEMS)
_BLOCKS = np.kron([[9, 1], [1, 9]], np.ones((3, 3)))

CASES = [
    Case("3 symbols, n = 30", _alphabet, 10_000),
    Case(
        "Independent axes with rare items, 6 × 6, n = 100",
        repeated(partial(_grid, _APART / _APART.sum(), 100)),
        200,
    ),
    Case("Two blocks, 6 × 6, n = 500", repeated(partial(_grid, _BLOCKS / _BLOCKS.sum(), 500)), 200),
    Case("A normal law, n = 50", repeated(_kde), 1000, quick=10),
]
