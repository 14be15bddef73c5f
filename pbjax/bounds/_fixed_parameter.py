"""Bounds with a parameter that is either fixed before the data or paid for."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import POSITIVE
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import one_minus_exp
from pbjax.bounds._pac_bayes_kl import seeger
from pbjax.bounds._statistics import RATIO, statistics


def hoeffding(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    lam: ArrayLike | None = None,
    ratio: ArrayLike = 1.5,
) -> Array:
    """The PAC-Bayes-Hoeffding bound, risk + (kl + ln(1/δ))/λ + λ/8n.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        kl: KL(posterior‖prior).
        n: The number of examples that the prior never saw.
        delta: The probability of failure.
        lam: A λ > 0 chosen without the data. By default λ is the best point of a geometric grid,
            and δ is divided among the points.
        ratio: The ratio between neighbouring points of that grid, chosen without the data.
    """
    if lam is not None:
        s = statistics(risk, kl, n, delta, lam=(lam, POSITIVE))
        return s.finish(pad(s.risk + _hoeffding_gap(s.cost(), s.n, s.options["lam"])))

    s = statistics(risk, kl, n, delta, ratio=(ratio, RATIO))
    log_ratio, surprise = jnp.log(s.options["ratio"]), -jnp.log(s.delta)
    last = jnp.maximum(0, jnp.ceil(jnp.log(2 * s.n / surprise) / (2 * log_ratio)))
    cost = s.cost(jnp.log1p(last))
    # The gap is symmetric in ln λ about the ideal √(8n·cost), so the nearest point is the best.
    nearest = jnp.clip(jnp.round(jnp.log(cost / surprise) / (2 * log_ratio)), 0, last)
    best = jnp.exp(nearest * log_ratio) * jnp.sqrt(8 * s.n * surprise)
    return s.finish(pad(s.risk + _hoeffding_gap(cost, s.n, best), 32))


def _hoeffding_gap(cost: Array, n: Array, lam: Array) -> Array:
    return cost / lam + lam / (8 * n)


def catoni(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, c: ArrayLike | None = None
) -> Array:
    """Catoni's bound, (1 − exp(−C·risk − (kl + ln(1/δ))/n)) / (1 − e^{−C}).

    With a well-chosen C it is tighter than `seeger`, as it has no ξ(n). It increases with
    C·n·risk + kl, which is the form to train on.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        kl: KL(posterior‖prior).
        n: The number of examples that the prior never saw.
        delta: The probability of failure.
        c: C > 0, chosen without those examples. To pick it from a list, name the list in the
            `choices` of `sweep` or `certify`. By default C is the best of all, which costs
            ln ξ(n) and gives exactly `seeger`.
    """
    if c is None:
        return seeger(risk, kl, n, delta)
    s = statistics(risk, kl, n, delta, c=(c, POSITIVE))
    c = s.options["c"]
    ceiling = pad(1 / one_minus_exp(c))
    return s.finish(one_minus_exp(c * s.risk + s.cost() / s.n) * ceiling, trivial=ceiling)
