"""What regressors share: the target's range, the errors of a clipped Gaussian, and a bet."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from pbjax import bounds
from pbjax._numerics.special import normal_tail
from pbjax._rows import Counted, Rows
from pbjax.certificates import Certificate, Claim, Evidence, Ledger, Quantity
from pbjax.predictors import Predictor

POWERS = {"absolute": 1, "squared": 2}
_FAR = 40  # standard deviations, past which the tail is 0 in float64
_STAKES = 1 / (1 + np.geomspace(1e-3, 1e3, 61))


def mean_error(loss: str, length: float, grouped: bool = False, of: str = "target's") -> Quantity:
    """The mean "absolute" or "squared" error, where the values have a range of this `length`."""
    name, power = f"mean {loss} error{' per group' * grouped}", POWERS[loss]
    return Quantity(name, f"in the {of} units{' squared' * (power == 2)}", (0.0, length**power))


def seen_range(targets: np.ndarray) -> tuple[float, float]:
    """The least and the greatest target, or an interval around them if all are equal."""
    low, high = float(targets.min()), float(targets.max())
    room = 0 if high > low else max(0.5, abs(low) / 2)
    if not 1e-150 < high - low + 2 * room < 1e150:
        raise ValueError(
            f"y runs from {low:g} to {high:g}, whose square leaves float64: rescale it"
        )
    return low - room, high + room


def clipped_mean(centre: np.ndarray, noise: float) -> np.ndarray:
    """E clip(centre + noise·z, 0, 1), for a standard normal z and a noise of at most 0.1."""

    def above(x: np.ndarray) -> np.ndarray:
        z = x / noise
        return x * ndtr(z) + noise * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)

    centre = np.clip(centre, -_FAR * noise, 1 + _FAR * noise)
    return above(centre) - above(centre - 1)


def error_moment(centre: Array, noise: Array, target: Array, power: int) -> Array:
    """E |clip(centre + noise·z, 0, 1) − target|^power, for a target in [0, 1] and noise ≤ 0.1."""
    bias = jnp.clip(centre, -_FAR * noise, 1 + _FAR * noise) - target
    moment = _clipped_moment(bias, noise, 1 - target, power)
    moment += _clipped_moment(-bias, noise, target, power)
    return jnp.where(moment > 0, moment, 0)


def _clipped_moment(bias: Array, noise: Array, most: Array, power: int) -> Array:
    """E clip(r, 0, most)^power for r ~ N(bias, noise²), by integrating by parts."""
    start, end = -bias / noise, (most - bias) / noise
    at_start, at_end = (noise * jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi) for z in (start, end))
    before = normal_tail(start) - normal_tail(end)
    inside = bias * before + at_start - at_end
    for k in range(1, power):
        before, inside = inside, bias * inside + k * noise**2 * before - most**k * at_end
    return inside + most**power * normal_tail(end)


def best_stake(expected: np.ndarray, n: int, delta: float, *, by_squares: bool = False) -> float:
    """Choose the λ that minimises the bound `fixed_stake` for n losses like those in `expected`.

    The losses lie in [0, 1]. A loss of 1 is added at a tenth of a row's weight, in case new rows
    are worse. `by_squares` tunes the looser form of the bound that takes the mean squared loss.
    """
    losses, weights = np.append(expected, 1), np.append(np.ones_like(expected), 0.1)
    stakes = _STAKES[:, None]
    growth = np.log1p(-stakes * losses)
    if by_squares:
        growth = (stakes + np.log1p(-stakes)) * losses**2 - stakes * losses
    limits = -np.expm1(growth @ weights / weights.sum() + np.log(delta) / n) / _STAKES
    return float(_STAKES[limits.argmin()])


def certify_bet(
    claim: Claim, losses: np.ndarray, rows: Rows, expected: np.ndarray, ledger: Ledger
) -> Certificate:
    """Certify one fixed predictor by the bound `fixed_stake`, from its losses in [0, 1] on `rows`.

    The predictor was chosen without these rows. So were the `expected` losses, which set the stake.
    """
    # A posterior with all of its mass on one predictor is its own mean.
    name = claim.predictor.name
    predictor = Predictor(name, uses="draws" if name.endswith("gibbs") else "average")

    def certify(counted: Counted) -> Certificate:
        own, stake = losses[counted.rows], best_stake(expected, counted.n, ledger.total)
        if counted.groups is not None:
            own = np.bincount(counted.groups, own) / np.bincount(counted.groups)
        curvatures = (np.log1p(-stake * own) + stake * own) / (np.log1p(-stake) + stake)
        evidence = Evidence(own.mean(), 0, {"curvature": curvatures.clip(0, 1).mean()})
        bound = functools.partial(bounds.fixed_stake, lam=stake)
        return claim.but(n=counted.n, bound=bound, predictor=predictor).certify(evidence, ledger)

    return rows.certified(certify)
