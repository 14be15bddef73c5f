"""Special functions that keep their relative accuracy, and their gradients, at the extremes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma, erfc, gammaln
from jax.typing import ArrayLike

# Stirling's series for ln Γ, in 1/x, 1/x³ and so on. From x = 10 these terms are exact in float64.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
# The largest a + b for which `beta_cdf` is exact. Its time and rounding error grow as √(a + b).
MOST_CONCENTRATION = 1e6
_CHUNK = 256  # the number of series that one loop sums, until the slowest has converged


def normal_tail(x: Array) -> Array:
    """Φ̄(x), the probability that a standard normal variable exceeds x."""
    if jnp.result_type(x) == jnp.float32:
        return _narrow_tail(x)
    return 0.5 * erfc(x * math.sqrt(0.5))


# A least-squares polynomial in t = 3/(3 + x) that is within 4e-7 of Φ̄(x)·e^{x²/2}/t.
_TAIL = (
    *(-0.0234529277, 0.132699813, -0.277170573, 0.225080887, -0.0571731567),
    *(0.12135278, 0.112096144, 0.133614121, 0.132952924),
)


@jax.custom_jvp
def _narrow_tail(x: Array) -> Array:
    """Φ̄(x) in float32, several times as fast as by `erfc`."""
    t = 3 / (3 + abs(x))
    polynomial = functools.reduce(lambda total, c: total * t + c, _TAIL, jnp.zeros_like(t))
    tail = jnp.exp(-x * x / 2) * t * polynomial
    return jnp.where(x < 0, 1 - tail, tail)


def _narrow_slope(tangent: Array, _: Array, x: Array) -> Array:
    """The derivative of Φ̄, −e^{−x²/2}/√(2π), times the tangent.

    The minimum always picks the constant. It makes this kernel read `x`, which keeps XLA from
    overwriting `x` with Φ̄(x): at a low optimisation level, that runs slowly.
    """
    return jnp.exp(-x * x / 2) * jnp.minimum(-((2 * math.pi) ** -0.5), abs(x)) * tangent


_narrow_tail.defjvps(_narrow_slope)


def one_minus_exp(x: Array) -> Array:
    """1 − e^{−x}.

    XLA's `expm1` halves its argument, which flushes the smallest normal numbers to 0, and its
    gradient rounds to 0 long before e^{−x} does.
    """
    small = jnp.where(abs(x) < jnp.finfo(x.dtype).eps, x, -jnp.expm1(-x))
    return jnp.where(x < 1, small, 1 - jnp.exp(-x))


def at_most(x: Array, limit: ArrayLike) -> Array:
    """min(x, limit), with a reliable gradient.

    The gradient of `jnp.minimum` tests x for equality with the result, which can fail when XLA
    computes x twice with different rounding.
    """
    return jnp.where(x > limit, limit, x)


def safe_sqrt(x: Array) -> Array:
    """√x for x ≥ 0, with a derivative of 0 where x is 0 or infinite."""
    ordinary = (x > 0) & (x < jnp.inf)
    return jnp.where(ordinary, jnp.sqrt(jnp.where(ordinary, x, 1)), lax.stop_gradient(x))


def log_growth(base: Array, step: Array) -> Array:
    """ln((base + step)/base) for step ≥ 0. A base of 0 counts as the smallest normal number."""
    base = jnp.where(base > 0, base, jnp.finfo(base.dtype).tiny)
    near = step < base
    ratio = jnp.where(near, step, 0) / jnp.where(near, base, 1)
    return jnp.where(near, jnp.log1p(ratio), jnp.log(base + step) - jnp.log(base))


@jax.custom_jvp
def exp_remainder(x: Array) -> Array:
    """e^x − 1 − x, which is never negative, without its cancellation near 0."""
    near = abs(x) < 0.25
    y = jnp.where(near, x, 0)
    series = jnp.ones_like(y)
    for k in range(13, 2, -1):
        series = 1 + series * y / k
    return jnp.where(near, series * y * y / 2, jnp.exp(x) - 1 - x)


exp_remainder.defjvps(lambda tangent, value, x: (value + x) * tangent)


def log_remainder(x: Array) -> Array:
    """−x − ln(1 − x) for x in [0, 1), without its cancellation near 0."""
    y = -jnp.log1p(-x)  # then x is 1 − e^−y
    return exp_remainder(-y)


def stirling_rest(log_x: Array) -> tuple[Array, Array]:
    """The error of Stirling's formula for ln Γ(x), and its derivative in ln x, given ln x.

    The error is ln Γ(x) − (x − ½)·ln x + x − ½·ln 2π.
    """
    is_large = log_x > math.log(10)
    inverse = jnp.exp(-jnp.where(is_large, log_x, 0))
    terms = {2 * k + 1: c * inverse ** (2 * k + 1) for k, c in enumerate(_STIRLING)}
    log_x = jnp.where(is_large, 0, log_x)
    x = jnp.exp(log_x)
    rest = gammaln(x + 1) - (x + 0.5) * log_x + x - math.log(2 * math.pi) / 2
    slope = x * (digamma(x + 1) - log_x) - 0.5
    return (
        jnp.where(is_large, sum(terms.values()), rest),
        jnp.where(is_large, -sum(power * term for power, term in terms.items()), slope),
    )


@jax.jit
def unit_vector(x: Array) -> Array:
    """`x` scaled to length 1 along its last axis. Zero stays zero, with a finite gradient."""
    largest = lax.stop_gradient(jnp.max(abs(x), axis=-1, keepdims=True))
    x = x / jnp.where(largest > 0, largest, 1)
    return x * lax.rsqrt(jnp.where(largest > 0, jnp.sum(x * x, axis=-1, keepdims=True), 1))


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
