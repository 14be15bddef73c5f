"""Families of priors and posteriors. Anything with `sample(key)` and `kl(prior)` is a posterior.

These also have `log_prob(value)`. Each is a pytree of unconstrained fields, so an instance can be
handed to `minimize` as it is.
"""

from pbjax.posteriors._adapter import Adapter
from pbjax.posteriors._coordinates import RandomCoordinates, is_learnable
from pbjax.posteriors._correlated import ElongatedGaussian, FullGaussian, LowRankGaussian
from pbjax.posteriors._factorised import Gaussian, Laplace
from pbjax.posteriors._mixture import Mixture
from pbjax.posteriors._product import Product
from pbjax.posteriors._protocol import Posterior
from pbjax.posteriors._simplex import Categorical, Dirichlet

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
    "is_learnable",
]
