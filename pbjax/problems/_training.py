"""What a problem minimises, on which rows, and optimisers for it that need no tuning."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax._numerics.checks import FINITE_NON_NEGATIVE, count, require
from pbjax._rows import Rows
from pbjax.certificates._calling import statistic_names
from pbjax.certificates._claim import Claim, Evidence
from pbjax.certificates._statistics import OF_LOSSES
from pbjax.posteriors import FullGaussian, Gaussian, Laplace, LowRankGaussian
from pbjax.posteriors._coordinates import Coordinates
from pbjax.problems._losses import Losses, shortfall, squared_shortfall

STEPS, BATCH_SIZE = 1000, 250
RATE = 3e-2  # Adam's highest learning rate for a posterior, in units of the prior's scale
_WITH_SCALES = (FullGaussian, Gaussian, Laplace, LowRankGaussian)
_BELOW_ONE = 1 - 1e-5  # the kl objective is infinite at a risk of 1
_ROOM = 0.1  # between the risk and 1, below which a surrogate's excess weighs more


def bound_on(losses: Losses, weights: Any, kl: Array, claim: Claim, delta: Any) -> Array:
    """The claim's objective for these training losses, with each row's weight in their mean.

    A surrogate may pass the worst end of the range. The excess is added outside the bound, so
    that the rows which are most wrong keep their gradient. Near a risk of 1, the KL's weight grows
    as 1/(1 − risk). So does the excess's, or the KL would hold a training at its prior.
    """
    if claim.risk_limits != (0, 1):
        return claim.objective(Evidence(jnp.sum(weights * losses.first), kl), delta)
    unclipped = shortfall(losses.first, claim)
    # Not `clip`, which would halve the gradient of a loss that lies at an end.
    clipped = _BELOW_ONE * jnp.where(unclipped < 0, 0, jnp.where(unclipped > 1, 1, unclipped))
    mean = jnp.sum(weights * clipped)
    square = jnp.sum(weights * squared_shortfall(losses, claim).clip(0, 1))
    statistics = {}
    for name in statistic_names(claim.bound):
        statistic = OF_LOSSES.get(name) or claim.theorem.statistics[name]
        if statistic.of_moments:
            statistics[name] = statistic.of_moments(mean, square, claim.n)
        elif statistic.term:
            terms = statistic.term(clipped, clipped, claim.options)
            statistics[name] = jnp.sum(weights * terms)
    evidence = Evidence(mean if claim.side == "upper" else 1 - mean, kl, statistics)
    excess, room = jnp.sum(weights * jax.nn.relu(unclipped - 1)), jnp.sum(weights * (1 - clipped))
    return claim.objective(evidence, delta) + excess * _ROOM / jnp.minimum(room, _ROOM)


def weighted_rows(rows: Rows, weights: Any, most_rows: int | None) -> tuple[Rows, np.ndarray]:
    """The rows to train on, at most `most_rows` at random, and each one's share of the mean."""
    if weights is None and (most_rows is None or count("most_rows", most_rows) >= len(rows)):
        return rows, rows.weights
    shares = rows.weights
    if weights is not None:
        require("weights", weights, FINITE_NON_NEGATIVE)
        if np.shape(weights) != shares.shape or not np.any(weights):
            raise ValueError(
                f"weights needs a number for each of the {len(rows):,} rows, and not only zeros; "
                f"got shape {np.shape(weights)}"
            )
        shares = shares * np.asarray(weights, np.float64)
    if most_rows is not None and count("most_rows", most_rows) < len(rows):
        kept = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(shares))[:most_rows])
        rows, shares = rows.take(kept), shares[kept]
    return rows, shares / shares.sum()


def adam(rate: float, steps: int, **options: float) -> optax.GradientTransformationExtraArgs:
    """Adam with a learning rate that warms up to `rate`, and then decays to 0."""
    schedule = optax.warmup_cosine_decay_schedule(
        rate / 10, rate, max(1, steps // 20), max(2, steps)
    )
    return optax.with_extra_args_support(optax.adam(schedule, **options))


def default_optimizer(posterior: Any, prior: Any, steps: int) -> optax.GradientTransformation:
    """Adam that moves a mean in units of the prior's scale, so one learning rate suits any."""
    # The gradient is huge where the risk is near 1, and Adam would crawl for long after meeting it.
    steady = optax.chain(optax.clip_by_global_norm(1.0), adam(RATE, steps, b2=0.99))
    if not isinstance(posterior, _WITH_SCALES):
        return steady
    log_units = _log_units(posterior, prior)

    def in_units(updates: Any, _: Any) -> Any:
        leaves, structure = jax.tree.flatten(updates.mean)
        if len(leaves) != len(log_units):
            raise ValueError("the posterior's mean holds an integer, which cannot train: write 0.0")
        moves = [(x * jnp.exp(s)).astype(x.dtype) for x, s in zip(leaves, log_units, strict=True)]
        return dataclasses.replace(updates, mean=jax.tree.unflatten(structure, moves))

    return optax.chain(optax.stateless(in_units), steady, optax.stateless(in_units))


def in_prior_units(posterior: Any, prior: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Variables that hold the mean in units of the prior's scale, and their map to a posterior.

    In other units, a prior whose scales span a few powers of ten stalls L-BFGS.
    """
    if not isinstance(posterior, _WITH_SCALES):
        return posterior, lambda point: point
    coordinates = Coordinates(posterior.mean)
    centres, log_units = coordinates.read(posterior.mean, "mean"), _log_units(posterior, prior)

    def restored(point: Any) -> Any:
        moves = zip(centres, log_units, point[0], strict=True)
        mean = [centre + (move * jnp.exp(s)).astype(move.dtype) for centre, s, move in moves]
        return dataclasses.replace(point[1], mean=coordinates.tree(mean))

    return ([*map(jnp.zeros_like, centres)], dataclasses.replace(posterior, mean=None)), restored


def _log_units(posterior: Any, prior: Any) -> list[Array]:
    """The prior's log scale for each array of the mean, or the posterior's if it has none."""
    log_scale = (prior if isinstance(prior, _WITH_SCALES) else posterior).log_scale
    return Coordinates(posterior.mean).read(log_scale, "log_scale")
