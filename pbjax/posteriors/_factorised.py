"""Gaussian and Laplace distributions with independent coordinates, over any pytree."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import stats
from jax.typing import ArrayLike

from pbjax._numerics.arrays import floats, one_key
from pbjax.divergences._families import gaussian_kl, laplace_kl
from pbjax.divergences._gaussians import Normal, Stretches, normal_kl, normal_log_density
from pbjax.posteriors._coordinates import RandomCoordinates, checked_log, register_family
from pbjax.posteriors._mixture import Mixture, mixture_kl


class AnyGaussian(abc.ABC):
    """What all Gaussian families share, so that each can be the prior of any other."""

    mean: Any

    @abc.abstractmethod
    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        """This distribution, on the vector of these coordinates."""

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

    def kl(self, prior: "AnyGaussian | Mixture") -> Array:
        """KL(self‖prior), for a prior from any Gaussian family."""
        if isinstance(prior, Mixture):
            return mixture_kl(self, prior)
        if not isinstance(prior, AnyGaussian):
            raise TypeError(f"the prior must be a Gaussian, got {type(prior).__name__}")
        coordinates = RandomCoordinates(self.mean)
        normals = _in_one_type(self._normal(coordinates), prior._normal(coordinates))
        return normal_kl(*normals) + coordinates.fixed_kl(prior.mean)


@dataclasses.dataclass(frozen=True)
class _Factorised:
    """Independent coordinates, each with a centre and a scale."""

    mean: Any
    log_scale: Any = 0.0

    @classmethod
    def isotropic(cls, mean: Any, *, scale: ArrayLike = 1.0) -> Self:
        """One scale, shared by every coordinate."""
        return cls(mean, checked_log("scale", scale))

    @classmethod
    def diagonal(cls, mean: Any, *, scale: Any = 1.0) -> Self:
        """A scale of its own for each coordinate, from one number or a pytree like `mean`."""
        coordinates = RandomCoordinates(mean)
        log_scales = coordinates.read(scale, "scale", lambda s: checked_log("scale", s))
        return cls(mean, coordinates.tree(log_scales, fixed=False))

    def _sample(self, key: Array, noise: Callable[..., Array]) -> Any:
        coordinates = RandomCoordinates(self.mean)
        means, log_scales = self._leaves(coordinates)
        keys = jax.random.split(key, len(means))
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
        return self._sample(one_key(key), jax.random.normal)

    def kl(self, prior: AnyGaussian | Mixture) -> Array:
        """KL(self‖prior), for a prior from any Gaussian family."""
        return self._kl(prior, gaussian_kl) if isinstance(prior, Gaussian) else super().kl(prior)

    def _normal(self, coordinates: RandomCoordinates) -> Normal:
        mean = coordinates.vector(self.mean, "mean")
        none = Stretches(jnp.zeros((0, mean.size), mean.dtype), jnp.zeros(0, mean.dtype))
        return Normal(mean, coordinates.vector(self.log_scale, "log_scale"), none)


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
        return self._sample(one_key(key), jax.random.laplace)

    def log_prob(self, value: Any) -> Array:
        """The log density at one hypothesis."""
        coordinates = RandomCoordinates.of_value(value, self.mean)
        shift = coordinates.vector(value, "value") - coordinates.vector(self.mean, "mean")
        log_scale = coordinates.vector(self.log_scale, "log_scale")
        fixed = coordinates.fixed_kl(value) + coordinates.fixed_kl(self.mean)
        return jnp.sum(stats.laplace.logpdf(shift * jnp.exp(-log_scale)) - log_scale) - fixed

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
