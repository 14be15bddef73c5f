"""Gaussians whose coordinates are correlated, over any pytree.

Their matrices list the random leaves of the mean in JAX's order, each flattened row by row.
"""

import dataclasses
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, floats, poison
from pbjax._numerics.checks import FINITE, count, is_traced
from pbjax._numerics.special import unit_vector
from pbjax.divergences._gaussians import Normal, Shear, Stretches
from pbjax.posteriors._coordinates import RandomCoordinates, checked_log, register_family
from pbjax.posteriors._factorised import AnyGaussian, Gaussian


@register_family
@dataclasses.dataclass(frozen=True)
class FullGaussian(AnyGaussian):
    """A Gaussian with any covariance LLᵀ, where L = diag(e^log_scale)·(I + lower).

    Attributes:
        mean: A pytree of arrays, with d random coordinates.
        log_scale: The log standard deviation of each coordinate, given the earlier ones. It is one
            number, or a pytree like `mean`.
        lower: A matrix of shape (d, d). Only the part below its diagonal is read.

    Example:
        >>> posterior = FullGaussian.from_covariance(jnp.zeros(2), [[1, 0.6], [0.6, 1]])
        >>> print(f"{posterior.kl(Gaussian(0.0)):.4f}")
        0.2231
    """

    mean: Any
    log_scale: Any
    lower: ArrayLike

    @classmethod
    def from_gaussian(cls, gaussian: AnyGaussian) -> Self:
        """The same distribution as a Gaussian of any family, with every correlation free."""
        if not isinstance(gaussian, AnyGaussian):
            raise TypeError(f"gaussian must be a Gaussian, got {type(gaussian).__name__}")
        coordinates = RandomCoordinates(gaussian.mean)
        normal = gaussian._normal(coordinates)
        if not isinstance(gaussian, Gaussian):
            return cls.from_covariance(gaussian.mean, normal.covariance())
        lower = jnp.zeros((coordinates.size,) * 2, normal.mean.dtype)
        return cls(gaussian.mean, _field(coordinates, normal.log_scale), lower)

    @classmethod
    def from_covariance(cls, mean: Any, covariance: ArrayLike) -> Self:
        """The Gaussian with this symmetric, positive definite matrix of shape (d, d)."""
        coordinates = RandomCoordinates(mean)
        (matrix,), finite = check_arguments(covariance=(covariance, FINITE))
        matrix = coordinates.matrix(matrix, "covariance", (coordinates.size,) * 2)
        root, deviations = jnp.linalg.cholesky(matrix), jnp.sqrt(jnp.diagonal(matrix))
        is_symmetric = abs(matrix - matrix.T) <= 1e-3 * jnp.outer(deviations, deviations)
        scales = jnp.diagonal(root)
        valid = jnp.all(finite & is_symmetric & (scales > 0))
        if not is_traced(valid) and not valid:
            raise ValueError(
                f"covariance must be symmetric and positive definite in {matrix.dtype}"
            )
        log_scale = _field(coordinates, poison(jnp.log(scales), valid))
        return cls(mean, log_scale, jnp.tril(root / scales[:, None], -1))

    @property
    def covariance(self) -> Array:
        """The covariance, of shape (d, d)."""
        return self._normal(RandomCoordinates(self.mean)).covariance()

    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        lower = coordinates.matrix(self.lower, "lower", (coordinates.size,) * 2)
        return Normal(
            coordinates.vector(self.mean, "mean"),
            coordinates.vector(self.log_scale, "log_scale"),
            Shear(jnp.tril(lower, -1)),
        )


@register_family
@dataclasses.dataclass(frozen=True)
class LowRankGaussian(AnyGaussian):
    """A Gaussian whose covariance is diagonal plus a matrix of rank r. It needs O(r·d) memory.

    Standard noise is stretched by τ_k along each of r directions, from the last to the first, and
    each coordinate is then multiplied by its scale. A τ above 1 adds variance, as the factor of
    diag + FFᵀ does, and one below 1 takes variance away. At τ = 1 the covariance is diagonal, and
    its slope in τ is not zero, as its slope in F would be. So a training can start at its prior.

    Attributes:
        mean: A pytree of arrays, with d random coordinates.
        log_scale: The log of the scales: one number, or a pytree like `mean`.
        directions: A matrix of shape (r, d), with rows of any length. Zero stretches nothing.
        log_tau: Of shape (r,).

    Example:
        >>> prior = Gaussian.isotropic(jnp.zeros(1000), scale=0.1)
        >>> float(LowRankGaussian.from_gaussian(prior, rank=5).kl(prior))
        0.0
    """

    mean: Any
    log_scale: Any
    directions: ArrayLike
    log_tau: ArrayLike

    @classmethod
    def from_gaussian(cls, gaussian: Gaussian, *, rank: int) -> Self:
        """The same distribution as a diagonal Gaussian, with `rank` directions to learn."""
        if not isinstance(gaussian, Gaussian):
            raise TypeError(f"gaussian must be a diagonal Gaussian, got {type(gaussian).__name__}")
        coordinates, rank = RandomCoordinates(gaussian.mean), count("rank", rank)
        log_scale = coordinates.vector(gaussian.log_scale, "log_scale")
        dtype = coordinates.vector(gaussian.mean, "mean").dtype
        return cls(
            gaussian.mean,
            _field(coordinates, log_scale),
            _arbitrary_directions((rank, coordinates.size), dtype),
            jnp.zeros(rank, dtype),
        )

    @classmethod
    def from_factor(cls, mean: Any, factor: ArrayLike, *, scale: Any = 1.0) -> Self:
        """The Gaussian with the covariance diag(scale²) + factor·factorᵀ.

        Args:
            mean: A pytree of arrays, with d random coordinates.
            factor: A matrix of shape (d, r).
            scale: One number, or a pytree like `mean`.
        """
        coordinates, log_scale = (
            RandomCoordinates(mean),
            Gaussian.diagonal(mean, scale=scale).log_scale,
        )
        (matrix,), finite = check_arguments(factor=(factor, FINITE))
        matrix = coordinates.matrix(matrix, "factor", (coordinates.size, None))
        rows = poison(matrix, finite).T * jnp.exp(-coordinates.vector(log_scale, "log_scale"))
        return cls(mean, log_scale, *_as_stretches(rows))

    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        directions = coordinates.matrix(self.directions, "directions", (None, coordinates.size))
        return Normal(
            coordinates.vector(self.mean, "mean"),
            coordinates.vector(self.log_scale, "log_scale"),
            _stretches(directions, self.log_tau),
        )


@register_family
@dataclasses.dataclass(frozen=True)
class ElongatedGaussian(AnyGaussian):
    """N(mean, I + (τ² − 1)·uuᵀ): standard deviation τ along one direction u, and 1 across it.

    As a prior it makes the length of a learned weight vector cheap to change.

    Attributes:
        mean: A pytree of arrays.
        direction: A pytree like `mean`, of any length. If it is zero, nothing is stretched.
        log_tau: The log of the standard deviation along `direction`.
    """

    mean: Any
    direction: Any
    log_tau: ArrayLike

    @classmethod
    def along(cls, mean: Any, direction: Any, *, tau: ArrayLike) -> Self:
        """The Gaussian at `mean` that is stretched by `tau` along `direction`."""
        return cls(mean, direction, checked_log("tau", tau))

    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        mean = coordinates.vector(self.mean, "mean")
        direction = coordinates.vector(self.direction, "direction")
        return Normal(mean, jnp.zeros_like(mean), _stretches(direction[None], self.log_tau))


def _field(coordinates: RandomCoordinates, vector: Array) -> Any:
    """A pytree like the mean, with None at its fixed leaves."""
    return coordinates.tree(coordinates.split(vector), fixed=False)


def _stretches(directions: Array, log_tau: ArrayLike) -> Stretches:
    directions, log_tau = floats(directions, log_tau)
    log_tau, wanted = jnp.atleast_1d(log_tau), "log_tau must hold one number for each direction"
    chex.assert_shape(log_tau, (len(directions),), custom_message=wanted, exception_type=ValueError)
    units = unit_vector(directions)
    return Stretches(units, jnp.where(jnp.all(units == 0, axis=-1), 0, log_tau))


def _arbitrary_directions(shape: tuple[int, ...], dtype: Any) -> Array:
    """Rows that favour no coordinate, and are the same in every run.

    They are short, so that the first steps turn them fast, before the scales have adapted to
    them. From unit rows, L-BFGS often ends at a poorer local minimum.
    """
    return 0.03 * unit_vector(jax.random.normal(jax.random.key(0), shape, dtype))


@jax.jit
def _as_stretches(rows: Array) -> tuple[Array, Array]:
    """The directions and log τ that give the covariance I + Σ wwᵀ, over these rows w.

    I + wwᵀ is the square of one stretch. Undoing that stretch in the other rows leaves the same
    problem with one row fewer.
    """

    def step(rows: Array, k: Array) -> tuple[Array, Any]:
        direction, log_tau = unit_vector(rows[k]), jnp.log1p(jnp.sum(rows[k] ** 2)) / 2
        return Stretches(direction[None], log_tau[None]).undo(rows), (direction, log_tau)

    _, (directions, log_tau) = lax.scan(step, rows, jnp.arange(len(rows)))
    spare = _arbitrary_directions(rows.shape, rows.dtype)  # so that a zero row can still train
    return jnp.where(jnp.all(directions == 0, axis=-1, keepdims=True), spare, directions), log_tau
