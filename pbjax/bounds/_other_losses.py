"""Bounds for losses with no upper limit, and bounds on quantiles, tails and ratios.

A bound on something other than a mean follows from a bound on the mean of another loss. The
sample's mean of that other loss is what it takes as `risk`.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.arrays import poison
from pbjax._numerics.checks import (
    FINITE,
    FINITE_NON_NEGATIVE,
    OPEN_UNIT,
    POSITIVE,
    POSITIVE_UNIT,
    RISK,
    Domain,
    require,
)
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most
from pbjax.bounds._pac_bayes_kl import log_moment, radius
from pbjax.bounds._statistics import statistics
from pbjax.divergences._binary import upper_root

_THRESHOLD = Domain("at least 0 and below 1", lambda x: (x >= 0) & (x < 1))


def sub_gamma(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    variance: ArrayLike,
    scale: ArrayLike = 0.0,
) -> Array:
    """A bound for an unbounded loss with sub-gamma tails: risk + √(2·variance·B) + scale·B.

    Here B = (kl + ln(n/δ))/(n − 1), so with one example the bound is infinite. Every hypothesis
    that the prior can draw must have ln E exp(λ(true risk − loss)) at most λ²·variance/(2(1 −
    scale·λ)), for 0 < λ < 1/scale. No sample can show that, since none rules out a rare and huge
    loss.

    Args:
        risk: The empirical Gibbs risk, in the units of the loss.
        kl, n, delta: As in `seeger`.
        variance: The variance parameter, known beforehand. For a loss that is never negative, an
            upper limit on its mean square serves, with a scale of 0.
        scale: The scale parameter, known beforehand. At 0 the loss is sub-Gaussian.

    Example:
        >>> print(f"{sub_gamma(0.1, 5.0, 1000, 0.05, variance=1.0):.4f}")
        0.2727
    """
    options = {"variance": (variance, POSITIVE), "scale": (scale, FINITE_NON_NEGATIVE)}
    s = statistics(risk, kl, n, delta, FINITE, **options)
    b = s.cost(jnp.log(s.n)) / jnp.where(s.n < 2, 1, s.n - 1)
    gap = jnp.sqrt(2 * s.options["variance"]) * jnp.sqrt(b) + s.options["scale"] * b
    # Each term is rounded up separately, since a negative risk cancels the digits of the gap.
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


def quantile(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    threshold: ArrayLike,
    tail: ArrayLike,
) -> Array:
    """A bound on a quantile of the loss: `threshold` if it can be certified, and otherwise ∞.

    It is certified if `seeger` shows that at most a share `tail` of the losses exceed it. The loss
    needs no upper limit. The result is a step function, so train on `seeger_objective` of the same
    arguments. `Problem.certify_quantile` picks from a list of thresholds.

    Args:
        risk: How often a drawn hypothesis's loss on the sample exceeds the threshold.
        kl, n, delta: As in `seeger`.
        threshold: In the units of the loss, and chosen without those examples.
        tail: The share that may exceed the threshold: 0.05 for the 95% quantile. It may be chosen
            after seeing the data.

    Example:
        >>> print(quantile([0.1, 0.01], 5.0, 1000, 0.05 / 2, threshold=[2, 3], tail=0.05))
        [inf  3.]
    """
    s = statistics(risk, kl, n, delta, threshold=(threshold, FINITE), tail=(tail, OPEN_UNIT))
    is_rare = upper_root(s.risk, radius(s, "xi")) <= s.options["tail"]
    return s.finish(jnp.where(is_rare, s.options["threshold"], jnp.inf))


def cvar(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    threshold: ArrayLike,
    tail: ArrayLike,
) -> Array:
    """A bound on the conditional value at risk: the mean of the worst share α of losses in [0, 1].

    The bound is t + (1 − t)·seeger(risk/(1 − t))/α. Any threshold t is valid, and the best is near
    the quantile at which that share begins. `Problem.certify_cvar` picks from a list.

    Args:
        risk: The posterior's average of the sample's mean of max(0, loss − t).
        kl, n, delta: As in `seeger`.
        threshold: t, chosen without those examples.
        tail: α, which may be chosen after seeing the data.

    Example:
        >>> print(f"{cvar(0.01, 5.0, 1000, 0.05 / 10, threshold=0.5, tail=0.1):.4f}")
        0.7644
    """
    options = {"threshold": (threshold, _THRESHOLD), "tail": (tail, POSITIVE_UNIT)}
    s = statistics(risk, kl, n, delta, RISK, **options)
    threshold, tail = s.options["threshold"], s.options["tail"]
    excess = upper_root(at_most(pad(s.risk / (1 - threshold), 4), 1), radius(s, "xi"))
    return s.finish(pad(threshold + (1 - threshold) * excess / tail, 8), trivial=1 / tail)


def confusion_ratio(
    risk: ArrayLike,
    hits: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    weight: ArrayLike = 1.0,
) -> Array:
    """A bound on w·risk/(w·risk + hits), for two frequencies of one 2 × 2 confusion matrix.

    With the true positives as `hits`, this is the class's error rate if `risk` counts its misses,
    1 − precision if it counts the false alarms, and 1 − F1 if it counts both and w is ½. One δ
    covers every such ratio of the matrix. `certify_confusion` gives them for each class.

    Args:
        risk: The Gibbs predictor's share of *all* examples in the cells that count as mistakes.
        hits: Its share of all examples in the cells that count as successes.
        kl: KL(posterior‖prior).
        n: The number of examples in the whole matrix.
        delta: The probability of failure.
        weight: w, which may be chosen after seeing the data.

    Example:
        >>> print(f"{confusion_ratio(0.05, 0.45, 5.0, 1000, 0.05):.4f}")
        0.1988
    """
    s = statistics(risk, kl, n, delta, hits=(hits, RISK), weight=(weight, POSITIVE))
    counted = s.risk + s.options["hits"]
    require("risk + hits", counted, RISK)
    is_seen, is_possible = counted > 1e-18, RISK.contains(counted)
    counted = jnp.where(is_seen, counted, 1)
    # The Shtarkov sum for four symbols follows from ξ(n), which is that for two.
    log_sum = jnp.log(jnp.exp(log_moment(s.n, "xi")) * (1 + s.n / 2) + s.n)
    c = at_most(pad(s.cost(log_sum) / s.n, 4), 1e9) / counted
    ratio = upper_root(at_most(pad(s.risk / counted, 4), 1), c)
    weighted = s.options["weight"] * ratio
    bound = at_most(pad(weighted / (weighted + (1 - ratio)), 8), 1)
    return poison(s.finish(jnp.where(is_seen, bound, 1), trivial=1), is_possible)
