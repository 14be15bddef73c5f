"""The PAC-Bayes-kl inequality, kl(risk‖true risk) ≤ c, and its relaxations.

Throughout, c = (kl + ln(ξ(n)/δ))/n. All of these follow from one event, so the smallest of them
holds with the same δ, and that is always `seeger`.
"""

import functools
import math
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import Domain, one_of
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most, safe_sqrt
from pbjax.bounds._statistics import Statistics, statistics
from pbjax.divergences._inverse import lower_root, unsaturated_root, upper_root

Moment = Literal["xi", "2sqrt(n)", "n+1"]
_LAMBDA = Domain("strictly between 0 and 2", lambda x: (x > 0) & (x < 2))


def log_moment(n: Array, moment: Moment) -> Array:
    """The log of an upper bound on ξ(n) = E exp(n·kl) for n Bernoulli trials."""
    if moment == "n+1":
        return jnp.log1p(n)
    factor = 2 * jnp.sqrt(n)
    if moment == "xi":
        # ξ(n) is 1 plus Ramanujan's Q(n), and Robbins' bound on n! caps that.
        ramanujan = math.sqrt(math.pi / 2) * jnp.sqrt(n) * jnp.exp(1 / (12 * n)) + 2 / 3
        factor = at_most(factor, ramanujan)
    return jnp.log(factor)


def radius(s: Statistics, moment: Moment) -> Array:
    """The c of this module."""
    one_of("moment", moment, get_args(Moment))
    return _radius(s, moment)


@functools.partial(jax.jit, static_argnums=1)
def _radius(s: Statistics, moment: Moment) -> Array:
    return s.cost(log_moment(s.n, moment)) / s.n


def seeger(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    moment: Moment = "xi",
    side: Literal["upper", "lower"] = "upper",
) -> Array:
    """The PAC-Bayes-kl bound of Seeger, Langford and Maurer: kl⁻¹(risk, (kl + ln(ξ(n)/δ))/n).

    Close to 1 it is too flat to descend; train on `seeger_objective` instead.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        kl: KL(posterior‖prior).
        n: The number of examples that the prior never saw.
        delta: The probability of failure.
        moment: ξ(n) itself, or one of the looser factors that papers use in its place.
        side: Which end of the interval to return. Both hold at once, with the same δ.

    Example:
        >>> print(f"{seeger(0.1, 5.0, 1000, 0.05):.4f}")
        0.1520
    """
    one_of("side", side, ("upper", "lower"))
    s = statistics(risk, kl, n, delta)
    if side == "lower":
        return s.finish(lower_root(s.risk, radius(s, moment)), trivial=0)
    return s.finish(upper_root(s.risk, radius(s, moment)), trivial=1)


def seeger_objective(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, moment: Moment = "xi"
) -> Array:
    """−ln(1 − `seeger`), computed directly: the form of the kl bound to train on.

    It has the same minimisers, and grows linearly in `kl` where `seeger` has long rounded to 1.
    It is infinite at `risk` = 1.

    Example:
        >>> figures = (0.1, 50_000, 1000, 0.05)
        >>> print(f"{seeger(*figures):.1f} {seeger_objective(*figures):.1f}")
        1.0 55.9
    """
    s = statistics(risk, kl, n, delta)
    return s.finish(unsaturated_root(s.risk, radius(s, moment)))


def mcallester(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, moment: Moment = "xi"
) -> Array:
    """McAllester's bound, risk + √(c/2), from Pinsker's inequality."""
    s = statistics(risk, kl, n, delta)
    return s.finish(pad(s.risk + jnp.sqrt(radius(s, moment) / 2)))


def relaxed_kl(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, moment: Moment = "xi"
) -> Array:
    """The relaxed kl bound, risk + √(2·risk·c) + 2c. At risk = 0 the root's slope counts as 0."""
    s = statistics(risk, kl, n, delta)
    c = radius(s, moment)
    return s.finish(pad(s.risk + safe_sqrt(s.risk) * jnp.sqrt(2 * c) + 2 * c))


def quadratic(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, moment: Moment = "xi"
) -> Array:
    """The quadratic bound of Rivasplata et al., (√(risk + c/2) + √(c/2))²."""
    s = statistics(risk, kl, n, delta)
    half = radius(s, moment) / 2
    return s.finish(pad((jnp.sqrt(s.risk + half) + jnp.sqrt(half)) ** 2))


def pac_bayes_lambda(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    lam: ArrayLike | None = None,
    moment: Moment = "xi",
) -> Array:
    """The PAC-Bayes-λ bound of Thiemann et al., (risk + c/λ)/(1 − λ/2).

    It holds for all λ in (0, 2) at once, so `lam` may be tuned on the data for free. The default
    is the best λ, at which this equals `quadratic`.
    """
    if lam is None:
        return quadratic(risk, kl, n, delta, moment=moment)
    s = statistics(risk, kl, n, delta, lam=(lam, _LAMBDA))
    lam = s.options["lam"]
    return s.finish(pad((s.risk + radius(s, moment) / lam) / (1 - lam / 2)))
