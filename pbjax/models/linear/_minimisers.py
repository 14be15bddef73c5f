"""Learners that descend a bound: Catoni's, which gives the probit SVM, and the kl bound.

Both work in Nyström coordinates. For a linear kernel those are the primal ones, up to a rotation.
All costs, intercepts and restarts advance together, and share each product with the features.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.special import normal_tail
from pbjax.models.linear._gram import Gram
from pbjax.models.linear._kernels import Basis
from pbjax.optimize import minimize

_STEPS = 100
_DELTA = 0.05  # it barely moves the minimiser, and any posterior may be certified at any δ


def descend(
    gram: Gram,
    y: np.ndarray,
    costs: np.ndarray | None,
    intercepts: np.ndarray,
    restarts: int,
    landmarks: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Train on the first len(y) rows, on the kl bound if `costs` is None.

    Returns:
        Coefficients of shape (costs, intercepts, rows of `gram`), and the biases.
    """
    basis, rows = _basis(gram, y, landmarks), np.arange(len(y))
    features = basis.padded_coordinates(rows, landmarks)
    size, width = len(basis.landmarks), features.shape[1]
    # The first start is the origin.
    starts = rng.normal(size=(restarts, width + 1)) * (np.arange(restarts)[:, None] > 0)
    arrays = features, gram.squares()[rows], y, intercepts, starts * 5 / np.sqrt(size + 1)
    weights = np.asarray(_best_restarts(*(a.astype(np.float32) for a in arrays), costs), np.float64)
    coefficients = np.zeros((*weights.shape[:2], len(gram)))
    columns = basis.coefficients(np.concatenate(weights)[:, :size].T)
    coefficients[..., basis.landmarks] = columns.T.reshape(*weights.shape[:2], size)
    return coefficients, weights[..., -1] * intercepts


def _basis(gram: Gram, y: np.ndarray, most: int) -> Basis:
    """The solution is a sum over the rows near its boundary, and least squares can find those."""
    rows = np.arange(len(y))
    basis = Basis.spanning(gram, rows[:most])
    if len(y) <= most or len(basis.landmarks) < most // 2:
        return basis
    features = np.column_stack([basis.coordinates(rows), np.ones(len(y))])
    ridge = features.T @ features
    ridge += np.eye(len(ridge)) * ridge.trace() / len(y)
    scores = features @ np.linalg.solve(ridge, features.T @ y)
    return Basis.spanning(gram, np.argsort(abs(scores))[:most])


@jax.jit
def _best_restarts(
    features: Array, squares: Array, y: Array, intercepts: Array, starts: Array, costs: Array | None
) -> Array:
    def objective(w: Array, c: Array, beta: Array) -> Array:
        norms = jnp.sqrt(jnp.maximum(squares + beta**2, 1e-30))
        risk = normal_tail(y * (features @ w[:-1] + beta * w[-1]) / norms).mean()
        if costs is None:
            return bounds.seeger_objective(jnp.minimum(risk, 1), w @ w / 2, len(y), _DELTA)
        return risk + w @ w / (2 * c * len(y))  # Catoni's bound increases with this

    def best(c: Array, beta: Array) -> Array:
        f = functools.partial(objective, c=c, beta=beta)
        fits = jax.vmap(lambda start: minimize(f, start, steps=_STEPS, tol=3e-3))(starts)
        return fits.params[jnp.nanargmin(fits.value)]

    cs = jnp.ones(1, y.dtype) if costs is None else costs.astype(y.dtype)
    return jax.vmap(jax.vmap(best, (None, 0)), (0, None))(cs, intercepts)
