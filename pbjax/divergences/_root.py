"""The equation behind both kl-inverses, solved in a fixed number of steps.

Both inverses move probability from one outcome, of mass b, to the other, of mass a = 1 − b, until
the divergence reaches c. Upwards b = 1 − q, and downwards b = q. The unknown is the *decay* s: the
shrinking outcome keeps b·e^{−s}. With d = b·(1 − e^{−s}) the mass moved, the equation is

    b·s − a·ln(1 + d/a) = c,

whose left side is convex, increasing and nearly straight for large s.

Speed is decided by how many intermediate arrays XLA writes out, and it writes out every quotient
or logarithm that is used twice. Time any change here with `scripts/benchmark.py`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from pbjax._numerics.special import log_growth, one_minus_exp


def masses(upper: bool, q: Array) -> tuple[Array, Array]:
    """The mass a that grows and the mass b that shrinks."""
    return (q, 1 - q) if upper else (1 - q, q)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def decay(upper: bool, q: Array, c: Array) -> Array:
    """The root s, which is always positive. It needs b > 0 and a finite c/b."""
    info = jnp.finfo(c.dtype)
    eps, tiny = float(info.eps), float(info.tiny)
    # While q and c are both far below eps they can be scaled together, clear of underflow.
    # Upwards that scales s too; downwards it leaves s as it is.
    near_underflow = jnp.maximum(q, c) < tiny / eps**2
    scale = jnp.where(near_underflow, eps**-2, 1)
    a, b = masses(upper, q * scale)
    a = jnp.maximum(a, tiny)
    # A smaller c moves the root by less than its rounding, and only makes its slope steeper.
    c = jnp.maximum(jnp.maximum(c, tiny) * scale, eps**2 * a * b)

    # The start is right to second order as c → 0, and within a tenth everywhere.
    spread = jnp.sqrt(2 * a) * jnp.sqrt(c / b)
    s = c / b + a * (spread / (a + spread * (1 + a) / 6))
    s = _halley_step(s, a, b, c)
    s = _halley_step(s, a, b, c)
    return jnp.where(near_underflow & upper, jnp.maximum(s * eps**2, tiny), s)


def _halley_step(s: Array, a: Array, b: Array, c: Array) -> Array:
    d = b * -jnp.expm1(-s)
    residual = b * s - a * jnp.log1p(d / a) - c
    step = (a + d) * (residual / (d - residual * ((b - d) * (a / d)) / 2))
    # Near 0 the residual is all rounding error, and the start is the better answer.
    return jnp.where(s < float(jnp.finfo(s.dtype).eps) ** (1 / 3) * a, s, s - step)


def log_odds_ratio(a: Array, b: Array, s: Array) -> Array:
    """How far the root moves the log-odds of the growing outcome."""
    return s + log_growth(a, b * one_minus_exp(s))


def scaled_slope(a: Array, b: Array, s: Array) -> Array:
    """b·∂s/∂c."""
    return b + a / jnp.where(a > 0, one_minus_exp(s), 1)


@decay.defjvp
def _decay_jvp(
    upper: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (q, c), (dq, dc) = primals, tangents
    a, b = masses(upper, q)
    s = decay(upper, q, c)
    slope_c = scaled_slope(a, b, s) / b
    slope_a = slope_c * log_odds_ratio(a, b, s) - 1 / b
    return s, (slope_a if upper else -slope_a) * dq + slope_c * dc
