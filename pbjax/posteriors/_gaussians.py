"""Gaussian and Laplace distributions over any pytree.

A matrix over the coordinates lists the random leaves of the mean in JAX's order, each flattened row
by row.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import stats
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, floats, one_key, poison
from pbjax._numerics.checks import FINITE, count, is_traced
from pbjax._numerics.special import unit_vector
from pbjax.divergences._families import (
    Normal,
    Shear,
    Stretches,
    gaussian_kl,
    joined,
    laplace_kl,
    normal_kl,
    normal_log_density,
)
from pbjax.posteriors._coordinates import RandomCoordinates, checked_log, register_family
from pbjax.posteriors._libraries import are_gaussians, held, in_rows, means_of, normals_of
from pbjax.posteriors._mixture import Mixture, mixture_kl


class AnyGaussian(abc.ABC):
    """The base of all Gaussian families, through which each can be the prior of any other."""

    mean: Any

    @abc.abstractmethod
    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        """This distribution as a `Normal` over the vector of `coordinates`."""

    def sample(self, key: Array) -> Any:
        """One draw, shaped like `mean` and differentiable in every field."""
        coordinates = RandomCoordinates(self.mean)
        normal = self._normal(coordinates)
        noise = jax.random.normal(one_key(key), normal.mean.shape, normal.mean.dtype)
        return coordinates.tree(coordinates.split(normal.from_noise(noise)))

    def log_prob(self, value: Any) -> Array:
        """The log density at one hypothesis."""
        coordinates = RandomCoordinates.of_value(value, self.mean)
        normal, x = _in_one_type(self._normal(coordinates), coordinates.vector(value, "value"))
        fixed = coordinates.fixed_kl(value) + coordinates.fixed_kl(self.mean)
        return normal_log_density(normal, x) - fixed

    def kl(self, prior: Any) -> Array:
        """KL(self‖prior), for any Gaussian prior: pbjax's, distrax's or numpyro's."""
        if isinstance(prior, Mixture):
            return mixture_kl(self, prior)
        prior, coordinates = any_gaussian(prior, "the prior"), RandomCoordinates(self.mean)
        fixed = coordinates.fixed_kl(0.0 if isinstance(prior, _Foreign) else prior.mean)
        if isinstance(self, Gaussian | _Foreign) and isinstance(prior, Gaussian | _Foreign):
            # Both have independent rows, so no matrix over all coordinates is needed.
            pairs = zip(self._rows(coordinates), prior._rows(coordinates), strict=True)
            kls = [jax.vmap(normal_kl)(*_in_one_type(*pair)).sum() for pair in pairs]
            return jnp.stack(kls).sum() + fixed
        normals = _in_one_type(self._normal(coordinates), prior._normal(coordinates))
        return normal_kl(*normals) + fixed


class _Foreign(AnyGaussian):
    """A Gaussian of distrax or numpyro, or a pytree of them, seen as one of pbjax's."""

    def __init__(self, laws: Any) -> None:
        self._laws, self.mean = laws, means_of(laws)

    def _rows(self, coordinates: RandomCoordinates) -> list[Normal]:
        return normals_of(self._laws, coordinates)

    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        return joined(*_in_one_type(self._rows(coordinates)))


def any_gaussian(given: Any, name: str) -> AnyGaussian:
    """View a Gaussian of any origin as one of pbjax's. Error messages call it `name`."""
    if isinstance(given := held(given), AnyGaussian):
        return given
    if not are_gaussians(given):
        raise TypeError(
            f"{name} must be a Gaussian, got {type(given).__name__}. Of distrax and numpyro, that "
            "is a Normal, a multivariate normal or a pytree of them, and no subclass of your own"
        )
    return _Foreign(given)


def as_gaussian(distribution: Any) -> "Gaussian | LowRankGaussian | FullGaussian":
    """Convert a Gaussian of distrax or numpyro, or a pytree of them, to one of pbjax's families.

    The result has the same distribution. It can be trained and saved, and its certificate trusts no
    other library. It is a `FullGaussian` over all coordinates if any part has a full covariance, a
    `LowRankGaussian` if any has a low-rank one, and otherwise a diagonal `Gaussian`.

    Args:
        distribution: Bare, or in an `Adapter`. Batch dimensions are independent factors.
    """
    gaussian = any_gaussian(distribution, "the distribution")
    coordinates = RandomCoordinates(gaussian.mean)
    normal = gaussian._normal(coordinates)
    is_finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(normal)]).all()
    if not is_traced(is_finite) and not is_finite:
        raise ValueError(
            "the distribution must have finite parameters and a positive definite covariance, and "
            "any scale_tril must be lower triangular"
        )
    fields = gaussian.mean, _field(coordinates, normal.log_scale)
    if isinstance(normal.correlation, Shear):
        return FullGaussian(*fields, normal.correlation.lower)
    if normal.correlation.log_tau.size:
        return LowRankGaussian(*fields, *_trainable(normal.correlation))
    return Gaussian(*fields)


@dataclasses.dataclass(frozen=True)
class _Factorised:
    """The base of the families with independent coordinates, each with a centre and a scale."""

    mean: Any
    log_scale: Any = 0.0

    @classmethod
    def isotropic(cls, mean: Any, *, scale: ArrayLike = 1.0) -> Self:
        """The distribution around `mean` with one `scale` for all coordinates."""
        return cls(mean, checked_log("scale", scale))

    @classmethod
    def diagonal(cls, mean: Any, *, scale: Any = 1.0) -> Self:
        """The distribution around `mean` with a separate scale for each coordinate.

        `scale` is a pytree like `mean`, or one number at which all scales start.
        """
        coordinates = RandomCoordinates(mean)
        log_scales = coordinates.read(scale, "scale", convert=lambda s: checked_log("scale", s))
        return cls(mean, coordinates.tree(log_scales, fixed=False))

    def _sample(self, key: Array, noise: Callable[..., Array]) -> Any:
        coordinates = RandomCoordinates(self.mean)
        means, log_scales = self._leaves(coordinates)
        keys = jax.random.split(one_key(key), len(means))
        draws = [
            mean + jnp.exp(log_scale) * noise(k, mean.shape, mean.dtype)
            for k, mean, log_scale in zip(keys, means, log_scales, strict=True)
        ]
        return coordinates.tree(draws)

    def _leaves(self, coordinates: RandomCoordinates) -> tuple[list[Array], list[Array]]:
        return coordinates.read(self.mean, "mean"), coordinates.read(self.log_scale, "log_scale")

    def _kl(self, prior: "_Factorised", divergence: Callable[..., Array]) -> Array:
        coordinates = RandomCoordinates(self.mean)
        leaves = zip(*self._leaves(coordinates), *prior._leaves(coordinates), strict=True)
        terms = [divergence(mean - mean0, s, s0).sum() for mean, s, mean0, s0 in leaves]
        return jnp.sum(jnp.asarray(terms)) + coordinates.fixed_kl(prior.mean)


@register_family
@dataclasses.dataclass(frozen=True)
class Gaussian(_Factorised, AnyGaussian):
    """A Gaussian with independent coordinates: isotropic or diagonal, over any pytree.

    The pytree may be a whole model. Its functions, keys, counters and other leaves that are not
    floating-point stay fixed. A weight that flax NNX shares is drawn once, and pays its KL once.

    Attributes:
        mean: A pytree of arrays. In a prior, one number stands for every coordinate.
        log_scale: The log standard deviation: one number, or a pytree like `mean`.

    Example:
        >>> posterior = Gaussian({"w": jnp.array([3.0, 4.0]), "b": 0.0})
        >>> float(posterior.kl(Gaussian(0.0)))
        12.5
    """

    def sample(self, key: Array) -> Any:
        """One draw, shaped like `mean` and differentiable in both fields."""
        return self._sample(key, jax.random.normal)

    def kl(self, prior: Any) -> Array:
        """KL(self‖prior), for any Gaussian prior: pbjax's, distrax's or numpyro's."""
        return self._kl(prior, gaussian_kl) if isinstance(prior, Gaussian) else super().kl(prior)

    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        mean, log_scale = _vectors(self, coordinates)
        return Normal(mean, log_scale, Stretches.none(mean))

    def _rows(self, coordinates: RandomCoordinates) -> list[Normal]:
        return [*map(in_rows, coordinates.shapes, *self._leaves(coordinates))]


@register_family
@dataclasses.dataclass(frozen=True)
class Laplace(_Factorised):
    """Independent Laplace coordinates over any pytree, with density ∝ exp(−|x − mean|/scale).

    Attributes:
        mean: A pytree of arrays. In a prior, one number stands for every coordinate.
        log_scale: The log of the scale: one number, or a pytree like `mean`.
    """

    def sample(self, key: Array) -> Any:
        """One draw, shaped like `mean` and differentiable in both fields."""
        return self._sample(key, jax.random.laplace)

    def log_prob(self, value: Any) -> Array:
        """The log density at one hypothesis."""
        coordinates = RandomCoordinates.of_value(value, self.mean)
        mean, log_scale = _vectors(self, coordinates)
        noise = (coordinates.vector(value, "value") - mean) * jnp.exp(-log_scale)
        fixed = coordinates.fixed_kl(value) + coordinates.fixed_kl(self.mean)
        return jnp.sum(stats.laplace.logpdf(noise) - log_scale) - fixed

    def kl(self, prior: "Laplace | Mixture") -> Array:
        """KL(self‖prior)."""
        if isinstance(prior, Mixture):
            return mixture_kl(self, prior)
        if not isinstance(prior, Laplace):
            raise TypeError(f"the prior must be a Laplace, got {type(prior).__name__}")
        return self._kl(prior, laplace_kl)


def _in_one_type(*trees: Any) -> Any:
    leaves, structure = jax.tree.flatten(trees)
    return jax.tree.unflatten(structure, floats(*leaves))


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
    def from_gaussian(cls, gaussian: Any) -> Self:
        """Convert a Gaussian of any family, so that all of its correlations can be trained."""
        gaussian = any_gaussian(gaussian, "gaussian")
        coordinates = RandomCoordinates(gaussian.mean)
        _, log_scale, (lower, *_) = gaussian._normal(coordinates).sheared()
        return cls(gaussian.mean, _field(coordinates, log_scale), lower)

    @classmethod
    def from_covariance(cls, mean: Any, covariance: ArrayLike) -> Self:
        """The Gaussian with this symmetric, positive definite covariance of shape (d, d)."""
        coordinates = RandomCoordinates(mean)
        (matrix,), finite = check_arguments(covariance=(covariance, FINITE))
        matrix = coordinates.matrix(matrix, "covariance", (coordinates.size,) * 2)
        root, stds = jnp.linalg.cholesky(matrix), jnp.sqrt(jnp.diagonal(matrix))
        is_symmetric = abs(matrix - matrix.T) <= 1e-3 * jnp.outer(stds, stds)
        scales = jnp.diagonal(root)
        valid = jnp.all(finite & is_symmetric & (scales > 0))
        if not is_traced(valid) and not valid:
            raise ValueError(
                f"covariance must be symmetric and positive definite in {matrix.dtype}"
            )
        log_scale = _field(coordinates, poison(jnp.log(scales), valid))
        return cls(mean, log_scale, Shear.of_root(root).lower)

    @property
    def covariance(self) -> Array:
        """The covariance, of shape (d, d)."""
        return self._normal(RandomCoordinates(self.mean)).covariance()

    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        lower = coordinates.matrix(self.lower, "lower", (coordinates.size,) * 2)
        return Normal(*_vectors(self, coordinates), Shear(jnp.tril(lower, -1)))


@register_family
@dataclasses.dataclass(frozen=True)
class LowRankGaussian(AnyGaussian):
    """A Gaussian whose covariance is diagonal plus a matrix of rank r. It needs O(r·d) memory.

    Standard noise is stretched by τ_k along each of r directions, from the last to the first, and
    each coordinate is then multiplied by its scale. A τ above 1 adds variance, as F does in diag +
    FFᵀ, and a τ below 1 takes variance away. At τ = 1 the covariance is diagonal, yet its
    derivative in τ is not zero, as that in F would be. So training can start at a diagonal prior.

    Attributes:
        mean: A pytree of arrays, with d random coordinates.
        log_scale: The log of the scales: one number, or a pytree like `mean`.
        directions: A matrix of shape (r, d). A row's length is ignored, and a zero row has no
            effect.
        log_tau: ln τ_k for each direction, of shape (r,).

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
        """Convert a diagonal Gaussian to an equal low-rank one, with `rank` directions to learn."""
        if not isinstance(gaussian, Gaussian):
            raise TypeError(f"gaussian must be a diagonal Gaussian, got {type(gaussian).__name__}")
        coordinates, rank = RandomCoordinates(gaussian.mean), count("rank", rank)
        mean, log_scale = _vectors(gaussian, coordinates)
        directions = _arbitrary_directions((rank, mean.size), mean.dtype)
        log_tau = jnp.zeros(rank, mean.dtype)
        return cls(gaussian.mean, _field(coordinates, log_scale), directions, log_tau)

    @classmethod
    def from_factor(cls, mean: Any, factor: ArrayLike, *, scale: Any = 1.0) -> Self:
        """The Gaussian with the covariance diag(scale²) + factor·factorᵀ.

        Args:
            mean: A pytree of arrays, with d random coordinates.
            factor: A matrix of shape (d, r).
            scale: One number, or a pytree like `mean`.
        """
        coordinates = RandomCoordinates(mean)
        log_scale = Gaussian.diagonal(mean, scale=scale).log_scale
        (matrix,), finite = check_arguments(factor=(factor, FINITE))
        matrix = coordinates.matrix(matrix, "factor", (coordinates.size, None))
        matrix *= jnp.exp(-coordinates.vector(log_scale, "log_scale"))[:, None]
        return cls(mean, log_scale, *_trainable(Stretches.of_factor(poison(matrix, finite))))

    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        directions = coordinates.matrix(self.directions, "directions", (None, coordinates.size))
        return Normal(*_vectors(self, coordinates), _stretches(directions, self.log_tau))


@register_family
@dataclasses.dataclass(frozen=True)
class ElongatedGaussian(AnyGaussian):
    """N(mean, I + (τ² − 1)·uuᵀ): standard deviation τ along one direction u, and 1 across it.

    Under this prior, changing the length of a weight vector that points along u costs little KL.

    Attributes:
        mean: A pytree of arrays.
        direction: A pytree like `mean`, whose norm is ignored. If it is zero, nothing is stretched.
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


def _vectors(law: Any, coordinates: RandomCoordinates) -> tuple[Array, Array]:
    return coordinates.vector(law.mean, "mean"), coordinates.vector(law.log_scale, "log_scale")


def _field(coordinates: RandomCoordinates, vector: Array) -> Any:
    """Arrange a vector of coordinates as a pytree like the mean, with None at fixed leaves."""
    return coordinates.tree(coordinates.split(vector), fixed=False)


def _stretches(directions: Array, log_tau: ArrayLike) -> Stretches:
    directions, log_tau = floats(directions, log_tau)
    log_tau, wanted = jnp.atleast_1d(log_tau), "log_tau must hold one number for each direction"
    chex.assert_shape(log_tau, (len(directions),), custom_message=wanted, exception_type=ValueError)
    units = unit_vector(directions)
    return Stretches(units, jnp.where(jnp.all(units == 0, axis=-1), 0, log_tau))


def _arbitrary_directions(shape: tuple[int, ...], dtype: Any) -> Array:
    """Starting directions for a `LowRankGaussian`: random rows that are the same in every run.

    They are short, so that the first gradient steps turn them quickly, before the scales have
    adapted to them. From unit rows, L-BFGS often ends at a poorer local minimum.
    """
    return 0.03 * unit_vector(jax.random.normal(jax.random.key(0), shape, dtype))


def _trainable(stretches: Stretches) -> tuple[Array, Array]:
    """The `LowRankGaussian` directions and log τ, with no zero direction, which could not train."""
    directions, log_tau = stretches
    spare = _arbitrary_directions(directions.shape, directions.dtype)
    return jnp.where(jnp.all(directions == 0, axis=-1, keepdims=True), spare, directions), log_tau
