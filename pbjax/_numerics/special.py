"""Special functions that keep their relative accuracy, and their gradients, at the extremes."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma, erfc, gammaln
from jax.typing import ArrayLike

# Stirling's series for ln Γ, in 1/x, 1/x³ and so on. From x = 10 these terms are exact in float64.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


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
    """1 − e^{−x} for x ≥ 0.

    XLA's `expm1` halves its argument, which flushes the smallest normal numbers to 0, and its
    gradient rounds to 0 long before e^{−x} does.
    """
    small = jnp.where(x < jnp.finfo(x.dtype).eps, x, -jnp.expm1(-x))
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
