"""Coordinates in which a sampler can move, with the densities of a posterior and its prior."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics import trees
from pbjax._numerics.arrays import generator_for
from pbjax._numerics.precision import float64
from pbjax.divergences._families import Normal
from pbjax.posteriors._coordinates import RandomCoordinates
from pbjax.posteriors._gaussians import (
    ElongatedGaussian,
    FullGaussian,
    Gaussian,
    Laplace,
    LowRankGaussian,
)
from pbjax.posteriors._libraries import distributions_in, held, library_of, prior_log_prob
from pbjax.posteriors._mixture import Mixture, Product
from pbjax.posteriors._protocol import Adapter

_GAUSSIANS = (ElongatedGaussian, FullGaussian, Gaussian, LowRankGaussian)
# The laws of distrax and numpyro with all real numbers as their support. Off its support, another
# law's `log_prob` may be finite.
_ON_ALL_REALS = {
    *("Cauchy", "Gumbel", "Laplace", "Logistic", "Normal", "StudentT"),
    *("ExpandedDistribution", "Independent", "LowRankMultivariateNormal", "MultivariateNormal"),
    *(f"MultivariateNormal{kind}" for kind in ("Diag", "DiagPlusLowRank", "FullCovariance", "Tri")),
}
_TRIAL_DRAWS = 64


class Chart:
    """An affine map from vectors of about unit scale to the hypotheses that a posterior draws.

    A Gaussian is standard normal in these coordinates. Another family is scaled by trial draws.

    Attributes:
        size: The length of a vector.
        blanks: Zeros like a hypothesis's random arrays, in the types in which it is deployed.
        assumptions: What a certificate must state, if a density comes from code outside pbjax.
    """

    def __init__(self, posterior: Any, prior: Any, key: Array) -> None:
        foreign = [*_foreign(posterior, "posterior"), *_foreign(prior, "prior")]
        self.assumptions = (
            f"This trusts code that is not pbjax's, that of {' and '.join(dict.fromkeys(foreign))}"
            ": log_prob must be the normalised density of the draws, in all their coordinates, "
            "and −∞ where nothing is drawn.",
        ) * bool(foreign)
        self._is_gaussian, self._laws = type(posterior) in _GAUSSIANS, (posterior, prior)
        like = posterior.mean if self._is_gaussian else posterior.sample(key)
        self._coordinates = RandomCoordinates(like)
        self.blanks = jax.tree.map(
            lambda x: np.zeros(x.shape, x.dtype),
            jax.eval_shape(lambda: self._coordinates.read(like, "a draw")),
        )
        self.size = self._coordinates.size
        with float64():
            self._normal = jax.device_get(self._fitted(like, key))
        if not np.all(np.exp(self._normal.log_scale) > 1e-10 * abs(self._normal.mean)):
            raise ValueError(
                "the posterior is not finite, or too narrow beside its mean for float64"
            )

    def _fitted(self, like: Any, key: Array) -> Normal:
        """The Gaussian whose standard noise gives the coordinates."""
        if self._is_gaussian:
            return compile_for(lambda: self._wide(0)._normal(self._coordinates), work=0)()
        if type(own := self._wide(0)) is Laplace:
            return Gaussian(own.mean, own.log_scale)._normal(self._coordinates)
        drawn = self._drawn(key, _TRIAL_DRAWS)
        is_real = all(trees.is_floating(x) for x in jax.tree.leaves(like) if isinstance(x, Array))
        spreads = [np.ptp(np.sum(x**k, axis=1)) for k in (1, 2) for x in [drawn]]
        if not is_real or not np.diff(np.sort(drawn, axis=0), axis=0).all() or min(spreads) < 1e-12:
            raise ValueError(
                f"the {type(self._laws[0]).__name__} draws discrete values, or lies on a simplex "
                "or a sphere, and annealing moves through real numbers: use certify_weighted"
            )
        centre, log_scale = drawn.mean(axis=0), np.log(drawn.std(axis=0))
        return Gaussian(centre, log_scale)._normal(RandomCoordinates(centre))

    def _wide(self, which: int) -> Any:
        return trees.mapped(lambda x: x.astype(float), self._laws[which], where=trees.is_floating)

    def _drawn(self, key: Array, count: int) -> np.ndarray:
        def one(key: Array) -> Array:
            return self._coordinates.vector(self._wide(0).sample(key), "a draw")

        keys = jax.random.split(key, count)
        return np.asarray(compile_for(jax.vmap(one), keys)(keys), np.float64)

    def draw(self, key: Array, count: int) -> np.ndarray:
        """Draw `count` vectors from the posterior. Call it inside `float64`."""
        if self._is_gaussian:
            return generator_for("draws", key).standard_normal((count, self.size))
        return (self._drawn(key, count) - self._normal.mean) / np.exp(self._normal.log_scale)

    def log_density(self, vector: Array, which: int) -> Array:
        """The log density of the posterior (0) or the prior (1), at the vector's hypothesis."""
        law, hypothesis = self._wide(which), self.built(self._exact(vector))
        return prior_log_prob(law, hypothesis) if which else law.log_prob(hypothesis)

    def arrays(self, vector: Array) -> list[Array]:
        """The random arrays of the vector's hypothesis, rounded to the types of `blanks`."""
        pairs = zip(self._exact(vector), self.blanks, strict=True)
        return [x.astype(blank.dtype) for x, blank in pairs]

    def built(self, arrays: list[Any]) -> Any:
        """The hypothesis with these random arrays."""
        return self._coordinates.tree(arrays)

    def hypothesis(self, vector: np.ndarray) -> Any:
        """The vector's hypothesis as it is deployed, with NumPy arrays that cannot change."""
        with float64():
            arrays = [*map(np.array, self._compiled(vector))]
        for array in arrays:
            array.flags.writeable = False
        return self.built(arrays)

    @functools.cached_property
    def _compiled(self) -> Any:
        return compile_for(self.arrays, np.zeros(self.size), work=0)

    def _exact(self, vector: Array) -> list[Array]:
        return self._coordinates.split(self._normal.from_noise(vector))


def _foreign(law: Any, role: str) -> Iterator[str]:
    """Name a distribution's classes that are not pbjax's. Raise unless all can have a density."""
    kind = type(law)
    if kind in (Mixture, Product):
        for part in law.components if kind is Mixture else law.parts.values():
            yield from _foreign(part, role)
    elif kind is Adapter or (role == "prior" and library_of(law)):
        for part in distributions_in(held(law)):
            yield f"{library_of(part)}'s {(name := type(part).__name__)}"
            if name not in _ON_ALL_REALS:
                raise TypeError(f"annealing needs a law on all real numbers, unlike a {name}")
    elif kind not in (*_GAUSSIANS, Laplace):
        if kind.__module__.startswith("pbjax.") or library_of(law):
            raise TypeError(
                f"annealing moves through real numbers, and the {role} is a {kind.__name__}: use "
                "Gaussians, an Adapter, or your own sampler and certify_weighted"
            )
        for method in ("log_prob", "sample")[: 1 + (role == "posterior")]:
            if not hasattr(law, method):
                raise TypeError(f"annealing needs {method}, which the {role} lacks")
        yield f"the user's {kind.__name__}"
