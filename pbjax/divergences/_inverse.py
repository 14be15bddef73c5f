"""The two inverses of the binary kl, rounded outward and differentiated implicitly."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import NON_NEGATIVE, UNIT, checked, poison
from pbjax._numerics.rounding import is_subnormal, pad
from pbjax._numerics.special import one_minus_exp
from pbjax.divergences._root import decay, log_odds_ratio, masses, scaled_slope

# The outward margin in units of machine epsilon, by width: several times the solver's worst error.
_MARGIN = {32: 32, 64: 256}


def kl_inverse(q: ArrayLike, c: ArrayLike) -> Array:
    """The largest p with kl(q‖p) ≤ c, elementwise.

    The result is never below the true root, and is within 1e-12 of it, relatively, in float64 and
    1e-5 in float32. Derivatives of any order come from differentiating kl(q‖p) = c.

    Gradients are finite where the true slopes are not. At q = 0, ∂p/∂q is taken at the smallest
    normal number. At c = 0, ∂p/∂q is 1, and ∂p/∂c is taken where p first differs from q, which
    makes it about 1/eps. At q = 1 or c = ∞, both are 0.

    Args:
        q: The empirical risk, in [0, 1].
        c: The divergence allowed, in [0, ∞].

    Example:
        >>> print(f"{kl_inverse(0.1, 0.05):.4f}")
        0.2201
    """
    (q, c), valid = checked(q=(q, UNIT), c=(c, NON_NEGATIVE))
    return poison(upper_root(q, c), valid)


def kl_inverse_lower(q: ArrayLike, c: ArrayLike) -> Array:
    """The smallest p with kl(q‖p) ≤ c, elementwise.

    The result is never above the true root, and is within 1e-10 of it, relatively, in float64 and
    1e-3 in float32. Its derivatives mirror those of `kl_inverse`, with 1 − q in place of q.

    Args:
        q: The empirical risk, in [0, 1].
        c: The divergence allowed, in [0, ∞].

    Example:
        >>> print(f"{kl_inverse_lower(0.1, 0.05):.4f}")
        0.0313
    """
    (q, c), valid = checked(q=(q, UNIT), c=(c, NON_NEGATIVE))
    return poison(lower_root(q, c), valid)


@jax.jit
def upper_root(q: Array, c: Array) -> Array:
    """`kl_inverse` of arrays that are already checked."""
    return _root(True, q, c)


@jax.jit
def lower_root(q: Array, c: Array) -> Array:
    """`kl_inverse_lower` of arrays that are already checked."""
    return _root(False, q, c)


@jax.jit
def unsaturated_root(q: Array, c: Array) -> Array:
    """−ln(1 − `upper_root(q, c)`), computed without ever forming the root."""
    infinite = (q == 1) | (c > (1 - q) * (float(jnp.finfo(c.dtype).max) / 8))
    q, c = jnp.where(infinite, 0.5, q), jnp.where(infinite, 1, c)
    value = pad(decay(True, q, c) - jnp.log1p(-q), _margin(c))
    return jnp.where(infinite, jnp.inf, value)


def _margin(like: Array) -> int:
    return _MARGIN[jnp.finfo(like.dtype).bits]


def _exhausted(upper: bool, q: Array, c: Array) -> Array:
    """Whether nothing is left of the shrinking mass: e^{−s} is 0 in either width, as s > c/b."""
    return c >= 1000 * masses(upper, q)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _root(upper: bool, q: Array, c: Array) -> Array:
    info = jnp.finfo(c.dtype)
    a, b = masses(upper, q)
    s = decay(upper, q, c)
    if upper:
        # XLA reads a subnormal q as 0. It raises the root by at most q·ln(e/q).
        unseen = jnp.where(is_subnormal(q), 1000 * float(info.tiny), 0)
        p = jnp.minimum(pad(a + b * one_minus_exp(s), _margin(c)) + unseen, 1)
    else:
        # The error in s grows with s, and becomes a relative error in p.
        p = b * jnp.exp(-(s + _margin(c) * float(info.eps) * (1 + s)))
        # A GPU keeps subnormal numbers, which have too few digits to hold that margin.
        p = jnp.where(p < info.tiny, 0, p)
    p = jnp.where(_exhausted(upper, q, c), int(upper), p)
    return jnp.where((c == 0) & ~is_subnormal(c) & ~(upper & is_subnormal(q)), q, p)


@_root.defjvp
def _root_jvp(
    upper: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (q, c), (dq, dc) = primals, tangents
    exhausted = _exhausted(upper, q, c)
    safe_q, safe_c = jnp.where(exhausted, 0.5, q), jnp.where(exhausted, 1, c)
    a, b = masses(upper, safe_q)
    s = decay(upper, safe_q, safe_c)
    # This is p(1−p)/|p−q|, in a form that neither cancels near q nor rounds to 0 near 1.
    slope_c = jnp.where(exhausted, 0, jnp.exp(-s) * scaled_slope(a, b, s))
    slope_q = jnp.where(c == 0, 1, slope_c * log_odds_ratio(a, b, s))
    return _root(upper, q, c), slope_q * dq + (slope_c if upper else -slope_c) * dc
