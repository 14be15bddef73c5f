"""Bounds that are tighter when the loss has less variance than a 0/1 loss of the same mean."""

import functools
import math
from typing import get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.arrays import poison
from pbjax._numerics.checks import OPEN_UNIT, RISK, Domain, one_of, require, rounded_range
from pbjax._numerics.rounding import pad, pad_signed
from pbjax._numerics.special import at_most, log_remainder, one_minus_exp, safe_sqrt
from pbjax.bounds._betting import anytime_radius
from pbjax.bounds._pac_bayes_kl import radius
from pbjax.bounds._statistics import (
    RATIO,
    Form,
    GeometricGrid,
    Statistics,
    bernstein_gap,
    bernstein_start,
    statistics,
)
from pbjax.divergences._binary import upper_root

_SHARE = Domain("in [0, 1]", lambda x: (x >= -1e-5) & (x <= 1 + 1e-5))
# The far ends keep a square within float32.
_AT_MOST_ONE = rounded_range("at most 1, and above −10¹⁵", -1e15, 1, 1e-6)
_SPREAD = rounded_range("at least 0, and below 10³⁰", 0, 1e30, 1e-6)


def kl_variance(
    risk: ArrayLike, variance: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike
) -> Array:
    """The kl bound for a loss with a known spread: low + (1 − low)·kl⁺(w, c), with no grid.

    The worst law with this mean and variance has the mass w = variance/(variance + (1 − risk)²) at
    1, and the rest at one point, low. The radius c is that of `anytime`, which this equals for a
    loss of 0 or 1. The loss must be at most 1, and needs no lower limit.

    Args:
        risk: The empirical Gibbs risk, at most 1.
        variance: That of the loss over examples *and hypotheses together*, or any upper bound. It
            is the posterior's average of the mean squared loss, less risk².
        kl, n, delta: As in `seeger`.

    Example:
        >>> print(f"{kl_variance(0.1, 0.01, 5.0, 1000, 0.05):.4f}")
        0.1232
    """
    s = statistics(risk, kl, n, delta, _AT_MOST_ONE, variance=(variance, _SPREAD))
    return s.finish(two_point_bound(s.risk, s.options["variance"], anytime_radius(s)), trivial=1)


@jax.jit
def two_point_bound(risk: Array, variance: Array, c: Array) -> Array:
    """The formula of `kl_variance` at the radius c, rounded up."""
    square = variance + (1 - risk) ** 2
    w = at_most(pad(variance / jnp.where(square > 0, square, 1), 8), 1)
    moved = jnp.where(w < 1, (upper_root(w, c) - w) / jnp.where(w < 1, 1 - w, 1), 1)
    return at_most(pad_signed(risk, 2) + pad((1 - risk) * moved, 8), 1)


def bernstein(
    risk: ArrayLike,
    variance: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    ratio: ArrayLike = 1.15,
    form: Form = "exact",
) -> Array:
    """PAC-Bayes-Bernstein: risk + the least g(λ)·variance + B/(λn) over a grid of λ ≤ 1.

    Here g(λ) = (e^λ − 1 − λ)/λ, and B = kl + ln(ν/δ) pays for the grid's ν points.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        variance: An upper bound on the posterior's average of each hypothesis's *true* variance of
            loss. If you have only its estimate, use `empirical_bernstein`.
        kl, n, delta: As in `seeger`.
        ratio: The ratio between neighbouring points of the grid, chosen without the data.
        form: "exact", or one of the looser forms in papers. "grid" has (e − 2)λ for g(λ). "closed"
            is (1 + ratio)√((e − 2)·variance·B/n), or 2B/n once B exceeds (e − 2)·n·variance.
    """
    one_of("form", form, get_args(Form))
    s = statistics(risk, kl, n, delta, variance=(variance, RISK), ratio=(ratio, RATIO))
    return _bernstein(s, s.options["variance"], form)


def variance(
    variance: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    ratio: ArrayLike = 1.15,
    form: Form = "exact",
) -> Array:
    """A bound on the posterior's average of each hypothesis's true variance of loss, at most ¼.

    Args:
        variance: The posterior's average of each hypothesis's sample variance, which divides by
            n − 1. The sample variance of the averaged loss is smaller, and will not do.
        kl, n, delta: As in `seeger`.
        ratio: The ratio between neighbouring points of the grid, chosen without the data.
        form: "closed" gives V + (1 + ratio)√(V·B/2(n − 1)) + 2·ratio·B/(n − 1). The other two give
            the minimum over the grid.
    """
    one_of("form", form, get_args(Form))
    s = statistics(0, kl, n, delta, variance=(variance, RISK), ratio=(ratio, RATIO))
    return _variance(s, form)


def empirical_bernstein(
    risk: ArrayLike,
    variance: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    ratio: ArrayLike = 1.15,
    form: Form = "exact",
) -> Array:
    """PAC-Bayes-Empirical-Bernstein: Bernstein's bound with a variance estimated from the sample.

    The function `variance` bounds the true variance, and `bernstein` uses the result, with δ/2 for
    each. It beats `seeger` when the variance is well below risk·(1 − risk), that of a coin.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        variance: The posterior's average of sample variances, as in `variance`, or any upper bound.
        kl, n, delta: As in `seeger`.
        ratio: The ratio between neighbouring points of both grids, chosen without the data.
        form: "exact", or one of the looser forms "grid" and "closed" that `bernstein` describes.

    Example:
        >>> print(f"{empirical_bernstein(0.1, 0.01, 5.0, 1000, 0.05):.4f}")
        0.1341
    """
    one_of("form", form, get_args(Form))
    s = statistics(risk, kl, n, delta, variance=(variance, RISK), ratio=(ratio, RATIO)).shared(2)
    return _bernstein(s, _variance(s, form), form)


def unexpected_bernstein(
    risk: ArrayLike, second_moment: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike
) -> Array:
    """The unexpected Bernstein bound: risk + the least (ψ(γ)·second_moment + B/n)/γ.

    Here ψ(γ) = −γ − ln(1 − γ), γ runs over ½, ¼, …, and B = kl + ln(k/δ) pays for those k values.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        second_moment: The posterior's average of the mean squared loss on the sample.
        kl, n, delta: As in `seeger`.
    """
    return _unexpected(statistics(risk, kl, n, delta, second_moment=(second_moment, RISK)))


def fixed_stake(
    risk: ArrayLike,
    curvature: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    lam: ArrayLike = 0.5,
) -> Array:
    """The fixed-stake betting bound, (1 − exp(−λ·risk − ψ(λ)·curvature − (kl + ln(1/δ))/n))/λ.

    Here ψ(x) = −x − ln(1 − x). There is no grid and no ξ(n) to pay for, so with a good λ it is the
    tightest bound for a loss that is seldom near 1. For a loss of 0 or 1 it is `catoni`.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        curvature: The posterior's average of the sample's mean of ψ(λ·loss)/ψ(λ). The mean squared
            loss is larger, and may be given instead.
        kl, n, delta: As in `seeger`.
        lam: The stake λ, strictly between 0 and 1, and chosen without those examples.
    """
    s = statistics(risk, kl, n, delta, curvature=(curvature, RISK), lam=(lam, OPEN_UNIT))
    lam, curvature = s.options["lam"], s.options["curvature"]
    return s.finish(stake_bound(s.risk, curvature, s.cost() / s.n, lam), trivial=pad(1 / lam))


def bet(
    risk: ArrayLike,
    curvature: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    lam: ArrayLike = 0.5,
) -> Array:
    """The bound `fixed_stake` with a free stake, for a loss that is at most 1, with no lower limit.

    It pays about ln √(πn) for the freedom, as `anytime` does. At its best stake it is never looser
    than `kl_variance`. In a `Problem`, leave `lam` unset, and a few pilot draws pick it.

    Args:
        risk: The empirical Gibbs risk, at most 1.
        curvature: The posterior's average of the sample's mean of ψ(λ·loss)/ψ(λ), where ψ(x) is
            −x − ln(1 − x), or any upper bound.
        kl, n, delta: As in `seeger`.
        lam: The stake λ, strictly between 0 and 1. It may be chosen with those examples.
    """
    options = {"curvature": (curvature, _SPREAD), "lam": (lam, OPEN_UNIT)}
    s = statistics(risk, kl, n, delta, _AT_MOST_ONE, **options)
    lam, curvature = s.options["lam"], s.options["curvature"]
    return s.finish(stake_bound(s.risk, curvature, anytime_radius(s), lam), trivial=pad(1 / lam))


@jax.jit
def stake_bound(risk: Array, curvature: Array, c: Array, lam: Array) -> Array:
    """(1 − exp(−λ·risk − ψ(λ)·curvature − c))/λ, rounded up."""
    exponent = pad_signed(lam * risk, 2) + pad(log_remainder(lam), 32) * curvature + pad(c, 2)
    return pad_signed(one_minus_exp(exponent) / lam)


def split_kl(
    risk: ArrayLike,
    excess: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    pivot: ArrayLike = 0.5,
) -> Array:
    """Split-kl: `seeger` on the part of the loss below a pivot and on the part above, at δ/2 each.

    It gains when most losses lie at the pivot, as with abstentions or an excess loss.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        excess: The posterior's average of the sample's mean of max(0, loss − pivot).
        kl, n, delta: As in `seeger`.
        pivot: A number strictly between 0 and 1, chosen without those examples.
    """
    s = statistics(risk, kl, n, delta, excess=(excess, RISK), pivot=(pivot, OPEN_UNIT))
    excess, pivot = s.options["excess"], s.options["pivot"]
    below, above = (s.risk - excess) / pivot, excess / (1 - pivot)
    require("(risk − excess)/pivot", below, _SHARE)
    require("excess/(1 − pivot)", above, _SHARE)
    c = radius(s.shared(2), "xi")
    lower, upper = (upper_root(_unit(pad(part, 4)), c) for part in (below, above))
    bound = s.finish(pad(pivot * lower + (1 - pivot) * upper), trivial=1)
    return poison(bound, _SHARE.contains(below) & _SHARE.contains(above))


def _unit(x: Array) -> Array:
    return jnp.where(x < 0, 0, at_most(x, 1))


@functools.partial(jax.jit, static_argnums=2)
def _bernstein(s: Statistics, variance: Array, form: Form) -> Array:
    grid = GeometricGrid.upward(bernstein_start(s, 0.25), 0, s.options["ratio"])
    gap = bernstein_gap(s.cost(grid.price) / s.n, variance, grid, form)
    return s.finish(pad(s.risk + gap, 64))


@functools.partial(jax.jit, static_argnums=1)
def _variance(s: Statistics, form: Form) -> Array:
    sample, ratio, freedom = s.options["variance"], s.options["ratio"], jnp.maximum(1, s.n - 1)
    log_first = -jnp.log1p(jnp.sqrt(1 - freedom / jnp.log(s.delta)))
    last = jnp.maximum(0, jnp.ceil((-log_first - math.log(2)) / jnp.log(ratio)) - 1)
    grid = GeometricGrid(log_first, last, ratio, jnp.log1p(last))
    cost = at_most(s.cost(grid.price) / (2 * freedom), 1)  # the bound is far past ¼ by then
    if form == "closed":
        bound = sample + (1 + ratio) * safe_sqrt(sample * cost) + 4 * ratio * cost
    else:
        ideal = 1 / (1 + jnp.sqrt(1 + sample / cost))
        bound = grid.least(lambda t: (sample + cost / t) / (1 - t), ideal)
    bound = pad(bound, 64)
    return s.finish(jnp.where((bound > 0.25) | (s.n < 2), 0.25, bound), trivial=0.25)


@jax.jit
def _unexpected(s: Statistics) -> Array:
    moment, half = s.options["second_moment"], jnp.array(0.5, s.n.dtype)
    size = jnp.maximum(1, jnp.ceil(jnp.log2(jnp.sqrt(-s.n / jnp.log(s.delta)) / 2)))
    grid = GeometricGrid(jnp.log(half), size - 1, half, jnp.log(size))
    cost = s.cost(grid.price) / s.n
    ideal = 1 / (1 + jnp.sqrt(moment / (2 * cost)))
    gap = grid.least(lambda gamma: (log_remainder(gamma) * moment + cost) / gamma, ideal)
    return s.finish(pad(s.risk + gap, 64))
