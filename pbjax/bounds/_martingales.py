"""Bounds for a sequence of losses in which each may depend on all that came before.

`risk` is the posterior's average of the n losses seen. The bounds are on the posterior's average of
each loss's expectation given the past. The upper sides of `martingale_bernstein` and
`martingale_hoeffding` also apply to any martingale: with `risk=0`, n times the result bounds the
posterior's average of the sum of its n differences. `hoeffding` is the case of independent losses.
"""

import functools
import math
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.arrays import poison
from pbjax._numerics.checks import FINITE_NON_NEGATIVE, POSITIVE, RISK, Domain, one_of, require
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most, log_remainder, one_minus_exp
from pbjax.bounds._betting import anytime_radius
from pbjax.bounds._pac_bayes_kl import radius
from pbjax.bounds._statistics import (
    RATIO,
    Form,
    GeometricGrid,
    Statistics,
    bernstein_at,
    bernstein_gap,
    bernstein_start,
    statistics,
)
from pbjax.divergences._binary import lower_root, upper_root

Side = Literal["upper", "lower"]
_SHARE = Domain("at most 1", lambda x: x <= 1)
_SPREAD = Domain("at least 0", lambda x: x >= -1e-6)
_BELOW_ONE = Domain("below 1", lambda x: x < 1)
_CATONI_RATIO, _LARGEST_C = 1.5, 8.0


def martingale_bernstein(
    risk: ArrayLike,
    variance: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    increment: ArrayLike = 1.0,
    max_variance: ArrayLike | None = None,
    lam: ArrayLike | None = None,
    ratio: ArrayLike = 1.15,
    form: Form = "exact",
    side: Side = "upper",
    two_sided: bool = False,
    anytime: bool = False,
) -> Array:
    """PAC-Bayes-Bernstein for martingales: risk + the least g(λ)·variance + B/(λn) on a grid.

    With b for `increment`, g(λ) = (e^{λb} − 1 − λb)/(λb²) and λ ≤ 1/b. B is kl + ln(1/δ), plus the
    price of the grid.

    Args:
        risk: The posterior's average of the mean loss so far, in [0, 1].
        variance: The posterior's average of the mean of each step's variance given the past, or any
            upper bound on it. It may depend on the data.
        kl: KL(posterior‖prior).
        n: The number of steps.
        delta: The probability of failure.
        increment: The most by which a loss can fall below its expectation, or for the lower side
            exceed it. It is known beforehand, and with `anytime` it may grow with n.
        max_variance: A known upper limit on `variance`, which sets where the grid starts. By
            default, the square of `increment`.
        lam: One λ > 0 chosen without the data, in place of the grid. It holds for all n at once.
        ratio: The ratio between neighbouring points of the grid, chosen without the data.
        form: "exact", or one of the looser forms "grid" and "closed" that `bernstein` describes.
            Those two allow neither `lam` nor `anytime`.
        side: Which end to return. The lower is never below 0.
        two_sided: Whether both ends must hold at once, which gives each δ/2.
        anytime: Whether the bound must hold for all n at once, and not for one fixed beforehand.

    Example:
        >>> figures = (0.1, 0.01, 5.0, 1000, 0.05)
        >>> fixed, always = (martingale_bernstein(*figures, anytime=x) for x in (False, True))
        >>> print(f"{fixed:.4f} {always:.4f}")
        0.1182 0.1213
    """
    one_of("form", form, get_args(Form))
    if form != "exact" and (anytime or lam is not None):
        raise ValueError(f"the form {form!r} is for the grid at a fixed n, without lam or anytime")
    options = {"variance": (variance, FINITE_NON_NEGATIVE), "increment": (increment, POSITIVE)}
    options |= {} if max_variance is None else {"max_variance": (max_variance, POSITIVE)}
    options |= {"ratio": (ratio, RATIO)} if lam is None else {"lam": (lam, POSITIVE)}
    s = _sided(statistics(risk, kl, n, delta, RISK, **options), side, two_sided)
    if form != "closed":  # a grid that starts too late only costs the other forms tightness
        return _bernstein(s, form, side, bool(anytime))
    share = s.options["variance"] / s.options.get("max_variance", s.options["increment"] ** 2)
    require("variance/max_variance", share, _SHARE)
    return poison(_bernstein(s, form, side, False), _SHARE.contains(share))


def martingale_fixed_stake(
    risk: ArrayLike,
    second_moment: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    lam: ArrayLike,
    largest: ArrayLike = 1.0,
) -> Array:
    """Bernstein's bound for martingales, with the observed squared losses in place of a variance.

    It is risk + ψ(λb)·second_moment/(λb²) + (kl + ln(1/δ))/(λn), with ψ(x) = −x − ln(1 − x) and b
    for `largest`. It holds for all n at once.

    Args:
        risk: The posterior's average of the mean loss so far, in [0, 1]. One loss may be negative.
        second_moment: The posterior's average of the mean squared loss.
        kl, n, delta: As in `martingale_bernstein`.
        lam: λ, chosen without the data, and below 1/b.
        largest: An upper limit on every loss. It is known beforehand, and may grow with n.

    Example:
        >>> print(f"{martingale_fixed_stake(0.1, 0.02, 5.0, 1000, 0.05, lam=0.5):.4f}")
        0.1237
    """
    options = {"lam": (lam, POSITIVE), "largest": (largest, POSITIVE)}
    options |= {"second_moment": (second_moment, FINITE_NON_NEGATIVE)}
    s = statistics(risk, kl, n, delta, RISK, **options)
    lam, b = s.options["lam"], s.options["largest"]
    stake = pad(lam * b, 2)
    require("lam × largest", stake, _BELOW_ONE)
    spread = s.options["second_moment"] - s.risk**2
    require("second_moment − risk²", spread, _SPREAD)
    price = log_remainder(jnp.where(stake < 1, stake, 0)) / (lam * b * b)
    gap = price * s.options["second_moment"] + s.cost() / (lam * s.n)
    return poison(_end(s, gap, "upper"), (stake < 1) & _SPREAD.contains(spread))


def martingale_hoeffding(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    width: ArrayLike = 1.0,
    lam: ArrayLike | None = None,
    ratio: ArrayLike = 1.5,
    side: Side = "upper",
    two_sided: bool = False,
    anytime: bool = False,
) -> Array:
    """PAC-Bayes-Hoeffding-Azuma: risk + the least λ·width²/8 + B/(λn) on a grid.

    B is kl + ln(1/δ), plus the price of the grid.

    Args:
        risk, kl, n, delta: As in `martingale_bernstein`.
        width: Given the past, each loss lies in an interval whose width is known beforehand. This
            is the root mean square of the n widths.
        lam: One λ > 0 chosen without the data, in place of the grid. It is `hoeffding`'s λ over n.
        ratio, side, two_sided, anytime: As in `martingale_bernstein`.
    """
    tuning = {"ratio": (ratio, RATIO)} if lam is None else {"lam": (lam, POSITIVE)}
    s = statistics(risk, kl, n, delta, RISK, width=(width, POSITIVE), **tuning)
    return _hoeffding(_sided(s, side, two_sided), side, bool(anytime))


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
        risk, kl, n, delta: As in `seeger`.
        lam: A λ > 0 chosen without the data. By default λ is the best point of a geometric grid,
            and δ is divided among the points.
        ratio: The ratio between neighbouring points of that grid, chosen without the data.
    """
    if lam is None:
        return martingale_hoeffding(risk, kl, n, delta, ratio=ratio)
    s = statistics(risk, kl, n, delta, lam=(lam, POSITIVE))
    lam = s.options["lam"]
    return s.finish(pad(s.risk + (s.cost() / lam + lam / (8 * s.n))))


def martingale_kl(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    drift: bool = False,
    side: Side = "upper",
    two_sided: bool = False,
    anytime: bool = False,
) -> Array:
    """PAC-Bayes-kl for dependent losses in [0, 1].

    If a hypothesis's expected loss given the past is the same at every step, `seeger` and `anytime`
    hold unchanged, and both ends come with one δ. This function is then one of those two.

    Args:
        risk, kl, n, delta: As in `martingale_bernstein`.
        drift: Whether the expected losses may change from step to step. The result is then the
            best of Catoni's bounds on a grid of C, which is paid for in place of ξ(n).
        side: Which end to return. The lower is never below 0.
        two_sided: Whether both ends must hold at once. With `drift`, that gives each δ/2.
        anytime: Whether the bound must hold for all n at once, and not for one fixed beforehand.
    """
    s = _sided(statistics(risk, kl, n, delta), side, two_sided and drift)
    if drift:
        return best_catoni(s, side, bool(anytime))
    c = anytime_radius(s) if anytime else radius(s, "xi")
    if side == "lower":
        return s.finish(lower_root(s.risk, c), trivial=0)
    return s.finish(upper_root(s.risk, c), trivial=1)


def _sided(s: Statistics, side: Side, two_sided: bool) -> Statistics:
    one_of("side", side, get_args(Side))
    return s.shared(2) if two_sided else s


def _end(s: Statistics, gap: Array, side: Side) -> Array:
    if side == "upper":
        return s.finish(pad(s.risk + gap, 64))
    return _above_zero(s, s.risk - pad(gap, 64))


def _above_zero(s: Statistics, lower: Array) -> Array:
    return s.finish(jnp.where(lower < 0, 0, pad(lower, -16)), trivial=0)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _bernstein(s: Statistics, form: Form, side: Side, anytime: bool) -> Array:
    b = s.options["increment"]
    variance = s.options["variance"] / b / b
    if "lam" in s.options:
        lam = s.options["lam"] * b
        # The exponential multiplies the rounding error of λb by λb.
        lifted = variance * (1 + lam * float(jnp.finfo(lam.dtype).eps))
        return _end(s, b * bernstein_at(lam, s.cost() / s.n, lifted, form), side)
    start = bernstein_start(s, s.options.get("max_variance", b * b) / b / b)
    grid = _grid(start, 0, s.options["ratio"], anytime, b)
    return _end(s, b * bernstein_gap(s.cost(grid.price) / s.n, variance, grid, form), side)


def _grid(start: Array, end: float, ratio: Array, anytime: bool, unit: Array) -> GeometricGrid:
    """The grid from e^start to e^end on which to tune λ·unit, valid for all n if `anytime`."""
    if anytime:
        return GeometricGrid.endless(start, end, ratio, unit)
    return GeometricGrid.upward(start, end, ratio)


def _hoeffding_start(s: Statistics) -> Array:
    """The log of the best λ in Hoeffding's bound at a KL of 0. A larger KL wants a larger λ."""
    return jnp.log(-8 * jnp.log(s.delta) / s.n) / 2


@functools.partial(jax.jit, static_argnums=(1, 2))
def _hoeffding(s: Statistics, side: Side, anytime: bool) -> Array:
    width = s.options["width"]
    if "lam" in s.options:
        lam = s.options["lam"] * width
        return _end(s, width * (lam / 8 + s.cost() / s.n / lam), side)
    grid = _grid(_hoeffding_start(s), math.log(4), s.options["ratio"], anytime, width)
    cost = s.cost(grid.price) / s.n
    return _end(s, width * grid.least(lambda lam: lam / 8 + cost / lam, jnp.sqrt(8 * cost)), side)


@functools.partial(jax.jit, static_argnums=(1, 2))
def best_catoni(s: Statistics, side: Side, anytime: bool) -> Array:
    """The best of Catoni's bounds over a grid of C, with δ divided among the grid's points."""
    one = jnp.ones((), s.risk.dtype)
    ratio = _CATONI_RATIO * one
    grid = _grid(_hoeffding_start(s), math.log(_LARGEST_C), ratio, anytime, one)
    cost = s.cost(grid.price) / s.n
    # The best C of all is the log odds ratio between the risk and its kl-inverse.
    q, c = lax.stop_gradient((s.risk, cost))
    p = upper_root(q, c) if side == "upper" else lower_root(q, c)
    odds = abs(jnp.log(p) - jnp.log(q) + jnp.log1p(-q) - jnp.log1p(-p))
    ideal = jnp.where(jnp.isnan(odds), jnp.inf, odds)
    if side == "upper":
        best = grid.least(lambda c: one_minus_exp(c * s.risk + cost) / one_minus_exp(c), ideal)
        return s.finish(at_most(pad(best, 64), 1), trivial=1)

    def negated(c: Array) -> Array:
        return -jnp.expm1(pad(c * s.risk, -16) - cost) / jnp.expm1(c)

    return _above_zero(s, -grid.least(negated, ideal))
