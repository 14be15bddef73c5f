"""Gaussians of numpyro and distrax, and the moments of draws, as posteriors and priors.

The rows are those of `families`: no more than the patterns, so that a posterior can memorise their
signs. Each posterior is made in NumPy, as another library would hand it over.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats

import pbjax as pb
from audits.case import DELTA, Case, Trials, repeated
from pbjax.posteriors import Adapter, FullGaussian, Mixture, as_gaussian

SIZE, DRAWS = 48, 5000
AXES, SCALES = np.eye(SIZE), (0.5, 1.0, 2.0)
CHAIN = 0.3 ** abs(np.subtract.outer(np.arange(SIZE), np.arange(SIZE)))  # a prior's covariance


class Pair(NamedTuple):
    """A posterior and its prior, with the moments of each. The prior may be a mixture."""

    posterior: Any
    prior: Any
    mean: np.ndarray
    covariance: np.ndarray
    prior_covariances: list[np.ndarray]
    predictor: Any = None


def pairs(mean: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, Pair]]:
    import distrax  # here, so that the other parts run without them
    import numpyro.distributions as numpyro

    u, v = rng.normal(0, 0.1, (2, SIZE, 2))
    scale, root = np.full(SIZE, 0.8), 0.8 * AXES + u @ v.T
    yield (
        "numpyro's low-rank Gaussian under distrax's full one",
        Pair(
            Adapter(numpyro.LowRankMultivariateNormal(mean, u, scale**2)),
            distrax.MultivariateNormalFullCovariance(covariance_matrix=np.float32(CHAIN)),
            mean,
            0.64 * AXES + u @ u.T,
            [CHAIN],
        ),
    )
    yield (
        "`as_gaussian` of distrax's low-rank one, `one_draw`, and a `Mixture` of numpyro's",
        Pair(
            as_gaussian(
                distrax.MultivariateNormalDiagPlusLowRank(*map(np.float32, (mean, scale, u, v)))
            ),
            Mixture([numpyro.Normal(0.0, each) for each in SCALES]),
            mean,
            root @ root.T,
            [each**2 * AXES for each in SCALES],
            pb.predictors.one_draw(),
        ),
    )
    draws = mean + rng.normal(size=(2000, SIZE)) @ root.T
    moments = draws.mean(axis=0), np.cov(draws.T)
    yield (
        "the moments of draws under distrax's `Normal`",
        Pair(FullGaussian.from_covariance(*moments), distrax.Normal(0.0, 1.0), *moments, [AXES]),
    )


def certified(pair: Pair, rows: Any, key: jax.Array) -> tuple[pb.Certified, np.ndarray]:
    """The result, and its chance of scoring each pattern above 0."""
    given = {"delta": DELTA, "groups": "independent", "predictor": pair.predictor}
    problem = pb.Problem(_error, rows, pair.prior, **given)
    found = problem.certified(pair.posterior, key=key, draws=DRAWS, progress=False)
    if pair.predictor:
        return found, 1.0 * (found.hypothesis > 0)
    return found, stats.norm.cdf(pair.mean / np.sqrt(np.diag(pair.covariance)))


def _error(h: jax.Array, row: Any) -> jax.Array:
    return row[1] * (row[0] @ h) <= 0


def _memorised(rng: np.random.Generator) -> dict[str, Trials]:
    positive, picked = rng.choice([0.3, 0.7], SIZE), rng.integers(SIZE, size=SIZE)
    rows = AXES[picked], np.where(rng.random(SIZE) < positive[picked], 1.0, -1.0)
    key, trials = jax.random.key(rng.integers(2**31)), {}
    for name, pair in pairs(1.2 * np.sign(rows[1] @ rows[0]), rng):
        found, chance = certified(pair, rows, key)
        truth = np.mean(positive + chance - 2 * positive * chance)
        trials[f"From elsewhere: {name}"] = Trials.of(found.certificate, truth)
    return trials


CASES = [Case(f"{SIZE} patterns with 30% noise, memorised, n = {SIZE}", repeated(_memorised), 30)]
