"""Bounds from betting against the losses, on a risk and on a whole distribution.

Each bound is the minimum of a dual problem over numbers ν. Any ν gives a valid bound, which depends
on the losses only through a *centre* and a *stake*. A certificate records those two numbers.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, floats, poison
from pbjax._numerics.checks import NON_NEGATIVE, UNIT, WHOLE, count, require
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import one_minus_exp
from pbjax.bounds._pac_bayes_kl import mcallester
from pbjax.bounds._statistics import Statistics, statistics
from pbjax.divergences._binary import upper_root
from pbjax.divergences._clustering import log_shtarkov


class Bet(NamedTuple):
    """The numbers to which a betting bound reduces its arrays, once ν is picked.

    Attributes:
        risk: The mean loss.
        centre: The posterior's average of ν, less the stake.
        stake: The exponential of the posterior's average of the sample's mean of ln(ν − loss).
        radius: The c in the bound, which is centre + stake·(1 − e^−c).
        checked: The bound's KL, n and δ.
    """

    risk: Array
    centre: Array
    stake: Array
    radius: Array
    checked: Statistics

    def bound(self) -> Array:
        gap = self.stake * one_minus_exp(self.radius)
        return self.checked.finish(pad(self.centre + gap), trivial=1)


def _bisect_log_gap(is_low: Callable[[Array], Array], c: Array, *, least: int, steps: int) -> Array:
    """Bisect [`least`, ln(1 + 1/√c)] for where `is_low` turns false, to tune a betting bound."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_below = is_low(middle)
        return jnp.where(is_below, middle, ends[0]), jnp.where(is_below, ends[1], middle)

    ends = jnp.full_like(c, least), jnp.log1p(1 / jnp.sqrt(c))
    return lax.fori_loop(0, steps, halve, ends)[0]


def anytime(risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """The PAC-Bayes-kl bound for all sample sizes at once, with about √(πn) in place of ξ(n).

    So the sample may grow until the bound is small enough, at no further cost in δ.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        kl: KL(posterior‖prior).
        n: The number of examples so far.
        delta: The probability that the bound ever fails.
    """
    s = statistics(risk, kl, n, delta)
    return s.finish(upper_root(s.risk, anytime_radius(s)), trivial=1)


def coin_betting(losses: ArrayLike, weights: ArrayLike, kl: ArrayLike, delta: ArrayLike) -> Array:
    """The coin-betting bound for a finite set of hypotheses, from each one's own losses.

    It follows from the same event as `anytime`, equals it for one hypothesis with 0/1 losses, and
    is otherwise tighter. With c ≈ (kl + ln(√(πn)/δ))/n, it is the least value of E ν − exp(E mean
    ln(ν − loss) − c) over a number ν ≥ 1 for each hypothesis. Any ν gives a valid bound, so an
    inexact search costs only tightness. It has first derivatives only.

    Args:
        losses: The n × H matrix of losses in [0, 1].
        weights: The posterior's probability of each hypothesis.
        kl: KL(posterior‖prior).
        delta: The probability that the bound ever fails.

    Example:
        >>> losses = jnp.tile(jnp.array([[0.0], [0.2]]), (500, 1))
        >>> print(f"{coin_betting(losses, jnp.ones(1), 5.0, 0.05):.4f}")
        0.1163
    """
    return bet_on_losses(losses, weights, kl, delta).bound()


def bet_on_losses(losses: ArrayLike, weights: ArrayLike, kl: ArrayLike, delta: ArrayLike) -> Bet:
    """Check the arguments of `coin_betting`, and find its best ν."""
    shapes = jnp.shape(floats(losses)[0]), jnp.shape(floats(weights)[0])
    if len(shapes[0]) != 2 or shapes[0][1:] != shapes[1] or 0 in shapes[0]:
        raise ValueError(f"losses and weights need shapes (n, H) and (H,), got {shapes}")
    (losses, weights), valid = check_arguments(
        losses=(losses, UNIT), weights=(weights, NON_NEGATIVE)
    )
    require("weights", weights.sum(), WHOLE)
    s = statistics(jnp.zeros((), losses.dtype), kl, len(losses), delta)
    c = anytime_radius(s)
    found = jnp.vectorize(_solve_bet, excluded={0, 1})(losses, weights / weights.sum(), c)
    valid = valid.all() & WHOLE.contains(weights.sum())
    risk, centre, stake = (poison(x, valid) for x in found)
    return Bet(risk, centre, stake, c, s)


def anytime_radius(s: Statistics) -> Array:
    """The c for which kl(risk‖true risk) ≤ c holds at all n at once: about (kl + ln(√(πn)/δ))/n."""
    # The regret of betting with a Beta(½, ½) mixture is ln(4ⁿ/C(2n, n)), below the log here.
    return s.cost(jnp.log(math.pi * (s.n + 1 / 4 + 1 / (32 * s.n + 8))) / 2) / s.n


@jax.jit
def _solve_bet(losses: Array, weights: Array, c: Array) -> tuple[Array, Array, Array]:
    anchors = _anchors(*lax.stop_gradient((losses, weights, c)))
    anchor = weights @ anchors
    # The mean ν may be large, so the logarithms are taken relative to it, and no digits cancel.
    excess = anchors - anchor - losses
    logs = jnp.where(
        excess > -anchor / 2, jnp.log1p(excess / anchor), jnp.log((anchors - losses) / anchor)
    )
    shrinkage = weights @ logs.mean(axis=0)
    rounding = 64 * jnp.finfo(c.dtype).eps * (1 + weights @ abs(anchors - anchor))
    centre = -anchor * jnp.expm1(shrinkage) + lax.stop_gradient(rounding)
    return weights @ losses.mean(axis=0), centre, anchor * jnp.exp(shrinkage)


def _anchors(losses: Array, weights: Array, c: Array) -> Array:
    """Return, for each hypothesis, the ν ≥ 1 that minimises the `coin_betting` bound."""
    lowest, risks = 1 + 2 * jnp.finfo(c.dtype).eps, losses.mean(axis=0)

    def anchors(log_t: Array) -> Array:
        def newton(_: Array, nu: Array) -> Array:
            first, second = ((1 / (nu - losses) ** k).mean(axis=0) for k in (1, 2))
            return nu + jnp.maximum(0, first * (first * jnp.exp(log_t) - 1) / second)

        return lax.fori_loop(0, 6, newton, jnp.maximum(lowest, risks + jnp.exp(log_t)))

    def is_low(log_t: Array) -> Array:
        logs = jnp.log((anchors(log_t) - losses) * jnp.exp(-log_t))
        return weights @ logs.mean(axis=0) > c

    return anchors(_bisect_log_gap(is_low, c, least=-20, steps=24))


def alphabet_radius(kl: ArrayLike, n: int, delta: ArrayLike, *, symbols: int) -> Array:
    """The PAC-Bayes-KL inequality: a bound on KL(empirical law‖true law) over a finite alphabet.

    Each hypothesis maps an example to a symbol, and both laws are averaged over the posterior. The
    bound is (kl + ln(S/δ))/n, with S the Shtarkov sum, which for two symbols is ξ(n).

    Args:
        kl: KL(posterior‖prior).
        n: The number of examples, as a concrete number.
        delta: The probability of failure.
        symbols: The size of the alphabet, which is declared beforehand.

    Example:
        >>> print(f"{alphabet_radius(5.0, 1000, 0.05, symbols=10):.4f}")
        0.0337
    """
    s = statistics(0, kl, n, delta)
    return s.finish(_alphabet_radius(s, n, symbols))


def finite_alphabet(
    frequencies: ArrayLike,
    losses: ArrayLike,
    kl: ArrayLike,
    n: int,
    delta: ArrayLike,
    *,
    symbols: int,
) -> Array:
    """The largest mean loss of any distribution that is close in KL to the observed frequencies.

    Close means within c = `alphabet_radius`. The bound holds for all losses at once, so they may be
    chosen with the data, as a fitted log-loss is. It is computed as the least value over ν ≥ 1 of ν
    − exp(Σ frequency·ln(ν − loss) − c), and any ν is valid. It has first derivatives only.

    Args:
        frequencies: The posterior's average share of each symbol, along the last axis.
        losses: Each symbol's loss, in [0, 1]. Symbols that never occur may be left out of both.
        kl: KL(posterior‖prior).
        n: The number of examples, as a concrete number.
        delta: The probability of failure.
        symbols: The size of the alphabet, which is declared beforehand.

    Example:
        >>> print(f"{finite_alphabet([0.9, 0.1], [0, 1], 5.0, 1000, 0.05, symbols=2):.4f}")
        0.1520
    """
    return bet_on_alphabet(frequencies, losses, kl, n, delta, symbols).bound()


def discrepancy(risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """A bound on a density's distance from the truth, measured by test functions h into [0, 1].

    `risk` is the posterior's average of |the sample's mean of h − the density's mean of h|. The
    result bounds that average with the true mean in place of the sample's, however the density was
    fitted. The formula is that of `mcallester`.
    """
    return mcallester(risk, kl, n, delta)


def mmd(risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """A bound on the maximum mean discrepancy (MMD) of any density from the truth.

    The kernel must have values in [0, 1]. `risk` is the density's MMD from the sample, and both it
    and the result are divided by √2, their largest value. The bound is risk + (1 + √(kl +
    ln(1/δ)))/√(2n), by McDiarmid's inequality. `kl` is −ln of the kernel's prior weight, and so 0
    for one fixed kernel.
    """
    s = statistics(risk, kl, n, delta)
    return s.finish(pad(s.risk + (1 + jnp.sqrt(s.cost())) / jnp.sqrt(2 * s.n)))


def bet_on_alphabet(
    frequencies: ArrayLike, losses: ArrayLike, kl: ArrayLike, n: int, delta: ArrayLike, symbols: int
) -> Bet:
    """Check the arguments of `finite_alphabet`, and find its best ν."""
    (shares, losses), valid = check_arguments(
        frequencies=(frequencies, UNIT), losses=(losses, UNIT)
    )
    if not () < shares.shape[-1:] == losses.shape[-1:] <= (count("symbols", symbols),):
        raise ValueError(
            f"frequencies and losses need the same last axis, of at most {symbols} symbols; got "
            f"shapes {shares.shape} and {losses.shape}"
        )
    require("frequencies", total := shares.sum(axis=-1), WHOLE)
    s = statistics(jnp.zeros((), losses.dtype), kl, n, delta)
    c = _alphabet_radius(s, n, symbols)
    found = _solve_alphabet(shares / total[..., None], losses, c)
    risk, centre, stake = (poison(x, valid.all(axis=-1) & WHOLE.contains(total)) for x in found)
    return Bet(risk, centre, stake, c, s)


def _alphabet_radius(s: Statistics, n: int, symbols: int) -> Array:
    return s.cost(log_shtarkov(count("symbols", symbols), count("n", n))) / s.n


@jax.jit
@functools.partial(jnp.vectorize, signature="(k),(k),()->(),(),()")
def _solve_alphabet(shares: Array, losses: Array, c: Array) -> tuple[Array, Array, Array]:
    lowest = 1 + 2 * jnp.finfo(losses.dtype).eps

    def shrinkage(nu: Array) -> Array:
        near = jnp.log1p(-losses / nu)
        return shares @ jnp.where(losses < nu / 2, near, jnp.log((nu - losses) / nu))

    def is_low(log_gap: Array) -> Array:
        nu = lowest + jnp.exp(log_gap)
        return shrinkage(nu) + jnp.log1p(shares @ (losses / (nu - losses))) > c

    nu = lax.stop_gradient(lowest + jnp.exp(_bisect_log_gap(is_low, c, least=-36, steps=28)))
    found = -nu * jnp.expm1(shrinkage(nu)), nu * jnp.exp(shrinkage(nu))
    centre, stake = (pad(x, 128 + math.sqrt(len(shares))) for x in found)
    return shares @ losses, centre, stake
