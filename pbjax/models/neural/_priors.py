"""A network's priors, the grid of their scales, and a posterior's divergence from them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._numerics import trees
from pbjax._numerics.checks import count
from pbjax._numerics.precision import float64
from pbjax.certificates._claim import SUMS
from pbjax.certificates._ledger import Ledger
from pbjax.models.neural._naming import Distribution, Weights, aliases_of, by_name, is_weight
from pbjax.models.neural._network import Network
from pbjax.posteriors import Gaussian
from pbjax.posteriors._coordinates import Coordinates
from pbjax.problems._losses import to_float64

LOG_TOP = math.log(0.1) / 2  # the log scale at index 0
LOG_STEP = 1 / 200
# A KL is a sum of terms that are each computed to be at least 0, so none of them cancel.
ROUNDING = SUMS._replace(absolute_kl=0)
_SLACK = 1e-12  # of the size of the terms of a log ratio, for the rounding in their sum


@dataclasses.dataclass(frozen=True)
class GridPrior:
    """The priors at `mean` with scale² = 0.1·exp(−index/100), for every whole index from 1 on.

    `train_posterior` learns the index, and a certificate is charged 2·ln(index) + ln(π²/6) for it.
    This is the grid of Dziugaite and Roy.

    Attributes:
        mean: A pytree of arrays that never saw the bound's rows, such as the initialisation.
        index: The scale's place in the grid. Training starts by default near the size of `mean`.
        family: `Gaussian` or `Laplace`.
    """

    mean: Any
    _: dataclasses.KW_ONLY
    index: int | None = None
    family: type[Distribution] = dataclasses.field(default=Gaussian, metadata={"stored": False})

    def __post_init__(self) -> None:
        if self.index is not None:
            object.__setattr__(self, "index", count("index", self.index))

    @property
    def distribution(self) -> Distribution:
        """The prior at this index."""
        if self.index is None:
            raise ValueError(
                "this GridPrior has no index: use the one that train_posterior returns"
            )
        return self.family(self.mean, LOG_TOP - LOG_STEP * self.index)


def with_start_index(prior: Distribution | GridPrior) -> Distribution | GridPrior:
    """A grid gets an index if it has none, where the noise is a little smaller than the weights."""
    if not isinstance(prior, GridPrior) or prior.index:
        return prior
    size = typical_size([leaf for leaf in trees.flatten(prior.mean)[0] if is_weight(leaf)])
    index = max(1, round((LOG_TOP - math.log(0.7 * size)) / LOG_STEP))
    return dataclasses.replace(prior, index=index)


def distribution_of(prior: Distribution | GridPrior) -> Distribution:
    """The prior itself, or a grid's at its index."""
    return prior.distribution if isinstance(prior, GridPrior) else prior


def named_prior(
    prior: Distribution | GridPrior, like: Weights, aliases: Mapping[str, str]
) -> Distribution | GridPrior:
    """A distribution or a grid over these named weights."""
    named = by_name(distribution_of(prior), "prior", like, aliases)
    if isinstance(prior, GridPrior):
        return dataclasses.replace(prior, mean=named.mean)
    return named


def shaped_like_model(network: Network, named: Any) -> Any:
    """A distribution or a grid over named weights, in the structure of the user's model."""
    if isinstance(named, GridPrior):
        return dataclasses.replace(named, mean=network.shaped(named.mean))
    return type(named)(network.shaped(named.mean), network.shaped(named.log_scale))


def charge_index(ledger: Ledger, prior: Any) -> Ledger:
    """The ledger with the cost of the prior's place in its grid, if it has one."""
    if not isinstance(prior, GridPrior) or prior.index is None:
        return ledger
    weight = 6 / (math.pi * prior.index) ** 2 * (1 - 1e-12)
    return ledger.weighted("place in the grid of scales", weight)


def nearest_index(posterior: Any, grid: GridPrior) -> Array:
    """The grid's index, or if it has none, that of the scale nearest in KL. It may be traced.

    In the log scale s, the KL of d weights is d·s + A·exp(−p·s) plus a constant, where p is 2 for
    a Gaussian and 1 for a Laplace. So one slope, far below the minimum, tells where that is.
    """
    if grid.index is not None:
        return jnp.array(float(grid.index))
    power, low = 2 if issubclass(grid.family, Gaussian) else 1, math.log(1e-6)
    slope = jax.jvp(lambda s: posterior.kl(grid.family(to_float64(grid.mean), s)), (low,), (1.0,))[
        1
    ]
    weights = sum(math.prod(x.shape) for x in Coordinates(posterior.mean).read(0.0, "mean"))
    best = low + jnp.log(jnp.maximum(1, 1 - lax.stop_gradient(slope) / weights)) / power
    return jnp.maximum(1, jnp.round((LOG_TOP - best) / LOG_STEP))


def grid_kl(posterior: Any, grid: GridPrior) -> Array:
    """The KL to the grid as one prior: that to one point, plus the cost of naming that point."""
    index = nearest_index(posterior, grid)
    kl = posterior.kl(grid.family(to_float64(grid.mean), LOG_TOP - LOG_STEP * index))
    return kl + 2 * jnp.log(index) + math.log(math.pi**2 / 6)


def typical_size(weights: Any) -> float:
    """The root mean square of the weights, or a usual one if all are 0."""
    squares = sum(float(np.sum(np.asarray(leaf, np.float64) ** 2)) for leaf in weights)
    return (
        math.sqrt(squares / sum(leaf.size for leaf in weights)) if 0 < squares < math.inf else 0.05
    )


def both_by_name(posterior: Distribution, prior: Distribution | GridPrior) -> tuple[Any, Any]:
    """Both over the same named weights."""
    named = by_name(posterior, "posterior")
    prior = by_name(distribution_of(prior), "prior", named.mean, aliases_of(posterior.mean))
    posterior = named
    if type(prior) is not type(posterior):
        raise TypeError(f"the prior must be a {type(posterior).__name__}, as the posterior is")
    return posterior, prior


def kl_by_leaf(posterior: Distribution, prior: Distribution | GridPrior) -> dict[str, float]:
    """KL(posterior‖prior) for each leaf, by its path. The values add up to the whole KL."""
    posterior, prior = both_by_name(posterior, prior)
    with float64():
        terms = _kl_by_leaf(*jax.tree.map(_wide, (posterior, prior)))
        return {name: ROUNDING.kl_above(float(terms[name])) for name in posterior.mean}


def total_kl(posterior: Distribution, prior: Distribution | GridPrior) -> float:
    """KL(posterior‖prior) in float64, rounded up."""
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
        weights[name] = jnp.asarray(mean + step, posterior.mean[name].dtype)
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
