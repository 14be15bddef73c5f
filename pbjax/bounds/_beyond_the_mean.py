"""Bounds on a loss's quantile, on the mean of its worst part, and on a ratio of two frequencies.

Each follows from a bound on the mean of something else, which is what it takes as its `risk`.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.arrays import poison
from pbjax._numerics.checks import FINITE, OPEN_UNIT, POSITIVE, POSITIVE_UNIT, RISK, Domain, require
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most
from pbjax.bounds._pac_bayes_kl import log_moment, radius
from pbjax.bounds._statistics import statistics
from pbjax.divergences._inverse import upper_root

_THRESHOLD = Domain("at least 0 and below 1", lambda x: (x >= 0) & (x < 1))


def quantile(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    threshold: ArrayLike,
    tail: ArrayLike,
) -> Array:
    """The threshold, if `seeger` shows that at most a share `tail` of losses exceed it, or else ∞.

    The loss needs no limit. The result is a step, so train on `seeger_objective` of the same
    figures. `Problem.certify_quantile` picks from a list of thresholds.

    Args:
        risk: How often a drawn hypothesis's loss on the sample exceeds the threshold.
        kl: KL(posterior‖prior).
        n: The number of examples that the prior never saw.
        delta: The probability of failure.
        threshold: In the units of the loss, and chosen without those examples.
        tail: The share that may exceed it: 0.05 for the 95% quantile. It is free.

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
    """The mean of the worst share α of losses in [0, 1]: t + (1 − t)·seeger(risk/(1 − t))/α.

    Any threshold t gives a bound, and the best is near the quantile at which that share begins.
    `Problem.certify_cvar` picks from a list.

    Args:
        risk: The posterior's average of the sample's mean of max(0, loss − t).
        kl: KL(posterior‖prior).
        n: The number of examples that the prior never saw.
        delta: The probability of failure.
        threshold: t, chosen without those examples.
        tail: α. It is free.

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
    """The true w·risk/(w·risk + hits), for two frequencies from one 2 × 2 confusion matrix.

    With the true positives as `hits`, this is the class's error rate if `risk` counts its misses,
    1 − precision if it counts the false alarms, and 1 − F1 if it counts both and w is ½. One δ
    covers every such ratio of the matrix. `certify_confusion` gives them for each class.

    Args:
        risk: The Gibbs predictor's share of *all* examples in the cells that count as mistakes.
        hits: Its share in the cells with which those are compared.
        kl: KL(posterior‖prior).
        n: The number of examples in the whole matrix.
        delta: The probability of failure.
        weight: w. It is free.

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
