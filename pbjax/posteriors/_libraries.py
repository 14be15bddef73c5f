"""Recognising the distributions of distrax and numpyro, and reading their Gaussians as `Normal`s.

A library's Gaussian is correlated only along the last axis of a draw. So each is read as a batch of
independent `Normal`s, one for each row of the draw. Neither library is imported.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pbjax._numerics.arrays import floats, poison
from pbjax._numerics.precision import is_narrow
from pbjax._numerics.trees import comes_from
from pbjax.divergences._families import (
    Normal,
    Shear,
    Stretches,
    normal_log_density,
    triangular_root,
)
from pbjax.posteriors._coordinates import RandomCoordinates

_GAUSSIANS = {
    "distrax": "Normal LogStddevNormal MultivariateNormalDiag MultivariateNormalDiagPlusLowRank "
    "MultivariateNormalFromBijector MultivariateNormalFullCovariance MultivariateNormalTri",
    "numpyro": "Normal LowRankMultivariateNormal MultivariateNormal",
}


def library_of(thing: Any) -> str | None:
    """The name "distrax" or "numpyro" if `thing` is that library's distribution, and else None."""
    return next((n for n in ("distrax", "numpyro") if comes_from(thing, n, "Distribution")), None)


def distributions_in(tree: Any) -> list[Any]:
    """List the distrax and numpyro distributions in a pytree, including those inside others."""
    outermost = filter(library_of, flatten(tree)[0])
    return [part for each in outermost for part in (each, *distributions_in(vars(each)))]


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Flatten a pytree, with each distribution of distrax or numpyro as one leaf."""
    return jax.tree.flatten(tree, is_leaf=lambda node: library_of(node) is not None)


def held(thing: Any) -> Any:
    """What an `Adapter` holds. Anything else is returned as it is."""
    return thing.distribution if comes_from(thing, "pbjax", "Adapter") else thing


def widened(distribution: Any) -> Any:
    """Cast a distribution's arrays to float64 if that is enabled, as it is for a certificate."""
    return jax.tree.map(lambda x: jnp.asarray(x, float) if is_narrow(x) else x, distribution)


def broadcasts_to(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    sizes = zip(shape[::-1], wanted[::-1], strict=False)
    return len(shape) <= len(wanted) and all(size in (1, other) for size, other in sizes)


def are_gaussians(tree: Any) -> bool:
    """Whether a pytree holds the libraries' Gaussians alone. A user's subclass is not one."""
    if comes_from(tree, "pbjax"):  # a Mixture or a Product of them is no such tree
        return False
    cores = [*map(_core, flatten(tree)[0])]
    return bool(cores) and all(
        name in _GAUSSIANS.get(package, "").split() for package, name in map(_class_of, cores)
    )


def means_of(gaussians: Any) -> Any:
    """The mean of a pytree of the libraries' Gaussians, shaped like a draw."""
    laws, structure = flatten(gaussians)
    return structure.unflatten(
        jnp.broadcast_to(floats(_core(widened(law)).loc)[0], _shape(law)) for law in laws
    )


def normals_of(gaussians: Any, coordinates: RandomCoordinates) -> list[Normal]:
    """For each random leaf, the batch of `Normal`s of its rows. One Gaussian serves every leaf."""
    shapes = coordinates.shapes
    is_one = library_of(gaussians)
    laws = [gaussians] * len(shapes) if is_one else coordinates.entries(gaussians, "the prior")
    return [_read(law, shape) for law, shape in zip(laws, shapes, strict=True)]


def in_rows(
    shape: tuple[int, ...],
    mean: Array,
    log_scale: Array,
    correlation: Callable[..., Shear | Stretches] | None = None,
    *matrices: Array,
) -> Normal:
    """One `Normal` for each row of an array of this shape, stacked along a first axis.

    The parameters are broadcast to the rows. `correlation` takes one row's `matrices`.
    """
    *batch, width = shape or (1,)

    def rows(x: Array, *core: int) -> Array:
        return jnp.broadcast_to(x, (*batch, *core)).reshape(math.prod(batch), *core)

    def one(mean: Array, log_scale: Array, *matrices: Array) -> Normal:
        return Normal(
            mean, log_scale, correlation(*matrices) if correlation else Stretches.none(mean)
        )

    stacks = (rows(matrix, *matrix.shape[-2:]) for matrix in matrices)
    return jax.vmap(one)(rows(mean, width), rows(log_scale, width), *stacks)


def prior_log_prob(prior: Any, value: Any) -> Array:
    """A prior's log density at one hypothesis, also if the prior is a library's, and broadcast.

    As in a KL, the hypothesis decides which leaves are random and which are one shared weight.
    """
    is_own = _class_of(prior)[0] == "pbjax"  # a subclass keeps its method
    if is_own and "mean" in getattr(prior, "__dataclass_fields__", ()):
        axes = RandomCoordinates(value, owner="the value")
        aligned = dataclasses.replace(prior, mean=axes.tree(axes.read(prior.mean, "mean")))
        return aligned.log_prob(value) - axes.fixed_kl(prior.mean)
    laws = held(prior) if is_own else prior
    if not library_of(laws) and (hasattr(laws, "log_prob") or not distributions_in(laws)):
        return laws.log_prob(value)
    if not are_gaussians(laws):
        return summed_log_prob(laws, value)
    coordinates = RandomCoordinates(value, owner="the value")
    pairs = zip(normals_of(laws, coordinates), coordinates.read(value, "value"), strict=True)
    terms = [jax.vmap(normal_log_density)(n, x.reshape(n.mean.shape)).sum() for n, x in pairs]
    return jnp.stack(terms).sum() - coordinates.fixed_kl(0.0)


def summed_log_prob(laws: Any, value: Any) -> Array:
    """The library's log densities, summed over the batch and over a pytree of distributions."""
    factors, structure = flatten(laws)
    arrays = [*map(jnp.asarray, structure.flatten_up_to(value))]
    for factor, x in zip(factors, arrays, strict=True):
        _require_repeatable(factor, x.shape)
    return jnp.stack(
        [widened(f).log_prob(x).sum() for f, x in zip(factors, arrays, strict=True)]
    ).sum()


def _require_repeatable(law: Any, shape: tuple[int, ...]) -> None:
    """Raise unless independent draws of a library's law fill an array of this shape."""
    own, event = _shape(law), tuple(_core(law).event_shape)
    if not broadcasts_to(own, shape) or shape[len(shape) - len(event) :] != event:
        raise ValueError(
            f"the prior's {type(_core(law)).__name__} draws the shape {own}, which cannot be "
            f"repeated to the posterior's {shape}"
        )


def _class_of(thing: Any) -> tuple[str, str]:
    return type(thing).__module__.partition(".")[0], type(thing).__name__


def _shape(law: Any) -> tuple[int, ...]:
    return (*law.batch_shape, *law.event_shape)


def _core(law: Any) -> Any:
    """The distribution inside any wrappers that only repeat it, or regroup its axes."""
    match _class_of(law):
        case "numpyro", "Independent" | "ExpandedDistribution":
            return _core(law.base_dist)
        case "distrax", "Independent":
            return _core(law.distribution)
    return law


def _read(law: Any, shape: tuple[int, ...]) -> Normal:
    """A library's Gaussian, broadcast to this shape, as a batch of `Normal`s."""
    if not library_of(law):
        raise ValueError(f"the prior has a {type(law).__name__} where the posterior has an array")
    _require_repeatable(law, shape)
    core = _core(widened(law))
    scale, *correlation = _scale_and_correlation(core)
    mean, log_scale = floats(core.loc, jnp.log(abs(scale)))
    return in_rows(shape, mean, log_scale, *correlation)


def _scale_and_correlation(law: Any) -> tuple[Any, ...]:
    """The scale of each coordinate, of either sign, and then the last arguments of `in_rows`."""
    if not law.event_shape:
        return (*floats(law.scale),)
    if _class_of(law) == ("numpyro", "MultivariateNormal"):
        # numpyro draws with the whole matrix, but its density reads only the lower triangle.
        (root,) = floats(law.scale_tril)
        return _triangular(poison(root, jnp.all(jnp.triu(root, 1) == 0)))
    if _class_of(law) == ("numpyro", "LowRankMultivariateNormal"):
        variance, factor = floats(law.cov_diag, law.cov_factor)
        return jnp.sqrt(variance), Stretches.of_factor, factor * variance[..., None] ** -0.5
    match _class_of(linear := law.scale):
        case "distrax", "DiagLinear":
            return (*floats(linear.diag),)
        case "distrax", "DiagPlusLowRankLinear":
            scale, u, v = floats(linear.diag[..., None], linear.u_matrix, linear.v_matrix)
            return scale[..., 0], Stretches.of_product, u / abs(scale), v * jnp.sign(scale)
        case "distrax", "TriangularLinear" if linear.is_lower:
            return _triangular(*floats(linear.matrix))
    return _triangular(triangular_root(*floats(linear.matrix)))


def _triangular(root: Array) -> tuple[Any, ...]:
    return jnp.diagonal(root, axis1=-2, axis2=-1), Shear.of_root, root
