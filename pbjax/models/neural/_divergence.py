"""The divergences that enter a network's certificate, in float64 and rounded up."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from pbjax._numerics.precision import float64
from pbjax.models.neural._naming import Distribution, Weights, aliases_of, by_name
from pbjax.models.neural._priors import GridPrior, resolved
from pbjax.posteriors import Gaussian

_SLACK = 1e-12  # of the size of the terms, for the rounding in their sum


def matched(posterior: Distribution, prior: Distribution | GridPrior) -> tuple[Any, Any]:
    """Both over the same named weights."""
    named = by_name(posterior, "posterior")
    prior = by_name(resolved(prior), "prior", named.mean, aliases_of(posterior.mean))
    posterior = named
    if type(prior) is not type(posterior):
        raise TypeError(f"the prior must be a {type(posterior).__name__}, as the posterior is")
    return posterior, prior


def kl_by_leaf(posterior: Distribution, prior: Distribution | GridPrior) -> dict[str, float]:
    """KL(posterior‖prior) for each leaf, by its path. The values add up to the whole KL."""
    posterior, prior = matched(posterior, prior)
    with float64():
        terms = _kl_by_leaf(*jax.tree.map(_wide, (posterior, prior)))
        return {name: float(terms[name]) * (1 + _SLACK) for name in posterior.mean}


def total_kl(posterior: Distribution, prior: Distribution | GridPrior) -> float:
    return math.fsum(kl_by_leaf(posterior, prior).values())


def one_draw(
    posterior: Distribution, prior: Distribution, rng: np.random.Generator
) -> tuple[Weights, float]:
    """Weights drawn in float64, and ln(posterior/prior) there. A fixed rule rounds them."""
    is_gaussian = isinstance(posterior, Gaussian)
    weights, terms = {}, []
    for name in sorted(posterior.mean):
        mean, log_scale, prior_mean, prior_log_scale = (
            _wide(field[name]) for d in (posterior, prior) for field in (d.mean, d.log_scale)
        )
        noise = (rng.normal if is_gaussian else rng.laplace)(size=mean.shape)
        step = np.exp(log_scale) * noise
        weights[name] = jax.numpy.asarray(mean + step, posterior.mean[name].dtype)
        standard = (mean - prior_mean + step) * np.exp(-prior_log_scale)
        far, near = (z**2 / 2 if is_gaussian else abs(z) for z in (standard, noise))
        ratio = prior_log_scale - log_scale
        terms.append(np.sum(far - near + ratio) + _SLACK * np.sum(far + near + abs(ratio)))
    return weights, math.fsum(terms)


@jax.jit
def _kl_by_leaf(posterior: Any, prior: Any) -> dict[str, Array]:
    def leaf(d: Any, name: str) -> Any:
        return type(d)(d.mean[name], d.log_scale[name])

    return {name: leaf(posterior, name).kl(leaf(prior, name)) for name in posterior.mean}


def _wide(leaf: Any) -> np.ndarray:
    return np.array(leaf, np.float64)
