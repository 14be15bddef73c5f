"""Training a posterior together with the settings of its prior, by minimising the bound.

The settings move freely at first. They are then rounded to lists that the ledger charges, and the
posterior is trained a little more with them fixed.

For the Gibbs predictor every variance is free. For the mean, the loss has a margin in deviations of
the score, and a loss may not depend on the posterior. So there the variances follow from a listed
precision.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from pbjax import bounds
from pbjax._jaxpr.compilation import jit_by_size
from pbjax._numerics.special import at_most, normal_tail, one_minus_exp
from pbjax.models.linear._losses import margin_losses
from pbjax.models.linear._spectral_posterior import ClassWeights, class_contrasts
from pbjax.optimize import minimize
from pbjax.posteriors import Gaussian
from pbjax.problems import Problem

STANDARD_NORMAL = Gaussian(0.0)
_MIXED = 16  # features that may covary


class Settings(NamedTuple):
    """What shapes the prior and the loss. The first three are logarithms.

    Attributes:
        decay: A feature's deviation under the prior is exp(e^decay × its level).
        intercept: That of the constant feature, which is 0 for the first of the others.
        precision: A weight's variance is 1/(1 + e^precision × its deviation²), until it trains.
        margin: θ.
    """

    decay: Any = 0.0
    intercept: Any = 0.0
    precision: Any = 0.0
    margin: Any = 0.0


START = Settings(decay=1.0, intercept=-1.5, precision=7.0)
NO_PRECISION = -100.0  # it leaves every variance as in the prior
_LOWEST, _HIGHEST = Settings(-0.5, -5.0, NO_PRECISION, 0.0), Settings(3.5, -1.0, 24.0, 3.5)


def settings_lists(n: int) -> Settings:
    """The list for each setting. With more examples a finer one pays for itself."""
    fineness = n**0.25
    return Settings(
        decay=np.linspace(_LOWEST.decay, _HIGHEST.decay, math.ceil(1.1 * fineness)),
        intercept=np.linspace(_LOWEST.intercept, _HIGHEST.intercept, 3),
        precision=np.linspace(3, _HIGHEST.precision, math.ceil(2 * fineness)),
        margin=np.append(0, np.linspace(1, _HIGHEST.margin, math.ceil(0.6 * fineness))),
    )


class Variables(NamedTuple):
    """All that a training moves, in units that suit gradient steps.

    Attributes:
        settings: Those of the prior and the loss.
        signal: The mean weights, each in units of its own deviation.
        stretch: The log deviations, less those that the precision gives.
        mixing: As in `ClassWeights`.
    """

    settings: Settings
    signal: Any
    stretch: Any
    mixing: Any

    def posterior(self, levels: Array) -> tuple[Array, ClassWeights]:
        """The features' units, and the weights, whose prior is standard normal."""
        settings = self.settings
        log_units = jnp.append(settings.intercept, jnp.exp(settings.decay) * levels)
        log_scale = self.stretch - jax.nn.softplus(settings.precision + 2 * log_units) / 2
        mean = self.signal * jnp.exp(log_scale)[:, None]
        return jnp.exp(log_units), ClassWeights(mean, log_scale, self.mixing)


class Freedom(NamedTuple):
    """For each of the settings, and for the variances, 1 if it may move and otherwise 0."""

    settings: Settings
    variances: Any


class Task(NamedTuple):
    """The rows to train on, which may be only some of the n examples that the bound counts.

    Attributes:
        shares: What each row counts for in the mean over examples. For padding that is 0.
        levels: Those of the spectrum.
        delta: What one combination of listed settings may spend.
    """

    features: Any
    remainder: Any
    labels: Any
    shares: Any
    levels: Any
    n: Any
    delta: Any


@jit_by_size(100, static_argnums=2)
def first_guess(task: Task, settings: Settings, classes: int) -> Variables:
    """A mean along the classes' correlations with the features. At 0 the loss would be flat."""
    features, size = task.features, task.features.shape[1]
    targets = jax.nn.one_hot(task.labels, classes, dtype=features.dtype)
    targets = task.shares[:, None] * targets @ class_contrasts(classes, features.dtype).T
    zeros = functools.partial(jnp.zeros, dtype=features.dtype)
    mixed = min(size, _MIXED)
    guess = Variables(settings, features.T @ targets, zeros(size), zeros((mixed, mixed)))
    shrinkage = one_minus_exp(-2 * guess.posterior(task.levels)[1].log_scale + 1e-3)
    guess = guess._replace(signal=guess.signal * shrinkage[:, None])
    units, weights = guess.posterior(task.levels)
    lengths = jnp.linalg.norm(weights.standard_scores(units, features, task.remainder), axis=1)
    length = (1 + settings.margin) * math.sqrt(2 * math.log(classes + 1))
    return guess._replace(signal=guess.signal * length / (task.shares @ lengths + 1e-6))


@jit_by_size(10_000, static_argnames="steps")
def train(task: Task, start: Variables, free: Freedom, *, steps: int) -> tuple[Variables, Array]:
    """The variables with the least bound, and that bound. A margin of 0 stands for Gibbs."""
    # What all classes share has more slope, and a setting, which all weights share, has most.
    shared = max(1, start.signal.shape[1]) ** -0.5
    slow = 0.15 * shared * jnp.minimum(1, (4000 / task.n) ** 0.25)
    rates = Variables(
        Settings(*(slow * r * f for r, f in zip((1, 3, 3, 1), free.settings, strict=True))),
        signal=1.0,
        stretch=0.7 * shared * free.variances,
        mixing=shared * free.variances,
    )

    # As one vector they compile far faster than as seven arrays.
    origin, unravel = ravel_pytree(start)
    scale = ravel_pytree(jax.tree.map(jnp.full_like, start, rates))[0]

    def moved(by: Array) -> Variables:
        variables = unravel(origin + scale * by)
        # Not `clip`, which would halve the slope of a setting that starts at an end.
        within = jax.tree.map(_within, variables.settings, _LOWEST, _HIGHEST)
        return variables._replace(settings=within)

    def objective(by: Array) -> Array:
        variables = moved(by)
        return _bound(task, *variables.posterior(task.levels), variables.settings.margin)

    fit = minimize(objective, jnp.zeros_like(origin), steps=steps, tol=2e-3)
    return moved(fit.params), fit.value


def _bound(task: Task, units: Array, weights: ClassWeights, margin: Array) -> Array:
    def losses(weights: ClassWeights, rows: tuple[Array, ...]) -> Array:
        features, remainder, labels, shares = rows
        scores = weights.standard_scores(units, features, remainder)
        return len(shares) * shares * margin_losses(scores, labels, margin)

    def of_predictor(risk: Array, kl: Array, n: Any, delta: Array) -> Array:
        unsaturated = bounds.seeger_objective(at_most(risk, 1 - 1e-6), kl, task.n, delta)
        return jnp.where(margin > 0, one_minus_exp(unsaturated) / normal_tail(-margin), unsaturated)

    rows = task.features, task.remainder, task.labels, task.shares
    problem = Problem.exact(losses, rows, STANDARD_NORMAL, delta=task.delta, bound=of_predictor)
    return problem.objective(weights, batch=rows)


def _within(x: Array, low: float, high: float) -> Array:
    return jnp.where(x < low, low, jnp.where(x > high, high, x))
