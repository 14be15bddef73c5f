"""The training of `PACBayesRegressor`: a Gaussian posterior around a learned prior.

Targets are mapped to [0, 1]. A hypothesis w predicts clip(prior(x) + noise·⟨w, φ(x)⟩/‖φ(x)‖), and
the prior on w is N(0, I). The regressor predicts the posterior's mean of that, so by Jensen's
inequality a bound on the Gibbs loss covers it with no factor.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from pbjax import bounds
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax._numerics.special import at_most, safe_sqrt
from pbjax._rows import Counted
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import (
    PRODUCTS,
    Claim,
    Evidence,
    Quantity,
    least_value,
)
from pbjax.certificates._theorems import Bound
from pbjax.models._encoding import Inputs
from pbjax.models._fitting import pad_to
from pbjax.models._learned import best_stake, certify_bet, for_posterior, for_prior
from pbjax.models._sample import Sample
from pbjax.models.linear import _ridge
from pbjax.models.linear._descent import descend
from pbjax.models.linear._expansion import Basis, Expansion
from pbjax.models.linear._kernels import SCHEMA, encoders_to_try, kernels_to_try
from pbjax.models.linear._losses import clipped_mean, error_moment
from pbjax.predictors import Predictor

POWERS = {"absolute": 1, "squared": 2}
BOUNDS: dict[str, tuple[Bound, ...]] = {
    "best": (bounds.seeger, bounds.empirical_bernstein),
    "seeger": (bounds.seeger,),
    "empirical_bernstein": (bounds.empirical_bernstein,),
}
_NOISE = 0.05  # as a share of the prior's expected error
_TRAINING_ROWS, _TRAINING_LANDMARKS = 8192, 256


@dataclasses.dataclass(frozen=True)
class Regression:
    """A posterior, with its certificates if the target's range was declared.

    Attributes:
        prior: With `offset`, the prior's mean prediction.
        shift: The posterior's mean.
        untrained_bound: The bound if the posterior had stayed equal to the prior.
        holdout: The bound of the prior's mean prediction, with all of δ.
    """

    prior: Expansion
    shift: Expansion
    offset: float
    noise: float
    target_range: Sequence[float]
    certificate: Certificate | None = None
    untrained_bound: float | None = None
    holdout: Certificate | None = None

    def predict(self, inputs: Inputs) -> np.ndarray:
        low, high = self.target_range
        centres = self.offset + self.prior.scores(inputs)[:, 0]
        centres += self.noise * self.shift.scores(inputs, standard=True)[:, 0]
        return np.clip(low + (high - low) * clipped_mean(centres, self.noise), low, high)


class _Rows(NamedTuple):
    """Rows padded with ones that weigh nothing. `shares` are each row's within its group."""

    centres: Any
    targets: Any
    groups: Any
    shares: Any
    n: Any
    noise: Any


def train_regressor(
    sample: Sample,
    *,
    delta: float,
    kernel: str,
    loss: str,
    theorem: Bound | None,
    target_range: tuple[float, float] | None,
) -> Regression:
    """Learn the prior on half of the sample, and train and certify the posterior on the rest.

    Without a `theorem`, the bound is a bet at the stake that suits the prior's left-out losses, and
    the prior is kept unless the posterior beats it.
    """
    cut, power = min(sample.n // 2, _ridge.MOST_ROWS), POWERS[loss]
    low, high = target_range or seen_range(sample.draws(0, cut).labels)
    targets = (np.clip(sample.labels, low, high) - low) / (high - low)
    seen, block = dataclasses.replace(sample, labels=targets).cut(cut)
    seen = seen.thinned(_ridge.MOST_ROWS)
    encoders = encoders_to_try(kernel, seen.thinned(_ridge.LANDMARKS).inputs)
    prior, offset, left_out = _ridge.fit_regressor(seen, power, encoders, kernels_to_try(kernel))
    noise = float(np.clip(_NOISE * left_out.mean() ** (1 / power), 1e-6, 0.05))
    stake_for = functools.partial(best_stake, np.minimum(left_out, 1), block.n)

    whole = Ledger.of(delta)
    ledger = for_posterior(whole) if theorem is None else whole
    stake, bolder = stake_for(ledger.delta(), by_squares=True), stake_for(delta)
    bound = theorem or functools.partial(bounds.fixed_stake, lam=stake)
    claim = _claim(block, loss, low, high)

    def of_posterior(centres: np.ndarray, kl: float) -> Certificate:
        def on(counted: Counted) -> Certificate:
            rows = _padded_rows(block.take(counted.rows), centres[counted.rows], noise)
            with float64():
                evidence = _evidence(rows, kl, power)
            # The variance is a second moment, right to 1e-11, less risk². The errors of both stay
            # when they cancel, and grow by n/(n − 1) ≤ 2.
            slack = 2 * (PRODUCTS.relative * float(evidence.risk) ** 2 + 1e-11)
            rounding = PRODUCTS._replace(absolute=slack)
            own = claim.but(n=counted.n, bound=bound, rounding=rounding)
            return own.certify(own.select(evidence), ledger)

        return block.rows.certified(on)

    def of_prior(predictor: str, ledger: Ledger) -> Certificate:
        def on(counted: Counted) -> Certificate:
            losses = block.take(counted.rows).group_means(errors[counted.rows])
            return certify_bet(
                claim.but(n=counted.n, predictor=Predictor(predictor)), losses, bolder, ledger
            )

        return block.rows.certified(on)

    centres = offset + prior.scores(block.inputs)[:, 0]
    errors = abs(clipped_mean(centres, noise) - block.labels) ** power
    untrained = of_posterior(centres, 0) if theorem else of_prior("deterministic", for_prior(whole))
    objective = Partial(_objective(power, theorem), stake)
    shift = _best_shift(prior, block, centres, noise, objective, ledger.delta())
    moved = centres + noise * shift.scores(block.inputs, standard=True)[:, 0]
    if untrained.bound <= (trained := of_posterior(moved, shift.kl())).bound:
        shift, trained = shift.times(0), untrained
    fitted = Regression(prior, shift, offset, noise, (low, high))
    if target_range is None:  # those bounds were on the error against a clipped target
        return fitted
    holdout = of_prior("prior's deterministic", whole)
    return dataclasses.replace(
        fitted, certificate=trained, untrained_bound=untrained.bound, holdout=holdout
    )


def seen_range(targets: np.ndarray) -> tuple[float, float]:
    """The ends of these targets, or some room around them if all are equal."""
    low, high = float(targets.min()), float(targets.max())
    room = 0 if high > low else max(0.5, abs(low) / 2)
    if not 1e-150 < high - low + 2 * room < 1e150:
        raise ValueError(f"y runs from {low:g} to {high:g}, whose square overflows: rescale it")
    return low - room, high + room


def _claim(block: Sample, loss: str, low: float, high: float) -> Claim:
    name, power = f"mean {loss} error{' per group' * block.grouped}", POWERS[loss]
    units = f"in the target's units{' squared' * (power == 2)}"
    in_range = f"The target's range, [{low!r}, {high!r}], was known beforehand."
    return Claim(
        n=block.n,
        predictor=Predictor("deterministic", uses="average"),
        quantity=Quantity(name, units, (0.0, (high - low) ** power)),
        assumptions=[*block.rows.assumptions, SCHEMA, in_range],
        rounding=PRODUCTS,
    )


def _padded_rows(sample: Sample, centres: np.ndarray, noise: float) -> _Rows:
    columns = centres, sample.labels, sample.groups, sample.weights * sample.n
    centres, targets, groups, shares = (pad_to(x, capacity(len(centres), 512)) for x in columns)
    return _Rows(centres, targets, groups, shares, np.float64(sample.n), np.float64(noise))


def _evidence(rows: _Rows, kl: Any, power: int) -> Evidence:
    risk, square, variance = _statistics(rows, power)
    return Evidence(risk, kl, {"curvature": square, "variance": variance})


@jax.jit(static_argnums=1)
def _statistics(rows: _Rows, power: int) -> tuple[Array, Array, Array]:
    """The Gibbs risk, and upper bounds on the mean squared loss and on the sample variance."""
    first, second = (
        error_moment(rows.centres, rows.noise, rows.targets, k * power) for k in (1, 2)
    )
    risk = rows.shares @ first / rows.n
    # Minkowski's inequality bounds a group's second moment, and Jensen's the square of the mean.
    roots = jax.ops.segment_sum(rows.shares * safe_sqrt(second), rows.groups, len(rows.groups))
    variance = (roots @ roots - rows.n * risk**2) / jnp.maximum(1, rows.n - 1)
    variance = jnp.where(variance < 0, 0, variance)
    return at_most(risk, 1), at_most(roots @ roots / rows.n, 1), at_most(variance, 1)


def _best_shift(
    prior: Expansion,
    block: Sample,
    centres: np.ndarray,
    noise: float,
    objective: Partial,
    delta: float,
) -> Expansion:
    """The posterior's mean, trained on the first rows of the block."""
    head = block.head(_TRAINING_ROWS)
    points = prior.points(head.inputs)
    basis = Basis.spanning(prior.kernel, points[:_TRAINING_LANDMARKS], prior.encoder)
    rows, wide = _padded_rows(head, centres[: len(points)], noise), capacity(len(basis), 64)
    features = pad_to(basis.standard_coordinates(points), len(rows.centres), wide)
    with float64():
        shifts, _ = descend(
            # One within another would be a new function in each fit, and compile again.
            Partial(objective.func, *objective.args, rows, delta),
            basis,
            features,
            np.zeros((1, wide)),
            steps=100,
            tol=1e-4,
        )
    return shifts  # its one run is the one column of coefficients that a file holds


@functools.cache
def _objective(power: int, theorem: Bound | None) -> Callable[..., Array]:
    """The same function comes back, so that it compiles once."""

    def objective(stake: Array, rows: _Rows, delta: Array, shifts: Array, kl: Array) -> Array:
        moved = rows._replace(centres=rows.centres + rows.noise * shifts)
        bound = theorem or functools.partial(bounds.fixed_stake, lam=stake)
        return least_value([bound], rows.n, _evidence(moved, kl, power), delta)

    return objective
