"""The expected losses of a predictor whose weights are drawn from N(w, I), in closed form.

With inputs of length 1, a drawn score is the mean's score plus standard normal noise.

At a margin θ > 0 a draw also loses when it is right by less than θ. Wherever the mean itself errs,
that happens with probability at least Φ(θ), so a bound on this loss divided by Φ(θ) is a bound on
the error of the mean.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax import predictors
from pbjax._numerics.arrays import check_arguments, floats, poison
from pbjax._numerics.checks import FINITE, NON_NEGATIVE, Domain, is_traced, require
from pbjax._numerics.reduction import mean_loss
from pbjax._numerics.special import normal_tail, unit_vector
from pbjax.models._counts import whole_numbers
from pbjax.models._fitting import in_blocks

MARGINS = {"deterministic": np.array([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3]), "gibbs": np.zeros(1)}
ROWS_PER_CELL = 64  # a sweep holds this many losses in memory for every cell
_ROWS_PER_STEP = 8192
_NEAREST_RIVALS = 15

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
    domain = SIGNS if weights.ndim == 1 else whole_numbers(0, weights.shape[1] - 1, "a class")
    (labels, theta), valid = check_arguments(y=(y, domain), margin=(margin, NON_NEGATIVE))
    # Under a transformation these may be the losses of many cells, which must not fill the memory.
    size = _ROWS_PER_STEP if is_traced((weights, theta)) and not theta.ndim else len(labels)
    return poison(_linear_risk(weights, unit_vector(inputs), labels, theta, size), valid.all())


@functools.partial(jax.jit, static_argnums=4)
def _linear_risk(weights: Array, units: Array, labels: Array, theta: Array, size: int) -> Array:
    def losses(batch: tuple[Array, Array]) -> Array:
        return margin_losses(jnp.matmul(batch[0], weights, precision="highest"), batch[1], theta)

    return jnp.minimum(mean_loss(losses, (units, labels), batch_size=size), 1)


def predictor_at(margin: Any, name: str) -> predictors.Predictor:
    """The "gibbs" predictor, or the "deterministic" one that is certified at this margin."""
    return predictors.gibbs() if name == "gibbs" else predictors.at_margin(margin)


def margin_losses(scores: Array, labels: Array, margin: ArrayLike) -> Array:
    """For each row, the chance that a drawn classifier fails to be right by the margin.

    `scores` are the mean's, in standard deviations of the noise. With one for each row, the labels
    are −1 or +1. With a column for each class, they are the classes' numbers, or −1 for a certain
    loss, and the class must lead all others by √2·margin.

    Margins over the other classes grow with the true class's noise and are otherwise independent,
    so they are positively associated: the chance of all is at least the product of the chances.
    That is exact for two classes, and otherwise an upper bound on the loss, below a union bound.
    """
    if scores.ndim == 1:
        return normal_tail(labels.astype(scores.dtype) * scores - margin)
    own = labels[:, None] == jnp.arange(scores.shape[1])
    ahead = (jnp.where(own, scores, 0).sum(axis=1, keepdims=True) - scores) * math.sqrt(0.5)
    beaten = jnp.where(own, 0, normal_tail(ahead - margin))
    beaten = jnp.minimum(beaten, 1 - jnp.finfo(beaten.dtype).eps)
    return jnp.where(labels < 0, 1, -jnp.expm1(jnp.log1p(-beaten).sum(axis=1)))


def joint_losses(scores: Array, labels: Array, margin: ArrayLike) -> Array:
    """Each row's multiclass Gibbs loss at a margin, made exact by numerical integration.

    Given the true class's noise z, its gaps over the rivals are independent. So all suffice with
    probability ∫ φ(z)·Π Φ(gap + z) dz. With r rivals, the integrand grows by at most
    exp((r + 1)·a²/2) at a distance a from the real line. The trapezoid rule with a step h is then
    off by about 2·exp(−2π²/((r + 1)·h²)), which is 1e-13 here, and leaving out its tails only
    raises the loss. Rivals past the nearest few count as in `margin_losses`.
    """
    own = labels[:, None] == jnp.arange(scores.shape[1])
    ahead = jnp.where(own, scores, 0).sum(axis=1, keepdims=True) - scores - math.sqrt(2) * margin
    ahead = jnp.sort(jnp.where(own, jnp.inf, ahead), axis=1)[:, :-1]
    near, far = ahead[:, :_NEAREST_RIVALS], ahead[:, _NEAREST_RIVALS:]
    step = 0.8 / math.sqrt(near.shape[1] + 1)

    def term(z: Array) -> Array:
        density = jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
        return step * density * normal_tail(-near - z).prod(axis=1)

    nodes = step * jnp.arange(-math.ceil(7.5 / step), math.ceil(7.5 / step) + 1, dtype=scores.dtype)
    wins = jax.lax.map(term, nodes).sum(axis=0) * normal_tail(-far * math.sqrt(0.5)).prod(axis=1)
    return jnp.where(labels < 0, 1, jnp.clip(1 - wins + 2e-13, 0, 1))


def margin_risk(mu: Array, scores: Array, labels: Any, margin: ArrayLike) -> Array:
    """The Gibbs risk at a margin for the scores times `mu`, in batches small enough for a sweep."""

    def losses(batch: tuple[Array, Array]) -> Array:
        return margin_losses(mu * batch[0], batch[1], margin)

    return jnp.minimum(mean_loss(losses, (scores, labels), batch_size=ROWS_PER_CELL), 1)


def row_losses(
    scores: np.ndarray, labels: np.ndarray, margin: float, *, jointly: bool = False
) -> np.ndarray:
    """Each row's Gibbs loss at a margin, in float64, compiled once for any number of rows.

    It is `joint_losses` if `jointly`, and otherwise `margin_losses`.
    """
    losses = jax.jit(joint_losses if jointly else margin_losses)
    return in_blocks(lambda *block: losses(*block, margin), scores, labels)


def leads(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's margin: its true class's score minus the best other. It is −∞ for label −1."""
    own = labels[:, None] == np.arange(scores.shape[1])
    lead = np.where(own, scores, 0).sum(axis=1) - np.where(own, -np.inf, scores).max(axis=1)
    return np.where(labels < 0, -np.inf, lead)
