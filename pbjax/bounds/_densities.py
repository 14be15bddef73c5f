"""Bounds on a whole distribution: over a finite alphabet, or as seen by test functions."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import UNIT, WHOLE, count, require
from pbjax._numerics.rounding import pad
from pbjax.bounds._pac_bayes_kl import mcallester
from pbjax.bounds._stakes import Radius, bisect_log_gap, bound_from_stake
from pbjax.bounds._statistics import statistics
from pbjax.divergences._clustering import log_shtarkov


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
    return s.finish(radius_of(n, symbols)(s))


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
    _, centre, stake = alphabet_statistics(frequencies, losses, kl, n, delta, symbols=symbols)
    return bound_from_stake(0, centre, stake, kl, n, delta, radius=radius_of(n, symbols))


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


def alphabet_statistics(
    frequencies: ArrayLike,
    losses: ArrayLike,
    kl: ArrayLike,
    n: int,
    delta: ArrayLike,
    *,
    symbols: int,
) -> tuple[Array, Array, Array]:
    """Summarise the arrays for `finite_alphabet` as three numbers: the risk, centre and stake.

    At the best ν, the stake is exp(Σ frequency·ln(ν − loss)), and the centre is ν − stake.
    """
    (shares, losses), valid = check_arguments(
        frequencies=(frequencies, UNIT), losses=(losses, UNIT)
    )
    if not () < shares.shape[-1:] == losses.shape[-1:] <= (count("symbols", symbols),):
        raise ValueError(
            f"frequencies and losses need the same last axis, of at most {symbols} symbols; got "
            f"shapes {shares.shape} and {losses.shape}"
        )
    require("frequencies", total := shares.sum(axis=-1), WHOLE)
    radius = radius_of(n, symbols)(statistics(jnp.zeros((), losses.dtype), kl, n, delta))
    found = _solve_alphabet(shares / total[..., None], losses, radius)
    risk, centre, stake = (poison(x, valid.all(axis=-1) & WHOLE.contains(total)) for x in found)
    return risk, centre, stake


def radius_of(n: int, symbols: int) -> Radius:
    """The function that computes `alphabet_radius` from a bound's checked arguments."""
    return lambda s: s.cost(log_shtarkov(count("symbols", symbols), n)) / s.n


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

    nu = lax.stop_gradient(lowest + jnp.exp(bisect_log_gap(is_low, c, least=-36, steps=28)))
    found = -nu * jnp.expm1(shrinkage(nu)), nu * jnp.exp(shrinkage(nu))
    centre, stake = (pad(x, 128 + math.sqrt(len(shares))) for x in found)
    return shares @ losses, centre, stake
