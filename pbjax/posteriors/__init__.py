"""Families of priors and posteriors. Anything with `sample(key)` and `kl(prior)` is a posterior.

The families here also have `log_prob(value)`. Each is a pytree of unconstrained fields, so an
instance can be handed to `minimize` as it is.
"""

from pbjax.posteriors._coordinates import RandomCoordinates, is_learnable
from pbjax.posteriors._gaussians import (
    ElongatedGaussian,
    FullGaussian,
    Gaussian,
    Laplace,
    LowRankGaussian,
    as_gaussian,
)
from pbjax.posteriors._mixture import Mixture, Product
from pbjax.posteriors._protocol import Adapter, Posterior
from pbjax.posteriors._simplex import Categorical, Dirichlet
from pbjax.posteriors._waves import cosine_waves

__all__ = [
    "Adapter",
    "Categorical",
    "Dirichlet",
    "ElongatedGaussian",
    "FullGaussian",
    "Gaussian",
    "Laplace",
    "LowRankGaussian",
    "Mixture",
    "Posterior",
    "Product",
    "RandomCoordinates",
    "as_gaussian",
    "cosine_waves",
    "is_learnable",
]
