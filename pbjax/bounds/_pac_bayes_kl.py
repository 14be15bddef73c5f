"""Bounds that need only the mean loss: the PAC-Bayes-kl inequality, and its relatives.

The inequality is kl(risk‖true risk) ≤ c, where c = (kl + ln(ξ(n)/δ))/n. `seeger` inverts it, and
the bounds from `mcallester` to `pac_bayes_lambda` relax it. They all follow from one event, so the
smallest of them holds with the same δ, and that is always `seeger`.
"""

import functools
import math
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import FINITE, NON_NEGATIVE, POSITIVE, Domain, one_of
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most, one_minus_exp, safe_sqrt
from pbjax.bounds._statistics import Statistics, statistics
from pbjax.divergences._binary import lower_root, unsaturated_root, upper_root

Moment = Literal["xi", "2sqrt(n)", "n+1"]
_LAMBDA = Domain("strictly between 0 and 2", lambda x: (x > 0) & (x < 2))


def log_moment(n: Array, moment: Moment) -> Array:
    """The log of an upper bound on ξ(n) = E exp(n·kl) for n Bernoulli trials."""
    if moment == "n+1":
        return jnp.log1p(n)
    factor = 2 * jnp.sqrt(n)
    if moment == "xi":
        # ξ(n) is 1 plus Ramanujan's Q(n), which Robbins' bound on n! bounds from above.
        ramanujan = math.sqrt(math.pi / 2) * jnp.sqrt(n) * jnp.exp(1 / (12 * n)) + 2 / 3
        factor = at_most(factor, ramanujan)
    return jnp.log(factor)


@functools.partial(jax.jit, static_argnums=1)
def radius(s: Statistics, moment: Moment) -> Array:
    """The right side of the PAC-Bayes-kl inequality, c = (kl + ln(ξ(n)/δ))/n."""
    one_of("moment", moment, get_args(Moment))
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

    Close to 1 its gradient vanishes, so train on `seeger_objective` instead.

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
    """McAllester's bound, risk + √(c/2), with c = (kl + ln(ξ(n)/δ))/n.

    It relaxes `seeger` by Pinsker's inequality, and takes the same arguments.
    """
    s = statistics(risk, kl, n, delta)
    return s.finish(pad(s.risk + jnp.sqrt(radius(s, moment) / 2)))


def relaxed_kl(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, moment: Moment = "xi"
) -> Array:
    """The relaxed kl bound, risk + √(2·risk·c) + 2c, with c = (kl + ln(ξ(n)/δ))/n.

    The arguments are those of `seeger`. At risk = 0 the derivative of √risk counts as 0.
    """
    s = statistics(risk, kl, n, delta)
    c = radius(s, moment)
    return s.finish(pad(s.risk + safe_sqrt(s.risk) * jnp.sqrt(2 * c) + 2 * c))


def quadratic(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, moment: Moment = "xi"
) -> Array:
    """The quadratic bound of Rivasplata et al., (√(risk + c/2) + √(c/2))².

    Here c = (kl + ln(ξ(n)/δ))/n, and the arguments are those of `seeger`.
    """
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

    Here c = (kl + ln(ξ(n)/δ))/n. The bound holds for all λ in (0, 2) at once, so `lam` may be tuned
    on the data for free. The default is the best λ, at which this equals `quadratic`.
    """
    if lam is None:
        return quadratic(risk, kl, n, delta, moment=moment)
    s = statistics(risk, kl, n, delta, lam=(lam, _LAMBDA))
    lam = s.options["lam"]
    return s.finish(pad((s.risk + radius(s, moment) / lam) / (1 - lam / 2)))


def catoni(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, c: ArrayLike | None = None
) -> Array:
    """Catoni's bound, (1 − exp(−C·risk − (kl + ln(1/δ))/n)) / (1 − e^{−C}).

    With a well-chosen C it is tighter than `seeger`, as it has no ξ(n). It increases with
    C·n·risk + kl, which is the form to train on.

    Args:
        risk, kl, n, delta: As in `seeger`.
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


def occam(risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """Occam's razor, kl⁻¹(risk, (kl + ln(1/δ))/n), for one hypothesis from a countable set.

    Args:
        risk: The hypothesis's mean loss, in [0, 1].
        kl: −ln of its prior weight: ln K for one of K, and 0 for a hypothesis fixed in advance.
        n: The number of examples, none of which helped to build the set.
        delta: The probability of failure.
    """
    s = statistics(risk, kl, n, delta)
    return s.finish(upper_root(s.risk, s.cost() / s.n), trivial=1)


def disintegrated(risk: ArrayLike, log_ratio: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """The kl bound for one hypothesis h that was drawn from the posterior, once.

    It is kl⁻¹(risk, max(0, log_ratio + ln(ξ(n)/δ))/n), with the probability over the sample and
    the draw. The best of J draws needs δ/J.

    Args:
        risk: The mean loss of h, in [0, 1].
        log_ratio: ln(posterior(h)/prior(h)), which may be negative. Its mean is the KL.
        n: The number of examples that the prior never saw.
        delta: The probability of failure.
    """
    return weighted_draws(risk, log_ratio, n, delta)


def weighted_draws(
    risk: ArrayLike,
    log_ratio: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    c: ArrayLike | None = None,
) -> Array:
    """The bound for a hypothesis from a sampler whose importance weight replaces the KL.

    The sampler gives a hypothesis h and a weight W with E[W·g(h)] ≤ E g(h′) for every g ≥ 0, where
    h′ is drawn from the prior. Annealed importance sampling does, whether or not its chain has
    mixed. The probability is over the sample and the run, so the best of J runs needs δ/J.

    Args:
        risk: The mean loss of h, in [0, 1].
        log_ratio: −ln W, which may be negative.
        n: The number of examples that the prior never saw.
        delta: The probability of failure.
        c: The C of Catoni's form, chosen without those examples. The default is the kl form.

    Example:
        >>> print(f"{weighted_draws(0.1, 5.0, 1000, 0.05, c=0.5):.4f}")
        0.1432
    """
    options: Any = {} if c is None else {"c": (c, POSITIVE)}
    s = statistics(risk, 0, n, delta, log_ratio=(log_ratio, FINITE), **options)
    ratio = s.options["log_ratio"]
    # Each term is rounded up separately, since a negative ratio cancels the digits of the other.
    cost = s.cost(log_moment(s.n, "xi") if c is None else 0.0)
    cost += jnp.where(ratio > 0, pad(ratio), ratio)
    per_example = pad(jnp.where(cost < 0, 0, cost) / s.n, 2)
    if c is None:
        return s.finish(upper_root(s.risk, per_example))
    c = s.options["c"]
    return s.finish(one_minus_exp(c * s.risk + per_example) * pad(1 / one_minus_exp(c)))


def lever(risk: ArrayLike, gamma: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """The localised bound of Lever, Laviolette and Shawe-Taylor, for a Gibbs posterior only.

    The posterior must be exactly proportional to base·exp(−γ·empirical risk), as from
    `Categorical.gibbs`. The prior is proportional to base·exp(−γ·true risk), and is never computed.
    Their KL is below γ√(2Λ/n) + γ²/2n for Λ = ln(ξ(n)/δ), however many hypotheses there are.

    Args:
        risk: The posterior's empirical Gibbs risk, in [0, 1].
        gamma: γ ≥ 0, chosen without the data or from a list that is charged.
        n: The number of examples that the base distribution never saw.
        delta: The probability of failure.

    Example:
        >>> print(f"{lever(0.1, 100, 1000, 0.05):.4f}")
        0.1767
    """
    return seeger(risk, lever_kl(gamma, n, delta), n, delta)


def lever_kl(gamma: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """Bound a Gibbs posterior's KL by γ√(2Λ/n) + γ²/2n, Λ = ln(ξ(n)/δ), at no extra cost in δ."""
    s = statistics(0, 0, n, delta, gamma=(gamma, NON_NEGATIVE))
    gamma = s.options["gamma"]
    step = jnp.where(gamma < 1e18, gamma, 1e18) / jnp.sqrt(2 * s.n)
    kl = pad(step * (2 * jnp.sqrt(s.cost(log_moment(s.n, "xi"))) + step))
    return s.finish(jnp.where(gamma < 1e18, kl, jnp.inf))
