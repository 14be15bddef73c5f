"""The KL from N(μw, I), with ‖w‖ = 1, to each of the tutorial's priors.

Only the plane of w and the prior's direction matters, so these take the cosine between the two.
"""

import jax.numpy as jnp
from jax import Array

from pbjax.posteriors import ElongatedGaussian, Gaussian


def learned_kl(mu: Array, cosine: Array, eta: Array, tau: Array) -> Array:
    """The prior lies η along a learned unit vector, and is stretched by τ along it."""
    mean = mu * jnp.stack([cosine, jnp.sqrt(1 - cosine**2)])
    direction = jnp.array([1.0, 0.0])
    return Gaussian(mean).kl(ElongatedGaussian.along(eta * direction, direction, tau=tau))


def expectation_kl(
    mu: Array, cosine: Array, eta: Array, tau: Array, length: Array, error: Array
) -> Array:
    """A bound on the KL to the prior at η·E[yφ(x)], stretched by τ ≥ 1 along that vector.

    The vector is unknown. `cosine` and `length` describe its sample mean, which is within `error`.
    """
    distance = jnp.hypot(mu * cosine - eta * length, mu * jnp.sqrt(1 - cosine**2)) + eta * error
    wobble = jnp.arcsin(jnp.minimum(1, error / length))
    angle = jnp.minimum(jnp.pi / 2, jnp.arccos(abs(cosine)) + wobble)
    across = jnp.minimum(distance, mu * jnp.sin(angle))
    stretch = jnp.maximum(0, 2 * jnp.log(tau) + tau**-2 - 1)
    return (stretch + (distance / tau) ** 2 + (1 - tau**-2) * across**2) / 2


def mean_error(radius: Array, n: int, delta: Array) -> Array:
    """How far the mean of n vectors no longer than `radius` strays, with probability 1 − δ."""
    return radius / jnp.sqrt(n) * (1 + jnp.sqrt(-2 * jnp.log(delta)))
