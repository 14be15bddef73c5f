"""The KL divergence between Bernoulli distributions, and its inverses.

Both inverses move probability from one outcome, of mass b, to the other, of mass a = 1 − b, until
the divergence reaches c. For the upper inverse b = 1 − q, and for the lower b = q. The unknown is
the *decay* s: the shrinking outcome keeps b·e^{−s}. With d = b·(1 − e^{−s}) the mass moved, the
equation is

    b·s − a·ln(1 + d/a) = c,

whose left side is convex, increasing and nearly straight for large s.

The solver's speed depends on how many intermediate arrays XLA writes to memory, and it writes every
quotient or logarithm that is used twice. Time any change with `scripts/benchmark.py`.
"""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import NON_NEGATIVE, UNIT, one_of
from pbjax._numerics.precision import is_subnormal
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import log_growth, one_minus_exp

# How far a root is rounded outward, in machine epsilons, for floats of 32 and of 64 bits. This is
# several times the solver's worst error.
_MARGIN = {32: 32, 64: 256}
_COMPARATOR_MARGIN = 32  # machine epsilons, to cover rounding inside a user's comparator


def kl(q: ArrayLike, p: ArrayLike) -> Array:
    """kl(q‖p) = q ln(q/p) + (1−q) ln((1−q)/(1−p)), elementwise, in nats.

    The result is never negative, and keeps its relative accuracy as p approaches q. It is infinite
    where p is 0 or 1 and q differs. Gradients are finite there too: a probability of 0 counts as
    the smallest normal number inside a logarithm, and as machine epsilon in a denominator.

    Args:
        q: The empirical probability, in [0, 1].
        p: The true probability, in [0, 1].

    Example:
        >>> print(f"{kl(0.1, 0.2):.5f}")
        0.03669
    """
    (q, p), valid = check_arguments(q=(q, UNIT), p=(p, UNIT))
    return poison(unchecked_kl(q, p), valid)


@jax.jit
def unchecked_kl(q: Array, p: Array) -> Array:
    """The Bernoulli divergence kl(q‖p), elementwise, without checking the arguments."""
    return _kl(*jnp.broadcast_arrays(q, p))


def _outcome_term(a: Array, b: Array, gap: Array) -> Array:
    """One outcome's term of the kl, a ln(a/b) + gap, which is never negative.

    `gap` is b − a, which the caller can compute without the rounding error of a and b.
    """
    # With u = gap/(a+b), ln(b/a) = 2 artanh(u). `gap` cancels the first term of that series.
    u = gap / (a + b)
    terms = 14 if a.dtype == jnp.float64 else 7
    series = jnp.zeros_like(u)
    for k in range(terms, 0, -1):
        series = (series + 1 / (2 * k + 1)) * u * u
    near = u * (gap - 2 * a * series)
    return jnp.where(a == 0, b, jnp.where(abs(u) < 0.25, near, a * jnp.log(a / b) + gap))


@jax.custom_jvp
def _kl(q: Array, p: Array) -> Array:
    return _outcome_term(q, p, p - q) + _outcome_term(1 - q, 1 - p, q - p)


@_kl.defjvp
def _kl_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    q, p = primals
    rises = p >= q
    low, high = jnp.where(rises, q, p), jnp.where(rises, p, q)
    log_odds = log_growth(low, high - low) + log_growth(1 - high, high - low)
    slope_q = jnp.where(rises, -log_odds, log_odds)

    eps = jnp.finfo(p.dtype).eps
    inside = (p > 0) & (p < 1)
    at_edge = jnp.where(p > 0, (1 - q) / eps - q, (1 - q) - q / eps)
    slope_p = jnp.where(inside, (p - q) / jnp.where(inside, p * (1 - p), 1), at_edge)
    return _kl(q, p), slope_q * tangents[0] + slope_p * tangents[1]


def kl_inverse(q: ArrayLike, c: ArrayLike) -> Array:
    """The largest p with kl(q‖p) ≤ c, elementwise.

    The result is never below the true root, and is within 1e-12 of it, relatively, in float64 and
    1e-5 in float32. Derivatives of any order come from differentiating kl(q‖p) = c.

    Gradients stay finite where the true derivatives are infinite. At q = 0, ∂p/∂q is taken at the
    smallest normal number. At c = 0, ∂p/∂q is 1, and ∂p/∂c is taken where p first differs from q,
    which makes it about 1/eps. At q = 1 or c = ∞, both are 0.

    Args:
        q: The empirical risk, in [0, 1].
        c: The divergence allowed, in [0, ∞].

    Example:
        >>> print(f"{kl_inverse(0.1, 0.05):.4f}")
        0.2201
    """
    (q, c), valid = check_arguments(q=(q, UNIT), c=(c, NON_NEGATIVE))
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
    (q, c), valid = check_arguments(q=(q, UNIT), c=(c, NON_NEGATIVE))
    return poison(lower_root(q, c), valid)


@jax.jit
def upper_root(q: Array, c: Array) -> Array:
    """The largest p with kl(q‖p) ≤ c, elementwise, without checking the arguments."""
    return _root(True, q, c)


@jax.jit
def lower_root(q: Array, c: Array) -> Array:
    """The smallest p with kl(q‖p) ≤ c, elementwise, without checking the arguments."""
    return _root(False, q, c)


@jax.jit
def unsaturated_root(q: Array, c: Array) -> Array:
    """−ln(1 − `kl_inverse(q, c)`), whose gradient stays useful where the inverse rounds to 1."""
    infinite = (q == 1) | (c > (1 - q) * (float(jnp.finfo(c.dtype).max) / 8))
    q, c = jnp.where(infinite, 0.5, q), jnp.where(infinite, 1, c)
    value = pad(_decay(True, q, c) - jnp.log1p(-q), _margin(c))
    return jnp.where(infinite, jnp.inf, value)


def _margin(like: Array) -> int:
    return _MARGIN[jnp.finfo(like.dtype).bits]


def _reaches_the_end(upper: bool, q: Array, c: Array) -> Array:
    """Whether c is so large that the kl inverse is exactly 0 or 1 in floating point."""
    return c >= 1000 * _masses(upper, q)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _root(upper: bool, q: Array, c: Array) -> Array:
    """The upper or the lower p with kl(q‖p) = c, rounded away from q."""
    info = jnp.finfo(c.dtype)
    a, b = _masses(upper, q)
    s = _decay(upper, q, c)
    if upper:
        # XLA reads a subnormal q as 0. It raises the root by at most q·ln(e/q).
        unseen = jnp.where(is_subnormal(q), 1000 * float(info.tiny), 0)
        p = jnp.minimum(pad(a + b * one_minus_exp(s), _margin(c)) + unseen, 1)
    else:
        # The error in s grows with s, and becomes a relative error in p.
        p = b * jnp.exp(-(s + _margin(c) * float(info.eps) * (1 + s)))
        # A GPU keeps subnormal numbers, which have too few digits to hold that margin.
        p = jnp.where(p < info.tiny, 0, p)
    p = jnp.where(_reaches_the_end(upper, q, c), int(upper), p)
    return jnp.where((c == 0) & ~is_subnormal(c) & ~(upper & is_subnormal(q)), q, p)


@_root.defjvp
def _root_jvp(
    upper: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (q, c), (dq, dc) = primals, tangents
    exhausted = _reaches_the_end(upper, q, c)
    safe_q, safe_c = jnp.where(exhausted, 0.5, q), jnp.where(exhausted, 1, c)
    a, b = _masses(upper, safe_q)
    s = _decay(upper, safe_q, safe_c)
    # This is p(1−p)/|p−q|, in a form that neither cancels near q nor rounds to 0 near 1.
    slope_c = jnp.where(exhausted, 0, jnp.exp(-s) * _decay_slope(a, b, s))
    slope_q = jnp.where(c == 0, 1, slope_c * _log_odds_ratio(a, b, s))
    return _root(upper, q, c), slope_q * dq + (slope_c if upper else -slope_c) * dc


def _masses(upper: bool, q: Array) -> tuple[Array, Array]:
    """Return (q, 1 − q), swapped for the lower kl inverse: the probability that grows is first."""
    return (q, 1 - q) if upper else (1 - q, q)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _decay(upper: bool, q: Array, c: Array) -> Array:
    """Return the s > 0 for which the kl inverse of q at c shrinks a probability b to b·e^−s.

    b is 1 − q for the upper inverse, and q for the lower. With a = 1 − b and d = b·(1 − e^−s), two
    Halley steps solve b·s − a·ln(1 + d/a) = c. This needs b > 0 and a finite c/b.
    """
    info = jnp.finfo(c.dtype)
    eps, tiny = float(info.eps), float(info.tiny)
    # While q and c are both far below eps they can be scaled together, clear of underflow.
    # For the upper root that scales s too. For the lower root s is unchanged.
    near_underflow = jnp.maximum(q, c) < tiny / eps**2
    scale = jnp.where(near_underflow, eps**-2, 1)
    a, b = _masses(upper, q * scale)
    a = jnp.maximum(a, tiny)
    # A smaller c moves the root by less than its rounding, and only makes its derivative larger.
    c = jnp.maximum(jnp.maximum(c, tiny) * scale, eps**2 * a * b)

    # The first guess is right to second order as c → 0, and within 10% everywhere.
    spread = jnp.sqrt(2 * a) * jnp.sqrt(c / b)
    s = c / b + a * (spread / (a + spread * (1 + a) / 6))
    s = _halley_step(s, a, b, c)
    s = _halley_step(s, a, b, c)
    return jnp.where(near_underflow & upper, jnp.maximum(s * eps**2, tiny), s)


def _halley_step(s: Array, a: Array, b: Array, c: Array) -> Array:
    d = b * -jnp.expm1(-s)
    residual = b * s - a * jnp.log1p(d / a) - c
    step = (a + d) * (residual / (d - residual * ((b - d) * (a / d)) / 2))
    # Near 0 the residual is all rounding error, and the first guess is the better answer.
    return jnp.where(s < float(jnp.finfo(s.dtype).eps) ** (1 / 3) * a, s, s - step)


def _log_odds_ratio(a: Array, b: Array, s: Array) -> Array:
    """The change in log odds when probability b shrinks to b·e^−s and a gains the difference."""
    return s + log_growth(a, b * one_minus_exp(s))


def _decay_slope(a: Array, b: Array, s: Array) -> Array:
    """Return b·∂s/∂c, where the kl inverse at divergence c shrinks probability b to b·e^−s."""
    return b + a / jnp.where(a > 0, one_minus_exp(s), 1)


@_decay.defjvp
def _decay_jvp(
    upper: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (q, c), (dq, dc) = primals, tangents
    a, b = _masses(upper, q)
    s = _decay(upper, q, c)
    slope_c = _decay_slope(a, b, s) / b
    slope_a = slope_c * _log_odds_ratio(a, b, s) - 1 / b
    return s, (slope_a if upper else -slope_a) * dq + slope_c * dc


def comparator_inverse(
    comparator: Callable[[Array, Array], Array],
    q: ArrayLike,
    c: ArrayLike,
    *,
    side: Literal["upper", "lower"] = "upper",
) -> Array:
    """The p farthest from q, on one side, with Δ(q, p) ≤ c, elementwise.

    It turns a comparator into a bound. If Δ is jointly convex, and E exp(n·Δ(L̂(h), L(h)))
    is at most M for every fixed h, then with probability 1 − δ the Gibbs risk of every posterior
    is at most `comparator_inverse(Δ, risk, (kl + ln(M/δ))/n)`.

    Bisection finds the root to the last bit of Δ's own accuracy, and the result is rounded away
    from q. Derivatives come from differentiating Δ(q, p) = c, and reach any parameters that Δ
    closes over. Where Δ(q, q) exceeds c, c is raised to Δ(q, q), which errs on the safe side.

    Args:
        comparator: An elementwise JAX function Δ(q, p), convex in p on [0, 1].
        q: The empirical risk, in [0, 1].
        c: The value allowed, in [0, ∞].
        side: Whether to search [q, 1] or [0, q].

    Example:
        >>> print(f"{comparator_inverse(lambda q, p: 2 * (p - q) ** 2, 0.1, 0.02):.4f}")
        0.2000
    """
    one_of("side", side, ("upper", "lower"))
    upper = side == "upper"
    (q, c), valid = check_arguments(q=(q, UNIT), c=(c, NON_NEGATIVE))
    q, c, at_q = jnp.broadcast_arrays(q, c, comparator(q, q))
    level = jnp.where(at_q > c, at_q, c)

    root = _bisect(lambda p: lax.stop_gradient(comparator(q, p) > level), q, upper)
    # Only a root strictly between q and the end of the range is pinned down by the equation.
    end = float(upper)
    at_end = root == end
    at_start = ~at_end & (level == at_q) & (abs(root - q) <= 2 * jnp.spacing(root))
    pinned = ~(at_end | at_start)

    def residual(p: Array) -> Array:
        excess = comparator(jnp.where(pinned, q, 0.5), jnp.where(pinned, p, 0.5)) - level
        return jnp.where(pinned, excess, p - jnp.where(at_end, end, q)).astype(p.dtype)

    def divide_by_slope(linearised: Callable[[Array], Array], y: Array) -> Array:
        slope = linearised(jnp.ones_like(y))
        return y / jnp.where(slope == 0, jnp.finfo(y.dtype).eps * (2 * end - 1), slope)

    p = lax.custom_root(residual, root, lambda _, found: found, divide_by_slope)
    valid &= ~jnp.isnan(comparator(q, (q + end) / 2)) | (q == end)
    p = pad(p, _COMPARATOR_MARGIN if upper else -_COMPARATOR_MARGIN)
    return poison(jnp.where(p > 1, 1, p), valid)


def _bisect(exceeds: Callable[[Array], Array], q: Array, upper: bool) -> Array:
    """The first float, walking away from q, at which `exceeds` holds, or else the range's end.

    Non-negative floats are ordered like their bit patterns, so halving those takes as many steps
    as there are bits, and is as exact for a root of 1e-300 as for one of 0.3.
    """
    bits = jnp.finfo(q.dtype).bits

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        near, far = bracket
        middle = near + (far - near) // 2
        beyond = exceeds(lax.bitcast_convert_type(middle, q.dtype)) & (middle != near)
        return jnp.where(beyond, near, middle), jnp.where(beyond, middle, far)

    near = lax.bitcast_convert_type(abs(lax.stop_gradient(q)), f"int{bits}")
    far = lax.bitcast_convert_type(jnp.full_like(q, float(upper)), f"int{bits}")
    _, far = lax.fori_loop(0, bits, halve, (near, far))
    return lax.bitcast_convert_type(far, q.dtype)
