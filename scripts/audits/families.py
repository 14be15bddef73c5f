"""Each family of posteriors, trained and certified by `Problem`.

A row is one of 128 patterns, with a noisy sign. A hypothesis errs if its score on the pattern
has the other sign. There are no more rows than patterns, so a posterior can memorise them, and only
the KL holds it back. The true risk needs only the chance of a positive score, which SciPy gives.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special, stats

from audits.case import DELTA, Case, Run, Trials
from pbjax import Problem
from pbjax.posteriors import (
    Adapter,
    Categorical,
    Dirichlet,
    ElongatedGaussian,
    FullGaussian,
    Gaussian,
    Laplace,
    LowRankGaussian,
    Mixture,
    Product,
    _mixture,
)

SIZE, VOTERS, N, DRAWS = 128, 16, 128, 5000
AXES = np.eye(SIZE)
# The voters split evenly on each pattern, so their weights decide it.
SIGNS = np.random.default_rng(0).permuted(np.tile([-1.0, 1.0], (SIZE, VOTERS // 2)), axis=1)
SLANTED = AXES + 0.5 * np.roll(AXES, 1, axis=1)
ZERO, HALF = np.zeros(SIZE, np.float32), np.zeros(SIZE // 2, np.float32)


class Family(NamedTuple):
    """A start, its prior, and the chance that a posterior scores each of the patterns above 0."""

    start: Any
    prior: Any
    chance: Callable[[Any], np.ndarray]
    patterns: np.ndarray = AXES
    steepness: float | None = 4.0  # of the surrogate. A discrete posterior needs none.
    steps: int = 150


def _gaussian(start: Any, prior: Any, root: Callable[[Any], np.ndarray]) -> Family:
    """`root` rebuilds a square root of the covariance from the fields, without pbjax."""

    def chance(q: Any) -> np.ndarray:
        return stats.norm.cdf(SLANTED @ q.mean / np.linalg.norm(SLANTED @ root(q), axis=1))

    return Family(start, prior, chance, SLANTED)


def _scales(q: Any) -> np.ndarray:
    return np.diag(np.exp(q.log_scale))


def _stretch(direction: np.ndarray, log_tau: float) -> np.ndarray:
    return AXES + np.expm1(log_tau) * np.outer(direction, direction) / (direction @ direction)


def _low_rank_root(q: LowRankGaussian) -> np.ndarray:
    return functools.reduce(np.matmul, map(_stretch, q.directions, q.log_tau), _scales(q))


class Box(NamedTuple):
    """A user's own family: uniform on a box, inside a prior that is uniform on [−1, 1]^d."""

    logits: Array  # for the parts of each side that lie below, inside and above the box

    def sample(self, key: Array) -> Array:
        below, inside, _ = jax.nn.softmax(self.logits, axis=0)
        return 2 * (below + inside * jax.random.uniform(key, inside.shape, inside.dtype)) - 1

    def kl(self, prior: None) -> Array:
        return -jax.nn.log_softmax(self.logits, axis=0)[1].sum()


def _box_chance(q: Box) -> np.ndarray:
    below, inside, _ = special.softmax(q.logits, axis=0)
    return stats.uniform(below, inside).sf(0.5)


def _vote_chance(q: Dirichlet) -> np.ndarray:
    alpha = np.exp(q.log_concentration)
    return stats.beta((SIGNS > 0) @ alpha, (SIGNS < 0) @ alpha).sf(0.5)


def _adapted() -> Family:
    from numpyro.distributions import Normal  # here, so that the other rows run without it

    start = Adapter(np.stack([ZERO, ZERO]), build=lambda p: Normal(p[0], jnp.exp(p[1])))
    return Family(
        start, Normal(0.0, 1.0), lambda q: stats.norm(q.params[0], np.exp(q.params[1])).sf(0)
    )


_UNIT = Gaussian(ZERO, ZERO)
FAMILIES: dict[str, Callable[[], Family]] = {
    "`Gaussian`": lambda: _gaussian(_UNIT, _UNIT, _scales),
    "`ElongatedGaussian`": lambda: _gaussian(
        ElongatedGaussian(ZERO, ZERO + 1, ZERO[:1]),
        ElongatedGaussian(ZERO, ZERO + 1, 0.5),
        lambda q: _stretch(q.direction, q.log_tau),
    ),
    "`FullGaussian`": lambda: _gaussian(
        FullGaussian.from_gaussian(_UNIT),
        _UNIT,
        lambda q: _scales(q) @ (AXES + np.tril(q.lower, -1)),
    )._replace(steps=600, steepness=1),
    "`LowRankGaussian`": lambda: _gaussian(
        LowRankGaussian.from_gaussian(_UNIT, rank=3), _UNIT, _low_rank_root
    ),
    "a `Mixture` prior": lambda: _gaussian(
        _UNIT, Mixture([Gaussian(0.0, log_scale) for log_scale in (-1.0, 0.0, 1.0)]), _scales
    ),
    "`Laplace`": lambda: Family(
        Laplace(ZERO, ZERO),
        Laplace(0.0),
        lambda q: stats.laplace(q.mean, np.exp(q.log_scale)).sf(0),
    ),
    "`Dirichlet`": lambda: Family(
        Dirichlet.uniform(VOTERS), Dirichlet.uniform(VOTERS), _vote_chance, SIGNS, steepness=15
    ),
    "`Categorical`": lambda: Family(
        Categorical(np.zeros((SIZE, 2), np.float32)),
        Categorical.uniform(2),
        lambda q: special.softmax(q.logits, axis=1)[:, 1],
        steepness=None,
    ),
    "`Product`": lambda: Family(
        Product({"first": Gaussian(HALF, HALF), "second": Laplace(HALF, HALF)}),
        Product({"first": Gaussian(0.0), "second": Laplace(0.0)}),
        lambda q: np.r_[
            stats.norm(q["first"].mean, np.exp(q["first"].log_scale)).sf(0),
            stats.laplace(q["second"].mean, np.exp(q["second"].log_scale)).sf(0),
        ],
    ),
    "`Adapter`": _adapted,
    "a user's own family": lambda: Family(
        Box(np.stack([ZERO, ZERO + 2, ZERO])), None, _box_chance, steepness=10
    ),
}


def _problem(family: Family, rows: tuple[Any, Any]) -> Problem:
    def margin(h: Array, row: tuple[Array, Array]) -> Array:
        return row[1] * jnp.sum(row[0] * jnp.concatenate(jax.tree.leaves(h)))

    def surrogate(h: Array, row: tuple[Array, Array]) -> Array:
        return jax.nn.sigmoid(-family.steepness * margin(h, row))

    given: dict[str, Any] = {"delta": DELTA, "groups": "independent"}
    if family.steepness is None:  # it draws 0 or 1 for each pattern
        return Problem(lambda h, row: margin(h - 0.5, row) <= 0, rows, family.prior, **given)
    given["surrogate"] = surrogate
    return Problem(lambda h, row: margin(h, row) <= 0, rows, family.prior, **given)


def _trained(name: str) -> Run:
    def run(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
        family = FAMILIES[name]()
        positive = np.where(
            family.patterns @ rng.normal(size=family.patterns.shape[1]) > 0, 0.7, 0.3
        )
        train = jax.jit(
            lambda rows, key: (
                _problem(family, rows)
                .train(family.start, key=key, steps=family.steps, batch_size=64)
                .params
            )
        )
        found = []
        for seed in rng.integers(2**31, size=repetitions):
            key, picked = jax.random.key(seed), rng.integers(SIZE, size=N)
            rows = family.patterns[picked], np.where(rng.random(N) < positive[picked], 1.0, -1.0)
            posterior = jax.tree.map(np.float64, train(rows, key))
            chance = family.chance(posterior)
            certificate = _problem(family, rows).certify(
                posterior, key=key, draws=DRAWS, progress=False
            )
            found.append(Trials.of(certificate, np.mean(positive + chance - 2 * positive * chance)))
        return {f"`Problem` with {name}": Trials.stacked(found)}

    return run


def _many_priors(errs: bool) -> Run:
    """Labels are noise, so every risk is ½. The posterior is the prior that fits them best."""

    def run(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
        means = 100 * rng.normal(size=(1000, 50))
        mixture = Mixture([*map(Gaussian, means)])
        if errs:
            with mock.patch.object(_mixture, "_normalised", lambda _, size: (1.0,) * size):
                mixture = Mixture(mixture.components)
        found = []
        for seed in rng.integers(2**31, size=repetitions):
            rows = rng.normal(size=(40, 50))
            problem = Problem(lambda h, row: h @ row <= 0, rows, mixture, delta=DELTA)
            best = Gaussian(means[np.argmin(np.mean(means @ rows.T <= 0, axis=1))])
            certificate = problem.certify(best, key=jax.random.key(seed), progress=False)
            found.append(Trials.of(certificate, 0.5))
        name = "`Problem` with a `Mixture` prior" + ", its weights dropped" * errs
        return {name: Trials.stacked(found)}

    return run


_NOISE = "A mixture of 1,000 priors, pure noise, n = 40"
CASES = [
    *(
        Case(f"{SIZE} patterns with 30% noise, n = {N}: {name}", _trained(name), 15)
        for name in FAMILIES
    ),
    Case(_NOISE, _many_priors(errs=False), 50),
    Case(_NOISE, _many_priors(errs=True), 50, quick=12, planted=True),
]
