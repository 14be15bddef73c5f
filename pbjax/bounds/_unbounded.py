"""Bounds on the mean of a loss or a reward that has no upper limit."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import FINITE, FINITE_NON_NEGATIVE, POSITIVE
from pbjax._numerics.rounding import pad
from pbjax.bounds._statistics import statistics


def sub_gamma(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    variance: ArrayLike,
    scale: ArrayLike = 0.0,
) -> Array:
    """For a loss of any size: risk + √(2·variance·B) + scale·B, with B = (kl + ln(n/δ))/(n − 1).

    Every hypothesis that the prior can draw must have ln E exp(λ(true risk − loss)) at most
    λ²·variance/(2(1 − scale·λ)), for 0 < λ < 1/scale. No sample can show that, since none rules out
    a rare and huge loss. With one example the bound is infinite.

    Args:
        risk: The empirical Gibbs risk, in the units of the loss.
        kl: KL(posterior‖prior).
        n: The number of examples that the prior never saw.
        delta: The probability of failure.
        variance: Known beforehand. For a loss that is never negative, a limit on its mean square
            serves, with no scale.
        scale: Known beforehand. At 0 the loss is sub-Gaussian.

    Example:
        >>> print(f"{sub_gamma(0.1, 5.0, 1000, 0.05, variance=1.0):.4f}")
        0.2727
    """
    options = {"variance": (variance, POSITIVE), "scale": (scale, FINITE_NON_NEGATIVE)}
    s = statistics(risk, kl, n, delta, FINITE, **options)
    b = s.cost(jnp.log(s.n)) / jnp.where(s.n < 2, 1, s.n - 1)
    gap = jnp.sqrt(2 * s.options["variance"]) * jnp.sqrt(b) + s.options["scale"] * b
    # Each term is raised by itself, since a negative risk cancels the digits of the gap.
    bound = jnp.where(s.risk < 0, pad(s.risk, -2), pad(s.risk, 2)) + pad(gap)
    return s.finish(jnp.where(s.n < 2, jnp.inf, bound))


def log_smoothing(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, lam: ArrayLike
) -> Array:
    """A *lower* bound on the mean of a reward Z ≥ 0: (exp(λ·risk − (kl + ln(1/δ))/n) − 1)/λ.

    Z needs no upper limit, so it may be a reward divided by a propensity. Each round may depend on
    the past, and the bound holds for all n at once. It is never below 0.

    Args:
        risk: The posterior's average of the sample's mean of ln(1 + λZ)/λ.
        kl: KL(posterior‖prior).
        n: The number of rounds.
        delta: The probability of failure.
        lam: λ > 0, chosen without the sample. The best is near √(2(kl + ln(1/δ))/(n·E Z²)).

    Example:
        >>> print(f"{log_smoothing(0.4, 5.0, 1000, 0.05, lam=0.05):.4f}")
        0.2415
    """
    s = statistics(risk, kl, n, delta, FINITE_NON_NEGATIVE, lam=(lam, POSITIVE))
    lam = s.options["lam"]
    exponent = pad(lam * s.risk, -4) - pad(s.cost() / s.n, 2)
    return s.finish(pad(jnp.expm1(jnp.where(exponent < 0, 0, exponent)) / lam, -16), trivial=0)
