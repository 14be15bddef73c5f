"""A process of amplitude 1 in whitened coordinates: the arithmetic that every part shares.

The values at the inducing points Z get independent noise of variance jitter·κ(z, z). With CCᵀ their
covariance, v = C⁻¹·values is standard normal, and f(x) given v has the mean ⟨a, v⟩ and the variance
κ(x, x) − ‖a‖², where a = C⁻¹κ(Z, x). That holds for any Z and any jitter, so the prior of f depends
on neither.

The jitter also keeps rounding harmless. An error of η in the entries of κ, as a share of its
diagonal, moves the mean and the deviation of f(x) by about η/jitter of that deviation.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from pbjax._numerics.special import at_most, safe_sqrt
from pbjax.models._gram import gram

KERNELS = ("rbf", "matern", "linear", "poly")
LEAST_JITTER = 1e-6
_FAR = 1e6  # length scales. A coordinate is brought in to here, where its powers cannot overflow.


class Projection(NamedTuple):
    """For each row, its coordinates a, the variance that they leave, and the whole of κ(x, x)."""

    coordinates: Any
    residual: Any
    variance: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kernel:
    """A named kernel, on columns that are warped and then divided by their lengths."""

    name: str = dataclasses.field(metadata={"static": True})
    length: Any
    warp: Any

    def project(self, inducing: Array, X: Array, jitter: float) -> Projection:
        Z, X = self._points(inducing), self._points(X)
        factor = jnp.linalg.cholesky(self._matrix(Z, Z) + jitter * jnp.diag(self._diagonal(Z)))
        coordinates = solve_triangular(factor, self._matrix(Z, X), lower=True).T
        variance = self._diagonal(X)
        # p noisy values cannot tell more than p copies of f(x) itself would.
        least = variance * jitter / (jitter + len(Z))
        residual = variance - jnp.sum(coordinates**2, axis=1)
        return Projection(coordinates, jnp.where(residual < least, least, residual), variance)

    def _points(self, X: Array) -> Array:
        return jnp.clip(warped(X, self.warp) / self.length, -_FAR, _FAR)

    def _matrix(self, A: Array, B: Array) -> Array:
        if self.name == "rbf":
            return jnp.exp(-squared_distances(A, B) / 2)
        if self.name == "matern":
            r = math.sqrt(5) * safe_sqrt(squared_distances(A, B))
            return (1 + r + r**2 / 3) * jnp.exp(-r)
        return gram(self.name, A, B) + (self.name == "linear")

    def _diagonal(self, A: Array) -> Array:
        if self.name in ("rbf", "matern"):
            return jnp.ones(len(A), A.dtype)
        return (1 + jnp.sum(A**2, axis=1)) ** (3 if self.name == "poly" else 1)


def warped(X: Array, warp: Any) -> Array:
    """Yeo and Johnson's transform with the power 1 + warp, so that a warp of 0 changes nothing."""
    sign = jnp.where(X < 0, -1, 1).astype(X.dtype)
    log = jnp.log1p(sign * X)
    exponent = at_most((1 + sign * warp) * log, 80)
    is_small = abs(exponent) < 1e-5
    safe = jnp.where(is_small, 1, exponent)
    return (
        sign * log * jnp.where(is_small, 1 + exponent / 2 + exponent**2 / 6, jnp.expm1(safe) / safe)
    )


@jax.custom_jvp
def squared_distances(A: Array, B: Array) -> Array:
    """‖a − b‖² on all pairs, from differences: ‖a‖² + ‖b‖² − 2⟨a, b⟩ cancels far from 0."""

    def add_column(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (columns[0][:, None] - columns[1]) ** 2, None

    zeros = jnp.zeros((len(A), len(B)), jnp.result_type(A, B))
    return lax.scan(add_column, zeros, (A.T, B.T))[0]


@squared_distances.defjvp
def _slope_of_distances(points: tuple[Array, Array], moves: tuple[Array, Array]) -> Any:
    """No certificate rests on the slope, so it may come from products, which are faster."""
    (A, B), (dA, dB) = points, moves
    own = jnp.sum(A * dA, axis=1)[:, None] + jnp.sum(B * dB, axis=1)
    return squared_distances(A, B), 2 * (own - dA @ B.T - A @ dB.T)


def conditional(information: Array, pull: Array) -> tuple[Array, Array]:
    """The mean of v and a lower-triangular root of its covariance, given Gaussian observations.

    With each row's precision w and target t, `information` is Σ w·aaᵀ and `pull` is Σ w·t·a.
    """
    identity = jnp.eye(len(pull), dtype=pull.dtype)
    # The inverse of a Cholesky factor is triangular the other way, so the order is reversed.
    factor = jnp.linalg.cholesky((identity + information)[::-1, ::-1])
    root = solve_triangular(factor, identity, lower=True).T[::-1, ::-1]
    return root @ (pull @ root), root


def conditional_by_qr(rows: Array, targets: Array) -> tuple[Array, Array]:
    """The same from the rows √w·a and a column of √w·t. It is slower, and bears any precision w."""
    p = rows.shape[1]
    observed = jnp.hstack([rows[:, ::-1], targets])
    stacked = jnp.vstack([observed, jnp.eye(p + 1, dtype=observed.dtype)])
    upper = jnp.linalg.qr(stacked, mode="r")[:p]
    upper *= jnp.sign(jnp.diag(upper))[:, None]
    root = solve_triangular(upper[:, :p], jnp.eye(p, dtype=upper.dtype))
    return (root @ upper[:, p])[::-1], root[::-1, ::-1]


def moments(projection: Projection, mean: Array, root: Array) -> tuple[Array, Array]:
    """The mean and the deviation of f at each row, for v ~ N(mean, root·rootᵀ)."""
    a = projection.coordinates
    return a @ mean, jnp.sqrt(projection.residual + jnp.sum((a @ root) ** 2, axis=1))
