"""Gaussian and Laplace distributions over the leaves of any pytree."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from pbjax._numerics.checks import POSITIVE, checked, one_key, poison
from pbjax._numerics.special import exp_remainder, unit_vector
from pbjax.divergences._families import gaussian_kl, laplace_kl
from pbjax.posteriors._coordinates import Coordinates, register_family


@dataclasses.dataclass(frozen=True)
class _Factorised:
    """Independent coordinates, each with a centre and a scale."""

    mean: Any
    log_scale: Any = 0.0

    @classmethod
    def isotropic(cls, mean: Any, *, scale: ArrayLike = 1.0) -> Self:
        """One scale, shared by every coordinate."""
        return cls(mean, _log("scale", scale))

    @classmethod
    def diagonal(cls, mean: Any, *, scale: Any = 1.0) -> Self:
        """A scale of its own for each coordinate, from one number or a pytree like `mean`."""
        coordinates = Coordinates(mean)
        log_scales = coordinates.read(scale, "scale", lambda s: _log("scale", s))
        return cls(mean, coordinates.tree(log_scales, fixed=False))

    def _sample(self, key: Array, noise: Callable[..., Array]) -> Any:
        coordinates = Coordinates(self.mean)
        means, log_scales = self._leaves(coordinates)
        keys = jax.random.split(key, len(means))
        draws = [
            mean + jnp.exp(log_scale) * noise(k, mean.shape, mean.dtype)
            for k, mean, log_scale in zip(keys, means, log_scales, strict=True)
        ]
        return coordinates.tree(draws)

    def _leaves(self, coordinates: Coordinates) -> tuple[list[Array], list[Array]]:
        return coordinates.read(self.mean, "mean"), coordinates.read(self.log_scale, "log_scale")

    def _kl(self, prior: "_Factorised", divergence: Callable[..., Array]) -> Array:
        coordinates = Coordinates(self.mean)
        leaves = zip(*self._leaves(coordinates), *prior._leaves(coordinates), strict=True)
        terms = [divergence(mean - mean0, s, s0).sum() for mean, s, mean0, s0 in leaves]
        return jnp.sum(jnp.asarray(terms)) + coordinates.fixed_kl(prior.mean)


@register_family
@dataclasses.dataclass(frozen=True)
class Gaussian(_Factorised):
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

    def kl(self, prior: "Gaussian | ElongatedGaussian") -> Array:
        """KL(self‖prior)."""
        if isinstance(prior, Gaussian):
            return self._kl(prior, gaussian_kl)
        if not isinstance(prior, ElongatedGaussian):
            raise TypeError(f"the prior must be a Gaussian, got {type(prior).__name__}")
        variances = jnp.exp(2 * Coordinates(self.mean).vector(self.log_scale, "log_scale"))
        spread = self.kl(Gaussian(self.mean))
        return prior._kl_from(self.mean, spread, lambda u: _dot(u * u, variances))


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

    def kl(self, prior: "Laplace") -> Array:
        """KL(self‖prior)."""
        if not isinstance(prior, Laplace):
            raise TypeError(f"the prior must be a Laplace, got {type(prior).__name__}")
        return self._kl(prior, laplace_kl)


@register_family
@dataclasses.dataclass(frozen=True)
class ElongatedGaussian:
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
        return cls(mean, direction, _log("tau", tau))

    def sample(self, key: Array) -> Any:
        """One draw, shaped like `mean`."""
        coordinates = Coordinates(self.mean)
        mean, unravel = ravel_pytree(coordinates.read(self.mean, "mean"))
        u, log_tau = self._stretch(self.mean)
        noise = jax.random.normal(one_key(key), mean.shape, mean.dtype)
        draw = mean + noise + jnp.expm1(log_tau) * _dot(u, noise) * u
        return coordinates.tree(unravel(draw))

    def kl(self, prior: "Gaussian | ElongatedGaussian") -> Array:
        """KL(self‖prior)."""
        v, log_tau = self._stretch(self.mean)
        extra = jnp.expm1(2 * log_tau)
        if isinstance(prior, ElongatedGaussian):
            spread = exp_remainder(2 * log_tau) / 2
            return prior._kl_from(self.mean, spread, lambda u: 1 + extra * _dot(u, v) ** 2)
        round_kl = Gaussian(self.mean).kl(prior)
        precision = jnp.exp(-2 * Coordinates(self.mean).vector(prior.log_scale, "log_scale"))
        return _non_negative(round_kl + extra * _dot(v * v, precision) / 2 - log_tau)

    def _stretch(self, template: Any) -> tuple[Array, Array]:
        u = unit_vector(Coordinates(template).vector(self.direction, "direction"))
        return u, jnp.where(jnp.all(u == 0), 0, self.log_tau)

    def _kl_from(self, mean: Any, spread: Array, variance: Callable[[Array], Array]) -> Array:
        """KL to this prior from a Gaussian at `mean`.

        `spread` is that Gaussian's KL to N(mean, I), and `variance` its variance along a direction.
        """
        (u, log_tau), coordinates = self._stretch(mean), Coordinates(mean)
        shift = coordinates.vector(mean, "mean") - coordinates.vector(self.mean, "mean")
        along = _dot(u, shift)
        across = shift - along * u
        distance = _dot(across, across) + (along * jnp.exp(-log_tau)) ** 2
        stretch = log_tau + jnp.expm1(-2 * log_tau) * variance(u) / 2
        return distance / 2 + _non_negative(spread + stretch) + coordinates.fixed_kl(self.mean)


def _dot(x: Array, y: Array) -> Array:
    return jnp.sum(x * y)  # not a matrix product, which a GPU may run at reduced precision


def _non_negative(x: Array) -> Array:
    return jnp.where(x < 0, 0, x)


def _log(name: str, value: ArrayLike) -> Array:
    (array,), valid = checked(**{name: (value, POSITIVE)})
    return poison(jnp.log(array), valid)
