"""Closed-form KL divergences, written so that little cancels and no result is negative."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.special import exp_remainder, stirling_rest


def gaussian_kl(shift: Array, log_scale: Array, prior_log_scale: Array) -> Array:
    """KL between univariate Gaussians whose means differ by `shift`, elementwise."""
    spread = exp_remainder(2 * (log_scale - prior_log_scale))
    return (spread + (shift * jnp.exp(-prior_log_scale)) ** 2) / 2


def laplace_kl(shift: Array, log_scale: Array, prior_log_scale: Array) -> Array:
    """KL between univariate Laplace distributions whose centres differ by `shift`, elementwise."""
    log_ratio = log_scale - prior_log_scale
    distance = jnp.where(shift < 0, -shift, shift) * jnp.exp(-log_scale)
    return exp_remainder(log_ratio) + jnp.exp(log_ratio) * exp_remainder(-distance)


def categorical_kl(logits: ArrayLike, prior_logits: ArrayLike) -> Array:
    """The KL divergence between categorical distributions along the last axis, in nats.

    It is never negative, and is infinite if the posterior has weight where the prior has none.

    Args:
        logits: The posterior's log weights, which need not be normalised. −∞ is a weight of 0.
        prior_logits: The prior's log weights, which are broadcast against `logits`.

    Example:
        >>> print(f"{categorical_kl(jnp.array([0.0, -jnp.inf]), jnp.zeros(2)):.4f}")
        0.6931
    """
    log_q, log_p = (jax.nn.log_softmax(jnp.asarray(x)) for x in (logits, prior_logits))
    absent, forbidden = log_q == -jnp.inf, log_p == -jnp.inf
    both = ~(absent | forbidden)
    q, p = jnp.exp(log_q), jnp.exp(log_p)
    log_ratio = jnp.where(both, log_p, 0) - jnp.where(both, log_q, 0)
    # Adding p − q to each term changes nothing in total, and makes every term non-negative.
    near = q * exp_remainder(jnp.where(log_ratio < 1, log_ratio, 0))
    term = jnp.where(log_ratio < 1, near, p - q - q * log_ratio)
    return jnp.sum(jnp.where(absent, p, jnp.where(forbidden, jnp.inf, term)), axis=-1)


@jax.jit
def dirichlet_kl(log_alpha: Array, log_beta: Array) -> Array:
    """KL(Dir(α)‖Dir(β)) for two vectors of log concentrations.

    The textbook formula subtracts terms of the size α·ln α. Here Stirling's formula cancels them on
    paper, which leaves Σβ times the KL from the prior's mean to the posterior's, and small rests.
    """
    log_alpha_total, log_beta_total = jax.nn.logsumexp(log_alpha), jax.nn.logsumexp(log_beta)
    return cancelling_sum(
        jnp.exp(log_beta_total) * categorical_kl(log_beta, log_alpha),
        _gamma_kl(log_alpha, log_beta),
        -_gamma_kl(log_alpha_total, log_beta_total),
    )


def _gamma_kl(log_a: Array, log_b: Array) -> Array:
    """KL between Gamma distributions of the shapes a and b whose means are equal, elementwise."""
    (rest_a, slope_a), (rest_b, _) = stirling_rest(log_a), stirling_rest(log_b)
    log_ratio = log_b - log_a
    return exp_remainder(log_ratio) / 2 + (rest_b - rest_a) - jnp.expm1(log_ratio) * slope_a


def cancelling_sum(*terms: Array) -> Array:
    """The sum of all entries of the terms of a KL, where some are negative.

    It is raised by the rounding error of the part that cancels, so that lost digits cannot make a
    KL small. It is never negative, and it is infinite if a term overflows.
    """
    total = jnp.stack([term.sum() for term in terms]).sum()
    size = lax.stop_gradient(jnp.stack([abs(term).sum() for term in terms]).sum())
    total += 4 * jnp.finfo(total.dtype).eps * size
    return jnp.where(size == jnp.inf, jnp.inf, jnp.where(total < 0, 0, total))
