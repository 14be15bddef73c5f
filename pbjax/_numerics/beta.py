"""The incomplete beta function, with the derivatives in a and b that JAX's version lacks."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbjax._numerics.special import exp_remainder, stirling_rest

# The largest a + b for which `beta_cdf` is exact. Its time and rounding error grow as √(a + b).
MOST_CONCENTRATION = 1e6
_CHUNK = 256  # the number of series that one loop sums, until the slowest has converged


@jax.jit
def beta_cdf(x: Array, a: Array, b: Array) -> Array:
    """I_x(a, b), the probability that a Beta(a, b) variable is at most x, for x in [0.01, 0.99].

    It is 1 if a is 0, and otherwise 0 if b is. In float64 its error is below 10⁻¹⁰ of the value
    plus 10⁻¹³. Where that accuracy is out of reach, an upper bound is returned: Chernoff's if a + b
    is above `MOST_CONCENTRATION`, and 1 if a is so small that an equally small b could underflow.
    """
    x, a, b = jnp.broadcast_arrays(x, a, b)
    is_lost = a < 1e3 * math.sqrt(jnp.finfo(a.dtype).tiny)
    is_won, is_huge = b == 0, a + b > MOST_CONCENTRATION
    is_ordinary = ~(is_lost | is_won | is_huge)
    exact = _from_nearer_tail(x, jnp.where(is_ordinary, a, 1), jnp.where(is_ordinary, b, 0))
    above = _chernoff(x, jnp.where(is_huge, a, 1), jnp.where(is_huge, b, 1))
    return jnp.where(is_lost, 1, jnp.where(is_won, 0, jnp.where(is_huge, above, exact)))


def _from_nearer_tail(x: Array, a: Array, b: Array) -> Array:
    """I_x(a, b) by a series for the lower tail, or in the upper tail as 1 − I_{1−x}(b, a)."""
    is_lower = x * (a + b + 2) <= a + 1
    x, a, b = jnp.where(is_lower, x, 1 - x), jnp.where(is_lower, a, b), jnp.where(is_lower, b, a)
    first, eps = b / (a + b) * _density(x, a + 1, b + 1) / (a + b + 1), jnp.finfo(x.dtype).eps
    tail = first * _series(
        jnp.where(first < eps**2, eps, x), a, b
    )  # a negligible tail needs no sum
    tail = jnp.where(tail > 1, 1, tail)
    return jnp.where(is_lower, tail, 1 - tail)


def _density(x: Array, a: Array, b: Array) -> Array:
    """The density of Beta(a, b) at x. Stirling's formula removes the terms of size a·ln a."""
    rest_a, rest_b, rest_total = stirling_rest(jnp.log(jnp.stack([a, b, a + b])))[0]
    peak = jnp.sqrt(a * b / (2 * math.pi * (a + b))) / (x * (1 - x))
    return peak * jnp.exp(rest_total - rest_a - rest_b - _deviance(x, a, b))


def _deviance(x: Array, a: Array, b: Array) -> Array:
    """(a + b)·kl(a/(a + b)‖x), as a sum of two terms that are never negative."""
    log_ratios = jnp.log(x * (a + b) / a), jnp.log((1 - x) * (a + b) / b)
    return a * exp_remainder(log_ratios[0]) + b * exp_remainder(log_ratios[1])


def _chernoff(x: Array, a: Array, b: Array) -> Array:
    """Chernoff's upper bound on I_x(a, b), with a and b scaled to sum to `MOST_CONCENTRATION`."""
    share = b / (a + b)
    is_tail = share < 1 - x
    share = jnp.where(is_tail, jnp.maximum(share, 1e-6), 1 - x)
    return jnp.where(is_tail, jnp.exp(-MOST_CONCENTRATION * _deviance(x, 1 - share, share)), 1)


@jax.custom_jvp
def _series(x: Array, a: Array, b: Array) -> Array:
    """Σ t_j, where t_0 = 1 and t_{j+1} = t_j·x·(a + b + j)/(a + 1 + j). No term is negative."""
    return _series_with_slopes(x, a, b)[0]


@_series.defjvp
def _series_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    total, slopes = _series_with_slopes(*primals)
    return total, (slopes * jnp.stack(tangents)).sum(axis=0)


def _series_with_slopes(x: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Sum the incomplete beta function's series, and its derivatives in x, a and b.

    Few entries converge slowly, so the entries are sorted by speed and summed in chunks.
    """
    arguments, size = jnp.stack([x, a, b]).reshape(3, -1), max(1, min(x.size, _CHUNK))
    order = jnp.argsort((x * (a + b) / (a + 1)).ravel())
    chunks = jnp.pad(order, (0, -x.size % size), mode="wrap").reshape(-1, size)
    sums = lax.map(lambda chunk: _sum_terms(*arguments[:, chunk]), chunks)
    found = jnp.zeros((4, x.size), x.dtype)
    found = found.at[:, order].set(sums.swapaxes(0, 1).reshape(4, -1)[:, : x.size])
    return found[0].reshape(x.shape), found[1:].reshape(3, *x.shape)


def _sum_terms(x: Array, a: Array, b: Array) -> Array:
    """Sum one chunk of series to machine precision. Return the sums and their three derivatives."""

    def ratio(j: Array) -> Array:
        return x * (a + b + j) / (a + 1 + j)

    def is_unfinished(state: Any) -> Array:
        j, term, _, total, _ = state
        most = jnp.maximum(ratio(j), x)  # the ratios move steadily towards x
        return jnp.any(term * most > jnp.finfo(x.dtype).eps * total * (1 - most))

    def add_term(state: Any) -> Any:
        j, term, log_slopes, total, slopes = state
        term *= ratio(j)
        log_slopes += jnp.stack([1 / x, (1 - b) / (a + 1 + j) / (a + b + j), 1 / (a + b + j)])
        return j + 1, term, log_slopes, total + term, slopes + term * log_slopes

    ones, zeros = jnp.ones_like(x), jnp.zeros((3, *x.shape), x.dtype)
    start = jnp.zeros((), x.dtype), ones, zeros, ones, zeros
    return jnp.vstack(lax.while_loop(is_unfinished, add_term, start)[3:])
