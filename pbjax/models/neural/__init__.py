"""Certified neural networks, for any `apply_fn(params, x)` and any pytree of parameters.

`train_and_certify` does everything in a valid order. `NetworkProblem` serves a training loop of
your own, and any family of posteriors. The other functions are single steps.
"""

from pbjax.models.neural._certifying import (
    NetworkProblem,
    certify_draw,
    certify_posterior,
    certify_recursive,
)
from pbjax.models.neural._distributions import GridPrior, PickedPrior, kl_by_leaf
from pbjax.models.neural._pipeline import train_and_certify
from pbjax.models.neural._result import CertifiedNetwork
from pbjax.models.neural._training import TrainedPosterior, train_posterior, train_prior

__all__ = [
    "CertifiedNetwork",
    "GridPrior",
    "NetworkProblem",
    "PickedPrior",
    "TrainedPosterior",
    "certify_draw",
    "certify_posterior",
    "certify_recursive",
    "kl_by_leaf",
    "train_and_certify",
    "train_posterior",
    "train_prior",
]
