"""The mean 0/1 loss of a classifier whose weights are drawn from N(w, I), in closed form.

With inputs of length 1, a drawn score is the mean's score plus standard normal noise.

At a margin θ > 0 a draw also loses when it is right by less than θ. Wherever the mean itself errs,
that happens with probability at least Φ(θ), so a bound on this loss divided by Φ(θ) is a bound on
the error of the mean.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import (
    FINITE,
    NON_NEGATIVE,
    Domain,
    checked,
    floats,
    is_traced,
    poison,
    require,
)
from pbjax._numerics.reduction import mean_loss
from pbjax._numerics.special import normal_tail, unit_vector

_ROWS_PER_STEP = 8192

SIGNS = Domain("−1 or +1", lambda y: (y == 1) | (y == -1))


def gibbs_risk(w: ArrayLike, X: ArrayLike, y: ArrayLike, *, margin: ArrayLike = 0.0) -> Array:
    """The empirical risk of the posterior N(w, I) over linear classifiers: mean Φ̄(y⟨w,x⟩/‖x‖).

    Its KL to the prior N(w₀, I) is ½‖w − w₀‖². For an intercept, add a constant column to `X`.
    A row of zeros is classified by a fair coin.

    Args:
        w: The posterior's mean, of shape (d,), or (d, K) for K classes with independent weights.
        X: The inputs, of shape (n, d).
        y: The labels: −1 or +1, or for K classes 0 to K − 1. For K > 2 the result is a close upper
            bound on the risk, which is all that a certificate needs.
        margin: θ ≥ 0, chosen without these rows. A bound on the result, divided by Φ(θ), then
            bounds the error of the deterministic classifier `w`.

    Example:
        >>> X, y = np.array([[1.0, 0.0], [0.0, 2.0]]), np.array([1, -1])
        >>> print(f"{gibbs_risk(np.array([1.0, -1.0]), X, y):.4f}")
        0.1587
    """
    require("w", w, FINITE)
    require("X", X, FINITE)
    weights, inputs = floats(w, X)
    shapes = weights.shape, inputs.shape, np.shape(y)
    if weights.ndim not in (1, 2) or shapes[1] != shapes[2] + shapes[0][:1] or inputs.ndim != 2:
        raise ValueError(f"w, X and y need shapes (d,) or (d, K), (n, d) and (n,), got {shapes}")
    domain = SIGNS if weights.ndim == 1 else _classes(weights.shape[1])
    (labels, theta), valid = checked(y=(y, domain), margin=(margin, NON_NEGATIVE))
    # Under a transformation these may be the losses of many cells, which must not fill the memory.
    size = _ROWS_PER_STEP if is_traced((weights, theta)) and not theta.ndim else len(labels)
    return poison(_risk(weights, unit_vector(inputs), labels, theta, size), valid.all())


@functools.partial(jax.jit, static_argnums=4)
def _risk(weights: Array, units: Array, labels: Array, theta: Array, size: int) -> Array:
    def losses(rows: tuple[Array, Array]) -> Array:
        scores = jnp.matmul(rows[0], weights, precision="highest")
        if weights.ndim == 1:
            return normal_tail(rows[1].astype(scores.dtype) * scores - theta)
        return class_losses(scores, rows[1], theta)

    return jnp.minimum(mean_loss(losses, (units, labels), batch_size=size), 1)


@functools.cache
def _classes(count: int) -> Domain:
    return Domain(f"a class from 0 to {count - 1}", lambda y: (y >= 0) & (y < count) & (y % 1 == 0))


def class_losses(scores: Array, labels: Array, margin: ArrayLike) -> Array:
    """For each row, a bound on the chance that its class fails to lead all others by √2·margin.

    Leads over different rivals all grow with the true class's noise and are otherwise independent,
    so they are positively associated: the chance of all is at least the product of the chances.
    That is exact for two classes, and always below a union bound. A label of −1 has loss 1.
    """
    own = labels[:, None] == jnp.arange(scores.shape[1])
    leads = (jnp.where(own, scores, 0).sum(axis=1, keepdims=True) - scores) * math.sqrt(0.5)
    beaten = jnp.where(own, 0, normal_tail(leads - margin))
    beaten = jnp.minimum(beaten, 1 - jnp.finfo(beaten.dtype).eps)
    return jnp.where(labels < 0, 1, -jnp.expm1(jnp.log1p(-beaten).sum(axis=1)))
