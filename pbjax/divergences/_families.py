"""Closed-form KL divergences, each written as a sum of terms that cannot be negative."""

import jax
import jax.numpy as jnp
from jax import Array

from pbjax._numerics.special import exp_remainder


def gaussian_kl(shift: Array, log_scale: Array, prior_log_scale: Array) -> Array:
    """KL between univariate Gaussians whose means differ by `shift`, elementwise."""
    spread = exp_remainder(2 * (log_scale - prior_log_scale))
    return (spread + (shift * jnp.exp(-prior_log_scale)) ** 2) / 2


def laplace_kl(shift: Array, log_scale: Array, prior_log_scale: Array) -> Array:
    """KL between univariate Laplace distributions whose centres differ by `shift`, elementwise."""
    log_ratio = log_scale - prior_log_scale
    distance = jnp.where(shift < 0, -shift, shift) * jnp.exp(-log_scale)
    return exp_remainder(log_ratio) + jnp.exp(log_ratio) * exp_remainder(-distance)


def categorical_kl(logits: Array, prior_logits: Array) -> Array:
    """KL between categorical distributions along the last axis. A logit of −∞ is a weight of 0."""
    log_q, log_p = jax.nn.log_softmax(logits), jax.nn.log_softmax(prior_logits)
    absent, forbidden = log_q == -jnp.inf, log_p == -jnp.inf
    both = ~(absent | forbidden)
    q, p = jnp.exp(log_q), jnp.exp(log_p)
    log_ratio = jnp.where(both, log_p, 0) - jnp.where(both, log_q, 0)
    # Adding p − q to each term changes nothing in total, and makes every term non-negative.
    near = q * exp_remainder(jnp.where(log_ratio < 1, log_ratio, 0))
    term = jnp.where(log_ratio < 1, near, p - q - q * log_ratio)
    return jnp.sum(jnp.where(absent, p, jnp.where(forbidden, jnp.inf, term)), axis=-1)
