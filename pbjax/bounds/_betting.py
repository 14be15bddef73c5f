"""Bounds from betting against each hypothesis's risk. They hold for all n at once."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, floats
from pbjax._numerics.checks import NON_NEGATIVE, UNIT, WHOLE, require
from pbjax.bounds._stakes import bisect_log_gap, bound_from_stake
from pbjax.bounds._statistics import Statistics, statistics
from pbjax.divergences._binary import upper_root


def anytime(risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """`seeger` with about √(πn) in place of ξ(n), which makes it hold for all n at once.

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
    _, centre, stake = betting_statistics(losses, weights, kl, delta)
    n = jnp.shape(floats(losses)[0])[0]
    return bound_from_stake(0, centre, stake, kl, n, delta, radius=anytime_radius)


def betting_statistics(
    losses: ArrayLike, weights: ArrayLike, kl: ArrayLike, delta: ArrayLike
) -> tuple[Array, Array, Array]:
    """Summarise the losses for `coin_betting` as three numbers: the risk, centre and stake.

    At the best ν, the stake is exp(E mean ln(ν − loss)), and the centre is E ν − stake.
    """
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
    risk, centre, stake = (
        jnp.where(valid.all() & WHOLE.contains(weights.sum()), x, jnp.nan) for x in found
    )
    return risk, centre, stake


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
    """Find each hypothesis's best ν: 1, or where the harmonic mean of ν − loss is a common t."""
    lowest, risks = 1 + 2 * jnp.finfo(c.dtype).eps, losses.mean(axis=0)

    def anchors(log_t: Array) -> Array:
        def newton(_: Array, nu: Array) -> Array:
            first, second = ((1 / (nu - losses) ** k).mean(axis=0) for k in (1, 2))
            return nu + jnp.maximum(0, first * (first * jnp.exp(log_t) - 1) / second)

        return lax.fori_loop(0, 6, newton, jnp.maximum(lowest, risks + jnp.exp(log_t)))

    def is_low(log_t: Array) -> Array:
        logs = jnp.log((anchors(log_t) - losses) * jnp.exp(-log_t))
        return weights @ logs.mean(axis=0) > c

    return anchors(bisect_log_gap(is_low, c, least=-20, steps=24))
